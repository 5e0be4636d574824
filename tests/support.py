"""What all the tests share: inputs, proof that a kernel ran, and the measure of error."""

import re

import _jax_ops
import jax
import jax.numpy as jnp
import numpy as np

EMULATED = _jax_ops.gpu_vendor == "emulator"
HAS_GPU_KERNELS = EMULATED or jax.devices()[0].platform != "cpu"

F16, BF16, F32, F64 = FLOATS = tuple(map(jnp.dtype, ("float16", "bfloat16", "float32", "float64")))
TOLERANCE = {F16: 1e-3, BF16: 6e-3, F32: 1e-5, F64: 1e-12}


def normal(rng, shape, dtype=F32, mean=0.0):
    return (mean + rng.standard_normal(shape)).astype(dtype)


def kernels_in(compiled):
    """The names of our FFI targets that a compiled program calls, once for each call."""
    return re.findall(r'custom_call_target="jax_ops_(\w+)"', compiled.as_text())


def compile_with(kernels, function, *arguments):
    """Compiles `function`, and fails unless it calls exactly these kernels."""
    compiled = jax.jit(function).lower(*arguments).compile()
    assert set(kernels_in(compiled)) == set(kernels)
    return compiled


def run_with(kernels, function, *arguments):
    return compile_with(kernels, function, *arguments)(*arguments)


def wide(array):
    return np.asarray(array).astype(np.float64)


def assert_near(actual, exact, tolerance, *, axis=None, scale=None):
    """The error's norm, along `axis`, against that of `scale` or else of the exact value."""
    assert actual.shape == exact.shape
    error = np.sqrt(np.square(wide(actual) - exact).sum(axis))
    size = np.sqrt(np.square(exact if scale is None else scale).sum(axis))
    passed = error <= tolerance * size
    assert passed.all(), f"relative error {np.max(error / np.maximum(size, 1e-300)):.3g}"


def assert_same(actual, expected, tolerance=1e-11):
    """Two pytrees have the same types and, within rounding, the same values."""
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for a, b in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        assert (a.shape, a.dtype) == (b.shape, b.dtype)
        a, b = wide(a), wide(b)
        size = np.abs(b[np.isfinite(b)]).max(initial=0)
        np.testing.assert_allclose(a, b, rtol=0, atol=tolerance * size)


def assert_same_bits(actual, expected):
    for a, b in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        assert (a.shape, a.dtype) == (b.shape, b.dtype)
        assert np.asarray(a).tobytes() == np.asarray(b).tobytes()
