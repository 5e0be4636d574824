"""Shapes that other libraries test with, and faults that users of such kernels have met."""

import hypothesis
import hypothesis.strategies as st
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_ops
from jax_ops._src.core.unary import UNARY
from tests.matmul.judge import INT4, INT8, OPS, check, exact_product, factors
from tests.support import (
    BF16,
    EMULATED,
    F16,
    F32,
    F64,
    FLOATS,
    assert_near,
    assert_same,
    compile_with,
    normal,
    run_with,
)

OWN_KERNELS = [("max",), ("max", "argmax"), ("argmin",), ("logsumexp",)]
ALL_BUT_PROD = tuple(op for op in OPS if op != "prod")
every_epilogue = pytest.mark.parametrize(
    "ops", [*OWN_KERNELS, ALL_BUT_PROD], ids=lambda ops: ops[-1] + str(len(ops))
)


def large(*sizes):
    return [pytest.param(each, marks=pytest.mark.large) for each in sizes]


@pytest.mark.parametrize(
    "sizes",
    [
        (1, 1, 1), (512, 256, 128), (500, 200, 128), (513, 193, 192),
        *large((1024, 1024, 1024), (1024, 1152, 192), (2048, 640, 640)),
        *large((3840, 128, 4096), (8192, 320, 320)),
        *large((4096, 1, 1024), (2048, 204, 1000), (512, 360, 1024), (360, 4096, 512)),
    ],
    ids=str,
)  # fmt: skip
def test_composable_kernel_and_triton(sizes):
    (m, n, _), rng = sizes, np.random.default_rng(0)
    check(*factors(*sizes, F16), ("max",))
    check(
        *factors(*sizes, BF16),
        ("mean", "mean_squares"),
        bias=normal(rng, n, BF16),
        activation="relu",
        residual=normal(rng, (m, n), BF16),
        return_product=True,
    )


@pytest.mark.large
def test_four_large_batches():
    check(*factors(2048, 1920, 2048, F16, batch=(4,)), ("max",))


@pytest.mark.parametrize("dtype", [*FLOATS, INT8, INT4], ids=str)
@every_epilogue
def test_each_path(every_path, ops, dtype):
    check(*factors(140, 530, 72, dtype), ops)


@pytest.mark.parametrize("k", [8, 64, 100, 300])
@every_epilogue
def test_each_depth_with_scale_bias_and_masks(ops, k):
    rng = np.random.default_rng(0)
    check(
        *factors(270, 600, k, BF16),
        ops,
        scale=-0.7,
        bias=normal(rng, 600),
        where=rng.random(600) < 0.6,
        exclude_diagonal=True,
    )


@pytest.mark.large
@pytest.mark.parametrize("k", [64, 128, 272])
@pytest.mark.parametrize("ops", OWN_KERNELS, ids=str)
def test_many_items_to_a_block(ops, k):
    a, b = factors(300 if k < 200 else 200, 800, k, BF16, batch=(90,))
    check(a, b[0] if k == 128 else b, ops)


@pytest.mark.large
def test_rows_in_several_bands():
    check(*factors(2304, 600, 4096, BF16), ("max", "argmax"))


@pytest.mark.parametrize("transpose_a", [False, True])
@pytest.mark.parametrize("transpose_b", [False, True])
@pytest.mark.parametrize("axis", [-1, -2])
def test_transposes_and_axes(transpose_a, transpose_b, axis):
    options = {"transpose_a": transpose_a, "transpose_b": transpose_b, "axis": axis}
    check(*factors(70, 90, 33, F16), ("argmax",), **options)
    check(*factors(9, 13, 300, F32), OPS, **options, return_product=True)


@pytest.mark.parametrize("dtype", [F16, BF16, F32, INT8], ids=str)
@pytest.mark.parametrize(
    "sizes", [(3, 520, 64), (256, 1000, 128), (200, 264, 336), (512, 77, 400)], ids=str
)
def test_either_layout_of_b_on_the_tensor_cores(sizes, dtype):
    for transpose_b, ops in [(False, ("argmax",)), (False, ("var", "max")), (True, ("logsumexp",))]:
        check(*factors(*sizes, dtype), ops, transpose_b=transpose_b, precision=None)


@pytest.mark.parametrize("dtype", [F16, BF16], ids=str)
@pytest.mark.parametrize("n", [8, 264, 302, 599])
def test_the_returned_product(every_path, n, dtype):
    a, b = factors(141, n, 40, dtype, batch=(2,))
    check(
        a,
        b,
        ("max",),
        return_product=True,
        residual=normal(np.random.default_rng(0), (141, n), dtype),
    )


@pytest.mark.parametrize(
    "shape", [(1, 70), (5, 3, 1), (4, 5, 3, 70), (4, 1, 3, 70), (4, 5, 1, 70), (3, 70)], ids=str
)
def test_batches_that_share_b(shape):
    a, b = factors(3, 70, 16, BF16, batch=(4, 5))
    bias = normal(np.random.default_rng(0), shape, BF16)
    check(a, b[0, 0], ("argmax", "mean"), bias=bias, where=bias < 1, return_product=True)
    check(a, b[:, :1], ("max",), bias=bias)


@pytest.mark.parametrize("axis", [-1, -2])
def test_a_few_rows_need_no_copy_of_a_large_operand(axis):
    """On a GPU, XLA forms this product, which is the smaller."""
    a, b = factors(3, 4099, 520, BF16)
    a, b = (a, b) if axis == -1 else (b.T, a.T)
    where = np.random.default_rng(0).random((len(a), b.shape[1])) < np.expand_dims(
        [0, 0.5, 1], axis
    )
    options = {"axis": axis, "transpose_a": axis == -2, "where": where, "exclude_diagonal": True}
    on_cpu = jax.default_backend() == "cpu" and not EMULATED
    check(a, b, OPS, kernels=["matmul_reduce"] * on_cpu, return_product=True, **options)


@pytest.mark.parametrize("slope", [0.01, 1.0, -1.0])
def test_logsumexp_of_sorted_rows(every_path, slope):
    check(*factors(9, 3000, 16, BF16), ("logsumexp",), bias=(slope * np.arange(3000)).astype(F32))


@pytest.mark.parametrize(
    "precision", [None, "high", jax.lax.DotAlgorithmPreset.TF32_TF32_F32], ids=str
)
@pytest.mark.parametrize("ops", [("max",), ("logsumexp",), ("sum",)], ids=str)
def test_tf32(ops, precision):
    check(*factors(70, 300, 50, F32), ops, precision=precision)


def test_the_default_precision_can_be_set():
    a, b = factors(20, 30, 256, F32)
    with jax.default_matmul_precision("highest"):
        assert_near(jax_ops.matmul_reduce(a, b, "max"), exact_product(a, b)[0].max(1), 1e-6)


def test_integers_are_summed_exactly():
    """Partway through, the sum is too large for float32 to hold."""
    a = np.full((3, 4098), 127, np.int8)
    b = np.concatenate([np.full((2049, 2), 127), np.full((2048, 2), -127), [[1, 2]]]).astype(
        np.int8
    )
    np.testing.assert_array_equal(jax_ops.matmul_reduce(a, b, "max"), [127 * 129] * 3)


@every_epilogue
def test_padding_never_wins(ops):
    a, b = factors(5, 301, 16, BF16)
    check(np.abs(a), -np.abs(b), ops)


@every_epilogue
def test_rows_that_start_with_nothing_or_have_nothing(ops):
    a, b = factors(5, 900, 16, BF16)
    check(a, b, ops, where=np.arange(900) > 700)
    check(a, b, ops, where=np.zeros(900, bool))
    if ops == ("logsumexp",):
        bias = np.where(np.arange(900) > 700, 0, -np.inf).astype(F32)
        assert_same(
            jax_ops.matmul_reduce(a, b, ops, bias=bias),
            jax_ops.matmul_reduce(a, b[:, 701:], ops),
            1e-6,
        )


@pytest.mark.parametrize("special", [np.nan, np.inf, -np.inf, 3e38])
@every_epilogue
def test_special_values_are_as_in_the_reference(every_path, ops, special):
    a, b = factors(3, 700, 16, BF16)
    bias = np.zeros(700, F32)
    bias[[333, 600]] = special
    ops = tuple(
        op for op in ops if special != 3e38 or op in ("max", "argmax", "argmin", "logsumexp")
    )
    ours, expected = (
        jax.jit(lambda *x, m=m: m.matmul_reduce(*x[:2], ops, bias=x[2]))(a, b, bias)
        for m in (jax_ops, jax_ops.reference)
    )
    assert_same(ours, expected, 1e-5)


@pytest.mark.parametrize("ops", [("argmax",), ("argmin",), ("argmax", "argmin")], ids=str)
def test_the_first_of_equal_extremes_wins(every_path, ops):
    a, b = (x.astype(BF16) for x in factors(130, 37, 16, INT4))
    values = exact_product(a, b)[0]
    results = jax_ops.matmul_reduce(a, np.tile(b, (1, 30)), ops)
    np.testing.assert_array_equal(results, [getattr(values, op)(1) for op in ops])


def test_variance_of_unit_noise_on_a_large_mean():
    a, b = factors(4, 5000, 16, F32)
    result = jax_ops.matmul_reduce(a, b, "var", bias=np.float32(2000), precision="highest")
    assert_near(result, exact_product(a, b)[0].var(1), 2e-4)


def test_variance_under_an_additive_mask_is_infinite(every_path):
    a, b = factors(4, 601, 16, BF16)
    bias = np.zeros((4, 601), F32)
    bias[0, 300:] = bias[1, :300] = bias[2:, 100:200] = np.finfo(F32).min
    bias[2:, 500] = np.inf, np.nan
    result = run_with(
        ["matmul_reduce"],
        lambda a, b, bias: jax_ops.matmul_reduce(a, b, "var", bias=bias),
        a,
        b,
        bias,
    )
    np.testing.assert_array_equal(result, [np.inf, np.inf, np.nan, np.nan])


@pytest.mark.parametrize(
    ("dtype", "precision"), [(F32, None), (F32, "highest"), (F64, None)], ids=str
)
def test_every_activation(dtype, precision):
    bias = np.array(
        [[-np.inf, -30, -2.5, -0.5, -1e-4, 0, 0.24, 0.26, 0.75, 3, 30, np.inf, np.nan] * 23], dtype
    )
    a, b = np.ones((1, 1), dtype), np.zeros_like(bias)
    for name, function in UNARY.items():
        _, product = jax_ops.matmul_reduce(
            a, b, "sum", bias=bias, activation=name, return_product=True, precision=precision
        )
        np.testing.assert_allclose(
            product, function(jnp.asarray(bias, F64)), rtol=2e-6, atol=1e-12, err_msg=name
        )


@pytest.mark.parametrize("op", ["max", "logsumexp", "var"])
def test_the_product_is_not_stored(op):
    a, b = (jax.ShapeDtypeStruct((rows, 128), F32) for rows in (8192, 131072))
    compiled = compile_with(
        ["matmul_reduce"], lambda a, b: jax_ops.matmul_reduce(a, b, op, transpose_b=True), a, b
    )
    assert compiled.memory_analysis().temp_size_in_bytes < 0.01 * 4 * 8192 * 131072


@pytest.mark.skipif(jax.default_backend() == "cpu", reason="needs a GPU")
@pytest.mark.large
def test_a_product_that_xla_could_not_hold():
    a, b = factors(100_000, 1_000_000, 64, BF16)
    result = run_with(["matmul_reduce"], lambda a, b: jax_ops.matmul_reduce(a, b, "max"), a, b)
    assert_near(result[-20:], exact_product(a[-20:], b)[0].max(1), 1e-5)


@hypothesis.given(st.data())
def test_any_shapes_dtypes_and_options(data):
    draw, rng = data.draw, np.random.default_rng(0)
    m, n, k = (draw(st.integers(1, 9) | st.integers(10, limit)) for limit in (150, 600, 150))
    dtype = draw(st.sampled_from([*FLOATS, INT4]))
    a, b = factors(m, n, k, dtype, batch=(2, 3))
    a, b = (x[: draw(st.integers(1, 2)), : draw(st.sampled_from([1, 3]))] for x in (a, b))
    full = (*np.broadcast_shapes(a.shape[:2], b.shape[:2]), m, n)
    options = {
        name: draw(st.booleans())
        for name in ("transpose_a", "transpose_b", "exclude_diagonal", "return_product")
    }
    options |= {
        "axis": draw(st.sampled_from([-1, -2])),
        "scale": draw(st.sampled_from([1.0, -0.3])),
    }
    options["activation"] = draw(st.sampled_from(["identity", "relu", "tanh"]))
    for name in draw(st.lists(st.sampled_from(["bias", "residual", "where"]), unique=True)):
        shape = tuple(draw(st.sampled_from([1, size])) for size in full)
        options[name] = (
            rng.random(shape) < 0.7
            if name == "where"
            else normal(rng, shape, draw(st.sampled_from([F16, F32])))
        )
    check(
        a,
        b,
        tuple(draw(st.lists(st.sampled_from(ALL_BUT_PROD), min_size=1, max_size=3))),
        **options,
    )
