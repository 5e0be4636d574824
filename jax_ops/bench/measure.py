"""Compiles, checks and times the cases, and measures the device's ceilings."""

import functools
import math
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp

from jax_ops.bench.case import Case


class MismatchError(Exception):
    pass


@dataclass(frozen=True)
class Ceilings:
    bytes_per_second: float
    flops_per_second: float


@dataclass(frozen=True)
class Measurement:
    name: str
    seconds: float
    xla_seconds: float | None
    floor_seconds: float | None
    """At the device's ceiling."""
    temporary_bytes: int
    xla_temporary_bytes: int | None
    peer_seconds: dict[str, float | None]
    """None for a peer that is not installed, or refuses the case."""


def seconds_per_call(call: Callable[[], Any], wait: Callable[[Any], Any]) -> float:
    """The median over five queues of calls, each about 50 ms long, after a warm-up. A call that
    takes over a second is timed once."""

    def queue(calls: int) -> float:
        start = time.perf_counter()
        for _ in range(calls):
            result = call()
        wait(result)
        return (time.perf_counter() - start) / calls

    queue(1)
    if (once := queue(1)) > 1:
        return once
    calls = min(max(int(0.05 / queue(2)), 2), 200)
    return statistics.median(queue(calls) for _ in range(5))


def _time(function: Callable[..., Any], *arrays: jax.Array) -> float:
    return seconds_per_call(lambda: function(*arrays), jax.block_until_ready)


def _noise(types: Sequence[jax.ShapeDtypeStruct]) -> list[jax.Array]:
    keys = jax.random.split(jax.random.key(0, impl="rbg"), len(types))
    return [
        (
            jax.random.normal(key, (math.prod(like.shape),), "float32")
            * (20 if like.dtype == jnp.int8 else 1)
        )
        .astype(like.dtype)
        .reshape(like.shape)
        for key, like in zip(keys, types, strict=True)
    ]


def _difference(ours: Any, expected: Any) -> jax.Array:
    def relative(a: jax.Array, b: jax.Array) -> jax.Array:
        if jnp.issubdtype(a.dtype, jnp.integer):  # Indices, of which near ties may differ.
            return (a != b).mean()
        a, b = a.astype("float32"), b.astype("float32")
        return jnp.sqrt(jnp.square(a - b).sum() / jnp.square(b).sum())

    return jnp.stack(jax.tree.leaves(jax.tree.map(relative, ours, expected)))


def ceilings(on_cpu: bool) -> Ceilings:
    """The faster of two ways to copy a large array, and a large matrix product."""
    elements, side, dtype = (2**24, 1024, "float32") if on_cpu else (2**28, 8192, "bfloat16")
    types = [jax.ShapeDtypeStruct(shape, dtype) for shape in [(elements,), (side, side)]]
    x, a = jax.jit(functools.partial(_noise, types))()
    copy = min(_time(jax.jit(function), x) for function in (jnp.copy, jnp.negative))
    return Ceilings(2 * x.nbytes / copy, 2 * side**3 / _time(jax.jit(lambda a: a @ a.T), a))


class Race:
    """One case's programs. Making it only compiles, so several can be made at once."""

    def __init__(self, case: Case) -> None:
        def compiled(function: Callable[..., Any], *types: Any) -> Any:
            return jax.jit(function).lower(*types).compile()

        self.case = case

        def inputs() -> Sequence[jax.Array]:
            return case.prepare(*_noise(case.inputs))

        self._inputs, types = compiled(inputs), jax.eval_shape(inputs)
        self._ours, self._xla = compiled(case.ours, *types), case.xla and compiled(case.xla, *types)
        if case.xla:
            results = (jax.eval_shape(function, *types) for function in (case.ours, case.xla))
            self._difference = compiled(_difference, *results)

    def run(self, limits: Ceilings, with_peers: bool) -> Measurement:
        case, arrays = self.case, self._inputs()
        if self._xla:
            differences = self._difference(self._ours(*arrays), self._xla(*arrays)).tolist()
            if not all(difference <= case.tolerance for difference in differences):
                raise MismatchError(
                    f"{case.name}: results differ from plain JAX's by {differences}"
                )
        floor = max(case.bytes / limits.bytes_per_second, case.flops / limits.flops_per_second)
        peers = case.peers if with_peers else {}
        return Measurement(
            case.name,
            _time(self._ours, *arrays),
            self._xla and _time(self._xla, *arrays),
            floor or None,
            self._ours.memory_analysis().temp_size_in_bytes,
            self._xla and self._xla.memory_analysis().temp_size_in_bytes,
            {name: _time_peer(make, arrays) for name, make in peers.items()},
        )


def _time_peer(make: Callable[[], Callable[..., Any]], arrays: Sequence[jax.Array]) -> float | None:
    import torch

    tensors = [torch.from_dlpack(array).clone() for array in arrays]
    wait = torch.get_device_module(tensors[0].device).synchronize
    try:
        function = make()
        return seconds_per_call(lambda: function(*tensors), lambda _: wait())
    except (ImportError, RuntimeError):
        return None
