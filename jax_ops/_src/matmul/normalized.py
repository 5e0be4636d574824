"""The primitive for a product's softmax and layer norm."""

from collections.abc import Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jax_ops._src.core import native
from jax_ops._src.core.numerics import nan_where
from jax_ops._src.core.operation import Operation
from jax_ops._src.core.partitioning import Shard
from jax_ops._src.core.signature import Arrays, Result, Shaped, Signature
from jax_ops._src.matmul import kernel, launch, primitives, reference
from jax_ops._src.matmul.reference import ProductOptions
from jax_ops._src.norm import primitives as norm
from jax_ops._src.norm.reference import NormOptions
from jax_ops._src.reduce import softmaxes

_PARAMETERS = ("weight", "offset")


class NormalizeOptions(NamedTuple):
    product: ProductOptions
    epsilon: float | None
    """Of a layer norm; None for a softmax."""


def _signature(options: NormalizeOptions) -> Signature:
    operands = primitives.axes_of((*primitives.OPERANDS, *_PARAMETERS), options.product)
    result = Result(("m", "n"), options.product.product_dtype, merged=True)
    return Signature(
        operands,
        {"normalized": result},
        whole=frozenset("k"),
        mixed=frozenset("n"),
        indexed=options.product.indexed,
    )


def _in_two_steps(operands: Arrays, options: NormalizeOptions, plain: bool) -> Arrays:
    """The whole product in the accumulator's dtype, and then its rows."""

    def run(operation: Operation, arrays: Arrays, result: str, chosen: object) -> jax.Array:  # type: ignore[type-arg]
        return (operation.plain if plain else operation)(arrays, [result], chosen)[result]

    product, wide = options.product, options.product.wide
    factors = {
        name: array for name, array in operands.items() if name not in (*_PARAMETERS, "where")
    }
    values = run(primitives.forward, factors, "product", product._replace(product_dtype=wide))
    if options.epsilon is None:
        rows = {"x": values}
        if (mask := reference.mask_of(values.shape, operands, product)) is not None:
            rows["where"] = jnp.broadcast_to(mask, (*mask.shape[:-1], values.shape[-1]))
        return {
            "normalized": run(
                softmaxes.forward, rows, "y", softmaxes.SoftmaxOptions(False, 0, wide)
            )
        }
    parameters = {
        theirs: jnp.broadcast_to(operands[ours], (*operands[ours].shape[:-1], values.shape[-1]))
        for ours, theirs in zip(_PARAMETERS, ("weight", "bias"), strict=True)
        if ours in operands
    }
    chosen = NormOptions(True, options.epsilon, 0.0, product.product_dtype, wide)
    return {"normalized": run(norm.forward, {"x": values} | parameters, "y", chosen)}


def _multiplies_twice(operands: Arrays, options: ProductOptions, platform: str) -> bool:
    """Whether a second product costs less than storing the first in float32 and reading it back."""
    if not native.runs_gpu_kernels(platform) or operands["a"].dtype.itemsize != 2:
        return False
    has_full_parameter = any(kernel.is_full(operands[n]) for n in _PARAMETERS if n in operands)
    if has_full_parameter or kernel.is_thin(operands, options, platform):
        return False
    return options.size_of("k", operands) <= (512 if native.has_warpgroups(platform) else 128)


def _launch(
    operands: Arrays, _: Mapping[str, Shaped], options: NormalizeOptions, shard: Shard
) -> Arrays:
    product, is_softmax = options.product, options.epsilon is None
    twice = _multiplies_twice(operands, product, shard.platform)
    factors = {name: array for name, array in operands.items() if name not in _PARAMETERS}
    names = ("level", "exponentials") if is_softmax else ("center", "var")
    found = launch.reduce(factors, names, None if twice else product.wide, product, shard)
    center, spread = (found[name][..., None] for name in names)
    if options.epsilon is None:  # An infinite logit spoils its whole row, as in `jax.nn.softmax`.
        factor = nan_where(jnp.isinf(spread), 1 / spread)
    else:
        factor = jax.lax.rsqrt(spread + options.epsilon)

    corner = launch.corner_of(operands, product, shard)
    if twice:
        steps = operands | {"exponential" if is_softmax else "shift": -center, "factor": factor}
        found = kernel.call(steps, product, shard.platform, corner, product=product.product_dtype)
        return {"normalized": found["product"]}
    values = (jnp.exp if is_softmax else jnp.positive)(found["product"] - center) * factor
    if "weight" in operands:
        values *= operands["weight"].astype(product.wide)
    if "offset" in operands:
        values += operands["offset"].astype(product.wide)
    mask = reference.mask_of(values.shape, operands, product, corner)
    values = values if mask is None else jnp.where(mask, values, 0)
    return {"normalized": values.astype(product.product_dtype)}


normalize = Operation(
    "matmul_normalize",
    _signature,
    lambda operands, _, options: _in_two_steps(operands, options, plain=True),
    _launch,
    steps=lambda operands, options: _in_two_steps(operands, options, plain=False),
)
