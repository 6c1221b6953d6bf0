# Balance MuJoCo Playground's cart-pole with PPO. Needs the playground extra.
total_steps: 5e5
env: {id: "playground:CartpoleBalance"}
algorithm: {name: ppo}
