# Fetch the key and open the door in Navix's 5x5 room with PPO. Needs the navix extra.
total_steps: 307200
env:
  id: "navix:Navix-DoorKey-5x5-v0"
  params: {observation_fn: symbolic_first_person}
  image_scale: 10  # It declares 255.
algorithm:
  name: ppo
  gamma: 0.95
  learning_rate: 1e-3
  entropy_weight: 0.04  # Wins are rare at first, and some seeds settle before they find enough.
  epochs: 4
  rollout_steps: 128
network: {kind: mlp, activation: tanh, layer_norm: null}
normalize: {observations: true, rewards: false}
