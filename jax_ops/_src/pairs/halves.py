"""Makes float32 operands fit a GPU's float16 matrix units.

float16 has TF32's ten bits of fraction, at twice its speed, but little range. So each vector is
scaled by a power of two, its *unit*, which the formula multiplies back in. Where all of float32's
bits count, a number is the sum of a high and a low half, and a product is three products of those.
"""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jax_ops._src.core.numerics import finite_or_zero

BOX = 64
"""How many elements of a vector a main loop fetches at once."""
_PACK = 8
"""Vectors must be whole packs of 16 bytes."""
_TOP = 12
"""A vector's largest element is scaled to about 2 to this power."""


class Scaled(NamedTuple):
    halves: jax.Array
    unit: jax.Array | None = None


def is_native(*arrays: jax.Array) -> bool:
    return len({array.dtype for array in arrays}) == 1 and arrays[0].dtype.itemsize == 2


def as_they_are(*arrays: jax.Array) -> list[Scaled]:
    return [Scaled(padded(array, _PACK)) for array in arrays]


def for_dot(
    firsts: Sequence[jax.Array], seconds: Sequence[jax.Array], exact: bool, inner_axes: int = 0
) -> list[Scaled]:
    """Two vectors of halves, whose dot product times both units is the sum of the arrays'."""
    axis = -2 - inner_axes
    first, second = (padded(_joined(own, axis), _PACK) for own in (firsts, seconds))
    sizes = _feature_sizes(second, {second.ndim + axis, *lacking(first, second)})
    (a, a_unit), (b, b_unit) = _normalized(first * sizes), _normalized(second * (1 / sizes))
    # The smallest terms go first, since the units truncate. An infinity must meet no low half.
    left = [_low(a), _high(finite_or_zero(a))] * exact + [_high(a)]
    right = [_high(finite_or_zero(b)), _low(b)] * exact + [_high(b)]
    return [
        Scaled(*(jnp.moveaxis(each, axis, -2) for each in (jnp.concatenate(pieces, -1), unit)))
        for pieces, unit in ((left, a_unit), (right, b_unit))
    ]


def for_values(
    values: jax.Array, exact: bool, inner_axes: int, summed: Sequence[int]
) -> tuple[Scaled, jax.Array | None]:
    """As `Values` in device/products.h has them, and what must multiply each result's vector. The
    kernel sums over the `summed` axes of the batch, so that is the same along them."""
    if is_native(values) and not exact:
        return as_they_are(values)[0], None
    axis = -2 - inner_axes
    place = values.ndim + axis
    shared = {place, *(each + (each >= place) for each in summed)}
    sizes = _feature_sizes(values := _joined([values], axis), shared)
    scaled, unit = _normalized(values * (1 / sizes))
    if exact:
        boxes = padded(scaled, BOX).reshape(*values.shape[:-1], -1, BOX)
        # An infinity goes with the low halves, which meet only the weights' high ones.
        low = jnp.where(jnp.isfinite(boxes), _low(boxes), _high(boxes))
        pieces = jnp.concatenate([low, _high(finite_or_zero(boxes))], -1).reshape(
            *values.shape[:-1], -1
        )
    else:
        pieces = padded(_high(scaled), _PACK)
    pieces, unit, sizes = (jnp.moveaxis(each, axis, -2) for each in (pieces, unit, sizes))
    return Scaled(pieces, unit), sizes


def _joined(arrays: Sequence[jax.Array], axis: int) -> jax.Array:
    """With the side's axis where the user has it, or XLA would first make a transposed copy."""
    return jnp.concatenate([jnp.moveaxis(a, -2, axis).astype(jnp.float32) for a in arrays], -1)


def padded(array: jax.Array, multiple: int) -> jax.Array:
    return jnp.pad(array, [*[(0, 0)] * (array.ndim - 1), (0, -array.shape[-1] % multiple)])


def transposed(values: jax.Array) -> jax.Array:
    return padded(values.mT, _PACK)


def lacking(array: jax.Array, other: jax.Array) -> list[int]:
    """The axes along which the other is longer. What is taken from the other must not differ
    along them, or the array would be expanded."""
    return [axis for axis in range(array.ndim - 1) if array.shape[axis] < other.shape[axis]]


def _feature_sizes(vectors: jax.Array, axes: set[int]) -> jax.Array:
    """A feature that is small in every vector, as it is in other units, must not be scaled away."""
    sizes = jnp.abs(finite_or_zero(vectors))
    relative = sizes * (1 / _power_below(sizes.max(-1, keepdims=True)))
    return _power_below(relative.max(sorted(axes), keepdims=True), lowest=-60)


def _normalized(vectors: jax.Array) -> tuple[jax.Array, jax.Array]:
    unit = _power_below(jnp.abs(finite_or_zero(vectors)).max(-1, keepdims=True)) * np.float32(
        2.0**-_TOP
    )
    return vectors * (1 / unit), unit


def _power_below(sizes: jax.Array, lowest: int = _TOP - 126) -> jax.Array:
    """Of two, and within what can be inverted."""
    bits = jax.lax.bitcast_convert_type(sizes, jnp.int32) & 0x7F800000
    return jax.lax.bitcast_convert_type(bits.clip(127 + lowest << 23, 253 << 23), jnp.float32)


def _high(array: jax.Array) -> jax.Array:
    return array.astype(jnp.float16)


def _low(array: jax.Array) -> jax.Array:
    # XLA would drop a conversion to float16 and back.
    return _high(finite_or_zero(array - jax.lax.reduce_precision(array, 8, 10)))
