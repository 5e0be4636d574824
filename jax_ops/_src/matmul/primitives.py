"""The reduced product's forward and backward primitives."""

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from jax_ops._src.core import derivatives, reductions
from jax_ops._src.core.backward import Backward
from jax_ops._src.core.operation import Operation
from jax_ops._src.core.signature import Arrays, Result, Shaped, Signature
from jax_ops._src.matmul import gradients, launch, reference
from jax_ops._src.matmul.reference import DIFFERENTIABLE, ProductOptions

OPERANDS = (*DIFFERENTIABLE, "where")
_RESULTS = (*reductions.FIELDS, "product")


def axes_of(names: Collection[str], options: ProductOptions) -> dict[str, tuple[str, ...]]:
    return {name: tuple(options.axes_of(name)) for name in names}


def _signature(options: ProductOptions) -> Signature:
    def result(name: str, axes: tuple[str, ...]) -> Result:
        dtype = np.dtype(np.int32) if name in reductions.INDICES else options.wide
        return Result(axes, options.product_dtype if name == "product" else dtype, merged=True)

    results = {name: result(name, axes) for name, axes in axes_of(_RESULTS, options).items()}
    mixed = frozenset(options.reduced)  # In a gradient that keeps this axis.
    return Signature(
        axes_of(OPERANDS, options),
        results,
        whole=frozenset("k"),
        mixed=mixed,
        indexed=options.indexed,
    )


forward = Operation("matmul_reduce", _signature, reference.forward, launch.forward)
_backward = Backward(forward, gradients.backward)


def _saves(operands: Arrays, results: Collection[str], *_: Any) -> list[str]:
    return [*operands, *reductions.saved_for(results)]


def _pullback(
    saved: Arrays, cotangents: Arrays, wanted: Mapping[str, Shaped], options: ProductOptions
) -> Arrays:
    return _backward.pullback(saved, reductions.flowing_back(cotangents), wanted, options)


derivatives.define(forward, saves=_saves, pushforward=_backward.pushforward, pullback=_pullback)
