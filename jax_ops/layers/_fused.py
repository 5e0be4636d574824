"""From a stock layer's conventions to ours."""

from collections.abc import Callable, Iterable
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from jax_ops._src.core.checks import FLOATS

Norm = Callable[..., jax.Array]


def has_kernel(*dtypes: DTypeLike) -> bool:
    return all(jnp.dtype(dtype) in FLOATS for dtype in dtypes)


def is_static(epsilon: Any) -> bool:
    return not isinstance(epsilon, jax.core.Tracer)


def suits_flax(layer: Any, mask: Any, *dtypes: DTypeLike) -> bool:
    is_local = mask is None and layer.axis_name is None
    has_axes = bool(sorted_axes(layer.reduction_axes, 0))
    return is_local and has_axes and is_static(layer.epsilon) and has_kernel(*dtypes)


def sorted_axes(axes: int | Iterable[int], rank: int) -> tuple[int, ...]:
    listed = axes if isinstance(axes, Iterable) else [axes]
    return tuple(sorted({axis + rank if axis < 0 else axis for axis in listed}))


def as_flax(norm: Norm, layer: Any, x: jax.Array, *parameters: Any, dtype: DTypeLike) -> jax.Array:
    """Flax's parameters lie along its feature axes, which need not be the normalized ones."""
    features = sorted_axes(layer.feature_axes, x.ndim)
    shape = [size if axis in features else 1 for axis, size in enumerate(x.shape)]
    return norm(
        x.astype(dtype) if jnp.dtype(dtype) == jnp.float64 else x,
        *(None if parameter is None else parameter.reshape(shape) for parameter in parameters),
        epsilon=layer.epsilon,
        axis=sorted_axes(layer.reduction_axes, x.ndim),
        dtype=dtype,
    )
