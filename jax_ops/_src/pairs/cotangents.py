"""The transpose of a sum over pairs is one program, with sinks on both sides."""

import dataclasses
from collections.abc import Container, Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jax_ops._src.core import checks
from jax_ops._src.core.signature import Arrays, Shaped
from jax_ops._src.pairs.builder import Builder, Emit, summed_terms
from jax_ops._src.pairs.program import (
    Cross,
    Difference,
    Dot,
    Input,
    Program,
    Read,
    Side,
    Sink,
    Sum,
    Term,
)


def transposed(
    program: Program, operands: Arrays, linear: Mapping[str, Shaped], cotangents: Arrays
) -> tuple[Program, Arrays]:
    """For a program of sums that is linear in some operands, whose types are given. Its results are
    their cotangents, named `d_<operand>`."""
    builder = Builder(program.sides, {**operands, **linear})
    seeds: dict[int, list[Input]] = {}
    of_values: list[tuple[str, int, Term]] = []  # The operand, a sign, and its cotangent's term.
    for sink in program.sinks:
        cotangent = builder.add(cotangents[sink.name], sink.side)
        for term in sink.terms:
            if term.difference and linear.keys() & {*term.difference.operands}:
                transpose = Term(term.weight, difference=Difference(cotangent))
                of_values += [(name, sign, transpose) for name, sign in term.difference.signs]
            elif term.difference:
                cross = Cross(term.difference, Difference(cotangent))
                seeds.setdefault(term.weight, []).append(cross)
            elif term.values is None:
                seeds.setdefault(term.weight, []).append(Read(cotangent))
            elif term.values in linear:
                of_values.append((term.values, 1, Term(term.weight, cotangent, term.exact)))
            else:  # A weight's cotangent is one more product.
                product = Dot((cotangent,), (term.values,), term.exact)
                product = product if sink.side is Side.ROW else product.exchanged()
                seeds.setdefault(term.weight, []).append(product)
    moving = [each for each in program.inputs if linear.keys() & {*each.operands}]

    # A sum over the batch counts each member, even of a term that they all share.
    rows = program.anchor(Side.ROW)
    rank = operands[rows].ndim - 2
    batch = jnp.broadcast_shapes(*(a.shape[:rank] for a in builder.operands.values()))
    if any(like.shape[:rank] != batch for like in linear.values()):
        builder.operands[rows] = operands[rows] & jnp.ones((*batch, 1, 1), bool)

    def write(given: Mapping[Input, jax.Array], emit: Emit) -> tuple[Any, Sequence[Sink]]:
        def outputs(numbers: Sequence[int], *moved: jax.Array) -> list[jax.Array]:
            values = {**given, **dict(zip(moving, moved, strict=False))}
            found = program.body.only(numbers)(*(values[each] for each in program.inputs))
            return [jnp.asarray(output) for output in found]

        def seed(number: int) -> jax.Array:
            first, *rest = (given[each] for each in seeds[number])
            return sum(rest, first).astype(program.body.outputs[number].dtype)

        found: dict[str, dict[Term, list[jax.Array]]] = {}

        def add(name: str, weight: jax.Array, like: Term) -> None:
            own = found.setdefault(name, {})
            own.setdefault(dataclasses.replace(like, weight=0), []).append(weight)

        if seeds and moving:
            pull = jax.linear_transpose(
                lambda *moved: outputs(list(seeds), *moved), *(given[each] for each in moving)
            )
            for read, weight in zip(moving, pull([*map(seed, seeds)]), strict=True):
                for name, sign, term in _transposed_input(read, linear):
                    add(name, weight if sign > 0 else -weight, term)
        mask, *weights = outputs([0, *(term.weight for *_, term in of_values)])
        for (name, sign, term), weight in zip(of_values, weights, strict=True):
            add(name, weight if sign > 0 else -weight, term)

        def sink(name: str) -> Sum:
            like = linear[name]
            terms = summed_terms(found[name], emit)
            summed = tuple(axis - rank for axis in range(rank) if like.shape[axis] != batch[axis])
            dtype = checks.widened(like.dtype)
            return Sum(
                f"d_{name}",
                program.sides[name],
                terms,
                like.shape[-1],
                dtype,
                summed,
                None if dtype == like.dtype else like.dtype,
            )

        return mask, [sink(name) for name in found]

    inputs = [*program.inputs, *(each for own in seeds.values() for each in own)]
    return builder.program(inputs, write, program.selection, program.storage), builder.operands


def _transposed_input(read: Input, linear: Container[str]) -> Iterator[tuple[str, int, Term]]:
    """For each of its linear operands, a sign and the term that the input's cotangent weighs."""
    if isinstance(read, Read):
        yield read.operand, 1, Term(0)
    elif isinstance(read, Dot):
        for own, other in zip(read.rows + read.columns, read.columns + read.rows, strict=True):
            if own in linear:
                yield own, 1, Term(0, other, read.exact)
    elif isinstance(read, Cross):
        for own_pair, pair in ((read.first, read.second), (read.second, read.first)):
            yield from (
                (n, sign, Term(0, difference=pair)) for n, sign in own_pair.signs if n in linear
            )
    else:
        raise TypeError("a distance is not linear, and cannot be transposed")
