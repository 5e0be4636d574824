"""Norms over axes other than the last."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

import jax_ops
from tests.contract.test_sharding import collectives, every_mesh, make_mesh, place
from tests.norm.judge import BOTH, draw, exact_norm
from tests.support import (
    BF16,
    F16,
    F32,
    F64,
    TOLERANCE,
    assert_near,
    assert_same,
    compile_with,
    run_with,
    wide,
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


@pytest.mark.parametrize(("shape", "dtype"), [((41, 64), BF16), ((500, 7), F32)], ids=str)
def test_columns_whose_squares_overflow_give_zeros_as_in_the_reference(shape, dtype):
    x = (draw(shape, mean=3)[0] * 1e30).astype(dtype)
    assert not run_with(["norm"], lambda x: jax_ops.layer_norm(x, axis=0), x).any()
    assert not jax_ops.reference.layer_norm(x, axis=0).any()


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


@pytest.mark.parametrize("weight", [(1, 1, 3), (2, 5, 3), (5,)], ids=str)
def test_a_shared_x_beside_a_batch_of_residuals(weight):
    """XLA makes this gradient for all but the last weight."""
    rng = np.random.default_rng(0)
    x, residuals, weight = (rng.standard_normal(s) for s in ((2, 5, 3), (3, 2, 5, 3), weight))

    def loss(x, residual):
        return jax.numpy.sin(jax_ops.add_rms_norm(x, residual, weight, axis=1)[0]).sum()

    found = jax.grad(lambda x: jax.vmap(loss, (None, 0))(x, residuals).sum())(x)
    np.testing.assert_allclose(found, sum(jax.grad(loss)(x, each) for each in residuals), 1e-10)
