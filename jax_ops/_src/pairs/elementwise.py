"""JAX's elementwise primitives, in the operations of the table."""

import functools
import math
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_ops._src.core import checks
from jax_ops._src.core.checks import DType
from jax_ops._src.pairs.scalars import (
    FLOAT_OPERATIONS,
    OPCODES,
    Kind,
    Scalar,
    Scalars,
    Unsupported,
    Words,
    needed_for,
)

_SYNONYMS = {"add_any": "add", **{name: f"bitwise_{name}" for name in ("and", "or", "xor")}}
_DERIVED = {
    *("gt", "ge", "neg", "not", "abs", "sign", "square", "integer_pow", "clamp", "is_finite"),
    *("select_n", "round", "convert_element_type", "reduce_precision", "stop_gradient"),
    *("one_minus_square", "log2", "bitcast_convert_type", "polynomial", "fmuladd"),
}
NAMES = {name.split("::")[1] for name in OPCODES if "::" in name} | _SYNONYMS.keys() | _DERIVED
"""Of the primitives that a kernel can work out."""


def kind_of(dtype: DType) -> Kind:
    if dtype in checks.FLOATS:
        return Kind.FLOAT
    if jnp.issubdtype(dtype, jnp.integer) or dtype == np.bool_:
        return Kind.BOOLEAN if dtype == np.bool_ else Kind.INTEGER
    raise Unsupported(f"it has values of {dtype}")


class Elementwise:
    """The kernel's words are at least as wide as any dtype."""

    def __init__(self, scalars: Scalars, words: Words, prefers_exp2: bool) -> None:
        self._apply, self._select, self._number = scalars.apply, scalars.select, scalars.number
        self._scalars, self._words, self._prefers_exp2 = scalars, words, prefers_exp2
        self._bits = 8 * words.integers.itemsize

    def __call__(self, name: str, params: Mapping[str, Any], dtype: DType, *x: Scalar) -> Scalar:
        """`dtype` is the first argument's."""
        name, apply = _SYNONYMS.get(name, name), self._apply
        if name == "convert_element_type":
            return self.converted(x[0], dtype, params["new_dtype"])
        if name == "bitcast_convert_type":
            return self._reinterpreted(x[0], dtype, params["new_dtype"])
        if name == "select_n":
            return self._chosen(*x)
        if name == "stop_gradient":
            return x[0]
        if name in ("gt", "ge"):
            return self({"gt": "lt", "ge": "le"}[name], params, dtype, *x[::-1])
        if name == "clamp":
            return self("min", params, dtype, self("max", params, dtype, x[1], x[0]), x[2])
        if name == "integer_pow" or name == "square":
            return self._wrapped(self._power(x[0], params.get("y", 2)), dtype)
        if name == "sign":
            one, zero = (self._number(n, x[0].kind) for n in (1, 0))
            below = self._select(self("lt", params, dtype, x[0], zero), apply("mul", one, -1), x[0])
            return self._select(self("lt", params, dtype, zero, x[0]), one, below)
        if name == "neg":
            return self._wrapped(apply("mul", x[0], -1), dtype)
        if x[0].kind is Kind.FLOAT:
            return self._of_floats(name, params, dtype, *x)
        if x[0].kind is Kind.BOOLEAN:
            return self._of_booleans(name, *x)
        return self._of_integers(name, dtype, *x)

    def converted(self, x: Scalar, source: DType, target: DType) -> Scalar:
        """Floats stay as wide as the kernel's, as XLA may keep them."""
        apply, kind = self._apply, kind_of(target)
        if x.value is not None:
            with np.errstate(all="ignore"):
                return self._number(np.asarray(x.value).astype(source).astype(target), kind)
        if kind is Kind.BOOLEAN:
            return x if x.kind is kind else apply("ne", x, 0)
        if x.kind is Kind.BOOLEAN:
            return self._select(x, self._number(1, kind), 0)
        if x.kind is kind:
            return self._wrapped(x, target)
        if kind is Kind.FLOAT:
            if not self._fills_unsigned(source):
                return apply("to_float", x)
            high = apply("to_float", apply("shift_right_logical", x, 16))
            low = apply("to_float", apply("bitwise_and", x, 0xFFFF))
            return apply("add", apply("mul", high, 1 << 16), low)
        if self._fills_unsigned(target):
            raise Unsupported(f"it converts a float to {target}")
        limits, whole = jnp.iinfo(target), apply("to_integer", x)
        is_narrow = limits.bits < self._bits
        return apply("min", apply("max", whole, limits.min), limits.max) if is_narrow else whole

    def _reinterpreted(self, x: Scalar, source: DType, target: DType) -> Scalar:
        floats = {dtype for dtype in (source, target) if kind_of(dtype) is Kind.FLOAT}
        if source.itemsize != target.itemsize or floats - {self._words.floats}:
            raise Unsupported(f"it reads the bits of {source} as {target}")
        if x.kind is Kind.FLOAT:
            x = self._apply("to_bits", x)
        return self._apply("from_bits", x) if target in floats else self._wrapped(x, target)

    def _chosen(self, which: Scalar, *cases: Scalar) -> Scalar:
        if which.kind is Kind.BOOLEAN:
            return self._select(which, cases[-1], cases[0])
        chosen = cases[0]
        for number, case in enumerate(cases[1:], 1):
            chosen = self._select(self._apply("lt", which, number), chosen, case)
        return chosen

    def _power(self, x: Scalar, exponent: int) -> Scalar:
        one = self._number(1, x.kind)
        if exponent < 0:
            return self._apply("div", one, self._power(x, -exponent))
        if exponent < 2:
            return x if exponent else one
        root = self._power(x, exponent // 2)
        square = self._apply("mul", root, root)
        return self._apply("mul", square, x) if exponent % 2 else square

    def _of_floats(self, name: str, params: Mapping[str, Any], dtype: DType, *x: Scalar) -> Scalar:
        apply = self._apply
        if name == "exp" and self._prefers_exp2:
            return apply("exp2", apply("mul", x[0], 1 / math.log(2)))
        if name == "exp2" and not self._prefers_exp2:
            return apply("exp", apply("mul", x[0], math.log(2)))
        if name == "tanh" and not self._scalars.rough.isdisjoint(needed_for(x)):
            return apply("rough_tanh", x[0])
        if name == "fmuladd":
            return apply("add", apply("mul", x[0], x[1]), x[2])
        if name == "polynomial":  # Its coefficients start with the constant.
            return functools.reduce(lambda s, c: apply("add", apply("mul", s, x[0]), c), x[:0:-1])
        if name == "log2":
            return apply("mul", apply("log", x[0]), 1 / math.log(2))
        if name == "pow":
            return self._pow(x[0], self.converted(x[1], _widest(x[1]), np.dtype(np.float64)))
        if name == "is_finite":
            return apply("lt", apply("abs", x[0]), math.inf)
        if name == "one_minus_square":
            return apply("mul", apply("add", x[0], 1), apply("sub", self._number(1), x[0]))
        if name == "round":
            is_even = params["rounding_method"] == jax.lax.RoundingMethod.TO_NEAREST_EVEN
            return apply("round_to_even" if is_even else "round_away", x[0])
        if name == "reduce_precision":
            limits = jnp.finfo(dtype)
            if params["exponent_bits"] >= limits.nexp and params["mantissa_bits"] >= limits.nmant:
                return self._scalars.rounded(x[0])
        if name not in FLOAT_OPERATIONS:
            raise Unsupported(f"it calls {name}")
        return apply(name, *x)

    def _pow(self, x: Scalar, exponent: Scalar) -> Scalar:
        """Powers such as 2.0 and -1.5 are common, and the general function is slow."""
        if exponent.value is None or not abs(exponent.value) <= 16 or exponent.value % 0.5:
            return self._apply("pow", x, exponent)
        halves = int(2 * exponent.value)
        if halves % 2 == 0:
            return self._power(x, halves // 2)
        return self._power(self._apply("sqrt" if halves > 0 else "rsqrt", x), abs(halves))

    def _of_booleans(self, name: str, *x: Scalar) -> Scalar:
        if name == "not":
            return self._apply("bitwise_xor", x[0], True)
        if name in ("eq", "ne", "lt", "le"):
            return self._apply(
                name, *(self._select(a, self._number(1, Kind.INTEGER), 0) for a in x)
            )
        return self._apply({"max": "bitwise_or", "min": "bitwise_and"}.get(name, name), *x)

    def _of_integers(self, name: str, dtype: DType, *x: Scalar) -> Scalar:
        apply = self._apply
        if name == "not":
            return self._wrapped(apply("bitwise_xor", x[0], -1), dtype)
        if name == "abs":
            return self._wrapped(apply("max", x[0], apply("mul", x[0], -1)), dtype)
        if f"integers::{name}" not in OPCODES:
            raise Unsupported(f"it calls {name} on integers")
        if self._fills_unsigned(dtype) and name in ("lt", "le", "max", "min", "div", "rem"):
            return self._of_unsigned(name, *x)
        if name.startswith("shift_right"):  # It is the name that says whether the sign is spread.
            like = f"{'uint' if name.endswith('logical') else 'int'}{jnp.iinfo(dtype).bits}"
            x = (self._wrapped(x[0], jnp.dtype(like)), x[1])
        found = apply(name, *x)
        stays_in_range = name in ("max", "min", "rem") or name.startswith("bitwise")
        return found if stays_in_range else self._wrapped(found, dtype)

    def _of_unsigned(self, name: str, a: Scalar, b: Scalar) -> Scalar:
        """In signed words of the same width."""
        apply = self._apply
        if name in ("div", "rem"):
            halved = apply("div", apply("shift_right_logical", a, 1), b)
            guess = self._select(
                apply("le", b, -1), self._number(0, a.kind), apply("add", halved, halved)
            )
            is_short = self._of_unsigned("le", b, apply("sub", a, apply("mul", guess, b)))
            quotient = self._select(is_short, apply("add", guess, 1), guess)
            return quotient if name == "div" else apply("sub", a, apply("mul", quotient, b))
        flip = functools.partial(apply, "bitwise_xor", self._number(-(1 << self._bits - 1), a.kind))
        found = apply(name, flip(a), flip(b))
        return found if found.kind is Kind.BOOLEAN else flip(found)

    def _fills_unsigned(self, dtype: DType) -> bool:
        return (
            bool(jnp.issubdtype(dtype, jnp.unsignedinteger)) and jnp.iinfo(dtype).bits == self._bits
        )

    def _wrapped(self, x: Scalar, dtype: DType) -> Scalar:
        """Into the range of an integer that is narrower than the kernel's."""
        if x.kind is not Kind.INTEGER or (limits := jnp.iinfo(dtype)).bits >= self._bits:
            return x
        mask = (1 << limits.bits) - 1
        if not limits.min:
            return self._apply("bitwise_and", x, mask)
        from_lowest = self._apply("bitwise_and", self._apply("sub", x, limits.min), mask)
        return self._apply("add", from_lowest, limits.min)


def _widest(x: Scalar) -> DType:
    return np.dtype(x.kind.value)
