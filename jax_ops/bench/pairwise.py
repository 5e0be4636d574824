"""Formulas over pairs: kernel sums, halves of Sinkhorn's steps, forces and searches."""

from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp

import jax_ops
from jax_ops.bench.case import Case, Scale

Array = jax.Array


def _near(x: Array, y: Array) -> Array:
    return -jnp.sum((x - y) ** 2, -1)


def _all_near(x: Array, y: Array) -> Array:
    """In many dimensions by a product, which is quicker for XLA, but cancels."""
    if x.shape[1] <= 16:
        return _near(x[:, None], y[None])
    norms = (x**2).sum(1)[:, None] + (y**2).sum(1)[None]
    return 2 * jnp.matmul(x, y.T, precision="highest") - norms


def _gaussian(x: Array, y: Array, weights: Array) -> Array:
    return jax_ops.pairwise(lambda x, y: jnp.exp(_near(x, y)), x, y) @ weights


def _plain_gaussian(x: Array, y: Array, weights: Array) -> Array:
    return (jnp.exp(_all_near(x, y)) * weights[None]).sum(1)


def _softmin(score: Callable[[Array, Array], Array]) -> Callable[..., Array]:
    def softmin(x: Array, y: Array, g: Array) -> Array:
        scores = jax_ops.pairwise(lambda x, y: y[1] + 20 * score(x, y[0]), x, (y, g))
        return scores.reduce("logsumexp", 1)

    return softmin


def _plain_softmin(scores: Callable[[Array, Array], Array]) -> Callable[..., Array]:
    return lambda x, y, g: jax.nn.logsumexp(g[None] + 20 * scores(x, y), 1)


def _attraction(x: Array, y: Array, mass: Array) -> Array:
    return mass[..., None] * (y - x) * (1e-2 - _near(x, y))[..., None] ** -1.5


def _gravity(x: Array, y: Array, masses: Array) -> Array:
    return jax_ops.pairwise(lambda x, y: _attraction(x, *y), x, (y, masses)).reduce("sum", 1)


def _plain_gravity(x: Array, y: Array, masses: Array) -> Array:
    return _attraction(x[:, None], y[None], masses[None]).sum(1)


def _with_gradient(function: Callable[..., Array]) -> Callable[..., Any]:
    """For the rows' points."""

    def both(x: Array, *others: Array) -> Any:
        value, pullback = jax.vjp(lambda x: function(x, *others), x)
        return value, pullback(jax.lax.optimization_barrier(value))

    return both


def _cases(
    name: str, count: int, width: int, ours: Callable[..., Array], xla: Callable[..., Array]
) -> Iterator[Case]:
    shapes = [(count, width), (count, width), (count,)]
    for suffix, transform in (("", lambda f: f), (" and its gradient", _with_gradient)):
        yield Case(
            f"{name}{suffix} {count}×{count}×{width} float32",
            transform(ours),
            transform(xla),
            [jax.ShapeDtypeStruct(shape, jnp.float32) for shape in shapes],
            prepare=lambda x, y, other: (x / width**0.5, y / width**0.5, other),
        )


def cases(scale: Scale) -> Iterator[Case]:
    count = 8192 if scale.on_cpu else 32768
    yield from _cases("Gaussian sum", count, 3, _gaussian, _plain_gaussian)
    if scale.quick:
        return
    for width in (3, 64):
        yield from _cases("softmin", count, width, _softmin(_near), _plain_softmin(_all_near))
    of_products = _softmin(jnp.dot), _plain_softmin(lambda x, y: x @ y.T)
    yield from _cases("softmin of products", count, 64, *of_products)
    yield from _cases("gravity", count, 3, _gravity, _plain_gravity)
