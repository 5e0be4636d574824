"""What a sink leaves for a part of the columns, and how parts merge.

Chunks, the splits of a launch and the shards of a mesh all leave the same partials, which have the
names of the results. Only a softmax's mean differs from its result: it is not yet divided.
"""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_ops._src.core import ranking
from jax_ops._src.core.signature import Arrays, Shaped
from jax_ops._src.pairs.program import Best, Product, Sink, Softmax


def identity(sink: Sink, types: Mapping[str, Shaped]) -> Arrays:
    """The partials of no columns at all."""
    fills: dict[str, Any] = {}
    if isinstance(sink, Softmax):
        fills = {sink.maximum: jnp.finfo(sink.dtype).min}
    elif isinstance(sink, Best):
        fills = {sink.name: -jnp.inf, sink.indices: ranking.UNFILLED}
    elif isinstance(sink, Product):
        fills = {sink.name: 1}
    return {
        name: jnp.full(types[name].shape, fills.get(name, 0), dtype)
        for name, (_, dtype) in sink.results.items()
    }


def merged(sink: Sink, parts: Arrays) -> Arrays:
    """Of partials with one more axis in front, which numbers the parts."""
    if all(parts[name].shape[0] == 1 for name in sink.results):
        return {name: parts[name].squeeze(0) for name in sink.results}
    if isinstance(sink, Softmax):
        maximum = parts[sink.maximum].max(0)
        factors = jnp.exp(parts[sink.maximum] - maximum[None])
        sums = {name: (parts[name] * factors).sum(0) for name in sink.results}
        return sums | {sink.maximum: maximum}
    if isinstance(sink, Best):
        lists = {"values": parts[sink.name], "indices": parts[sink.indices]}
        found = _best_of(lists, sink.k)
        return {sink.name: found["values"], sink.indices: found["indices"]}
    return {sink.name: (jnp.prod if isinstance(sink, Product) else jnp.sum)(parts[sink.name], 0)}


def shifted(sink: Sink, found: Arrays, first_column: jax.Array | int) -> Arrays:
    """For a part whose columns were numbered from 0."""
    if not isinstance(sink, Best):
        return found
    indices = found[sink.indices]
    moved = jnp.where(indices == ranking.UNFILLED, indices, indices + first_column)
    return found | {sink.indices: moved.astype(indices.dtype)}


def finished(sink: Sink, found: Arrays) -> Arrays:
    if not isinstance(sink, Softmax) or sink.name not in sink.results:
        return found
    if found[sink.name].dtype != sink.dtype:  # A kernel has divided and rounded it.
        return found
    total = found[sink.total]
    return found | {sink.name: found[sink.name] / jnp.where(total == 0, 1, total)}


def logsumexp(maximum: jax.Array, total: jax.Array) -> jax.Array:
    """From a softmax's results. With no pair it is -inf, and has no derivative."""
    is_empty = total == 0
    return jnp.where(is_empty, -jnp.inf, maximum + jnp.log(jnp.where(is_empty, 1, total)))


def _best_of(lists: Arrays, k: int) -> Arrays:
    if k > 1:
        joined = {name: jnp.concatenate(jnp.unstack(parts), -1) for name, parts in lists.items()}
        return ranking.merged(joined, k)

    # In one pass. XLA may work the values out anew for a second, and round them another way.
    def better(a: Any, b: Any) -> Any:
        ranks = ranking.rank_of(a["values"]), ranking.rank_of(b["values"])
        wins = jnp.where(ranks[0] == ranks[1], a["indices"] < b["indices"], ranks[0] > ranks[1])
        return {name: jnp.where(wins, a[name], b[name]) for name in lists}

    unfilled = {"values": np.array(-np.inf, lists["values"].dtype), "indices": ranking.UNFILLED}
    return jax.lax.reduce(lists, unfilled, better, [0])
