"""Chooses a GPU's main loop and its tile for a formula."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from jax_ops._src.compiler import Chip
from jax_ops._src.pairs.halves import BOX
from jax_ops._src.pairs.printer import Formula, Type
from jax_ops._src.pairs.program import Best, Side, Sink, Softmax, Sum, Term, is_short, is_table
from jax_ops._src.pairs.scalars import Scalar, Unsupported

_QUICK = {"add", "sub", "mul", "multiply_add", "abs", "max", "min", "eq", "ne", "lt", "le"}
_SPECIAL = {"exp2": 1, "sqrt": 1, "rsqrt": 1, "div": 4, "floor": 1, "ceil": 1, "round_to_even": 1}
_SPECIAL |= {"tanh": 12, "rough_tanh": 1, "logistic": 6}
_LONGEST_LOOP = 1500
"""In instructions. More would miss their cache, and take long to compile."""
_LONGEST_BODY = 8192
_BOX_BYTES = 2 * BOX
_LONGEST_RING = 16


class Shape(NamedTuple):
    """Of Hopper's loop."""

    groups: int
    columns: int
    """Of a thread."""
    resident: int = 1
    overlaps: bool = False

    @property
    def registers(self) -> int:
        """Of a thread that multiplies, as device/loops/warpgroups.h shares them out."""
        total = 512 // self.resident // (self.groups + 1) // 8 * 8 * (self.groups + 1)
        return (total - (40 if self.groups * self.resident == 2 else 32)) // self.groups // 8 * 8


_WITH_ONE_PRODUCT = {
    Shape(4, 32): 112,
    Shape(3, 32): 150,
    Shape(4, 16): 130,
    Shape(2, 32): 240,
    Shape(3, 16): 210,
}
"""With the largest estimate of registers that tends to fit. More warpgroups hide more of each
other's waits."""
_WITH_TWO_PRODUCTS = {
    Shape(2, 32, overlaps=True): 1.0,
    Shape(3, 32): 1.0,
    Shape(2, 32): 1.08,
    Shape(4, 16): 1.08,
    Shape(2, 16, resident=2): 1.1,
    Shape(3, 16): 1.14,
    Shape(2, 16): 1.2,
    Shape(1, 16, resident=3): 1.3,
    Shape(1, 16, resident=2): 1.35,
    Shape(1, 8, resident=3): 1.9,
}
"""With the time that each takes for a pair, as measured for attention on an H100."""
_ROOMIEST = [Shape(2, 16), Shape(2, 8)]
_LONG_SIDE = 1024
"""From here on, a side's length does not change the choice, and so a new one compiles nothing."""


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
    is_persistent: bool = False
    spare_registers: int = 0
    """Roughly. If this loop spills, one with fewer is not worth compiling."""


@dataclass(frozen=True)
class Demand:
    """What a kernel asks of a loop."""

    formula: Formula
    sinks: Sequence[Sink]
    is_double: bool
    depths: Sequence[int]
    """Of the dot products, in halves. A matrix that is loaded in place of one has 0."""
    rows: int
    columns: int
    row_boxes: int
    column_boxes: int
    streams: bool
    has_tile_map: bool
    value_bytes: int
    """Of an element of the second products' operands."""

    @property
    def has_few_rows(self) -> bool:
        return self.rows <= 96

    @property
    def instructions(self) -> int:
        """For each pair, roughly."""
        of_sinks = sum(
            min(kept_for_row(sink, 0), 4) + isinstance(sink, Best) * 4 for sink in self.sinks
        )
        of_sinks += sum(20 * len(sink.terms) for sink in self.sinks if is_table(sink))
        return of_sinks + sum(_instructions(x, self.is_double) for x in self.formula.of_pair)

    @property
    def has_second_product(self) -> bool:
        return any(map(has_long_values, self.sinks))

    def overhead(self, shape: Shape) -> float:
        """A factor for the padding, for the tiles that a mask's edge cuts through, and for the
        start and the end of short rows, which other warpgroups can hide."""
        tile = (64 * shape.groups, 4 * shape.columns)
        padding = math.prod(
            -(-length // size) * size / length if length <= _LONG_SIDE else 1 + size / 8192
            for length, size in zip((self.rows, self.columns), tile, strict=True)
        )
        edges = self.has_tile_map * sum(tile) / _LONG_SIDE
        ends = (
            (self.columns <= 512) * 400 / (shape.groups * shape.resident * max(self.columns, 256))
        )
        return padding * (1 + edges) * (1 + ends)

    def fragments(self, shape: Shape) -> int:
        """A thread's registers on Hopper's loop with a second product, roughly."""
        long = [
            sink for sink in self.sinks if isinstance(sink, Sum | Softmax) and has_long_values(sink)
        ]
        rounded = shape.columns * sum(len(sink.terms) for sink in long) * self.value_bytes // 2
        dots = sum(shape.columns * (2 if depth else 1) for depth in self.depths)
        tile = max(dots, 2 * shape.columns) + rounded if shape.overlaps else max(dots, rounded)
        if self.is_exact:
            tile = max(tile, 2 * rounded + 32)
        of_row = len(self.formula.of_row)
        of_row += sum(kept_for_row(s, shape.columns) for s in self.sinks if s not in long)
        # The compiler starts all of a tile's loads at once, each from its own address.
        loads = sum(x.operation in ("read", "look_up") for x in self.formula.of_pair)
        tile += 2 * shape.columns * loads
        staged = self.formula.column_bytes * shape.columns // 20
        return tile + sum(-(-sink.width // 16) * 8 for sink in long) + 2 * of_row + staged + 16

    @property
    def is_exact(self) -> bool:
        """Whether a second product is."""
        return any(has_long_values(s) and is_exact(s, s.terms[0]) for s in self.sinks)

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


def is_exact(sink: Sink, term: Term) -> bool:
    """Short vectors are, as they would be on the FMA units."""
    return term.exact or (isinstance(sink, Sum | Softmax) and is_short(sink.width))


def kept_for_row(sink: Sink, columns: int) -> int:
    """In registers, by a thread that has this many columns at once."""
    if is_table(sink):
        return 2 * len(sink.terms)
    if sink.side is Side.PAIR:
        return columns
    if isinstance(sink, Sum | Softmax) and has_long_values(sink):
        return columns + 16 * -(-sink.width // BOX) + 2
    if isinstance(sink, Sum):
        return int(2 * sink.width)
    if isinstance(sink, Softmax):
        return int(columns + 2 + 2 * (sink.width or 0))
    return columns + 4 if isinstance(sink, Best) else 1


def loops(demand: Demand, chip: Chip) -> list[Loop]:
    """The fastest first. The last leaves the most registers, in case the others spill."""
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
            staged = 4 * columns if any(s.side is Side.PAIR for s in demand.sinks) else staged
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


def holds_tile(chip: Chip, row_boxes: int, column_boxes: int) -> bool:
    """Whether Hopper's roomiest loop can keep all of a tile's boxes, and fetch some of the next."""
    size = (128 * row_boxes + 96 * column_boxes) * _BOX_BYTES
    return chip.has_warpgroups and size <= chip.shared_bytes - 3072 and column_boxes <= 10


def _shapes(demand: Demand) -> list[Shape]:
    def suits_two_products(shape: Shape) -> bool:
        # Overlapping gains only where the products take much longer than the formula, and loses
        # where it keeps a dot product's boxes from being released.
        gains = len(demand.depths) == 1 and demand.column_boxes >= 4
        if shape.overlaps and (not gains or demand.is_exact or demand.streams):
            return False
        has_long_ring = shape.resident == 1 or not demand.streams
        return demand.fragments(shape) <= shape.registers and has_long_ring

    def suits_one_product(shape: Shape) -> bool:
        # A narrow tile's products wait for shared memory, which shows if they are most of the work.
        is_wide_enough = shape.columns == 32 or sum(demand.depths) <= 6 * BOX
        fits = demand.registers(2, shape.columns) <= _WITH_ONE_PRODUCT[shape]
        return fits and is_wide_enough and not demand.has_few_rows

    if demand.has_second_product:
        found = [*filter(suits_two_products, _WITH_TWO_PRODUCTS)]
        found.sort(key=lambda shape: _WITH_TWO_PRODUCTS[shape] * demand.overhead(shape))
    else:
        found = [*filter(suits_one_product, _WITH_ONE_PRODUCT)]
    found = [s for s in found if max(s.columns, 16) * demand.instructions <= _LONGEST_LOOP]
    found = [*dict.fromkeys([*found, *_ROOMIEST])]
    # Values in TF32 come in squares of 64 columns. And repeating two dot products in a second
    # launch costs less than the narrowest tile.
    is_worth_splitting = len(demand.depths) <= 2 and sum(map(has_long_values, demand.sinks)) > 1
    avoids_narrow = demand.value_bytes == 4 or (is_worth_splitting and demand.columns > 32)
    return [shape for shape in found if shape.columns >= 16 or not avoids_narrow]


def _warpgroups(demand: Demand, chip: Chip) -> Iterator[Loop]:
    for shape in _shapes(demand):
        groups, columns, resident, overlaps = shape
        row_box, column_box = 64 * groups * _BOX_BYTES, 4 * columns * _BOX_BYTES
        rows, boxes = demand.row_boxes * row_box, demand.column_boxes
        # The columns that three warps stage, the barriers, and room to align.
        size = -(-(12 * columns * demand.formula.column_bytes + 512) // 1024) * 1024 + 1024
        size += 0 if rows else row_box
        room = (chip.shared_bytes + 1024) // resident - 1024 - size
        if demand.streams:
            copies = 2 if rows <= 48 << 10 else int(rows <= 144 << 10)
        else:
            copies = 2 if 2 * rows + 2 * boxes * column_box <= room else 1
        stage = column_box + (0 if copies else row_box)
        ring = min((room - copies * rows) // stage, _LONGEST_RING)
        if ring >= 2 * boxes:  # With whole tiles, every box of one has a fixed offset.
            ring -= ring % boxes
        if ring >= (2 if demand.streams else 2 * boxes if overlaps else boxes + (boxes > 1)):
            order = "Streaming" if demand.streams else "Overlapping" if overlaps else "InTurn"
            type = Type("WarpgroupLoop", "Formula", *shape[:3], ring, copies, f"Order::k{order}")
            tile = (64 * groups, 4 * columns, 2 * columns)
            size += copies * rows + ring * stage
            spare = shape.registers - demand.fragments(shape) if demand.has_second_product else 0
            yield Loop(type, "warpgroups", 128 * (groups + 1), *tile, size, resident, True, spare)


def copy(demand: Demand, loop: Loop) -> str:
    """As `Copy` in device/kernel.h. A distance's own code leaves less room in the cache."""
    if loop.pairs * demand.instructions > _LONGEST_LOOP or demand.instructions > 40:
        return "kNone"
    return "kFormula" if demand.formula.estimates else "kWithSinks"


def _instructions(x: Scalar, is_double: bool) -> int:
    table, _, name = x.operation.rpartition("::")
    if table != "floats":
        return 20 if name in ("div", "rem") else {"dot": 0, "look_up": 3}.get(name, 1)
    if name in _QUICK:
        return 1
    return (25 if _SPECIAL.get(name, 40) <= 4 else 100) if is_double else _SPECIAL.get(name, 40)
