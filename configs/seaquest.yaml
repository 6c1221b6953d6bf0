# MinAtar's Seaquest with PQN.
total_steps: 4997120
num_observers: 128
env: {id: Seaquest-MinAtar}
algorithm:
  name: pqn
  epochs: 1
  minibatches: 16
  q_lambda: 0.85
  epsilon_end: 0.03
network: {hidden: [128, 128], kind: mlp}
normalize: {rewards: false}
