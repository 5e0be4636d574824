"""`flax.nnx`'s norm layers and attention, on the fused kernels.

The layers are the stock classes but for the call. With a `mask`, an `axis_name`, or numbers that
are not real floats, the stock call runs.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from flax.nnx.nn.dtypes import promote_dtype

import jax_ops
from jax_ops.layers import _attention, _fused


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
    promote_dtype: Any = promote_dtype,
    is_causal: bool = False,
) -> jax.Array:
    """`flax.nnx.dot_product_attention`, as an `attention_fn` that stores no weights.

    A query with no key gives 0. With a `module` to sow the weights in, the stock function runs.
    """
    if module is not None:
        causal: dict[str, Any] = {"is_causal": True} if is_causal else {}  # Flax 0.12.1 lacks it.
        return nnx.dot_product_attention(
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
            promote_dtype,
            **causal,
        )
    query, key, value = promote_dtype((query, key, value), dtype=dtype)
    return _attention.as_flax(
        *(query, key, value, bias, mask),
        broadcast_dropout=broadcast_dropout,
        dropout_rate=0.0 if deterministic else dropout_rate,
        dropout_key=dropout_rng,
        precision=precision,
        is_causal=is_causal,
    )
