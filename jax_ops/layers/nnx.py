"""`flax.nnx`'s norm layers, on the fused kernels.

They are the stock classes but for the call. With a `mask`, an `axis_name`, or numbers that are not
real floats, the stock call runs.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from flax.nnx.nn.dtypes import promote_dtype

import jax_ops
from jax_ops.layers import _fused


def _call(
    layer: Any, norm: _fused.Norm, stock: Callable[..., Any], x: Any, mask: Any, *parameters: Any
) -> jax.Array:
    given = [None if parameter is None else parameter[...] for parameter in parameters]
    promoted, *given = layer.promote_dtype((x, *given), dtype=layer.dtype)
    present = [array.dtype for array in (promoted, *given) if array is not None]
    dtype = jnp.result_type(*present) if layer.dtype is None else layer.dtype
    if not _fused.suits_flax(layer, mask, dtype, *present):
        return stock(x, mask=mask)
    # Widening changes no value, and the kernel does it without a copy.
    x = jnp.asarray(x)
    only_widens = layer.promote_dtype is promote_dtype and x.dtype.itemsize < promoted.itemsize
    x = x if only_widens and _fused.has_kernel(x.dtype) else promoted
    return _fused.as_flax(norm, layer, x, *given, dtype=dtype)


class LayerNorm(nnx.LayerNorm):
    """`flax.nnx.LayerNorm`, in one pass over memory."""

    def __call__(self, x: Any, *, mask: jax.Array | None = None) -> jax.Array:
        return _call(self, jax_ops.layer_norm, super().__call__, x, mask, self.scale, self.bias)


class RMSNorm(nnx.RMSNorm):
    """`flax.nnx.RMSNorm`, in one pass over memory."""

    def __call__(self, x: Any, mask: jax.Array | None = None) -> jax.Array:
        return _call(self, jax_ops.rms_norm, super().__call__, x, mask, self.scale)
