"""Any program in plain JAX, a chunk of pairs at a time."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jax_ops._src.core import layout
from jax_ops._src.core.signature import Arrays, Axes, Labels, Shaped
from jax_ops._src.pairs import footprint, partials
from jax_ops._src.pairs.dense import Dense
from jax_ops._src.pairs.program import Program, Side

BUDGET_BYTES = 128 << 20
"""Half of what is promised, since XLA's own choices can only be estimated."""
CPU_BUDGET_BYTES = 32 << 20
"""Larger chunks would only leave the cache."""


def run(
    program: Program,
    operands: Arrays,
    types: Mapping[str, Shaped],
    platform: str | None,
    is_padded: bool,
) -> Arrays:
    """The partials of all the sinks. The platform is None if it is not known."""
    is_gpu = platform not in (None, "cpu")
    budget = min(BUDGET_BYTES, CPU_BUDGET_BYTES) if platform == "cpu" else BUDGET_BYTES
    pair_bytes = footprint.bytes_for_each_pair(program, operands, fuses=is_gpu)

    def of_chunk(chunk: Arrays, shapes: Mapping[str, Shaped], anchors: bool) -> Arrays:
        dense = Dense(program, chunk, platform, anchors)
        return {n: a for sink in program.sinks for n, a in dense.partials(sink, shapes).items()}

    pairs = max(budget // pair_bytes, 1) if pair_bytes else None
    return merged(of_chunk, program, operands, types, pairs, is_padded)


def merged(
    of_chunk: Callable[[Arrays, Mapping[str, Shaped], bool], Arrays],
    program: Program,
    operands: Arrays,
    types: Mapping[str, Shaped],
    pairs: int | None,
    is_padded: bool,
) -> Arrays:
    """The partials of chunks of at most so many pairs. `of_chunk` gets one's operands, the types of
    its partials, and whether its anchors leave anything out."""
    axes = program.signature().axes(operands, types)
    lengths = _lengths(axes, program, pairs) if pairs else {}
    empty = {n: a for sink in program.sinks for n, a in partials.identity(sink, types).items()}
    if any(size == 0 for label, size in axes.sizes.items() if not label.startswith("of_")):
        return empty
    if not lengths:
        return of_chunk(operands, types, is_padded)
    counts = {label: -(-axes.sizes[label] // length) for label, length in lengths.items()}
    overlaps = {label: axes.sizes[label] % length != 0 for label, length in lengths.items()}

    def step(number: jax.Array, totals: Arrays) -> Arrays:
        firsts = {}
        for label, count in counts.items():
            number, place = jnp.divmod(number, jnp.asarray(count, number.dtype))
            firsts[label] = place * jnp.asarray(lengths[label], number.dtype)
        # The last chunk of an axis is moved back to fit, and leaves out what came before.
        starts = {
            label: jnp.minimum(first, jnp.asarray(axes.sizes[label] - lengths[label], first.dtype))
            for label, first in firsts.items()
        }
        chunk = {n: _cut(a, axes.operands[n], starts, lengths) for n, a in operands.items()}
        for label in filter(overlaps.get, lengths):
            name = program.anchor(Side.COLUMN if label == "n" else Side.ROW)
            axis = -2 if label in ("m", "n") else int(label.removeprefix("lead"))
            shape = [1] * chunk[name].ndim
            shape[axis] = lengths[label]
            chunk[name] &= layout.places(tuple(shape), axis, starts[label]) >= firsts[label]
        before = {n: _cut(a, axes.results[n], starts, lengths) for n, a in totals.items()}
        found = of_chunk(chunk, before, is_padded or any(overlaps.values()))
        for sink in program.sinks:
            own = partials.shifted(sink, found, starts.get("n", 0))
            both = {name: jnp.stack([before[name], own[name]]) for name in sink.results}
            for name, part in partials.merged(sink, both).items():
                corner = _corner(axes.results[name], starts, number.dtype)
                totals[name] = jax.lax.dynamic_update_slice(totals[name], part, corner)
        return totals

    chunks = jnp.asarray(math.prod(counts.values()), jnp.int32)
    return jax.lax.fori_loop(jnp.int32(0), chunks, step, empty)


def _lengths(axes: Axes, program: Program, pairs: int) -> dict[str, Any]:
    """Of a chunk, along the axes that must be cut for it to have at most this many pairs."""
    leading = [label for label in axes.sizes if label.startswith("lead")]
    rows = axes.sizes["m"]
    if program.selection:
        order, pairs = ["m"], max(pairs // max(axes.sizes["chosen"], 1), 1)
    else:
        order = ["n", "m"]
    lengths = {}
    for label in (*order, *sorted(leading, key=lambda label: -int(label.removeprefix("lead")))):
        size, most = axes.sizes[label], pairs
        if label == "n":  # Long rows have few partials to merge, but each side is read again.
            most //= (
                min(rows if isinstance(rows, int) else pairs, max(math.isqrt(pairs) // 2, 1)) or 1
            )
        if not isinstance(size, int):
            lengths[label] = jax.core.min_dim(size, most)
        elif size > most:
            lengths[label] = most = _even_length(size, most)
        else:
            most = max(size, 1)
        pairs //= most
    return lengths


def _even_length(size: int, longest: int) -> int:
    """Of the fewest pieces, about equal, and whole tiles of XLA's products if they can be."""
    unit = 64 if longest >= 256 else 1
    count = -(-size // (longest - longest % unit))
    return -(-size // (count * unit)) * unit


def _corner(labels: Labels, starts: Mapping[str, jax.Array], dtype: Any) -> Sequence[jax.Array]:
    return [starts.get(label or "", jnp.zeros((), dtype)) for label in labels]


def _cut(
    array: jax.Array, labels: Labels, starts: Mapping[str, jax.Array], lengths: Mapping[str, Any]
) -> jax.Array:
    sizes = [
        lengths.get(label or "", size) for label, size in zip(labels, array.shape, strict=True)
    ]
    return jax.lax.dynamic_slice(array, _corner(labels, starts, jnp.int32), sizes)
