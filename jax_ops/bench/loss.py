"""The language model's loss, with both gradients."""

from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp

import jax_ops
from jax_ops.bench import loss_peers
from jax_ops.bench.case import Case, Scale

Array = jax.Array
Sizes = tuple[int, int, int]
_GPT2, _GEMMA, _LLAMA = (16384, 50257, 768), (8192, 256000, 2304), (8192, 128256, 4096)


def _case(
    sizes: Sizes, dtype: str, variant: str = "", *, tied: bool = True, **options: Any
) -> Case:
    tokens, classes, width = sizes
    options = {"reduction": "mean"} | options
    has_stats = options.get("return_stats")

    def ours(x: Array, weight: Array, labels: Array) -> Any:
        found = jax_ops.linear_cross_entropy(x, weight, labels, transpose_weight=tied, **options)
        return (found[0], found[1].argmax) if has_stats else (found.mean(), None)

    def xla(x: Array, weight: Array, labels: Array) -> Any:
        logits = (x @ (weight.T if tied else weight)).astype(jnp.float32)
        if cap := options.get("softcap"):
            logits = cap * jnp.tanh(logits / cap)
        chosen = jnp.take_along_axis(logits, labels[:, None], 1)[:, 0]
        loss = (jax.nn.logsumexp(logits, 1) - chosen).mean()
        return loss, logits.argmax(1) if has_stats else None

    def step(loss: Callable[..., Any]) -> Callable[..., Any]:
        return jax.value_and_grad(loss, (0, 1), has_aux=True)

    def prepare(x: Array, weight: Array, noise: Array) -> tuple[Array, ...]:
        return (
            x,
            weight * width**-0.5,
            (jax.scipy.stats.norm.cdf(noise) * (classes - 1)).astype(jnp.int32),
        )

    shapes = [(tokens, width), (classes, width) if tied else (width, classes)]
    return Case(
        f"loss{variant} {tokens}×{classes}×{width} {dtype}",
        step(ours),
        step(xla),
        [
            *(jax.ShapeDtypeStruct(s, dtype) for s in shapes),
            jax.ShapeDtypeStruct((tokens,), "float32"),
        ],
        prepare=prepare,
        flops=6 * tokens * classes * width,
        tolerance=5e-2,  # XLA's logits are rounded.
        peers={} if variant else loss_peers.PEERS,
    )


def cases(scale: Scale) -> Iterator[Case]:
    if scale.on_cpu:
        yield _case((256 if scale.quick else 1024, 50257, 768), "float32")
        return
    for sizes in [_GPT2] if scale.quick else [_GPT2, _GEMMA, _LLAMA]:
        yield _case(sizes, "bfloat16")
        yield _case(sizes, "bfloat16", ", low_memory,", low_memory=True)
        if not scale.quick:
            yield _case(sizes, "bfloat16", ", weight as (D, V),", tied=False)
            yield _case(sizes, "bfloat16", " per token", reduction="none")
    if not scale.quick:
        yield _case(_GPT2, "bfloat16", " and argmax", return_stats=True)
        yield _case(_GPT2, "float16", ",")
        yield _case(_GEMMA, "bfloat16", " with softcap", softcap=30.0)
