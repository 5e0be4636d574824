"""Attention in float64, from its definition and nothing of jax_ops."""

import jax
import jax.numpy as jnp
import numpy as np

import jax_ops
from tests.pairwise.judge import exactly, with_gradients
from tests.support import F32, HAS_GPU_KERNELS, TOLERANCE, assert_near, normal, run_with


def attention(query, key, value, bias=None, mask=None, **options):
    """For arrays with one leading axis."""
    (batch, length, heads, size), keys = query.shape, key.shape[1]
    key, value = (jnp.repeat(each, heads // each.shape[2], 2) for each in (key, value))
    shape = (batch, heads, length, keys)
    _, head, i, j = np.indices(shape, np.int32)

    def for_each_example(name, default):
        return np.reshape(options.get(name, default), (-1, 1, 1, 1))

    counts = (i < for_each_example("query_seq_lengths", length)) & (True if mask is None else mask)
    counts &= j < for_each_example("key_value_seq_lengths", keys)
    i = i + for_each_example("query_offset", 0)
    counts &= (j <= i) | (not options.get("is_causal"))
    left, right = np.broadcast_to(options.get("local_window_size", 2**30), 2)
    counts &= (i - left <= j) & (j <= i + right)
    if (ids := options.get("segment_ids")) is not None:
        of_queries, of_keys = ids if isinstance(ids, tuple) else (ids, ids)
        counts &= of_queries[..., None, :, None] == of_keys[..., None, None, :]
    if "mask_fn" in options:
        counts &= options["mask_fn"](head, i, j)

    scores = options.get("scale", size**-0.5) * jnp.einsum("btnh,bsnh->bnts", query, key)
    if cap := options.get("softcap"):
        scores = cap * jnp.tanh(scores / cap)
    scores += 0 if bias is None else jnp.broadcast_to(bias, shape)
    scores = options.get("score_fn", lambda z, *_: z)(scores, head, i, j)
    # A huge negative logit stands for no sink, so that an empty row's weights are 0.
    sinks = jnp.broadcast_to(
        options.get("sinks", jnp.full(heads, -1e30))[:, None, None], (*shape[:3], 1)
    )
    logits = jnp.concatenate([jnp.where(counts, scores, -jnp.inf), sinks], -1)
    found = jnp.einsum("bnts,bsnh->btnh", jax.nn.softmax(logits)[..., :-1], value)
    residual = jax.nn.logsumexp(logits, -1).swapaxes(1, 2)
    return (found, residual) if options.get("return_residual") else found


def problem(
    queries=70, keys=None, heads=2, key_heads=None, size=24, values=None, dtype=F32, batch=2
):
    rng, keys = np.random.default_rng(queries), (batch, keys or queries, key_heads or heads)
    shapes = (batch, queries, heads, size), (*keys, size), (*keys, values or size)
    return [normal(rng, shape, dtype) for shape in shapes]


def tolerance_of(dtype):
    return 2e-3 if dtype == F32 and HAS_GPU_KERNELS else TOLERANCE[dtype]


def check(call, *arrays, kernels=("pairs",), tolerance=None, attend=jax_ops.dot_product_attention):
    """`call(attention, *arrays)`, and its gradients with respect to all the arrays."""
    tolerance = tolerance or tolerance_of(jnp.dtype(arrays[0].dtype))
    values, gradients = run_with(kernels, with_gradients(call, attend), *arrays)
    exact_values, exact_gradients = exactly(with_gradients(call, attention), *arrays)
    assert values[0].dtype == arrays[0].dtype
    for value, exact in zip(values, exact_values, strict=True):
        scale = np.hypot(exact, np.sqrt(np.mean(exact**2)))
        assert_near(value, exact, tolerance, axis=-1, scale=scale)
    for gradient, exact, array in zip(gradients, exact_gradients, arrays, strict=True):
        assert gradient.dtype == array.dtype
        # With a single key a query's gradient is 0, from terms that are not.
        assert_near(
            gradient, exact, 2 * tolerance, scale=exact if exact.any() else np.ones_like(exact)
        )
