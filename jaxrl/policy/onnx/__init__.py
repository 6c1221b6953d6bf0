"""Translating a JAX function into an ONNX model, one primitive at a time."""

from jaxrl.support.components import import_extra

import_extra("onnx", "onnx")

from jaxrl.policy.onnx.conversion import to_onnx  # noqa: E402

__all__ = ["to_onnx"]
