# Connect Four by self-play. Needs the pgx extra.
total_steps: 2048000
num_observers: 128
env: {id: "pgx:connect_four"}
algorithm:
  name: ppo
  gamma: 0.9
  learning_rate: 2e-3
  schedule: linear
  rollout_steps: 32
  epochs: 2
  minibatches: 4
  gae_lambda: 0.5
  entropy_weight: 0.1  # So that it goes on meeting the positions that weak play leads to.
  standardize_advantages: false
network: {hidden: [128, 128], activation: relu}
evaluation: {episodes: 1000, greedy: true}
