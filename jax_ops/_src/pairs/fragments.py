"""Copies of operands in the order in which Hopper's threads hold a tile. See device/products.h."""

import jax
import jax.numpy as jnp


def of_matrix(matrix: jax.Array) -> jax.Array:
    """For a `Matrix`: each 8 rows as one, which has whole tiles of columns."""
    *batch, rows, _ = (matrix := _padded(matrix, 8, 128)).shape
    # The axes are groups of rows, rows, blocks of columns, and a block's quarters, lanes and pairs.
    parted = matrix.reshape(*batch, rows // 8, 8, -1, 4, 4, 2)
    return jax.lax.collapse(parted.swapaxes(-5, -4).swapaxes(-3, -2), len(batch) + 1)


def of_tensor_floats(values: jax.Array) -> jax.Array:
    """For `Values` in TF32, of up to 64 elements: each square of 64 columns is transposed."""
    *batch, columns, width = (values := _padded(values, 64, 64)).shape
    # A thread has neighbouring columns, and the instruction expects them four apart.
    parted = values.reshape(*batch, columns // 64, 8, 4, 2, width).swapaxes(-3, -2)
    return jnp.moveaxis(parted, -1, -4).reshape(values.shape)


def _padded(array: jax.Array, rows: int, columns: int) -> jax.Array:
    ends = (*[0] * (array.ndim - 2), -array.shape[-2] % rows, -array.shape[-1] % columns)
    return jnp.pad(array, [(0, end) for end in ends])
