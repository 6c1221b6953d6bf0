"""Plain algorithms, for work that must equal a peer's or must not move with jaxrl's defaults."""

from typing import Any

from jaxrl.config.loading import load_config
from jaxrl.config.raw import flatten


def textbook(config: dict[str, Any]) -> dict[str, Any]:
    """With no normaliser, layer norm or schedule but those that `config` asks for."""
    loaded = load_config(config)
    return {key: loaded.value_of(key) for key in loaded.left_out} | flatten(config)
