"""The fused GPT-2 against the plain one, and against `transformers`."""

import dataclasses

import jax
import numpy as np
import optax
import pytest

from jax_ops.models import gpt2
from tests.support import assert_same, compile_with

KERNELS = ["norm", "norm_backward", "matmul_reduce", "pairs"]
TINY = gpt2.Config(vocab_size=101, positions=16, width=32, layers=2, heads=2)
TOKENS = np.random.default_rng(0).integers(0, TINY.vocab_size, (3, 16))
PARAGRAPH = (
    "The river had been rising since morning, and by noon the ferry no longer ran. People who "
    "lived on the far bank stood about on the landing with their baskets, telling each other "
    "that it had been worse in other years. Toward evening the rain stopped, and someone went "
    "to look for the ferryman."
)
# GPT2LMHeadModel.from_pretrained(name)(ids, labels=ids).loss, in float32 with transformers 5.17.0.
LOSS_IN_TRANSFORMERS = {"distilbert/distilgpt2": 4.000991, "openai-community/gpt2": 3.562918}


def plain(config):
    return dataclasses.replace(config, fused=False)


def curve(parameters, tokens, config, steps, rate):
    optimizer = optax.adam(rate)

    def step(parameters, state):
        loss, gradients = jax.value_and_grad(gpt2.loss)(parameters, tokens, config)
        updates, state = optimizer.update(gradients, state)
        return optax.apply_updates(parameters, updates), state, loss

    state, losses = jax.jit(optimizer.init)(parameters), []
    compiled = compile_with(KERNELS if config.fused else [], step, parameters, state)
    for _ in range(steps):
        parameters, state, loss = compiled(parameters, state)
        losses.append(float(loss))
    return np.array(losses)


@pytest.fixture(scope="module")
def parameters():
    return jax.jit(gpt2.initialize)(jax.random.key(0, impl="rbg"), TINY)


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 2e-3), ("bfloat16", 2e-2)])
def test_training_follows_the_plain_model(parameters, dtype, tolerance):
    config = dataclasses.replace(TINY, dtype=dtype)
    found, expected = (curve(parameters, TOKENS, c, 10, 1e-2) for c in (config, plain(config)))
    np.testing.assert_allclose(found, expected, rtol=tolerance)
    assert found[-1] < 0.7 * found[0]


def test_padding_takes_no_part(parameters):
    loss = jax.jit(gpt2.loss)
    expected = loss(parameters, TOKENS[:, :9], plain(TINY))
    labels = np.where(np.arange(16)[None] < 9, TOKENS, -100)
    for config in (TINY, plain(TINY)):
        padded = gpt2.pad_vocabulary(parameters, 128)
        for tokens in (TOKENS, labels):
            np.testing.assert_allclose(loss(padded, tokens, config, labels), expected, rtol=1e-4)
        for column, unknown in [(0, -1), (0, 110), (15, -1), (15, 110)]:
            tokens = np.where(np.arange(16)[None] == column, unknown, TOKENS)
            assert np.isnan(loss(padded, tokens, config, tokens))


def test_an_explicit_mesh(parameters):
    mesh = jax.make_mesh((2, 2), ("data", "vocabulary"), devices=jax.devices("cpu")[:4])
    padded, step = gpt2.pad_vocabulary(parameters, 128), jax.jit(jax.value_and_grad(gpt2.loss))
    specs = dict.fromkeys(padded, jax.P()) | {"wte.weight": jax.P("vocabulary")}, jax.P("data")
    placed = jax.device_put(
        (padded, TOKENS[:2]), jax.tree.map(lambda s: jax.NamedSharding(mesh, s), specs)
    )
    assert_same(step(*placed, TINY), step(padded, TOKENS[:2], TINY), 5e-3)


def test_labels_that_are_not_integers_are_refused(parameters):
    with pytest.raises(TypeError, match="pass integers"):
        gpt2.loss(parameters, TOKENS, TINY, TOKENS > 3)


@pytest.mark.parametrize("shape", [(16,), (2, 17), (2, 0)])
def test_tokens_of_a_wrong_shape_are_refused(parameters, shape):
    with pytest.raises(ValueError, match="length from 1 to 16"):
        gpt2.loss(parameters, np.zeros(shape, int), TINY)


@pytest.mark.parametrize("has_x64", [False, True])
@pytest.mark.parametrize(
    "form", [np.array, np.uint64, np.ndarray.tolist], ids=["int", "uint", "list"]
)
def test_a_token_that_int32_would_wrap_gives_nan(parameters, has_x64, form):
    with jax.enable_x64(has_x64):
        assert np.isnan(gpt2.loss(parameters, form(np.array([[2**32 + 1, 1]])), TINY))


def test_no_false_alarm_from_the_nan_debugger(parameters):
    labels = np.array([[1, 2, -100]])
    with jax.debug_nans(True), jax.disable_jit():
        assert np.isfinite(gpt2.loss(parameters, labels, TINY, labels))


@pytest.mark.downloads
@pytest.mark.large
@pytest.mark.parametrize("name", LOSS_IN_TRANSFORMERS)
def test_a_pretrained_model_has_the_loss_that_transformers_gives(name):
    (parameters, config), tokens = gpt2.load(name), [gpt2.tokenizer(name).encode(PARAGRAPH).ids]
    for own in (config, plain(config)):
        with jax.default_matmul_precision("highest"):
            found = jax.jit(gpt2.loss)(parameters, np.array(tokens), own)
        assert found == pytest.approx(LOSS_IN_TRANSFORMERS[name], abs=1e-4)


@pytest.mark.downloads
@pytest.mark.large
def test_fine_tuning_follows_the_plain_model():
    name = "distilbert/distilgpt2"
    parameters, config = gpt2.load(name)
    tokens = np.array([gpt2.tokenizer(name).encode(PARAGRAPH).ids])
    found, expected = (curve(parameters, tokens, c, 4, 1e-4) for c in (config, plain(config)))
    np.testing.assert_allclose(found, expected, rtol=5e-3)
    assert found[-1] < 0.7 * found[0]
