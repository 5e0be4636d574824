"""Turns the differences of long vectors, which a distance's derivatives have, into products.

(a - b)·(u - v) is a·u + b·v - a·v - b·u, and Σ w (a - b) is a Σ w - Σ w b. Both cancel. So points
are first moved to their centre, and a pair whose points coincide is left out, for its weight may be
huge, as under a square root. Only the lowering may do that: such a pair has second derivatives.
"""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jax_ops._src.core import checks, layout
from jax_ops._src.core.signature import Arrays
from jax_ops._src.pairs.builder import Builder, Emit
from jax_ops._src.pairs.program import (
    Cross,
    Difference,
    Distance,
    Dot,
    Input,
    Program,
    Read,
    Side,
    Sink,
    Sum,
    Term,
    unrounded,
)

_SAMPLES = 32
_Given = Mapping[Input, jax.Array]


def centre_of(points: jax.Array) -> jax.Array:
    """The median of a sample, so that outliers do not move it. Nor does padding, however much there
    is, since points that repeat count once. No distance depends on it, so it has no derivative."""
    count = points.shape[-2]
    if count == 0:
        return jnp.zeros_like(points, shape=(*points.shape[:-2], 1, points.shape[-1]))
    step = jax.core.max_dim(count // _SAMPLES, 1)
    sample = jax.lax.stop_gradient(points)[..., : step * _SAMPLES : step, :]
    equal = (sample[..., :, None, :] == sample[..., None, :, :]).all(-1)
    is_earlier = layout.places(equal.shape, -1) < layout.places(equal.shape, -2)
    counts = jnp.isfinite(sample) & ~(equal & is_earlier).any(-1, keepdims=True)
    ordered = jnp.sort(jnp.where(counts, sample, jnp.inf), -2)
    is_middle = (
        layout.places(sample.shape, -2) == (counts.sum(-2, jnp.int32, keepdims=True) - 1) // 2
    )
    return jnp.where(is_middle, ordered, 0).sum(-2, keepdims=True)


def expanded(
    run: Callable[[Program, Arrays], Arrays], program: Program, operands: Arrays
) -> Arrays:
    """The same as `run`, which takes no differences."""
    terms = [term for sink in program.sinks for term in sink.terms]
    if not any(term.difference for term in terms) and Cross not in map(type, program.inputs):
        return run(program, operands)
    expansion = _Expansion(program, operands)
    return expansion.finished(run(expansion.program, expansion.builder.operands))


class _Expansion:
    def __init__(self, program: Program, operands: Arrays) -> None:
        self._original, self.builder = program, Builder(program.sides, operands)
        self._distances = {
            frozenset((each.row, each.column)): each
            for each in program.inputs
            if isinstance(each, Distance)
        }
        self._parts = functools.cache(self._signed_parts)
        self._factors: list[tuple[Sum, str, jax.Array]] = []

        crosses = [each for each in program.inputs if isinstance(each, Cross)]
        self._summands = {each: self._summands_of(each) for each in crosses}
        for term in (term for sink in program.sinks for term in sink.terms if term.difference):
            self._parts(term.difference)
        # Where a scale is not positive, points may differ though their distance is 0.
        self._is_positive = {
            name: Read(self.builder.add((operands[name] > 0).all(-1, keepdims=True), Side.CONSTANT))
            for name in filter(None, (each.scales for each in self._distances.values()))
        }
        inputs = [each for each in program.inputs if each not in crosses]
        inputs += [each for own in self._summands.values() for each in own]
        inputs += self._is_positive.values()
        self.program = self.builder.program(inputs, self._write, program.selection, program.storage)

    def finished(self, found: Arrays) -> Arrays:
        for sink, name, vectors in self._factors:
            axes = [axis - 2 for axis in sink.summed]
            part = (vectors * found.pop(name)).sum(axes, keepdims=True).astype(sink.dtype)
            found[sink.name] = found.get(sink.name, 0) + part
        return found

    def _signed_parts(self, difference: Difference) -> dict[Side, str]:
        """The operand of each side, such that the difference is their sum."""
        sides, operands = self.builder.sides, self.builder.operands
        dtype = checks.promote(
            *(checks.accumulator(operands[n].dtype) for n in difference.operands)
        )
        arrays = {sides[name]: operands[name].astype(dtype) for name in difference.operands}
        if len(arrays) == 2:
            centre = centre_of(arrays[Side.COLUMN])
            arrays = {side: array - centre for side, array in arrays.items()}
        return {
            sides[name]: self.builder.add(sign * arrays[sides[name]], sides[name])
            for name, sign in difference.signs
        }

    def _summands_of(self, cross: Cross) -> list[Input]:
        first, second = self._parts(cross.first), self._parts(cross.second)
        found: list[Input] = []
        for side in filter(second.__contains__, first):
            product = self.builder.operands[first[side]] * self.builder.operands[second[side]]
            found.append(Read(self.builder.add(product.sum(-1, keepdims=True), side)))
        terms = [
            (a[Side.ROW], b[Side.COLUMN])
            for a, b in ((first, second), (second, first))
            if Side.ROW in a and Side.COLUMN in b
        ]
        return [*found, Dot.of(terms, True)] if terms else found

    def _unless_coincident(self, value: jax.Array, given: _Given, *own: Difference) -> jax.Array:
        for distance in filter(None, (self._distances.get(frozenset(d.operands)) for d in own)):
            coincide = given[distance] == 0
            if distance.scales:
                coincide &= given[self._is_positive[distance.scales]][0]
            value = jnp.where(coincide, 0, value)
        return value

    def _write(self, given: _Given, emit: Emit) -> tuple[Any, Sequence[Sink]]:
        def value(read: Input) -> jax.Array:
            if not isinstance(read, Cross):
                return given[read]
            first, *rest = (given[each].reshape(()) for each in self._summands[read])
            return self._unless_coincident(sum(rest, first), given, read.first, read.second)

        mask, *weights = self._original.body(*map(value, self._original.inputs))
        sinks: list[Sink] = []
        for sink in self._original.sinks:
            assert isinstance(sink, Sum)
            terms = []
            for term in sink.terms:
                weight = jnp.asarray(weights[term.weight - 1])
                if not term.difference:
                    terms.append(dataclasses.replace(term, weight=emit(weight)))
                    continue
                weight = self._unless_coincident(weight, given, term.difference)
                for side, name in self._parts(term.difference).items():
                    if side is sink.side:
                        sinks.append(self._factor_of(sink, name, Term(emit(weight[None]))))
                    else:
                        terms.append(Term(emit(weight), name, True))
            is_whole = not any(t.difference for t in sink.terms)
            own = dataclasses.replace(sink, terms=tuple(terms))
            sinks += [own if is_whole else unrounded(own)] if terms else []
        return mask, sinks

    def _factor_of(self, sink: Sum, operand: str, term: Term) -> Sum:
        """The sum of the weights, which then multiplies a vector of the sink's own side."""
        vectors, name = self.builder.operands[operand], f"{sink.name}_factor{len(self._factors)}"
        self._factors.append((sink, name, vectors))
        summed = tuple(axis for axis in sink.summed if vectors.shape[axis - 2] == 1)
        return Sum(name, sink.side, (term,), 1, sink.dtype, summed)
