"""The primitives that load, add and store windows.

Each is linear, so its tangent is itself and its transpose is made of the three. An array that a
call lacks is zeros.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.interpreters import ad

from jax_ops._src.blocks import launch, reference
from jax_ops._src.blocks.reference import BlockOptions
from jax_ops._src.core import sharding
from jax_ops._src.core.operation import Names, Operation, nonzero
from jax_ops._src.core.signature import Result, Signature


def _signature(kind: str, options: BlockOptions) -> Signature:
    def axes(name: str, count: int) -> tuple[str, ...]:
        return tuple(f"{name}{axis}" for axis in range(count))

    block_shape = options.view.block_shape
    windows, block = axes("window", options.window_axes), axes("block", len(block_shape))
    array = axes("array", len(options.array_shape))
    results = (
        {"loaded": Result(windows + block, options.dtype)}
        if kind == "load"
        else {"updated": Result(array, options.dtype, merged=True)}
    )
    return Signature(
        {"offsets": (*windows, "axis"), "array": array, "blocks": windows + block, "fill": ()},
        results,
        whole=frozenset((*array, *block, "axis", *(windows if kind == "store" else ()))),
        ignores_zeros=kind == "add",
        sizes=dict(zip(array + block, options.array_shape + block_shape, strict=True)),
    )


load = Operation("block_load", functools.partial(_signature, "load"), reference.load, launch.load)
add = Operation("block_add", functools.partial(_signature, "add"), reference.add, launch.add)
store = Operation(
    "block_store", functools.partial(_signature, "store"), reference.store, launch.store
)


def _transposed_load(
    offsets: jax.Array, cotangent: jax.Array, name: str, options: BlockOptions
) -> jax.Array:
    if name == "array":
        return add({"offsets": offsets, "blocks": cotangent}, ["updated"], options)["updated"]
    ones = jnp.ones((1,) * (offsets.ndim - 1 - options.window_axes), options.dtype)
    outside = load({"offsets": offsets, "fill": ones}, ["loaded"], options)["loaded"]
    return (
        jnp.where(outside + jnp.zeros_like(cotangent) != 0, cotangent, 0)
        .astype(options.wide)
        .sum(range(ones.ndim, cotangent.ndim))
    )


def _transposed_add(
    offsets: jax.Array, cotangent: jax.Array, name: str, options: BlockOptions
) -> jax.Array:
    return (
        cotangent
        if name == "array"
        else load({"offsets": offsets, "array": cotangent}, ["loaded"], options)["loaded"]
    )


def _transposed_store(
    offsets: jax.Array, cotangent: jax.Array, name: str, options: BlockOptions
) -> jax.Array:
    rank, block = offsets.ndim - 1 - options.window_axes, options.view.block_shape
    windows = offsets.shape[rank:-1]
    each = (*(1,) * rank, *windows, *block)
    if name == "array":
        cleared = {"offsets": offsets, "array": cotangent, "blocks": jnp.zeros(each, options.dtype)}
        return store(cleared, ["updated"], options)["updated"]
    found = _transposed_add(offsets, cotangent, name, options)
    if math.prod(windows) == 1:
        return found
    # The windows' numbers go the blocks' way, and come back as each element's last writer.
    numbers = jnp.arange(1, math.prod(windows) + 1, dtype=jnp.int32).reshape(
        *each[: rank + len(windows)], *(1,) * len(block)
    )
    counting = options._replace(dtype=np.dtype(np.int32))
    written = store(
        {"offsets": offsets, "blocks": jnp.broadcast_to(numbers, each)}, ["updated"], counting
    )["updated"]
    is_last = (
        load({"offsets": offsets, "array": written}, ["loaded"], counting)["loaded"] == numbers
    )
    return jnp.where(
        sharding.conform(is_last, jax.typeof(found).update(dtype=is_last.dtype)), found, 0
    )


def _define(
    operation: Operation[BlockOptions],
    transposed: Callable[[jax.Array, jax.Array, str, BlockOptions], jax.Array],
) -> None:
    def jvp(
        primals: Sequence[jax.Array],
        tangents: Sequence[Any],
        *,
        operands: Names,
        results: Names,
        options: BlockOptions,
    ) -> tuple[list[jax.Array], list[Any]]:
        arrays = dict(zip(operands, primals, strict=True))
        moving = {n: t for n, t in nonzero(operands, tangents).items() if n != "offsets"}
        (value,) = operation(arrays, results, options).values()
        if not moving or not jnp.issubdtype(options.dtype, jnp.inexact):
            return [value], [ad.Zero(jax.typeof(value).to_tangent_aval())]
        if operation is store and "blocks" not in moving:
            moving["blocks"] = jnp.zeros_like(arrays["blocks"])
        if operation is add and "blocks" not in moving:
            change = moving["array"]
        else:
            (change,) = operation(
                moving | {"offsets": arrays["offsets"]}, results, options
            ).values()
        return [value], [sharding.conform(change, jax.typeof(value))]

    def transpose(
        cotangents: Sequence[Any],
        *arrays: Any,
        operands: Names,
        results: Names,
        options: BlockOptions,
    ) -> list[jax.Array | None]:
        named, (cotangent,) = dict(zip(operands, arrays, strict=True)), cotangents

        def of(name: str) -> jax.Array:
            aval, offsets = named[name].aval.to_ct_aval(), named["offsets"]
            rank = offsets.ndim - 1 - options.window_axes
            shared = [axis for axis in range(rank) if aval.shape[axis] == 1]
            if (
                operation is load
                and name == "array"
                and any(cotangent.shape[a] != 1 for a in shared)
            ):
                return sharding.conform(
                    _into_shared_array(offsets, cotangent, shared, options), aval
                )
            found = transposed(offsets, cotangent, name, options)
            spread = [axis for axis, size in enumerate(aval.shape) if size != found.shape[axis]]
            return sharding.conform(
                found.astype(options.wide).sum(spread, keepdims=True) if spread else found, aval
            )

        is_zero = isinstance(cotangent, ad.Zero)
        return [
            of(n) if ad.is_undefined_primal(a) and not is_zero else None for n, a in named.items()
        ]

    operation.use_rules(jvp=jvp, transpose=transpose)


def _into_shared_array(
    offsets: jax.Array, cotangent: jax.Array, shared: Sequence[int], options: BlockOptions
) -> jax.Array:
    """The members of a batch that read one array are more windows of it."""
    rank = offsets.ndim - 1 - options.window_axes
    offsets = jnp.broadcast_to(
        offsets,
        (
            *(cotangent.shape[a] if a in shared else n for a, n in enumerate(offsets.shape[:rank])),
            *offsets.shape[rank:],
        ),
    )
    offsets, cotangent = (
        jnp.moveaxis(a, shared, range(rank - len(shared), rank)) for a in (offsets, cotangent)
    )
    found = _transposed_load(
        offsets, cotangent, "array", options._replace(window_axes=options.window_axes + len(shared))
    )
    return jnp.expand_dims(found, shared)


_define(load, _transposed_load)
_define(add, _transposed_add)
_define(store, _transposed_store)
