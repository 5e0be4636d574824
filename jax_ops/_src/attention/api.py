"""The public `dot_product_attention`."""

from typing import Any, Literal, overload

import jax
from jax.typing import ArrayLike

from jax_ops._src.attention import arguments, heads
from jax_ops._src.attention.head import MaskFunction, ScoreFunction
from jax_ops._src.core import twin
from jax_ops._src.core.naming import named


@overload
def dot_product_attention(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    bias: ArrayLike | None = ...,
    mask: ArrayLike | None = ...,
    *,
    scale: ArrayLike | None = ...,
    is_causal: bool = ...,
    query_seq_lengths: ArrayLike | None = ...,
    key_value_seq_lengths: ArrayLike | None = ...,
    local_window_size: int | tuple[int, int] | None = ...,
    implementation: Literal["xla", "cudnn"] | None = ...,
    return_residual: Literal[False] = ...,
    segment_ids: ArrayLike | tuple[ArrayLike, ArrayLike] | None = ...,
    query_offset: ArrayLike = ...,
    softcap: float | None = ...,
    sinks: ArrayLike | None = ...,
    dropout_rate: float = ...,
    dropout_key: jax.Array | None = ...,
    score_fn: ScoreFunction | None = ...,
    mask_fn: MaskFunction | None = ...,
    precision: jax.lax.PrecisionLike = ...,
) -> jax.Array: ...
@overload
def dot_product_attention(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    bias: ArrayLike | None = ...,
    mask: ArrayLike | None = ...,
    *,
    scale: ArrayLike | None = ...,
    is_causal: bool = ...,
    query_seq_lengths: ArrayLike | None = ...,
    key_value_seq_lengths: ArrayLike | None = ...,
    local_window_size: int | tuple[int, int] | None = ...,
    implementation: Literal["xla", "cudnn"] | None = ...,
    return_residual: Literal[True],
    segment_ids: ArrayLike | tuple[ArrayLike, ArrayLike] | None = ...,
    query_offset: ArrayLike = ...,
    softcap: float | None = ...,
    sinks: ArrayLike | None = ...,
    dropout_rate: float = ...,
    dropout_key: jax.Array | None = ...,
    score_fn: ScoreFunction | None = ...,
    mask_fn: MaskFunction | None = ...,
    precision: jax.lax.PrecisionLike = ...,
) -> tuple[jax.Array, jax.Array]: ...
@named
def dot_product_attention(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    bias: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    *,
    scale: ArrayLike | None = None,
    is_causal: bool = False,
    query_seq_lengths: ArrayLike | None = None,
    key_value_seq_lengths: ArrayLike | None = None,
    local_window_size: int | tuple[int, int] | None = None,
    implementation: Literal["xla", "cudnn"] | None = None,
    return_residual: bool = False,
    segment_ids: ArrayLike | tuple[ArrayLike, ArrayLike] | None = None,
    query_offset: ArrayLike = 0,
    softcap: float | None = None,
    sinks: ArrayLike | None = None,
    dropout_rate: float = 0.0,
    dropout_key: jax.Array | None = None,
    score_fn: ScoreFunction | None = None,
    mask_fn: MaskFunction | None = None,
    precision: jax.lax.PrecisionLike = None,
) -> Any:
    """`jax.nn.dot_product_attention` without the matrix of scores, under every transform.

    The score of query `i` and key `j` is `score_fn(cap(scale * q·k) + bias, head, i + query_offset,
    j)`. A key counts if every mask that is given lets it, and tiles in which none counts are not
    computed. Unlike in `jax.nn`, a query with no key gives 0 and no gradient, not the mean of the
    values. [Attention](attention.md) has examples and limits.

    Args:
      query: `(..., T, N, H)`, of any float type.
      key: `(..., S, K, H)`, where K divides N. Its leading axes broadcast to the query's.
      value: `(..., S, K, V)`, likewise.
      bias: floats that broadcast against `(..., N, T, S)`.
      mask: booleans that broadcast likewise; True where a key counts.
      scale: a number, which may be traced. The default is `1 / sqrt(H)`.
      is_causal: whether only keys `j <= i + query_offset` count.
      query_seq_lengths: integers `(...)`. Queries past them give 0.
      key_value_seq_lengths: integers `(...)`. Keys and values past them may hold anything, NaN
        included. Under the other masks, one that is not finite may reach other queries.
      local_window_size: `(left, right)`, or one int for both: how far a key may be from its query.
      implementation: has no effect.
      return_residual: whether to return the logsumexp of each query's scores too.
      segment_ids: integers `(..., T)` for packed sequences, or a tuple of those and `(..., S)`.
        Only equal ids meet.
      query_offset: the position of the first query, as in decoding against a cache. It may be
        traced, and `(...)`.
      softcap: a positive number `c`, which makes `cap(z) = c * tanh(z / c)`.
      sinks: `(N,)`: one more logit for each head, in the softmax's denominator only.
      dropout_rate: the share of the weights to drop. The others are divided by `1 - dropout_rate`.
      dropout_key: one key, for a rate above 0.
      score_fn: a function of the scalars `(score, head, i, j)`, with the freedom of `pairwise`'s
        `fn`. Arrays that it closes over are differentiable.
      mask_fn: a function of the scalars `(head, i, j)` that returns a boolean.
      precision: as for `jnp.matmul`, of both products.

    Returns:
      `(..., T, N, V)`, in the query's dtype. With `return_residual`, also `(..., T, N)` in float32
      (float64 for float64). Unlike `jax.nn`'s it is differentiable, so that parts can be merged.

    Example:
      >>> x = jnp.arange(4.0).reshape(4, 1, 1)
      >>> ids = jnp.array([0, 0, 1, 1])
      >>> jax_ops.dot_product_attention(0 * x, x, x, is_causal=True, segment_ids=ids).ravel()
      Array([0. , 0.5, 2. , 2.5], dtype=float32)
    """
    arrays = arguments.vectors(query, key, value)
    arrays |= arguments.matrices(arrays, bias, mask)
    arrays |= arguments.sequences(
        arrays, query_seq_lengths, key_value_seq_lengths, segment_ids, query_offset
    )
    arrays |= arguments.numbers(arrays, scale, sinks)
    options = arguments.options(
        *(is_causal, local_window_size, softcap, dropout_rate, score_fn, mask_fn, precision),
        *(return_residual, twin.wants_plain()),
    )
    return heads.attend(arrays, arguments.key(dropout_key, options), options)
