"""Whole runs with sharded layers, against one process's. The ranks are the real workers, forked without torchrun."""

import os
import signal
import socket
import sys
import time
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from torch.testing import assert_close

import nbtoolkit as nbt
from nbtoolkit.cluster import worker
from nbtoolkit.cluster.jobs import JobSpec
from nbtoolkit.model import sharding, verification
from nbtoolkit.training.loop import TrainingLoop
from tests import tiny
from tests.pipeline import Events, with_random_adapter
from tests.training import children

pytestmark = pytest.mark.slow


def ranks(count, recipe, data, eval_data=None, faults=None):
    """Each rank's exit status, or None if it died. `faults` names one for a (rank, step), in its third gather."""
    folder = Path(f"job-{time.time_ns()}")
    folder.mkdir()
    JobSpec(recipe, data, eval_data, count, resume=True, force=False).save(folder)
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        port = listener.getsockname()[1]
    started = [children.start(_rank, folder, rank, count, port, faults or {}) for rank in range(count)]
    return children.results(started)


def _rank(folder, rank, count, port, faults):
    place = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": count, "LOCAL_WORLD_SIZE": count}
    place |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}
    place["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    os.environ.update({name: str(value) for name, value in place.items()})
    step, begin, coming = TrainingLoop.step, sharding.ShardedLayers._begin_transfer, []

    def faulty_step(loop):
        if fault := faults.pop((rank, loop.steps_done + 1), None):
            coming[:] = [fault, None, None]
        step(loop)

    def faulty_begin(layers):
        fault = coming and coming.pop()
        if fault == "oom":
            raise torch.OutOfMemoryError("CUDA out of memory.")
        if fault == "stop":
            (folder / "stop").touch()
            while not layers._parallel._stop.wanted:
                time.sleep(0.02)
        if fault == "kill":
            os.kill(os.getpid(), signal.SIGKILL)
        return begin(layers)

    TrainingLoop.step, sharding.ShardedLayers._begin_transfer = faulty_step, faulty_begin
    if rank:  # Only rank 0 then checks the fast step, as when the other nodes remember that it passed.
        verification.verify = lambda *args: "passed"
    sys.argv = ["worker", str(folder), f"--stop-file={folder / 'stop'}"]
    return worker.main()


def alone(recipe, data, eval_data=None):
    model = nbt.load(recipe, progress=None)
    return nbt.train(model, data, eval_data=eval_data, progress=None)


def assert_same(run, expected):
    assert run.status == "finished"
    assert run.losses == pytest.approx(expected.losses, rel=1e-4, abs=1e-6)
    assert run.eval_losses == pytest.approx(expected.eval_losses, rel=1e-4)
    ours, theirs = (load_file(item.adapter_path / "adapter_model.safetensors") for item in (run, expected))
    assert_close(ours, theirs, atol=2e-4, rtol=0)


def test_a_run_survives_faults_in_gathers_and_goes_on_with_other_numbers_of_ranks(reference):
    job = reference.recipe.replace(sharding=True), reference.data, reference.eval_data

    # The fourth step has one row for three ranks.
    assert ranks(3, *job, {(1, 2): "oom", (2, 5): "kill"}) == [2, 2, None]
    (run,) = nbt.list_runs()
    assert (run.status, len(run.losses), run.record.verified) == ("failed", 4, "passed")
    assert run.adapter_path.exists()

    assert ranks(2, *job, {(0, 6): "stop"}) == [worker.STOPPED] * 2
    (run,) = nbt.list_runs()
    assert run.status == "interrupted" and len(run.losses) in (5, 6)

    events = Events()
    model = nbt.load(job[0], progress=None)
    assert_same(nbt.train(model, reference.data, eval_data=reference.eval_data, progress=events), reference.run)
    assert events.steps[0] > 5
    reopened = nbt.load_run(run.directory, progress=None)
    assert nbt.generate(reopened, "Hi", max_new_tokens=3) == nbt.generate(model, "Hi", max_new_tokens=3)


def test_dpo_in_nf4_from_an_adapter_is_that_of_one_process_and_exports(tiny_model):
    start = nbt.export(with_random_adapter(tiny_model(), quantization="nf4"), "start", format="adapter", progress=None)
    rows = [
        {"prompt": f"Is {thing} red?", "chosen": colour, "rejected": "no"} for thing, colour in tiny.COLOURS.items()
    ]
    data, held_out = nbt.load_data(rows[:5], progress=None), nbt.load_data(rows[5:], progress=None)
    fields = {"method": "dpo", "quantization": "nf4", "start_from": start, "gradient_checkpointing": True}
    recipe = nbt.Recipe(tiny_model(), device="cpu", dtype="fp32", batch_size=4, epochs=2, learning_rate=1e-3, **fields)
    assert ranks(2, recipe.replace(sharding=True), data, held_out) == [0, 0]
    (run,) = nbt.list_runs()
    assert_same(run, alone(recipe.replace(output_dir="alone"), data, held_out))
    assert Path(nbt.export(run, "merged", format="merged", progress=None), "config.json").exists()


@pytest.mark.further
@pytest.mark.parametrize(
    "fields",
    [
        {"replay": 0.3, "max_length": 96, "new_tokens": ["<red>"]},
        {
            "method": "grpo",
            "rewards": ["pattern:[a-m]"],
            "method_options": {"num_generations": 4, "max_completion_length": 4},
        },
    ],
    ids=["replay", "grpo"],
)
def test_runs_that_write_answers_are_those_of_one_process(reference, fields):
    recipe = reference.recipe.replace(max_steps=2, batch_size=3, **fields)
    assert ranks(2, recipe.replace(sharding=True), reference.data) == [0, 0]
    (run,) = nbt.list_runs()
    assert_same(run, alone(recipe.replace(output_dir="alone"), reference.data))


@pytest.mark.further
def test_a_run_that_began_quantized_goes_on_so_where_it_would_now_fit_without(reference):
    recipe = reference.recipe.replace(sharding=True, max_steps=3)
    assert ranks(2, recipe.replace(quantization="nf4"), reference.data, faults={(1, 2): "kill"}) == [2, None]
    assert ranks(2, recipe, reference.data) == [0, 0]
    (run,) = nbt.list_runs()
    assert (run.status, run.record.identity["quantization"]) == ("finished", "nf4")


@pytest.mark.further
def test_launch_shards(reference):
    recipe = reference.recipe.replace(sharding=True)
    run = nbt.launch(recipe, reference.data, eval_data=reference.eval_data, processes=2, progress=None)
    assert run.record.settings["sharding"] is True
    assert_same(run, reference.run)
