"""What the run-time compilers have in common."""

from collections.abc import Hashable
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Protocol

from jax_ops._src.core.native import extension

HEADERS = Path(extension.__file__).with_name("_jax_ops_include")


class Missing(Exception):
    """There is no compiler. The message says what to install."""


class CompileError(RuntimeError):
    """The message holds the compiler's log."""


class Binary(NamedTuple):
    code: bytes
    spilled_bytes: int
    """Of each thread's registers."""


class Compiler(Hashable, Protocol):
    @property
    def identity(self) -> str:
        """Its version and its options, which name the chip."""

    def compile(self, source: str) -> Binary: ...


@dataclass(frozen=True)
class Chip:
    multiprocessors: int
    shared_bytes: int
    """That one block may have."""
    has_warpgroups: bool = False
