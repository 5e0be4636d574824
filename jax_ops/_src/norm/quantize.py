"""A norm's result in eight bits."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jax_ops._src.core.checks import DType
from jax_ops._src.core.numerics import nan_where
from jax_ops._src.core.signature import Arrays

# In the order of cc/ops/norm/quantized.h.
TYPES = tuple(map(jnp.dtype, ("int8", "float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2")))


class Quantized(NamedTuple):
    """A norm's result in eight bits: `values * scale` is about `y * smooth`.

    Attributes:
      values: of `y`'s shape, in the type that `quantize` names.
      scale: float32, one for each row, with the normalized axes kept as size 1: the row's largest
        magnitude over the type's largest value. A row of zeros gets `FLT_MIN` (2^-126), so that the
        reciprocal is finite.
    """

    values: jax.Array
    scale: jax.Array


def checked_type(value: Any) -> DType:
    try:
        if (dtype := jnp.dtype(value)) in TYPES:
            return dtype
    except TypeError:
        pass
    raise TypeError(f"quantize is {value!r}; pass one of {', '.join(f'jnp.{t}' for t in TYPES)}")


def quantized(y: jax.Array, dtype: DType) -> Arrays:
    y = y.astype(jnp.float32)
    largest = 127.0 if dtype == np.int8 else float(jnp.finfo(dtype).max)
    magnitude = nan_where(jnp.isnan(y).any(-1), jnp.abs(y).max(-1, initial=0))
    # A row of zeros gets the least scale whose reciprocal is finite.
    scale = jnp.maximum(magnitude / largest, np.finfo(np.float32).tiny)
    values = (y * (1 / scale[..., None])).clip(-largest, largest)
    values = jnp.nan_to_num(jnp.round(values)) if dtype == np.int8 else values
    return {"values": values.astype(dtype), "scale": scale}


@jax.custom_jvp
def without_derivative(arrays: Arrays) -> Arrays:
    return arrays


@without_derivative.defjvp
def _refuse(*_: Any) -> Any:
    raise TypeError(
        "a norm with quantize cannot be differentiated; pass its inputs through "
        "jax.lax.stop_gradient, or leave quantize out while training"
    )
