"""Arithmetic that plain JAX spells in a way that XLA or JAX's debugger would get wrong."""

import jax
import jax.numpy as jnp


def nan_where(condition: jax.Array, values: jax.Array) -> jax.Array:
    """Makes a NaN only where one is wanted. `jax.debug_nans` would stop at the constant."""
    nans = jnp.sqrt(-condition.astype(values.dtype))
    return jnp.where(condition, nans, values)


def finite_or_zero(values: jax.Array) -> jax.Array:
    return jnp.where(jnp.isfinite(values), values, 0)


def common_offset(values: jax.Array, axis: int, where: jax.Array | None = None) -> jax.Array:
    """A number to subtract before summing along an axis, so that a large mean is not rounded.

    It is the point nearest 0 in the range of the first few elements, or of those that `where`
    keeps. So it is one of them, or 0, and one outlier does not move it.
    """
    values = jax.lax.stop_gradient(values)
    if where is None:
        few = jax.core.min_dim(8, values.shape[axis])
        values = jax.lax.slice_in_dim(values, 0, few, axis=axis)
    lowest = jnp.min(values, axis, initial=jnp.inf, where=where)
    highest = jnp.max(values, axis, initial=-jnp.inf, where=where)
    return finite_or_zero(jnp.clip(0, lowest, highest))
