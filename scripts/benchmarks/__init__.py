"""What is behind benchmark.py. Only the workers import JAX."""
