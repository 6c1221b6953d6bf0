# Balance MuJoCo Playground's cart-pole with PPO. Needs the playground extra.
total_steps: 2000896
num_observers: 32
env: {id: "playground:CartpoleBalance"}
algorithm:
  name: ppo
  rollout_steps: 64
  epochs: 4
  minibatches: 8
network: {initial_std: 0.5}
