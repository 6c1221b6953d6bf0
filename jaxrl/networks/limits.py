"""Refusing a network that would take hours merely to trace."""

from jaxrl.config.schema import NetworkConfig
from jaxrl.support.errors import InputError

_MOST_LAYERS = 256
_SMALL_IMAGE = 32
"""A kernel or a stride of up to this is allowed on any image, which is padded to suit it."""


def check_sizes(config: NetworkConfig, longest_side: int) -> None:
    """`longest_side` is that of the observation's images. Memory is checked once it is traced."""
    for key in ("hidden", "channels", "kernels", "strides") if config.kind == "cnn" else ["hidden"]:
        sizes = config[key] or ()
        if len(sizes) > _MOST_LAYERS:
            raise InputError(
                f"network.{key} has {len(sizes):,} layers, and at most {_MOST_LAYERS} are allowed. "
                "Give one number for each layer, as in [64, 64]."
            )
        largest = max(sizes, default=0)
        if key in ("kernels", "strides") and largest > max(longest_side, _SMALL_IMAGE):
            raise InputError(
                f"network.{key}: {largest:,} is more than the image's side, {longest_side}."
            )
