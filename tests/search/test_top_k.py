"""`matmul_top_k` against a stable sort in NumPy. Small integers give exact products, and ties."""

import re

import hypothesis
import hypothesis.strategies as st
import jax
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

import jax_ops
from tests.contract.operations import gradient
from tests.contract.test_sharding import every_mesh, make_mesh, place
from tests.matmul.judge import INT8, exact_product, factors
from tests.support import (
    BF16,
    F16,
    F32,
    F64,
    FLOATS,
    HAS_GPU_KERNELS,
    assert_near,
    assert_same,
    assert_same_bits,
    compile_with,
    run_with,
)


def integers(m, n, depth, dtype=BF16, batch=(), limit=8):
    rng = np.random.default_rng(0)
    return [rng.integers(-limit, limit, s).astype(dtype) for s in [(*batch, m, depth), (depth, n)]]


def check(a, b, k, kernels=("matmul_reduce",), **options):
    with np.errstate(invalid="ignore"):
        values = exact_product(a, b, **options)[0]
    counts = np.broadcast_to(options.get("where", True), values.shape)
    if options.get("exclude_diagonal"):
        counts = counts & ~np.eye(*values.shape[-2:], dtype=bool)
    sign = 1 if options.get("largest", True) else -1
    is_number = ~np.isnan(values)
    order = np.lexsort((np.where(is_number & counts, -sign * values, 0), is_number, ~counts))[
        ..., :k
    ]
    is_filled = np.take_along_axis(counts, order, -1)

    arrays = {name: options.pop(name) for name in ("bias", "residual", "where") if name in options}
    arrays |= {"a": a, "b": b.T if options.get("transpose_b") else b}
    found, indices = run_with(
        kernels, lambda arrays: jax_ops.matmul_top_k(k=k, **arrays, **options), arrays
    )
    assert (found.dtype, indices.dtype) == (F64 if a.dtype == F64 else F32, np.int32)
    np.testing.assert_array_equal(indices, np.where(is_filled, order, values.shape[-1]))
    np.testing.assert_array_equal(
        found, np.where(is_filled, np.take_along_axis(values, order, -1), -sign * np.inf)
    )


@pytest.mark.parametrize(
    ("dtype", "depth", "k"),
    [(BF16, 24, 10), (F16, 128, 1), (BF16, 264, 100), (F32, 9, 3), (F64, 5, 17), (INT8, 40, 128)],
    ids=str,
)
def test_each_path(every_path, dtype, depth, k):
    check(*integers(70, 2600, depth, dtype), k, transpose_b=k != 100)


@pytest.mark.parametrize(
    ("m", "n", "k"), [(1, 1, 1), (3, 7, 7), (1, 40_000, 16), (1100, 200, 4), (2, 5000, 300)]
)
def test_shapes(m, n, k):
    check(*integers(m, n, 16), k)


def test_a_k_that_is_most_of_a_long_row():
    check(
        *integers(5, 700, 16),
        700,
        () if HAS_GPU_KERNELS else ("matmul_reduce",),
        exclude_diagonal=True,
    )


@pytest.mark.parametrize("direction", [1, -1, 0])
@pytest.mark.parametrize("k", [5, 128])
def test_sorted_and_constant_rows(direction, k):
    check(
        *(np.zeros(s, BF16) for s in [(9, 8), (8, 9000)]),
        k,
        bias=direction * np.arange(9000, dtype=F32),
    )


def test_the_best_all_fall_to_one_thread():
    bias = np.where(np.arange(6000) % 8 == 0, 1000, 0).astype(F32)
    check(*integers(17, 6000, 8), 100, bias=bias)


@pytest.mark.parametrize("largest", [True, False])
@pytest.mark.parametrize("mask", [(1500,), (2, 20, 1500), (20, 1)], ids=str)
def test_masks_infinities_and_nan(largest, mask):
    (a, b), rng = integers(20, 1500, 8, batch=(2,)), np.random.default_rng(1)
    a[0, 3, 0] = np.nan
    bias = rng.choice(np.array([-np.inf, np.inf, np.nan, 0], F32), 1500, p=[0.4, 0.4, 0.05, 0.15])
    where = rng.random(mask) < (0.5 if mask[-1] == 1 else 0.008)
    check(a, b, 12, bias=bias, where=where, exclude_diagonal=True, largest=largest)


@pytest.mark.parametrize("largest", [True, False])
def test_the_whole_epilogue(largest):
    a, b = integers(33, 808, 16)
    residual = np.random.default_rng(1).integers(0, 50, (33, 808)).astype(BF16)
    check(
        a,
        b,
        9,
        scale=-0.5,
        bias=residual[:, :1],
        activation="relu",
        residual=residual,
        largest=largest,
    )


@hypothesis.settings(max_examples=12)
@hypothesis.given(
    st.integers(1, 300),
    st.integers(1, 3000),
    st.integers(1, 150),
    st.integers(1, 128),
    st.sampled_from(FLOATS),
    st.booleans(),
)
def test_random_problems(m, n, depth, k, dtype, excludes):
    check(*integers(m, n, depth, dtype, limit=3), min(k, n), exclude_diagonal=excludes)


@pytest.mark.large
@pytest.mark.skipif(jax.default_backend() == "cpu", reason="takes minutes on a CPU")
@pytest.mark.parametrize(("m", "n", "k"), [(300, 300_000, 100), (200_000, 300, 8)])
def test_large_problems(every_path, m, n, k):
    check(*integers(m, n, 64), k)


def test_it_equals_lax_top_k():
    a, b = factors(30, 900, 20, F64)
    for module in (jax_ops, jax_ops.reference):
        assert_same(module.matmul_top_k(a, b, 6), tuple(jax.lax.top_k(a @ b, 6)))
    assert jax_ops.matmul_top_k(a, b, 0)[0].shape == (30, 0)


def test_gradients_are_those_of_the_chosen_elements():
    a, b = factors(300, 7, 5, F32, batch=(2,))

    def call(module):
        return lambda a, b, scale, bias: module.matmul_top_k(
            a,
            b[0],
            7,
            scale=scale,
            bias=bias,
            activation="tanh",
            exclude_diagonal=True,
            largest=False,
            precision="highest",
        )[0].clip(max=9)

    point = a, b, F32.type(0.4), b[1, 0]
    compiled = compile_with(["matmul_reduce"], gradient(call(jax_ops)), *point)
    assert_same_bits(compiled(*point), compiled(*point))
    exact = gradient(call(jax_ops.reference))(*(np.asarray(p, F64) for p in point))
    for found, expected in zip(compiled(*point), exact, strict=True):
        assert_near(found, np.asarray(expected), 2e-5)


@every_mesh
@pytest.mark.parametrize("name", ["matmul_top_k", "nearest_neighbors"])
def test_with_the_points_sharded_only_candidates_travel(kinds, name):
    mesh, (a, b) = make_mesh(kinds), factors(6, 14, 5, F64)
    flags = (
        {"exclude_diagonal": True, "transpose_b": True} if "top" in name else {"exclude_self": True}
    )

    def step(module):
        def search(a, b):
            return getattr(module, name)(a, b, 9, where=np.arange(14) % 5 > 0, **flags)

        return jax.jit(lambda *arrays: (search(*arrays), gradient(search)(*arrays)))

    with jax.set_mesh(mesh):
        placed = place([a, b.T], mesh, [P("a"), P("b")])
        compiled = step(jax_ops).lower(*placed).compile()
    assert "jax_ops_matmul_reduce" in compiled.as_text()
    assert not re.search(r"\[(14,5|6,5)\].* all-gather", compiled.as_text())
    assert_same(compiled(*placed), step(jax_ops.reference)(a, b.T))


@pytest.mark.parametrize(
    ("k", "message"), [(6, "pass a k from 0 to 5"), (-1, "k is -1"), (2.0, "pass an int")]
)
def test_a_wrong_k(k, message):
    with pytest.raises((TypeError, ValueError), match=message):
        jax_ops.matmul_top_k(*integers(2, 5, 3), k)
