"""Assembles a job for the CPU's interpreter, as cc/ops/pairs/bytecode.h describes, and calls it."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from jax_ops._src.core import native
from jax_ops._src.core.signature import Arrays
from jax_ops._src.pairs import tile_map
from jax_ops._src.pairs.body import Body, words_for
from jax_ops._src.pairs.buffers import Buffers
from jax_ops._src.pairs.graph import COLUMN, PAIR, ROW
from jax_ops._src.pairs.job import Job
from jax_ops._src.pairs.one_pass import MOST_THREADS, OnePass
from jax_ops._src.pairs.program import (
    Best,
    Distance,
    Dot,
    Product,
    Side,
    Sink,
    Softmax,
    Sum,
    is_table,
)
from jax_ops._src.pairs.scalars import OPCODES, Kind, Scalar, Words, needed_for

_VECTORS, _COLUMNS, _MAPPED_SIDE = native.extension.pairs_cpu_tile
_MOST_ROWS = 16 * _VECTORS
"""Of a task, with the widest vectors."""
_SHORTEST_SPLIT, _LONGEST_SPLIT = 1 << 11, 1 << 13


class _Register(NamedTuple):
    first: int = 0
    row_stride: int = 0
    column_stride: int = 0


class _Step(NamedTuple):
    """A sink's instruction, before it has registers."""

    opcode: str
    arguments: Sequence[Scalar]
    buffers: Sequence[str | None]
    details: Sequence[int]
    state: int
    """How many numbers it keeps for each row."""


def run(job: Job) -> Arrays:
    """The partials of its sinks."""
    is_wide = words_for(job) != Words.sized(False, False)
    words = Words.sized(is_wide, is_wide)  # A register holds either.
    body = Body(job, words, False, _product)
    one_pass = OnePass(job)
    added = {sink.name: sink for sink in one_pass.sinks}
    steps = [
        step
        for sink in job.program.sinks
        for step in (
            _adding(body, sink, one_pass.part_stride(sink))
            if sink.name in added
            else _steps(body, sink)
        )
    ]

    allowed, blocks = job.splits(_LONGEST_SPLIT), job.members * -(-job.rows // 64)
    wanted = min(-(-MOST_THREADS // blocks), job.columns // _SHORTEST_SPLIT, allowed[-1])
    split_columns = -(-job.columns // (max(wanted, allowed[0]) * _COLUMNS)) * _COLUMNS
    splits = -(-job.columns // split_columns)
    results = job.result_types(splits, words.floats)

    has_map = tile_map.can_be_made(job, body.mask)
    maps = [tile_map.tile_map(job, body.mask, words, _MAPPED_SIDE, _MAPPED_SIDE)] if has_map else []
    code = _Assembler(body, words, steps, [*maps, *added, *results])
    buffers = Buffers(job)
    for name, dtype in code.operands.items():
        buffers.add_in_own_order(name, dtype)
    for name in maps:
        buffers.add(name, np.dtype(np.uint32))
    for name, sink in added.items():
        buffers.add_sums(name, one_pass.shape(sink), sink.side, words.floats)
    for name, like in results.items():
        buffers.add_result(name, like)
    numbers: dict[str | None, int] = {name: number for number, name in enumerate(code.operands)}
    order, rank = one_pass.order, len(job.batch)
    found = buffers.call(
        rows=job.rows,
        columns=job.columns,
        splits=splits,
        split_columns=split_columns,
        vectors=code.vectors,
        is_double=is_wide,
        tile_map=len(code.operands) if has_map else -1,
        present_rows=numbers.get(job.program.present(Side.ROW), -1),
        present_columns=numbers.get(job.program.present(Side.COLUMN), -1),
        parts=one_pass.parts if added else 0,
        sharing=one_pass.sharing,
        extents=np.array(job.batch, np.int64)[order],
        strides=np.array(buffers.strides, np.int64)[:, [*order, rank, rank + 1]].ravel(),
        code=np.array(code.for_each_task + code.for_each_tile, np.int64).ravel(),
        for_each_task=len(code.for_each_task),
    )
    totals = {name: one_pass.total(sink, found[name]) for name, sink in added.items()}
    return body.times_common_factors(job.merged(found) | totals)


def _product(body: Body, read: Dot | Distance) -> Scalar:
    if isinstance(read, Distance):
        return body.scalars.leaf("distance", (read.row, read.column, read.scales), Kind.FLOAT, PAIR)
    pairs = zip(read.rows, read.columns, strict=True)
    return body.total([body.scalars.leaf("dot", (*pair, None), Kind.FLOAT, PAIR) for pair in pairs])


def _steps(body: Body, sink: Sink) -> list[_Step]:
    scalars, values = body.scalars, sink.terms[0].values
    width = body.job.operands[values].shape[-1] if values else 0

    def masked(weight: Scalar, otherwise: float) -> Scalar:
        return scalars.settled(scalars.select(body.mask, weight, otherwise))

    if isinstance(sink, Sum):
        own = body.weights_of_terms(sink) if values else body.without_common_factors(sink)
        weights = [masked(weight, 0) for weight in own]
        if values:
            return [_Step("weighted_sum", weights, (sink.name, values), [width], width)]
        return [
            _Step(
                "sum", x.arguments if x.is_product else (x, scalars.number(1)), [sink.name], [i], 1
            )
            for i, x in enumerate(weights)
        ]
    (weight,) = body.weights(sink.term.weight)
    if isinstance(sink, Softmax):
        score = masked(weight, -np.inf)
        return [_Step("softmax", [score], (sink.maximum, values), [width], 2 + width)]
    if isinstance(sink, Best):
        return [_Step("best", (scalars.settled(weight), body.mask), [sink.name], [sink.k], 1)]
    assert isinstance(sink, Product)
    return [_Step("product", [masked(weight, 1)], [sink.name], (), 1)]


def _adding(body: Body, sink: Sink, part_stride: int) -> list[_Step]:
    """For a sink that adds to memory."""
    assert isinstance(sink, Sum)
    values, has_vectors = sink.terms[0].values, not (sink.terms[0].values or is_table(sink))
    own = body.without_common_factors(sink) if has_vectors else body.weights_of_terms(sink)
    weights = [body.scalars.settled(body.scalars.select(body.mask, weight, 0)) for weight in own]
    if values:
        held = -(-sink.width // _MOST_ROWS) * _MOST_ROWS
        return [
            _Step("add_to_columns", weights, (sink.name, values), [sink.width, part_stride], held)
        ]
    if has_vectors:
        return [
            _Step("add_to_element", [weight], [sink.name], [place, part_stride], 0)
            for place, weight in enumerate(weights)
        ]
    return [
        _Step(
            "add_to_table", [weight, *body.weights(term.outputs[1])], [sink.name], [part_stride], 0
        )
        for term, weight in zip(sink.terms, weights, strict=True)
    ]


class _Assembler:
    """Gives a scalar's register to another as soon as it is dead, so that a tile stays in L1."""

    def __init__(
        self, body: Body, words: Words, steps: Sequence[_Step], later_buffers: Sequence[str]
    ) -> None:
        self._body, self._words = body, words
        self.vectors = 0
        self.for_each_task: list[list[int]] = []
        self.for_each_tile: list[list[int]] = []
        self._held: dict[Scalar, _Register] = {}
        self._free: dict[int, list[_Register]] = defaultdict(list)

        order: dict[Scalar | int, None] = {}
        for number, step in enumerate(steps):
            order |= dict.fromkeys([*needed_for(step.arguments, order.__contains__), number])
        work = [steps[each] if isinstance(each, int) else each for each in order]
        self.operands = {
            name: words.dtype(each.kind if isinstance(each, Scalar) else Kind.FLOAT)
            for each in work
            for name in _operands_of(each)
            if name
        }
        self._buffers = {None: -1} | {
            name: i for i, name in enumerate([*self.operands, *later_buffers])
        }

        last_use = {x: number for number, each in enumerate(work) for x in each.arguments}
        for number, each in enumerate(work):
            dying = [x for x in dict.fromkeys(each.arguments) if last_use[x] == number]
            if isinstance(each, Scalar):
                self._release(dying)
                self._compute(each)
            else:
                self._reduce(each)
                self._release(dying)

    def _compute(self, x: Scalar) -> None:
        opcode, arguments = x.operation, [self._held[each] for each in x.arguments]
        details = []
        if opcode == "number":
            details = [_bits(x, self._words)]
        elif opcode == "read":
            opcode, details = (
                f"read_{x.kind.name.lower()}",
                [self._buffers[x.detail[0]], x.detail[1]],
            )
        elif opcode == "look_up":
            details = [self._buffers[x.detail[0]]]
        elif opcode in ("dot", "distance"):
            row, column, scales = (self._buffers[name] for name in x.detail)
            length = self._body.job.operands[x.detail[0]].shape[-1]
            arguments, details = [self._of_rows(length)], [row, column, length, scales]
        self._held[x] = self._take(x.sides)
        code = self.for_each_tile if x.sides & COLUMN else self.for_each_task
        code.append(_instruction(opcode, [self._held[x], *arguments], details))

    def _reduce(self, step: _Step) -> None:
        arguments, tile = [self._held[x] for x in step.arguments], None
        if step.opcode == "softmax":
            arguments.append(tile := self._take(PAIR))
        elif step.opcode in ("weighted_sum", "add_to_columns"):
            if step.arguments[0].sides != PAIR:
                tile = self._take(PAIR)
                self.for_each_tile.append(_instruction("select", [tile, *arguments * 3], []))
            arguments.append(tile or arguments[0])
        details = [*(self._buffers[name] for name in step.buffers), *step.details]
        state = self._of_rows(step.state)
        self.for_each_tile.append(_instruction(step.opcode, [state, *arguments], details))
        self._free[PAIR] += [tile] if tile else []

    def _release(self, dying: Sequence[Scalar]) -> None:
        for x in dying:
            if x.sides & COLUMN:  # The others are worked out once, and must last.
                self._free[x.sides].append(self._held[x])

    def _take(self, sides: int) -> _Register:
        if self._free[sides]:
            return self._free[sides].pop()
        rows, columns = _VECTORS if sides & ROW else 1, _COLUMNS if sides & COLUMN else 1
        return _Register(self._reserve(rows * columns), int(rows > 1), rows * (columns > 1))

    def _of_rows(self, count: int) -> _Register:
        return _Register(self._reserve(count * _VECTORS), 1, 0)

    def _reserve(self, count: int) -> int:
        self.vectors += count
        return self.vectors - count


def _operands_of(each: Scalar | _Step) -> Sequence[str | None]:
    if isinstance(each, _Step):
        return each.buffers[1:]
    if each.operation in ("dot", "distance"):
        return each.detail
    return each.detail[:1] if each.operation in ("read", "look_up") else ()


def _bits(number: Scalar, words: Words) -> int:
    if number.kind is Kind.BOOLEAN:
        return -int(number.value)
    with np.errstate(over="ignore"):
        return int(number.value.astype(words.dtype(number.kind)).view(words.integers))


def _instruction(opcode: str, registers: Sequence[_Register], details: Sequence[int]) -> list[int]:
    fields = [field for register in registers for field in register]
    return [
        OPCODES[opcode],
        *fields,
        *[0] * (12 - len(fields)),
        *details,
        *[0] * (4 - len(details)),
    ]
