"""GPT-2 checkpoints in Hugging Face's format. They need the extra `jax_ops[models]`."""

import math
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np

from jax_ops.models import checkpoint
from jax_ops.models.checkpoint import Source
from jax_ops.models.gpt2.model import Config, Parameters, check_parameters

# Settings that some relatives of GPT-2 change, and that this model does not have.
_FIXED: dict[str, list[Any]] = {
    "model_type": ["gpt2"],
    "activation_function": ["gelu_new", "gelu_pytorch_tanh"],
    "scale_attn_weights": [True],
    "scale_attn_by_inverse_layer_idx": [False],
    "add_cross_attention": [False],
    "tie_word_embeddings": [True],
}
# `transformers` takes either name for each of these.
_SIZES = {
    "vocab_size": ("vocab_size",),
    "positions": ("n_positions", "max_position_embeddings"),
    "width": ("n_embd", "hidden_size"),
    "layers": ("n_layer", "num_hidden_layers"),
    "heads": ("n_head", "num_attention_heads"),
}
_CAUSAL_MASKS = (".attn.bias", ".attn.masked_bias")


def load(source: Source) -> tuple[Parameters, Config]:
    """From a folder, or a name on Hugging Face such as "distilbert/distilgpt2"."""
    config = _config(checkpoint.file(source, "config.json"))
    tensors: dict[str, np.ndarray] = {}
    saved = checkpoint.read_tensors(source, lambda name: not name.endswith(_CAUSAL_MASKS))
    for name, tensor in saved.items():
        # A tied table may be saved under either of its names, or both.
        own = "wte.weight" if name == "lm_head.weight" else name.removeprefix("transformer.")
        first = tensors.setdefault(own, tensor)
        if first is not tensor and not np.array_equal(first, tensor, equal_nan=True):
            raise ValueError(
                f"the safetensors of {source} have two different values for {own}; pass a model "
                "whose lm_head.weight is its embedding table, and that has each tensor once"
            )
    parameters = {name: jnp.asarray(tensor) for name, tensor in tensors.items()}
    try:
        check_parameters(parameters, config)
    except ValueError as error:
        raise ValueError(f"config.json of {source} does not fit its safetensors: {error}") from None
    return parameters, config


def _config(path: Path) -> Config:
    saved = checkpoint.read_json(path)
    for name, allowed in _FIXED.items():
        if name in saved and saved[name] not in allowed:
            raise ValueError(
                f"{path} has {name} = {saved[name]!r}; pass a model with {allowed[0]!r}"
            )

    def size(*names: str) -> int:
        given = {name: saved[name] for name in names if name in saved}
        if not given:
            raise ValueError(f"{path} has no {' or '.join(names)}")
        for name, value in given.items():
            if type(value) not in (int, float) or value % 1 or value < 1:
                raise ValueError(f"{path} has {name} = {value!r}; pass a whole number above 0")
        if len({*given.values()}) > 1:
            raise ValueError(f"{path} has {given}, two names of one size; pass equal ones")
        return int(given.popitem()[1])

    epsilon = saved.get("layer_norm_epsilon", Config.epsilon)
    if type(epsilon) not in (int, float) or not 0 <= epsilon < math.inf:
        raise ValueError(f"{path} has layer_norm_epsilon = {epsilon!r}; pass a number from 0")
    sizes: dict[str, Any] = {ours: size(*theirs) for ours, theirs in _SIZES.items()}
    if sizes["width"] % sizes["heads"]:
        raise ValueError(f"{path} has {sizes['heads']} heads; pass a divisor of {sizes['width']}")
    inner_width = None if saved.get("n_inner") is None else size("n_inner")
    return Config(**sizes, epsilon=epsilon, inner_width=inner_width)


def tokenizer(source: Source) -> Any:
    """The model's tokenizer: `tokenizer(source).encode(text).ids` are its tokens."""
    from tokenizers import Tokenizer

    path = checkpoint.file(source, "tokenizer.json")
    try:
        found: Any = Tokenizer.from_file(str(path))
    except Exception as error:  # Before 1.0, tokenizers raises no narrower type.
        raise ValueError(f"{path} is not a tokenizer: {error}") from error
    # From 1.0 only a compiled tokenizer encodes. `transformers` still needs 0.23.
    return found.compile() if hasattr(found, "compile") else found
