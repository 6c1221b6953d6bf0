# Connect Four by self-play. Needs the pgx extra.
total_steps: 2048000
num_observers: 128
env: {id: "pgx:connect_four"}
algorithm:
  name: ppo
  gamma: 0.9
  epochs: 2
network: {hidden: [128, 128], kind: mlp, layer_norm: null}
normalize: {rewards: false}
evaluation: {episodes: 1000, greedy: true}
