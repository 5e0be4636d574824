"""Works through one device's share of a product in chunks that fit a budget of memory."""

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jax_ops._src.core.signature import Arrays, Shape, Shaped, resized
from jax_ops._src.matmul.reference import Corner, ProductOptions

BUDGET_BYTES = 128 << 20

Axis = int | str
"""A leading axis by its number, or "m" or "n"."""


class Chunk(NamedTuple):
    operands: Arrays
    results: Mapping[str, Shaped]
    """The types of what is wanted from it."""
    options: ProductOptions
    corner: Corner

    @property
    def leading(self) -> Shape:
        rank = self.operands["a"].ndim - 2
        return jnp.broadcast_shapes(*(array.shape[:rank] for array in self.operands.values()))

    def position(self, axis: Axis, name: str, like: Shaped) -> int | None:
        """Of `axis` in an operand or a result, unless that lacks it or broadcasts along it."""
        core = self.options.axes_of(name)
        if isinstance(axis, str):
            if axis not in core:
                return None
            axis = len(like.shape) - len(core) + core.index(axis)
        return axis if like.shape[axis] != 1 else None

    def cut(self, axis: Axis, start: Any, length: int) -> "Chunk":
        def operand(name: str, array: jax.Array) -> jax.Array:
            at = self.position(axis, name, array)
            return array if at is None else jax.lax.dynamic_slice_in_dim(array, start, length, at)

        def result(name: str, like: Shaped) -> Shaped:
            at = self.position(axis, name, like)
            return resized(like, at, length, self.options.wide if at is None else None)

        return Chunk(
            {name: operand(name, array) for name, array in self.operands.items()},
            {name: result(name, like) for name, like in self.results.items()},
            self.options,
            {side: first + start if side == axis else first for side, first in self.corner.items()},
        )

    def extent(self, axis: Axis) -> int:
        if isinstance(axis, str):
            return self.options.size_of(axis, self.operands)
        return self.leading[axis]


Cut = tuple[Axis, int] | None
"""An axis and the length of its pieces, or None for a chunk that is small enough."""


def best_cut(whole: Chunk, sides: str, element_bytes: int, budget: int | None = None) -> Cut:
    """For work that takes `element_bytes` for each combination of the leading axes and `sides`."""
    axes: list[Axis] = [*range(len(whole.leading)), *sides]
    extents = {axis: whole.extent(axis) for axis in axes}
    pieces = math.prod(extents.values()) * element_bytes / (budget or BUDGET_BYTES)
    if pieces <= 1 or max(extents.values()) == 1:
        return None

    def cost(axis: Axis) -> tuple[bool, int]:
        """One cut should be enough, and leave the least for every chunk to go through again."""
        arrays = {**whole.operands, **whole.results}.items()
        repeated = (like for name, like in arrays if whole.position(axis, name, like) is None)
        return extents[axis] < pieces, sum(math.prod(like.shape) for like in repeated)

    axis = min((axis for axis, extent in extents.items() if extent > 1), key=cost)
    return axis, even_length(extents[axis], int(extents[axis] / pieces))


def even_length(extent: int, longest: int) -> int:
    """Of the fewest pieces, about equal, and whole tiles if they can be."""
    unit = 128 if longest >= 128 else 1
    count = -(-extent // max(longest - longest % unit, 1))
    return -(-extent // (count * unit)) * unit


def over_chunks(
    compute: Callable[[Chunk], Arrays], whole: Chunk, sides: str, element_bytes: int
) -> Arrays:
    return over_cuts(compute, whole, lambda chunk: best_cut(chunk, sides, element_bytes), {})


def over_cuts(
    compute: Callable[[Chunk], Arrays], whole: Chunk, choose: Callable[[Chunk], Cut], into: Arrays
) -> Arrays:
    """Joins the chunks' results along the axes that they have, and sums them over the others.

    Those that `into` has are added to it.
    """
    if not (cut := choose(whole)):
        found = compute(whole)
        found = {name: found[name].astype(like.dtype) for name, like in whole.results.items()}
        return {name: into[name] + part if name in into else part for name, part in found.items()}
    axis, length = cut
    places = {name: whole.position(axis, name, like) for name, like in whole.results.items()}

    def add(whole: Chunk, totals: Arrays, start: Any, length: int) -> Arrays:
        so_far = {name: totals[name] for name in totals if places[name] is None}
        so_far |= {
            name: jax.lax.dynamic_slice_in_dim(totals[name], start, length, at)
            for name in into
            if (at := places[name]) is not None
        }
        found = over_cuts(compute, whole.cut(axis, start, length), choose, so_far)

        def placed(name: str, part: jax.Array, at: int) -> jax.Array:
            shape = whole.results[name].shape
            total = totals[name] if name in totals else jax.lax.empty(shape, part.dtype)
            return jax.lax.dynamic_update_slice_in_dim(total, part, start, at)

        return {n: found[n] if at is None else placed(n, found[n], at) for n, at in places.items()}

    # The last chunk goes first. It may be shorter, and it starts the sums, which need no zeros.
    count = (whole.extent(axis) - 1) // length
    totals = add(whole, into, count * length, whole.extent(axis) - count * length)
    # Or XLA may unroll the loop, and hold two chunks at once.
    factors = {name: whole.operands[name] for name in "ab"}
    totals, factors = jax.lax.optimization_barrier((totals, factors))
    later = whole._replace(operands=whole.operands | factors)
    return jax.lax.fori_loop(
        jnp.int32(0), _trips(count), lambda i, sums: add(later, sums, i * length, length), totals
    )


def _trips(count: int) -> jax.Array:
    """The loop's count, which on the CPU is hidden from XLA if it is 1.

    XLA would replace such a loop by its body. The barrier above keeps that from running beside the
    first chunk on a GPU, but the CPU's back end drops barriers, and would hold both chunks at once.
    """
    if count > 1:
        return jnp.int32(count)
    return jax.lax.platform_dependent(
        jnp.int32(count), cpu=jax.lax.optimization_barrier, default=lambda trips: trips
    )
