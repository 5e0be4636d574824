"""Permutations, and sums of arrays in several layouts."""

import dataclasses
import math
import random
import string
from collections.abc import Iterator, Sequence

import jax

import jax_ops
from jax_ops.bench.case import Case, Scale

_CUBE, _SIX = (400, 500, 600), (20, 21, 22, 23, 24, 25)
# Extents are in the order of the alphabet.
_ON_GPU = [
    ("ab->ba", (8192, 16384)),
    ("cba,cab,abc->abc", _CUBE),
    ("ab->ba", (8191, 16381)),
    ("abcd->acdb", (512, 3, 256, 256)),
    ("acdb->abcd", (512, 3, 256, 256)),
    ("abcd->dcba", (96, 100, 104, 108)),
    ("abcdef->fedcba", _SIX),
    ("abcdef->cfaebd", (16, 32, 15, 32, 15, 32)),
    ("abc,cab->cab", _CUBE),
    ("cba,acb,bac->abc", _CUBE),
    ("fedcba,cfaebd,abcdef->abcdef", _SIX),
]
_ON_CPU = [
    ("ab->ba", (4096, 4096)),
    ("cba,acb,bac->abc", (250, 250, 250)),
    ("abcd->dcba", (48, 50, 80, 84)),
    ("ab->ba", (512, 512)),
    ("abcd->acdb", (4, 3, 128, 128)),
]


def _case(spec: str, extents: Sequence[int], dtype: str, unary: str = "identity") -> Case:
    words, result = spec.split("->")[0].split(","), spec.split("->")[1]

    def xla(*operands: jax.Array) -> jax.Array:
        function = (lambda x: x) if unary == "identity" else getattr(jax.nn, unary)
        first, *rest = (
            1.5 * function(x).transpose([word.index(mode) for mode in result])
            for x, word in zip(operands, words, strict=True)
        )
        return sum(rest, first)

    shapes = [[extents[string.ascii_lowercase.index(mode)] for mode in word] for word in words]
    inputs = [jax.ShapeDtypeStruct(shape, dtype) for shape in shapes]
    return Case(
        f"{spec} {'×'.join(map(str, extents))} {dtype}, {unary}".removesuffix(", identity"),
        lambda *operands: jax_ops.elementwise(spec, *operands, scales=1.5, unary=unary),
        xla,
        inputs,
        bytes=(len(inputs) + 1) * math.prod(extents) * inputs[0].dtype.itemsize,
    )


def _shuffled(extents: Sequence[int], dtype: str, chance: random.Random) -> Case:
    order = modes = string.ascii_lowercase[: len(extents)]
    while order == modes:
        order = "".join(chance.sample(modes, len(modes)))
    return _case(f"{modes}->{order}", extents, dtype)


def _many_modes(rank: int, dtype: str) -> Case:
    case = _shuffled([2] * (rank - 1) + [2 ** (27 - rank)], dtype, random.Random(rank))
    # XLA does not finish compiling the transpose from rank 16 or so.
    return dataclasses.replace(
        case, name=f"rank {rank} {dtype}", xla=case.xla if rank <= 12 else None
    )


def _random_permutations() -> Iterator[Case]:
    chance = random.Random(0)
    for number in range(50):
        weights = [chance.uniform(0.5, 1.5) for _ in range(2 + number % 7)]
        extents = [round(2 ** (27 * weight / sum(weights))) for weight in weights]
        case = _shuffled(extents, ["float16", "float32"][number % 2], chance)
        yield dataclasses.replace(case, name=f"random {case.name}")


def cases(scale: Scale) -> Iterator[Case]:
    listed = _ON_CPU if scale.on_cpu else _ON_GPU
    for dtype in ["float32"] if scale.on_cpu or scale.quick else ["float16", "float32"]:
        yield from (_case(*each, dtype) for each in (listed[:2] if scale.quick else listed))
        if not scale.quick:
            yield _case(*listed[0], dtype, "gelu")
        if not (scale.quick or scale.on_cpu):
            yield from (_many_modes(rank, dtype) for rank in (12, 20, 26))
    if not (scale.quick or scale.on_cpu):
        yield from _random_permutations()
