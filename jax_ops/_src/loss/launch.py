"""One device's share of the loss: which passes it makes, and in what chunks."""

import functools
import math
from collections.abc import Mapping

import jax
import jax.numpy as jnp

from jax_ops._src.core.backward import cotangents_in
from jax_ops._src.core.partitioning import Shard
from jax_ops._src.core.signature import Arrays, Shaped, leading_labels
from jax_ops._src.loss import gradients, reference, statistics
from jax_ops._src.loss.gradients import RowCotangents
from jax_ops._src.loss.reference import FACTORED, SLOPES, LossOptions
from jax_ops._src.loss.statistics import Vocabulary
from jax_ops._src.matmul import chunks
from jax_ops._src.matmul.chunks import Chunk
from jax_ops._src.matmul.launch import corner_of

KEEPING_BYTES = 1 << 30
RECOMPUTING_BYTES = 208 << 20
RECOMPUTING_TOKENS = 16384
# How far the logsumexp may lie above the shift of stored exponentials: about 2^80. A token's factor
# is as much below 1, and where it is saved, it must leave room for a small cotangent too.
_LARGEST_RISE, _LARGEST_SAVED_RISE = 55.0, 30.0


def _whole(
    operands: Arrays, results: Mapping[str, Shaped], options: LossOptions, shard: Shard
) -> tuple[Chunk, Vocabulary]:
    corner = corner_of(operands, options.product, shard)
    whole = Chunk(operands, results, options.product, corner)
    return whole, Vocabulary.of(whole, options.vocab_size or shard.sizes["n"], shard)


def _with_targets(operands: Arrays, options: LossOptions, shard: Shard) -> Arrays:
    """The tokens that pad an uneven shard get the weight 0."""
    operands = reference.with_targets(operands, shard.sizes["n"], options)
    weights = operands["token_weights"]
    labels = (*leading_labels(weights.ndim - 1), "m")
    for axis in range(-options.token_axes, 0):
        weights = shard.without_padding(labels[axis], weights, axis)
    return operands | {"token_weights": weights}


def forward(
    operands: Arrays, results: Mapping[str, Shaped], options: LossOptions, shard: Shard
) -> Arrays:
    operands = _with_targets(operands, options, shard)
    slopes = {f"d_{SLOPES[name]}": like for name, like in results.items() if name in SLOPES}
    if factored := [name for name in FACTORED if name in results]:
        slopes |= _factored_types(operands, options)
    names = [name for name in results if name not in (*SLOPES, *factored, "total")]
    names += options.terms if slopes or "total" in results else ()
    names = list(dict.fromkeys(names))
    whole, vocabulary = _whole(operands, slopes, options, shard)
    if slopes:
        found = _with_slopes(whole, vocabulary, names, options)
        found |= {slope: found[f"d_{name}"] for slope, name in SLOPES.items() if slope in results}
    else:
        parts = statistics.run_kernel(
            whole, vocabulary, {}, fields=statistics.fields_for(names, operands)
        )
        label_logit = statistics.label_logits(whole, vocabulary)
        found = statistics.finish(whole, vocabulary, parts, label_logit, names)
    if "total" in results:  # The frame sums it over the shards of the vocabulary too.
        total = reference.total_of(found, operands["token_weights"], options)
        found["total"] = jnp.where(vocabulary.first == 0, total, 0)
    return {name: jnp.broadcast_to(found[name], like.shape) for name, like in results.items()}


def _factored_types(operands: Arrays, options: LossOptions) -> dict[str, Shaped]:
    product = options.product
    whole = Chunk(operands, {}, product, {})
    tokens = (*whole.leading, whole.extent("m"))
    return {
        "per_logit": jax.ShapeDtypeStruct((*tokens, whole.extent("n")), product.product_dtype),
        "per_token": jax.ShapeDtypeStruct(tokens, product.wide),
    }


def _cotangents_of_total(found: Arrays, weights: jax.Array, options: LossOptions) -> Arrays:
    terms = {name: found[name] for name in options.terms}
    return jax.grad(lambda terms: reference.token_losses(terms, weights, options).sum())(terms)


def _beside_a_weight() -> int:
    """The bytes for a chunk that leaves room for a copy of the weight."""
    return KEEPING_BYTES * 13 // 16


def _fits_as_one(whole: Chunk, size: int, budget: int) -> bool:
    """One chunk needs no float32 sum of the weight's gradient, and may have its room."""
    gradient = whole.results.get("d_b")
    return (
        gradient is not None and budget < size <= 4 * math.prod(gradient.shape) + _beside_a_weight()
    )


def _with_slopes(
    whole: Chunk, vocabulary: Vocabulary, names: list[str], options: LossOptions
) -> Arrays:
    """The statistics and the total's gradients in three products, a chunk of tokens at a time."""
    product, platform = options.product, vocabulary.shard.platform
    keeps_logits = gradients.needs_logits(whole, options.terms, platform)
    dtype = gradients.factor_dtype(whole, platform)
    # bfloat16 has float32's range, so no cotangent needs the gradient to be kept wider. But label
    # smoothing's share comes later, and nearly cancels it for rare tokens.
    may_round_early = (
        dtype == whole.operands["b"].dtype == jnp.bfloat16 and not options.label_smoothing
    )

    def compute(chunk: Chunk) -> Arrays:
        tokens, weights = reference.without_garbage(chunk.operands), chunk.operands["token_weights"]
        chunk = chunk._replace(operands=chunk.operands | {"a": tokens})
        label_logit = statistics.label_logits(chunk, vocabulary)
        # The exponentials need a shift before their sum is known, and the label's logit is near.
        guess = jnp.nan_to_num(label_logit)
        parts = statistics.run_kernel(
            chunk,
            vocabulary,
            {} if keeps_logits else {"exponential": -guess},
            fields=statistics.fields_for(names, chunk.operands),
            product=product.wide if keeps_logits else dtype,
        )
        stored = parts.pop("product")
        found = statistics.finish(chunk, vocabulary, parts, label_logit, names)
        if not keeps_logits:
            return found | _from_kept(stored, guess, found, options, chunk, vocabulary)
        cotangents = _cotangents_of_total(found, weights, options)
        return found | gradients.from_logits(stored, found, cotangents, chunk, vocabulary)

    def in_chunks(whole: Chunk) -> Arrays:
        column_bytes = dtype.itemsize + keeps_logits * product.wide.itemsize
        token_bytes = max(
            whole.extent("n") * column_bytes, 4 * whole.extent("k") * product.wide.itemsize
        )
        # XLA puts a chunk that fits in the buffer of the weight's gradient.
        shape, budget = (*whole.leading, whole.extent("m")), _beside_a_weight()
        # Two chunks make no loop, and XLA would hold both at once.
        if math.prod(shape) * token_bytes > 2 * KEEPING_BYTES:
            budget = min(max(whole.operands["b"].nbytes, budget), KEEPING_BYTES)
        per_token = {
            name: jax.ShapeDtypeStruct(shape, jnp.int32 if name == "argmax" else product.wide)
            for name in names
        }
        types = {**whole.results, **per_token}
        if may_round_early and _fits_as_one(whole, math.prod(shape) * token_bytes, budget):
            types["d_b"] = jax.ShapeDtypeStruct(types["d_b"].shape, dtype)
            budget = math.prod(shape) * token_bytes
        choose = functools.partial(
            chunks.best_cut, sides="m", element_bytes=token_bytes, budget=budget
        )
        found = chunks.over_cuts(compute, whole._replace(results=types), choose, {})
        found |= {name: found[name].astype(like.dtype) for name, like in whole.results.items()}
        if keeps_logits or not options.label_smoothing:
            return found
        uniform = whole.operands["token_weights"] * (-options.label_smoothing / vocabulary.size)
        tame = whole._replace(
            operands=whole.operands | {"a": reference.without_garbage(whole.operands)}
        )
        return gradients.with_uniform(found, uniform, tame, vocabulary)

    return gradients.with_clean_weight(in_chunks, whole, vocabulary)


def _from_kept(
    exponentials: jax.Array,
    guess: jax.Array,
    found: Arrays,
    options: LossOptions,
    chunk: Chunk,
    vocabulary: Vocabulary,
) -> Arrays:
    total, weights = statistics.probabilities(found)[1], chunk.operands["token_weights"]
    limit = _LARGEST_SAVED_RISE if "per_logit" in chunk.results else _LARGEST_RISE
    # The factor also takes the token's weight, so a very small one leaves less room.
    room = limit + jnp.log(jnp.where(weights == 0, 1, jnp.abs(weights) * 2**20).clip(max=1))
    overflows = found["logsumexp"] - guess > room
    base = jnp.where(overflows, found["level"], guess)
    exponentials = statistics.run_kernel(
        chunk,
        vocabulary,
        {"exponential": -base},
        product=exponentials.dtype,
        again=(overflows.any(), exponentials),
    )["product"]

    # The weights come last, since the ratios below would underflow with a small one in them.
    cotangents = _cotangents_of_total(found, (weights != 0).astype(weights.dtype), options)
    of_softmax, of_label, _ = RowCotangents.of(found, cotangents, vocabulary.size)
    # With a z-loss the softmax's share can be 0 where the label's is not.
    of_softmax = jnp.where(
        jnp.abs(of_softmax) < jnp.abs(of_label) / 2**30, of_label / 2**30, of_softmax
    )
    unit = jnp.exp(base - found["level"]) / total
    gain = gradients.slope_of_cap(jnp.zeros_like(unit), chunk.operands)
    slope = gradients.slope_of_cap(found["label_logit"], chunk.operands) / gain
    entry = jnp.where(of_softmax == 0, 0, of_label / of_softmax * slope / unit)
    matrix = gradients.with_label(exponentials, entry, chunk, vocabulary)
    return gradients.products(matrix, (of_softmax * unit * gain * weights)[..., None], chunk)


def backward(
    operands: Arrays, results: Mapping[str, Shaped], options: LossOptions, shard: Shard
) -> Arrays:
    operands = _with_targets(operands, options, shard)
    if "per_logit" in operands:
        return _from_factored(operands, results, options, shard)
    return _by_recomputing(operands, results, options, shard)


def _from_factored(
    operands: Arrays, results: Mapping[str, Shaped], options: LossOptions, shard: Shard
) -> Arrays:
    def compute(chunk: Chunk) -> Arrays:
        matrix = chunk.operands["per_logit"].astype(gradients.factor_dtype(chunk, shard.platform))
        return gradients.products(
            matrix, (operands["per_token"] * operands["d_total"])[..., None], chunk
        )

    tame = operands | {"a": reference.without_garbage(operands)}
    return gradients.with_clean_weight(compute, *_whole(tame, results, options, shard))


def _by_recomputing(
    operands: Arrays, results: Mapping[str, Shaped], options: LossOptions, shard: Shard
) -> Arrays:
    """Chunks of the vocabulary finish their own part of the weight's gradient, which so needs no
    float32 copy."""
    product, given = options.product, cotangents_in(operands)
    # Tokens that get no cotangent must give none, even if they are NaN.
    is_idle = functools.reduce(jnp.logical_and, (cotangent == 0 for cotangent in given.values()))
    calm = {"level": jnp.inf, "others": 1, "label_logit": 0, "entropy": 0}
    operands = operands | {
        n: jnp.where(is_idle, v, operands[n]) for n, v in calm.items() if n in operands
    }
    if is_idle.shape == operands["a"].shape[:-1]:
        operands["a"] = jnp.where(is_idle[..., None], 0, operands["a"])
    else:  # A batch shares them, and its members may differ in what they leave idle.
        operands["a"] = reference.without_garbage(operands)
    whole, vocabulary = _whole(operands, results, options, shard)
    keeps_logits = gradients.needs_logits(whole, given, shard.platform)
    dtype = gradients.factor_dtype(whole, shard.platform)

    def compute(chunk: Chunk) -> Arrays:
        columns = Vocabulary.of(chunk, vocabulary.size, shard)
        recompute = functools.partial(_recomputed, vocabulary=columns, keeps_logits=keeps_logits)
        return gradients.with_clean_weight(recompute, chunk, columns)

    element_bytes = dtype.itemsize + keeps_logits * product.wide.itemsize
    tokens = min(whole.operands["level"].size, RECOMPUTING_TOKENS)
    is_one_pass = tokens == whole.operands["level"].size and dtype == operands["b"].dtype
    weight_bytes = whole.extent("k") * (
        dtype.itemsize + (dtype if is_one_pass else product.wide).itemsize
    )
    width = chunks.even_length(
        whole.extent("n"), RECOMPUTING_BYTES // (tokens * element_bytes + weight_bytes)
    )

    def choose(chunk: Chunk) -> chunks.Cut:
        if chunk.extent("n") > width:
            return "n", width
        return chunks.best_cut(chunk, "m", 1, RECOMPUTING_TOKENS)

    return chunks.over_cuts(compute, whole, choose, {})


def _recomputed(chunk: Chunk, vocabulary: Vocabulary, keeps_logits: bool) -> Arrays:
    saved, options = chunk.operands, chunk.options
    cotangents = cotangents_in(saved)
    if keeps_logits:
        logits = statistics.run_kernel(chunk, vocabulary, {}, product=options.wide)["product"]
        return gradients.from_logits(logits, saved, cotangents, chunk, vocabulary)
    of_softmax, of_label, uniform = RowCotangents.of(saved, cotangents, vocabulary.size)
    gain = gradients.slope_of_cap(jnp.zeros_like(of_label), saved)
    steps = {
        "exponential": -saved["level"],
        "factor": of_softmax * gain / statistics.probabilities(saved)[1],
    }
    dtype = gradients.factor_dtype(chunk, vocabulary.shard.platform)
    matrix = statistics.run_kernel(chunk, vocabulary, steps, product=dtype)["product"]
    entry = of_label * gradients.slope_of_cap(saved["label_logit"], saved)
    matrix = gradients.with_label(matrix, entry, chunk, vocabulary)
    if uniform is None:
        return gradients.products(matrix, None, chunk)
    wide = {n: jax.ShapeDtypeStruct(like.shape, options.wide) for n, like in chunk.results.items()}
    found = gradients.products(matrix, None, chunk._replace(results=wide))
    return gradients.with_uniform(found, uniform, chunk, vocabulary)
