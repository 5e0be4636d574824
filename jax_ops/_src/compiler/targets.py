"""Finds the compiler for a platform's devices, and the facts about them that a plan needs."""

import functools
import warnings
from collections.abc import Callable
from dataclasses import dataclass

from jax_ops._src.compiler import cache
from jax_ops._src.compiler.hiprtc import Hiprtc
from jax_ops._src.compiler.interface import Binary, Chip, CompileError, Compiler, Missing
from jax_ops._src.compiler.nvrtc import Nvrtc
from jax_ops._src.core import native


@dataclass(frozen=True)
class Target:
    compiler: Compiler
    chip: Chip

    def compiled(self, source: str, line: str) -> Binary:
        """`line` is where the user wrote the formula."""
        try:
            return _compiled(self.compiler, source)
        except CompileError as log:
            raise CompileError(
                f"jax_ops could not compile its kernel for the formula at {line}. That is a fault "
                f"in jax_ops; please report it, with the compiler's log:\n{log}"
            ) from None


_compiled = functools.lru_cache(maxsize=256)(cache.compiled)


def _chips(platform: str) -> list[str]:
    """When lowering ahead of time with no device, the first that the build names."""
    return native.architectures(platform) or native.extension.gpu_architectures[:1]


def _multiprocessors(platform: str) -> int:
    return min((getattr(d, "core_count", 0) for d in native.devices(platform)), default=0) or 132


def _nvidia(platform: str, is_portable: bool) -> Target:
    chips = ["sm_90a" if chip == "sm_90" else chip for chip in _chips(platform)]
    has_warpgroups = chips == ["sm_90a"] and not is_portable
    shared_kib = 227 if has_warpgroups else 99  # Every chip from sm_80 on has the second.
    return Target(Nvrtc(chips), Chip(_multiprocessors(platform), shared_kib << 10, has_warpgroups))


def _amd(platform: str, _: bool) -> Target:
    return Target(Hiprtc(_chips(platform)), Chip(_multiprocessors(platform), 64 << 10))


FINDERS: dict[str, Callable[[str, bool], Target]] = {"cuda": _nvidia, "hip": _amd}
"""For each vendor that has a run-time compiler. The tests add the emulator's."""


def target(platform: str) -> Target | None:
    """Warns, once, if there is no compiler."""
    return _target(platform, native.extension.uses_portable_gpu_paths())


@functools.cache
def _target(platform: str, is_portable: bool) -> Target | None:
    try:
        if native.extension.gpu_vendor not in FINDERS:
            raise Missing("it has run-time compilers only for NVIDIA and AMD")
        return FINDERS[native.extension.gpu_vendor](platform, is_portable)
    except Missing as reason:
        warnings.warn(
            f"jax_ops is running formulas over pairs as plain JAX, in chunks: {reason}",
            stacklevel=2,
        )
        return None
