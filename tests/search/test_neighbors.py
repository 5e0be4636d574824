"""`nearest_neighbors` against SciPy."""

import jax
import numpy as np
import pytest
from scipy.spatial import cKDTree
from scipy.spatial.distance import cdist

import jax_ops
from jax_ops._src.matmul.chunks import Chunk
from jax_ops._src.search import neighbors, selection
from tests.support import BF16, F16, F32, F64, HAS_GPU_KERNELS, assert_same, normal, run_with, wide


@pytest.fixture(params=["differences", "filter"])
def every_method(request, monkeypatch):
    """The CPU has only the first."""
    if request.param == "filter":
        if not HAS_GPU_KERNELS:
            pytest.skip("for GPU kernels")
        monkeypatch.setattr(neighbors, "FILTER_FROM_DIMENSIONS", 1)
        monkeypatch.setattr(neighbors, "FILTER_FROM_TERMS", 1)


def search(queries, points, k, **options):
    return run_with(
        ["matmul_reduce"],
        lambda q, p: jax_ops.nearest_neighbors(q, p, k, **options),
        queries,
        points,
    )


def check(queries, points, k, *, metric="euclidean", where=True, exclude_self=False):
    """Where distances tie within rounding, either index will do."""
    masks = {} if where is True else {"where": where}
    distances, indices = search(
        queries, points, k, metric=metric, exclude_self=exclude_self, **masks
    )
    exact = np.where(where, cdist(wide(queries), wide(points), metric), np.inf)
    if exclude_self:
        np.fill_diagonal(exact, np.inf)
    expected = np.sort(exact)[:, :k]
    tolerance = {
        "rtol": 1e-12 if points.dtype == F64 else 3e-6,
        "atol": 1e-6 * (metric == "cosine"),
    }
    np.testing.assert_allclose(distances, expected, **tolerance)
    padded = np.pad(exact, [(0, 0), (0, 1)], constant_values=np.inf)
    np.testing.assert_allclose(
        np.take_along_axis(padded, np.asarray(indices), 1), expected, **tolerance
    )
    np.testing.assert_array_equal(indices == len(points), np.isinf(expected))
    assert all(
        len({*row[row < len(points)]}) == (row < len(points)).sum() for row in np.asarray(indices)
    )
    return np.asarray(distances), np.asarray(indices)


def cloud(count, depth, dtype=F32, seed=0):
    return normal(np.random.default_rng(seed), (count, depth), dtype)


@pytest.mark.parametrize(
    ("dtype", "depth"), [(F32, 3), (F32, 300), (F64, 20), (BF16, 33), (F16, 64)], ids=str
)
def test_against_a_tree(every_method, dtype, depth):
    queries, points = cloud(140, depth, dtype), cloud(1500, depth, dtype, seed=1)
    _, indices = check(queries, points, 7)
    assert (indices == cKDTree(wide(points)).query(wide(queries), 7)[1]).mean() > 0.995


def test_each_path(every_path):
    check(cloud(37, 19), cloud(900, 19, seed=1), 3, metric="sqeuclidean")


@pytest.mark.parametrize("centers", [[1e4], [1e4, -1e4]], ids=["one", "two"])
def test_clusters_far_from_the_origin(every_method, centers):
    points = np.concatenate([c + 0.1 * cloud(400, 24, F64, seed) for seed, c in enumerate(centers)])
    distances, indices = check(points[::3].astype(F32), points.astype(F32), 5)
    assert not distances[:, 0].any()
    np.testing.assert_array_equal(indices[:, 0], np.arange(0, len(points), 3))


def test_duplicates_come_in_the_order_of_their_indices(every_method):
    points = np.tile(cloud(20, 18), (30, 1))
    _, indices = check(points[:40], points, 4, exclude_self=True)
    assert indices[[0, 21]].tolist() == [[20, 40, 60, 80], [1, 41, 61, 81]]


@pytest.mark.parametrize("size", [1e-25, 1e22])
def test_float64_beyond_the_range_of_float32_squares(every_method, size):
    check(size * cloud(9, 20, F64), size * cloud(300, 20, F64, seed=1), 3)


@pytest.mark.parametrize("kept", [3, 200])
def test_points_that_are_left_out(every_method, kept):
    points, where = cloud(600, 20), np.random.default_rng(2).permutation(600) < kept
    points[~where] = np.nan
    check(cloud(30, 20, seed=1), points, 5, where=where, exclude_self=True)


def test_cosine(every_method):
    points = cloud(500, 40) * np.logspace(-25, 25, 500, dtype=F32)[:, None]
    distances, _ = check(points[:50], points, 4, metric="cosine")
    assert not distances[:, 0].any()


def test_nan_ranks_last(every_method):
    queries, points = cloud(8, 20), cloud(40, 20, seed=1)
    queries[2, 5], points[0, 1], points[7, 0] = np.nan, np.nan, np.inf
    for k in (3, 40):
        found = search(queries, points, k)
        assert_same(found, jax_ops.reference.nearest_neighbors(queries, points, k), 1e-6)
    assert found[1][0, -2:].tolist() == [7, 0]
    assert np.isnan(found[0][2]).all()


def test_batches(every_method):
    queries, points = (
        cloud(2 * 9, 20).reshape(2, 1, 9, 20),
        cloud(3 * 10, 20, seed=1).reshape(3, 10, 20),
    )
    points = np.concatenate(
        [points] * 12, 1
    )  # Duplicates, so that the filter has queries to rescan.
    options = {"where": np.arange(360).reshape(3, 120) % 7 > 0, "exclude_self": True}
    assert_same(
        search(queries, points, 3, **options),
        jax_ops.reference.nearest_neighbors(queries, points, 3, **options),
        1e-6,
    )


@pytest.mark.parametrize("dtype", [F32, F64], ids=str)
def test_a_few_queries_against_many_points(dtype):
    points = cloud(40_000, 5, dtype)
    check(points[:2], points, 20, exclude_self=True, where=np.arange(40_000) % 3 > 0)


@pytest.mark.large
@pytest.mark.skipif(jax.default_backend() == "cpu", reason="takes minutes on a CPU")
@pytest.mark.parametrize(("m", "n", "depth"), [(600, 100_000, 128), (40_000, 2000, 3)])
def test_large_problems(m, n, depth):
    check(cloud(m, depth), cloud(n, depth, seed=1), 16)


def test_a_chamfer_loss_trains():
    target = cloud(60, 3)

    def chamfer(points):
        return sum(
            jax_ops.nearest_neighbors(a, b)[0].mean()
            for a, b in [(points, target), (target, points)]
        )

    step = jax.jit(lambda points: points - 2 * jax.grad(chamfer)(points))
    points = start = cloud(60, 3, seed=1) + 2
    for _ in range(300):
        points = step(points)
    assert chamfer(points) < 0.3 * chamfer(start)
    assert not np.asarray(jax.grad(chamfer)(target)).any()


def test_integer_coordinates():
    distances, indices = jax_ops.nearest_neighbors([[0, 0]], [[3, 4], [6, 8]], metric=" Euclidean")
    assert (distances.tolist(), indices.tolist()) == ([[5.0]], [[0]])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"k": 6}, "there are 5 points; pass a k from 0 to 5"),
        ({"metric": "manhattan"}, "'euclidean', 'sqeuclidean', 'cosine'"),
        ({"queries": np.zeros(3)}, r"queries\[None\]"),
        ({"queries": np.zeros((2, 4))}, "with the same D"),
        ({"where": np.ones(4, bool)}, r"one of shape \(5,\)"),
    ],
)
def test_errors(change, message):
    with pytest.raises(ValueError, match=message):
        jax_ops.nearest_neighbors(**{"queries": cloud(2, 3), "points": cloud(5, 3)} | change)


@pytest.mark.parametrize("module", [jax_ops, jax_ops.reference], ids=["ours", "plain"])
@pytest.mark.parametrize(("metric", "spoiled"), [("cosine", 0.0), ("euclidean", np.nan)])
def test_a_nan_distance_has_no_gradient(module, metric, spoiled):
    def gradients(queries):
        def loss(queries, points):
            return module.nearest_neighbors(queries, points, metric=metric)[0][0].sum()

        with jax.numpy_dtype_promotion("strict"):
            return jax.grad(loss, 1)(np.float32(queries), np.float32([[1, 0], [0, 1], [1, 1]]))

    assert_same(gradients([[1, 2], [spoiled, 0]]), gradients([[1, 2]]), 1e-6)


def test_large_integers_are_exact_or_refused():
    times = np.int32([[1_700_000_000], [1_700_000_010], [1_700_000_050]])
    assert jax_ops.nearest_neighbors(times[2:], times, 3)[0].tolist() == [[0, 40, 50]]
    with jax.enable_x64(False), pytest.raises(TypeError, match="float32 may not hold"):
        jax_ops.nearest_neighbors(times[2:], times, 3)


@pytest.mark.parametrize("size", [2e38, 1e-36])
def test_the_cosine_at_the_ends_of_the_range(size):
    points = (np.random.default_rng(0).uniform(-1, 1, (9, 24)) * size).astype(F32)
    points[np.abs(points) < np.finfo(F32).tiny] = 0
    check(points, points, 3, metric="cosine")


def test_matrix_units_that_flush_float16_subnormals(monkeypatch):
    """As gfx90a's do. The product then misses all that makes the last point near."""
    best = selection.best

    def flushing(operands, *rest):
        for name in "ab" if operands["a"].dtype == F16 else "":
            operands = operands | {name: operands[name] * (abs(operands[name]) >= 2**-14)}
        return best(operands, *rest)

    monkeypatch.setattr(selection, "best", flushing)
    monkeypatch.setattr(
        neighbors,
        "nearest",
        lambda operands, k, options, platform, corner: neighbors._filtered(
            Chunk(operands, {}, options, corner), k, k + 3, platform
        ),
    )
    points = np.zeros((40, 32), F16)
    points[:, -1], points[-1] = 2**-14 * np.arange(40), 5e-5
    _, indices = check(points[-1:], points, 1)
    assert indices.tolist() == [[39]]
