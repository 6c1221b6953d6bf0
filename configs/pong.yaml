# Atari's Pong from its pixels with PPO. Needs `pip install ale-py opencv-python-headless`.
total_steps: 8e5
num_observers: 8
env:
  id: "gymnasium:ALE/Pong-v5"
  params: {frameskip: 1, repeat_action_probability: 0}
  wrappers:
    - gymnasium.wrappers:AtariPreprocessing
    - gymnasium.wrappers:FrameStackObservation: {stack_size: 4}
algorithm:
  name: ppo
  learning_rate: 5e-4
  epochs: 2
  minibatches: 8
network:
  kind: cnn
  channels: [16, 32]
  kernels: [8, 4]
  strides: [4, 2]
  hidden: [256]
  layer_norm: null
normalize: {observations: true, rewards: false}
evaluation: {episodes: 16}
