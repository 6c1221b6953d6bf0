# Swing a pendulum up and hold it with SAC.
total_steps: 12000
num_observers: 8
env: {id: Pendulum-v1}
algorithm:
  name: sac
  learning_starts: 500
  batch_size: 64
  tau: 0.05
  n_step: 1
  rollout_steps: 1
  temperature: 1.0
network: {hidden: [64, 64]}
normalize: {observations: false, rewards: false}
evaluation: {episodes: 1000}  # The return depends mostly on where the pendulum starts.
