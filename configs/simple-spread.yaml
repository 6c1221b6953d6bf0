# Three agents cover three landmarks, with MAPPO. Needs the jaxmarl extra.
total_steps: 2048000
num_observers: 64
env: {id: "jaxmarl:MPE_simple_spread_v3"}
algorithm:
  name: ppo
  gamma: 0.95
  learning_rate: 2e-3
  schedule: linear
  rollout_steps: 32
  epochs: 2
  minibatches: 4
network: {activation: relu}
normalize: {observations: true, rewards: true}
evaluation: {episodes: 1000}
