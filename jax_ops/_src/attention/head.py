"""One head's attention, as a formula over pairs."""

import functools
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jax_ops._src import pairs
from jax_ops._src.attention import weighting
from jax_ops._src.core import checks, sharding
from jax_ops._src.core.signature import Arrays

ScoreFunction = Callable[[jax.Array, jax.Array, jax.Array, jax.Array], ArrayLike]
MaskFunction = Callable[[jax.Array, jax.Array, jax.Array], ArrayLike]


@dataclass(frozen=True)
class Options:
    is_causal: bool
    window: tuple[int, int] | None
    softcap: float | None
    dropout_rate: float
    score_fn: ScoreFunction | None
    mask_fn: MaskFunction | None
    exact: bool
    return_residual: bool
    is_plain: bool


def attend(arrays: Arrays, options: Options, inner_axes: int) -> list[jax.Array]:
    """The result and its residual, for a query of (T, H) and a key of (S, H)."""
    dtype = checks.promote(
        *(checks.accumulator(arrays[n].dtype) for n in ("query", "key", "value"))
    )
    queries, keys = _sides(arrays)
    biases = [arrays["bias"]] if "bias" in arrays else []
    score = functools.partial(_score, arrays, options, dtype)
    masks = [pairs.Traced.of("mask_fn", each, queries, keys) for each in _masks(arrays, options)]
    scores = weighting.Scores(
        pairs.Traced.of("score_fn", score, queries, keys, *biases),
        [*masks, arrays["mask"]] if "mask" in arrays else masks,
        *(queries, keys, biases),
    )
    mean_dtype = arrays["query"].dtype
    if options.is_plain:
        mean, residual = weighting.stored(scores, arrays["value"], options.exact)
    else:
        mean, residual = weighting.fused(
            scores, arrays["value"], options.exact, mean_dtype, inner_axes
        )
    if "sinks" in arrays:
        sink = arrays["sinks"].astype(dtype)
        is_empty = residual == -jnp.inf
        own = jnp.where(is_empty, 0, residual)
        mean = mean * jax.nn.sigmoid(own - sink)[:, None]
        residual = jnp.where(is_empty, sink, jnp.logaddexp(own, sink))
    return [mean.astype(arrays["query"].dtype), *[residual] * options.return_residual]


def _sides(arrays: Arrays) -> tuple[Arrays, Arrays]:
    """What the formula gets of a query, and of a key."""

    def side(vectors: str, lengths: str, segment: str, seeds: str) -> Arrays:
        found = {"position": jnp.arange(arrays[vectors].shape[0], dtype=jnp.int32)}
        found |= {"present": found["position"] < arrays[lengths]} if lengths in arrays else {}
        found |= {
            n: arrays[own] for n, own in (("segment", segment), ("seed", seeds)) if own in arrays
        }
        found = {"vector": arrays[vectors]} | found
        return dict(zip(found, sharding.alike([*found.values()]), strict=True))

    queries = side("query", "query_seq_lengths", "segment_ids[0]", "seeds")
    if "query_offset" in arrays:
        queries["position"] += arrays["query_offset"]
    return queries, side("key", "key_value_seq_lengths", "segment_ids[1]", "key_seeds")


def _score(
    arrays: Arrays, options: Options, dtype: Any, query: Arrays, key: Arrays, *bias: jax.Array
) -> jax.Array:
    """And, with dropout, what multiplies the pair's weight."""
    size = query["vector"].shape[0]
    scale = arrays.get("scale", 1 / math.sqrt(max(size, 1)) if isinstance(size, int) else None)
    scale = jax.lax.rsqrt(jnp.asarray(size, dtype)) if scale is None else jnp.asarray(scale, dtype)
    precision = "highest" if options.exact else "default"
    score = scale * jnp.dot(query["vector"], key["vector"], precision=precision).astype(dtype)
    if options.softcap:
        score = options.softcap * jnp.tanh(score / options.softcap)
    score = sum((each.astype(dtype) for each in bias), score)
    if options.score_fn:
        changed = options.score_fn(score, arrays["head"], query["position"], key["position"])
        score = _one("score_fn", changed, jnp.floating, "a float").astype(dtype)
    if not options.dropout_rate:
        return score[None]
    rate = options.dropout_rate
    is_kept = _random_bits(query["seed"], key["seed"]) >= min(round(rate * 2**31), 2**31 - 1)
    return jnp.stack(
        [score, jnp.where(is_kept, 1 / (1 - rate) if rate < 1 else 0.0, 0).astype(dtype)]
    )


def _random_bits(first: jax.Array, second: jax.Array) -> jax.Array:
    """31 for a pair, from two random words. It is MurmurHash3's finalizer of their sum, less its
    last step, which changes only the low bits."""
    word = first + second
    word = (word ^ word >> 16) * np.uint32(0x85EBCA6B)
    word = (word ^ word >> 13) * np.uint32(0xC2B2AE35)
    return (word >> 1).astype(jnp.int32)


def _masks(arrays: Arrays, options: Options) -> list[Callable[[Arrays, Arrays], jax.Array]]:
    left, right = options.window or (0, 0)

    def of_user(query: Arrays, key: Arrays) -> jax.Array:
        assert options.mask_fn
        found = options.mask_fn(arrays["head"], query["position"], key["position"])
        return _one("mask_fn", found, jnp.bool_, "a boolean")

    masks: list[tuple[object, Callable[[Mapping[str, Any], Mapping[str, Any]], Any]]] = [
        (options.is_causal, lambda q, k: k["position"] <= q["position"]),
        (options.window, lambda q, k: k["position"] >= q["position"] - left),
        (
            options.window and not (options.is_causal and right >= 0),
            lambda q, k: k["position"] <= q["position"] + right,
        ),
        ("segment_ids[0]" in arrays, lambda q, k: q["segment"] == k["segment"]),
    ]
    return [mask for applies, mask in masks if applies] + [of_user] * bool(options.mask_fn)


def _one(name: str, returned: Any, kind: Any, wanted: str) -> jax.Array:
    array = checks.array(f"what {name} returns", returned)
    if array.size != 1 or not jnp.issubdtype(array.dtype, kind):
        raise TypeError(f"{name} returns {jax.typeof(array)}; pass one that returns {wanted}")
    return array.reshape(())
