"""The elementwise primitive.

A batch is one more mode, wherever it lies. The derivatives are calls of the same primitive, between
which XLA works only on arrays that share a layout.
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.interpreters import ad

from jax_ops._src.core import sharding
from jax_ops._src.core.checks import DType
from jax_ops._src.core.operation import Names, Operation, nonzero
from jax_ops._src.core.signature import Arrays, Result, Signature
from jax_ops._src.elementwise import launch, reference
from jax_ops._src.elementwise.reference import LINEAR, Formula, Term
from jax_ops._src.elementwise.spec import Modes


def _signature(formula: Formula) -> Signature:
    def labels(modes: Sequence[int]) -> tuple[str, ...]:
        return tuple(f"mode{mode}" for mode in modes)

    names = [f"{kind}{number}" for kind in ("x", "scale") for number in range(len(formula.terms))]
    return Signature(
        {name: labels(formula.modes_of(name)) for name in names},
        {"y": Result(labels(range(formula.rank)), formula.dtype)},
    )


forward = Operation("elementwise", _signature, reference.forward, launch.forward)
_Addend = tuple[jax.Array, jax.Array | None, Term]
"""An operand, its scale if it has one, and their term."""


def _renumbered(term: Term, number: Any) -> Term:
    return term._replace(
        modes=tuple(map(number, term.modes)), scale_modes=tuple(map(number, term.scale_modes))
    )


def _sum(addends: Sequence[_Addend], order: Sequence[int], dtype: DType, wide: DType) -> jax.Array:
    """With the modes of `order`, which have extent 1 where no addend has them."""
    present = [m for m in order if any(m in term.modes + term.scale_modes for *_, term in addends)]
    operands = {f"x{number}": x for number, (x, *_) in enumerate(addends)}
    operands |= {f"scale{n}": scale for n, (_, scale, _) in enumerate(addends) if scale is not None}
    terms = tuple(_renumbered(term, present.index)._replace(combine="add") for *_, term in addends)
    y = forward(operands, ["y"], Formula(terms, dtype, wide))["y"]
    return jax.lax.expand_dims(y, [axis for axis, mode in enumerate(order) if mode not in present])


def _own_order(term: Term) -> Modes:
    return (*(mode for mode in term.scale_modes if mode not in term.modes), *term.modes)


def _tangent_addend(
    arrays: Arrays, moving: Arrays, number: int, formula: Formula, size: Any
) -> _Addend:
    term, x, scale = formula.terms[number], f"x{number}", f"scale{number}"
    if term.unary in LINEAR and scale not in moving:
        return moving[x], arrays.get(scale), term
    own = {name: moving[name] for name in (x, scale) if name in moving}
    order = _own_order(term)
    _, change = jax.jvp(
        lambda moved: reference.term_value(arrays | moved, number, formula, order),
        ({name: arrays[name] for name in own},),
        (own,),
    )
    # The cotangent comes back in this dtype. It loses nothing unless it was summed on the way.
    return change.astype(formula.dtype if change.size == size else formula.wide), None, Term(order)


def _jvp(
    primals: Sequence[jax.Array],
    tangents: Sequence[Any],
    *,
    operands: Names,
    results: Names,
    options: Formula,
) -> tuple[list[jax.Array], list[Any]]:
    arrays, moving = dict(zip(operands, primals, strict=True)), nonzero(operands, tangents)
    y, order, wide = forward(arrays, results, options)["y"], range(options.rank), options.wide
    if not moving or not jnp.issubdtype(y.dtype, jnp.inexact):
        return [y], [ad.Zero(jax.typeof(y).to_tangent_aval())]

    def in_steps(moved: Arrays) -> jax.Array:
        def turned(number: int, term: Term) -> jax.Array:
            x = (arrays | moved)[f"x{number}"]
            return _sum([(x, None, Term(term.modes))], order, x.dtype, wide)

        alike = options._replace(
            terms=tuple(term._replace(modes=tuple(order)) for term in options.terms)
        )
        xs = {f"x{number}": turned(number, term) for number, term in enumerate(options.terms)}
        return reference.forward(arrays | moved | xs, results, alike)["y"]

    if all(term.combine == "add" for term in options.terms):
        numbers = sorted({int(name[-1]) for name in moving})
        addends = [_tangent_addend(arrays, moving, number, options, y.size) for number in numbers]
        if any(x.size == y.size for x, *_ in addends):
            change = _sum(addends, order, y.dtype, wide)
        else:  # So that the cotangent is widened before it is summed.
            change = sharding.conform(
                _sum(addends, order, wide, wide), jax.typeof(y).update(dtype=wide)
            )
    else:
        _, change = jax.jvp(in_steps, ({name: arrays[name] for name in moving},), (moving,))
    return [y], [sharding.conform(change, jax.typeof(y))]


def _transpose(
    cotangents: Sequence[Any], *arrays: Any, operands: Names, results: Names, options: Formula
) -> list[jax.Array | None]:
    named, (cotangent,) = dict(zip(operands, arrays, strict=True)), cotangents
    linear = [name for name, array in named.items() if ad.is_undefined_primal(array)]
    is_sum = all(term.combine == "add" for term in options.terms)
    if isinstance(cotangent, ad.Zero) or not is_sum or any(n.startswith("scale") for n in linear):
        return forward.plain_transpose(
            cotangents, *arrays, operands=operands, results=results, options=options
        )

    def of(name: str) -> jax.Array:
        aval, term = named[name].aval.to_ct_aval(), options.terms[int(name[-1])]
        scale, order = named.get(f"scale{name[-1]}"), _own_order(term)
        extents = dict(zip(term.modes, aval.shape, strict=True))
        spread = [mode for mode, size in enumerate(cotangent.shape) if extents.get(mode, 1) != size]
        before, after = (
            [m for m in spread if (m in term.scale_modes) == late] for late in (False, True)
        )
        source = cotangent.astype(options.wide).sum(before, keepdims=True) if before else cotangent
        kept = tuple(mode for mode in range(source.ndim) if mode in order)
        source = source.squeeze([mode for mode in range(source.ndim) if mode not in kept])
        if scale is not None and term.unary == "conj":
            scale = jnp.conj(scale)
        drops_imaginary = options.wide.kind == "c" and aval.dtype.kind != "c"
        dtype = options.wide if after or drops_imaginary else aval.dtype
        found = _sum([(source, scale, term._replace(modes=kept))], order, dtype, options.wide)
        if after:
            found = found.sum([order.index(mode) for mode in after], keepdims=True)
        found = found.squeeze(range(len(order) - len(term.modes)))
        return sharding.conform(found.real if drops_imaginary else found, aval)

    return [of(name) if name in linear else None for name in operands]


def _batch(
    _: Any,
    arrays: Sequence[jax.Array],
    dims: Sequence[int | None],
    *,
    operands: Names,
    results: Names,
    options: Formula,
) -> tuple[list[jax.Array], list[int | None]]:
    places = {name: dim for name, dim in zip(operands, dims, strict=True) if dim is not None}

    def with_batch(name: str) -> Modes:
        modes = [mode + bool(places) for mode in options.modes_of(name)]
        if name in places:
            modes.insert(places[name], 0)
        return tuple(modes)

    terms = tuple(
        term._replace(modes=with_batch(f"x{number}"), scale_modes=with_batch(f"scale{number}"))
        for number, term in enumerate(options.terms)
    )
    found = forward(
        dict(zip(operands, arrays, strict=True)), results, options._replace(terms=terms)
    )
    return [found["y"]], [0 if places else None]


forward.use_rules(jvp=_jvp, transpose=_transpose, batch=_batch)
