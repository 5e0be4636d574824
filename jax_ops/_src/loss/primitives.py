"""The loss's primitives.

Its gradient with respect to the logits is known as soon as they are. So when a total is
differentiated, the forward pass forms the total's gradients too, and saves those, in float32. With
few tokens it saves the logits' own gradient instead, which is then smaller.
"""

import math
from collections.abc import Collection, Mapping

import jax
import jax.numpy as jnp
import numpy as np

from jax_ops._src.core import derivatives, sharding
from jax_ops._src.core.backward import Backward
from jax_ops._src.core.operation import Operation
from jax_ops._src.core.signature import Arrays, Result, Shaped, Signature, sum_to
from jax_ops._src.loss import launch, reference
from jax_ops._src.loss.reference import FACTORED, PARAMETERS, SLOPES, STATISTICS, LossOptions
from jax_ops._src.matmul.primitives import axes_of

OPERANDS = (*PARAMETERS, "labels", "token_weights")
# Plain JAX works these out again for higher derivatives, so nothing flows back through them.
_ONLY_SAVED = ("level", "others", "label_logit")


def _signature(options: LossOptions) -> Signature:
    wide, tokens = options.product.wide, options.token_axes
    operands = axes_of(OPERANDS, options.product)
    results = {name: Result(("m",), wide, merged=True) for name in (*STATISTICS, *_ONLY_SAVED)}
    results["argmax"] = Result(("m",), np.dtype(np.int32), merged=True)
    results["per_logit"] = Result(("m", "n"), options.product.product_dtype)
    results["per_token"] = Result(("m",), wide, merged=True)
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
        slopes = [slope for slope, name in SLOPES.items() if name in moving]
        if _logits_are_smaller(operands, slopes, options):
            slopes = [*FACTORED, *(slope for slope in slopes if slope == "slope_gain")]
        saved += slopes
    return [*saved, *options.terms]


def _logits_are_smaller(operands: Arrays, slopes: list[str], options: LossOptions) -> bool:
    """Whether the logits' gradient takes less of a device's memory than the slopes would.

    Every step of a `scan` keeps one or the other, where plain JAX keeps the logits.
    """
    signature = forward.signature(options)
    axes = signature.axes(operands, ["per_logit", *slopes])
    if any(map(jax.export.is_symbolic_dim, axes.sizes.values())):
        return False
    avals = {name: jax.typeof(operand) for name, operand in operands.items()}
    mesh, assignment = sharding.mesh_of(avals.values()), sharding.explicit_assignment(axes, avals)

    def held(name: str) -> float:
        shards = sharding.axes_of(filter(None, axes.results[name]), assignment)
        size = math.prod(axes.shape(name)) / math.prod(mesh.shape[axis] for axis in shards)
        return size * signature.results[name].dtype.itemsize

    # XLA has not yet chosen what automatic axes shard. They are taken to share out the tokens, and
    # then each device has the whole of the other slopes.
    mesh = jax.sharding.get_abstract_mesh() if mesh.empty else mesh
    devices = math.prod(mesh.shape[axis] for axis in mesh.auto_axes)
    # Without a mesh, `jit` may still be given shardings. Supposing so costs one device nothing as
    # long as the logits fit a chunk.
    if mesh.empty and (jax.process_count() > 1 or held("per_logit") <= launch.KEEPING_BYTES):
        devices = jax.device_count()
    return held("per_logit") < sum(held(n) * (1 if n == "slope_a" else devices) for n in slopes)


def _pullback(
    saved: Arrays, cotangents: Arrays, wanted: Mapping[str, Shaped], options: LossOptions
) -> Arrays:
    given = {name: c for name, c in cotangents.items() if name in (*STATISTICS, *SLOPES)}
    found: Arrays = {}
    wide = options.product.wide
    if "total" in cotangents:
        d_total, terms = cotangents["total"], {name: saved[name] for name in options.terms}

        def losses_of(terms: Arrays, weights: jax.Array) -> jax.Array:
            width = options.product.size_of("n", saved)
            targets = reference.Targets.of(saved | {"token_weights": weights}, width, options)
            return reference.token_losses(terms, targets.weights, options)

        weights = saved.get("token_weights", 1) + jnp.zeros_like(terms["log_prob"])
        losses, pullback = jax.vjp(losses_of, terms, weights)
        d_terms, d_weights = pullback(jnp.ones_like(losses))
        found["token_weights"] = d_total * d_weights
        for slope, name in SLOPES.items():
            if slope in saved:
                axes = tuple(range(d_total.ndim - 1, saved[slope].ndim))
                found[name] = jnp.expand_dims(d_total[..., 0], axes) * saved[slope]
        if "per_logit" in saved:
            rest = {n: like for n, like in wanted.items() if n in PARAMETERS and n not in found}
            needed = {n: saved[n] for n in (*OPERANDS, *FACTORED) if n in saved}
            found |= _backward.pullback(needed, {"total": d_total}, rest, options)
        elif saved.keys().isdisjoint(SLOPES):
            given |= {name: given.get(name, 0) + d_total * d for name, d in d_terms.items()}

    # The slopes have cotangents only in higher derivatives.
    plain = not given.keys().isdisjoint(SLOPES)
    wanted = {name: like for name, like in wanted.items() if plain or name in PARAMETERS}
    needed = {
        n: array for n, array in saved.items() if n not in (*SLOPES, *FACTORED, *options.terms)
    }
    for name, part in _backward.pullback(needed, given, wanted, options, plain=plain).items():
        found[name] = (
            sum_to(found[name], part.shape).astype(wide) + part.astype(wide)
            if name in found
            else part
        )
    return found


derivatives.define(forward, saves=_saves, pushforward=_backward.pushforward, pullback=_pullback)
