"""`Parallel`: this process among those of a data-parallel run. With one process, nothing is sent anywhere."""

from __future__ import annotations

import contextlib
import math
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor, distributed

from nbtoolkit.common.errors import ToolkitError
from nbtoolkit.common.stopping import Stop
from nbtoolkit.data import Examples
from nbtoolkit.events import Event, Listener, Note, ignore
from nbtoolkit.step.scoring import row_losses
from nbtoolkit.step.stepper import Stepper

# Once every rank has arrived, a collective between GPUs has only the transfer left to do.
TRANSFER_SECONDS = 300.0
# torchrun signals the survivors of a dead rank, and kills them 30 s later. They need the rest of that time to save.
SIGNALLED_SECONDS = 15.0
_POLL_SECONDS = 0.0005
# gloo has no error class for a closed connection, so its message has to tell.
_SIGNS_OF_A_LOST_PEER = ("by peer", "Broken pipe", "remote process exited")

T = TypeVar("T")


class PeerLost(ToolkitError):
    """Another rank has gone. Its own error is the one that tells why."""


class Parallel:
    """This process's share of the work, sums over the ranks, and who saves. Every rank must make the same calls."""

    def __init__(self, stop: Stop | None = None, progress: Listener = ignore) -> None:
        """`stop` is the request that ends `map` and long waits. `progress` gets the notes of the work in `map`."""
        self._stop = stop or Stop()
        self._progress = progress
        is_distributed = distributed.is_available() and distributed.is_initialized()
        self.rank = distributed.get_rank() if is_distributed else 0
        self.world_size = distributed.get_world_size() if is_distributed else 1
        self.device: torch.device | None = None
        """Where `add_up` sums. If it is None, that is where the first tensor is."""
        self.serve_others: Callable[[], None] = lambda: None
        """Called before each exchange. With sharded layers, the ranks that still compute need this one's shares."""

    @property
    def is_main(self) -> bool:
        """Whether this is rank 0. Only that one touches the run folder, so the others need no shared disk."""
        return self.rank == 0

    def share(self, indices: Sequence[int], lengths: Sequence[int] | np.ndarray) -> list[int]:
        """This rank's part of `indices`. Each goes to the rank with the fewest tokens so far, and to no other."""
        if self.world_size == 1:
            return list(indices)
        tokens_of_rank = [0] * self.world_size
        own = []
        for index in sorted(indices, key=lambda index: -lengths[index]):
            lightest = tokens_of_rank.index(min(tokens_of_rank))
            tokens_of_rank[lightest] += int(lengths[index])
            if lightest == self.rank:
                own.append(index)
        return own

    def add_up(self, tensors: Sequence[Tensor]) -> None:
        """Sum fp32 tensors over the ranks, in place and in one all-reduce."""
        if self.world_size == 1:
            return
        self.serve_others()
        flat = torch.cat([tensor.flatten() for tensor in tensors]).to(self.device)
        with noticing_lost_peers():
            self._run_collective(distributed.all_reduce, flat)
        sums = flat.split([tensor.numel() for tensor in tensors])
        for tensor, total in zip(tensors, sums, strict=True):
            tensor.copy_(total.view_as(tensor))

    def broadcast(self, value: T, tensors: Iterable[Tensor] = ()) -> T:
        """Return rank 0's `value`, and overwrite the `tensors` with rank 0's."""
        if self.world_size == 1:
            return value
        self.serve_others()
        box = [value]
        with noticing_lost_peers():
            distributed.broadcast_object_list(box)
            for tensor in tensors:
                self._run_collective(distributed.broadcast, tensor.detach(), 0)
        return box[0]

    def gather(self, value: T) -> list[T]:
        """Every rank's value, in the order of the ranks."""
        values = [value] * self.world_size
        if self.world_size > 1:
            self.serve_others()
            with noticing_lost_peers():
                distributed.all_gather_object(values, value)
        return values

    def highest(self, number: int) -> int:
        """The highest of all ranks' numbers. It is exchanged between the hosts, so no card waits for it."""
        box = torch.tensor([number])
        self._run_collective(distributed.all_reduce, box, distributed.ReduceOp.MAX)
        return int(box)

    def map(
        self, work: Callable[[list[int], Listener], list[T]], indices: Sequence[int], lengths: np.ndarray
    ) -> list[T]:
        """Divide `indices` between the ranks, and give every rank the result for each index.

        `work` gets this rank's share, and a listener that raises KeyboardInterrupt when it is time to stop.
        If one rank stops or meets a ToolkitError, all of them raise it.
        """
        own = self.share(indices, lengths)
        outcome: dict[int, T] | BaseException
        try:
            with self._stop.interruptible():
                self._stop.check()
                outcome = dict(zip(own, work(own, self._listen), strict=True))
        except (KeyboardInterrupt, ToolkitError) as error:
            if self.world_size == 1:
                raise
            outcome = error
        self.add_up([torch.zeros(1)])  # This wait notices a signal or a dead peer, which the next one would not.
        results: dict[int, T] = {}
        for of_rank in self.gather(outcome):
            if isinstance(of_rank, BaseException):
                raise outcome if isinstance(outcome, BaseException) else of_rank
            results |= of_rank
        return [results[index] for index in indices]

    def _listen(self, event: Event) -> None:
        if isinstance(event, Note):
            self._progress(event)
        self._stop.check()

    def _run_collective(self, operation: Callable[..., Any], tensor: Tensor, *arguments: object) -> None:
        """Run an operation of torch.distributed so that a signal or a dead peer ends the wait.

        NCCL may never notice a dead peer, and the next read from the GPU would then block, deaf to signals.
        So the ranks first meet over gloo, which sees a closed connection at once, and each wait is a loop in Python.
        """
        if not tensor.is_cpu and "gloo" in distributed.get_backend():
            self._run_collective(distributed.all_reduce, torch.zeros(1))
        self.wait_for(operation(tensor, *arguments, async_op=True), tensor)

    def wait_for(self, work: distributed.Work, tensor: Tensor) -> None:
        """Wait for a collective on `tensor`. If that is on a card, the ranks must just have met over gloo."""
        have_met = not tensor.is_cpu and "gloo" in distributed.get_backend()
        deadline = time.monotonic() + TRANSFER_SECONDS if have_met else math.inf
        while not work.is_completed():
            if self._stop.signalled:
                deadline = min(deadline, time.monotonic() + SIGNALLED_SECONDS)
            if time.monotonic() > deadline:
                if tensor.is_cuda:  # Or the unfinished kernel would hold up this process's exit.
                    distributed.distributed_c10d._abort_process_group()
                raise PeerLost("Another process of this job does not answer, so this one stops.")
            time.sleep(_POLL_SECONDS)
        work.wait()


def mean_loss(stepper: Stepper, examples: Examples, indices: list[int], parallel: Parallel) -> float:
    """The loss per trained token of these examples, without a gradient. The ranks divide the work."""

    def losses_of(own: list[int], listener: Listener) -> list[float]:
        return row_losses(stepper, examples, own, listener).tolist()

    losses = parallel.map(losses_of, indices, examples.lengths)
    return sum(losses) / int(examples.trained_counts[indices].sum())


@contextlib.contextmanager
def noticing_lost_peers() -> Iterator[None]:
    """Turn gloo's error for a closed connection into PeerLost."""
    try:
        yield
    except RuntimeError as error:
        if not any(sign in str(error) for sign in _SIGNS_OF_A_LOST_PEER):
            raise
        raise PeerLost("Another process of this job has ended, so this one stops.") from error
