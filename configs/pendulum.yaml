# Swing a pendulum up and hold it with PPO.
total_steps: 999424
num_observers: 32
env: {id: Pendulum-v1}
algorithm:
  name: ppo
  gamma: 0.97
  learning_rate: 1e-3
  schedule: linear
  rollout_steps: 64
  epochs: 6
  minibatches: 4
  entropy_weight: 0
normalize: {observations: true, rewards: true}
