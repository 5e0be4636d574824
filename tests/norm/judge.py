"""The norms and their gradients in NumPy's float64, and a check of one call against them."""

from dataclasses import dataclass, field

import jax
import numpy as np

import jax_ops
from tests.support import F32, F64, TOLERANCE, assert_near, normal, run_with, wide

BOTH = ["norm", "norm_backward"]


def draw(*shapes, dtype=F32, mean=0.0):
    rng = np.random.default_rng(0)
    return [normal(rng, shape, dtype, mean) for shape in shapes]


def exact_norm(total, axes, center, d_y=None, weight=1.0):
    """The normalized values, and the total's gradient."""
    centered = total - total.mean(axes, keepdims=True) if center else total
    inv_std = (np.square(centered).mean(axes, keepdims=True) + 1e-6) ** -0.5
    z = centered * inv_std
    g = (z if d_y is None else d_y) * weight
    return z, inv_std * (
        g - center * g.mean(axes, keepdims=True) - z * (g * z).mean(axes, keepdims=True)
    )


@dataclass
class Call:
    center: bool
    arrays: dict
    options: dict = field(default_factory=dict)

    def run(self, arrays):
        name = "add_" * ("residual" in arrays) + ("layer_norm" if self.center else "rms_norm")
        *outputs, stats = getattr(jax_ops, name)(**arrays, **self.options, return_stats=True)
        return dict(zip(("y", "total"), outputs, strict=False)), stats

    def with_gradients(self, arrays, cotangents):
        outputs, pullback, stats = jax.vjp(self.run, arrays, has_aux=True)
        return outputs, stats, pullback(cotangents)[0]


def random_call(center, shape, dtype, *, seed=0, options=None, **others):
    """`others` gives the dtype of each array besides x."""
    rng = np.random.default_rng(seed)
    arrays = {"x": normal(rng, shape, dtype, mean=0.5)}
    for name, other in others.items():
        arrays[name] = normal(rng, shape if name == "residual" else shape[-1:], other)
    return Call(center, arrays, options or {})


def check(call, tolerance=None):
    """Judges the values row by row, and the gradients whole."""
    arrays, x = call.arrays, call.arrays["x"]
    rng = np.random.default_rng(1)
    types = jax.eval_shape(call.run, arrays)[0]
    cotangents = {name: normal(rng, x.shape, like.dtype) for name, like in types.items()}
    outputs, stats, gradients = run_with(BOTH, call.with_gradients, arrays, cotangents)
    total = wide(outputs.get("total", x))
    accumulator = F64 if outputs.get("total", x).dtype == F64 else F32
    finest = tolerance or TOLERANCE[accumulator]

    def judge(actual, exact, terms=None, factor=1, axis=-1):
        allowed = factor * max(TOLERANCE[actual.dtype], finest)
        assert_near(actual, exact, allowed, axis=axis, scale=terms)

    def get(name, default=0.0):
        return wide(arrays[name]) if name in arrays else default

    if "total" in outputs:
        addends = get("x"), get("x_bias"), get("residual")
        judge(outputs["total"], sum(addends), sum(map(np.abs, addends)))
    mean = total.mean(-1, keepdims=True) * call.center
    variance = np.square(total - mean).mean(-1, keepdims=True)
    inv_std = (variance + call.options.get("epsilon", 1e-6)) ** -0.5
    z = (total - mean) * inv_std
    weight = get("weight") + call.options.get("weight_offset", 0) if "weight" in arrays else 1.0

    # In the narrowest rows terms cancel, so errors are measured against the terms.
    cancels = x.shape[-1] < 8
    z_terms = (np.abs(total) + np.abs(mean)) * inv_std if cancels else np.abs(z)
    assert outputs["y"].dtype == call.options.get("dtype", x.dtype)
    assert stats.inv_std.dtype == accumulator
    y_terms = z_terms * np.abs(weight) + np.abs(get("bias")) if cancels else None
    judge(outputs["y"], z * weight + get("bias"), y_terms)
    judge(stats.inv_std, inv_std)
    if call.center:
        judge(stats.mean, mean, np.abs(total).mean(-1, keepdims=True))
    else:
        assert stats.mean is None

    d_y = wide(cotangents["y"])
    g, d_total = d_y * weight, wide(cotangents.get("total", 0.0))
    projection = call.center * g.mean(-1, keepdims=True) + z * (g * z).mean(-1, keepdims=True)
    d_x = (g - projection) * inv_std + d_total
    d_x_terms = np.abs(g) * inv_std * np.maximum(z_terms, 1) + np.abs(d_total)
    exact = {"weight": (d_y * z, d_y * z_terms), "bias": (d_y, d_y)}
    for name, array in arrays.items():
        each, terms = exact.get(name, (d_x, d_x_terms))
        padded = (1,) * (x.ndim - array.ndim) + array.shape
        axes = tuple(axis for axis, size in enumerate(padded) if size == 1)
        terms = np.abs(terms).sum(axes) if cancels else None
        assert gradients[name].dtype == array.dtype
        judge(gradients[name], each.sum(axes).reshape(array.shape), terms, factor=2, axis=None)
    return outputs
