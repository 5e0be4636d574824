"""The definition of `pairwise`: the whole matrix, in plain JAX."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp

from jax_ops._src import pairs
from jax_ops._src.core import checks, ranking, reductions, sharding
from jax_ops._src.core.signature import Arrays


@functools.partial(
    jax.tree_util.register_dataclass, data_fields=["elements", "mask"], meta_fields=[]
)
@dataclass(frozen=True)
class Stored:
    """As `Fused`."""

    elements: jax.Array
    mask: jax.Array

    @staticmethod
    def of(
        fn: pairs.Traced, masks: Sequence[pairs.Traced | jax.Array], rows: Any, columns: Any
    ) -> "Stored":
        rows = [sharding.without_reduced(leaf) for leaf in jax.tree.leaves(rows)]
        columns = [sharding.replicated(leaf) for leaf in jax.tree.leaves(columns)]
        return _stored(fn, masks, rows, columns)

    def transposed(self) -> "Stored":
        return Stored(self.elements.swapaxes(0, 1), self.mask.T)

    def dense(self) -> jax.Array:
        return jnp.where(self.mask[..., None], self.elements, 0)

    def times(self, values: jax.Array, exact: bool, normalizes: bool) -> jax.Array:
        dtype = checks.promote(self.elements.dtype, checks.accumulator(values.dtype))
        weights = self.dense()[..., 0].astype(dtype)
        if normalizes:
            maximum = jax.lax.stop_gradient(reductions.reduce(weights, "level", 1, self.mask))
            weights = jnp.exp(jnp.where(self.mask, weights - maximum[:, None], -jnp.inf))
            total = reductions.reduce(weights, "sum", 1, None)[:, None]
            weights /= jnp.where(total == 0, 1, total)
        values = sharding.replicated(values).astype(dtype)
        precision = "highest" if exact else "default"
        return jnp.matmul(sharding.replicated(weights, 1), values, precision=precision)

    def top_k(self, k: int, largest: bool) -> Arrays:
        sign = 1 if largest else -1
        scores, mask = (sharding.replicated(a, 1) for a in (self.elements[..., 0], self.mask))
        found = ranking.top_k(sign * scores, mask, k)
        return found | {"values": sign * found["values"]}

    def reduce(self, names: Sequence[str], is_whole: bool) -> Arrays:
        elements = self.elements
        mask = self.mask[..., None] | jnp.zeros_like(elements, bool)
        if is_whole:
            shape = (1, self.mask.size, elements.shape[-1])
            elements, mask = (sharding.replicated(a).reshape(shape) for a in (elements, mask))
        found = {name: reductions.reduce(elements, name, 1, mask) for name in names}
        return {name: array[0] if is_whole else array for name, array in found.items()}


def _stored(
    fn: pairs.Traced, masks: Sequence[pairs.Traced | jax.Array], rows: Any, columns: Any
) -> Stored:
    def over_pairs(function: Any, *matrices: jax.Array) -> jax.Array:
        of_row = jax.vmap(function, (None, 0, *[0] * len(matrices)))
        return jax.vmap(of_row, (0, None, *[0] * len(matrices)))(rows, columns, *matrices)

    # From a leaf, so that it is sharded as the rows are.
    of_rows = jnp.ones_like(rows[0], bool).all(tuple(range(1, rows[0].ndim)))
    mask = of_rows[:, None] & jnp.ones((1, columns[0].shape[0]), bool)
    for each in masks:
        mask &= over_pairs(each).reshape(mask.shape) if isinstance(each, pairs.Traced) else each

    def element(row: Any, column: Any, counts: jax.Array) -> jax.Array:
        def guarded(array: jax.Array) -> jax.Array:
            """No derivative passes to or from a pair that is left out, not even NaN."""
            if not masks or not jnp.issubdtype(array.dtype, jnp.inexact):
                return array
            return jnp.where(counts, array, jax.lax.stop_gradient(array))

        found = fn(row, column, guarded).ravel()
        return found.astype(checks.widened(found.dtype))

    return Stored(over_pairs(element, mask), mask)
