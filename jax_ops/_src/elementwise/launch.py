"""One device's elementwise call, with the operands in the types that the kernels take."""

import math
from collections.abc import Mapping

import jax
import jax.numpy as jnp
import numpy as np

from jax_ops._src.core import checks, native, packed
from jax_ops._src.core.partitioning import Shard
from jax_ops._src.core.signature import Arrays, Shape, Shaped
from jax_ops._src.core.unary import UNARY
from jax_ops._src.elementwise import reference
from jax_ops._src.elementwise.reference import COMBINE, Formula, Term
from jax_ops._src.elementwise.spec import Modes

# A tile has one scale, so members of a batch that are smaller than this would make tiny tiles.
_SMALLEST_MEMBER = 256


def _call(
    operands: Arrays, places: Mapping[str, Modes], y: Shaped, terms: tuple[Term, ...]
) -> jax.Array:
    named = {"y": tuple(range(len(y.shape))), **places}
    words = (
        "".join(chr(ord("0") + m) for m in named.get(n, ()))
        for n in ("y", "x0", "x1", "x2", "scales")
    )
    return native.call(
        "elementwise",
        operands,
        {"y": y},
        places=" ".join(words),
        unary=np.array([[*UNARY].index(term.unary) for term in terms], np.int64),
        combine=np.array([[*COMBINE].index(term.combine) for term in terms], np.int64),
    )["y"]


def _moved(x: jax.Array, modes: Modes) -> jax.Array:
    """With its modes in rising order."""
    places = tuple(map(sorted(modes).index, modes))
    if packed.is_packed(x.dtype):
        return packed.from_bytes(_moved(packed.to_bytes(x), modes), x.dtype)
    y = jax.ShapeDtypeStruct([x.shape[places.index(axis)] for axis in range(x.ndim)], x.dtype)
    return _call({"x0": x}, {"x0": places}, y, (Term(places),))


def _moved_and_then_plain(operands: Arrays, formula: Formula) -> jax.Array:
    """The kernel only brings the operands into the result's order."""
    moved = {n: _moved(x, formula.modes_of(n)) for n, x in operands.items() if n.startswith("x")}
    terms = tuple(term._replace(modes=tuple(sorted(term.modes))) for term in formula.terms)
    return reference.forward(operands | moved, (), formula._replace(terms=terms))["y"]


def _computed(operands: Arrays, shape: Shape, formula: Formula, batches: Modes) -> jax.Array:
    wide = formula.wide
    native_types = (
        [t for t in checks.FLOATS if t.itemsize <= wide.itemsize] if wide.kind == "f" else []
    )
    readable = [*native_types, np.dtype(np.uint8), np.dtype(bool)] if native_types else []
    names = [f"x{number}" for number in range(len(formula.terms))]
    arrays = {
        n: operands[n] if operands[n].dtype in readable else operands[n].astype(wide) for n in names
    }
    scales = (
        reference.arranged(
            operands.get(f"scale{number}", jnp.ones((), wide)), term.scale_modes, batches
        )
        for number, term in enumerate(formula.terms)
    )
    arrays["scales"] = jnp.stack(jnp.broadcast_arrays(*scales), -1)
    places = {name: formula.modes_of(name) for name in names} | {"scales": batches}
    y = jax.ShapeDtypeStruct(shape, formula.dtype if formula.dtype in native_types else wide)
    return _call(arrays, places, y, formula.terms).astype(formula.dtype)


def forward(operands: Arrays, results: Mapping[str, Shaped], formula: Formula, _: Shard) -> Arrays:
    shape = results["y"].shape
    if formula.only_moves(operands):
        return {"y": _moved(operands["x0"], formula.terms[0].modes)}
    batches = tuple(sorted({mode for term in formula.terms for mode in term.scale_modes}))
    members = math.prod(shape[mode] for mode in batches)
    has_tiny_tiles = members > 1024 and math.prod(shape) // members < _SMALLEST_MEMBER
    if has_tiny_tiles or not jnp.issubdtype(formula.wide, jnp.inexact):
        return {"y": _moved_and_then_plain(operands, formula)}
    return {"y": _computed(operands, shape, formula, batches)}
