import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen, nnx
from jax.sharding import AxisType, NamedSharding

import jax_ops
from jax_ops._src.pairs import launch
from jax_ops.layers import linen as our_linen
from jax_ops.layers import nnx as our_nnx
from tests.attention.judge import attention, problem
from tests.contract.test_sharding import collectives
from tests.pairwise.judge import exactly
from tests.support import F32, F64, HAS_GPU_KERNELS, assert_same, compile_with, normal, run_with

Q, K = np.ones((2, 5, 4, 3), F32), np.ones((2, 7, 2, 3), F32)


@pytest.mark.host
@pytest.mark.parametrize("module", [jax_ops, jax_ops.reference])
@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"query": Q[:, :, :3]}, "query has 3 heads, and key has 2; pass"),
        ({"query": Q[0, 0]}, r"query has shape \(4, 3\); pass"),
        ({"query": Q.astype(int)}, "query has dtype int"),
        ({"value": K[:, :6]}, "have shapes"),
        ({"key": np.ones((3, 7, 2, 3))}, "key has shape"),
        ({"mask": np.ones((5, 7))}, "mask has dtype float64; pass booleans"),
        ({"bias": np.ones((7, 5))}, r"bias has shape \(7, 5\)"),
        ({"segment_ids": np.ones((2, 5), int)}, "pass a tuple"),
        ({"segment_ids": (np.ones((2, 5), int),) * 2}, r"segment_ids\[1\] .* pass shape \(2, 7\)"),
        ({"query_seq_lengths": np.ones(2)}, "pass integers"),
        ({"key_value_seq_lengths": np.ones(3, int)}, r"pass shape \(2,\)"),
        ({"local_window_size": (1, 2, 3)}, r"\(left, right\)"),
        ({"softcap": 0}, "pass a positive number"),
        ({"sinks": np.ones(2)}, "sinks has shape"),
        ({"dropout_rate": 0.1}, "no dropout_key"),
        ({"score_fn": lambda z, h, i, j: i < j}, "score_fn returns bool"),
        ({"mask_fn": lambda h, i, j: i - j}, "mask_fn returns int32"),
    ],
)
def test_bad_input_is_refused_while_tracing(changes, message, module):
    arguments = {"query": Q, "key": K, "value": K} | changes
    with pytest.raises((TypeError, ValueError), match=message):
        jax.eval_shape(lambda: module.dot_product_attention(**arguments))


@pytest.mark.parametrize("empty", range(3))
def test_an_axis_of_no_elements(empty):
    batch, queries, keys = (0 if axis == empty else 2 for axis in range(3))
    found = jax_ops.dot_product_attention(
        Q[:batch, :queries], *[K[:batch, :keys]] * 2, is_causal=True
    )
    np.testing.assert_array_equal(found, np.zeros((batch, queries, 4, 3)))


def test_any_leading_axes():
    query, key, value = problem(9, 11, 4, 2, 5, dtype=F64, batch=6)
    lengths = np.arange(5, 11)
    exact = exactly(lambda *a: attention(*a, key_value_seq_lengths=lengths), query, key, value)
    arrays = [a.reshape(2, 3, *a.shape[1:]) for a in (query, key, value)]
    found = jax_ops.dot_product_attention(*arrays, key_value_seq_lengths=lengths.reshape(2, 3))
    assert_same(found.reshape(exact.shape), exact)
    alone = jax_ops.dot_product_attention(query[1], key[1], value[1], key_value_seq_lengths=[6])
    assert_same(alone, exact[1])


def test_an_integer_bias_and_a_list_of_ids():
    arrays, bias = problem(9, dtype=F64), -np.abs(np.arange(9) - np.arange(9)[:, None])
    ids = np.arange(9) // 3, np.arange(9) % 3
    exact = exactly(lambda *a: attention(*a, segment_ids=ids), *arrays, bias)
    assert_same(jax_ops.dot_product_attention(*arrays, bias, segment_ids=[*ids]), exact)


@pytest.mark.parametrize("in_kernel", [True, False])
def test_a_shared_cache_is_not_expanded_for_each_length(in_kernel, monkeypatch):
    monkeypatch.setattr(launch, "avoids_small_kernels", not in_kernel)
    query, key, _ = problem(1, 2048, size=64, batch=128)  # cuBLAS may add 32 MiB of workspace.

    def decode(query, cache, lengths):
        return jax_ops.dot_product_attention(query, cache, cache, key_value_seq_lengths=lengths)

    compiled = jax.jit(decode).lower(query, key[:1], np.arange(128)).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < key.nbytes // 2


@pytest.mark.skipif(HAS_GPU_KERNELS, reason="a GPU copies float32 operands")
@pytest.mark.parametrize("key_heads", [1, 2, 4])
def test_operands_are_read_where_they_lie(key_heads):
    arrays = problem(1024, heads=4, key_heads=key_heads, size=32)
    compiled = compile_with(["pairs"], jax_ops.dot_product_attention, *arrays)
    # The result is held once more, before it is divided.
    assert compiled.memory_analysis().temp_size_in_bytes < 1.2 * arrays[0].nbytes


@pytest.mark.skipif(jax.device_count() < 4, reason="it needs four devices")
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize(
    ("of_queries", "of_keys", "allowed"),
    [
        (("a", None, "b"), ("a", None, "b"), set()),
        ((None, "a", "b"), (None, None, "b"), set()),
        (("a", "b"), ("a", "b"), {"all-gather"}),
        (("a",), ("a", "b"), {"all-gather"}),
        ((None, None, ("a", "b")), (), None),
    ],
    ids=["batch and heads", "queries", "both lengths", "keys", "more shards than groups"],
)
def test_sharding(of_queries, of_keys, allowed, kind):
    mesh = jax.make_mesh((2, 2), ("a", "b"), (kind, kind))
    arrays, ids = problem(12, heads=4, key_heads=2, dtype=F64), np.arange(24).reshape(2, 12) // 5

    def call(f, *arrays):
        return f(*arrays, is_causal=True, segment_ids=ids, score_fn=lambda z, h, i, j: z + h * j)

    def gradient(f):
        return jax.value_and_grad(lambda *a: jnp.sin(call(f, *a)).sum(), (0, 1, 2))

    exact = exactly(gradient(attention), *arrays)
    specs = (NamedSharding(mesh, jax.P(*spec)) for spec in (of_queries, of_keys, of_keys))
    with jax.set_mesh(mesh):
        placed = jax.device_put(arrays, [*specs])
        assert_same(run_with(["pairs"], gradient(jax_ops.dot_product_attention), *placed), exact)
        forward = compile_with(
            ["pairs"], lambda *a: call(jax_ops.dot_product_attention, *a), *placed
        )
    assert allowed is None or collectives(forward) <= allowed


def test_as_the_attention_of_linen():
    x = normal(np.random.default_rng(0), (2, 9, 16), F64)
    mask = linen.make_causal_mask(x[..., 0])
    stock, ours = (
        linen.MultiHeadAttention(2, attention_fn=f, param_dtype=F64)
        for f in (linen.dot_product_attention, our_linen.dot_product_attention)
    )
    with jax.numpy_rank_promotion("allow"):
        parameters = stock.init(jax.random.key(0), x)

        def gradient(layer):
            return jax.grad(lambda x: jnp.sin(layer.apply(parameters, x, mask=mask)).sum())

        assert_same(run_with(["pairs"], gradient(ours), x), gradient(stock)(x))
        sown = ours.apply(parameters, x, sow_weights=True, mutable="intermediates")[1]
    assert sown["intermediates"]["attention_weights"][0].shape == (2, 2, 9, 9)


def test_as_the_attention_of_nnx():
    x = normal(np.random.default_rng(0), (2, 9, 16))
    with jax.numpy_rank_promotion("allow"), jax.default_matmul_precision("highest"):
        stock, ours = (
            nnx.MultiHeadAttention(2, 16, attention_fn=f, decode=False, rngs=nnx.Rngs(0))
            for f in (nnx.dot_product_attention, our_nnx.dot_product_attention)
        )
        mask = nnx.make_causal_mask(x[..., 0])
        assert_same(run_with(["pairs"], lambda x: ours(x, mask=mask), x), stock(x, mask=mask), 1e-5)


@pytest.mark.parametrize("broadcasts", [True, False])
def test_flax_may_drop_the_same_weights_in_every_head(broadcasts):
    zeros, each_key = (
        np.zeros((2, 16, 3, 4), F32),
        np.tile(np.eye(16, dtype=F32)[:, None], (2, 1, 3, 1)),
    )
    weights = our_linen.dot_product_attention(
        *(zeros, zeros, each_key, None, np.ones((2, 1, 16, 16)), broadcasts, jax.random.key(0), 0.5)
    )
    assert 0.3 < (weights == 0).mean() < 0.7
    assert ((weights == 0) == (weights[:1, :, :1] == 0)).all() == broadcasts
