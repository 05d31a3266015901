"""Each test reads the verdict as a user does, follows it, and plans again."""

import ast
import dataclasses
import re

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

import nbtoolkit as nbt
from nbtoolkit.common.units import GIB
from tests import tiny
from tests.planning.shapes import llama

describe = nbt.Machine.describe
MACHINES = {
    **{name: nbt.Machine.load(name) for name in ("openshift-a100", "colab-t4", "rx6800", "macbook", "binder")},
    "two T4": describe("T4", 2, "30GiB"),
    "two 4090": describe("RTX 4090", 2, "32GiB"),
    "four A100": describe("A100-40GB", 4, "64GiB"),
}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return {size: llama(tmp_path_factory.mktemp(size), size) for size in ("8B", "70B")}


def remedies(plan):
    return plan.verdict.partition("What would fit: ")[2].removesuffix(".").split("; or ")


def followed(plan, remedy, less=0):
    """The plan after a remedy. With `less`, its number is missed by so many steps."""
    machine = plan.machine
    fields = {name: ast.literal_eval(value) for name, value in re.findall(r"(\w+)=('\w+'|\w+)", remedy)}
    if "max_length" in fields:
        fields["max_length"] += 16 * less
    if ram := re.match(r"(\d+) GiB of RAM", remedy):
        total = (int(ram[1]) - less) * GIB
        free = min(int(0.85 * total), machine.cpu.free_bytes + total - machine.cpu.total_bytes)
        machine = dataclasses.replace(machine, cpu=dataclasses.replace(machine.cpu, total_bytes=total, free_bytes=free))
    if more := re.match(r"(\d+) GiB more on", remedy):
        size = (int(more[1]) - less) * GIB
        gpus = [
            dataclasses.replace(gpu, total_bytes=gpu.total_bytes + size, free_bytes=gpu.free_bytes + size)
            for gpu in machine.devices
        ]
        machine = dataclasses.replace(machine, devices=tuple(gpus))
    ranks = {"processes": fields.pop("processes", plan.processes), "nodes": fields.pop("nodes", 1)}
    return nbt.plan(plan.recipe.replace(**fields), plan.blueprint.data, machine=machine, progress=None, **ranks)


def assert_helps(plan):
    """Every remedy fits, and none with a number asks for more than it must."""
    *planned, last = remedies(plan)
    assert last == "a smaller model"
    for remedy in planned:
        assert followed(plan, remedy).fits, remedy
        if re.search("max_length|GiB", remedy):
            assert not followed(plan, remedy, less=1).fits, remedy
    return planned


@settings(max_examples=15)
@given(
    st.sampled_from(["70B", "8B"]),
    st.sampled_from(sorted(MACHINES)),
    st.booleans(),
    st.sampled_from([65536, 1024]),
    st.sampled_from([{}, {"quantization": "none"}, {"offload": False}, {"sharding": False}, {"lora_rank": 128}]),
    st.sampled_from(["sft", "dpo"]),
)
@example("70B", "two 4090", True, 1024, {"sharding": True}, "sft")
@example("70B", "four A100", True, 1024, {"quantization": "none"}, "sft")
def test_every_remedy_fits_and_goes_no_further_than_it_must(models, size, name, launched, length, fields, method):
    machine = MACHINES[name]
    processes = max(1, len(machine.devices)) if launched else 1
    recipe = nbt.Recipe(models[size], max_length=length, method=method, **fields)
    plan = nbt.plan(recipe, machine=machine, processes=processes)
    assert plan.fits == plan.verdict.startswith("Fits")
    assert plan.fits or assert_helps(plan)


def test_a_pod_with_too_little_ram_to_offload_is_told_so(models):
    plan = nbt.plan(models["70B"], machine="openshift-a100")
    (ram,) = [remedy for remedy in assert_helps(plan) if "RAM for the pod" in remedy]
    assert 32 < int(ram.split()[0]) <= 64 and followed(plan, ram).offload


def test_the_longest_length_is_found_for_the_rows_at_hand(tiny_model):
    rows = [tiny.chat("Is coal black?", "black " * count) for count in (900, 3, 5, 8)]
    recipe = nbt.Recipe(tiny_model(max_position_embeddings=8192), offload=False, quantization="none")
    data = nbt.load_data(rows, progress=None)
    least = nbt.plan(recipe, data, machine="T4").memory.least_bytes
    plan = nbt.plan(recipe.replace(memory_limit=least - 2**20), data, machine="T4")
    assert not plan.fits and any(remedy.startswith("max_length") for remedy in assert_helps(plan))


def test_idle_cards_are_named_with_a_launch_that_fits(models):
    machine = MACHINES["four A100"]
    verdict = nbt.plan(models["8B"], machine=machine).verdict
    assert "It uses 1 of the 4 GPUs: `launch` with processes=4 trains" in verdict
    assert "processes=4 (the layers are sharded and in nf4)" in nbt.plan(models["70B"], machine=machine).verdict
    assert "launch" not in nbt.plan(nbt.Recipe(models["8B"], device="cuda:1"), machine=machine).verdict
    pinned = nbt.plan(nbt.Recipe(models["70B"], device="cuda:1", offload=False, quantization="nf4"), machine=machine)
    assert "device='auto' and `launch` with processes=2 (the layers are sharded)" in assert_helps(pinned)


def test_a_full_disk_is_named_beside_the_memory():
    machine = dataclasses.replace(MACHINES["binder"], free_disk_bytes=GIB)
    verdict = nbt.fit_table(models="Qwen/Qwen2.5-7B-Instruct", machines=[machine])[0, 0].verdict
    assert "GiB of RAM" in verdict and "The disk is too small as well" in verdict
