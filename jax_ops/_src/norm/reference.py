"""The norms and their derivatives in plain JAX: the definition that the kernels are held to."""

from collections.abc import Collection
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jax_ops._src.core import reductions
from jax_ops._src.core.backward import BackwardOptions
from jax_ops._src.core.checks import DType, accumulator
from jax_ops._src.core.layout import as_in_memory, with_row_last
from jax_ops._src.core.signature import Arrays, Shape, sum_to
from jax_ops._src.norm import dropout, quantize


class NormOptions(NamedTuple):
    center: bool
    """Whether the mean is subtracted: layer norm rather than RMS norm."""
    epsilon: float
    weight_offset: float
    y_dtype: DType
    total_dtype: DType
    trailing: int = 0
    """How many of the leading axes follow the row in memory."""
    dropout_rate: float = 0.0
    quantize: DType | None = None

    @property
    def wide(self) -> DType:
        return accumulator(self.total_dtype)


ADDENDS = ("x", "x_bias", "residual")


def forward(operands: Arrays, _: Collection[str], options: NormOptions) -> Arrays:
    wide = _widened(operands, options)
    total = _total(wide, operands, options).astype(options.total_dtype)
    if "residual" in operands and options.total_dtype != options.wide:
        total = jax.lax.optimization_barrier(total)  # Or XLA may skip the rounding.
    centered = total.astype(options.wide)
    if options.center:
        anchor, offset, centered = reductions.centered(centered, -1, None)
        mean = anchor + offset
    else:
        mean = centered.mean(-1)
    inv_std = jax.lax.rsqrt(jnp.square(centered).mean(-1) + options.epsilon)
    y = _scaled(centered * inv_std[..., None], wide, options)
    if "bias" in wide:
        y += wide["bias"]
    found = {"y": y, "total": total, "mean": mean, "inv_std": inv_std}
    if options.quantize is None:
        return found
    return found | quantize.quantized(y * wide.get("smooth", 1), options.quantize)


def pushforward(
    saved: Arrays, tangents: Arrays, _: Collection[str], options: NormOptions
) -> Arrays:
    saved, d = _widened(saved, options), _widened(tangents, options)
    normalized, inv_std = _normalized(saved, options), saved["inv_std"]
    results, terms = {}, {}
    if any(name in d for name in ADDENDS):
        if "x_bias" in d:  # It may be constant along the row, which dropout is not.
            d["x_bias"] = jnp.broadcast_to(
                d["x_bias"], (*d["x_bias"].shape[:-1], normalized.shape[-1])
            )
        results["total"] = change = _total(d, saved, options)
        results["mean"] = change.mean(-1)
        if options.center:
            change -= results["mean"][..., None]
        along = (normalized * change).mean(-1)
        results["inv_std"] = -jnp.square(inv_std) * along
        change = (change - normalized * along[..., None]) * inv_std[..., None]
        terms["x"] = _scaled(change, saved, options)
    if "weight" in d:
        terms["weight"] = normalized * d["weight"]
    if "bias" in d:
        terms["bias"] = d["bias"]
    return results | {"y": _sum(terms, tuple(terms))}


def backward(operands: Arrays, _: Collection[str], options: BackwardOptions) -> Arrays:
    wide = _widened(operands, options.forward)
    normalized, inv_std = _normalized(wide, options.forward), wide["inv_std"][..., None]
    d_y = wide["d_y"] if "d_y" in wide else jnp.zeros_like(normalized)
    scaled = _scaled(d_y, wide, options.forward)
    width = jnp.asarray(normalized.shape[-1], normalized.dtype)

    d_x = (scaled - normalized * (scaled * normalized).mean(-1)[..., None]) * inv_std
    if "d_inv_std" in wide:
        d_x -= normalized * (wide["d_inv_std"][..., None] * jnp.square(inv_std) / width)
    if options.forward.center:
        d_x -= d_x.mean(-1)[..., None]
    if "d_mean" in wide:
        d_x += wide["d_mean"][..., None] / width
    if "d_total" in wide:
        d_x += wide["d_total"]

    others = {"d_weight": d_y * normalized, "d_bias": d_y, "d_residual": d_x}
    d_x = _dropped(d_x, operands, options.forward)

    def gradient(name: str, summed: tuple[int, ...]) -> jax.Array:
        return jnp.broadcast_to(others.get(name, d_x), d_x.shape).sum(summed, keepdims=True)

    return {name: gradient(name, summed) for name, _dtype, summed in options.gradients}


def summed_cotangents(operands: Arrays, rows: Shape, options: NormOptions) -> Arrays:
    """The backward pass's operands for the sum of x's gradient over a batch that shares its `rows`.

    That gradient is linear in the cotangents, once y's has been multiplied by the weight.
    """
    wide = _widened(operands, options)
    leading = jnp.broadcast_shapes(*(array.shape[: len(rows)] for array in operands.values()))
    first = len(rows) - options.trailing

    def summed(name: str) -> jax.Array:
        if wide[name].ndim == len(rows):
            return sum_to(jnp.broadcast_to(wide[name], leading), rows)
        # In the order of memory, or XLA would transpose each member's cotangent first.
        stored = {n: as_in_memory(wide[n], options.trailing) for n in {name, "weight"} & {*wide}}
        terms = _scaled(stored[name], stored, options) if name == "d_y" else stored[name]
        before, after = (
            (*shape[:first], wide[name].shape[-1], *shape[first:]) for shape in (leading, rows)
        )
        return with_row_last(sum_to(jnp.broadcast_to(terms, before), after), options.trailing)

    return {
        name: summed(name) if name.startswith("d_") else array
        for name, array in operands.items()
        if name != "weight"
    }


def _widened(arrays: Arrays, options: NormOptions) -> Arrays:
    return {n: a if n == "seed" else a.astype(options.wide) for n, a in arrays.items()}


def _sum(arrays: Arrays, names: tuple[str, ...]) -> jax.Array:
    first, *rest = (arrays[name] for name in names if name in arrays)
    return sum(rest, first)


def _dropped(values: jax.Array, operands: Arrays, options: NormOptions) -> jax.Array:
    if "seed" not in operands:
        return values
    return dropout.drop(values, operands["seed"], options.dropout_rate)


def _total(addends: Arrays, operands: Arrays, options: NormOptions) -> jax.Array:
    """Of the addends or of their tangents, some of which may be missing."""
    terms = {name: addends[name] for name in addends.keys() & {"residual"}}
    if addends.keys() & {"x", "x_bias"}:
        terms["x"] = _dropped(_sum(addends, ("x", "x_bias")), operands, options)
    return _sum(terms, ADDENDS)


def _normalized(saved: Arrays, options: NormOptions) -> jax.Array:
    total = saved["total" if "total" in saved else "x"]
    if options.center:
        total -= saved["mean"][..., None]
    return total * saved["inv_std"][..., None]


def _scaled(values: jax.Array, operands: Arrays, options: NormOptions) -> jax.Array:
    return values * (operands["weight"] + options.weight_offset) if "weight" in operands else values
