"""The tangent of a program is a program, with more products. JAX differentiates the body."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from jax_ops._src.core import sharding
from jax_ops._src.core.signature import Arrays
from jax_ops._src.pairs.builder import Builder, Emit, summed_terms
from jax_ops._src.pairs.differences import centre_of
from jax_ops._src.pairs.program import (
    Best,
    Cross,
    Difference,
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
)

Run = Callable[[Program, Arrays], Arrays]
Given = Mapping[Input, jax.Array]


class Tangents:
    """Of a program's results, from their values and its operands' nonzero tangents."""

    def __init__(
        self, program: Program, operands: Arrays, tangents: Arrays, values: Arrays, run: Run
    ) -> None:
        self._program, self._values, self._run = program, values, run
        self._builder = builder = Builder(program.sides, operands)
        given = len(builder.sides)
        self._moved = {
            name: builder.add_new(t, program.sides[name]) for name, t in tangents.items()
        }
        self._linear = set(list(builder.sides)[given:])
        self._changes = {each: self._change(each) for each in program.inputs}

    def of_results(self) -> Arrays:
        """Those that are left out are zero."""
        sinks = self._program.sinks
        found = self._of_sums([sink for sink in sinks if isinstance(sink, Sum)])
        for sink in sinks:
            if isinstance(sink, Softmax):
                found |= self._of_softmax(sink)
            elif isinstance(sink, Best):
                found |= self._of_best(sink)
            elif isinstance(sink, Product):
                found |= self._of_product(sink)
        return found

    def _change(self, read: Input) -> list[Input]:
        """The inputs whose sum is this one's tangent."""
        moved = self._moved
        if moved.keys().isdisjoint(read.operands):
            return []
        if isinstance(read, Read):
            return [Read(moved[read.operand])]
        if isinstance(read, Distance):
            return self._change_of_distance(read)
        if isinstance(read, Cross):
            changes = [
                (self._change_of(a), b)
                for a, b in ((read.first, read.second), (read.second, read.first))
            ]
            return [Cross(change, other) for change, other in changes if change]
        pairs = list(zip(read.rows, read.columns, strict=True))
        terms = [(moved[a], b) for a, b in pairs if a in moved]
        terms += [(a, moved[b]) for a, b in pairs if b in moved]
        return [Dot.of(terms, read.exact)]

    def _change_of(self, difference: Difference) -> Difference | None:
        change = Difference(
            *(self._moved.get(n or "") for n in (difference.plus, difference.minus))
        )
        return change if change.operands else None

    def _change_of_distance(self, read: Distance) -> list[Input]:
        """With scales s, it is (a - b)·(u - v) for u = 2 s da + ds a, and likewise v."""
        builder = self._builder
        dtype = input_type(read, builder.operands).dtype
        own = {name: builder.operands[name].astype(dtype) for name in read.operands}
        moved = {n: builder.operands[self._moved[n]].astype(dtype) for n in own if n in self._moved}
        scales = own[read.scales][..., None, :] if read.scales else 1
        changes = {n: 2 * scales * moved[n] for n in (read.row, read.column) if n in moved}
        if read.scales in moved:
            centre = centre_of(sharding.replicated(own[read.column]))
            for name in (read.row, read.column):
                change = moved[read.scales][..., None, :] * (own[name] - centre)
                changes[name] = changes[name] + change if name in changes else change
        added = {name: builder.add_new(a, builder.sides[name]) for name, a in changes.items()}
        self._linear |= {*added.values()}
        change = Difference(added.get(read.row), added.get(read.column))
        return [Cross(Difference(read.row, read.column), change)]

    def _summed(
        self,
        write: Callable[["_Pair", Emit], Sequence[Sum]],
        more: Sequence[Input] = (),
        selection: str | None = None,
    ) -> Arrays:
        """Runs the sums that `write` makes of the weights and their tangents, less their terms
        that no tangent reaches."""
        program = self._program
        changes = [change for own in self._changes.values() for change in own]

        def traced(given: Given, emit: Emit) -> tuple[Any, Sequence[Sink]]:
            pair = _Pair(program, given, self._changes)
            # What a selection lists was kept by the mask.
            return (jnp.bool_(True) if selection else pair.weights[0]), write(pair, emit)

        tangent = self._builder.program(
            [*program.inputs, *changes, *more],
            traced,
            selection or program.selection,
            program.storage,
        )
        sinks = [
            dataclasses.replace(sink, terms=terms)
            for sink in tangent.sinks
            if (terms := tuple(t for t in sink.terms if tangent.reads([t]) & self._linear))
            and isinstance(sink, Sum)
        ]
        return self._run(tangent.keeping(sinks), self._builder.operands) if sinks else {}

    def _terms(
        self, terms: Sequence[Term], weights: Any, changes: Any, emit: Emit
    ) -> tuple[Term, ...]:
        """By the product rule, with the weights that multiply the same values added together."""
        found: dict[Term, list[jax.Array]] = {}

        def add(weight: jax.Array, like: Term, **changed: Any) -> None:
            found.setdefault(dataclasses.replace(like, weight=0, **changed), []).append(weight)

        for term in terms:
            if (change := changes(term)) is not None:
                add(change, term)
            if term.values in self._moved:
                add(weights(term), term, values=self._moved[term.values])
            if term.difference and (moved := self._change_of(term.difference)):
                add(weights(term), term, difference=moved)
        return summed_terms(found, emit)

    def _of_sums(self, sinks: Sequence[Sum]) -> Arrays:
        def write(pair: _Pair, emit: Emit) -> list[Sum]:
            return [
                dataclasses.replace(
                    sink, terms=self._terms(sink.terms, pair.weight, pair.change, emit)
                )
                for sink in sinks
            ]

        return self._summed(write) if sinks else {}

    def _of_softmax(self, sink: Softmax) -> Arrays:
        total = self._values[sink.total]
        maximum = Read(self._builder.add(self._values[sink.maximum], Side.ROW))

        def exponential(pair: _Pair) -> jax.Array:
            return jnp.exp(as_stored(pair.weight(sink.term)) - pair.given[maximum][0])

        def of_total(pair: _Pair, emit: Emit) -> list[Sum]:
            return _row_sum(sink, sink.total, exponential(pair), pair.change(sink.term), emit)

        if sink.name not in sink.results:
            return self._summed(of_total, [maximum])

        inverse = 1 / jnp.where(total == 0, 1, total)
        more = [maximum, normalizer := Read(self._builder.add(inverse, Side.ROW))]
        # The second product rounds its weights. So the scores' tangent is first shifted by its
        # mean, which may be large, and which changes no softmax.
        shift: Any = 0
        if mean := self._summed(of_total, [maximum]):
            shift = _without_influence(mean[sink.total] * inverse)
            more.append(Read(self._builder.add_new(shift, Side.ROW)))
            self._linear.add(more[-1].operand)

        def of_mean(pair: _Pair, emit: Emit) -> list[Sum]:
            weight = exponential(pair) * pair.given[normalizer][0]
            change = pair.change(sink.term) - pair.given[more[-1]][0] if mean else None
            weighted = None if change is None else weight * change
            terms = self._terms(sink.terms, lambda _: weight, lambda _: weighted, emit)
            product = Sum(sink.name, Side.ROW, terms, sink.width, sink.dtype, (), sink.rounded_to)
            return [product, *_row_sum(sink, sink.total, 1, weighted, emit)]

        found = self._summed(of_mean, more)
        if sink.total not in found:
            return found
        product, value = (each[sink.name].astype(sink.dtype) for each in (found, self._values))
        return {
            sink.name: product - value * found[sink.total],
            sink.total: total * (found[sink.total] + shift),
        }

    def _of_best(self, sink: Best) -> Arrays:
        def write(pair: _Pair, emit: Emit) -> list[Sum]:
            sums = _row_sum(sink, sink.name, 1, pair.change(sink.term), emit)
            return [dataclasses.replace(each, side=Side.PAIR) for each in sums]

        selection = self._builder.add_new(self._values[sink.indices], Side.ROW)
        return {n: a[..., 0] for n, a in self._summed(write, (), selection).items()}

    def _of_product(self, sink: Product) -> Arrays:
        def write(pair: _Pair, emit: Emit) -> list[Sum]:
            inverse = 1 / pair.weight(sink.term)
            return _row_sum(sink, sink.name, inverse, pair.change(sink.term), emit)

        return {name: self._values[name] * change for name, change in self._summed(write).items()}


class _Pair:
    """One pair's weights and their tangents, while a tangent's body is traced."""

    def __init__(
        self, program: Program, given: Given, changes: Mapping[Input, list[Input]]
    ) -> None:
        self.given = given
        moving = [each for each in program.inputs if changes[each]]

        def body(*moved: jax.Array) -> list[jax.Array]:
            values = {**given, **dict(zip(moving, moved, strict=True))}
            return [
                jnp.asarray(w) for w in program.body(*(values[each] for each in program.inputs))
            ]

        def tangent(read: Input) -> jax.Array:
            first, *rest = (given[change].reshape(given[read].shape) for change in changes[read])
            return sum(rest, first).astype(given[read].dtype)

        primals, tangents = [given[each] for each in moving], [*map(tangent, moving)]
        self.weights, self._changes = jax.jvp(body, primals, tangents)
        self._moves = [
            any(
                is_used and each in moving
                for each, is_used in zip(program.inputs, used, strict=True)
            )
            for used in (program.body.only([n]).used for n in range(len(self.weights)))
        ]

    def weight(self, term: Term) -> jax.Array:
        return self.weights[term.weight]

    def change(self, term: Term) -> Any:
        """None if it is zero."""
        return self._changes[term.weight] if self._moves[term.weight] else None


def _row_sum(sink: Sink, name: str, factor: Any, change: jax.Array | None, emit: Emit) -> list[Sum]:
    if change is None:
        return []
    return [Sum(name, Side.ROW, (Term(emit((factor * change)[None])),), 1, sink.dtype)]


def as_stored(score: jax.Array) -> jax.Array:
    """Rounded, as the maximum was. Fused with the subtraction, a large score would exceed it."""
    limits = jnp.finfo(score.dtype)
    return jax.lax.reduce_precision(score, limits.nexp, limits.nmant)


# The identity, for a tangent that the result does not depend on, but for rounding. Reverse mode
# passes nothing back through it, and so need not compute a sum that is zero.
_without_influence_p = Primitive("jax_ops_without_influence")
_without_influence_p.def_impl(lambda x: x)
_without_influence_p.def_abstract_eval(lambda aval: aval)
mlir.register_lowering(_without_influence_p, lambda _, x: [x])
batching.defvectorized(_without_influence_p)
ad.primitive_jvps[_without_influence_p] = lambda primals, _: (
    _without_influence(*primals),
    ad.Zero(jax.typeof(primals[0]).to_tangent_aval()),
)
ad.primitive_transposes[_without_influence_p] = lambda _, __: [None]


def _without_influence(tangent: jax.Array) -> jax.Array:
    return _without_influence_p.bind(tangent)
