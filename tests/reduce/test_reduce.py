"""`reduce` against NumPy."""

import re

import hypothesis
import hypothesis.strategies as st
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

import jax_ops
from jax_ops._src.core import layout, reductions
from tests.contract.operations import gradient
from tests.contract.test_sharding import AUTO, EXPLICIT, every_mesh, make_mesh, place
from tests.matmul.judge import OPS, exact_reduction
from tests.support import (
    BF16,
    F16,
    F32,
    F64,
    FLOATS,
    TOLERANCE,
    assert_near,
    assert_same,
    compile_with,
    normal,
    run_with,
    wide,
)

# Each of these has a kernel of its own on a GPU.
GROUPS = [("sum", "mean_squares"), ("max",), ("argmax",), ("var",), ("logsumexp",), OPS]


def check(x, axis, groups=(OPS,), where=None):
    axes = tuple(range(x.ndim)) if axis is None else np.atleast_1d(axis).tolist()
    groups = [
        [op for op in ops if "arg" not in op or axis is None or len(axes) == 1] for ops in groups
    ]
    masks = {} if where is None else {"where": where}
    found = run_with(
        ["reduce"],
        lambda x, masks: [jax_ops.reduce(x, ops, axis, **masks) for ops in groups],
        x,
        masks,
    )

    def flat(array):
        array = np.moveaxis(
            np.broadcast_to(array, x.shape), sorted(a % x.ndim for a in axes), range(-len(axes), 0)
        )
        return array.reshape(*array.shape[: x.ndim - len(axes)], -1)

    values, mask, sums = (
        flat(wide(x)),
        flat(True if where is None else where),
        F64 if x.dtype == F64 else F32,
    )
    for ops, results in zip(groups, found, strict=True):
        for op, result in zip(ops, results, strict=True):
            assert result.dtype == (np.int32 if "arg" in op else sums)
            exact = exact_reduction(values, mask, op, -1)
            if op == "prod" and values.shape[-1] > 40:
                continue  # It underflows on the way.
            size = exact_reduction(np.abs(values), mask, op, -1) if op in ("sum", "mean") else 0
            slack = TOLERANCE[sums] * np.nan_to_num(
                np.abs(exact) + size + (op == "logsumexp"), posinf=0
            )
            slack = 0 if "max" in op or "min" in op else slack + 1e-30
            with np.errstate(invalid="ignore"):
                is_close = (np.abs(wide(result) - exact) <= slack) | (wide(result) == exact)
            assert (is_close | (np.isnan(exact) & np.isnan(result))).all(), op


def data(shape, dtype=F32, mean=0.0):
    return normal(np.random.default_rng(0), shape, dtype, mean)


@pytest.mark.parametrize(
    ("shape", "axis"),
    [((70, 17), 1), ((9, 2053), -1), ((2, 70_001), 1), ((300, 36), 0), ((3, 2051, 17), 1)],
    ids=str,
)
def test_each_path(every_path, shape, axis):
    check(data(shape, BF16), axis, GROUPS)


@pytest.mark.parametrize(
    ("length", "dtype"), [(1, F32), (3, F16), (31, F32), (63, BF16), (63, F32)], ids=str
)
def test_short_rows(length, dtype):
    check(data((301, length), dtype, 3), 1, GROUPS)


@pytest.mark.parametrize(("length", "dtype"), [(319, F32), (383, BF16)], ids=str)
def test_columns_whose_last_batch_ends_within_a_pack(length, dtype):
    x = data((2, length, 3), dtype)
    x[1] = np.nan
    check(x, 1, GROUPS)


@pytest.mark.parametrize("dtype", [F16, F32, F64], ids=str)
@pytest.mark.parametrize("axis", [0, 1, 2, (0, 2), (-1, 1), None], ids=str)
def test_any_axes(dtype, axis):
    check(data((5, 33, 71), dtype), axis)


@pytest.mark.parametrize("mask", [(6, 300, 10), (10,), (300, 1), (6, 1, 1)], ids=str)
@pytest.mark.parametrize("axis", [1, (1, 2)], ids=str)
def test_where(mask, axis):
    x, where = data((6, 300, 10)), np.random.default_rng(1).random(mask) < 0.5
    check(np.where(where, x, np.nan).astype(F32), axis, where=where)


@pytest.mark.parametrize("axis", [0, 1])
def test_ties_nan_and_infinities(axis):
    x = np.round(data((7, 9000)))
    x[0], x[1, :5000], x[2, [77, 8000]], x[3, 500] = -np.inf, -np.inf, np.nan, np.inf
    check(
        x if axis else x.T.copy(),
        axis,
        [*GROUPS[1:3], GROUPS[4], ("min", "argmin", "abs_max", "sum")],
    )


@pytest.mark.parametrize("dtype", [F16, BF16], ids=str)
@pytest.mark.parametrize("length", [64, 131, 200, 1024, 3073, 9000])
def test_16_bit_rows_whose_level_moves(length, dtype):
    x, ramp = data((12, length)), np.linspace(0, 1, length)
    x[0] = x[1, : length * 3 // 4] = -np.inf
    x[2:4, length // 2] = np.nan, np.inf
    x[4:10] += np.array([[25], [-25], [300], [-300], [60_000], [40]]) * ramp
    x[9] -= 40
    x[10] -= 30_000
    check(x.astype(dtype), 1, [GROUPS[1], GROUPS[4]])
    check(x[4:10].astype(dtype), 1, [GROUPS[0], GROUPS[3]])


@pytest.mark.parametrize("axis", [0, 1])
def test_a_large_mean_and_large_halves(axis):
    x = data((900, 900), mean=2000)
    np.testing.assert_allclose(
        run_with(["reduce"], lambda x: jax_ops.reduce(x, "var", axis), x), wide(x).var(axis), 2e-4
    )
    check(data((40, 40), F16, 8000), axis, [("sum_squares",)])


@pytest.mark.parametrize(("shape", "axis"), [((16, 70_001), 1), ((70_001, 16), 0)], ids=str)
def test_the_variance_of_long_rows_that_are_nearly_constant(shape, axis):
    x = data(shape, BF16, 2000)  # It rounds to 2000 nearly everywhere.
    found = run_with(["reduce"], lambda x: jax_ops.reduce(x, "var", axis), x)
    np.testing.assert_allclose(found, wide(x).var(axis), 2e-5, 1e-7)


@pytest.mark.parametrize("padding", ["left", "right"])
@pytest.mark.parametrize("axis", [0, 1])
def test_padded_constant_rows_have_no_variance(axis, padding):
    x = np.full((16, 70_001), 2.0**100, BF16)
    where = np.arange(70_001) >= np.linspace(0.3, 0.8, 16)[:, None] * 70_001
    where = where if padding == "left" else where[:, ::-1]
    x, where = (np.moveaxis(array, 1, axis) for array in (x, where))
    found = run_with(["reduce"], lambda x, w: jax_ops.reduce(x, "var", axis, where=w), x, where)
    assert not np.any(found)


@pytest.mark.parametrize(("length", "dtype"), [(37, F32), (1000, F64), (70_001, BF16)], ids=str)
@pytest.mark.parametrize("axis", [0, 1])
def test_a_variance_that_overflows_is_infinite(axis, length, dtype):
    x, largest = data((8, length), dtype), jnp.finfo(dtype).max
    x[0, length // 2 :] = x[1, : length // 2] = x[2, 3] = x[3, -1] = -largest
    x[3, 0] = largest
    x[4:7, :10] = -largest
    x[4:7, -2] = np.inf, -np.inf, np.nan
    x[7, 1] = np.inf
    x, where = np.moveaxis(x, 1, axis), np.expand_dims(np.arange(length) % 11 != 5, 1 - axis)
    found = run_with(
        ["reduce"],
        lambda x, where: [jax_ops.reduce(x, "var", axis, where=w) for w in (None, where)],
        x,
        where,
    )
    np.testing.assert_array_equal(found, [[np.inf] * 4 + [np.nan] * 4] * 2)


@pytest.mark.parametrize(
    ("shape", "axis"), [((4, 400_001), 1), ((900, 900), 0), ((60_000, 2, 3), (0, 2))], ids=str
)
def test_the_gradient_of_a_variance_about_a_large_mean(shape, axis):
    x = data(shape, F32, 2000)
    found = run_with(["reduce"], jax.grad(lambda x: jax_ops.reduce(x, "var", axis).sum()), x)
    mean = wide(x).mean(axis, keepdims=True)
    np.testing.assert_allclose(found * (x.size / mean.size / 2), wide(x) - mean, 0, 2e-6)


@pytest.mark.parametrize("is_masked", [False, True])
@pytest.mark.parametrize(("dtype", "mean"), [(F32, 1e3), (F64, 1e8)], ids=str)
def test_the_variance_of_projected_points_far_from_the_origin(dtype, mean, is_masked):
    directions, points = data((4, 8), dtype, 1), data((8, 300), dtype, mean)
    where = np.arange(300) % 7 >= is_masked

    def variance(directions):
        projected = jnp.matmul(directions, points, precision="highest")
        return jax_ops.reduce(projected, "var", 1, where=where if is_masked else None).sum()

    exact = 2 * wide(directions) @ np.cov(wide(points)[:, where], bias=True)
    assert_near(run_with(["reduce"], jax.grad(variance), directions), exact, 1e-3)


@pytest.mark.parametrize(("kind", "length"), [(AUTO, 12), (AUTO, 13), (EXPLICIT, 12)], ids=str)
def test_the_gradient_of_a_sharded_variance_about_a_large_mean(kind, length):
    constrain = jax.lax.with_sharding_constraint if kind == AUTO else jax.sharding.reshard
    x = data((3, length), F32, 2000)

    def variance(x):
        return jax_ops.reduce(constrain(x, P(None, ("a", "b"))), "var", 1).sum()

    with jax.set_mesh(make_mesh((kind, kind))):
        found = run_with(["reduce"], jax.grad(variance), x)
    np.testing.assert_allclose(found * (length / 2), wide(x) - wide(x).mean(1)[:, None], 0, 2e-6)


def test_a_gradient_alone_leaves_uneven_shards_where_they_are():
    def squares(w):
        x = jax.lax.with_sharding_constraint(data((3, 4)) @ w, P(None, ("a", "b")))
        return jax_ops.reduce(x, "sum_squares", 1).sum()

    with jax.set_mesh(make_mesh((AUTO, AUTO))):
        compiled = jax.jit(jax.grad(squares)).lower(data((4, 13))).compile()
    assert not re.search(r"\[(3,16|16,3)\].* all-gather", compiled.as_text())


@pytest.mark.parametrize("length", [37, 1000, 70_001])
@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize("dtype", [F32, BF16], ids=str)
def test_an_infinity_anywhere_makes_the_gradient_of_a_variance_nan(axis, dtype, length):
    x = data((7, length), dtype)
    x[range(6), [0, length // 2, -1] * 2] = np.repeat([np.inf, -np.inf], 3)
    gradient = jax.grad(lambda x: jax_ops.reduce(x, "var", axis).sum())
    found = np.moveaxis(wide(run_with(["reduce"], gradient, np.moveaxis(x, 1, axis))), axis, 1)
    assert np.isnan(found[:6]).all()
    assert np.isfinite(found[6]).all()


def test_a_logsumexp_is_never_below_the_maximum():
    x = data((200, 2048), BF16, -26)
    x[:, 1500] = 0
    assert (run_with(["reduce"], lambda x: jax_ops.reduce(x, "logsumexp", 1), x) >= 0).all()


@hypothesis.settings(max_examples=25)
@hypothesis.given(
    st.lists(st.sampled_from([1, 2, 3, 8, 17, 64, 129]), min_size=1, max_size=3),
    st.sampled_from(FLOATS),
    st.data(),
)
def test_random_problems(shape, dtype, draws):
    axes = draws.draw(st.lists(st.integers(0, len(shape) - 1), min_size=1, unique=True))
    masked = [draws.draw(st.sampled_from([1, size])) for size in shape]
    where = np.random.default_rng(1).random(masked) < 0.8 if draws.draw(st.booleans()) else None
    check(data(shape, dtype), tuple(axes), where=where)


@pytest.mark.large
@pytest.mark.parametrize("shape", [(2**28,), (2**27, 2), (2**31 + 9,)], ids=str)
def test_long_sums_keep_their_accuracy(shape):
    term = F16.type(0.1)
    found = run_with(
        ["reduce"], lambda term: jax_ops.reduce(jnp.full(shape, term), ("sum", "mean"), 0), term
    )
    np.testing.assert_allclose(found[0], float(term) * shape[0], 1e-5)
    np.testing.assert_allclose(found[1], float(term), 1e-5)


def test_keepdims_and_no_axes():
    x = data((2, 3, 4))
    assert jax_ops.reduce(x, "argmax", None, keepdims=True).shape == (1, 1, 1)
    assert jax_ops.reduce(x, "Sum", (0, 2), keepdims=True).shape == (1, 3, 1)
    np.testing.assert_array_equal(jax_ops.reduce(x, "max", ()), x)
    assert jax_ops.reduce(2.0, "sum_squares", None) == 4


@pytest.mark.parametrize("axis", [1, (0, 2)], ids=str)
def test_gradients(axis):
    x, where = np.round(data((3, 4, 5), F64), 1), data((4, 5)) > -1
    ops = [op for op in OPS if "arg" not in op]

    def of(module):
        return lambda x: [
            gradient(lambda x, op=op: module.reduce(x, op, axis, where=where))(x) for op in ops
        ]

    assert_same(run_with(["reduce"], of(jax_ops), x), jax.jit(of(jax_ops.reference))(x))
    assert jax.grad(jax_ops.reduce)(np.ones(3), "max", 0).tolist() == [1, 0, 0]


@pytest.mark.host
@pytest.mark.parametrize("axis", [0, 1, (0, 2)], ids=str)
def test_there_is_no_transposed_copy(axis):
    x = jax.ShapeDtypeStruct((512, 512, 512), F32)
    compiled = compile_with(["reduce"], lambda x: jax_ops.reduce(x, ("max", "var"), axis), x)
    assert compiled.memory_analysis().temp_size_in_bytes < 4 * x.size / 16


@every_mesh
@pytest.mark.parametrize("axis", [None, (0, 2), 0], ids=str)
def test_only_partial_results_travel(kinds, axis):
    mesh, x = make_mesh(kinds), np.round(data((14, 3, 10), F64))
    ops = ("max", "var", "logsumexp", *["argmin"] * (axis != (0, 2)))

    def step(module):
        return jax.jit(
            lambda x: (
                module.reduce(x, ops, axis),
                gradient(lambda x: module.reduce(x, ops[:3], axis))(x),
            )
        )

    with jax.set_mesh(mesh):
        (placed,) = place([x], mesh, [P("a", None, "b")])
        compiled = step(jax_ops).lower(placed).compile()
    assert "jax_ops_reduce" in compiled.as_text()
    assert not re.search(r"\[(14,3|3,14)[\],].* all-gather", compiled.as_text())
    assert_same(compiled(placed), step(jax_ops.reference)(x))


@pytest.mark.parametrize(
    ("op", "axis", "message"),
    [
        ("sum", (0, -2), "repeats an axis"),
        ("sum", 2, "pass axes from -2 to 1"),
        ("max", 1, "pass something to reduce"),
        ("argmax", (0, 1), "pass one axis, or None"),
        ("median", 0, "'logsumexp'"),
    ],
)
def test_errors(op, axis, message):
    with pytest.raises(ValueError, match=message):
        jax_ops.reduce(np.zeros((3, 0)), op, axis)


def test_an_infinite_cotangent_reaches_only_the_extreme():
    found = jax.grad(lambda x: jnp.sqrt(jax_ops.reduce(x, "abs_max", 0)))(jnp.zeros(3))
    assert found.tolist() == [np.inf, 0, 0]


@pytest.mark.parametrize(("op", "identity"), [("argmax", -np.inf), ("argmin", np.inf)])
def test_an_index_is_never_of_an_entry_left_out(op, identity):
    x = np.float32([[5, identity, identity]] * 3)
    where = np.array([[False, True, True], [False, False, False], [True, True, False]])
    assert jax_ops.reduce(x, op, 1, where=where).tolist() == [1, 0, 0]


@pytest.mark.parametrize("module", [jax_ops, jax_ops.reference], ids=["kernel", "reference"])
@pytest.mark.parametrize(("op", "identity"), [("max", -np.inf), ("min", np.inf), ("abs_max", 0)])
def test_the_first_kept_entry_takes_the_gradient_where_all_equal_the_identity(module, op, identity):
    x = np.full((3, 2, 4), identity, np.float32)
    where = np.arange(8).reshape(1, 2, 4) >= np.array([1, 6, 8]).reshape(3, 1, 1)
    expected = np.zeros((3, 8))
    expected[0, 1] = expected[1, 6] = 1
    gradient = jax.jit(jax.grad(lambda x, w: module.reduce(x, op, (1, 2), where=w).sum()))
    np.testing.assert_array_equal(gradient(x, where).reshape(3, 8), expected)
    if jax.device_count() > 1:
        mesh = jax.sharding.Mesh(jax.devices()[:2], "x")
        sharded = jax.device_put((x, where), jax.NamedSharding(mesh, jax.P(None, None, "x")))
        np.testing.assert_array_equal(gradient(*sharded).reshape(3, 8), expected)


@pytest.mark.parametrize(
    ("shape", "axis"),
    [((4, 5000), 1), ((40, 17), 1), ((5000, 4), 0), ((300_000,), 0), ((50, 3, 2), (0, 2))],
    ids=str,
)
@pytest.mark.parametrize("is_masked", [False, True])
def test_a_variance_about_a_mean_of_100000(shape, axis, is_masked):
    rng = np.random.default_rng(0)
    x, where = normal(rng, shape, F32, 1e5), rng.random(shape) < (0.8 if is_masked else 1)
    for module in (jax_ops, jax_ops.reference):
        found = module.reduce(x, "var", axis, where=where if is_masked else None)
        np.testing.assert_allclose(found, wide(x).var(axis, where=where), rtol=1e-5)


@pytest.mark.parametrize("mask", [(5, 1, 1), (1, 3, 70), (5, 1, 70)], ids=str)
def test_a_mask_that_is_not_expanded_along_the_reduced_axes(monkeypatch, mask):
    monkeypatch.setattr(layout, "LARGEST_EXPANSION_BYTES", 0)
    rng = np.random.default_rng(0)
    check(normal(rng, (5, 3, 70)), None, where=rng.random(mask) < 0.7)


@pytest.mark.parametrize("mask", [(5, 3, 1), (1, 1, 70)], ids=str)
def test_a_mask_that_is_left_to_xla(monkeypatch, mask):
    monkeypatch.setattr(layout, "LARGEST_EXPANSION_BYTES", 0)
    rng = np.random.default_rng(0)
    x, where = normal(rng, (5, 3, 70)), rng.random(mask) < 0.7
    for name in reductions.PUBLIC:
        found, exact = (m.reduce(x, name, 0, where=where) for m in (jax_ops, jax_ops.reference))
        np.testing.assert_allclose(found, exact, rtol=1e-5, atol=1e-6)
