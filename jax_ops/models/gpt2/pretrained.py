"""GPT-2 checkpoints in Hugging Face's format. They need the extra `jax_ops[models]`."""

import json
import os
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp

from jax_ops.models.gpt2.model import Config, Parameters, initialize

# Settings that some relatives of GPT-2 change, and that this model does not have.
_FIXED = {
    "model_type": "gpt2",
    "activation_function": "gelu_new",
    "scale_attn_weights": True,
    "scale_attn_by_inverse_layer_idx": False,
    "tie_word_embeddings": True,
}


def _file(source: str | os.PathLike[str], name: str) -> Path:
    if isinstance(source, os.PathLike) or Path(source).is_dir():
        return Path(source, name)
    from huggingface_hub import hf_hub_download

    return Path(hf_hub_download(source, name))


def load(source: str | os.PathLike[str]) -> tuple[Parameters, Config]:
    """From a folder, or a name on Hugging Face such as "distilbert/distilgpt2"."""
    from safetensors import safe_open

    saved = json.loads(_file(source, "config.json").read_text(encoding="utf-8"))
    for name, value in _FIXED.items():
        if saved.get(name, value) != value:
            raise ValueError(f"{source} has {name} = {saved[name]!r}; pass a model with {value!r}")
    config = Config(
        vocab_size=saved["vocab_size"],
        positions=saved["n_positions"],
        width=saved["n_embd"],
        layers=saved["n_layer"],
        heads=saved["n_head"],
        epsilon=saved["layer_norm_epsilon"],
    )
    wanted = jax.eval_shape(lambda: initialize(jax.random.key(0), config))
    with safe_open(_file(source, "model.safetensors"), "numpy") as tensors:
        stored = {name.removeprefix("transformer."): name for name in list(tensors.keys())}
        if missing := sorted(wanted.keys() - stored.keys()):
            raise ValueError(f"{source} has no tensor {missing[0]}; pass a whole GPT-2")
        return {name: jnp.asarray(tensors.get_tensor(stored[name])) for name in wanted}, config


def tokenizer(source: str | os.PathLike[str]) -> Any:
    """The model's `CompiledTokenizer`: `tokenizer(source).encode(text).ids` are its tokens."""
    from tokenizers import Tokenizer

    return Tokenizer.from_file(_file(source, "tokenizer.json")).compile()
