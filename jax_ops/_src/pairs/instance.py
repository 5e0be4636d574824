"""Instantiates the kernel of cc/ops/pairs/device/ for one launch, compiles it and calls it."""

import functools
import hashlib
import math

import numpy as np

from jax_ops._src import compiler
from jax_ops._src.core.checks import DType
from jax_ops._src.core.signature import Arrays, Shape
from jax_ops._src.pairs import exact_sums, plan, printer, tile_map
from jax_ops._src.pairs.body import Body, words_for
from jax_ops._src.pairs.buffers import Buffers
from jax_ops._src.pairs.halves import BOX
from jax_ops._src.pairs.job import Job
from jax_ops._src.pairs.printer import HALVES, Buffer, Type
from jax_ops._src.pairs.products import Products
from jax_ops._src.pairs.program import (
    SHORT_VECTOR,
    Best,
    Product,
    Side,
    Sink,
    Softmax,
    Sum,
    is_table,
    rounded_to,
)
from jax_ops._src.pairs.scalars import Scalar, Unsupported
from jax_ops._src.pairs.schedule import Schedule

_LONGEST_DOUBLES = 64
"""The matrix units take no float64, so a row's vectors must fit in registers."""
_ARGUMENT_BYTES = 4096
_SINK_HEADERS = ["sinks/best", "sinks/matrix", "sinks/softmax", "sinks/table"]


def list_length(sink: Sink) -> int:
    return sink.k if isinstance(sink, Best) and sink.k > 1 else 0


class Instance:
    def __init__(self, job: Job, target: compiler.Target) -> None:
        self._job, self._target, self._words = job, target, words_for(job)
        self._products = products = Products(job, self._words, target.chip.has_warpgroups)
        is_single = self._words.floats == np.float32
        longest = SHORT_VECTOR if is_single else _LONGEST_DOUBLES
        self._body = Body(job, self._words, is_single, products.add, longest, products.add_matrix)
        self._weights: list[Scalar] = []
        self._places: list[Scalar] = []
        self._factors: list[Scalar] = []
        self._numbers: list[Scalar] = []
        self._result_scales: Arrays = {}
        self._rounded: dict[str, DType] = {}
        self._tables: dict[str, Shape] = {}
        self._sinks = [type for sink in job.program.sinks for type in self._types_of(sink)]
        products.share_operands(functools.partial(plan.holds_tile, target.chip))
        self._formula = printer.Formula(
            *(self._words, self._body.mask, self._weights, self._places, self._factors),
            *(products.estimates, self._numbers, job.operands),
        )
        # Those that a main loop fetches come first, since they may have tensor maps.
        named = (name for type in products.types().values() for name in type.buffers())
        own = [*products.fetched, *(name for name in named if name not in products.copies)]
        self._operands = {name: job.operands[name].dtype for name in own} | self._formula.reads
        self._k = max(map(list_length, job.program.sinks))
        visits_every_tile = self._k or (job.stores_pairs and job.summands == 1)
        self._has_map = not visits_every_tile and tile_map.can_be_made(job, self._body.mask)
        self._mapped = products.fetched if target.chip.has_warpgroups else {}
        self._counters = [*["taken"] * (self._has_map and bool(self._mapped)), *self._tables]

    def compiled(self) -> tuple[plan.Loop, compiler.Binary]:
        """With the first loop that spills no registers, or else with the roomiest."""
        job, formula, products = self._job, self._formula, self._products
        names = [*self._operands, *["map"] * self._has_map, *self._counters, *self._results()]
        buffers = {name: number for number, name in enumerate(names)}
        buffers |= {name: buffers[other] for name, other in products.copies.items()}
        arguments = Type(
            *("pairs::Arguments", "Acc", len(self._mapped), len(names) + len(self._counters)),
            *(max(len(job.batch), 1), max(len(formula.numbers), 1), buffers.get("map", -1)),
            sum(1 << axis for axis in job.summed if job.batch[axis] > 1),
        )
        demand = plan.Demand(
            *(formula, job.program.sinks, self._words.floats == np.float64, products.depths),
            *(job.rows, job.columns, products.boxes(Side.ROW), products.boxes(Side.COLUMN)),
            *(products.streams, self._has_map, products.value_bytes),
        )
        loops = plan.loops(demand, self._target.chip)
        while loops:
            loop = loops.pop(0)
            source = formula.source(
                buffers,
                types={"Arguments": arguments} | products.types(),
                present=products.present,
                kernel=Type("Kernel", "Formula", "Loop", *self._sinks),
                loop=loop.type,
                headers=["kernel", f"loops/{loop.header}", *_SINK_HEADERS],
                shared_bytes=loop.shared_bytes,
                copy=plan.copy(demand, loop),
            )
            binary = self._target.compiled(source, job.program.body.line)
            if not binary.spilled_bytes:
                break
            loops = [each for each in loops if each.spare_registers >= loop.spare_registers]
        return loop, binary

    def call(self, loop: plan.Loop, binary: bytes) -> Arrays:
        job, words = self._job, self._words
        column_bytes = 2 * BOX * self._products.boxes(Side.COLUMN) if self._mapped else 0
        entry_bytes = 2 * words.floats.itemsize
        schedule = Schedule.of(job, loop, self._target.chip, column_bytes, self._k, entry_bytes)
        buffers = self._buffers(loop, schedule, entry_bytes)
        strides = buffers.strides
        with np.errstate(over="ignore"):
            numbers = np.array([x.value for x in self._formula.numbers] + [0, 0], words.floats)
        integers = [
            *schedule.integers(),
            *np.pad(strides, [(0, 0), (int(not job.batch), 0)]).ravel(),
            *np.frombuffer(numbers.tobytes()[: numbers.nbytes // 8 * 8], np.int64),
        ]
        if 128 * len(self._mapped) + 8 * (len(strides) + len(integers)) > _ARGUMENT_BYTES - 64:
            raise Unsupported("it has too many operands")
        box_rows = {Side.ROW: loop.block_rows, Side.COLUMN: loop.tile_columns}
        found = buffers.call(
            binary=binary,
            digest=hashlib.sha256(binary).hexdigest(),
            shared_bytes=loop.shared_bytes,
            threads=loop.threads,
            blocks=schedule.blocks,
            box_rows=np.array([box_rows[side] for side in self._mapped.values()], np.int64),
            numbers=np.array(integers, np.int64),
        )
        tables = {name: exact_sums.totals(found[name]) for name in self._tables}
        found = self._body.times_common_factors(job.merged(found) | tables)
        return found | {name: found[name] * scale for name, scale in self._result_scales.items()}

    def _buffers(self, loop: plan.Loop, schedule: Schedule, entry_bytes: int) -> Buffers:
        job, buffers = self._job, Buffers(self._job)
        for name, dtype in self._operands.items():
            buffers.add_mapped(name) if name in self._mapped else buffers.add(name, dtype)
        if self._has_map:
            tile = (loop.block_rows, loop.tile_columns)
            name = tile_map.tile_map(job, self._body.mask, self._words, *tile)
            buffers.add(name, np.dtype(np.uint32))
        if "taken" in self._counters:
            buffers.add_counters("taken", (1,) * len(job.batch), 1)
        for name, shape in self._tables.items():
            copies = 1 << exact_sums.copy_bits(shape)
            buffers.add_counters(name, (*shape[:-1], copies, exact_sums.WORDS, shape[-1]), 2)
        types = job.result_types(schedule.splits, self._words.floats, schedule.parts)
        matrices = {sink.name for sink in job.program.sinks if sink.side is Side.PAIR}
        for name in self._results():
            if name in types:
                dtype = self._rounded.get(name) if types[name].shape[0] == 1 else None
                buffers.add_result(name, types[name], dtype, is_vector=name not in matrices)
            else:
                size = schedule.blocks * schedule.list_entries * entry_bytes
                buffers.add_workspace(name, size // 4)
        return buffers

    def _results(self) -> list[str]:
        """In the order that the sinks expect."""
        return [
            name
            for sink in self._job.program.sinks
            for name in (*sink.results, *[f"{sink.name}_lists"] * bool(list_length(sink)))
            if not is_table(sink)
        ]

    def _types_of(self, sink: Sink) -> list[Type]:
        start = ("Loop", Buffer(next(iter(sink.results))), len(self._weights))
        if isinstance(sink, Sum):
            return self._table(sink) if is_table(sink) else [self._sum(sink, *start)]
        if isinstance(sink, Softmax):
            return [Type("SoftmaxSink", *start, *self._softmax(sink))]
        self._weights.append(self._body.scalars.settled(*self._body.weights(sink.term.weight)))
        if isinstance(sink, Product):
            return [Type("ProductSink", *start)]
        return [Type("BestSink" if sink.k > 1 else "LargestSink", *start)]

    def _sum(self, sink: Sum, *start: str | Buffer | int) -> Type:
        body = self._body
        if plan.has_long_values(sink):
            values, unit = self._values(sink)
            weights = body.weights_of_terms(sink)
            self._weights += [body.scalars.apply("mul", x, unit) if unit else x for x in weights]
            factor = self._number(*body.common_factors[sink.name])
            return Type("WeightedSumSink", *start, self._rounding(sink), factor, *values)
        self._weights += (weights := body.without_common_factors(sink))
        if sink.side is not Side.PAIR:
            return Type("SumSink", *start, len(weights))
        if self._words.floats != np.float32:
            raise Unsupported("it stores weights in float64")
        alignment, factor = (
            math.gcd(self._job.columns, 8),
            self._number(*body.common_factors[sink.name]),
        )
        return Type("MatrixSink", *start, alignment, self._rounding(sink), factor)

    def _table(self, sink: Sum) -> list[Type]:
        job, types = self._job, []
        summed = [len(job.batch) + axis for axis in sink.summed]
        self._tables[sink.name] = shape = (*job.batch_without(summed), sink.width)
        pairs = math.prod((*job.batch, job.rows, job.columns))
        exact_sums.require_room(shape, pairs * len(sink.terms))
        for term, weight in zip(sink.terms, self._body.weights_of_terms(sink), strict=True):
            numbers = (
                len(self._weights),
                len(self._places),
                sink.width,
                exact_sums.copy_bits(shape),
            )
            types.append(Type("TableSink", "Loop", Buffer(sink.name), *numbers))
            self._weights.append(weight)
            self._places += self._body.weights(term.outputs[1])
        return types

    def _softmax(self, sink: Softmax) -> tuple[Type, int]:
        """The type of its mean, and the number that its scores still lack."""
        body, scalars, term, first = self._body, self._body.scalars, sink.term, len(self._factors)
        (score,) = body.weights(term.weight)
        if not plan.has_long_values(sink):
            values = body.vector(term.values) if term.values else []
            if present := self._job.program.present(Side.COLUMN):
                values = [scalars.select(body.vector(present)[0], x, 0) for x in values]
            self._weights.append(scalars.rounded(score))
            self._factors += values
            return Type("ShortMean", "Loop", first, len(values)), -1
        (type,), unit = self._values(sink)
        self._factors += [unit] if unit else []
        mean = Type("LongMean", "Loop", type, first if unit else -1, self._rounding(sink))
        # The derivatives round the score, and so differ by more than an exact product allows.
        number, rest = scalars.factors(score)
        if rest and not rest.is_product and number > 0 and not plan.is_exact(sink, term):
            self._weights.append(rest)
            return mean, self._number(number)
        self._weights.append(scalars.rounded(score))
        return mean, -1

    def _values(self, sink: Sum | Softmax) -> tuple[list[Type], Scalar | None]:
        """Of each term, and their unit. Only one that is alone may have that."""
        types = []
        for term in sink.terms:
            assert term.values
            type, unit, scale = self._products.add_values(
                self._body, term.values, plan.is_exact(sink, term)
            )
            types.append(type)
        self._result_scales |= {} if scale is None else {sink.name: scale}
        return types, unit

    def _rounding(self, sink: Sink) -> str:
        """The type of a result with one partial, which is rounded if nothing is left to do."""
        job, dtype = self._job, rounded_to(sink)
        is_whole = all(job.batch_without(job.summed)[axis] == 1 for axis in sink.summed)
        if dtype and dtype.name in HALVES and is_whole and sink.name not in self._result_scales:
            self._rounded[sink.name] = dtype
            return HALVES[dtype.name]
        return "float"

    def _number(self, value: float) -> int:
        """Makes it an argument that a sink can read."""
        self._numbers.append(self._body.scalars.number(value))
        return len(self._numbers) - 1
