# Drive a weak car up a hill, sparing the throttle, with SAC.
total_steps: 5e4
env: {id: MountainCarContinuous-v0}
algorithm:
  name: sac
  gamma: 0.999
  learning_rate: 2e-3
  learning_starts: 5000
  gradient_steps: 1
  n_step: 8
  temperature: 0.1
  noise_color: red  # Only pushing one way for a while reaches the flag.
  rollout_steps: 1
network: {hidden: [64, 64], layer_norm: null}
normalize: {rewards: false}
