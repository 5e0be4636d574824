"""The loss against NumPy, on every path of the kernels."""

import hypothesis
import hypothesis.strategies as st
import jax
import numpy as np
import pytest

import jax_ops
from tests.loss.judge import check, exact, problem, saving
from tests.support import (
    BF16,
    F16,
    F32,
    F64,
    FLOATS,
    HAS_GPU_KERNELS,
    assert_near,
    kernels_in,
    normal,
)

WAYS = {"kept": {}, "factored": {"factored": True}, "recomputed": {"reduction": "none"}}
every_way = pytest.mark.parametrize("way", WAYS.values(), ids=WAYS)


@every_way
@pytest.mark.parametrize("dtype", [BF16, F32], ids=str)
def test_each_path(every_path, way, dtype):
    check(*problem((3, 47), 777, 72, dtype), **way)


@every_way
@pytest.mark.parametrize(
    ("dtype", "tied"), [(F16, False), (BF16, True), (BF16, False), (F64, True)], ids=str
)
def test_every_option_in_chunks(small_chunks, way, dtype, tied):
    x, weight, labels = problem((2, 21), 304, 24, dtype)
    rng, labels = np.random.default_rng(1), labels % 299
    labels[0, ::4], x[0, ::8], x[0, 4, 1], weight[:, 299:] = 7, np.nan, np.inf, np.nan
    found = check(
        x,
        weight,
        labels,
        bias=normal(rng, 304, dtype),
        transpose_weight=tied,
        ignore_index=7,
        token_weights=rng.random(21, np.float32),
        label_smoothing=0.1,
        z_loss=0.01,
        scale=0.75,
        temperature=0.5,
        vocab_size=299,
        **way,
    )
    assert not np.asarray(found["x"])[labels == 7].any()


@every_way
@pytest.mark.parametrize("smoothing", [0, 0.2])
@pytest.mark.parametrize("dtype", [BF16, F32], ids=str)
def test_a_soft_cap_and_the_statistics(way, smoothing, dtype):
    x, weight, labels = problem(40, 600, 32, dtype)
    labels[:20] = (x.astype(F64) @ weight.astype(F64)).argmax(-1)[:20]
    labels[30] = -100
    check(
        x,
        weight,
        labels,
        softcap=3.0,
        temperature=0.8,
        label_smoothing=smoothing,
        return_stats=True,
        **way,
    )


@every_way
def test_float32_master_weights(way):
    x, weight, labels = problem(64, 520, 64)
    check(x.astype(BF16), weight, labels, compute_dtype=BF16, **way)


def test_the_default_precision():
    check(*problem(130, 1000, 96), precision=None)


@every_way
@pytest.mark.parametrize("dtype", [BF16, F16], ids=str)
def test_a_confident_model(way, dtype):
    """p is near 0.9998, so p - 1 is lost if p is rounded first."""
    _, weight, labels = problem(32, 512, 64, F64)
    weight /= np.linalg.norm(weight, axis=0)
    x, weight = (16.5 * weight.T[labels]).astype(dtype), weight.astype(dtype)
    assert 1e-4 < jax_ops.reference.linear_cross_entropy(x, weight, labels, reduction="mean") < 1e-3
    shape = labels.shape if "reduction" in way else ()
    check(x, weight, labels, cotangent=np.full(shape, 2.0**10), tolerance=1e-4, **way)


@pytest.mark.parametrize("way", [{}, {"factored": True}, {"low_memory": True}], ids=WAYS)
def test_a_loss_scale_protects_float16_gradients(way):
    x, weight, labels = problem(300, 2000, 16, F16)
    x, weight = x / 1024, weight / 256
    found = check(x, weight, labels, cotangent=np.array(2.0**15), **way)
    assert np.median(np.abs(found["weight"])) / 2**15 < 2**-24  # Unscaled, it would be 0.


@every_way
@pytest.mark.parametrize("dtype", [BF16, F32], ids=str)
def test_labels_far_below_the_largest_logit(way, dtype):
    """The label's logit is then no shift for the exponentials."""
    x, weight, labels = problem(150, 700, 64, dtype)
    x[::3] *= 32
    check(x, weight, labels, tolerance=5e-5, **way)


@every_way
def test_classes_that_a_bias_rules_out(way):
    x, weight, labels = problem(20, 900, 16, BF16)
    bias = np.where(np.arange(900) < 600, -np.inf, 1e4).astype(F32)
    labels = np.where(np.arange(20) % 5, 600 + labels % 300, -100)
    check(x, weight, labels, bias=bias, tolerance=1e-3, **way)


@every_way
@pytest.mark.parametrize("dtype", [BF16, F32], ids=str)
@pytest.mark.parametrize("largest", [1.0, 1e-25])
def test_small_token_weights(way, dtype, largest):
    """A discount takes them through the subnormal numbers to 0. Some labels are far from likely."""
    x, weight, labels = problem(200, 300, 16, dtype)
    x[::3] *= 6
    weights = (largest * 0.55 ** np.arange(200)).astype(F32)
    check(x, weight, labels, token_weights=weights, z_loss=1e-4, **{"reduction": "sum"} | way)


@pytest.mark.parametrize("source", ["bias", "weight"])
def test_label_smoothing_ignores_an_offset_common_to_all_logits(source):
    """Small integers, so that the logits are exact."""
    x, weight, labels = (np.round(a) for a in problem(12, 1001, 8))
    x[:, 0], bias = 1, np.zeros(1001, F32)
    (bias if source == "bias" else weight[0])[:] = -(2.0**22)
    options = {"reduction": "none", "label_smoothing": 0.1, "bias": bias}
    found = jax_ops.linear_cross_entropy(x, weight, labels, precision="highest", **options)
    np.testing.assert_allclose(found, exact(x, weight, labels, **options)[0], rtol=1e-5)


@pytest.mark.parametrize("source", ["bias", "weight"])
def test_label_smoothing_with_a_first_class_that_is_all_but_ruled_out(source):
    x, weight, labels = problem(12, 5000, 8)
    x, bias = np.abs(x), np.zeros(5000, F32)
    (bias if source == "bias" else weight.T)[0] = -3e3
    options = {"reduction": "none", "label_smoothing": 0.1, "bias": bias}
    found = jax_ops.linear_cross_entropy(x, weight, labels | 1, precision="highest", **options)
    np.testing.assert_allclose(found, exact(x, weight, labels | 1, **options)[0], rtol=2e-6)


@every_way
@pytest.mark.parametrize("rise", [28, 50])
def test_a_small_cotangent_and_an_unlikely_label(way, rise):
    x, weight, labels = problem(5, 37, 16)
    bias = np.where(np.arange(37) == 36, rise - 8, 0).astype(F32)
    cotangent = np.full(5 if "reduction" in way else (), 1e-20)
    check(x, weight, labels % 36, bias=bias, cotangent=cotangent, **way)


def test_a_light_token_among_heavy_ones_keeps_its_gradient():
    x, weight, labels = problem(5, 37, 16)
    bias = np.where(np.arange(37) == 36, 45, 0).astype(F32)
    options = {
        "reduction": "sum",
        "bias": bias,
        "token_weights": np.array([1, 1, 1e-20, 1, 1], F32),
    }
    found = check(x, weight, labels % 36, cotangent=np.array(1.0), **options)["x"]
    assert_near(found, exact(x, weight, labels % 36, **options)[2]["x"], 1e-4, axis=1)


def test_a_z_loss_that_cancels_the_softmax():
    x, weight = np.ones((1, 1), F32), np.array([[-2.0, -200.0]], F32)
    check(x, weight, np.array([0]), z_loss=0.25)


@hypothesis.settings(max_examples=8)
@hypothesis.given(
    tokens=st.integers(1, 140),
    classes=st.integers(2, 600),
    width=st.integers(1, 90),
    dtype=st.sampled_from(FLOATS),
    reduction=st.sampled_from(["none", "sum", "mean"]),
    flags=st.tuples(*[st.booleans()] * 5),
)
def test_random_problems(tokens, classes, width, dtype, reduction, flags):
    names = ("transpose_weight", "low_memory", "return_stats", "factored")
    options = dict(zip(names, flags, strict=False)) | {"label_smoothing": 0.1 * flags[4]}
    check(*problem(tokens + 3, classes, width, dtype), reduction=reduction, **options)


@pytest.mark.large
@pytest.mark.skipif(jax.default_backend() == "cpu", reason="takes minutes on a CPU")
@pytest.mark.parametrize(
    "options", [{}, {"factored": True}, {"low_memory": True, "transpose_weight": True}], ids=str
)
def test_a_real_vocabulary(options):
    check(*problem((2, 600), 50257, 768, BF16), **options)


@pytest.mark.parametrize("label_smoothing", [0.0, 0.1])
def test_one_chunk_in_the_room_of_the_float32_gradient(small_chunks, label_smoothing):
    x, weight, labels = problem((48,), 304, 24, BF16)
    options = {"label_smoothing": label_smoothing, "reduction": "mean"}
    check(x, weight, labels, **options)
    step = jax.grad(lambda w: jax_ops.linear_cross_entropy(x, w, labels, **options))
    # Each chunk has one pass, and another that runs only if the first overflowed.
    with saving(factored=False):
        passes = len(kernels_in(jax.jit(step).lower(weight).compile()))
    assert (passes == 2) == (HAS_GPU_KERNELS and not label_smoothing)
