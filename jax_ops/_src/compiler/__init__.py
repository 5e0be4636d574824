"""Compiles kernels at run time, for the GPU that a call is lowered for."""

from jax_ops._src.compiler.interface import HEADERS, Binary, Chip, CompileError, Missing
from jax_ops._src.compiler.targets import FINDERS, Target, target

__all__ = ["FINDERS", "HEADERS", "Binary", "Chip", "CompileError", "Missing", "Target", "target"]
