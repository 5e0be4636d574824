"""Look-ups in tables, however they are spelt, and their derivatives."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_ops
from tests.pairwise.judge import Matrix, check, exactly, only_kernels
from tests.support import (
    BF16,
    F32,
    F64,
    HAS_GPU_KERNELS,
    assert_near,
    compile_with,
    normal,
    run_with,
)

RNG = np.random.default_rng(0)
KINDS = RNG.integers(-3, 9, 70).astype(np.int32), RNG.integers(0, 40, 90).astype(np.int32)
LOOK_UPS = {
    "two indices": lambda t, a, b: t[a, b],
    "one after the other": lambda t, a, b: t.T[(a + b) % 40][b % 7],
    "a row, and then its entry": lambda t, a, b: t[a][b],
    "three steps": lambda t, a, b: t.reshape(7, 2, 4, 5)[a][a % 2][b % 4, (a + b) % 5],
    "a row's own table": lambda t, a, b: jnp.sin(t[a])[b],
    "out of range": lambda t, a, b: t[jnp.stack([a + b, a - b]), 3].sum(),
    "filled": lambda t, a, b: t.ravel().at[a * b * 3].get(mode="fill", fill_value=0.5),
    "a few entries": lambda t, a, b: jnp.take(t[0], jnp.stack([a + b, b]), mode="clip").prod(),
    "a window": lambda t, a, b: jax.lax.dynamic_slice(t, (a, b), (2, 3))[1].sum(),
    "narrow indices": lambda t, a, b: t.ravel()[(a * b).astype(np.uint8)],
    "integers and booleans": lambda t, a, b: jnp.where(
        jnp.asarray(np.eye(9, 40, 2) == 0)[a, b], t[0, jnp.arange(50)[::-1][a + b]], 0
    ),
}


def weighted(look_up):
    def call(pairwise, x, y, table):
        def fn(row, column):
            return look_up(table, row[1], column[1]) * jnp.sin(row[0] - column[0])

        return pairwise(fn, (x, KINDS[0]), (y, KINDS[1])).reduce("logsumexp", 1)

    return call


def problem(dtype=F32):
    rng = np.random.default_rng(1)
    return normal(rng, 70, dtype), normal(rng, 90, dtype), normal(rng, (7, 40), dtype)


@pytest.mark.parametrize("name", LOOK_UPS)
def test_each_spelling(name, kernels):
    check(weighted(LOOK_UPS[name]), *problem(), kernels=kernels)


@pytest.mark.parametrize("name", LOOK_UPS)
def test_a_kernel_looks_up(name):
    with only_kernels():
        run_with(["pairs"], lambda *a: weighted(LOOK_UPS[name])(jax_ops.pairwise, *a), *problem())


@pytest.mark.parametrize("dtype", [BF16, F64])
def test_each_dtype(dtype):
    check(weighted(LOOK_UPS["two indices"]), *problem(dtype))


def test_a_tabulated_potential_to_the_second_order(kernels):
    def energy(pairwise, x, table):
        def fn(x, y):
            place = 3 * jnp.abs(x - y)
            below = place.astype(np.int32)
            return table[below] ** 2 + (place - below.astype(x.dtype)) * table[below + 1]

        return pairwise(fn, x, x[::-1] + np.float32(0.125)).reduce("sum", None)

    def curvature(pairwise):
        def size(*arrays):
            return sum((g**2).sum() for g in jax.grad(energy, (1, 2))(pairwise, *arrays))

        return jax.grad(size, (0, 1))

    arrays = np.arange(60, dtype=F32) / 16, normal(np.random.default_rng(0), 32)
    with only_kernels(HAS_GPU_KERNELS and bool(kernels)):
        found = run_with(kernels, curvature(jax_ops.pairwise), *arrays)
    for own, exact in zip(found, exactly(curvature(Matrix), *arrays), strict=True):
        assert_near(own, exact, 2e-5)


@pytest.mark.parametrize("in_axes", [(0, None, None), (None, None, 0), (0, 0, 0)])
def test_a_gradient_for_each_member_and_their_sum(in_axes):
    arrays = [
        a if axis is None else np.stack([a, -a, a[::-1]])
        for a, axis in zip(problem(), in_axes, strict=True)
    ]

    def gradients(pairwise):
        def total(*own):
            return weighted(LOOK_UPS["two indices"])(pairwise, *own).sum()

        summed = jax.grad(lambda *own: jax.vmap(total, in_axes)(*own).sum(), 2)
        return lambda *own: (jax.vmap(jax.grad(total, 2), in_axes)(*own), summed(*own))

    with only_kernels(HAS_GPU_KERNELS):
        found = run_with(["pairs"], gradients(jax_ops.pairwise), *arrays)
    for own, exact in zip(found, exactly(gradients(Matrix), *arrays), strict=True):
        assert_near(own, exact, 2e-5)


def test_each_entry_of_a_gradient_has_its_own_range():
    sizes = np.float32([1e-30, -1e-10, 1, -3e33, np.inf, -np.inf, np.nan, 0])
    places = np.arange(800, dtype=np.int32) % 8

    def total(table):
        def fn(row, column):
            return table[(row + column[0]) % 8] * column[1]

        matrix = jax_ops.pairwise(fn, np.zeros(20, np.int32), (places, sizes[places]))
        return matrix.reduce("sum", None)

    found = run_with(["pairs"] * HAS_GPU_KERNELS, jax.grad(total), np.ones(8, F32))
    np.testing.assert_allclose(found, 2000 * sizes, rtol=1e-4)


def test_a_long_sum_into_one_entry_keeps_its_digits():
    """Two entries alternate, so that no run of pairs is summed first."""
    vectors, kinds = np.zeros((6000, 17), F32), np.arange(6000, dtype=np.int32)

    def total(table, vectors):
        def fn(row, column):
            return table[(row[1] + column[1]) % 2] * (1 + row[0] @ column[0])

        return (
            jax_ops.pairwise(fn, (vectors[:64], kinds[:64]), (vectors, kinds)).reduce("sum", None)
            / 10
        )

    with only_kernels():
        found = run_with(["pairs"], jax.grad(total, (0, 1)), np.ones(2, F32), vectors)[0]
    np.testing.assert_allclose(found, 64 * 6000 / 20, rtol=2e-6)


def test_the_gradient_of_the_k_best():
    def call(pairwise, x, y, table):
        def fn(row, column):
            return table[row[1], column[1]] + row[0] * column[0]

        return pairwise(fn, (x, KINDS[0]), (y, KINDS[1])).top_k(3)[0]

    check(call, *problem())


def test_a_row_of_a_table_is_not_stored_for_each_row():
    def total(table, kinds):
        return jax_ops.pairwise(lambda a, b: table[a][b], kinds, kinds).reduce("sum", 1)

    compiled = compile_with(["pairs"], total, np.ones((2, 4096), F32), np.ones(4096, np.int32))
    assert compiled.memory_analysis().temp_size_in_bytes < 4 << 20


@pytest.mark.skipif(jax.device_count() < 2, reason="it needs two devices")
@pytest.mark.parametrize("name", ["two indices", "a row, and then its entry", "filled"])
def test_inside_shard_map(name):
    mesh = jax.make_mesh((2,), ("rows",), (jax.sharding.AxisType.Auto,))

    def call(pairwise, x, y, table):
        def of_shard(x, kinds, y, table):
            def fn(row, column):
                return LOOK_UPS[name](table, row[1], column[1]) * row[0] * column[0]

            return pairwise(fn, (x, kinds), (y, KINDS[1])).reduce("sum", 1)

        specs = (jax.P("rows"), jax.P("rows"), jax.P(), jax.P())
        sharded = jax.shard_map(of_shard, mesh=mesh, in_specs=specs, out_specs=jax.P("rows"))
        return (of_shard if pairwise is Matrix else sharded)(x, KINDS[0], y, table)

    check(call, *problem())
