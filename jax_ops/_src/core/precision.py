"""What a `precision` argument asks of a product."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_ops._src.core.checks import DType

_Preset = jax.lax.DotAlgorithmPreset
_ROUNDED_TO = {_Preset.BF16_BF16_F32: "bfloat16", _Preset.F16_F16_F32: "float16"}
_NOT_EXACT = (
    jax.lax.Precision.DEFAULT,
    jax.lax.Precision.HIGH,
    _Preset.DEFAULT,
    _Preset.TF32_TF32_F32,
)


def multiplied_as(dtype: DType, precision: Any) -> tuple[DType, bool]:
    """What operands of `dtype` are rounded to, and whether they are float32 with no TF32."""
    rounded_to, exact = _read_precision(precision)
    dtype = jnp.dtype(rounded_to) if rounded_to and dtype == np.float32 else dtype
    return dtype, exact and dtype == np.float32


def is_exact(precision: Any) -> bool:
    """Whether float32 operands must keep more than TF32's bits."""
    rounded_to, exact = _read_precision(precision)
    return exact and not rounded_to


def _read_precision(precision: Any) -> tuple[str | None, bool]:
    """What float32 operands are first rounded to, if anything, and whether TF32 is ruled out."""
    chosen = jax.config.jax_default_matmul_precision if precision is None else precision
    if isinstance(chosen, tuple | list) and len(chosen) == 2:
        return None, any(_read_precision(each)[1] for each in chosen)
    if isinstance(chosen, jax.lax.DotAlgorithm):
        name = jnp.dtype(chosen.lhs_precision_type).name
        is_rounded = name in _ROUNDED_TO.values() and chosen.num_primitive_operations == 1
        return name if is_rounded else None, True
    if not isinstance(chosen, _Preset):
        try:
            is_preset = isinstance(chosen, str) and chosen in _Preset.__members__
            chosen = _Preset.__members__[chosen] if is_preset else jax.lax.Precision(chosen)
        except (TypeError, ValueError):
            raise ValueError(
                f"precision is {precision!r}; pass None, 'default', 'high', 'highest', "
                "a jax.lax.Precision or a jax.lax.DotAlgorithmPreset"
            ) from None
    return _ROUNDED_TO.get(chosen), chosen not in _NOT_EXACT
