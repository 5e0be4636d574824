"""An estimate of the memory that XLA takes for each pair of a chunk."""

from collections.abc import Mapping
from typing import Any

import jax

from jax_ops._src.core.signature import Shaped
from jax_ops._src.pairs import elementwise, graph
from jax_ops._src.pairs.graph import PAIR, Graph, Value
from jax_ops._src.pairs.program import Best, Distance, Dot, Program, Read, Side, Sum

_FUSED = {*elementwise.NAMES, "broadcast_in_dim", "reshape", "squeeze"}
_SORT_BYTES = 64
"""For a weight that is scattered, with its keys and their sorted copies."""
_UNKNOWN_LENGTH = 256
"""Stands for a symbolic one."""


def bytes_for_each_pair(program: Program, operands: Mapping[str, Shaped], fuses: bool) -> int:
    """With `fuses`, as on a GPU, XLA stores nothing elementwise that it only goes on to reduce."""

    def vector_bytes(name: str) -> int:
        return _known(operands[name].shape[-1]) * max(operands[name].dtype.itemsize, 4)

    sides, total, results = {}, 0, 0
    for read, value in zip(program.inputs, program.body.inputs, strict=True):
        sides[value] = program.sides[read.operand].bits if isinstance(read, Read) else PAIR
        if program.selection and any(program.sides[n] is Side.COLUMN for n in read.operands):
            sides[value] = PAIR
            total += 2 * sum(map(vector_bytes, read.operands))
        elif isinstance(read, Distance) and not fuses:
            total += 2 * vector_bytes(read.row)
        total += _bytes(value) * (len(read.rows) if isinstance(read, Dot) else sides[value] == PAIR)
    for sink in program.sinks:
        width = _known(sink.width) if isinstance(sink, Sum) else 1
        if len(sink.side.value) == 2 and not sink.summed and not program.selection:
            results += width * sink.dtype.itemsize
            continue
        is_stored = program.selection or len(sink.side.value) == 2
        for term in sink.terms:
            if term.place is not None:
                total += _SORT_BYTES
                continue
            length = width if is_stored or not (term.values or fuses) else 1
            copies = 4 if isinstance(sink, Best) or program.selection else 2
            total += copies * length * sink.dtype.itemsize
    total += _peak(program.body, sides, fuses)
    # Results over pairs are held anyway, and XLA can work in their buffers.
    return 0 if total <= results else total + 2 * results + 1


def _peak(body: Graph, sides: dict[Value, int], fuses: bool) -> int:
    """The most that is alive at once, of what depends on both sides."""
    last_use: dict[Value, int] = {}
    needed_whole = set()
    for number, equation in enumerate(body.equations):
        own = graph.sides_of(Value((), v.dtype, sides.get(v, 0)) for v in equation.inputs)
        sides |= dict.fromkeys(equation.outputs, own)
        last_use |= dict.fromkeys(equation.inputs, number)
        if not _is_fused(equation) and not equation.name.startswith("reduce_"):
            needed_whole |= {*equation.inputs}
    last_use |= dict.fromkeys(body.outputs, len(body.equations))

    alive: dict[Value, int] = {}
    peak = 0
    for number, equation in enumerate(body.equations):
        if sides[equation.outputs[0]] != PAIR:
            continue
        is_free = fuses and _is_fused(equation)
        alive |= {v: _bytes(v) for v in equation.outputs if not is_free or v in needed_whole}
        # Under `vmap`, each pair gets its own copy of all that a branch or a loop may carry.
        inner = sum(map(_bytes, equation.inputs)) if equation.name in ("cond", "while") else 0
        for each in [] if is_free else _inner_graphs(equation):
            inner += 2 * _peak(each, dict.fromkeys(each.inputs, PAIR), False)
        peak = max(peak, sum(alive.values()) + inner)
        if not fuses:  # A fusion keeps its inputs alive for longer than this order shows.
            alive = {v: size for v, size in alive.items() if last_use.get(v, 0) > number}
    return peak


def _is_fused(equation: graph.Equation) -> bool:
    if equation.definition:
        return all(map(_is_fused, equation.definition.equations))
    return equation.name in _FUSED


def _inner_graphs(equation: graph.Equation) -> list[Graph]:
    return [Graph.of(p) for p in jax.tree.leaves(dict(equation.params)) if graph.is_jaxpr(p)]


def _known(length: Any) -> int:
    return length if isinstance(length, int) else _UNKNOWN_LENGTH


def _bytes(value: Value) -> int:
    return _known(value.size) * value.dtype.itemsize
