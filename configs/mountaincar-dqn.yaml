# Drive a weak car up a hill with DQN.
total_steps: 1.2e5
env: {id: MountainCar-v0}
algorithm:
  name: dqn
  learning_rate: 3e-3
  rollout_steps: 16
  buffer_size: 5e4
  n_step: 4
  dueling: true
  epsilon_end: 0.02
  epsilon_fraction: 0.1
network: {hidden: [64, 64, 64]}
