"""Dropout in the add-norms."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_ops
from jax_ops._src.norm import dropout
from tests.norm.judge import BOTH, draw, exact_norm
from tests.support import (
    BF16,
    F16,
    F32,
    F64,
    TOLERANCE,
    assert_near,
    assert_same,
    run_with,
    wide,
)

KEY = jax.random.key(7)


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


def check_dropout(shape, dtype, stream=None, rate=0.3, *, has_x_bias=True):
    x, residual, d_y = draw(shape, shape, shape, dtype=dtype)
    options = {"dropout_rate": rate, "dropout_key": KEY}
    ones = np.ones(shape, F32)
    kept = wide(jax_ops.reference.add_rms_norm(ones, 0 * ones, **options)[1] != 0) / (1 - rate)

    def step(*arrays):  # d_y is compiled in, and so has no padding for a kernel to read.
        (y, total), pullback = jax.vjp(
            lambda x, r, c=None: jax_ops.add_layer_norm(x, r, x_bias=c, **options), *arrays
        )
        return y, total, pullback((d_y, jnp.zeros_like(total)))

    arrays = (x, residual.astype(stream or dtype), x[0])[: 2 + has_x_bias]
    y, total, gradients = run_with(BOTH, step, *arrays)
    tolerance = TOLERANCE[dtype]
    assert_near(
        total, (wide(x) + has_x_bias * wide(x[:1])) * kept + wide(residual), tolerance, axis=-1
    )
    z, d_total = exact_norm(wide(total), -1, True, wide(d_y))
    assert_near(y, z, tolerance, axis=-1)
    expected = (d_total * kept, d_total, (d_total * kept).sum(0))[: len(arrays)]
    for found, exact in zip(gradients, expected, strict=True):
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


@pytest.mark.parametrize(
    ("shape", "dtype", "stream"),
    [
        ((1100, 4096), BF16, None),
        ((2300, 760), F16, None),
        ((2300, 768), BF16, F32),
        ((700, 1536), F32, None),
        ((40, 20_000), BF16, None),
    ],
    ids=range(5),
)
def test_the_gradient_of_dropout_alone_in_the_largest_tiles(shape, dtype, stream):
    check_dropout(shape, dtype, stream, has_x_bias=False)


def test_a_large_weight_on_a_small_row_with_dropout():
    x, weight = draw((3, 64), 64)
    options = {"dropout_rate": 0.3, "dropout_key": KEY, "epsilon": 1e-12}
    arrays = x * 1e-5, x * 1e-5, weight * 1e36
    found = run_with(["norm"], partial(jax_ops.add_rms_norm, **options), *arrays)
    assert_same(found, jax_ops.reference.add_rms_norm(*arrays, **options), 1e-5)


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


def test_the_tangent_of_a_bias_that_is_constant_along_the_row():
    x, bias = np.ones((2, 8)), np.zeros((2, 1))

    def total(bias):
        options = {"x_bias": bias, "dropout_rate": 0.5, "dropout_key": jax.random.key(0)}
        return jax_ops.add_rms_norm(x, 0 * x, **options)[1]

    tangent = jax.jvp(total, (bias,), (bias + 1,))[1]
    np.testing.assert_allclose(tangent, total(bias + 1) - total(bias))
