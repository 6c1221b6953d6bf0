# Swing a two-link arm above the bar with PPO.
total_steps: 999424
num_observers: 32
env: {id: Acrobot-v1}
algorithm:
  name: ppo
  rollout_steps: 128
  epochs: 6
  minibatches: 8
  gae_lambda: 0.94
  entropy_weight: 0
network: {activation: tanh, layer_norm: null}
