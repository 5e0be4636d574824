"""GPT-2 checkpoints in Hugging Face's format. They need the extra `jax_ops[models]`."""

import json
import os
import re
from pathlib import Path
from typing import Any

import jax.numpy as jnp

from jax_ops.models.gpt2.model import Config, Parameters, check_parameters

# Settings that some relatives of GPT-2 change, and that this model does not have.
_FIXED: dict[str, list[Any]] = {
    "model_type": ["gpt2"],
    "activation_function": ["gelu_new", "gelu_pytorch_tanh"],
    "scale_attn_weights": [True],
    "scale_attn_by_inverse_layer_idx": [False],
    "tie_word_embeddings": [True],
}
_SIZES = {
    "vocab_size": "vocab_size",
    "n_positions": "positions",
    "n_embd": "width",
    "n_layer": "layers",
    "n_head": "heads",
    "layer_norm_epsilon": "epsilon",
}
# Causal masks, and the table again.
_NOT_PARAMETERS = (".attn.bias", ".attn.masked_bias", "lm_head.weight")


def _file(source: str | os.PathLike[str], name: str) -> Path:
    if (folder := Path(source).expanduser()).is_dir():
        return folder / name
    if not isinstance(source, str) or not re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*", source):
        raise ValueError(
            f"{source} is no folder; pass a model's folder or its name on Hugging Face"
        )
    from huggingface_hub import hf_hub_download

    return Path(hf_hub_download(source, name))


def load(source: str | os.PathLike[str]) -> tuple[Parameters, Config]:
    """From a folder, or a name on Hugging Face such as "distilbert/distilgpt2"."""
    from safetensors import safe_open

    saved = json.loads(_file(source, "config.json").read_text(encoding="utf-8"))
    for name, allowed in _FIXED.items():
        if name in saved and saved[name] not in allowed:
            raise ValueError(
                f"{source} has {name} = {saved[name]!r}; pass a model with {allowed[0]!r}"
            )
    config = Config(**{ours: saved[theirs] for theirs, ours in _SIZES.items() if theirs in saved})
    with safe_open(_file(source, "model.safetensors"), "numpy") as tensors:
        names = [name for name in list(tensors.keys()) if not name.endswith(_NOT_PARAMETERS)]
        parameters = {
            n.removeprefix("transformer."): jnp.asarray(tensors.get_tensor(n)) for n in names
        }
    check_parameters(parameters, config)
    return parameters, config


def tokenizer(source: str | os.PathLike[str]) -> Any:
    """The model's `CompiledTokenizer`: `tokenizer(source).encode(text).ids` are its tokens."""
    from tokenizers import Tokenizer

    return Tokenizer.from_file(_file(source, "tokenizer.json")).compile()
