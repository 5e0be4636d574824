"""Instantiates the kernel of cc/ops/pairs/device/ for a job, compiles it and calls it."""

import dataclasses
import hashlib
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from jax_ops._src import compiler
from jax_ops._src.core.checks import DType
from jax_ops._src.core.signature import Arrays
from jax_ops._src.pairs import plan, printer, products, tile_map
from jax_ops._src.pairs.body import Body, words_for
from jax_ops._src.pairs.buffers import Buffers
from jax_ops._src.pairs.job import Job
from jax_ops._src.pairs.printer import HALVES, Buffer, Type
from jax_ops._src.pairs.program import (
    SHORT_VECTOR,
    Best,
    Product,
    Side,
    Sink,
    Softmax,
    Sum,
    is_short,
    rounded_to,
    unrounded,
)
from jax_ops._src.pairs.scalars import Scalar, Unsupported

_WIDEST_VALUES = 128
"""In one launch. Past two launches, it costs less to store chunks of the weights."""
_MOST_KEPT = 100
"""Registers for each row, of the sinks that share a launch."""
_LONGEST_DOUBLES = 64
"""The matrix units take no float64, so a row's vectors must fit in registers."""
_MOST_SPILLED_BYTES = 1024
"""More would be slow, and the driver sets that much aside for every thread that the chip holds."""
_LARGEST_K = 256
_ARGUMENT_BYTES = 4096


def run(job: Job, platform: str) -> Arrays:
    """The partials of its sinks."""
    target = compiler.target(platform)
    if target is None:
        raise Unsupported("there is no run-time compiler")
    pieces = {sink.name: _narrowed(job, sink) for sink in job.program.sinks}
    program = dataclasses.replace(job.program, sides=job.sides)
    found: Arrays = {}
    launches = [*_launches([piece for own in pieces.values() for piece in own])]
    while launches:
        sinks = launches.pop(0)
        launch = _Launch(Job(program.keeping(sinks), job.operands, job.is_padded), target)
        loop, binary = launch.compiled()
        if binary.spilled_bytes and len(sinks) > 1:
            launches += [sinks[: len(sinks) // 2], sinks[len(sinks) // 2 :]]
        elif binary.spilled_bytes > _MOST_SPILLED_BYTES:
            raise Unsupported("it needs far more registers than there are")
        else:
            found |= launch.call(loop, binary.code)
    return found | {
        name: jnp.concatenate([found[piece.name] for piece in own], -1)
        for name, own in pieces.items()
        if len(own) > 1
    }


def _narrowed(job: Job, sink: Sink) -> list[Sink]:
    """Sinks for the parts of its values. The first has its name."""
    if isinstance(sink, Best) and sink.k > _LARGEST_K:
        raise Unsupported(f"k is more than {_LARGEST_K}")
    term = sink.terms[0]
    if not (isinstance(sink, Sum | Softmax) and term.values and sink.width > _WIDEST_VALUES):
        return [sink]
    if sink.width > 2 * _WIDEST_VALUES:
        raise Unsupported(f"it multiplies by vectors of more than {2 * _WIDEST_VALUES}")
    found: list[Sink] = []
    for suffix, part in zip(
        ("", "_rest"), jnp.split(job.operands[term.values], [_WIDEST_VALUES], -1), strict=True
    ):
        own = dataclasses.replace(term, values=job.add(part, Side.COLUMN))
        terms: dict[str, Any] = {"terms": (own,)} if isinstance(sink, Sum) else {"term": own}
        found.append(
            unrounded(
                dataclasses.replace(sink, name=sink.name + suffix, width=part.shape[-1], **terms)
            )
        )
    return found


def _launches(sinks: Sequence[Sink]) -> Iterator[list[Sink]]:
    """A launch has one k, and as many sinks as there are registers for."""
    by_k: dict[int, list[Sink]] = defaultdict(list)
    usual = max(map(_list_length, sinks))
    for sink in sinks:
        by_k[_list_length(sink) or usual].append(sink)
    for own in by_k.values():
        group: list[Sink] = []
        for sink in own:
            if group and sum(plan.kept_for_row(s, 16) for s in (*group, sink)) > _MOST_KEPT:
                yield group
                group = []
            group.append(sink)
        yield group


def _list_length(sink: Sink) -> int:
    return sink.k if isinstance(sink, Best) and sink.k > 1 else 0


class _Launch:
    def __init__(self, job: Job, target: compiler.Target) -> None:
        self._job, self._target, self._words = job, target, words_for(job)
        self._products = products.Products(job, self._words, target.chip.has_warpgroups)
        is_single = self._words.floats == np.float32
        longest = SHORT_VECTOR if is_single else _LONGEST_DOUBLES
        self._body = Body(job, self._words, is_single, self._products.add, longest)
        self._weights: list[Scalar] = []
        self._factors: list[Scalar] = []
        self._result_scales: Arrays = {}
        self._numbers: list[Scalar] = []
        self._rounded: dict[str, DType] = {}
        self._sinks = [self._sink(sink) for sink in job.program.sinks]
        self._formula = printer.Formula(
            *(self._words, self._body.mask, self._weights, self._factors),
            *(self._products.estimates, self._numbers, job.operands),
        )
        # Those that a main loop fetches come first, since they may have tensor maps.
        own = [*self._products.fetched, *self._products.dots.buffers()]
        self._operands = {name: job.operands[name].dtype for name in own} | self._formula.reads
        self._k = max(map(_list_length, job.program.sinks))
        self._has_map = not self._k and tile_map.can_be_made(self._body.mask)
        self._mapped = self._products.fetched if target.chip.has_warpgroups else {}
        self._counts_work = self._has_map and bool(self._mapped)

    def call(self, loop: plan.Loop, binary: bytes) -> Arrays:
        job, words = self._job, self._words
        entry_bytes = 2 * words.floats.itemsize
        schedule = plan.Schedule.of(job, loop, self._target.chip, self._k, entry_bytes)

        buffers = Buffers(job)
        for name, dtype in self._operands.items():
            buffers.add_mapped(name) if name in self._mapped else buffers.add(name, dtype)
        if self._has_map:
            tile = (loop.block_rows, loop.tile_columns)
            buffers.add(tile_map.tile_map(job, self._body.mask, words, *tile), np.dtype(np.uint32))
        if self._counts_work:
            buffers.add(
                counter := job.add_new(
                    jnp.zeros((1,) * (len(job.batch) + 1), jnp.uint32), Side.CONSTANT
                ),
                np.dtype(np.uint32),
            )
        types = job.result_types(schedule.splits, words.floats)
        for name in self._results():
            if name in types:
                buffers.add_result(
                    name, types[name], self._rounded.get(name) if schedule.splits == 1 else None
                )
            else:
                buffers.add_workspace(
                    name,
                    1
                    if name == "taken"
                    else schedule.blocks * schedule.list_entries * entry_bytes // 4,
                )

        with np.errstate(over="ignore"):
            numbers = np.array([x.value for x in self._formula.numbers] + [0, 0], words.floats)
        integers = [
            *dataclasses.astuple(schedule),
            *(job.batch or [1]),
            *np.pad(buffers.strides, [(0, 0), (int(not job.batch), 0)]).ravel(),
            *np.frombuffer(numbers.tobytes()[: numbers.nbytes // 8 * 8], np.int64),
        ]
        size = 128 * len(self._mapped) + 8 * (len(buffers.strides) + len(integers))
        if size > _ARGUMENT_BYTES - 64:
            raise Unsupported("it has too many operands")
        box_rows = {Side.ROW: loop.block_rows, Side.COLUMN: loop.tile_columns}
        found = buffers.call(
            in_place={counter: "taken"} if self._counts_work else None,
            binary=binary,
            digest=hashlib.sha256(binary).hexdigest(),
            shared_bytes=loop.shared_bytes,
            threads=loop.threads,
            blocks=schedule.blocks,
            box_rows=np.array([box_rows[side] for side in self._mapped.values()], np.int64),
            numbers=np.array(integers, np.int64),
        )
        found = self._body.times_common_factors(job.merged(found))
        return found | {name: found[name] * scale for name, scale in self._result_scales.items()}

    def _results(self) -> list[str]:
        """In the order that the sinks expect, and then the count of the work tiles taken."""
        return [
            name
            for sink in self._job.program.sinks
            for name in (*sink.results, *[f"{sink.name}_lists"] * bool(_list_length(sink)))
        ] + ["taken"] * self._counts_work

    def compiled(self) -> tuple[plan.Loop, compiler.Binary]:
        """With the first loop that spills no registers, or else with the roomiest."""
        job, formula, chip = self._job, self._formula, self._target.chip
        names = [
            *self._operands,
            *["map"] * self._has_map,
            *["zero"] * self._counts_work,
            *self._results(),
        ]
        buffers = {name: number for number, name in enumerate(names)}
        counts = (
            len(self._mapped),
            len(buffers),
            max(len(job.batch), 1),
            max(len(formula.numbers), 1),
        )
        is_double = self._words.floats == np.float64
        demand = plan.Demand(
            formula, job.program.sinks, is_double, self._products.depths, job.rows <= 96
        )
        for loop in plan.loops(demand, chip):
            source = formula.source(
                buffers,
                arguments=Type("pairs::Arguments", "Acc", *counts, buffers.get("map", -1)),
                dots=self._products.dots,
                values=self._products.values,
                kernel=Type("Kernel", "Formula", "Loop", *self._sinks),
                loop=loop.type,
                headers=["kernel", f"loops/{loop.header}", "sinks/best", "sinks/softmax"],
                shared_bytes=loop.shared_bytes,
                copy=plan.copy(demand, loop),
            )
            binary = self._target.compiled(source, job.program.body.line)
            if not binary.spilled_bytes:
                break
        return loop, binary

    def _sink(self, sink: Sink) -> Type:
        body, scalars, term = self._body, self._body.scalars, sink.terms[0]
        start = ("Loop", Buffer(next(iter(sink.results))), len(self._weights))
        values = unit = None
        if term.values and plan.has_long_values(sink):
            exact = term.exact or is_short(self._job.operands[term.values].shape[-1])
            values, unit, scale = self._products.add_values(body, term.values, exact)
            self._result_scales |= {} if scale is None else {sink.name: scale}
            is_summed = any(self._job.batch[axis] > 1 for axis in sink.summed)
            if (
                (dtype := rounded_to(sink))
                and dtype.name in HALVES
                and scale is None
                and not is_summed
            ):
                self._rounded[sink.name] = dtype
        rounded = HALVES[self._rounded[sink.name].name] if sink.name in self._rounded else "float"

        if isinstance(sink, Sum):
            weights = body.without_common_factors(sink, values is None)
            self._weights += [scalars.apply("mul", x, unit) if unit else x for x in weights]
            if values:
                self._numbers.append(scalars.number(body.common_factors[sink.name][0]))
                return Type("WeightedSumSink", *start, values, rounded, len(self._numbers) - 1)
            return Type("SumSink", *start, len(weights))
        (weight,) = body.weights(term.weight)
        if isinstance(sink, Softmax):
            self._weights.append(scalars.rounded(weight))
            first = len(self._factors)
            if values:
                self._factors += [unit] if unit else []
                mean = Type("LongMean", "Loop", values, first if unit else -1, rounded)
            else:
                self._factors += body.vector(term.values) if term.values else []
                mean = Type("ShortMean", "Loop", first, len(self._factors) - first)
            return Type("SoftmaxSink", *start, mean)
        self._weights.append(scalars.settled(weight))
        if isinstance(sink, Product):
            return Type("ProductSink", *start)
        return Type("BestSink" if sink.k > 1 else "LargestSink", *start)
