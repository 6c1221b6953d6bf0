# Swing a two-link arm above the bar with PPO.
total_steps: 1e6
env: {id: Acrobot-v1}
algorithm: {name: ppo}
