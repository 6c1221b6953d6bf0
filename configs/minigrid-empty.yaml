# Cross MiniGrid's empty 8x8 room from its image with PPO. Needs `pip install minigrid`.
total_steps: 61440
env:
  id: "gymnasium:MiniGrid-Empty-8x8-v0"
  wrappers: [minigrid.wrappers:ImgObsWrapper]
  image_scale: 8  # It declares 255.
algorithm: {name: ppo}
