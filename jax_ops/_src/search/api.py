"""The public searches."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jax_ops._src.core import checks, sharding, twin
from jax_ops._src.core.naming import named
from jax_ops._src.core.numerics import nan_where
from jax_ops._src.core.signature import Arrays
from jax_ops._src.matmul.arguments import prepare, require_indexable
from jax_ops._src.matmul.reference import ProductOptions
from jax_ops._src.search import primitives
from jax_ops._src.search.reference import TopOptions

_RESULTS = ("values", "indices")


@named
def matmul_top_k(
    a: ArrayLike,
    b: ArrayLike,
    k: int,
    *,
    largest: bool = True,
    scale: ArrayLike = 1.0,
    bias: ArrayLike | None = None,
    activation: str = "identity",
    residual: ArrayLike | None = None,
    where: ArrayLike | None = None,
    exclude_diagonal: bool = False,
    transpose_a: bool = False,
    transpose_b: bool = False,
    precision: jax.lax.PrecisionLike = None,
) -> tuple[jax.Array, jax.Array]:
    """`jax.lax.top_k` of each row of `matmul_reduce`'s `E`, without storing it.

    The limits, and the arguments not listed here, are those of `matmul_reduce`.

    Args:
      k: from 0 to N. On a GPU the kernel takes up to 128, or up to N/16 if that is more, and at
        most 4096. A larger `k` goes to XLA's sort, in chunks of rows.
      largest: False gives the smallest.

    Returns:
      `(values, indices)`, each `(..., M, k)`, best first, with the lower index first among equals.
      Values are float32 (float64 for float64) and differentiable.

    Notes:
      - NaN ranks before any number, even with `largest=False`.
      - A place that the masks leave unfilled has index N and the value `-inf`, or `inf` with
        `largest=False`.
      - Integer products are summed exactly but ranked in float32, so scores above 2^24 can tie.

    Example:
      >>> jax_ops.matmul_top_k(jnp.ones((1, 1)), jnp.array([[1.0, 7.0, 3.0, 7.0]]), 3)
      (Array([[7., 7., 3.]], dtype=float32), Array([[1, 3, 2]], dtype=int32))
    """
    call = prepare(
        {"a": a, "b": b, "bias": bias, "residual": residual, "where": where},
        scale=scale,
        activation=activation,
        exclude_diagonal=exclude_diagonal,
        transpose_a=transpose_a,
        transpose_b=transpose_b,
        precision=precision,
    )
    count = checks.count("k", k, call.shape[-1], f"the product has shape {call.shape}")
    options = TopOptions(call.options, count, checks.flag("largest", largest))
    found = call.run(primitives.forward, _RESULTS, options)
    return found["values"], found["indices"]


@named
def nearest_neighbors(
    queries: ArrayLike,
    points: ArrayLike,
    k: int = 1,
    *,
    metric: str = "euclidean",
    where: ArrayLike | None = None,
    exclude_self: bool = False,
) -> tuple[jax.Array, jax.Array]:
    """The `k` points nearest to each query, exactly, with no index and no matrix of distances.

    Args:
      queries: `(..., M, D)`.
      points: `(..., N, D)`. Batch axes broadcast.
      k: how many, as for `matmul_top_k`.
      metric: `"euclidean"`, `"sqeuclidean"`, or `"cosine"` for one minus the cosine of the angle.
      where: booleans `(..., N)`. Points that are False are left out.
      exclude_self: whether to leave out point `i` for query `i`.

    Returns:
      `(distances, indices)`, each `(..., M, k)`, nearest first, with the lower index first among
      equals. Distances are float32 (float64 for float64) and differentiable.

    Notes:
      - A NaN distance, such as a zero vector's cosine, ranks last.
      - A place that the masks leave unfilled has index N and the distance `inf`.
      - Squared distances must be within float32's range (float64's for float64). A distance that is
        not finite has no gradient.
      - Integer coordinates are converted to floats. Without `jax_enable_x64`, int32 ones raise
        `TypeError` if they are traced or above 2^24 in magnitude, since float32 could round them.
      - On a GPU, a large search in more than 16 dimensions rescans its doubtful queries in a
        `while_loop`, whose condition makes the host wait for the device.

    Example:
      >>> points = jnp.array([[0.0, 0.0], [3.0, 4.0], [0.0, 1.0]])
      >>> jax_ops.nearest_neighbors(points[:1], points, 2, exclude_self=True)
      (Array([[1., 5.]], dtype=float32), Array([[2, 1]], dtype=int32))
    """
    arrays = {"a": _coordinates("queries", queries), "b": _coordinates("points", points)}
    shape = _distances_shape(arrays["a"].shape, arrays["b"].shape)
    if where is not None:
        arrays["where"] = checks.mask("where", where, (*shape[:-2], shape[-1]), "the points")
    dtype = checks.promote(arrays["a"].dtype, arrays["b"].dtype)
    product = ProductOptions(
        axis=-1,
        a_axes="mk",
        b_axes="nk",
        activation="identity",
        exclude_diagonal=checks.flag("exclude_self", exclude_self),
        exact=True,
        wide=checks.accumulator(dtype),
        product_dtype=dtype,
        differences=True,
    )
    return _nearest(
        arrays,
        twin.chosen(primitives.forward),
        TopOptions(product, checks.count("k", k, shape[-1], f"there are {shape[-1]} points"), True),
        checks.choice("metric", metric, ("euclidean", "sqeuclidean", "cosine")),
    )


def _coordinates(name: str, value: Any) -> jax.Array:
    array = checks.array(name, value)
    if jnp.issubdtype(array.dtype, jnp.integer):
        dtype = jax.dtypes.canonicalize_dtype(
            np.float64 if array.dtype.itemsize >= 4 else np.float32
        )
        may_round = array.dtype.itemsize >= 4 and dtype != np.float64
        if may_round and (
            isinstance(array, jax.core.Tracer) or (np.abs(np.asarray(value, float)) > 2**24).any()
        ):
            raise TypeError(
                f"{name} has dtype {array.dtype}, which float32 may not hold; pass "
                f"{name}.astype(jnp.float32) if it does, or else enable jax_enable_x64"
            )
        array = array.astype(dtype)
    checks.require_floats(name, array)
    if array.ndim < 2:
        raise ValueError(
            f"{name} has shape {array.shape}; pass one row for each, such as {name}[None] "
            f"for a single one or {name}[:, None] for one dimension"
        )
    return array


def _distances_shape(queries: tuple[int, ...], points: tuple[int, ...]) -> tuple[int, ...]:
    shapes = f"queries has shape {queries} and points has shape {points}"
    if queries[-1] != points[-1]:
        raise ValueError(f"{shapes}; pass them as (..., M, D) and (..., N, D), with the same D")
    try:
        shape = (*jnp.broadcast_shapes(queries[:-2], points[:-2]), queries[-2], points[-2])
    except ValueError:
        raise ValueError(f"{shapes}; pass batch axes that are equal or 1") from None
    require_indexable(shape)
    return shape


def _directions(vectors: jax.Array) -> jax.Array:
    """Unit vectors. One that has no direction becomes NaN, and gets no gradient."""
    size = jax.lax.stop_gradient(jnp.abs(vectors).max(-1, keepdims=True, initial=0))
    has_one = (size > 0) & jnp.isfinite(vectors).all(-1, keepdims=True)
    # A product with a reciprocal that cannot underflow: XLA would merge a division with the next.
    tiny = jnp.finfo(vectors.dtype).tiny
    scaled = jnp.where(has_one, vectors * (1 / size.clip(tiny, 0.5 / tiny)), 1)
    return nan_where(~has_one, scaled / jnp.sqrt(jnp.square(scaled).sum(-1))[..., None])


@functools.partial(jax.jit, static_argnums=(1, 2, 3), inline=True)
def _nearest(
    arrays: Arrays, function: Callable[..., Arrays], options: TopOptions, metric: str
) -> tuple[jax.Array, jax.Array]:
    rank, product = max(arrays["a"].ndim, arrays["b"].ndim), options.product

    def canonical(name: str, array: jax.Array) -> jax.Array:
        if name == "where":
            array = jnp.atleast_1d(array)[..., None, :]
        elif metric == "cosine":  # 1 - cos is half the squared distance between the directions.
            array = _directions(sharding.without_reduced(array).astype(product.wide))
        else:
            array = array.astype(product.product_dtype)
        return jnp.expand_dims(array, tuple(range(rank - array.ndim)))

    found = function({name: canonical(name, a) for name, a in arrays.items()}, _RESULTS, options)
    squares = jnp.abs(found["values"])
    squares = jnp.where(jnp.isfinite(squares), squares, jax.lax.stop_gradient(squares))
    if metric == "cosine":  # Two roundings of one direction can differ by this much.
        noise = (
            jnp.asarray(64 + arrays["a"].shape[-1], product.wide) * jnp.finfo(product.wide).eps ** 2
        )
        return jnp.where(squares < noise, 0, squares / 2), found["indices"]
    if metric == "sqeuclidean":
        return squares, found["indices"]
    is_zero = squares == 0  # The root has no slope there.
    return jnp.where(is_zero, 0, jnp.sqrt(jnp.where(is_zero, 1, squares))), found["indices"]
