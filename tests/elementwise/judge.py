"""Elementwise formulas in NumPy's float64, and a check of one call against them."""

import numpy as np
import scipy.special

import jax_ops
from tests.support import TOLERANCE, assert_near, normal, run_with, wide

_NAMES = "sqrt conj reciprocal tanh exp log abs sin cos tan sinh cosh ceil floor square"
UNARY = {name: getattr(np, name) for name in _NAMES.split()}
UNARY |= {
    f"a{name}": getattr(np, f"arc{name}") for name in ["sin", "cos", "tan", "sinh", "cosh", "tanh"]
}
UNARY |= {
    "identity": np.positive,
    "neg": np.negative,
    "relu": lambda x: np.maximum(x, 0),
    "sigmoid": scipy.special.expit,
    "silu": lambda x: x * scipy.special.expit(x),
    "gelu": lambda x: x * scipy.special.expit(2 * np.sqrt(2 / np.pi) * (x + 0.044715 * x**3)),
    "softplus": lambda x: np.logaddexp(x, 0),
}
COMBINE = {"add": np.add, "mul": np.multiply, "max": np.maximum, "min": np.minimum}


def operands_for(spec, extents, dtypes):
    rng, words = np.random.default_rng(0), spec.split("->")[0].split(",")
    return [
        normal(rng, [extents[m] for m in word], dtype)
        for word, dtype in zip(words, dtypes, strict=True)
    ]


def arranged(spec, operands):
    words, result = spec.split("->")
    for word, operand in zip(words.split(","), operands, strict=True):
        turned = operand.transpose([word.index(mode) for mode in result if mode in word])
        yield np.expand_dims(turned, [i for i, mode in enumerate(result) if mode not in word])


def check(
    spec,
    operands,
    scales=(2.3, 0.1, 1.3),
    unary=("identity",) * 3,
    combine=("add",) * 2,
    dtype=None,
):
    count = len(operands)
    options = {
        "scales": scales[:count],
        "unary": unary[:count],
        "combine": combine[: count - 1],
        "dtype": dtype,
    }
    found = run_with(
        ["elementwise"], lambda *xs: jax_ops.elementwise(spec, *xs, **options), *operands
    )
    terms = [
        s * UNARY[f](wide(x))
        for x, s, f in zip(arranged(spec, operands), scales, unary, strict=False)
    ]
    exact, size = terms[0], np.abs(terms[0])
    for term, name in zip(terms[1:], combine, strict=False):
        exact = COMBINE[name](exact, term)
        size = size * np.abs(term) if name == "mul" else size + np.abs(term)
    assert_near(found, exact, TOLERANCE[found.dtype], axis=(), scale=size + 1e-4)
    return found
