# Land Gymnasium's lunar lander with PPO. Needs `pip install "gymnasium[box2d]"`.
total_steps: 499712
env: {id: "gymnasium:LunarLander-v3"}
algorithm:
  name: ppo
  gamma: 0.995
  learning_rate: 1e-3
  rollout_steps: 256
  minibatches: 16
  gae_lambda: 0.98  # Any lower, and some seeds hover and never land.
  entropy_weight: 0.003
network: {layer_norm: null}
