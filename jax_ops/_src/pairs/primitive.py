"""The engine's one primitive, whose derivatives bind it again."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.interpreters import ad

from jax_ops._src.core import sharding
from jax_ops._src.core.operation import Names, Operation, nonzero
from jax_ops._src.core.partitioning import Shard
from jax_ops._src.core.signature import Arrays, Shaped
from jax_ops._src.pairs import chunks, cotangents, differences, launch, partials, tables
from jax_ops._src.pairs.program import Program, Side, Sum, rounded_to, unrounded
from jax_ops._src.pairs.tangents import Tangents


def run(program: Program, operands: Arrays) -> Arrays:
    """All of its results."""
    return operation(operands, [name for sink in program.sinks for name in sink.results], program)


def _all_types(program: Program, operands: Mapping[str, Shaped]) -> dict[str, Shaped]:
    """Of every result, wanted or not."""
    results = {name: dtype for sink in program.sinks for name, (_, dtype) in sink.results.items()}
    axes = operation.signature(program).axes(operands, results)
    return {name: jax.ShapeDtypeStruct(axes.shape(name), dtype) for name, dtype in results.items()}


def _partials(program: Program, operands: Arrays, serve: Callable[..., Arrays]) -> Arrays:
    def served(program: Program, operands: Arrays) -> Arrays:
        read = operation.signature(program).reads(n for s in program.sinks for n in s.results)
        operands = {name: array for name, array in operands.items() if name in read}
        return serve(tables.sparse(program), operands, _all_types(program, operands))

    found = differences.expanded(served, program, operands)
    return {
        n: jnp.broadcast_to(found[n], t.shape) for n, t in _all_types(program, operands).items()
    }


def _plain(operands: Arrays, results: Iterable[str], program: Program) -> Arrays:
    program = program.giving([*results])
    found = _partials(
        program, operands, functools.partial(chunks.run, platform=None, is_padded=False)
    )
    for sink in program.sinks:
        found = partials.finished(sink, found)
    return found


def _kernel(
    operands: Arrays, results: Mapping[str, Shaped], program: Program, shard: Shard
) -> Arrays:
    program = program.giving(results)
    if "n" in shard.assignment or any(
        results[s.name].dtype != rounded_to(s) for s in program.sinks if rounded_to(s)
    ):  # The devices' parts are still to be merged.
        program = dataclasses.replace(program, sinks=tuple(map(unrounded, program.sinks)))
    is_padded = any(shard.padded_size(label) != shard.sizes[label] for label in shard.assignment)
    serve = functools.partial(launch.run, platform=shard.platform, is_padded=is_padded)
    found = _partials(program, operands, serve)
    columns = operands[program.anchor(Side.COLUMN)].shape[-2]
    for sink in program.sinks:
        if "n" in shard.assignment and not isinstance(sink, Sum):
            own = partials.shifted(sink, found, shard.first("n", columns))
            parts = {name: shard.gather("n", own[name][None], 0) for name in sink.results}
            found |= partials.merged(sink, parts)
        found = partials.finished(sink, found)
    return {name: found[name].astype(like.dtype) for name, like in results.items()}


def _jvp(
    primals: Sequence[jax.Array],
    tangents: Sequence[Any],
    *,
    operands: Names,
    results: Names,
    options: Program,
) -> tuple[list[jax.Array], list[Any]]:
    program, arrays = options.giving(results), dict(zip(operands, primals, strict=True))
    # The values are bound apart, so that under `grad` they do not depend on the tangents.
    values = run(program, arrays)
    changes = Tangents(program, arrays, nonzero(operands, tangents), values, run).of_results()
    avals = {name: jax.typeof(values[name]).to_tangent_aval() for name in results}
    return [values[name] for name in results], [
        sharding.conform(changes[name], aval) if name in changes else ad.Zero(aval)
        for name, aval in avals.items()
    ]


def _transpose(
    given: Sequence[Any], *arrays: Any, operands: Names, results: Names, options: Program
) -> list[jax.Array | None]:
    named, seeds = dict(zip(operands, arrays, strict=True)), nonzero(results, given)
    linear = {name: a.aval for name, a in named.items() if ad.is_undefined_primal(a)}
    known = {name: array for name, array in named.items() if name not in linear}
    program = options.giving(seeds)
    if not all(isinstance(sink, Sum) for sink in program.sinks):
        # A user's `linear_transpose` of a softmax's mean, which is linear in its values.
        zeros = {name: ad.zeros_like_aval(aval) for name, aval in linear.items()}
        found = jax.vjp(lambda own: operation(known | own, seeds, program), zeros)[1](seeds)[0]
        return [found.get(name) for name in operands]
    found = run(*cotangents.transposed(program, known, linear, seeds)) if seeds else {}
    return [
        sharding.conform(found[f"d_{name}"], linear[name].to_ct_aval())
        if f"d_{name}" in found
        else None
        for name in operands
    ]


operation = Operation("pairs", Program.signature, _plain, _kernel)
operation.use_rules(jvp=_jvp, transpose=_transpose)
