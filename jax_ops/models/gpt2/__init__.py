"""A compact GPT-2, on the fused add-norms and `linear_cross_entropy`."""

from jax_ops.models.gpt2.model import Config, Parameters, initialize, loss, pad_vocabulary
from jax_ops.models.gpt2.pretrained import load, tokenizer

__all__ = ["Config", "Parameters", "initialize", "load", "loss", "pad_vocabulary", "tokenizer"]
