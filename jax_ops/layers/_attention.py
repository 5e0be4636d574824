"""From the conventions of Flax's `attention_fn` to ours."""

import functools
from typing import Any

import jax
import jax.numpy as jnp

import jax_ops


def as_flax(
    query: jax.Array,
    key: jax.Array,
    value: jax.Array,
    bias: Any,
    mask: Any,
    *,
    broadcast_dropout: bool,
    **options: Any,
) -> jax.Array:
    mask = None if mask is None else jnp.asarray(mask) != 0  # Flax's masks are often floats.
    attend = functools.partial(jax_ops.dot_product_attention, **options)
    if not (broadcast_dropout and options["dropout_rate"]):
        return attend(query, key, value, bias, mask)

    # Calls with the same key drop the same weights, so each head of each example is one.
    def of_head(query: jax.Array, key: jax.Array, value: jax.Array, *matrices: Any) -> jax.Array:
        given = iter(matrices)
        own = [None if each is None else next(given) for each in (bias, mask)]
        return attend(query[:, None], key[:, None], value[:, None], *own)[:, 0]

    group = query.shape[-2] // key.shape[-2]
    heads = [
        each.swapaxes(-2, -3) for each in (query, *(x.repeat(group, -2) for x in (key, value)))
    ]
    matrices = [
        jnp.expand_dims(each, range(query.ndim - jnp.ndim(each)))
        for each in (bias, mask)
        if each is not None
    ]
    signature = ",".join(f"(a{n},b{n})" for n in range(3 + len(matrices))) + "->(t,v)"
    return jnp.vectorize(of_head, signature=signature)(*heads, *matrices).swapaxes(-2, -3)
