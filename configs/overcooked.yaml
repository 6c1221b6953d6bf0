# Two cooks serve soup in Overcooked's cramped room. Needs the jaxmarl extra.
total_steps: 1024000
num_observers: 32
env: {id: "jaxmarl:overcooked", params: {layout: cramped_room}}
agents: {shaping: shaped_reward, shaping_steps: 500000}
algorithm:
  name: ppo
  gamma: 0.98
  learning_rate: 1.5e-3
  rollout_steps: 64
  epochs: 2
network: {critic_inputs: [observation], kind: mlp, activation: tanh, layer_norm: null}  # Each cook sees the whole kitchen.
normalize: {observations: false}
