"""The norms' cases."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp

import jax_ops
from jax_ops.bench import norm_peers
from jax_ops.bench.case import Case, Scale, with_gradient

Array = jax.Array
_ROWS = ("add_rms_norm", "layer_norm", "add_rms_norm + gradient", "layer_norm + gradient")


def _add_rms_norm(x: Array, residual: Array, weight: Array) -> tuple[Array, Array]:
    total = x.astype(jnp.float32) + residual.astype(jnp.float32)
    y = total * jax.lax.rsqrt(jnp.mean(total * total, -1, keepdims=True) + 1e-6) * weight[None]
    return y.astype(x.dtype), total.astype(residual.dtype)


def _layer_norm(x: Array, weight: Array, bias: Array) -> Array:
    h = x.astype(jnp.float32)
    h = h - h.mean(-1, keepdims=True)
    h = h * jax.lax.rsqrt(jnp.mean(h * h, -1, keepdims=True) + 1e-6)
    return (h * weight[None] + bias[None]).astype(x.dtype)


def _add_gradient(function: Callable[..., Any]) -> Callable[..., Any]:
    def both(*arrays: Array) -> Any:
        value, (d_x, _, d_weight) = with_gradient(function, 2)(*arrays)
        return value, d_x, d_weight  # The residual's gradient is d_x again.

    return both


def row_case(kind: str, elements: int, width: int, dtype: str, batch: int = 0) -> Case:
    leading = (batch,) if batch else ()
    x = jax.ShapeDtypeStruct((*leading, elements // width // max(batch, 1), width), dtype)
    w = jax.ShapeDtypeStruct((*leading, width), "float32")
    functions: list[Callable[..., Any]]
    if kind.startswith("add"):
        functions, inputs, passes = [jax_ops.add_rms_norm, _add_rms_norm], [x, x, w], 4
    else:
        functions, inputs, passes = [jax_ops.layer_norm, _layer_norm], [x, w, w], 2
    if batch:
        functions = list(map(jax.vmap, functions))
    if kind == "add_rms_norm + gradient":
        functions, inputs, passes = list(map(_add_gradient, functions)), [x, x, *inputs], 8
    elif kind == "layer_norm + gradient":
        functions, inputs, passes = list(map(with_gradient, functions)), [x, *inputs], 5
    return Case(
        f"{kind} {'×'.join(map(str, x.shape))} {dtype}{', weights by vmap' if batch else ''}",
        functions[0],
        functions[1],
        inputs,
        bytes=passes * x.size * x.dtype.itemsize,
        tolerance=1e-4 if dtype == "float32" else 1e-2,
        peers={} if batch else norm_peers.for_case(kind),
    )


def _chain_case(rows: int) -> Case:
    """Small dependent norms, as in decoding: the cost is the launches."""

    def chain(function: Callable[..., Any], x: Array, residual: Array, weight: Array) -> Any:
        for _ in range(64):
            x, residual = jax.lax.optimization_barrier(function(x, residual, weight))
        return x, residual

    x, w = (jax.ShapeDtypeStruct(shape, "bfloat16") for shape in [(rows, 4096), (4096,)])
    ours, xla = (functools.partial(chain, f) for f in (jax_ops.add_rms_norm, _add_rms_norm))
    return Case(
        f"64 chained add_rms_norm {rows}×4096 bfloat16", ours, xla, [x, x, w], tolerance=0.1
    )


def _channels_first_cases(shape: tuple[int, int, int], dtype: str) -> Iterator[Case]:
    def xla(x: Array, weight: Array, bias: Array) -> Array:
        rows = jnp.moveaxis(x, 1, -1)
        return jnp.moveaxis(jax.vmap(_layer_norm, (0, None, None))(rows, weight, bias), -1, 1)

    ours = functools.partial(jax_ops.layer_norm, axis=1)
    x, w = jax.ShapeDtypeStruct(shape, dtype), jax.ShapeDtypeStruct(shape[1:2], "float32")
    name, size = f"{'×'.join(map(str, shape))} {dtype}, axis 1", x.size * x.dtype.itemsize
    yield Case(f"layer_norm {name}", ours, xla, [x, w, w], 2 * size)
    yield Case(
        f"layer_norm + gradient {name}",
        with_gradient(ours),
        with_gradient(xla),
        [x, x, w, w],
        5 * size,
    )


def _staged_cases(elements: int, width: int) -> Iterator[Case]:
    x = jax.ShapeDtypeStruct((elements // width, width), "bfloat16")
    w, name = jax.ShapeDtypeStruct((width,), "float32"), f"{x.shape[0]}×{width} bfloat16"
    for to in ("int8", "float8_e4m3fn"):
        ours, xla = (
            functools.partial(module.rms_norm, quantize=to)
            for module in (jax_ops, jax_ops.reference)
        )
        yield Case(f"rms_norm {name}, to {to}", ours, xla, [x, w], 3 * x.size)

    def dropping(x: Array, residual: Array, weight: Array) -> Any:
        return jax_ops.add_rms_norm(
            x, residual, weight, dropout_rate=0.1, dropout_key=jax.random.key(0)
        )

    def by_bernoulli(x: Array, residual: Array, weight: Array) -> Any:
        kept = jax.random.bernoulli(jax.random.key(0), jnp.float32(0.9), x.shape)
        return _add_rms_norm(jnp.where(kept, x / 0.9, 0), residual, weight)

    # The masks differ, and so a fifth of the elements.
    yield Case(
        f"add_rms_norm {name}, dropout",
        dropping,
        by_bernoulli,
        [x, x, w],
        8 * x.size,
        tolerance=0.4,
    )
    yield Case(
        f"add_rms_norm + gradient {name}, dropout",
        with_gradient(dropping, 2),
        with_gradient(by_bernoulli, 2),
        [x, x, x, x, w],
        18 * x.size,
        tolerance=0.5,
    )


def _cpu_cases(quick: bool) -> Iterator[Case]:
    in_memory, in_cache = 2**24, 2**18
    sizes = [(in_memory, 4096), (in_cache, 768)]
    if not quick:
        sizes = [(in_memory, 768), *sizes, (in_cache, 32)]
    for kind in _ROWS:
        for elements, width in sizes:
            for dtype in ["bfloat16"] if quick else ["float32", "bfloat16"]:
                yield row_case(kind, elements, width, dtype)
    if not quick:
        yield from _channels_first_cases((8, 128, 16384), "float32")
        yield from _staged_cases(in_memory, 4096)


def _gpu_cases(quick: bool) -> Iterator[Case]:
    elements = 2**27
    widths = [128, 768, 896, 3584, 4096, 5120, 8192, 12288, 16384, 4097, 65536, 262144]
    for kind in _ROWS:
        for width in [768, 4096] if quick else widths:
            yield row_case(kind, elements, width, "bfloat16")
        if not quick:
            yield row_case(kind, elements, 4096, "float16")
            yield row_case(kind, elements, 4096, "float32")
            yield row_case(kind, elements, 4096, "bfloat16", batch=16)
    if not quick:
        yield from _channels_first_cases((64, 128, 16384), "bfloat16")
        yield from _staged_cases(elements, 4096)
    yield from map(_chain_case, [1] if quick else [1, 32])


def cases(scale: Scale) -> Iterator[Case]:
    return (_cpu_cases if scale.on_cpu else _gpu_cases)(scale.quick)
