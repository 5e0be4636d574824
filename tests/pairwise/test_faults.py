"""Inputs on which kernels like these are known to go wrong."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special
from scipy.spatial.distance import cdist

import jax_ops
from tests.pairwise.judge import Matrix, check, exactly, points, squared_distance
from tests.support import (
    BF16,
    F16,
    F32,
    HAS_GPU_KERNELS,
    assert_near,
    assert_same_bits,
    compile_with,
    normal,
    run_with,
    wide,
)


def _clouds():
    rng = np.random.default_rng(0)
    yield "cities", np.float32(rng.normal([48.85, 2.35], 1e-3, (150, 2))), 1e-3
    for width in (2, 40):
        centres = 1e3 * rng.standard_normal((3, width))
        yield (
            f"clusters-{width}",
            np.float32(centres[np.arange(150) % 3] + points(rng, 150, width)),
            1,
        )


@pytest.mark.parametrize(("x", "scale"), [pytest.param(*own, id=name) for name, *own in _clouds()])
def test_distances_do_not_cancel(x, scale, every_path):
    def call(x):
        distances = jax_ops.pairwise(squared_distance, x, x)
        gaussian = jax_ops.pairwise(lambda a, b: jnp.exp(-squared_distance(a, b) / scale**2), x, x)
        return distances.top_k(3, largest=False), gaussian.reduce("sum", 1)

    (nearest, indices), density = run_with(["pairs"], call, x)
    exact = cdist(x, x, "sqeuclidean")
    np.testing.assert_allclose(nearest, np.sort(exact, 1)[:, :3], rtol=1e-5, atol=0)
    np.testing.assert_array_equal(indices[:, 0], np.argmin(exact, 1))
    np.testing.assert_allclose(density, np.exp(-exact / scale**2).sum(1), rtol=1e-5)


@pytest.mark.parametrize("width", [3, 20])
def test_a_masked_infinity_reaches_no_derivative(width, kernels):
    x, others = points(np.random.default_rng(0), 50, width), ~np.eye(50, dtype=bool)

    def energy(x):
        matrix = jax_ops.pairwise(lambda a, b: 1 / jnp.linalg.norm(a - b), x, x, where=others)
        return matrix.reduce("sum", None)

    def exact(x):
        squares = ((x[:, None] - x[None]) ** 2).sum(-1)
        return jnp.where(others, jnp.where(others, squares, 1) ** -0.5, 0).sum()

    def derivatives(function):
        return lambda x: jax.jvp(jax.grad(function), (x,), (jnp.cos(x),))

    found = run_with(kernels, derivatives(energy), x)
    for own, expected in zip(found, exactly(derivatives(exact), x), strict=True):
        assert_near(own, expected, 2e-5)


@pytest.mark.parametrize("width", [2, 32])
def test_an_online_softmax_gives_no_nan(width, kernels):
    rng = np.random.default_rng(0)
    mask = np.ones((20, 700), bool)
    mask[0, :600], mask[1] = False, False
    x, y = (rng.integers(-2, 3, (count, width)).astype(F32) for count in (20, 700))

    def call(pairwise, x, y, values):
        scores = pairwise(lambda x, y: x @ y / 4 - 1e4, x, y, where=mask, precision="highest")
        return scores.softmax() @ values

    values = normal(rng, (700, width))
    check(call, x, y, values, kernels=kernels)
    assert not call(jax_ops.pairwise, x, y, values)[1].any()


@pytest.mark.parametrize("width", [2, 32])
def test_what_is_not_finite_stays_in_its_row(width, kernels):
    rng = np.random.default_rng(0)
    x, y, values = normal(rng, (40, width)), normal(rng, (50, width)), normal(rng, (50, width))
    x[3, 1], x[5, 0] = np.nan, np.inf

    def call(x, y):
        matrices = [
            jax_ops.pairwise(f, x, y, precision="highest") for f in (jnp.dot, squared_distance)
        ]
        return [(each.reduce("max", 1), (each @ values)[:, 0]) for each in matrices]

    with np.errstate(invalid="ignore"):
        exact = (wide(x)[:, None] * y).sum(-1), ((wide(x)[:, None] - y) ** 2).sum(-1)
        for found, matrix in zip(run_with(kernels, call, x, y), exact, strict=True):
            np.testing.assert_allclose(found[0], matrix.max(1), rtol=1e-5)
            np.testing.assert_allclose(found[1], matrix @ values[:, 0], rtol=1e-5, atol=1e-3)


@pytest.mark.parametrize("precision", ["default", "highest"])
def test_operands_of_any_size(precision):
    """Rows, columns and features each span far more than float16's range."""
    rng = np.random.default_rng(0)
    features = 10.0 ** rng.integers(-6, 7, 32)
    x = np.float32(normal(rng, (40, 32)) * features * 10.0 ** rng.integers(-8, 9, (40, 1)))
    sizes = 10.0 ** rng.integers(-8, 9, (90, 1))
    y = np.float32(normal(rng, (90, 32)) / features * sizes)
    values = np.float32(normal(rng, (90, 32)) * features / sizes)

    def call(x, y, values):
        return jax_ops.pairwise(jnp.dot, x, y, precision=precision) @ values

    found = run_with(["pairs"], call, x, y, values)
    exact, tolerance = wide(x) @ wide(y).T @ wide(values), 1e-5 if precision == "highest" else 2e-3
    assert_near(found / features[None], exact / features, tolerance, axis=1)


@pytest.mark.large
@pytest.mark.parametrize("cotangent", [0.01, 2.0**15 / 32])
def test_float16_weights_do_not_underflow(cotangent):
    rng = np.random.default_rng(0)
    arrays = points(rng, 32, 32, F16), points(rng, 65536, 32, F16), normal(rng, (65536, 32), F16)

    def gradient(pairwise):
        def loss(x, y, values):
            return cotangent * (pairwise(jnp.dot, x, y).softmax() @ values).sum()

        return jax.grad(loss)

    exact = exactly(gradient(Matrix), *arrays)
    # The result itself may be subnormal in float16.
    floor = np.full_like(exact, 2.0**-14)
    found = run_with(["pairs"], gradient(jax_ops.pairwise), *arrays)
    assert_near(found, exact, 2e-3, scale=np.maximum(abs(exact), floor))


def test_a_tangent_does_not_cancel():
    rng = np.random.default_rng(0)
    x, y = normal(rng, (40, 64), BF16), normal(rng, (300, 64), BF16, mean=10)
    values, change = normal(rng, (300, 64), BF16), normal(rng, (40, 64), BF16)

    def tangent(pairwise):
        def of(x, y, values, change):
            def attended(x):
                return pairwise(lambda x, y: x @ y / 2, x, y).softmax() @ values

            return jax.jvp(attended, (x,), (change,))[1]

        return of

    found = run_with(["pairs"], tangent(jax_ops.pairwise), x, y, values, change)
    assert_near(found, exactly(tangent(Matrix), x, y, values, change), 6e-3)


@pytest.mark.parametrize("width", [3, 40])
@pytest.mark.parametrize("scale", [3e3, 1e9])
@pytest.mark.parametrize("score", [jnp.dot, squared_distance])
def test_the_backward_pass_sees_the_same_scores(score, scale, width, every_path):
    """Only then do the weights of a row sum to 1, whichever side's launch works them out."""
    rng = np.random.default_rng(0)

    def total(f, g, x, y):
        scores = jax_ops.pairwise(
            lambda x, y: x[1] + y[1] - 0.7 * scale * score(x[0], y[0]), (x, f), (y, g)
        )
        return scores.reduce("logsumexp", 1).sum()

    arrays = (
        np.zeros(100, F32),
        np.zeros(150, F32),
        points(rng, 100, width),
        points(rng, 150, width),
    )
    of_rows, of_columns = run_with(["pairs"], jax.grad(total, (0, 1)), *arrays)
    np.testing.assert_allclose(of_rows, 1, rtol=1e-5)
    np.testing.assert_allclose(of_columns.sum(), 100, rtol=1e-5)


def test_the_temperature_of_clip_near_convergence():
    rng = np.random.default_rng(0)
    a = normal(rng, (200, 64), np.float64)
    a, b = (
        (z / np.linalg.norm(z, axis=1)[:, None]).astype(BF16)
        for z in (a, a + normal(rng, a.shape) / 3)
    )

    def loss(scale):
        own = (a.astype(F32) * b.astype(F32)).sum(1)
        logits = jax_ops.pairwise(lambda a, b: scale * (a[0] @ b - a[1]), (a, own), b)
        return logits.reduce("logsumexp", 1).mean()

    margins = wide(a) @ wide(b).T - (wide(a) * wide(b)).sum(1)[:, None]
    exact = (special.softmax(15 * margins, 1) * margins).sum(1).mean()
    assert_near(run_with(["pairs"], jax.grad(loss), np.float32(15)), exact, 6e-3)


@pytest.mark.parametrize("width", [3, 40])
def test_gradients_have_the_same_bits_in_every_run(width):
    rng = np.random.default_rng(0)
    arrays = points(rng, 300, width), points(rng, 2100, width), np.float32(3)

    def loss(x, y, scale):
        scores = jax_ops.pairwise(lambda x, y: -scale * squared_distance(x, y), x, y)
        return (scores.softmax() @ y).sum() + scores.top_k(3)[0].sum()

    compiled = compile_with(["pairs"], jax.grad(loss, (0, 1, 2)), *arrays)
    first = compiled(*arrays)
    for _ in range(3):
        assert_same_bits(compiled(*arrays), first)


@pytest.mark.large
def test_more_pairs_than_32_bits_count():
    x = np.arange(70_000, dtype=F32)
    found = run_with(["pairs"], lambda x: jax_ops.pairwise(jnp.minimum, x, x).reduce("sum", 1), x)
    np.testing.assert_allclose(
        found, wide(x) * (wide(x) - 1) / 2 + wide(x) * (70_000 - x), rtol=1e-5
    )


@pytest.mark.large
def test_more_members_than_a_grid_has_rows():
    x = normal(np.random.default_rng(0), (70_000, 4))
    each = jax.vmap(lambda x: jax_ops.pairwise(jnp.multiply, x, x).reduce("max", 1))
    np.testing.assert_array_equal(run_with(["pairs"], each, x), (x[:, None] * x[..., None]).max(2))


@pytest.mark.large
@pytest.mark.parametrize("width", [1, 32])
def test_a_long_sum_of_equal_terms(width):
    x, y = np.full((16, width), 0.3, F32), np.full((1 << 21, width), 0.7, F32)
    found = run_with(
        ["pairs"], lambda x, y: jax_ops.pairwise(jnp.dot, x, y, precision="highest") @ y, x, y
    )
    assert_near(found, wide(x) @ (wide(y).T @ wide(y)), 1e-5)


@pytest.mark.skipif(not HAS_GPU_KERNELS, reason="only a GPU captures graphs")
def test_a_new_formula_inside_a_captured_loop():
    x = points(np.random.default_rng(0), 100, 2)

    def walk(pairwise, x):
        def step(x, _):
            return pairwise(
                lambda a, b: jnp.cos(a[0] * b[1]) - a[1], x, x
            ).softmax() @ x + x / 2, None

        return jax.lax.scan(step, x, length=5)[0]

    options = {
        "xla_gpu_graph_min_graph_size": 1,
        "xla_gpu_enable_command_buffer": "FUSION,CUSTOM_CALL,WHILE",
    }
    compiled = jax.jit(lambda x: walk(jax_ops.pairwise, x)).lower(x).compile(options)
    assert "jax_ops_pairs" in compiled.as_text()
    for _ in range(2):
        assert_near(compiled(x), exactly(lambda x: walk(Matrix, x), x), 1e-5)


@pytest.mark.parametrize(
    "fn",
    [
        lambda a, b: jnp.outer(a, b).sum(),
        lambda a, b: jnp.sum((a[:, None] - b[None]) ** 2),
        lambda a, b: jnp.sum(a[:1] * b[:1] * jnp.full(20, 0.5, a.dtype)),
    ],
)
def test_a_broadcast_is_no_dot_product(fn):
    rng = np.random.default_rng(0)
    check(
        lambda pairwise, x, y: pairwise(fn, x, y).reduce("sum", 1),
        normal(rng, (9, 5)),
        normal(rng, (8, 5)),
    )


@pytest.mark.parametrize("padding", [0, -1, 1e9, 1e18])
def test_padding_does_not_move_the_centre(padding, kernels):
    rng = np.random.default_rng(0)
    x, y = (points(rng, count, 40) + np.float32(300) for count in (20, 100))
    y[20:], y[3] = padding, 1e6

    def call(pairwise, x, y):
        matrix = pairwise(lambda a, b: -squared_distance(a, b), x, y, where=np.arange(100) < 20)
        return matrix.reduce(("logsumexp", "max"), 1)

    check(call, x, y, kernels=kernels)


@pytest.mark.parametrize("lengths", [(), (20,)])
def test_a_guarded_square_root_where_points_coincide(lengths, kernels):
    rng = np.random.default_rng(0)
    x = points(rng, 30, 20)
    x[7] = x[3]

    def call(pairwise, x, lengths):
        def laplace(a, b):
            return jnp.exp(-jnp.sqrt(jnp.sum(((a - b) / lengths) ** 2) + 1e-20))

        return pairwise(laplace, x, x).reduce("sum", 1)

    check(call, x, rng.uniform(1, 2, lengths).astype(F32), kernels=kernels)


def test_second_derivatives_where_points_coincide(kernels):
    x = points(np.random.default_rng(0), 6, 17)

    def hessians(pairwise, x, scales):
        def total(moved, scales):
            matrix = pairwise(lambda a, b: jnp.exp(-jnp.sum(scales * (a - b) ** 2)), moved, x)
            return matrix.reduce("sum", None) + matrix.top_k(2)[0].sum()

        ways = (jax.jacfwd, jax.jacrev)
        return [outer(inner(total, (0, 1)), (0, 1))(x, scales) for outer in ways for inner in ways]

    arrays = x, np.linspace(1, 2, 17, dtype=F32)
    found = run_with(kernels, lambda *a: hessians(jax_ops.pairwise, *a), *arrays)
    exact = exactly(lambda *a: hessians(Matrix, *a), *arrays)
    for own, expected in zip(jax.tree.leaves(found), jax.tree.leaves(exact), strict=True):
        assert_near(own, expected, 2e-5)


@pytest.mark.parametrize("precision", ["default", "highest"])
def test_an_infinite_value_stays_infinite(precision):
    rng = np.random.default_rng(0)
    x, values = points(rng, 70, 3), normal(rng, (70, 40))
    values[2, 0] = np.inf

    def call(x, values):
        return jax_ops.pairwise(lambda a, b: jnp.exp(a @ b), x, x, precision=precision) @ values

    found = run_with(["pairs"], call, x, values)
    assert np.isposinf(found[:, 0]).all()
    assert np.isfinite(found[:, 1:]).all()
