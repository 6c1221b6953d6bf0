"""`python -m jaxrl`: the same as the `jaxrl` command."""

from jaxrl.cli.main import run

if __name__ == "__main__":
    run()
