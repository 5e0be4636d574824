"""`flax.linen`'s norm layers and attention, on the fused kernels.

The layers are the stock classes but for the call, and have their names, so that Linen numbers them
alike in a checkpoint. With a `mask`, an `axis_name`, or numbers that are not real floats, the stock
call runs.
"""

import inspect
from typing import Any

import jax
import jax.numpy as jnp
from flax import linen
from flax.linen.dtypes import promote_dtype

import jax_ops
from jax_ops.layers import _attention, _fused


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


def dot_product_attention(
    query: Any,
    key: Any,
    value: Any,
    bias: Any = None,
    mask: Any = None,
    broadcast_dropout: bool = True,
    dropout_rng: Any = None,
    dropout_rate: float = 0.0,
    deterministic: bool = False,
    dtype: Any = None,
    precision: Any = None,
    module: Any = None,
    force_fp32_for_softmax: bool = False,
    qk_attn_weights_einsum: Any = None,
    attn_weights_value_einsum: Any = None,
) -> jax.Array:
    """`flax.linen.dot_product_attention`, as an `attention_fn` that stores no weights.

    A query with no key gives 0. With a `module` to sow the weights in, or products of the caller's
    own, the stock function runs.
    """
    if module is not None or qk_attn_weights_einsum or attn_weights_value_einsum:
        return linen.dot_product_attention(
            query,
            key,
            value,
            bias,
            mask,
            broadcast_dropout,
            dropout_rng,
            dropout_rate,
            deterministic,
            dtype,
            precision,
            module,
            force_fp32_for_softmax,
            qk_attn_weights_einsum=qk_attn_weights_einsum,
            attn_weights_value_einsum=attn_weights_value_einsum,
        )
    query, key, value = promote_dtype(query, key, value, dtype=dtype)
    return _attention.as_flax(
        *(query, key, value, bias, mask),
        broadcast_dropout=broadcast_dropout,
        dropout_rate=0.0 if deterministic else dropout_rate,
        dropout_key=dropout_rng,
        precision=precision,
    )
