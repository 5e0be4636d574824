"""The public loss."""

from typing import Any

import jax
from jax.typing import ArrayLike, DTypeLike

from jax_ops._src.core import checks, twin
from jax_ops._src.core.naming import named
from jax_ops._src.core.precision import multiplied_as
from jax_ops._src.loss import arguments, primitives
from jax_ops._src.loss.reference import LossOptions
from jax_ops._src.matmul.reference import ProductOptions


@named
def linear_cross_entropy(
    x: ArrayLike,
    weight: ArrayLike,
    labels: ArrayLike,
    *,
    reduction: str,
    bias: ArrayLike | None = None,
    transpose_weight: bool = False,
    ignore_index: int | None = -100,
    token_weights: ArrayLike | None = None,
    label_smoothing: float = 0.0,
    z_loss: float = 0.0,
    scale: ArrayLike = 1.0,
    softcap: ArrayLike | None = None,
    temperature: ArrayLike = 1.0,
    vocab_size: int | None = None,
    compute_dtype: DTypeLike | None = None,
    precision: jax.lax.PrecisionLike = None,
    low_memory: bool = False,
    return_stats: bool = False,
) -> Any:
    """The softmax cross-entropy of `cap(scale * (x @ weight) + bias) / temperature`.

    The value stores none of those logits, and the gradient one chunk at a time, or all of them if
    they are smaller than the float32 gradients.

    Args:
      x: floats `(..., D)`.
      weight: floats `(D, V)`.
      labels: integers `(...)`. One outside the vocabulary gives NaN, unless it is ignored or its
        weight is 0.
      reduction: required: `"none"`, `"sum"` or `"mean"`. The mean divides by the summed weights of
        the tokens that count, and is 0 if there are none.
      bias: floats `(V,)`.
      transpose_weight: whether `weight` is `(V, D)`, as a tied embedding table is.
      ignore_index: the label of tokens that do not count. They add exactly 0 to the loss and to
        every gradient, even if their `x` is NaN. `None` ignores nothing.
      token_weights: broadcast against `labels`, and multiply each token's loss.
      label_smoothing: the share of each target that is spread evenly over the vocabulary.
      z_loss: adds `z_loss * logsumexp²` to each token's loss.
      scale: a number, which may be traced.
      softcap: a number `c` above 0, which may be traced. It makes `cap(z) = c * tanh(z / c)`.
      temperature: a number above 0, which may be traced.
      vocab_size: columns from this one on are padding, and take no part.
      compute_dtype: what both operands are rounded to for the products.
      precision: as for `jnp.matmul`.
      low_memory: whether the gradient takes a fourth product, rather than a float32 copy of the
        weight and a gigabyte. Without it, what is saved for the backward pass is the smaller of
        the float32 gradients and an array like the logits. With it, that is a few numbers a token.
      return_stats: whether to return `TokenStats` too.

    Returns:
      The loss in float32 (float64 for float64); with `return_stats`, `(loss, stats)`.

    Example:
      >>> x, weight = jnp.ones((2, 3)), jnp.zeros((3, 4))
      >>> jax_ops.linear_cross_entropy(x, weight, jnp.array([1, -100]), reduction="none").round(3)
      Array([1.386, 0.   ], dtype=float32)
      >>> embedding, labels = jnp.eye(4), jnp.array([0, 3])
      >>> loss, stats = jax_ops.linear_cross_entropy(
      ...     embedding[:2], embedding, labels, reduction="mean", transpose_weight=True,
      ...     z_loss=1e-4, return_stats=True,
      ... )
      >>> (stats.argmax == labels).mean()  # the accuracy
      Array(0.5, dtype=float32)
    """
    optional = {"bias": bias, "token_weights": token_weights}
    given = {"x": x, "weight": weight, "labels": checks.unwrapped(labels)}
    given |= {name: value for name, value in optional.items() if value is not None}
    arrays = {name: checks.array(name, value) for name, value in given.items()}
    b_axes = "nk" if checks.flag("transpose_weight", transpose_weight) else "kn"
    arguments.check_arrays(arrays, b_axes)
    arrays |= arguments.scalars(scale=scale, softcap=softcap, temperature=temperature)

    dtype = checks.promote(arrays["x"].dtype, arrays["weight"].dtype)
    dtype = dtype if compute_dtype is None else checks.float_dtype("compute_dtype", compute_dtype)
    factors, exact = multiplied_as(dtype, precision)
    product = ProductOptions(
        axis=-1,
        a_axes="mk",
        b_axes=b_axes,
        activation="identity" if softcap is None else "tanh",
        exclude_diagonal=False,
        exact=exact,
        wide=checks.accumulator(factors),
        product_dtype=factors,
    )
    options = LossOptions(
        product,
        token_axes=max(arrays["labels"].ndim, 1),
        vocab_size=arguments.checked_vocab_size(
            vocab_size, arrays["weight"].shape[b_axes.index("n")]
        ),
        label_smoothing=checks.number("label_smoothing", label_smoothing, minimum=0, maximum=1),
        z_loss=checks.number("z_loss", z_loss, minimum=0),
        ignore_index=None if ignore_index is None else checks.integer("ignore_index", ignore_index),
    )
    request = arguments.Request(
        options,
        checks.choice("reduction", reduction, ("none", "sum", "mean")),
        checks.flag("low_memory", low_memory),
        checks.flag("return_stats", return_stats),
    )
    function = twin.chosen(primitives.forward)
    return arguments.cross_entropy(arrays, function, request)
