"""The norms' forward and backward primitives."""

import functools
from collections.abc import Collection, Mapping

import jax.numpy as jnp
import numpy as np

from jax_ops._src.core import derivatives
from jax_ops._src.core.backward import BackwardOptions, Gradient
from jax_ops._src.core.operation import Operation
from jax_ops._src.core.partitioning import Shard
from jax_ops._src.core.signature import Arrays, Result, Shaped, Signature
from jax_ops._src.norm import reference
from jax_ops._src.norm.launch import PARAMETERS, STATISTICS, launch
from jax_ops._src.norm.reference import ADDENDS, NormOptions

_ROW = ("width",)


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


def _backward(
    operands: Arrays, results: Mapping[str, Shaped], options: BackwardOptions, shard: Shard
) -> Arrays:
    plain = functools.partial(reference.backward, operands, results, options)
    return launch("norm_backward", operands, results, options.forward, shard.platform, plain)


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

    every = jnp.broadcast_shapes(
        *(a.shape[: saved["inv_std"].ndim] for a in (saved | cotangents).values())
    )

    def gradient(name: str) -> Gradient:
        *leading, _ = wanted[name].shape
        if name in PARAMETERS:
            shared = (axis - len(leading) - 1 for axis, size in enumerate(leading) if size == 1)
            return Gradient(f"d_{name}", wanted[name].dtype, (*shared,))
        # Where a batch shares the array, its members' gradients are rounded only after their sum.
        return Gradient(
            f"d_{name}", wanted[name].dtype if (*leading,) == every else options.wide, ()
        )

    # Without dropout x and residual have one gradient, written twice only in two dtypes.
    source = {name: name for name in wanted}
    are_alike = {"x", "residual"} <= wanted.keys() and "seed" not in saved
    if are_alike and gradient("x").dtype == gradient("residual").dtype:
        source["residual"] = "x"
    gradients = tuple(map(gradient, dict.fromkeys(source.values())))
    if not gradients:
        return {}
    operands = {"total" if name == "x" else name: array for name, array in saved.items()}
    operands |= {f"d_{name}": cotangent for name, cotangent in cotangents.items()}
    values = backward(operands, (g.name for g in gradients), BackwardOptions(options, gradients))
    return {name: values[f"d_{source[name]}"] for name in wanted}


derivatives.define(forward, saves=_saves, pushforward=reference.pushforward, pullback=_pullback)
