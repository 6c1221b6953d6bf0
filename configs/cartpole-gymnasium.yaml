# Balance a pole with PPO in Gymnasium's own CartPole, stepped by a worker process.
total_steps: 1e5
env: {id: "gymnasium:CartPole-v1"}
algorithm: {name: ppo}
