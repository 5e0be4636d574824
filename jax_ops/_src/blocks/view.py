"""The static half of a block pointer: how its array is seen, and the shape of its window."""

import math
from typing import Any, NamedTuple

import jax
import numpy as np

from jax_ops._src.core import checks
from jax_ops._src.core.signature import Shape

# An irregular view is checked for overlap by listing its elements, up to this many.
_MOST_TO_LIST = 1 << 24


def dense_strides(shape: Shape) -> Shape:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


class View(NamedTuple):
    block_shape: Shape
    shape: Shape | None
    """None, like `strides`, for the array as it is."""
    strides: Shape | None

    def of(self, array_shape: Shape) -> tuple[Shape, Shape]:
        """The shape and the strides."""
        shape = array_shape if self.shape is None else self.shape
        return shape, dense_strides(shape) if self.strides is None else self.strides

    def overlaps(self) -> bool:
        """Whether two of its elements may be one of the array's."""
        if self.shape is None or self.strides is None or 0 in self.shape:
            return False
        axes = sorted(
            (stride, size)
            for stride, size in zip(self.strides, self.shape, strict=True)
            if size > 1
        )
        reach, is_nested = 0, True
        for stride, size in axes:
            is_nested, reach = is_nested and stride > reach, reach + stride * (size - 1)
        count = math.prod(self.shape)
        if is_nested or count > min(reach + 1, _MOST_TO_LIST):
            return not is_nested
        places = sum(np.ix_(*(stride * np.arange(size) for stride, size in axes)))
        return bool(np.unique(places).size < count)


def _sizes(name: str, value: Any) -> Shape:
    given = value if isinstance(value, tuple | list) or np.ndim(value) == 1 else [value]
    sizes: tuple[Any, ...] = tuple(
        size if jax.export.is_symbolic_dim(size) else checks.integer(name, size) for size in given
    )
    if any(isinstance(size, int) and size < 0 for size in sizes):
        raise ValueError(f"{name} is {sizes}; pass numbers that are not negative")
    return sizes


def checked_view(array_shape: Shape, block_shape: Any, shape: Any, strides: Any) -> View:
    if shape is None and strides is not None:
        raise ValueError("strides need a shape; pass shape too")
    view = View(
        _sizes("block_shape", block_shape),
        *(None if v is None else _sizes(n, v) for n, v in [("shape", shape), ("strides", strides)]),
    )
    shape, strides = view.of(array_shape)
    for name, sizes in [("block_shape", view.block_shape), ("strides", strides)]:
        if len(sizes) != len(shape):
            raise ValueError(
                f"{name} is {sizes}, but the view has shape {shape}; pass {len(shape)} numbers"
            )
    last = sum(stride * (size - 1) for stride, size in zip(strides, shape, strict=True))
    if view.shape is not None and 0 not in shape and last >= math.prod(array_shape):
        raise ValueError(
            f"shape {shape} with strides {strides} reaches element {last}, but the array has "
            f"{math.prod(array_shape)}; pass a view that ends within it"
        )
    return view
