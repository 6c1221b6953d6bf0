"""Importing what a config names, and optional dependencies."""

import sys
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any

from jaxrl.errors import InputError, did_you_mean


def import_object(reference: str, key: str) -> Any:
    """Resolve `my_module:name`, the value of config key `key`. The current folder is searched."""
    module_name, _, attribute = reference.partition(":")
    if not module_name or not attribute:
        raise InputError(f"{key}: {reference!r} is not of the form my_module:name.")
    # `python -m` searches the current folder and an installed script does not; make them agree.
    if "" not in sys.path and str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))
    try:
        module = import_module(module_name)
    except Exception as error:
        cause = f"{type(error).__name__}: {error}"
        raise InputError(f"{key}: cannot import {module_name!r} ({cause}).") from error
    if not hasattr(module, attribute):
        hint = did_you_mean(attribute, dir(module))
        raise InputError(f"{key}: {module_name!r} has no {attribute!r}. {hint}")
    return getattr(module, attribute)


def missing_extra(extra: str, *packages: str) -> InputError:
    # The name jaxrl on PyPI is another project's, so the command names the packages themselves.
    return InputError(
        f"This needs jaxrl's {extra!r} extra. Install it with: pip install {' '.join(packages)}"
    )


def import_extra(module: str, extra: str) -> ModuleType:
    """Import an optional dependency whose package is named as its module."""
    try:
        return import_module(module)
    except ImportError as error:
        raise missing_extra(extra, module.partition(".")[0]) from error
