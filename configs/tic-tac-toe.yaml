# Tic-tac-toe by self-play. Needs the pgx extra.
total_steps: 4096000
num_observers: 128
env: {id: "pgx:tic_tac_toe"}
algorithm:
  name: ppo
  gamma: 1
  learning_rate: 3e-3
  schedule: linear
  rollout_steps: 32
  epochs: 2
  minibatches: 2
  gae_lambda: 0.5
  entropy_weight: 0.2  # So that it goes on meeting the positions that weak play leads to.
  standardize_advantages: false
network: {hidden: [128, 64], activation: relu}
evaluation: {episodes: 1000, greedy: true}
