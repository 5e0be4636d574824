"""A language model's loss in plain JAX: what the kernels are held to."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jax_ops._src.core import reductions
from jax_ops._src.core.layout import places
from jax_ops._src.core.numerics import nan_where
from jax_ops._src.core.signature import Arrays, Shape
from jax_ops._src.matmul.reference import ProductOptions, epilogue, multiply

STATISTICS = ("log_prob", "logsumexp", "mean_log_prob", "entropy")
"""Each token's differentiable results. The mean is over the vocabulary, for label smoothing."""
PARAMETERS = ("a", "b", "scale", "bias", "gain")
"""The logits are `scale * (a @ b) + bias`, or with a soft cap `gain * tanh` of that."""
SLOPES = {f"slope_{name}": name for name in PARAMETERS}
"""The gradients of the result "total", as results of their own."""
FACTORED = ("per_logit", "per_token")
"""Their product is the total's gradient with respect to `scale * (a @ b) + bias`. With few tokens
they are smaller than the slopes, which two plain products make of them."""


class LossOptions(NamedTuple):
    product: ProductOptions
    """Its `product_dtype` is what the operands are rounded to."""
    token_axes: int
    """How many of `a`'s axes, before the last, the total is summed over."""
    vocab_size: int | None
    label_smoothing: float
    z_loss: float
    ignore_index: int | None

    @property
    def terms(self) -> tuple[str, ...]:
        """The statistics that a token's loss is made of."""
        is_used = {"log_prob": 1, "logsumexp": self.z_loss, "mean_log_prob": self.label_smoothing}
        return tuple(name for name, weight in is_used.items() if weight)


class Targets(NamedTuple):
    """What the labels say. It is worked out within the primitive, so that a gradient saves the
    caller's own labels and weights, which a `scan` need not copy."""

    is_ignored: jax.Array
    is_class: jax.Array
    columns: jax.Array
    """0 for a token that has none."""
    counted: jax.Array
    """Each token's weight, or 0 if it is ignored."""

    @classmethod
    def of(cls, operands: Arrays, width: Any, options: LossOptions) -> "Targets":
        labels, number = operands["labels"], options.ignore_index
        limits, columns = jnp.iinfo(labels.dtype), labels.astype(jnp.int32)
        if number is not None and limits.min <= number <= limits.max:
            is_ignored = labels == np.array(number, labels.dtype)
        else:
            is_ignored = jnp.zeros_like(labels, bool)
        is_class = (columns >= 0) & (columns < (options.vocab_size or width))
        is_class &= columns.astype(labels.dtype) == labels
        given = operands.get("token_weights", jnp.ones((), options.product.wide))
        counted = jnp.where(is_ignored, 0, given)
        return cls(is_ignored, is_class, jnp.where(is_class & ~is_ignored, columns, 0), counted)

    @property
    def weights(self) -> jax.Array:
        """NaN for a token that counts and has no class."""
        is_wrong = ~self.is_class & (self.counted != 0)
        return self.counted * nan_where(is_wrong, jnp.ones_like(self.counted))


def with_targets(operands: Arrays, width: Any, options: LossOptions) -> Arrays:
    """With the labels as columns, and the weights that the tokens' losses get."""
    targets = Targets.of(operands, width, options)
    return operands | {"labels": targets.columns, "token_weights": targets.weights}


def token_losses(statistics: Arrays, weights: jax.Array, options: LossOptions) -> jax.Array:
    def of(name: str) -> jax.Array:
        """A token of weight 0 adds 0, to the gradients too, whatever its loss."""
        return jnp.where((weights != 0) | jnp.isfinite(statistics[name]), statistics[name], 0)

    losses = (options.label_smoothing - 1) * of("log_prob")
    if options.label_smoothing:
        losses -= options.label_smoothing * of("mean_log_prob")
    if options.z_loss:
        losses += options.z_loss * jnp.square(of("logsumexp"))
    return weights * losses


def total_of(statistics: Arrays, weights: jax.Array, options: LossOptions) -> jax.Array:
    losses = token_losses(statistics, weights, options)
    return losses.sum(tuple(range(-options.token_axes, 0)), keepdims=True)


def without_garbage(operands: Arrays) -> jax.Array:
    """The tokens, with zeros for any wild values in those of weight 0, since 0 × NaN is NaN."""
    tokens = operands["a"]
    is_tame = jnp.abs(tokens) <= min(2.0**30, float(jnp.finfo(tokens.dtype).max))
    return jnp.where(is_tame | (operands["token_weights"] != 0)[..., None], tokens, 0)


def _statistics(operands: Arrays, options: LossOptions) -> Arrays:
    product = options.product
    factors = {"a": without_garbage(operands), "b": operands["b"]}
    if options.vocab_size is not None:
        counts = places(operands["b"].shape, product.b_axes.index("n") - 2)
        factors["b"] = jnp.where(counts < options.vocab_size, operands["b"], 0)
    rounded = {name: array.astype(product.product_dtype) for name, array in factors.items()}
    logits = epilogue(multiply(rounded, product), operands, product)
    columns = places(logits.shape, -1)
    mask = None if options.vocab_size is None else columns < options.vocab_size

    def reduced(values: jax.Array, name: str) -> jax.Array:
        return reductions.reduce(values, name, -1, mask)

    level = jax.lax.stop_gradient(reduced(logits, "level"))
    shifted = logits - level[..., None]
    if mask is not None:
        shifted = jnp.where(mask, shifted, -jnp.inf)
    log_sum = jnp.log(jnp.exp(shifted).sum(-1))
    log_probs = shifted - log_sum[..., None]
    finite_logs = jnp.where(log_probs == -jnp.inf, 0, log_probs)
    return {
        "log_prob": jnp.where(columns == operands["labels"][..., None], log_probs, 0).sum(-1),
        "logsumexp": level + log_sum,
        "mean_log_prob": reduced(log_probs, "mean"),
        "entropy": -(jnp.exp(log_probs) * finite_logs).sum(-1),
        "argmax": reduced(logits, "argmax"),
    }


def forward(operands: Arrays, names: Iterable[str], options: LossOptions) -> Arrays:
    operands = with_targets(operands, options.product.size_of("n", operands), options)
    values, weights = _statistics(operands, options), operands["token_weights"]
    values["total"] = total_of(values, weights, options)
    # Only the backward kernel reads these, and plain JAX may stand in for either kernel alone.
    level = jax.lax.stop_gradient(values["logsumexp"])
    log_prob = jax.lax.stop_gradient(values["log_prob"])
    values |= {"level": level, "others": -jnp.expm1(log_prob), "label_logit": level + log_prob}
    members = values["total"].shape[: -options.token_axes]

    def one_for_each(name: str) -> jax.Array:
        array = operands[name].astype(options.product.wide)
        shape: Shape = (*members, *array.shape[len(members) :])
        return jnp.broadcast_to(array, shape)

    def total(moved: Arrays) -> Any:
        return total_of(_statistics(operands | moved, options), weights, options).sum()

    if wanted := [SLOPES[name] for name in names if name in SLOPES]:
        slopes = jax.grad(total)({name: one_for_each(name) for name in wanted})
        values |= {f"slope_{name}": slope for name, slope in slopes.items()}
    if not {*names}.isdisjoint(FACTORED):
        values |= _factored(operands, values["log_prob"].shape, options)
    return values


def _factored(operands: Arrays, tokens: Shape, options: LossOptions) -> Arrays:
    """The gradient with respect to a bias that every token has its own copy of."""
    weights, product = operands["token_weights"], options.product
    bias = operands.get("bias", jnp.zeros((), product.wide))

    def total(own: jax.Array) -> jax.Array:
        found = _statistics(operands | {"bias": own}, options)
        return total_of(found, (weights != 0).astype(product.wide), options).sum()

    slopes = jax.grad(total)(jnp.broadcast_to(bias, (*tokens, product.size_of("n", operands))))
    return {"per_logit": slopes, "per_token": weights}
