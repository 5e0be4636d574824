"""The order in which a top-k ranks values, in plain JAX."""

import jax
import jax.numpy as jnp
import numpy as np

from jax_ops._src.core.reductions import NO_INDEX
from jax_ops._src.core.signature import Arrays

UNFILLED = np.int32(NO_INDEX)
"""The index of a place that nothing fills, until the whole axis's size replaces it."""


def rank_of(values: jax.Array) -> jax.Array:
    """Integers in the order of the values, as in cc/core/ranked.h."""
    values = jax.lax.stop_gradient(values)
    bits = jax.lax.bitcast_convert_type(values, f"int{8 * values.dtype.itemsize}")
    limits = np.iinfo(bits.dtype)
    return jnp.where(jnp.isnan(values), limits.max, jnp.where(bits < 0, limits.min - bits, bits))


def top_k(values: jax.Array, mask: jax.Array | None, k: int) -> Arrays:
    """Along the last axis. What the mask leaves out fills no place."""
    ranks = rank_of(values)
    lowest = np.iinfo(ranks.dtype).min
    ranks, indices = jax.lax.top_k(ranks if mask is None else jnp.where(mask, ranks, lowest), k)
    indices = jnp.where(ranks == lowest, UNFILLED, indices)
    chosen = jnp.take_along_axis(values, indices, -1, mode="clip")
    return {"values": jnp.where(ranks == lowest, -jnp.inf, chosen), "indices": indices}


def merged(found: Arrays, k: int) -> Arrays:
    """The k best of each row's candidates, in order."""
    keys = ~rank_of(found["values"]), found["indices"]
    _, indices, values = jax.lax.sort((*keys, found["values"]), num_keys=2, is_stable=False)
    return {"values": values[..., :k], "indices": indices[..., :k]}
