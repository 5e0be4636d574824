"""It runs everywhere, and has a reference."""

import inspect
import warnings

import _jax_ops
import jax
import pytest
from jax.experimental import compute_on

import jax_ops
from jax_ops._src.core import native
from tests.contract.operations import ENTRIES, every_operation, gradient
from tests.support import F32, assert_same, compile_with


def lowered_for(platform, function, arrays):
    return jax.jit(function).trace(*arrays).lower(lowering_platforms=(platform,)).as_text()


def test_every_reference_has_an_entry():
    names = {name for name in vars(jax_ops.reference) if not name.startswith("_")}
    assert names == {entry.function_name for entry in ENTRIES}
    assert names <= set(jax_ops.__all__)


@every_operation
def test_the_reference_is_plain_jax_with_the_same_signature(op):
    ours, plain = (getattr(module, op.function_name) for module in (jax_ops, jax_ops.reference))
    assert inspect.signature(ours) == inspect.signature(plain)
    assert "jax_ops_" not in str(jax.make_jaxpr(gradient(op.reference))(*op.arrays()))
    compile_with((), op.reference, *op.arrays())


@every_operation
def test_export_is_plain_jax_with_symbolic_shapes(op):
    shapes = op.shapes(jax.export.symbolic_shape("batch, 3"), 12)
    types = [jax.ShapeDtypeStruct(shape, "float64") for shape in shapes]
    for transform in (lambda f: f, gradient):
        export = jax.export.export(jax.jit(transform(op.ours)), platforms=("cpu", "cuda", "tpu"))
        exported = export(*types)
        assert "@jax_ops_" not in exported.mlir_module()
        for rows in (1, 5):
            arrays = op.arrays(rows=(rows, 3))
            assert_same(exported.call(*arrays), jax.jit(transform(op.reference))(*arrays))


@every_operation
def test_export_for_one_platform_with_every_axis_symbolic(op):
    *rows, size = jax.export.symbolic_shape("batch, length, size")
    types = [jax.ShapeDtypeStruct(shape, "float64") for shape in op.shapes(rows, size)]
    exported = jax.export.export(jax.jit(gradient(op.ours)))(*types)
    assert "@jax_ops_" not in exported.mlir_module()
    assert_same(exported.call(*op.arrays()), jax.jit(gradient(op.reference))(*op.arrays()))


@every_operation
def test_a_profiler_sees_the_public_name(op):
    name = op.function_name.replace("block_ptr", "BlockPtr")
    assert f"jax_ops.{name}" in jax.jit(op.ours).lower(*op.arrays()).as_text(debug_info=True)


@every_operation
def test_a_tpu_gets_plain_jax(op):
    assert "@jax_ops_" not in lowered_for("tpu", gradient(op.ours), op.arrays(dtype=F32))


@every_operation
@pytest.mark.parametrize("platform", ["cuda", "rocm"])
def test_a_gpu_gets_its_kernels_or_one_warning(op, platform):
    native.has_kernels.cache_clear()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        texts = [lowered_for(platform, f, op.arrays()) for f in (op.ours, gradient(op.ours))]
    if platform == _jax_ops.gpu_platform:
        assert not caught
        assert all(f"@jax_ops_{kernel}(" in texts[1] for kernel in op.both)
    else:
        assert ["pip install" in str(warning.message) for warning in caught] == [True]
        assert "@jax_ops_" not in "".join(texts)


def on_the_host(function):
    decorate = getattr(compute_on, "compute_on2", compute_on.compute_on)  # Its name before 0.12.
    return decorate(function, compute_type="device_host", out_memory_spaces=jax.memory.Space.Device)


@every_operation
def test_a_gpus_kernels_are_not_sent_to_the_host(op, monkeypatch):
    monkeypatch.setattr(native, "has_kernels", lambda _: True)
    arrays = op.arrays(dtype=F32)
    assert "@jax_ops_" in lowered_for("cuda", lambda *a: gradient(op.ours)(*a), arrays)
    for function in (on_the_host(gradient(op.ours)), gradient(on_the_host(op.ours))):
        assert "@jax_ops_" not in lowered_for("cuda", function, arrays)


@every_operation
def test_a_call_that_is_sent_to_the_host(op):
    arrays = op.arrays(dtype=F32)
    assert_same(jax.jit(on_the_host(op.ours))(*arrays), jax.jit(op.reference)(*arrays), 1e-5)
