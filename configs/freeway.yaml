# MinAtar's Freeway with PQN.
total_steps: 3e6
num_observers: 128
env: {id: Freeway-MinAtar}
algorithm:
  name: pqn
  epochs: 1
  minibatches: 16
  epsilon_end: 0.005
network: {hidden: [128, 128], kind: mlp}
normalize: {rewards: false}
