# Connect Four by self-play, partly against earlier policies. Needs the pgx extra.
total_steps: 4096000
num_observers: 128
env: {id: "pgx:connect_four"}
agents: {earlier_share: 0.25}
algorithm:
  name: ppo
  gamma: 0.97
  learning_rate: 2e-3
  schedule: linear
  rollout_steps: 32
  epochs: 2
  minibatches: 2
  gae_lambda: 0.8
  entropy_weight: 0.05
network: {hidden: [128, 128], activation: relu}
evaluation: {episodes: 1000, greedy: true}
