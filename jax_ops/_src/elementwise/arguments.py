"""Checks an elementwise call's arguments, and settles its dtypes."""

import functools
from collections.abc import Callable, Collection, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_ops._src.core import checks, twin
from jax_ops._src.core.checks import DType
from jax_ops._src.core.signature import Arrays
from jax_ops._src.core.unary import UNARY
from jax_ops._src.elementwise import primitives
from jax_ops._src.elementwise.reference import COMBINE, LINEAR, Formula, Term
from jax_ops._src.elementwise.spec import Modes

_KEEP_INTEGERS = (*LINEAR, "abs", "square", "relu", "ceil", "floor")


def _one_each(name: str, value: Any, count: int, of: str) -> list[Any]:
    is_many = isinstance(value, tuple | list) or getattr(value, "ndim", 0) == 1
    if is_many and len(value) != count:
        raise ValueError(
            f"{name} has {len(value)} entries; pass one for all, or {count}: one for each {of}"
        )
    return list(value) if is_many else [value] * count


def _names(name: str, value: Any, count: int, of: str, choices: Collection[str]) -> list[str]:
    if isinstance(value, str):
        checks.choice(name, value, choices)
    return [checks.choice(name, each, choices) for each in _one_each(name, value, count, of)]


def _checked_dtype(asked: Any) -> DType:
    try:
        if jnp.issubdtype(dtype := jnp.dtype(asked), jnp.number) or dtype == np.bool_:
            return np.dtype(jax.dtypes.canonicalize_dtype(dtype))
    except TypeError:
        pass
    raise TypeError(f"dtype is {asked!r}; pass a dtype of numbers, such as jnp.float32")


def _promoted(*values: Any) -> DType:
    try:
        with jax.numpy_dtype_promotion("standard"):
            return jnp.result_type(*values)
    except jax.dtypes.TypePromotionError:
        names = " and ".join(dict.fromkeys(str(jnp.result_type(value)) for value in values))
        raise TypeError(f"JAX does not promote {names} to one type; pass dtype") from None


def _dtypes(arrays: Arrays, unary: Sequence[str], asked: Any) -> tuple[DType, DType]:
    """Of the result and of the arithmetic."""
    dtype = None if asked is None else _checked_dtype(asked)
    operands = [array for name, array in arrays.items() if name.startswith("x")]
    every = [a.dtype for a in arrays.values()] + ([] if dtype is None else [dtype])

    def has(kind: Any) -> bool:
        return any(jnp.issubdtype(each, kind) for each in every)

    is_complex = has(jnp.complexfloating)
    is_inexact = has(jnp.inexact) or not {*unary} <= {*_KEEP_INTEGERS}
    if dtype is None:  # Scales, like Python's numbers, decide only the kind.
        is_arithmetic = len(arrays) > len(operands) or {*unary} != {"identity"}
        dtype = _promoted(
            *operands, *([1j] if is_complex else [1.0] if is_inexact else [1] * is_arithmetic)
        )
    elif is_complex and dtype.kind != "c":
        raise TypeError(f"dtype is {dtype}, but the result is complex; pass a complex dtype")
    firm = {dtype, *(array.dtype for array in operands if not jax.typeof(array).weak_type)}
    if not is_inexact:
        return dtype, _promoted(*(np.int8 if t.kind == "V" and len(firm) > 1 else t for t in firm))
    is_double = not firm.isdisjoint({np.dtype(np.float64), np.dtype(np.complex128)})
    return dtype, np.dtype(f"complex{64 << is_double}" if is_complex else f"float{32 << is_double}")


def compute(
    operands: Sequence[jax.Array],
    modes: Sequence[Modes],
    scales: Any,
    unary: Any,
    combine: Any,
    dtype: Any,
) -> jax.Array:
    count = len(operands)
    arrays = {f"x{number}": operand for number, operand in enumerate(operands)}
    for number, scale in enumerate(_one_each("scales", scales, count, "operand")):
        if not (isinstance(scale, int | float) and scale == 1):
            arrays[f"scale{number}"] = checks.scalar("scale", scale, complex_too=True)
    functions = _names("unary", unary, count, "operand", UNARY)
    joins = ["add", *_names("combine", combine, count - 1, "operand after the first", COMBINE)]
    if any(jnp.issubdtype(array.dtype, jax.dtypes.extended) for array in arrays.values()):
        raise TypeError("random keys can only be moved; pass them to permute with no other option")

    dtype, wide = _dtypes(arrays, functions, dtype)
    refused = [name for name in functions + joins if name not in (*LINEAR, "add", "mul")]
    if wide.kind == "c" and refused:
        raise ValueError(
            f"{refused[0]!r} does not take complex numbers; "
            "pass 'identity', 'conj' or 'neg', and 'add' or 'mul'"
        )
    terms = tuple(Term(*each) for each in zip(modes, functions, joins, strict=True))
    function = twin.chosen(primitives.forward)
    return _elementwise(arrays, function, Formula(terms, dtype, wide))


@functools.partial(jax.jit, static_argnums=(1, 2), inline=True)
def _elementwise(arrays: Arrays, function: Callable[..., Arrays], formula: Formula) -> jax.Array:
    scales = {n: a.astype(formula.wide) for n, a in arrays.items() if n.startswith("scale")}
    return function(arrays | scales, ["y"], formula)["y"]
