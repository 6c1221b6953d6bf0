"""Storing the hyperparameters of someone's own script, which may be any objects at all."""

import io
import json
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
from ruamel.yaml import YAML

from jaxrl.config.secrets import is_secret, redact


def storable(value: Any) -> Any:
    """Plain data without secrets."""
    if isinstance(value, Mapping):
        return {str(k): storable(v) for k, v in value.items() if not is_secret(str(k), v)}
    if isinstance(value, np.ndarray | np.generic | jax.Array):
        return storable(value.tolist()) if value.dtype.kind in "biuf" else str(value)
    if isinstance(value, list | tuple):
        return [storable(item) for item in value]
    if isinstance(value, int | float | None):
        return json.loads(json.dumps(value))  # Drops a subclass, which YAML would refuse.
    return redact(str(value))


def yaml_text(plain: Mapping[str, Any]) -> str:
    text = io.StringIO()
    YAML().dump(plain, text)
    return text.getvalue()
