"""Process-wide memory settings for work on a CPU: glibc's heap, and the cache of compiled 16-bit kernels."""

from __future__ import annotations

import contextlib
import ctypes
import os
import platform
from collections.abc import Iterator

from nbtoolkit.units import MIB

_M_TRIM_THRESHOLD, _M_TOP_PAD, _M_MMAP_THRESHOLD = -1, -2, -3
# Each thread but the first allocates from heaps of this size, and frees an empty one unless the padding is as large.
_THREAD_HEAP = 64 * MIB
LARGEST_FROM_HEAP = 32 * MIB
KEPT_KERNELS = 256
KERNEL_BYTES = int(0.57 * MIB)


@contextlib.contextmanager
def tuned_heap(*, frugal: bool) -> Iterator[None]:
    """By default glibc returns freed activations to the system, and the next forward pass pays a fault for each page.

    Keeping them is faster. With checkpointing, though, small long-lived blocks pin the freed ones, and the heap grows
    as if nothing were checkpointed. So with `frugal` each tensor gets a mapping of its own.
    """
    if platform.libc_ver()[0] != "glibc":
        yield
        return
    libc = ctypes.CDLL(None)
    libc.mallopt(_M_MMAP_THRESHOLD, MIB // 8 if frugal else LARGEST_FROM_HEAP)
    libc.mallopt(_M_TRIM_THRESHOLD, MIB if frugal else 2**31 - 1)
    libc.mallopt(_M_TOP_PAD, MIB // 8 if frugal else _THREAD_HEAP)
    try:
        yield
    finally:
        # The settings cannot be read back. These are the ones that glibc reaches by itself once large blocks are freed.
        libc.mallopt(_M_MMAP_THRESHOLD, LARGEST_FROM_HEAP)
        libc.mallopt(_M_TRIM_THRESHOLD, 2 * LARGEST_FROM_HEAP)
        libc.mallopt(_M_TOP_PAD, MIB // 8)
        libc.malloc_trim(0)


def bound_kernel_caches() -> None:
    """oneDNN compiles a kernel for every 16-bit shape, and it and torch each keep the last 1,024: about 600 MiB.

    Both read their limit once, at the process's first such product.
    """
    for name in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
        os.environ.setdefault(name, str(KEPT_KERNELS))
