# MinAtar's SpaceInvaders with PPO.
total_steps: 7995392
num_observers: 64
env: {id: SpaceInvaders-MinAtar}
algorithm:
  name: ppo
  learning_rate: 5e-3
  schedule: linear
  epochs: 3
  minibatches: 8
network: {hidden: [64, 64], activation: relu}
normalize: {rewards: true}
