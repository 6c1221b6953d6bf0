# Balance Brax's inverted pendulum with PPO. Needs the brax extra.
total_steps: 2e5
env: {id: "brax:inverted_pendulum"}
algorithm: {name: ppo}
