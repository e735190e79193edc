"""Compiles the loops over pixels, with numba."""

import contextlib
from collections.abc import Callable
from typing import Any

import numba


def compiled(function: Callable[..., Any], *argument_types: Any) -> Callable[..., Any]:
    """Given its types, the function is compiled at once, so that forked workers inherit it."""
    kernel = numba.njit(nogil=True)(function)
    with contextlib.suppress(RuntimeError):  # numba raises this if no cache folder is writable.
        kernel.enable_caching()  # The cache saves each new process from compiling again.
    if argument_types:
        kernel.compile(argument_types)
        kernel.disable_compile()
    return kernel  # type: ignore[no-any-return]
