"""Shares a job's pairs among a GPU's blocks, as work tiles."""

import math
from dataclasses import dataclass

from jax_ops._src.compiler import Chip
from jax_ops._src.pairs.job import Job
from jax_ops._src.pairs.plan import Loop, has_long_values
from jax_ops._src.pairs.program import ROWS, Side
from jax_ops._src.pairs.scalars import Unsupported

_LONGEST_SPLIT = 1 << 15
_CACHED_BYTES = 16 << 20
"""Of columns, in the L2 cache."""


@dataclass(frozen=True)
class Schedule:
    """The columns are cut into splits, and the members that the kernel sums over into parts."""

    job: Job
    row_blocks: int
    splits: int
    split_tiles: int
    parts: int
    part_summands: int
    blocks: int
    section: int
    """The work tiles of this many members are interleaved, longest rows first. Under a causal mask
    the launch then ends with short ones, and no block is left working alone."""
    k: int
    tile_stride: int
    list_entries: int
    list_pitch: int

    @staticmethod
    def of(
        job: Job, loop: Loop, chip: Chip, column_bytes: int, k: int, entry_bytes: int
    ) -> "Schedule":
        """`k` is 0 unless there are lists of the best."""
        row_blocks, tiles = -(-job.rows // loop.block_rows), -(-job.columns // loop.tile_columns)
        part_summands, split_tiles = _shares(job, loop, chip, row_blocks, tiles, k)
        parts, splits = -(-job.summands // part_summands), -(-tiles // split_tiles)
        work_tiles = job.members * row_blocks * splits * parts
        if max(work_tiles, job.summands) >= 2**31:
            raise Unsupported("it has too many tiles")
        blocks = chip.multiprocessors * loop.resident if loop.is_persistent else work_tiles
        stride = pitch = entries = 1
        if k:
            last = tiles - (splits - 1) * split_tiles
            strides = range(int(0.618 * split_tiles) + 1, 2 * split_tiles + 2)
            stride = next((s for s in strides if math.gcd(s, split_tiles * last) == 1), 1)
            pitch = 4 * loop.block_rows
            entries = (k + k // 4 + 8 + 32) * pitch  # As `BestSpace::crowded`, and one tile more.
            affordable = max((128 << 20) // (entries * entry_bytes), 1)
            blocks = min(blocks, chip.multiprocessors * loop.resident, affordable)
        cached = _CACHED_BYTES // (job.columns * job.summands * max(column_bytes, 64))
        section = max(n for n in range(1, max(min(cached, 256), 1) + 1) if job.members % n == 0)
        return Schedule(
            *(job, row_blocks, splits, split_tiles, parts, part_summands),
            *(min(blocks, work_tiles), section, k, stride, entries, pitch),
        )

    def integers(self) -> list[int]:
        """As device/arguments.h has them."""
        job = self.job
        goes_upward = job.program.anchor(Side.ROW) == ROWS  # There the last rows see the most.
        work_tiles = job.members * self.row_blocks * self.splits * self.parts
        extents = (self.section, self.row_blocks, self.splits, self.parts, *(job.batch or [1]))
        return [
            *(job.rows, job.columns, goes_upward, self.split_tiles, self.tile_stride),
            *(job.summands, self.part_summands, work_tiles, self.blocks),
            *(self.k, self.list_entries, self.list_pitch),
            *(word for extent in extents for word in _divisor(extent)),
        ]


def _shares(
    job: Job, loop: Loop, chip: Chip, row_blocks: int, tiles: int, k: int
) -> tuple[int, int]:
    """How many summands, and how many tiles of each, a work tile has."""
    # What a work tile costs besides its columns: its start, its results and their merging.
    has_vectors = any(map(has_long_values, job.program.sinks))
    overhead = (192 + 256 * k + 768 * has_vectors) / loop.tile_columns
    holds_one_tile = job.stores_pairs and job.summands > 1
    allowed = job.splits(_LONGEST_SPLIT // job.summands or 1)

    def shares(partials: int) -> tuple[int, int]:
        parts = min(partials, job.summands)
        return -(-job.summands // parts), 1 if holds_one_tile else -(-tiles // (partials // parts))

    def time(share: tuple[int, int]) -> float:
        count = job.members * row_blocks * -(-job.summands // share[0]) * -(-tiles // share[1])
        turns = -(-count // chip.multiprocessors)
        return max(turns, loop.resident) * (share[0] * share[1] + overhead)

    return min(map(shares, allowed[: 2 * chip.multiprocessors]), key=time)


def _divisor(value: int) -> tuple[int, int]:
    """A `Divisor` of cc/core/divisor.h, as two words."""
    shift = (value - 1).bit_length()
    multiplier = (((1 << shift) - value) << 32) // value + 1
    return ((multiplier << 32 | value) + 2**63) % 2**64 - 2**63, shift
