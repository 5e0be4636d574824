"""Prints a body as the `Formula` of cc/ops/pairs/device/kernel.h.

The source holds only integers and names that are made here. Other numbers are arguments.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from jax_ops._src.core.signature import Shaped
from jax_ops._src.pairs.graph import COLUMN, PAIR, ROW
from jax_ops._src.pairs.scalars import Kind, Scalar, Words, needed_for

HALVES = {"float16": "Float16", "bfloat16": "BFloat16"}
_TYPES = {Kind.FLOAT: "Acc", Kind.INTEGER: "Integer", Kind.BOOLEAN: "bool"}


class Buffer(NamedTuple):
    """An operand or a result, which is printed as its number."""

    name: str


class Type:
    """An instance of one of the templates."""

    def __init__(self, name: str, *arguments: "Type | Buffer | int | str") -> None:
        self.name, self.arguments = name, arguments

    def buffers(self) -> Iterator[str]:
        for argument in self.arguments:
            if isinstance(argument, Type):
                yield from argument.buffers()
            elif isinstance(argument, Buffer):
                yield argument.name

    def printed(self, numbers: Mapping[str, int]) -> str:
        def one(argument: "Type | Buffer | int | str") -> str:
            if isinstance(argument, Type):
                return argument.printed(numbers)
            if isinstance(argument, Buffer):
                return str(numbers[argument.name])
            return str(argument).lower() if isinstance(argument, bool) else str(argument)

        return f"{self.name}<{', '.join(map(one, self.arguments))}>"


@dataclass(frozen=True)
class Estimate:
    """Of a distance from a dot product, and whether it can be trusted. Each reads that product's
    scalar, which is the product for the first and the estimate for the second."""

    number: int
    distance: Scalar
    is_sure: Scalar


class Formula:
    """Sorts the scalars into those of a row, of a column and of a pair.

    `factors` are scalars of the column that sinks read, and `numbers` the first of the arguments.
    `places` are integers that sinks get beside the weights.
    """

    def __init__(
        self,
        words: Words,
        mask: Scalar,
        weights: Sequence[Scalar],
        places: Sequence[Scalar],
        factors: Sequence[Scalar],
        estimates: Sequence[Estimate],
        numbers: Sequence[Scalar],
        stored: Mapping[str, Shaped],
    ) -> None:
        self._words, self._mask, self._weights, self._places = words, mask, weights, places
        self._factors, self.estimates = factors, estimates
        outputs = [mask, *weights, *places]
        outputs += [x for each in estimates for x in (each.distance, each.is_sure)]
        read = needed_for(outputs, _is_one_sided)
        self.of_pair = [x for x in read if x.sides == PAIR]
        kept = [x for x in read if x.sides != PAIR and x.value is None and x not in factors]
        self.of_row = [x for x in kept if x.sides != COLUMN]
        self._of_column = sorted(
            (x for x in kept if x.sides == COLUMN), key=lambda x: -words.dtype(x.kind).itemsize
        )

        everything = needed_for([*outputs, *factors])
        self._names = {x: f"x{number}" for number, x in enumerate(everything)}
        reads = {
            x.detail[0]: words.dtype(x.kind)
            for x in everything
            if x.operation in ("read", "look_up")
        }
        self.reads = reads | {n: stored[n].dtype for n in reads if stored[n].dtype.name in HALVES}
        """The type that each operand must have."""
        self.numbers = [
            *numbers,
            *(x for x in everything if x.value is not None and not _spelled(x)),
        ]

    @property
    def column_bytes(self) -> int:
        """At least the size of `Padded`."""
        sizes = [self._words.dtype(x.kind).itemsize for x in (*self._factors, *self._of_column)]
        size = sum(sizes) + (4 if sizes and sizes[0] < max(sizes) else 0)
        return 8 if size <= 8 else (-(-size // 16) | 1) * 16

    def source(
        self,
        buffers: Mapping[str, int],
        types: Mapping[str, Type],
        present: str | None,
        kernel: Type,
        loop: Type,
        headers: Sequence[str],
        shared_bytes: int,
        copy: str,
    ) -> str:
        def lines(outputs: Sequence[Scalar], given: Mapping[Scalar, str]) -> str:
            return "".join(
                f"    const {_TYPES[x.kind]} {self._names[x]} = "
                f"{given.get(x) or self._expression(x, buffers)};\n"
                for x in needed_for(outputs, given.__contains__)
            )

        def names(scalars: Sequence[Scalar]) -> str:
            return ", ".join(self._names[x] for x in scalars)

        def fields(scalars: Sequence[Scalar]) -> str:
            return "".join(f" {_TYPES[x.kind]} {self._names[x]};" for x in scalars)

        kept = {x: f"row.{self._names[x]}" for x in self.of_row}
        kept |= {x: f"column.{self._names[x]}" for x in self._of_column}
        kept |= {x: f"column.factors[{i}]" for i, x in enumerate(self._factors)}
        sides = "const Work& work, const Row& row, const Column& column"
        estimates = "".join(
            f"""
  template <class Work>
  JAX_OPS_DEVICE static {_TYPES[x.kind]} {name}(Index<{each.number}>, {sides}, Acc value) {{
    const auto dot = [=](int) {{ return value; }};
{lines([x], kept)}    return {names([x])};
  }}
"""
            for each in self.estimates
            for name, x in (("estimate", each.distance), ("is_sure", each.is_sure))
        )
        factors = f" Acc factors[{len(self._factors)}];" if self._factors else ""
        column = [f"{{{names(self._factors)}}}"] * bool(factors) + [names(self._of_column)]
        mask, weights = names([self._mask]), names(self._weights)
        places = f" Integer places[{len(self._places)}];" if self._places else ""
        weights += f"}}, {{{names(self._places)}" if places else ""
        aliases = "".join(f"  using {n} = {type.printed(buffers)};\n" for n, type in types.items())
        includes = "".join(f'#include "ops/pairs/device/{header}.h"\n' for header in headers)
        return f"""{includes}
namespace jax_ops::pairs {{

using Acc = {"double" if self._words.floats.itemsize == 8 else "float"};
using Integer = int{8 * self._words.integers.itemsize}_t;
using Math = NumberMath<Acc, Integer>;

struct Formula {{
{aliases}  static constexpr int kPresent = {buffers[present] if present else -1};
  static constexpr Copy kCopy = Copy::{copy};
  static constexpr bool kHasColumns = {str(bool(self._factors or self._of_column)).lower()};

  struct Row {{{fields(self.of_row)} }};
  struct Fields {{{factors}{fields(self._of_column)} }};
  using Column = Padded<Fields>;
  struct Weights {{ bool counts; Acc of[{len(self._weights)}];{places} }};

  template <class Work>
  JAX_OPS_DEVICE static Row row(const Work& work, int i, int j = 0) {{
{lines(self.of_row, {})}    return {{{names(self.of_row)}}};
  }}

  template <class Work>
  JAX_OPS_DEVICE static Column column(const Work& work, int j, int i = 0) {{
{lines([*self._factors, *self._of_column], {})}    return {{{{{", ".join(column)}}}}};
  }}
{estimates}
  template <class Work, class Dot>
  JAX_OPS_DEVICE static Weights pair({sides}, Dot dot, int i, int j) {{
{lines([self._mask, *self._weights, *self._places], kept)}    return {{{mask}, {{{weights}}}}};
  }}
}};

using Loop = {loop.printed(buffers)};
static_assert(Loop::kSharedBytes <= {shared_bytes});

extern "C" JAX_OPS_ENTRY(Loop::kThreads, Loop::kBlocks, Formula::Arguments) {{
  {kernel.printed(buffers)}::run(arguments);
}}

}}  // namespace jax_ops::pairs
"""

    def _expression(self, x: Scalar, buffers: Mapping[str, int]) -> str:
        arguments = [self._names[each] for each in x.arguments]
        match x.operation:
            case "number":
                return (
                    _spelled(x)
                    or f"work.number({len(self.numbers) - 1 - self.numbers[::-1].index(x)})"
                )
            case "read" | "look_up":
                name, place = x.detail[0], (arguments or x.detail)[-1]
                half = HALVES.get(self.reads[name].name)
                # An operand's strides for the sides that it lacks are 0, but only at run time.
                sides = x.detail[1] if arguments else x.sides
                pair = f"{'i' if sides & ROW else 0}, {'j' if sides & COLUMN else 0}"
                vector = f"work.template at<{half or _TYPES[x.kind]}>({buffers[name]}, {pair})"
                return f"widen<Acc>({vector}[{place}])" if half else f"{vector}[{place}]"
            case "dot":
                return f"dot({x.detail})"
            case "select":
                return "{} ? {} : {}".format(*arguments)
        return f"{x.operation}<Math>({', '.join(arguments)})"


def _is_one_sided(x: Scalar) -> bool:
    return x.sides != PAIR


def _spelled(number: Scalar) -> str | None:
    """Of a number that the compiler gains by knowing."""
    value = number.value
    if number.kind is Kind.INTEGER:
        return f"Integer({int(value) % 2**64}ull)" if value < 0 else str(value)
    if number.kind is Kind.BOOLEAN:
        return str(value).lower()
    sign = "-" * (math.copysign(1, value) < 0)
    if abs(value) in (0, 1, 2):
        return f"{sign}Acc({int(abs(value))})"
    return f"{sign}Math::kInfinity" if math.isinf(value) else None
