"""The loss's labels, derivatives, memory, sharding and errors."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import PartitionSpec as P

import jax_ops
from jax_ops import linear_cross_entropy
from tests.contract.operations import gradient
from tests.contract.test_sharding import AUTO, every_mesh, make_mesh, place
from tests.loss.judge import problem, saving
from tests.support import BF16, F64, assert_same, compile_with, kernels_in, normal

both = pytest.mark.parametrize(
    "loss", [linear_cross_entropy, jax_ops.reference.linear_cross_entropy], ids=["ours", "plain"]
)


@both
def test_against_optax(loss):
    x, weight, labels = problem((2, 9), 50, 8, F64)

    def theirs(x, weight):
        targets = optax.smooth_labels(jax.nn.one_hot(labels, 50, dtype=F64), 0.1)
        plain = optax.softmax_cross_entropy_with_integer_labels(x @ weight, labels)
        return plain, optax.softmax_cross_entropy(x @ weight, targets).mean()

    def ours(x, weight):
        smoothed = loss(x, weight, labels, reduction="mean", label_smoothing=0.1)
        return loss(x, weight, labels, reduction="none"), smoothed

    assert_same(
        *(jax.jit(lambda *a, f=f: (f(*a), gradient(f)(*a)))(x, weight) for f in (ours, theirs))
    )


@pytest.mark.parametrize(("reduction", "width"), [("mean", 6), ("mean", 60), ("none", 6)])
@pytest.mark.parametrize("softcap", [None, 2.0])
def test_every_gradient_and_every_statistic(small_chunks, reduction, width, softcap):
    """With more width than tokens, a total saves the logits' gradient."""
    x, weight, labels = problem((2, 20), 90, width, F64)
    labels[0, :3] = -100
    rng = np.random.default_rng(1)
    point = x, weight, normal(rng, 90, F64), rng.random((2, 20)), 0.7, 1.3, softcap or 0.0

    def of(loss):
        def call(x, weight, bias, token_weights, scale, temperature, cap):
            return loss(
                x,
                weight,
                labels,
                reduction=reduction,
                bias=bias,
                token_weights=token_weights,
                scale=scale,
                temperature=temperature,
                softcap=softcap and cap,
                label_smoothing=0.1,
                z_loss=0.1,
                return_stats=True,
            )

        return jax.jit(gradient(call))(*point)

    assert_same(of(linear_cross_entropy), of(jax_ops.reference.linear_cross_entropy))


@both
@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_tokens_that_do_not_count_add_exactly_nothing(loss, reduction):
    x, weight, _ = problem(4, 10, 8)
    x[:2], x[2] = np.nan, 3e38

    def value(x, weight):
        labels, weights = np.array([-100, 99, -100, -100]), np.array([np.nan, 0, 1, 1])
        return loss(x, weight, labels, reduction=reduction, token_weights=weights).sum()

    for result in jax.tree.leaves(jax.jit(jax.value_and_grad(value, (0, 1)))(x, weight)):
        assert not np.asarray(result).any()


@both
@pytest.mark.parametrize(
    "label",
    [np.int32(-1), np.int32(9), np.uint8(156), np.int64(2**32 + 1), np.uint32(2**32 - 100)],
    ids=repr,
)
def test_a_label_outside_the_vocabulary_gives_nan(loss, label):
    x, weight, _ = problem(2, 10, 8)
    labels = np.array([1, label], label.dtype)
    losses, stats = loss(x, weight, labels, reduction="none", vocab_size=9, return_stats=True)
    assert np.isnan(losses).tolist() == np.isnan(stats.log_prob).tolist() == [False, True]
    assert np.isnan(loss(x, weight, labels, reduction="mean", vocab_size=9))


def test_ignored_labels_raise_no_alarm_from_the_nan_debugger():
    x, weight, _ = problem(3, 10, 8)
    options = {"reduction": "mean", "return_stats": True, "token_weights": np.array([1, 1, 0])}
    with jax.debug_nans(True), jax.disable_jit():
        loss, _ = linear_cross_entropy(x, weight, np.array([1, -100, 2]), **options)
    assert np.isfinite(loss)


def test_narrow_labels_and_boolean_weights():
    x, weight, labels = problem(6, 300, 8)
    labels, mask = labels % 100, np.arange(6) % 2 == 0
    expected = linear_cross_entropy(x, weight, np.where(mask, labels, -100), reduction="mean")
    found = linear_cross_entropy(
        x, weight, labels.astype(np.int8), reduction="Mean", token_weights=mask
    )
    assert_same(found, expected, 1e-6)


def test_equal_logits_give_the_first_index():
    _, stats = linear_cross_entropy(
        np.ones((3, 2)), np.zeros((2, 5)), np.arange(3), reduction="sum", return_stats=True
    )
    assert stats.argmax.tolist() == [0, 0, 0]


def _step(tokens, classes, width, batch=(), **options):
    def loss(x, weight, labels):
        def one(x, labels):
            return linear_cross_entropy(x, weight, labels, **{"reduction": "mean"} | options).sum()

        return (jax.vmap(one) if batch else one)(x, labels).sum()

    shapes = [
        ((*batch, tokens, width), "float32"),
        ((width, classes), "float32"),
        ((*batch, tokens), "int32"),
    ]
    return compile_with(
        ["matmul_reduce"],
        jax.value_and_grad(loss, (0, 1)),
        *(jax.ShapeDtypeStruct(*s) for s in shapes),
    )


@pytest.mark.host
def test_memory_does_not_grow_with_the_logits():
    x_bytes, weight_bytes = 4 * 163840 * 768, 4 * 50304 * 768
    kept, recomputed = (
        _step(163840, 50304, 768, low_memory=low).memory_analysis().temp_size_in_bytes
        for low in (False, True)
    )
    assert kept < x_bytes + 2 * weight_bytes + 2**30
    assert recomputed < 2 * x_bytes + 2**28


@pytest.mark.host
def test_a_batch_that_shares_the_weight_shares_its_gradient():
    assert _step(4, 8192, 512, batch=(64,)).memory_analysis().temp_size_in_bytes < 4 * (
        4 * 8192 * 512
    )


@pytest.mark.parametrize("tokens", [16, 2])
def test_a_scalar_loss_takes_three_products(tokens):
    """The kernel's second call runs only if the first one's exponentials overflowed."""
    x, weight, labels = problem(tokens, 40, 8, BF16)

    def step(x, weight):
        return jax.value_and_grad(linear_cross_entropy, (0, 1))(x, weight, labels, reduction="mean")

    text = jax.jit(step).lower(x.astype("float32"), weight.astype("float32")).as_text()
    assert text.count("stablehlo.dot_general") == 2
    assert [" gate" in names for names in re.findall(r'operands = "([^"]*)"', text)] == [
        False,
        True,
    ]
    value = compile_with(
        ["matmul_reduce"], lambda *a: linear_cross_entropy(*a, reduction="sum"), x, weight, labels
    )
    assert len(kernels_in(value)) == 1


@every_mesh
@pytest.mark.parametrize(
    "options",
    [{"reduction": "mean"}, {"reduction": "sum"}, {"reduction": "none", "softcap": 4.0}],
    ids=["kept", "factored", "recomputed"],
)
def test_with_the_vocabulary_sharded_the_weight_stays(small_chunks, kinds, options):
    mesh, (x, weight, labels) = make_mesh(kinds), problem((4, 18), 202, 6, F64)
    point, labels = (x, weight, weight[0]), labels % 197

    def step(loss):
        def call(x, weight, bias):
            return loss(
                x,
                weight,
                labels,
                bias=bias,
                vocab_size=197,
                label_smoothing=0.1,
                return_stats=True,
                **options,
            )

        return jax.jit(lambda *a: (call(*a), gradient(lambda *a: call(*a)[0])(*a)))

    with jax.set_mesh(mesh), saving(factored=options["reduction"] == "sum"):
        placed = place(point, mesh, [P("a"), P(None, "b"), P("b")])
        compiled = step(linear_cross_entropy).lower(*placed).compile()
    text = compiled.as_text()
    assert kernels_in(compiled)
    assert not re.search(r"\[(1,)*(6,202|202,6|4,18,6)\].* all-gather", text)
    assert len(re.findall(r"\[(?:1,)*(?:6,101|101,6)\][^=\n]* all-reduce(?:-start)?\(", text)) == 1
    assert_same(compiled(*placed), step(jax_ops.reference.linear_cross_entropy)(*point))


@pytest.mark.parametrize("tokens", [(5,), (5, 3), (3, 5)], ids=str)
def test_tokens_that_the_devices_do_not_divide(tokens):
    """What pads the shards must not count, though the call has no weights to make 0."""
    x, weight, labels = problem(tokens, 13, 8, F64)

    def step(loss):
        def call(x, weight):
            x = jax.lax.with_sharding_constraint(x, P(*"ab"[: len(tokens)]))
            return loss(x, weight, labels, reduction="sum")

        return jax.jit(jax.value_and_grad(call, (0, 1)))(x, weight)

    with jax.set_mesh(make_mesh((AUTO, AUTO))):
        assert_same(step(linear_cross_entropy), step(jax_ops.reference.linear_cross_entropy))


def test_a_vocabulary_that_the_devices_do_not_divide():
    x, weight, labels = problem(6, 13, 4, F64)

    def step(loss):
        def call(x, weight):
            weight = jax.lax.with_sharding_constraint(weight, P(None, ("a", "b")))
            return loss(x, weight, labels, reduction="mean", label_smoothing=0.1)

        return jax.jit(jax.value_and_grad(call, (0, 1)))(x, weight)

    with jax.set_mesh(make_mesh((AUTO, AUTO))):
        assert_same(step(linear_cross_entropy), step(jax_ops.reference.linear_cross_entropy))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"labels": np.zeros(3)}, "labels has dtype float64; pass the integer"),
        ({"labels": np.zeros(4, int)}, r"pass labels of shape \(3,\)"),
        ({"weight": np.zeros((5, 2))}, "transpose_weight=True"),
        ({"bias": np.zeros(2)}, r"pass a bias of shape \(5,\)"),
        ({"token_weights": np.zeros(2)}, "token_weights has shape"),
        ({"reduction": "average"}, "'none', 'sum', 'mean'"),
        ({"vocab_size": 6}, "pass from 1 to 5"),
        ({"label_smoothing": 1.5}, "at most 1"),
        ({"temperature": 0}, "above 0"),
        ({"compute_dtype": "int8"}, "compute_dtype is int8"),
    ],
)
def test_errors(change, message):
    given = dict(zip(["x", "weight", "labels"], problem(3, 5, 2), strict=True), reduction="mean")
    with pytest.raises((TypeError, ValueError), match=message):
        linear_cross_entropy(**given | change)
    assert jnp.isfinite(linear_cross_entropy(**given))


def test_equal_columns_never_favour_the_label():
    x, _, labels = problem(200, 49, 256)
    weight = np.full((256, 50), 0.01, np.float32)
    _, stats = linear_cross_entropy(x, weight, labels + 1, reduction="mean", return_stats=True)
    assert not stats.argmax.any()


def test_subnormal_weights_in_float16():
    x, weight, labels = problem(20, 50, 64)
    x, weight = 500 * x, weight / 8000
    found = linear_cross_entropy(x, weight, labels, reduction="none", compute_dtype="float16")
    rounded = (array.astype("float16") for array in (x, weight))
    assert_same(found, linear_cross_entropy(*rounded, labels, reduction="none"), 1e-5)


def test_a_learned_temperature_with_a_class_ruled_out():
    x, weight, labels = problem(6, 9, 4, F64)

    def slope(least):
        bias = np.where(np.arange(9) == 8, least, 0)
        return jax.grad(
            lambda t: linear_cross_entropy(
                x, weight, labels % 8, bias=bias, temperature=t, reduction="mean"
            )
        )(0.7)

    assert_same(slope(-np.inf), slope(-1e4))


@pytest.mark.parametrize("order", [(0, 1), (1, 0)], ids=["x first", "weight first"])
def test_a_mixed_second_derivative_that_saves_both_forms(order):
    """The gradient of x alone is smaller than the logits, and that of the weight larger."""
    x, weight, labels = problem(3, 20, 8, F64)

    def mixed(loss):
        def penalized(x, weight):
            call = functools.partial(loss, reduction="sum", label_smoothing=0.1)
            value, slope = jax.value_and_grad(call, order[0])(x, weight, labels)
            return value + jnp.sin(slope).sum()

        return jax.jit(jax.grad(penalized, order[1]))(x, weight)

    assert_same(mixed(linear_cross_entropy), mixed(jax_ops.reference.linear_cross_entropy))
