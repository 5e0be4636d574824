"""Lays out a kernel's buffers, with their strides as cc/ops/pairs/device/arguments.h has them."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_ops._src.core import native
from jax_ops._src.core.checks import DType
from jax_ops._src.core.signature import Arrays, Shape, Shaped
from jax_ops._src.pairs.job import Job
from jax_ops._src.pairs.program import Side, is_short


class Buffers:
    """Operands must be added before results."""

    def __init__(self, job: Job) -> None:
        self._job, self._rank = job, len(job.batch)
        self._inner = min(job.program.storage.inner_axes, self._rank)
        self._operands: Arrays = {}
        self._results: dict[str, Shaped] = {}
        self._moved: set[str] = set()
        self._zeroed: dict[str, Shaped] = {}
        self._strides: list[list[int]] = []

    def add(self, name: str, dtype: DType) -> None:
        self._operands[name] = self._job.operands[name].astype(dtype)
        self._add_strides(self._operands[name].shape, self._job.sides[name])

    def _add_strides(self, shape: Shape, side: Side) -> None:
        strides = _dense_strides(shape)
        own = dict(zip(side.value, strides[self._rank :], strict=False))
        self._strides.append([*strides[: self._rank], own.get("m", 0), own.get("n", 0)])

    @property
    def strides(self) -> list[list[int]]:
        """Of every buffer of the call, which ends with those that take the place of zeros."""
        return [*self._strides, *[[0] * (self._rank + 2)] * len(self._zeroed)]

    def add_mapped(self, name: str) -> None:
        """For a tensor map: (outer batch, the side's axis, inner batch, vector)."""
        array, first = self._job.operands[name], self._rank - self._inner
        outer, inner = array.shape[:first], array.shape[first:-2]
        shape = (math.prod(outer), array.shape[-2], math.prod(inner), array.shape[-1])
        self._operands[name] = _in_order(array, self._own_order(array.shape)[0]).reshape(shape)
        self._strides.append(
            [*(n << 32 for n in _dense_strides(outer)), *_dense_strides(inner), 0, 0]
        )

    def add_in_own_order(self, name: str, dtype: DType) -> None:
        """As the user has it, if it is a long vector of one side."""
        array, side = self._job.operands[name], self._job.sides[name]
        if is_short(array.shape[-1]) or side not in (Side.ROW, Side.COLUMN):
            return self.add(name, dtype)
        order, (*batch, step, _) = self._own_order(array.shape)
        self._operands[name] = _in_order(array, order).astype(dtype)
        self._strides.append([*batch, step, 0] if side is Side.ROW else [*batch, 0, step])

    def add_counters(self, name: str, shape: Shape, words: int) -> None:
        """Zeros that the kernel adds to, and `call` returns. Each is this many uint32."""
        self._operands[name] = self._zeroed[name] = jnp.zeros((*shape, words), jnp.uint32)
        self._add_strides(shape, Side.CONSTANT)

    def add_sums(self, name: str, shape: Shape, side: Side, dtype: DType) -> None:
        """The same for floats, whose first axis is their copies."""
        self._operands[name] = self._zeroed[name] = jnp.zeros(shape, dtype)
        self._add_strides(shape[1:], side)

    def add_result(
        self, name: str, like: Shaped, dtype: DType | None = None, is_vector: bool = True
    ) -> None:
        """Its first axis is the partials."""
        order, strides = [*range(len(like.shape))], _dense_strides(like.shape)
        if is_vector and not is_short(like.shape[-1]):
            order, strides = self._own_order(like.shape)
            self._moved.add(name)
        shape = [like.shape[axis] for axis in order]
        self._results[name] = jax.ShapeDtypeStruct(shape, dtype or like.dtype)
        self._strides.append([*strides[1:-1], strides[0]])

    def _own_order(self, shape: Shape) -> tuple[list[int], list[int]]:
        """The axes with the side's before the inner ones, and each axis's stride in that order."""
        order = [*range(len(shape))]
        order.insert(-1 - self._inner, order.pop(-2))
        strides = _dense_strides(tuple(shape[axis] for axis in order))
        return order, [strides[order.index(axis)] for axis in range(len(shape))]

    def add_workspace(self, name: str, words: int) -> None:
        self._results[name] = jax.ShapeDtypeStruct((1,) * self._rank + (words,), np.uint32)
        self._strides.append([0] * (self._rank + 2))

    def call(self, **attributes: Any) -> Arrays:
        in_place = {name: f"final_{name}" for name in self._zeroed}
        results = self._results | {in_place[name]: like for name, like in self._zeroed.items()}
        found = native.call("pairs", self._operands, results, in_place=in_place, **attributes)
        found |= {name: found[final] for name, final in in_place.items()}

        def moved_back(splits: jax.Array) -> jax.Array:
            if splits.shape[0] > 1:
                return jnp.moveaxis(splits, -2 - self._inner, -2)
            # With no reshape after it, this move meets the user's own, and XLA cancels the two.
            return jnp.moveaxis(splits.squeeze(0), -2 - self._inner, -2)[None]

        return found | {name: moved_back(found[name]) for name in self._moved}


def _dense_strides(shape: Shape) -> list[int]:
    """An axis of size 1 broadcasts."""
    return [0 if size == 1 else math.prod(shape[axis + 1 :]) for axis, size in enumerate(shape)]


def _in_order(array: jax.Array, order: list[int]) -> jax.Array:
    """Without axes of size 1, which would keep XLA from cancelling this move with the user's."""
    kept = [axis for axis in order if array.shape[axis] > 1]
    return array.squeeze().transpose(np.argsort(np.argsort(kept)))
