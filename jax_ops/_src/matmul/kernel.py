"""One call of the product's kernel, with the operands in the form that it takes."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_ops._src.core import native, reductions, rows
from jax_ops._src.core.checks import DType
from jax_ops._src.core.signature import Arrays, Shaped
from jax_ops._src.core.unary import UNARY
from jax_ops._src.matmul.reference import Corner, ProductOptions

_PER_ELEMENT = (
    "bias",
    "residual",
    "shift",
    "exponential",
    "factor",
    "weight",
    "offset",
    "where",
    "left_out",
)
_THIN_FROM_BYTES = 4 << 20


def call(
    operands: Arrays,
    options: ProductOptions,
    platform: str,
    corner: Corner,
    *,
    fields: tuple[str, ...] = (),
    product: DType | None = None,
    k: int = 0,
    limit: Any = None,
    again: tuple[jax.Array, jax.Array] | None = None,
) -> Arrays:
    """Runs the kernel. It reduces along its columns, so for axis -2 the operands change places.

    Args:
      corner: where these operands start in the whole product.
      fields: to return, each of shape (..., splits, kept).
      product: a dtype in which to return the product.
      k: if not 0, each split's k best come as "values" and "indices", (..., kept, splits * k).
      limit: if given, no column from it on counts.
      again: whether to run at all, and an earlier product, which is returned if not.
    """
    operands = operands | masks_of(operands, options, corner)
    on_gpu = native.runs_gpu_kernels(platform)
    arrays = {
        name: _per_element(operands[name], options) for name in _PER_ELEMENT if name in operands
    }
    arrays |= {n: operands[n][..., None, None] for n in ("scale", "gain") if n in operands}
    row_name, column_name = "ab" if options.axis == -1 else "ba"
    arrays |= {"rows": operands[row_name], "columns": operands[column_name]}
    leading = jnp.broadcast_shapes(*(array.shape[:-2] for array in arrays.values()))
    sizes = {axis: options.size_of(axis, operands) for axis in "mn"}

    arrays["rows"] = _factor(arrays["rows"], options.axes_of(row_name), options, on_gpu)
    joined = _joinable_axes(arrays, options) if on_gpu or options.a_axes == "mk" else 0
    outer, inner = leading[: len(leading) - joined], leading[len(leading) - joined :]
    kept, reduced = math.prod(inner) * sizes[options.kept], sizes[options.reduced]
    columns_transposed = options.axes_of(column_name)[0] == "k"
    if on_gpu:
        columns_transposed &= _can_stay_across(arrays["columns"], platform)
        columns_transposed &= not k or _is_affine(arrays, options)  # Or the portable loop runs.
    if not (on_gpu and columns_transposed):
        arrays["columns"] = _factor(
            arrays["columns"], options.axes_of(column_name), options, on_gpu
        )
    arrays = {
        name: a.reshape(*a.shape[: len(outer)], -1, a.shape[-1]) for name, a in arrays.items()
    }

    if on_gpu and "where" in arrays and _is_one_row(arrays["where"], options):
        mask = arrays.pop("where")
        arrays["where_bits"] = jnp.packbits(mask.reshape(*mask.shape[:-2], 1, -1), -1, "little")

    splits = native.extension.matmul_splits(
        gpu=on_gpu,
        groups=math.prod(outer),
        rows=kept,
        columns=reduced,
        row_bytes=arrays["rows"].shape[-1] * arrays["rows"].dtype.itemsize,
        k=k,
    )
    made: dict[str, Shaped] = {
        field: jax.ShapeDtypeStruct(
            (*outer, splits, kept), np.int32 if field in reductions.INDICES else options.wide
        )
        for field in fields
    }
    if product is not None:
        made["product"] = jax.ShapeDtypeStruct(
            (*outer, math.prod(inner) * sizes["m"], sizes["n"]), product
        )
    list_bytes = 0
    if k:
        made["values"] = jax.ShapeDtypeStruct((*outer, kept, splits * k), options.wide)
        made["indices"] = jax.ShapeDtypeStruct(made["values"].shape, np.int32)
        list_bytes = on_gpu * native.extension.matmul_list_bytes(
            groups=math.prod(outer),
            rows=kept,
            splits=splits,
            k=k,
            accumulator_bytes=options.wide.itemsize,
            operand_bytes=min(operands["a"].nbytes + operands["b"].nbytes, 256 << 20),
        )
    if again:
        arrays["earlier"] = again[1].reshape(made["product"].shape)
    folding = rows.fold({name: array.shape[:-2] for name, array in arrays.items()}, arrays)
    folded = {name: folding.fold(array) for name, array in arrays.items()}
    numbers = {"limit": limit, "gate": again and again[0]}
    folded |= {name: jnp.asarray(n, jnp.int32) for name, n in numbers.items() if n is not None}
    values = native.call(
        "matmul_reduce",
        folded,
        {n: folding.fold_type(a) for n, a in made.items()},
        workspace_bytes=list_bytes,
        in_place={"earlier": "product"} if again else None,
        k=np.int64(k),
        splits=np.int64(splits),
        rows_transposed=not on_gpu and options.axes_of(row_name)[0] == "k",
        columns_transposed=columns_transposed,
        swapped=options.axis == -2,
        activation=np.int64(list(UNARY).index(options.activation)),
        differences=options.differences,
        exact=options.exact,
    )

    def unfolded(name: str) -> jax.Array:
        if name not in fields:
            return values[name].reshape(*leading, sizes["m"], -1)
        return jnp.moveaxis(values[name].reshape(*outer, splits, *inner, -1), len(outer), -2)

    return {name: unfolded(name) for name in made}


def masks_of(operands: Arrays, options: ProductOptions, corner: Corner) -> Arrays:
    """As the kernel takes them: the diagonal is an index to leave out for each row."""
    masks: Arrays = {name: operands[name] for name in ("where", "left_out") if name in operands}
    if options.exclude_diagonal:
        own = jnp.arange(options.size_of(options.kept, operands), dtype=jnp.int32)
        own = own.reshape((1,) * (operands["a"].ndim - 2) + (-1,))
        offset = corner[options.kept] - corner[options.reduced]
        masks["left_out"] = jnp.expand_dims(own + offset, options.axis)
    return masks


def is_thin(operands: Arrays, options: ProductOptions, platform: str) -> bool:
    """Whether a GPU's kernel would need a copy of an operand that is larger than the product.

    With so few rows the copy would take most of the time, and XLA's product needs none.
    """
    name = "b" if options.axis == -1 else "a"
    columns, axes = operands[name], options.axes_of(name)
    if not native.runs_gpu_kernels(platform) or columns.nbytes < _THIN_FROM_BYTES:
        return False
    if axes[0] == "k":
        is_copied = not _can_stay_across(columns, platform)
    else:
        is_copied = columns.shape[-1] * columns.dtype.itemsize % 16 != 0
    leading = jnp.broadcast_shapes(*(a.shape[: columns.ndim - 2] for a in operands.values()))
    kept, reduced = (options.size_of(axis, operands) for axis in (options.kept, options.reduced))
    product_bytes = math.prod(leading) * kept * reduced * options.wide.itemsize
    return is_copied and kept <= 512 and product_bytes <= columns.nbytes


def is_full(array: Shaped) -> bool:
    """Whether it varies along both of the product's axes."""
    return 1 not in array.shape[-2:]


def _is_one_row(array: jax.Array, options: ProductOptions) -> bool:
    return array.shape[options.axis] > 1 and not is_full(array)


def _is_affine(arrays: Arrays, options: ProductOptions) -> bool:
    """As in cc/ops/matmul/plan.cc."""
    rows = [arrays[name] for name in ("bias", "where") if name in arrays]
    is_plain = options.activation == "identity" and arrays.keys().isdisjoint({"residual", "gain"})
    return is_plain and all(_is_one_row(array, options) for array in rows)


def _joinable_axes(arrays: Arrays, options: ProductOptions) -> int:
    """How many leading axes, from the last, are just more rows, which can share a tile."""
    if options.axis == -2:
        return 0

    def joins(name: str, count: int) -> bool:
        shape, whole = (array.shape[-2 - count : -1] for array in (arrays[name], arrays["rows"]))
        if name == "rows":
            return math.prod(whole) < 2**30
        is_shared = math.prod(shape[:-1]) == 1 and (name == "columns" or shape[-1] == 1)
        is_padded = arrays[name].shape[-1] > 1 and shape[-1] == 1
        return is_shared or (name in _PER_ELEMENT and shape == whole and not is_padded)

    counts = range(1, arrays["rows"].ndim - 1)
    return max((n for n in counts if all(joins(name, n) for name in arrays)), default=0)


def _can_stay_across(columns: jax.Array, platform: str) -> bool:
    """Whether the GPU reads this K × N operand as it lies."""
    is_aligned = all(size % 8 == 0 for size in columns.shape[-2:])
    return columns.dtype.itemsize == 2 and is_aligned and native.has_warpgroups(platform)


def _factor(array: jax.Array, axes: str, options: ProductOptions, on_gpu: bool) -> jax.Array:
    """The CPU takes the type that it sums in. GPUs take rows along K, in whole 16-byte packs."""
    if not on_gpu:
        return array.astype(
            options.wide if jnp.issubdtype(array.dtype, jnp.floating) else jnp.int32
        )
    if axes[0] == "k":
        array = array.swapaxes(-1, -2)
    missing = -array.shape[-1] % (16 // array.dtype.itemsize)
    return jnp.pad(array, [(0, 0)] * (array.ndim - 1) + [(0, missing)]) if missing else array


def _per_element(array: jax.Array, options: ProductOptions) -> jax.Array:
    """A vector is widened, and one along the reduced axis is padded to whole tiles."""
    if is_full(array):
        return array
    padding = [(0, 0)] * array.ndim
    if _is_one_row(array, options):
        missing = -array.shape[options.axis] % native.extension.matmul_tile_columns
        padding[options.axis] = (0, missing)
    return jnp.pad(
        array.astype(options.wide) if jnp.issubdtype(array.dtype, jnp.floating) else array, padding
    )
