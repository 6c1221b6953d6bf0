"""Training as pure functions: start, play a rollout, learn from it, evaluate."""
