"""Folds any leading axes into the few that a row kernel indexes: groups, and rows in a group."""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass

import jax
import jax.numpy as jnp

from jax_ops._src.core.native import extension
from jax_ops._src.core.signature import Shape, Shaped


@dataclass(frozen=True)
class Folding:
    leading: Shape
    """The broadcast of all the leading shapes."""
    runs: tuple[tuple[int, ...], ...]
    """For each folded axis, the leading axes that it merges."""
    row_axis: int
    """The folded axis that a kernel walks along. The others number the groups."""

    @property
    def extents(self) -> Shape:
        return tuple(math.prod(self.leading[axis] for axis in run) for run in self.runs)

    @property
    def rows(self) -> int:
        return self.extents[self.row_axis]

    @property
    def groups(self) -> int:
        return math.prod(self.extents) // self.rows

    @property
    def per_group(self) -> Shape:
        """The leading shape of an array that has one row for each group."""
        walked = self.runs[self.row_axis]
        return tuple(1 if axis in walked else size for axis, size in enumerate(self.leading))

    def fold_shape(self, shape: Shape) -> Shape:
        folded = (math.prod(shape[axis] for axis in run) for run in self.runs)
        return (*folded, *shape[len(self.leading) :])

    def fold_type(self, like: Shaped) -> Shaped:
        return jax.ShapeDtypeStruct(self.fold_shape(like.shape), like.dtype)

    def fold(self, array: jax.Array) -> jax.Array:
        """A free reshape, unless there were too many runs and some had to be merged by force."""
        shape = list(array.shape)
        for run in self.runs:
            if any(shape[axis] != 1 for axis in run):
                for axis in run:
                    shape[axis] = self.leading[axis]
        return jnp.broadcast_to(array, shape).reshape(self.fold_shape(tuple(shape)))


def fold(leading_shapes: Mapping[str, Shape], parameters: Collection[str]) -> Folding:
    """Merges neighbouring axes along which the same arrays vary.

    The rows run along the longest axis on which `parameters` are constant, so that a kernel can
    hold them in registers while it walks.
    """
    leading = jnp.broadcast_shapes(*leading_shapes.values())
    runs: list[list[int]] = []

    def varying(axis: int) -> set[str]:
        return {name for name, shape in leading_shapes.items() if shape[axis] != 1}

    for axis in (axis for axis, size in enumerate(leading) if size != 1):
        is_full = len(runs) == extension.max_group_rank
        if runs and (is_full or varying(axis) == varying(runs[-1][-1])):
            runs[-1].append(axis)
        else:
            runs.append([axis])
    walkable = [run for run in runs if all(varying(axis).isdisjoint(parameters) for axis in run)]
    if not walkable:
        runs.append([])
    walked = max(walkable, key=lambda run: math.prod(leading[axis] for axis in run), default=[])
    return Folding(leading, tuple(map(tuple, runs)), runs.index(walked))
