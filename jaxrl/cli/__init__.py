"""The commands.

Each imports what it needs as it runs, so that help and bad input are answered without JAX.
"""
