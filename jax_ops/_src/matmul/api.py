"""The public products."""

from collections.abc import Sequence
from typing import Any

import jax
from jax.typing import ArrayLike

from jax_ops._src.core import checks, reductions
from jax_ops._src.matmul.arguments import prepare


def matmul_reduce(
    a: ArrayLike,
    b: ArrayLike,
    op: str | Sequence[str],
    *,
    axis: int = -1,
    scale: ArrayLike = 1.0,
    bias: ArrayLike | None = None,
    activation: str = "identity",
    residual: ArrayLike | None = None,
    where: ArrayLike | None = None,
    exclude_diagonal: bool = False,
    transpose_a: bool = False,
    transpose_b: bool = False,
    precision: jax.lax.PrecisionLike = None,
    return_product: bool = False,
) -> Any:
    """Reduces `E = activation(scale * (a @ b) + bias) + residual` without storing it.

    Args:
      a: `(..., M, K)`, of floats, int8 or int4. Integers are summed exactly in int32.
      b: `(..., K, N)`. Batch axes broadcast as in `jnp.matmul`.
      op: "sum", "mean", "sum_squares", "mean_squares", "prod", "max", "min", "abs_max", "argmax",
        "argmin", "var" or "logsumexp"; or a tuple of them, from one pass.
      axis: -1 to reduce each row of `E`, or -2 for each column.
      scale: a number, which may be traced.
      bias: floats that broadcast against `E`.
      activation: the name of a unary function, such as "relu", "gelu" or "tanh".
      residual: floats that broadcast against `E`.
      where: booleans that broadcast against `E`. Entries that are False count for nothing.
      exclude_diagonal: whether to leave out `E[i, i]`.
      transpose_a: whether `a` is `(..., K, M)`.
      transpose_b: whether `b` is `(..., N, K)`.
      precision: as for `jnp.matmul`.
      return_product: whether to return `E` too, in the operands' dtype.

    Returns:
      The result, in float32 (float64 for float64, int32 for indices), or a tuple of them; with
      `return_product`, `(result, E)`. Among equal extremes, the first takes the whole gradient.

    Example:
      >>> a, b = jnp.array([[1.0, 2.0]]), jnp.array([[1.0, 0.0, -1.0], [0.0, 3.0, 1.0]])
      >>> jax_ops.matmul_reduce(a, b, ("max", "argmax"))
      (Array([6.], dtype=float32), Array([1], dtype=int32))
    """
    names = reductions.public_names(op)
    extra = ("product",) if checks.flag("return_product", return_product) else ()
    values = prepare(
        {"a": a, "b": b, "bias": bias, "residual": residual, "where": where},
        axis=axis,
        scale=scale,
        activation=activation,
        exclude_diagonal=exclude_diagonal,
        transpose_a=transpose_a,
        transpose_b=transpose_b,
        precision=precision,
    ).reduce(names + extra)
    result = values[names[0]] if isinstance(op, str) else tuple(values[name] for name in names)
    return (result, values["product"]) if extra else result


def matmul_softmax(
    a: ArrayLike,
    b: ArrayLike,
    *,
    scale: ArrayLike = 1.0,
    bias: ArrayLike | None = None,
    activation: str = "identity",
    residual: ArrayLike | None = None,
    where: ArrayLike | None = None,
    exclude_diagonal: bool = False,
    transpose_a: bool = False,
    transpose_b: bool = False,
    precision: jax.lax.PrecisionLike = None,
) -> jax.Array:
    """The softmax of each row of `matmul_reduce`'s `E`, in the operands' dtype.

    The arguments are those of `matmul_reduce`. Entries that are left out are 0.

    Example:
      >>> jax_ops.matmul_softmax(jnp.ones((1, 2)), jnp.ones((2, 3)), exclude_diagonal=True)
      Array([[0. , 0.5, 0.5]], dtype=float32)
    """
    return prepare(
        {"a": a, "b": b, "bias": bias, "residual": residual, "where": where},
        scale=scale,
        activation=activation,
        exclude_diagonal=exclude_diagonal,
        transpose_a=transpose_a,
        transpose_b=transpose_b,
        precision=precision,
    ).normalize(epsilon=None)


def matmul_layer_norm(
    a: ArrayLike,
    b: ArrayLike,
    norm_weight: ArrayLike | None = None,
    norm_bias: ArrayLike | None = None,
    *,
    epsilon: float = 1e-6,
    scale: ArrayLike = 1.0,
    bias: ArrayLike | None = None,
    activation: str = "identity",
    residual: ArrayLike | None = None,
    transpose_a: bool = False,
    transpose_b: bool = False,
    precision: jax.lax.PrecisionLike = None,
) -> jax.Array:
    """The layer norm of each row of `matmul_reduce`'s `E`, in the operands' dtype.

    `norm_weight`, `norm_bias` and `epsilon` are `layer_norm`'s `weight`, `bias` and `epsilon`. The
    other arguments are those of `matmul_reduce`.

    Example:
      >>> jax_ops.matmul_layer_norm(jnp.ones((1, 1)), jnp.array([[1.0, 5.0]])).round(3)
      Array([[-1.,  1.]], dtype=float32)
    """
    parameters = {"norm_weight": norm_weight, "norm_bias": norm_bias}
    return prepare(
        {"a": a, "b": b, "bias": bias, "residual": residual, **parameters},
        scale=scale,
        activation=activation,
        transpose_a=transpose_a,
        transpose_b=transpose_b,
        precision=precision,
    ).normalize(checks.number("epsilon", epsilon, minimum=0))
