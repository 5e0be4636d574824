"""Derivatives by finite differences in float64, which share no code with any rule."""

import jax
import numpy as np

from tests.support import wide

STEP = 1e-6
ACCURACY = 1e-7
"""Of a central difference with that step, where the values are of order 1."""


def slope(function, arrays, directions):
    """The change of every result along `directions`, which are None for arrays that stay."""

    def at(step):
        pairs = zip(arrays, directions, strict=True)
        return function(*(wide(a) if d is None else wide(a) + step * wide(d) for a, d in pairs))

    return jax.tree.map(lambda a, b: (wide(a) - wide(b)) / (2 * STEP), at(STEP), at(-STEP))


def assert_close(actual, exact, tolerance, sizes=None):
    """Each leaf's error, against its own norm, or the larger norm of its leaf of `sizes`."""
    leaves = (jax.tree.leaves(tree) for tree in (actual, exact, exact if sizes is None else sizes))
    for found, wanted, size in zip(*leaves, strict=True):
        assert found.shape == wanted.shape
        # A derivative that is 0 has the rounding of terms of order 1.
        scale = max(np.linalg.norm(wide(wanted)), np.linalg.norm(wide(size)), 0.1)
        error = np.linalg.norm(wide(found) - wanted)
        assert error <= tolerance * scale, f"relative error {error / scale:.3g}"


def along(jacobian, directions):
    """For one result's Jacobians with respect to each array, its change along `directions`."""
    pairs = zip(jacobian, directions, strict=True)
    return sum(np.tensordot(wide(part), wide(d), d.ndim) for part, d in pairs)
