# MinAtar's Breakout with PQN.
total_steps: 9998336
num_observers: 128
env: {id: Breakout-MinAtar}
algorithm:
  name: pqn
  epochs: 1
  minibatches: 16
  q_lambda: 0.85
  epsilon_end: 0.01
network: {hidden: [128, 128], kind: mlp}
normalize: {rewards: false}
