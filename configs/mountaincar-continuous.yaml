# Drive a weak car up a hill, sparing the throttle, with PPO.
total_steps: 499712
num_observers: 16
env: {id: MountainCarContinuous-v0}
algorithm:
  name: ppo
  gamma: 0.999
  learning_rate: 1e-3
  schedule: linear
  rollout_steps: 64
  epochs: 4
  minibatches: 4
  entropy_weight: 0
normalize: {observations: true, rewards: true}
