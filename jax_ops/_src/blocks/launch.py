"""One device's windows, in the form that the kernels take: a flat array, and a list of offsets."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jax_ops._src.blocks import reference
from jax_ops._src.blocks.reference import BlockOptions
from jax_ops._src.blocks.view import View, dense_strides
from jax_ops._src.core import native, packed
from jax_ops._src.core.partitioning import Shard
from jax_ops._src.core.signature import Arrays, Shape, Shaped


class _Windows(NamedTuple):
    offsets: jax.Array
    block: Shape
    shape: Shape
    strides: Shape

    @classmethod
    def of(
        cls, offsets: jax.Array, leading: Shape, members: Shape, options: BlockOptions
    ) -> "_Windows":
        """A batch of arrays, of shape `members`, is one more axis of the view."""
        block, (shape, strides) = options.view.block_shape, options.view.of(options.array_shape)
        offsets = jnp.broadcast_to(offsets, (*leading, *offsets.shape[len(leading) :]))
        if (count := math.prod(members)) > 1 or not block:
            member = jnp.arange(count, dtype=offsets.dtype).reshape(
                members + (1,) * (options.window_axes + 1)
            )
            offsets = jnp.concatenate(
                [jnp.broadcast_to(member, (*offsets.shape[:-1], 1)), offsets], -1
            )
            block, shape, strides = (
                (1, *block),
                (count, *shape),
                (math.prod(options.array_shape), *strides),
            )
        return cls(offsets.reshape(-1, len(block)), block, shape, strides)

    def call(
        self, target: str, operands: Arrays, result: Mapping[str, Shaped], cells: Shape = ()
    ) -> jax.Array:
        numbers = {"shape": self.shape, "strides": self.strides, "cells": cells or self.shape}
        attributes: dict[str, Any] = {name: np.array(a, np.int64) for name, a in numbers.items()}
        (found,) = native.call(
            target,
            operands | {"offsets": self.offsets},
            result,
            in_place={"array": "updated"} if {"array", "blocks"} <= operands.keys() else None,
            **attributes,
        ).values()
        return found

    def by_cell(self, cells: Shape) -> Arrays:
        """The windows sorted by the cell that each starts in, those that miss the view last."""
        counts = tuple(-(-extent // cell) for extent, cell in zip(self.shape, cells, strict=True))
        total, dtype = math.prod(counts), self.offsets.dtype
        if total == 1:
            return {}
        block, shape, cell, strides = (
            np.array([values]).clip(max=np.iinfo(dtype).max).astype(dtype)
            for values in (self.block, self.shape, cells, dense_strides(counts))
        )
        meets = ((self.offsets > -block) & (self.offsets < shape)).all(-1)
        keys = jnp.where(meets, (self.offsets.clip(0) // cell * strides).sum(-1), total).astype(
            jnp.int32
        )
        numbers = jnp.arange(len(keys), dtype=jnp.int32)
        if total * len(keys) < 2**31 - len(keys):  # One array sorts sooner than two.
            keys, order = jnp.divmod(
                jax.lax.sort(keys * len(keys) + numbers, is_stable=False), len(keys)
            )
        else:
            keys, order = jax.lax.sort((keys, numbers), num_keys=1)
        starts = jnp.searchsorted(
            keys, jnp.arange(total + 1, dtype=jnp.int32), method="scan_unrolled"
        )
        return {"order": order, "cell_starts": starts.astype(jnp.int32)}


def _needs_plain(options: BlockOptions) -> bool:
    return len(options.view.block_shape) >= native.extension.blocks_max_rank or 0 in (
        options.view.shape or ()
    )


def _as_bytes(operands: Arrays, options: BlockOptions) -> tuple[Arrays, BlockOptions]:
    unpacked = {n: a if n == "offsets" else packed.to_bytes(a) for n, a in operands.items()}
    return unpacked, options._replace(dtype=np.dtype(np.uint8))


def _loaded(operands: Arrays, options: BlockOptions) -> jax.Array:
    leading, array, offsets = options.leading(operands), operands.get("array"), operands["offsets"]
    if array is None or _needs_plain(options):
        return reference.load(operands, (), options)["loaded"]
    if packed.is_packed(options.dtype):
        return packed.from_bytes(_loaded(*_as_bytes(operands, options)), options.dtype)
    if "fill" in operands and operands["fill"].size > 1:
        fill = jnp.expand_dims(
            operands["fill"], range(len(leading), offsets.ndim - 1 + len(options.view.block_shape))
        )
        return jnp.where(
            reference.places(offsets, options)[1],
            _loaded({"array": array, "offsets": offsets}, options),
            fill,
        )
    windows = _Windows.of(offsets, leading, array.shape[: len(leading)], options)
    blocks = jax.ShapeDtypeStruct((len(windows.offsets), *windows.block), options.dtype)
    found = windows.call("block_load", operands, {"loaded": blocks})
    return found.reshape(*leading, *offsets.shape[len(leading) : -1], *options.view.block_shape)


def load(
    operands: Arrays, results: Mapping[str, Shaped], options: BlockOptions, _: Shard
) -> Arrays:
    return {"loaded": jnp.broadcast_to(_loaded(operands, options), results["loaded"].shape)}


def _updated(target: str, operands: Arrays, options: BlockOptions, platform: str) -> jax.Array:
    leading = options.leading(operands)
    shape = (*leading, *options.array_shape)
    given = {"array": jnp.broadcast_to(operands["array"], shape)} if "array" in operands else {}
    # The kernel writes zeros only within the view.
    if not given and options.view.shape is not None:
        given = {"array": jnp.zeros_like(operands["blocks"], shape=shape)}
    each = jnp.broadcast_shapes(
        operands["offsets"].shape[:-1], operands["blocks"].shape[: operands["offsets"].ndim - 1]
    )
    offsets = jnp.broadcast_to(operands["offsets"], (*each, len(options.view.block_shape)))
    windows = _Windows.of(offsets, leading, leading, options)
    blocks = jnp.broadcast_to(
        operands["blocks"], (*leading, *each[len(leading) :], *options.view.block_shape)
    )
    given["blocks"] = blocks.reshape(-1, *windows.block)
    cells: Shape = ()
    if native.runs_gpu_kernels(platform):
        cells = tuple(
            native.extension.blocks_cell_extents(windows.shape, windows.block, len(windows.offsets))
        )
        given |= windows.by_cell(cells)
    return windows.call(
        target, given, {"updated": jax.ShapeDtypeStruct(shape, options.dtype)}, cells
    )


def store(operands: Arrays, _: Mapping[str, Shaped], options: BlockOptions, shard: Shard) -> Arrays:
    if _needs_plain(options):
        return reference.store(operands, (), options)
    if not packed.is_packed(options.dtype):
        return {"updated": _updated("block_store", operands, options, shard.platform)}
    found = _updated("block_store", *_as_bytes(operands, options), shard.platform)
    return {"updated": packed.from_bytes(found, options.dtype)}


def _as_runs(operands: Arrays, options: BlockOptions) -> tuple[Arrays, BlockOptions]:
    """Through a view that overlaps itself, each run of a window is a window of the flat array."""
    block, (_, strides) = options.view.block_shape, options.view.of(options.array_shape)
    flat, inside = reference.places(operands["offsets"], options)
    blocks, size = jnp.where(inside, operands["blocks"], 0), math.prod(options.array_shape)
    if 1 in strides:
        flat, inside, blocks = (
            jnp.moveaxis(a, strides.index(1) - len(block), -1) for a in (flat, inside, blocks)
        )
    else:
        flat, inside, blocks = (a[..., None] for a in (flat, inside, blocks))
    starts = jnp.where(inside.any(-1), flat[..., 0], size)[..., None]
    window_axes = options.window_axes + starts.ndim - operands["offsets"].ndim
    runs = options._replace(view=View(blocks.shape[-1:], (size,), (1,)), window_axes=window_axes)
    return operands | {"offsets": starts, "blocks": blocks}, runs


def _added(operands: Arrays, options: BlockOptions, platform: str) -> jax.Array:
    if _needs_plain(options):
        return reference.add(operands, (), options)["updated"]
    if options.view.overlaps():
        operands, options = _as_runs(operands, options)
    is_half = options.dtype in (jnp.float16, jnp.bfloat16)
    if options.wide == options.dtype or (is_half and native.runs_gpu_kernels(platform)):
        return _updated("block_add", operands, options, platform)
    if is_half and not options.window_axes:  # One window rounds once anyway, and stays in place.
        before = _loaded({n: a for n, a in operands.items() if n != "blocks"}, options)
        return _updated(
            "block_store", operands | {"blocks": before + operands["blocks"]}, options, platform
        )
    widened = {n: a if n == "offsets" else a.astype(options.wide) for n, a in operands.items()}
    return _updated("block_add", widened, options._replace(dtype=options.wide), platform).astype(
        options.dtype
    )


def add(operands: Arrays, _: Mapping[str, Shaped], options: BlockOptions, shard: Shard) -> Arrays:
    sharded = [
        f"window{axis}"
        for axis in range(options.window_axes)
        if f"window{axis}" in shard.assignment
    ]
    if not sharded:
        return {"updated": _added(operands, options, shard.platform)}
    own = {"offsets": operands["offsets"], "blocks": operands["blocks"].astype(options.wide)}
    total = _added(own, options._replace(dtype=options.wide), shard.platform)
    for axis in sharded:
        total = shard.sum(axis, total)
    total = total + operands["array"].astype(options.wide) if "array" in operands else total
    return {"updated": total.astype(options.dtype)}
