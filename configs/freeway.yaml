# MinAtar's Freeway with PQN.
total_steps: 3e6
num_observers: 128
env: {id: Freeway-MinAtar}
algorithm:
  name: pqn
  learning_rate: 2e-3
  schedule: linear
  epochs: 1
  minibatches: 16
  q_lambda: 0.65
  epsilon_end: 0.005
network: {hidden: [128, 128], activation: relu}
