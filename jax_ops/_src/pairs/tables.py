"""Look-ups in tables, and their gradients.

A body has two linear primitives for them, each the other's transpose: `look_up` takes one entry of
a flat table, and `placed` makes a table of zeros with one entry. So a table's gradient is a sum of
vectors like any other, and only the lowering makes that sparse.
"""

import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from jax_ops._src.core import checks
from jax_ops._src.pairs.graph import COLUMN, IDENTITIES, PAIR, ROW, Equation, Graph, Value
from jax_ops._src.pairs.program import Program, Sink, Sum, Term, is_short


def _linear_primitive(name: str, definition: Callable[..., jax.Array]) -> Primitive:
    """It is linear in its first argument, and its second is a place."""
    primitive = Primitive(f"jax_ops_{name}")

    def type_of(*avals: Any, **params: Any) -> Any:
        return jax.make_jaxpr(lambda *a: definition(*a, **params))(*avals).out_avals[0]

    def batched(arrays: Sequence[Any], axes: Sequence[Any], **params: Any) -> Any:
        return jax.vmap(lambda *a: definition(*a, **params), tuple(axes))(*arrays), 0

    primitive.def_impl(definition)
    primitive.def_abstract_eval(type_of)
    mlir.register_lowering(primitive, mlir.lower_fun(definition, multiple_results=False))
    batching.primitive_batchers[primitive] = batched
    ad.defjvp(primitive, lambda t, _, place, **params: primitive.bind(t, place, **params), None)
    return primitive


_look_up_p = _linear_primitive(
    "look_up", lambda table, place: jax.lax.dynamic_index_in_dim(table, place, keepdims=False)
)
_placed_p = _linear_primitive(
    "placed", lambda x, place, length: jnp.zeros(length, x.dtype).at[place].set(x)
)
ad.primitive_transposes[_look_up_p] = lambda cotangent, table, place: [
    _placed_p.bind(ad.instantiate_zeros(cotangent), place, length=table.aval.size),
    None,
]
ad.primitive_transposes[_placed_p] = lambda cotangent, _, place, length: [
    _look_up_p.bind(ad.instantiate_zeros(cotangent), place),
    None,
]


def is_look_up(equation: Equation) -> bool:
    """Whether it takes a few entries, at places that are known only when the kernel runs."""
    if equation.name not in ("dynamic_slice", "gather"):
        return False
    (source, *indices), (result,) = equation.inputs, equation.outputs
    if not (isinstance(source.size, int) and 0 < source.size < 2**31 and result.size):
        return False
    if equation.name == "gather" and equation.params["dimension_numbers"].operand_batching_dims:
        return False
    is_fixed = equation.name == "dynamic_slice" and all(i.literal is not None for i in indices)
    is_held = source.sides != PAIR or is_short(source.size)
    return result.sides == PAIR and is_short(result.size) and is_held and not is_fixed


def source_of(equation: Equation) -> tuple[Value, list[Equation]]:
    """A look-up's table, and the equations that index it, the last first. In `table[i][j]`, XLA
    would otherwise store a row of the table for each `i`."""
    table = value = equation.inputs[0]
    steps, pending = [equation], []
    while value.equation and value.sides in (ROW, COLUMN):
        name = value.operation
        if name == "dynamic_slice" and isinstance(value.arguments[0].size, int):
            pending.append(value.equation)
        elif name not in ("squeeze", *IDENTITIES):
            return table, steps
        value = value.arguments[0]
    is_shared = pending and not value.sides and value.size < 2**31
    return (value, steps + pending) if is_shared else (table, steps)


def flattened(table: Value) -> Value:
    """As the body reads it."""
    dtype = np.dtype(np.int32) if table.dtype == bool else checks.widened(table.dtype)
    return Value((table.size,), dtype, table.sides)


def looked_up(
    steps: Sequence[Equation], is_stored: bool, table: jax.Array, *indices: jax.Array
) -> jax.Array:
    """The first step's result, from all the steps' indices. A table is stored, or in registers."""
    given = iter(indices)
    first, *rest = ([next(given) for _ in step.inputs[1:]] for step in steps)
    equation, (result,), mode = steps[0], steps[0].outputs, steps[0].params.get("mode")
    read = _gathered if equation.name == "gather" else _sliced

    def entry_at(position: Sequence[int]) -> jax.Array:
        place, is_inside = _place(equation, *read(equation.params, position, *first))
        for step, starts in zip(steps[1:], rest, strict=True):
            place, _ = _place(
                step, dict(enumerate(starts)), _unravelled(place, step.outputs[0].shape)
            )
        entry = (
            _look_up_p.bind(table, place) if is_stored else jax.lax.select_n(place, *table.ravel())
        )
        entry = entry.astype(result.dtype)
        if mode == jax.lax.GatherScatterMode.FILL_OR_DROP:
            return jnp.where(
                is_inside, entry, np.asarray(equation.params["fill_value"], entry.dtype)
            )
        if mode == jax.lax.GatherScatterMode.PROMISE_IN_BOUNDS:  # As in JAX's own gradient.
            return jnp.where(is_inside, entry, jax.lax.stop_gradient(entry))
        return entry

    return jnp.stack([*map(entry_at, np.ndindex(result.shape))]).reshape(result.shape)


def _place(
    step: Equation, starts: Mapping[int, jax.Array], offsets: Mapping[int, Any]
) -> tuple[jax.Array, jax.Array]:
    """In the step's flattened operand, and whether the slice fitted without being moved."""
    shape, place, is_inside = step.inputs[0].shape, jnp.int32(0), jnp.bool_(True)
    for axis, (length, size) in enumerate(zip(shape, step.params["slice_sizes"], strict=True)):
        index = offsets.get(axis, 0)
        if axis in starts:
            inside = starts[axis].clip(0, min(length - size, jnp.iinfo(starts[axis].dtype).max))
            index += inside.astype(jnp.int32)
            is_inside &= inside == starts[axis]
        place += index * math.prod(shape[axis + 1 :])
    return place, is_inside


def _unravelled(place: jax.Array, shape: Sequence[int]) -> dict[int, jax.Array]:
    outermost, *inner = [axis for axis, size in enumerate(shape) if size > 1] or [0]
    found = {}
    for axis in inner[::-1]:
        size = np.int32(shape[axis])
        place, found[axis] = jax.lax.div(place, size), jax.lax.rem(place, size)
    return found | {outermost: place}


_Corner = tuple[dict[int, jax.Array], dict[int, int]]
"""For some of a table's axes where a slice starts, and for some the offset in it."""


def _sliced(_: Any, position: Sequence[int], *starts: jax.Array) -> _Corner:
    return dict(enumerate(starts)), dict(enumerate(position))


def _gathered(params: Any, position: Sequence[int], indices: jax.Array) -> _Corner:
    numbers = params["dimension_numbers"]
    which = tuple(i for axis, i in enumerate(position) if axis not in numbers.offset_dims)
    kept = [a for a in range(len(params["slice_sizes"])) if a not in numbers.collapsed_slice_dims]
    return (
        {axis: indices[(*which, i)] for i, axis in enumerate(numbers.start_index_map)},
        {axis: position[own] for axis, own in zip(kept, numbers.offset_dims, strict=True)},
    )


def only_looked_up(body: Graph) -> set[Value]:
    """Its inputs that need not be spelled out."""
    tables, others = set(), set(body.outputs)
    for equation in body.equations:
        count = int(equation.name == _look_up_p.name)
        tables |= {*equation.inputs[:count]}
        others |= {*equation.inputs[count:]}
    return (tables - others) & {*body.inputs}


def sparse(program: Program) -> Program:
    """With a term for each entry, in place of the vectors of a table's gradient."""
    outputs = list(program.body.outputs)

    def term(weight: Value, place: Value) -> Term:
        outputs.extend((weight, place))
        return Term(len(outputs) - 2, place=len(outputs) - 1)

    def changed(sink: Sink) -> Sink:
        found = [_entries(outputs[each.weight]) for each in sink.terms]
        if not isinstance(sink, Sum) or not all(found):
            return sink
        return dataclasses.replace(sink, terms=tuple(term(*e) for own in found for e in own))

    sinks = [*map(changed, program.sinks)]
    body = Graph(program.body.inputs, tuple(outputs))
    return dataclasses.replace(program, body=body).keeping(sinks)


def _entries(vector: Value) -> list[tuple[Value, ...]]:
    """Their weights and places, or none if it is not a sum of entries."""
    found, left = [], [vector]
    while left:
        value = left.pop()
        if value.operation == _placed_p.name:
            found.append(value.arguments)
        elif value.operation in ("add", "add_any") and value.shape:
            left += value.arguments
        else:
            return []
    return found
