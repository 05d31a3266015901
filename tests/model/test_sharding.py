"""Sharded layers in real processes, against the whole model. tests/cluster/test_sharding.py has whole runs."""

import sys
from pathlib import Path

import pytest
import torch
from torch import distributed

import nbtoolkit as nbt
from nbtoolkit.events import ignore
from nbtoolkit.hardware import PeakMeter, bytes_in_use
from nbtoolkit.model import loading, sharding
from nbtoolkit.model.lora import adapter_weights, add_adapter, set_adapter_weights
from nbtoolkit.planning import Occupancy, Ranks, make_plan
from nbtoolkit.step.cpu import tuned_heap
from nbtoolkit.step.options import SpeedUps
from nbtoolkit.step.parallel import Parallel
from tests.model import stored_forms
from tests.pipeline import with_random_adapter
from tests.step.reference import errors, ours, random_rows
from tests.training import children

pytestmark = pytest.mark.slow
ALL_SPEED_UPS = SpeedUps(layers_without_checkpoint=1, dequantized_weights=True, keep_mlp_activations=True)


def on_ranks(task, count, *args):
    """Each rank's result."""
    return children.results([children.start(_in_a_group, task, rank, count, args) for rank in range(count)])


def _in_a_group(task, rank, count, args):
    children.join_group(rank, count)
    result = task(rank, *args)
    distributed.barrier()
    return result


def sharded(folder, **fields):
    recipe = nbt.Recipe(folder, **{"device": "cpu", "dtype": "fp32", "max_length": 256, "sharding": True} | fields)
    parallel = Parallel()
    plan = make_plan(recipe, None, nbt.probe(), Occupancy(), ranks=Ranks(parallel.world_size, are_running=True))
    model = loading.load(plan, ignore, force=True)
    add_adapter(model)
    model.shards.join(parallel)
    return model, parallel


def differences(rank, cases):
    """The ranks take unlike numbers of passes, with and without checkpoints, and write answers of unlike lengths."""
    found = {}
    for name, (folder, fields) in cases.items():
        whole = with_random_adapter(folder, **fields)
        model, parallel = sharded(folder, **fields)
        set_adapter_weights(model.module, adapter_weights(whole.module))
        rows = random_rows()[: 5 - 3 * rank]
        step = {"tokens": 64, "checkpointing": bool(rank), "speed_ups": ALL_SPEED_UPS}
        found[name] = max(errors(ours(model, rows, **step), ours(whole, rows, **step)))
        answers = [nbt.generate(one, "Hi", max_new_tokens=2 + 2 * rank, progress=None) for one in (model, whole)]
        assert answers[0].tokens == answers[1].tokens, name
        parallel.gather(None)
    return found


def assert_like_the_whole_model(cases):
    for found in on_ranks(differences, 2, cases):
        assert found == pytest.approx(dict.fromkeys(cases, 0), abs=1e-5)


def test_every_stored_form_gives_the_gradients_and_answers_of_the_whole_model(tiny_model):
    llama = tiny_model(num_hidden_layers=3)
    packed = stored_forms.bitsandbytes(tiny_model(), "packed", skip=["model.layers.1.mlp.up_proj"])
    cases = {
        f"{quantization}, {fast=}": (llama, {"quantization": quantization, "fast": fast})
        for quantization in ("none", "nf4", "int8")
        for fast in (True, False)
    }
    cases["4-bit files"] = packed, {"quantization": "nf4"}
    cases["4-bit experts"] = tiny_model("qwen3_moe"), {"quantization": "nf4"}
    cases["new tokens"] = llama, {"new_tokens": ["<red>"]}
    assert_like_the_whole_model(cases)


@pytest.mark.further
def test_other_families_give_the_gradients_and_answers_of_the_whole_model(tiny_model):
    families = ("gpt2", "bloom", "gemma4", "gpt_oss", "qwen3_5", "granitemoehybrid", "lfm2", "llama4_text")
    cases = {family: (tiny_model(family), {}) for family in families}
    cases["gpt2 in nf4"] = tiny_model("gpt2"), {"quantization": "nf4"}
    cases["fp8 files"] = stored_forms.fp8(tiny_model(), "fp8"), {}
    cases["bf16"] = tiny_model(), {"dtype": "bf16", "quantization": "nf4"}
    cases["guarded fp16"] = tiny_model("gemma3_text"), {"dtype": "fp16"}
    for quantization in ("none", "nf4"):
        adapted = {"quantization": quantization, "lora_targets": ["q_proj", "experts"]}
        cases[f"adapted experts, {quantization}"] = tiny_model("qwen3_moe"), adapted
    assert_like_the_whole_model(cases)


def growth_at_the_peak(folder, quantization):
    """How far the process's memory rises from loading to the end of steps with and without checkpoints."""
    with tuned_heap(frugal=True), PeakMeter("cpu") as loading_meter:
        before = bytes_in_use("cpu")
        model, parallel = sharded(folder, quantization=quantization, lora_rank=1)
    with tuned_heap(frugal=True), PeakMeter("cpu") as meter, model.computing(training=True) as stepper:
        for stepper.checkpointing in (False, True):
            with stepper.installed():
                (batch,) = stepper.split(random_rows((6,), prefix=2))
                stepper.log_probs(batch).sum().backward()
    parallel.gather(None)
    held = model.weights_bytes
    model.unload()
    return max(loading_meter.peak_bytes, meter.peak_bytes) - before, held


def memory_of_a_rank(rank, small, large):
    found = {}
    for quantization in ("none", "nf4"):
        growth_at_the_peak(small, quantization)  # The first time imports and sets up.
        found[quantization] = growth_at_the_peak(large, quantization)
    return found


@pytest.mark.skipif(sys.platform != "linux", reason="only there does freed memory leave the process at once")
def test_a_rank_never_holds_more_than_its_share_and_a_few_layers(tiny_model):
    large = tiny_model(num_hidden_layers=24, hidden_size=256, intermediate_size=1024)
    whole = Path(large, "model.safetensors").stat().st_size
    for found in on_ranks(memory_of_a_rank, 3, tiny_model(), large):
        peak, held = found["none"]
        assert held == pytest.approx(whole / 3, rel=0.06) and held < peak < 0.8 * whole
        peak, held = found["nf4"]
        assert held < whole / 8 / 2 and peak < 0.4 * whole, "no layer stays dequantized"


def out_of_memory_in_each_gather(rank, folder):
    """Rank 1 fails to allocate for one gather after another, when rank 0 has begun its side of it."""
    model, parallel = sharded(folder)
    rows = random_rows()[:2]
    expected = ours(model, rows)
    begin, countdown, failures = sharding.ShardedLayers._begin_transfer, [], 0

    def failing(layers):
        if countdown and not countdown.pop():
            raise torch.OutOfMemoryError
        return begin(layers)

    sharding.ShardedLayers._begin_transfer = failing
    for successes in range(5):
        countdown[:] = [False] + [True] * successes if rank else []
        try:
            result = ours(model, rows)
        except nbt.ToolkitError:
            failures += 1
            result = ours(model, rows)
        assert max(errors(result, expected)) < 1e-6
        parallel.gather(None)
    return failures


def test_a_rank_that_runs_out_of_memory_in_a_gather_catches_up(tiny_model):
    assert on_ranks(out_of_memory_in_each_gather, 2, tiny_model(num_hidden_layers=3)) == [0, 5]


def test_load_refuses_a_plan_for_several_processes(tiny_model):
    ranks = Ranks(2)
    plan = make_plan(nbt.Recipe(tiny_model(), device="cpu"), None, nbt.probe(), Occupancy(), ranks=ranks)
    with pytest.raises(nbt.ToolkitError, match=r"made for 2 processes.*launch\(plan.recipe, data, processes=2\)"):
        nbt.load(plan, progress=None)
