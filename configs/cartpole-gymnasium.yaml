# Balance a pole with PPO in Gymnasium's own CartPole, stepped by a worker process.
total_steps: 1e5
num_observers: 8
env: {id: "gymnasium:CartPole-v1"}
algorithm:
  name: ppo
  gamma: 0.98
  learning_rate: 1e-3
  rollout_steps: 32
  epochs: 20
  minibatches: 1
  gae_lambda: 0.8
  entropy_weight: 0
network: {activation: tanh, layer_norm: null}
normalize: {observations: false, rewards: false}
