"""Spells a program's body out as scalars. Its small arrays become NumPy's, of `Scalar`s."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from jax_ops._src.core.checks import DType
from jax_ops._src.core.signature import Arrays
from jax_ops._src.pairs import elementwise, graph, tables
from jax_ops._src.pairs.graph import Equation, Graph, Value
from jax_ops._src.pairs.job import Job
from jax_ops._src.pairs.program import ANCHORS, SHORT_VECTOR, Distance, Dot, Input, Read, Sum
from jax_ops._src.pairs.scalars import Kind, Scalar, Scalars, Unsupported, Words

MOST_OPERATIONS = 4096
"""In a body, counting each element of its vectors. It bounds the time to compile."""

_Array = np.ndarray[Any, Any]
_REDUCTIONS = {"sum": "add", "prod": "mul", "max": "max", "min": "min"}
_REDUCTIONS |= {name: name for name in ("and", "or", "xor")}


def words_for(job: Job) -> Words:
    dtypes = {sink.dtype for sink in job.program.sinks} | _dtypes_in(job.program.body)
    has_long = bool(dtypes & {np.dtype(np.int64), np.dtype(np.uint64)})
    return Words.sized(np.dtype(np.float64) in dtypes, has_long)


class Body:
    """The mask and the weights of a job. `product` gives the dot product or the distance of vectors
    that are longer than `longest`, and `element` may give an operand's one element for a pair."""

    def __init__(
        self,
        job: Job,
        words: Words,
        prefers_exp2: bool,
        product: Callable[["Body", Dot | Distance], Scalar],
        longest: int = SHORT_VECTOR,
        element: Callable[["Body", str], Scalar | None] = lambda *_: None,
    ) -> None:
        self._longest, self._element = longest, element
        self.job, self.scalars, self._product = job, Scalars(), product
        self._elementwise = elementwise.Elementwise(self.scalars, words, prefers_exp2)
        self._operations = 0
        self.common_factors: dict[str, list[float]] = {}
        only_looked_up = tables.only_looked_up(job.program.body)
        inputs: list[Any] = [
            each if value in only_looked_up else self._input(each)
            for each, value in zip(job.program.inputs, job.program.body.inputs, strict=True)
        ]
        mask, *weights = self._evaluated(job.program.body, inputs)
        self._weights = [list(weight.flat) for weight in weights]
        self.mask: Scalar = mask.item()
        for name in ANCHORS if job.is_padded else ():
            self.mask = self.scalars.apply("bitwise_and", self.mask, *self.vector(name))

    def weights(self, number: int) -> list[Scalar]:
        return self._weights[number - 1]

    def vector(self, operand: str) -> list[Scalar]:
        array, sides = self.job.operands[operand], self.job.sides[operand].bits
        self._count(array.shape[-1])
        kind = elementwise.kind_of(array.dtype)
        return [
            self.scalars.leaf("read", (operand, i), kind, sides) for i in range(array.shape[-1])
        ]

    def total(self, terms: Sequence[Scalar]) -> Scalar:
        return functools.reduce(functools.partial(self.scalars.apply, "add"), terms)

    def without_common_factors(self, sink: Sum) -> list[Scalar]:
        """What a sum adds for each pair, less the numbers that can as well multiply the total."""
        terms = []
        for term in sink.terms:
            own = self.weights(term.weight)
            if term.values:
                own = [self.scalars.apply("mul", *own, x) for x in self.vector(term.values)]
            terms.append(own)
        split = [self.scalars.factors(self.total(own)) for own in zip(*terms, strict=True)]
        self.common_factors[sink.name] = [number for number, _ in split]
        return [rest or self.scalars.number(1) for _, rest in split]

    def weights_of_terms(self, sink: Sum) -> list[Scalar]:
        """The one weight of each term, divided by the first one's number."""
        split = [self.scalars.factors(*self.weights(term.weight)) for term in sink.terms]
        common, one = split[0][0], self.scalars.number(1)
        self.common_factors[sink.name] = [common]
        return [self.scalars.apply("mul", rest or one, number / common) for number, rest in split]

    def times_common_factors(self, found: Arrays) -> Arrays:
        return found | {
            name: found[name] * np.array(numbers, found[name].dtype, ndmin=found[name].ndim)
            for name, numbers in self.common_factors.items()
            if set(numbers) != {1} and found[name].dtype.itemsize > 2  # Or the kernel has.
        }

    def _count(self, operations: int) -> None:
        self._operations += operations
        if self._operations > MOST_OPERATIONS:
            raise Unsupported(f"it has more than {MOST_OPERATIONS} operations for each pair")

    def _input(self, read: Input) -> _Array:
        if isinstance(read, Read):
            element = self._element(self, read.operand)
            return np.array([element] if element else self.vector(read.operand))
        if isinstance(read, Distance):
            is_long = self.job.operands[read.row].shape[-1] > self._longest
            return np.array(self._product(self, read) if is_long else self._distance(read))
        assert isinstance(read, Dot)
        terms, long = [], []
        for row, column in zip(read.rows, read.columns, strict=True):
            if self.job.operands[row].shape[-1] <= self._longest:
                pairs = zip(self.vector(row), self.vector(column), strict=True)
                terms += [self.scalars.apply("mul", a, b) for a, b in pairs]
            else:
                long.append((row, column))
        if long:
            terms.append(self._product(self, Dot.of(long, read.exact)))
        return np.array(self.total([self.scalars.number(0), *terms]))

    def _distance(self, read: Distance) -> Scalar:
        terms, apply = [], self.scalars.apply
        for a, b, *scale in zip(*map(self.vector, read.operands), strict=True):
            difference = apply("sub", a, b)
            terms.append(
                apply("mul", apply("mul", *scale, difference) if scale else difference, difference)
            )
        return self.total(terms)

    def _evaluated(self, function: Graph, inputs: Sequence[_Array]) -> list[_Array]:
        known = dict(zip(function.inputs, inputs, strict=True))
        return graph.evaluate(function.outputs, known, self._equation, self._literal)

    def _literal(self, value: Value) -> _Array:
        self._count(value.size)
        number = functools.partial(self.scalars.number, kind=elementwise.kind_of(value.dtype))
        return _each(number, value.literal)

    def _equation(self, equation: Equation, *arrays: _Array) -> Sequence[_Array]:
        if equation.definition:
            return self._evaluated(equation.definition, arrays)
        name, params, like = equation.name, equation.params, equation.outputs[0]
        try:
            kind = elementwise.kind_of(like.dtype)
            if like.size > MOST_OPERATIONS:
                self._count(like.size)
            if isinstance(arrays[0] if arrays else None, Read):
                return [np.asarray(self._looked_up(arrays[0], arrays[1].item(), kind))]
            if name == "iota":
                places = np.indices(like.shape)[params["dimension"]]
                return [_each(functools.partial(self.scalars.number, kind=kind), places)]
            if moved := _moved(name, params, like.shape, *arrays):
                return [np.asarray(array) for array in moved]
            return [np.asarray(self._computed(equation, *arrays))]
        except Unsupported as reason:
            raise Unsupported(f"{reason}, at {equation.line}") from None

    def _looked_up(self, table: Any, place: Scalar, kind: Kind) -> Scalar:
        self._count(1)
        return self.scalars.look_up(table.operand, self.job.sides[table.operand].bits, place, kind)

    def _computed(self, equation: Equation, *arrays: _Array) -> _Array:
        name, params, like = equation.name, equation.params, equation.outputs[0]
        dtypes = [value.dtype for value in equation.inputs]

        def each(name: str, dtype: DType, *arrays: Any) -> _Array:
            self._count(np.broadcast(*arrays).size)
            return _each(functools.partial(self._elementwise, name, params, dtype), *arrays)

        def reduced(name: str, array: _Array, axes: Sequence[int]) -> _Array:
            parts = _along(array, axes)
            if not parts:
                raise Unsupported("it reduces an empty vector")
            return functools.reduce(functools.partial(each, name, like.dtype), parts)

        if name in elementwise.NAMES:
            return each(name, dtypes[0], *arrays)
        if name.removeprefix("reduce_") in _REDUCTIONS:
            return reduced(_REDUCTIONS[name.removeprefix("reduce_")], arrays[0], params["axes"])
        if name.removeprefix("cum") in _REDUCTIONS:
            parts, step = _along(arrays[0], [params["axis"]]), -1 if params["reverse"] else 1
            found = parts[::step][:1]
            for part in parts[::step][1:]:
                found.append(each(_REDUCTIONS[name[3:]], like.dtype, found[-1], part))
            return np.stack(found[::step], params["axis"])
        if name in ("argmax", "argmin"):
            best, *rest = _along(arrays[0], params["axes"])
            places = [
                np.asarray(self.scalars.number(i, Kind.INTEGER)) for i in range(len(rest) + 1)
            ]
            index = np.broadcast_to(places[0], like.shape)
            for place, part in zip(places[1:], rest, strict=True):
                # The first NaN wins, and otherwise the first of equals.
                holds = each("le" if name == "argmax" else "ge", dtypes[0], part, best)
                stays = each("or", np.dtype(bool), holds, each("ne", dtypes[0], best, best))
                best = each("select_n", dtypes[0], stays, part, best)
                index = each("select_n", like.dtype, stays, place, index)
            return index
        if name == "dot_general":
            own = [
                _each(
                    functools.partial(self._elementwise.converted, source=d, target=like.dtype), a
                )
                for a, d in zip(arrays, dtypes, strict=True)
            ]
            products = each("mul", like.dtype, *_aligned(*own, *params["dimension_numbers"]))
            return reduced("add", products, range(len(like.shape), products.ndim))
        raise Unsupported(f"it calls {name}")


def _each(function: Callable[..., Scalar], *arrays: Any) -> _Array:
    return np.asarray(np.frompyfunc(function, len(arrays), 1)(*map(np.asarray, arrays)))


def _along(array: _Array, axes: Sequence[int]) -> list[_Array]:
    """The parts that a reduction over these axes combines."""
    in_front = np.moveaxis(array, [*axes], range(len(axes)))
    return [in_front[(*place, ...)] for place in np.ndindex(in_front.shape[: len(axes)])]


def _aligned(a: _Array, b: _Array, summed: Any, batch: Any) -> list[_Array]:
    """The operands of a `dot_general`, with the result's axes and then the summed ones."""
    found, count = [], len(batch[0])
    free = [
        [i for i in range(x.ndim) if i not in (*s, *g)]
        for x, s, g in zip((a, b), summed, batch, strict=True)
    ]
    for side, first in enumerate((count + len(free[0]), count)):
        ordered = (a, b)[side].transpose(*batch[side], *free[side], *summed[side])
        found.append(np.expand_dims(ordered, [*range(first, first + len(free[1 - side]))]))
    return found


def _moved(name: str, params: Mapping[str, Any], shape: Any, *arrays: _Array) -> list[_Array]:
    """The results of a primitive that only moves elements; none for any other."""
    x = arrays[0]
    match name:
        case "broadcast_in_dim":
            new = [axis for axis in range(len(shape)) if axis not in params["broadcast_dimensions"]]
            return [np.broadcast_to(np.expand_dims(x, new), shape)]
        case "reshape" | "squeeze":
            order = params.get("dimensions") if name == "reshape" else None
            return [(x if order is None else x.transpose(order)).reshape(shape)]
        case "transpose":
            return [x.transpose(params["permutation"])]
        case "rev":
            return [np.flip(x, params["dimensions"])]
        case "tile":
            return [np.tile(x, params["reps"])]
        case "concatenate":
            return [np.concatenate(arrays, params["dimension"])]
        case "stack":
            return [np.stack(arrays, params["axis"])]
        case "unstack":
            return _along(x, [params["axis"]])
        case "split":
            return np.split(x, np.cumsum(params["sizes"])[:-1], params["axis"])
        case "slice":
            steps = params["strides"] or [1] * x.ndim
            return [x[_index(params["start_indices"], params["limit_indices"], steps)]]
        case "pad" if min((n for own in params["padding_config"] for n in own), default=0) >= 0:
            low, high, gaps = np.reshape(params["padding_config"], (-1, 3)).T
            padded = np.full(shape, arrays[1])
            padded[_index(low, shape - high, gaps + 1)] = x
            return [padded]
        case "dynamic_slice":
            return [x[_window(arrays[1:], shape, x.shape)]]
        case "dynamic_update_slice":
            updated = x.copy()
            updated[_window(arrays[2:], arrays[1].shape, shape)] = arrays[1]
            return [updated]
    return []


def _window(starts: Sequence[_Array], sizes: Sequence[int], shape: Sequence[int]) -> Any:
    numbers = [start.item().value for start in starts]
    if None in numbers:
        raise Unsupported("it takes a long slice at a place that differs between pairs")
    firsts = np.clip(numbers, 0, np.subtract(shape, sizes))
    return _index(firsts, firsts + sizes)


def _index(*bounds: Any) -> Any:
    """Slices from their starts, stops and steps. Even with no axes, it gives an array."""
    return (*map(slice, *bounds), ...)


def _dtypes_in(function: Graph, given: Sequence[bool] | None = None) -> set[Any]:
    """Of the values that depend on an input. Python's numbers are 64-bit, but fold away."""
    given = [True] * len(function.inputs) if given is None else given
    varying = {value for value, varies in zip(function.inputs, given, strict=True) if varies}
    found = set()
    for equation in function.equations:
        own = [value in varying for value in equation.inputs]
        varying |= {*equation.outputs} if any(own) else set()
        found |= _dtypes_in(equation.definition, own) if equation.definition else set()
    return found | {value.dtype for value in varying}
