"""`python -m jax_ops bench`: races each operation against plain JAX and the device's ceilings."""

from collections.abc import Callable, Iterable

from jax_ops.bench import (
    attention,
    blocks,
    elementwise,
    loss,
    matmul,
    model,
    norm,
    pairwise,
    reduce,
    search,
)
from jax_ops.bench.case import Case, Scale

FAMILIES: dict[str, Callable[[Scale], Iterable[Case]]] = {
    "norm": norm.cases,
    "reduce": reduce.cases,
    "matmul": matmul.cases,
    "loss": loss.cases,
    "pairwise": pairwise.cases,
    "attention": attention.cases,
    "search": search.cases,
    "elementwise": elementwise.cases,
    "blocks": blocks.cases,
    "model": model.cases,
}
