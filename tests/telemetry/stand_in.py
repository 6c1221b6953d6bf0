"""Builds stand_in.c, a libnvidia-ml.so.1 with a card at 10% and a card at 90%."""

import shutil
import subprocess
from pathlib import Path

import pytest


def build_stand_in(folder):
    """Return the library's path. A process with `folder` on LD_LIBRARY_PATH sees its GPUs."""
    compiler = shutil.which("cc") or shutil.which("gcc") or shutil.which("clang")
    if compiler is None:
        pytest.skip("needs a C compiler")
    library = folder / "libnvidia-ml.so.1"
    # No soname: with one, loading it here would hand its GPUs to every later test.
    source = Path(__file__).with_suffix(".c")
    subprocess.run([compiler, "-shared", "-fPIC", "-o", library, source], check=True)
    return library
