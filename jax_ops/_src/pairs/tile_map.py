"""Finds the tiles in which a mask keeps no pair, or every pair, before a kernel runs.

XLA takes the least and the greatest of each operand in each tile, and interval arithmetic carries
those through the mask. That is exact for bands and for sorted ids, and safe for any integers. Where
intervals cannot follow a mask, and its pairs cost a product each, XLA works it out for every pair.
"""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_ops._src.pairs import chunks
from jax_ops._src.pairs.builder import Builder, Emit
from jax_ops._src.pairs.job import Job
from jax_ops._src.pairs.program import ANCHORS, Input, Read, Side, Sink, Sum, Term
from jax_ops._src.pairs.scalars import Kind, Scalar, Words, needed_for

_Interval = tuple[Any, Any]
_TILES_IN_WORD = 16
_KNOWN = {"eq", "ne", "lt", "le", "add", "sub", "mul", "max", "min"}
_KNOWN |= {"bitwise_and", "bitwise_or", "bitwise_xor"}


def can_be_made(job: Job, mask: Scalar) -> bool:
    follows = any(x.operation == "read" and _is_known(x) for x in _followed(mask))
    return follows or _is_worth_counting(job, mask)


def tile_map(job: Job, mask: Scalar, words: Words, rows: int, columns: int) -> str:
    """Adds the map to the job's operands, as cc/ops/pairs/device/tiles.h describes it."""
    sizes = {"m": rows, "n": columns}
    if _is_worth_counting(job, mask):
        low, high = _counted(job, sizes)
    else:
        low, high = _bounded(job, mask, words, sizes)
    counts = (-(-job.rows // rows), -(-job.columns // columns))
    bits = jnp.broadcast_to(high + 2 * low, (*jnp.shape(high + low)[:-2], *counts))
    groups = _in_tiles(bits.astype(jnp.uint32), -1, _TILES_IN_WORD, 0)
    shifts = 2 * jax.lax.broadcasted_iota(jnp.uint32, groups.shape, groups.ndim - 1)
    return job.add_new((groups << shifts).sum(-1, jnp.uint32), Side.ROW)


def _is_worth_counting(job: Job, mask: Scalar) -> bool:
    def is_lost(x: Scalar) -> bool:
        mixes_bits = x.kind is Kind.INTEGER and x.operation.endswith(("_or", "_xor"))
        return mixes_bits or not _is_known(x)

    only_reads = all(isinstance(each, Read) for each in job.program.keeping([]).inputs)
    return job.has_long_dots and only_reads and any(map(is_lost, _followed(mask)))


def _counted(job: Job, sizes: dict[str, int]) -> _Interval:
    """By a program that has a tile for each member of its batch."""
    formula, rank = job.program.keeping([]), len(job.batch)

    def tiled(name: str) -> jax.Array:
        array, side = job.operands[name], job.sides[name].value
        array = array[(slice(1),) * rank] if name in ANCHORS and not job.is_padded else array
        for axis, label in enumerate(side, -1 - len(side)):
            array = _in_tiles(array, axis, sizes[label], 0)
        outer = [rank + 2 * side.index(label) for label in "mn" if label in side]
        array = jnp.moveaxis(array, outer, range(rank, rank + len(outer)))
        return jnp.expand_dims(array, [rank + i for i in (0, 1) if "mn"[i] not in side])

    def write(given: Mapping[Input, jax.Array], emit: Emit) -> tuple[Any, list[Sink]]:
        (counts,) = formula.body(*(given[each] for each in formula.inputs))
        return np.True_, [
            Sum(name, Side.CONSTANT, (Term(emit(jnp.float32(holds)[None])),), 1, single)
            for name, holds in (("kept", counts), ("left_out", ~counts))
        ]

    single = np.dtype(np.float32)
    operands = {name: tiled(name) for name in sorted(formula.reads([]))}
    program = Builder({name: job.sides[name] for name in operands}, operands).program(
        formula.inputs, write
    )
    shape = np.broadcast_shapes(*(array.shape[: rank + 2] for array in operands.values()))
    types = dict.fromkeys(("kept", "left_out"), jax.ShapeDtypeStruct((*shape, 1), single))
    found = chunks.run(program, operands, types, job.platform, is_padded=True)
    some, every = found["kept"][..., 0] > 0, found["left_out"][..., 0] == 0
    return (some & every).astype(jnp.int32), some.astype(jnp.int32)


def _bounded(job: Job, mask: Scalar, words: Words, sizes: dict[str, int]) -> _Interval:
    intervals: dict[Scalar, _Interval] = {}
    for x in _followed(mask):
        if not _is_known(x):
            intervals[x] = _anything(x, words)
        elif x.operation == "number":
            intervals[x] = (np.asarray(x.value, words.integers),) * 2
        elif x.operation == "read":
            intervals[x] = _extremes(job, x.detail[0], x.detail[1], words, sizes)
        else:
            intervals[x] = _interval(x, words, *(intervals[each] for each in x.arguments))
    return intervals[mask]


def _followed(mask: Scalar) -> list[Scalar]:
    return needed_for([mask], lambda x: not _is_known(x))


def _is_known(x: Scalar) -> bool:
    table, _, name = x.operation.rpartition("::")
    is_followed = name in (("number", "read", "select") if not table else _KNOWN)
    return is_followed and table != "floats" and x.kind is not Kind.FLOAT


def _anything(x: Scalar, words: Words) -> _Interval:
    limits = np.iinfo(words.integers)
    bounds = (0, 1) if x.kind is Kind.BOOLEAN else (limits.min, limits.max)
    return np.asarray(bounds[0], words.integers), np.asarray(bounds[1], words.integers)


def _in_tiles(array: jax.Array, axis: int, size: int, fill: Any) -> jax.Array:
    """With the negative axis parted into the tiles, and the places in each."""
    padding = [(0, 0, 0)] * array.ndim
    padding[axis] = (0, -array.shape[axis] % size, 0)
    array = jax.lax.pad(array, np.asarray(fill, array.dtype), padding)
    return array.reshape(*array.shape[:axis], -1, size, *array.shape[axis:][1:])


def _extremes(job: Job, name: str, place: int, words: Words, sizes: dict[str, int]) -> _Interval:
    array, side = job.operands[name][..., place], job.sides[name].value
    array = array if array.dtype == bool else array.astype(words.integers)
    limits = (
        (False, True)
        if array.dtype == bool
        else (np.iinfo(array.dtype).min, np.iinfo(array.dtype).max)
    )

    def extreme(reduce: Callable[..., jax.Array], fill: Any) -> jax.Array:
        found = array
        for axis, label in enumerate(side, -len(side)):
            found = reduce(_in_tiles(found, axis, sizes[label], fill), axis)
        missing = [axis for axis, label in ((-2, "m"), (-1, "n")) if label not in side]
        found = found.mT if job.sides[name] is Side.TRANSPOSED else jnp.expand_dims(found, missing)
        return found.astype(words.integers)

    return extreme(jnp.min, limits[1]), extreme(jnp.max, limits[0])


def _interval(x: Scalar, words: Words, a: _Interval, b: _Interval, *rest: _Interval) -> _Interval:
    """Booleans are 0 and 1."""
    name, is_boolean = x.operation.removeprefix("integers::"), x.kind is Kind.BOOLEAN

    def numbers(low: Any, high: Any) -> _Interval:
        return jnp.asarray(low).astype(words.integers), jnp.asarray(high).astype(words.integers)

    def only_if(holds: Any, found: _Interval, otherwise: _Interval) -> _Interval:
        return jnp.where(holds, found[0], otherwise[0]), jnp.where(holds, found[1], otherwise[1])

    if name == "select":
        either = jnp.minimum(b[0], rest[0][0]), jnp.maximum(b[1], rest[0][1])
        return only_if(a[0] == 1, b, only_if(a[1] == 0, rest[0], either))
    if name == "lt":
        return numbers(a[1] < b[0], a[0] < b[1])
    if name == "le":
        return numbers(a[1] <= b[0], a[0] <= b[1])
    if name in ("eq", "ne") or (name == "bitwise_xor" and is_boolean):
        must, may = (a[0] == b[1]) & (a[1] == b[0]), (a[0] <= b[1]) & (b[0] <= a[1])
        return numbers(must, may) if name == "eq" else numbers(~may, ~must)
    if name in ("min", "max") or is_boolean:
        extreme = jnp.minimum if name in ("min", "bitwise_and") else jnp.maximum
        return extreme(a[0], b[0]), extreme(a[1], b[1])
    if name == "bitwise_and" and (ones := x.arguments[1].value) is not None and ones > 0:
        stays = (a[0] >= 0) & (a[1] <= ones) & (int(ones) & int(ones) + 1 == 0)
        return only_if(stays, a, numbers(0, ones))
    if name.startswith("bitwise"):
        return _anything(x, words)
    corners = [getattr(jax.lax, name)(p, q) for p in a for q in b]
    found = jnp.stack(jnp.broadcast_arrays(*corners))
    roughly = [getattr(jax.lax, name)(*(jnp.float32(n) for n in (p, q))) for p in a for q in b]
    largest = jnp.abs(jnp.stack(jnp.broadcast_arrays(*roughly))).max(0)
    cannot_wrap = largest < np.float32(0.99 * np.iinfo(words.integers).max)
    return only_if(cannot_wrap, (found.min(0), found.max(0)), _anything(x, words))
