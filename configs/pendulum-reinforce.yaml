# Swing a pendulum up and hold it with REINFORCE and a learned baseline.
total_steps: 8e6
env: {id: Pendulum-v1}
algorithm:
  name: reinforce
  gamma: 0.95
  learning_rate: 0.01
  baseline: value
  reduction: mean_over_steps
network: {hidden: [32, 32], activation: tanh, layer_norm: null}
evaluation: {episodes: 1000}  # The return depends mostly on where the pendulum starts.
