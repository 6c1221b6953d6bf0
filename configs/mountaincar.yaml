# Drive a weak car up a hill with PPO.
total_steps: 1e6
env: {id: MountainCar-v0}
algorithm: {name: ppo}
