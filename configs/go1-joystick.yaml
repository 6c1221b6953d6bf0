# Make Unitree's Go1 follow a joystick, with Playground's settings. Needs the playground extra.
total_steps: 2e8
num_observers: 8192
env: {id: "playground:Go1JoystickFlatTerrain", randomize_model: true}
algorithm:
  name: ppo
  gamma: 0.97
  learning_rate: 3e-4
  rollout_steps: 20
  epochs: 4
  minibatches: 32
  clip: 0.3
  entropy_weight: 0.01
  value_weight: 0.25  # Brax halves the value loss, and weighs that by 0.5.
  max_grad_norm: 1
  adam_epsilon: 1e-8
  schedule: constant
network:
  hidden: [512, 256, 128]
  activation: silu
  critic_inputs: [privileged_state]
  initial_std: 0.5  # Brax's squashed actions start with about this deviation.
normalize: {observations: true, rewards: false}
evaluation: {episodes: 128}
