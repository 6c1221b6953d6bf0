# Swing a pendulum up and hold it with PPO.
total_steps: 999424
num_observers: 32
env: {id: Pendulum-v1}
algorithm:
  name: ppo
  gamma: 0.97
  learning_rate: 3e-3
  rollout_steps: 64
  epochs: 4
  gae_lambda: 0.9
  entropy_weight: 0.05  # Without it, a few seeds settle on a slow way up.
  anneal: {entropy_weight: 0}
network: {hidden: [32, 32], activation: relu}
evaluation: {episodes: 1000}  # The return depends mostly on where the pendulum starts.
