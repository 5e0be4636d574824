"""Brings the axes that a row operation works along to the end, as one, and back.

Where they are neighbours this is only a manner of speaking: the kernel function moves the row back
to where it was, and XLA cancels the two moves.
"""

import math
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding, PartitionSpec

from jax_ops._src.core.signature import Shape


@dataclass(frozen=True)
class Rows:
    shape: Shape
    axes: tuple[int, ...]
    """Rising, and from 0."""

    @property
    def _are_neighbours(self) -> bool:
        return bool(self.axes) and self.axes[-1] - self.axes[0] == len(self.axes) - 1

    @property
    def trailing(self) -> int:
        """How many axes follow the row in memory."""
        return len(self.shape) - 1 - self.axes[-1] if self._are_neighbours else 0

    @property
    def _first(self) -> int:
        """Where the axes are once they are neighbours."""
        return len(self.shape) - len(self.axes) - self.trailing

    @property
    def _together(self) -> tuple[int, ...]:
        return tuple(range(self._first, self._first + len(self.axes)))

    def gather(self, array: jax.Array) -> jax.Array:
        """For an array of the full rank. It is expanded along the row, if it broadcasts there."""
        full = [self.shape[axis] if axis in self.axes else n for axis, n in enumerate(array.shape)]
        array = jnp.moveaxis(jnp.broadcast_to(array, full), self.axes, self._together)
        sharding = jax.typeof(array).sharding
        if len(self.axes) > 1 and any(sharding.spec[axis] for axis in self._together):
            spec = (
                None if axis in self._together else own for axis, own in enumerate(sharding.spec)
            )
            array = jax.reshard(array, NamedSharding(sharding.mesh, PartitionSpec(*spec)))
        width = math.prod(self.shape[axis] for axis in self.axes)
        before, after = array.shape[: self._first], array.shape[self._first + len(self.axes) :]
        return jnp.moveaxis(array.reshape(*before, width, *after), self._first, -1)

    def scatter(self, array: jax.Array) -> jax.Array:
        array = jnp.moveaxis(array, -1, self._first)
        row = (self.shape[axis] for axis in self.axes)
        array = array.reshape(*array.shape[: self._first], *row, *array.shape[self._first + 1 :])
        return jnp.moveaxis(array, self._together, self.axes)

    def scatter_statistic(self, array: jax.Array) -> jax.Array:
        return jnp.expand_dims(array, self.axes)


def as_in_memory(array: jax.Array, trailing: int) -> jax.Array:
    return jnp.moveaxis(array, -1, -1 - trailing)


def with_row_last(array: jax.Array, trailing: int) -> jax.Array:
    return jnp.moveaxis(array, -1 - trailing, -1)


def places(shape: Shape, axis: int, first: Any = 0) -> jax.Array:
    """Each element's index along `axis`, counted from `first`."""
    return jax.lax.broadcasted_iota(jnp.int32, shape, axis % len(shape)) + first
