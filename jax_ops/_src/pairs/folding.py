"""Folds an axis of the batch into the rows, the columns or the values, if only those have it.

Then a `vmap` over single queries fills tiles, the gradient of a shared operand is not held for each
member, and a `vmap` over values works out each weight once, in its gradient too.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp

from jax_ops._src.core.signature import Arrays, resized
from jax_ops._src.pairs import graph
from jax_ops._src.pairs.program import ANCHORS, Dot, Program, Side, Sink, Softmax, Sum, is_short

Run = Callable[[Program, Arrays], Arrays]
_MANY_ROWS, _MANY_COLUMNS = 1024, 128
"""They fill their tiles as they are, and folding may copy them."""
_LINEAR = {"add", "add_any", "sub", "neg", "reduce_sum", "convert_element_type"}
_LINEAR |= {"broadcast_in_dim", "reshape", "squeeze"}


def folded(
    run: Run, sums_members: bool, program: Program, operands: Arrays, axis: int = 0
) -> Arrays:
    """The same as `run`, for a program with sinks of rows, and anchors that are all True. With
    `sums_members`, `run` holds no result for each member that a sink sums over."""
    rank = operands[program.anchor(Side.ROW)].ndim - 2
    if axis == rank:
        return run(program, operands)
    fold = _Fold(
        functools.partial(folded, run, sums_members, axis=axis + 1), program, operands, axis
    )
    rows, columns = (operands[program.anchor(side)].shape[-2] for side in (Side.ROW, Side.COLUMN))
    summing = [sink for sink in program.sinks if axis - rank in sink.summed]
    others = [sink for sink in program.sinks if sink not in summing]
    if fold.having and summing:
        own = _Fold(fold.then, program.keeping(summing), operands, axis)
        if own.suits_dots():
            rest = (
                folded(run, sums_members, program.keeping(others), operands, axis) if others else {}
            )
            return own.into_dots() | rest
        is_needless = sums_members and columns >= _MANY_COLUMNS
        if not others and not is_needless and fold.suits(Side.COLUMN):
            return fold.into(Side.COLUMN)
    elif fold.having and rows < _MANY_ROWS and fold.suits(Side.ROW):
        return {n: _parted(a, axis, -2, fold.size) for n, a in fold.into(Side.ROW).items()}
    elif fold.having and fold.suits_values():
        return fold.into_values()
    return fold.then(program, operands)


class _Fold:
    """The ways to fold one axis. `then` runs what comes of it."""

    def __init__(self, then: Run, program: Program, operands: Arrays, axis: int) -> None:
        self.then, self._program, self._axis = then, program, axis
        self._terms = [term for sink in program.sinks for term in sink.terms]
        read = program.reads(self._terms)
        self._operands = {name: array for name, array in operands.items() if name in read}
        sizes = {name: array.shape[axis] for name, array in self._operands.items()}
        self.size = max(sizes.values())
        self.having = {name for name, size in sizes.items() if size > 1} - {*ANCHORS}

    def suits(self, side: Side) -> bool:
        sides, operands = self._program.sides, self._operands
        own = {name for name in operands if sides[name] is side}
        has_pairs = any(len(sides[name].value) == 2 for name in operands)
        # An operand of that side which lacks the axis is expanded, and so must be small.
        are_small = all(is_short(operands[name].shape[-1]) for name in own - self.having)
        fits = self.size * operands[self._program.anchor(side)].shape[-2] < 2**30
        return self.having <= own and are_small and fits and not has_pairs

    def into(self, side: Side) -> Arrays:
        own = {name for name in self._operands if self._program.sides[name] is side}
        return self.then(self._program, self._joined(own, -2))

    def suits_values(self) -> bool:
        weights = (dataclasses.replace(term, values=None) for term in self._terms)
        has_one_term = all(len(sink.terms) == 1 for sink in self._program.sinks)
        # Long vectors keep the matrix units busy as they are, and joined would fit no kernel.
        widths = [self._operands[name].shape[-1] for name in self.having]
        gains = all(is_short(width) or width * self.size <= 128 for width in widths)
        return gains and has_one_term and self.having.isdisjoint(self._program.reads(weights))

    def into_values(self) -> Arrays:
        program, size = self._program, self.size
        widened = {sink.name for sink in program.sinks if sink.terms[0].values in self.having}
        sinks = tuple(_widened(s, size) if s.name in widened else s for s in program.sinks)
        found = self.then(dataclasses.replace(program, sinks=sinks), self._joined(self.having, -1))
        return found | {name: _parted(found[name], self._axis, -1, size) for name in widened}

    def suits_dots(self) -> bool:
        """Whether the sum over the axis can be taken inside some dot products. The gradient of a
        batch of values is like that."""
        program, having = self._program, self.having
        batched = [not having.isdisjoint(each.operands) for each in program.inputs]
        are_dots = all(
            isinstance(each, Dot) and having >= {*each.operands}
            for each in itertools.compress(program.inputs, batched)
        )
        if not having or not are_dots or any(term.values in having for term in self._terms):
            return False
        degrees = dict(zip(program.body.inputs, map(float, batched), strict=True))
        mask, *weights = graph.evaluate(program.body.outputs, degrees, _degrees, lambda _: 0.0)
        return bool(mask == 0 and set(weights) == {1})

    def into_dots(self) -> Arrays:
        return self.then(self._program, self._joined(self.having, -1))

    def _joined(self, names: set[str], into: int) -> Arrays:
        """With the axis as the slower part of these operands' negative axis `into`."""

        def joined(array: jax.Array) -> jax.Array:
            axis, last = self._axis, array.ndim + into
            full = jnp.broadcast_to(array, resized(array, axis, self.size).shape)
            moved = jnp.moveaxis(full, axis, into - 1)
            return jnp.expand_dims(jax.lax.collapse(moved, last - 1, last + 1), axis)

        return {
            name: joined(a) if name in names else jax.lax.slice_in_dim(a, 0, 1, axis=self._axis)
            for name, a in self._operands.items()
        }


def _degrees(equation: graph.Equation, *degrees: float) -> list[float]:
    """Of its results as homogeneous polynomials, or NaN where that is not plain to see."""
    is_linear = equation.name in _LINEAR and len(set(degrees)) == 1
    if equation.name == "mul" or not any(degrees):
        found = sum(degrees)
    elif is_linear or (equation.name == "div" and not degrees[1]):
        found = degrees[0]
    else:
        found = math.nan
    return [found] * len(equation.outputs)


def _widened(sink: Sink, times: int) -> Sink:
    assert isinstance(sink, Sum | Softmax)
    return dataclasses.replace(sink, width=sink.width * times)


def _parted(array: jax.Array, axis: int, out_of: int, size: int) -> jax.Array:
    shape = [*array.squeeze(axis).shape]
    shape[out_of:] = size, shape[out_of] // size, *shape[out_of:][1:]
    return jnp.moveaxis(array.reshape(shape), out_of - 1, axis)
