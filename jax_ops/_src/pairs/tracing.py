"""Turns a user's function of a row and a column into a formula.

Its equations are sorted by what they depend on. Those that need one side, or neither, are left to
XLA, once. Among the rest the products and distances are found, and what remains is the body.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import mapped_aval

from jax_ops._src.core import checks, sharding
from jax_ops._src.core.signature import Arrays, Shape
from jax_ops._src.pairs import graph, patterns, tables
from jax_ops._src.pairs.builder import Builder
from jax_ops._src.pairs.graph import COLUMN, PAIR, ROW, Equation, Value
from jax_ops._src.pairs.program import (
    COLUMNS,
    ROWS,
    Distance,
    Dot,
    Input,
    Program,
    Read,
    Side,
    is_short,
)

_SIDES = {side.bits: side for side in (Side.CONSTANT, Side.ROW, Side.COLUMN)}


@dataclass(frozen=True)
class Traced:
    """A function of one row and one column, as a jaxpr with what it closes over."""

    jaxpr: Any
    returned: Any
    """The tree of its results' types."""

    @staticmethod
    def of(
        name: str, function: Callable[..., Any], rows: Any, columns: Any, *matrices: jax.Array
    ) -> "Traced":
        """After the row and the column, the function gets the pair's element of each matrix. It
        gets floats of less than 32 bits as float32."""

        def wide(*given: Any) -> Any:
            arguments = jax.tree.map(_widened, given)
            with jax.numpy_dtype_promotion("standard"):
                return function(*arguments)

        types = [*jax.tree.map(_one_of, (rows, columns)), *(_one_of(m, 2) for m in matrices)]
        jaxpr, returned = jax.make_jaxpr(wide, return_shape=True)(*types)
        for equation in jaxpr.eqns:
            # Naming a mesh's axis counts as an effect too, but is harmless on one side.
            if any(type(effect).__name__ != "NamedAxisEffect" for effect in equation.effects):
                raise _impure(name, Equation(equation, (), jax.sharding.get_abstract_mesh()))
        return Traced(jaxpr, returned)

    def __call__(self, row: Any, column: Any, each: Callable[[Any], Any] = lambda x: x) -> Any:
        """Of a function with one result. `each` sees every array that it reads."""
        constants, leaves = jax.tree.map(each, (self.jaxpr.consts, jax.tree.leaves((row, column))))
        return jax.core.eval_jaxpr(self.jaxpr.jaxpr, constants, *leaves)[0]


@functools.partial(
    jax.tree_util.register_dataclass, data_fields=["operands"], meta_fields=["_structure"]
)
@dataclass(frozen=True)
class Formula:
    """A mask and some values for each pair, with the operands that they are made from."""

    operands: Arrays
    _structure: "_Structure"

    @property
    def program(self) -> Program:
        """It has no sinks yet."""
        return self._structure.program

    @property
    def shape(self) -> Shape:
        anchors = (self.program.anchor(side) for side in (Side.ROW, Side.COLUMN))
        return tuple(self.operands[name].shape[0] for name in anchors)

    def builder(self) -> Builder:
        return Builder(self.program.sides, self.operands)

    def at(self, inputs: Mapping[Input, jax.Array]) -> list[jax.Array]:
        """One pair's mask and values."""
        return self.program.body(*(inputs[each] for each in self.program.inputs))

    def exchanged(self) -> "Formula":
        return Formula(self.operands, _Structure(self.program.exchanged()))


@dataclass(frozen=True, eq=False)
class _Structure:
    """`jit` takes equal ones for each other, and may then differentiate either."""

    program: Program

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, _Structure) or self.program != other.program:
            return False
        first, second = self.program.body, other.program.body
        return first is second or first.custom_rules == second.custom_rules

    def __hash__(self) -> int:
        return hash(self.program)


def formula(
    values: Traced,
    masks: Sequence[Traced | jax.Array],
    rows: Any,
    columns: Any,
    *matrices: jax.Array,
) -> Formula:
    """A pair counts if every mask keeps it. One that is an array has the rank of a matrix. Only
    `values` reads the `matrices`, which may broadcast."""
    leaves = {ROW: jax.tree.leaves(rows), COLUMN: jax.tree.leaves(columns)}
    cut = _Cut(leaves)
    kept = [
        cut.outputs(mask)[0] if isinstance(mask, Traced) else cut.element_of(mask) for mask in masks
    ]
    return cut.formula(
        [graph.applied(_all, *kept), *cut.outputs(values, *map(cut.element_of, matrices))]
    )


def _all(*masks: jax.Array) -> Any:
    return functools.reduce(jnp.logical_and, map(jnp.squeeze, masks)) if masks else np.True_


class _Cut:
    """Parts what depends on both sides from what does not."""

    def __init__(self, leaves: Mapping[int, Sequence[jax.Array]]) -> None:
        self._arrays: dict[Value, Any] = {
            Value(leaf.shape[1:], leaf.dtype, side): leaf
            for side, own in leaves.items()
            for leaf in own
        }
        self._arguments = list(self._arrays)
        self._lengths = {side: own[0].shape[0] for side, own in leaves.items()}
        self._elements: dict[Value, jax.Array] = {}
        self._products: dict[Value, patterns.Pattern] = {}
        self._tables: dict[Value, Value] = {}
        """For each array that is looked up, the flat one that the body reads."""

    def outputs(self, traced: Traced, *elements: Value) -> list[Value]:
        constants = [Value(np.shape(array), array.dtype) for array in traced.jaxpr.consts]
        self._arrays |= zip(constants, traced.jaxpr.consts, strict=True)
        return graph.spliced(traced.jaxpr, [*self._arguments, *elements], constants, _reads_both)

    def element_of(self, matrix: jax.Array) -> Value:
        value = Value((), matrix.dtype, PAIR)
        self._elements[value] = matrix
        return value

    def formula(self, outputs: Sequence[Value]) -> Formula:
        outputs = self._with_products(outputs)
        equations = graph.equations_of(outputs, _ONE_SIDED)
        if impure := next(
            (each for each in equations if each.source.effects and each.name != "pvary"), None
        ):
            raise _impure("fn or where", impure)
        read = dict.fromkeys([*outputs, *(value for each in equations for value in each.inputs)])
        builder, inputs = self._operands(read)

        def body(given: Mapping[Input, jax.Array]) -> list[Any]:
            known = {v: _as(given[each], v) for v, each in inputs.items()}
            mask, *values = graph.evaluate(outputs, known, _bound_in_body)
            return [mask, *(jnp.ravel(_widened(value)) for value in values)]

        return Formula(builder.operands, _Structure(builder.formula(inputs.values(), body)))

    def _operands(self, read: Collection[Value]) -> tuple[Builder, dict[Value, Input]]:
        """Those that give the body what it reads, and the input that stands for each value."""
        flat = {table: source for source, table in self._tables.items() if table in read}
        frontier = [v for v in read if v in _ONE_SIDED and not _is_number(v) and v not in flat]
        products = {value: self._products[value] for value in read if value in self._products}
        vectors = [value for found in products.values() for value in found.vectors]
        arrays = self._evaluated(
            dict.fromkeys(map(_before_widening, [*frontier, *vectors, *flat.values()]))
        )
        builder = Builder(
            {ROWS: Side.ROW, COLUMNS: Side.COLUMN},
            {
                ROWS: jnp.ones((self._lengths[ROW], 1), bool),
                COLUMNS: jnp.ones((self._lengths[COLUMN], 1), bool),
            },
        )

        def operand(value: Value) -> str:
            return builder.add(arrays[_before_widening(value)], _SIDES[value.sides])

        inputs: dict[Value, Input] = {value: Read(operand(value)) for value in frontier}
        for table, source in flat.items():
            # It shares no operand with a vector, which a kernel would have to spell out.
            array = arrays[_before_widening(source)]
            array = array.astype(table.dtype) if array.dtype == bool else array
            inputs[table] = Read(builder.add_new(array, _SIDES[table.sides]))
        for value, found in products.items():
            row, column = operand(found.row), operand(found.column)
            if found.kind is patterns.Kind.PRODUCTS:
                inputs[value] = Dot((row,), (column,), found.exact)
            elif found.factors:
                own = (arrays[_before_widening(factor.value)] for factor in found.factors)
                scales = patterns.multiplied(found.factors, value.dtype, *own)
                inputs[value] = Distance(row, column, builder.add(scales, Side.CONSTANT))
            else:
                inputs[value] = Distance(row, column)
        for value, matrix in self._elements.items():
            side = Side("m" * (matrix.shape[0] != 1) + "n" * (matrix.shape[1] != 1))
            lengths = [length for length in matrix.shape if length != 1]
            inputs[value] = Read(builder.add(matrix.reshape(*lengths, 1), side))
        return builder, inputs

    def _with_products(self, outputs: Sequence[Value]) -> list[Value]:
        """With a new value, which has no equation, in place of each product and distance, and with
        look-ups as tables.py has them."""
        replaced: dict[Value, Value] = {}

        def now(value: Value) -> Value:
            return replaced.get(value, value)

        for equation in graph.equations_of(outputs, _ONE_SIDED):
            if found := patterns.summed_pattern(equation):
                factors = [factor._replace(value=now(factor.value)) for factor in found.factors]
                (like,) = equation.outputs
                replaced[like] = self._product(found._replace(factors=tuple(factors)), like)
            elif tables.is_look_up(equation):
                replaced[equation.outputs[0]] = self._look_up(equation, now)
            elif any(value in replaced for value in equation.inputs):
                anew = dataclasses.replace(equation, inputs=tuple(map(now, equation.inputs)))
                replaced |= zip(equation.outputs, anew.outputs, strict=True)
        return [now(value) for value in outputs]

    def _look_up(self, equation: Equation, now: Callable[[Value], Value]) -> Value:
        table, steps = tables.source_of(equation)
        table, is_stored = now(table), table.sides != PAIR
        if is_stored:
            table = self._tables.setdefault(table, tables.flattened(table))
        given = [table, *(now(index) for step in steps for index in step.inputs[1:])]
        found = graph.applied(functools.partial(tables.looked_up, steps, is_stored), *given)
        # These know no mesh, so XLA could not bind them to arrays that vary over one.
        for added in graph.equations_of([found], given):
            added.stays_in_body = True
        return found

    def _product(self, found: patterns.Pattern, like: Value) -> Value:
        """The factors that are numbers multiply the sum, in the body."""
        value = Value((), checks.accumulator(like.dtype), PAIR)
        vectors = tuple(factor for factor in found.factors if factor.value.size != 1)
        numbers = [patterns.Factor(value), *(f for f in found.factors if f.value.size == 1)]
        self._products[value] = found._replace(factors=vectors)
        return graph.applied(
            lambda *own: _as(patterns.multiplied(numbers, value.dtype, *own), like),
            *(factor.value for factor in numbers),
        )

    def _evaluated(self, values: Collection[Value]) -> dict[Value, jax.Array]:
        """By XLA, as operands: a vector for each row, or for each column, or one for all."""
        constants = {v: sharding.without_reduced(a) for v, a in self._arrays.items() if not v.sides}

        def of_one(wanted: Sequence[Value], leaves: Sequence[Value], *arrays: jax.Array) -> Any:
            known = constants | dict(zip(leaves, arrays, strict=True))
            return graph.evaluate(wanted, known, Equation.bind)

        found = {value: self._arrays[value] for value in values if value in self._arrays}
        for side in _SIDES:
            if wanted := [value for value in values if value.sides == side and value not in found]:
                leaves = [value for value in self._arguments if value.sides == side]
                function = functools.partial(of_one, wanted, leaves)
                arrays = (sharding.without_reduced(self._arrays[leaf]) for leaf in leaves)
                found |= zip(
                    wanted, jax.vmap(function)(*arrays) if side else function(), strict=True
                )
        return {v: _as_vectors(array, v) for v, array in found.items()}


class _OneSided:
    """The values that are left to XLA. Spreading or converting a number is not worth that."""

    def __contains__(self, value: Any) -> bool:
        if value.sides == PAIR or value.operation in ("broadcast_in_dim", *graph.IDENTITIES):
            return False
        if value.equation and value.equation.stays_in_body:
            return False
        return not (value.operation == "convert_element_type" and _is_number(value.arguments[0]))


_ONE_SIDED = _OneSided()


def _impure(name: str, equation: Equation) -> TypeError:
    return TypeError(
        f"{name} has an effect ({equation.name}) at {equation.line}; pass a pure function of one "
        "row and one column, with no printing, callbacks or collectives"
    )


def _reads_both(arguments: Sequence[Value]) -> bool:
    return graph.sides_of(arguments) == PAIR


def _is_number(value: Value) -> bool:
    return value.literal is not None and not value.shape


def _widened(array: Any) -> Any:
    dtype = checks.widened(array.dtype)
    return array if dtype == array.dtype else array.astype(dtype)


def _before_widening(value: Value) -> Value:
    """Kernels read 16-bit floats as they are."""
    if value.operation in graph.IDENTITIES:
        return _before_widening(value.arguments[0])
    source = value.arguments[0] if value.operation == "convert_element_type" else value
    is_widened = source.dtype in checks.FLOATS and checks.widened(source.dtype) == value.dtype
    return source if is_widened else value


def _as(array: jax.Array, like: Value) -> jax.Array:
    array = array.reshape(like.shape)
    return array if array.dtype == like.dtype else array.astype(like.dtype)


def _as_vectors(array: Any, like: Value) -> jax.Array:
    shape = (*array.shape[: array.ndim - len(like.shape)], like.size)
    if array.shape == shape:
        return jnp.asarray(array)
    return jnp.reshape(sharding.replicated(array, len(shape) - 1) if like.shape else array, shape)


def _one_of(leaf: jax.Array, axes: int = 1) -> Any:
    aval: Any = jax.typeof(leaf)
    for size in leaf.shape[:axes]:
        aval = mapped_aval(size, 0, aval)
    spec = jax.sharding.PartitionSpec(*aval.sharding.spec.partitions)
    return aval.update(sharding=aval.sharding.update(spec=spec))


def _bound_in_body(equation: Equation, *arrays: jax.Array) -> Sequence[Any]:
    """Kernels multiply short vectors on the FMA units, and XLA must give the same values."""
    if equation.name == "dot_general":
        summed = [arrays[0].shape[axis] for axis in equation.params["dimension_numbers"][0][0]]
        if is_short(math.prod(summed)):
            highest = (jax.lax.Precision.HIGHEST,) * 2
            return equation.bind(*arrays, precision=highest, out_sharding=None)
    return equation.bind_without_mesh(*arrays)
