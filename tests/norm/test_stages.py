"""Norms over other axes, with dropout, and with a quantized result."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

import jax_ops
from jax_ops._src.norm import dropout, quantize
from tests.contract.test_sharding import collectives, every_mesh, make_mesh, place
from tests.support import (
    BF16,
    F16,
    F32,
    F64,
    TOLERANCE,
    assert_near,
    assert_same,
    compile_with,
    normal,
    run_with,
    wide,
)

BOTH = ["norm", "norm_backward"]
KEY = jax.random.key(7)


def draw(*shapes, dtype=F32, mean=0.0):
    rng = np.random.default_rng(0)
    return [normal(rng, shape, dtype, mean) for shape in shapes]


def exact_norm(total, axes, center, d_y=None, weight=1.0):
    """The normalized values, and the total's gradient."""
    centered = total - total.mean(axes, keepdims=True) if center else total
    inv_std = (np.square(centered).mean(axes, keepdims=True) + 1e-6) ** -0.5
    z = centered * inv_std
    g = (z if d_y is None else d_y) * weight
    return z, inv_std * (
        g - center * g.mean(axes, keepdims=True) - z * (g * z).mean(axes, keepdims=True)
    )


def check_axes(shape, axis, dtype, *, center=True, stream=None, parameter=None, kernels=BOTH):
    axes = tuple(sorted(np.atleast_1d(axis) % len(shape)))
    full = parameter or tuple(size if a in axes else 1 for a, size in enumerate(shape))
    own = parameter or tuple(shape[a] for a in axes)
    x, residual, d_y = draw(shape, shape, shape, dtype=dtype, mean=1.0)
    weight, bias, x_bias = draw(own, own, own)
    function = jax_ops.add_layer_norm if center else jax_ops.add_rms_norm

    def step(*arrays):
        (y, total, stats), pullback = jax.vjp(
            lambda x, r, w, b, c: function(x, r, w, b, x_bias=c, axis=axis, return_stats=True),
            *arrays,
        )
        return (
            y,
            total,
            stats,
            pullback((d_y, d_y.astype(total.dtype), jax.tree.map(jnp.zeros_like, stats))),
        )

    y, total, stats, gradients = run_with(
        kernels, step, x, residual.astype(stream or dtype), weight, bias, x_bias
    )
    weight, bias, x_bias = (wide(a).reshape(full) for a in (weight, bias, x_bias))
    tolerance = TOLERANCE[dtype]
    assert_near(total, wide(x) + x_bias + wide(residual), tolerance)
    z, d_total = exact_norm(wide(total), axes, center, wide(d_y), weight)
    assert_near(y, z * weight + bias, tolerance, axis=axes)
    assert stats.inv_std.shape == tuple(1 if a in axes else size for a, size in enumerate(shape))
    d_total += wide(d_y)
    shared = tuple(a for a, size in enumerate(full) if size == 1)
    exact = [
        d_total,
        d_total,
        *(a.sum(shared).reshape(own) for a in (wide(d_y) * z, wide(d_y), d_total)),
    ]
    for found, expected in zip(gradients, exact, strict=True):
        assert_near(found, expected, 2 * max(tolerance, TOLERANCE[found.dtype]))


@pytest.mark.parametrize(
    ("shape", "dtype"), [((3, 128, 8, 36), BF16), ((2, 37, 131), F32)], ids=str
)
def test_each_path_down_the_columns(every_path, shape, dtype):
    check_axes(shape, 1, dtype)


@pytest.mark.parametrize(
    ("shape", "axis", "dtype"),
    [
        ((3, 2100), 0, F32),
        ((2, 700, 3), 1, F16),
        ((2, 5, 6, 12), (1, 2), F64),
        ((4, 5, 6), (-1, 1), F32),
        ((4, 5, 6), (0, 2), F32),
        ((70, 40), 0, F16),
        ((2, 5, 1400), 1, BF16),
        ((2, 300, 44), 1, BF16),
        ((1200, 40), 0, F32),
    ],
    ids=str,
)
def test_any_axes(shape, axis, dtype):
    check_axes(shape, axis, dtype, center=dtype != F16)


def test_a_float32_stream_and_a_weight_for_each_example():
    check_axes((3, 24, 5, 8), 1, BF16, stream=F32, parameter=(3, 24, 1, 1))


def test_a_weight_for_each_column():
    check_axes((3, 24, 5), 1, F32, parameter=(1, 24, 5), kernels=())


def test_a_large_mean_down_the_columns():
    (x,) = draw((500, 16), mean=2000)
    x[:, 3] = 2000.1
    assert_near(
        run_with(["norm"], lambda x: jax_ops.layer_norm(x, axis=0), x),
        exact_norm(wide(x), 0, True)[0],
        2e-4,
    )


@pytest.mark.host
@pytest.mark.parametrize(
    ("axis", "weight"), [(1, (128,)), ((1, 2), (128, 64)), (-1, (16, 1, 1, 64))], ids=str
)
def test_nothing_is_transposed_or_expanded(axis, weight):
    def step(x, weight, d_y):
        y, pullback = jax.vjp(lambda *a: jax_ops.layer_norm(*a, axis=axis), x, weight)
        return y, pullback(d_y)

    x, weight = (jax.ShapeDtypeStruct(shape, F32) for shape in [(16, 128, 64, 64), weight])
    # A copy of x would take 32 MiB, and an H200's partial sums take 9.
    assert compile_with(BOTH, step, x, weight, x).memory_analysis().temp_size_in_bytes < 10 << 20


@every_mesh
def test_sharded_images_stay_sharded(kinds):
    mesh, (x, weight) = make_mesh(kinds), draw((4, 6, 8, 3), (6,), dtype=F64)
    with jax.set_mesh(mesh):
        placed = place([x, weight], mesh, [P("a", None, "b"), P()])
        compiled = compile_with(["norm"], lambda *a: jax_ops.layer_norm(*a, axis=1), *placed)
    assert collectives(compiled) == set()
    assert_same(compiled(*placed), jax_ops.reference.layer_norm(x, weight, axis=1))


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
    ],
    ids=range(4),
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


def test_squares_that_overflow_quantize_to_zeros_as_in_the_reference():
    x, weight = np.full((1, 64), 3e38, F32), np.full(64, 2.5, F32)
    found = run_with(["norm"], lambda *a: jax_ops.rms_norm(*a, quantize="int8"), x, weight)
    assert not found.values.any()
    assert found.scale == jax_ops.reference.rms_norm(x, weight, quantize="int8").scale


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


def test_an_infinite_inverse_deviation_gives_an_infinite_scale():
    x = np.full((1, 16), 1e-30, F32)
    assert jax_ops.rms_norm(x, np.ones(16, F32), epsilon=0, quantize="int8").scale == np.inf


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


@pytest.mark.parametrize(
    ("counter", "key", "expected"),
    [
        ([0] * 4, [0] * 2, [0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8]),
        ([2**32 - 1] * 4, [2**32 - 1] * 2, [0x408F276D, 0x41C83B0E, 0xA20BC7C6, 0x6D5451FD]),
        (
            [0x243F6A88, 0x85A308D3, 0x13198A2E, 0x03707344],
            [0xA4093822, 0x299F31D0],
            [0xD16CFE09, 0x94FDCCEB, 0x5001E420, 0x24126EA1],
        ),
    ],
    ids=["zeros", "ones", "pi"],
)
def test_philox_gives_the_known_answers_of_random123(counter, key, expected):
    found = dropout.philox(*(list(jnp.array(words, "uint32")) for words in (counter, key)))
    assert [int(word) for word in found] == expected


def check_dropout(shape, dtype, stream=None, rate=0.3):
    x, residual, d_y = draw(shape, shape, shape, dtype=dtype)
    options = {"dropout_rate": rate, "dropout_key": KEY}
    ones = np.ones(shape, F32)
    kept = wide(jax_ops.reference.add_rms_norm(ones, 0 * ones, **options)[1] != 0) / (1 - rate)

    def step(*arrays):  # d_y is compiled in, and so has no padding for a kernel to read.
        (y, total), pullback = jax.vjp(
            lambda x, r, c: jax_ops.add_layer_norm(x, r, x_bias=c, **options), *arrays
        )
        return y, total, pullback((d_y, jnp.zeros_like(total)))

    y, total, gradients = run_with(BOTH, step, x, residual.astype(stream or dtype), x[0])
    tolerance = TOLERANCE[dtype]
    assert_near(total, (wide(x) + wide(x[:1])) * kept + wide(residual), tolerance, axis=-1)
    z, d_total = exact_norm(wide(total), -1, True, wide(d_y))
    assert_near(y, z, tolerance, axis=-1)
    for found, exact in zip(
        gradients, [d_total * kept, d_total, (d_total * kept).sum(0)], strict=True
    ):
        assert_near(found, exact, 2 * tolerance)


@pytest.mark.parametrize(
    ("width", "dtype", "stream"),
    [(2048, BF16, None), (20_000, F16, None), (768, BF16, F32), (131, F32, None)],
    ids=str,
)
def test_each_path_draws_the_references_mask(every_path, width, dtype, stream):
    check_dropout((11, width), dtype, stream)


@pytest.mark.parametrize(("width", "dtype"), [(7, F64), (70_001, F16)], ids=str)
def test_dropout_widths(width, dtype):
    check_dropout((3, width), dtype)


@pytest.mark.parametrize(
    ("shape", "dtype", "stream", "rate"),
    [
        ((1100, 4096), BF16, None, 0.3),
        ((9001, 24), F16, None, 0.3),
        ((2300, 768), BF16, F32, 0.0),
        ((2300, 768), F32, None, 0.0),
        ((1100, 1001), F32, None, 0.3),
        ((5, 70_000), BF16, None, 0.3),
    ],
    ids=range(6),
)
def test_the_gradient_of_dropout_and_x_bias_over_many_rows(shape, dtype, stream, rate):
    check_dropout(shape, dtype, stream, rate)


def mask_of(key, rate=0.25, shape=(512, 512)):
    ones = jnp.ones(shape, F32)
    return jax_ops.add_rms_norm(ones, 0 * ones, dropout_rate=rate, dropout_key=key)[1] != 0


def test_the_mask_is_random_and_follows_its_key():
    keys = jax.random.split(KEY)
    first, second = np.asarray(jax.vmap(mask_of)(keys))
    np.testing.assert_array_equal(mask_of(jax.random.key_data(keys[1])), second)
    assert first.mean() == pytest.approx(0.75, abs=0.004)
    for other in (second, np.roll(first, 1, 0), np.roll(first, 1, 1), np.roll(first, 4, 1)):
        assert (first & other).mean() == pytest.approx(0.75**2, abs=0.005)
    assert not mask_of(KEY, 1.0).any()
    assert mask_of(None, 0.0).all()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dropout_rate": 0.1}, "no dropout_key; pass one key"),
        ({"dropout_rate": 0.1, "dropout_key": 0}, "pass one key"),
        ({"dropout_rate": 2, "dropout_key": KEY}, "at most 1"),
        ({"quantize": "uint8"}, "jnp.float8_e5m2"),
        ({"smooth": np.ones(3)}, "pass quantize too"),
        ({"axis": (0, -2)}, "repeats an axis"),
        ({"axis": 0, "weight": np.ones(3)}, r"pass a weight of shape \(2,\)"),
    ],
    ids=range(7),
)
def test_errors(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        jax_ops.add_rms_norm(np.ones((2, 3)), np.ones((2, 3)), **options)
