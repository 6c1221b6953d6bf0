# Drive a weak car up a hill with PPO.
total_steps: 999424
num_observers: 16
env: {id: MountainCar-v0}
algorithm:
  name: ppo
  learning_rate: 1e-3
  schedule: linear
  rollout_steps: 16
  epochs: 4
  minibatches: 2
  gae_lambda: 0.98
  entropy_weight: 0
normalize: {observations: true, rewards: true}
