# Swing a pendulum up and hold it with TD3.
total_steps: 2e4
num_observers: 2
env: {id: Pendulum-v1}
algorithm:
  name: td3
  gamma: 0.98
  gradient_steps: 1
  target_noise: 0.1
  n_step: 1
  noise_color: white
  rollout_steps: 1
network: {hidden: [64, 64], layer_norm: null}
normalize: {observations: false, rewards: false}
evaluation: {episodes: 1000}  # The return depends mostly on where the pendulum starts.
