"""Makes programs: gathers their operands, and traces their bodies."""

import dataclasses
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import jax

from jax_ops._src.pairs.graph import Graph
from jax_ops._src.pairs.program import Input, Program, Side, Sink, Storage, Term, input_type

Emit = Callable[[jax.Array], int]
"""Makes a value one of the body's outputs, and gives its number."""


def summed_terms(weights: Mapping[Term, Sequence[jax.Array]], emit: Emit) -> tuple[Term, ...]:
    """Each of these terms, with the sum of its weights."""
    return tuple(
        dataclasses.replace(term, weight=emit(sum(own[1:], own[0])))
        for term, own in weights.items()
    )


class Operands:
    """Arrays by name, and the side of each. More may be added."""

    def __init__(self, sides: Mapping[str, Side], operands: Mapping[str, Any]) -> None:
        self.sides, self.operands = dict(sides), dict(operands)

    def add(self, array: jax.Array, side: Side) -> str:
        """The operand's name. An array that is there already keeps its own."""
        for name, other in self.operands.items():
            if other is array and self.sides[name] is side:
                return name
        return self.add_new(array, side)

    def add_new(self, array: jax.Array, side: Side) -> str:
        name = f"operand{len(self.sides)}"
        self.sides[name], self.operands[name] = side, array
        return name


class Builder(Operands):
    """Makes a program, which may build on the operands of another."""

    def formula(
        self, inputs: Iterable[Input], body: Callable[[Mapping[Input, jax.Array]], Sequence[Any]]
    ) -> Program:
        """A program with no sinks. `body` is traced with one pair's inputs."""
        inputs = tuple(dict.fromkeys(inputs))
        with jax.numpy_dtype_promotion("standard"):
            graph = Graph.trace(
                lambda *values: body(dict(zip(inputs, values, strict=True))),
                [input_type(each, self.operands) for each in inputs],
            )
        return Program(dict(self.sides), inputs, graph, ())

    def program(
        self,
        inputs: Iterable[Input],
        write: Callable[[Mapping[Input, jax.Array], Emit], tuple[Any, Sequence[Sink]]],
        selection: str | None = None,
        storage: Storage = Storage(),  # noqa: B008  It is frozen.
    ) -> Program:
        """`write` is traced with one pair's inputs, and gives the mask and the sinks."""
        sinks: list[Sink] = []

        def body(given: Mapping[Input, jax.Array]) -> list[Any]:
            weights: list[jax.Array] = []

            def emit(weight: jax.Array) -> int:
                weights.append(weight)
                return len(weights)

            mask, written = write(given, emit)
            sinks.extend(written)
            return [mask, *weights]

        formula = self.formula(inputs, body)
        return dataclasses.replace(formula, selection=selection, storage=storage).keeping(sinks)
