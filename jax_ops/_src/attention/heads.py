"""Maps one head's attention over the heads and the batch."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding, PartitionSpec

from jax_ops._src.attention import head
from jax_ops._src.attention.head import Options
from jax_ops._src.core import sharding
from jax_ops._src.core.signature import Arrays

_QUERY_HEADS = {"query": 1, "seeds": 1, "bias": 0, "mask": 0, "sinks": 0, "head": 0}
_KEY_HEADS = {"key": 1, "value": 1}
"""The axis of the heads in each array that has one, after the leading axes."""


def attend(arrays: Arrays, key: jax.Array | None, options: Options) -> Any:
    # The user's functions may close over tracers, and so cannot be part of a cache's key.
    function = _attend if options.score_fn or options.mask_fn else _jitted
    return function(arrays, key, options)


def _attend(arrays: Arrays, key: jax.Array | None, options: Options) -> Any:
    *leading, length, heads, _ = arrays["query"].shape
    rank, key_heads = len(leading), arrays["key"].shape[-2]
    arrays = arrays | {"head": jnp.arange(heads, dtype=jnp.int32).reshape(*[1] * rank, heads)}
    if key is not None:
        of_queries, of_keys = jax.random.split(key)
        arrays["seeds"] = jax.random.bits(of_queries, (*leading, length, heads), jnp.uint32)
        shape = (*[1] * rank, arrays["key"].shape[-3])
        arrays["key_seeds"] = jax.random.bits(of_keys, shape, jnp.uint32)

    has_groups = key_heads not in (1, heads)
    function = functools.partial(head.attend, options=options, inner_axes=1 + has_groups)
    if has_groups:
        function = _mapped(function, _QUERY_HEADS, 1)
        arrays |= {
            name: _in_groups(arrays[name], rank + axis, key_heads)
            for name, axis in _QUERY_HEADS.items()
            if name in arrays
        }
    function = _mapped(function, _QUERY_HEADS | _KEY_HEADS, 1)
    for _ in leading:
        function = _mapped(function, dict.fromkeys(arrays, 0), 0)
    found = function(arrays)
    if has_groups:
        found = [jax.lax.collapse(array, rank + 1, rank + 3) for array in found]
    return tuple(found) if options.return_residual else found[0]


_jitted = jax.jit(_attend, static_argnums=2, inline=True)


def _in_groups(array: jax.Array, axis: int, groups: Any) -> jax.Array:
    """With the heads' axis parted into the groups, and the heads of each."""
    own, size = jax.typeof(array).sharding, array.shape[axis]
    parts = (1, 1) if size == 1 else (groups, size // groups)
    if own.spec[axis] and not _divides(own, axis, groups):
        array = sharding.replicated(array, axis)
    return array.reshape(*array.shape[:axis], *parts, *array.shape[axis + 1 :])


def _divides(own: NamedSharding, axis: int, size: int) -> bool:
    return bool(size % sharding.shards(own.mesh, own.spec[axis]) == 0)


def _mapped(function: Callable[[Arrays], Any], axes: Mapping[str, int], out_axis: int) -> Any:
    """As `vmap`, but an axis of size 1 is shared, and the others are sharded as the query's."""

    def mapped(arrays: Arrays) -> Any:
        query, size = jax.typeof(arrays["query"]), arrays["query"].shape[axes["query"]]
        in_axes = {
            name: axes[name] if name in axes and array.shape[axes[name]] == size else None
            for name, array in arrays.items()
        }

        def ready(name: str, array: jax.Array) -> jax.Array:
            if (axis := in_axes[name]) is None:
                array = array.squeeze(axes[name]) if name in axes else array
            return _sharded_along(
                array, axis, query.sharding.spec[axes["query"]], query.sharding.mesh
            )

        own = {name: ready(name, array) for name, array in arrays.items()}
        return jax.vmap(function, (in_axes,), out_axis)(own)

    return mapped


def _sharded_along(array: jax.Array, axis: int | None, entry: Any, mesh: Any) -> jax.Array:
    """So that these mesh axes shard this axis, if there is one, and no other."""
    own = jax.typeof(array).sharding
    taken = {*sharding.axes_in(entry)}
    wanted = [
        entry if place == axis else None if taken & {*sharding.axes_in(present)} else present
        for place, present in enumerate(own.spec.partitions)
    ]
    if wanted == [*own.spec.partitions] and not own.spec.reduced:
        return array
    return jax.reshard(
        array, NamedSharding(own.mesh if mesh.empty else mesh, PartitionSpec(*wanted))
    )
