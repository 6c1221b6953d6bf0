"""A run on disk: its folder, checkpoints, tables, policy, evaluation and export."""
