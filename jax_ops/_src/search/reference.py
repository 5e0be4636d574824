"""The k best of each row in plain JAX: what the kernels are held to."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jax_ops._src.core.signature import Arrays
from jax_ops._src.matmul import reference
from jax_ops._src.matmul.reference import ProductOptions

UNFILLED = np.int32(2**31 - 1)
"""The index of a place that nothing fills, until the whole axis's size replaces it."""


class TopOptions(NamedTuple):
    product: ProductOptions
    k: int
    largest: bool


def rank_of(values: jax.Array, options: ProductOptions) -> jax.Array:
    """Integers in the order of the values, as in cc/core/ranked.h. A NaN distance ranks as inf."""
    values = jax.lax.stop_gradient(values)
    if options.differences:
        values = jnp.where(jnp.isnan(values), -jnp.inf, values)
    bits = jax.lax.bitcast_convert_type(values, f"int{8 * values.dtype.itemsize}")
    limits = np.iinfo(bits.dtype)
    return jnp.where(jnp.isnan(values), limits.max, jnp.where(bits < 0, limits.min - bits, bits))


def distances_to(operands: Arrays, indices: jax.Array, options: ProductOptions) -> jax.Array:
    """Minus the squared distance from each query to each of the points that its row names."""
    queries, points = operands["a"][..., None, :], operands["b"][..., None, :, :]
    named = jnp.take_along_axis(points, indices[..., None], -2, mode="clip")
    is_filled = indices != UNFILLED
    offsets = queries.astype(options.wide) - named.astype(options.wide)
    squares = jnp.square(jnp.where(is_filled[..., None], offsets, 0)).sum(-1)
    return jnp.where(is_filled, -squares, -jnp.inf)


def select(
    operands: Arrays, k: int, options: ProductOptions, first: tuple[Any, Any] = (0, 0)
) -> Arrays:
    values, mask = reference.values_and_mask(operands, options, first)
    ranks = rank_of(values, options)
    lowest = np.iinfo(ranks.dtype).min
    ranks, indices = jax.lax.top_k(ranks if mask is None else jnp.where(mask, ranks, lowest), k)
    indices = jnp.where(ranks == lowest, UNFILLED, indices)
    if options.differences:  # So that a NaN elsewhere stays out of the gradient.
        return {"values": distances_to(operands, indices, options), "indices": indices}
    chosen = jnp.take_along_axis(values, indices, -1, mode="clip")
    return {"values": jnp.where(ranks == lowest, -jnp.inf, chosen), "indices": indices}


def as_returned(found: Arrays, columns: Any, options: TopOptions) -> Arrays:
    return {
        "values": found["values"] if options.largest else -found["values"],
        "indices": jnp.minimum(found["indices"], jnp.asarray(columns, jnp.int32)),
    }


def forward(operands: Arrays, _: Iterable[str], options: TopOptions) -> Arrays:
    product = options.product
    signed = operands if options.largest else reference.negated(operands, product)
    return as_returned(select(signed, options.k, product), product.size_of("n", operands), options)
