"""Equinox's norm layers, on the fused kernels.

They are the stock classes but for the call. Each takes one example, and `jax.vmap` makes a batch of
them one launch. With numbers that are not real floats, the stock call runs.
"""

from collections.abc import Callable
from typing import Any

import equinox

import jax_ops
from jax_ops.layers import _fused

_NO_STATE: Any = object()


def _call(layer: Any, norm: _fused.Norm, stock: Callable[..., Any], x: Any, state: Any) -> Any:
    given = {
        name: getattr(layer, name) for name in ("weight", "bias") if getattr(layer, f"use_{name}")
    }
    # The stock call also explains a wrong shape.
    are_usual = all(
        equinox.is_array(array) and array.shape == layer.shape and _fused.has_kernel(array.dtype)
        for array in (x, *given.values())
    )
    if not (are_usual and layer.shape and _fused.is_static(layer.eps)):
        y = stock(x)
    else:
        y = norm(x, **given, epsilon=layer.eps, axis=tuple(range(x.ndim)))
    return y if state is _NO_STATE else (y, state)


class LayerNorm(equinox.nn.LayerNorm):
    """`equinox.nn.LayerNorm`, in one pass over memory."""

    def __call__(self, x: Any, state: Any = _NO_STATE, *, key: Any = None) -> Any:
        return _call(self, jax_ops.layer_norm, super().__call__, x, state)


class RMSNorm(equinox.nn.RMSNorm):
    """`equinox.nn.RMSNorm`, in one pass over memory."""

    def __call__(self, x: Any, state: Any = _NO_STATE, *, key: Any = None) -> Any:
        return _call(self, jax_ops.rms_norm, super().__call__, x, state)
