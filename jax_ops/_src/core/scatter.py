"""A scatter that adds in a fixed order."""

import jax
import jax.numpy as jnp

from jax_ops._src.core.signature import Shape


def segment_sum(values: jax.Array, at: tuple[jax.Array, ...], table: Shape) -> jax.Array:
    """Sorted, scanned and stored once, because a GPU's scatter-add gives other bits in each run."""
    places = jnp.arange(values.shape[0], dtype=jnp.int32)
    keys = [index for index, size in zip(at, table, strict=True) if size != 1] or [at[0]]
    *keys, order = jax.lax.sort((*keys, places), num_keys=len(keys))
    is_last = jnp.append(jnp.stack([key[1:] != key[:-1] for key in keys]).any(0), True)
    segments = jnp.cumsum(jnp.roll(is_last, 1), dtype=jnp.int32)

    def add_earlier(level: jax.Array, sums: jax.Array) -> jax.Array:
        earlier = places - (1 << level)
        shares_segment = (earlier >= 0) & (segments[earlier.clip(0)] == segments)
        shares_segment = jnp.expand_dims(shares_segment, tuple(range(1, sums.ndim)))
        return sums + jnp.where(shares_segment, sums[earlier.clip(0)], 0)

    levels = 32 - jax.lax.clz(jnp.asarray(values.shape[0] - 1, jnp.int32))  # It may be symbolic.
    sums = jax.lax.fori_loop(jnp.int32(0), levels, add_earlier, values[order])
    last_only = tuple(jnp.where(is_last, i[order], n) for i, n in zip(at, table, strict=True))
    return jnp.zeros(table + values.shape[1:], values.dtype).at[last_only].set(sums, mode="drop")
