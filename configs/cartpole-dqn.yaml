# Balance a pole with DQN.
total_steps: 5e4
env: {id: CartPole-v1}
algorithm: {name: dqn}
