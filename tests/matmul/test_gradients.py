import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

import jax_ops
from jax_ops._src.matmul import chunks
from tests.contract.operations import gradient, scalar
from tests.contract.test_sharding import AUTO, every_mesh, make_mesh, place
from tests.matmul.judge import OPS, exact_product, exact_reduction, factors
from tests.support import (
    BF16,
    F16,
    F32,
    F64,
    TOLERANCE,
    assert_near,
    assert_same,
    assert_same_bits,
    normal,
    wide,
)

DIFFERENTIABLE = [op for op in OPS if "arg" not in op]
RNG = np.random.default_rng(0)
WHERE = RNG.random((2, 6, 10)) < 0.7
WHERE[0, 2] = False


@pytest.fixture
def small_chunks(monkeypatch):
    """Nothing caches a lowering between these tests, since each makes its own functions."""
    monkeypatch.setattr(chunks, "BUDGET_BYTES", 320)


def arguments():
    a, b = factors(6, 10, 4, F64, batch=(2,))
    rng = np.random.default_rng(1)
    return a, b[0], np.float64(0.7), normal(rng, 10, F64), normal(rng, (2, 6, 1), F64)


def call(module, op, **options):
    def function(a, b, scale, bias, residual):
        results = module.matmul_reduce(
            a, b, op, scale=scale, bias=bias, residual=residual, **options
        )
        return jax.tree.map(lambda x: jnp.where(jnp.isfinite(x), x, 0), results)

    return function


@pytest.mark.parametrize("op", DIFFERENTIABLE)
@pytest.mark.parametrize(("axis", "masks"), [(-1, False), (-2, True)])
def test_against_finite_differences(small_chunks, op, axis, masks):
    options = {"activation": "tanh", "where": WHERE, "exclude_diagonal": True} if masks else {}
    mask = WHERE & ~np.eye(6, 10, dtype=bool) if masks else np.ones_like(WHERE)

    def exact(a, b, scale, bias, residual):
        values = exact_product(a, b, scale=scale, bias=bias, residual=residual, **options)[0]
        result = exact_reduction(values, mask, op, axis)
        return np.sin(np.where(np.isfinite(result), result, 0) + 0.3).sum()

    point = arguments()
    found = jax.jit(gradient(call(jax_ops, op, axis=axis, **options)))(*point)
    for i, array in enumerate(point):
        step = 1e-6 * normal(np.random.default_rng(i), array.shape, F64)
        ahead, behind = (exact(*point[:i], array + s, *point[i + 1 :]) for s in (step, -step))
        assert (wide(found[i]) * step).sum() * 1e6 == pytest.approx(
            (ahead - behind) / 2e-6, rel=1e-5, abs=1e-7
        )


@pytest.mark.parametrize(
    "op", [("max", "min"), ("abs_max", "mean", "prod"), ("sum", "mean")], ids=str
)
@pytest.mark.parametrize("return_product", [False, True])
def test_tuples_and_transposes(small_chunks, op, return_product):
    a, b, *rest = arguments()
    options = {"transpose_a": True, "transpose_b": True, "return_product": return_product}
    ours, expected = (
        jax.jit(gradient(call(m, op, **options)))(a.mT, b.T, *rest)
        for m in (jax_ops, jax_ops.reference)
    )
    assert_same(ours, expected)


@pytest.mark.parametrize("axis", [-1, -2])
@pytest.mark.parametrize("is_masked", [False, True])
@pytest.mark.parametrize("budget", [chunks.BUDGET_BYTES, 2000], ids=["whole", "chunks"])
def test_the_variance_of_projected_points_far_from_the_origin(monkeypatch, budget, is_masked, axis):
    monkeypatch.setattr(chunks, "BUDGET_BYTES", budget)
    rng = np.random.default_rng(0)
    directions, points = normal(rng, (4, 8), F32, 1), normal(rng, (8, 300), F32, 1000)
    where = np.arange(300) % 7 >= is_masked

    def variance(directions):
        a, b, mask = (directions, points, where[None])
        a, b, mask = (a, b, mask) if axis == -1 else (b.T, a.T, mask.T)
        masks = {"where": mask} if is_masked else {}
        return jax_ops.matmul_reduce(a, b, "var", axis=axis, precision="highest", **masks).sum()

    exact = 2 * wide(directions) @ np.cov(wide(points)[:, where], bias=True)
    assert_near(jax.jit(jax.grad(variance))(directions), exact, 1e-3)


@pytest.mark.parametrize("op", ["var", "prod"])
@pytest.mark.parametrize("columns", [12, 13])
def test_a_sharded_reduced_axis_with_only_its_own_operand_differentiated(op, columns):
    a, b = factors(6, columns, 4, F64)

    def d_b(module):
        def total(b):
            b = jax.lax.with_sharding_constraint(b, P(None, ("a", "b")))
            return module.matmul_reduce(a, b, op).sum() + module.reduce(b + 1, op, 1).sum()

        return jax.jit(jax.grad(total))(b)

    with jax.set_mesh(make_mesh((AUTO, AUTO))):
        assert_same(d_b(jax_ops), d_b(jax_ops.reference))


def test_a_product_that_is_zero_underflows_or_overflows():
    rows = F32.type([[2, 0, 3], [0, 0, 5], [1e-30, 1e-30, 2], [1e30, 1e20, 2], [np.inf, 2, 3]])
    a, b = np.zeros((5, 1), F32), np.zeros((1, 3), F32)
    found = jax.grad(lambda rows: jax_ops.matmul_reduce(a, b, "prod", bias=rows).sum())(rows)
    exact = [[0, 6, 0], [0, 0, 0], [2e-30, 2e-30, 0], [2e20, 2e30, np.inf], [6, np.inf, np.inf]]
    np.testing.assert_allclose(found, exact, rtol=1e-6)


@pytest.mark.parametrize(("dtype", "k"), [(F32, 600), (F32, 32), (BF16, 100)], ids=str)
@pytest.mark.parametrize("axis", [-1, -2])
def test_the_softmax_of_huge_logits_still_sums_to_one(dtype, k, axis):
    a, b = factors(16, 300, k, dtype)
    step = jax.jit(
        jax.grad(
            lambda *x: jax_ops.matmul_reduce(
                a, b, "logsumexp", axis=axis, residual=x[0], scale=x[1]
            ).sum()
        )
    )
    d_b = jax.jit(
        jax.grad(lambda b, s: jax_ops.matmul_reduce(a, b, "logsumexp", axis=axis, scale=s).sum())
    )
    for scale in F32.type([100, 1e8]):
        np.testing.assert_allclose(step(np.zeros((16, 300), F32), scale).sum(axis), 1, atol=1e-5)
    one_hot = jax.grad(lambda b: jax_ops.matmul_reduce(a, b, "max", axis=axis).sum())(b)
    assert_near(d_b(b, scale) / scale, wide(one_hot), 1e-2)


@pytest.mark.parametrize("op", ["logsumexp", "var"])
def test_bfloat16_with_a_batch_that_broadcasts(op):
    a, b = factors(6, 20, 4, BF16, batch=(3, 2))

    def step(module, a):
        return jax.grad(lambda a: module.matmul_reduce(a, b[0].astype(a.dtype), op).sum())(a)

    for module in (jax_ops, jax_ops.reference):
        assert_near(step(module, a), wide(step(jax_ops.reference, wide(a))), 2 * TOLERANCE[BF16])


@pytest.mark.parametrize("dtype", [F16, BF16, F32], ids=str)
@pytest.mark.parametrize("op", ["max", "logsumexp"])
def test_narrow_floats_give_the_same_bits_in_every_run(op, dtype):
    """Many rows share a few columns, so their gradients collide."""
    a, b = factors(1500, 20, 32, dtype)
    values = exact_product(a, b)[0]
    weights = (
        values == values.max(1, keepdims=True)
        if op == "max"
        else np.exp(values) / np.exp(values).sum(1, keepdims=True)
    )
    step = jax.jit(
        jax.grad(lambda a, b: jax_ops.matmul_reduce(a, b, op, precision="highest").sum(), (0, 1))
    )
    d_a, d_b = step(a, b)
    assert_near(d_a, weights @ wide(b).T, 2 * TOLERANCE[dtype])
    assert_near(d_b, wide(a).T @ weights, 2 * TOLERANCE[dtype])
    assert_same_bits(step(a, b), (d_a, d_b))


@pytest.mark.parametrize("axis", [-1, -2])
def test_logsumexp_in_bfloat16_with_every_option(small_chunks, axis):
    a, b, *rest = arguments()

    def step(module, a, b):
        function = call(module, "logsumexp", axis=axis, where=WHERE, exclude_diagonal=True)
        return jax.jit(gradient(lambda a, b: function(a, b, *rest)))(a, b)

    a, b = a.astype(BF16), b.astype(BF16)
    for ours, exact in zip(
        step(jax_ops, a, b), step(jax_ops.reference, wide(a), wide(b)), strict=True
    ):
        assert_near(ours, wide(exact), 2 * TOLERANCE[BF16])


@pytest.mark.parametrize("op", ["max", "sum", "logsumexp"])
def test_the_gradient_does_not_hold_the_product(op):
    """Nor, where a batch shares b, one gradient of it for each member."""
    a, b = jax.ShapeDtypeStruct((16, 512, 128), F32), jax.ShapeDtypeStruct((131072, 128), F32)
    reduced = jax.vmap(lambda a, b: jax_ops.matmul_reduce(a, b, op, transpose_b=True), (0, None))
    compiled = jax.jit(gradient(reduced)).lower(a, b).compile()
    assert compiled.memory_analysis().temp_size_in_bytes <= 256 << 20


@pytest.mark.parametrize(
    ("op", "shapes"),
    [
        ("max", [(256, 1, 32, 128), (1, 256, 128, 180)]),
        ("max", [(4096, 1024), (256, 1024, 8)]),
        ("prod", [(256, 4, 8), (8, 2**20)]),
        ("logsumexp", [(2**20, 32, 4), (2**20, 4, 32)]),
    ],
    ids=str,
)
def test_nor_does_it_grow_with_the_batch(op, shapes):
    a, b = (jax.ShapeDtypeStruct(shape, F32) for shape in shapes)
    step = jax.grad(lambda a, b: jax_ops.matmul_reduce(a, b, op).sum(), (0, 1))
    result = jax.eval_shape(lambda a, b: jax_ops.matmul_reduce(a, b, op), a, b)
    temporary = jax.jit(step).lower(a, b).compile().memory_analysis().temp_size_in_bytes
    assert temporary <= (256 << 20) + 5 * 4 * result.size  # And a few statistics of each row.


def test_integer_operands_have_a_gradient_for_the_rest():
    a, b = factors(6, 10, 4, jnp.dtype("int4"))
    for op in ("max", "sum", "logsumexp"):

        def loss(s, op=op):
            return np.sin(exact_reduction(s * exact_product(a, b)[0], True, op, -1) + 0.3).sum()

        found = jax.grad(scalar(lambda s, op=op: jax_ops.matmul_reduce(a, b, op, scale=s)))(
            F32.type(0.01)
        )
        assert found == pytest.approx((loss(0.01 + 1e-7) - loss(0.01 - 1e-7)) / 2e-7, rel=1e-4)


@every_mesh
@pytest.mark.parametrize(
    "op", [("max", "argmax"), ("logsumexp", "var", "argmin", "prod"), "mean"], ids=str
)
@pytest.mark.parametrize("axis", [-1, -2])
def test_with_both_sides_sharded_only_partial_results_travel(small_chunks, kinds, op, axis):
    mesh, point = make_mesh(kinds), arguments()
    placed = place(point, mesh, [P(None, "a"), P(None, "b"), P(), P("b"), P(None, "a")])

    def both(module):
        function = call(module, op, axis=axis, exclude_diagonal=op != "mean")
        return jax.jit(lambda *arrays: (function(*arrays), gradient(function)(*arrays)))

    with jax.set_mesh(mesh):
        compiled = both(jax_ops).lower(*placed).compile()
    assert "jax_ops_matmul_reduce" in compiled.as_text()
    assert not re.search(r"\[(\d+,)?(4,10|10,4|6,4|4,6)\].* all-gather", compiled.as_text())
    assert_same(compiled(*placed), both(jax_ops.reference)(*point))


@every_mesh
def test_one_mesh_axis_on_both_operands(kinds):
    """CLIP: the second operand is gathered."""
    mesh, (a, b) = make_mesh(kinds), factors(14, 10, 4, F64)

    def step(module):
        return jax.jit(gradient(lambda a, b: module.matmul_reduce(a, b, "logsumexp", axis=-2)))

    with jax.set_mesh(mesh):
        placed = place([a, b], mesh, [P("a"), P(None, "a")])
        compiled = step(jax_ops).lower(*placed).compile()
    assert not re.search(r"\[14,4\].* all-gather", compiled.as_text())
    assert_same(compiled(*placed), step(jax_ops.reference)(a, b))
