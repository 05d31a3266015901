import shutil
import sys
import types
from pathlib import Path

import pytest
import torch

import nbtoolkit as nbt
from nbtoolkit.model import verification
from nbtoolkit.step import linears
from nbtoolkit.step.stepper import Stepper
from tests.pipeline import Events, assert_stock, colours, loaded, trained, weights_of
from tests.training import children

OUT_OF_MEMORY = [
    torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB"),
    RuntimeError("HIP out of memory. Tried to allocate 224.00 MiB"),
    RuntimeError("MPS backend out of memory (MPS allocated: 9.01 GB, other allocations: 384.00 KB)"),
    RuntimeError("XPU out of memory. Tried to allocate 1.00 GiB"),
    RuntimeError("DefaultCPUAllocator: can't allocate memory: you tried to allocate 4000000000 bytes"),
]


@pytest.fixture(autouse=True)
def _faults_reach_training(monkeypatch):
    """The check before training would meet the planted faults first."""
    monkeypatch.setattr(verification, "verify", lambda model, progress: "skipped")


def fail_on(monkeypatch, owner, name, error, calls, *, after=False):
    real, count = getattr(owner, name), [0]

    def faulty(*args, **options):
        count[0] += 1
        result = real(*args, **options) if after or count[0] not in calls else None
        if count[0] in calls:
            raise error
        return result

    monkeypatch.setattr(owner, name, faulty)


@pytest.mark.parametrize(
    ("owner", "name", "calls", "after", "error"),
    [
        (Stepper, "log_probs", {3}, False, OUT_OF_MEMORY[0]),
        (Stepper, "log_probs", {1, 2, 4}, True, OUT_OF_MEMORY[1]),
        (linears.FusedLinears, "backward", {40}, False, OUT_OF_MEMORY[2]),
        (torch.optim.AdamW, "step", {3}, False, OUT_OF_MEMORY[3]),
        (torch.optim.AdamW, "step", {3}, True, OUT_OF_MEMORY[4]),
    ],
    ids=["forward", "thrice", "backward", "optimiser", "after the update"],
)
def test_out_of_memory_leaves_the_curve_of_an_undisturbed_run(
    tiny_model, undisturbed, monkeypatch, owner, name, calls, after, error
):
    fail_on(monkeypatch, owner, name, error, calls, after=after)
    events = Events()
    undisturbed(*trained(tiny_model(), progress=events, save_steps=2), exactly=False)
    assert events.notes.count("Out of memory") == len(calls)


def test_with_nothing_left_to_give_up_the_run_is_saved_and_explained(tiny_model, undisturbed, monkeypatch):
    events = Events()
    with monkeypatch.context() as patch:
        fail_on(patch, Stepper, "log_probs", OUT_OF_MEMORY[0], range(3, 99))
        with pytest.raises(
            nbt.ToolkitError, match=r"nothing left to give up.*checkpoint of step 2 is intact"
        ) as caught:
            trained(tiny_model(), progress=events)
    assert "gradient checkpointing" in events.notes and caught.value.__cause__ is OUT_OF_MEMORY[0]
    undisturbed(*trained(tiny_model()))


def test_checkpointing_that_was_refused_stays_off(tiny_model, monkeypatch):
    fail_on(
        monkeypatch, Stepper, "log_probs", OUT_OF_MEMORY[0], {1, 2}
    )  # The first failure only ends the use of spare memory.
    with pytest.raises(nbt.ToolkitError, match="gradient_checkpointing='auto'"):
        trained(tiny_model(), gradient_checkpointing=False, micro_batch_tokens=1)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces RLIMIT_AS")
def test_a_real_address_space_limit_is_survived(tiny_model):
    folder = tiny_model(hidden_size=8, intermediate_size=8192, num_hidden_layers=4)
    rows = [{"text": f"{number}" + "x" * 120} for number in range(8)]
    fields = {"micro_batch_tokens": 4096, "max_steps": 2, "lora_rank": 2}
    _, (expected, _) = children.run(children.address_space_limited, folder, rows, 0, output_dir="free", **fields)
    _, (losses, notes) = children.run(children.address_space_limited, folder, rows, 200 * 2**20, **fields)
    assert "Out of memory" in notes and losses == pytest.approx(expected, rel=1e-4)


def test_a_known_failure_is_explained_and_kept_as_the_cause(tiny_model, monkeypatch):
    error = RuntimeError("HIP error: invalid device function")
    fail_on(monkeypatch, Stepper, "log_probs", error, {2})
    with pytest.raises(nbt.ToolkitError, match="doctor") as caught:
        trained(tiny_model())
    assert caught.value.__cause__ is error


@pytest.mark.parametrize("dtype", ["fp32", "fp16"])
@pytest.mark.parametrize("part", ["loss", "gradient"])
def test_a_value_that_is_not_finite_stops_the_run_and_keeps_the_good_checkpoints(tiny_model, monkeypatch, part, dtype):
    real = Stepper.log_probs

    def poisoned(self, batch):
        loss = real(self, batch)
        if part == "gradient":
            loss.register_hook(lambda grad: grad * torch.inf)
        return loss * torch.nan if part == "loss" else loss

    good, model = [], loaded(tiny_model(), max_steps=6, save_steps=2, dtype=dtype)

    def listen(event):
        if getattr(event, "step", 0) == 4:
            good.append(weights_of(model))
        if getattr(event, "step", 0) == 5:
            monkeypatch.setattr(Stepper, "log_probs", poisoned)

    with pytest.raises(nbt.ToolkitError, match=rf"{part} of step 6 is not finite.*learning rate.*step 4 is intact"):
        nbt.train(model, colours(), progress=listen)
    (run,) = nbt.list_runs()
    assert run.status == "failed" and len(run.losses) == 5 and len(list(run.directory.glob("checkpoints/*"))) == 2
    assert torch.equal(weights_of(model), good[0])
    assert_stock(model)


@pytest.mark.parametrize("steps", [1, 6])
def test_a_run_that_really_diverges_never_finishes(tiny_model, steps):
    with pytest.raises(nbt.ToolkitError, match=r"not finite.*learning rate \(1e\+30\)"):
        trained(tiny_model(), learning_rate=1e30, max_steps=steps)
    assert nbt.list_runs()[0].status == "failed"


def test_a_model_that_overflows_fp16_is_told_so(tiny_model):
    model = loaded(tiny_model(), dtype="fp16")
    model.module.model.layers[0].post_attention_layernorm.weight.fill_(1000)
    with pytest.raises(nbt.ToolkitError, match=r"step 1 is not finite.*overflows fp16"):
        nbt.train(model, colours())


def test_a_disk_that_fills_up_loses_nothing(tiny_model, undisturbed):
    _, message = children.run(children.disk_fills_up, tiny_model(), max_steps=6, save_steps=1)
    assert "Cannot write" in message and "checkpoints" in message and "step 3 is intact" in message
    assert "still in memory" in message and Path("rescued/adapter_model.safetensors").exists()
    assert not list(Path("runs").rglob(".partial*"))
    events = Events()
    undisturbed(*trained(tiny_model(), progress=events))
    assert events.steps == [4, 5, 6]


def test_the_disk_is_checked_before_the_first_step(tiny_model, monkeypatch):
    events = Events()
    Path("file").touch()
    for unwritable in ("file/runs", "/proc/runs"):
        with pytest.raises(nbt.ToolkitError, match=f"Cannot write .*{unwritable}"):
            trained(tiny_model(), output_dir=unwritable, progress=events)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: types.SimpleNamespace(total=2**40, free=2**20))
    with pytest.raises(nbt.ToolkitError, match="the disk has 1 MiB free"):
        trained(tiny_model(), progress=events)
    assert not events.steps
