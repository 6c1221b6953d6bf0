"""Training on environments that run in Python."""
