import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jax_ops
from tests.attention.judge import attention, check, problem, tolerance_of
from tests.pairwise.judge import exactly
from tests.support import (
    BF16,
    F16,
    F32,
    F64,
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
def test_groups_of_queries(heads, key_heads):
    rng = np.random.default_rng(0)

    def call(f, query, key, value, bias, sinks):
        return f(query, key, value, bias, sinks=sinks, is_causal=True, return_residual=True)

    arrays = problem(40, 50, heads, key_heads, dtype=BF16)
    check(call, *arrays, normal(rng, (heads, 40, 50), BF16), normal(rng, heads))


@pytest.mark.parametrize("shape", [(2, 2, 70, 70), (1, 2, 70, 70), (2, 1, 1, 70), (70, 70)])
def test_a_bias_and_its_gradient(shape):
    check(lambda f, *a: f(*a), *problem(dtype=BF16), normal(np.random.default_rng(0), shape, BF16))


def test_a_table_of_relative_positions_and_a_traced_scale():
    def call(f, query, key, value, table, slopes, scale):
        def score_fn(z, head, i, j):
            return z + table[jnp.clip((j - i) // 4 + 4, 0, 8), head] + slopes[head] * (j - i) / 50

        return f(query, key, value, scale=scale, score_fn=score_fn, precision="highest")

    rng = np.random.default_rng(0)
    arrays = *problem(40), normal(rng, (9, 2)), normal(rng, 2), np.float32(0.3)
    check(call, *arrays, kernels=[], tolerance=1e-5)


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
        normal(np.random.default_rng(0), (4, 400, 400)),
    )

    def loss(*arrays):
        return (jax_ops.dot_product_attention(*arrays, is_causal=True).astype(F32) ** 2).sum()

    compiled = compile_with(["pairs"], jax.grad(loss, (0, 1, 2, 3)), *arrays)
    first = compiled(*arrays)
    for _ in range(3):
        assert_same_bits(compiled(*arrays), first)


def test_tiles_that_are_ruled_out_are_not_computed():
    """Or the infinite values there would make the result NaN."""
    query, key, value = problem(1024, dtype=BF16, batch=1)
    value[:, 768:] = np.inf

    def attend(*arrays):
        return jax_ops.dot_product_attention(*arrays, mask_fn=lambda _, i, j: (j <= i) & (j < 512))

    assert np.isfinite(wide(run_with(["pairs"], attend, query, key, value))).all()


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
