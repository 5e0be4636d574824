"""The reductions' and the softmax's cases."""

import math
from collections.abc import Callable, Iterator

import jax
import jax.numpy as jnp

import jax_ops
from jax_ops.bench.case import Case, Scale, with_gradient

Array = jax.Array
_XLA: dict[str, Callable[[Array, int], Array]] = {
    "sum": lambda x, axis: x.sum(axis, dtype=jnp.float32),
    "argmax": lambda x, axis: jax.lax.argmax(x, axis, jnp.int32),
    "var": lambda x, axis: x.astype(jnp.float32).var(axis),
    "logsumexp": lambda x, axis: jax.nn.logsumexp(x.astype(jnp.float32), axis),
}


def reduction_case(op: str, shape: tuple[int, int], axis: int, dtype: str) -> Case:
    x = jax.ShapeDtypeStruct(shape, dtype)
    return Case(
        f"{op} {shape[0]}×{shape[1]} {dtype}, axis {axis}",
        lambda x: jax_ops.reduce(x, op, axis),
        lambda x: _XLA[op](x, axis),
        [x],
        bytes=math.prod(shape) * x.dtype.itemsize + 4 * shape[1 - axis],
    )


def softmax_case(elements: int, width: int, dtype: str, gradient: bool = False) -> Case:
    def xla(x: Array) -> Array:
        return jax.nn.softmax(x.astype(jnp.float32)).astype(x.dtype)

    x = jax.ShapeDtypeStruct((elements // width, width), dtype)
    name, size = f"{x.shape[0]}×{width} {dtype}", x.size * x.dtype.itemsize
    if gradient:
        return Case(
            f"softmax + gradient {name}",
            with_gradient(jax_ops.softmax),
            with_gradient(xla),
            [x, x],
            5 * size,
        )
    return Case(f"softmax {name}", jax_ops.softmax, xla, [x], 2 * size)


def cases(scale: Scale) -> Iterator[Case]:
    if scale.on_cpu:
        for axis in [1] if scale.quick else [1, 0]:
            yield from (reduction_case(op, (4096, 4096), axis, "float32") for op in _XLA)
        yield from (softmax_case(2**24, 4096, dtype) for dtype in ["float32", "bfloat16"])
        return
    usual, narrow = (32768, 8192), (2**24, 17)
    shapes = [(usual, 1), ((1024, 262144), 1), (usual, 0), (narrow, 1), (narrow, 0)]
    for shape, axis in shapes[:1] if scale.quick else shapes:
        yield from (reduction_case(op, shape, axis, "bfloat16") for op in _XLA)
    for width in [4096] if scale.quick else [4096, 32768, 131072]:
        yield from (softmax_case(2**27, width, "bfloat16", gradient) for gradient in (False, True))
