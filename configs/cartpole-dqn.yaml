# Balance a pole with DQN.
total_steps: 5e4
num_observers: 4
env: {id: CartPole-v1}
algorithm:
  name: dqn
  gamma: 0.995
  learning_rate: 5e-3
  schedule: linear
  rollout_steps: 4
  gradient_steps: 4
  batch_size: 128
  n_step: 5
  target_period: 50
  epsilon_end: 0.1
  epsilon_fraction: 0.5  # With less exploring, some seeds settle on drifting off the track.
network: {activation: relu}
normalize: {rewards: true}
