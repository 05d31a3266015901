"""A CPU's worker threads, and its cache of compiled kernels."""

import os
import subprocess
import sys
import threading
import time

import pytest
import torch

from nbtoolkit.step import stepper
from nbtoolkit.step.cpu import KEPT_KERNELS, side_by_side
from nbtoolkit.step.options import SpeedUps
from tests.pipeline import with_random_adapter
from tests.step.reference import assert_close, ours, random_rows, stock

ROWS = random_rows((41, 23, 37, 22, 30, 14, 39, 33), prefix=2)


@pytest.fixture(autouse=True)
def _four_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(4)
    yield
    assert torch.get_num_threads() == 4
    torch.set_num_threads(before)


@pytest.fixture
def worker_counts(monkeypatch):
    counts = []
    monkeypatch.setattr(
        stepper, "side_by_side", lambda run, workers: counts.append(len(workers)) or side_by_side(run, workers)
    )
    return counts


@pytest.mark.parametrize("quantization", ["none", "nf4"])
@pytest.mark.parametrize("family", ["llama", "gemma3_text", "gpt2"])
@pytest.mark.sample(3)
def test_workers_match_stock_and_repeat_to_the_bit(tiny_model, worker_counts, family, quantization):
    model = with_random_adapter(tiny_model(family), quantization=quantization)
    first, again = (
        ours(model, ROWS, tokens=64, speed_ups=SpeedUps(worker_threads=2, prepacked_weights=True)) for _ in range(2)
    )
    assert worker_counts == [2, 2]
    assert_close(first, stock(model, ROWS))
    assert first[0] == again[0] and torch.equal(first[1], again[1])


def test_rows_that_are_mostly_their_shared_prefix_stay_in_one_worker(tiny_model, worker_counts):
    ours(
        with_random_adapter(tiny_model()),
        random_rows([124] * 4, prefix=100),
        tokens=1000,
        speed_ups=SpeedUps(worker_threads=2),
    )
    assert worker_counts == [1]


def test_each_worker_has_its_share_of_the_threads():
    assert side_by_side(lambda _: torch.get_num_threads(), range(2)) == [2, 2]


def test_a_worker_keeps_its_thread_from_step_to_step():
    first, again = (side_by_side(lambda _: threading.current_thread(), range(3)) for _ in range(2))
    assert first == again and len(set(first)) == 3


@pytest.mark.parametrize("failing", [0, 1, 2])
@pytest.mark.parametrize("error", [KeyboardInterrupt, MemoryError])
def test_a_worker_that_fails_calls_the_others_off(error, failing):
    weight, all_begun, finished, stopped = torch.ones(2, requires_grad=True), threading.Barrier(3), [], []

    def work(worker):
        all_begun.wait(60)
        if worker == failing:
            raise error
        try:
            for _ in range(1000):
                torch.autograd.grad((weight * weight).sum(), weight)
                time.sleep(0.01)
            finished.append(worker)
        finally:
            stopped.append(worker)

    with pytest.raises(error):
        side_by_side(work, range(3))
    assert not finished and len(stopped) == 2


@pytest.mark.skipif(not torch.ops.mkldnn._is_mkldnn_bf16_supported(), reason="oneDNN has no bf16 on this CPU")
def test_onednn_forgets_the_kernels_beyond_the_bound():
    shapes = KEPT_KERNELS + 1
    script = f"""
import torch
from nbtoolkit.step.cpu import bound_kernel_caches
bound_kernel_caches()
for tokens in [*range(32, 32 + {shapes}), 32]:
    torch.ones(tokens, 32).bfloat16() @ torch.ones(32, 32).bfloat16()
"""
    env = {name: value for name, value in os.environ.items() if not name.endswith("CACHE_CAPACITY")}
    env["ONEDNN_VERBOSE"] = "profile_create"
    log = subprocess.run([sys.executable, "-c", script], env=env, capture_output=True, text=True, check=True).stdout
    assert log.count("create:cache_miss,cpu,matmul") == shapes + 1
