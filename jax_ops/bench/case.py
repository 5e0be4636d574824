"""What a family tells the benchmark."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax


@dataclass(frozen=True)
class Scale:
    on_cpu: bool
    quick: bool


@dataclass(frozen=True)
class Case:
    name: str
    ours: Callable[..., Any]
    xla: Callable[..., Any] | None
    """What a careful user writes in plain JAX, unless XLA cannot compile it."""
    inputs: Sequence[jax.ShapeDtypeStruct]
    """Filled with normal noise."""
    bytes: int = 0
    """The least that the operation must read and write, if memory is its ceiling."""
    flops: int = 0
    """Its arithmetic, if matrix products are its ceiling."""
    tolerance: float = 2e-2
    """For the relative difference between our results and XLA's."""
    prepare: Callable[..., Sequence[jax.Array]] = lambda *noise: noise
    """Makes the arguments from the noise, before anything is timed."""
    peers: Mapping[str, Callable[[], Callable[..., Any]]] = field(default_factory=dict)
    """Each makes a PyTorch function of the same inputs, or raises ImportError."""


def with_gradient(function: Callable[..., Any], outputs: int = 1) -> Callable[..., Any]:
    """The value and every gradient, from the outputs' cotangents and then the arguments."""

    def both(*arrays: jax.Array) -> Any:
        value, pullback = jax.vjp(function, *arrays[outputs:])
        return value, pullback(arrays[0] if outputs == 1 else arrays[:outputs])

    return both
