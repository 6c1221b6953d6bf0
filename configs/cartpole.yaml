# Balance a pole with REINFORCE, in a fraction of a second of training.
total_steps: 1e6
stop_at_return: 495  # Solved is 475, but a policy that has only just reached it may score less.
env: {id: CartPole-v1}
algorithm: {name: reinforce, learning_rate: 0.02, schedule: constant}
network: {hidden: [32], layer_norm: null}
normalize: {observations: false, rewards: false}
