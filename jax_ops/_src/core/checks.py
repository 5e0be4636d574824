"""Argument checks that every family shares. Each error names the argument and what would do."""

import math
import operator
from collections.abc import Collection
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

DType = np.dtype[Any]
FLOATS: tuple[DType, ...] = tuple(map(jnp.dtype, ("float16", "bfloat16", "float32", "float64")))
_FLOAT_NAMES = "float16, bfloat16, float32 or float64"


def accumulator(dtype: DType) -> DType:
    return np.dtype(np.float64 if dtype == np.float64 else np.float32)


def widened(dtype: DType) -> DType:
    """float32 for a narrower float, and any other type as it is."""
    is_narrow = jnp.issubdtype(dtype, jnp.floating) and dtype.itemsize < 4
    return np.dtype(np.float32) if is_narrow else dtype


def promote(*dtypes: DType) -> DType:
    """Promotion among the floats, which holds under `jax_numpy_dtype_promotion="strict"` too."""
    if len(set(dtypes)) == 1:
        return dtypes[0]
    return max(map(accumulator, dtypes), key=lambda dtype: dtype.itemsize)


def array(name: str, value: Any) -> Any:
    """`value` as something with a shape and a dtype, which `jit` will take."""
    if isinstance(value, jax.Array):
        return value
    try:
        return jnp.asarray(value)
    except (TypeError, ValueError, OverflowError) as error:
        got = (
            f"one of {value.dtype}"
            if isinstance(value, np.ndarray)
            else f"this {type(value).__name__}"
        )
        raise TypeError(f"{name} must be a JAX or NumPy array of numbers, not {got}") from error


def unwrapped(indices: Any) -> Any:
    """Clips 64-bit integers to int32's range, since JAX may wrap them into a valid index."""
    if isinstance(indices, list | tuple) and all(type(i) is int for i in jax.tree.leaves(indices)):
        indices = np.array(indices)
    if isinstance(indices, np.ndarray | np.generic) and indices.dtype in (np.int64, np.uint64):
        return indices.clip(-(2**31) if indices.dtype == np.int64 else 0, 2**31 - 1)
    return indices


def require_floats(name: str, value: jax.Array, *, any_width: bool = False) -> None:
    if value.dtype not in FLOATS and not (any_width and jnp.issubdtype(value.dtype, jnp.floating)):
        raise TypeError(
            f"{name} has dtype {value.dtype}; pass {_FLOAT_NAMES}, "
            f"for example {name}.astype(jnp.float32)"
        )


def float_dtype(name: str, value: Any) -> DType:
    try:
        dtype = jnp.dtype(value)
    except TypeError as error:
        raise TypeError(f"{name}={value!r} is not a dtype; pass {_FLOAT_NAMES}") from error
    if dtype not in FLOATS:
        raise TypeError(f"{name} is {dtype}; pass {_FLOAT_NAMES}")
    return np.dtype(jax.dtypes.canonicalize_dtype(dtype))


def number(
    name: str, value: Any, *, minimum: float = -math.inf, maximum: float = math.inf
) -> float:
    """A finite number that is known while tracing."""
    _require_static(name, value)
    try:
        if isinstance(value, str | bytes) or np.ndim(value) or np.iscomplexobj(value):
            raise TypeError
        result = float(value)
    except OverflowError:
        result = math.inf
    except (TypeError, ValueError):
        raise TypeError(f"{name} is {value!r}; pass a real number") from None
    if not math.isfinite(result) or not minimum <= result <= maximum:
        bound = f" of at least {minimum:g}" if math.isfinite(minimum) else ""
        bound += f" and at most {maximum:g}" if math.isfinite(maximum) else ""
        raise ValueError(f"{name} is {result}; pass a finite number{bound}")
    return result


def integer(name: str, value: Any) -> int:
    _require_static(name, value)
    try:
        return operator.index(value)
    except TypeError:
        raise TypeError(f"{name} is {value!r}; pass an int") from None


def count(name: str, value: Any, most: Any, because: str) -> int:
    found = integer(name, value)
    if found < 0 or (isinstance(most, int) and found > most):
        raise ValueError(f"{name} is {found}, but {because}; pass a {name} from 0 to {most}")
    return found


def scalar(name: str, value: Any, *, complex_too: bool = False) -> jax.Array:
    """One number, which may be traced."""
    found = array(name, value)
    if found.ndim or (jnp.iscomplexobj(found) and not complex_too):
        kind = "" if complex_too else "real "
        raise ValueError(f"{name} is {jax.typeof(found)}; pass one {kind}number")
    return found


def require_broadcast(name: str, value: jax.Array, shape: tuple[int, ...], whose: str) -> None:
    pairs = zip(value.shape[::-1], shape[::-1], strict=False)
    if value.ndim > len(shape) or any(size not in (1, full) for size, full in pairs):
        raise ValueError(
            f"{name} has shape {value.shape}, but must broadcast to {shape}, the shape of {whose}; "
            f"pass one of shape {shape[-1:]}, for example"
        )


def mask(name: str, value: Any, shape: tuple[int, ...], whose: str) -> jax.Array:
    found = array(name, value)
    if found.dtype != bool:
        raise TypeError(f"{name} has dtype {found.dtype}; pass booleans, for example {name} != 0")
    require_broadcast(name, found, shape, whose)
    return found


def dropout_key(key: Any, rate: float) -> jax.Array:
    advice = "pass one key, such as jax.random.key(0)"
    if key is None:
        raise ValueError(f"dropout_rate is {rate}, but there is no dropout_key; {advice}")
    key = array("dropout_key", key)
    is_typed = jnp.issubdtype(key.dtype, jax.dtypes.prng_key)
    if key.ndim != (not is_typed) or not (is_typed or key.dtype == jnp.uint32):
        raise TypeError(f"dropout_key is {jax.typeof(key)}; {advice}")
    if not is_typed and key.shape != (words := jax.eval_shape(jax.random.PRNGKey, 0).shape):
        raise TypeError(f"dropout_key has shape {key.shape}, not {words}; {advice}")
    return key


def flag(name: str, value: Any) -> bool:
    _require_static(name, value)
    if not isinstance(value, int | np.bool_ | np.integer):
        raise TypeError(f"{name} is {value!r}; pass True or False")
    return bool(value)


def choice(name: str, value: Any, choices: Collection[str]) -> str:
    """One of `choices`, whatever its case and the spaces around it."""
    if not isinstance(value, str) or value.strip().lower() not in choices:
        error = ValueError if isinstance(value, str) else TypeError
        raise error(f"{name} is {value!r}; pass one of {', '.join(map(repr, choices))}")
    return value.strip().lower()


def axes(name: str, value: Any, rank: int) -> tuple[int, ...]:
    """An axis or a sequence of them, as sorted numbers from 0."""
    _require_static(name, value)
    try:
        given = [operator.index(a) for a in (value if isinstance(value, tuple | list) else [value])]
    except TypeError:
        raise TypeError(f"{name} is {value!r}; pass an int or a tuple of ints") from None
    if not all(-rank <= axis < rank for axis in given):
        remedy = f"pass axes from {-rank} to {rank - 1}" if rank else "it needs at least one"
        raise ValueError(f"{name} is {value}, but the array has {rank} axes; {remedy}")
    found = sorted(axis % rank for axis in given)
    if len(set(found)) < len(found):
        raise ValueError(f"{name} is {value}, which repeats an axis; name each axis once")
    return tuple(found)


def _require_static(name: str, value: Any) -> None:
    if isinstance(value, jax.core.Tracer):
        raise TypeError(
            f"{name} is traced, but must be known while tracing; pass a Python value, "
            "or list it in jit's static_argnames"
        )
