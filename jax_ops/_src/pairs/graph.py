"""A jaxpr as a graph of values, which can be cut anywhere and compared by its structure.

A function of one pair is traced under the user's mesh, but is differentiated and lowered under
others. So a `Graph` forgets what the jaxpr said about sharding.
"""

import contextlib
import functools
import hashlib
import math
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np
from jax.custom_derivatives import SymbolicZero
from jax.extend import source_info_util
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal  # type: ignore[attr-defined]
from jax.sharding import AbstractMesh, NamedSharding

from jax_ops._src.core.checks import DType
from jax_ops._src.core.signature import Shape

ROW, COLUMN, PAIR = 1, 2, 3
"""Bits for what a value depends on."""

_CALLS = {"jit": "jaxpr", "remat2": "jaxpr", "checkpoint": "jaxpr", "closed_call": "call_jaxpr"}
_CUSTOM_CALLS = ("custom_jvp_call", "custom_vjp_call")
IDENTITIES = {"pvary", "reshard", "mesh_cast", "sharding_constraint", "name", "copy", "copy_p"}
_NO_MESH = AbstractMesh((), ())


@dataclass(frozen=True, eq=False)
class Value:
    shape: Shape
    dtype: DType
    sides: int = 0
    equation: "Equation | None" = None
    literal: Any = None

    @property
    def size(self) -> Any:
        return math.prod(self.shape)

    @property
    def type(self) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(self.shape, self.dtype)

    @property
    def operation(self) -> str | None:
        return self.equation.name if self.equation else None

    @property
    def arguments(self) -> "tuple[Value, ...]":
        return self.equation.inputs if self.equation else ()


@dataclass(eq=False)
class Equation:
    source: JaxprEqn
    inputs: tuple[Value, ...]
    mesh: AbstractMesh
    """The one that it was traced under."""
    stays_in_body: bool = False
    """Even if it depends on one side alone."""
    outputs: tuple[Value, ...] = field(init=False)

    def __post_init__(self) -> None:
        sides = sides_of(self.inputs)
        avals: list[Any] = [variable.aval for variable in self.source.outvars]
        self.outputs = tuple(Value(aval.shape, aval.dtype, sides, self) for aval in avals)

    @property
    def name(self) -> str:
        return self.source.primitive.name

    @property
    def params(self) -> Mapping[str, Any]:
        return self.source.params

    @property
    def line(self) -> str:
        """In the user's code."""
        return source_info_util.summarize(self.source.source_info)

    def bind(self, *arrays: Any, **changes: Any) -> Sequence[Any]:
        """As it was traced, but for `changes` to its parameters."""
        primitive = self.source.primitive
        with source_info_util.user_context(self.source.source_info.traceback):
            found = primitive.bind(*arrays, **primitive.get_bind_params({**self.params, **changes}))
        return found if primitive.multiple_results else [found]

    def bind_without_mesh(self, *arrays: Any) -> Sequence[Any]:
        if self.name in IDENTITIES:
            return arrays
        if self.name == "custom_jvp_call":
            return self._custom_jvp(*arrays)
        if self.mesh.empty or self.name == "custom_vjp_call":
            return self.bind(*arrays)
        return self.bind(*arrays, **{n: _without_mesh(p) for n, p in self.params.items()})

    @functools.cached_property
    def definition(self) -> "Graph | None":
        """Of a function that has derivatives of its own."""
        return Graph.of(self.params["call_jaxpr"]) if self.name in _CUSTOM_CALLS else None

    def tangents(self, moving: Sequence[int]) -> "Graph":
        """From the inputs and the tangents of those that move, the outputs and their tangents."""

        def pushforward(arrays: Sequence[Any], tangents: Sequence[Any]) -> Any:
            def function(*moved: Any) -> Sequence[Any]:
                changed = dict(zip(moving, moved, strict=True))
                return self.bind(*(changed.get(i, array) for i, array in enumerate(arrays)))

            values, changes = jax.jvp(function, [arrays[i] for i in moving], list(tangents))
            return values, [c for c in changes if c.dtype != jax.dtypes.float0]

        avals = [variable.aval for variable in self.source.invars]
        with jax.sharding.use_abstract_mesh(self.mesh):
            return Graph.of(jax.make_jaxpr(pushforward)(avals, [avals[i] for i in moving]))

    @functools.cached_property
    def _custom_jvp(self) -> Callable[..., Sequence[Any]]:
        def value(*arrays: Any) -> Sequence[Any]:
            assert self.definition
            return self.definition(*arrays)

        def rule(arrays: Sequence[Any], tangents: Sequence[Any]) -> Any:
            moving = [i for i, t in enumerate(tangents) if not isinstance(t, SymbolicZero)]
            found = iter(self.tangents(moving)(*arrays, *(tangents[i] for i in moving)))
            values = [next(found) for _ in self.outputs]
            return values, [
                next(found) if is_inexact(v.dtype) else np.zeros(v.shape, jax.dtypes.float0)
                for v in self.outputs
            ]

        function = jax.custom_jvp(value)
        function.defjvp(rule, symbolic_zeros=True)
        return function


@dataclass(frozen=True, eq=False)
class Graph:
    """A function that refers to nothing but its inputs and literals."""

    inputs: tuple[Value, ...]
    outputs: tuple[Value, ...]

    @staticmethod
    def of(jaxpr: Any) -> "Graph":
        """With its calls inlined."""
        inputs = tuple(Value(v.aval.shape, v.aval.dtype) for v in _opened(jaxpr)[0].invars)
        return Graph(inputs, tuple(spliced(jaxpr, inputs)))

    @staticmethod
    def trace(function: Callable[..., Any], types: Iterable[Any]) -> "Graph":
        with without_mesh():
            return Graph.of(jax.make_jaxpr(function)(*types))

    def __call__(self, *arrays: Any) -> list[Any]:
        """An input that no output reads may be anything."""
        known = dict(zip(self.inputs, arrays, strict=True))
        return evaluate(self.outputs, known, Equation.bind_without_mesh)

    def only(self, outputs: Iterable[int]) -> "Graph":
        return Graph(self.inputs, tuple(self.outputs[number] for number in outputs))

    @functools.cached_property
    def equations(self) -> list[Equation]:
        return equations_of(self.outputs)

    @property
    def line(self) -> str:
        """Where the user wrote it."""
        return next(filter(None, (equation.line for equation in self.equations)), "an unknown line")

    @functools.cached_property
    def used(self) -> list[bool]:
        """For each input, whether an output depends on it."""
        read = {*self.outputs, *(value for each in self.equations for value in each.inputs)}
        return [value in read for value in self.inputs]

    @functools.cached_property
    def fingerprint(self) -> str:
        """The same for graphs that compute the same values in the same way."""
        numbers = {value: number for number, value in enumerate(self.inputs)}

        def spelled(values: Iterable[Value]) -> list[Any]:
            return [numbers[v] if v in numbers else _spelled(v.literal) for v in values]

        lines: list[Any] = [[(value.shape, value.dtype) for value in self.inputs]]
        for equation in self.equations:
            how = equation.definition or sorted(equation.params.items())
            lines.append((equation.name, _spelled(how), spelled(equation.inputs)))
            for value in equation.outputs:
                numbers[value] = len(numbers)
        return hashlib.sha256(repr((lines, spelled(self.outputs))).encode()).hexdigest()

    @functools.cached_property
    def custom_rules(self) -> tuple[Any, ...]:
        """What else must be equal for two graphs to have the same derivatives."""
        found: list[Any] = []
        for equation in self.equations:
            if equation.name == "custom_jvp_call":
                own = list(enumerate(equation.inputs))[equation.params["num_consts"] :]
                found.append(
                    equation.tangents([i for i, v in own if is_inexact(v.dtype)]).fingerprint
                )
            elif equation.name == "custom_vjp_call":
                found.append(equation)  # Its rule cannot be read, so it equals only itself.
            else:
                inner = filter(is_jaxpr, jax.tree.leaves(dict(equation.params)))
                found += [rule for jaxpr in inner for rule in Graph.of(jaxpr).custom_rules]
        return tuple(found)


def is_inexact(dtype: DType) -> bool:
    return bool(jax.numpy.issubdtype(dtype, np.inexact))


def sides_of(values: Iterable[Value]) -> int:
    return functools.reduce(int.__or__, (value.sides for value in values), 0)


@contextlib.contextmanager
def without_mesh() -> Iterator[None]:
    with jax.sharding.use_abstract_mesh(_NO_MESH):
        yield


def spliced(
    jaxpr: Any,
    inputs: Sequence[Value],
    constants: Sequence[Value] | None = None,
    opens: Callable[[Sequence[Value]], bool] = lambda _: True,
    caller: JaxprEqn | None = None,
) -> list[Value]:
    """A jaxpr's outputs for these inputs. The calls that `opens` picks, by their inputs, are
    inlined, and what only moves data between devices is dropped there."""
    jaxpr, literals = _opened(jaxpr)
    constants = [_literal(array) for array in literals] if constants is None else constants
    known = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*constants, *inputs], strict=True))

    def read(atom: Any) -> Value:
        aval = atom.aval
        if isinstance(atom, Literal):
            return _literal(np.asarray(atom.val, aval.dtype))
        return known[atom]

    mesh = jax.sharding.get_abstract_mesh()
    for source in jaxpr.eqns:
        name, arguments = source.primitive.name, tuple(map(read, source.invars))
        if caller and not source_info_util.summarize(source.source_info):
            source = source.replace(source_info=caller.source_info)  # It has no line of the user's.
        if name in _CALLS and opens(arguments):
            inner = source.params[_CALLS[name]]
            found: Sequence[Value] = spliced(inner, arguments, None, opens, source)
        elif name in IDENTITIES and opens(arguments):
            found = arguments
        else:
            meshes = (v.aval.sharding.mesh for v in (*source.invars, *source.outvars))
            own = mesh if not mesh.empty else next((m for m in meshes if not m.empty), mesh)
            found = Equation(source, arguments, own).outputs
        known |= zip(source.outvars, found, strict=True)
    return [read(atom) for atom in jaxpr.outvars]


def applied(function: Callable[..., Any], *values: Value) -> Value:
    """The value of a JAX function of these values."""
    with without_mesh():
        (found,) = spliced(jax.make_jaxpr(function)(*(value.type for value in values)), values)
    return found


def equations_of(outputs: Iterable[Value], known: Container[Value] = ()) -> list[Equation]:
    """Those that the outputs need besides the known values, each after its inputs'."""
    order: dict[Equation, None] = {}
    stack = [(value, False) for value in reversed([*outputs])]
    while stack:  # A long formula would pass Python's limit on recursion.
        value, is_ready = stack.pop()
        if value in known or value.equation is None or value.equation in order:
            continue
        if is_ready:
            order[value.equation] = None
        else:
            stack += [(value, True), *((argument, False) for argument in value.arguments[::-1])]
    return list(order)


def evaluate(
    outputs: Sequence[Value],
    known: Mapping[Value, Any],
    apply: Callable[..., Sequence[Any]],
    literal: Callable[[Value], Any] = lambda value: value.literal,
) -> list[Any]:
    """`apply(equation, *inputs)` gives each equation's outputs, in whatever form the caller has."""
    found = dict(known)

    def read(value: Value) -> Any:
        return found[value] if value in found else literal(value)

    for equation in equations_of(outputs, known):
        results = apply(equation, *map(read, equation.inputs))
        found |= {v: r for v, r in zip(equation.outputs, results, strict=True) if v not in known}
    return [read(value) for value in outputs]


def _literal(array: Any) -> Value:
    return Value(array.shape, array.dtype, literal=array)


def is_jaxpr(parameter: Any) -> bool:
    return isinstance(parameter, Jaxpr | ClosedJaxpr)


def _opened(jaxpr: Any) -> tuple[Any, Sequence[Any]]:
    return (jaxpr.jaxpr, jaxpr.consts) if isinstance(jaxpr, ClosedJaxpr) else (jaxpr, ())


def _without_mesh(parameter: Any) -> Any:
    if isinstance(parameter, NamedSharding):
        return None
    if isinstance(parameter, ClosedJaxpr):
        graph = Graph.of(parameter)
        with without_mesh():
            return jax.make_jaxpr(graph)(*(value.type for value in graph.inputs))
    if type(parameter) is tuple:
        return tuple(map(_without_mesh, parameter))
    return parameter


def _spelled(parameter: Any) -> Any:
    if isinstance(parameter, Graph):
        return parameter.fingerprint
    if is_jaxpr(parameter):
        return Graph.of(parameter).fingerprint
    if isinstance(parameter, np.ndarray | jax.Array) and not isinstance(parameter, jax.core.Tracer):
        array = np.asarray(parameter)
        return array.shape, array.dtype, hashlib.sha256(array.tobytes()).hexdigest()
    if isinstance(parameter, tuple | list):
        return [_spelled(each) for each in parameter]
    return None if isinstance(parameter, NamedSharding) else parameter
