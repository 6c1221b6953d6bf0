# Jumanji's Snake with PQN. Needs the jumanji extra.
total_steps: 5120000
num_observers: 128
env: {id: "jumanji:Snake-v1"}
algorithm:
  name: pqn
  gamma: 0.98
  epochs: 1
  minibatches: 16
  epsilon_end: 0.02
network: {kind: cnn, hidden: [64]}
normalize: {observations: false, rewards: false}
