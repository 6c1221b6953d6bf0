"""Finding the usual mistakes in an environment, for `jaxrl check-env`."""
