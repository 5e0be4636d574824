"""Types of under eight bits, which XLA packs. Kernels move them as bytes."""

import jax
import jax.numpy as jnp

from jax_ops._src.core.checks import DType


def is_packed(dtype: DType) -> bool:
    return dtype != jnp.bool_ and jax.dtypes.itemsize_bits(dtype) < 8


def to_bytes(array: jax.Array) -> jax.Array:
    bits = jax.lax.bitcast_convert_type(array, f"uint{jax.dtypes.itemsize_bits(array.dtype)}")
    return bits.astype(jnp.uint8)


def from_bytes(array: jax.Array, dtype: DType) -> jax.Array:
    return jax.lax.bitcast_convert_type(
        array.astype(f"uint{jax.dtypes.itemsize_bits(dtype)}"), dtype
    )
