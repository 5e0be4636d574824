"""One device's norm or its gradient: along rows, or down columns if other axes follow the row."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_ops._src.core import layout, native, rows
from jax_ops._src.core.signature import Arrays, Shape, Shaped, sum_to
from jax_ops._src.norm import dropout, quantize
from jax_ops._src.norm.reference import NormOptions

PARAMETERS = ("weight", "bias", "x_bias", "smooth")
STATISTICS = ("mean", "inv_std", "d_mean", "d_inv_std")
_PARAMETER_GRADIENTS = tuple(f"d_{name}" for name in PARAMETERS)
# A block takes whole columns, so a few long ones would leave most of a device idle.
_FEW_COLUMNS, _LONG_COLUMN = 2048, 16384


def launch(
    target: str,
    operands: Arrays,
    results: Mapping[str, Shaped],
    options: NormOptions,
    platform: str,
    plain: Callable[[], Arrays],
) -> Arrays:
    *leading, length = operands["x" if "x" in operands else "total"].shape
    shapes = {name: a.shape[: len(leading)] for name, a in {**operands, **results}.items()}
    first = len(leading) - options.trailing
    whole = jnp.broadcast_shapes(*shapes.values())

    def by_xla() -> Arrays:
        found = plain()
        return {
            n: jnp.broadcast_to(found[n], like.shape).astype(like.dtype)
            for n, like in results.items()
        }

    parameters = layout.with_whole_rows(
        {n: operands[n] for n in PARAMETERS if n in operands}, length
    )
    gradients = (like for name, like in results.items() if name in _PARAMETER_GRADIENTS)
    if parameters is None or any(
        layout.is_costly_to_expand(like, (*like.shape[:-1], length)) for like in gradients
    ):
        return by_xla()
    operands = operands | parameters
    if math.prod(whole[first:]) == 1:
        return _along_rows(target, operands, results, shapes, length, options, platform)

    def suits(name: str, shape: Shape) -> bool:
        is_parameter = name in PARAMETERS + _PARAMETER_GRADIENTS
        return math.prod(shape[first:]) == 1 if is_parameter else shape[first:] == whole[first:]

    is_lopsided = math.prod(whole) < _FEW_COLUMNS and length > _LONG_COLUMN
    has_stages = "seed" in operands or options.quantize is not None
    lacks_cotangent = "total" in operands and "d_y" not in operands
    if (
        is_lopsided
        or has_stages
        or lacks_cotangent
        or not all(suits(*each) for each in shapes.items())
    ):
        return by_xla()  # It too reads the columns as they lie.
    return _down_columns(target, operands, results, whole, length, options, platform)


def _attributes(options: NormOptions) -> dict[str, Any]:
    return {
        "center": options.center,
        "epsilon": np.float64(options.epsilon),
        "weight_offset": np.float64(options.weight_offset),
        "total_dtype": options.total_dtype.name,
        "dropout_threshold": dropout.threshold(options.dropout_rate),
        "dropout_factor": np.float64(dropout.factor(options.dropout_rate)),
        "quantize": np.int64(
            0 if options.quantize is None else quantize.TYPES.index(options.quantize)
        ),
    }


def _along_rows(
    target: str,
    operands: Arrays,
    results: Mapping[str, Shaped],
    shapes: Mapping[str, Shape],
    width: int,
    options: NormOptions,
    platform: str,
) -> Arrays:
    folding = rows.fold(shapes, PARAMETERS + _PARAMETER_GRADIENTS)

    # A kernel sums a parameter's gradient over each group's rows. XLA does any further sum.
    summed = [name for name in results if name in _PARAMETER_GRADIENTS]
    partial = jax.ShapeDtypeStruct((*folding.per_group, width), options.wide)
    made = {**results} | {name: partial for name in summed if results[name].shape != partial.shape}
    values = native.call(
        target,
        {name: folding.fold(operand) for name, operand in operands.items()},
        {n: folding.fold_type(a) for n, a in made.items()},
        workspace_bytes=native.extension.norm_workspace_bytes(
            gpu=native.runs_gpu_kernels(platform),
            groups=folding.groups,
            rows=folding.rows,
            width=width,
            accumulator_bytes=options.wide.itemsize,
            parameter_gradients=len(summed),
        ),
        row_axis=np.int64(folding.row_axis),
        goes_down=False,
        **_attributes(options),
    )
    return {
        name: sum_to(values[name].reshape(made[name].shape), like.shape).astype(like.dtype)
        for name, like in results.items()
    }


def _down_columns(
    target: str,
    operands: Arrays,
    results: Mapping[str, Shaped],
    whole: Shape,
    length: int,
    options: NormOptions,
    platform: str,
) -> Arrays:
    """Every array becomes (..., length or 1, columns or 1)."""
    first = len(whole) - options.trailing
    columns = math.prod(whole[first:])
    per_part = native.extension.norm_columns_per_part(
        native.runs_gpu_kernels(platform), length, columns
    )

    def as_matrix(name: str, array: jax.Array) -> jax.Array:
        array = layout.as_in_memory(
            array[..., None] if name in STATISTICS else array, options.trailing
        )
        array = array.astype(options.wide) if name in PARAMETERS else array
        return array.reshape(*array.shape[: first + 1], -1)

    def made(name: str, like: Shaped) -> Shaped:
        if name in _PARAMETER_GRADIENTS:
            return jax.ShapeDtypeStruct(
                (*whole[:first], length, -(-columns // per_part)), options.wide
            )
        return jax.ShapeDtypeStruct(
            (*like.shape[:first], 1 if name in STATISTICS else length, columns), like.dtype
        )

    matrices = {name: as_matrix(name, array) for name, array in operands.items()}
    types = {name: made(name, like) for name, like in results.items()}
    arrays = {**matrices, **types}
    # No array is constant along the normalized axis, which takes the place of the rows' axis.
    folding = rows.fold({name: array.shape[:first] for name, array in arrays.items()}, arrays)
    values = native.call(
        target,
        {name: folding.fold(array).squeeze(-3) for name, array in matrices.items()},
        {
            n: jax.ShapeDtypeStruct((*folding.fold_shape(a.shape)[:-3], *a.shape[-2:]), a.dtype)
            for n, a in types.items()
        },
        row_axis=np.int64(folding.row_axis),
        goes_down=True,
        **_attributes(options),
    )

    def as_result(name: str, like: Shaped) -> jax.Array:
        array = values[name].reshape(types[name].shape)
        if name in _PARAMETER_GRADIENTS:
            # The kernels leave each part's rows together.
            parts = array.reshape(*array.shape[:-2], -1, length)
            array = jnp.expand_dims(parts.sum(-2), tuple(range(first, len(whole))))
            return sum_to(array, like.shape).astype(like.dtype)
        array = layout.with_row_last(
            array.reshape(*array.shape[:-1], *whole[first:]), options.trailing
        )
        return array.reshape(like.shape)

    return {name: as_result(name, like) for name, like in results.items()}
