"""The matrix products of a GPU's kernel: their operands, types and parts in the body."""

import functools
import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_ops._src.core.checks import DType
from jax_ops._src.pairs import fragments, halves
from jax_ops._src.pairs.body import Body
from jax_ops._src.pairs.differences import centre_of
from jax_ops._src.pairs.graph import PAIR
from jax_ops._src.pairs.halves import BOX
from jax_ops._src.pairs.job import Job
from jax_ops._src.pairs.printer import HALVES, Buffer, Estimate, Type
from jax_ops._src.pairs.program import Distance, Dot, Side
from jax_ops._src.pairs.scalars import Kind, Scalar, Unsupported, Words, needed_for

_MOST_DOTS = 6
_SIDES = (Side.ROW, Side.COLUMN)
_ELEMENTS = HALVES | {"float32": "TensorFloat32"}
_MOST_COPIED = 64 << 20
_WIDEST_TENSOR_FLOATS = 64
"""TF32 has half the speed of float16. For longer vectors, that repays making the halves."""


def unscaled_type(has_warpgroups: bool, exact: bool, *arrays: jax.Array) -> DType | None:
    """In which the matrix units take these vectors, if they need no units and no low halves."""
    if halves.is_native(*arrays):
        return arrays[0].dtype
    takes_floats = has_warpgroups and not exact and arrays[0].shape[-1] <= _WIDEST_TENSOR_FLOATS
    return np.dtype(np.float32) if takes_floats else None


@dataclass
class _Fetched:
    side: Side
    boxes: int
    box_length: int
    source: str | None
    """The program's operand, if this is that as it stands."""
    in_dots: bool
    in_values: bool


class Products:
    """Whatever treats the two operands differently goes by the order of their names, and not by
    their sides. So a launch with the sides exchanged finds the same bits."""

    def __init__(self, job: Job, words: Words, has_warpgroups: bool) -> None:
        self._job, self._words, self._has_warpgroups = job, words, has_warpgroups
        self._inner_axes = min(job.program.storage.inner_axes, len(job.batch))
        self._dots: list[Type] = []
        self._values: list[Type] = []
        self.depths: list[int] = []
        self.estimates: list[Estimate] = []
        self._matrices: list[Type] = []
        self._fetched: dict[str, _Fetched] = {}
        self.copies: dict[str, str] = {}
        """For an operand that is fetched under another's name, that name."""
        self.streams = False
        self.value_bytes = 2
        self.present: str | None = None
        """Set if the kernel must clear the values of absent columns."""

    @property
    def fetched(self) -> dict[str, Side]:
        """The operands of the matrix units."""
        return {name: each.side for name, each in self._fetched.items()}

    def boxes(self, side: Side) -> int:
        return sum(each.boxes for each in self._fetched.values() if each.side is side)

    def share_operands(self, fit: Callable[[int, int], bool]) -> None:
        """Fetches an operand once for all its products, if a tile's boxes of rows and of columns
        then `fit` in shared memory together. Otherwise they stream through it, as plain dot
        products do too, which then start sooner."""
        first: dict[Any, str] = {}
        for name, each in self._fetched.items():
            first.setdefault(each.source or name, name)
        kept = [self._fetched[name] for name in first.values()]
        gains = bool(self._values) or len(kept) < len(self._fetched)
        boxes = (sum(each.boxes for each in kept if each.side is side) for side in _SIDES)
        self.streams = not (gains and fit(*boxes))
        for name, each in [*self._fetched.items()]:
            if self.streams and each.in_values and each.source:
                self._job.operands[name] = self._without_absent(self._job.operands[name])
            elif not self.streams and (other := first[each.source or name]) != name:
                self.copies[name] = other
                self._fetched[other].in_values |= self._fetched.pop(name).in_values
        self.present = None if self.streams else self.present

    def types(self) -> dict[str, Type]:
        """Those of device/products.h that a `Formula` names."""

        def operands(side: Side) -> list[Type]:
            return [
                Type(
                    "Operand",
                    Buffer(name),
                    each.boxes,
                    each.box_length,
                    each.in_dots,
                    each.in_values,
                )
                for name, each in self._fetched.items()
                if each.side is side
            ]

        lists = {"Dots": self._dots, "Matrices": self._matrices, "AllValues": self._values}
        lists |= {"RowOperands": operands(Side.ROW), "ColumnOperands": operands(Side.COLUMN)}
        return {name: Type("List", *own) for name, own in lists.items()}

    def add(self, body: Body, read: Dot | Distance) -> Scalar:
        self._require_single_precision()
        if isinstance(read, Distance):
            return self._distance(body, read)
        # Terms share an accumulator, unless joining them would expand an operand.
        operands = self._job.operands
        groups: dict[str, list[Sequence[str]]] = defaultdict(list)
        dtype_of = functools.partial(unscaled_type, self._has_warpgroups, read.exact)
        for names in zip(read.rows, read.columns, strict=True):
            pair = [operands[name] for name in names]
            dtype = dtype_of(*pair)
            groups[str([a.shape[:-1] for a in pair] if dtype is None else dtype)].append(names)
        order = 1 if min(read.rows) < min(read.columns) else -1
        terms = []
        for group in groups.values():
            pairs = [[operands[name] for name in names] for names in group]
            if (dtype := dtype_of(*pairs[0])) is not None:
                unscaled = [halves.as_they_are(*(a.astype(dtype) for a in p)) for p in pairs]
                types, product = self._dot(body, unscaled, group)
            else:
                a, b = [*zip(*pairs, strict=True)][::order]
                scaled = halves.for_dot(a, b, read.exact, self._inner_axes)[::order]
                types, product = self._dot(body, [scaled])
            if not read.exact:
                body.scalars.rough |= {x for x in needed_for([product]) if x.operation == "dot"}
            self._dots += types
            terms.append(product)
        return body.total(terms)

    def add_matrix(self, body: Body, name: str) -> Scalar | None:
        """An operand over pairs that many members share, as a `Matrix` of device/products.h."""
        job = self._job
        array, side = job.operands[name], job.sides[name]
        is_shared = math.prod(job.batch) >= 4 * math.prod(array.shape[: len(job.batch)])
        suits = len(side.value) == 2 and array.shape[-1] == 1 and array.dtype.name in _ELEMENTS
        has_loop = self._has_warpgroups and self._words.floats == np.float32 and job.has_long_dots
        if not (is_shared and suits and has_loop and array.size * array.itemsize <= _MOST_COPIED):
            return None
        matrix = array[..., 0] if side is Side.PAIR else array[..., 0].mT
        buffer = Buffer(job.add_new(fragments.of_matrix(matrix), Side.ROW))
        element = HALVES.get(array.dtype.name, "float")
        self._matrices.append(Type("Matrix", len(self.depths), element, buffer))
        self.depths.append(0)
        return body.scalars.leaf("dot", len(self.depths) - 1, Kind.FLOAT, PAIR)

    def add_values(
        self, body: Body, name: str, exact: bool
    ) -> tuple[Type, Scalar | None, jax.Array | None]:
        """Their type, what must multiply each weight, and what must multiply the result."""
        self._require_single_precision()
        values = self._job.operands[name]
        dtype = None if exact else unscaled_type(self._has_warpgroups, exact, values)
        if is_in_place := self._has_warpgroups and dtype is not None and dtype.itemsize == 2:
            self.present = self._job.program.present(Side.COLUMN)
        else:
            values = self._without_absent(values)
        if dtype == np.float32:
            scaled, scale = halves.Scaled(fragments.of_tensor_floats(values.astype(dtype))), None
        else:
            scaled, scale = halves.for_values(values, exact, self._inner_axes, self._job.summed)
        array = scaled.halves if self._has_warpgroups else halves.transposed(scaled.halves)
        buffer = self._fetch(array, Side.COLUMN, name if is_in_place else None, False)
        self._values.append(
            Type("Values", _ELEMENTS[array.dtype.name], buffer, values.shape[-1], 1 + exact)
        )
        self.value_bytes = max(self.value_bytes, array.itemsize)
        unit = None if scaled.unit is None else self._read(body, scaled.unit, Side.COLUMN)
        return self._values[-1], unit, scale

    def _without_absent(self, values: jax.Array) -> jax.Array:
        return self._job.program.without_absent(self._job.operands, values, Side.COLUMN)

    def _dot(
        self,
        body: Body,
        terms: list[list[halves.Scaled]],
        sources: Sequence[Sequence[str | None]] = ((None, None),),
    ) -> tuple[list[Type], Scalar]:
        """Of terms that share an accumulator. Only one that is alone may have units."""
        number = len(self.depths)
        if number >= _MOST_DOTS:
            raise Unsupported(f"it has more than {_MOST_DOTS} products")
        self.depths.append(BOX * sum(_boxes(a.halves) for a, _ in terms))
        product, types = body.scalars.leaf("dot", number, Kind.FLOAT, PAIR), []
        for place, operands in enumerate(terms):
            buffers, like = [], operands[0].halves
            for side, (array, unit), source in zip(_SIDES, operands, sources[place], strict=True):
                buffers.append(self._fetch(array, side, source, True))
                if unit is not None:
                    product = body.scalars.apply("mul", product, self._read(body, unit, side))
            element = _ELEMENTS[like.dtype.name]
            types.append(Type("Dot", number, element, *buffers, like.shape[-1], place > 0))
        return types, product

    def _distance(self, body: Body, read: Distance) -> Scalar:
        """As |a|² + |b|² - 2 a·b, for points about their centre."""
        job, apply = self._job, body.scalars.apply
        order = 1 if read.row < read.column else -1
        *points, scales = (
            job.operands[name].astype(jnp.float32) if name else None
            for name in (read.row, read.column, read.scales)
        )
        first, second = (array for array in points[::order] if array is not None)
        centre = centre_of(second).mean(halves.lacking(first, second), keepdims=True)
        a, b = first - centre, second - centre
        weights = 1 if scales is None else scales[..., None, :]
        number = len(self.depths)
        (type,), product = self._dot(body, [halves.for_dot([weights * a], [b], True)[::order]])

        def sum_of_norms(weights: Any) -> Scalar:
            norms = [(weights * x * x).sum(-1, keepdims=True) for x in (a, b)][::order]
            return body.total([*map(functools.partial(self._read, body), norms, _SIDES)])

        norms = sum_of_norms(weights)
        size = norms if scales is None else sum_of_norms(jnp.abs(weights))
        distance = body.scalars.leaf("dot", number, Kind.FLOAT, PAIR)
        # The estimate's error is a share of the norms, which grows with the length of the sums.
        trusted = apply("mul", size, min(max(a.shape[-1] / 2048, 1 / 8), 1 / 2))
        is_sure = apply("lt", trusted, distance if scales is None else apply("abs", distance))
        estimate = apply("add", norms, apply("mul", product, -2))
        self.estimates.append(Estimate(number, estimate, is_sure))

        exact = [
            -1 if array is None else Buffer(job.add_new(halves.padded(array, 4), side))
            for array, side in zip((*points, scales), (*_SIDES, Side.CONSTANT), strict=True)
        ]
        self._dots.append(Type("Distance", type, *exact, -(-a.shape[-1] // 4) * 4))
        return distance

    def _fetch(self, array: jax.Array, side: Side, source: str | None, in_dots: bool) -> Buffer:
        name, key = self._job.add_new(array, side), source and f"{source} as {array.dtype}"
        length = 2 * BOX // array.itemsize
        self._fetched[name] = _Fetched(side, _boxes(array), length, key, in_dots, not in_dots)
        return Buffer(name)

    def _read(self, body: Body, array: jax.Array, side: Side) -> Scalar:
        return body.vector(self._job.add_new(array, side))[0]

    def _require_single_precision(self) -> None:
        if self._words.floats == np.float64:
            raise Unsupported("it multiplies long vectors in float64")


def _boxes(array: jax.Array) -> int:
    return -(-array.shape[-1] * array.itemsize // (2 * BOX))
