"""Checks the arguments of `pairwise` and of its matrix's methods."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jax_ops._src import pairs
from jax_ops._src.core import checks, reductions, sharding
from jax_ops._src.core.signature import Shape

_LONGEST_VECTOR = 64
_LONGEST_SIDE = 2**31 - 1024


def side(name: str, tree: Any) -> Any:
    """As a tree of arrays that `vmap` takes: sharded alike along the first axis, and no other."""
    if (
        isinstance(tree, list)
        and tree
        and all(isinstance(x, int | float) for x in jax.tree.leaves(tree))
    ):
        tree = checks.array(name, tree)  # As a pytree it would have only scalars.
    paths, structure = jax.tree.flatten_with_path(tree)
    names = [name + jax.tree_util.keystr(path) for path, _ in paths]
    leaves = {own: checks.array(own, leaf) for own, (_, leaf) in zip(names, paths, strict=True)}
    if not leaves:
        raise ValueError(f"{name} has no arrays; pass an array, or a pytree of them")
    for own, leaf in leaves.items():
        if not leaf.ndim:
            raise ValueError(
                f"{own} is a scalar; pass an array with an entry for each of the {name}, or let fn "
                "close over it"
            )
        if leaf.shape[0] != leaves[names[0]].shape[0]:
            raise ValueError(
                f"{own} has shape {leaf.shape}, but {names[0]} has shape {leaves[names[0]].shape}; "
                "pass leaves of the same length"
            )
        if isinstance(leaf.shape[0], int) and leaf.shape[0] > _LONGEST_SIDE:
            raise ValueError(f"{own} has shape {leaf.shape}; pass at most 2^31 - 1024 {name}")
    return jax.tree.unflatten(structure, sharding.alike(list(leaves.values())))


def length(tree: Any) -> Any:
    return jax.tree.leaves(tree)[0].shape[0]


def formula(fn: Any, rows: Any, columns: Any) -> pairs.Traced:
    traced = _traced("fn", fn, rows, columns)
    shape, dtype = traced.returned.shape, traced.returned.dtype
    if not jnp.issubdtype(dtype, jnp.floating):
        raise TypeError(
            f"fn{_line_of(fn)} returns {dtype}; pass one that returns a float, for example with "
            ".astype(jnp.float32)"
        )
    if len(shape) > 1 or not all(isinstance(n, int) and 0 < n <= _LONGEST_VECTOR for n in shape):
        raise ValueError(
            f"fn{_line_of(fn)} returns shape {shape} for one row and one column; pass one that "
            f"returns a number, or a vector of 1 to {_LONGEST_VECTOR}"
        )
    return traced


def mask(where: Any, rows: Any, columns: Any, shape: Shape) -> pairs.Traced | jax.Array:
    if not callable(where):
        array = checks.mask("where", where, shape, "the matrix")
        return jnp.expand_dims(array, range(2 - array.ndim))
    traced = _traced("where", where, rows, columns)
    if traced.returned.dtype != bool:
        raise TypeError(
            f"where{_line_of(where)} returns {traced.returned.dtype}; pass one that returns a "
            "boolean, such as a comparison"
        )
    if math.prod(traced.returned.shape) != 1:
        raise ValueError(
            f"where{_line_of(where)} returns shape {traced.returned.shape} for one row and one "
            "column; pass one that returns one boolean, for example with .any() or .all()"
        )
    return traced


def values(given: Any, shape: Shape) -> jax.Array:
    array = checks.array("values", given)
    if array.ndim not in (1, 2) or array.shape[0] != shape[1]:
        raise ValueError(
            f"values has shape {array.shape}, but the matrix has shape {shape}; pass values of "
            f"shape ({shape[1]},) or ({shape[1]}, R), and use vmap for a batch"
        )
    if jnp.iscomplexobj(array):
        raise TypeError(f"values has dtype {array.dtype}; pass its real and imaginary parts")
    return array


def axis(given: Any) -> int | None:
    if given is None:
        return None
    found = checks.axes("axis", given, 2)
    if not found:
        raise ValueError(f"axis is {given}; pass 0, 1 or None")
    return found[0] if len(found) == 1 else None


def require_reducible(names: Sequence[str], along: int | None, shape: Shape) -> None:
    count = math.prod(shape[:2]) if along is None else shape[along]
    for name in names:
        if name in (*reductions.INDEX_OF, *reductions.INDICES) and count == 0:
            raise ValueError(
                f"op is {name!r}, but the matrix has shape {shape}; pass something to reduce"
            )
        if name in reductions.INDICES and isinstance(count, int) and count >= 2**31:
            raise ValueError(f"an index among {count} pairs does not fit int32; pass an axis")


def _traced(name: str, function: Any, rows: Any, columns: Any) -> pairs.Traced:
    if not callable(function):
        raise TypeError(
            f"{name} is a {type(function).__name__}; pass a function of one row and one column"
        )
    traced = pairs.Traced.of(name, function, rows, columns)
    if not isinstance(traced.returned, jax.ShapeDtypeStruct):
        raise TypeError(
            f"{name}{_line_of(function)} returns {jax.tree.structure(traced.returned)}; pass one "
            "that returns one array"
        )
    return traced


def _line_of(function: Any) -> str:
    code = getattr(function, "__code__", None)
    return f" at {code.co_filename}:{code.co_firstlineno}" if code else ""
