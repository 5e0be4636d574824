"""Offsets as users write them, and arithmetic on them that stops at the limits of their type."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_ops._src.core import checks
from jax_ops._src.core.checks import DType


def _saturated(name: str, value: Any, dtype: DType) -> Any:
    limits = np.iinfo(dtype)
    if isinstance(value, tuple | list):
        parts = [_saturated(name, part, dtype) for part in value]
        if len({part.shape for part in parts}) > 1:
            raise ValueError(
                f"{name} has parts of shapes {[part.shape for part in parts]}; "
                "pass one array (..., rank), for example with jnp.stack(parts, -1)"
            )
        return jnp.stack(parts) if parts else np.zeros(0, dtype)
    if isinstance(value, int) and not isinstance(value, bool):
        return np.array(min(max(value, limits.min), limits.max), dtype)
    array = value if isinstance(value, np.ndarray | np.generic) else checks.array(name, value)
    if not jnp.issubdtype(array.dtype, jnp.integer):
        raise TypeError(
            f"{name} has dtype {array.dtype}; pass integers, for example {name}.astype(int)"
        )
    own = jnp.iinfo(array.dtype)
    if own.max > limits.max:
        bounds: list[Any] = [array.dtype.type(n) for n in (max(own.min, limits.min), limits.max)]
        array = array.clip(*bounds)
    return array.astype(dtype)


def dtype_for(value: Any, shape: tuple[int, ...]) -> DType:
    """int32, unless JAX has int64 and the offsets or the array may need it."""

    def is_wide(leaf: Any) -> bool:
        if isinstance(leaf, int):
            return abs(leaf) >= 2**31 - 1
        return (
            hasattr(leaf, "dtype")
            and leaf.dtype in (np.int64, np.uint64, np.uint32)
            and not getattr(leaf, "weak_type", False)
        )

    needs_wide = any(
        map(is_wide, jax.tree.leaves(value) + [n for n in shape if isinstance(n, int)])
    )
    return np.dtype(jax.dtypes.canonicalize_dtype(np.int64 if needs_wide else np.int32))


def checked(name: str, value: Any, rank: int, dtype: DType) -> jax.Array:
    """Of shape (..., rank)."""
    array = jnp.asarray(_saturated(name, value, dtype))
    if array.ndim and array.shape[-1] != rank:
        many = f", such as {name}[..., None]" if rank == 1 else ""
        raise ValueError(
            f"{name} has shape {array.shape}, but the block has {rank} axes; "
            f"pass one number, {rank} of them, or an array (..., {rank}){many}"
        )
    return array if array.ndim else jnp.broadcast_to(array, (rank,))


@jax.jit
def add(offsets: jax.Array, deltas: jax.Array) -> jax.Array:
    """A limit stands for any number beyond it, so no sum brings it back."""
    offsets, deltas = jnp.broadcast_arrays(offsets, deltas)
    limits = np.iinfo(offsets.dtype)
    total = deltas + offsets.clip(
        limits.min - jnp.minimum(deltas, 0), limits.max - jnp.maximum(deltas, 0)
    )
    for term in (deltas, offsets):
        total = jnp.where((term == limits.min) | (term == limits.max), term, total)
    return total
