# Balance Brax's inverted pendulum with PPO. Needs the brax extra.
total_steps: 2e5
num_observers: 32
env: {id: "brax:inverted_pendulum"}
algorithm:
  name: ppo
  learning_rate: 1e-3
  rollout_steps: 64
  epochs: 8
  minibatches: 8
network: {activation: tanh, initial_std: 0.4, layer_norm: null}
