# MinAtar's Asterix with PQN.
total_steps: 2e6
num_observers: 128
env: {id: Asterix-MinAtar}
algorithm:
  name: pqn
  learning_rate: 1e-3
  schedule: linear
  rollout_steps: 32
  epochs: 1
  minibatches: 16
network: {hidden: [128, 128], activation: relu}
