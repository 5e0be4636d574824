"""The public `pairwise`, and the matrix that it returns."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, overload

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jax_ops._src import pairs
from jax_ops._src.core import checks, reductions, twin
from jax_ops._src.core.naming import named
from jax_ops._src.core.precision import is_exact
from jax_ops._src.core.signature import Arrays, Shape
from jax_ops._src.pairwise import arguments
from jax_ops._src.pairwise.fused import Fused
from jax_ops._src.pairwise.stored import Stored

PairFunction = Callable[[Any, Any], ArrayLike]


@named
def pairwise(
    fn: PairFunction,
    rows: Any,
    columns: Any,
    *,
    where: PairFunction | ArrayLike | None = None,
    precision: jax.lax.PrecisionLike = None,
) -> "Pairwise":
    """The matrix of `fn(rows[i], columns[j])`, which is never stored.

    Its definition is `jax.vmap(jax.vmap(fn, (None, 0)), (0, None))(rows, columns)`. Neither what
    is computed from it nor a derivative of any order holds more than 256 MiB of pairs.
    [Formulas over pairs](pairwise.md) says which formulas run as kernels.

    Args:
      fn: any pure JAX function of one row and one column that returns a float, or a vector of up to
        64 floats. Arrays that it closes over may be traced, batched and differentiated. It gets
        floats of less than 32 bits as float32.
      rows: an array or a pytree of arrays, of any dtypes, each with M along its first axis. For a
        row's position, pass `jnp.arange(M)` as a leaf. Batches come from `vmap`.
      columns: likewise, with N along the first axis.
      where: such a function that returns a boolean, or booleans that broadcast against `(M, N)`. A
        pair that is False counts for nothing, even if `fn` is NaN or infinite there, as long as
        `values` and what `fn` computes from one side are finite.
      precision: as for `jnp.matmul`, of the products in `fn` and of that with `values`.

    Returns:
      A `Pairwise`, whose results are float32 (float64 for float64).

    Example:
      >>> x = jnp.array([[0.0, 0.0], [3.0, 4.0]])
      >>> distances = jax_ops.pairwise(lambda a, b: jnp.linalg.norm(a - b), x, x)
      >>> distances @ jnp.array([1.0, 10.0])
      Array([50.,  5.], dtype=float32)
    """
    rows, columns = arguments.side("rows", rows), arguments.side("columns", columns)
    shape = (arguments.length(rows), arguments.length(columns))
    exact = is_exact(precision)
    setting = jax.default_matmul_precision("highest" if exact else "default")
    with contextlib.nullcontext() if precision is None else setting:
        traced = arguments.formula(fn, rows, columns)
        masks = [] if where is None else [arguments.mask(where, rows, columns, shape)]
    if twin.wants_plain():
        matrix: Fused | Stored = Stored.of(traced, masks, rows, columns)
    else:
        matrix = Fused(pairs.formula(traced, masks, rows, columns))
    return Pairwise(matrix, (*shape, *traced.returned.shape), exact)


@functools.partial(
    jax.tree_util.register_dataclass, data_fields=["_matrix"], meta_fields=["shape", "_exact"]
)
@dataclass(frozen=True, eq=False, repr=False)
class Pairwise:
    """What `pairwise` returns. It is a pytree, so it passes through `jit`.

    `K @ values`, for values `(N,)` or `(N, R)`, is the product with the matrix, in which a pair
    that is left out is 0. `values @ K` takes `(M,)` or `(R, M)`.

    Attributes:
      shape: `(M, N)`, and then the vector's length if `fn` returns one. Only `reduce` and `dense`
        take a matrix of vectors.
      T: the matrix with its rows and columns exchanged.
    """

    _matrix: Fused | Stored
    shape: Shape
    _exact: bool
    __array_ufunc__ = None  # So that NumPy leaves `values @ K` to this class.

    def __repr__(self) -> str:
        return f"Pairwise(shape={self.shape})"

    @property
    def T(self) -> "Pairwise":
        rows, columns, *vector = self.shape
        return Pairwise(self._matrix.transposed(), (columns, rows, *vector), self._exact)

    def __matmul__(self, values: ArrayLike) -> jax.Array:
        return self._times(values, False)

    def __rmatmul__(self, values: ArrayLike) -> jax.Array:
        return (self.T @ checks.array("values", values).T).T

    def softmax(self) -> "PairwiseSoftmax":
        """The softmax along each row, for `K.softmax() @ values`.

        A row with no pair left gives 0, and no gradient.
        """
        self._require_numbers("softmax")
        return PairwiseSoftmax(self)

    @overload
    def reduce(self, op: str, axis: int | None) -> jax.Array: ...
    @overload
    def reduce(
        self, op: tuple[str, ...] | list[str], axis: int | None
    ) -> tuple[jax.Array, ...]: ...
    def reduce(
        self, op: str | Sequence[str], axis: int | None
    ) -> jax.Array | tuple[jax.Array, ...]:
        """As `reduce` of the matrix.

        Args:
          op: a name that `reduce` takes, or a tuple of them.
          axis: 1 or -1 for a result for each row, 0 or -2 for each column, or `None` for one in
            all. The elements of a vector are always reduced each by itself.

        Returns:
          The result, or a tuple for a tuple of names. Where no pair is left, it is the reduction's
          identity.
        """
        names, along = reductions.public_names(op), arguments.axis(axis)
        arguments.require_reducible(names, along, self.shape)
        matrix = (self.T if along == 0 else self)._matrix
        found = _reduce(matrix, tuple(dict.fromkeys(names)), along is None, len(self.shape) > 2)
        return found[names[0]] if isinstance(op, str) else tuple(found[name] for name in names)

    def top_k(self, k: int, *, largest: bool = True) -> tuple[jax.Array, jax.Array]:
        """The `k` best of each row, as `matmul_top_k` gives them.

        Returns:
          `(values, indices)`, each `(M, k)`, best first. A place that `where` leaves unfilled has
          index N.
        """
        self._require_numbers("top_k")
        count = checks.count("k", k, self.shape[1], f"the matrix has shape {self.shape}")
        return _top_k(self, count, checks.flag("largest", largest))

    def dense(self) -> jax.Array:
        """The whole matrix, with 0 for a pair that is left out."""
        return _dense(self)

    def _times(self, values: Any, normalizes: bool) -> jax.Array:
        self._require_numbers("@")
        return _times(self, arguments.values(values, self.shape), normalizes)

    def _require_numbers(self, method: str) -> None:
        if len(self.shape) > 2:
            raise ValueError(
                f"fn returns a vector of {self.shape[2]}, but {method} needs a number for each "
                "pair; pass a fn that returns one, or use reduce or dense"
            )


@functools.partial(jax.tree_util.register_dataclass, data_fields=["_scores"], meta_fields=[])
@dataclass(frozen=True, eq=False)
class PairwiseSoftmax:
    """What `Pairwise.softmax` returns: a pytree that takes `@ values`."""

    _scores: Pairwise

    def __matmul__(self, values: ArrayLike) -> jax.Array:
        return self._scores._times(values, True)


def _method(*static: int) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Jitted, so that an eager call is one dispatch, and builds its program only once."""

    def decorate(function: Callable[..., Any]) -> Callable[..., Any]:
        scoped = jax.named_scope("jax_ops.pairwise")(function)
        return jax.jit(scoped, static_argnums=static, inline=True)

    return decorate


@_method(2)
def _times(matrix: Pairwise, values: jax.Array, normalizes: bool) -> jax.Array:
    if not jnp.issubdtype(values.dtype, jnp.floating) or values.dtype not in checks.FLOATS:
        values = values.astype(jnp.float64 if values.dtype.itemsize == 8 else jnp.float32)
    columns = values[:, None] if values.ndim == 1 else values
    product = matrix._matrix.times(columns, matrix._exact, normalizes)
    return product[:, 0] if values.ndim == 1 else product


@_method(1, 2, 3)
def _reduce(
    matrix: Fused | Stored, names: tuple[str, ...], is_whole: bool, has_vectors: bool
) -> Arrays:
    found = matrix.reduce(names, is_whole)
    return {name: array if has_vectors else array[..., 0] for name, array in found.items()}


@_method(1, 2)
def _top_k(matrix: Pairwise, k: int, largest: bool) -> tuple[jax.Array, jax.Array]:
    found = matrix._matrix.top_k(k, largest)
    return found["values"], jnp.minimum(found["indices"], jnp.asarray(matrix.shape[1], jnp.int32))


@_method()
def _dense(matrix: Pairwise) -> jax.Array:
    elements = matrix._matrix.dense()
    return elements if len(matrix.shape) > 2 else elements[..., 0]
