"""The norms' forward and backward primitives."""

from collections.abc import Collection, Mapping

import jax
import jax.numpy as jnp
import numpy as np

from jax_ops._src.core import derivatives, native, rows
from jax_ops._src.core.operation import Operation
from jax_ops._src.core.partitioning import Shard
from jax_ops._src.core.signature import Arrays, Result, Shaped, Signature, sum_to
from jax_ops._src.norm import reference
from jax_ops._src.norm.reference import ADDENDS, BackwardOptions, Gradient, NormOptions

_ROW = ("width",)
_PARAMETERS = ("weight", "bias", "x_bias")
_PARAMETER_GRADIENTS = tuple(f"d_{name}" for name in _PARAMETERS)


def _forward_signature(options: NormOptions) -> Signature:
    addends = frozenset(ADDENDS)
    return Signature(
        operands=dict.fromkeys(("x", "residual", *_PARAMETERS), _ROW),
        results={
            "y": Result(_ROW, options.y_dtype),
            "total": Result(_ROW, options.total_dtype, reads=addends),
            "mean": Result((), options.wide, reads=addends),
            "inv_std": Result((), options.wide, reads=addends),
        },
        whole=frozenset(_ROW),
    )


def _backward_signature(options: BackwardOptions) -> Signature:
    return Signature(
        operands=dict.fromkeys(("total", "d_y", "d_total", "weight"), _ROW)
        | dict.fromkeys(("mean", "inv_std", "d_mean", "d_inv_std"), ()),
        results={g.name: Result(_ROW, g.dtype, summed=g.summed) for g in options.gradients},
        whole=frozenset(_ROW),
        ignores_zeros=True,
    )


def _launch(
    target: str,
    operands: Arrays,
    results: Mapping[str, Shaped],
    options: NormOptions,
    shard: Shard,
) -> Arrays:
    *leading, width = operands["x" if "x" in operands else "total"].shape
    shapes = {name: a.shape[: len(leading)] for name, a in {**operands, **results}.items()}
    folding = rows.fold(shapes, _PARAMETERS + _PARAMETER_GRADIENTS)

    # A kernel sums a parameter's gradient over each group's rows. XLA does any further sum.
    summed = [name for name in results if name in _PARAMETER_GRADIENTS]
    partial = jax.ShapeDtypeStruct((*folding.per_group, width), options.wide)
    made = {**results} | {name: partial for name in summed if results[name].shape != partial.shape}
    values = native.call(
        target,
        {name: folding.fold(operand) for name, operand in operands.items()},
        {n: jax.ShapeDtypeStruct(folding.fold_shape(a.shape), a.dtype) for n, a in made.items()},
        workspace_bytes=native.extension.norm_workspace_bytes(
            gpu=native.runs_gpu_kernels(shard.platform),
            groups=folding.groups,
            rows=folding.rows,
            width=width,
            accumulator_bytes=options.wide.itemsize,
            parameter_gradients=len(summed),
        ),
        row_axis=np.int64(folding.row_axis),
        center=options.center,
        epsilon=np.float64(options.epsilon),
        weight_offset=np.float64(options.weight_offset),
        total_dtype=options.total_dtype.name,
    )
    return {
        name: sum_to(values[name].reshape(made[name].shape), like.shape).astype(like.dtype)
        for name, like in results.items()
    }


forward = Operation(
    "norm",
    _forward_signature,
    reference.forward,
    lambda operands, results, options, on: _launch("norm", operands, results, options, on),
)
backward = Operation(
    "norm_backward",
    _backward_signature,
    reference.backward,
    lambda operands, results, options, on: _launch(
        "norm_backward", operands, results, options.norm, on
    ),
)


def _saves(
    operands: Arrays, _: Collection[str], options: NormOptions, __: Collection[str]
) -> tuple[str, ...]:
    statistics = ("mean", "inv_std") if options.center else ("inv_std",)
    return ("total" if "residual" in operands else "x", "weight", *statistics)


def _pullback(
    saved: Arrays, cotangents: Arrays, wanted: Mapping[str, Shaped], options: NormOptions
) -> Arrays:
    if cotangents.keys() == {"total"}:
        return dict.fromkeys(ADDENDS, cotangents["total"])
    if "y" not in cotangents:
        saved = {name: array for name, array in saved.items() if name != "weight"}
        wanted = {name: like for name, like in wanted.items() if name in ADDENDS}

    every = jnp.broadcast_shapes(
        *(a.shape[: saved["inv_std"].ndim] for a in (saved | cotangents).values())
    )

    def gradient(name: str) -> Gradient:
        *leading, _ = wanted[name].shape
        if name in _PARAMETERS:
            shared = (axis - len(leading) - 1 for axis, size in enumerate(leading) if size == 1)
            return Gradient(f"d_{name}", wanted[name].dtype, (*shared,))
        # Where a batch shares the array, its members' gradients are rounded only after their sum.
        return Gradient(
            f"d_{name}", wanted[name].dtype if (*leading,) == every else options.wide, ()
        )

    # x and residual have the same gradient, which is written twice only in two dtypes.
    source = {name: name for name in wanted}
    if {"x", "residual"} <= wanted.keys() and gradient("x").dtype == gradient("residual").dtype:
        source["residual"] = "x"
    gradients = tuple(map(gradient, dict.fromkeys(source.values())))
    if not gradients:
        return {}
    operands = {"total" if name == "x" else name: array for name, array in saved.items()}
    operands |= {f"d_{name}": cotangent for name, cotangent in cotangents.items()}
    values = backward(operands, (g.name for g in gradients), BackwardOptions(options, gradients))
    return {name: values[f"d_{source[name]}"] for name in wanted}


derivatives.define(forward, saves=_saves, pushforward=reference.pushforward, pullback=_pullback)
