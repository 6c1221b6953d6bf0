"""What every package needs, and that imports no JAX: errors, messages, files and signals."""
