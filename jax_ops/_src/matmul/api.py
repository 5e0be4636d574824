"""The public products."""

from collections.abc import Sequence
from typing import Any

import jax
from jax.typing import ArrayLike

from jax_ops._src.core import checks, reductions
from jax_ops._src.core.naming import named
from jax_ops._src.matmul.arguments import prepare


@named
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

    `E` is `(..., M, N)`, and neither the value nor the gradient holds it.

    Args:
      a: `(..., M, K)`, of floats, int8 or int4. Integers are summed exactly in int32, so K is at
        most 131071 for int8, and 16 times that for each operand that is int4.
      b: `(..., K, N)`, likewise. Batch axes broadcast as in `jnp.matmul`.
      op: a name that `reduce` takes, or a tuple of them, from one pass.
      axis: -1 to reduce each row of `E`, or -2 for each column.
      scale: one number, which may be traced and has a gradient.
      bias: floats that broadcast against `E`, without being expanded.
      activation: a name that `elementwise` takes for `unary`, such as `"relu"` or `"gelu"`.
      residual: like `bias`.
      where: booleans that broadcast against `E`, without being expanded. Entries that are False
        count for nothing. A row with none left gives the identity, as in `reduce`.
      exclude_diagonal: whether to leave out `E[i, i]`, as `where` would.
      transpose_a: whether `a` is `(..., K, M)`.
      transpose_b: whether `b` is `(..., N, K)`.
      precision: as for `jnp.matmul`, `jax.default_matmul_precision` included: NVIDIA GPUs multiply
        float32 as TF32 unless it is `"highest"`.
      return_product: whether to return `E` too, in the operands' dtype (float32 for integers). With
        `where` or `exclude_diagonal` that takes two products, since the reduction overwrites what
        it leaves out.

    Returns:
      The result, or a tuple for a tuple of names; with `return_product`, `(result, E)`. Unlike
      `jnp`'s, a result is float32 (float64 for float64, int32 for indices).

    Notes:
      - Unlike in `jnp`, the first among equal extremes takes the whole gradient of `"max"`, `"min"`
        or `"abs_max"`. With a mask, that is the first kept entry among equals.
      - The gradient of those three reads only the chosen rows and columns. An infinity in `a` or
        `b` therefore leaves 0 in the others, where plain JAX has NaN from 0 * inf.
      - Unless the operands have 16 bits, the gradient of `"var"` takes one more product, which
        keeps it accurate about a large mean.
      - M and N are below 2^31 - 1024.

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


@named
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
    """The softmax of each row of `matmul_reduce`'s `E`.

    The arguments and limits are those of `matmul_reduce`.

    Returns:
      `(..., M, N)`, in the operands' dtype (float32 for integers). Entries that are left out are 0.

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


@named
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
    """The layer norm of each row of `matmul_reduce`'s `E`.

    The limits, and the arguments not listed here, are those of `matmul_reduce`. It takes no masks.

    Args:
      norm_weight: multiplies the normalized rows. It broadcasts against `E` without being expanded.
      norm_bias: like `norm_weight`, and added after it.
      epsilon: as for `layer_norm`.

    Returns:
      `(..., M, N)`, in the operands' dtype (float32 for integers).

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
