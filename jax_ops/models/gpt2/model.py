"""GPT-2's parameters and its loss."""

import functools
from dataclasses import dataclass
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike, DTypeLike

import jax_ops
from jax_ops.models.gpt2 import plain

Parameters = dict[str, jax.Array]
"""By their names in Hugging Face's checkpoints, such as "h.0.attn.c_attn.weight"."""


@dataclass(frozen=True)
class Config:
    """The defaults are GPT-2 small's."""

    vocab_size: int = 50257
    positions: int = 1024
    width: int = 768
    layers: int = 12
    heads: int = 12
    epsilon: float = 1e-5
    dtype: DTypeLike = "float32"
    """Of the activations and the products, whatever the parameters are."""
    attention: Literal["xla", "cudnn"] = "xla"
    """As for `jax.nn.dot_product_attention`. "cudnn" needs an NVIDIA GPU and a 16-bit dtype."""
    fused: bool = True
    """False gives the same model in plain JAX."""


def initialize(key: jax.Array, config: Config) -> Parameters:
    """Random parameters. Matrices have the config's dtype, and vectors are float32."""
    width = config.width
    matrices = {"wte": (config.vocab_size, width), "wpe": (config.positions, width)}
    norms, biases = ["ln_f"], {}
    for layer in range(config.layers):
        norms += [f"h.{layer}.ln_1", f"h.{layer}.ln_2"]
        for name, inputs, outputs in [
            ("attn.c_attn", width, 3 * width),
            ("attn.c_proj", width, width),
            ("mlp.c_fc", width, 4 * width),
            ("mlp.c_proj", 4 * width, width),
        ]:
            matrices[f"h.{layer}.{name}"], biases[f"h.{layer}.{name}"] = (inputs, outputs), outputs
    biases |= dict.fromkeys(norms, width)
    keys = jax.random.split(key, len(matrices))
    return (
        {
            f"{name}.weight": 0.02 * jax.random.normal(own, shape, config.dtype)
            for own, (name, shape) in zip(keys, matrices.items(), strict=True)
        }
        | {f"{name}.weight": jnp.ones(width, "float32") for name in norms}
        | {f"{name}.bias": jnp.zeros(size, "float32") for name, size in biases.items()}
    )


def pad_vocabulary(parameters: Parameters, rows: int) -> Parameters:
    """Adds rows to the table, so that devices divide it evenly. They take no part in the loss."""
    table = parameters["wte.weight"]
    if rows < len(table):
        raise ValueError(f"rows is {rows}, but the table has {len(table)}; pass at least that")
    return parameters | {"wte.weight": jnp.pad(table, [(0, rows - len(table)), (0, 0)])}


def loss(
    parameters: Parameters, tokens: ArrayLike, config: Config, labels: ArrayLike | None = None
) -> jax.Array:
    """The mean cross-entropy of each next token, in nats.

    Args:
      parameters: from `initialize` or `load`.
      tokens: integers `(batch, length)`.
      config: static under `jit`.
      labels: the tokens, with -100 for any that should not be predicted, such as padding.
    """
    tokens = jnp.asarray(tokens)
    labels = tokens if labels is None else jnp.asarray(labels)
    if tokens.ndim != 2 or tokens.shape[1] > config.positions or labels.shape != tokens.shape:
        raise ValueError(
            f"tokens has shape {tokens.shape} and labels {labels.shape}; "
            f"pass both as (batch, length), with a length of at most {config.positions}"
        )
    # The last position has no label. Ignoring it keeps the rows whole, where a slice would copy.
    following = jnp.pad(labels[:, 1:].astype("int32"), [(0, 0), (0, 1)], constant_values=-100)
    x, table = _hidden(parameters, tokens, config), parameters["wte.weight"]
    if not config.fused:
        return plain.cross_entropy(x, table[: config.vocab_size], following)
    return jax_ops.linear_cross_entropy(
        x,
        table,
        following,
        reduction="mean",
        transpose_weight=True,
        vocab_size=config.vocab_size,
        compute_dtype=config.dtype,
    )


def _hidden(parameters: Parameters, tokens: jax.Array, config: Config) -> jax.Array:
    def add_and_normalize(x: jax.Array, stream: jax.Array, name: str) -> Any:
        function = jax_ops.add_layer_norm if config.fused else plain.add_layer_norm
        weight, bias = parameters[f"{name}.weight"], parameters[f"{name}.bias"]
        return function(x, stream, weight, bias, epsilon=config.epsilon)

    def dense(x: jax.Array, name: str) -> jax.Array:
        weight, bias = (parameters[f"{name}.{part}"].astype(x.dtype) for part in ("weight", "bias"))
        return x @ weight + bias[None, None]

    attend = functools.partial(
        jax.nn.dot_product_attention, is_causal=True, implementation=config.attention
    )
    # Each branch's result joins the stream in the next norm, the embeddings' too.
    x = jnp.take(parameters["wte.weight"], tokens, 0).astype(config.dtype)
    positions = parameters["wpe.weight"][: tokens.shape[1]].astype(config.dtype)
    stream = jnp.broadcast_to(positions, x.shape)
    for layer in (f"h.{number}" for number in range(config.layers)):
        x, stream = add_and_normalize(x, stream, f"{layer}.ln_1")
        heads = dense(x, f"{layer}.attn.c_attn").reshape(*tokens.shape, 3 * config.heads, -1)
        x = dense(attend(*jnp.split(heads, 3, 2)).reshape(x.shape), f"{layer}.attn.c_proj")
        x, stream = add_and_normalize(x, stream, f"{layer}.ln_2")
        x = dense(jax.nn.gelu(dense(x, f"{layer}.mlp.c_fc")), f"{layer}.mlp.c_proj")
    return add_and_normalize(x, stream, "ln_f")[0]
