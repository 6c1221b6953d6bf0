# Make MuJoCo's half-cheetah run with SAC. Needs `pip install "gymnasium[mujoco]"`.
total_steps: 1e5
num_observers: 1  # With four, some seeds settle at under a third of the goal.
env: {id: "gymnasium:HalfCheetah-v5", workers: 0}
algorithm:
  name: sac
  gamma: 0.97
  learning_starts: 2500
  temperature: 0.2
  n_step: 1
  noise_color: white
normalize: {rewards: false}
evaluation: {episodes: 20}
