"""Checks the loss's arguments, brings them to the primitive's form, and finishes its results."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jax_ops._src.core import checks, sharding
from jax_ops._src.core.numerics import nan_where
from jax_ops._src.core.signature import Arrays
from jax_ops._src.loss import reference
from jax_ops._src.loss.reference import LossOptions


class TokenStats(NamedTuple):
    """The loss's statistics for each token, with the labels' shape. The floats are differentiable.

    An ignored token has a `log_prob` of 0 and no gradient. Its other statistics mean something only
    if its `x` is finite.

    Attributes:
      log_prob: the log-probability of the token's label.
      logsumexp: of its logits.
      entropy: of their softmax, in nats.
      argmax: the index of its largest logit.
    """

    log_prob: jax.Array
    logsumexp: jax.Array
    entropy: jax.Array
    argmax: jax.Array


class Request(NamedTuple):
    options: LossOptions
    reduction: str
    low_memory: bool
    return_stats: bool


def check_arrays(arrays: Arrays, b_axes: str) -> None:
    x, weight, labels = arrays["x"], arrays["weight"], arrays["labels"]
    for name in ("x", "weight"):
        checks.require_floats(name, arrays[name])
    if not jnp.issubdtype(labels.dtype, jnp.integer):
        raise TypeError(
            f"labels has dtype {labels.dtype}; pass the integer index of each token's class, "
            "for example labels.astype(jnp.int32), or labels.argmax(-1) for one-hot rows"
        )
    if not x.ndim or weight.ndim != 2 or weight.shape[b_axes.index("k")] != x.shape[-1]:
        raise ValueError(
            f"x has shape {x.shape} and weight has shape {weight.shape}; pass x as (..., D), and "
            "weight as (D, V), or as (V, D) with transpose_weight=True"
        )
    tokens, columns = x.shape[:-1], weight.shape[b_axes.index("n")]
    if columns == 0:
        raise ValueError(f"weight has shape {weight.shape}; pass one with at least one class")
    if labels.shape != tokens:
        raise ValueError(
            f"labels has shape {labels.shape}, but x has shape {x.shape}; "
            f"pass labels of shape {tokens}"
        )
    if "bias" in arrays:
        checks.require_floats("bias", arrays["bias"], any_width=True)
        if arrays["bias"].shape != (columns,):
            raise ValueError(
                f"bias has shape {arrays['bias'].shape}, but weight has {columns} classes; "
                f"pass a bias of shape ({columns},)"
            )
    if "token_weights" in arrays:
        if jnp.iscomplexobj(arrays["token_weights"]):
            raise TypeError("token_weights is complex; pass real numbers or booleans")
        checks.require_broadcast("token_weights", arrays["token_weights"], tokens, "the labels")


def checked_vocab_size(given: Any, columns: Any) -> int | None:
    size = None if given is None else checks.integer("vocab_size", given)
    if size is not None and (size < 1 or (isinstance(columns, int) and size > columns)):
        raise ValueError(
            f"vocab_size is {size}, but weight has {columns} classes; pass from 1 to {columns}"
        )
    return None if size == columns else size


def scalars(**given: Any) -> Arrays:
    """Those that change anything. Each may be traced, and if it is not, is checked."""
    found = {}
    for name, value in given.items():
        is_traced = isinstance(value, jax.core.Tracer)
        if name == "softcap" and value is None:
            continue
        if not is_traced and (number := checks.number(name, value)) <= 0 and name != "scale":
            raise ValueError(f"{name} is {number}; pass a number above 0")
        if is_traced or name == "softcap" or number != 1:
            found[name] = checks.scalar(name, value)
    return found


def _placed_as(array: jax.Array, other: jax.Array) -> jax.Array:
    return sharding.conform(array, jax.typeof(other).update(dtype=array.dtype))


def _parameters(arrays: Arrays, wide: Any) -> Arrays:
    """cap(scale * product + bias) / temperature, as the primitive's scale, bias and gain."""
    given = {
        n: arrays[n].astype(wide)
        for n in ("scale", "bias", "softcap", "temperature")
        if n in arrays
    }
    if given.keys() & {"softcap", "temperature"}:
        given = {name: sharding.without_reduced(array) for name, array in given.items()}
    found: Arrays = {name: given[name] for name in ("scale", "bias") if name in given}
    if (divisor := given.get("softcap", given.get("temperature"))) is not None:
        found["scale"] = found.get("scale", 1) / divisor
        if "bias" in found:  # A class that -inf rules out must not spoil the divisor's gradient.
            is_finite = jnp.isfinite(bias := found["bias"])
            found["bias"] = jnp.where(is_finite, jnp.where(is_finite, bias, 0) / divisor, bias)
    if "softcap" in given:
        found["gain"] = given["softcap"] / given.get("temperature", 1)
    return found


# Jitted so that an eager call is one dispatch, whatever surrounds the primitive.
@functools.partial(jax.jit, static_argnums=(1, 2), inline=True)
def cross_entropy(arrays: Arrays, function: Callable[..., Arrays], request: Request) -> Any:
    options, wide, labels = request.options, request.options.product.wide, arrays["labels"]
    tokens = {"labels": labels}
    if "token_weights" in arrays:
        tokens["token_weights"] = _placed_as(arrays["token_weights"].astype(wide), labels)
    operands = {"a": arrays["x"], "b": arrays["weight"], **tokens, **_parameters(arrays, wide)}
    targets = reference.Targets.of(tokens, options.product.size_of("n", operands), options)
    weights, is_class, is_ignored = targets.weights, targets.is_class, targets.is_ignored

    ranks = {name: options.token_axes - 1 + len(options.product.axes_of(name)) for name in operands}
    is_total = request.reduction != "none" and not request.low_memory
    names = (
        *(["total"] if is_total else options.terms),
        *(TokenStats._fields * request.return_stats),
    )
    found = function(
        {n: jnp.expand_dims(a, tuple(range(ranks[n] - a.ndim))) for n, a in operands.items()},
        dict.fromkeys(names),
        options,
    )
    if not labels.ndim:
        found = {name: array[0] for name, array in found.items()}

    if "log_prob" in found:
        weights, is_class, is_ignored = (
            _placed_as(a, found["log_prob"]) for a in (weights, is_class, is_ignored)
        )
    loss = found["total"] if is_total else reference.token_losses(found, weights, options)
    if request.reduction != "none":
        loss = loss.sum()
    if request.reduction == "mean":
        count = targets.counted.sum()
        loss /= jnp.where(count == 0, 1, count)
    if not request.return_stats:
        return loss
    log_prob = found["log_prob"] + nan_where(~is_class & ~is_ignored, jnp.zeros_like(weights))
    logsumexp, entropy = (
        jnp.where(is_ignored, jax.lax.stop_gradient(found[n]), found[n])
        for n in ("logsumexp", "entropy")
    )
    return loss, TokenStats(jnp.where(is_ignored, 0, log_prob), logsumexp, entropy, found["argmax"])
