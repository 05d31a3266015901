"""Keeping the libraries to their own code.

Unasked, bitsandbytes and some of transformers' models download compiled kernels from the Hub and run them, and they
carry on without if that fails.
"""

from __future__ import annotations

import contextlib
import contextvars
import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any

_kernels_are_refused = contextvars.ContextVar("kernels_are_refused", default=False)


@contextlib.contextmanager
def without_hub_kernels() -> Iterator[None]:
    """Outside this block, and in other threads, `kernels` works as always."""
    _guard_kernels()
    token = _kernels_are_refused.set(True)
    try:
        yield
    finally:
        _kernels_are_refused.reset(token)


@functools.cache
def _guard_kernels() -> None:
    try:
        import kernels
    except Exception:  # Then no library can use it either.
        return
    real: Callable[..., Any] = kernels.get_kernel

    @functools.wraps(real)
    def get_kernel(*args: Any, **kwargs: Any) -> Any:
        if _kernels_are_refused.get():  # Callers take this class to mean that there is no build for the system.
            raise FileNotFoundError("nbtoolkit runs no kernels from the Hub")
        return real(*args, **kwargs)

    kernels.get_kernel = get_kernel
    if getattr(integration := sys.modules.get("transformers.integrations.hub_kernels"), "get_kernel_hub", None) is real:
        vars(integration)["get_kernel_hub"] = get_kernel
