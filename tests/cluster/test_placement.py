import dataclasses

import pytest

import nbtoolkit as nbt
from nbtoolkit.cluster import local
from nbtoolkit.cluster.jobs import JobSpec
from nbtoolkit.cluster.worker import agreed_plan
from nbtoolkit.events import ignore
from nbtoolkit.hardware import named_machine
from tests import tiny

LUMI = named_machine("lumi-mi250x")


def test_each_rank_takes_its_own_card_whatever_is_free():
    busy = dataclasses.replace(LUMI.devices[0], free_bytes=2**30)
    machine = dataclasses.replace(LUMI, devices=(busy, *LUMI.devices[1:]))
    assert [local.device_of(machine, "auto", rank, 8) for rank in range(8)] == [f"cuda:{i}" for i in range(8)]
    assert local.backend_for("cuda:3") == "cpu:gloo,cuda:nccl"
    assert local.backend_for(local.device_of(machine, "cpu", 5, 8)) == "gloo"


def test_a_rank_with_a_mask_of_its_own_takes_the_card_within_it():
    masked = dataclasses.replace(LUMI, devices=LUMI.devices[:1], env={"ROCR_VISIBLE_DEVICES": "5"})
    assert local.device_of(masked, "auto", 5, 8) == "cuda:0"
    with pytest.raises(nbt.ToolkitError, match=r"offers 1: cuda:0\. ROCR_VISIBLE_DEVICES is '5'"):
        local.require_devices(masked, "auto", 2)


def test_an_integrated_gpu_gets_no_rank():
    machine = named_machine("rx7900xt-igpu")
    assert local.devices_for(machine, "auto") == [gpu.id for gpu in machine.devices if not gpu.integrated]


class BesideAnother:
    world_size, is_main = 2, True

    def __init__(self, *answers):
        self._answers = list(answers)

    def gather(self, value):
        return [value, self._answers.pop(0)]


def test_ranks_on_unlike_cards_share_one_sharding_dtype_and_quantization(tiny_model):
    spec = JobSpec(nbt.Recipe(tiny_model()), nbt.load_data(tiny.colour_rows(), progress=None), None, 2, True, False)
    machine = named_machine("openshift-a100")
    alike = agreed_plan(spec, machine, "cuda:0", 1, BesideAnother("cuda", False, "bf16", "none"), ignore)
    assert (alike.dtype, alike.quantization, alike.recipe.sharding) == ("bf16", "none", False)
    unlike = agreed_plan(spec, machine, "cuda:0", 1, BesideAnother("cuda", True, "fp16", "nf4"), ignore)
    assert (unlike.dtype, unlike.recipe.quantization, unlike.sharding) == ("fp16", "nf4", True)
    with pytest.raises(nbt.ToolkitError, match="would train on cpu and cuda"):
        agreed_plan(spec, machine, "cuda:0", 1, BesideAnother("cpu"), ignore)
