"""Formulas that people use, at the widths and sizes where the kernels differ."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special
from scipy.spatial.distance import cdist

import jax_ops
from jax_ops._src.pairs import chunks
from tests.pairwise.judge import Matrix, check, exactly, only_kernels, points, squared_distance
from tests.support import (
    BF16,
    F16,
    F32,
    F64,
    HAS_GPU_KERNELS,
    assert_near,
    normal,
    run_with,
    wide,
)

KERNELS = {
    "gaussian": lambda x, y, scales: jnp.exp(-jnp.sum(((x - y) / scales) ** 2)),
    "laplace": lambda x, y, scales: jnp.exp(-jnp.sum(jnp.abs(x - y) / scales)),
    "cauchy": lambda x, y, scales: 1 / (1 + jnp.sum((x - y) ** 2 / scales**2)),
    "periodic": lambda x, y, scales: jnp.exp(
        -2 * jnp.sum((jnp.sin(np.pi * (x - y)) / scales) ** 2)
    ),
}
REDUCTIONS = ("sum", "mean", "var", "sum_squares", "mean_squares", "logsumexp")
REDUCTIONS += ("max", "min", "abs_max", "argmax", "argmin")


@pytest.mark.parametrize(
    ("name", "width", "dtype"),
    [
        *((name, 3, dtype) for name in KERNELS for dtype in (F32, F64)),
        *((name, 16, F32) for name in KERNELS),
        ("gaussian", 40, F32),
        ("cauchy", 40, F32),
    ],
)
def test_kernels_with_a_length_scale_for_each_dimension(name, width, dtype, kernels):
    rng = np.random.default_rng(0)

    def call(pairwise, x, y, values, scales):
        return pairwise(lambda x, y: KERNELS[name](x, y, scales), x, y) @ values

    arrays = points(rng, 70, width, dtype), points(rng, 90, width, dtype), normal(rng, 90, dtype)
    check(call, *arrays, rng.uniform(0.5, 2, width).astype(dtype), kernels=kernels)


@pytest.mark.parametrize("width", [1, 2, 3, 16, 17, 64, 100, 256, 300, 1024])
def test_each_width_of_distances(width, every_path):
    rng = np.random.default_rng(width)

    def call(pairwise, x, y):
        return pairwise(lambda x, y: -5 * squared_distance(x, y), x, y).reduce("logsumexp", 1)

    x, y = points(rng, 130, width), points(rng, 150, width)
    check(call, x, y)
    found = run_with(["pairs"], lambda x, y: call(jax_ops.pairwise, x, y), x, y)
    assert_near(found, special.logsumexp(-5 * cdist(x, y, "sqeuclidean"), 1), 1e-5)


@pytest.mark.parametrize(
    ("width", "values", "dtype", "precision"),
    [
        (1, 16, F32, None),
        (17, 17, F32, "highest"),
        (100, 200, F32, "highest"),
        (300, 3, F32, "highest"),
        (64, 64, F32, None),
        (1024, 72, F32, None),
        (128, 128, BF16, None),
        (40, 24, BF16, "highest"),
        (72, 40, F16, None),
    ],
)
@pytest.mark.parametrize("normalizes", [False, True])
def test_each_width_of_products(width, values, dtype, precision, normalizes, every_path):
    rng = np.random.default_rng(width)

    def call(pairwise, x, y, values):
        matrix = pairwise(lambda x, y: jnp.tanh(x @ y), x, y, precision=precision)
        return (matrix.softmax() if normalizes else matrix) @ values

    arrays = normal(rng, (200, width), dtype), points(rng, 260, width, dtype)
    is_rounded = dtype == F32 and precision is None and width > 16 and HAS_GPU_KERNELS
    check(call, *arrays, normal(rng, (260, values), dtype), tolerance=2e-3 if is_rounded else None)


@pytest.mark.parametrize("width", [3, 24])
@pytest.mark.parametrize(("rows", "columns"), [(1, 1), (1, 513), (257, 1), (193, 129), (65, 2100)])
def test_sizes_about_a_tile(rows, columns, width, every_path):
    rng = np.random.default_rng(rows)

    def call(pairwise, x, y, values):
        matrix = pairwise(lambda x, y: jnp.exp(-squared_distance(x, y)), x, y, precision="highest")
        return matrix @ values, matrix.reduce(("logsumexp", "min"), 1)

    check(
        call, points(rng, rows, width), points(rng, columns, width), normal(rng, (columns, width))
    )


@pytest.mark.parametrize(("rows", "columns"), [(0, 5), (5, 0), (0, 0)])
def test_no_rows_or_no_columns(rows, columns):
    x, y = np.ones((rows, 3), F32), np.ones((columns, 3), F32)
    matrix = jax_ops.pairwise(squared_distance, x, y)
    np.testing.assert_array_equal(matrix @ y, np.zeros((rows, 3)))
    np.testing.assert_array_equal(matrix.softmax() @ y, np.zeros((rows, 3)))
    np.testing.assert_array_equal(matrix.reduce("logsumexp", 1), np.full(rows, -np.inf))
    assert matrix.dense().shape == (rows, columns)
    gradient = jax.grad(lambda x: jax_ops.pairwise(squared_distance, x, y).reduce("sum", None))(x)
    np.testing.assert_array_equal(gradient, np.zeros_like(x))


@pytest.mark.parametrize("axis", [0, -1, None])
@pytest.mark.parametrize("width", [2, 20])
def test_each_reduction(axis, width, kernels):
    rng = np.random.default_rng(0)
    mask = rng.random((70, 90)) < 0.7

    def call(pairwise, x, y):
        matrix = pairwise(jnp.dot, x, y, where=mask, precision="highest")
        near_one = pairwise(lambda x, y: 1 + 0.01 * x[0] * y[0], x[:9], y[:20])
        return matrix.reduce(REDUCTIONS, axis), near_one.reduce("prod", axis)

    check(
        call,
        normal(rng, (70, width), mean=0.5),
        normal(rng, (90, width), mean=0.5),
        kernels=kernels,
    )


def test_reductions_of_vectors(kernels):
    rng = np.random.default_rng(0)

    def call(pairwise, x, y):
        matrix = pairwise(jnp.cross, x, y, where=lambda x, y: x[0] < y[0] + 5)
        return matrix.reduce(("sum", "var", "max", "logsumexp"), 0), matrix.dense()

    check(call, normal(rng, (40, 3)), normal(rng, (50, 3), mean=1), kernels=kernels)


@pytest.mark.parametrize(("k", "columns"), [(1, 700), (2, 5), (10, 700), (10, 5000), (100, 700)])
@pytest.mark.parametrize("width", [3, 32])
def test_the_k_best(k, columns, width, every_path):
    rng = np.random.default_rng(k)
    # Small integers have exact products, and many ties.
    x, y = (rng.integers(-5, 6, (count, width)).astype(F32) for count in (70, columns))
    y = y[np.argsort(y @ x[0])]  # From worst to best for one row.
    mask = rng.random((70, columns)) < rng.random((70, 1)) ** 4

    def search(x, y, mask):
        return jax_ops.pairwise(jnp.dot, x, y, where=mask).top_k(k)

    values, indices = run_with(["pairs"], search, x, y, mask)
    scores = np.where(mask, x @ y.T, -np.inf)
    order = np.argsort(-scores, 1, kind="stable")[:, :k]
    np.testing.assert_array_equal(values, np.take_along_axis(scores, order, 1))
    np.testing.assert_array_equal(indices, np.where(values == -np.inf, columns, order))


def test_gradient_of_the_k_nearest(kernels):
    rng = np.random.default_rng(0)

    def call(pairwise, x, y):
        return pairwise(squared_distance, x, y).top_k(4, largest=False)

    check(call, points(rng, 50, 20), points(rng, 80, 20), kernels=kernels)


def _softmin(pairwise, x, y, g, epsilon):
    def score(x, y):
        return (y["g"] - squared_distance(x, y["at"])) / epsilon

    found = pairwise(score, x, {"at": y, "g": g}).reduce("logsumexp", 1)
    return -epsilon * (found - np.log(len(y)).astype(g.dtype))


def _sinkhorn_by_scipy(x, y, epsilon):
    """The cost, and its gradient by the envelope theorem."""
    costs, g = cdist(x, y, "sqeuclidean"), np.zeros(len(y))
    for _ in range(500):
        f = -epsilon * special.logsumexp((g - costs) / epsilon, 1, 1 / len(y))
        g = -epsilon * special.logsumexp((f[:, None] - costs) / epsilon, 0, 1 / len(x))
    plan = np.exp((f[:, None] + g - costs) / epsilon) / costs.size
    return f.mean() + g.mean(), 2 * (plan.sum(1)[:, None] * wide(x) - plan @ wide(y))


@pytest.mark.parametrize("way", ["unrolled", "implicit"])
@pytest.mark.parametrize("width", [2, 20])
def test_sinkhorn_to_convergence(way, width):
    rng, epsilon = np.random.default_rng(0), 0.3
    x, y = points(rng, 40, width), points(rng, 50, width) + np.float32(0.2)

    def cost(x):
        def step(g):
            f = _softmin(jax_ops.pairwise, x, y, g, epsilon)
            g = _softmin(jax_ops.pairwise, y, x, f, epsilon)
            return g - g.mean()

        def iterate(function, start):
            return jax.lax.fori_loop(0, 60, lambda _, value: function(value), start)

        g = jnp.zeros(len(y), F32)
        if way == "unrolled":
            g = iterate(step, g)
        else:

            def solve(linear, b):
                def by_series(matvec, b):
                    return iterate(lambda z: z - matvec(z) + b, b)

                return jax.lax.custom_linear_solve(linear, b, by_series, by_series)

            g = jax.lax.custom_root(lambda g: g - step(g), g, lambda _, g: iterate(step, g), solve)
        return _softmin(jax_ops.pairwise, x, y, g, epsilon).mean() + g.mean()

    value, gradient = run_with(["pairs"], jax.value_and_grad(cost), x)
    exact, exact_gradient = _sinkhorn_by_scipy(x, y, epsilon)
    assert_near(value, exact, 1e-5)
    assert_near(gradient, exact_gradient, 2e-5)


@pytest.mark.parametrize("dtype", [F32, F64])
def test_lennard_jones(dtype, kernels):
    rng = np.random.default_rng(0)
    lattice = np.stack(np.indices((4, 4, 5)), -1).reshape(-1, 3)
    x, v = (1.1 * lattice + rng.normal(0, 0.05, (80, 3))).astype(dtype), normal(rng, (80, 3), dtype)

    def energy(x):
        def of_pair(a, b):
            inverse = jnp.linalg.norm(a[0] - b[0]) ** -6
            return 4 * (inverse**2 - inverse)

        atoms = (x, np.arange(80, dtype=np.int32))
        pairs = jax_ops.pairwise(of_pair, atoms, atoms, where=lambda a, b: a[1] != b[1])
        return pairs.reduce("sum", None) / 2

    def everything(x, v):
        return energy(x), *jax.jvp(jax.grad(energy), (x,), (v,))

    d, dv = (wide(a)[:, None] - wide(a) for a in (x, v))
    s = (d**2).sum(-1, keepdims=True) + np.diag(np.full(80, np.inf))[..., None]
    slope, curvature = -24 * s**-7 + 12 * s**-4, 168 * s**-8 - 48 * s**-5
    product = 2 * slope * dv + 4 * curvature * d * (d * dv).sum(-1, keepdims=True)
    exact = (2 * (s**-6 - s**-3)).sum(), (2 * slope * d).sum(1), product.sum(1)
    for found, expected in zip(run_with(kernels, everything, x, v), exact, strict=True):
        assert_near(found, expected, 2e-5 if dtype == F32 else 2e-12)


def _clip(pairwise, a, b, scale):
    logits = pairwise(lambda a, b: scale * (a @ b), a, b, precision="highest")
    own = scale * (a.astype(scale.dtype) * b).sum(1)
    return (logits.reduce("logsumexp", 0) + logits.reduce("logsumexp", 1) - 2 * own).mean()


def _siglip(pairwise, a, b, scale):
    def loss(a, b):
        return -jax.nn.log_sigmoid(jnp.where(a[1] == b[1], 1, -1) * (scale * (a[0] @ b[0]) - 3))

    places = np.arange(len(a), dtype=np.int32)
    return pairwise(loss, (a, places), (b, places), precision="highest").reduce("sum", None)


def _supervised(pairwise, a, b, scale):
    sides = [(z, np.arange(len(a)) % 7, np.arange(len(a))) for z in (a, b)]

    def logits(where):
        return pairwise(
            lambda a, b: scale * (a[0] @ b[0]), *sides, where=where, precision="highest"
        )

    others = logits(lambda a, b: a[2] != b[2]).reduce("logsumexp", 1)
    return (others - logits(lambda a, b: (a[2] != b[2]) & (a[1] == b[1])).reduce("mean", 1)).mean()


@pytest.mark.parametrize("loss", [_clip, _siglip, _supervised])
@pytest.mark.parametrize("dtype", [F32, BF16])
def test_contrastive_losses(loss, dtype):
    rng = np.random.default_rng(0)
    check(loss, points(rng, 140, 48, dtype), points(rng, 140, 48, dtype), np.float32(10))


@pytest.mark.parametrize("width", [3, 24])
@pytest.mark.parametrize("order", ["jvp", "grad of jvp", "jvp of grad", "grad of grad", "third"])
def test_higher_derivatives(order, width, kernels):
    rng = np.random.default_rng(0)
    arrays = points(rng, 40, width), points(rng, 70, width), normal(rng, (70, width))

    def derivative(pairwise):
        def attended(x, y, values):
            scores = pairwise(lambda x, y: -2 * squared_distance(x, y), x, y, precision="highest")
            return jnp.sin(scores.softmax() @ values).sum() + scores.reduce("logsumexp", 0).sum()

        def jvp(function):
            return lambda *own: jax.jvp(function, own, jax.tree.map(jnp.cos, own))[1]

        def grad(function):
            return jax.grad(function, (0, 1, 2))

        def size(function):
            return lambda *own: sum(jnp.sum(each**2) for each in function(*own))

        return {
            "jvp": jvp(attended),
            "grad of jvp": grad(jvp(attended)),
            "jvp of grad": jvp(grad(attended)),
            "grad of grad": grad(size(grad(attended))),
            "third": jvp(jvp(jvp(attended))),
        }[order]

    found = run_with(kernels, derivative(jax_ops.pairwise), *arrays)
    exact = exactly(derivative(Matrix), *arrays)
    for own, expected in zip(jax.tree.leaves(found), jax.tree.leaves(exact), strict=True):
        assert_near(own, expected, 2e-5)


@pytest.mark.parametrize("dtype", [BF16, F16, F32])
@pytest.mark.parametrize("budget", [1 << 14, 1 << 27])
def test_wide_gradients_come_from_stored_weights(budget, dtype, monkeypatch):
    monkeypatch.setattr(chunks, "BUDGET_BYTES", budget)
    rng = np.random.default_rng(0)

    def call(pairwise, x, y, scale, bias):
        def fn(row, column):
            return scale * (row[0] @ column[0]) + column[2]

        def of_one(x):
            rows, columns = (x, np.arange(150)), (y, np.arange(131), bias)
            matrix = pairwise(fn, rows, columns, where=lambda a, b: a[1] != b[1])
            return matrix.reduce("logsumexp", 1)

        return jax.vmap(of_one)(x)

    x, y = points(rng, 300, 264, dtype).reshape(2, 150, -1), points(rng, 131, 264, dtype)
    with only_kernels():
        arrays = (x, y, np.float32(20), normal(rng, 131))
        check(call, *arrays, tolerance=6e-3 if dtype == BF16 else 2e-3)
