"""The reduced products' cases."""

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp

import jax_ops
from jax_ops.bench import matmul_peers
from jax_ops.bench.case import Case, Scale

Array = jax.Array
Sizes = tuple[int, int, int]
_XLA: dict[str, Callable[..., Array]] = {
    "max": jnp.max,
    "argmax": jnp.argmax,
    "logsumexp": jax.nn.logsumexp,
}


def product(a: Array, b: Array) -> Array:
    summed_in = jnp.int32 if a.dtype == jnp.int8 else jnp.float32
    return jnp.einsum("mk,nk->mn", a, b, preferred_element_type=summed_in).astype(jnp.float32)


def product_case(
    name: str,
    sizes: Sizes,
    ours: Callable[..., Any],
    xla: Callable[..., Any],
    dtype: str = "bfloat16",
    *,
    b_as_kn: bool = False,
    per_column: bool = False,
) -> Case:
    m, n, k = sizes
    inputs = [
        jax.ShapeDtypeStruct(shape, dtype) for shape in [(m, k), (k, n) if b_as_kn else (n, k)]
    ]
    least_bytes = (m + n) * k * inputs[0].dtype.itemsize
    if per_column:
        inputs.append(jax.ShapeDtypeStruct((n,), "float32"))
    return Case(
        f"{name} {m}×{n}×{k} {dtype}", ours, xla, inputs, bytes=least_bytes, flops=2 * m * n * k
    )


def reduction_case(op: str, sizes: Sizes, dtype: str = "bfloat16") -> Case:
    def ours(a: Array, b: Array) -> Array:
        return jax_ops.matmul_reduce(a, b, op, transpose_b=True)

    return product_case(op, sizes, ours, lambda a, b: _XLA[op](product(a, b), 1), dtype)


def _gradient(op: str, sizes: Sizes) -> Case:
    def of(function: Callable[..., Any]) -> Callable[..., Any]:
        return jax.grad(lambda a, b: function(a, b).sum(), (0, 1))

    case = reduction_case(op, sizes)
    assert case.xla
    return Case(f"gradient of {case.name}", of(case.ours), of(case.xla), case.inputs)


def _variants(sizes: Sizes) -> Iterator[Case]:
    reduce = jax_ops.matmul_reduce
    yield product_case(
        "max, b as (K, N),",
        sizes,
        lambda a, b: reduce(a, b, "max"),
        lambda a, b: product(a, b.T).max(1),
        b_as_kn=True,
    )
    yield product_case(
        "max with bias",
        sizes,
        lambda a, b, c: reduce(a, b, "max", bias=c, transpose_b=True),
        lambda a, b, c: (product(a, b) + c[None]).max(1),
        per_column=True,
    )
    yield product_case(
        "max with where",
        sizes,
        lambda a, b, c: reduce(a, b, "max", where=c > 0, transpose_b=True),
        lambda a, b, c: jnp.where(c[None] > 0, product(a, b), -jnp.inf).max(1),
        per_column=True,
    )
    yield product_case(
        "var",
        sizes,
        lambda a, b: reduce(a, b, "var", transpose_b=True),
        lambda a, b: product(a, b).var(1),
    )

    yield product_case(
        "mean of gelu",
        sizes,
        lambda a, b: reduce(a, b, "mean", activation="gelu", transpose_b=True),
        lambda a, b: jax.nn.gelu(product(a, b)).mean(1),
    )


def _stored(sizes: Sizes) -> Iterator[Case]:
    def with_product(a: Array, b: Array) -> tuple[Array, Array]:
        stored = product(a, b)
        return stored.max(1), stored.astype(a.dtype)

    def layer_norm(a: Array, b: Array) -> Array:
        h = product(a, b)
        h = h - h.mean(-1, keepdims=True)
        return (h * jax.lax.rsqrt(jnp.mean(h * h, -1, keepdims=True) + 1e-6)).astype(a.dtype)

    yield product_case(
        "max with return_product",
        sizes,
        lambda a, b: jax_ops.matmul_reduce(a, b, "max", transpose_b=True, return_product=True),
        with_product,
    )
    yield product_case(
        "matmul_softmax",
        sizes,
        lambda a, b: jax_ops.matmul_softmax(a, b, transpose_b=True),
        lambda a, b: jax.nn.softmax(product(a, b)).astype(a.dtype),
    )
    yield product_case(
        "matmul_layer_norm",
        sizes,
        lambda a, b: jax_ops.matmul_layer_norm(a, b, transpose_b=True),
        layer_norm,
    )


def cases(scale: Scale) -> Iterator[Case]:
    if scale.on_cpu:
        for dtype in ["float32"] if scale.quick else ["float32", "bfloat16"]:
            yield from (reduction_case(op, (2048, 32768, 128), dtype) for op in _XLA)
        return
    usual = m, n, k = 8192, 131072, 128
    for sizes in [usual] if scale.quick else [(m, n, 64), usual, (m, n, 768), (m, 32768, 4096)]:
        for op in _XLA:
            yield dataclasses.replace(reduction_case(op, sizes), peers=matmul_peers.for_case(op))
    if scale.quick:
        return
    yield from _variants(usual)
    for sizes in [(m, n, 100), (m, n, 104), (m, 50257, k), (1, 2**21, k), (64, 2**21, k)]:
        yield reduction_case("max", sizes)
    yield from (reduction_case("max", usual, dtype) for dtype in ["int8", "float32"])
    yield from (_gradient(op, usual) for op in ["max", "logsumexp"])
    yield from _stored((m, 32768, k))
