"""Gives an operation a backward kernel without giving up forward mode, as `custom_vjp` would.

The operation's JVP binds a linear *tangent* primitive. Forward mode lowers that to plain JAX;
reverse mode transposes it into the pullback, which calls the backward kernel. The tangent and
backward primitives differentiate as plain JAX, which gives every higher order.
"""

import dataclasses
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.interpreters import ad

from jax_ops._src.core import sharding
from jax_ops._src.core.operation import Names, Operation, nonzero
from jax_ops._src.core.signature import Arrays, Shaped, Signature, sum_to

_TANGENT = "d_"


def define[Options: Hashable](
    operation: Operation[Options],
    *,
    saves: Callable[[Arrays, Names, Options, Names], Collection[str]],
    pushforward: Callable[[Arrays, Arrays, Names, Options], Arrays],
    pullback: Callable[[Arrays, Arrays, Mapping[str, Shaped], Options], Arrays],
) -> None:
    """Defines the derivatives of `operation`. Tangents go by the names of their primals.

    Args:
      saves: from a call's operands, its results' names, its options and the names of the operands
        that have tangents, the names of what its derivatives need.
      pushforward: from those, and the operands' nonzero tangents, the named results' tangents.
      pullback: from those, the results' nonzero cotangents and the operands that want one, the
        operands' cotangents. One left out is zero; one of a broadcast shape is summed here.
    """

    def linear(operands: Arrays, results: Names, options: Options) -> Arrays:
        saved = {name: array for name, array in operands.items() if not name.startswith(_TANGENT)}
        names = tuple(name.removeprefix(_TANGENT) for name in results)
        return _marked(pushforward(saved, _unmarked(operands), names, options))

    tangent = Operation(
        f"{operation.name}_tangent",
        lambda options: _tangent_signature(operation.signature(options)),
        linear,
    )

    def jvp(
        primals: Sequence[jax.Array],
        tangents: Sequence[Any],
        *,
        operands: Names,
        results: Names,
        options: Options,
    ) -> tuple[list[jax.Array], list[Any]]:
        signature = operation.signature(options)
        values = dict(zip(operands, primals, strict=True))
        moving = nonzero(operands, tangents)
        to_save = saves(values, results, options, tuple(moving))
        wanted = [name for name in signature.results if name in (*results, *to_save)]
        values |= operation(values, wanted, options)
        moved = [
            _TANGENT + name
            for name in results
            if jnp.issubdtype(values[name].dtype, jnp.inexact)
            and signature.reads([name]) & moving.keys()
        ]
        saved = {name: values[name] for name in to_save if name in values}
        changes = _unmarked(tangent(saved | _marked(moving), moved, options)) if moved else {}
        avals = {name: jax.typeof(values[name]).to_tangent_aval() for name in results}
        return [values[name] for name in results], [
            sharding.conform(changes[name], aval) if name in changes else ad.Zero(aval)
            for name, aval in avals.items()
        ]

    def transpose(
        cotangents: Sequence[Any], *arrays: Any, operands: Names, results: Names, options: Options
    ) -> list[jax.Array | None]:
        named = dict(zip(operands, arrays, strict=True))
        saved = {name: array for name, array in named.items() if not name.startswith(_TANGENT)}
        wanted = {
            name: array.aval.to_ct_aval()
            for name, array in _unmarked(named).items()
            if ad.is_undefined_primal(array)
        }
        given = _unmarked(nonzero(results, cotangents))
        found = pullback(saved, given, wanted, options) if given else {}
        summed = {
            _TANGENT + name: sharding.conform(sum_to(found[name], aval.shape), aval)
            for name, aval in wanted.items()
            if name in found
        }
        return [summed.get(name) for name in operands]

    operation.use_rules(jvp=jvp)
    tangent.use_rules(transpose=transpose)


def _tangent_signature(primal: Signature) -> Signature:
    """A result's tangent reads what the result reads: the tangents, and what was saved of them."""

    def reads(result: str) -> frozenset[str]:
        operands = primal.reads([result])
        saved = {name for name in primal.results if primal.reads([name]) <= operands}
        return operands | saved | {_TANGENT + name for name in operands}

    result_axes = {name: result.axes for name, result in primal.results.items()}
    results = {n: dataclasses.replace(r, reads=reads(n)) for n, r in primal.results.items()}
    return dataclasses.replace(
        primal,
        operands={**primal.operands, **result_axes, **_marked(primal.operands)},
        results=_marked(results),
    )


def _marked(named: Mapping[str, Any]) -> dict[str, Any]:
    return {_TANGENT + name: value for name, value in named.items()}


def _unmarked(named: Mapping[str, Any]) -> dict[str, Any]:
    return {n.removeprefix(_TANGENT): value for n, value in named.items() if n.startswith(_TANGENT)}
