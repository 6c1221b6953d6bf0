# MinAtar's Asterix with PQN.
total_steps: 2e6
num_observers: 128
env: {id: Asterix-MinAtar}
algorithm:
  name: pqn
  epochs: 1
  minibatches: 16
  epsilon_end: 0.02
network: {kind: cnn, hidden: [64]}
normalize: {rewards: false}
