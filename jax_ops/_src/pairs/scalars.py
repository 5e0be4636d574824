"""Straight-line code on scalars, which is what the CPU interprets and a GPU compiles.

Its operations are those of cc/ops/pairs/device/operations.h. Equal ones are made once, and numbers
are folded. Each product that feeds a sum is fused with it here, and not by a compiler, so that a
value has the same bits in every program that works it out.
"""

import enum
import functools
import operator
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from jax_ops._src.core.checks import DType
from jax_ops._src.core.native import extension

OPCODES: dict[str, int] = {name: number for number, name in enumerate(extension.pairs_opcodes)}
FLOAT_OPERATIONS = {name.removeprefix("floats::") for name in OPCODES if "floats::" in name}

_COMPARISONS = ("eq", "ne", "lt", "le")
_FOLDED: dict[str, Callable[..., Any]] = {
    **{name: getattr(operator, name) for name in (*_COMPARISONS, "add", "sub", "mul")},
    **{f"bitwise_{name}": getattr(np, f"bitwise_{name}") for name in ("and", "or", "xor")},
    "to_float": np.float64,
}


class Unsupported(Exception):
    """No kernel takes this program, so it runs in chunks. The message says why."""


class Kind(enum.Enum):
    FLOAT = np.float64
    INTEGER = np.int64
    BOOLEAN = np.bool_


_RESULTS = {
    **dict.fromkeys(_COMPARISONS, Kind.BOOLEAN),
    **dict.fromkeys(("to_float", "from_bits"), Kind.FLOAT),
    **dict.fromkeys(("to_integer", "to_bits"), Kind.INTEGER),
}


@dataclass(frozen=True)
class Words:
    """The one type of float, and the one of integer, that a kernel works in."""

    floats: DType
    integers: DType

    @staticmethod
    def sized(is_double: bool, is_long: bool) -> "Words":
        return Words(np.dtype("f8" if is_double else "f4"), np.dtype("i8" if is_long else "i4"))

    def dtype(self, kind: Kind) -> DType:
        return {Kind.FLOAT: self.floats, Kind.INTEGER: self.integers}.get(kind, np.dtype(bool))


@dataclass(frozen=True, eq=False)
class Scalar:
    order: int
    """Higher than its arguments'."""
    operation: str
    """An opcode's name, or "read" or "dot"."""
    kind: Kind
    arguments: tuple["Scalar", ...]
    detail: Any
    """A number's value, what is read and any fixed place in it, or which dot product."""
    sides: int

    @property
    def value(self) -> Any:
        """None unless it is a number."""
        return self.detail if self.operation == "number" else None

    @property
    def is_product(self) -> bool:
        return self.operation == "floats::mul"


class Scalars:
    """Makes the scalars of one program."""

    def __init__(self) -> None:
        self._made: dict[Any, Scalar] = {}
        self.rough: set[Scalar] = set()
        """Products that the matrix units take at no more than TF32's precision."""

    def leaf(self, operation: str, detail: Any, kind: Kind, sides: int) -> Scalar:
        return self._make(operation, kind, (), detail, sides)

    def number(self, value: Any, kind: Kind = Kind.FLOAT) -> Scalar:
        return self.leaf("number", np.asarray(value).astype(kind.value)[()], kind, 0)

    def look_up(self, operand: str, sides: int, place: Scalar, kind: Kind) -> Scalar:
        return self._make("look_up", kind, (place,), (operand, sides), sides)

    def apply(self, name: str, first: Scalar, *others: Any) -> Scalar:
        """An operation of the table, for `first`'s kind. The others may be Python's numbers."""
        kind = first.kind
        own = (first, *(x if isinstance(x, Scalar) else self.number(x, kind) for x in others))
        result = _RESULTS.get(name, kind)
        if name in _FOLDED and all(x.value is not None for x in own):
            with np.errstate(all="ignore"):
                return self.number(_FOLDED[name](*(x.value for x in own)), result)
        if kind is Kind.FLOAT and name in ("add", "sub", "mul", "div"):
            return getattr(self, f"_{name}")(*own)
        if name == "bitwise_and" and kind is Kind.BOOLEAN and any(x.value for x in own):
            return own[1] if first.value else first
        table = "floats" if kind is Kind.FLOAT else "integers"
        return self._make(f"{table}::{name}", result, tuple(map(self.settled, own)))

    def select(self, holds: Scalar, then: Scalar, otherwise: Any) -> Scalar:
        if not isinstance(otherwise, Scalar):
            otherwise = self.number(otherwise, then.kind)
        if holds.value is not None or then is otherwise:
            return then if holds.value else otherwise
        return self._make("select", then.kind, (holds, self.settled(then), self.settled(otherwise)))

    def rounded(self, x: Scalar) -> Scalar:
        """The same value, which no later sum may take from before its rounding."""
        x = self.settled(x)
        return self._float("multiply_add", *x.arguments, self.number(0)) if x.is_product else x

    def settled(self, x: Scalar) -> Scalar:
        """Moves a number onto a factor that is worked out less often than the product."""
        number, rest = self.factors(x)
        if number != 1 and rest and rest.is_product:
            for factor, other in (rest.arguments[::-1], rest.arguments):
                if factor.sides != rest.sides:
                    return self._float("mul", other, self._mul(self.number(number), factor))
        return x

    @staticmethod
    def factors(x: Scalar) -> tuple[float, Scalar | None]:
        """A number, and what it multiplies. Products keep their numbers in front, where those
        merge, and whence they can leave a sum over pairs."""
        if x.kind is Kind.FLOAT and _is_moderate(x.value):
            return x.value, None
        if x.is_product and _is_moderate(x.arguments[0].value):
            return x.arguments[0].value, x.arguments[1]
        return 1, x

    def _mul(self, a: Scalar, b: Scalar) -> Scalar:
        (c, x), (d, y) = self.factors(a), self.factors(b)
        if not _is_moderate(c * d):
            return self._float("mul", self.settled(a), self.settled(b))
        rest = self._float("mul", x, y) if x and y else x or y
        if rest is None:
            return self.number(c * d)
        return rest if c * d == 1 else self._float("mul", self.number(c * d), rest)

    def _div(self, a: Scalar, b: Scalar) -> Scalar:
        if _is_moderate(b.value):
            return self.apply("mul", a, 1 / b.value)
        if b.value is None and b.sides != a.sides | b.sides:
            return self._mul(a, self._div(self.number(1), b))
        (c, x), (d, y) = self.factors(a), self.factors(b)
        assert y
        return self._mul(self.number(c / d), self._float("div", x or self.number(1), y))

    def _sub(self, a: Scalar, b: Scalar) -> Scalar:
        return self._add(a, self.apply("mul", b, -1))

    def _add(self, a: Scalar, b: Scalar) -> Scalar:
        if a.value == 0 or b.value == 0:
            return b if a.value == 0 else a
        (c, x), (d, y) = self.factors(a), self.factors(b)
        if x and x is y and c * d > 0:
            return self.apply("mul", x, c + d)
        if x and y and c != 1 and abs(c) == abs(d):
            return self.apply("mul", self._add(x, self.apply("mul", y, d / c)), c)
        a, b = self.settled(a), self.settled(b)
        for term, other in ((b, a), (a, b)):
            number, rest = self.factors(term)
            if term.is_product and term.sides == a.sides | b.sides:
                if number != -1:
                    return self._float("multiply_add", *term.arguments, other)
                if rest and rest.is_product:
                    first, second = rest.arguments
                    return self._float("multiply_add", self.apply("mul", first, -1), second, other)
        for term, other in ((b, a), (a, b)):
            number, rest = self.factors(term)
            if number == -1 and rest:
                return self._float("sub", other, rest)
        return self._float("add", a, b)

    def _float(self, name: str, *arguments: Scalar) -> Scalar:
        exchanged = self._made.get(("floats::mul", Kind.FLOAT, arguments[::-1], "None"))
        if name == "mul" and exchanged and arguments[0].value is None:
            return exchanged
        return self._make(f"floats::{name}", Kind.FLOAT, arguments)

    def _make(
        self,
        operation: str,
        kind: Kind,
        arguments: tuple[Scalar, ...],
        detail: Any = None,
        sides: int = 0,
    ) -> Scalar:
        sides = functools.reduce(operator.or_, (x.sides for x in arguments), sides)
        made = Scalar(len(self._made), operation, kind, arguments, detail, sides)
        return self._made.setdefault((operation, kind, arguments, repr(detail)), made)


def needed_for(
    outputs: Iterable[Scalar], is_given: Callable[[Scalar], bool] = lambda _: False
) -> list[Scalar]:
    """Each after its arguments. Those of a given one are not followed."""
    found: set[Scalar] = set()
    stack = list(outputs)
    while stack:
        if (x := stack.pop()) not in found:
            found.add(x)
            stack += () if is_given(x) else x.arguments
    return sorted(found, key=lambda x: x.order)


def _is_moderate(value: Any) -> bool:
    """Only such numbers change places in a product. Others may be there to prevent an overflow."""
    return value is not None and bool(2**-24 <= abs(value) <= 2**24)
