"""Chooses a GPU's main loop and its tile for a formula, and shares the work among blocks."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from jax_ops._src.compiler import Chip
from jax_ops._src.pairs.halves import BOX
from jax_ops._src.pairs.job import Job
from jax_ops._src.pairs.printer import Formula, Type
from jax_ops._src.pairs.program import ROWS, Best, Side, Sink, Softmax, Sum
from jax_ops._src.pairs.scalars import Scalar, Unsupported

_QUICK = {"add", "sub", "mul", "multiply_add", "abs", "max", "min", "eq", "ne", "lt", "le"}
_SPECIAL = {"exp2": 1, "sqrt": 1, "rsqrt": 1, "div": 4, "floor": 1, "ceil": 1, "round_to_even": 1}
_SPECIAL |= {"tanh": 12, "logistic": 6}
_LONGEST_LOOP = 1500
"""In instructions. More would miss their cache, and take long to compile."""
_LONGEST_BODY = 8192
_LONGEST_SPLIT = 1 << 15
_BOX_BYTES = 2 * BOX
_WARPGROUP_TILES = {
    (4, 32): 112,
    (3, 32): 150,
    (4, 16): 130,
    (2, 32): 240,
    (3, 16): 210,
    (2, 16): 0,
}
"""Warpgroups and each thread's columns, with the largest estimate of registers that tends to fit.
More warpgroups hide more of each other's waits."""


@dataclass(frozen=True)
class Loop:
    type: Type
    header: str
    threads: int
    block_rows: int
    tile_columns: int
    pairs: int
    """That a thread has at once."""
    shared_bytes: int
    resident: int
    """How many blocks keep a multiprocessor busy."""


@dataclass(frozen=True)
class Demand:
    """What a kernel asks of a loop."""

    formula: Formula
    sinks: Sequence[Sink]
    is_double: bool
    depths: Sequence[int]
    """Of the dot products."""
    has_few_rows: bool

    @property
    def instructions(self) -> int:
        """For each pair, roughly."""
        of_sinks = sum(
            min(kept_for_row(sink, 0), 4) + isinstance(sink, Best) * 4 for sink in self.sinks
        )
        return of_sinks + sum(_instructions(x, self.is_double) for x in self.formula.of_pair)

    @property
    def has_second_product(self) -> bool:
        return any(map(has_long_values, self.sinks))

    def registers(self, rows: int, columns: int) -> int:
        """A thread's, roughly."""
        of_row = len(self.formula.of_row) + sum(kept_for_row(s, columns) for s in self.sinks)
        # A sink's copy of a tile takes the place of a product that is no longer needed.
        holds_tile = any(kept_for_row(s, columns) > kept_for_row(s, 0) for s in self.sinks)
        of_row += columns * max(len(self.depths) - holds_tile, 0)
        of_row += 16 * self.has_second_product + columns * bool(self.formula.estimates)
        return (rows * of_row << self.is_double) + self.formula.column_bytes // 2 + 32


def has_long_values(sink: Sink) -> bool:
    """Whether they go to the matrix units, which take no float64."""
    if not (isinstance(sink, Sum | Softmax) and sink.terms[0].values):
        return False
    return bool(sink.width > (8 if sink.dtype.itemsize == 4 else 32))


def kept_for_row(sink: Sink, columns: int) -> int:
    """In registers, by a thread that has this many columns at once."""
    if isinstance(sink, Sum | Softmax) and has_long_values(sink):
        return columns + 16 * -(-sink.width // BOX) + 2
    if isinstance(sink, Sum):
        return int(2 * sink.width)
    if isinstance(sink, Softmax):
        return int(columns + 2 + 2 * (sink.width or 0))
    return columns + 4 if isinstance(sink, Best) else 1


def loops(demand: Demand, chip: Chip) -> list[Loop]:
    """The fastest first. Each leaves more registers than the one before, in case that spills."""
    if demand.instructions > _LONGEST_BODY:
        raise Unsupported("it would take too long to compile")
    if not demand.depths and not demand.has_second_product:
        found = _direct(demand)
    else:
        found = _warpgroups(demand, chip) if chip.has_warpgroups else _portable(demand)
    if fitting := [loop for loop in found if loop.shared_bytes <= chip.shared_bytes]:
        return fitting
    raise Unsupported("its columns do not fit in shared memory")


def _direct(demand: Demand) -> Iterator[Loop]:
    staged = 256 if demand.formula.column_bytes <= 112 else 64
    shapes = [(4, 16), (4, 8), (2, 8), (2, 4), (1, 8), (1, 4), (1, 2)]
    # The lists of the k best take a thread's columns in four groups.
    shapes = shapes[:-1] if any(isinstance(sink, Best) for sink in demand.sinks) else shapes
    for rows, columns in shapes:
        fits = rows * columns * demand.instructions <= _LONGEST_LOOP
        fits &= demand.registers(rows, columns) <= 140 and not (demand.has_few_rows and rows > 1)
        if fits or (rows, columns) == shapes[-1]:
            blocks = 2 if fits else 1
            type = Type("DirectLoop", "Formula", rows, columns, staged, blocks)
            size = staged * demand.formula.column_bytes
            yield Loop(type, "direct", 256, 64 * rows, staged, rows * columns, size, 2)


def _portable(demand: Demand) -> Iterator[Loop]:
    for rows in (4, 2):
        fits = (
            demand.registers(rows, 16) <= 150 and rows * 16 * demand.instructions <= _LONGEST_LOOP
        )
        if rows == 2 or (fits and not demand.has_few_rows):
            size = 2 * (32 * rows + BOX) * _BOX_BYTES + BOX * demand.formula.column_bytes
            type = Type("PortableLoop", "Formula", rows)
            yield Loop(type, "portable", 128, 32 * rows, BOX, 16 * rows, size, 3)


def _warpgroups(demand: Demand, chip: Chip) -> Iterator[Loop]:
    boxes = sum(-(-depth // BOX) for depth in demand.depths)
    for (groups, columns), most in _WARPGROUP_TILES.items():
        fits = demand.registers(2, columns) <= most and not demand.has_few_rows
        fits &= columns * demand.instructions <= _LONGEST_LOOP
        # A narrow tile's products wait for shared memory, which shows if they are most of the work.
        fits &= columns == 32 or boxes <= 6
        if not fits and (groups, columns) != (2, 16):
            continue
        row_box, column_box = 64 * groups * _BOX_BYTES, 4 * columns * _BOX_BYTES
        copies = 2 if boxes * row_box <= 48 << 10 else int(boxes * row_box <= 144 << 10)
        # The columns that three warps stage, the barriers, and room to align.
        size = 12 * columns * demand.formula.column_bytes + 3072
        size += max(copies * boxes, 1) * row_box if copies else 0
        stage = column_box + (0 if copies else row_box)
        ring = max(min((chip.shared_bytes - size) // stage, 8), 2)
        type = Type("WarpgroupLoop", "Formula", groups, columns, ring, copies)
        threads, size = 128 * (groups + 1), size + ring * stage
        yield Loop(type, "warpgroups", threads, 64 * groups, 4 * columns, 2 * columns, size, 1)


def copy(demand: Demand, loop: Loop) -> str:
    """As `Copy` in device/kernel.h. A distance's own code leaves less room in the cache."""
    if loop.pairs * demand.instructions > _LONGEST_LOOP or demand.instructions > 40:
        return "kNone"
    return "kFormula" if demand.formula.estimates else "kWithSinks"


def _instructions(x: Scalar, is_double: bool) -> int:
    table, _, name = x.operation.rpartition("::")
    if table != "floats":
        return 20 if name in ("div", "rem") else int(x.operation != "dot")
    if name in _QUICK:
        return 1
    return (25 if _SPECIAL.get(name, 40) <= 4 else 100) if is_double else _SPECIAL.get(name, 40)


@dataclass(frozen=True)
class Schedule:
    """The integers of device/arguments.h, in their order."""

    rows: int
    columns: int
    row_blocks: int
    goes_upward: bool
    """Under a causal mask the last rows have the most tiles, and should be taken first."""
    splits: int
    split_tiles: int
    tile_stride: int
    work_tiles: int
    blocks: int
    k: int
    list_entries: int
    list_pitch: int

    @staticmethod
    def of(job: Job, loop: Loop, chip: Chip, k: int, entry_bytes: int) -> "Schedule":
        """`k` is 0 unless there are lists of the best."""
        row_blocks, tiles = -(-job.rows // loop.block_rows), -(-job.columns // loop.tile_columns)
        # What a work tile costs besides its columns: its start, its results and their merging.
        has_vectors = any(map(has_long_values, job.program.sinks))
        overhead = (192 + 256 * k + 768 * has_vectors) / loop.tile_columns

        def time(splits: int) -> float:
            turns = -(-job.members * row_blocks * splits // chip.multiprocessors)
            return max(turns, loop.resident) * (-(-tiles // splits) + overhead)

        split_tiles = -(
            -tiles // min(job.splits(_LONGEST_SPLIT)[: 2 * chip.multiprocessors], key=time)
        )
        splits = -(-tiles // split_tiles)
        work_tiles = job.members * row_blocks * splits
        if work_tiles >= 2**31:
            raise Unsupported("it has too many tiles")
        blocks = chip.multiprocessors if loop.resident == 1 else work_tiles
        stride = pitch = entries = 1
        if k:
            last = tiles - (splits - 1) * split_tiles
            strides = range(int(0.618 * split_tiles) + 1, 2 * split_tiles + 2)
            stride = next((s for s in strides if math.gcd(s, split_tiles * last) == 1), 1)
            pitch = 4 * loop.block_rows
            entries = (k + k // 4 + 8 + 32) * pitch  # As `BestSpace::crowded`, and one tile more.
            affordable = max((128 << 20) // (entries * entry_bytes), 1)
            blocks = min(blocks, chip.multiprocessors * loop.resident, affordable)
        return Schedule(
            *(job.rows, job.columns, row_blocks, job.program.anchor(Side.ROW) == ROWS),
            *(splits, split_tiles, stride, work_tiles),
            *(min(blocks, work_tiles), k, entries, pitch),
        )
