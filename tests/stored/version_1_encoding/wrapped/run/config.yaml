label: null
seed: 0
total_steps: 512
stop_at_return: null
stop_rule: mean
num_observers: 4
devices: 1
deterministic: false
init_from: null
env:
  id: "gymnasium:Pendulum-v1"
  params:
    g: 5.0
  wrappers: ["gymnasium.wrappers:RecordEpisodeStatistics", {"gymnasium.wrappers:FrameStackObservation": {stack_size: 2}}]
  time_limit: 20
  time_limit_is_terminal: false
  mask_layout: null
  image_layout: null
  image_scale: null
  workers: null
algorithm:
  name: ppo
  gamma: 0.99
  learning_rate: 0.02
  schedule: constant
  max_grad_norm: 0.5
  adam_epsilon: 1.0e-05
  optimizer: adam
  weight_decay: 0.0
  anneal: {}
  rollout_steps: 16
  epochs: 2
  minibatches: 2
  gae_lambda: 0.95
  clip: 0.2
  entropy_weight: 0.01
  value_weight: 0.5
  standardize_advantages: true
  target_kl: null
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
  observations: true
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
  every_steps: 256
  episodes: 4
  greedy: true
  gif: false
  scenarios:
    heavy:
      g: 12.0
  best_by: heavy
checkpoint:
  every_steps: null
  every_seconds: 300.0
  keep: 1
callbacks:
  on_episode: []
  on_step: []
encoding:
  version: 2
  scales: [1.0]
  image_axes: [0]
  action_centres: [0.0]
  action_units: [2.0]
  scaled_means: true
