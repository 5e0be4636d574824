"""What the model's two fused steps replace, as a careful user writes them in plain JAX."""

import jax
import jax.numpy as jnp


def add_layer_norm(
    x: jax.Array, stream: jax.Array, weight: jax.Array, bias: jax.Array, *, epsilon: float
) -> tuple[jax.Array, jax.Array]:
    stream = x + stream
    centered = stream.astype("float32") - stream.mean(-1, "float32", keepdims=True)
    y = centered * jax.lax.rsqrt(jnp.square(centered).mean(-1, keepdims=True) + epsilon)
    return (y * weight[None, None] + bias[None, None]).astype(x.dtype), stream


def cross_entropy(x: jax.Array, table: jax.Array, labels: jax.Array) -> jax.Array:
    logits, counts = (x @ table.T.astype(x.dtype)).astype("float32"), labels != -100
    chosen = jnp.take_along_axis(logits, jnp.where(counts, labels, 0)[..., None], -1)[..., 0]
    losses = jnp.where(counts, jax.nn.logsumexp(logits, -1) - chosen, 0)
    return losses.sum() / counts.sum().clip(1)
