"""The matrix products of a GPU's kernel: their operands, types and parts in the body."""

import functools
from collections import defaultdict
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_ops._src.pairs import halves
from jax_ops._src.pairs.body import Body
from jax_ops._src.pairs.differences import centre_of
from jax_ops._src.pairs.graph import PAIR
from jax_ops._src.pairs.halves import BOX
from jax_ops._src.pairs.job import Job
from jax_ops._src.pairs.printer import HALVES, Buffer, Estimate, Type
from jax_ops._src.pairs.program import Distance, Dot, Side
from jax_ops._src.pairs.scalars import Kind, Scalar, Unsupported, Words

_MOST_DOTS = 6
_SIDES = (Side.ROW, Side.COLUMN)


class Products:
    """Whatever treats the two operands differently goes by the order of their names, and not by
    their sides. So a launch with the sides exchanged finds the same bits."""

    def __init__(self, job: Job, words: Words, has_warpgroups: bool) -> None:
        self._job, self._words, self._has_warpgroups = job, words, has_warpgroups
        self._inner_axes = min(job.program.inner_axes, len(job.batch))
        self._dots: list[Type] = []
        self._values: list[Type] = []
        self.depths: list[int] = []
        self.estimates: list[Estimate] = []
        self.fetched: dict[str, Side] = {}
        """The operands of the matrix units."""

    @property
    def dots(self) -> Type:
        return Type("List", *self._dots)

    @property
    def values(self) -> Type:
        return Type("List", *self._values)

    def add(self, body: Body, read: Dot | Distance) -> Scalar:
        self._require_single_precision()
        if isinstance(read, Distance):
            return self._distance(body, read)
        # Terms share an accumulator, unless joining them would expand an operand.
        groups: dict[Any, list[list[jax.Array]]] = defaultdict(list)
        for names in zip(read.rows, read.columns, strict=True):
            pair = [self._job.operands[name] for name in names]
            key = pair[0].dtype if halves.is_native(*pair) else (*(a.shape[:-1] for a in pair),)
            groups[str(key)].append(pair)
        order = 1 if min(read.rows) < min(read.columns) else -1
        terms = []
        for pairs in groups.values():
            if halves.is_native(*pairs[0]):
                operands = [halves.as_they_are(*pair) for pair in pairs]
            else:
                a, b = [*zip(*pairs, strict=True)][::order]
                operands = [halves.for_dot(a, b, read.exact, self._inner_axes)[::order]]
            types, product = self._dot(body, operands)
            self._dots += types
            terms.append(product)
        return body.total(terms)

    def add_values(
        self, body: Body, name: str, exact: bool
    ) -> tuple[Type, Scalar | None, jax.Array | None]:
        """Their type, what must multiply each weight, and what must multiply the result."""
        self._require_single_precision()
        values = self._job.operands[name]
        scaled, scale = halves.for_values(values, exact, self._inner_axes)
        array = scaled.halves if self._has_warpgroups else halves.transposed(scaled.halves)
        buffer = self._fetch(array, Side.COLUMN)
        self._values.append(
            Type("Values", HALVES[array.dtype.name], buffer, values.shape[-1], 1 + exact)
        )
        unit = None if scaled.unit is None else self._read(body, scaled.unit, Side.COLUMN)
        return self._values[-1], unit, scale

    def _dot(self, body: Body, terms: list[list[halves.Scaled]]) -> tuple[list[Type], Scalar]:
        """Of terms that share an accumulator. Only one that is alone may have units."""
        number = len(self.depths)
        if number == _MOST_DOTS:
            raise Unsupported(f"it has more than {_MOST_DOTS} products")
        self.depths.append(sum(-(-a.halves.shape[-1] // BOX) * BOX for a, _ in terms))
        product, types = body.scalars.leaf("dot", number, Kind.FLOAT, PAIR), []
        for place, operands in enumerate(terms):
            buffers, like = [], operands[0].halves
            for side, (array, unit) in zip(_SIDES, operands, strict=True):
                buffers.append(self._fetch(array, side))
                if unit is not None:
                    product = body.scalars.apply("mul", product, self._read(body, unit, side))
            element = HALVES[like.dtype.name]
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

    def _fetch(self, array: jax.Array, side: Side) -> Buffer:
        name = self._job.add_new(array, side)
        self.fetched[name] = side
        return Buffer(name)

    def _read(self, body: Body, array: jax.Array, side: Side) -> Scalar:
        return body.vector(self._job.add_new(array, side))[0]

    def _require_single_precision(self) -> None:
        if self._words.floats == np.float64:
            raise Unsupported("it multiplies long vectors in float64")
