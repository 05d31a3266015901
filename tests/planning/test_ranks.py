import dataclasses
import json

import pytest

import nbtoolkit as nbt
from nbtoolkit import cli
from nbtoolkit.common.units import GIB
from nbtoolkit.recipe import fingerprinted
from nbtoolkit.step.options import SpeedUps
from tests.hardware.fakes import with_torch
from tests.planning.shapes import llama

describe = nbt.Machine.describe
OLD_TORCH = with_torch(describe("A100-40GB"), version="2.6.0")


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return llama(tmp_path_factory.mktemp("llama"), "8B")


@pytest.fixture
def plan(model):
    def make(machine="A100-40GB", processes=4, nodes=1, **fields):
        return nbt.plan(nbt.Recipe(model, **fields), machine=machine, processes=processes, nodes=nodes)

    return make


def test_auto_shards_after_a_whole_copy_in_nf4_and_before_offload(plan):
    plans = [plan(processes=2, memory_limit=f"{size}GiB") for size in (39, 12, 7, 4.6)]
    assert [(one.fits, one.quantization, one.sharding, one.offload) for one in plans] == [
        (True, "none", False, False),
        (True, "nf4", False, False),
        (True, "nf4", True, False),
        (True, "nf4", False, True),
    ]
    whole, quantized, sharded, offloaded = (one.reasons["sharding"] for one in plans)
    assert "room for a whole copy." in whole and "quantization='none'" in quantized
    assert "holds 1/2 of the frozen layers, because" in sharded and "even with it" in offloaded
    exact = plan(memory_limit="12GiB", quantization="none")
    assert exact.fits and exact.sharding and exact.devices == ("cuda:0",)


def test_an_explicit_value_is_obeyed(plan):
    assert plan(sharding=True).sharding
    assert plan(sharding=False, memory_limit="12GiB", quantization="none", processes=2).offload
    tight = plan(processes=2, sharding=True, memory_limit="4.6GiB")
    assert tight.sharding and not (tight.fits or tight.offload) and "sharding='auto'" in tight.verdict
    alone = plan(sharding=True, processes=1)
    assert not alone.sharding and "no effect in one process" in alone.warnings[0]
    assert "peft reads" in plan(lora_variant="dora", memory_limit="12GiB", quantization="none").reasons["sharding"]


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"sharding": True, "offload": True}, "sharding=True cannot be used: offload=True keeps"),
        ({"sharding": True, "lora_variant": "dora"}, "lora_variant='dora'. Set sharding to False"),
        ({"sharding": True, "device": "cpu", "machine": OLD_TORCH}, "needs torch 2.7 or later, and this is 2.6.0"),
        ({"machine": "colab-t4"}, "4 processes need a GPU each, but this machine offers 1.*A card's name"),
        ({"device": "cuda:1"}, "a device each"),
        ({"processes": 0}, "processes is 0"),
        ({"nodes": "2"}, "nodes is '2'"),
    ],
)
def test_what_cannot_be_obeyed_is_refused(plan, arguments, words):
    with pytest.raises(nbt.ToolkitError, match=words):
        plan(**arguments)


def test_a_rank_holds_its_share_two_layers_and_all_that_is_outside_them(plan):
    layer, outside = 2 * 218_103_808, 2 * 2 * 128256 * 4096
    for processes, nodes in ((2, 1), (4, 2)):
        memory = plan(processes=processes, nodes=nodes, sharding=True).memory
        expected = (32 / processes / nodes + 2) * layer + outside
        assert memory.weights_bytes == pytest.approx(expected, rel=1e-3)


def test_a_rank_needs_activations_only_for_its_own_rows(plan):
    alone, launched = (plan(processes=count, max_length=256, gradient_checkpointing=True) for count in (1, 4))
    assert launched.memory.activation_bytes < 0.4 * alone.memory.activation_bytes
    assert launched.blueprint.work == alone.blueprint.work


def test_processes_share_the_ram(plan):
    machine = describe("RTX 4090", 4, "32GiB")
    fields = {"offload": True, "quantization": "none"}
    assert plan(machine, 1, **fields).fits
    crowded = plan(machine, 4, **fields)
    assert not crowded.fits and "the 4 processes need" in crowded.verdict
    assert crowded.memory.node_ram_bytes > 4 * 13 * GIB

    on_cpu = plan(describe("T4", ram="96GiB"), 4, device="cpu", quantization="none", max_length=128)
    assert on_cpu.fits and on_cpu.sharding and on_cpu.blueprint.speed_ups.worker_threads == 1
    assert on_cpu.memory.available_bytes == on_cpu.machine.cpu.free_bytes // 4


def test_the_fullest_card_decides(plan):
    machine = describe("A100-40GB", 2)
    busy = dataclasses.replace(machine.devices[1], free_bytes=12 * GIB)
    launched = plan(dataclasses.replace(machine, devices=(machine.devices[0], busy)), 2)
    assert (launched.memory.available_bytes, launched.quantization) == (12 * GIB, "nf4")


def test_sharded_layers_get_large_micro_batches_and_no_copies(plan):
    sharded = plan("T4", 2, quantization="none", batch_size=16)
    assert sharded.sharding and sharded.gradient_checkpointing and sharded.micro_batch_tokens > 1024
    speed_ups = plan(sharding=True, quantization="nf4", gradient_checkpointing=True).blueprint.speed_ups
    assert speed_ups == SpeedUps(dequantized_weights=True)


def test_the_time_falls_with_the_processes_until_the_gathers_take_it(plan):
    fields = {"max_length": 256, "max_steps": 100, "gradient_checkpointing": True, "quantization": "none"}
    alone, together = (plan("L40S", count, **fields).seconds for count in (1, 4))
    assert alone / 4 < together < alone / 2.5
    assert (
        plan("L40S", 8, **fields | {"batch_size": 1}).seconds >= plan("L40S", 1, **fields | {"batch_size": 1}).seconds
    )
    # Each of 100 steps gathers three quarters of 14 GB twice, at PCIe's 8 GB/s.
    assert plan("L40S", 4, sharding=True, **fields).seconds == pytest.approx(100 * 2 * 0.75 * 14 / 8, rel=0.1)
    over_nvlink, over_network = (plan("H100", *ranks, sharding=True, **fields).seconds for ranks in ((4, 1), (2, 2)))
    assert over_network > 4 * over_nvlink


def test_sharding_changes_neither_the_run_nor_a_recipe_that_leaves_it_alone():
    recipe = nbt.Recipe("org/model")
    assert fingerprinted(recipe) == fingerprinted(recipe.replace(sharding=True))
    assert "sharding" not in recipe.save("auto.toml").read_text()
    assert nbt.Recipe.load(recipe.replace(sharding=False).save("off.toml")).sharding is False


def test_the_command_and_the_panel_plan_for_several(model, capsys):
    assert cli.main(["plan", model, "--machine=T4", "--processes=2", "--quantization=none", "--json"]) == 0
    told = json.loads(capsys.readouterr().out)
    assert (told["processes"], told["sharding"], told["fits"]) == (2, True, True)

    panel = nbt.ControlPanel(model=model, machine=describe("T4", 2), quantization="none")
    assert "`launch`" in panel.plan.verdict and not panel.plan.sharding
    panel.view.processes.value = 2
    assert panel.plan.verdict == told["verdict"] and "1/2 of the frozen layers" in panel.view.reasons.value
    assert "RAM for all 2 processes" in panel.view.memory.value
    panel.close()
