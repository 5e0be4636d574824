"""The engine for everything over pairs. These names are all that the families may know of it."""

from jax_ops._src.pairs.builder import Emit
from jax_ops._src.pairs.partials import logsumexp
from jax_ops._src.pairs.primitive import run
from jax_ops._src.pairs.program import Best, Product, Read, Side, Sink, Softmax, Storage, Sum, Term
from jax_ops._src.pairs.tangents import as_stored
from jax_ops._src.pairs.tracing import Formula, Traced, formula

__all__ = [
    "Best",
    "Emit",
    "Formula",
    "Product",
    "Read",
    "Side",
    "Sink",
    "Softmax",
    "Storage",
    "Sum",
    "Term",
    "Traced",
    "as_stored",
    "formula",
    "logsumexp",
    "run",
]
