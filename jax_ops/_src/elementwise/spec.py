"""Reads a spec such as "nchw,c->nhwc". Modes become numbers: the result's axes that they are."""

import re
import string
from collections.abc import Sequence
from typing import Any

from jax_ops._src.core.signature import Shape

Modes = tuple[int, ...]
_DOTS = "..."


def _modes_in(word: str, spec: str) -> list[str]:
    modes = re.findall(r"\.\.\.|.", word)
    for place, mode in enumerate(modes):
        if mode != _DOTS and mode not in string.ascii_letters:
            raise ValueError(f"{spec!r} has {mode!r} in {word!r}; pass letters or '...' as modes")
        if mode in modes[:place]:
            raise ValueError(f"{spec!r} repeats mode {mode!r} in {word!r}; pass each mode once")
    return modes


def _named(modes: list[str], dots: int) -> list[str]:
    """Those that the dots stand for are numbered from the right, which is how they broadcast."""
    stand_ins = [f"{_DOTS}[{place}]" for place in range(-dots, 0)]
    return [name for mode in modes for name in (stand_ins if mode == _DOTS else [mode])]


def parse(spec: Any, shapes: Sequence[Shape]) -> tuple[Modes, ...]:
    """Each operand's modes."""
    if not isinstance(spec, str):
        raise TypeError(f"spec is {spec!r}; pass a string such as 'ab,ba->ab'")
    sides = "".join(spec.split()).split("->")
    if len(sides) != 2:
        raise ValueError(
            f"{spec!r} needs one '->'; pass the modes before and after it, as in 'ab->ba'"
        )
    words, result = sides[0].split(","), _modes_in(sides[1], spec)
    written = [_modes_in(word, spec) for word in words]
    if len(words) != len(shapes):
        raise ValueError(
            f"{spec!r} has {len(words)} operands, but the call has {len(shapes)}; "
            "pass one array for each"
        )

    operands, most_dots = [], 0
    for word, modes, shape in zip(words, written, shapes, strict=True):
        dots = len(shape) - len(modes) + (_DOTS in modes)
        if dots < 0 or (dots and _DOTS not in modes):
            raise ValueError(
                f"{spec!r} has the modes {word!r} for an operand of shape {shape}; "
                "pass one mode for each axis"
            )
        operands.append(_named(modes, dots))
        most_dots = max(most_dots, dots)
    result = _named(result, most_dots)

    extents: dict[str, Any] = {}
    for modes, shape in zip(operands, shapes, strict=True):
        for mode, extent in zip(modes, shape, strict=True):
            if mode not in result:
                raise ValueError(
                    f"{spec!r} leaves mode {mode!r} out of the result, but nothing is summed; "
                    "pass it after the '->' too"
                )
            if extents.get(mode, 1) == 1:
                extents[mode] = extent
            elif extent not in (1, extents[mode]):
                raise ValueError(
                    f"in {spec!r}, mode {mode!r} has extents {extents[mode]} and {extent}; "
                    "pass operands in which they are equal or 1"
                )
    if missing := [mode for mode in result if mode not in extents]:
        raise ValueError(
            f"{spec!r} has mode {missing[0]!r} only in the result; pass an operand that has it"
        )
    return tuple(tuple(map(result.index, modes)) for modes in operands)
