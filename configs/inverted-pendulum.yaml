# Balance Brax's inverted pendulum with PPO. Needs the brax extra.
total_steps: 2e5
num_observers: 32
env: {id: "brax:inverted_pendulum"}
algorithm:
  name: ppo
  rollout_steps: 64
  minibatches: 8
network: {initial_std: 0.4}
