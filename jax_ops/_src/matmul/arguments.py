"""Checks a product's arguments and brings them to the primitive's form."""

import functools
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jax_ops._src.core import checks, packed, reductions, twin
from jax_ops._src.core.checks import DType
from jax_ops._src.core.operation import Operation
from jax_ops._src.core.precision import multiplied_as
from jax_ops._src.core.signature import Arrays, Shape
from jax_ops._src.core.unary import UNARY
from jax_ops._src.matmul import normalized, primitives
from jax_ops._src.matmul.reference import ProductOptions

_INTEGERS = (jnp.dtype("int8"), jnp.dtype("int4"))
_RENAMED = {"norm_weight": "weight", "norm_bias": "offset"}


class Call(NamedTuple):
    operands: Arrays
    options: ProductOptions
    dtype: DType
    """What `a` and `b` are multiplied as."""
    shape: Shape
    """Of the product."""

    def reduce(self, names: tuple[str, ...]) -> Arrays:
        extremes = [n for n in names if n in (*reductions.INDEX_OF, *reductions.INDICES)]
        if extremes and self.shape[self.options.axis] == 0:
            raise ValueError(
                f"op is {extremes[0]!r}, but the product has shape {self.shape}; "
                "pass operands with something to reduce"
            )
        return self.run(primitives.forward, tuple(dict.fromkeys(names)), self.options)

    def normalize(self, epsilon: float | None) -> jax.Array:
        options = normalized.NormalizeOptions(self.options, epsilon)
        return self.run(normalized.normalize, ("normalized",), options)["normalized"]

    def run[Options: Hashable](
        self, operation: Operation[Options], results: tuple[str, ...], options: Options
    ) -> Arrays:
        function = twin.chosen(operation)
        return _product(self.operands, function, results, options, self.options, self.dtype)


def prepare(
    arrays: dict[str, Any],
    *,
    scale: Any,
    activation: Any,
    transpose_a: Any,
    transpose_b: Any,
    precision: Any,
    axis: Any = -1,
    exclude_diagonal: Any = False,
) -> Call:
    given = {n: value for n, value in arrays.items() if value is not None or n in ("a", "b")}
    if not (isinstance(scale, int | float) and scale == 1):
        given["scale"] = scale
    operands = {name: checks.array(name, value) for name, value in given.items()}
    dtype = _operand_dtype(operands["a"], operands["b"])
    factors, exact = multiplied_as(dtype, precision)
    product_dtype = dtype if dtype in checks.FLOATS else np.dtype(np.float32)
    wide = checks.accumulator(product_dtype)
    rank = max(operands["a"].ndim, operands["b"].ndim, 2)
    reduced = [number - rank for number in checks.axes("axis", axis, rank)]
    if reduced not in ([-1], [-2]):
        raise ValueError(
            f"axis is {axis}; pass -1 to reduce each row of the product, or -2 for each column"
        )
    options = ProductOptions(
        axis=reduced[0],
        a_axes="km" if checks.flag("transpose_a", transpose_a) else "mk",
        b_axes="nk" if checks.flag("transpose_b", transpose_b) else "kn",
        activation=checks.choice("activation", activation, UNARY),
        exclude_diagonal=checks.flag("exclude_diagonal", exclude_diagonal),
        exact=exact,
        wide=wide,
        product_dtype=product_dtype,
    )
    shape = _product_shape(operands, options)
    _check_epilogue(operands, shape)
    require_indexable(shape)
    if dtype == np.int8:
        _require_exact_sums(operands, options.size_of("k", operands))
    return Call(operands, options, factors, shape)


def _operand_dtype(a: jax.Array, b: jax.Array) -> DType:
    for name, array in (("a", a), ("b", b)):
        if array.dtype not in (*checks.FLOATS, *_INTEGERS):
            raise TypeError(
                f"{name} has dtype {array.dtype}; "
                "pass float16, bfloat16, float32, float64, int8 or int4"
            )
        if array.ndim < 2:
            raise ValueError(
                f"{name} has shape {array.shape}; "
                f"pass a matrix, such as {name}[None] or {name}[:, None]"
            )
    floats = [array.dtype for array in (a, b) if array.dtype in checks.FLOATS]
    return checks.promote(*floats) if floats else np.dtype(np.int8)


def _product_shape(operands: Arrays, options: ProductOptions) -> Shape:
    a, b = operands["a"].shape, operands["b"].shape
    depths = a[options.a_axes.index("k") - 2], b[options.b_axes.index("k") - 2]
    if depths[0] != depths[1]:
        raise ValueError(
            f"a has shape {a} and b has shape {b}, so K is {depths[0]} in a and {depths[1]} in b; "
            "pass a as (..., M, K) and b as (..., K, N), or set transpose_a or transpose_b"
        )
    try:
        leading = jnp.broadcast_shapes(a[:-2], b[:-2])
    except ValueError:
        raise ValueError(
            f"a has shape {a} and b has shape {b}; pass batch axes that are equal or 1"
        ) from None
    return (*leading, options.size_of("m", operands), options.size_of("n", operands))


def _check_epilogue(operands: Arrays, shape: Shape) -> None:
    for name, array in operands.items():
        if name == "scale":
            checks.scalar(name, array)
        elif name == "where":
            checks.mask(name, array, shape, "the product")
        elif name not in ("a", "b"):
            checks.require_floats(name, array, any_width=True)
            checks.require_broadcast(name, array, shape, "the product")


def _require_exact_sums(operands: Arrays, depth: Any) -> None:
    a, b = (operands[name].dtype for name in "ab")
    deepest = (2**31 - 1) // (jnp.iinfo(a).min * jnp.iinfo(b).min)
    if isinstance(depth, int) and depth > deepest:
        raise ValueError(
            f"K is {depth}, and a sum of that many products of {a} and {b} could overflow int32; "
            f"pass a K of at most {deepest}, or floats, such as a.astype(jnp.bfloat16)"
        )


def require_indexable(shape: Shape) -> None:
    if any(isinstance(size, int) and size > 2**31 - 1024 for size in shape[-2:]):
        raise ValueError(
            f"the product has shape {shape}; pass operands whose sides are below 2^31 - 1024"
        )


# Jitted so that an eager call is one dispatch, whatever reshapes and casts surround the primitive.
@functools.partial(jax.jit, static_argnums=(1, 2, 3, 4, 5), inline=True)
def _product(
    operands: Arrays,
    function: Callable[..., Arrays],
    results: tuple[str, ...],
    own_options: Any,
    options: ProductOptions,
    dtype: DType,
) -> Arrays:
    leading = max(operands["a"].ndim, operands["b"].ndim) - 2

    def canonical(name: str, array: jax.Array) -> jax.Array:
        if name in ("a", "b"):
            is_packed, array = packed.is_packed(array.dtype), array.astype(dtype)
            if is_packed:  # A GPU's product can be wrong if XLA fuses this conversion into it.
                array = jax.lax.optimization_barrier(array)
        elif name != "where":
            is_readable = (
                array.dtype in checks.FLOATS and array.dtype.itemsize <= options.wide.itemsize
            )
            array = array if is_readable and name != "scale" else array.astype(options.wide)
        missing = leading + len(options.axes_of(_RENAMED.get(name, name))) - array.ndim
        return jnp.expand_dims(array, tuple(range(missing)))

    operands = {_RENAMED.get(n, n): canonical(n, a) for n, a in operands.items()}
    return function(operands, results, own_options)
