"""Checks attention's arguments, and gives each array all the leading axes, perhaps of size 1."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_ops._src.attention.head import Options
from jax_ops._src.core import checks
from jax_ops._src.core.precision import is_exact
from jax_ops._src.core.signature import Arrays, Shape


def vectors(query: Any, key: Any, value: Any) -> Arrays:
    given = {"query": query, "key": key, "value": value}
    arrays = {name: checks.array(name, array) for name, array in given.items()}
    for name, array in arrays.items():
        checks.require_floats(name, array)
        if array.ndim < 3:
            raise ValueError(f"{name} has shape {array.shape}; pass (..., length, heads, size)")
    q, k, v = (array.shape for array in arrays.values())
    if k[-1] != q[-1] or v[-3:-1] != k[-3:-1]:
        raise ValueError(
            f"query, key and value have shapes {q}, {k} and {v}; pass (..., T, N, H), "
            "(..., S, K, H) and (..., S, K, V)"
        )
    if k[-2] != q[-2] and (k[-2] == 0 or q[-2] % k[-2] != 0):
        raise ValueError(
            f"query has {q[-2]} heads, and key has {k[-2]}; pass a number of key heads that "
            "divides the query's"
        )
    return {n: _broadcasting(n, a, q[:-3], a.shape[-3:]) for n, a in arrays.items()}


def matrices(arrays: Arrays, bias: Any, mask: Any) -> Arrays:
    *leading, length, heads, _ = arrays["query"].shape
    shape, found = (*leading, heads, length, arrays["key"].shape[-3]), {}
    for name, given in (("bias", bias), ("mask", mask)):
        if given is None:
            continue
        array = checks.array(name, given)
        # As in `jax.nn`, a call with no batch may pass one of size 1.
        array = array[0] if not leading and array.shape[:-3] == (1,) else array
        if name == "mask":
            checks.mask(name, array, shape, "the scores")
        else:
            if jnp.issubdtype(array.dtype, jnp.integer):  # Such as minus a distance.
                array = array.astype(checks.accumulator(arrays["query"].dtype))
            checks.require_floats(name, array)
            checks.require_broadcast(name, array, shape, "the scores")
        found[name] = jnp.expand_dims(array, range(len(shape) - array.ndim))
    return found


def sequences(
    arrays: Arrays, query_lengths: Any, key_lengths: Any, segment_ids: Any, offset: Any
) -> Arrays:
    *leading, queries, _, _ = arrays["query"].shape
    keys = arrays["key"].shape[-3]
    given: dict[str, tuple[Any, Shape]] = {
        "query_seq_lengths": (query_lengths, ()),
        "key_value_seq_lengths": (key_lengths, ()),
        "query_offset": (None if type(offset) is int and offset == 0 else offset, ()),
    }
    if _is_pair(segment_ids):
        given |= {"segment_ids[0]": (segment_ids[0], (queries,))}
        given |= {"segment_ids[1]": (segment_ids[1], (keys,))}
    elif segment_ids is not None and queries != keys:
        raise ValueError(
            f"segment_ids is one array, but there are {queries} queries and {keys} keys; pass a "
            "tuple of the queries' ids and the keys'"
        )
    else:
        given["segment_ids"] = (segment_ids, (queries,))

    found = {}
    for name, (value, core) in given.items():
        if value is None:
            continue
        array = checks.array(name, value if core else checks.unwrapped(value))
        if not jnp.issubdtype(array.dtype, jnp.integer):
            raise TypeError(f"{name} has dtype {array.dtype}; pass integers")
        array = array[0] if not leading and array.shape == (1, *core) else array
        found[name] = _broadcasting(name, array if core else _positions(array), (*leading,), core)
    if "segment_ids" in found:
        found["segment_ids[0]"] = found["segment_ids[1]"] = found.pop("segment_ids")
    return found


def numbers(arrays: Arrays, scale: Any, sinks: Any) -> Arrays:
    *leading, _, heads, _ = arrays["query"].shape
    found = {}
    if scale is not None:
        found["scale"] = _broadcasting("scale", checks.scalar("scale", scale), (*leading,), ())
    if sinks is not None:
        found["sinks"] = _broadcasting("sinks", checks.array("sinks", sinks), (*leading,), (heads,))
        checks.require_floats("sinks", found["sinks"])
    return found


def options(
    is_causal: Any,
    window: Any,
    softcap: Any,
    dropout_rate: Any,
    score_fn: Any,
    mask_fn: Any,
    precision: Any,
    return_residual: Any,
    is_plain: bool,
) -> Options:
    if window is not None:
        sides = window if isinstance(window, tuple | list) else (window, window)
        if len(sides) != 2:
            raise ValueError(f"local_window_size is {window}; pass an int, or (left, right)")
        reaches = (checks.integer("local_window_size", side) for side in sides)
        window = tuple(min(max(reach, -(2**30)), 2**30) for reach in reaches)
    if softcap is not None and (softcap := checks.number("softcap", softcap)) <= 0:
        raise ValueError(f"softcap is {softcap}; pass a positive number, or None")
    for name, function in (("score_fn", score_fn), ("mask_fn", mask_fn)):
        if function is not None and not callable(function):
            raise TypeError(f"{name} is a {type(function).__name__}; pass a function of scalars")
    return Options(
        checks.flag("is_causal", is_causal),
        window,
        softcap,
        checks.number("dropout_rate", dropout_rate, minimum=0, maximum=1),
        score_fn,
        mask_fn,
        is_exact(precision),
        checks.flag("return_residual", return_residual),
        is_plain,
    )


def key(given: Any, options: Options) -> jax.Array | None:
    return checks.dropout_key(given, options.dropout_rate) if options.dropout_rate else None


def _is_pair(ids: Any) -> bool:
    """A list of two lists is rather the ids of two examples."""
    if not isinstance(ids, tuple | list) or len(ids) != 2 or not np.ndim(ids[0]):
        return False
    return isinstance(ids, tuple) or not isinstance(ids[0], list)


def _positions(array: jax.Array) -> jax.Array:
    """As int32, with room to add a position and a window."""
    limits = jnp.iinfo(array.dtype)
    return array.clip(max(limits.min, -(2**29)), min(limits.max, 2**29)).astype(jnp.int32)


def _broadcasting(name: str, array: jax.Array, leading: Shape, core: Shape) -> jax.Array:
    shape, own = (*leading, *core), array.shape[: array.ndim - len(core)]
    fits = all(size in (1, full) for size, full in zip(own[::-1], leading[::-1], strict=False))
    if array.shape[len(own) :] != core or len(own) > len(leading) or not fits:
        raise ValueError(
            f"{name} has shape {array.shape}, but the query's leading axes are {leading}; pass "
            f"shape {shape}"
        )
    return jnp.expand_dims(array, range(len(shape) - array.ndim))
