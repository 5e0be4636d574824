"""Windows at random offsets: loading, adding and storing."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp

import jax_ops
from jax_ops.bench.case import Case, Scale

Array = jax.Array
Shape = tuple[int, ...]
_MARGIN = 8


def _cases(shape: Shape, block: Shape, count: int) -> Iterator[Case]:
    def prepare(x: Array, noise: Array, blocks: Array) -> tuple[Array, ...]:
        room = jnp.array([shape]) - jnp.array([block]) + 2 * _MARGIN
        return x, (jax.scipy.stats.norm.cdf(noise) * room).astype(jnp.int32) - _MARGIN, blocks

    def ours(x: Array, offsets: Array, *_: Array) -> Array:
        return jax_ops.block_ptr(x, block, offsets).load()

    def xla(x: Array, offsets: Array, *_: Array) -> Array:
        padded = jnp.pad(x, _MARGIN)
        return jax.vmap(lambda at: jax.lax.dynamic_slice(padded, at + _MARGIN, block))(offsets)

    def transposed(load: Callable[..., Array]) -> Callable[..., Any]:
        return lambda x, offsets, blocks: jax.vjp(lambda x: load(x, offsets), x)[1](blocks)[0]

    def stored(x: Array, offsets: Array, blocks: Array) -> Array:
        return jax_ops.block_ptr(jnp.zeros_like(x), block, offsets).store(blocks).array

    inputs = [
        jax.ShapeDtypeStruct(s, "float32") for s in [shape, (count, len(shape)), (count, *block)]
    ]
    name = f"{count} windows of {'×'.join(map(str, block))} in {'×'.join(map(str, shape))}"
    least = 4 * (math.prod(shape) + count * math.prod(block))
    yield Case(f"load {name}", ours, xla, inputs, least, prepare=prepare)
    yield Case(f"add {name}", transposed(ours), transposed(xla), inputs, least, prepare=prepare)
    # XLA's scatter has no last writer, so a store races its add, whose results differ.
    yield Case(f"store {name}", stored, transposed(xla), inputs, prepare=prepare, tolerance=1.0)


def cases(scale: Scale) -> Iterator[Case]:
    problems: list[tuple[Shape, Shape, int]] = [
        ((4096, 4096), (64, 64), 16384),
        ((256, 256, 256), (16, 16, 16), 16384),
        ((65536, 1024), (128, 1024), 512),
    ]
    for shape, block, count in problems[:1] if scale.quick else problems:
        yield from _cases(shape, block, count // 8 if scale.on_cpu else count)
