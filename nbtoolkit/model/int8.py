"""Keeping autocast away from int8 layers.

Where bitsandbytes has no integer kernel (a CPU without AVX-512, a Mac), it sums the integer products in fp32. Autocast
would make that fp16, which overflows, or bf16, which rounds.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor

from nbtoolkit.step.modules import no_autocast, swapped


@contextlib.contextmanager
def exact_int8_sums(module: Any) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for layer in module.modules():
            if type(layer).__name__ == "Linear8bitLt":
                stack.enter_context(swapped(layer, "forward", functools.partial(_plainly, layer.forward)))
        yield


def _plainly(forward: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    with no_autocast(x.device):
        return forward(x)
