label: null
seed: 0
total_steps: 1024
stop_at_return: null
stop_rule: mean
num_observers: 4
devices: 1
deterministic: false
init_from: null
env:
  id: CartPole-v1
  params: {}
  wrappers: []
  time_limit: null
  time_limit_is_terminal: false
  mask_layout: null
  image_layout: null
  image_scale: null
  workers: null
algorithm:
  name: dqn
  gamma: 0.99
  learning_rate: 0.02
  schedule: constant
  max_grad_norm: 10.0
  adam_epsilon: 1.0e-08
  optimizer: adam
  weight_decay: 0.0
  anneal: {}
  rollout_steps: 1
  buffer_size: 400
  learning_starts: 64
  gradient_steps: null
  batch_size: 16
  n_step: 2
  tau: 1.0
  target_period: 20
  double_q: true
  dueling: false
  epsilon_start: 1.0
  epsilon_end: 0.05
  epsilon_fraction: 0.1
network:
  kind: mlp
  hidden: [8]
  activation: tanh
  channels: null
  kernels: null
  strides: null
  memory: 64
  layer_norm: null
  dropout: 0.0
  shared: false
  initial_std: null
  dtype: float32
normalize:
  observations: false
  rewards: false
logging:
  sinks: []
  every_steps: 256
  episode_share: 1.0
  info: []
  console:
    interval: 5.0
  tensorboard:
    episodes_per_second: 50.0
  wandb:
    episodes_per_second: 20.0
    project: null
    entity: null
    mode: null
    tags: []
  mlflow:
    episodes_per_second: 50.0
    tracking_uri: null
    experiment: null
  trackio:
    episodes_per_second: 50.0
    project: jaxrl
  options: {}
monitor:
  enabled: false
  interval: 1.0
  flush_interval: 5.0
evaluation:
  every_steps: null
  episodes: 4
  greedy: true
  gif: false
  scenarios: {}
  best_by: null
checkpoint:
  every_steps: null
  every_seconds: 300.0
  keep: 1
callbacks:
  on_episode: []
  on_step: []
encoding:
  version: 2
  scales: []
  image_axes: []
  action_centres: []
  action_units: []
  scaled_means: null
