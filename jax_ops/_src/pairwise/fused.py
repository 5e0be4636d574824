"""A matrix that is never stored: each of its methods is a program for the engine."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp

from jax_ops._src import pairs
from jax_ops._src.core import checks, ranking, reductions, sharding
from jax_ops._src.core.signature import Arrays
from jax_ops._src.pairs import Best, Emit, Product, Read, Side, Sink, Softmax, Sum, Term

_ZEROS = 4
"""How many of a product's factors that are 0 are kept apart. If it has more, then its derivatives
below this order are 0 anyway."""


@functools.partial(jax.tree_util.register_dataclass, data_fields=["formula"], meta_fields=[])
@dataclass(frozen=True)
class Fused:
    """Elements are vectors here, of length 1 for a formula that gives a number."""

    formula: pairs.Formula

    def transposed(self) -> "Fused":
        return Fused(self.formula.exchanged())

    def dense(self) -> jax.Array:
        def sinks(element: jax.Array, emit: Emit) -> list[Sink]:
            return [Sum("dense", Side.PAIR, (Term(emit(element)),), len(element), element.dtype)]

        return self._run(sinks)["dense"]

    def times(self, values: jax.Array, exact: bool, normalizes: bool) -> jax.Array:
        builder = self.formula.builder()
        name, width = builder.add(values, Side.COLUMN), values.shape[-1]

        def sinks(element: jax.Array, emit: Emit) -> list[Sink]:
            dtype = checks.promote(element.dtype, checks.accumulator(values.dtype))
            term = Term(emit(element[0].astype(dtype)), name, exact)
            if normalizes:
                return [Softmax("product", term, dtype, width)]
            return [Sum("product", Side.ROW, (term,), width, dtype)]

        return self._run(sinks, builder=builder)["product"]

    def top_k(self, k: int, largest: bool) -> Arrays:
        sign = 1 if largest else -1
        found = self._run(lambda x, emit: [Best("top", Term(emit(sign * x[0])), x.dtype, k)])
        return {"values": sign * found["top"], "indices": found["top_indices"]}

    def reduce(self, names: Sequence[str], is_whole: bool) -> Arrays:
        """Each row, or with `is_whole` all of them together."""
        rows = self._fields({field for name in names for field in _FIELDS[name]})

        def total(field: jax.Array) -> jax.Array:
            return field.sum(0, keepdims=True) if is_whole else field

        def result(name: str) -> jax.Array:
            if name in ("sum", "sum_squares"):
                return total(rows[name])
            if name in ("mean", "mean_squares"):
                return total(rows[name.replace("mean", "sum")]) / total(rows["count"])
            if name == "var":
                return self._variance(total(rows["sum"]), total(rows["count"]), total)
            if name == "logsumexp":
                return _logsumexp(rows["logsumexp_maximum"], rows["logsumexp_total"], is_whole)
            if name == "prod":
                return _product(rows, is_whole)
            return _extreme(rows, name, self.formula.shape[1] if is_whole else None)

        return {name: result(name)[0] if is_whole else result(name) for name in names}

    def _fields(self, fields: set[str]) -> Arrays:
        """With the vector's elements along the last axis, and then any list of each."""

        def sinks(element: jax.Array, emit: Emit) -> list[Sink]:
            sums = {"sum": element, "sum_squares": element**2, "count": jnp.ones_like(element[:1])}
            found: list[Sink] = [_row_sum(n, x, emit) for n, x in sums.items() if n in fields]
            for place, x in enumerate(element):
                of_elements: dict[str, tuple[Callable[..., Sink], jax.Array]] = {
                    "logsumexp": (Softmax, x),
                    "max": (functools.partial(Best, k=1), x),
                    "min": (functools.partial(Best, k=1), -x),
                    "abs_max": (functools.partial(Best, k=1), jnp.abs(x)),
                    "nonzero": (Product, jnp.where(x == 0, 1, x)),
                    "zeros": (functools.partial(Best, k=_ZEROS), jnp.where(x == 0, x, -jnp.inf)),
                }
                found += [
                    make(f"at{place}_{name}", Term(emit(weight)), x.dtype)
                    for name, (make, weight) in of_elements.items()
                    if name in fields
                ]
            return found

        found: Arrays = {}
        grouped: dict[str, list[jax.Array]] = {}
        for name, array in self._run(sinks).items():
            if name.startswith("at"):
                grouped.setdefault(name.split("_", 1)[1], []).append(array)
            else:
                found[name] = array
        for name, own in grouped.items():
            found[name] = jnp.stack(own, 1) if name.startswith("zeros") else jnp.concatenate(own, 1)
        return found

    def _variance(
        self, sums: jax.Array, count: jax.Array, total: Callable[[jax.Array], jax.Array]
    ) -> jax.Array:
        """By a second pass. The deviations' own sum takes out the rounding of the mean."""
        mean = jax.lax.stop_gradient(sums / jnp.maximum(count, 1))
        builder = self.formula.builder()
        is_shared = mean.shape[0] == 1
        centre = Read(builder.add(*((mean[0], Side.CONSTANT) if is_shared else (mean, Side.ROW))))

        def sinks(element: jax.Array, emit: Emit, mean: jax.Array) -> list[Sink]:
            deviation = element - mean
            return [_row_sum("drift", deviation, emit), _row_sum("squares", deviation**2, emit)]

        found = self._run(sinks, centre, builder=builder)
        drift, squares = total(found["drift"]), total(found["squares"])
        correction = jnp.where(jnp.isfinite(squares), drift, 0) ** 2 / jnp.maximum(count, 1)
        spread = squares - correction
        return (spread + jax.lax.stop_gradient(jnp.where(spread < 0, -spread, 0))) / count

    def _run(self, sinks: Callable[..., list[Sink]], *more: Read, builder: Any = None) -> Arrays:
        builder = builder or self.formula.builder()

        def write(given: Any, emit: Emit) -> tuple[Any, list[Sink]]:
            mask, element = self.formula.at(given)
            return mask, sinks(jnp.asarray(element), emit, *(given[each] for each in more))

        program = builder.program([*self.formula.program.inputs, *more], write)
        return pairs.run(program, builder.operands)


_FIELDS = {
    "sum": ("sum",),
    "mean": ("sum", "count"),
    "sum_squares": ("sum_squares",),
    "mean_squares": ("sum_squares", "count"),
    "var": ("sum", "count"),
    "prod": ("nonzero", "zeros"),
    "logsumexp": ("logsumexp",),
    **{name: (name.removeprefix("arg"),) for name in ("max", "min", "abs_max", "argmax", "argmin")},
}


def _row_sum(name: str, vector: jax.Array, emit: Emit) -> Sum:
    return Sum(name, Side.ROW, (Term(emit(vector)),), len(vector), vector.dtype)


def _logsumexp(maximum: jax.Array, total: jax.Array, is_whole: bool) -> jax.Array:
    if is_whole:
        top = maximum.max(0, keepdims=True, initial=jnp.finfo(maximum.dtype).min)
        maximum, total = top, (total * jnp.exp(maximum - top)).sum(0, keepdims=True)
    return pairs.logsumexp(maximum, total)


def _product(rows: Arrays, is_whole: bool) -> jax.Array:
    zeros = jnp.unstack(jnp.where(rows["zeros"] == 0, rows["zeros"], 1), axis=-1)
    product = functools.reduce(jnp.multiply, zeros, rows["nonzero"])
    return (
        reductions.reduce(sharding.replicated(product), "prod", 0, None)[None]
        if is_whole
        else product
    )


def _extreme(rows: Arrays, name: str, columns: Any) -> jax.Array:
    """Of all the rows together if their length, `columns`, is given."""
    field = name.removeprefix("arg")
    values, indices = rows[field], rows[f"{field}_indices"]
    if columns is not None:
        values, indices = map(sharding.replicated, (values, indices))
    is_filled = indices != ranking.UNFILLED
    if columns is not None:
        row = reductions.reduce(values, "argmax", 0, is_filled)[None]
        values = reductions.reduce(values, "max", 0, is_filled)[None]
        indices = row * jnp.asarray(columns, row.dtype) + jnp.take_along_axis(indices, row, 0)
        is_filled = is_filled.any(0, keepdims=True)
    if name.startswith("arg"):
        return jnp.where(is_filled, indices, 0)
    return {"max": values, "min": -values, "abs_max": jnp.where(is_filled, values, 0)}[name]
