# Balance MuJoCo Playground's cart-pole with PPO. Needs the playground extra.
total_steps: 2000896
num_observers: 32
env: {id: "playground:CartpoleBalance"}
algorithm:
  name: ppo
  learning_rate: 1e-3
  rollout_steps: 64
  minibatches: 8
network: {initial_std: 0.5, activation: tanh, layer_norm: null}
