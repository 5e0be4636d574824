"""One launch of a kernel: a program with its operands. Only the CPU takes sinks of columns."""

import math
from collections.abc import Container, Sequence

import jax
import numpy as np

from jax_ops._src.core import native
from jax_ops._src.core.checks import DType
from jax_ops._src.core.signature import Arrays, Shape, Shaped
from jax_ops._src.pairs import partials
from jax_ops._src.pairs.builder import Operands
from jax_ops._src.pairs.program import Dot, Program, Side, is_short, is_table

PARTIALS_BYTES = 64 << 20


class Job(Operands):
    """A back end adds to the operands those that it derives from them."""

    def __init__(
        self,
        program: Program,
        operands: Arrays,
        platform: str,
        is_padded: bool,
        summed: Sequence[int] = (),
    ) -> None:
        """The kernel itself sums over the `summed` axes of the batch, which are negative."""
        super().__init__(program.sides, operands)
        self.program, self.platform, self.is_padded = program, platform, is_padded
        anchors = [operands[program.anchor(side)] for side in (Side.ROW, Side.COLUMN)]
        self.rows, self.columns = (anchor.shape[-2] for anchor in anchors)
        rank = anchors[0].ndim - 2
        read = program.reads(term for sink in program.sinks for term in sink.terms)
        self.batch: Shape = np.broadcast_shapes(*(operands[name].shape[:rank] for name in read))
        self.summed = [rank + axis for axis in summed]
        self.summands = math.prod(self.batch[axis] for axis in self.summed)
        self.members = math.prod(self.batch) // self.summands
        """How many have results of their own."""
        # The others add to buffers of their own kind.
        sides = (Side.ROW, Side.PAIR) if native.runs_gpu_kernels(platform) else (Side.ROW,)
        self._with_partials = [s for s in program.sinks if s.side in sides and not is_table(s)]

    @property
    def has_long_dots(self) -> bool:
        dots = (each for each in self.program.inputs if isinstance(each, Dot))
        return any(not is_short(self.operands[n].shape[-1]) for each in dots for n in each.rows)

    def batch_without(self, axes: Container[int]) -> Shape:
        return tuple(1 if axis in axes else size for axis, size in enumerate(self.batch))

    @property
    def stores_pairs(self) -> bool:
        return any(sink.side is Side.PAIR for sink in self.program.sinks)

    def splits(self, longest: int) -> range:
        """How many partials there may be. As memory allows, none has more columns than `longest`,
        past which a sum in float32 would show its rounding."""
        row_bytes = sum(
            dtype.itemsize * (self.columns * (self.summands > 1) if s.side is Side.PAIR else width)
            for s in self._with_partials
            for width, dtype in s.results.values()
        )
        most = max(PARTIALS_BYTES // max(self.members * self.rows * row_bytes, 1), 1)
        return range(min(-(-self.columns // longest), most), most + 1)

    def result_types(self, splits: int, floats: DType, parts: int = 1) -> dict[str, Shaped]:
        """The partials, in the kernel's own type of float. `parts` share out the members that it
        sums over. A result over pairs has its columns as its vector, which splits do not repeat."""
        rows = (*self.batch_without(self.summed), self.rows)
        return {
            name: jax.ShapeDtypeStruct(
                (parts, *rows, self.columns)
                if sink.side is Side.PAIR
                else (parts * splits, *rows, width),
                dtype if dtype == np.int32 else floats,
            )
            for sink in self._with_partials
            for name, (width, dtype) in sink.results.items()
        }

    def merged(self, found: Arrays) -> Arrays:
        return {
            name: array[..., None] if sink.side is Side.PAIR else array
            for sink in self._with_partials
            for name, array in partials.merged(sink, found).items()
        }
