"""Elementwise work across layouts in plain JAX: what the kernels are held to."""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jax_ops._src.core.checks import DType
from jax_ops._src.core.signature import Arrays
from jax_ops._src.core.unary import UNARY
from jax_ops._src.elementwise.spec import Modes

COMBINE: dict[str, Callable[[jax.Array, jax.Array], jax.Array]] = {
    "add": jnp.add,
    "mul": jnp.multiply,
    "max": jnp.maximum,
    "min": jnp.minimum,
}
LINEAR = ("identity", "conj", "neg")


class Term(NamedTuple):
    """Its operand is named `x<number>`, and its scale, if it has one, `scale<number>`."""

    modes: Modes
    unary: str = "identity"
    combine: str = "add"
    """How it joins the terms before it."""
    scale_modes: Modes = ()
    """Those of the batches that its scale has."""


class Formula(NamedTuple):
    terms: tuple[Term, ...]
    dtype: DType
    wide: DType
    """Of the arithmetic."""

    @property
    def rank(self) -> int:
        return len({mode for term in self.terms for mode in term.modes + term.scale_modes})

    def modes_of(self, name: str) -> Modes:
        term = self.terms[int(name[-1])]
        return term.modes if name.startswith("x") else term.scale_modes

    def only_moves(self, operands: Arrays) -> bool:
        is_alone = operands.keys() == {"x0"} and self.terms[0].unary == "identity"
        return is_alone and operands["x0"].dtype == self.dtype


def arranged(array: jax.Array, modes: Modes, order: Sequence[int]) -> jax.Array:
    """With the modes of `order`, which have extent 1 where the array lacks them."""
    turned = array.transpose([modes.index(mode) for mode in order if mode in modes])
    return jax.lax.expand_dims(turned, [i for i, mode in enumerate(order) if mode not in modes])


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _scaled(unary: str, scale: jax.Array, x: jax.Array) -> jax.Array:
    product = scale * UNARY[unary](x)
    return jnp.where(scale + jnp.zeros_like(product) == 0, jnp.zeros_like(product), product)


def _scaled_jvp(unary: str, primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    """A scale of 0 hides NaN from the operand's gradient too, but keeps its own."""
    (scale, x), (d_scale, d_x), function = primals, tangents, UNARY[unary]
    result = _scaled(unary, scale, x)
    parts = []
    if not isinstance(d_scale, jax.custom_derivatives.SymbolicZero):
        parts.append(d_scale * function(x))
    if not isinstance(d_x, jax.custom_derivatives.SymbolicZero):
        if unary in LINEAR:
            parts.append(scale * function(d_x))
        else:
            slope = scale * jax.jvp(function, (x,), (jnp.ones_like(x),))[1]
            parts.append(jnp.where((scale == 0) & jnp.isnan(slope), 0, slope) * d_x)
    return result, functools.reduce(jnp.add, parts)


_scaled.defjvp(_scaled_jvp, symbolic_zeros=True)


def term_value(operands: Arrays, number: int, formula: Formula, order: Sequence[int]) -> jax.Array:
    term = formula.terms[number]
    x = arranged(operands[f"x{number}"], term.modes, order).astype(formula.wide)
    if f"scale{number}" not in operands:
        return UNARY[term.unary](x)
    return _scaled(term.unary, arranged(operands[f"scale{number}"], term.scale_modes, order), x)


def combined(values: Sequence[jax.Array], formula: Formula) -> jax.Array:
    total = values[0]
    for term, value in zip(formula.terms[1:], values[1:], strict=True):
        total = COMBINE[term.combine](total, value)
    return total.astype(formula.dtype)


def forward(operands: Arrays, _: Iterable[str], formula: Formula) -> Arrays:
    order = range(formula.rank)
    if formula.only_moves(operands):
        return {"y": arranged(operands["x0"], formula.terms[0].modes, order)}
    values = [term_value(operands, number, formula, order) for number in range(len(formula.terms))]
    return {"y": combined(values, formula)}
