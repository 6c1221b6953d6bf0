# The classic agent-and-observers recipe, with dropout and a running reward.
total_steps: 5e6
stop_at_return: 475
stop_rule: smoothed_worst
num_observers: 4
env: {id: CartPole-v1}
algorithm: {name: reinforce, gamma: 0.99, learning_rate: 0.01, baseline: standardize, reduction: sum, schedule: constant}
network: {hidden: [128], activation: relu, dropout: 0.6, layer_norm: null}
normalize: {observations: false, rewards: false}
