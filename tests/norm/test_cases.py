"""Shapes that other libraries test with, and faults that users of such kernels have met."""

import hypothesis
import hypothesis.strategies as st
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_ops
from tests.norm.judge import BOTH, Call, check, exact_norm, random_call
from tests.support import (
    BF16,
    F16,
    F32,
    F64,
    FLOATS,
    TOLERANCE,
    assert_near,
    assert_same,
    assert_same_bits,
    compile_with,
    normal,
    run_with,
    wide,
)

both_norms = pytest.mark.parametrize("center", [False, True], ids=["rms", "layer"])

INFINICORE_SHAPES = [(1, 4), (2, 4), (2, 2, 4), (16, 2048), (15, 3584), (4, 4, 2048), (15, 8192)]
INFINICORE_DTYPES = [(a, b) for a in (F16, BF16) for b in (F16, BF16, F32)] + [
    (F32, F32),
    (F64, F64),
]
# fmt: off
CK_TILE_SHAPES = [
    (99, 13), (17, 16), (1, 100), (4, 128), (80, 127), (22, 255), (7, 599), (19, 512), (33, 313),
    (11, 510), (171, 676), (91, 636), (12, 768), (100, 766), (31, 1024), (64, 1000), (8, 1501),
    (3, 1826), (5, 2040), (7, 2734), (1, 3182), (9, 4096), (3, 8192), (1, 10547), (3, 17134),
    pytest.param((3328, 4096), marks=pytest.mark.large),
]
# fmt: on


@pytest.mark.parametrize("shape", INFINICORE_SHAPES, ids=str)
@pytest.mark.parametrize(("dtype", "weight_dtype"), INFINICORE_DTYPES, ids=str)
def test_infinicore(shape, dtype, weight_dtype):
    rng = np.random.default_rng(0)
    x, residual = (rng.uniform(0, 0.01, shape).astype(dtype) for _ in range(2))
    weight = rng.uniform(0, 1, shape[-1]).astype(weight_dtype)
    check(Call(False, {"x": x, "residual": residual, "weight": weight}))


@pytest.mark.parametrize("shape", CK_TILE_SHAPES, ids=str)
def test_ck_tile(shape):
    check(random_call(True, shape, F16, weight=F16, bias=F16))
    check(random_call(True, shape, BF16, residual=BF16, weight=F32, bias=F32, x_bias=BF16))


@pytest.mark.parametrize(
    "width", [1, 2, 7, 9, 17, 33, 65, 129, 257, 513, 769, 1025, 2049, 4097, 8193, 12289, 16385]
)
@pytest.mark.parametrize("dtype", [BF16, F32], ids=str)
def test_a_width_just_above_each_tile(width, dtype):
    check(random_call(True, (19, width), dtype, residual=dtype, weight=F32, bias=dtype))


@pytest.mark.parametrize("width", [37, 1000, 16384, 40001])
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@both_norms
def test_each_path(every_path, center, dtype, width):
    check(random_call(center, (10, width), dtype, residual=dtype, weight=dtype, bias=F16))


@pytest.mark.parametrize("width", [65536, 131073, 262144, 300007])
@both_norms
def test_very_wide_rows(center, width):
    check(random_call(center, (3, width), BF16, weight=F32, bias=F32))


@pytest.mark.parametrize(
    "shape",
    [
        (3000, 24),
        (500, 768),
        (70, 4097),
        *(
            pytest.param(shape, marks=pytest.mark.large)
            for shape in [(200_000, 128), (20_000, 1000), (3000, 5121), (1100, 16384), (150, 65536)]
        ),
    ],
    ids=str,
)
def test_many_rows_to_a_team(shape):
    check(random_call(True, shape, BF16, residual=BF16, weight=F32, bias=F32))
    check(random_call(False, shape, BF16, residual=F32, weight=F32))


@pytest.mark.large
def test_more_than_65535_groups():
    call = random_call(True, (70_000, 2, 8), F32)
    call.arrays["weight"] = normal(np.random.default_rng(2), (70_000, 1, 8))
    check(call)


@pytest.mark.large
def test_more_than_2_to_the_31_elements():
    width, period = 4096, 7
    repeats = 2**31 // (width * period) + 2
    call = random_call(False, (period, width), BF16, weight=F32)
    pattern, weight = call.arrays.values()

    def sampled(pattern, weight):
        x = jnp.tile(pattern.view(jnp.uint16), (repeats, 1)).view(BF16)
        y, pullback = jax.vjp(jax_ops.rms_norm, x, weight)
        d_x, d_weight = pullback(x)
        return y[-period:], d_x[-period:], d_weight

    y, d_x, d_weight = run_with(["norm", "norm_backward"], sampled, pattern, weight)
    last = wide(pattern)
    expected, pullback = jax.vjp(jax_ops.reference.rms_norm, last, wide(weight))
    assert_near(y, wide(expected), 6e-3, axis=-1)
    assert_near(d_x, wide(pullback(last)[0]), 6e-3, axis=-1)
    assert_near(d_weight, wide(pullback(last)[1]) * repeats, 1e-3)


@both_norms
def test_float16_values_whose_squares_overflow(center):
    call = random_call(center, (5, 1024), F32, weight=F16)
    call.arrays["x"] = (8000 + 100 * call.arrays["x"]).astype(F16)
    check(call)


@pytest.mark.parametrize("width", [100, 4096, 300_000])
def test_unit_noise_on_a_mean_of_2000(width):
    call = random_call(True, (4, width), F32, weight=F32)
    call.arrays["x"] += 2000
    check(call, tolerance=2e-4)


@pytest.mark.parametrize(("dtype", "mean"), [(F32, 2000), (F64, 1e9)], ids=str)
@pytest.mark.parametrize(
    ("shape", "axis"),
    [((5, width), 1) for width in (24, 777, 4096, 40_000, 300_000)]
    + [(shape, 0) for shape in [(200, 64), (3000, 40), (300, 7)]],
    ids=str,
)
def test_the_gradient_about_a_large_mean_sums_to_zero(every_path, shape, axis, dtype, mean):
    """A linear layer before the norm multiplies that sum by the mean of its own input."""
    rng = np.random.default_rng(0)
    noise = normal(rng, shape, dtype)
    x, d_y = noise + dtype.type(mean), noise + normal(rng, shape, dtype, mean=2)

    def d_x(x, d_y):
        return jax.vjp(lambda x: jax_ops.layer_norm(x, axis=axis), x)[1](d_y)[0]

    found = wide(run_with(BOTH, d_x, x, d_y))
    assert np.abs(found.mean(axis)).max() < 32 * np.finfo(dtype).eps
    assert_near(found, exact_norm(wide(x), axis, True, wide(d_y))[1], 2 * TOLERANCE[F32], axis=axis)


@pytest.mark.parametrize("dtype", [F16, BF16], ids=str)
@pytest.mark.parametrize("width", [24, 777, 4096, 40_000, 300_000])
def test_16_bit_rows_with_small_and_large_means(width, dtype):
    means = np.float32([0, 300, 1.9, -2.1, 30, 0.5, -8])[:, None]
    call = random_call(True, (len(means), width), F32, weight=F32)
    call.arrays["x"] = (call.arrays["x"] - 0.5 + means).astype(dtype)
    check(call)


@pytest.mark.parametrize("width", [24, 777, 4096, 40_000])
def test_constant_16_bit_rows_leave_their_neighbours_bits_alone(width):
    x = normal(np.random.default_rng(0), (10, width), BF16, mean=1)
    before = run_with(["norm"], lambda x: jax_ops.layer_norm(x, return_stats=True), x.copy())
    x[::2] = np.float32([[0], [0.1], [-1234], [2.0**62], [2.0**100]])
    after = jax_ops.layer_norm(x, return_stats=True)
    assert not after[0][::2].any()
    np.testing.assert_allclose(after[1].inv_std[::2], 1000, 1e-5)
    assert_same_bits(*jax.tree.map(lambda a: a[1::2], (after, before)))


@pytest.mark.parametrize("width", [10_547, 17_134, 20_008, 100_003])
@pytest.mark.parametrize("dtype", [F16, BF16], ids=str)
def test_constant_16_bit_rows_whose_sum_is_rounded(every_path, dtype, width):
    x = np.repeat(np.float32([[8004], [2047], [-1021], [255]]), width, 1).astype(dtype)
    assert not np.any(run_with(["norm"], jax_ops.layer_norm, x))
    assert not np.any(run_with(["norm"], jax_ops.add_layer_norm, x, np.zeros_like(x))[0])


@pytest.mark.parametrize("width", [5, 777, 20_001])
def test_constant_and_zero_rows(every_path, width):
    x = np.repeat(np.float32([[0], [0.1], [-1234.567], [3e8]]), width, 1)
    assert not np.any(run_with(["norm"], jax_ops.layer_norm, x))
    exact = wide(x) / np.sqrt(np.square(wide(x)) + 1e-6)
    assert_near(run_with(["norm"], jax_ops.rms_norm, x), exact, 1e-5, axis=-1)


@pytest.mark.parametrize("dtype", [F16, BF16], ids=str)
def test_total_is_rounded_to_nearest_even_for_every_value(every_path, dtype):
    x = np.arange(2**16, dtype=np.uint16).view(dtype).reshape(64, -1)
    with np.errstate(all="ignore"):
        residual = (x.astype(F32) * normal(np.random.default_rng(0), x.shape)).astype(dtype)
        exact = (x.astype(F32) + residual.astype(F32)).astype(dtype).astype(F32)
        # XLA's CPU threads flush float32 subnormals, which only bfloat16 reaches.
        flushed = np.abs(x.astype(F32)) < 1e-30
    total = np.asarray(run_with(["norm"], jax_ops.add_rms_norm, x, residual)[1]).astype(F32)
    np.testing.assert_array_equal(total[~flushed], exact[~flushed])


def test_y_is_the_norm_of_the_rounded_total():
    x, residual = random_call(True, (4, 300), BF16, residual=BF16).arrays.values()
    for module in (jax_ops, jax_ops.reference):
        y, total = jax.jit(lambda x, r, f=module.add_layer_norm: f(x, r, dtype=F32))(x, residual)
        assert_same(y, module.layer_norm(total, dtype=F32), 1e-6)


def test_an_operand_that_is_a_slice_of_a_larger_buffer():
    flat = normal(np.random.default_rng(0), 5000, BF16)

    def sliced(module):
        def function(flat, start):
            x = jax.lax.dynamic_slice(flat, (start,), (6 * 104,)).reshape(6, 104)
            return module.add_rms_norm(x, flat[1:625].reshape(6, 104), flat[3:107])

        return function

    expected = sliced(jax_ops.reference)(flat, 7)
    assert_same(run_with(["norm"], sliced(jax_ops), flat, 7), expected, 1e-2)


@pytest.mark.parametrize("width", [15, 4099])
def test_shared_operands_that_are_aligned_differently(width):
    """With an odd width, a shared x and the batch's y do not start at the same place in a pack."""
    rng = np.random.default_rng(0)
    x, residual, weight = (normal(rng, s, BF16) for s in [(3, width), (5, 3, width), (5, width)])

    def step(module):
        def loss(*arrays):
            y, total = jax.vmap(module.add_layer_norm, (None, 0, 0))(*arrays)
            return jnp.sum(jnp.sin(y.astype(F32)) * total)

        return jax.grad(loss, (0, 1, 2))

    actual = run_with(["norm", "norm_backward"], step(jax_ops), x, residual, weight)
    assert_same(actual, jax.jit(step(jax_ops.reference))(x, residual, weight), 3e-2)


def test_members_gradients_of_a_shared_x_are_summed_before_rounding():
    """Each overflows float16, and they nearly cancel."""
    x, weights = np.float16([0.01, -0.01, 0.02, 0]), np.float16([[1] * 4, [-0.99] * 4])

    def d_x(module):
        y, pullback = jax.vjp(lambda x: jax.vmap(module.rms_norm, (None, 0))(x, weights), x)
        return pullback(jnp.full_like(y, 2000))

    assert_same(d_x(jax_ops), d_x(jax_ops.reference), 2e-3)


@pytest.mark.parametrize("width", [4100, 4101])
def test_the_gradient_of_huge_constant_rows(width):
    x = np.full((2, width), 2.0**110, F32)
    cotangent = normal(np.random.default_rng(0), x.shape)
    (d_x,) = jax.vjp(lambda x: jax_ops.layer_norm(x, epsilon=1e-12), x)[1](cotangent)
    assert_near(d_x, (wide(cotangent) - wide(cotangent).mean(1, keepdims=True)) * 1e6, 2e-5)


@pytest.mark.parametrize("width", [16384, 32768, 65536, 131072])
def test_rows_that_fill_blocks_of_512_to_4096_threads(width):
    check(random_call(False, (2, width), F16, residual=F16, weight=F32))


def test_unused_results_are_not_computed():
    x, weight = random_call(True, (8, 96), F32, weight=F32).arrays.values()
    inference = compile_with(["norm"], lambda x: jax_ops.layer_norm(x, return_stats=True)[0], x)
    assert 'results = "y"' in inference.as_text().replace('\\"', '"')

    def frozen(x, weight):
        return jax.grad(lambda *a: jnp.sin(jax_ops.layer_norm(*a)).sum(), (0, 1))(x, weight)[0]

    assert "d_weight" not in compile_with(["norm", "norm_backward"], frozen, x, weight).as_text()


@pytest.mark.parametrize("width", [128, 4097, 65536])
def test_the_gradient_needs_little_temporary_memory(width):
    x = jax.ShapeDtypeStruct((2**27 // width, width), BF16)
    weight = jax.ShapeDtypeStruct((width,), F32)

    def both(x, weight, bias, cotangent):
        y, pullback = jax.vjp(jax_ops.layer_norm, x, weight, bias)
        return y, pullback(cotangent)

    compiled = compile_with(["norm", "norm_backward"], both, x, weight, weight, x)
    assert compiled.memory_analysis().temp_size_in_bytes < 0.1 * 2**28


def test_rows_do_not_affect_each_other():
    x, weight = random_call(True, (40, 256), BF16, weight=F32).arrays.values()
    order = np.random.default_rng(0).permutation(40)
    compiled = compile_with(["norm"], jax_ops.layer_norm, x, weight)
    assert_same_bits(compiled(x[order], weight), compiled(x, weight)[order])


@hypothesis.given(st.data())
def test_any_shapes_dtypes_and_options(data):
    draw, floats = data.draw, st.sampled_from(FLOATS)
    leading = tuple(draw(st.lists(st.integers(1, 6), max_size=3)))
    shape = (*leading, draw(st.integers(1, 40) | st.integers(41, 3000)))
    rng = np.random.default_rng(draw(st.integers(0, 99)))
    arrays = {"x": normal(rng, shape, draw(floats))}
    parameters = ["weight", "bias"]
    if draw(st.booleans()):
        arrays["residual"] = normal(rng, shape, draw(floats))
        parameters.append("x_bias")
    for name in draw(st.lists(st.sampled_from(parameters), unique=True)):
        per_example = tuple(draw(st.sampled_from([1, size])) for size in leading)
        prefix = draw(st.sampled_from([(), per_example]))
        arrays[name] = normal(rng, (*prefix, shape[-1]), draw(floats))
    options = {
        "epsilon": draw(st.sampled_from([1e-6, 0.1])),
        "weight_offset": draw(st.sampled_from([0.0, 1.0])),
        "dtype": draw(floats),
    }
    check(Call(draw(st.booleans()), arrays, options))


@pytest.mark.parametrize("module", [jax_ops, jax_ops.reference], ids=["kernel", "reference"])
def test_one_huge_channel_costs_the_others_no_accuracy(module):
    x = np.random.default_rng(0).standard_normal((4, 4096), np.float32)
    x[:, 0] = 1e4
    centered = wide(x) - wide(x).mean(1, keepdims=True)
    exact = centered / np.sqrt(centered.var(1, keepdims=True) + 1e-6)
    assert_near(module.layer_norm(x)[:, 1:], exact[:, 1:], 1e-5, axis=1)
