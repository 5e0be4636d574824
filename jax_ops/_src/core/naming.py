"""Puts a public function's name on its operations, for profilers and the HLO."""

import functools
from collections.abc import Callable

import jax


def named[**Arguments, Returned](
    function: Callable[Arguments, Returned],
) -> Callable[Arguments, Returned]:
    scope = f"jax_ops.{function.__qualname__}"

    @functools.wraps(function)
    def within_scope(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Returned:
        with jax.named_scope(scope):
            return function(*args, **kwargs)

    return within_scope
