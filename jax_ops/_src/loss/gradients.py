"""A chunk's gradients, from the cotangents of its tokens' statistics.

The cotangent of the logits is the softmax times a number for each row, but for the label's column.
So as a rule the kernel stores the exponentials, one element of each row is replaced, and two plain
products follow.
"""

from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jax_ops._src.core import native
from jax_ops._src.core.checks import DType
from jax_ops._src.core.layout import places
from jax_ops._src.core.signature import Arrays, resized, sum_to
from jax_ops._src.loss import statistics
from jax_ops._src.loss.statistics import Vocabulary
from jax_ops._src.matmul.chunks import Chunk
from jax_ops._src.matmul.reference import contract


class RowCotangents(NamedTuple):
    """Logit j's cotangent is `of_softmax * p[j] + uniform`, and the label's `of_label + uniform`.
    The entropy's share comes on top."""

    of_softmax: jax.Array
    of_label: jax.Array
    uniform: jax.Array | None

    @classmethod
    def of(cls, saved: Arrays, cotangents: Arrays, size: int) -> "RowCotangents":
        own, total = statistics.probabilities(saved)
        label, level, mean = (
            cotangents.get(name, jnp.zeros_like(total))
            for name in ("log_prob", "logsumexp", "mean_log_prob")
        )
        of_label = label * (saved["others"] / total) + (level - mean) * (own / total)
        return cls(
            level - label - mean, of_label, mean / size if "mean_log_prob" in cotangents else None
        )


def factor_dtype(chunk: Chunk, platform: str) -> DType:
    """What the logits' cotangent is stored in, and the gradients' products multiply."""
    is_narrow = native.runs_gpu_kernels(platform) or "per_logit" in chunk.results
    return chunk.options.product_dtype if is_narrow else chunk.options.wide


def needs_logits(chunk: Chunk, given: Collection[str], platform: str) -> bool:
    """Whether the exponentials alone do not give the cotangent, or do not fit its dtype."""
    if "gain" in chunk.operands and ("mean_log_prob" in given or "d_gain" in chunk.results):
        return True
    if "per_logit" in chunk.results and "mean_log_prob" in given:
        return True
    return "entropy" in given or factor_dtype(chunk, platform) == jnp.float16


def with_clean_weight(
    compute: Callable[[Chunk], Arrays], chunk: Chunk, vocabulary: Vocabulary
) -> Arrays:
    """Gives `compute` the weight rounded, with zeros for padding, and wide enough that a GPU's
    products find aligned rows."""
    operands, results, options, corner = chunk
    width, platform = chunk.extent("n"), vocabulary.shard.platform
    missing = -width % 64 if width % 8 and native.runs_gpu_kernels(platform) else 0
    axes = {"b": options.b_axes.index("n") - 2, "bias": -1, "per_logit": -1}

    def padded(name: str, array: jax.Array) -> jax.Array:
        padding = [(0, 0)] * array.ndim
        padding[axes[name]] = (0, missing)
        array = vocabulary.without_padding(array, axes[name])
        return jnp.pad(array.astype(options.product_dtype) if name == "b" else array, padding)

    along = {name: axes[own] for name in results if (own := name.removeprefix("d_")) in axes}
    found = compute(
        Chunk(
            operands | {name: padded(name, operands[name]) for name in axes if name in operands},
            {
                **results,
                **{name: resized(results[name], at, width + missing) for name, at in along.items()},
            },
            options,
            corner,
        )
    )
    return found | {n: jax.lax.slice_in_dim(found[n], 0, width, axis=at) for n, at in along.items()}


def slope_of_cap(logits: jax.Array, operands: Arrays) -> Any:
    """Of logits that have the tokens' axes, and perhaps one more."""
    if "gain" not in operands:
        return 1
    gain = operands["gain"].reshape(
        operands["gain"].shape + (1,) * (logits.ndim - operands["gain"].ndim)
    )
    return gain * (1 - jnp.square(logits / gain))


def with_label(
    exponentials: jax.Array, entry: jax.Array, chunk: Chunk, vocabulary: Vocabulary
) -> jax.Array:
    shape = exponentials.shape[:-1]
    columns = jnp.broadcast_to(vocabulary.label_columns(chunk.operands), shape)
    at = (*(places(shape, axis) for axis in range(len(shape))), columns)
    return exponentials.at[at].set(
        entry.astype(exponentials.dtype), mode="drop", unique_indices=True
    )


def products(matrix: jax.Array, rows: jax.Array | None, chunk: Chunk) -> Arrays:
    """The gradients, where `scale * (a @ b) + bias` has the cotangent `rows * matrix`; and those
    two themselves, if they are wanted."""
    operands, results, options, _ = chunk
    dtype, wide = matrix.dtype, options.wide
    found: Arrays = {}
    if "per_logit" in results:
        ones = jnp.ones(matrix.shape[:-1], wide)
        found |= {"per_logit": matrix, "per_token": ones if rows is None else ones * rows[..., 0]}
    tokens, weight = (operands[name].astype(dtype) for name in "ab")
    scaled = rows
    if "scale" in operands:
        scaled = operands["scale"][..., None, None] * (1 if rows is None else rows)

    core = f"mn,{options.b_axes}->mk"
    if scaled is None and "d_a" in results:
        found["d_a"] = contract(matrix, weight, core, options, results["d_a"].shape[:-2])
    elif scaled is not None and results.keys() & {"d_a", "d_scale"}:
        back = contract(matrix, weight, core, options)
        found["d_a"] = back * scaled
        found["d_scale"] = (back * (1 if rows is None else rows) * tokens.astype(wide)).sum(
            (-2, -1)
        )
    if "d_bias" in results:
        found["d_bias"] = (matrix.astype(wide) * (1 if rows is None else rows)).sum(
            -2, keepdims=True
        )
    if like := results.get("d_b"):
        unit = None
        if scaled is not None:
            if dtype == jnp.float16:  # The largest row keeps its size, and the sum takes the rest.
                summed = [axis for axis, size in enumerate(like.shape[:-2]) if size == 1]
                unit = jnp.abs(scaled).max((*summed, -2), keepdims=True).clip(1e-37)
            tokens = (tokens.astype(wide) * (scaled if unit is None else scaled / unit)).astype(
                dtype
            )
        rounded_to = dtype if like.dtype == dtype and unit is None else wide
        d_b = contract(
            matrix, tokens, f"mn,mk->{options.b_axes}", options, like.shape[:-2], rounded_to
        )
        found["d_b"] = d_b if unit is None else d_b * unit
    return {
        name: sum_to(found[name], like.shape) for name, like in results.items() if name in found
    }


def with_uniform(found: Arrays, uniform: jax.Array, chunk: Chunk, vocabulary: Vocabulary) -> Arrays:
    """Adds label smoothing's share, which all columns have alike: one product with their sum."""
    options = chunk.options
    axes = {"d_b": options.b_axes.index("n") - 2, "d_bias": -1}
    summed = statistics.column_sum(chunk, vocabulary)

    shares = products(
        jnp.broadcast_to(uniform, (*chunk.leading, chunk.extent("m")))[..., None],
        None,
        Chunk(
            chunk.operands | {"b": summed if options.b_axes == "nk" else summed.swapaxes(-1, -2)},
            {
                name: resized(like, axes.get(name), 1, options.wide)
                for name, like in chunk.results.items()
            },
            options._replace(exact=True),
            chunk.corner,
        ),
    )
    for name in shares.keys() & axes.keys():
        shares[name] = vocabulary.without_padding(
            jnp.broadcast_to(shares[name], found[name].shape), axes[name]
        )
    return found | {name: found[name] + share for name, share in shares.items()}


def from_logits(
    logits: jax.Array, saved: Arrays, cotangents: Arrays, chunk: Chunk, vocabulary: Vocabulary
) -> Arrays:
    """The general way: XLA forms the cotangent from the stored logits."""
    operands, results = chunk.operands, chunk.results
    of_softmax, of_label, uniform = RowCotangents.of(saved, cotangents, vocabulary.size)
    total = statistics.probabilities(saved)[1]
    is_label = places(logits.shape, -1) == vocabulary.label_columns(operands)[..., None]
    logits = jnp.where(is_label, saved["label_logit"][..., None], logits)
    logits = vocabulary.without_padding(logits, -1)
    shifted = logits - saved["level"][..., None]
    softmax = jnp.exp(shifted) / total[..., None]
    d_logits = jnp.where(is_label, of_label[..., None], of_softmax[..., None] * softmax)
    largest = jnp.abs(of_softmax) * (saved["others"] / total) + jnp.abs(of_label)
    if uniform is not None:
        d_logits, largest = d_logits + uniform[..., None], largest + jnp.abs(uniform)
    if "entropy" in cotangents:
        surprise = shifted + (saved["entropy"] - jnp.log(total))[..., None]
        d_logits -= cotangents["entropy"][..., None] * jnp.where(
            softmax == 0, 0, softmax * surprise
        )
        largest += jnp.abs(cotangents["entropy"]) * 2 * saved["entropy"]
    d_logits = vocabulary.without_padding(d_logits, -1)

    found, rows, dtype = {}, None, factor_dtype(chunk, vocabulary.shard.platform)
    if "d_gain" in results:
        found["d_gain"] = sum_to(
            (d_logits * logits).sum((-2, -1)) / operands["gain"], results["d_gain"].shape
        )
    matrix = d_logits * slope_of_cap(logits, operands)
    if dtype == jnp.float16:  # Each row is scaled up to the top of its range.
        rows = (
            largest[..., None]
            * jnp.abs(slope_of_cap(jnp.zeros_like(largest[..., None]), operands))
            / 2**14
        )
        matrix /= rows.clip(1e-37)
    return found | products(matrix.astype(dtype), rows, chunk)
