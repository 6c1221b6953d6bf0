# Tic-tac-toe by self-play. Needs the pgx extra.
total_steps: 4096000
num_observers: 128
env: {id: "pgx:tic_tac_toe"}
algorithm:
  name: ppo
  gamma: 1
  learning_rate: 3e-3
  epochs: 2
  minibatches: 2
  entropy_weight: 0.2  # So that it goes on meeting the positions that weak play leads to.
network: {hidden: [128, 64], layer_norm: null}
normalize: {rewards: false}
evaluation: {episodes: 1000, greedy: true}
