"""What the model's two fused steps replace, as a careful user writes them in plain JAX."""

import jax
import jax.numpy as jnp

from jax_ops._src.core.numerics import nan_where


def add_layer_norm(
    x: jax.Array, stream: jax.Array, weight: jax.Array, bias: jax.Array, *, epsilon: float
) -> tuple[jax.Array, jax.Array]:
    stream = x + stream
    centered = stream.astype("float32") - stream.mean(-1, "float32", keepdims=True)
    y = centered * jax.lax.rsqrt(jnp.square(centered).mean(-1, keepdims=True) + epsilon)
    return (y * weight[None, None] + bias[None, None]).astype(x.dtype), stream


def cross_entropy(x: jax.Array, table: jax.Array, labels: jax.Array, vocab_size: int) -> jax.Array:
    logits, counts = (x @ table.T.astype(x.dtype)).astype("float32"), labels != -100
    is_known = (labels >= 0) & (labels < vocab_size)
    if len(table) > vocab_size:
        logits = jnp.where(jnp.arange(len(table))[None, None] < vocab_size, logits, -jnp.inf)
    chosen = jnp.take_along_axis(logits, jnp.where(is_known, labels, 0)[..., None], -1)[..., 0]
    losses = nan_where(counts & ~is_known, jax.nn.logsumexp(logits, -1) - chosen)
    return jnp.where(counts, losses, 0).sum() / counts.sum().clip(1)
