"""Attention against `jax.nn`'s: by cuDNN where the name says so, and otherwise by XLA."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp

import jax_ops
from jax_ops._src.core.native import extension
from jax_ops.bench.case import Case, Scale, with_gradient

Array = jax.Array
Function = Callable[..., Any]
Sizes = tuple[int, int, int, int]

_LONG, _MIDDLE = (4, 4096, 16, 128), (32, 1024, 12, 64)
_ours, _stock = jax_ops.dot_product_attention, jax.nn.dot_product_attention


def _cases(
    name: str,
    sizes: Sizes,
    ours: Function,
    plain: Function,
    dtype: str = "bfloat16",
    others: Sequence[tuple[int, ...]] = (),
) -> list[Case]:
    """The value, and the value with its gradients. `others` are the shapes after the query's, if
    not two more of its own."""
    types = [jax.ShapeDtypeStruct(shape, dtype) for shape in (sizes, *(others or [sizes] * 2))]
    label = f"{'×'.join(map(str, sizes))} {dtype}"
    both = (with_gradient(ours), with_gradient(plain), [types[0], *types])
    return [Case(f"{name} {label}", ours, plain, types), Case(f"{name} + gradient {label}", *both)]


def _named(name: str, by: str) -> str:
    return name + ", against cuDNN," * (by == "cudnn")


def _with_options(
    name: str,
    sizes: Sizes,
    by: Any,
    dtype: str = "bfloat16",
    others: Sequence[tuple[int, ...]] = (),
    **options: Any,
) -> list[Case]:
    ours = functools.partial(_ours, **options)
    plain = functools.partial(_stock, implementation=by, **options)
    return _cases(_named(name, by), sizes, ours, plain, dtype, others)


def _packed(by: Any) -> list[Case]:
    def documents(query: Array) -> Array:
        """Eight, of uneven lengths."""
        places = jnp.arange(query.shape[1]) / query.shape[1]
        return jnp.broadcast_to((8 * places**1.2).astype(jnp.int32), query.shape[:2])

    def ours(query: Array, *others: Array) -> Array:
        return _ours(query, *others, is_causal=True, segment_ids=documents(query))

    def plain(query: Array, key: Array, value: Array) -> Array:
        ids = documents(query)
        mask = ids[:, None, :, None] == ids[:, None, None, :]
        return _stock(query, key, value, mask=mask, is_causal=True, implementation=by)

    return _cases(_named("8 documents", by), _LONG, ours, plain)


def _with_score(name: str, score: Function, *tables: tuple[int, ...]) -> list[Case]:
    """Causal. `score` gets any tables after its usual arguments."""

    def ours(query: Array, key: Array, value: Array, *own: Array) -> Array:
        return _ours(query, key, value, is_causal=True, score_fn=lambda *a: score(*a, *own))

    def plain(query: Array, key: Array, value: Array, *own: Array) -> Array:
        scores = jnp.einsum("btnh,bsnh->bnts", query, key, preferred_element_type=jnp.float32)
        head, i, j = jnp.indices((1, *scores.shape[1:]), jnp.int32, sparse=True)[1:]
        wide = (table.astype(jnp.float32) for table in own)
        scores = score(scores * query.shape[-1] ** -0.5, head, i, j, *wide)
        weights = jax.nn.softmax(jnp.where(j <= i, scores, -jnp.inf)).astype(value.dtype)
        return jnp.einsum("bnts,bsnh->btnh", weights, value)

    return _cases(name, _LONG, ours, plain, others=[_LONG, _LONG, *tables])


def _tangent(attend: Function) -> Function:
    return lambda *arrays: jax.jvp(attend, arrays[:3], arrays[3:])


def _derivatives() -> Iterator[Case]:
    for name, sizes, derivative, count in (
        ("jvp", _MIDDLE, _tangent, 6),
        ("jvp", _LONG, _tangent, 6),
        ("gradient of jvp", _MIDDLE, lambda f: _second(_tangent(f)), 6),
        ("gradient of the gradient", _MIDDLE, lambda f: _second(_second(f)), 3),
    ):
        types = [jax.ShapeDtypeStruct(sizes, "bfloat16")] * count
        label = f"{name} {'×'.join(map(str, sizes))} bfloat16"
        yield Case(label, derivative(_ours), derivative(_stock), types, tolerance=5e-2)


def _second(function: Function) -> Function:
    """With the gradient, for the first three arguments, of half its results' squares."""

    def both(*arrays: Array) -> Any:
        value, pullback = jax.vjp(lambda *own: function(*own, *arrays[3:]), *arrays[:3])
        return value, pullback(jax.lax.optimization_barrier(value))

    return both


def cases(scale: Scale) -> Iterator[Case]:
    if scale.on_cpu:
        yield from _with_options("causal", (2, 1024, 12, 64), "xla", "float32", is_causal=True)
        return
    by = "cudnn" if extension.gpu_vendor == "cuda" else "xla"
    yield from _packed(by)
    for sizes in [_LONG] if scale.quick else [_LONG, (16, 1024, 12, 64), (2, 4096, 8, 256)]:
        yield from _with_options("causal", sizes, by, is_causal=True)
    if scale.quick:
        return
    for sizes in (_LONG, (128, 256, 16, 72)):
        yield from _with_options("full", sizes, by)
    yield from _with_options("window", _LONG, by, is_causal=True, local_window_size=(511, 0))
    pairs = (384, 384, 4, 32)
    yield from _with_options("shared bias", pairs, by, others=[pairs, pairs, (1, 4, 384, 384)])
    yield _with_options("decoding", (32, 1, 32, 128), by, others=[(32, 8192, 8, 128)] * 2)[0]
    for sizes in ((256, 197, 12, 64), (4096, 32, 8, 32)):
        yield from _with_options("full", sizes, "xla")
    yield from _with_options("full", (16, 1024, 12, 64), "xla", "float32")
    yield from _with_score("soft cap", lambda z, *_: 50 * jnp.tanh(z / 50))
    yield from _with_score("ALiBi", lambda z, h, i, j: z + 2 ** (-0.5 * (h + 1)) * (j - i))
    yield from _with_score("table", lambda z, h, i, j, table: z + table[h, i - j], (16, 4096))
    yield from _derivatives()
