# Drive a weak car up a hill with PPO.
total_steps: 999424
num_observers: 32
env: {id: MountainCar-v0}
algorithm:
  name: ppo
  learning_rate: 4e-3
  rollout_steps: 16
  epochs: 3
  minibatches: 2
  # With either of these high from the start, some seeds never reach the flag.
  gae_lambda: 0.55
  entropy_weight: 0.001
  anneal: {gae_lambda: 1, entropy_weight: 0.03}
network: {activation: tanh, layer_norm: null}
