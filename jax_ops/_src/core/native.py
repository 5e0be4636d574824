"""The compiled extension: its FFI targets, and which devices it has kernels for."""

import functools
import warnings
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from jax_ops._src.core.signature import Arrays, Shaped

try:
    # A top-level module, so that a checkout in the working directory does not hide it.
    import _jax_ops as extension
except ModuleNotFoundError as error:
    raise ImportError(
        "jax_ops' compiled kernels are not installed in this environment; "
        "run `pip install .` in the jax_ops checkout"
    ) from error

__all__ = [
    "call",
    "extension",
    "has_dtype",
    "has_kernels",
    "has_warpgroups",
    "runs_gpu_kernels",
    "why_no_kernels",
]

for _name, _platform, _handler in extension.targets():
    jax.ffi.register_ffi_target(_name, _handler, platform=_platform)


def call(
    target: str,
    operands: Arrays,
    results: Mapping[str, Shaped],
    *,
    workspace_bytes: int = 0,
    in_place: Mapping[str, str] | None = None,
    **attributes: Any,
) -> Arrays:
    """Calls a handler, which finds its buffers by name. XLA allocates the workspace.

    `in_place` names, for an operand, the result that takes its buffer. XLA copies it if need be.
    """
    types = {name: jax.ShapeDtypeStruct(like.shape, like.dtype) for name, like in results.items()}
    if workspace_bytes:
        types["workspace"] = jax.ShapeDtypeStruct((workspace_bytes,), np.uint8)
    aliases = {[*operands].index(a): [*types].index(b) for a, b in (in_place or {}).items()}
    values = jax.ffi.ffi_call(
        f"jax_ops_{target}", list(types.values()), input_output_aliases=aliases
    )(*operands.values(), operands=" ".join(operands), results=" ".join(types), **attributes)
    return dict(zip(results, values, strict=False))


def runs_gpu_kernels(platform: str) -> bool:
    return bool(platform == extension.gpu_platform)


def has_dtype(platform: str, dtype: np.dtype[Any]) -> bool:
    is_double = dtype in (np.float64, np.complex128)
    return not is_double or extension.gpu_has_float64 or not runs_gpu_kernels(platform)


def has_warpgroups(platform: str) -> bool:
    """Whether Hopper's own kernels will run."""
    is_built = platform == "cuda" and "sm_90a" in extension.gpu_architectures
    return (
        is_built
        and _architectures(platform) == ["sm_90"]
        and not extension.uses_portable_gpu_paths()
    )


@functools.cache
def has_kernels(platform: str) -> bool:
    """Warns, once, about a GPU that this build leaves to plain JAX."""
    if platform == "cpu":
        return True
    if platform not in ("cuda", "rocm", "musa", extension.gpu_platform):
        return False
    if problem := why_no_kernels(platform):
        warnings.warn(f"jax_ops is running plain JAX on this GPU: {problem}", stacklevel=2)
    return problem is None


def why_no_kernels(platform: str) -> str | None:
    """What keeps this build's kernels off a GPU platform, and the remedy."""
    chips = _architectures(platform)
    built = extension.gpu_architectures if runs_gpu_kernels(platform) else []
    if not built or not all(any(_serves(b, chip) for b in built) for chip in chips):
        setting = f"JAX_OPS_GPU_ARCHS={','.join(chips)} " if chips else ""
        return (
            f"it was built for {', '.join(extension.gpu_architectures) or 'the CPU alone'}. "
            f"To rebuild, run `{setting}pip install --force-reinstall --no-deps --no-cache-dir .` "
            "in its checkout"
        )
    if error := extension.gpu_runtime_error():
        return f"{error}. Update the driver, or rebuild with the toolkit that matches it"
    return None


def _architectures(platform: str) -> list[str]:
    """Those of this process's devices; none when lowering ahead of time for another machine."""
    try:
        devices = jax.local_devices(backend=platform)
    except RuntimeError:
        return []
    found = {str(getattr(device, "compute_capability", "")) for device in devices} - {""}
    return sorted(f"sm_{c.replace('.', '')}" if platform == "cuda" else c for c in found)


def _serves(built: str, chip: str) -> bool:
    if chip.startswith("sm_"):  # The build carries PTX, which any newer chip can compile.
        return int(built[3:].rstrip("af")) <= int(chip[3:])
    if chip.startswith("gfx"):
        return built.split(":")[0] == chip.split(":")[0]
    return True
