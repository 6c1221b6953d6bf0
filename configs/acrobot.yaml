# Swing a two-link arm above the bar with REINFORCE.
total_steps: 3e6
stop_at_return: -79  # Solved is -100, but a policy that has only just reached it may score less.
num_observers: 64  # A random policy rarely succeeds, and learning waits for the first success.
env: {id: Acrobot-v1}
algorithm:
  name: reinforce
  learning_rate: 0.02
  adam_epsilon: 0.01  # Until then the gradient is rounding error, which Adam must not amplify.
  schedule: constant
network: {hidden: [32], activation: tanh, layer_norm: null}
normalize: {rewards: false}
