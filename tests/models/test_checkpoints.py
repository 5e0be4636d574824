"""Folders as `transformers` saves them, and as they come to be damaged."""

import dataclasses
import json

import jax.numpy as jnp
import numpy as np
import pytest
from safetensors.numpy import save_file

from jax_ops.models import gpt2
from jax_ops.models.gpt2.model import shapes_of
from tests.support import assert_same, normal

pytestmark = pytest.mark.host
CONFIG = gpt2.Config(vocab_size=11, positions=4, width=8, layers=2, heads=2)
SETTINGS = {"vocab_size": 11, "n_positions": 4, "n_embd": 8, "n_layer": 2, "n_head": 2}
POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 1\n"


def parameters_of(config, dtype="float32"):
    rng = np.random.default_rng(0)
    return {name: normal(rng, shape, dtype) for name, shape in shapes_of(config).items()}


PARAMETERS = parameters_of(CONFIG)
TABLE = PARAMETERS["wte.weight"]


def named(parameters):
    return {f"transformer.{name}": array for name, array in parameters.items()}


def save(folder, tensors=None, settings=SETTINGS):
    (folder / "config.json").write_text(json.dumps(settings))
    save_file(tensors or named(PARAMETERS), folder / "model.safetensors")
    return folder


def assert_loads(folder, parameters=PARAMETERS, config=CONFIG):
    loaded, found = gpt2.load(folder)
    assert found == config
    assert_same(loaded, parameters, 0)


def test_the_ways_to_save_a_tied_table(tmp_path):
    others = {name: array for name, array in PARAMETERS.items() if name != "wte.weight"}
    masks = {"h.0.attn.bias": np.ones((1, 1, 4, 4), bool)}
    for tensors in (named(PARAMETERS), PARAMETERS | masks):
        assert_loads(str(save(tmp_path, tensors)))
    for tensors in (named(PARAMETERS), named(others)):
        assert_loads(save(tmp_path, tensors | {"lm_head.weight": TABLE}))
    with pytest.raises(ValueError, match=r"two different values for wte\.weight.*lm_head"):
        gpt2.load(save(tmp_path, named(PARAMETERS) | {"lm_head.weight": TABLE + 1}))


def test_the_other_names_of_the_sizes(tmp_path):
    settings = {"vocab_size": 11, "max_position_embeddings": 4, "hidden_size": 8.0}
    settings |= {"num_hidden_layers": 2, "num_attention_heads": 2, "n_inner": None}
    assert_loads(save(tmp_path, settings=settings))


def test_an_inner_width_in_bfloat16(tmp_path):
    config = dataclasses.replace(CONFIG, inner_width=12)
    parameters = parameters_of(config, jnp.bfloat16)
    assert_loads(save(tmp_path, named(parameters), SETTINGS | {"n_inner": 12}), parameters, config)
    assert np.isfinite(gpt2.loss(parameters, [[1, 2]], config))


@pytest.mark.parametrize("dtype", ["int8", "float8_e4m3fn"])
def test_a_quantized_model_is_refused(tmp_path, dtype):
    tensors = PARAMETERS | {"wte.weight": TABLE.astype(jnp.dtype(dtype))}
    with pytest.raises(ValueError, match=r"model\.safetensors has wte\.weight in [IF]8"):
        gpt2.load(save(tmp_path, tensors))


def test_shards(tmp_path):
    (save(tmp_path) / "model.safetensors").unlink()
    tensors = named(PARAMETERS)
    files = {name: f"model-{i % 2 + 1}-of-2.safetensors" for i, name in enumerate(tensors)}
    for file in {*files.values()}:
        save_file({n: tensors[n] for n in tensors if files[n] == file}, tmp_path / file)
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    assert_loads(tmp_path)
    (tmp_path / "model-2-of-2.safetensors").unlink()
    with pytest.raises(FileNotFoundError, match="has no model-2-of-2"):
        gpt2.load(tmp_path)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"activation_function": "relu"}, "activation_function = 'relu'"),
        ({"n_head": None}, "n_head = None; pass a whole number"),
        ({"n_head": "2"}, "n_head = '2'"),
        ({"n_head": 2.5}, r"n_head = 2\.5"),
        ({"n_head": True}, "n_head = True"),
        ({"n_head": 0}, "n_head = 0"),
        ({"n_head": float("nan")}, "n_head = nan"),
        ({"n_head": ...}, "no n_head or num_attention_heads"),
        ({"num_attention_heads": 4}, "two names of one size"),
        ({"layer_norm_epsilon": "1e-5"}, "layer_norm_epsilon = '1e-5'"),
        ({"n_head": 3}, "3 heads; pass a divisor of 8"),
        ({"n_layer": 3}, r"the parameters have h\.2"),
        ({"n_layer": 1}, r"the parameters have h\.1"),
        ({"n_embd": 4}, r"the parameters have h\.0"),
    ],
)
def test_a_config_that_cannot_be_taken(tmp_path, changes, message):
    settings = {name: value for name, value in (SETTINGS | changes).items() if value is not ...}
    with pytest.raises(ValueError, match=rf"config\.json.*{message}"):
        gpt2.load(save(tmp_path, settings=settings))


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("config.json", "{'n_head': 2}", "is not valid JSON"),
        ("config.json", "[]", "is not a JSON object"),
        ("model.safetensors", POINTER, "is a Git LFS pointer"),
        ("model.safetensors", "cut short", "is not a whole safetensors file"),
        ("tokenizer.json", POINTER, "is a Git LFS pointer"),
        ("tokenizer.json", "{}", "is not a tokenizer"),
    ],
)
def test_a_damaged_file(tmp_path, name, text, message):
    (save(tmp_path) / name).write_text(text)
    with pytest.raises(ValueError, match=f"{name} {message}"):
        (gpt2.tokenizer if "tokenizer" in name else gpt2.load)(tmp_path)


def test_missing_files(tmp_path):
    (save(tmp_path) / "model.safetensors").rename(tmp_path / "pytorch_model.bin")
    with pytest.raises(FileNotFoundError, match=r"only pytorch_model\.bin.*save_pretrained"):
        gpt2.load(tmp_path)
    with pytest.raises(ValueError, match="is no folder"):
        gpt2.load(str(tmp_path / "missing"))


def test_a_tokenizer(tmp_path):
    model = {"type": "WordLevel", "vocab": {"?": 0, "ferry": 1, "ran": 2}, "unk_token": "?"}
    saved = {"version": "1.0", "added_tokens": [], "pre_tokenizer": {"type": "WhitespaceSplit"}}
    (tmp_path / "tokenizer.json").write_text(json.dumps(saved | {"model": model}))
    assert list(gpt2.tokenizer(tmp_path).encode("ferry never ran").ids) == [1, 0, 2]
