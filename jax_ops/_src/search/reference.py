"""The k best of each row in plain JAX: what the kernels are held to."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jax_ops._src.core.ranking import UNFILLED, top_k
from jax_ops._src.core.signature import Arrays
from jax_ops._src.matmul.reference import WHOLE, Corner, ProductOptions, negated, values_and_mask


class TopOptions(NamedTuple):
    product: ProductOptions
    k: int
    largest: bool


def nearness(negated_squares: jax.Array) -> jax.Array:
    """As in cc/ops/matmul/arguments.h: NaN ranks after every distance."""
    bounded = negated_squares.clip(jnp.finfo(negated_squares.dtype).min)
    return jnp.where(jnp.isnan(negated_squares), -jnp.inf, bounded)


def distances_to(operands: Arrays, indices: jax.Array, options: ProductOptions) -> jax.Array:
    """Minus the squared distance from each query to each of the points that its row names."""
    queries, points = operands["a"][..., None, :], operands["b"][..., None, :, :]
    named = jnp.take_along_axis(points, indices[..., None], -2, mode="clip")
    is_filled = indices != UNFILLED
    offsets = queries.astype(options.wide) - named.astype(options.wide)
    has_slope = is_filled & jnp.isfinite(offsets).all(-1)
    squares = jnp.square(jnp.where(has_slope[..., None], offsets, 0)).sum(-1)
    squares = jnp.where(has_slope, squares, jax.lax.stop_gradient(jnp.square(offsets).sum(-1)))
    return jnp.where(is_filled, -squares, -jnp.inf)


def select(operands: Arrays, k: int, options: ProductOptions, corner: Corner = WHOLE) -> Arrays:
    values, mask = values_and_mask(operands, options, corner)
    return top_k(nearness(values) if options.differences else values, mask, k)


def as_returned(found: Arrays, columns: Any, options: TopOptions) -> Arrays:
    return {
        "values": found["values"] if options.largest else -found["values"],
        "indices": jnp.minimum(found["indices"], jnp.asarray(columns, jnp.int32)),
    }


def forward(operands: Arrays, _: Iterable[str], options: TopOptions) -> Arrays:
    product = options.product
    signed = operands if options.largest else negated(operands, product)
    found = select(signed, options.k, product)
    if product.differences:  # Anew, so that a NaN elsewhere stays out of the gradient.
        found["values"] = distances_to(operands, found["indices"], product)
    return as_returned(found, product.size_of("n", operands), options)
