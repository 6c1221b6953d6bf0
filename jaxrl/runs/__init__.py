"""A run on disk: its folder, logs and checkpoints."""
