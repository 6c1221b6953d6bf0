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
  name: ppo
  gamma: 0.99
  learning_rate: 0.0003
  schedule: linear
  max_grad_norm: 0.5
  adam_epsilon: 1.0e-05
  rollout_steps: 16
  epochs: 1
  minibatches: 4
  gae_lambda: 0.95
  clip: 0.2
  entropy_weight: 0.01
  value_weight: 0.5
  standardize_advantages: true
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
  enabled: true
  interval: 1.0
  flush_interval: 5.0
evaluation:
  every_steps: 512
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
