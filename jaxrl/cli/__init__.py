"""The commands, one file each. Importing them does not import JAX."""
