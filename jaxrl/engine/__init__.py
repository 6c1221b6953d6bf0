"""The compiled programs: rollout, update, chunk and evaluation, and their device layout."""
