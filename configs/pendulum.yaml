# Swing a pendulum up and hold it with PPO.
total_steps: 499712
num_observers: 32
env: {id: Pendulum-v1}
algorithm:
  name: ppo
  gamma: 0.95
  learning_rate: 2e-3
  schedule: linear
  rollout_steps: 64
  epochs: 8
  minibatches: 8
  entropy_weight: 0
normalize: {observations: true, rewards: true}
