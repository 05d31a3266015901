"""Running micro-batches side by side on a CPU, each lane on cores of its own.

Cores that share one small operation wait for one another, and all of them wait while Python runs.
"""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import TypeVar

import torch
from torch import Tensor

_Lane = TypeVar("_Lane")
_Result = TypeVar("_Result")


class _CalledOff(Exception):
    """Another lane failed, or the user interrupted."""


@functools.cache
def _thread(number: int) -> ThreadPoolExecutor:
    """A lane keeps its thread. A new one might get a new heap from glibc, beside the one that the last step filled."""
    return ThreadPoolExecutor(1, f"nbtoolkit-lane-{number}")


def side_by_side(work: Callable[[_Lane], _Result], lanes: Sequence[_Lane]) -> list[_Result]:
    """`work` for each lane, the first in this thread. However this ends, no lane is still running."""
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
        try:
            # Every layer saves tensors and gets them back, so a lane notices soon in both passes.
            with torch.autograd.graph.saved_tensors_hooks(unless_over, unless_over):
                return work(lane)
        except BaseException:
            is_over.set()
            raise

    others: list[Future[_Result]] = []
    try:
        others.extend(_thread(number).submit(run, lanes[number]) for number in range(1, len(lanes)))
        with contextlib.suppress(_CalledOff):
            return [run(lanes[0]), *(future.result() for future in others)]
        raise next(error for error in map(Future.exception, others) if error and not isinstance(error, _CalledOff))
    finally:
        is_over.set()
        wait(others)
        torch.set_num_threads(threads)  # It also sets what new threads start with.
