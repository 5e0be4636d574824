"""Serves one device's part of a program, by kernels where they can and in chunks otherwise.

Sinks of columns take a second launch, with the sides exchanged, which needs no atomics and gives
the same bits in every run. On the CPU they can often share the first; see one_pass.py.
"""

import contextlib
import dataclasses
import functools
import logging
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jax_ops._src.core import native
from jax_ops._src.core.signature import Arrays, Shaped
from jax_ops._src.pairs import chunks, cpu, folding, gpu, wide
from jax_ops._src.pairs.job import Job
from jax_ops._src.pairs.one_pass import OnePass
from jax_ops._src.pairs.program import (
    Program,
    Side,
    Sink,
    Softmax,
    Sum,
    Term,
    is_short,
    is_table,
    rounded_to,
    unrounded,
)
from jax_ops._src.pairs.scalars import Unsupported

avoids_small_kernels = True
"""Tests turn it off, so that they reach the kernels at sizes that they can afford."""

_log = logging.getLogger("jax_ops")


def run(
    program: Program, operands: Arrays, types: Mapping[str, Shaped], platform: str, is_padded: bool
) -> Arrays:
    """The partials of all the sinks."""
    on_gpu = native.runs_gpu_kernels(platform)
    of_rows = functools.partial(_of_rows, platform)
    sinks = [] if program.selection else [*program.sinks]
    found: Arrays = {}
    if on_gpu and any(map(wide.is_wide, sinks)):
        own = program.keeping(sink for sink in sinks if wide.is_wide(sink) or wide.can_join(sink))
        wanted = {sink.name: types[sink.name] for sink in own.sinks}
        with _or_in_chunks():
            found |= wide.run(of_rows, own, operands, wanted, platform, is_padded)
        sinks = [sink for sink in sinks if sink.name not in wanted]
    if not on_gpu and sinks and _suits_one_pass(Job(program, operands, platform, is_padded)):
        with _or_in_chunks():
            found |= of_rows(program, operands, is_padded)
        sinks = []

    of_side: dict[Side, list[Sink]] = {side: [] for side in Side}
    for sink in sinks:
        is_of_rows = len(sink.side.value) < 2 and not is_table(sink)
        if is_of_rows or (on_gpu and gpu.takes(program, sink, types[sink.name])):
            of_side[sink.side].append(sink)
    # A sum over all pairs is that of either side's sums.
    host = Side.COLUMN if of_side[Side.COLUMN] and not of_side[Side.ROW] else Side.ROW
    of_side[host] += of_side.pop(Side.CONSTANT)
    for side in filter(of_side.get, of_side):
        own = program.keeping(of_side[side])
        own = own if side in (Side.ROW, Side.PAIR) else own.exchanged()
        with _or_in_chunks():
            found |= of_rows(own, operands, is_padded)

    found = {name: jnp.broadcast_to(array, types[name].shape) for name, array in found.items()}
    if left := types.keys() - found.keys():
        wanted = {name: like for name, like in types.items() if name in left}
        found |= chunks.run(program.giving(left), operands, wanted, platform, is_padded)
    return found


def _suits_one_pass(job: Job) -> bool:
    sinks = job.program.sinks
    sides = {None if is_table(sink) else sink.side for sink in sinks} - {Side.CONSTANT}
    if (
        sides <= {Side.ROW}
        or sides == {Side.COLUMN}
        or not math.prod((job.members, job.rows, job.columns))
    ):
        return False
    # It would hold the rows' results for each member, where folding sums them.
    of_rows = (sink for sink in sinks if sink.side is Side.ROW)
    sums_rows = any(job.batch[axis] > 1 for sink in of_rows for axis in sink.summed)
    others = job.program.keeping(s for s in sinks if s.side is not Side.CONSTANT or is_table(s))
    return not sums_rows and OnePass(Job(others, job.operands, job.platform, job.is_padded)).suits


@contextlib.contextmanager
def _or_in_chunks() -> Iterator[None]:
    try:
        yield
    except Unsupported as reason:
        _log.debug("A formula over pairs runs as plain JAX, because %s.", reason)


def _of_rows(platform: str, program: Program, operands: Arrays, is_padded: bool) -> Arrays:
    on_gpu = native.runs_gpu_kernels(platform)
    pieces = {sink.name: _with_one_accumulator(sink, operands, platform) for sink in program.sinks}
    simple = program.keeping(piece for own in pieces.values() for piece in own)
    launch = functools.partial(_launch, platform, is_padded)
    if not is_padded and all(sink.side is Side.ROW and not is_table(sink) for sink in simple.sinks):
        launch = functools.partial(folding.folded, launch, on_gpu)
    found = launch(simple, operands)
    for sink in program.sinks:
        if isinstance(sink, Sum):
            first, *rest = (found.pop(piece.name) for piece in pieces[sink.name])
            total = sum(rest, first)
            found[sink.name] = total if sink.side is pieces[sink.name][0].side else total.sum(-2)
    return found


def _with_one_accumulator(sink: Sink, operands: Arrays, platform: str) -> Sequence[Sink]:
    """Sinks whose sum this one is. Only a GPU adds up several terms that have values."""
    if not isinstance(sink, Sum):
        return [sink]
    groups: dict[Any, list[Term]] = defaultdict(list)
    on_gpu = native.runs_gpu_kernels(platform)
    for term in sink.terms:
        shared = on_gpu and gpu.accumulator_of(sink, term, operands, platform)
        groups[shared or (term.values and term)].append(term)
    side = Side.ROW if sink.side is Side.CONSTANT and not is_table(sink) else sink.side
    pieces = [
        dataclasses.replace(sink, name=f"{sink.name}_{number}", side=side, terms=tuple(terms))
        for number, terms in enumerate(groups.values())
    ]
    return pieces if len(pieces) == 1 and side is sink.side else [*map(unrounded, pieces)]


def _launch(platform: str, is_padded: bool, program: Program, operands: Arrays) -> Arrays:
    job, on_gpu = Job(program, operands, platform, is_padded), native.runs_gpu_kernels(platform)
    # Without a kernel, a GPU must sort the pairs to sum them into a table.
    needs_kernel = on_gpu and any(map(is_table, program.sinks))
    if avoids_small_kernels and not needs_kernel and not _fills_tiles(job, on_gpu):
        raise Unsupported("it has too few pairs for a kernel to win")
    parts = gpu.run(job) if on_gpu else cpu.run(job)
    found: Arrays = {}
    for sink in program.sinks:
        own = {name: parts[name] for name in sink.results}
        if axes := [len(job.batch) + axis for axis in sink.summed]:
            own = {sink.name: own[sink.name].sum(axes, keepdims=True)}
        found |= _in_own_type(sink, own)
    return found


def _fills_tiles(job: Job, on_gpu: bool) -> bool:
    pairs = math.prod((job.members, job.rows, job.columns))
    if on_gpu:
        # Preparing the operands of a product takes several launches of XLA's.
        has_products = not all(is_short(array.shape[-1]) for array in job.operands.values())
        if has_products and job.columns >= 1024 and job.members * job.columns >= 1 << 18:
            return True  # However few the rows, reading the columns is then most of the work.
        if (
            has_products
            and job.rows >= 1024
            and job.members * job.rows >= 1 << 18
            and any(map(rounded_to, job.program.sinks))
        ):
            return True  # Or writing the rows' results is, which XLA would first hold in float32.
        return job.rows >= 16 and job.columns >= 16 and pairs >= 1 << 22 + has_products
    rows, columns = (24, 16) if job.has_long_dots else (16, 4)
    return job.rows >= rows and job.columns >= columns and pairs >= 1 << 12


def _in_own_type(sink: Sink, found: Arrays) -> Arrays:
    """A kernel works in float64 if anything in the formula needs 64 bits."""
    if isinstance(sink, Softmax) and found[sink.maximum].dtype != sink.dtype:
        limits, double = jnp.finfo(sink.dtype), found[sink.maximum]
        maximum = jax.lax.reduce_precision(
            double.clip(limits.min, limits.max), limits.nexp, limits.nmant
        )
        found = {name: array * jnp.exp(double - maximum) for name, array in found.items()}
        found[sink.maximum] = maximum
    return {
        name: found[name].astype(dtype) if found[name].dtype.itemsize == 8 else found[name]
        for name, (_, dtype) in sink.results.items()
    }
