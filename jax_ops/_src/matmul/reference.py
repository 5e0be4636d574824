"""A reduced product and its derivatives in plain JAX: what the kernels are held to."""

import functools
import math
import string
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jax_ops._src.core import reductions
from jax_ops._src.core.checks import DType
from jax_ops._src.core.layout import places
from jax_ops._src.core.signature import Arrays, Shape
from jax_ops._src.core.unary import UNARY

DIFFERENTIABLE = ("a", "b", "scale", "bias", "residual")
_PER_ELEMENT = ("bias", "residual", "where", "product", "weight", "offset", "left_out", "per_logit")

Corner = Mapping[str, Any]
"""Where a part starts in the whole product, along "m" and "n"."""
WHOLE: Corner = {"m": 0, "n": 0}


class ProductOptions(NamedTuple):
    axis: int
    """Of the product, to reduce: -1 or -2."""
    a_axes: str
    """"mk", or "km" if transposed."""
    b_axes: str
    activation: str
    exclude_diagonal: bool
    exact: bool
    """Whether float32 operands keep all their bits, rather than those of TF32."""
    wide: DType
    product_dtype: DType
    differences: bool = False
    """Whether minus the squared distance between rows stands in for their product."""

    @property
    def kept(self) -> str:
        return "m" if self.axis == -1 else "n"

    @property
    def reduced(self) -> str:
        return "n" if self.axis == -1 else "m"

    @property
    def indexed(self) -> frozenset[str]:
        return frozenset("mn" if self.exclude_diagonal else "")

    def axes_of(self, name: str) -> str:
        """The core axes of an operand, a result, or the gradient of either."""
        name = name.removeprefix("d_")
        named = {"a": self.a_axes, "b": self.b_axes, "scale": "", "gain": ""}
        named |= {"values": "mt", "indices": "mt"}
        return named.get(name, "mn" if name in _PER_ELEMENT else self.kept)

    def size_of(self, axis: str, operands: Arrays) -> int:
        name = "b" if axis == "n" else "a"
        return operands[name].shape[self.axes_of(name).index(axis) - 2]


def contract(
    x: jax.Array,
    y: jax.Array,
    core: str,
    options: ProductOptions,
    leading: Shape | None = None,
    dtype: DType | None = None,
) -> jax.Array:
    """An einsum over `core`, such as "mk,kn->mn", whose leading axes broadcast without a copy.

    Those of size 1 in `leading` are summed as part of the product. The sums are wide, and are then
    rounded to `dtype` if one is given.
    """
    dtype = options.wide if dtype is None else dtype
    if leading is None:
        leading = jnp.broadcast_shapes(x.shape[:-2], y.shape[:-2])

    def letters(shape: Shape) -> str:
        return "".join(
            c for c, size in zip(string.ascii_uppercase, shape, strict=False) if size != 1
        )

    def squeezed(array: jax.Array) -> jax.Array:
        return array.squeeze([axis for axis, size in enumerate(array.shape[:-2]) if size == 1])

    x_core, y_core, out_core = core.replace("->", ",").split(",")
    if x_core[0] == y_core[0] and x_core[0] not in out_core:
        x, y = _with_summed_axes_as_rows(x, y, leading)
    spec = f"{letters(x.shape[:-2])}{x_core},{letters(y.shape[:-2])}{y_core}"
    einsum = functools.partial(
        jnp.einsum,
        f"{spec}->{letters(leading)}{out_core}",
        precision="highest" if options.exact else "default",
        preferred_element_type=dtype if jnp.issubdtype(x.dtype, jnp.floating) else jnp.int32,
    )

    def widened(*arrays: jax.Array) -> jax.Array:
        wide = (array.astype(options.wide) for array in arrays)
        return einsum(*wide, preferred_element_type=options.wide).astype(dtype)

    if x.dtype == jnp.bfloat16:  # XLA's CPU back end fails on some batched forms of this product.
        result = jax.lax.platform_dependent(squeezed(x), squeezed(y), cpu=widened, default=einsum)
    else:
        result = einsum(squeezed(x), squeezed(y))
    return result.reshape(*leading, *result.shape[-2:]).astype(dtype)


def _with_summed_axes_as_rows(x: jax.Array, y: jax.Array, leading: Shape) -> tuple[jax.Array, ...]:
    """For a product that sums over the rows of both. Given several axes to sum over, XLA would
    first transpose a copy of each operand."""
    first = len(leading)
    while first and leading[first - 1] == 1 and x.shape[first - 1] == y.shape[first - 1]:
        first -= 1
    shape = (*(1,) * (len(leading) - first), math.prod(x.shape[first:-1]))
    return tuple(a.reshape(*a.shape[:first], *shape, a.shape[-1]) for a in (x, y))


def multiply(operands: Arrays, options: ProductOptions) -> jax.Array:
    if options.differences:
        a, b = (operands[name].astype(options.wide) for name in "ab")
        return -jnp.square(a[..., None, :] - b[..., None, :, :]).sum(-1)
    return contract(operands["a"], operands["b"], f"{options.a_axes},{options.b_axes}->mn", options)


def epilogue(product: jax.Array, operands: Arrays, options: ProductOptions) -> jax.Array:
    if "scale" in operands:
        product *= operands["scale"][..., None, None]
    if "bias" in operands:
        product += operands["bias"].astype(options.wide)
    product = UNARY[options.activation](product)
    if "residual" in operands:
        product += operands["residual"].astype(options.wide)
    return product * operands["gain"][..., None, None] if "gain" in operands else product


def negated(operands: Arrays, options: ProductOptions) -> Arrays:
    """The operands of -E. Where it can, the sign joins steps that the faster kernels have."""
    one = jnp.ones((1,) * (operands["a"].ndim - 2), options.wide)
    has_full_bias = "bias" in operands and 1 not in operands["bias"].shape[-2:]
    if options.activation != "identity" or "residual" in operands or has_full_bias:
        return operands | {"gain": -one}
    bias = {"bias": -operands["bias"]} if "bias" in operands else {}
    return operands | {"scale": -operands.get("scale", one)} | bias


def mask_of(
    shape: Shape, operands: Arrays, options: ProductOptions, corner: Corner = WHOLE
) -> jax.Array | None:
    mask = operands.get("where")
    if options.exclude_diagonal:
        off_diagonal = places(shape, -2, corner["m"]) != places(shape, -1, corner["n"])
        mask = off_diagonal if mask is None else mask & off_diagonal
    return mask


def values_and_mask(
    operands: Arrays, options: ProductOptions, corner: Corner = WHOLE
) -> tuple[jax.Array, jax.Array | None]:
    values = epilogue(multiply(operands, options), operands, options)
    mask = mask_of(values.shape, operands, options, corner)
    if mask is not None:
        values = jnp.broadcast_to(values, jnp.broadcast_shapes(values.shape, mask.shape))
    return values, mask


def forward(operands: Arrays, names: Iterable[str], options: ProductOptions) -> Arrays:
    values, mask = values_and_mask(operands, options)
    return {
        name: values.astype(options.product_dtype)
        if name == "product"
        else reductions.reduce(values, name, options.axis, mask)
        for name in names
    }
