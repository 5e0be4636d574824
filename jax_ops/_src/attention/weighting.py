"""The mean of the values under a softmax of scores, and its logsumexp: by the engine, or stored."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jax_ops._src import pairs
from jax_ops._src.core import checks, reductions, sharding
from jax_ops._src.core.checks import DType
from jax_ops._src.core.signature import Arrays
from jax_ops._src.pairs import Emit, Read, Side, Sink, Softmax, Storage, Sum, Term


class Scores(NamedTuple):
    function: pairs.Traced
    """It gives a vector: the score, and with dropout what multiplies its weight."""
    masks: Sequence[pairs.Traced | jax.Array]
    queries: Arrays
    keys: Arrays
    """Either side may say which of its vectors are `present`. The others may hold anything."""
    biases: Sequence[jax.Array]


def fused(
    scores: Scores, values: jax.Array, exact: bool, mean_dtype: DType, inner_axes: int
) -> tuple[jax.Array, jax.Array]:
    formula = pairs.formula(*scores[:-1], *scores.biases)
    builder, width = formula.builder(), values.shape[-1]
    (count,), dtype = scores.function.returned.shape, scores.function.returned.dtype
    name = builder.add(values, Side.COLUMN)
    rounded_to = mean_dtype if checks.widened(mean_dtype) == dtype != mean_dtype else None
    present = [
        Read(builder.add(own["present"][:, None], side))
        for own, side in ((scores.queries, Side.ROW), (scores.keys, Side.COLUMN))
        if "present" in own
    ]
    storage = Storage(inner_axes, tuple(each.operand for each in present))

    def run(sink: Any, *more: Read) -> Arrays:
        def write(given: Any, emit: Emit) -> tuple[Any, list[Sink]]:
            mask, vector = formula.at(given)
            mask = functools.reduce(jnp.logical_and, (given[each][0] for each in present), mask)
            return mask, [sink(emit, *vector, *(given[each][0] for each in more))]

        inputs = [*formula.program.inputs, *present, *more]
        return pairs.run(builder.program(inputs, write, storage=storage), builder.operands)

    def softmax(emit: Emit, score: jax.Array, *dropout: jax.Array) -> Sink:
        if dropout:
            return Softmax("mean", Term(emit(score)), dtype)
        return Softmax("mean", Term(emit(score), name, exact), dtype, width, rounded_to)

    def dropped(emit: Emit, score: Any, factor: Any, maximum: Any, inverse: Any) -> Sink:
        weight = jnp.exp(pairs.as_stored(score) - maximum) * inverse * factor
        return Sum(
            "mean", Side.ROW, (Term(emit(weight), name, exact),), width, dtype, (), rounded_to
        )

    found = run(softmax)
    maximum, total = found["mean_maximum"], found["mean_total"]
    if count > 1:  # Dropout comes after the softmax, and so takes a second pass.
        inverse = 1 / jnp.where(total == 0, 1, total)
        found = run(dropped, *(Read(builder.add(each, Side.ROW)) for each in (maximum, inverse)))
    return found["mean"], pairs.logsumexp(maximum, total)[:, 0]


def stored(scores: Scores, values: jax.Array, exact: bool) -> tuple[jax.Array, jax.Array]:
    keys, values = jax.tree.map(sharding.replicated, (scores.keys, values))
    queries, keys, values = (
        scores.queries | {"vector": _within(scores.queries["vector"], scores.queries)},
        keys | {"vector": _within(keys["vector"], keys)},
        _within(values, keys),
    )
    rows, columns = (s.get("present", jnp.ones_like(s["position"], bool)) for s in (queries, keys))
    mask = rows[:, None] & columns[None]

    def spread(matrix: jax.Array) -> jax.Array:
        return sharding.conform(
            sharding.replicated(matrix), jax.typeof(mask).update(dtype=matrix.dtype)
        )

    def over_pairs(function: pairs.Traced, *matrices: jax.Array) -> jax.Array:
        def of_pair(query: Arrays, key: Arrays, *elements: jax.Array) -> jax.Array:
            return function(query, [key, *elements])

        of_query = jax.vmap(of_pair, (None, 0, *[0] * len(matrices)))
        return jax.vmap(of_query, (0, None, *[0] * len(matrices)))(queries, keys, *matrices)

    masks = (over_pairs(m) if isinstance(m, pairs.Traced) else spread(m) for m in scores.masks)
    mask = functools.reduce(jnp.logical_and, masks, mask)
    logits, *dropout = jnp.unstack(
        over_pairs(scores.function, *map(spread, scores.biases)), axis=-1
    )
    maximum = jax.lax.stop_gradient(reductions.reduce(logits, "level", 1, mask))[:, None]
    weights = jnp.exp(jnp.where(mask, logits - maximum, -jnp.inf))
    total = reductions.reduce(weights, "sum", 1, None)[:, None]
    weights = functools.reduce(jnp.multiply, dropout, weights / jnp.where(total == 0, 1, total))
    mean = jnp.matmul(
        weights, values.astype(weights.dtype), precision="highest" if exact else "default"
    )
    return mean, pairs.logsumexp(maximum, total)[:, 0]


def _within(vectors: jax.Array, side: Arrays) -> jax.Array:
    """With zeros for those that are absent. A weight of 0 would not keep a NaN out of a product."""
    if "present" not in side:
        return vectors
    vectors, present = sharding.alike([vectors, side["present"]])
    return jnp.where(present[:, None], vectors, jnp.zeros((), vectors.dtype))
