"""Gymnasium's environments, which run in worker processes."""
