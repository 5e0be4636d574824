"""It shards, on four simulated CPU devices."""

import functools
import re

import jax
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

from tests.contract.operations import every_operation, gradient, scalar
from tests.support import assert_same, compile_with, run_with

pytestmark = every_operation

REPLICATED = P()
AUTO, EXPLICIT = AxisType.Auto, AxisType.Explicit
every_mesh = pytest.mark.parametrize(
    "kinds",
    [(AUTO, AUTO), (EXPLICIT, EXPLICIT), (EXPLICIT, AUTO)],
    ids=["auto", "explicit", "mixed"],
)


def make_mesh(kinds):
    return jax.make_mesh((2, 2), ("a", "b"), kinds, devices=jax.devices("cpu")[:4])


def specs_of(op, rows, others=REPLICATED):
    return tuple(
        rows if i in op.row_arguments else P(*others[: a.ndim]) for i, a in enumerate(op.arrays())
    )


def place(arrays, mesh, specs):
    return [jax.device_put(a, NamedSharding(mesh, s)) for a, s in zip(arrays, specs, strict=True)]


def collectives(compiled):
    pattern = r" (all-gather|all-to-all|collective-permute|all-reduce)(?:-start)?\("
    return set(re.findall(pattern, compiled.as_text()))


def value_and_gradient(f):
    return lambda *arrays: (f(*arrays), gradient(f)(*arrays))


@functools.cache
def _reference(op, transform):
    return jax.jit(transform(op.reference))


def expected_for(op, arrays, transform=value_and_gradient):
    return _reference(op, transform)(*arrays)


@every_mesh
@pytest.mark.parametrize("rows", [P("a", "b"), P(None, ("b", "a"))], ids=str)
def test_sharded_rows_stay_sharded(op, kinds, rows):
    mesh, arrays = make_mesh(kinds), op.arrays(rows=(4, 8))
    if kinds[0] != kinds[1] and rows[0] is None:
        rows = P(None, ("a", "b"))  # Explicit axes must be the major ones.
    placed = place(arrays, mesh, specs_of(op, rows))
    with jax.set_mesh(mesh):
        forward = compile_with(op.forward, op.ours, *placed)
        both = compile_with(op.both, value_and_gradient(op.ours), *placed)
    assert collectives(forward) == ({"all-reduce"} if op.sums_rows else set())
    assert collectives(both) <= {"all-reduce"}
    for result in () if op.sums_rows else jax.tree.leaves(forward(*placed)):
        assert result.sharding.is_equivalent_to(NamedSharding(mesh, rows), result.ndim)
    assert_same(both(*placed), expected_for(op, arrays))


@every_mesh
@pytest.mark.parametrize(
    ("rows", "others"),
    [(P("a"), P("a")), (P("a", None, "b"), P("b")), (P(None, None, "a"), P("b")), (P(), P("a"))],
    ids=["fsdp", "tensor-parallel", "crossed", "parameters-only"],
)
def test_any_other_sharding_is_right(op, kinds, rows, others):
    mesh, arrays = make_mesh(kinds), op.arrays()
    placed = place(arrays, mesh, specs_of(op, rows, others))
    with jax.set_mesh(mesh):
        actual = run_with(op.both, value_and_gradient(op.ours), *placed)
        assert_same(jax.jit(op.reference)(*placed), actual[0])
    assert_same(actual, expected_for(op, arrays))


@every_mesh
def test_fsdp_gathers_no_rows(op, kinds):
    mesh = make_mesh(kinds)
    placed = place(op.arrays(rows=(14, 6)), mesh, specs_of(op, P("a"), P("a")))
    with jax.set_mesh(mesh):
        text = compile_with(op.both, gradient(op.ours), *placed).as_text()
    assert not re.search(r"\[14,6[\],].* all-gather", text)
    assert re.search(r"(\[7,|[\[,]42[\],]).*jax_ops_", text)


@every_mesh
def test_eager_and_without_a_mesh_context(op, kinds):
    arrays = op.arrays()
    placed = place(arrays, make_mesh(kinds), specs_of(op, P("a")))
    assert_same(op.ours(*placed), expected_for(op, arrays)[0])


def test_shardings_given_only_to_jit(op):
    mesh, arrays = make_mesh((AUTO, AUTO)), op.arrays()
    shardings = tuple(NamedSharding(mesh, spec) for spec in specs_of(op, P("b", "a")))
    compiled = jax.jit(value_and_gradient(op.ours), in_shardings=shardings).lower(*arrays).compile()
    assert collectives(compiled) <= {"all-reduce"}
    assert "jax_ops_" in compiled.as_text()
    assert_same(compiled(*arrays), expected_for(op, arrays))


def test_rows_that_the_devices_do_not_divide(op):
    mesh, arrays = make_mesh((AUTO, AUTO)), op.arrays(rows=(7, 3))

    def constrained(first, *rest):
        return op.ours(jax.lax.with_sharding_constraint(first, P(("a", "b"))), *rest)

    with jax.set_mesh(mesh):
        compiled = compile_with(op.both, value_and_gradient(constrained), *arrays)
    assert not re.search(r"\[(7,3|8,3|21|24)[\],].*jax_ops_", compiled.as_text())
    assert_same(compiled(*arrays), expected_for(op, arrays))


@pytest.mark.parametrize("axis", [-1, -2])
def test_the_gradient_of_one_array_that_the_devices_do_not_divide(op, axis):
    """No other gradient then sums over the padded axis, which would keep it whole."""
    arrays = op.arrays(rows=(3, 5), size=13)

    def loss(which, *arrays):
        spec = P(*[None] * (arrays[which].ndim + axis), ("a", "b"))
        padded = jax.lax.with_sharding_constraint(arrays[which], spec)
        return scalar(op.ours)(*arrays[:which], padded, *arrays[which + 1 :])

    for which in (i for i, array in enumerate(arrays) if array.ndim >= -axis):
        with jax.set_mesh(make_mesh((AUTO, AUTO))):
            actual = jax.jit(jax.value_and_grad(functools.partial(loss, which), which))(*arrays)
        assert_same(actual, jax.jit(jax.value_and_grad(scalar(op.reference), which))(*arrays))


def test_a_gradient_for_arrays_that_are_not_on_the_mesh(op):
    (first, *rest), mesh = op.arrays(), make_mesh((EXPLICIT, EXPLICIT))
    placed = jax.device_put(first, NamedSharding(mesh, P(None, None, "b")))
    assert_same(jax.jit(gradient(op.ours))(placed, *rest), expected_for(op, op.arrays(), gradient))


@every_mesh
@pytest.mark.parametrize("shared_rows", [False, True])
def test_vmap_over_a_sharded_batch(op, kinds, shared_rows):
    """Per-example gradients, and an ensemble."""
    mesh, members = make_mesh(kinds), [op.arrays(seed=seed) for seed in range(4)]
    in_axes = [
        None if (i in op.row_arguments) == shared_rows else 0 for i in range(len(members[0]))
    ]
    arrays = [
        members[0][i] if axis is None else np.stack([member[i] for member in members])
        for i, axis in enumerate(in_axes)
    ]

    def transform(f):
        return lambda *a: (jax.vmap(gradient(f), in_axes)(*a), gradient(jax.vmap(f, in_axes))(*a))

    placed = place(arrays, mesh, [P() if axis is None else P("a") for axis in in_axes])
    with jax.set_mesh(mesh):
        compiled = compile_with(op.both, transform(op.ours), *placed)
    assert collectives(compiled) <= {"all-reduce"}
    assert_same(compiled(*placed), expected_for(op, arrays, transform))


@every_mesh
def test_scan_and_second_derivatives(op, kinds):
    def transform(f):
        def looped(first, *rest):
            def step(carry, _):
                return carry - 0.1 * jax.grad(scalar(f))(carry, *rest), None

            return jax.lax.scan(step, first, length=2)[0]

        return gradient(looped)

    mesh, arrays = make_mesh(kinds), op.arrays()
    placed = place(arrays, mesh, specs_of(op, P("a", "b")))
    with jax.set_mesh(mesh):
        actual = jax.jit(transform(op.ours))(*placed)
    assert_same(actual, expected_for(op, arrays, transform), 1e-9)


@every_mesh
@pytest.mark.parametrize("check_vma", [True, False])
@pytest.mark.parametrize("manual", ["ab", "a", "b"])
def test_shard_map(op, kinds, check_vma, manual):
    """A replicated weight's gradient is summed over the devices, once."""
    mesh, arrays = make_mesh(kinds), op.arrays()
    rows = P(*(axis if axis in manual else None for axis in "ab"))
    mapping = functools.partial(
        jax.shard_map,
        mesh=mesh,
        in_specs=specs_of(op, rows),
        out_specs=REPLICATED if op.sums_rows else rows,
        axis_names=set(manual),
        check_vma=check_vma,
    )
    mapped = mapping(
        (lambda *a: jax.lax.psum(op.ours(*a), tuple(manual))) if op.sums_rows else op.ours
    )
    leaves_automatic = any(k == AUTO and a not in manual for k, a in zip(kinds, "ab", strict=True))
    with jax.set_mesh(mesh):
        placed = place(arrays, mesh, specs_of(op, P("a", "b")))
        actual = run_with(() if leaves_automatic else op.both, value_and_gradient(mapped), *placed)
    if op.knows_its_rows:
        by_device = mapping(op.reference, mesh=make_mesh((AUTO, AUTO)))
        return assert_same(actual, jax.jit(value_and_gradient(by_device))(*arrays))
    assert_same(actual, expected_for(op, arrays))


@pytest.mark.parametrize("kind", [AUTO, EXPLICIT], ids=["auto", "explicit"])
def test_a_mesh_of_the_default_device(op, kind):
    mesh, arrays = jax.make_mesh((1,), ("a",), (kind,), devices=jax.devices()[:1]), op.arrays()
    with jax.set_mesh(mesh):
        placed = place(arrays, mesh, specs_of(op, P(None, "a")))
        actual = run_with(op.both, value_and_gradient(op.ours), *placed)
    assert_same(actual, expected_for(op, arrays))
