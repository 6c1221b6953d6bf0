# MinAtar's SpaceInvaders with PQN.
total_steps: 4e6
num_observers: 128
env: {id: SpaceInvaders-MinAtar}
algorithm:
  name: pqn
  learning_rate: 2e-3
  schedule: linear
  epochs: 1
  minibatches: 16
  q_lambda: 0.65
  epsilon_end: 0.01
network: {kind: cnn, hidden: [64], activation: relu}
