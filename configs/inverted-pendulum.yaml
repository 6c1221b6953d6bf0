# Balance Brax's inverted pendulum with PPO. Needs the brax extra.
total_steps: 2e5
num_observers: 32
env: {id: "brax:inverted_pendulum"}
algorithm:
  name: ppo
  learning_rate: 1e-3
  schedule: linear
  rollout_steps: 64
  epochs: 8
  minibatches: 8
  entropy_weight: 0
network: {hidden: [64, 64], activation: tanh, initial_std: 0.4}
normalize: {observations: true, rewards: true}
