"""It is reproducible, takes any size, computes wide, and leaves its inputs alone."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.contract.operations import every_operation, gradient
from tests.support import (
    BF16,
    F16,
    F32,
    TOLERANCE,
    assert_same,
    assert_same_bits,
    compile_with,
    run_with,
)

pytestmark = every_operation


def test_the_same_bits_in_every_run(op):
    arrays = op.arrays(rows=(700,), size=200, dtype=F32)
    compiled = compile_with(op.both, lambda *a: (op.ours(*a), gradient(op.ours)(*a)), *arrays)
    first = compiled(*arrays)
    for _ in range(4):
        assert_same_bits(compiled(*arrays), first)


@pytest.mark.parametrize(("rows", "size"), [((), 7), ((1,), 3), ((2, 1, 3, 1, 2), 33)])
def test_any_leading_axes(op, rows, size):
    arrays = op.arrays(rows, size)
    assert_same(run_with(op.forward, op.ours, *arrays), op.reference(*arrays))
    assert_same(
        run_with(op.both, gradient(op.ours), *arrays), jax.jit(gradient(op.reference))(*arrays)
    )


@pytest.mark.parametrize(("rows", "size"), [((0,), 8), ((3, 0, 2), 8), ((3,), 0)])
def test_zero_size_axes(op, rows, size):
    arrays = op.arrays(rows, size)
    assert_same(op.ours(*arrays), op.reference(*arrays))
    assert_same(jax.jit(gradient(op.ours))(*arrays), jax.jit(gradient(op.reference))(*arrays))


@pytest.mark.parametrize("dtype", [F16, BF16, F32], ids=str)
def test_narrow_floats_and_their_gradients(op, dtype):
    arrays = op.arrays(size=40, dtype=dtype)
    gradients = run_with(op.both, gradient(op.ours), *arrays)
    assert [g.dtype for g in gradients] == [dtype] * len(arrays)
    assert_same(gradients, jax.jit(gradient(op.reference))(*arrays), 8 * TOLERANCE[dtype])


def test_with_64_bit_types_off(op):
    arrays = op.arrays()  # NumPy's float64.
    with jax.enable_x64(False):
        results = op.ours(*arrays)
        assert_same(results, op.reference(*arrays), 1e-5)
    assert jax.tree.leaves(results)[0].dtype == F32


@pytest.mark.parametrize("special", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize("dtype", [BF16, F32], ids=str)
def test_nan_and_infinity_stay_in_their_row(op, special, dtype):
    arrays = op.arrays(rows=(6,), size=21, dtype=dtype)
    compiled = compile_with(op.forward, op.ours, *arrays)
    clean = compiled(*arrays)
    spoiled = arrays[0].copy()
    spoiled[1, -1] = spoiled[4, 0] = special
    results = compiled(spoiled, *arrays[1:])
    assert_same(results, op.reference(spoiled, *arrays[1:]), 2 * TOLERANCE[dtype])
    if op.sums_rows:
        return

    def other_rows(tree):
        return jax.tree.map(lambda a: np.asarray(a)[[0, 2, 3, 5]], tree)

    assert_same_bits(other_rows(results), other_rows(clean))


def test_inputs_outputs_and_cotangents_survive_the_gradient(op):
    def and_afterwards(*arrays):
        results, pullback = jax.vjp(op.ours, *arrays)
        cotangents = jax.tree.map(jnp.cos, results)
        return jax.lax.optimization_barrier((pullback(cotangents), arrays, results, cotangents))

    arrays = op.arrays()
    on_device = tuple(map(jnp.array, arrays))
    _, inputs, results, cotangents = run_with(op.both, and_afterwards, *on_device)
    assert_same_bits((inputs, on_device), (arrays, arrays))
    assert_same(results, op.reference(*arrays))
    assert_same(cotangents, jax.tree.map(jnp.cos, results))


@pytest.mark.parametrize(
    "wrong", ["text", {"a": 1}, np.array(["a"]), np.ones((5, 5, 5, 5))], ids=range(4)
)
def test_a_wrong_array_is_refused_while_tracing(op, wrong):
    arrays = op.arrays()
    takes_any_shape = op.name == "permute" and np.ndim(wrong) == 4
    for i in range(takes_any_shape, len(arrays)):
        with pytest.raises((TypeError, ValueError), match=r"; pass|must be"):
            jax.eval_shape(lambda i=i: op.ours(*arrays[:i], wrong, *arrays[i + 1 :]))
