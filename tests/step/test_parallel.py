"""A rank whose peer has died or hangs, where NCCL would wait for ever."""

import os
import signal
import threading
import time
import types

import pytest
import torch
from torch import distributed

from nbtoolkit.common.stopping import Stop
from nbtoolkit.step import parallel
from tests.devices import GPUS
from tests.training import children


def beside_a_silent_peer(rank):
    children.join_group(rank, 2)
    stop, total, parallel.SIGNALLED_SECONDS = Stop(), torch.ones(1), 0.2
    group = parallel.Parallel(stop)
    group.add_up([total])
    if rank:
        time.sleep(120)
    with stop.on_signals(), pytest.raises(parallel.PeerLost, match="does not answer"):
        threading.Timer(0.5, os.kill, [os.getpid(), signal.SIGTERM]).start()
        group.add_up([total.clone()])
    return total.item()


def test_a_signal_ends_the_wait_for_a_silent_peer():
    (survivor, results), (peer, _) = (children.start(beside_a_silent_peer, rank) for rank in (0, 1))
    try:
        assert results.poll(90) and results.recv() == 2
    finally:
        survivor.kill(), peer.kill()


@pytest.mark.parametrize("device", GPUS)
def test_a_transfer_between_cards_that_never_ends_is_given_up(device, monkeypatch):
    calls = []

    def all_reduce(tensor, async_op):
        calls.append(tensor.device.type)
        return types.SimpleNamespace(is_completed=lambda: tensor.is_cpu, wait=lambda: None)

    monkeypatch.setattr(distributed, "all_reduce", all_reduce)
    monkeypatch.setattr(distributed, "get_backend", lambda: "cpu:gloo,cuda:nccl")
    monkeypatch.setattr(distributed.distributed_c10d, "_abort_process_group", lambda: None)
    monkeypatch.setattr(parallel, "TRANSFER_SECONDS", 0.05)
    group = parallel.Parallel()
    group.world_size = 2
    with pytest.raises(parallel.PeerLost):
        group.add_up([torch.ones(3, device=device)])
    assert calls == ["cpu", torch.device(device).type]
