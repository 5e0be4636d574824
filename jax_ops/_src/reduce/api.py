"""The public reductions and softmaxes."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jax_ops._src.core import checks, layout, reductions, twin
from jax_ops._src.core.naming import named
from jax_ops._src.core.signature import Arrays
from jax_ops._src.reduce import primitives, softmaxes
from jax_ops._src.reduce.reference import ReduceOptions

Axis = int | Sequence[int] | None


@named
def reduce(
    x: ArrayLike,
    op: str | Sequence[str],
    axis: Axis,
    *,
    where: ArrayLike | None = None,
    keepdims: bool = False,
) -> Any:
    """One reduction of `x`, or several from one read of it.

    Args:
      x: float16, bfloat16, float32 or float64.
      op: `"sum"`, `"mean"`, `"sum_squares"`, `"mean_squares"`, `"prod"`, `"max"`, `"min"`,
        `"abs_max"`, `"argmax"`, `"argmin"`, `"var"` or `"logsumexp"`; or a tuple of them.
      axis: an int, a tuple, or `None` for all. `"argmax"` and `"argmin"` take one axis or `None`.
      where: booleans that broadcast against `x`. Entries that are False count for nothing. With
        none left, a result is the reduction's identity: `-inf` for `"max"`, NaN for a mean, and
        index 0.
      keepdims: whether the reduced axes stay, with size 1.

    Returns:
      The result, or a tuple for a tuple of names. Unlike `jnp`'s, it is float32 (float64 for
      float64, int32 for indices).

    Notes:
      - Unlike in `jnp`, the first among equal extremes takes the whole gradient of `"max"`, `"min"`
        or `"abs_max"`. With a mask, that is the first kept entry among equals.
      - For float32 and float64, the gradient of `"var"` sums the deviations from the mean, as
        `jnp.var`'s does. That keeps it accurate about a large mean, and may read `x` once more.
      - An index, or the gradient of an extreme, needs fewer than 2^31 reduced elements.

    Example:
      >>> jax_ops.reduce(jnp.array([[1.0, 5.0], [4.0, 2.0]]), ("mean", "argmax"), 1)
      (Array([3., 3.], dtype=float32), Array([1, 0], dtype=int32))
    """
    names = reductions.public_names(op)
    arrays, axes = _checked(x, where, axis)
    shape = arrays["x"].shape
    for name in names:
        if name in reductions.INDICES and axis is not None and len(axes) != 1:
            raise ValueError(f"op is {name!r} and axis is {axis}; pass one axis, or None for all")
        if name in (*reductions.INDEX_OF, *reductions.INDICES) and any(shape[a] == 0 for a in axes):
            raise ValueError(
                f"op is {name!r}, but x has shape {shape} and axis is {axis}; "
                "pass something to reduce"
            )
    function = twin.chosen(primitives.forward)
    found = _reduce(
        arrays, function, tuple(dict.fromkeys(names)), axes, checks.flag("keepdims", keepdims)
    )
    return found[names[0]] if isinstance(op, str) else tuple(found[name] for name in names)


@named
def softmax(x: ArrayLike, axis: Axis = -1, *, where: ArrayLike | None = None) -> jax.Array:
    """`jax.nn.softmax` in one pass.

    Args:
      x: float16, bfloat16, float32 or float64.
      axis: an int, a tuple, or `None` for all.
      where: booleans that broadcast against `x`. Entries that are False count for nothing, and are
        0 in the result.

    Returns:
      An array of `x`'s dtype, worked out in float32 (float64 for float64).

    Example:
      >>> jax_ops.softmax(jnp.zeros(3), where=jnp.array([True, False, True]))
      Array([0.5, 0. , 0.5], dtype=float32)
    """
    function = twin.chosen(softmaxes.forward)
    return _softmax(*_checked(x, where, axis), function, False)


@named
def log_softmax(x: ArrayLike, axis: Axis = -1, *, where: ArrayLike | None = None) -> jax.Array:
    """`jax.nn.log_softmax` in one pass.

    The arguments and dtypes are those of `softmax`. Entries that `where` leaves out are `-inf`.

    Example:
      >>> jax_ops.log_softmax(jnp.zeros(2)).round(3)
      Array([-0.693, -0.693], dtype=float32)
    """
    function = twin.chosen(softmaxes.forward)
    return _softmax(*_checked(x, where, axis), function, True)


def _checked(x: Any, where: Any, axis: Any) -> tuple[Arrays, tuple[int, ...]]:
    arrays = {"x": checks.array("x", x)}
    checks.require_floats("x", arrays["x"])
    shape = arrays["x"].shape
    if where is not None:
        arrays["where"] = checks.mask("where", where, shape, "x")
    axes = tuple(range(len(shape))) if axis is None else checks.axes("axis", axis, len(shape))
    return arrays, axes


def _with_rank_of_x(arrays: Arrays) -> Arrays:
    return {
        n: jnp.expand_dims(a, tuple(range(arrays["x"].ndim - a.ndim))) for n, a in arrays.items()
    }


@functools.partial(jax.jit, static_argnums=(1, 2, 3, 4), inline=True)
def _reduce(
    arrays: Arrays,
    function: Callable[..., Arrays],
    names: tuple[str, ...],
    axes: tuple[int, ...],
    keepdims: bool,
) -> Arrays:
    arrays = _with_rank_of_x(arrays)
    if not axes:
        arrays = {name: array[..., None] for name, array in arrays.items()}
    rank = arrays["x"].ndim
    places = tuple(axis - rank for axis in axes) or (-1,)
    count = math.prod(arrays["x"].shape[place] for place in places)
    if isinstance(count, int) and count >= 2**31 and not {*names}.isdisjoint(reductions.INDICES):
        raise ValueError(
            f"an index among {count} elements does not fit int32; pass fewer than 2^31"
        )
    last = range(-len(places), 0)
    operands = {name: jnp.moveaxis(array, places, last) for name, array in arrays.items()}
    options = ReduceOptions(places, checks.accumulator(arrays["x"].dtype))
    found = function(operands, names, options)
    return {n: jnp.expand_dims(found[n], axes) if keepdims else found[n] for n in names}


@functools.partial(jax.jit, static_argnums=(1, 2, 3), inline=True)
def _softmax(
    arrays: Arrays, axes: tuple[int, ...], function: Callable[..., Arrays], is_log: bool
) -> jax.Array:
    x = arrays["x"]
    rows = layout.Rows(x.shape, axes)
    options = softmaxes.SoftmaxOptions(is_log, rows.trailing, x.dtype)
    arrays = _with_rank_of_x(arrays)
    if not rows.trailing and any(map(rows.is_costly_to_gather, arrays.values())):
        function = softmaxes.forward.plain
    operands = {name: rows.gather(array) for name, array in arrays.items()}
    return rows.scatter(function(operands, ["y"], options)["y"])
