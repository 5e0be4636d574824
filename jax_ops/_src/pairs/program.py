"""Programs over pairs: the one parameter of the engine's primitive.

For the pair of row i and column j a program reads its *inputs*, and its *body* turns them into a
mask and some weights. Its *sinks* reduce the weights of the pairs that the mask keeps.

An operand has the leading axes of the batch, then the axes of its side, and then a vector.
"""

import dataclasses
import enum
import functools
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_ops._src.core import checks
from jax_ops._src.core.checks import DType
from jax_ops._src.core.signature import Arrays, Result, Shaped, Signature
from jax_ops._src.pairs.graph import COLUMN, ROW, Graph

SHORT_VECTOR = 16
"""Kernels spell out arithmetic on vectors up to this long. Longer ones only enter products."""

ROWS, COLUMNS = ANCHORS = ("rows", "columns")
"""Operands that every program has, and that give it its shape even if its body reads nothing of
one side. They are True, and so False where XLA has padded a shard."""


def is_short(length: Any) -> bool:
    return isinstance(length, int) and length <= SHORT_VECTOR


class Side(enum.Enum):
    """The axes that an operand or a result has, of rows m and columns n."""

    CONSTANT = ""
    ROW = "m"
    COLUMN = "n"
    PAIR = "mn"
    TRANSPOSED = "nm"

    @property
    def exchanged(self) -> "Side":
        return Side(self.value.translate(str.maketrans("mn", "nm")))

    @property
    def bits(self) -> int:
        """As a `Value`'s sides."""
        return ROW * ("m" in self.value) | COLUMN * ("n" in self.value)


@dataclass(frozen=True)
class Read:
    """An operand's vector."""

    operand: str

    @property
    def operands(self) -> tuple[str, ...]:
        return (self.operand,)

    def exchanged(self) -> "Read":
        return self


@dataclass(frozen=True)
class Dot:
    """The sum of the dot products of each of `rows` with its partner in `columns`."""

    rows: tuple[str, ...]
    columns: tuple[str, ...]
    exact: bool
    """Whether float32 keeps all its bits, or may be rounded to TF32's."""

    @staticmethod
    def of(terms: Sequence[tuple[str, str]], exact: bool) -> "Dot":
        return Dot(tuple(row for row, _ in terms), tuple(column for _, column in terms), exact)

    @property
    def operands(self) -> tuple[str, ...]:
        return self.rows + self.columns

    def exchanged(self) -> "Dot":
        return Dot(self.columns, self.rows, self.exact)


@dataclass(frozen=True)
class Distance:
    """The sum of the squared differences, each times its `scales` if there are any."""

    row: str
    column: str
    scales: str | None = None

    @property
    def operands(self) -> tuple[str, ...]:
        return (self.row, self.column, *filter(None, [self.scales]))

    def exchanged(self) -> "Distance":
        return Distance(self.column, self.row, self.scales)


@dataclass(frozen=True)
class Difference:
    """Of a row's vector and a column's, in either order. One that is None is 0."""

    plus: str | None
    minus: str | None = None

    @property
    def signs(self) -> list[tuple[str, int]]:
        return [(name, sign) for name, sign in ((self.plus, 1), (self.minus, -1)) if name]

    @property
    def operands(self) -> tuple[str, ...]:
        return tuple(name for name, _ in self.signs)


@dataclass(frozen=True)
class Cross:
    """The dot product of two differences, as in the tangent of a distance."""

    first: Difference
    second: Difference

    @property
    def operands(self) -> tuple[str, ...]:
        return self.first.operands + self.second.operands

    def exchanged(self) -> "Cross":
        return self


Input = Read | Dot | Distance | Cross


@dataclass(frozen=True)
class Term:
    """One of the body's outputs: a vector, or a scalar that multiplies the vector of `values` or
    a `difference`, or that is added to one element of the sum."""

    weight: int
    values: str | None = None
    exact: bool = False
    difference: Difference | None = None
    place: int | None = None
    """The output that names that element. Only a lowering has such terms; see tables.py."""

    @property
    def outputs(self) -> tuple[int, ...]:
        return (self.weight,) if self.place is None else (self.weight, self.place)


@dataclass(frozen=True)
class Sum:
    """Of the terms, over the axes that `side` lacks."""

    name: str
    side: Side
    terms: tuple[Term, ...]
    width: Any
    dtype: DType
    summed: tuple[int, ...] = ()
    """The leading axes that it sums over too, counted back from the last of them, which is -1."""
    rounded_to: DType | None = None
    """The result's type, if it is narrower. Partials have `dtype`."""

    @property
    def results(self) -> dict[str, tuple[Any, DType]]:
        """The length and the type of each one's vector."""
        return {self.name: (self.width, self.dtype)}


@dataclass(frozen=True)
class _OfEachRow:
    name: str
    term: Term
    dtype: DType
    side = Side.ROW
    summed = ()

    @property
    def terms(self) -> tuple[Term, ...]:
        return (self.term,)


@dataclass(frozen=True)
class Softmax(_OfEachRow):
    """Each row's largest finite weight, which has no derivative; the sum of the exponentials about
    that; and, if the term has values, their mean under the softmax."""

    width: Any = None
    rounded_to: DType | None = None
    """Of the mean, as for a sum."""

    @property
    def maximum(self) -> str:
        return f"{self.name}_maximum"

    @property
    def total(self) -> str:
        return f"{self.name}_total"

    @property
    def results(self) -> dict[str, tuple[Any, DType]]:
        mean = {self.name: (self.width, self.dtype)} if self.term.values else {}
        return dict.fromkeys((self.maximum, self.total), (1, self.dtype)) | mean


@dataclass(frozen=True)
class Best(_OfEachRow):
    """Each row's k largest weights and their columns, ranked as in core/ranking.py."""

    k: int

    @property
    def indices(self) -> str:
        return f"{self.name}_indices"

    @property
    def results(self) -> dict[str, tuple[Any, DType]]:
        return {self.name: (self.k, self.dtype), self.indices: (self.k, np.dtype(np.int32))}


@dataclass(frozen=True)
class Product(_OfEachRow):
    """Of each row's weights. Its derivatives divide by them, so none should be 0."""

    @property
    def results(self) -> dict[str, tuple[Any, DType]]:
        return {self.name: (1, self.dtype)}


Sink = Sum | Softmax | Best | Product


def is_table(sink: Sink) -> bool:
    return sink.terms[0].place is not None


def rounded_to(sink: Sink) -> DType | None:
    return sink.rounded_to if isinstance(sink, Sum | Softmax) else None


def unrounded(sink: Sink) -> Sink:
    """For a result that must still be added to others."""
    return dataclasses.replace(sink, rounded_to=None) if isinstance(sink, Sum | Softmax) else sink


@dataclass(frozen=True)
class Storage:
    """What a lowering must know of how the user holds the operands. Derivatives inherit it."""

    inner_axes: int = 0
    """How many of the batch's last axes come after the side's axis in the user's own arrays, as
    attention's heads do. A kernel takes long vectors in that order, so that XLA's moves cancel."""
    present: tuple[str, ...] = ()
    """Booleans that the mask requires, at most one for each side. Where one is False, that side's
    vectors may hold anything, NaN included."""


@dataclass(frozen=True, eq=False, repr=False)
class Program:
    sides: Mapping[str, Side]
    """Of each operand."""
    inputs: tuple[Input, ...]
    body: Graph
    """Its first output is the mask, which stays outside what is differentiated."""
    sinks: tuple[Sink, ...]
    selection: str | None = None
    """An operand that lists some columns for each row. Only those pairs exist then, and an operand
    or a result over pairs has their places in the list for its columns."""
    storage: Storage = Storage()

    def __repr__(self) -> str:
        return self._spelled

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Program) and self._spelled == other._spelled

    def __hash__(self) -> int:
        return hash(self._spelled)

    @functools.cached_property
    def _spelled(self) -> str:
        sides = {name: side.value for name, side in self.sides.items()}
        body = self.body.fingerprint[:32]
        return f"Program{sides, self.inputs, body, self.sinks, self.selection, self.storage}"

    def reads(self, terms: Iterable[Term]) -> frozenset[str]:
        """The operands that these terms and the mask depend on."""
        terms = list(terms)
        used = self.body.only([0, *(n for term in terms for n in term.outputs)]).used
        inputs = (each for each, is_used in zip(self.inputs, used, strict=True) if is_used)
        others = (*ANCHORS, self.selection, *(term.values for term in terms))
        read = (*inputs, *(term.difference for term in terms if term.difference))
        return frozenset(filter(None, others)).union(*(each.operands for each in read))

    def keeping(self, sinks: Iterable[Sink]) -> "Program":
        """With these sinks, and only the inputs and the weights that they need."""
        sinks = tuple(sinks)
        weights = [0, *dict.fromkeys(n for s in sinks for term in s.terms for n in term.outputs)]
        body = self.body.only(weights)
        live = [number for number, is_used in enumerate(body.used) if is_used]

        def renumbered(sink: Sink) -> Sink:
            terms = [
                dataclasses.replace(
                    t, weight=weights.index(t.weight), place=t.place and weights.index(t.place)
                )
                for t in sink.terms
            ]
            if isinstance(sink, Sum):
                return dataclasses.replace(sink, terms=tuple(terms))
            return dataclasses.replace(sink, term=terms[0])

        return Program(
            self.sides,
            tuple(self.inputs[number] for number in live),
            Graph(tuple(body.inputs[number] for number in live), body.outputs),
            tuple(map(renumbered, sinks)),
            self.selection,
            self.storage,
        )

    def giving(self, results: Collection[str]) -> "Program":
        """Without what these results do not need."""

        def trimmed(sink: Sink) -> Sink:
            if isinstance(sink, Softmax) and sink.name not in results:
                return dataclasses.replace(
                    sink, term=Term(sink.term.weight), width=None, rounded_to=None
                )
            return sink

        return self.keeping(trimmed(s) for s in self.sinks if s.results.keys() & {*results})

    def exchanged(self) -> "Program":
        """With the columns as its rows. Only sums can be; their results keep their shapes, and the
        anchors their sides."""
        sums = [sink for sink in self.sinks if isinstance(sink, Sum)]
        assert len(sums) == len(self.sinks) and not self.selection
        return Program(
            {name: side.exchanged for name, side in self.sides.items()},
            tuple(each.exchanged() for each in self.inputs),
            self.body,
            tuple(dataclasses.replace(sink, side=sink.side.exchanged) for sink in sums),
            storage=self.storage,
        )

    def anchor(self, side: Side) -> str:
        return next(name for name in ANCHORS if self.sides[name] is side)

    def present(self, side: Side) -> str | None:
        return next((name for name in self.storage.present if self.sides[name] is side), None)

    def without_absent(self, operands: Arrays, values: jax.Array, side: Side) -> jax.Array:
        """With zeros for absent vectors, since a weight of 0 would not keep a NaN out of a product.
        One that members share is absent only if it is for all, or it would have to be expanded."""
        if not (name := self.present(side)):
            return values
        shared = [axis for axis, size in enumerate(values.shape[:-2]) if size == 1]
        return jnp.where(operands[name].any(shared, keepdims=True), values, 0)

    def labels(self, side: Side) -> tuple[str, ...]:
        return ("m", "chosen") if self.selection and side is Side.PAIR else tuple(side.value)

    def signature(self) -> Signature:
        # The rows come first, so that they stay where one mesh axis shards both sides.
        names = sorted(self.sides, key=lambda name: self.sides[name] is not Side.ROW)
        operands = {name: (*self.labels(self.sides[name]), f"of_{name}") for name in names}
        if self.selection:
            operands[self.selection] = ("m", "chosen")
        results, widths = {}, {}
        for sink in self.sinks:
            labels = self.labels(sink.side)
            for name, (width, dtype) in sink.results.items():
                terms = sink.terms if name == sink.name else [Term(sink.terms[0].weight)]
                widths[f"of_{name}"] = width
                results[name] = Result(
                    (*labels, f"of_{name}"),
                    (name == sink.name and rounded_to(sink)) or dtype,
                    self.reads(terms),
                    summed=tuple(axis - len(labels) - 1 for axis in sink.summed),
                    merged=not isinstance(sink, Sum),
                )
        whole = {labels[-1] for labels in operands.values()} | widths.keys()
        whole |= {"n"} if self.selection else set()
        return Signature(operands, results, frozenset(whole), ignores_zeros=True, sizes=widths)


def input_type(read: Input, operands: Mapping[str, Shaped]) -> jax.ShapeDtypeStruct:
    """As the body gets it: no float is narrower than float32."""
    if isinstance(read, Read):
        like = operands[read.operand]
        return jax.ShapeDtypeStruct(like.shape[-1:], checks.widened(like.dtype))
    dtypes = (checks.accumulator(operands[name].dtype) for name in read.operands)
    return jax.ShapeDtypeStruct((), checks.promote(*dtypes))
