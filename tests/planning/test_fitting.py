import dataclasses
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

import nbtoolkit as nbt
from nbtoolkit.common.messages import message_of, worded
from nbtoolkit.common.units import GIB
from nbtoolkit.hardware import machine_names
from nbtoolkit.pretrained import hub
from nbtoolkit.pretrained.hub import SUGGESTED
from nbtoolkit.step.options import SpeedUps
from tests.pipeline import colours
from tests.planning.shapes import mistral_7b


@pytest.fixture(scope="module")
def plan_7b(tmp_path_factory):
    folder = mistral_7b(tmp_path_factory.mktemp("mistral"))
    return lambda machine="openshift-a100", **fields: nbt.plan(nbt.Recipe(folder, **fields), machine=machine)


@pytest.mark.parametrize(
    ("machine", "fields", "expected"),
    [
        ("colab-t4", {"max_length": 2048}, ("cuda:0", "fp16", "nf4", False)),
        ("rtx3060", {}, ("cuda:0", "bf16", "nf4", False)),
        ("openshift-a100", {}, ("cuda:0", "bf16", "none", False)),
        ("rx7900xt-igpu", {"max_length": 300}, ("cuda:1", "bf16", "none", False)),
        ("lumi-mi250x", {"device": "cuda:5"}, ("cuda:5", "bf16", "none", False)),
        ("rtx3060", {"memory_limit": "4GiB"}, ("cuda:0", "bf16", "nf4", True)),
        ("rx6800", {"max_length": 4096}, ("cuda:0", "fp16", "none", True)),
    ],
)
def test_a_7b_model_on_each_machine(plan_7b, machine, fields, expected):
    plan = plan_7b(machine, **fields)
    assert plan.fits and (plan.device, plan.dtype, plan.quantization, plan.offload) == expected


@pytest.mark.parametrize("machine", machine_names())
def test_every_auto_is_resolved_with_a_reason(plan_7b, machine):
    plan = plan_7b(machine)
    automatic = [field.name for field in dataclasses.fields(nbt.Recipe) if field.default == "auto"]
    automatic.remove("image_size")
    assert "image_size" not in plan.reasons  # Rows of text have no size to choose.
    assert all(getattr(plan, name) != "auto" and plan.reasons[name].endswith(".") for name in automatic)
    assert json.loads(json.dumps(plan.to_dict()))["memory"]["peak_bytes"] == plan.memory.peak_bytes
    assert plan.verdict in repr(plan) and "Weights" in plan._repr_html_()
    assert bool(plan.warnings) == (plan.device == "cpu" and bool(plan.machine.system_gpus))


def test_less_memory_gives_up_the_cheapest_first(plan_7b):
    plans = [plan_7b("openshift-a100", memory_limit=f"{size}GiB", max_length=2048) for size in (39, 17, 13, 4)]
    assert [(plan.gradient_checkpointing, plan.quantization, plan.offload) for plan in plans] == [
        (False, "none", False),
        (True, "none", False),
        (True, "nf4", False),
        (True, "nf4", True),
    ]
    assert (
        "Fewer tokens" in plans[0].reasons["micro_batch_tokens"]
        and "changes the result" in plans[2].reasons["quantization"]
    )


@given(
    st.integers(1, 40),
    st.sampled_from(["auto", "none", "int8"]),
    st.sampled_from(["auto", True, False]),
    st.sampled_from(["auto", 64, 3000]),
    st.sampled_from(["openshift-a100", "lumi-mi250x"]),
)
def test_explicit_values_are_obeyed_and_a_fit_is_within_the_limit(
    plan_7b, size, quantization, checkpointing, tokens, machine
):
    asked = {"quantization": quantization, "gradient_checkpointing": checkpointing, "micro_batch_tokens": tokens}
    plan = plan_7b(machine, memory_limit=size * GIB, batch_size=5, **asked)
    assert (
        all(getattr(plan, name) == value for name, value in asked.items() if value != "auto") and plan.batch_size == 5
    )
    assert not plan.fits or plan.memory.required_bytes <= size * GIB * len(plan.devices)


def test_layers_are_split_before_they_are_offloaded_unless_a_device_was_picked(plan_7b):
    fields = {"memory_limit": "10GiB", "quantization": "none"}
    plan = plan_7b("lumi-mi250x", **fields)
    assert plan.fits and plan.devices == ("cuda:0", "cuda:1") and not plan.offload and "split" in plan.reasons["device"]
    assert plan_7b("lumi-mi250x", device="cuda:3", **fields).offload


def test_the_split_is_a_device_map_that_accelerate_accepts(plan_7b):
    import torch
    from accelerate.utils import check_device_map
    from transformers import AutoModelForCausalLM

    plan = plan_7b("lumi-mi250x", memory_limit="10GiB", quantization="none")
    with torch.device("meta"):
        check_device_map(AutoModelForCausalLM.from_config(hub.load_config(plan.model)), plan.blueprint.device_map)
    places = [plan.blueprint.device_map[f"model.layers.{number}"] for number in range(32)]
    assert places == sorted(places) and plan.blueprint.device_map["lm_head"] == "cuda:0"


def test_a_misfit_says_by_how_much_and_what_would_fit(plan_7b):
    fields = {"quantization": "nf4", "offload": False, "max_length": 8192, "memory_limit": "7GiB"}
    plan = plan_7b("rtx3060", **fields)
    assert not plan.fits and f"by {plan.memory.shortfall_bytes / GIB:.1f} GiB" in plan.verdict
    assert "offload='auto'" in plan.verdict
    assert "of RAM" in plan_7b("colab-t4", quantization="none", memory_limit="4GiB").verdict


def test_the_download_is_set_against_the_disk():
    machine = dataclasses.replace(nbt.Machine.load("openshift-a100"), free_disk_bytes=5 * GIB)
    for name, size in {"Qwen/Qwen2.5-7B-Instruct": "14.2 GiB", "openai/gpt-oss-20b": "12.8 GiB"}.items():
        plan = nbt.fit_table(models=name, machines=[machine])[0, 0]
        assert not plan.fits and f"the download is {size}" in plan.verdict


def test_the_suggested_shapes_have_their_published_sizes():
    table = nbt.fit_table(machines=["binder", "colab-t4"], max_length=256)
    sizes = [round(table[row, 1].blueprint.anatomy.parameters / 1e9, 2) for row in range(len(SUGGESTED))]
    assert sizes == [0.13, 0.36, 1.72, 3.08, 4.21, 4.62, 7.62, 8.95, 20.91]
    assert table[0, 0].fits and not table[-1, 0].fits and "✕ does not fit" in repr(table)


def test_data_sets_the_length_and_the_steps(tiny_model):
    recipe = nbt.Recipe(tiny_model(num_hidden_layers=1), epochs=2)
    plan = nbt.plan(recipe, colours(20))
    assert plan.steps == 6 and plan.max_length == 19
    assert plan.memory.activation_bytes < nbt.plan(recipe).memory.activation_bytes / 2


@pytest.mark.parametrize(
    ("machine", "fields", "words"),
    [
        ("rx7900xt-igpu", {"device": "cuda:7"}, r"no device 'cuda:7'.*cuda:1"),
        ("rx6800", {"quantization": "nf4"}, r"lacks gfx1030.*Choose from: auto, none"),
        ("colab-t4", {"attention": "flash_attention_2"}, "does not support Tesla T4"),
        ("colab-t4", {"max_length": 9000}, "at most 8192"),
        ("colab-t4", {"lora_targets": ["q_proj", "vproj"]}, "Did you mean 'v_proj'"),
        ("colab-t4", {"lora_targets": ["lm_head"]}, "Choose from: all-linear, q_proj"),
        ("colab-t4", {"offload": True, "gradient_checkpointing": False}, "must be True"),
        ("colab", {}, "colab-t4"),
    ],
)
def test_what_cannot_be_obeyed_is_refused(plan_7b, machine, fields, words):
    with pytest.raises(nbt.ToolkitError, match=words):
        plan_7b(machine, **fields)


class Capitals:
    """A front end that writes each setting in capitals, and offers all but `force`."""

    def offers(self, name):
        return name != "force"

    def spell(self, setting):
        return f"{setting.name.upper()} {setting.value or ''}".strip()


def test_a_plans_sentences_keep_their_settings(plan_7b):
    misfit = plan_7b("rtx3060", quantization="nf4", offload=False, max_length=8192, memory_limit="7GiB")
    assert "OFFLOAD auto; or MEMORY_LIMIT None; or MAX_LENGTH 3" in worded(misfit.verdict, Capitals())
    assert "and LORA_ALPHA 32:" in worded(plan_7b(learning_rate="auto").reasons["learning_rate"], Capitals())
    assert 'Set LEARNING_RATE to "auto"' in worded(plan_7b(learning_rate=0.5).warnings[0], Capitals())


def test_the_refusal_to_load_keeps_the_verdicts_settings(tiny_model):
    with pytest.raises(nbt.ToolkitError) as refusal:
        nbt.load(nbt.Recipe(tiny_model(), memory_limit="1MiB"))
    message = worded(message_of(refusal.value), Capitals())
    assert "MEMORY_LIMIT None" in message and message.endswith("Nothing was downloaded.")


# What a plan does with the memory that is left once the run fits


def test_the_more_memory_the_fewer_layers_have_a_checkpoint(plan_7b):
    plans = [plan_7b(memory_limit=f"{size}GiB", max_length=4096) for size in (18, 21, 24, 28)]
    plain = [plan.blueprint.speed_ups.layers_without_checkpoint for plan in plans]
    assert all(plan.fits and plan.gradient_checkpointing and plan.quantization == "none" for plan in plans)
    assert plain == sorted(set(plain)) and plain[-1] < 32
    assert f"Only {32 - plain[-1]} of the 32 layers need it" in plans[-1].reasons["gradient_checkpointing"]
    assert plans[-1].memory.activation_bytes > 2 * plans[0].memory.activation_bytes


def test_checkpointing_that_was_asked_for_covers_every_layer(plan_7b):
    assert plan_7b(gradient_checkpointing=True).blueprint.speed_ups == SpeedUps()
    quantized = plan_7b(gradient_checkpointing=True, quantization="nf4")
    assert quantized.blueprint.speed_ups == SpeedUps(dequantized_weights=True, dequantized_scales=True)


def test_a_gpu_with_room_keeps_the_mlps_activations_and_says_so(plan_7b):
    plan = plan_7b(max_length=256)
    assert (
        plan.blueprint.speed_ups == SpeedUps(keep_mlp_activations=True) and "MLP's activations" in plan.reasons["fast"]
    )


@pytest.mark.parametrize(("features", "prepacks"), [(("avx2",), False), (("avx2", "avx512f"), True)])
def test_a_cpu_with_room_runs_lanes_and_prepacks_only_with_avx512(plan_7b, features, prepacks):
    machine = nbt.Machine.load("binder")
    cpu = dataclasses.replace(machine.cpu, cores=16, total_bytes=2**40, free_bytes=2**40, features=features)
    plan = plan_7b(dataclasses.replace(machine, cpu=cpu), max_length=512)
    assert plan.blueprint.speed_ups == SpeedUps(worker_threads=4, prepacked_weights=prepacks)
    assert ("processor's layout" in plan.reasons["fast"]) == prepacks


@pytest.mark.parametrize("fields", [{"fast": False}, {"memory_limit": "4GiB"}, {"memory_limit": "1GiB"}])
def test_the_stock_step_and_runs_that_barely_fit_spend_nothing(plan_7b, fields):
    assert plan_7b(**fields).blueprint.speed_ups == SpeedUps()
