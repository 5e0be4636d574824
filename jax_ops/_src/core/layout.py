"""Brings the axes that a row operation works along to the end, as one, and back.

Where they are neighbours this is only a manner of speaking: the kernel function moves the row back
to where it was, and XLA cancels the two moves.
"""

import math
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp

from jax_ops._src.core.signature import Arrays, Shape, Shaped

LARGEST_EXPANSION_BYTES = 32 << 20
"""Of a mask or a parameter that broadcasts along an axis where a kernel needs it whole."""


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

    def _expanded(self, array: jax.Array) -> Shape:
        """One that is constant along the whole row stays so, and is left to `with_whole_rows`."""
        if all(array.shape[axis] == 1 for axis in self.axes):
            return array.shape
        return tuple(self.shape[a] if a in self.axes else n for a, n in enumerate(array.shape))

    def is_costly_to_gather(self, array: jax.Array) -> bool:
        return is_costly_to_expand(array, self._expanded(array))

    def gather(self, array: jax.Array) -> jax.Array:
        """For an array of the full rank. It is expanded if it broadcasts along part of the row."""
        if (full := self._expanded(array)) != array.shape:  # `broadcast_to` refuses `reduced`.
            own = jax.typeof(array).sharding
            array = jax.lax.broadcast_in_dim(
                array, full, range(array.ndim), out_sharding=own if own.spec.reduced else None
            )
        array = jnp.moveaxis(array, self.axes, self._together)
        sharding = jax.typeof(array).sharding
        parts = sharding.spec.partitions
        if len(self.axes) > 1 and any(parts[axis] for axis in self._together):
            whole = [None if axis in self._together else own for axis, own in enumerate(parts)]
            array = jax.reshard(array, sharding.update(spec=sharding.spec.update(partitions=whole)))
        first, end = self._first, self._first + len(self.axes)
        shape = (*array.shape[:first], math.prod(array.shape[first:end]), *array.shape[end:])
        merged = None
        if len(self.axes) > 1 and sharding.spec.reduced:  # JAX cannot infer this sharding.
            merged = sharding.spec.update(partitions=(*parts[:first], None, *parts[end:]))
            merged = sharding.update(spec=merged)
        return jnp.moveaxis(jax.lax.reshape(array, shape, out_sharding=merged), first, -1)

    def scatter(self, array: jax.Array) -> jax.Array:
        array = jnp.moveaxis(array, -1, self._first)
        row = (self.shape[axis] for axis in self.axes)
        array = array.reshape(*array.shape[: self._first], *row, *array.shape[self._first + 1 :])
        return jnp.moveaxis(array, self._together, self.axes)

    def scatter_statistic(self, array: jax.Array) -> jax.Array:
        return jnp.expand_dims(array, self.axes)


def is_costly_to_expand(array: Shaped, shape: Shape) -> bool:
    """A kernel would read a large copy of it, where plain JAX fuses the expansion."""
    added = (math.prod(shape) - math.prod(array.shape)) * array.dtype.itemsize
    return isinstance(added, int) and added > LARGEST_EXPANSION_BYTES


def with_whole_rows(arrays: Arrays, width: int) -> Arrays | None:
    """Expands those that are constant along the row, or gives None if that is costly. Only a
    lowering can tell, since `vmap` multiplies the cost."""
    shapes = {name: (*array.shape[:-1], width) for name, array in arrays.items()}
    if any(is_costly_to_expand(arrays[name], shape) for name, shape in shapes.items()):
        return None
    return {name: jnp.broadcast_to(arrays[name], shape) for name, shape in shapes.items()}


def as_in_memory(array: jax.Array, trailing: int) -> jax.Array:
    return jnp.moveaxis(array, -1, -1 - trailing)


def with_row_last(array: jax.Array, trailing: int) -> jax.Array:
    return jnp.moveaxis(array, -1 - trailing, -1)


def places(shape: Shape, axis: int, first: Any = 0) -> jax.Array:
    """Each element's index along `axis`, counted from `first`."""
    return jax.lax.broadcasted_iota(jnp.int32, shape, axis % len(shape)) + first
