"""Look-ups in tables, and their gradients.

A body has two linear primitives for them, each the other's transpose: `look_up` takes one entry of
a flat table, and `placed` makes a table of zeros with one entry. So a table's gradient is a sum of
vectors like any other, and only the lowering makes that sparse.
"""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from jax_ops._src.core import checks
from jax_ops._src.pairs.graph import PAIR, Equation, Graph, Value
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


def flattened(table: jax.Array) -> jax.Array:
    """A new value, even if it was flat, of a type that a kernel reads."""
    flat = table.reshape(1, -1).ravel()
    return flat.astype(jnp.int32 if table.dtype == bool else checks.widened(table.dtype))


def looked_up(
    equation: Equation, is_stored: bool, flat: jax.Array, *indices: jax.Array
) -> jax.Array:
    """The equation's result, from its flattened table. One that is not stored is in registers."""
    (source, *_), (result,) = equation.inputs, equation.outputs
    read = _gathered if equation.name == "gather" else _sliced
    entries = []
    for position in np.ndindex(result.shape):
        starts, offsets = read(equation.params, position, *indices)
        place, is_inside = jnp.int32(0), jnp.bool_(True)
        for axis, (length, size) in enumerate(
            zip(source.shape, equation.params["slice_sizes"], strict=True)
        ):
            stride = math.prod(source.shape[axis + 1 :])
            place += offsets.get(axis, 0) * stride
            if axis in starts:
                inside = starts[axis].clip(0, min(length - size, jnp.iinfo(starts[axis].dtype).max))
                place += inside.astype(jnp.int32) * stride
                is_inside &= inside == starts[axis]
        entry = _look_up_p.bind(flat, place) if is_stored else jax.lax.select_n(place, *flat)
        entry = entry.astype(result.dtype)
        if equation.params.get("mode") == jax.lax.GatherScatterMode.FILL_OR_DROP:
            entry = jnp.where(
                is_inside, entry, np.asarray(equation.params["fill_value"], result.dtype)
            )
        entries.append(entry)
    return jnp.stack(entries).reshape(result.shape)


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
