# Balance a pole with DQN.
total_steps: 5e4
env: {id: CartPole-v1}
algorithm:
  name: dqn
  gamma: 0.995
  learning_rate: 5e-3
  n_step: 5
  epsilon_end: 0.1
  epsilon_fraction: 0.5  # With less exploring, some seeds settle on drifting off the track.
normalize: {observations: false}
