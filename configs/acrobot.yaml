# Swing a two-link arm above the bar with REINFORCE.
total_steps: 3e6
stop_at_return: -100
num_observers: 16
env: {id: Acrobot-v1}
algorithm: {name: reinforce, gamma: 0.99, learning_rate: 0.01, baseline: leave_one_out}
network: {hidden: [32], activation: tanh}
normalize: {observations: true}
