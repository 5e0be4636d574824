"""Which elements dropout keeps. cc/ops/norm/dropout.h draws the same."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

_U32 = np.uint32


def _wide_product(a: jax.Array, b: int) -> tuple[jax.Array, jax.Array]:
    """The high and the low word, from halves, since JAX may have no 64-bit integers."""
    a_high, a_low, b_high, b_low = a >> 16, a & 0xFFFF, _U32(b >> 16), _U32(b & 0xFFFF)
    first = a_high * b_low + (a_low * b_low >> 16)
    second = a_low * b_high + (first & 0xFFFF)
    return a_high * b_high + (first >> 16) + (second >> 16), a * _U32(b)


def philox(counter: Sequence[jax.Array], key: Sequence[jax.Array]) -> tuple[jax.Array, ...]:
    """Philox4x32-10. The loop is rolled, or XLA would work out the early rounds many times over."""

    def one_round(_: Any, state: Sequence[jax.Array]) -> list[jax.Array]:
        a, b, c, d, key0, key1 = state
        (high0, low0), (high1, low1) = _wide_product(a, 0xD2511F53), _wide_product(c, 0xCD9E8D57)
        return [
            high1 ^ b ^ key0,
            low1,
            high0 ^ d ^ key1,
            low0,
            key0 + _U32(0x9E3779B9),
            key1 + _U32(0xBB67AE85),
        ]

    zero = sum(word & 0 for word in (*counter, *key))  # The carry's words must have one type.
    state = [word + zero for word in (*counter, *key)]
    return tuple(jax.lax.fori_loop(jnp.int32(0), jnp.int32(10), one_round, state)[:4])


def threshold(rate: float) -> np.uint32:
    return _U32(min(round(rate * 2**32), 2**32 - 1))


def factor(rate: float) -> float:
    return 1 / (1 - rate) if rate < 1 else 0.0


def seeds(key: jax.Array, rows: jax.Array) -> jax.Array:
    """For each row, the two words of Philox's key and the row's number."""
    leading = rows.shape[:-1]
    if isinstance(count := math.prod(leading), int) and count > 2**32:
        raise ValueError(f"x has {count} rows, too many for one dropout_key; pass at most 2^32")
    number = jnp.zeros(leading, _U32)
    for axis, size in enumerate(leading):
        number = number * jnp.asarray(size).astype(_U32) + jax.lax.broadcasted_iota(
            _U32, leading, axis
        )
    words = jnp.broadcast_to(jax.random.bits(key, (2,), _U32), (*leading, 2))
    return jnp.concatenate([words, number[..., None]], -1)


def drop(values: jax.Array, seed: jax.Array, rate: float) -> jax.Array:
    columns = jax.lax.broadcasted_iota(
        _U32, (1,) * (values.ndim - 1) + values.shape[-1:], values.ndim - 1
    )
    zero = jnp.zeros_like(columns)
    words = philox((columns >> 2, zero, seed[..., 2:], zero), (seed[..., :1], seed[..., 1:2]))
    odd = columns & 1 == 1
    random = jnp.where(
        columns & 2 == 0, jnp.where(odd, words[1], words[0]), jnp.where(odd, words[3], words[2])
    )
    return jnp.where(random >= threshold(rate), values * factor(rate), 0)
