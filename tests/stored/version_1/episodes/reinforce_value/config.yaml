seed: 0
total_steps: 1024
stop_at_return: null
stop_rule: mean
num_observers: 4
devices: 1
deterministic: false
env:
  id: CartPole-v1
  params: {}
  time_limit: null
  time_limit_is_terminal: false
  workers: null
algorithm:
  name: reinforce
  gamma: 0.99
  learning_rate: 0.02
  schedule: constant
  max_grad_norm: null
  adam_epsilon: 1.0e-08
  rollout_steps: null
  baseline: value
  reduction: mean_over_steps
  entropy_weight: 0.0
  value_weight: 0.5
  gae_lambda: 1.0
network:
  kind: mlp
  hidden: [8]
  activation: tanh
  channels: [16]
  memory: 64
  layer_norm: null
  dropout: 0.0
  shared: false
  initial_std: 1.0
  dtype: float32
normalize:
  observations: true
  rewards: true
logging:
  sinks: []
  every_steps: 256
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
checkpoint:
  every_steps: null
  every_seconds: 300.0
  keep: 1
callbacks:
  on_episode: []
  on_step: []
