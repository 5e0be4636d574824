"""The reductions' primitives."""

import itertools
import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_ops._src.core import derivatives, layout, reductions
from jax_ops._src.core.backward import Backward
from jax_ops._src.core.operation import Operation
from jax_ops._src.core.partitioning import Shard
from jax_ops._src.core.signature import Arrays, Result, Shaped, Signature, sum_to
from jax_ops._src.reduce import reference
from jax_ops._src.reduce.kernel import Reduction
from jax_ops._src.reduce.reference import ReduceOptions


def _signature(options: ReduceOptions) -> Signature:
    def result(name: str) -> Result:
        return Result(
            (), np.dtype(np.int32) if name in reductions.INDICES else options.wide, merged=True
        )

    return Signature(
        dict.fromkeys(("x", "where"), options.labels), {n: result(n) for n in reductions.FIELDS}
    )


def _longest_run(shape: Sequence[int], axes: Sequence[int]) -> range:
    """Of reduced axes that are neighbours, but for axes of size 1."""
    kinds = itertools.groupby(range(len(shape)), lambda axis: axis in axes or shape[axis] == 1)
    runs = [[axis for axis in run if axis in axes] for is_reduced, run in kinds if is_reduced]
    best = max(filter(None, runs), key=lambda run: math.prod(shape[axis] for axis in run))
    return range(best[0], best[-1] + 1)


def _kernel_axes(stored: Arrays, shape: Sequence[int], axes: Sequence[int]) -> range:
    """A mask must vary along all of the kernel's axes or none. Rather than expand one into a large
    copy, the kernel takes only the last of them, if they are long enough to leave few parts."""
    run = _longest_run(shape, axes)
    if "where" not in stored or math.prod(shape) <= layout.LARGEST_EXPANSION_BYTES:
        return run
    varies = {axis: stored["where"].shape[axis] != 1 for axis in run if shape[axis] != 1}
    unlike = [axis for axis in varies if varies[axis] != varies[max(varies)]]
    alike = range(max(unlike, default=run.start - 1) + 1, run.stop)
    return alike if math.prod(shape[alike.start : alike.stop]) >= 64 else run


def _flat_index(
    places: Sequence[Any], sizes: Sequence[int], options: ReduceOptions, shard: Shard
) -> Any:
    """From an element's place along each reduced axis of this shard, its index among all."""
    index = 0
    for place, size, label in zip(places, sizes, options.labels, strict=True):
        index = index * shard.sizes[label] + (place + shard.first(label, size))
    return index


def _first_kept(operands: Arrays, options: ReduceOptions, shard: Shard) -> jax.Array:
    """For each result, without spreading the mask over the rows that share it."""
    shape, rank = jnp.broadcast_shapes(*(a.shape for a in operands.values())), len(options.axes)
    mask, sizes = operands["where"], shape[-rank:]
    places = [layout.places(mask.shape, a) for a in options.axes]
    kept = jnp.where(mask, _flat_index(places, sizes, options, shard), reductions.NO_INDEX)
    return jnp.broadcast_to(kept.min(options.axes), shape[:-rank])


def _forward(
    operands: Arrays, results: Mapping[str, Shaped], options: ReduceOptions, shard: Shard
) -> Arrays:
    """The kernel takes the longest run of reduced axes. The others, like its parts and like the
    other devices' shards, are more parts to merge."""
    stored = {n: jnp.moveaxis(array, options.axes, options.places) for n, array in operands.items()}
    shape = jnp.broadcast_shapes(*(array.shape for array in stored.values()))
    axes = [len(shape) + place for place in options.places]
    run = _kernel_axes(stored, shape, axes)
    reduction = Reduction(stored, run, shard.platform)
    is_alone = {*axes} <= {*run} and shard.assignment.keys().isdisjoint(options.labels)
    fields = reductions.fields_of(results)
    has_ties = "where" in operands and not {*fields}.isdisjoint(reductions.INDICES)
    if is_alone and reduction.parts == 1 and not (has_ties or reduction.is_plain):
        return {n: a.reshape(results[n].shape) for n, a in reduction.finished(results).items()}

    def as_parts(name: str, field: jax.Array) -> jax.Array:
        field = jnp.expand_dims(field, run[1:])
        if name in reductions.INDICES:
            within = jnp.unravel_index(field, shape[run.start : run.stop])
            places = [
                within[a - run.start] if a in run else layout.places(field.shape, a) for a in axes
            ]
            field = _flat_index(places, [shape[axis] for axis in axes], options, shard)
        field = jnp.moveaxis(field, axes, range(len(axes)))
        return field.reshape(math.prod(field.shape[: len(axes)]), -1)

    parts = {name: as_parts(name, field) for name, field in reduction.fields(fields).items()}
    if has_ties:
        parts = reductions.among_kept(parts, _first_kept(operands, options, shard).reshape(1, -1))
    for label in options.labels:
        parts = {name: shard.gather(label, field, 0) for name, field in parts.items()}
    return {
        name: reductions.finish(parts, name).reshape(like.shape) for name, like in results.items()
    }


def _mean(values: jax.Array, operands: Arrays, options: ReduceOptions, shard: Shard) -> jax.Array:
    """Over the kept entries of all the shards."""
    # Given a constant count, XLA on a GPU fuses this sum into the pass that uses it.
    count: Any = math.prod(shard.sizes[label] for label in options.labels)
    if "where" in operands:
        values = jnp.where(operands["where"], values, 0)
        count = jnp.maximum(jnp.expand_dims(operands["count"], options.axes), 1)
    for axis, label in zip(options.axes, options.labels, strict=True):
        values = shard.without_padding(label, values, axis)
    # Scaled first, since the sum of huge values could overflow.
    mean = (values * (1 / count)).sum(options.axes, keepdims=True)
    for label in options.labels:
        mean = shard.sum(label, mean)
    return mean


def _gradient(
    operands: Arrays, results: Mapping[str, Shaped], options: ReduceOptions, shard: Shard
) -> Arrays:
    """Elementwise given the saved results, but for a variance's drift."""
    x, like = operands["x"].astype(options.wide), results["d_x"]
    per_row = {
        n: jnp.expand_dims(a, options.axes) for n, a in operands.items() if n not in ("x", "where")
    }

    def slope(name: str) -> Any:
        if name == "logsumexp":
            return jnp.exp(x - per_row["level"]) / per_row["exponentials"]
        places = [layout.places(x.shape, axis) for axis in options.axes]
        index = (
            _flat_index(places, x.shape[-len(places) :], options, shard)
            if name in reductions.INDEX_OF
            else None
        )
        found = reductions.slope(name, x, per_row, index)
        drifts = name == "var" and reductions.shows_drift(operands["x"].dtype)
        return found - _mean(found, operands, options, shard) if drifts else found

    d_x = reductions.cotangent(per_row, slope)
    d_x = jnp.where(operands["where"], d_x, 0) if "where" in operands else d_x
    return {
        "d_x": sum_to(
            jnp.broadcast_to(d_x, jnp.broadcast_shapes(d_x.shape, like.shape)), like.shape
        )
    }


forward = Operation("reduce", _signature, reference.forward, _forward)
_backward = Backward(forward, _gradient)


def _saves(operands: Arrays, results: Collection[str], options: ReduceOptions, _: Any) -> list[str]:
    saved = [*operands, *reductions.saved_for(results)]
    count = math.prod(operands["x"].shape[axis] for axis in options.axes)
    if isinstance(count, int) and count >= 2**31 and not {*saved}.isdisjoint(reductions.INDICES):
        raise ValueError(
            f"the gradient of an extreme among {count} elements needs an index that fits "
            "int32; pass fewer than 2^31"
        )
    return saved


def _pullback(
    saved: Arrays, cotangents: Arrays, wanted: Mapping[str, Shaped], options: ReduceOptions
) -> Arrays:
    given = reductions.flowing_back(cotangents)
    # A product's gradient is that of the others, which no saved result gives where one is 0.
    return _backward.pullback(saved, given, wanted, options, plain="prod" in given)


derivatives.define(forward, saves=_saves, pushforward=_backward.pushforward, pullback=_pullback)
