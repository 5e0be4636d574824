"""Sums of vectors that are too wide for a GPU's registers, such as CLIP's gradients.

A kernel stores a chunk of the weights, and XLA multiplies it by the values of either side.
"""

import dataclasses
from collections.abc import Callable, Mapping

import jax.numpy as jnp

from jax_ops._src.core.signature import Arrays, Shaped
from jax_ops._src.pairs import chunks
from jax_ops._src.pairs.dense import Dense
from jax_ops._src.pairs.gpu import WIDEST_VALUES
from jax_ops._src.pairs.program import Program, Side, Sink, Sum, Term, is_table


def is_wide(sink: Sink) -> bool:
    has_values = isinstance(sink, Sum) and all(term.values for term in sink.terms)
    return has_values and sink.results[sink.name][0] > WIDEST_VALUES and sink.dtype == jnp.float32


def can_join(sink: Sink) -> bool:
    """Whether the kernel that stores the weights sums this too, as for a scale's gradient."""
    is_narrow = isinstance(sink, Sum) and not any(term.values for term in sink.terms)
    return is_narrow and sink.side in (Side.ROW, Side.CONSTANT) and not is_table(sink)


def run(
    launch: Callable[[Program, Arrays, bool], Arrays],
    program: Program,
    operands: Arrays,
    types: Mapping[str, Shaped],
    platform: str,
    is_padded: bool,
) -> Arrays:
    """The partials of its sinks. `launch` runs a kernel, with or without padded anchors."""
    wide = [*filter(is_wide, program.sinks)]
    matrices: dict[object, Sum] = {}

    def matrix_of(term: Term) -> Sum:
        # float16 would lose small weights.
        is_rounded = operands[term.values or ""].dtype == jnp.bfloat16 and not term.exact
        rounded_to = jnp.dtype(jnp.bfloat16) if is_rounded else None
        own = Sum(f"weights{len(matrices)}", Side.PAIR, (Term(term.weight),), 1, wide[0].dtype)
        key = (program.body.outputs[term.weight], is_rounded)
        return matrices.setdefault(key, dataclasses.replace(own, rounded_to=rounded_to))

    names = {term: matrix_of(term).name for sink in wide for term in sink.terms}
    narrow = [sink for sink in program.sinks if sink not in wide]
    storing = program.keeping([*matrices.values(), *narrow])

    def of_chunk(chunk: Arrays, shapes: Mapping[str, Shaped], anchors: bool) -> Arrays:
        found = launch(storing, chunk, anchors)
        stored = {term: found[name][..., 0] for term, name in names.items()}
        if platform == "cpu":  # XLA's back end there fails on some products of bfloat16.
            stored = {term: array.astype(jnp.float32) for term, array in stored.items()}
        dense = Dense(program, chunk, platform, anchors, stored)
        partials = {n: a for sink in wide for n, a in dense.partials(sink, shapes).items()}
        return partials | {
            sink.name: jnp.broadcast_to(found[sink.name], shapes[sink.name].shape)
            for sink in narrow
        }

    pair_bytes = sum(
        jnp.dtype(sink.rounded_to or sink.dtype).itemsize for sink in matrices.values()
    )
    pairs = chunks.BUDGET_BYTES // pair_bytes
    return chunks.merged(of_chunk, program, operands, types, pairs, is_padded)
