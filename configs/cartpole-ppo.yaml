# Balance a pole with PPO.
total_steps: 98304
num_observers: 16
env: {id: CartPole-v1}
algorithm:
  name: ppo
  gamma: 0.98
  learning_rate: 1e-3
  schedule: linear
  rollout_steps: 32
  epochs: 10
  minibatches: 2
  gae_lambda: 0.8
  entropy_weight: 0
