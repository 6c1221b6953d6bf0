# Drive a weak car up a hill, sparing the throttle, with PPO.
total_steps: 499712
env: {id: MountainCarContinuous-v0}
algorithm:
  name: ppo
  gamma: 0.999
  epochs: 4
