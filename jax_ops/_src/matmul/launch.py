"""One device's share of a reduced product, and its merge with the other devices'."""

from collections.abc import Collection, Iterable, Mapping

import jax
import jax.numpy as jnp

from jax_ops._src.core import reductions
from jax_ops._src.core.checks import DType
from jax_ops._src.core.layout import places
from jax_ops._src.core.partitioning import Shard
from jax_ops._src.core.signature import Arrays, Shaped
from jax_ops._src.matmul import kernel, reference
from jax_ops._src.matmul.reference import Corner, ProductOptions


def corner_of(operands: Arrays, options: ProductOptions, shard: Shard) -> Corner:
    return {axis: shard.first(axis, options.size_of(axis, operands)) for axis in "mn"}


def forward(
    operands: Arrays, results: Mapping[str, Shaped], options: ProductOptions, shard: Shard
) -> Arrays:
    # min(E) = -max(-E), which has the faster kernel.
    if results.keys() <= {"min", "argmin"} and "gain" not in (
        negated := reference.negated(operands, options)
    ):
        found = reduce(
            negated, (name.replace("min", "max") for name in results), None, options, shard
        )
        return {name: -found["max"] if name == "min" else found["argmax"] for name in results}
    product = results["product"].dtype if "product" in results else None
    names = [name for name in results if name != "product"]
    if product is not None and names and ("where" in operands or options.exclude_diagonal):
        # The kernel's reductions overwrite what they leave out.
        return reduce(operands, names, None, options, shard) | reduce(
            operands, (), product, options, shard
        )
    return reduce(operands, names, product, options, shard)


def reduce(
    operands: Arrays,
    names: Iterable[str],
    product: DType | None,
    options: ProductOptions,
    shard: Shard,
) -> Arrays:
    names, corner = list(names), corner_of(operands, options, shard)
    parts = _parts(operands, names, product, options, shard.platform, corner)
    values = {"product": parts.pop("product")} if "product" in parts else {}
    for name in reductions.INDICES:
        if name in parts:
            parts[name] += corner[options.reduced]
    is_masked = "where" in operands or options.exclude_diagonal
    if is_masked and not parts.keys().isdisjoint(reductions.INDICES):
        parts = reductions.among_kept(parts, _first_kept(operands, options, corner)[..., None, :])
    parts = {
        name: shard.gather(options.reduced, part, part.ndim - 2) for name, part in parts.items()
    }
    return values | {name: reductions.finish(parts, name) for name in names}


def _first_kept(operands: Arrays, options: ProductOptions, corner: Corner) -> jax.Array:
    """From the mask as it is, without spreading it over the product."""
    rank, start = operands["a"].ndim, corner[options.reduced]
    mask = jnp.moveaxis(operands.get("where", jnp.ones((1,) * rank, bool)), options.axis, -1)
    size = options.size_of(options.reduced, operands)
    first = reductions.first_kept(mask, -1)
    if options.exclude_diagonal:
        if mask.shape[-1] < size:  # It keeps whole rows, or leaves them out.
            second = jnp.where(mask[..., 0], 1, first)
        else:
            second = reductions.first_kept(mask & (places(mask.shape, -1) != first[..., None]), -1)
        rows = (1,) * (rank - 2) + (options.size_of(options.kept, operands),)
        diagonal = places(rows, -1, corner[options.kept] - start)
        first = jnp.where(first == diagonal, second, first)
    return jnp.where(first == reductions.NO_INDEX, first, first + start)


def on_one_device(
    operands: Arrays, names: Collection[str], options: ProductOptions, platform: str, corner: Corner
) -> Arrays:
    parts = _parts(operands, names, None, options, platform, corner)
    return {name: reductions.finish(parts, name) for name in names}


def _parts(
    operands: Arrays,
    names: Collection[str],
    product: DType | None,
    options: ProductOptions,
    platform: str,
    corner: Corner,
) -> Arrays:
    fields = reductions.fields_of(names)
    # A gradient takes "level" back to the kernel, whose product must then have the same bits.
    if not kernel.is_thin(operands, options, platform) or {"logsumexp", "level"} <= {*names}:
        return kernel.call(operands, options, platform, corner, fields=fields, product=product)
    values, mask = reference.values_and_mask(operands, options, corner)
    parts = {
        name: reductions.field(values, name, options.axis, mask)[..., None, :] for name in fields
    }
    return parts if product is None else parts | {"product": values.astype(product)}
