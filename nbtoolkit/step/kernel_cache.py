"""Bounding the memory of a CPU's compiled 16-bit products.

oneDNN compiles a kernel for every shape, and it and torch each keep the last 1,024: about 600 MiB. Both read their
limit once, at the process's first such product.
"""

from __future__ import annotations

import os

from nbtoolkit.units import MIB

KEPT_KERNELS = 256
KERNEL_BYTES = int(0.57 * MIB)


def bound_kernel_caches() -> None:
    for name in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
        os.environ.setdefault(name, str(KEPT_KERNELS))
