# Swing a two-link arm above the bar with DQN.
total_steps: 1e5
env: {id: Acrobot-v1}
algorithm:
  name: dqn
  learning_rate: 3e-3
  gradient_steps: 8
  buffer_size: 1e5
  n_step: 2
  dueling: true
  epsilon_fraction: 0.05
network: {hidden: [64, 64, 64]}
normalize: {observations: false}
