"""The measured processes. A peer's worker runs in its own environment, without jaxrl."""
