"""`flax.linen`'s norm layers, on the fused kernels.

They are the stock classes but for the call, and have their names, so that Linen numbers them alike
in a checkpoint. With a `mask`, an `axis_name`, or numbers that are not real floats, the stock call
runs.
"""

import inspect
from typing import Any

import jax
import jax.numpy as jnp
from flax import linen

import jax_ops
from jax_ops.layers import _fused


def _call(layer: Any, norm: _fused.Norm, stock: Any, x: Any, mask: Any, *names: str) -> jax.Array:
    x = jnp.asarray(x)
    dtypes = (x.dtype, layer.param_dtype, x.dtype if layer.dtype is None else layer.dtype)
    if not _fused.suits_flax(layer, mask, *dtypes):
        # Without Linen's wrapper, or interceptors would see the call twice.
        return inspect.unwrap(stock.__call__)(layer, x, mask=mask)
    shape = [x.shape[axis] for axis in _fused.sorted_axes(layer.feature_axes, x.ndim)]
    parameters = [
        layer.param(name, getattr(layer, f"{name}_init"), shape, layer.param_dtype)
        if getattr(layer, f"use_{name}")
        else None
        for name in names
    ]
    promoted = jnp.result_type(x, *(array for array in parameters if array is not None))
    dtype = promoted if layer.dtype is None else layer.dtype
    return _fused.as_flax(norm, layer, x, *parameters, dtype=dtype)


class LayerNorm(linen.LayerNorm):
    """`flax.linen.LayerNorm`, in one pass over memory."""

    @linen.compact
    def __call__(self, x: Any, *, mask: jax.Array | None = None) -> jax.Array:
        return _call(self, jax_ops.layer_norm, super(), x, mask, "scale", "bias")


class RMSNorm(linen.RMSNorm):
    """`flax.linen.RMSNorm`, in one pass over memory."""

    @linen.compact
    def __call__(self, x: Any, *, mask: jax.Array | None = None) -> jax.Array:
        return _call(self, jax_ops.rms_norm, super(), x, mask, "scale")
