"""Lets the CPU serve all sides in one pass, so that a gradient repeats no product.

Sinks that are not of rows add to memory. So the members that share such a result are cut into
parts, each with a copy of it, and one thread works through each part in a fixed order.
"""

import math

import jax
import jax.numpy as jnp

from jax_ops._src.core.signature import Shape
from jax_ops._src.pairs.job import PARTIALS_BYTES, Job
from jax_ops._src.pairs.program import Side, Sink, Sum, is_table

_FEWEST_THREADS, MOST_THREADS = 8, 64
"""That a launch has work for. They are fixed, so that a machine's own number changes no bits."""
_LEAST_ROWS = 32
"""With fewer, folding the batch into them gains more."""


class OnePass:
    def __init__(self, job: Job) -> None:
        self._job, rank = job, len(job.batch)
        self.sinks = [s for s in job.program.sinks if s.side is not Side.ROW or is_table(s)]
        shared = {rank + axis for sink in self.sinks for axis in sink.summed}
        self.order = sorted(range(rank), key=shared.__contains__)
        """Of the batch's axes, such that members that share a result are neighbours."""
        self.sharing = math.prod(job.batch[axis] for axis in shared)
        self._owners, self._blocks = job.members // self.sharing, -(-job.rows // 64)
        most = min(-(-MOST_THREADS // self._owners), self.sharing * self._blocks)
        self.parts = max(filter(self._is_affordable, range(2, most + 1)), default=1)

    @property
    def suits(self) -> bool:
        """Whether it keeps enough threads busy, and has products that are worth not repeating."""
        job = self._job
        threads = min(job.members * self._blocks, _FEWEST_THREADS)
        is_parallel = self._owners * self.parts >= threads
        return is_parallel and job.has_long_dots and job.rows >= _LEAST_ROWS

    def shape(self, sink: Sink, parts: int | None = None) -> Shape:
        """Of its buffer: the copies, the batch, its sides and its vector."""
        job, parts = self._job, parts or self.parts
        batch = job.batch_without([len(job.batch) + axis for axis in sink.summed])
        copies = 1 if parts <= self.sharing and batch == job.batch else parts
        sides = [{"m": job.rows, "n": job.columns}[label] for label in sink.side.value]
        assert isinstance(sink, Sum)
        return (copies, *batch, *sides, sink.width * (1 + is_table(sink)))

    def part_stride(self, sink: Sink) -> int:
        copies, *each = self.shape(sink)
        return math.prod(each) if copies > 1 else 0

    def total(self, sink: Sink, copies: jax.Array) -> jax.Array:
        if is_table(sink):
            sums, errors = copies[..., ::2], copies[..., 1::2]
            copies = jnp.where(jnp.isfinite(sums), sums + errors, sums)
        return copies.sum(0)

    def _is_affordable(self, parts: int) -> bool:
        job, shapes = self._job, [self.shape(sink, parts) for sink in self.sinks]
        copied = sum(math.prod(shape) for shape in shapes if shape[0] > 1)
        is_cheap = 4 * copied <= job.members * job.rows * job.columns
        is_needed = self._owners * (parts - 1) < _FEWEST_THREADS
        return 4 * copied <= PARTIALS_BYTES and (is_cheap or is_needed)
