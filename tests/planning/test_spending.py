"""What a plan does with the memory that is left once the run fits."""

import dataclasses

import pytest

import nbtoolkit as nbt
from nbtoolkit.step.options import Spare
from tests.planning.shapes import mistral_7b


@pytest.fixture(scope="module")
def plan_7b(tmp_path_factory):
    folder = mistral_7b(tmp_path_factory.mktemp("mistral"))
    return lambda machine="openshift-a100", **fields: nbt.plan(nbt.Recipe(folder, **fields), machine=machine)


def test_the_more_memory_the_fewer_layers_have_a_checkpoint(plan_7b):
    plans = [plan_7b(memory_limit=f"{size}GiB", max_length=4096) for size in (18, 21, 24, 28)]
    plain = [plan.blueprint.spare.plain_layers for plan in plans]
    assert all(plan.fits and plan.gradient_checkpointing and plan.quantization == "none" for plan in plans)
    assert plain == sorted(set(plain)) and plain[-1] < 32
    assert f"Only {32 - plain[-1]} of the 32 layers need it" in plans[-1].reasons["gradient_checkpointing"]
    assert plans[-1].memory.activation_bytes > 2 * plans[0].memory.activation_bytes


def test_checkpointing_that_was_asked_for_covers_every_layer(plan_7b):
    assert plan_7b(gradient_checkpointing=True).blueprint.spare == Spare()
    quantized = plan_7b(gradient_checkpointing=True, quantization="nf4")
    assert quantized.blueprint.spare == Spare(unpacked_weights=True, unpacked_scales=True)


def test_a_gpu_with_room_keeps_the_mlps_activations_and_says_so(plan_7b):
    plan = plan_7b(max_length=256)
    assert plan.blueprint.spare == Spare(whole_mlp=True) and "MLP's activations" in plan.reasons["fast"]


@pytest.mark.parametrize(("features", "prepacks"), [(("avx2",), False), (("avx2", "avx512f"), True)])
def test_a_cpu_with_room_runs_lanes_and_prepacks_only_with_avx512(plan_7b, features, prepacks):
    machine = nbt.Machine.load("binder")
    cpu = dataclasses.replace(machine.cpu, cores=16, total_bytes=2**40, free_bytes=2**40, features=features)
    plan = plan_7b(dataclasses.replace(machine, cpu=cpu), max_length=512)
    assert plan.blueprint.spare == Spare(lanes=4, prepacked_weights=prepacks)
    assert ("processor's layout" in plan.reasons["fast"]) == prepacks


@pytest.mark.parametrize("fields", [{"fast": False}, {"memory_limit": "4GiB"}, {"memory_limit": "1GiB"}])
def test_the_stock_step_and_runs_that_barely_fit_spend_nothing(plan_7b, fields):
    assert plan_7b(**fields).blueprint.spare == Spare()
