"""The public elementwise operations."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from jax_ops._src.core import checks
from jax_ops._src.core.naming import named
from jax_ops._src.elementwise.arguments import compute
from jax_ops._src.elementwise.spec import Modes, parse


@named
def permute(
    x: ArrayLike,
    order: str | Sequence[int] | None,
    *,
    scale: ArrayLike = 1.0,
    unary: str = "identity",
    dtype: DTypeLike | None = None,
) -> jax.Array:
    """`scale * unary(x)` with its axes in another order, at the speed of a copy for any rank.

    Args:
      x: of any dtype. With no option it is moved bit for bit, random keys included.
      order: a spec such as `"nchw->nhwc"`, or axes as for `jnp.transpose`.
      scale: like one of `elementwise`'s `scales`.
      unary: one name, as for `elementwise`.
      dtype: of the result, as for `elementwise`.

    Example:
      >>> jax_ops.permute(jnp.zeros((8, 3, 32, 16)), "nchw->nhwc").shape
      (8, 32, 16, 3)
    """
    x = checks.array("x", x)
    modes = parse(order, [x.shape])[0] if isinstance(order, str) else _places(order, x.ndim)
    is_plain = isinstance(scale, int | float) and (scale, unary, dtype) == (1, "identity", None)
    if is_plain and jnp.issubdtype(x.dtype, jax.dtypes.prng_key):
        data = jax.random.key_data(x)
        moved = compute([data], [(*modes, *range(x.ndim, data.ndim))], 1, unary, "add", None)
        return jax.random.wrap_key_data(moved, impl=jax.random.key_impl(x))
    return compute([x], [modes], [scale], [unary], "add", dtype)


@named
def elementwise(
    spec: str,
    *operands: ArrayLike,
    scales: ArrayLike | Sequence[ArrayLike] = 1.0,
    unary: str | Sequence[str] = "identity",
    combine: str | Sequence[str] = "add",
    dtype: DTypeLike | None = None,
) -> jax.Array:
    """`q(p(α·f(A), β·g(B)), γ·h(C))` in one pass, with each operand read in its own layout.

    Args:
      spec: as for `einsum`, with `->` and perhaps `...`, such as `"cba,cab,abc->abc"`. A mode that
        an operand lacks, or has with extent 1, broadcasts. Nothing is summed, so the result has
        every mode, and no mode repeats within an operand.
      operands: one to three arrays, of any dtypes.
      scales: `(α, β, γ)`, or one for all. They may be traced, and have gradients. A scale of 0
        makes its term 0 even where the operand is NaN.
      unary: the names of `(f, g, h)`, or one for all, from: identity, sqrt, relu, conj, reciprocal,
        sigmoid, tanh, exp, log, abs, neg, sin, cos, tan, sinh, cosh, asin, acos, atan, asinh,
        acosh, atanh, ceil, floor, square, gelu (the tanh form), silu and softplus.
      combine: the names of `(p, q)`, or one for both: `"add"`, `"mul"`, `"max"` or `"min"`.
      dtype: of the result; by default the operands' promoted one, or a float if a scale or function
        needs it.

    Notes:
      Complex numbers take only `"identity"`, `"conj"` and `"neg"`, and `"add"` and `"mul"`.

    Example:
      >>> a = jnp.array([[1.0, 2.0], [3.0, 4.0]])
      >>> jax_ops.elementwise("ab,ba->ab", a, a, scales=0.5)
      Array([[1. , 2.5],
             [2.5, 4. ]], dtype=float32)
      >>> images = jnp.ones((8, 3, 32, 16))
      >>> jax_ops.elementwise("nchw,c->nhwc", images, jnp.ones(3), combine="mul").shape
      (8, 32, 16, 3)
    """
    if not 1 <= len(operands) <= 3:
        raise ValueError(f"the call has {len(operands)} operands; pass one, two or three")
    arrays = [checks.array(f"operand {number}", value) for number, value in enumerate(operands)]
    return compute(arrays, parse(spec, [a.shape for a in arrays]), scales, unary, combine, dtype)


def _places(order: Any, rank: int) -> Modes:
    """Where each axis goes."""
    given = list(range(rank))[::-1] if order is None else order
    given = given.tolist() if isinstance(given, np.ndarray | jax.Array) else given
    given = list(given) if isinstance(given, Sequence) else [given]
    if len(checks.axes("order", given, rank)) != rank:
        raise ValueError(f"order is {order}, but x has {rank} axes; pass each of them once")
    return tuple(map([axis % rank for axis in given].index, range(rank)))
