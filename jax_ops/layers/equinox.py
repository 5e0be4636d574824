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
    weight = layer.weight if layer.use_weight else None
    bias = layer.bias if layer.use_bias else None
    dtypes = [array.dtype for array in (x, weight, bias) if array is not None]
    # The stock call also explains a wrong shape.
    if x.shape != layer.shape or not x.shape or not _fused.has_kernel(*dtypes):
        y = stock(x)
    else:
        y = norm(x, weight, bias, epsilon=layer.eps, axis=tuple(range(x.ndim)))
    return y if state is _NO_STATE else (y, state)


class LayerNorm(equinox.nn.LayerNorm):
    """`equinox.nn.LayerNorm`, in one pass over memory."""

    def __call__(self, x: Any, state: Any = _NO_STATE, *, key: Any = None) -> Any:
        return _call(self, jax_ops.layer_norm, super().__call__, x, state)


class RMSNorm(equinox.nn.RMSNorm):
    """`equinox.nn.RMSNorm`, in one pass over memory."""

    def __call__(self, x: Any, state: Any = _NO_STATE, *, key: Any = None) -> Any:
        return _call(self, jax_ops.rms_norm, super().__call__, x, state)
