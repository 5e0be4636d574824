"""It shards however the program came by its devices, and its executables can be kept."""

import itertools
import pickle
import re

import jax
import numpy as np
import pytest
from jax.experimental import serialize_executable
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import jax_ops
from jax_ops._src.core import automatic
from tests.contract.operations import every_operation, gradient
from tests.contract.test_sharding import (
    AUTO,
    EXPLICIT,
    collectives,
    expected_for,
    make_mesh,
    place,
    specs_of,
    value_and_gradient,
)
from tests.loss.judge import problem
from tests.support import assert_same, compile_with, kernels_in, normal

pytestmark = pytest.mark.host


def mesh_of(shape, names="abc"):
    devices = jax.devices("cpu")[: np.prod(shape)]
    return Mesh(np.reshape(devices, shape), tuple(names[: len(shape)]))


@every_operation
@pytest.mark.parametrize(
    ("side", "shape", "rows"),
    [("in", (3, 2), P("a", "b")), ("in", (2, 3), P("b", "a")), ("out", (3, 2), P("b", "a"))],
    ids=["in-3x2", "in-2x3", "out-3x2"],
)
def test_six_devices_that_only_jit_is_told_of(op, side, shape, rows):
    mesh, arrays = mesh_of(shape), op.arrays(rows=(6, 6))
    shardings = tuple(NamedSharding(mesh, spec) for spec in specs_of(op, rows))
    compiled = (
        jax.jit(gradient(op.ours), **{f"{side}_shardings": shardings}).lower(*arrays).compile()
    )
    assert {*kernels_in(compiled)} == {*op.both}
    assert side == "out" or collectives(compiled) <= {"all-reduce"}
    assert_same(compiled(*arrays), expected_for(op, arrays, gradient))


@every_operation
@pytest.mark.parametrize("shapes", [((4,), (2, 2)), ((3, 2), (2, 3))], ids=["4-2x2", "3x2-2x3"])
def test_operands_on_two_meshes(op, shapes):
    (first, *rest), own, other = (
        op.arrays(rows=(12, 2)),
        mesh_of(shapes[0]),
        mesh_of(shapes[1], "uv"),
    )
    placed = place([first], own, [P("a")]) + place(rest, other, [P(*"u"[: a.ndim]) for a in rest])
    # JAX itself fails on a result whose sharding the first mesh cannot name.
    program = jax.jit(value_and_gradient(op.ours), out_shardings=NamedSharding(own, P()))
    compiled = program.lower(*placed).compile()
    assert {*kernels_in(compiled)} == {*op.both}
    assert_same(compiled(*placed), expected_for(op, (first, *rest)))


def test_any_tiling_of_any_mesh_is_understood():
    for shape in [(12,), (3, 4), (2, 3, 2), (6, 5), (5, 2, 9)]:
        mesh = jax.sharding.AbstractMesh(shape, tuple("abc"[: len(shape)]))
        for names in itertools.permutations(mesh.axis_names):
            for spec in (P(*names), P(None, names), P(names[0])):
                like = jax.ShapeDtypeStruct(
                    (180,) * 3, "float32", sharding=NamedSharding(mesh, spec)
                )
                factors, specs = automatic._decoded({"x": like}, mesh.size)
                decoded = NamedSharding(factors, specs["x"])
                np.testing.assert_array_equal(
                    automatic._tiles(like.update(sharding=decoded), mesh.size),
                    automatic._tiles(like, mesh.size),
                )
                assert decoded.shard_shape(like.shape) == like.sharding.shard_shape(like.shape)


@pytest.fixture
def older_partitioner():
    if jax.__version_info__ >= (0, 12):
        pytest.skip("this JAX has only Shardy")
    jax.config.update("jax_use_shardy_partitioner", False)
    yield
    jax.config.update("jax_use_shardy_partitioner", True)


@every_operation
@pytest.mark.parametrize(
    ("rows", "others"), [(P("a", "b"), P()), (P("a", None, "b"), P("b"))], ids=["rows", "others"]
)
def test_the_older_partitioner(older_partitioner, op, rows, others):
    arrays = op.arrays()
    placed = place(arrays, make_mesh((AUTO, AUTO)), specs_of(op, rows, others))
    compiled = compile_with(op.both, value_and_gradient(op.ours), *placed)
    assert others != P() or collectives(compiled) <= {"all-reduce"}
    assert_same(compiled(*placed), expected_for(op, arrays))


@every_operation
def test_an_executable_serializes(op):
    mesh, arrays = make_mesh((AUTO, AUTO)), op.arrays()
    placed = place(arrays, mesh, specs_of(op, P("a", "b")))
    saved = serialize_executable.serialize(compile_with(op.both, gradient(op.ours), *placed))
    loaded = serialize_executable.deserialize_and_load(
        *pickle.loads(pickle.dumps(saved)), "cpu", list(mesh.devices.flat)
    )
    assert_same(loaded(*placed), expected_for(op, arrays, gradient))


def test_a_program_compiles_under_other_settings_than_it_was_lowered_under():
    x = normal(np.random.default_rng(0), (4, 9), "float64")
    (placed,) = place([x], make_mesh((AUTO, AUTO)), [P("a")])
    lowered = jax.jit(lambda x: jax_ops.reduce(x, "var", 0)).lower(placed)
    with jax.enable_x64(False):
        compiled = lowered.compile()
    assert_same(compiled(placed), x.var(0))


@every_operation
@pytest.mark.parametrize("rows", [P("a", "b"), P(("b", "a")), P("b"), P()], ids=str)
def test_the_gradient_of_a_reduced_parameter_stays_unreduced(op, rows):
    """So that a training loop can add up its microbatches before one all-reduce."""
    mesh, arrays = make_mesh((EXPLICIT, EXPLICIT)), op.arrays()
    specs = [rows if i in op.row_arguments else P(reduced={"a", "b"}) for i in range(len(arrays))]

    def pullback(f, *arrays):
        results, pull = jax.vjp(f, *arrays)
        return pull(jax.tree.map(jax.numpy.ones_like if op.sums_rows else jax.numpy.cos, results))

    with jax.set_mesh(mesh):
        placed = place(arrays, mesh, specs)
        compiled = compile_with(op.both, lambda *a: pullback(op.ours, *a), *placed)
        found = compiled(*placed)
        assert [jax.typeof(g).sharding.spec.unreduced for g in found] == [s.reduced for s in specs]
        summed = jax.jit(lambda found: jax.reshard(found, P()))(found)
    # These entries replicate their second array themselves, or hide the rows under `vmap`.
    gathers = op.name.startswith(
        ("reduce", "softmax", "log_softmax", "block_ptr", "pairwise", "dot")
    )
    assert gathers or not collectives(compiled)
    assert_same(summed, jax.jit(lambda *a: pullback(op.reference, *a))(*arrays))


def test_a_diagonal_keeps_its_place_beside_a_reduced_operand():
    mesh, x = make_mesh((EXPLICIT, EXPLICIT)), normal(np.random.default_rng(0), (8, 5), "float64")
    with jax.set_mesh(mesh):
        placed = place([x, x], mesh, [P("a"), P(reduced={"a"})])
        found = jax_ops.nearest_neighbors(*placed, exclude_self=True)
    assert_same(found, jax_ops.nearest_neighbors(x, x, exclude_self=True))


@pytest.mark.parametrize("tokens", [4, 64])
def test_a_reduced_weight_whose_vocabulary_is_sharded(tokens):
    mesh, (x, weight, labels) = make_mesh((EXPLICIT, EXPLICIT)), problem(tokens, 22, 6, "float64")
    step = jax.grad(lambda *a: jax_ops.linear_cross_entropy(*a, reduction="mean"), 1)
    with jax.set_mesh(mesh):
        placed = place([x, weight, labels], mesh, [P("a"), P(None, "b", reduced={"a"}), P("a")])
        compiled = compile_with(["matmul_reduce"], step, *placed)
        summed = jax.reshard(compiled(*placed), P())
    assert not re.search(r"6,11\][^=\n]* all-reduce", compiled.as_text())
    assert_same(summed, step(x, weight, labels))


@pytest.mark.parametrize(
    ("axis", "shape"), [((1, 2), (3, 5)), (1, (3,)), ((1, 2), (1, 3, 1))], ids=str
)
def test_a_reduced_weight_of_a_norm_over_other_axes(axis, shape):
    rng = np.random.default_rng(0)
    arrays = normal(rng, (4, 3, 5), "float64"), normal(rng, shape, "float64")
    step = jax.grad(lambda x, w: jax.numpy.sin(jax_ops.layer_norm(x, w, axis=axis)).sum(), 1)
    with jax.set_mesh(mesh := make_mesh((EXPLICIT, EXPLICIT))):
        placed = place(arrays, mesh, [P("a"), P(reduced={"a"})])
        compiled = compile_with(["norm", "norm_backward"], step, *placed)
        summed = jax.reshard(compiled(*placed), P())
    assert not collectives(compiled)
    assert_same(summed, step(*arrays))


@pytest.mark.parametrize(
    ("call", "shape"),
    [
        (lambda x, w: jax_ops.nearest_neighbors(x, w, metric="cosine")[0].sum(), (3, 4)),
        (
            lambda x, w: jax_ops.linear_cross_entropy(
                x, np.eye(4), np.arange(4), bias=w, temperature=2.0, reduction="sum"
            ),
            (4,),
        ),
    ],
    ids=["cosine", "bias"],
)
def test_a_reduced_array_that_is_worked_on_before_the_kernel(call, shape):
    rng = np.random.default_rng(0)
    arrays = normal(rng, (4, 4), "float64"), normal(rng, shape, "float64")
    with jax.set_mesh(mesh := make_mesh((EXPLICIT, EXPLICIT))):
        placed = place(arrays, mesh, [P("a"), P(reduced={"a"})])
        summed = jax.reshard(jax.jit(jax.grad(call, 1))(*placed), P())
    assert_same(summed, jax.grad(call, 1)(*arrays))
