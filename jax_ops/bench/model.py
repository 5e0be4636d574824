"""One gradient step of GPT-2, with random weights."""

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

import jax

from jax_ops.bench.case import Case, Scale
from jax_ops.models import gpt2


def cases(scale: Scale) -> Iterator[Case]:
    config, shape = gpt2.Config(dtype="bfloat16"), (16, 1024)
    if scale.on_cpu:
        config, shape = gpt2.Config(), (2, 128 if scale.quick else 256)
    if scale.quick:
        config = dataclasses.replace(config, layers=2)

    def step(fused: bool) -> Callable[..., Any]:
        own = dataclasses.replace(config, fused=fused)
        if not fused and "NVIDIA" in jax.devices()[0].device_kind:
            own = dataclasses.replace(own, attention="cudnn")
        return jax.value_and_grad(lambda parameters, tokens: gpt2.loss(parameters, tokens, own))

    def prepare() -> tuple[Any, ...]:
        first, second = jax.random.split(jax.random.key(0, impl="rbg"))
        tokens = jax.random.randint(second, shape, 0, config.vocab_size)
        return gpt2.initialize(first, config), tokens

    # Three products for each matrix, and for each half of the causal attention.
    per_token = config.layers * (12 * config.width + shape[1]) + config.vocab_size
    yield Case(
        f"GPT-2 step, {config.layers} layers, {shape[0]}×{shape[1]} {config.dtype}",
        step(fused=True),
        step(fused=False),
        [],
        prepare=prepare,
        flops=6 * per_token * config.width * shape[0] * shape[1],
        tolerance=5e-2,  # XLA's logits are rounded.
    )
