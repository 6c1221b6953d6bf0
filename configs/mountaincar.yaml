# Drive a weak car up a hill with PPO.
total_steps: 999424
num_observers: 32
env: {id: MountainCar-v0}
algorithm:
  name: ppo
  learning_rate: 1e-2
  schedule: linear
  rollout_steps: 16
  epochs: 2
  minibatches: 2
  gae_lambda: 0.9
  entropy_weight: 0.03
normalize: {observations: true, rewards: true}
