# Recall a bit that was shown at the start, with PPO and a GRU.
total_steps: 102400
env: {id: MemoryChain-bsuite}
algorithm: {name: ppo}
network: {kind: gru}
