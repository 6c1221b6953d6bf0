"""What algorithms are built from. They reach these through `Algorithm`'s methods."""
