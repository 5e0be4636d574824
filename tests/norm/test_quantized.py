"""Norms with a quantized result."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_ops
from jax_ops._src.norm import quantize
from tests.norm.judge import draw, exact_norm
from tests.support import (
    BF16,
    F16,
    F32,
    F64,
    TOLERANCE,
    assert_near,
    assert_same_bits,
    run_with,
    wide,
)


def check_quantized(
    shape, dtype, to, axis=-1, kernels=("norm",), *, stream=None, adds=True, **options
):
    x, residual = draw(shape, shape, dtype=dtype)
    weight, smooth = draw(*[shape[axis:][:1]] * 2)
    x[0], residual[0] = 0, 0

    def function(x, residual, weight, smooth):
        own = {"smooth": smooth, "quantize": to, "axis": axis, **options}
        if adds:
            return jax_ops.add_rms_norm(x, residual, weight, **own)
        return jax_ops.rms_norm(x, weight, **own), x

    (values, scale), total, *_ = run_with(
        kernels, function, x, residual.astype(stream or dtype), weight, smooth
    )
    assert_near(total, wide(x) + adds * wide(residual), TOLERANCE[dtype])
    y = exact_norm(wide(total), axis, False)[0] * (wide(weight) * smooth).reshape(
        -1, *[1] * (-1 - axis)
    )
    largest = 127 if to == np.int8 else float(jnp.finfo(to).max)
    assert (values.dtype, scale.dtype) == (to, F32)
    np.testing.assert_allclose(scale, np.abs(y).max(axis, keepdims=True) / largest, 1e-5, 1e-37)
    assert np.isfinite(1 / scale).all()

    def rounded(factor):
        scaled = (y / wide(scale) * factor).clip(-largest, largest)
        return wide(np.round(scaled) if to == np.int8 else scaled.astype(F32).astype(to))

    assert ((wide(values) == rounded(1 + 1e-5)) | (wide(values) == rounded(1 - 1e-5))).all()


@pytest.mark.parametrize("to", quantize.TYPES, ids=str)
@pytest.mark.parametrize("return_stats", [False, True], ids=["walk", "hold"])
def test_each_path_to_each_type(every_path, to, return_stats):
    check_quantized((9, 1024), BF16, to, return_stats=return_stats)


@pytest.mark.parametrize(
    ("shape", "dtype", "options"),
    [
        ((3001, 40), F16, {"adds": False}),
        ((1100, 3584), BF16, {"adds": False}),
        ((1100, 768), BF16, {"stream": F32}),
        ((70, 20_000), F32, {}),
        pytest.param((20_003, 3584), BF16, {"adds": False}, marks=pytest.mark.large),
    ],
    ids=range(5),
)
def test_many_quantized_rows_to_a_team(shape, dtype, options):
    check_quantized(shape, dtype, quantize.TYPES[0], **options)


@pytest.mark.parametrize(
    ("size", "weight"), [(1e-36, 1), (1e-20, 0.02), (1e17, 3), (1e17, 1e25), (1e-9, 1e37)]
)
def test_quantized_rows_and_weights_of_any_size(size, weight):
    x, weights = np.linspace(-size, size, 64, dtype=F32)[None], np.full(64, weight, F32)
    values, scale = run_with(["norm"], lambda *a: jax_ops.rms_norm(*a, quantize="int8"), x, weights)
    np.testing.assert_array_equal(values[0], np.round(np.linspace(-127, 127, 64)))
    np.testing.assert_allclose(scale, exact_norm(wide(x), -1, False)[0].max() * weight / 127, 1e-5)


@pytest.mark.parametrize(
    ("weight", "smooth", "epsilon"),
    [
        (2.5, 1, 1e-6),
        (1, 1, 0),
        (1e25, 1, 1e-6),
        (1e36, 1e-9, 1e-12),
        (1e30, 1e30, 1e-6),
        (3e38, 1e-30, 1e-6),
        (1e-25, 1e20, 1e-6),
        (np.inf, 1, 1e-6),
    ],
)
@pytest.mark.parametrize("return_stats", [False, True], ids=["walk", "hold"])
@pytest.mark.parametrize(
    ("width", "dtype", "to"),
    [(40, F32, "float8_e5m2"), (2000, BF16, "int8"), (17_008, BF16, "float8_e4m3fn")],
    ids=str,
)
def test_extreme_rows_quantize_as_in_the_reference(
    weight, smooth, epsilon, return_stats, width, dtype, to
):
    sizes = np.float32([1, 0, 1e-30, 1e-30, 1e-9, 1, 1e16, 1e30, 3e38, 1])[:, None]
    x = np.resize(np.float32([1, -0.625, 0.390625]), width) * sizes
    x[3:, 5] = 0  # Times infinity, it is NaN.
    arrays = x.astype(dtype), np.full(width, weight, F32), np.full(width, smooth, F32)

    def function(module):
        options = {"quantize": to, "epsilon": epsilon, "return_stats": return_stats}
        return lambda x, weight, smooth: module.rms_norm(x, weight, smooth=smooth, **options)

    values, scale, *_ = jax.tree.leaves(run_with(["norm"], function(jax_ops), *arrays))
    expected = jax.tree.leaves(function(jax_ops.reference)(*arrays))
    np.testing.assert_array_equal(wide(values), wide(expected[0]))
    np.testing.assert_allclose(scale, expected[1], 1e-5)


def test_an_extreme_row_leaves_its_neighbours_bits_alone():
    (x, weight), function = draw((64, 32), 32), partial(jax_ops.rms_norm, quantize="int8")
    before = run_with(["norm"], function, x.copy(), weight)
    x[::2] = np.nan
    assert_same_bits(*([a[1::2] for a in own] for own in (function(x, weight), before)))


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_a_row_that_is_not_finite_has_no_scale(bad):
    x = np.ones((2, 64), F32)
    x[1, 9] = bad
    values, scale = run_with(["norm"], lambda x: jax_ops.rms_norm(x, quantize="int8"), x)
    assert values.tolist() == [[127] * 64, [0] * 64]
    np.testing.assert_allclose(scale, [[1 / 127], [np.nan]], 1e-5)


@pytest.mark.parametrize(
    ("width", "dtype"),
    [(13, F32), (768, F32), (1501, F16), (3182, F64), (17134, BF16), (70_000, BF16)],
    ids=str,
)
@pytest.mark.parametrize("return_stats", [False, True], ids=["walk", "hold"])
def test_quantized_widths(width, dtype, return_stats):
    check_quantized((3, width), dtype, quantize.TYPES[width % 4], return_stats=return_stats)


@pytest.mark.parametrize("width", [64, 2048, 40_000])
def test_a_quantized_layer_norm_with_a_large_mean(width):
    (x,), (weight, bias) = draw((5, width), dtype=F16, mean=50), draw(width, width)
    (values, scale), stats = run_with(
        ["norm"],
        lambda *a: jax_ops.layer_norm(*a, quantize="int8", return_stats=True),
        x,
        weight,
        bias,
    )
    y = exact_norm(wide(x), -1, True)[0] * weight + bias
    assert (np.abs(wide(values) * wide(scale) - y) <= 0.51 * wide(scale)).all()
    assert_near(stats.mean, wide(x).mean(-1, keepdims=True), 1e-6)


def test_quantized_down_the_columns():
    check_quantized((3, 20, 6), F32, quantize.TYPES[0], axis=-2, kernels=())


def test_halves_round_to_even_and_nan_stays_in_its_row():
    x, bias = np.zeros((2, 8), F32), np.float32([127, 0.5, 1.5, 2.5, -0.5, -1.5, 3, -127])
    x[1, 2] = np.nan
    for module in (jax_ops, jax_ops.reference):
        values, scale = module.layer_norm(x, None, bias, quantize="int8")
        assert values.tolist() == [[127, 0, 2, 2, 0, -2, 3, -127], [0] * 8]
        np.testing.assert_array_equal(scale, [[1], [np.nan]])
        with pytest.raises(TypeError, match="quantize cannot be differentiated"):
            jax.grad(lambda x, f=module.rms_norm: f(x, quantize="int8").values.astype(F32).sum())(x)
