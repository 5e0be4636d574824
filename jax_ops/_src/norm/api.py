"""The public norms."""

from collections.abc import Sequence
from typing import Any

from jax.typing import ArrayLike, DTypeLike

from jax_ops._src.core.naming import named
from jax_ops._src.norm.arguments import normalize


@named
def rms_norm(
    x: ArrayLike,
    weight: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    *,
    epsilon: float = 1e-6,
    axis: int | Sequence[int] = -1,
    weight_offset: float = 0.0,
    dtype: DTypeLike | None = None,
    quantize: DTypeLike | None = None,
    smooth: ArrayLike | None = None,
    return_stats: bool = False,
) -> Any:
    """Computes `y = x * rsqrt(mean(x²) + epsilon) * (weight + weight_offset) + bias`.

    Args:
      x: float16, bfloat16, float32 or float64, of any rank from 1.
      weight: floats of any type, with the shape of the normalized axes, or of `x`'s rank and
        broadcasting against it (one weight per example). One that broadcasts along a normalized
        axis is first expanded along it, unless that takes over 32 MiB: then plain JAX runs.
        Without one, nothing is scaled.
      bias: like `weight`.
      epsilon: added under the square root; a number known while tracing.
      axis: the axis to normalize, or a tuple of them. Neighbouring axes are read where they lie;
        XLA first transposes others together.
      weight_offset: a number known while tracing, added to `weight` in the accumulator's dtype. 1.0
        gives Gemma's form. It does nothing without a `weight`.
      dtype: of `y`; by default that of `x`.
      quantize: `jnp.int8`, `jnp.float8_e4m3fn`, `jnp.float8_e4m3fnuz` or `jnp.float8_e5m2`, to get
        `Quantized(values, scale)` in place of `y`. Differentiating such a call raises `TypeError`.
      smooth: like `weight`; multiplies `y` before it is quantized.
      return_stats: whether to return `Stats` too.

    Returns:
      `y`, or `(y, stats)`.

    Notes:
      - Sums are in float32, or in float64 when what is normalized is.
      - A gradient has its argument's dtype. NaN and infinity stay within their row.
      - Arrays may have more than 2^31 elements, but parameters may vary over fewer than 2^31 rows.

    Example:
      >>> jax_ops.rms_norm(jnp.array([2.0, -2.0]), jnp.array([1.0, 4.0]), epsilon=0).round(1)
      Array([ 1., -4.], dtype=float32)
      >>> x, gains = jnp.ones((2, 5, 8)), jnp.zeros((2, 1, 8))  # a gain per example
      >>> values, scale = jax_ops.rms_norm(x, gains, weight_offset=1.0, quantize=jnp.int8)
      >>> values.dtype.name, scale.shape
      ('int8', (2, 5, 1))
    """
    return normalize(
        {"x": x},
        {"weight": weight, "bias": bias, "smooth": smooth},
        center=False,
        epsilon=epsilon,
        axis=axis,
        weight_offset=weight_offset,
        dtype=dtype,
        quantize_to=quantize,
        return_stats=return_stats,
    )


@named
def layer_norm(
    x: ArrayLike,
    weight: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    *,
    epsilon: float = 1e-6,
    axis: int | Sequence[int] = -1,
    weight_offset: float = 0.0,
    dtype: DTypeLike | None = None,
    quantize: DTypeLike | None = None,
    smooth: ArrayLike | None = None,
    return_stats: bool = False,
) -> Any:
    """Computes `(x - mean(x)) * rsqrt(var(x) + epsilon) * (weight + weight_offset) + bias`.

    The arguments, results and limits are those of `rms_norm`.

    Example:
      >>> y, stats = jax_ops.layer_norm(jnp.array([1.0, 5.0]), return_stats=True)
      >>> y.round(3), stats.mean
      (Array([-1.,  1.], dtype=float32), Array([3.], dtype=float32))
      >>> images = jnp.ones((8, 3, 32, 32))
      >>> jax_ops.layer_norm(images, jnp.ones(3), axis=1).shape  # over the channels
      (8, 3, 32, 32)
    """
    return normalize(
        {"x": x},
        {"weight": weight, "bias": bias, "smooth": smooth},
        center=True,
        epsilon=epsilon,
        axis=axis,
        weight_offset=weight_offset,
        dtype=dtype,
        quantize_to=quantize,
        return_stats=return_stats,
    )


@named
def add_rms_norm(
    x: ArrayLike,
    residual: ArrayLike,
    weight: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    *,
    x_bias: ArrayLike | None = None,
    dropout_rate: float = 0.0,
    dropout_key: ArrayLike | None = None,
    epsilon: float = 1e-6,
    axis: int | Sequence[int] = -1,
    weight_offset: float = 0.0,
    dtype: DTypeLike | None = None,
    quantize: DTypeLike | None = None,
    smooth: ArrayLike | None = None,
    return_stats: bool = False,
) -> Any:
    """Computes `total = dropout(x + x_bias) + residual` and `y = rms_norm(total)` in one pass.

    The limits, and the arguments not listed here, are those of `rms_norm`.

    Args:
      residual: floats of any type, of `x`'s shape.
      x_bias: like `weight`; the bias of the layer that made `x`.
      dropout_rate: the share of `x + x_bias` to drop, known while tracing. The rest is scaled up to
        match.
      dropout_key: one random key, needed if the rate is above 0. The mask depends only on the key,
        `axis` and the position, whatever the sharding. It is not stored, but drawn again for the
        gradient. Under `vmap` and `shard_map`, split the key as for `jax.random`.

    Returns:
      `(y, total)`, or `(y, total, stats)`. `total` is rounded once, to the promoted dtype of `x`
      and `residual`, and `y` is the norm of that rounded value. `y` has `dtype`, or else that of
      `x`, so a bfloat16 model can keep a float32 residual stream.

    Example:
      >>> y, total = jax_ops.add_rms_norm(jnp.ones((2, 8), jnp.bfloat16), jnp.ones((2, 8)))
      >>> y.dtype.name, total.dtype.name
      ('bfloat16', 'float32')
      >>> y, total = jax_ops.add_rms_norm(y, total, dropout_rate=0.1, dropout_key=jax.random.key(0))
    """
    return normalize(
        {"x": x, "residual": residual},
        {"weight": weight, "bias": bias, "x_bias": x_bias, "smooth": smooth},
        dropout_rate=dropout_rate,
        dropout_key=dropout_key,
        center=False,
        epsilon=epsilon,
        axis=axis,
        weight_offset=weight_offset,
        dtype=dtype,
        quantize_to=quantize,
        return_stats=return_stats,
    )


@named
def add_layer_norm(
    x: ArrayLike,
    residual: ArrayLike,
    weight: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    *,
    x_bias: ArrayLike | None = None,
    dropout_rate: float = 0.0,
    dropout_key: ArrayLike | None = None,
    epsilon: float = 1e-6,
    axis: int | Sequence[int] = -1,
    weight_offset: float = 0.0,
    dtype: DTypeLike | None = None,
    quantize: DTypeLike | None = None,
    smooth: ArrayLike | None = None,
    return_stats: bool = False,
) -> Any:
    """Computes `total = dropout(x + x_bias) + residual` and `y = layer_norm(total)` in one pass.

    The arguments, results and limits are those of `add_rms_norm`.

    Example:
      >>> y, total = jax_ops.add_layer_norm(jnp.array([1.0, 2.0]), jnp.array([0.0, 3.0]))
      >>> y.round(3), total
      (Array([-1.,  1.], dtype=float32), Array([1., 5.], dtype=float32))
    """
    return normalize(
        {"x": x, "residual": residual},
        {"weight": weight, "bias": bias, "x_bias": x_bias, "smooth": smooth},
        dropout_rate=dropout_rate,
        dropout_key=dropout_key,
        center=True,
        epsilon=epsilon,
        axis=axis,
        weight_offset=weight_offset,
        dtype=dtype,
        quantize_to=quantize,
        return_stats=return_stats,
    )
