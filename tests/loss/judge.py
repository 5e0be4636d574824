"""The loss and its gradients in NumPy's float64, and a check of one call against them."""

import contextlib
from unittest import mock

import jax
import numpy as np

import jax_ops
from jax_ops._src.loss import arguments, launch, primitives
from tests.support import F32, F64, TOLERANCE, assert_near, normal, run_with, wide


def problem(tokens, classes, width, dtype=F32, seed=0):
    rng = np.random.default_rng(seed)
    x = normal(rng, (*np.atleast_1d(tokens), width), dtype)
    weight = (2 * normal(rng, (width, classes), F64) / width**0.5).astype(dtype)
    return x, weight, rng.integers(0, classes, x.shape[:-1], np.int32)


@contextlib.contextmanager
def saving(*, factored):
    """Decides what a differentiated total saves, in place of the sizes."""
    arguments.cross_entropy.clear_cache()  # JAX caches the derivative with the trace.
    with (
        mock.patch.object(primitives, "_logits_are_smaller", return_value=factored),
        mock.patch.object(launch, "_from_factored", wraps=launch._from_factored) as backward,
    ):
        yield
    arguments.cross_entropy.clear_cache()
    assert backward.called == factored


def exact(x, weight, labels, cotangent=1.0, *, reduction, bias=None, token_weights=1.0, **options):
    """The loss, the statistics, and the gradients of `cotangent * loss`."""
    scale, cap, temperature = (
        options.get(n, d) for n, d in [("scale", 1), ("softcap", None), ("temperature", 1)]
    )
    smoothing, z_loss = options.get("label_smoothing", 0), options.get("z_loss", 0)
    size, counts = (
        options.get("vocab_size") or weight.shape[1],
        labels != options.get("ignore_index", -100),
    )
    dtype = options.get("compute_dtype") or np.float64
    tokens, used = wide(x.astype(dtype)), wide(weight.astype(dtype))[:, :size]
    tokens = np.where(counts[..., None], tokens, np.nan_to_num(tokens, posinf=0, neginf=0))

    before = scale * (tokens @ used) + (0 if bias is None else wide(bias)[:size])
    logits = (before if cap is None else cap * np.tanh(before / cap)) / temperature
    top = logits.max(-1, keepdims=True)
    log_sum = np.log(np.exp(logits - top).sum(-1, keepdims=True))
    log_probs, level = logits - top - log_sum, (top + log_sum)[..., 0]
    softmax, is_label = np.exp(log_probs), labels[..., None] == np.arange(size)
    log_prob = np.where(is_label, log_probs, 0).sum(-1)
    losses = (smoothing - 1) * log_prob + z_loss * level**2
    losses -= smoothing * log_probs.mean(-1) if smoothing else 0
    weights = np.where(counts, wide(token_weights), 0)
    weights = weights / (weights.sum() or 1) if reduction == "mean" else weights

    d_logits = (
        softmax * (1 + 2 * z_loss * level[..., None])
        - (1 - smoothing) * is_label
        - smoothing / size
    )
    d_before = (cotangent * weights)[..., None] * d_logits / temperature
    d_before *= 1 if cap is None else 1 - np.tanh(before / cap) ** 2
    flat, padding = d_before.reshape(-1, size), (0, weight.shape[1] - size)
    gradients = {
        "x": scale * d_before @ used.T,
        "weight": np.pad(scale * tokens.reshape(len(flat), -1).T @ flat, [(0, 0), padding]),
        "bias": np.pad(flat.sum(0), padding),
    }
    entropy = -(softmax * np.where(softmax > 0, log_probs, 0)).sum(-1)
    stats = jax_ops.TokenStats(log_prob, level, entropy, logits.argmax(-1))
    return weights * losses if reduction == "none" else (weights * losses).sum(), stats, gradients


def check(x, weight, labels, *, cotangent=None, tolerance=None, factored=False, **options):
    """`weight` is given as (D, V), and is transposed here if the options say so. `factored` decides
    what a total saves, in place of the sizes."""
    options = {"reduction": "mean", "precision": "highest"} | options
    if cotangent is None:
        shape = labels.shape if options["reduction"] == "none" else ()
        cotangent = np.random.default_rng(9).uniform(0.5, 2, shape)
    loss, stats, gradients = exact(x, weight, labels, cotangent, **options)
    turned = (lambda a: a.T) if options.get("transpose_weight") else (lambda a: a)
    arrays = {"x": x, "weight": turned(weight)}
    arrays |= {"bias": options.pop("bias")} if "bias" in options else {}

    def value(arrays, labels):
        found = jax_ops.linear_cross_entropy(**arrays, labels=labels, **options)
        return found if options.get("return_stats") else (found, None)

    def step(arrays, labels):
        found, pullback, stats = jax.vjp(lambda a: value(a, labels), arrays, has_aux=True)
        return value(arrays, labels), (found, stats), pullback(cotangent.astype(found.dtype))[0]

    with saving(
        factored=factored and options["reduction"] != "none" and not options.get("low_memory")
    ):
        *values, found = run_with(["matmul_reduce"], step, arrays, labels)
    sums = F64 if x.dtype == F64 else F32
    is_tf32 = options["precision"] != "highest" and x.dtype == F32
    near = tolerance or (2e-3 if is_tf32 else TOLERANCE[sums])
    for actual, actual_stats in values:
        assert actual.dtype == sums
        assert_near(actual, loss, near)
        for ours, theirs in zip(actual_stats or (), stats, strict=False):
            assert_near(ours, theirs, near)
    for name, gradient in found.items():
        assert gradient.dtype == arrays[name].dtype
        rounded_to = np.dtype(options.get("compute_dtype") or x.dtype)
        expected = turned(gradients[name]) if name == "weight" else gradients[name]
        assert_near(gradient, expected, 2 * max(near, TOLERANCE[rounded_to]))
    return found
