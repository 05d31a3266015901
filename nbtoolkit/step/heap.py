"""Setting glibc's allocator for work on a CPU, for speed or for memory.

By default it hands a micro-batch's activations back to the system after each backward pass, and the next forward pass
pays a page fault for every page of them. Keeping them is faster. With checkpointing, though, small long-lived blocks
pin the freed ones, and the heap grows as if nothing were checkpointed; there, while quantizing and in an export, each
tensor gets a mapping of its own.
"""

from __future__ import annotations

import contextlib
import ctypes
import platform
from collections.abc import Iterator

from nbtoolkit.units import MIB

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
LARGEST_FROM_HEAP = 32 * MIB


@contextlib.contextmanager
def tuned_heap(*, frugal: bool) -> Iterator[None]:
    if platform.libc_ver()[0] != "glibc":
        yield
        return
    libc = ctypes.CDLL(None)
    libc.mallopt(_M_MMAP_THRESHOLD, MIB // 8 if frugal else LARGEST_FROM_HEAP)
    libc.mallopt(_M_TRIM_THRESHOLD, MIB if frugal else 2**31 - 1)
    try:
        yield
    finally:
        # The settings cannot be read back. These are the ones that glibc reaches by itself once large blocks are freed.
        libc.mallopt(_M_MMAP_THRESHOLD, LARGEST_FROM_HEAP)
        libc.mallopt(_M_TRIM_THRESHOLD, 2 * LARGEST_FROM_HEAP)
        libc.malloc_trim(0)
