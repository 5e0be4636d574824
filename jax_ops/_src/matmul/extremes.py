"""Gradients of extremes and of the k best: a few elements of each row, gathered and scattered."""

import math

import jax
import jax.numpy as jnp

from jax_ops._src.core import reductions
from jax_ops._src.core.backward import cotangents_in
from jax_ops._src.core.layout import places
from jax_ops._src.core.scatter import segment_sum
from jax_ops._src.core.signature import Arrays, Shape, Shaped, sum_to
from jax_ops._src.core.unary import UNARY
from jax_ops._src.matmul import reference
from jax_ops._src.matmul.chunks import Chunk, over_chunks


def gradients(whole: Chunk) -> Arrays:
    def of_all(chunk: Chunk) -> Arrays:
        each = [_of_one(name, chunk) for name in cotangents_in(chunk.operands)]
        return jax.tree.map(lambda first, *rest: sum(rest, first), *each)

    picks = whole.operands["indices"].shape[-1] if "indices" in whole.operands else 1
    row_bytes = 4 * whole.options.wide.itemsize * picks * (whole.extent("k") + 2)
    return over_chunks(of_all, whole, whole.options.kept, row_bytes)


def _of_one(result: str, chunk: Chunk) -> Arrays:
    operands, results, options, corner = chunk
    if result == "values":
        chosen, cotangent = operands["indices"], operands["d_values"]
    else:
        chosen, cotangent = (
            operands[n][..., None] for n in (reductions.INDEX_OF[result], f"d_{result}")
        )
    rank, size = len(chunk.leading), chunk.extent(options.reduced)
    shape = (*chunk.leading, chunk.extent(options.kept), chosen.shape[-1])
    chosen = jnp.broadcast_to(chosen - corner[options.reduced], shape)
    place = {options.kept: places(shape, -2), options.reduced: chosen.clip(0, size - 1)}

    def places_in(name: str, like: Shaped) -> tuple[tuple[jax.Array, ...], Shape]:
        """Where each element is, and the array's shape, both without K."""
        core = zip(options.axes_of(name), like.shape[rank:], strict=True)
        axes = [(places(shape, axis), n) for axis, n in enumerate(like.shape[:rank])]
        axes += [(place[axis], n) for axis, n in core if axis != "k"]
        return tuple(index * int(n > 1) for index, n in axes), tuple(n for _, n in axes)

    def depth_last(name: str, array: jax.Array) -> jax.Array:
        return array.swapaxes(-1, -2) if options.axes_of(name).startswith("k") else array

    def gather(name: str) -> jax.Array:
        if name == "scale":
            return jnp.broadcast_to(operands[name][..., None, None], shape)
        at, _ = places_in(name, operands[name])
        picked = depth_last(name, operands[name]).at[at].get(mode="promise_in_bounds")
        return picked if name == "where" else picked.astype(options.wide)

    # Another device may hold the element, and a row with nothing left has none.
    counts = (chosen >= 0) & (chosen < size) & (gather("where") if "where" in operands else True)
    if options.differences:  # A NaN distance that nothing uses must not spoil the others.
        counts &= cotangent != 0
    if options.exclude_diagonal:
        counts &= place["m"] + corner["m"] != place["n"] + corner["n"]

    def weighted(picked: Arrays) -> jax.Array:
        a, b = picked["a"], picked["b"]
        product = (-jnp.square(a - b) if options.differences else a * b).sum(-1)
        before = product * picked.get("scale", 1) + picked.get("bias", 0)
        value = UNARY[options.activation](before) + picked.get("residual", 0)
        return (cotangent * (jnp.abs(value) if result == "abs_max" else value)).sum()

    found = jax.grad(weighted)(
        {name: gather(name) for name in reference.DIFFERENTIABLE if name in operands}
    )

    def scatter(name: str, like: Shaped) -> jax.Array:
        values = found[name[2:]]
        values = jnp.where(counts if values.ndim == counts.ndim else counts[..., None], values, 0)
        if name == "d_scale":
            return sum_to(values.sum((-2, -1)), like.shape)
        at, table = places_in(name, like)
        depth = values.shape[len(shape) :]
        if options.reduced not in options.axes_of(name):
            return depth_last(name, sum_to(values.sum(-2), (*table, *depth)))
        at = tuple(index.ravel() for index in at)
        return depth_last(name, segment_sum(values.reshape(math.prod(shape), *depth), at, table))

    return {name: scatter(name, like) for name, like in results.items()}
