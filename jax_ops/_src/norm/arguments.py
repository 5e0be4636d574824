"""Checks a norm's arguments and brings them to the primitive's form."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jax_ops._src.core import checks, layout, twin
from jax_ops._src.core.signature import Arrays, Shape
from jax_ops._src.norm import dropout, quantize
from jax_ops._src.norm.primitives import forward
from jax_ops._src.norm.reference import NormOptions


class Stats(NamedTuple):
    """A norm's statistics, in the accumulator's dtype, with the normalized axes kept as size 1.

    They are differentiable.

    Attributes:
      mean: `None` for RMS norms.
      inv_std: `rsqrt(var(x) + epsilon)`; for RMS norms, `rsqrt(mean(x²) + epsilon)`.
    """

    mean: jax.Array | None
    inv_std: jax.Array


def normalize(
    data: dict[str, Any],
    parameters: dict[str, Any],
    *,
    center: bool,
    epsilon: Any,
    axis: Any,
    weight_offset: Any,
    dtype: Any,
    return_stats: Any,
    quantize_to: Any,
    dropout_rate: Any = 0.0,
    dropout_key: Any = None,
) -> Any:
    given = data | {name: value for name, value in parameters.items() if value is not None}
    arrays = {name: checks.array(name, value) for name, value in given.items()}
    x = arrays["x"]
    for name, array in arrays.items():
        checks.require_floats(name, array, any_width=name != "x")
    axes = checks.axes("axis", axis, x.ndim)
    if not axes:
        raise ValueError(f"axis is {axis}; pass at least one axis to normalize")
    if quantize_to is None and "smooth" in arrays:
        raise ValueError("smooth is for a quantized result; pass quantize too, or leave it out")
    if arrays.get("residual", x).shape != x.shape:
        raise ValueError(
            f"residual has shape {arrays['residual'].shape}, but x has shape {x.shape}; "
            "pass arrays of the same shape"
        )
    for name in parameters.keys() & arrays.keys():
        _check_parameter(name, arrays[name].shape, x.shape, axes)

    addends = [arrays[name].dtype for name in data if arrays[name].dtype in checks.FLOATS]
    options = NormOptions(
        center=center,
        epsilon=checks.number("epsilon", epsilon, minimum=0),
        weight_offset=checks.number("weight_offset", weight_offset),
        y_dtype=x.dtype if dtype is None else checks.float_dtype("dtype", dtype),
        total_dtype=checks.promote(*addends),
        trailing=layout.Rows(x.shape, axes).trailing,
        dropout_rate=checks.number("dropout_rate", dropout_rate, minimum=0, maximum=1),
        quantize=None if quantize_to is None else quantize.checked_type(quantize_to),
    )
    key = checks.dropout_key(dropout_key, options.dropout_rate) if options.dropout_rate else None
    return _norm(
        arrays, key, axes, options, checks.flag("return_stats", return_stats), twin.wants_plain()
    )


def _check_parameter(name: str, shape: Shape, x_shape: Shape, axes: tuple[int, ...]) -> None:
    own = tuple(x_shape[axis] for axis in axes)
    broadcasts = len(shape) == len(x_shape) and all(
        size in (1, full) for size, full in zip(shape, x_shape, strict=True)
    )
    if shape != own and not broadcasts:
        other = f", or one with {len(x_shape)} axes that broadcasts to {x_shape}"
        along = ", ".join(str(axis - len(x_shape)) for axis in axes)
        raise ValueError(
            f"{name} has shape {shape}, but x has {'×'.join(map(str, own))} elements along "
            f"axis {along}; pass a {name} of shape {own}"
            f"{other if len(shape) > len(own) else ''}"
        )


# Jitted so that an eager call is one dispatch, whatever reshapes and casts surround the primitive.
@functools.partial(jax.jit, static_argnums=(2, 3, 4, 5), inline=True)
def _norm(
    arrays: Arrays,
    key: jax.Array | None,
    axes: tuple[int, ...],
    options: NormOptions,
    return_stats: bool,
    plain: bool,
) -> Any:
    x, is_quantized = arrays["x"], options.quantize is not None
    rows = layout.Rows(x.shape, axes)

    def canonical(array: jax.Array) -> jax.Array:
        if array.dtype not in checks.FLOATS or array.dtype.itemsize > options.wide.itemsize:
            array = array.astype(options.wide)
        if array.ndim < x.ndim:
            array = jnp.expand_dims(array, [axis for axis in range(x.ndim) if axis not in axes])
        return array

    operands = {name: canonical(array) for name, array in arrays.items()}
    plain |= any(map(rows.is_costly_to_gather, operands.values()))
    operands = {name: rows.gather(array) for name, array in operands.items()}
    operands = quantize.without_derivative(operands) if is_quantized else operands
    if key is not None:
        operands["seed"] = dropout.seeds(key, operands["x"])
    names = ["values", "scale"] if is_quantized else ["y"]
    names += ["total"] * ("residual" in arrays)
    names += (["mean"] * options.center + ["inv_std"]) * return_stats
    y_dtype = min(options.y_dtype, options.wide, key=lambda dtype: dtype.itemsize)
    found = (forward.plain if plain else forward)(
        operands, names, options._replace(y_dtype=y_dtype)
    )
    values = {
        name: rows.scatter(array)
        if name in ("y", "values", "total")
        else rows.scatter_statistic(array)
        for name, array in found.items()
    }

    results: list[Any] = [
        quantize.Quantized(values["values"], values["scale"])
        if is_quantized
        else values["y"].astype(options.y_dtype)
    ]
    results += [values["total"]] if "total" in values else []
    results += [Stats(values.get("mean"), values["inv_std"])] if return_stats else []
    return tuple(results) if len(results) > 1 else results[0]
