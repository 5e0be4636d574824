"""Windows in plain JAX: what the kernels are held to."""

import math
from collections.abc import Iterable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jax_ops._src.blocks.view import View
from jax_ops._src.core.checks import DType
from jax_ops._src.core.signature import Arrays, Shape


class BlockOptions(NamedTuple):
    view: View
    array_shape: Shape
    dtype: DType
    window_axes: int

    @property
    def wide(self) -> DType:
        """What sums are kept in."""
        if self.dtype.itemsize < 4 and jnp.issubdtype(self.dtype, jnp.floating):
            return np.dtype(np.float32)
        return np.dtype(np.int32) if self.dtype.kind in "bV" else self.dtype

    def leading(self, operands: Arrays) -> Shape:
        rank = operands["offsets"].ndim - 1 - self.window_axes
        return jnp.broadcast_shapes(*(array.shape[:rank] for array in operands.values()))


def places(offsets: jax.Array, options: BlockOptions) -> tuple[jax.Array, jax.Array]:
    """For each element of each window: where it is in the flat array, and whether it is inside."""
    block, (shape, strides) = options.view.block_shape, options.view.of(options.array_shape)
    size = math.prod(options.array_shape)
    is_long = any(isinstance(number, int) and number >= 2**30 for number in (size, *shape))
    dtype = jax.dtypes.canonicalize_dtype(np.int64) if is_long else offsets.dtype
    each = (*offsets.shape[:-1], *block)
    flat, inside = jnp.zeros(each, dtype), jnp.ones(each, bool)
    for axis, (length, extent, stride) in enumerate(zip(block, shape, strides, strict=True)):
        if isinstance(extent, int):
            extent = min(extent, np.iinfo(dtype).max)
        end, step = (jnp.asarray(number).astype(dtype) for number in (extent, stride))
        start = offsets[..., axis].astype(dtype).clip(-jnp.asarray(length).astype(dtype), end)
        start = jnp.expand_dims(start, range(-len(block), 0))
        index = start + jax.lax.broadcasted_iota(dtype, each, len(each) - len(block) + axis)
        flat, inside = flat + index * step, inside & (index >= 0) & (index < end)
    return flat, inside


def _flat(array: jax.Array, rank: int) -> jax.Array:
    return array.reshape(*array.shape[:rank], math.prod(array.shape[rank:]))


def load(operands: Arrays, _: Iterable[str], options: BlockOptions) -> Arrays:
    leading, (flat, inside) = options.leading(operands), places(operands["offsets"], options)
    fill = operands.get("fill", jnp.zeros((1,) * len(leading), options.dtype))
    fill = jnp.expand_dims(fill, range(len(leading), flat.ndim))
    if "array" not in operands or 0 in options.array_shape:
        return {"loaded": jnp.where(inside, jnp.zeros((), options.dtype), fill)}
    array, indices = (_flat(a, len(leading)) for a in (operands["array"], flat))
    found = jnp.take_along_axis(array, indices, -1, mode="clip")
    return {
        "loaded": jnp.where(
            inside, found.reshape(*found.shape[:-1], *flat.shape[len(leading) :]), fill
        )
    }


def _scattering(operands: Arrays, options: BlockOptions) -> tuple[jax.Array, jax.Array, Any]:
    """The array and the blocks as a row for each member of the batch, and where the blocks go."""
    leading, (flat, inside) = options.leading(operands), places(operands["offsets"], options)
    size, rank = math.prod(options.array_shape), len(leading)
    zeros = jnp.zeros((*leading, *options.array_shape), options.dtype)
    array = _flat(jnp.broadcast_to(operands.get("array", zeros), zeros.shape), rank)
    blocks, flat = jnp.broadcast_arrays(operands["blocks"], jnp.where(inside, flat, size))
    blocks, flat = (
        _flat(jnp.broadcast_to(a, (*leading, *a.shape[rank:])), rank) for a in (blocks, flat)
    )
    members = (jax.lax.broadcasted_iota(flat.dtype, flat.shape, axis) for axis in range(rank))
    return array, blocks, (*members, flat)


def add(operands: Arrays, _: Iterable[str], options: BlockOptions) -> Arrays:
    array, blocks, at = _scattering(operands, options)
    sums = array.astype(options.wide).at[at].add(blocks.astype(options.wide), mode="drop")
    return {"updated": sums.astype(options.dtype).reshape(*array.shape[:-1], *options.array_shape)}


def store(operands: Arrays, _: Iterable[str], options: BlockOptions) -> Arrays:
    array, blocks, at = _scattering(operands, options)
    if blocks.shape[-1] != 0:
        numbers = jax.lax.broadcasted_iota(at[-1].dtype, blocks.shape, blocks.ndim - 1)
        last = jnp.full(array.shape, -1, numbers.dtype).at[at].max(numbers, mode="drop")
        array = jnp.where(last >= 0, jnp.take_along_axis(blocks, last, -1, mode="clip"), array)
    return {"updated": array.reshape(*array.shape[:-1], *options.array_shape)}
