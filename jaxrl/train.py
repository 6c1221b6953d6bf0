"""`python -m jaxrl.train`: the same as `jaxrl train`."""

import sys

from jaxrl.cli.main import run

if __name__ == "__main__":
    run(["train", *sys.argv[1:]])
