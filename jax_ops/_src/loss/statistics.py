"""Each token's statistics, from one pass of the kernel over its logits.

The kernel leaves out the label's column, and the label's logit is worked out apart. So the sum over
the other columns is known by itself, and 1 - p does not cancel for a confident model.
"""

from collections.abc import Collection
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jax_ops._src.core import checks, reductions
from jax_ops._src.core.layout import places
from jax_ops._src.core.numerics import common_offset, finite_or_zero
from jax_ops._src.core.partitioning import Shard
from jax_ops._src.core.signature import Arrays
from jax_ops._src.loss.reference import PARAMETERS
from jax_ops._src.matmul import kernel
from jax_ops._src.matmul.chunks import Chunk
from jax_ops._src.matmul.reference import epilogue


class Vocabulary(NamedTuple):
    """How a chunk's columns lie in the whole vocabulary."""

    shard: Shard
    size: int
    """Of the whole, without padding."""
    first: Any
    count: Any
    """Of the chunk's columns that are not padding."""

    @classmethod
    def of(cls, chunk: Chunk, size: int, shard: Shard) -> "Vocabulary":
        first, width = chunk.corner["n"], chunk.extent("n")
        if isinstance(first, int):
            return cls(shard, size, first, max(min(size - first, width), 0))
        is_padded = size < shard.padded_size("n")
        return cls(shard, size, first, jnp.clip(size - first, 0, width) if is_padded else width)

    def fills(self, width: int) -> bool:
        return isinstance(self.count, int) and self.count == width

    def without_padding(self, array: jax.Array, axis: int) -> jax.Array:
        if self.fills(array.shape[axis]):
            return array
        return jnp.where(places(array.shape, axis) < self.count, array, 0)

    def label_columns(self, operands: Arrays) -> jax.Array:
        """A label that is elsewhere gets a column past any."""
        columns = operands["labels"] - self.first
        return jnp.where((columns >= 0) & (columns < self.count), columns, reductions.NO_INDEX)


def run_kernel(chunk: Chunk, vocabulary: Vocabulary, per_token: Arrays, **wanted: Any) -> Arrays:
    operands, _, options, corner = chunk
    steps = {name: operands[name] for name in PARAMETERS if name in operands}
    steps |= {name: steps[name].astype(options.product_dtype) for name in "ab"}
    per_token = per_token | {"left_out": vocabulary.label_columns(operands)}
    steps |= {name: array[..., None] for name, array in per_token.items()}
    limit = None if vocabulary.fills(chunk.extent("n")) else vocabulary.count
    return kernel.call(steps, options, vocabulary.shard.platform, corner, limit=limit, **wanted)


def _rounded(chunk: Chunk, array: jax.Array) -> jax.Array:
    """As the kernel sees it. XLA would drop a pair of conversions."""
    if array.dtype != chunk.options.product_dtype:
        limits = jnp.finfo(chunk.options.product_dtype)
        wide = array.astype(checks.accumulator(array.dtype))
        array = jax.lax.reduce_precision(wide, limits.nexp, limits.nmant)
        if limits.dtype == jnp.float16:  # That flushed what are subnormal numbers.
            array = jnp.where(jnp.abs(wide) < 2**-14, jnp.round(wide * 2**24) / 2**24, array)
    return array.astype(chunk.options.wide)


def _rows_of_weight(chunk: Chunk) -> jax.Array:
    weight = chunk.operands["b"]
    return weight if chunk.options.b_axes == "nk" else weight.swapaxes(-1, -2)


def label_logits(chunk: Chunk, vocabulary: Vocabulary) -> jax.Array:
    operands, columns = chunk.operands, vocabulary.label_columns(chunk.operands)[..., None]
    rows = jnp.take_along_axis(_rows_of_weight(chunk), columns, -2, mode="clip")
    product = (_rounded(chunk, operands["a"]) * _rounded(chunk, rows)).sum(-1, keepdims=True)
    if "bias" in operands:
        operands = operands | {
            "bias": jnp.take_along_axis(operands["bias"], columns, -1, mode="clip")
        }
    logits = epilogue(product, operands, chunk.options)
    return vocabulary.shard.sum("n", jnp.where(columns < vocabulary.count, logits, 0)[..., 0])


def column_sum(chunk: Chunk, vocabulary: Vocabulary) -> jax.Array:
    """Of the weight, as one row."""
    rows = vocabulary.without_padding(_rounded(chunk, _rows_of_weight(chunk)), -2)
    return rows.sum(-2, keepdims=True)


def _sum_below(level: jax.Array, chunk: Chunk, vocabulary: Vocabulary) -> jax.Array:
    """Of affine logits less the level, by one product with the sum of the weight's columns.

    The logits may share an offset whose sum would round the rest away. So that sum counts from an
    anchor: the logit of a column that has the offset, with the largest bias.
    """
    operands, wide = chunk.operands, chunk.options.wide
    rows, tokens = _rounded(chunk, _rows_of_weight(chunk)), _rounded(chunk, operands["a"])
    scale = operands["scale"][..., None] if "scale" in operands else 1
    offset = common_offset(vocabulary.without_padding(rows, -2), -2)[..., None, :]
    spread = vocabulary.without_padding(rows - offset, -2).sum(-2, keepdims=True)
    anchor, rest = (scale * (tokens * row).sum(-1) for row in (offset, spread))
    if "bias" not in operands:
        anchor -= level
    else:
        bias = operands["bias"].astype(wide)
        largest = finite_or_zero(
            jnp.where(places(bias.shape, -1) < vocabulary.count, bias, -jnp.inf).max(-1)
        )
        anchor += largest - level
        rest += vocabulary.without_padding(bias - largest[..., None], -1).sum(-1)
    return vocabulary.shard.sum("n", anchor * jnp.asarray(vocabulary.count, wide) + rest)


def fields_for(names: Collection[str], operands: Arrays) -> tuple[str, ...]:
    extras = {"entropy": "depths", "argmax": "argmax"}
    if "gain" in operands:
        extras["mean_log_prob"] = "sum"
    wanted = [extras[name] for name in names if name in extras]
    return reductions.fields_of(wanted if {*names} == {"argmax"} else ["level", *wanted])


def probabilities(saved: Arrays) -> tuple[jax.Array, jax.Array]:
    """The label's exponential at the saved level, and the sum of all the exponentials."""
    own = jnp.exp(saved["label_logit"] - saved["level"])
    return own, own + saved["others"]


def finish(
    chunk: Chunk,
    vocabulary: Vocabulary,
    parts: Arrays,
    label_logit: jax.Array,
    names: Collection[str],
) -> Arrays:
    """From the kernel's fields, the named statistics or more."""
    if "argmax" in parts:
        parts = parts | {"argmax": parts["argmax"] + vocabulary.first}
    if "n" in vocabulary.shard.assignment:  # Each device merges its own parts before they travel.
        own_parts = {name: reductions.finish(parts, name)[..., None, :] for name in parts}
        parts = {n: vocabulary.shard.gather("n", a, a.ndim - 2) for n, a in own_parts.items()}
    values = {"label_logit": label_logit}
    if "argmax" in parts:
        # The best of the others is worked out again as the label's was, so that equal columns tie.
        index, labels = reductions.finish(parts, "argmax"), chunk.operands["labels"]
        best = label_logits(chunk._replace(operands=chunk.operands | {"labels": index}), vocabulary)
        ties = (label_logit == best) | (jnp.isnan(label_logit) & jnp.isnan(best))
        wins = jnp.where(ties, labels < index, (label_logit > best) | jnp.isnan(label_logit))
        values["argmax"] = jnp.where(wins, labels, index)
    if "level" not in parts:
        return values

    level = jnp.maximum(reductions.finish(parts, "level"), jnp.nan_to_num(label_logit))
    values |= {"level": level, "others": reductions.at_level(parts, "exponentials", level)}
    own, total = probabilities(values)
    log_total = jnp.where(label_logit == level, jnp.log1p(values["others"]), jnp.log(total))
    values |= {"log_prob": (label_logit - level) - log_total, "logsumexp": level + log_total}
    if "depths" in parts:
        own_depth = jnp.where(own == 0, 0, own * (level - label_logit))
        depths = reductions.at_level(parts, "depths", level) + own_depth
        values["entropy"] = log_total + depths / total
    if "mean_log_prob" in names:
        if "sum" in parts:
            mean = (reductions.finish(parts, "sum") + label_logit) / vocabulary.size - level
        else:
            mean = _sum_below(level, chunk, vocabulary) / vocabulary.size
        values["mean_log_prob"] = mean - log_total
    return values
