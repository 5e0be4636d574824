"""One launch of a kernel: a program whose sinks are all of rows, with its operands."""

import math

import jax
import numpy as np

from jax_ops._src.core.checks import DType
from jax_ops._src.core.signature import Arrays, Shape, Shaped
from jax_ops._src.pairs import partials
from jax_ops._src.pairs.builder import Operands
from jax_ops._src.pairs.program import Program, Side

_PARTIALS_BYTES = 64 << 20


class Job(Operands):
    """A back end adds to the operands those that it derives from them."""

    def __init__(self, program: Program, operands: Arrays, is_padded: bool) -> None:
        super().__init__(program.sides, operands)
        self.program, self.is_padded = program, is_padded
        anchors = [operands[program.anchor(side)] for side in (Side.ROW, Side.COLUMN)]
        self.rows, self.columns = (anchor.shape[-2] for anchor in anchors)
        rank = anchors[0].ndim - 2
        read = program.reads(term for sink in program.sinks for term in sink.terms)
        self.batch: Shape = np.broadcast_shapes(*(operands[name].shape[:rank] for name in read))
        self.members = math.prod(self.batch)

    def splits(self, longest: int) -> range:
        """How many the columns may be cut into. As memory allows, none is longer than `longest`,
        past which a sum in float32 would show its rounding."""
        sinks = self.program.sinks
        row_bytes = sum(n * dtype.itemsize for s in sinks for n, dtype in s.results.values())
        most = max(_PARTIALS_BYTES // (self.members * self.rows * row_bytes), 1)
        return range(min(-(-self.columns // longest), most), most + 1)

    def result_types(self, splits: int, floats: DType) -> dict[str, Shaped]:
        """The partials of each split, in the kernel's own type of float."""
        return {
            name: jax.ShapeDtypeStruct(
                (splits, *self.batch, self.rows, width), dtype if dtype == np.int32 else floats
            )
            for sink in self.program.sinks
            for name, (width, dtype) in sink.results.items()
        }

    def merged(self, found: Arrays) -> Arrays:
        return {
            n: a for sink in self.program.sinks for n, a in partials.merged(sink, found).items()
        }
