"""Cuts a job into the launches that a GPU has registers for."""

import dataclasses
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from jax_ops._src import compiler
from jax_ops._src.core.signature import Arrays, Shaped
from jax_ops._src.pairs import exact_sums, plan, products
from jax_ops._src.pairs.instance import Instance, list_length
from jax_ops._src.pairs.job import Job
from jax_ops._src.pairs.program import (
    Best,
    Dot,
    Program,
    Side,
    Sink,
    Softmax,
    Sum,
    Term,
    is_table,
    unrounded,
)
from jax_ops._src.pairs.scalars import Unsupported

WIDEST_VALUES = 256
"""Past this, it costs less to store chunks of the weights, as wide.py does."""
_MOST_KEPT = 100
"""Registers for each row, of the sinks that share a launch."""
_MOST_SPILLED_BYTES = 1024
"""More would be slow, and the driver sets that much aside for every thread that the chip holds."""
_LARGEST_K = 256


def takes(program: Program, sink: Sink, like: Shaped) -> bool:
    """Whether a GPU has a kernel that wins for this table or sink over pairs."""
    if sink.dtype != np.float32 or not isinstance(sink, Sum):
        return False
    if is_table(sink):
        return sink.side is Side.CONSTANT and exact_sums.fit(like.shape)
    # XLA writes a lone product straight into the result.
    dots = sum(isinstance(each, Dot) for each in program.keeping([sink]).inputs)
    return sink.width == 1 and dots + bool(sink.summed) > 1


def accumulator_of(sink: Sum, term: Term, operands: Arrays, platform: str) -> str | None:
    """The same for terms with values that can share one."""
    target = compiler.target(platform)
    if not (target and term.values and plan.has_long_values(sink)) or plan.is_exact(sink, term):
        return None
    dtype = products.unscaled_type(target.chip.has_warpgroups, False, operands[term.values])
    return None if dtype is None else dtype.name


def run(job: Job) -> Arrays:
    """The partials of its sinks."""
    target = compiler.target(job.platform)
    if target is None:
        raise Unsupported("there is no run-time compiler")
    pieces = {sink.name: _narrowed(job, sink, target.chip) for sink in job.program.sinks}
    program = dataclasses.replace(job.program, sides=job.sides)
    found: Arrays = {}
    launches = [*_launches(job, [piece for own in pieces.values() for piece in own])]
    while launches:
        sinks = launches.pop(0)
        own = Job(
            program.keeping(sinks), job.operands, job.platform, job.is_padded, _summed_by_all(sinks)
        )
        instance = Instance(own, target)
        loop, binary = instance.compiled()
        if binary.spilled_bytes and len(sinks) > 1:
            launches += [sinks[: len(sinks) // 2], sinks[len(sinks) // 2 :]]
        elif binary.spilled_bytes > _MOST_SPILLED_BYTES:
            raise Unsupported("it needs far more registers than there are")
        else:
            found |= instance.call(loop, binary.code)
    return found | {
        name: jnp.concatenate([found[piece.name] for piece in own], -1)
        for name, own in pieces.items()
        if len(own) > 1
    }


def _summed_by_all(sinks: Sequence[Sink]) -> list[int]:
    return sorted(set.intersection(*(set(sink.summed) for sink in sinks)))


def _narrowed(job: Job, sink: Sink, chip: compiler.Chip) -> list[Sink]:
    """Sinks for the parts of its values. The first has its name."""
    if isinstance(sink, Best) and sink.k > _LARGEST_K:
        raise Unsupported(f"k is more than {_LARGEST_K}")
    if not (isinstance(sink, Sum | Softmax) and sink.terms[0].values):
        return [sink]
    if sink.width > WIDEST_VALUES:
        raise Unsupported(f"it multiplies by vectors of more than {WIDEST_VALUES}")
    half = WIDEST_VALUES // 2
    if sink.width <= half or (chip.has_warpgroups and not sink.terms[0].exact):
        return [sink]

    def part(suffix: str, elements: slice) -> Sink:
        arrays = [job.operands[term.values or ""][..., elements] for term in sink.terms]
        own = tuple(
            dataclasses.replace(term, values=job.add(array, Side.COLUMN))
            for term, array in zip(sink.terms, arrays, strict=True)
        )
        terms: dict[str, Any] = {"terms": own} if isinstance(sink, Sum) else {"term": own[0]}
        width = arrays[0].shape[-1]
        return unrounded(dataclasses.replace(sink, name=sink.name + suffix, width=width, **terms))

    return [part("", slice(half)), part("_rest", slice(half, None))]


def _launches(job: Job, sinks: Sequence[Sink]) -> Iterator[list[Sink]]:
    """A launch has one k, and as many sinks as there are registers for. It sums over the axes of
    the batch that all its sinks sum over, and XLA does the rest. So sinks with large results share
    a launch only if they sum over the same axes."""

    def summed(sink: Sink) -> frozenset[int]:
        return frozenset(axis for axis in sink.summed if job.batch[axis] > 1)

    large = [summed(s) for s in sinks if plan.has_long_values(s) or s.side is Side.PAIR]
    alike: dict[Any, list[Sink]] = defaultdict(list)
    usual = max(map(list_length, sinks))
    for sink in sinks:
        axes = summed(sink)
        if not plan.has_long_values(sink) and sink.side is not Side.PAIR:
            joined = (own for own in large if own <= axes)
            axes = next(joined, frozenset())
        alike[list_length(sink) or usual, axes].append(sink)
    for own in alike.values():
        group: list[Sink] = []
        for sink in own:
            if group and sum(plan.kept_for_row(s, 16) for s in (*group, sink)) > _MOST_KEPT:
                yield group
                group = []
            group.append(sink)
        yield group
