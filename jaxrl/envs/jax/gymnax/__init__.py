"""gymnax's environments, and any others with its interface."""
