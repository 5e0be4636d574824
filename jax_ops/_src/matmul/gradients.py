"""One device's gradients of a reduced product, which never hold the whole product."""

import functools
import math
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp

from jax_ops._src.core import reductions
from jax_ops._src.core.backward import cotangents_in
from jax_ops._src.core.checks import DType
from jax_ops._src.core.layout import places
from jax_ops._src.core.partitioning import Shard
from jax_ops._src.core.signature import Arrays, Shaped, resized, sum_to
from jax_ops._src.matmul import extremes, kernel, launch, reference
from jax_ops._src.matmul.chunks import Chunk, over_chunks
from jax_ops._src.matmul.reference import ProductOptions


def backward(
    operands: Arrays, results: Mapping[str, Shaped], options: ProductOptions, shard: Shard
) -> Arrays:
    whole = Chunk(operands, results, options, launch.corner_of(operands, options, shard))
    used, wide = cotangents_in(operands).keys(), options.wide.itemsize
    is_affine = options.activation == "identity"
    if used <= reductions.INDEX_OF.keys():
        return extremes.gradients(whole)
    if (
        used <= {"sum", "mean"}
        and is_affine
        and not options.exclude_diagonal
        and "where" not in operands
    ):
        return _of_sums(whole, shard)
    if used == {"logsumexp"} and is_affine and results.keys() <= {"d_a", "d_b"}:
        is_narrow = _product_dtype(whole) == jnp.bfloat16 and shard.platform != "cpu"
        softmax = functools.partial(_of_logsumexp, shard=shard)
        return over_chunks(softmax, whole, "mn", 2 if is_narrow else 2 * wide)
    if "var" in used and reductions.shows_drift(operands["a"].dtype):
        whole = whole._replace(operands=operands | {"drift": _drift(whole, shard)})
    recompute = functools.partial(_by_recomputing, shard=shard)
    if "prod" in used:  # The product of the others takes whole rows.
        return over_chunks(
            recompute, whole, options.kept, 4 * wide * options.size_of(options.reduced, operands)
        )
    return over_chunks(recompute, whole, "mn", 2 * wide)


def _of_sums(whole: Chunk, shard: Shard) -> Arrays:
    """A sum of products is one product with a sum, whose terms all have the same gradient."""
    operands, results, options, corner = whole
    cotangent = operands.get("d_sum", 0) + (
        operands["d_mean"] / operands["count"] if "d_mean" in operands else 0
    )
    averaged = {"d_sum": jnp.asarray(cotangent * options.size_of(options.reduced, operands))}
    for name in operands.keys() & reference.DIFFERENTIABLE:
        array = operands[name].astype(options.wide)
        axis = whole.position(options.reduced, name, array)
        averaged[name] = array if axis is None else array.mean(axis, keepdims=True)

    types = {n: resized(a, whole.position(options.reduced, n, a), 1) for n, a in results.items()}
    found = _by_recomputing(Chunk(averaged, types, options._replace(exact=True), corner), shard)
    return {
        name: jnp.broadcast_to(
            found[name] / (math.prod(like.shape) // found[name].size), like.shape
        )
        for name, like in results.items()
    }


def _of_logsumexp(chunk: Chunk, shard: Shard) -> Arrays:
    """The kernel writes the product's cotangent itself, in the dtype that its products take."""
    factor = chunk.operands["d_logsumexp"]
    if "scale" in chunk.operands:
        factor *= chunk.operands["scale"][..., None]
    d_product = _softmax(chunk, factor, _product_dtype(chunk), shard)
    return {name: _of_factor(name, d_product, chunk) for name in chunk.results}


def _drift(whole: Chunk, shard: Shard) -> jax.Array:
    """Of the recomputed rows, which may differ from the kernel's."""
    operands, _, options, _ = whole

    def of_chunk(chunk: Chunk) -> Arrays:
        values = _recomputed(chunk, shard)[1]
        deviations = values - jnp.expand_dims(chunk.operands["center"], options.axis)
        mask = reference.mask_of(values.shape, chunk.operands, options, chunk.corner)
        return {"drift": reductions.reduce(deviations, "sum", options.axis, mask)}

    shape = (*whole.leading, whole.extent(options.kept))
    wanted = whole._replace(results={"drift": jax.ShapeDtypeStruct(shape, options.wide)})
    total = over_chunks(of_chunk, wanted, "mn", 2 * options.wide.itemsize)["drift"]
    return shard.sum(options.reduced, total) / operands["count"]


def _recomputed(chunk: Chunk, shard: Shard) -> tuple[jax.Array, jax.Array, Callable[..., Any]]:
    """The product before and after its epilogue, and the activation's pullback."""
    operands, _, options, corner = chunk
    if operands["a"].dtype == jnp.int8:  # XLA's small integer products can be wrong on a GPU.
        bare = options._replace(axis=-1, activation="identity", exclude_diagonal=False)
        factors = {name: operands[name] for name in "ab"}
        product = kernel.call(factors, bare, shard.platform, corner, product=options.wide)[
            "product"
        ]
    else:
        product = reference.multiply(operands, options)
    affine, residual = (
        {name: operands[name] for name in names if name in operands}
        for names in [("scale", "bias"), ("residual",)]
    )
    before = reference.epilogue(product, affine, options._replace(activation="identity"))
    values, through_activation = jax.vjp(
        lambda z: reference.epilogue(z, residual, options),
        jnp.broadcast_to(before, (*chunk.leading, *product.shape[-2:])),
    )
    return product, values, through_activation


def _by_recomputing(chunk: Chunk, shard: Shard) -> Arrays:
    operands, results, _, _ = chunk
    product, values, through_activation = _recomputed(chunk, shard)
    d_values = _cotangent(values, chunk, shard)
    (d_before,) = through_activation(d_values)

    def gradient(name: str, like: Shaped) -> jax.Array:
        if name in ("d_a", "d_b"):
            scale = operands["scale"][..., None, None] if "scale" in operands else 1
            return _of_factor(name, d_before * scale, chunk)
        if name == "d_scale":
            return sum_to((d_before * product).sum((-2, -1)), like.shape)
        return sum_to(d_before if name == "d_bias" else d_values, like.shape)

    return {name: gradient(name, like) for name, like in results.items()}


def _product_dtype(chunk: Chunk) -> DType:
    """For the products that make a factor's gradient. float16 would lose small weights."""
    dtype = chunk.operands["a"].dtype
    return dtype if dtype == jnp.bfloat16 else chunk.options.wide


def _of_factor(name: str, d_product: jax.Array, chunk: Chunk) -> jax.Array:
    other, options, dtype = "b" if name == "d_a" else "a", chunk.options, _product_dtype(chunk)
    core = f"mn,{options.axes_of(other)}->{options.axes_of(name)}"
    return reference.contract(
        d_product.astype(dtype),
        chunk.operands[other].astype(dtype),
        core,
        options,
        chunk.results[name].shape[:-2],
    )


def _softmax(chunk: Chunk, factor: jax.Array, dtype: DType, shard: Shard) -> jax.Array:
    """Times each row's `factor`. XLA's product rounds otherwise than the one that was summed, and
    the exponential would magnify that."""
    operands, _, options, corner = chunk
    steps = {"exponential": -operands["level"], "factor": factor / operands["exponentials"]}
    steps = {name: jnp.expand_dims(array, options.axis) for name, array in steps.items()}
    if options.axis == -2:  # The exponential's own term is one for each row.
        steps |= {
            "shift": steps["exponential"],
            "exponential": jnp.zeros_like(steps["exponential"][..., :1]),
        }
    return kernel.call(
        operands | steps,
        options._replace(axis=-1),
        shard.platform,
        corner,
        product=dtype,
    )["product"]


def _cotangent(values: jax.Array, chunk: Chunk, shard: Shard) -> jax.Array:
    """Of the product's elements, from those of the results."""
    operands, _, options, corner = chunk
    mask = reference.mask_of(values.shape, operands, options, corner)

    per_row = {
        name: jnp.expand_dims(array, options.axis)
        for name, array in operands.items()
        if name.removeprefix("d_") in (*reductions.FIELDS, "drift")
    }

    def slope(name: str) -> Any:
        if name == "logsumexp":
            return _softmax(chunk, jnp.ones((), options.wide), options.wide, shard)
        if name == "prod":
            return _product_of_others(values, mask, chunk, shard)
        index = places(values.shape, options.axis, corner[options.reduced])
        found = reductions.slope(name, values, per_row, index)
        return found - 2 * per_row["drift"] if name == "var" and "drift" in per_row else found

    total = jnp.zeros_like(values) + reductions.cotangent(per_row, slope)
    if mask is not None:
        total = jnp.where(mask, total, 0)
    return total + operands["d_product"].astype(options.wide) if "d_product" in operands else total


def _product_of_others(
    values: jax.Array, mask: jax.Array | None, chunk: Chunk, shard: Shard
) -> jax.Array:
    """Without a division, which zeros, infinities and underflow would spoil."""
    options = chunk.options
    own, pullback = jax.vjp(lambda x: reductions.reduce(x, "prod", options.axis, mask), values)
    parts = shard.gather(options.reduced, own[None], 0)
    is_own = places(parts.shape, 0) == shard.first(options.reduced, 1)
    return pullback(jnp.where(is_own, 1, parts).prod(0))[0]
