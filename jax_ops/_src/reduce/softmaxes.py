"""The primitives of `softmax` and `log_softmax`, and their definitions in plain JAX."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jax_ops._src.core import derivatives, layout, native, reductions, rows
from jax_ops._src.core.checks import DType, accumulator
from jax_ops._src.core.numerics import nan_where
from jax_ops._src.core.operation import Operation
from jax_ops._src.core.partitioning import Shard
from jax_ops._src.core.signature import Arrays, Result, Shaped, Signature
from jax_ops._src.reduce.kernel import Reduction

_ROW = ("width",)
_STATISTICS = ("level", "log_sum")


class SoftmaxOptions(NamedTuple):
    is_log: bool
    trailing: int
    """How many of the leading axes follow the row in memory."""
    dtype: DType


def _masked(values: jax.Array, operands: Arrays, other: float) -> jax.Array:
    return jnp.where(operands["where"], values, other) if "where" in operands else values


def _logits(operands: Arrays) -> jax.Array:
    return _masked(operands["x"].astype(accumulator(operands["x"].dtype)), operands, -jnp.inf)


def _normalized(
    operands: Arrays, level: jax.Array, total: jax.Array, options: SoftmaxOptions
) -> Arrays:
    # An infinite element spoils its whole row, and by a product, so the row's gradient too.
    total = total * nan_where(jnp.isinf(total), jnp.ones_like(total))
    shifted, sums = _logits(operands) - level[..., None], _masked(total[..., None], operands, 1)
    y = shifted - jnp.log(sums) if options.is_log else jnp.exp(shifted) / sums
    y = _masked(y, operands, -jnp.inf if options.is_log else 0)
    if "where" in operands:  # A row with nothing left must not spoil a gradient.
        total = jnp.where(operands["where"].any(-1), total, 1)
    return {"y": y.astype(options.dtype), "level": level, "log_sum": jnp.log(total)}


def _plain(operands: Arrays, _: Iterable[str], options: SoftmaxOptions) -> Arrays:
    logits = _logits(operands)
    level = jax.lax.stop_gradient(reductions.reduce(logits, "level", -1, None))
    return _normalized(operands, level, jnp.exp(logits - level[..., None]).sum(-1), options)


def _probabilities(saved: Arrays, options: SoftmaxOptions) -> jax.Array:
    """A softmax saves its result as `x`. A log-softmax's would be too coarse to exponentiate."""
    if not options.is_log:
        return saved["x"].astype(accumulator(options.dtype))
    level, log_sum = (saved[name][..., None] for name in _STATISTICS)
    return jnp.exp((_logits(saved) - level) - log_sum)


def _plain_backward(operands: Arrays, _: Iterable[str], options: SoftmaxOptions) -> Arrays:
    softmax = _probabilities(operands, options)
    d_y = _masked(operands["d_y"].astype(softmax.dtype), operands, 0)
    d_y = d_y if options.is_log else d_y * softmax
    return {"d_x": _masked(d_y - softmax * d_y.sum(-1)[..., None], operands, 0)}


def _call(
    target: str,
    operands: Arrays,
    results: Mapping[str, Shaped],
    options: SoftmaxOptions,
    shard: Shard,
) -> Arrays:
    *leading, width = operands["x"].shape
    folding = rows.fold(
        {n: a.shape[: len(leading)] for n, a in {**operands, **results}.items()}, ()
    )
    workspace = native.extension.softmax_workspace_bytes(
        folding.groups * folding.rows, width, accumulator(options.dtype).itemsize
    )
    values = native.call(
        target,
        {name: folding.fold(operand) for name, operand in operands.items()},
        {n: folding.fold_type(a) for n, a in results.items()},
        workspace_bytes=native.runs_gpu_kernels(shard.platform) * workspace,
        row_axis=np.int64(folding.row_axis),
        is_log=options.is_log,
    )
    return {name: values[name].reshape(like.shape) for name, like in results.items()}


def _is_down_columns(like: Shaped, options: SoftmaxOptions) -> bool:
    return any(size > 1 for size in like.shape[-1 - options.trailing : -1])


def _launch(
    operands: Arrays, results: Mapping[str, Shaped], options: SoftmaxOptions, shard: Shard
) -> Arrays:
    if not _is_down_columns(operands["x"], options):
        if whole := layout.with_whole_rows(operands, operands["x"].shape[-1]):
            return _call("softmax", whole, results, options, shard)
        found = _plain(operands, results, options)
        return {name: found[name] for name in results}
    # The reduction's kernel reads the columns as they lie, and XLA's pass over them does too.
    stored = {name: layout.as_in_memory(a, options.trailing) for name, a in operands.items()}
    axis = operands["x"].ndim - 1 - options.trailing
    fields = Reduction(stored, range(axis, axis + 1), shard.platform).fields(
        ("level", "exponentials")
    )
    parts = {name: jnp.moveaxis(field, axis, -2) for name, field in fields.items()}
    level, total = (reductions.finish(parts, name) for name in fields)
    found = _normalized(operands, level, total, options)
    return {name: found[name] for name in results}


def _launch_backward(
    operands: Arrays, results: Mapping[str, Shaped], options: SoftmaxOptions, shard: Shard
) -> Arrays:
    along_row = {name: array for name, array in operands.items() if name not in _STATISTICS}
    whole = layout.with_whole_rows(along_row, operands["x"].shape[-1])
    if whole is None or _is_down_columns(results["d_x"], options):
        return {"d_x": _plain_backward(operands, (), options)["d_x"].astype(options.dtype)}
    return _call("softmax_backward", operands | whole, results, options, shard)


def _signature(options: SoftmaxOptions) -> Signature:
    statistics = dict.fromkeys(_STATISTICS, Result((), accumulator(options.dtype)))
    return Signature(
        dict.fromkeys(("x", "where"), _ROW),
        {"y": Result(_ROW, options.dtype), **statistics},
        whole=frozenset(_ROW),
    )


def _backward_signature(options: SoftmaxOptions) -> Signature:
    operands = dict.fromkeys(("x", "where", "d_y"), _ROW) | dict.fromkeys(_STATISTICS, ())
    return Signature(operands, {"d_x": Result(_ROW, options.dtype)}, whole=frozenset(_ROW))


forward = Operation("softmax", _signature, _plain, _launch)
backward = Operation("softmax_backward", _backward_signature, _plain_backward, _launch_backward)


def _as_operands(saved: Arrays) -> Arrays:
    return {"x" if name == "y" else name: array for name, array in saved.items()}


def _saves(_: Arrays, __: Any, options: SoftmaxOptions, ___: Any) -> tuple[str, ...]:
    return ("x", "where", *_STATISTICS) if options.is_log else ("y", "where")


def _pushforward(saved: Arrays, tangents: Arrays, _: Any, options: SoftmaxOptions) -> Arrays:
    softmax = _probabilities(_as_operands(saved), options)
    d_x = _masked(tangents["x"].astype(softmax.dtype), saved, 0)
    mean = (softmax * d_x).sum(-1)
    change = d_x - mean[..., None]
    d_y = _masked(change if options.is_log else softmax * change, saved, 0)
    return {"y": d_y, "level": jnp.zeros_like(mean), "log_sum": mean}


def _pullback(
    saved: Arrays, cotangents: Arrays, wanted: Mapping[str, Shaped], options: SoftmaxOptions
) -> Arrays:
    operands, terms = _as_operands(saved), []
    if "y" in cotangents and cotangents["y"].shape != wanted["x"].shape:
        # A batch of masks shares x. XLA can sum its gradient without a copy for each.
        wide = options._replace(dtype=accumulator(options.dtype))
        terms.append(backward.plain(operands | {"d_y": cotangents["y"]}, ["d_x"], wide)["d_x"])
    elif "y" in cotangents:
        terms.append(backward(operands | {"d_y": cotangents["y"]}, ["d_x"], options)["d_x"])
    if "log_sum" in cotangents:  # Only in higher derivatives.
        terms.append(
            (_probabilities(operands, options) * cotangents["log_sum"][..., None]).astype(
                options.dtype
            )
        )
    return {"x": sum(terms[1:], terms[0])} if terms else {}


derivatives.define(forward, saves=_saves, pushforward=_pushforward, pullback=_pullback)
