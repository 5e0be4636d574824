"""Makes a public function's plain-JAX twin, so that the two cannot drift apart."""

import contextvars
import functools
from collections.abc import Callable
from typing import Any

from jax_ops._src.core.operation import Operation

_plain = contextvars.ContextVar("plain", default=False)


def wants_plain() -> bool:
    """Whether the public function that asks was called through its twin."""
    return _plain.get()


def chosen(operation: Operation[Any]) -> Callable[..., Any]:
    """The operation, or its plain definition for a twin."""
    return operation.plain if wants_plain() else operation


def plain_twin[**Arguments, Returned](
    function: Callable[Arguments, Returned],
) -> Callable[Arguments, Returned]:
    @functools.wraps(function)
    def twin(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Returned:
        context = contextvars.copy_context()
        context.run(_plain.set, True)
        return context.run(function, *args, **kwargs)

    twin.__module__ = "jax_ops.reference"
    twin.__doc__ = f"`jax_ops.{function.__name__}` in plain JAX.\n\n{function.__doc__}"
    return twin
