"""Looking at one run: the `Run` object and its plots."""
