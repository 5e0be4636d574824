import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jax_ops
from tests.attention.judge import attention, check, problem, tolerance_of
from tests.pairwise.judge import exactly, only_kernels
from tests.support import (
    BF16,
    F16,
    F32,
    F64,
    HAS_GPU_KERNELS,
    assert_near,
    assert_same,
    assert_same_bits,
    compile_with,
    normal,
    run_with,
    wide,
)

LENGTH = 300
DOCUMENTS = np.repeat([[0, 1, 2, 3, 3], [5, 4, 4, 1, 5]], [1, 140, 1, 100, 58], 1).astype(np.int32)
OPTIONS = {
    "causal": {"is_causal": True},
    "scale": {"scale": 0.05},
    "window": {"local_window_size": 9},
    "causal window": {"is_causal": True, "local_window_size": (140, 0)},
    "lengths": {
        "query_seq_lengths": np.int32([300, 77]),
        "key_value_seq_lengths": np.int32([0, 130]),
    },
    "documents": {"is_causal": True, "segment_ids": DOCUMENTS},
    "two sets of ids": {"segment_ids": (DOCUMENTS, DOCUMENTS[::-1])},
    "offset": {"is_causal": True, "query_offset": np.int32([-150, 20])},
    "soft cap": {"softcap": 0.5, "return_residual": True},
    "mask": {
        "mask": np.random.default_rng(0).random((2, 1, LENGTH, LENGTH)) < np.linspace(-1, 2, LENGTH)
    },
    "mask of keys": {"mask": np.arange(LENGTH) % 7 > 0},
    "ALiBi": {
        "is_causal": True,
        "score_fn": lambda z, h, i, j: z + (j - i).astype(F32) / (2 << h).astype(F32),
    },
    "prefix": {"mask_fn": lambda h, i, j: (j <= i) | (j < 100 * (h + 1))},
    "a mask and a dilation": {
        "mask": np.arange(LENGTH) < np.random.default_rng(0).integers(99, 200, (2, 1, LENGTH, 1)),
        "mask_fn": lambda h, i, j: (i - j) % (h + 1) == 0,
    },
    "neighbourhood": {
        "mask_fn": lambda h, i, j: (abs(i // 15 - j // 15) < 2) & (abs(i % 15 - j % 15) < 3)
    },
}


@pytest.mark.parametrize("name", OPTIONS)
def test_each_option(name, every_path):
    check(lambda f, *a: f(*a, **OPTIONS[name]), *problem(LENGTH, dtype=BF16))


@pytest.mark.parametrize("name", OPTIONS)
def test_each_option_of_the_reference(name):
    arrays, attend = problem(LENGTH, size=4, dtype=F64), jax_ops.reference.dot_product_attention
    check(lambda f, *a: f(*a, **OPTIONS[name]), *arrays, kernels=[], attend=attend)


@pytest.mark.parametrize("name", ["causal", "scale", "window", "causal window", "mask of keys"])
def test_it_equals_jax_nn(name):
    arrays = problem(LENGTH, heads=4, key_heads=2, size=8)
    with jax.default_matmul_precision("highest"):
        stock = jax.nn.dot_product_attention(*map(jnp.asarray, arrays), **OPTIONS[name])
        assert_near(jax_ops.dot_product_attention(*arrays, **OPTIONS[name]), wide(stock), 1e-5)


@pytest.mark.parametrize(
    ("queries", "keys"),
    [(1, 1), (1, 1000), (63, 64), (65, 63), (197, 197), (1000, 65), (1100, 1100)],
)
def test_each_length(queries, keys):
    arrays = problem(queries, keys, heads=4, key_heads=2, size=32, dtype=BF16, batch=1)
    check(lambda f, *a: f(*a, is_causal=True, query_offset=keys - queries), *arrays)


@pytest.mark.parametrize(
    ("size", "values", "dtype"),
    [
        *((size, size, BF16) for size in (8, 40, 64, 72, 128, 256)),
        (192, 128, BF16),
        (19, 21, BF16),
        *((64, 64, dtype) for dtype in (F16, F32)),
        (12, 8, F64),
    ],
)
def test_each_head_size(size, values, dtype, every_path):
    check(lambda f, *a: f(*a, is_causal=True), *problem(140, size=size, values=values, dtype=dtype))


def test_the_highest_precision():
    check(lambda f, *a: f(*a, precision="highest"), *problem(140, size=40), tolerance=1e-5)


@pytest.mark.parametrize(("heads", "key_heads"), [(2, 2), (4, 2), (7, 1), (14, 2)])
@pytest.mark.parametrize("queries", [40, 140])
def test_groups_of_queries(queries, heads, key_heads):
    dtype = F32 if heads == 4 else BF16
    rng = np.random.default_rng(0)

    def call(f, query, key, value, bias, sinks):
        return f(query, key, value, bias, sinks=sinks, is_causal=True, return_residual=True)

    arrays = problem(queries, 50, heads, key_heads, dtype=dtype)
    check(call, *arrays, normal(rng, (heads, queries, 50), dtype), normal(rng, heads))


@pytest.mark.parametrize(
    ("shape", "size"),
    [
        ((5, 2, 70, 72), 24),
        ((1, 2, 70, 72), 24),
        ((5, 1, 1, 72), 24),
        ((70, 141), 24),
        ((70, 72), 8),
    ],
)
def test_a_bias_and_its_gradient(shape, size):
    arrays = problem(70, shape[-1], size=size, dtype=BF16, batch=5)
    bias = normal(np.random.default_rng(0), shape, BF16)
    with only_kernels(HAS_GPU_KERNELS or size > 16):
        check(lambda f, *a: f(*a, is_causal=size == 8), *arrays, bias)


def t5_bucket(distance):
    """Of 32, for distances up to 128. The small term keeps rounding from moving a boundary."""
    size = jnp.abs(distance)
    far = 8 + (jnp.log(jnp.maximum(size, 1).astype(F32) / 8) * F32.type(8 / np.log(16)) + 1e-3)
    return 16 * (distance > 0) + jnp.where(size < 8, size, jnp.minimum(far.astype(np.int32), 15))


TABLES = {
    "T5's buckets": ((32, 2), lambda table, h, i, j: table[t5_bucket(j - i), h]),
    "each distance": ((2, 150), lambda table, h, i, j: table[h][abs(j - i)]),
    "a window in 2-D": (
        (19, 29, 2),
        lambda table, h, i, j: table[i // 15 - j // 15 + 9, i % 15 - j % 15 + 14, h],
    ),
    "65536 entries": ((256, 256), lambda table, _, i, j: table[i, (7 * j) % 256]),
}


@pytest.mark.parametrize("name", TABLES)
def test_a_table_and_its_gradient(name):
    shape, entry = TABLES[name]

    def call(f, query, key, value, table):
        if f is attention and name == "each distance":  # The judge passes arrays of indices.
            return f(query, key, value, score_fn=lambda z, h, i, j: z + table[h, abs(j - i)])
        return f(query, key, value, score_fn=lambda z, *place: z + entry(table, *place))

    with only_kernels():
        check(call, *problem(150, dtype=BF16), normal(np.random.default_rng(0), shape))


def test_a_table_for_each_head_of_a_group_whose_key_is_summed():
    query, *others = problem(140, heads=4, key_heads=2, dtype=BF16)

    def call(f, key, value, table):
        def score_fn(z, head, i, j):
            own = table[head, abs(i - j)] if f is attention else table[head][abs(i - j)]
            return z + own

        return f(query.astype(key.dtype), key, value, score_fn=score_fn)

    check(call, *others, normal(np.random.default_rng(0), (4, 140)))


def test_vmap_over_tables_alone():
    def call(f, query, key, value, tables):
        def attend(table):
            return f(query, key, value, score_fn=lambda z, _, i, j: z + table[abs(i - j)])

        return jax.vmap(attend)(tables)

    check(call, *problem(140, dtype=BF16, batch=1), normal(np.random.default_rng(0), (2, 140)))


def test_a_table_with_slopes_and_a_traced_scale():
    def call(f, query, key, value, table, slopes, scale):
        def score_fn(z, head, i, j):
            slope = slopes[head] * (j - i).astype(F32) / 50
            return z + table[jnp.clip((j - i) // 4 + 4, 0, 8), head] + slope

        return f(query, key, value, scale=scale, score_fn=score_fn, precision="highest")

    rng = np.random.default_rng(0)
    arrays = *problem(40), normal(rng, (9, 2)), normal(rng, 2), np.float32(0.3)
    check(call, *arrays, tolerance=1e-5)


@pytest.mark.parametrize(
    ("size", "dtype"), [(8, BF16), (64, BF16), (128, F16), (256, BF16), (40, F32), (12, F64)]
)
def test_nan_past_the_lengths_reaches_no_gradient(size, dtype, every_path):
    lengths = np.int32([[300, 77], [129, 256]])

    def call(f, query, key, value):
        if f is not attention:
            query, key, value = (
                jnp.where((np.arange(300) < lengths[side, :, None])[..., None, None], a, jnp.nan)
                for side, a in ((0, query), (1, key), (1, value))
            )
        return f(query, key, value, query_seq_lengths=lengths[0], key_value_seq_lengths=lengths[1])

    check(call, *problem(300, heads=2, key_heads=1, size=size, dtype=dtype))


@pytest.mark.parametrize("scale", [0.01, 2**15 / 64])
def test_float16_weights_of_many_keys_do_not_underflow(scale):
    query, key, value = problem(16, 65536, heads=1, size=32, dtype=F16, batch=1)
    arrays = (query / F16.type(8), key, value + F16.type(1))

    def gradients(f):
        def pulled(*arrays):
            found, pull = jax.vjp(f, *arrays)
            return found, pull(jnp.full_like(found, scale))[0]

        return pulled

    found = run_with(["pairs"], gradients(jax_ops.dot_product_attention), *arrays)
    value, of_query = exactly(gradients(attention), *arrays)
    assert_near(found[0], value, 1e-3, axis=-1)
    # The terms cancel, and the rounding of the result, which is about 1, enters each of them.
    assert_near(found[1], of_query, 1e-2)


def test_a_tangent_for_keys_that_share_a_mean():
    query, key, value = problem(200, size=64, dtype=BF16, batch=1)
    arrays = (query * BF16.type(4), key + BF16.type(10), value)
    moved = (value, np.zeros_like(key), np.zeros_like(value))

    def tangent(f):
        return lambda *own: jax.jvp(f, own[:3], own[3:])[1]

    found = run_with(["pairs"], tangent(jax_ops.dot_product_attention), *arrays, *moved)
    assert_near(found, exactly(tangent(attention), *arrays, *moved), 6e-3)


def test_a_cache_may_hold_nan_past_its_length():
    query, key, value = problem(150, dtype=BF16)
    steps = np.arange(150)

    def decode(query, key, value):
        def step(_, t):
            cache = (jnp.where((steps <= t)[None, :, None, None], a, jnp.nan) for a in (key, value))
            own = jax.lax.dynamic_slice_in_dim(query, t, 1, 1)
            found = jax_ops.dot_product_attention(
                own, *cache, key_value_seq_lengths=t + 1, query_offset=t
            )
            return None, found[:, 0]

        return jax.lax.scan(step, None, steps[::13])[1].swapaxes(0, 1)

    exact = exactly(lambda *a: attention(*a, is_causal=True), query, key, value)[:, ::13]
    assert_near(run_with(["pairs"], decode, query, key, value), exact, 6e-3, axis=-1)


def test_two_halves_merge_by_their_residuals():
    def call(f, query, key, value):
        if f is attention:
            return f(query, key, value)
        halves = zip(*(jnp.split(each, 2, 1) for each in (key, value)), strict=True)
        parts, residuals = zip(
            *(f(query, *own, return_residual=True) for own in halves), strict=True
        )
        return (jax.nn.softmax(jnp.stack(residuals), 0)[..., None] * jnp.stack(parts)).sum(0)

    check(call, *problem())


@pytest.mark.parametrize("options", [{"scale": 100.0}, {"scale": 100.0, "softcap": 5.0}])
def test_huge_scores(options):
    """The gradient of the values sums to that of the result only if the weights still sum to 1."""

    def total(query, key, value):
        return jax_ops.dot_product_attention(query, key, value, **options).astype(F32).sum()

    gradient = run_with(["pairs"], jax.grad(total, 2), *problem(200, dtype=BF16))
    np.testing.assert_allclose(wide(gradient).sum(1), 200, rtol=4e-3)


@pytest.mark.parametrize("dtype", [BF16, F32])
@pytest.mark.parametrize("order", ["jvp", "grad of jvp", "grad of grad"])
def test_higher_derivatives(order, dtype):
    arrays = problem(140, size=32, dtype=dtype, batch=1)

    def derivative(f):
        def attend(*own):
            return f(*own, is_causal=True)

        def jvp(function):
            return lambda *own: jax.jvp(function, own, own[1:] + own[:1])[1]

        def grad(function):
            def size(*own):
                return sum((x.astype(F64) ** 2).sum() for x in jax.tree.leaves(function(*own)))

            return jax.grad(size, (0, 1, 2))

        return {
            "jvp": jvp(attend),
            "grad of jvp": grad(jvp(attend)),
            "grad of grad": grad(grad(attend)),
        }[order]

    found = run_with(["pairs"], derivative(jax_ops.dot_product_attention), *arrays)
    exact = exactly(derivative(attention), *arrays)
    for own, expected in zip(jax.tree.leaves(found), jax.tree.leaves(exact), strict=True):
        assert_near(own, expected, 2 * tolerance_of(dtype))


def test_dropout():
    query, key, _ = problem(256, size=8)
    options = {"dropout_rate": 0.25, "dropout_key": jax.random.key(0), "precision": "highest"}
    each_key = np.broadcast_to(np.eye(256, dtype=F32)[None, :, None], (2, 256, 2, 256))

    def call(f, query, key, value):
        return f(query, key, value, **options)

    weights = run_with(
        ["pairs"], lambda *a: call(jax_ops.dot_product_attention, *a), query, key, each_key
    )
    kept = np.asarray(weights) != 0
    assert_near(weights, kept * exactly(attention, query, key, each_key) / 0.75, 1e-5)
    assert abs(kept.mean() - 0.75) < 4e-3
    for axis in range(4):  # Neighbours along every axis are independent.
        assert abs((kept & np.roll(kept, 1, axis)).mean() - 0.75**2) < 6e-3

    def gradients(f):
        return jax.grad(lambda *a: jnp.sin(call(f, *a)).sum(), (0, 1, 2))

    expected = jax.jit(gradients(jax_ops.reference.dot_product_attention))(query, key, key)
    assert_same(
        run_with(["pairs"], gradients(jax_ops.dot_product_attention), query, key, key),
        expected,
        2e-5,
    )


def test_gradients_have_the_same_bits_in_every_run():
    arrays = (
        *problem(400, heads=4, key_heads=2, dtype=BF16),
        *(normal(np.random.default_rng(0), shape) for shape in ((4, 400, 400), (7, 4))),
    )

    def loss(*arrays):
        def score_fn(z, head, i, j):
            return z + arrays[4][(i * j) % 7, head]

        found = jax_ops.dot_product_attention(*arrays[:4], is_causal=True, score_fn=score_fn)
        return (found.astype(F32) ** 2).sum()

    compiled = compile_with(["pairs"], jax.grad(loss, range(5)), *arrays)
    first = compiled(*arrays)
    for _ in range(3):
        assert_same_bits(compiled(*arrays), first)


BLOCKS = np.tril(np.random.default_rng(0).random((2, 8, 8)) < 0.7) & (np.arange(8) < 4)
TIMES = np.linspace(0, 2, 1000, dtype=F32)


@pytest.mark.parametrize(
    "mask_fn",
    [
        lambda _, i, j: (j <= i) & (j < 512),
        lambda h, i, j: jnp.asarray(BLOCKS)[h, i // 128, j // 128],
        lambda _, i, j: (i + j) // 100 < i // 100 + 5,
        lambda _, i, j: jnp.asarray(TIMES)[j] < jnp.asarray(TIMES)[i] / 2,
    ],
    ids=["a band", "a table of blocks", "a division", "floats"],
)
def test_tiles_that_are_ruled_out_are_not_computed(mask_fn):
    """Or the infinite values there would make the result NaN."""
    query, key, value = problem(1000, dtype=BF16, batch=1)
    exact = exactly(lambda *a: attention(*a, mask_fn=mask_fn), query, key, value)
    value[:, 768:] = np.inf

    def attend(*arrays):
        return jax_ops.dot_product_attention(*arrays, mask_fn=mask_fn)

    assert_near(run_with(["pairs"], attend, query, key, value), exact, 6e-3)


@settings(max_examples=10)
@given(
    steps=st.lists(st.sampled_from(range(6)), min_size=1, max_size=3),
    numbers=st.tuples(*[st.sampled_from([-(2**30), -150, -1, 0, 3, 200, 2**24, 2**31 - 1])] * 2),
)
def test_a_tile_map_keeps_every_pair_that_counts(steps, numbers):
    a, b = map(np.int32, numbers)

    def mask_fn(_, i, j):
        made = [i - j + a > b, (i + j) * a < b, jnp.where(i < j, i, j - a) >= b]
        made += [(i - j) & 255 < 9, (i > a) ^ (j > b), jnp.maximum(i - j, a) != b]
        found = made[steps[0]]
        for number, step in enumerate(steps[1:]):
            found = found | made[step] if number else found & ~made[step]
        return found

    def counts(f):
        zeros = np.zeros((400, 1, 1), F32)
        return lambda: jnp.exp(
            f(zeros, zeros, zeros, mask_fn=mask_fn, return_residual=True)[1][:, 0]
        )

    exact = np.sum(mask_fn(0, *jnp.indices((400, 400), np.int32)), 1)
    np.testing.assert_allclose(
        run_with(["pairs"], counts(jax_ops.dot_product_attention)), exact, rtol=1e-5
    )
