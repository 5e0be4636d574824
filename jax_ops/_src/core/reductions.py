"""The reductions that operations take by name: their definitions, and how their parts merge.

A kernel leaves *fields* (cc/core/row_reducer.h) for each part of a row. The same `finish` merges
the parts of one device's blocks and those of several devices, in a fixed order.
"""

import math
from collections.abc import Callable, Iterable
from typing import Any

import jax
import jax.numpy as jnp

from jax_ops._src.core import checks
from jax_ops._src.core.layout import places
from jax_ops._src.core.numerics import common_offset, nan_where
from jax_ops._src.core.signature import Arrays

_MOMENTS = ("count", "mean", "drift", "deviations")
_EXPONENTIALS = ("level", "exponentials")
_PUBLIC_FIELDS = {
    "sum": ("sum",),
    "mean": ("sum", "count"),
    "sum_squares": ("squares",),
    "mean_squares": ("squares", "count"),
    "prod": ("prod",),
    "max": ("max",),
    "min": ("min",),
    "abs_max": ("abs_max",),
    "argmax": ("max", "argmax"),
    "argmin": ("min", "argmin"),
    "var": _MOMENTS,
    "logsumexp": _EXPONENTIALS,
}
PUBLIC = tuple(_PUBLIC_FIELDS)
FIELDS = _PUBLIC_FIELDS | {
    # Only other operations ask for these. The sum of exp(x - level) is "exponentials".
    "level": _EXPONENTIALS,
    "exponentials": _EXPONENTIALS,
    "depths": (*_EXPONENTIALS, "depths"),  # The sum of exp(x - level) * (level - x).
    "abs_argmax": ("abs_max", "abs_argmax"),
    "count": ("count",),
    "center": _MOMENTS,  # The mean, without the rounding of a large sum.
}
INDEX_OF = {"max": "argmax", "min": "argmin", "abs_max": "abs_argmax"}
INDICES = tuple(INDEX_OF.values())
NO_INDEX = 2**31 - 1
"""Loses every tie. A row that keeps nothing has index 0, which is `NO_INDEX % NO_INDEX`."""
_IDENTITY = {"max": -math.inf, "min": math.inf, "abs_max": 0}
_SAVED = {
    **{extreme: (index,) for extreme, index in INDEX_OF.items()},
    "mean": ("count",),
    "mean_squares": ("count",),
    "var": ("center", "count"),
    "logsumexp": _EXPONENTIALS,
}


def public_names(op: Any) -> tuple[str, ...]:
    names = op if isinstance(op, tuple | list) and op else [op]
    return tuple(checks.choice("op", name, PUBLIC) for name in names)


def flowing_back(cotangents: Arrays) -> Arrays:
    """Without those of results that are only saved, which higher derivatives work out again."""
    only_saved = ("center", "count", *_EXPONENTIALS)
    return {name: c for name, c in cotangents.items() if name not in only_saved}


def saved_for(names: Iterable[str]) -> list[str]:
    """The other results that their gradients need."""
    return [saved for name in names for saved in _SAVED.get(name, ())]


def shows_drift(dtype: checks.DType) -> bool:
    """The drift is a row's mean less its rounded center. Without it a variance's slopes do not sum
    to 0, and a product with uncentered data magnifies the rest. 16 bits would not show it."""
    return dtype.itemsize != 2


def slope(name: str, x: jax.Array, saved: Arrays, index: jax.Array | None) -> Any:
    """Of any but "prod" and "logsumexp", and before any division by the count. `saved` broadcasts
    against `x`, and `index` has each element's own."""
    if name in INDEX_OF:
        sign = jnp.where(x >= 0, 1, -1) if name == "abs_max" else 1
        return jnp.where(index == saved[INDEX_OF[name]], sign, 0).astype(x.dtype)
    if name == "var":  # An infinite mean spoils its whole row, as in the gradient of `jnp.var`.
        return 2 * (x - nan_where(jnp.isinf(saved["center"]), saved["center"]))
    return 2 * x if "squares" in name else 1


def cotangent(saved: Arrays, slope_of: Callable[[str], Any]) -> Any:
    """Of the elements, from those of the results that `saved` has as `d_<name>`."""

    def term(name: str) -> Any:
        given, slopes = saved[f"d_{name}"], slope_of(name)
        if name in INDEX_OF:  # An infinite cotangent must reach the extreme alone.
            return jnp.where(slopes == 0, 0, given * slopes)
        return given / (saved["count"] if "count" in _SAVED.get(name, ()) else 1) * slopes

    return sum(term(name) for name in PUBLIC if f"d_{name}" in saved)


def fields_of(names: Iterable[str]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(field for name in names for field in FIELDS[name]))


def first_kept(mask: jax.Array, axis: int) -> jax.Array:
    """`NO_INDEX` where the mask keeps nothing."""
    return jnp.where(mask, places(mask.shape, axis), NO_INDEX).min(axis)


def among_kept(parts: Arrays, first: jax.Array) -> Arrays:
    """Kernels put the identity in place of what is left out, where it ties with kept entries that
    equal it. The first of those must win."""
    return parts | {
        index: jnp.where(parts[name] == _IDENTITY[name], first, parts[index])
        for name, index in INDEX_OF.items()
        if index in parts
    }


def _first_largest(keys: jax.Array, axis: int) -> jax.Array:
    """Of several NaNs, XLA's argmax on a GPU may give any."""
    is_nan = jnp.isnan(keys)
    keys = jnp.where(is_nan.any(axis, keepdims=True), is_nan.astype(keys.dtype), keys)
    return jax.lax.argmax(keys, axis % keys.ndim, jnp.int32)


def reduce(x: jax.Array, name: str, axis: int, mask: jax.Array | None) -> jax.Array:
    """Among equal extremes, the first takes the whole gradient."""

    def kept(values: jax.Array, otherwise: float) -> jax.Array:
        return values if mask is None else jnp.where(mask, values, otherwise)

    def of(other: str) -> jax.Array:
        return reduce(x, other, axis, mask)

    if name in ("min", "argmin"):
        flipped = reduce(-x, name.replace("min", "max"), axis, mask)
        return -flipped if name == "min" else flipped
    if name in ("max", "argmax", "abs_max", "abs_argmax"):
        least = _IDENTITY[name.replace("arg", "")]
        keys = jnp.abs(kept(x, least)) if name.startswith("abs") else kept(x, least)
        first = _first_largest(keys, axis)
        if mask is not None:
            tied = first_kept(jnp.broadcast_to(mask, x.shape), axis) % NO_INDEX
            first = jnp.where((keys == least).all(axis), tied, first)
        is_first = places(x.shape, axis) == jnp.expand_dims(first, axis)
        return first if name in INDICES else jnp.where(is_first, keys, 0).sum(axis)
    match name:
        case "count":
            return kept(jnp.ones_like(x), 0).sum(axis)
        case "sum":
            return kept(x, 0).sum(axis)
        case "sum_squares":
            return jnp.square(kept(x, 0)).sum(axis)
        case "mean" | "mean_squares":
            return of(name.replace("mean", "sum")) / of("count")
        case "center":
            anchor, offset, _ = centered(x, axis, mask)
            return anchor + offset
        case "var":
            return reduce(centered(x, axis, mask)[2], "mean_squares", axis, mask)
        case "prod":
            return kept(x, 1).prod(axis)
        case "level":
            return jnp.nan_to_num(kept(x, -jnp.inf).max(axis, initial=-jnp.inf))
        case "exponentials":
            return jnp.exp(kept(x, -jnp.inf) - jnp.expand_dims(of("level"), axis)).sum(axis)
        case _:
            return jax.nn.logsumexp(kept(x, -jnp.inf), axis)


def centered(
    x: jax.Array, axis: int, mask: jax.Array | None
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """The mean, as an anchor and an offset from it, and the deviations from that mean.

    The rounding of a large sum is then not felt, and a constant row has no deviations.
    """
    anchor = common_offset(x, axis, mask)
    shifted = x - jnp.expand_dims(anchor, axis)
    offset = reduce(shifted, "mean", axis, mask)
    return anchor, offset, shifted - jnp.expand_dims(offset, axis)


def field(x: jax.Array, name: str, axis: int, mask: jax.Array | None) -> jax.Array:
    """What a kernel would leave for `x` as one part."""
    if name in ("mean", "drift", "deviations"):
        anchor, offset, deviations = centered(x, axis, mask)
        squares = reduce(deviations, "sum_squares", axis, mask)
        moment = {"mean": anchor, "drift": offset, "deviations": squares}[name]
        return jnp.where(reduce(x, "count", axis, mask) > 0, moment, 0)
    if name == "max":  # In one pass, since no gradient needs its place.
        return finish(
            {name: jnp.moveaxis(x if mask is None else jnp.where(mask, x, -jnp.inf), axis, -2)},
            name,
        )
    return reduce(x, "sum_squares" if name == "squares" else name, axis, mask)


def at_level(parts: Arrays, name: str, level: jax.Array) -> jax.Array:
    """The parts' "exponentials" or "depths" together, measured from a level at or above theirs."""
    rises = (level[..., None, :] - parts["level"]).clip(max=1e4)
    own = parts[name] + parts["exponentials"] * rises if name == "depths" else parts[name]
    return (own * jnp.exp(-rises)).sum(-2)


def finish(parts: Arrays, name: str) -> jax.Array:
    """From fields of shape (..., parts, rows)."""
    if name in INDICES:
        extremes = parts[FIELDS[name][0]]
        is_best = (extremes == finish(parts, FIELDS[name][0])[..., None, :]) | jnp.isnan(extremes)
        return jnp.where(is_best, parts[name], NO_INDEX).min(-2) % NO_INDEX
    match name:
        case "max" | "abs_max" | "min":
            # Not every back end's maximum keeps a NaN.
            extreme_value = (jnp.min if name == "min" else jnp.max)(parts[name], -2)
            return nan_where(jnp.isnan(parts[name]).any(-2), extreme_value)
        case "sum" | "sum_squares" | "count":
            return parts[FIELDS[name][0]].sum(-2)
        case "mean" | "mean_squares":
            return parts[FIELDS[name][0]].sum(-2) / parts["count"].sum(-2)
        case "prod":
            return parts[name].prod(-2)
        case "level":
            return parts[name].max(-2)
        case "exponentials" | "depths":
            return at_level(parts, name, finish(parts, "level"))
        case "logsumexp":
            return finish(parts, "level") + jnp.log(finish(parts, "exponentials"))
        case _:
            counts, means, drifts, deviations = (parts[field] for field in _MOMENTS)
            count = counts.sum(-2, keepdims=True)
            # Counted from one of the parts' means, or a large mean's rounding is felt.
            anchor = jnp.where(counts > 0, means, -jnp.inf).max(-2, keepdims=True)
            offsets = (means - anchor) + drifts
            offset = (counts / count * offsets).sum(-2, keepdims=True)
            if name == "center":
                return (anchor + offset).squeeze(-2)
            between = counts * jnp.square(offsets - offset)
            # Where a mean is NaN, the deviations tell an overflow from a NaN in the row.
            between = jnp.where(between > 0, between, 0)
            return ((deviations + between) / count).sum(-2)
