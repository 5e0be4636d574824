"""Exact search: the k best products, and nearest neighbours."""

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp

import jax_ops
from jax_ops.bench.case import Case, Scale
from jax_ops.bench.matmul import Sizes, product, product_case

Array = jax.Array


def _case(
    name: str, sizes: Sizes, dtype: str, ours: Callable[..., Any], xla: Callable[..., Any]
) -> Case:
    return dataclasses.replace(product_case(name, sizes, ours, xla, dtype), tolerance=0.15)


def _top(count: int, sizes: Sizes, dtype: str = "bfloat16", variant: str = "") -> Case:
    def plain(a: Array, b: Array) -> tuple[Array, ...]:
        products = product(a, b)
        if count == 1:
            return products.max(1, keepdims=True), products.argmax(1, keepdims=True)
        return tuple(jax.lax.top_k(products, count))

    def xla(a: Array, b: Array) -> tuple[Array, ...]:
        if count <= 16:
            return plain(a, b)
        # XLA then sorts each row, and needs more memory than a GPU has to do all of them at once.
        parts = jax.lax.map(lambda rows: plain(rows, b), a.reshape(16, -1, a.shape[1]))
        return tuple(part.reshape(len(a), count) for part in parts)

    return _case(
        f"top {count}{variant}",
        sizes,
        dtype,
        lambda a, b: jax_ops.matmul_top_k(a, b, count, transpose_b=True),
        xla,
    )


def _from_worst_to_best(queries: Array, points: Array) -> tuple[Array, Array]:
    """For every query."""
    rising = jnp.linspace(0, 1000, len(points), dtype=jnp.float32)
    return queries.at[:, 0].set(1), points.at[:, 0].set(rising.astype(points.dtype))


def _neighbors(count: int, sizes: Sizes) -> Case:
    def xla(queries: Array, points: Array) -> tuple[Array, Array]:
        if queries.shape[1] <= 3:
            scores, indices = jax.lax.top_k(
                -jnp.square(queries[:, None] - points[None]).sum(-1), count
            )
            return jnp.sqrt(-scores), indices
        # By a product at the default precision, which is not exact.
        scores, indices = jax.lax.top_k(
            2 * product(queries, points) - jnp.square(points).sum(-1)[None], count
        )
        return jnp.sqrt(jnp.square(queries).sum(-1, keepdims=True) - scores), indices

    return _case(
        f"{count} nearest",
        sizes,
        "float32",
        lambda q, p: jax_ops.nearest_neighbors(q, p, count),
        xla,
    )


def cases(scale: Scale) -> Iterator[Case]:
    if scale.on_cpu:
        yield _top(10, (2048, 32768, 128), "float32")
        if not scale.quick:
            yield from (_neighbors(10, (2048, 32768, depth)) for depth in (3, 128))
        return
    usual = _, n, depth = 4096, 1_000_000, 128
    yield _top(10, usual)
    yield _neighbors(16, (32768, 32768, 3))
    if scale.quick:
        return
    yield from (_top(count, usual) for count in (1, 100))
    yield dataclasses.replace(
        _top(10, usual, variant=", sorted points,"), prepare=_from_worst_to_best
    )
    yield _neighbors(10, usual)
    for sizes in [(1, n, depth), (n, 256, depth)]:
        yield from (_top(10, sizes), _neighbors(10 if sizes[0] == 1 else 1, sizes))
