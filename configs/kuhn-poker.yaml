# Kuhn poker by self-play. Needs the pgx extra.
total_steps: 4096000
num_observers: 256
env: {id: "pgx:kuhn_poker"}
agents: {policies: separate}  # The observation does not show the seat.
algorithm:
  name: ppo
  gamma: 1
  optimizer: sgd
  learning_rate: 0.5
  rollout_steps: 16
  epochs: 2
  minibatches: 2
  clip: 0.1
  entropy_weight: 0.2  # Without enough, self-play circles around the equilibrium.
  anneal: {entropy_weight: 0.08}
  gae_lambda: 0.95
network: {hidden: [32, 32], activation: tanh, layer_norm: null}
normalize: {rewards: false}
evaluation: {episodes: 1000, greedy: false}  # A player who never bluffs at random can be read.
