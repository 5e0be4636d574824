"""The loss's primitives.

Its gradient with respect to the logits is known as soon as they are. So when a total is
differentiated, the forward pass forms the total's gradients too, and saves those, in float32.
"""

from collections.abc import Collection, Mapping

import jax
import jax.numpy as jnp
import numpy as np

from jax_ops._src.core import derivatives
from jax_ops._src.core.backward import Backward
from jax_ops._src.core.operation import Operation
from jax_ops._src.core.signature import Arrays, Result, Shaped, Signature, sum_to
from jax_ops._src.loss import launch, reference
from jax_ops._src.loss.reference import PARAMETERS, SLOPES, STATISTICS, LossOptions
from jax_ops._src.matmul.primitives import axes_of

# Plain JAX works these out again for higher derivatives, so nothing flows back through them.
_ONLY_SAVED = ("level", "others", "label_logit")


def _signature(options: LossOptions) -> Signature:
    wide, tokens = options.product.wide, options.token_axes
    operands = axes_of((*PARAMETERS, "labels", "token_weights"), options.product)
    results = {name: Result(("m",), wide, merged=True) for name in (*STATISTICS, *_ONLY_SAVED)}
    results["argmax"] = Result(("m",), np.dtype(np.int32), merged=True)
    results["total"] = Result(("m",), wide, summed=tuple(range(-tokens, 0)))
    for slope, name in SLOPES.items():
        core = len(operands[name])
        summed = () if name == "a" else range(1 - tokens - core, -core + (name == "bias"))
        results[slope] = Result(operands[name], wide, summed=tuple(summed))
    return Signature(operands, results, whole=frozenset("k"), ignores_zeros=True)


forward = Operation("linear_cross_entropy", _signature, reference.forward, launch.forward)
_backward = Backward(forward, launch.backward)


def _saves(
    operands: Arrays, results: Collection[str], options: LossOptions, moving: Collection[str]
) -> list[str]:
    saved = [*operands, *_ONLY_SAVED, *(name for name in results if name == "entropy")]
    if "total" not in results:
        return saved
    rank = operands["a"].ndim - 1 - options.token_axes
    members = jnp.broadcast_shapes(*(array.shape[:rank] for array in operands.values()))
    # Members of a batch that share an operand would each hold a gradient of it, so they recompute.
    if all(operands[name].shape[:rank] == members for name in "ab" if name in moving):
        saved += [slope for slope, name in SLOPES.items() if name in moving]
    return [*saved, *options.terms]


def _pullback(
    saved: Arrays, cotangents: Arrays, wanted: Mapping[str, Shaped], options: LossOptions
) -> Arrays:
    given = {name: c for name, c in cotangents.items() if name in (*STATISTICS, *SLOPES)}
    found: Arrays = {}
    if "total" in cotangents:
        d_total, weights = cotangents["total"], saved["token_weights"]
        terms = {name: saved[name] for name in options.terms}
        losses, pullback = jax.vjp(
            lambda terms, weights: reference.token_losses(terms, weights, options),
            terms,
            weights + jnp.zeros_like(terms["log_prob"]),
        )
        d_terms, d_weights = pullback(jnp.ones_like(losses))
        found["token_weights"] = d_total * d_weights
        for slope, name in SLOPES.items():
            if slope in saved:
                axes = tuple(range(d_total.ndim - 1, saved[slope].ndim))
                found[name] = jnp.expand_dims(d_total[..., 0], axes) * saved[slope]
        if saved.keys().isdisjoint(SLOPES):
            given |= {name: given.get(name, 0) + d_total * d for name, d in d_terms.items()}

    # The slopes have cotangents only in higher derivatives.
    plain = not given.keys().isdisjoint(SLOPES)
    wanted = {name: like for name, like in wanted.items() if plain or name in PARAMETERS}
    needed = {n: array for n, array in saved.items() if n not in (*SLOPES, *options.terms)}
    for name, part in _backward.pullback(needed, given, wanted, options, plain=plain).items():
        found[name] = (
            sum_to(found[name], part.shape) + part.astype(found[name].dtype)
            if name in found
            else part
        )
    return found


derivatives.define(forward, saves=_saves, pushforward=_backward.pushforward, pullback=_pullback)
