"""It behaves like a built-in operation."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.contract import judge
from tests.contract.operations import every_operation, gradient, scalar
from tests.support import F32, assert_same, compile_with, kernels_in, run_with

pytestmark = every_operation


def check(op, kernels, transform, *arrays):
    expected = jax.jit(transform(op.reference))(*arrays)
    assert_same(run_with(kernels, transform(op.ours), *arrays), expected)


def batched(op, in_axes):
    members = [op.arrays(seed=seed) for seed in range(3)]
    return [
        members[0][i] if axis is None else np.stack([member[i] for member in members], axis)
        for i, axis in enumerate(in_axes)
    ]


def batchings(op):
    """Each argument alone, the rows alone, and all of them, along different axes."""
    count = len(op.arrays())
    alone = [tuple(-(i % 2) if i == j else None for j in range(count)) for i in range(count)]
    rows = tuple(1 if i in op.row_arguments else None for i in range(count))
    return [*alone, rows, tuple(-(i % 2) for i in range(count))]


def test_eager(op):
    arrays = op.arrays()
    assert_same(op.ours(*arrays), op.reference(*arrays))
    assert_same(gradient(op.ours)(*arrays), jax.jit(gradient(op.reference))(*arrays))
    with jax.disable_jit():
        assert_same(op.ours(*arrays), op.reference(*arrays))


def test_jit(op):
    check(op, op.forward, lambda f: f, *op.arrays())


def test_gradient_of_all_arguments_and_of_each(op):
    arrays = op.arrays()
    expected = jax.jit(gradient(op.reference))(*arrays)
    assert_same(run_with(op.both, gradient(op.ours), *arrays), expected)
    for i in range(len(arrays)):
        assert_same(run_with(op.both, jax.grad(scalar(op.ours), i), *arrays), expected[i])


def test_gradient_through_each_result_alone(op):
    arrays = op.arrays()
    for i in range(len(jax.tree.leaves(jax.eval_shape(op.ours, *arrays)))):

        def through(f, i=i):
            return jax.jit(gradient(lambda *a: jax.tree.leaves(f(*a))[i]))(*arrays)

        assert_same(through(op.ours), through(op.reference))


@pytest.mark.parametrize("order", ["vmap", "vmap(grad)", "grad(vmap)"])
def test_vmap(op, order):
    for in_axes in batchings(op):

        def transform(f, in_axes=in_axes):
            mapped = jax.vmap(gradient(f) if order == "vmap(grad)" else f, in_axes)
            return gradient(mapped) if order == "grad(vmap)" else mapped

        check(op, op.forward if order == "vmap" else op.both, transform, *batched(op, in_axes))


def test_nested_vmap_that_alternates_between_arguments(op):
    """More levels than a kernel has axes for."""
    arrays = list(op.arrays(rows=(2,), size=5))
    levels = list(itertools.islice(itertools.cycle([0, len(arrays) - 1]), 7))
    for level, i in enumerate(levels):
        arrays[i] = np.stack([arrays[i], arrays[i] + level + 1])

    def nest(f):
        for i in levels:
            f = jax.vmap(f, [0 if j == i else None for j in range(len(arrays))])
        return f

    check(op, op.both, lambda f: gradient(nest(f)), *arrays)
    check(op, op.both, lambda f: nest(gradient(f)), *arrays)


def test_vmap_neither_loops_nor_expands(op):
    members = op.arrays(rows=(64,), size=256, dtype=F32)
    for in_axes in batchings(op):
        arrays = [
            jax.ShapeDtypeStruct(a.shape if axis is None else (16, *a.shape), a.dtype)
            for a, axis in zip(members, in_axes, strict=True)
        ]
        in_front = [None if axis is None else 0 for axis in in_axes]

        def first_result(*arrays):
            return jax.tree.leaves(op.ours(*arrays))[0]

        compiled = compile_with(op.forward, jax.vmap(first_result, in_front), *arrays)
        assert len(kernels_in(compiled)) == len(op.forward)
        # On the CPU, JAX itself draws a key's bits in a loop.
        assert compiled.as_text().count(" while(") <= ("dropout" in op.name)
        assert (
            compiled.memory_analysis().temp_size_in_bytes
            < (4 + 16 * op.temporaries) * members[0].nbytes
        )


def test_vmap_batches_only_the_results_that_depend_on_the_batch(op):
    for in_axes in batchings(op):

        def batched_results(f, in_axes=in_axes):
            found = []

            @jax.custom_batching.custom_vmap
            def probe(results, *arrays):
                return results

            @probe.def_vmap
            def _(size, is_batched, results, *arrays):
                found.append(is_batched[0])
                return results, is_batched[0]

            jax.eval_shape(jax.vmap(lambda *a: probe(f(*a), *a), in_axes), *batched(op, in_axes))
            return found

        assert batched_results(op.ours) == batched_results(op.reference) != []


def test_jvp_and_linearize(op):
    arrays, tangents = op.arrays(), op.arrays(seed=1)

    def linearized(*point):
        results, linear = jax.linearize(op.ours, *point)
        return results, linear(*tangents)

    function = jax.jit(op.reference)
    for program in (lambda *point: jax.jvp(op.ours, point, tangents), linearized):
        results, changes = run_with(op.forward + op.differentiated, program, *arrays)
        assert_same(results, function(*arrays))
        judge.assert_close(changes, judge.slope(function, arrays, tangents), judge.ACCURACY)


@pytest.mark.parametrize("derivative", ["jacfwd", "jacrev", "jacfwd(grad)", "jacrev(grad)"])
def test_jacobians(op, derivative):
    """In float32, and large enough for XLA's CPU back end to fuse the sums over rows."""
    arrays, directions = (op.arrays(rows=(8,), size=64, dtype=F32, seed=seed) for seed in (0, 1))
    ours, plain = (gradient(f) if "grad" in derivative else f for f in (op.ours, op.reference))
    jacobian = getattr(jax, derivative[:6])(
        lambda *a: jax.tree.leaves(ours(*a)), range(len(arrays))
    )
    compiled = jax.jit(jacobian).lower(*arrays).compile()
    assert derivative != "jacrev" or {*op.backward} <= {*kernels_in(compiled)}
    found = [judge.along(of_result, directions) for of_result in compiled(*arrays)]
    judge.assert_close(found, judge.slope(jax.jit(plain), arrays, directions), 1e-4)


@pytest.mark.parametrize(
    "lower",
    [gradient, lambda f: jax.jacfwd(f, (0, 1)), lambda f: gradient(jax.grad(scalar(f)))],
    ids=["grad", "jacfwd", "grad(grad)"],
)
def test_higher_orders(op, lower):
    """Forward and reverse mode, each over a derivative."""
    arrays, directions = (op.arrays(rows=(2,), size=4, seed=seed) for seed in (0, 1))
    total = scalar(lower(op.ours))
    forward, reverse = jax.jit(
        lambda *a: (jax.jvp(total, a, directions)[1], jax.grad(total, range(len(a)))(*a))
    )(*arrays)
    expected = judge.slope(jax.jit(scalar(lower(op.reference))), arrays, directions)
    judge.assert_close([forward, judge.along(reverse, directions)], [expected] * 2, 1e-5)


def test_no_false_alarm_from_the_nan_debugger(op):
    """Without `jit` it looks at every intermediate value."""
    arrays = op.arrays(rows=(2,), size=4)
    with jax.debug_nans(True), jax.disable_jit():
        found = [jax.jvp(gradient(op.ours), arrays, arrays), op.reference(*arrays)]
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(found))


def test_a_gradient_can_be_transposed(op):
    def transform(f):
        def transposed(*arrays):
            results, pullback = jax.vjp(f, *arrays)
            return jax.linear_transpose(pullback, results)(arrays)

        return jax.jit(transposed)

    assert_same(transform(op.ours)(*op.arrays()), jax.jit(transform(op.reference))(*op.arrays()))


def test_checkpoint(op):
    check(op, op.both, lambda f: gradient(jax.checkpoint(f)), *op.arrays())


def test_scan(op):
    def transform(f):
        def scanned(first, *rest):
            def step(carry, scale):
                loss = scalar(f)(carry * scale, *rest)
                return carry + 1e-2 * loss, loss

            return jax.lax.scan(step, first, jnp.arange(1.0, 4.0))

        return gradient(scanned)

    check(op, op.both, transform, *op.arrays())


def test_while_loop(op):
    def transform(f):
        def looped(first, *rest):
            def step(state):
                return state[0] + 1, state[1] - 0.1 * gradient(f)(state[1], *rest)[0]

            return jax.lax.while_loop(lambda state: state[0] < 3, step, (0, first))

        return looped

    check(op, op.both, transform, *op.arrays())


def test_cond(op):
    def transform(f):
        def chosen(*arrays):
            positive = arrays[0].ravel()[0] > 0
            return jax.lax.cond(positive, f, lambda first, *rest: f(2 * first, *rest), *arrays)

        return gradient(chosen)

    first, *rest = op.arrays()
    for sign in (1, -1):
        check(op, op.both, transform, sign * first, *rest)


def test_a_call_whose_results_are_unused_is_dropped(op):
    compile_with((), lambda *arrays: (op.ours(*arrays), arrays[0] + 1)[1], *op.arrays())


def test_jaxprs_are_well_typed(op):
    with jax.enable_checks(True), jax.numpy_dtype_promotion("strict"):
        jaxpr = jax.make_jaxpr(jax.vmap(gradient(op.ours)))(*batched(op, [0] * len(op.arrays())))
    assert f"jax_ops_{op.primitive or op.forward[0]}" in str(jaxpr)
