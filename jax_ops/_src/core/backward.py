"""The backward operation of an operation that saves all of its operands."""

import dataclasses
from collections.abc import Callable, Hashable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jax_ops._src.core.checks import DType, accumulator
from jax_ops._src.core.operation import Names, Operation
from jax_ops._src.core.partitioning import Shard
from jax_ops._src.core.signature import Arrays, Result, Shaped, Signature


class Gradient(NamedTuple):
    name: str
    dtype: DType
    summed: tuple[int, ...]
    """The axes that it is summed over."""


class BackwardOptions(NamedTuple):
    forward: Any
    gradients: tuple[Gradient, ...]


def cotangents_in(operands: Arrays) -> Arrays:
    return {n.removeprefix("d_"): array for n, array in operands.items() if n.startswith("d_")}


class Backward[Options: Hashable]:
    """Supplies `derivatives.define`'s rules from the forward definition and a backward kernel.

    The kernel takes the operands, the saved results and the cotangents, named `d_<result>`. It
    gives the gradients, named `d_<operand>`.
    """

    def __init__(
        self,
        forward: Operation[Options],
        kernel: Callable[[Arrays, Mapping[str, Shaped], Options, Shard], Arrays],
    ) -> None:
        def local(
            operands: Arrays, results: Mapping[str, Shaped], options: BackwardOptions, shard: Shard
        ) -> Arrays:
            found = kernel(operands, results, options.forward, shard)
            return {name: found[name].astype(like.dtype) for name, like in results.items()}

        self._forward = forward
        self._operation = Operation(f"{forward.name}_backward", self._signature, self._plain, local)

    def pushforward(
        self, saved: Arrays, tangents: Arrays, names: Names, options: Options
    ) -> Arrays:
        # Under `vmap`, only one of an operand and its tangent may have the batch.
        primals, changes = {}, {}
        for name, tangent in tangents.items():
            primals[name], changes[name] = jnp.broadcast_arrays(saved[name], tangent)

        def function(moved: Arrays) -> Arrays:
            return self._define(saved | moved, names, options)

        return jax.jvp(function, (primals,), (changes,))[1]

    def pullback(
        self,
        saved: Arrays,
        cotangents: Arrays,
        wanted: Mapping[str, Shaped],
        options: Options,
        *,
        plain: bool = False,
    ) -> Arrays:
        def summed(shape: tuple[int, ...]) -> tuple[int, ...]:
            return tuple(axis - len(shape) for axis, size in enumerate(shape) if size == 1)

        if not cotangents or not wanted:
            return {}
        specs = tuple(
            Gradient(f"d_{n}", like.dtype, summed(like.shape)) for n, like in wanted.items()
        )
        values = (self._operation.plain if plain else self._operation)(
            saved | {f"d_{name}": cotangent for name, cotangent in cotangents.items()},
            (name for name, *_ in specs),
            BackwardOptions(options, specs),
        )
        return cotangents_in(values)

    def _define(self, arrays: Arrays, names: Names, options: Options) -> Arrays:
        operands = self._forward.signature(options).operands
        values = self._forward.definition(
            {name: array for name, array in arrays.items() if name in operands}, names, options
        )
        return {name: values[name] for name in names}

    def _signature(self, options: BackwardOptions) -> Signature:
        forward = self._forward.signature(options.forward)
        saved = {name: result.axes for name, result in forward.results.items()}
        return dataclasses.replace(
            forward,
            operands={**forward.operands, **saved, **{f"d_{n}": axes for n, axes in saved.items()}},
            results={
                name: Result(forward.operands[name[2:]], dtype, summed=summed)
                for name, dtype, summed in options.gradients
            },
        )

    def _plain(self, operands: Arrays, names: Names, options: BackwardOptions) -> Arrays:
        axes, cotangents = self._signature(options).axes(operands, names), cotangents_in(operands)
        widened = {
            name: a.astype(accumulator(a.dtype)) if jnp.issubdtype(a.dtype, jnp.floating) else a
            for name, a in operands.items()
        }

        def one_for_each(name: str) -> jax.Array:
            """Members of a batch that share an operand may each want their own gradient of it."""
            array = widened[name[2:]]
            return jnp.broadcast_to(array, jnp.broadcast_shapes(array.shape, axes.shape(name)))

        def weighted(primals: Arrays) -> Any:
            values = self._define(widened | primals, tuple(cotangents), options.forward)
            terms = ((values[name], widened[f"d_{name}"]) for name in cotangents)
            return sum((value.astype(weight.dtype) * weight).sum() for value, weight in terms)

        found = jax.grad(weighted)({name[2:]: one_for_each(name) for name in names})
        return {
            name: found[name[2:]].sum(summed, keepdims=True)
            for name, _, summed in options.gradients
            if name in names
        }
