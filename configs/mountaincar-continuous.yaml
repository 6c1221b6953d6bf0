# Drive a weak car up a hill, sparing the throttle, with PPO.
total_steps: 499712
env: {id: MountainCarContinuous-v0}
algorithm:
  name: ppo
  gamma: 0.999
  learning_rate: 1e-3
network: {activation: tanh, layer_norm: null}
