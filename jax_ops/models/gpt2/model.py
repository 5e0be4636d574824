"""GPT-2's parameters and its loss."""

import functools
from dataclasses import dataclass
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike, DTypeLike

import jax_ops
from jax_ops._src.core.checks import unwrapped
from jax_ops._src.core.numerics import nan_where
from jax_ops.models.gpt2 import plain

Parameters = dict[str, jax.Array]
"""By their names in Hugging Face's checkpoints, such as "h.0.attn.c_attn.weight"."""


@jax.tree_util.register_static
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
    attention: Literal["xla", "cudnn"] | None = None
    """An implementation of `jax.nn.dot_product_attention`, in place of ours. "cudnn" needs an
    NVIDIA GPU and a 16-bit dtype."""
    fused: bool = True
    """False gives the same model in plain JAX."""
    inner_width: int | None = None
    """Of the MLP; None for four times the width."""


def shapes_of(config: Config) -> dict[str, tuple[int, ...]]:
    width, inner = config.width, config.inner_width or 4 * config.width
    weights = {
        "wte": (config.vocab_size, width),
        "wpe": (config.positions, width),
        "ln_f": (width,),
    }
    for layer in range(config.layers):
        weights |= {
            f"h.{layer}.ln_1": (width,),
            f"h.{layer}.attn.c_attn": (width, 3 * width),
            f"h.{layer}.attn.c_proj": (width, width),
            f"h.{layer}.ln_2": (width,),
            f"h.{layer}.mlp.c_fc": (width, inner),
            f"h.{layer}.mlp.c_proj": (inner, width),
        }
    biases = {f"{n}.bias": shape[-1:] for n, shape in weights.items() if n not in ("wte", "wpe")}
    return {f"{name}.weight": shape for name, shape in weights.items()} | biases


def initialize(key: jax.Array, config: Config) -> Parameters:
    """Random parameters. Matrices have the config's dtype, and vectors are float32."""
    shapes = shapes_of(config)
    return {
        name: 0.02 * jax.random.normal(own, shape, config.dtype)
        if len(shape) == 2
        else jnp.full(shape, name.endswith("weight"), "float32")
        for own, (name, shape) in zip(
            jax.random.split(key, len(shapes)), shapes.items(), strict=True
        )
    }


def check_parameters(parameters: Parameters, config: Config) -> None:
    if config.width % config.heads:
        raise ValueError(f"heads is {config.heads}; pass a divisor of the width, {config.width}")
    wanted, found = shapes_of(config), {name: array.shape for name, array in parameters.items()}
    if table := found.get("wte.weight"):  # It may be padded.
        wanted["wte.weight"] = (max(table[0], config.vocab_size), config.width)
    for name in sorted(wanted | found):
        if found.get(name) != wanted.get(name):
            raise ValueError(
                f"the parameters have {name} as {found.get(name)}, but the config has it as "
                f"{wanted.get(name)}; pass a config and parameters of one model"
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
      config: the parameters' own, but perhaps for `dtype`, `attention` and `fused`.
      labels: the tokens, with -100 for any that should not be predicted, such as padding. Any
        other token outside the vocabulary gives NaN.
    """
    tokens = jnp.asarray(unwrapped(tokens))
    labels = tokens if labels is None else jnp.asarray(unwrapped(labels))
    if not all(jnp.issubdtype(array.dtype, jnp.integer) for array in (tokens, labels)):
        raise TypeError(f"tokens are {tokens.dtype} and labels {labels.dtype}; pass integers")
    if (
        tokens.ndim != 2
        or not tokens.size
        or tokens.shape[1] > config.positions
        or labels.shape != tokens.shape
    ):
        raise ValueError(
            f"tokens has shape {tokens.shape} and labels {labels.shape}; "
            f"pass both as (batch, length), with a length from 1 to {config.positions}"
        )
    check_parameters(parameters, config)
    table, tokens, labels = parameters["wte.weight"], _as_int32(tokens), _as_int32(labels)
    x = _hidden(parameters, _embedded(table, tokens, labels, config), config)
    # The last position has no label. Ignoring it keeps the rows whole, where a slice would copy.
    following = jnp.pad(labels[:, 1:], [(0, 0), (0, 1)], constant_values=-100)
    if not config.fused:
        return plain.cross_entropy(x, table, following, config.vocab_size)
    return jax_ops.linear_cross_entropy(
        x,
        table,
        following,
        reduction="mean",
        transpose_weight=True,
        vocab_size=config.vocab_size,
        compute_dtype=config.dtype,
    )


def _as_int32(tokens: jax.Array) -> jax.Array:
    """One that int32 cannot hold becomes -1, which is outside any vocabulary too."""
    narrow = tokens.astype("int32")
    is_same = (narrow.astype(tokens.dtype) == tokens) & ((narrow < 0) == (tokens < 0))
    return jnp.where(is_same, narrow, -1)


def _embedded(table: jax.Array, tokens: jax.Array, labels: jax.Array, config: Config) -> jax.Array:
    is_known, sharding = (tokens >= 0) & (tokens < config.vocab_size), jax.typeof(tokens).sharding
    rows = (
        jnp.asarray(table)
        .at[jnp.where(is_known, tokens, 0)]
        .get(out_sharding=sharding if sharding.mesh.explicit_axes else None)
    )
    return nan_where((~is_known & (labels != -100))[..., None], rows).astype(config.dtype)


def _hidden(parameters: Parameters, x: jax.Array, config: Config) -> jax.Array:
    def add_and_normalize(x: jax.Array, stream: jax.Array, name: str) -> Any:
        function = jax_ops.add_layer_norm if config.fused else plain.add_layer_norm
        weight, bias = parameters[f"{name}.weight"], parameters[f"{name}.bias"]
        return function(x, stream, weight, bias, epsilon=config.epsilon)

    def dense(x: jax.Array, name: str) -> jax.Array:
        weight, bias = (parameters[f"{name}.{part}"].astype(x.dtype) for part in ("weight", "bias"))
        return x @ weight + bias[None, None]

    is_ours = config.fused and config.attention is None
    attend = functools.partial(
        jax_ops.dot_product_attention if is_ours else jax.nn.dot_product_attention,
        is_causal=True,
        implementation=config.attention,
    )
    # Each branch's result joins the stream in the next norm, the embeddings' too.
    positions = parameters["wpe.weight"][: x.shape[1]].astype(config.dtype)
    stream = jnp.broadcast_to(positions, x.shape)
    for layer in (f"h.{number}" for number in range(config.layers)):
        x, stream = add_and_normalize(x, stream, f"{layer}.ln_1")
        heads = dense(x, f"{layer}.attn.c_attn").reshape(*x.shape[:2], 3 * config.heads, -1)
        x = dense(attend(*jnp.split(heads, 3, 2)).reshape(x.shape), f"{layer}.attn.c_proj")
        x, stream = add_and_normalize(x, stream, f"{layer}.ln_2")
        x = dense(jax.nn.gelu(dense(x, f"{layer}.mlp.c_fc")), f"{layer}.mlp.c_proj")
    return add_and_normalize(x, stream, "ln_f")[0]
