"""The schema, and reading it from presets, files and overrides. Nothing here imports JAX."""
