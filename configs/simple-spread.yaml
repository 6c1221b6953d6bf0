# Three agents cover three landmarks, with MAPPO. Needs the jaxmarl extra.
total_steps: 2048000
num_observers: 64
env: {id: "jaxmarl:MPE_simple_spread_v3"}
algorithm:
  name: ppo
  gamma: 0.95
  epochs: 2
network: {layer_norm: null}
evaluation: {episodes: 1000}
