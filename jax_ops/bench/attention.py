"""Attention against `jax.nn`'s: by cuDNN where the name says so, and otherwise by XLA."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp

import jax_ops
from jax_ops._src.core.native import extension
from jax_ops.bench.case import Case, Scale, with_gradient

Array = jax.Array
Function = Callable[..., Array]
Sizes = tuple[int, int, int, int]


def _cases(
    name: str, sizes: Sizes, ours: Function, plain: Function, dtype: str = "bfloat16"
) -> Iterator[Case]:
    types = [jax.ShapeDtypeStruct(sizes, dtype)] * 3
    label = f"{'×'.join(map(str, sizes))} {dtype}"
    yield Case(f"{name} {label}", ours, plain, types)
    yield Case(
        f"{name} + gradient {label}", with_gradient(ours), with_gradient(plain), [types[0], *types]
    )


def _with_options(name: str, sizes: Sizes, dtype: str, by: Any, **options: Any) -> Iterator[Case]:
    ours = functools.partial(jax_ops.dot_product_attention, **options)
    plain = functools.partial(jax.nn.dot_product_attention, implementation=by, **options)
    return _cases(name + ", against cuDNN," * (by == "cudnn"), sizes, ours, plain, dtype)


def _packed(sizes: Sizes, by: Any) -> Iterator[Case]:
    def documents(query: Array) -> Array:
        """Eight, of uneven lengths."""
        places = jnp.arange(query.shape[1]) / query.shape[1]
        return jnp.broadcast_to((8 * places**1.2).astype(jnp.int32), query.shape[:2])

    def ours(query: Array, *others: Array) -> Array:
        ids = documents(query)
        return jax_ops.dot_product_attention(query, *others, is_causal=True, segment_ids=ids)

    def plain(query: Array, key: Array, value: Array) -> Array:
        ids = documents(query)
        mask = ids[:, None, :, None] == ids[:, None, None, :]
        return jax.nn.dot_product_attention(
            query, key, value, mask=mask, is_causal=True, implementation=by
        )

    return _cases("8 documents" + ", against cuDNN," * (by == "cudnn"), sizes, ours, plain)


def _tangent(attend: Function) -> Function:
    return lambda *arrays: jax.jvp(attend, arrays, arrays[1:] + arrays[:1])[1]


def cases(scale: Scale) -> Iterator[Case]:
    if scale.on_cpu:
        yield from _with_options("causal", (2, 1024, 12, 64), "float32", "xla", is_causal=True)
        return
    by, long = "cudnn" if extension.gpu_vendor == "cuda" else "xla", (4, 4096, 16, 128)
    yield from _packed(long, by)
    yield from _with_options("causal", long, "bfloat16", by, is_causal=True)
    if scale.quick:
        return
    yield from _with_options("full", long, "bfloat16", by)
    yield from _with_options("full", (16, 1024, 12, 64), "float32", "xla")
    ours, plain = _tangent(jax_ops.dot_product_attention), _tangent(jax.nn.dot_product_attention)
    yield from _cases("jvp", (32, 1024, 12, 64), ours, plain)
