"""The sums of cc/ops/pairs/device/exact_sum.h, in which a GPU collects a table's gradient."""

import math

import jax
import jax.numpy as jnp
import numpy as np

from jax_ops._src.core.signature import Shape
from jax_ops._src.pairs.scalars import Unsupported

WORDS = 65
_MOST_BYTES, _USUAL_BYTES = 128 << 20, 16 << 20
_MOST_ADDENDS = 1 << 36
"""Of one word, which cannot then overflow."""


def fit(tables: Shape) -> bool:
    return math.prod(tables) * WORDS * 8 <= _MOST_BYTES


def copy_bits(tables: Shape) -> int:
    """There are 2 to this power copies of each table."""
    return min(max(_USUAL_BYTES // (math.prod(tables) * WORDS * 8), 1).bit_length() - 1, 10)


def require_room(tables: Shape, addends: int) -> None:
    if addends // math.prod(tables[:-1]) >> copy_bits(tables) >= _MOST_ADDENDS:
        raise Unsupported("it has too many pairs for a table's exact sums")


def totals(halves: jax.Array) -> jax.Array:
    """From (..., copies, WORDS, entries, 2) of uint32, the low half first."""
    low, high = jnp.unstack(jax.lax.bitcast_convert_type(halves, jnp.int32), axis=-1)
    # With a signed low half, a small negative sum does not cancel.
    values = (high + (low < 0)).astype(jnp.float32) * np.float32(2**32) + low.astype(jnp.float32)
    root = np.float32(2.0 ** (2 * np.arange(WORDS - 1) - 75))
    root = root.reshape(*[1] * (values.ndim - 2), -1, 1)
    # The barrier keeps the two factors apart, since their product may underflow.
    finite = jax.lax.optimization_barrier(values[..., :-1, :].sum(-3, keepdims=True) * root) * root
    rises, falls = ((half[..., -1, :] != 0).any(-2) for half in (low, high))
    return (
        finite.sum((-3, -2))
        + jnp.where(rises, np.float32(np.inf), 0)
        - jnp.where(falls, np.float32(np.inf), 0)
    )
