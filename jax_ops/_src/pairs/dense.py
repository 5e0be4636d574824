"""A program in plain JAX, for as many pairs as can be stored."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jax_ops._src.core import checks, layout, native, ranking
from jax_ops._src.core.scatter import segment_sum
from jax_ops._src.core.signature import Arrays, Shape, Shaped
from jax_ops._src.pairs import partials
from jax_ops._src.pairs.program import (
    ANCHORS,
    Best,
    Distance,
    Dot,
    Input,
    Product,
    Program,
    Read,
    Side,
    Sink,
    Softmax,
    Sum,
    Term,
    input_type,
    is_short,
)

_HIGHEST = jax.lax.Precision.HIGHEST


class Dense:
    """Its arrays have the leading axes, then rows, then columns, any of which may broadcast."""

    def __init__(
        self,
        program: Program,
        operands: Arrays,
        platform: str | None,
        anchors: bool,
        stored: Mapping[Term, jax.Array] | None = None,
    ) -> None:
        """With `anchors`, a row or a column counts only if its anchor is True. `stored` has the
        weights of terms that a kernel has worked out and masked."""
        self._stored = stored or {}
        self._program, self._operands, self._platform = program, operands, platform
        self._rounds = platform is not None and native.runs_gpu_kernels(platform)
        rows, columns = (operands[program.anchor(side)] for side in (Side.ROW, Side.COLUMN))
        self._rank = rows.ndim - 2
        self._columns = columns.shape[-2]
        self._chosen = operands[program.selection] if program.selection else None
        pairs = self._columns if self._chosen is None else self._chosen.shape[-1]
        self._pairs = (rows.shape[-2], pairs)

        self._inputs = [self._input(each) for each in program.inputs]
        masks = [self._output(0), *(self._spread(name)[..., 0] for name in ANCHORS if anchors)]
        if self._chosen is not None:
            masks.append(self._chosen != ranking.UNFILLED)
        self._mask = functools.reduce(jnp.logical_and, masks)

    def partials(self, sink: Sink, types: Mapping[str, Shaped]) -> Arrays:
        if isinstance(sink, Sum):
            parts = [self._sum(sink, term, types[sink.name].shape) for term in sink.terms]
            found = {sink.name: sum(parts[1:], parts[0])}
        elif isinstance(sink, Softmax):
            found = self._softmax(sink)
        elif isinstance(sink, Product):
            found = {sink.name: self._weight(sink.term, 1).prod(-1, keepdims=True)}
        else:
            found = self._best(sink)
        return {
            name: jnp.broadcast_to(found[name], types[name].shape).astype(dtype)
            for name, (_, dtype) in sink.results.items()
        }

    def _spread(self, name: str) -> jax.Array:
        """An operand, with axes for both sides."""
        array, side = self._operands[name], self._program.sides[name]
        if side is Side.TRANSPOSED:
            return array.swapaxes(-2, -3)
        if side is Side.COLUMN and self._chosen is not None:
            places = self._chosen[..., None]
            return jnp.take_along_axis(array[..., None, :, :], places, -2, mode="clip")
        missing = [self._rank + i for i, axis in enumerate("mn") if axis not in side.value]
        return jnp.expand_dims(array, missing)

    def _input(self, read: Input) -> jax.Array:
        dtype = input_type(read, self._operands).dtype
        if isinstance(read, Read):
            array = self._spread(read.operand)
            return array if array.dtype == dtype else array.astype(dtype)
        if isinstance(read, Distance):
            row, column, *scales = (self._spread(name).astype(dtype) for name in read.operands)
            return math.prod(scales, start=jnp.square(row - column)).sum(-1)
        assert isinstance(read, Dot)
        products = [
            self._dot(a, b, read.exact, dtype) for a, b in zip(read.rows, read.columns, strict=True)
        ]
        return sum(products[1:], products[0])

    def _dot(self, row: str, column: str, exact: bool, dtype: Any) -> jax.Array:
        a, b = self._operands[row], self._operands[column]
        exact |= is_short(a.shape[-1]) or dtype == jnp.float64
        if a.dtype != b.dtype or a.dtype == dtype or self._chosen is not None:
            a, b = (self._rounded(array.astype(dtype), exact) for array in (a, b))
        if self._chosen is not None:
            chosen = jnp.take_along_axis(
                b[..., None, :, :], self._chosen[..., None], -2, mode="clip"
            )
            return jnp.matmul(chosen, a[..., None], precision=_HIGHEST)[..., 0]
        return jnp.matmul(a, b.mT, precision=_precision(exact), preferred_element_type=dtype)

    def _rounded(self, array: jax.Array, exact: bool) -> jax.Array:
        """A value and its derivatives must see the same products, whoever multiplies."""
        return jax.lax.reduce_precision(array, 8, 10) if self._rounds and not exact else array

    def _output(self, number: int) -> jax.Array:
        """XLA merges what the outputs have in common."""
        body = self._program.body.only([number])
        used = [array for array, is_used in zip(self._inputs, body.used, strict=True) if is_used]

        def function(*values: jax.Array) -> jax.Array:
            given = iter(values)
            return jnp.asarray(
                body(*(next(given) if is_used else None for is_used in body.used))[0]
            )

        return _over_leading(function, used, self._rank + 2)

    def _weight(self, term: Term, otherwise: float) -> jax.Array:
        weight = self._output(term.weight)
        mask = jnp.expand_dims(self._mask, range(self._mask.ndim, weight.ndim))
        weight = jnp.where(mask, weight, jnp.asarray(otherwise, weight.dtype))
        shape = weight.shape
        return jnp.broadcast_to(
            weight, (*shape[: self._rank], *self._pairs, *shape[self._rank + 2 :])
        )

    def _sum(self, sink: Sum, term: Term, shape: Shape) -> jax.Array:
        weight = self._stored[term] if term in self._stored else self._weight(term, 0)
        summed = tuple(self._rank + axis for axis in sink.summed)
        # A term that lacks an axis of the batch still counts once for each member.
        members = self._operands[self._program.anchor(Side.ROW)].shape[: self._rank]
        others = self._operands[self._program.anchor(Side.COLUMN)].shape[: self._rank]
        batch = [a if a != 1 else b for a, b in zip(members, others, strict=True)]
        full = [
            batch[axis] if axis in summed and size == 1 else size
            for axis, size in enumerate(weight.shape)
        ]
        weight = jnp.broadcast_to(weight, full)
        if term.place is not None:
            return self._placed(sink, weight, self._output(term.place), summed)
        if self._chosen is not None:
            if term.values:
                weight = weight[..., None] * self._spread(term.values).astype(weight.dtype)
            if sink.side is Side.COLUMN:
                return self._scattered(weight, summed, [self._chosen_columns()])
        elif term.values:
            weight = weight if sink.side is Side.ROW else weight.mT
            return _times_values(weight, self._values(term.values), term.exact, summed)
        reduced = [self._rank + i for i, axis in enumerate("mn") if axis not in sink.side.value]
        total = weight.sum((*summed, *reduced), keepdims=True).squeeze(reduced)
        return total.swapaxes(-2, -3) if sink.side is Side.TRANSPOSED else total

    def _values(self, name: str) -> jax.Array:
        program = self._program
        return program.without_absent(self._operands, self._operands[name], program.sides[name])

    def _chosen_columns(self) -> tuple[jax.Array, int]:
        assert self._chosen is not None
        return self._chosen.clip(0, self._columns - 1), self._columns

    def _placed(
        self, sink: Sum, weight: jax.Array, place: jax.Array, summed: Sequence[int]
    ) -> jax.Array:
        weight = jnp.broadcast_to(weight, jnp.broadcast_shapes(weight.shape, place.shape))
        # Members that share their places are cheaper to sum than to scatter.
        weight = weight.sum([axis for axis in summed if place.shape[axis] == 1], keepdims=True)
        indices = [(layout.places(weight.shape, -2), self._pairs[0])] * (sink.side is Side.ROW)
        if sink.side is Side.COLUMN:
            every = (layout.places(weight.shape, -1), self._columns)
            indices = [every if self._chosen is None else self._chosen_columns()]
        return self._scattered(weight[..., None], summed, [*indices, (place, sink.width)])[..., 0]

    def _scattered(
        self, weight: jax.Array, summed: Sequence[int], indices: Sequence[tuple[jax.Array, int]]
    ) -> jax.Array:
        """After the batch, the result has an axis for each of `indices`, of the length with it."""
        *pairs, width = weight.shape
        leading = [1 if axis in summed else size for axis, size in enumerate(pairs[:-2])]
        places = [
            layout.places(tuple(pairs), axis) * int(size != 1) for axis, size in enumerate(leading)
        ]
        flat = tuple(
            jnp.broadcast_to(i, pairs).ravel() for i in (*places, *(i for i, _ in indices))
        )
        shape, rows = (*leading, *(n for _, n in indices)), weight.reshape(math.prod(pairs), width)
        if self._platform == "cpu":  # There XLA's own scatter adds in order.
            return jnp.zeros((*shape, width), rows.dtype).at[flat].add(rows)
        return segment_sum(rows, flat, shape)

    def _softmax(self, sink: Softmax) -> Arrays:
        scores, limits = self._weight(sink.term, -jnp.inf), jnp.finfo(sink.dtype)
        # Not `nanmax`, on which XLA can abort when `compute_on` sends it from a GPU to the host.
        numbers = jnp.where(jnp.isnan(scores), -jnp.inf, scores)
        maximum = numbers.max(-1, keepdims=True, initial=limits.min)
        maximum = jnp.fmin(maximum, limits.max)
        weights = jnp.exp(scores - maximum)
        found = {sink.maximum: maximum, sink.total: weights.sum(-1, keepdims=True)}
        if sink.term.values:
            values = self._values(sink.term.values)
            found[sink.name] = _times_values(weights, values, sink.term.exact, ())
        return found

    def _best(self, sink: Best) -> Arrays:
        scores = self._weight(sink.term, -jnp.inf)
        mask = jnp.broadcast_to(self._mask, scores.shape)
        if sink.k == 1:
            indices = jnp.where(mask, layout.places(scores.shape, -1), ranking.UNFILLED)
            lists = {sink.name: scores, sink.indices: indices}
            return partials.merged(
                sink, {n: jnp.moveaxis(a[..., None], -2, 0) for n, a in lists.items()}
            )
        if not isinstance(self._columns, int) or self._columns < sink.k:
            padding = [(0, 0)] * (scores.ndim - 1) + [(0, sink.k)]
            scores, mask = jnp.pad(scores, padding), jnp.pad(mask, padding)
        found = ranking.top_k(scores, mask, sink.k)
        return {sink.name: found["values"], sink.indices: found["indices"]}


def _precision(exact: bool) -> jax.lax.Precision:
    return _HIGHEST if exact else jax.lax.Precision.DEFAULT


def _times_values(
    weight: jax.Array, values: jax.Array, exact: bool, summed: Sequence[int]
) -> jax.Array:
    """The second product, summed over some of the leading axes too."""
    dtype = checks.promote(weight.dtype, checks.accumulator(values.dtype))
    factors = values.dtype if weight.dtype == values.dtype else dtype
    leading = [*range(weight.ndim - 2)]
    kept = [axis for axis in leading if axis not in summed]
    i, j, r = range(len(leading), len(leading) + 3)
    product = jnp.einsum(
        weight.astype(factors),
        [*leading, i, j],
        values.astype(factors),
        [*leading, j, r],
        [*kept, i, r],
        precision=_precision(exact or is_short(values.shape[-1])),
        preferred_element_type=dtype,
    )
    return jnp.expand_dims(product, summed)


def _over_leading(
    function: Callable[..., jax.Array], arrays: Sequence[jax.Array], rank: int
) -> jax.Array:
    """Maps over leading axes that broadcast, without expanding any."""
    if not rank:
        return function(*arrays)
    axes = [None if array.shape[0] == 1 else 0 for array in arrays]
    shared = [a[0] if axis is None else a for a, axis in zip(arrays, axes, strict=True)]

    def inner(*own: jax.Array) -> jax.Array:
        return _over_leading(function, own, rank - 1)

    return jax.vmap(inner, axes)(*shared) if 0 in axes else inner(*shared)[None]
