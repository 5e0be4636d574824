"""The transpose of a sum over pairs is one program, with sinks on both sides."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jax_ops._src.core import checks
from jax_ops._src.core.signature import Arrays, Shaped
from jax_ops._src.pairs.program import (
    Builder,
    Dot,
    Emit,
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
    of_values: list[tuple[str, int, str, bool]] = []
    for sink in program.sinks:
        cotangent = builder.add(cotangents[sink.name], sink.side)
        for term in sink.terms:
            if term.values is None:
                seeds.setdefault(term.weight, []).append(Read(cotangent))
            elif term.values in linear:
                of_values.append((term.values, term.weight, cotangent, term.exact))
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

        found: dict[str, dict[tuple[str | None, bool], list[jax.Array]]] = {}

        def add(
            name: str, weight: jax.Array, values: str | None = None, exact: bool = False
        ) -> None:
            found.setdefault(name, {}).setdefault((values, exact), []).append(weight)

        if seeds and moving:
            pull = jax.linear_transpose(
                lambda *moved: outputs(list(seeds), *moved), *(given[each] for each in moving)
            )
            for read, weight in zip(moving, pull([*map(seed, seeds)]), strict=True):
                if isinstance(read, Read):
                    add(read.operand, weight)
                    continue
                if not isinstance(read, Dot):
                    raise TypeError("a distance is not linear, and cannot be transposed")
                for a, b in zip(read.rows, read.columns, strict=True):
                    for own, other in ((a, b), (b, a)):
                        if own in linear:
                            add(own, weight, other, read.exact)
        mask, *weights = outputs([0, *(weight for _, weight, *_ in of_values)])
        for (name, _, cotangent, exact), weight in zip(of_values, weights, strict=True):
            add(name, weight, cotangent, exact)

        def sink(name: str) -> Sum:
            like = linear[name]
            terms = (Term(emit(sum(own[1:], own[0])), *key) for key, own in found[name].items())
            summed = tuple(axis - rank for axis in range(rank) if like.shape[axis] != batch[axis])
            dtype = checks.widened(like.dtype)
            return Sum(f"d_{name}", program.sides[name], (*terms,), like.shape[-1], dtype, summed)

        return mask, [sink(name) for name in found]

    inputs = [*program.inputs, *(each for own in seeds.values() for each in own)]
    return builder.program(inputs, write, program.selection), builder.operands
