"""Folds an axis of the batch into the rows, the columns or the values, if only those have it.

Then a `vmap` over single queries fills tiles, the gradient of a shared operand is not held for each
member, and a `vmap` over values works out each weight once.
"""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp

from jax_ops._src.core.signature import Arrays
from jax_ops._src.pairs.program import ANCHORS, Program, Side, Sink, Softmax, Sum, is_short

Run = Callable[[Program, Arrays], Arrays]


def folded(run: Run, program: Program, operands: Arrays, axis: int = 0) -> Arrays:
    """The same as `run`, for a program with sinks of rows, and anchors that are all True."""
    rank = operands[program.anchor(Side.ROW)].ndim - 2
    if axis == rank:
        return run(program, operands)
    size = max(array.shape[axis] for array in operands.values())
    having = {name for name, array in operands.items() if array.shape[axis] > 1} - {*ANCHORS}
    terms = [term for sink in program.sinks for term in sink.terms]

    def then(program: Program, operands: Arrays) -> Arrays:
        return folded(run, program, operands, axis + 1)

    def belongs_to(side: Side) -> bool:
        own = {name for name in operands if program.sides[name] is side}
        has_pairs = any(len(program.sides[name].value) == 2 for name in operands)
        # An operand of that side which lacks the axis is expanded, and so must be small.
        are_small = all(is_short(operands[name].shape[-1]) for name in own - having)
        fits = size * operands[program.anchor(side)].shape[-2] < 2**30
        return having <= own and are_small and fits and not has_pairs

    def along(side: Side) -> Arrays:
        def fold(name: str, array: jax.Array) -> jax.Array:
            if program.sides[name] is not side:
                return jax.lax.slice_in_dim(array, 0, 1, axis=axis)
            full = (*array.shape[:axis], size, *array.shape[axis + 1 :])
            return _joined(jnp.broadcast_to(array, full), axis, -2)

        return then(program, {name: fold(name, array) for name, array in operands.items()})

    if size == 1 or not having:
        return then(program, operands)
    if all(axis - rank in sink.summed for sink in program.sinks) and belongs_to(Side.COLUMN):
        return along(Side.COLUMN)
    if any(axis - rank in sink.summed for sink in program.sinks):
        return then(program, operands)
    if belongs_to(Side.ROW):
        return {name: _parted(array, axis, -2, size) for name, array in along(Side.ROW).items()}

    weights_read = program.reads(dataclasses.replace(term, values=None) for term in terms)
    is_shared = all(operands[name].shape[axis] == 1 for name in weights_read)
    if not is_shared or any(len(sink.terms) > 1 for sink in program.sinks):
        return then(program, operands)
    widened = {sink.name for sink in program.sinks if sink.terms[0].values in having}
    sinks = tuple(_widened(s, size) if s.name in widened else s for s in program.sinks)
    joined = {name: _joined(operands[name], axis, -1) for name in having}
    found = then(dataclasses.replace(program, sinks=sinks), operands | joined)
    return found | {name: _parted(found[name], axis, -1, size) for name in widened}


def _widened(sink: Sink, times: int) -> Sink:
    assert isinstance(sink, Sum | Softmax)
    return dataclasses.replace(sink, width=sink.width * times)


def _joined(array: jax.Array, axis: int, into: int) -> jax.Array:
    """With `axis` as the slower part of the negative axis `into`, and of size 1 where it was."""
    moved, last = jnp.moveaxis(array, axis, into - 1), array.ndim + into
    return jnp.expand_dims(jax.lax.collapse(moved, last - 1, last + 1), axis)


def _parted(array: jax.Array, axis: int, out_of: int, size: int) -> jax.Array:
    shape = [*array.squeeze(axis).shape]
    shape[out_of:] = size, shape[out_of] // size, *shape[out_of:][1:]
    return jnp.moveaxis(array.reshape(shape), out_of - 1, axis)
