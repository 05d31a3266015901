"""Running micro-batches side by side on a CPU, each lane on cores of its own.

Cores that share one small operation wait for one another, and all of them wait while Python runs.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from typing import TypeVar

import torch
from torch import Tensor

_Lane = TypeVar("_Lane")
_Result = TypeVar("_Result")


class _CalledOff(Exception):
    """Another lane failed, or the user interrupted."""


def side_by_side(work: Callable[[_Lane], _Result], lanes: Sequence[_Lane]) -> list[_Result]:
    """`work` for each lane. However this ends, no lane is still running."""
    if len(lanes) < 2:
        return list(map(work, lanes))
    threads, is_over = torch.get_num_threads(), threading.Event()

    def unless_over(tensor: Tensor) -> Tensor:
        if is_over.is_set():
            raise _CalledOff
        return tensor.detach()

    def run(lane: _Lane) -> _Result:
        torch.get_num_threads()  # A thread's first such call takes the process's number, over any set before it.
        torch.set_num_threads(threads // len(lanes))
        # Every layer saves tensors and gets them back, so a lane notices soon in both passes.
        with torch.autograd.graph.saved_tensors_hooks(unless_over, unless_over):
            return work(lane)

    try:
        with ThreadPoolExecutor(len(lanes), "nbtoolkit-lane") as pool:
            try:
                futures = [pool.submit(run, lane) for lane in lanes]
                for future in wait(futures, return_when=FIRST_EXCEPTION).done:
                    future.result()
                return [future.result() for future in futures]
            finally:
                is_over.set()
    finally:
        torch.set_num_threads(threads)  # It also sets what new threads start with.
