"""Reductions in plain JAX: what the kernels are held to."""

import math
from collections.abc import Iterable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jax_ops._src.core import reductions
from jax_ops._src.core.checks import DType
from jax_ops._src.core.signature import Arrays


class ReduceOptions(NamedTuple):
    places: tuple[int, ...]
    """The primitive reduces its last axes. In memory they are here, counted from the end."""
    wide: DType

    @property
    def axes(self) -> tuple[int, ...]:
        return tuple(range(-len(self.places), 0))

    @property
    def labels(self) -> tuple[str, ...]:
        return tuple(f"reduced{number}" for number in range(len(self.places)))


def forward(operands: Arrays, names: Iterable[str], options: ReduceOptions) -> Arrays:
    shape = jnp.broadcast_shapes(*(array.shape for array in operands.values()))
    count = len(options.places)

    def flat(array: jax.Array) -> jax.Array:
        return jnp.broadcast_to(array, shape).reshape(*shape[:-count], math.prod(shape[-count:]))

    x, mask = (
        flat(operands["x"].astype(options.wide)),
        flat(operands["where"]) if "where" in operands else None,
    )
    return {name: reductions.reduce(x, name, -1, mask) for name in names}
