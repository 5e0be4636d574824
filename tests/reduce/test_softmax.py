"""`softmax` and `log_softmax` against NumPy."""

import jax
import numpy as np
import pytest

import jax_ops
from tests.support import (
    BF16,
    F16,
    F32,
    F64,
    TOLERANCE,
    assert_near,
    assert_same,
    normal,
    run_with,
    wide,
)

NAMES = ("softmax", "log_softmax")


def check(shape, dtype, axis=-1, mask=None, kernels=("softmax", "softmax_backward")):
    rng = np.random.default_rng(0)
    x, d_y = (2 * normal(rng, shape, F64, 5)).astype(dtype), normal(rng, shape, dtype)
    where = np.broadcast_to(True, shape) if mask is None else rng.random(mask) < 0.7
    masks = {} if mask is None else {"where": where}

    def both(x, d_y, masks):
        pairs = [
            jax.vjp(lambda x, name=name: getattr(jax_ops, name)(x, axis, **masks), x)
            for name in NAMES
        ]
        return [(y, pullback(d_y)[0]) for y, pullback in pairs]

    (p, d_p), (log_p, d_log_p) = run_with(kernels, both, x, d_y, masks)
    assert p.dtype == log_p.dtype == d_p.dtype == dtype
    given, weights = np.where(where, wide(d_y), 0), np.where(where, np.exp(wide(x)), 0)
    exact = weights / np.maximum(weights.sum(axis, keepdims=True), 1e-300)
    tolerance, floor = TOLERANCE[dtype], 1e-4 * (dtype == F16)
    assert_near(p, exact, tolerance, axis=axis, scale=exact + floor)
    np.testing.assert_array_equal(np.isneginf(wide(log_p)), ~np.broadcast_to(where, shape))
    logs = np.log(np.where(where, exact, 1))
    assert_near(np.where(where, wide(log_p), 0), logs, tolerance, axis=axis, scale=np.abs(logs) + 1)
    terms = exact * given
    assert_near(
        d_p,
        terms - exact * terms.sum(axis, keepdims=True),
        2 * tolerance,
        scale=np.abs(terms) + floor,
    )
    assert_near(d_log_p, given - exact * given.sum(axis, keepdims=True), 2 * tolerance, scale=given)


@pytest.mark.parametrize("width", [8, 769, 4096, 40_000])
@pytest.mark.parametrize("dtype", [BF16, F32], ids=str)
def test_each_path(every_path, width, dtype):
    check((5, width), dtype)


@pytest.mark.parametrize(
    ("width", "dtype"),
    [(1, F32), (24, F16), (1500, F16), (1027, F64), (131_072, BF16), (300_001, F32)],
    ids=str,
)
def test_widths(width, dtype):
    check((3, width), dtype)


@pytest.mark.parametrize(
    ("shape", "mask"),
    [((2, 9, 64), (9, 64)), ((40, 131), (40, 131)), ((9, 20_000), (9, 1))],
    ids=str,
)
def test_where(shape, mask):
    check(shape, BF16, mask=mask)


@pytest.mark.parametrize("axis", [0, (0, 1), (1, 2), (0, 2), None], ids=str)
def test_any_axes(axis):
    is_down_columns = axis in (0, (0, 1))
    check(
        (6, 7, 40),
        F32,
        axis,
        (7, 40),
        ["reduce"] if is_down_columns else ["softmax", "softmax_backward"],
    )


@pytest.mark.parametrize("name", NAMES)
def test_it_follows_jax_at_the_edges(name):
    x = normal(np.random.default_rng(0), (6, 9000))
    x[0, :8000], x[1], x[2, 5], x[3, 8999], x[4] = -np.inf, -np.inf, np.inf, np.nan, x[4] - 1e9
    where = np.arange(6)[:, None] != 5
    for masks in ({}, {"where": where}):
        expected = getattr(jax.nn, name)(x, **masks)
        for module in (jax_ops, jax_ops.reference):
            assert_same(getattr(module, name)(x, **masks), expected, 1e-5)


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize("is_masked", [False, True])
def test_its_derivatives_follow_jax_at_the_edges(name, axis, is_masked):
    x, d_y = normal(np.random.default_rng(0), (2, 6, 70))
    x[0, :60], x[1], x[2, 5], x[3, 69] = -np.inf, -np.inf, np.inf, np.nan
    where = (np.arange(6)[:, None] != 5) & (np.arange(70) != 9)
    x, d_y, where = (np.moveaxis(array, 1, axis) for array in (x, d_y, where))

    def derivatives(module):
        def function(x):
            return getattr(module, name)(x, axis, where=where if is_masked else None)

        found = [jax.vjp(function, x)[1](d_y)[0], jax.jvp(function, (x,), (d_y,))[1]]
        # `jax.nn` may give NaN for what is left out.
        return [np.where(where, a, 0) if is_masked and module is jax.nn else a for a in found]

    for module in (jax_ops, jax_ops.reference):
        assert_same(derivatives(module), derivatives(jax.nn), 1e-5)


@pytest.mark.large
def test_many_rows_to_a_team():
    check((3000, 8200), BF16)
