"""Finds the dot products and squared distances of long vectors among a formula's equations."""

import enum
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jax_ops._src.core import checks, sharding
from jax_ops._src.core.precision import is_exact
from jax_ops._src.pairs.graph import COLUMN, PAIR, ROW, Equation, Value
from jax_ops._src.pairs.program import is_short


class Kind(enum.Enum):
    DIFFERENCES = enum.auto()
    PRODUCTS = enum.auto()
    SQUARES = enum.auto()
    """Of the differences."""


class Pattern(NamedTuple):
    """A vector with an element of this kind for each of the row's and the column's, times
    `factors`. Each of those is one number, or a vector that depends on neither side."""

    kind: Kind
    row: Value
    column: Value
    factors: tuple["Factor", ...] = ()
    exact: bool = True

    @property
    def vectors(self) -> list[Value]:
        return [self.row, self.column, *(factor.value for factor in self.factors)]


class Factor(NamedTuple):
    value: Value
    divides: bool = False


def summed_pattern(equation: Equation) -> Pattern | None:
    """What the equation sums, if that is the products or the squares of long vectors."""
    if equation.name not in ("reduce_sum", "dot_general"):
        return None
    result, size = equation.outputs[0], equation.inputs[0].size
    if (
        result.sides != PAIR
        or result.size != 1
        or is_short(size)
        or result.dtype not in checks.FLOATS
    ):
        return None
    if equation.name == "reduce_sum":
        found = _pattern(equation.inputs[0])
    else:
        left, right = equation.params["dimension_numbers"][0]
        if sorted(zip(left, right, strict=True)) != [
            *zip(sorted(left), sorted(right), strict=True)
        ]:
            return None
        found = _multiplied(*equation.inputs)
        precision = equation.params["precision"] or jax.lax.Precision.DEFAULT
        found = found and found._replace(exact=is_exact(precision))
    # Vectors that broadcast, as in an outer product, make more terms than they have elements.
    is_whole = found and found.kind is not Kind.DIFFERENCES and found.row.size == size
    return found if is_whole else None


def multiplied(factors: Sequence[Factor], dtype: Any, *arrays: jax.Array) -> jax.Array:
    """The product of the factors, given their values, as a vector."""
    total = jnp.ones(1, dtype)
    for array, factor in zip(arrays, factors, strict=True):
        array = sharding.without_reduced(array).ravel().astype(dtype)
        total = total / array if factor.divides else total * array
    return total


def _pattern(value: Value) -> Pattern | None:
    name, arguments = value.operation, value.arguments
    if value.sides != PAIR or value.equation is None or value.dtype not in checks.FLOATS:
        return None
    params = value.equation.params
    if name == "sub" and (sides := _sides(*arguments)):
        sign = () if arguments[0] is sides[0] else (_MINUS_ONE,)
        return Pattern(Kind.DIFFERENCES, *sides, sign)
    if name == "mul":
        return _multiplied(*arguments)
    if name == "div":
        return _scaled(arguments[0], arguments[1], divides=True)
    if name == "neg":
        return _scaled(arguments[0], _MINUS_ONE.value)
    is_square = name == "square" or (name == "integer_pow" and params["y"] == 2)
    if is_square or (name == "pow" and _is_two(arguments[1])):
        base = arguments[0].arguments[0] if arguments[0].operation == "abs" else arguments[0]
        return _multiplied(base, base)
    keeps_order = name in ("squeeze", "convert_element_type", "broadcast_in_dim") or (
        name == "reshape" and params["dimensions"] is None
    )
    return _pattern(arguments[0]) if keeps_order and arguments[0].size == value.size else None


def _multiplied(left: Value, right: Value) -> Pattern | None:
    if sides := _sides(left, right):
        return Pattern(Kind.PRODUCTS, *sides)
    first = _pattern(left)
    second = first if right is left else _pattern(right)
    if first and second:
        are_alike = first[:3] == second[:3] and first.kind is Kind.DIFFERENCES
        factors = first.factors + second.factors
        return Pattern(Kind.SQUARES, first.row, first.column, factors) if are_alike else None
    return _times(first, right, left) if first else _times(second, left, right)


def _scaled(vector: Value, factor: Value, divides: bool = False) -> Pattern | None:
    return _times(_pattern(vector), factor, vector, divides)


def _times(
    found: Pattern | None, factor: Value, like: Value, divides: bool = False
) -> Pattern | None:
    while factor.operation in ("broadcast_in_dim", "pvary") and factor.arguments[0].size in (
        1,
        factor.size,
    ):
        factor = factor.arguments[0]
    is_constant = factor.sides == 0 and factor.size == like.size
    if found is None or not (factor.size == 1 or (is_constant and found.kind is not Kind.PRODUCTS)):
        return None
    return found._replace(factors=(*found.factors, Factor(factor, divides)))


def _sides(first: Value, second: Value) -> tuple[Value, Value] | None:
    """The row's vector and the column's, if that is what they are."""
    row, column = (first, second) if first.sides == ROW else (second, first)
    are_floats = row.dtype in checks.FLOATS and column.dtype in checks.FLOATS
    fits = (row.sides, column.sides) == (ROW, COLUMN) and row.size == column.size
    return (row, column) if fits and are_floats else None


def _is_two(value: Value) -> bool:
    while value.operation in ("broadcast_in_dim", "convert_element_type", "pvary"):
        value = value.arguments[0]
    return isinstance(value.literal, np.ndarray) and bool(np.all(value.literal == 2))


_MINUS_ONE = Factor(Value((), np.dtype(np.float32), literal=np.array(-1, np.float32)))
