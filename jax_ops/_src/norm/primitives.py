"""The norms' forward and backward primitives."""

import functools
from collections.abc import Collection, Mapping

import jax
import jax.numpy as jnp
import numpy as np

from jax_ops._src.core import derivatives
from jax_ops._src.core.backward import BackwardOptions, Gradient
from jax_ops._src.core.operation import Operation
from jax_ops._src.core.partitioning import Shard
from jax_ops._src.core.signature import Arrays, Result, Shaped, Signature, sum_to
from jax_ops._src.norm import reference
from jax_ops._src.norm.launch import PARAMETERS, STATISTICS, launch
from jax_ops._src.norm.reference import ADDENDS, NormOptions

_ROW = ("width",)
_OF_ROWS = ("total", "mean", "inv_std", "seed")


def _forward_signature(options: NormOptions) -> Signature:
    addends = frozenset((*ADDENDS, "seed"))
    return Signature(
        operands=dict.fromkeys(("x", "residual", *PARAMETERS), _ROW) | {"seed": ("word",)},
        results={
            "y": Result(_ROW, options.y_dtype),
            "total": Result(_ROW, options.total_dtype, reads=addends),
            "mean": Result((), options.wide, reads=addends),
            "inv_std": Result((), options.wide, reads=addends),
            "values": Result(
                _ROW, options.y_dtype if options.quantize is None else options.quantize
            ),
            "scale": Result((), np.dtype(np.float32)),
        },
        whole=frozenset((*_ROW, "word")),
    )


def _backward_signature(options: BackwardOptions) -> Signature:
    return Signature(
        operands=dict.fromkeys(("total", "d_y", "d_total", "weight"), _ROW)
        | dict.fromkeys(STATISTICS, ())
        | {"seed": ("word",)},
        results={g.name: Result(_ROW, g.dtype, summed=g.summed) for g in options.gradients},
        whole=frozenset((*_ROW, "word")),
        ignores_zeros=True,
    )


def _forward(
    operands: Arrays, results: Mapping[str, Shaped], options: NormOptions, shard: Shard
) -> Arrays:
    plain = functools.partial(reference.forward, operands, results, options)
    return launch("norm", operands, results, options, shard.platform, plain)


def _gradient(name: str, like: Shaped) -> Gradient:
    summed = (axis - len(like.shape) for axis, size in enumerate(like.shape) if size == 1)
    return Gradient(name, like.dtype, (*summed,))


def _backward(
    operands: Arrays, results: Mapping[str, Shaped], options: BackwardOptions, shard: Shard
) -> Arrays:
    def run(arrays: Arrays, wanted: Mapping[str, Shaped]) -> Arrays:
        gradients = tuple(_gradient(name, like) for name, like in wanted.items())
        plain = functools.partial(
            reference.backward, arrays, wanted, options._replace(gradients=gradients)
        )
        return launch("norm_backward", arrays, wanted, options.forward, shard.platform, plain)

    # The kernels write a row of x's gradient for each row of the cotangent. Where a batch shares x
    # that would be a copy for each member, so the members are summed first.
    rank = operands["inv_std"].ndim
    every = jnp.broadcast_shapes(*(array.shape[:rank] for array in operands.values()))
    shared = {
        name: like
        for name, like in results.items()
        if name in ("d_x", "d_residual") and like.shape[:rank] != every
    }
    rows = jnp.broadcast_shapes(*(operands[n].shape[:rank] for n in _OF_ROWS if n in operands))
    if shared and all(like.shape[:rank] == rows for like in shared.values()):
        others = {name: like for name, like in results.items() if name not in shared}
        summed = reference.summed_cotangents(operands, rows, options.forward)
        return run(summed, shared) | (run(operands, others) if others else {})

    # Members whose rows differ, by a residual for example, have their gradients summed afterwards.
    wide = options.forward.wide
    each = {n: jax.ShapeDtypeStruct((*every, like.shape[-1]), wide) for n, like in shared.items()}
    found = run(operands, {**results, **each})
    return {n: sum_to(found[n], like.shape).astype(like.dtype) for n, like in results.items()}


forward = Operation("norm", _forward_signature, reference.forward, _forward)
backward = Operation("norm_backward", _backward_signature, reference.backward, _backward)


def _saves(
    operands: Arrays, _: Collection[str], options: NormOptions, __: Collection[str]
) -> tuple[str, ...]:
    statistics = ("mean", "inv_std") if options.center else ("inv_std",)
    return ("total" if "residual" in operands else "x", "weight", "seed", *statistics)


def _pullback(
    saved: Arrays, cotangents: Arrays, wanted: Mapping[str, Shaped], options: NormOptions
) -> Arrays:
    if cotangents.keys() == {"total"} and "seed" not in saved:
        return dict.fromkeys(ADDENDS, cotangents["total"])
    if "y" not in cotangents:
        saved = {name: array for name, array in saved.items() if name != "weight"}
        wanted = {name: like for name, like in wanted.items() if name in ADDENDS}

    def gradient(name: str) -> Gradient:
        return _gradient(f"d_{name}", wanted[name])

    # Without dropout x and residual have one gradient, written twice only if their types differ.
    source = {name: name for name in wanted}
    are_alike = {"x", "residual"} <= wanted.keys() and "seed" not in saved
    if are_alike and gradient("x")[1:] == gradient("residual")[1:]:
        source["residual"] = "x"
    gradients = tuple(map(gradient, dict.fromkeys(source.values())))
    if not gradients:
        return {}
    operands = {"total" if name == "x" else name: array for name, array in saved.items()}
    operands |= {f"d_{name}": cotangent for name, cotangent in cotangents.items()}
    values = backward(operands, (g.name for g in gradients), BackwardOptions(options, gradients))
    return {name: values[f"d_{source[name]}"] for name in wanted}


derivatives.define(forward, saves=_saves, pushforward=reference.pushforward, pullback=_pullback)
