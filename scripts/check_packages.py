"""Name every package that jaxrl needs and this Python lacks, has too old, or cannot import.

    python scripts/check_packages.py [FURTHER_PACKAGE ...]

jaxrl imports many only when it first uses them, which is too late on a GPU that is lent by the
minute. It reads pyproject.toml, so jaxrl itself need not be installed.
"""

import sys
import tomllib
from collections.abc import Iterator
from importlib import import_module, metadata
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

PYPROJECT = Path(__file__).parents[1] / "pyproject.toml"
MODULES = {
    "nvidia-ml-py": "pynvml",
    "pillow": "PIL.Image",
    "tensorboardx": "tensorboardX.proto.event_pb2",
    "pyyaml": "yaml",
    "pydantic": "pydantic.main",  # Its top level is lazy, and would import none of its own needs.
    "flax": "flax.linen",
    "matplotlib": "matplotlib.figure",
    "rich": "rich.progress",
}
"""Where importing the package's own name would fail, or would prove too little."""


def problems(needs: list[str]) -> Iterator[str]:
    for need in map(Requirement, needs):
        name = canonicalize_name(need.name)
        try:
            found = metadata.version(name)
            if not need.specifier.contains(found, prereleases=True):
                yield f"{need} is needed, and {found} is installed."
            else:
                import_module(MODULES.get(name, name.replace("-", "_")))
        except metadata.PackageNotFoundError:
            yield f"{need} is not installed."
        except Exception as error:
            yield f"{need.name} cannot be imported: {error}"


def main() -> int:
    needs = tomllib.loads(PYPROJECT.read_text(encoding="utf-8"))["project"]["dependencies"]
    found = list(problems(needs + sys.argv[1:]))
    for problem in found:
        print(problem, file=sys.stderr)
    return int(bool(found))


if __name__ == "__main__":
    sys.exit(main())
