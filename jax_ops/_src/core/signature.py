"""What an operation takes and gives, in named axes.

Every operand has the same number of leading axes, which broadcast as in NumPy, and then the core
axes that the signature names. Shapes, batching, sharding and dead-code elimination all follow.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol

import jax
import jax.numpy as jnp
import numpy as np

from jax_ops._src.core.checks import accumulator

Arrays = dict[str, jax.Array]
Shape = tuple[int, ...]
Labels = tuple[str | None, ...]
"""The name of each axis of an array; None where the array has size 1 and broadcasts."""


class Shaped(Protocol):
    @property
    def shape(self) -> Shape: ...
    @property
    def dtype(self) -> np.dtype[Any]: ...


@dataclass(frozen=True)
class Result:
    axes: tuple[str, ...]
    dtype: np.dtype[Any]
    reads: frozenset[str] | None = None
    """The operands that it depends on; None for all."""
    summed: tuple[int, ...] = ()
    """Axes that it is summed over and keeps with size 1. They are negative, so that they hold when
    `vmap` puts another in front."""
    merged: bool = False
    """Whether the kernel itself merges it over the shards of the axes that it lacks. Otherwise
    the shards' results are summed."""


@dataclass(frozen=True)
class Axes:
    """The axes of one call."""

    sizes: dict[str, int]
    operands: dict[str, Labels]
    results: dict[str, Labels]
    whole: frozenset[str]
    mixed: frozenset[str]
    indexed: frozenset[str]
    ignores_zeros: bool
    merged: frozenset[str]

    def shape(self, result: str) -> Shape:
        return tuple(1 if label is None else self.sizes[label] for label in self.results[result])

    def reduced(self, result: str) -> list[str]:
        """The axes that some operand has and this result has not."""
        present = {label for labels in self.operands.values() for label in labels}
        return [label for label in self.sizes if label in present - {*self.results[result]}]

    def is_separable(self, label: str) -> bool:
        """Whether separate calls on the parts of this axis can simply be joined or summed."""
        is_merged = any(label in self.reduced(name) for name in self.merged & self.results.keys())
        return not is_merged and label not in self.whole | self.mixed | self.indexed


@dataclass(frozen=True)
class Signature:
    operands: Mapping[str, tuple[str, ...]]
    """The core axes of every operand that a call may have."""
    results: Mapping[str, Result]
    whole: frozenset[str] = frozenset()
    """Core axes that a kernel cannot take a shard of."""
    mixed: frozenset[str] = frozenset()
    """Axes that the results keep, but along which each element depends on the others."""
    indexed: frozenset[str] = frozenset()
    """Axes along which an element's place matters, as it does for leaving out a diagonal."""
    ignores_zeros: bool = False
    """Whether a part in which every operand is zero adds nothing to any sum, so that shards of
    uneven size can be padded rather than gathered."""
    sizes: Mapping[str, int] = field(default_factory=dict)
    """The sizes of core axes that no operand has."""

    def reads(self, results: Iterable[str]) -> frozenset[str]:
        every = frozenset(self.operands)
        return frozenset().union(*(self.results[name].reads or every for name in results))

    def by_batch(self, operands: Mapping[str, Shaped], results: Iterable[str]) -> list[list[str]]:
        """Groups the results by the leading shape of the operands that they read.

        One call makes one group. A result must not take a batch axis from an operand that only
        other results read, since that operand is dropped when they go unused.
        """
        groups: dict[Shape, list[str]] = {}
        for result in results:
            leading = (
                operands[name].shape[: len(operands[name].shape) - len(self.operands[name])]
                for name in self.reads([result]) & operands.keys()
            )
            groups.setdefault(jnp.broadcast_shapes(*leading), []).append(result)
        return list(groups.values())

    def axes(self, operands: Mapping[str, Shaped], results: Iterable[str]) -> Axes:
        first = next(iter(operands))
        rank = len(operands[first].shape) - len(self.operands[first])
        leading = leading_labels(rank)
        named = {
            name: list(zip(leading + self.operands[name], operand.shape, strict=True))
            for name, operand in operands.items()
        }
        sizes = dict(self.sizes)
        for axes in named.values():
            sizes |= {label: size for label, size in axes if sizes.get(label, 1) == 1}

        def result_labels(result: Result) -> Labels:
            labels = (*leading, *result.axes)
            summed = {labels[axis] for axis in result.summed}
            return tuple(None if label in summed else label for label in labels)

        return Axes(
            sizes,
            {
                name: tuple(label if size == sizes[label] else None for label, size in axes)
                for name, axes in named.items()
            },
            {name: result_labels(self.results[name]) for name in results},
            self.whole,
            self.mixed,
            self.indexed,
            self.ignores_zeros,
            frozenset(name for name, result in self.results.items() if result.merged),
        )


def leading_labels(rank: int) -> tuple[str, ...]:
    return tuple(f"lead{axis}" for axis in range(rank))


def sum_to(array: jax.Array, shape: Shape) -> jax.Array:
    """Undoes a broadcast. A sum comes back in the accumulator's dtype."""
    axes = [axis for axis, size in enumerate(shape) if size != array.shape[axis]]
    return jnp.sum(array.astype(accumulator(array.dtype)), axes, keepdims=True) if axes else array


def resized(like: Shaped, axis: int | None, size: int, dtype: Any = None) -> Shaped:
    """The type with `size` along `axis`, if there is one."""
    shape = list(like.shape)
    if axis is not None:
        shape[axis] = size
    return jax.ShapeDtypeStruct(shape, like.dtype if dtype is None else dtype)
