# Recall a bit that was shown at the start, with PPO and a GRU.
total_steps: 102400
num_observers: 64
env: {id: MemoryChain-bsuite}
algorithm: {name: ppo, learning_rate: 3e-3, schedule: constant}
network: {kind: gru, hidden: [32], memory: 32, shared: true, activation: tanh, layer_norm: null}
normalize: {observations: false, rewards: false}
