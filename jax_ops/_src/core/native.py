"""The compiled extension: its FFI targets, and which devices it has kernels for."""

import functools
import hashlib
import sys
import warnings
from collections.abc import Mapping
from pathlib import Path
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
    "architectures",
    "build_identity",
    "call",
    "devices",
    "extension",
    "has_dtype",
    "has_kernels",
    "has_warpgroups",
    "runs_gpu_kernels",
    "why_no_kernels",
]

_REBUILD = "pip install --force-reinstall --no-deps --no-cache-dir"


def _why_refused() -> str | None:
    """XLA takes handlers for at least twelve months after their headers' release, and may then
    refuse them. JAX would find that out as it starts a back end, and then have none. So this asks
    jaxlib at once, which has no public way to."""
    register = getattr(sys.modules.get("jaxlib._jax"), "register_custom_call_target", None)
    name, _, handler = extension.targets()[0]
    try:
        if register:
            register(name, handler, "Host", 1)
    except jax.errors.JaxRuntimeError as error:
        return (
            f"this jaxlib refuses its kernels ({error}). To rebuild them with this jaxlib's "
            "headers, run `pip install scikit-build-core nanobind cmake ninja` and then "
            f"`{_REBUILD} --no-build-isolation .` in its checkout"
        )
    return None


_refusal = _why_refused()
for _name, _platform, _handler in [] if _refusal else extension.targets():
    jax.ffi.register_ffi_target(_name, _handler, platform=_platform)


def build_identity() -> str:
    """All that decides how this installation lowers a call, besides the call itself."""
    is_portable = bool(extension.gpu_platform) and extension.uses_portable_gpu_paths()
    return f"{_source_hash()} {extension.gpu_architectures} {is_portable}"


@functools.cache
def _source_hash() -> str:
    sources = sorted(Path(__file__).parents[1].rglob("*.py"))
    digest = hashlib.sha256(b"".join(path.read_bytes() for path in sources))
    return f"{extension.version} {extension.source_hash} {digest.hexdigest()}"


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
        and architectures(platform) == ["sm_90"]
        and not extension.uses_portable_gpu_paths()
    )


@functools.cache
def has_kernels(platform: str) -> bool:
    """Warns, once, about a platform that this build leaves to plain JAX."""
    if platform not in ("cpu", "cuda", "rocm", "musa", extension.gpu_platform):
        return False
    if problem := why_no_kernels(platform):
        device = "CPU" if platform == "cpu" else "GPU"
        warnings.warn(f"jax_ops is running plain JAX on this {device}: {problem}", stacklevel=2)
    return problem is None


def why_no_kernels(platform: str) -> str | None:
    """What keeps this build's kernels off a platform, and the remedy."""
    if _refusal or platform == "cpu":
        return _refusal
    chips = architectures(platform)
    if too_old := [chip for chip in chips if chip.startswith("sm_") and _number(chip) < 80]:
        return f"its kernels need sm_80 or newer, and this is {too_old[0]}"
    built = extension.gpu_architectures if runs_gpu_kernels(platform) else []
    # Hopper's own kernels need the suffix.
    targets = ",".join("sm_90a" if chip == "sm_90" else chip for chip in chips)
    setting = f"JAX_OPS_GPU_ARCHS={targets} " if chips else ""
    rebuild = f"run `{setting}{_REBUILD} .` in its checkout"
    if not built or not all(any(_serves(b, chip) for b in built) for chip in chips):
        built_for = ", ".join(extension.gpu_architectures) or "the CPU alone"
        return f"it was built for {built_for}. To rebuild, {rebuild}"

    driver, toolkit = extension.gpu_driver_version(), extension.gpu_toolkit_version()
    if not driver or driver >= toolkit:
        return None
    versions = f"it was built with CUDA {_dotted(toolkit)}, but the driver has {_dotted(driver)}"
    if driver // 1000 < toolkit // 1000:
        return f"{versions}. Update the driver, or rebuild with the toolkit that matches it"
    # An older driver of the same major version runs machine code, but cannot compile newer PTX.
    if not all(any(_is_machine_code_for(b, chip) for b in built) for chip in chips):
        return f"{versions}, and cannot compile its PTX. Update the driver, or {rebuild}"
    return None


def devices(platform: str) -> list[Any]:
    """This process's; none when lowering ahead of time for another machine."""
    try:
        return jax.local_devices(backend=platform)
    except RuntimeError:
        return []


def architectures(platform: str) -> list[str]:
    found = {str(getattr(device, "compute_capability", "")) for device in devices(platform)} - {""}
    return sorted(f"sm_{c.replace('.', '')}" if platform == "cuda" else c for c in found)


def _serves(built: str, chip: str) -> bool:
    if chip.startswith("sm_"):  # The build carries PTX, which any newer chip can compile.
        return _number(built) <= _number(chip)
    if chip.startswith("gfx"):
        return built.split(":")[0] == chip.split(":")[0]
    return True


def _is_machine_code_for(built: str, chip: str) -> bool:
    if built.endswith("a"):
        return _number(built) == _number(chip)
    return _number(built) // 10 == _number(chip) // 10 and _serves(built, chip)


def _number(architecture: str) -> int:
    return int(architecture.removeprefix("sm_").rstrip("af"))


def _dotted(version: int) -> str:
    return f"{version // 1000}.{version % 1000 // 10}"
