"""One call of the reduction's kernel."""

import math
from collections.abc import Collection
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_ops._src.core import checks, layout, native, reductions, rows
from jax_ops._src.core.signature import Arrays, Shape

# What the kernel calls the results that it finishes, in cc/ops/reduce/arguments.h.
_FINISHED = {
    "mean": "average",
    "mean_squares": "average_square",
    "var": "variance",
    "sum_squares": "squares",
    "center": "mean",
}


class Reduction:
    """Of neighbouring axes of `x`, as it lies in memory."""

    def __init__(self, operands: Arrays, axes: range, platform: str) -> None:
        shape = jnp.broadcast_shapes(*(array.shape for array in operands.values()))
        self._outer, self._inner = shape[: axes.start], shape[axes.stop :]
        groups = [range(axes.start, axes.stop), range(axes.stop, len(shape))]

        def expanded(name: str, array: jax.Array) -> Shape:
            """A mask may be constant along all of the reduced axes, or all that follow."""
            sizes = list(array.shape if name == "where" else shape)
            for group in groups:
                if any(sizes[axis] != 1 for axis in group):
                    sizes[group.start : group.stop] = shape[group.start : group.stop]
            return tuple(sizes)

        def in_three(name: str, array: jax.Array) -> jax.Array:
            sizes = expanded(name, array)
            merged = (math.prod(sizes[group.start : group.stop]) for group in groups)
            return jnp.broadcast_to(array, sizes).reshape(*sizes[: axes.start], *merged)

        self._operands = {name: in_three(name, array) for name, array in operands.items()}
        self._length, self._columns = self._operands["x"].shape[-2:]
        self.is_plain = (
            native.runs_gpu_kernels(platform)
            and "where" in operands
            and layout.is_costly_to_expand(operands["where"], expanded("where", operands["where"]))
        )
        """Whether XLA makes the fields. On a GPU it fuses the mask's expansion into its own pass,
        but on the CPU it would hold more than the expanded mask."""
        self.parts: int = (
            1
            if self.is_plain
            else native.extension.reduce_parts(
                gpu=native.runs_gpu_kernels(platform),
                groups=math.prod(self._outer),
                length=self._length,
                inner=self._columns,
            )
        )

    def finished(self, names: Collection[str]) -> Arrays:
        """For a kernel that has one part."""
        found = self._call(
            [_FINISHED.get(name, name) for name in names], reductions.fields_of(names)
        )
        return {n: found[_FINISHED.get(n, n)].reshape(self._outer + self._inner) for n in names}

    def fields(self, fields: Collection[str]) -> Arrays:
        """With the parts in place of the reduced axes."""
        found = self._plain(fields) if self.is_plain else self._call(fields, fields)
        for name in found.keys() & reductions.INDICES if self._columns > 1 else ():
            found[name] = found[name] * self.parts + layout.places(found[name].shape, -2)
        return {
            name: a.reshape(*self._outer, self.parts, *self._inner) for name, a in found.items()
        }

    def _plain(self, fields: Collection[str]) -> Arrays:
        x = self._operands["x"].astype(checks.accumulator(self._operands["x"].dtype))
        mask = jnp.broadcast_to(self._operands["where"], x.shape)
        return {name: reductions.field(x, name, -2, mask)[..., None, :] for name in fields}

    def _call(self, outputs: Collection[str], fields: Collection[str]) -> Arrays:
        shape, wide = (
            (*self._outer, self.parts, self._columns),
            checks.accumulator(self._operands["x"].dtype),
        )
        folding = rows.fold({n: a.shape[:-2] for n, a in self._operands.items()}, self._operands)

        def type_of(name: str) -> Any:
            return jax.ShapeDtypeStruct(
                folding.fold_shape(shape), np.int32 if name in reductions.INDICES else wide
            )

        found = native.call(
            "reduce",
            {name: folding.fold(array) for name, array in self._operands.items()},
            {name: type_of(name) for name in outputs},
            fields=np.array(
                [native.extension.field_names.index(name) for name in fields], np.int64
            ),
        )
        return {name: array.reshape(shape) for name, array in found.items()}
