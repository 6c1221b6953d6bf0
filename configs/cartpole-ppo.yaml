# Balance a pole with PPO.
total_steps: 98304
env: {id: CartPole-v1}
algorithm:
  name: ppo
  learning_rate: 3e-3
  rollout_steps: 32
  epochs: 5
  minibatches: 2
  entropy_weight: 0
  standardize_advantages: false  # Once every episode is perfect, it would only magnify noise.
network: {hidden: [32, 32], activation: tanh, layer_norm: null}
