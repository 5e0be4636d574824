import logging
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding

import jax_ops
from jax_ops._src.pairs import launch
from tests.contract.test_sharding import collectives
from tests.pairwise.judge import Matrix, check, exactly, points, squared_distance
from tests.support import F32, F64, assert_near, assert_same, compile_with, normal, run_with

X, Y = np.ones((5, 3), F32), np.ones((7, 3), F32)


def gaussian(x, y):
    return jnp.exp(-squared_distance(x, y))


def _noisy(x, y):
    jax.debug.print("{}", x)
    return x @ y


@pytest.mark.host
@pytest.mark.parametrize("module", [jax_ops, jax_ops.reference])
@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda f: f(gaussian, {"at": X, "mass": Y}, Y), r"rows\['mass'\] has shape \(7, 3\)"),
        (lambda f: f(gaussian, X, (Y, 2.0)), r"columns\[1\] is a scalar"),
        (lambda f: f(gaussian, (), Y), "rows has no arrays"),
        (lambda f: f(X, X, Y), "fn is a ndarray"),
        (
            lambda f: f(lambda x, y: jnp.outer(x, y), X, Y),
            r"test_interface.py:\d+ returns shape \(3, 3",
        ),
        (lambda f: f(lambda x, y: jnp.argmax(x * y), X, Y), r"test_interface.py:\d+ returns int"),
        (lambda f: f(lambda x, y: (x @ y, x @ y), X, Y), "returns one array"),
        (lambda f: f(_noisy, X, Y), r"effect \(debug_print\) at .*test_interface.py:\d+"),
        (lambda f: f(gaussian, X, Y, where=gaussian), r"where at .* returns float32"),
        (lambda f: f(gaussian, X, Y, where=jnp.less), r"where.* returns shape \(3,\)"),
        (lambda f: f(gaussian, X, Y, where=np.ones((5, 7))), "where has dtype float"),
        (lambda f: f(gaussian, X, Y, where=np.ones((7, 5), bool)), r"where has shape \(7, 5\)"),
        (lambda f: f(gaussian, X, Y, precision="best"), "precision is 'best'"),
        (lambda f: f(gaussian, X, Y) @ X, r"values has shape \(5, 3\)"),
        (lambda f: f(jnp.multiply, X, Y) @ Y, "returns a vector of 3"),
        (lambda f: f(gaussian, X, Y).reduce("median", 1), "median"),
        (lambda f: f(gaussian, X, Y).reduce("sum", 2), "axis"),
        (lambda f: f(gaussian, X, Y[:0]).reduce("argmax", 1), "something to reduce"),
        (lambda f: f(gaussian, X, Y).top_k(8), r"k is 8"),
    ],
)
def test_bad_input_is_refused_while_tracing(call, message, module):
    with pytest.raises((TypeError, ValueError), match=message):
        jax.eval_shape(lambda: call(module.pairwise))


def test_the_matrix_is_a_pytree_that_serves_a_solver():
    rng = np.random.default_rng(0)
    x, b = points(rng, 60, 2, F64), normal(rng, 60, F64)

    def solve(matrix, b):
        return jax.scipy.sparse.linalg.cg(lambda v: matrix @ v + v, b, tol=1e-13)[0]

    def fit(pairwise, x, b):
        return jax.jit(solve)(pairwise(gaussian, x, x), b) @ b

    def exact(x, b):
        return jnp.linalg.solve(Matrix(gaussian, x, x).dense() + np.eye(60), b) @ b

    found = run_with(
        ["pairs"], jax.value_and_grad(lambda *a: fit(jax_ops.pairwise, *a), (0, 1)), x, b
    )
    assert_same(found, exactly(jax.value_and_grad(exact, (0, 1)), x, b), 1e-10)


def test_the_transpose_and_the_dense_matrix():
    rng = np.random.default_rng(0)
    x, y, mask = normal(rng, (20, 3)), normal(rng, (30, 2)), rng.random((20, 30)) < 0.6
    matrix = jax_ops.pairwise(lambda x, y: x[2] * y[0] - y[1], x, y, where=mask)
    exact = np.where(mask, np.outer(x[:, 2], y[:, 0]) - y[:, 1], 0).astype(F64)
    assert (matrix.shape, matrix.T.shape) == ((20, 30), (30, 20))
    assert_near(matrix.T.dense(), exact.T, 1e-6)
    assert_near(matrix.T @ x, exact.T @ x, 1e-5)
    assert_near(x.T @ matrix, x.T @ exact, 1e-5)
    np.testing.assert_array_equal(matrix.T.top_k(1)[1][:, 0], np.where(mask, exact, -9).argmax(0))


def test_a_network_on_one_side_runs_once_for_each_row():
    rng = np.random.default_rng(0)

    def call(pairwise, x, y, weights):
        def features(z):
            return jnp.sort(jnp.tanh(z @ weights))

        return pairwise(lambda x, y: features(x) @ features(y), x, y, precision="highest").reduce(
            "max", 1
        )

    check(call, normal(rng, (30, 40)), normal(rng, (50, 40)), normal(rng, (40, 20)) / 8)


def _with_own_gradient(x, y):
    halved = jax.custom_vjp(jnp.sin)
    halved.defvjp(lambda z: (jnp.sin(z), z), lambda z, g: (g * jnp.cos(z) / 2,))
    return halved(x @ y)


@pytest.mark.parametrize(
    ("fn", "reason"),
    [
        (lambda x, y: jnp.sort(x * y)[1], "it calls sort"),
        (
            lambda x, y: jax.lax.scan(lambda c, z: (jnp.sin(c + z), z), x[0], x * y)[0],
            "it calls scan",
        ),
        (lambda x, y: jax.lax.cond(x[0] < y[0], jnp.dot, squared_distance, x, y), "it calls cond"),
        (
            lambda x, y: jnp.sin(jnp.outer(jnp.tile(x, 30), jnp.tile(y, 30))).mean(),
            "more than 4096",
        ),
    ],
)
def test_any_other_formula_runs_in_chunks(fn, reason, caplog):
    rng = np.random.default_rng(0)

    def call(pairwise, x, y):
        return pairwise(fn, x, y).reduce("logsumexp", 1)

    with caplog.at_level(logging.DEBUG, "jax_ops"):
        check(call, normal(rng, (20, 3)), normal(rng, (30, 3)), kernels=[])
    assert re.search(f"{reason}.*test_interface.py", caplog.text)


def test_rules_of_the_users_own_are_kept():
    rng = np.random.default_rng(0)
    straight = jax.custom_jvp(lambda z: jnp.round(z))
    straight.defjvp(lambda primals, tangents: (jnp.round(*primals), *tangents))

    def call(pairwise, x, y):
        stopped = pairwise(lambda x, y: straight(x @ y) * jax.lax.stop_gradient(x[0] - y[1]), x, y)
        return stopped.reduce("sum", 1), pairwise(_with_own_gradient, x, y).reduce("sum", 0)

    check(call, normal(rng, (20, 3)), normal(rng, (30, 3)))


@pytest.mark.parametrize("width", [2, 20])
@pytest.mark.parametrize("batched", ["rows", "columns", "values", "scale", "rows columns", "all"])
@pytest.mark.parametrize("normalizes", [False, True])
def test_each_way_to_batch(batched, width, normalizes):
    rng = np.random.default_rng(0)
    shapes = {"rows": (9, width), "columns": (11, width), "values": (11, width), "scale": ()}
    axes = [0 if batched == "all" or name in batched else None for name in shapes]
    arrays = [
        normal(rng, shape if axis is None else (3, *shape)) / np.float32(width**0.5)
        for shape, axis in zip(shapes.values(), axes, strict=True)
    ]

    def call(pairwise, *arrays):
        def one(x, y, values, scale):
            matrix = pairwise(
                lambda x, y: jnp.sin(x @ y) * jnp.exp(scale), x, y, precision="highest"
            )
            return (matrix.softmax() if normalizes else matrix) @ values

        return jax.vmap(one, axes)(*arrays)

    check(call, *arrays)


def test_a_batch_of_values_shares_its_weights():
    def each(x, values):
        return jax.vmap(lambda v: jax_ops.pairwise(gaussian, x, x) @ v)(values)

    text = jax.jit(each).lower(X, np.ones((6, 5), F32)).as_text()
    (call,) = re.findall(r"custom_call @jax_ops_pairs.*", text)
    assert call.endswith("-> tensor<1x1x5x6xf32>")


@pytest.mark.host
def test_small_calls_are_left_to_xla(monkeypatch):
    monkeypatch.setattr(launch, "avoids_small_kernels", True)
    for rows, kernels in ((3, []), (8192, ["pairs"])):
        x, y = np.ones((rows, 3), F32), np.ones((1024, 3), F32)
        compile_with(kernels, lambda x, y: jax_ops.pairwise(gaussian, x, y) @ y, x, y)


@pytest.mark.parametrize(
    "fn",
    [gaussian, lambda x, y: jnp.sort(jnp.outer(x[:8], y[:8]).ravel())[3] * (x @ y)],
    ids=["kernel", "chunks"],
)
@pytest.mark.parametrize("order", [0, 1, 2])
@pytest.mark.large
def test_no_derivative_holds_the_pairs(fn, order):
    def loss(x, y):
        matrix = jax_ops.pairwise(fn, x, y)
        return jnp.sin(matrix.softmax() @ y).sum() + matrix.top_k(2)[0].sum()

    def differentiated(function):
        return lambda *a: sum(jnp.sum(g**2) for g in jax.grad(function, (0, 1))(*a))

    for _ in range(order):
        loss = differentiated(loss)
    x = jax.ShapeDtypeStruct((20_000, 24), F32)
    temporaries = jax.jit(loss).lower(x, x).compile().memory_analysis().temp_size_in_bytes
    assert temporaries < (256 << 20) + 20 * 4 * x.size


@pytest.mark.host
def test_a_branch_that_closes_over_a_matrix_is_not_held_for_each_pair():
    def call(x, w):
        def fn(a, b):
            return jax.lax.cond(a @ b > 0, lambda: jnp.tanh(w @ (a - b)).sum(), lambda: a[0])

        return jax_ops.pairwise(fn, x, x).reduce("sum", 1)

    types = (jax.ShapeDtypeStruct((count, 256), F32) for count in (4096, 256))
    assert jax.jit(call).lower(*types).compile().memory_analysis().temp_size_in_bytes < 256 << 20


def _every_reduction(pairwise, axis):
    def loss(x, y):
        matrix = pairwise(lambda a, b: 1 + gaussian(a, b) / 9, x, y)
        found = matrix.reduce(("max", "argmin", "abs_max", "var", "prod", "logsumexp"), axis)
        return sum(jnp.sin(each.astype(F64)).sum() for each in found)

    return jax.value_and_grad(loss, (0, 1))


@pytest.mark.host
@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize("width", [3, 20])
def test_every_reduction_exports_with_symbolic_shapes(axis, width):
    types = [jax.ShapeDtypeStruct((n, width), F64) for n in jax.export.symbolic_shape("m, n")]
    exported = jax.export.export(jax.jit(_every_reduction(jax_ops.pairwise, axis)))(*types)
    arrays = [points(np.random.default_rng(count), count, width, F64) for count in (8, 12)]
    assert_same(exported.call(*arrays), exactly(_every_reduction(Matrix, axis), *arrays))


@pytest.mark.skipif(jax.device_count() < 4, reason="it needs four devices")
@pytest.mark.parametrize(
    ("axis", "module"), [(0, jax_ops), (1, jax_ops), (None, jax_ops), (None, jax_ops.reference)]
)
def test_every_reduction_of_explicitly_sharded_rows(axis, module):
    x, y = (points(np.random.default_rng(count), count, 3, F64) for count in (8, 12))
    mesh = jax.make_mesh((4,), ("a",), (AxisType.Explicit,))
    with jax.set_mesh(mesh):
        found = jax.jit(_every_reduction(module.pairwise, axis))(jax.device_put(x, jax.P("a")), y)
    assert_same(found, exactly(_every_reduction(Matrix, axis), x, y))


@pytest.mark.skipif(jax.device_count() < 4, reason="it needs four devices")
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize("specs", [("a", None), (None, "a"), ("a", "a"), ("a", "b")], ids=str)
@pytest.mark.parametrize("width", [3, 20])
def test_either_side_may_be_sharded(specs, kind, width):
    rng, mesh = np.random.default_rng(0), jax.make_mesh((2, 2), ("a", "b"), (kind, kind))
    arrays = points(rng, 12, width, F64), points(rng, 20, width, F64)

    def call(pairwise, x, y):
        def loss(x, y):
            matrix = pairwise(gaussian, x, y)
            found = matrix.softmax() @ y, matrix.top_k(3), matrix.reduce(("var", "argmin"), 0)
            return sum(jnp.sin(each.astype(F64)).sum() for each in jax.tree.leaves(found))

        return jax.value_and_grad(loss, (0, 1))(x, y)

    exact = exactly(lambda *a: call(Matrix, *a), *arrays)
    placed = jax.device_put(arrays, tuple(NamedSharding(mesh, jax.P(spec)) for spec in specs))
    assert_same(run_with(["pairs"], lambda *a: call(jax_ops.pairwise, *a), *placed), exact)


@pytest.mark.skipif(jax.device_count() < 4, reason="it needs four devices")
def test_the_gradient_of_reduced_columns_stays_unreduced():
    rng, mesh = np.random.default_rng(0), jax.make_mesh((4,), ("a",), (AxisType.Explicit,))
    arrays = points(rng, 12, 3, F64), points(rng, 20, 3, F64)

    def gradient(pairwise, x, y):
        value, pull = jax.vjp(lambda y: pairwise(gaussian, x, y).reduce("logsumexp", 1), y)
        return pull(value)[0]

    exact = exactly(lambda *a: gradient(Matrix, *a), *arrays)
    with jax.set_mesh(mesh):
        placed = jax.device_put(arrays, (jax.P("a"), jax.P(reduced={"a"})))
        compiled = compile_with(["pairs"], lambda *a: gradient(jax_ops.pairwise, *a), *placed)
        assert not collectives(compiled)
        assert_same(jax.reshard(compiled(*placed), jax.P()), exact)
