"""The public block pointer."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jax_ops._src.blocks import offsets as arithmetic
from jax_ops._src.blocks import primitives
from jax_ops._src.blocks.reference import BlockOptions
from jax_ops._src.blocks.view import View, checked_view
from jax_ops._src.core import checks, twin
from jax_ops._src.core.naming import named
from jax_ops._src.core.operation import Operation
from jax_ops._src.core.signature import Arrays, Shape

Offsets = ArrayLike | Sequence[Any]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class BlockPtr:
    """A window, or many, on an array. `block_ptr` makes one.

    It is an immutable pytree, so it can be the carry of a loop, where stores update in place. The
    array, the blocks and `fill` all have gradients.

    Attributes:
      array: the whole array, with what was stored or added.
      offsets: `(..., rank)`: where each window starts, which may be outside the array.
      block_shape: the extents of a window.
    """

    array: jax.Array
    offsets: jax.Array
    _view: View = dataclasses.field(metadata={"static": True})
    _is_plain: bool = dataclasses.field(metadata={"static": True})

    @property
    def block_shape(self) -> Shape:
        return self._view.block_shape

    def advance(self, deltas: Offsets) -> "BlockPtr":
        """Gives a pointer whose windows are moved by `deltas`, which broadcast against `offsets`.

        An offset that reaches a limit of its dtype stays there, outside the array.
        """
        deltas = self._checked("deltas", deltas)
        try:
            jnp.broadcast_shapes(deltas.shape, self.offsets.shape)
        except ValueError:
            raise ValueError(
                f"deltas has shape {deltas.shape}, but offsets has shape {self.offsets.shape}; "
                "pass deltas that broadcast against them"
            ) from None
        return dataclasses.replace(self, offsets=arithmetic.add(self.offsets, deltas))

    def move_to(self, offsets: Offsets) -> "BlockPtr":
        """Gives a pointer whose windows start at `offsets`, given as for `block_ptr`."""
        return dataclasses.replace(self, offsets=self._checked("offsets", offsets))

    @named
    def load(self, fill: ArrayLike = 0) -> jax.Array:
        """Gives `(..., *block_shape)`, with `fill` wherever a window is outside the array."""
        is_zero = isinstance(fill, int) and fill == 0
        given = (
            {}
            if is_zero
            else {
                "fill": self._as_elements(
                    "fill", checks.scalar("fill", self._typed("fill", fill), complex_too=True)
                )
            }
        )
        return self._run(primitives.load, given)

    @named
    def store(self, blocks: ArrayLike) -> "BlockPtr":
        """Gives a pointer whose `array` has `blocks`, which broadcast against what `load` gives.

        What falls outside the array is dropped, and where windows overlap the last one wins.
        """
        if self._view.overlaps():
            raise ValueError(
                f"shape {self._view.shape} with strides {self._view.strides} overlaps itself, so a "
                "store has no one meaning; pass strides that keep its elements apart, or use add"
            )
        return dataclasses.replace(self, array=self._run(primitives.store, self._blocks(blocks)))

    @named
    def add(self, blocks: ArrayLike) -> "BlockPtr":
        """Like `store`, but sums: in a fixed order, and 16-bit floats in float32.

        For that, the CPU widens the whole array when there are several windows.
        """
        return dataclasses.replace(self, array=self._run(primitives.add, self._blocks(blocks)))

    def __repr__(self) -> str:
        def described(leaf: Any) -> str:
            return f"{leaf.dtype}{list(leaf.shape)}" if hasattr(leaf, "dtype") else repr(leaf)

        is_one = (
            isinstance(self.offsets, jax.Array)
            and not isinstance(self.offsets, jax.core.Tracer)
            and self.offsets.ndim == 1
        )
        offsets = tuple(self.offsets.tolist()) if is_one else described(self.offsets)
        view = "".join(
            f", {name}={value}" for name, value in self._view._asdict().items() if value is not None
        )
        return f"BlockPtr({described(self.array)}, offsets={offsets}{view})"

    def _checked(self, name: str, value: Any) -> jax.Array:
        return arithmetic.checked(name, value, len(self.block_shape), self.offsets.dtype)

    def _typed(self, name: str, value: Any) -> Any:
        """A Python integer need not fit int32, only the array's dtype."""
        if not isinstance(value, int) or abs(value) < 2**31:
            return value
        try:
            return np.array(value, self.array.dtype)
        except OverflowError:
            raise ValueError(f"{name} is {value}; pass a value of {self.array.dtype}") from None

    def _as_elements(self, name: str, value: jax.Array) -> jax.Array:
        kinds = (jnp.complexfloating, jnp.inexact)
        if any(
            jnp.issubdtype(value.dtype, k) and not jnp.issubdtype(self.array.dtype, k)
            for k in kinds
        ):
            raise TypeError(
                f"{name} has dtype {value.dtype}, but the array has {self.array.dtype}; "
                f"pass {name} of the array's kind, for example with astype"
            )
        return value.astype(self.array.dtype)

    def _blocks(self, value: Any) -> Arrays:
        blocks, shape = (
            checks.array("blocks", self._typed("blocks", value)),
            (*self.offsets.shape[:-1], *self.block_shape),
        )
        checks.require_broadcast("blocks", blocks, shape, "the windows")
        return {"blocks": self._as_elements("blocks", blocks)}

    def _run(self, operation: Operation[BlockOptions], given: Arrays) -> jax.Array:
        checked_view(self.array.shape, *self._view)  # A transform may have changed the leaves.
        options = BlockOptions(
            self._view, self.array.shape, self.array.dtype, self.offsets.ndim - 1
        )
        return _windows(
            given | {"array": self.array, "offsets": self.offsets},
            operation,
            options,
            self._is_plain,
        )


@functools.partial(jax.jit, static_argnums=(1, 2, 3), inline=True)
def _windows(
    operands: Arrays, operation: Operation[BlockOptions], options: BlockOptions, is_plain: bool
) -> jax.Array:
    if "blocks" in operands:
        shape = (*operands["offsets"].shape[:-1], *options.view.block_shape)
        operands = operands | {"blocks": jnp.broadcast_to(operands["blocks"], shape)}
    result = "updated" if "blocks" in operands else "loaded"
    return (operation.plain if is_plain else operation)(operands, [result], options)[result]


def block_ptr(
    array: ArrayLike,
    block_shape: int | Sequence[int],
    offsets: Offsets = 0,
    *,
    shape: Sequence[int] | None = None,
    strides: Sequence[int] | None = None,
) -> BlockPtr:
    """A window of `block_shape` on `array`, which moves, pads and scatters.

    Unlike `lax.dynamic_slice`, it never shifts a window to fit.

    Args:
      array: numbers or booleans, of any rank.
      block_shape: one extent for each axis, known while tracing.
      offsets: integers, which may be traced, negative or past the end: one for all the axes, one
        for each, or an array `(..., rank)` of many windows.
      shape: of another view of the flattened array.
      strides: of that view, in elements. One that overlaps itself takes `load` and `add`, but no
        `store`.

    Returns:
      A `BlockPtr`.

    Example:
      >>> ptr = jax_ops.block_ptr(jnp.arange(1, 5), 3, -1)
      >>> ptr.load(), ptr.advance(3).load(fill=9)
      (Array([0, 1, 2], dtype=int32), Array([3, 4, 9], dtype=int32))
      >>> ptr.add(10).array
      Array([11, 12,  3,  4], dtype=int32)
    """
    array = jnp.asarray(checks.array("array", array))
    if jnp.issubdtype(array.dtype, jax.dtypes.extended):
        raise TypeError(
            f"array has dtype {array.dtype}; pass numbers, such as jax.random.key_data(array)"
        )
    view = checked_view(array.shape, block_shape, shape, strides)
    dtype = arithmetic.dtype_for(offsets, view.of(array.shape)[0])
    return BlockPtr(
        array.astype(array.dtype),
        arithmetic.checked("offsets", offsets, len(view.block_shape), dtype),
        view,
        twin.wants_plain(),
    )
