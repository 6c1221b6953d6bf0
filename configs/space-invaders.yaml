# MinAtar's SpaceInvaders with PPO.
total_steps: 7995392
num_observers: 64
env: {id: SpaceInvaders-MinAtar}
algorithm:
  name: ppo
  learning_rate: 5e-3
  epochs: 3
  minibatches: 8
  rollout_steps: 128
network: {kind: mlp, layer_norm: null}
