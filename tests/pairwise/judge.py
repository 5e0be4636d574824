"""The whole matrix in float64, from the definition and nothing of jax_ops."""

import contextlib
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np

import jax_ops
from jax_ops._src.pairs import chunks
from tests.support import F32, TOLERANCE, assert_near, run_with, wide


class Matrix:
    """`fn` must be finite where it is left out."""

    def __init__(self, fn, rows, columns, *, where=None, precision=None):
        def every(function):
            return jax.vmap(jax.vmap(function, (None, 0)), (0, None))(rows, columns)

        self.elements = every(fn)
        mask = True if where is None else every(where) if callable(where) else where
        self.mask = jnp.broadcast_to(mask, self.elements.shape[:2])

    def dense(self):
        return jnp.where(self._mask, self.elements, 0)

    def __matmul__(self, values):
        return self.dense() @ values

    def softmax(self):
        return jax.nn.softmax(self.elements, 1, where=self.mask)

    def top_k(self, k, largest=True):
        sign = 1 if largest else -1
        values, indices = jax.lax.top_k(jnp.where(self.mask, sign * self.elements, -jnp.inf), k)
        return sign * values, indices

    def reduce(self, op, axis):
        if not isinstance(op, str):
            return tuple(self.reduce(each, axis) for each in op)
        x, axes = self.elements, (0, 1) if axis is None else axis
        if op.startswith("arg"):
            sign = 1 if op == "argmax" else -1
            return jnp.argmax(jnp.where(self._mask, sign * x, -jnp.inf), axis)
        x = x**2 if op.endswith("_squares") else jnp.abs(x) if op == "abs_max" else x
        name = op.removesuffix("_squares").removeprefix("abs_")
        initial = {"max": {"initial": -jnp.inf}, "min": {"initial": jnp.inf}}.get(name, {})
        function = jax.nn.logsumexp if name == "logsumexp" else getattr(jnp, name)
        return function(x, axes, where=jnp.broadcast_to(self._mask, x.shape), **initial)

    @property
    def _mask(self):
        return self.mask if self.elements.ndim == 2 else self.mask[..., None]


def points(rng, count, width, dtype=F32):
    """About a unit apart."""
    return (rng.standard_normal((count, width)) / np.sqrt(2 * width)).astype(dtype)


def squared_distance(x, y):
    return jnp.sum((x - y) ** 2)


def exactly(function, *arrays):
    """In float64, and on the CPU, which compiles sooner than a GPU."""
    with jax.default_device(jax.devices("cpu")[0]):
        return jax.tree.map(wide, jax.jit(function)(*map(wide, arrays)))


def only_kernels(applies=True):
    """Fails if any part of a program runs in chunks."""
    refusal = mock.patch.object(chunks, "run", side_effect=AssertionError("it ran in chunks"))
    return refusal if applies else contextlib.nullcontext()


def with_gradients(call, make):
    def both(*arrays):
        def floats(*arrays):
            found = jax.tree.leaves(call(make, *arrays))
            return [each for each in found if jnp.issubdtype(each.dtype, jnp.floating)], found

        values, pull, found = jax.vjp(floats, *arrays, has_aux=True)
        waves = [(np.cos(np.arange(v.size)) + 0.5).reshape(v.shape).astype(v.dtype) for v in values]
        return found, pull(waves)

    return both


def check(call, *arrays, kernels=("pairs",), tolerance=None):
    """`call(pairwise, *arrays)`, and its gradients with respect to all the arrays."""
    tolerance = tolerance or TOLERANCE[jnp.dtype(arrays[0].dtype)]
    values, gradients = run_with(kernels, with_gradients(call, jax_ops.pairwise), *arrays)
    exact_values, exact_gradients = exactly(with_gradients(call, Matrix), *arrays)
    for value, exact in zip(values, exact_values, strict=True):
        # Terms cancel in some rows, so each is measured against the typical size too.
        scale = np.hypot(exact, np.sqrt(np.mean(exact**2)))
        assert_near(value, exact, tolerance, axis=tuple(range(1, exact.ndim)), scale=scale)
    for gradient, exact, array in zip(gradients, exact_gradients, arrays, strict=True):
        assert gradient.dtype == array.dtype
        assert_near(gradient, exact, 2 * tolerance)
