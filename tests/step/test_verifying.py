"""The check before training, with faults planted in the fast step."""

import dataclasses

import numpy as np
import pytest
import torch
from transformers import LlamaForCausalLM

import nbtoolkit as nbt
from nbtoolkit.model import lora, verification
from nbtoolkit.step import attention, layers, linears, verifying
from nbtoolkit.step.batches import Span
from nbtoolkit.step.stepper import Stepper
from tests.devices import DEVICES, GPUS
from tests.pipeline import Events, assert_stock, colours, loaded, trained, weights_of
from tests.step.stand_ins import install_flash_attn
from tests.tiny import FAMILIES, FAST_FAMILIES, WRAPPERS


@pytest.fixture(autouse=True)
def _nothing_checked_yet(monkeypatch, tmp_path):
    monkeypatch.setattr(
        verification, "_cache_file", lambda model, real=verification._cache_file: tmp_path / real(model).name
    )


def with_spans(monkeypatch, changed):
    real = attention.PackedAttention.__init__

    def init(self, batch, options):
        real(self, dataclasses.replace(batch, spans=changed(batch)), options)

    monkeypatch.setattr(attention.PackedAttention, "__init__", init)


def prefix_unseen(monkeypatch):
    with_spans(monkeypatch, lambda batch: [Span(span.own, 0) for span in batch.spans])


def rows_see_each_other(monkeypatch):
    with_spans(monkeypatch, lambda batch: [Span(np.arange(batch.input_ids.size), 0)])


def unknown_logit_scale(monkeypatch):
    real = LlamaForCausalLM.forward

    def scaled(self, *args, **options):
        output = real(self, *args, **options)
        output.logits = output.logits * 1.5
        return output

    monkeypatch.setattr(LlamaForCausalLM, "forward", scaled)


def raising_kernel(monkeypatch):
    def backward(*args):
        raise RuntimeError("Failed to find C compiler")

    monkeypatch.setattr(layers._Rotate, "backward", backward)


def halved_adapter_gradient(monkeypatch):
    real = linears.FusedLinears.backward

    def backward(*args, **options):
        *others, last = real(*args, **options)
        return [*others, last / 2]

    monkeypatch.setattr(linears.FusedLinears, "backward", backward)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("faults", "dropped", "words"),
    [
        ([prefix_unseen], {"shared_prefix"}, "the shared prefix"),
        ([rows_see_each_other], {"attention", "shared_prefix"}, "packed attention"),
        ([unknown_logit_scale], {"head"}, "the output head"),
        ([raising_kernel], {"fused_layers"}, "C compiler"),
        ([halved_adapter_gradient], {"fused_lora"}, "a gradient is off"),
        ([unknown_logit_scale, raising_kernel], {"head", "fused_layers"}, "and without"),
    ],
)
@pytest.mark.sample(5)
def test_the_guilty_part_is_dropped_and_the_run_is_the_stock_one(
    tiny_model, monkeypatch, device, faults, dropped, words
):
    for plant in faults:
        plant(monkeypatch)
    fields, events = {"device": device, "dtype": "auto", "max_steps": 3}, Events()
    model, run = trained(tiny_model(), progress=events, **fields)
    stock_model, expected = trained(tiny_model(), fast=False, output_dir="stock", **fields)
    assert run.verified == nbt.list_runs()[0].verified == "fell back" and words in events.notes
    options = model.plan.blueprint.options
    assert {part for part in verifying._PARTS if not getattr(options, part)} - {"torch_norm", "liger", "fla"} == dropped
    near = 2 * verification.rounding(model)
    assert run.losses == pytest.approx(expected.losses, rel=near)
    reopened, stock_loss = nbt.load_run(run), nbt.evaluate(stock_model, colours(6)).loss
    assert nbt.evaluate(reopened, colours(6)).loss == pytest.approx(stock_loss, rel=2 * near)
    answers = [nbt.generate(one, ["Hi", "What colour?"], max_new_tokens=1) for one in (reopened, stock_model)]
    assert answers[0] == answers[1]
    assert_stock(model)


@pytest.mark.parametrize("device", DEVICES)
def test_plain_torch_stands_in_for_a_kernel_that_raises(tiny_model, monkeypatch, device):
    monkeypatch.setattr(attention.SdpaAttention, "__call__", lambda *args: 1 / 0)
    events = Events()
    model, run = trained(tiny_model(), device=device, attention="sdpa", max_steps=1, progress=events)
    assert run.verified == "fell back" and "plain torch stands in" in events.notes
    assert model.plan.blueprint.options.attention == "matmul" and model.plan.blueprint.options.shared_prefix


@pytest.mark.parametrize("device", GPUS)
def test_a_gpus_faulty_kernels_give_way_to_the_next_best(tiny_model, monkeypatch, device):
    if not loaded(tiny_model(), device=device, dtype="auto").plan.blueprint.options.torch_norm:
        pytest.skip("this card has no fused norm")
    monkeypatch.setattr(attention.VarlenAttention, "__call__", lambda self, query, *args: query)
    monkeypatch.setattr(layers, "fused_norm", lambda x, *args, **options: x)
    events = Events()
    model, run = trained(tiny_model(), device=device, dtype="auto", max_steps=1, progress=events)
    options = model.plan.blueprint.options
    assert run.verified == "fell back" and "torch's fused norm (" in events.notes
    assert (options.attention, options.torch_norm, options.fused_layers) == ("sdpa", False, True)


def verdict_on(model, **options):
    lora.add_adapter(model)
    with model.computing(training=True) as stepper:
        stepper.module.eval()
        stepper.options = dataclasses.replace(stepper.options, **options)
        return verifying.verify(stepper, range(3, 90), verification.rounding(model))


def test_a_kernel_that_the_stock_model_uses_too_is_not_its_own_judge(tiny_model, monkeypatch):
    real = torch.nn.functional.scaled_dot_product_attention

    def wrongly_scaled(*args, scale, **options):
        return real(*args, scale=2 * scale, **options)

    model = loaded(tiny_model(), attention="sdpa")
    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", wrongly_scaled)
    verdict = verdict_on(model)
    assert verdict.options == dataclasses.replace(model.plan.blueprint.options, attention="matmul", sdpa_up_to=0)
    assert len(verdict.faults) == 1


WINDOWED = [name for name in FAST_FAMILIES if FAMILIES[WRAPPERS.get(name, [name])[0]].get("sliding_window")]


@pytest.mark.parametrize("family", WINDOWED)
def test_a_wide_window_raises_no_false_alarm(tiny_model, family):
    model = loaded(tiny_model(family, sliding_window=100))
    assert verdict_on(model).faults == ()
    assert model.module.config.get_text_config().sliding_window == 100


@pytest.mark.parametrize("family", ["mistral", "gemma3_text"])
def test_a_kernel_that_ignores_a_window_wider_than_the_checks_rows_is_dropped(tiny_model, monkeypatch, family):
    model = loaded(tiny_model(family, sliding_window=100))
    install_flash_attn(monkeypatch, ignores="window")
    assert verdict_on(model, attention="varlen").options.attention == "matmul"


def test_a_pass_is_remembered_and_a_fault_is_checked_again(tiny_model, monkeypatch):
    real, checks = verifying.verify, []
    monkeypatch.setattr(verifying, "verify", lambda *args: checks.append(1) or real(*args))

    def outcome(folder, **fields):
        return trained(folder, max_steps=1, seed=len(outcomes), **fields)[1].verified

    outcomes = []
    with monkeypatch.context() as patch:
        raising_kernel(patch)
        outcomes.append(outcome(tiny_model()))
    for folder, fields in [(tiny_model(), {}), (tiny_model(), {}), (tiny_model("qwen2"), {"verify": False})]:
        monkeypatch.setattr(verification, "_verdicts", {})  # As in a new kernel.
        outcomes.append(outcome(folder, **fields))
    assert outcomes == ["fell back", "passed", "passed", "skipped"] and len(checks) == 2
    assert outcome(tiny_model(), quantization="nf4") == outcome(tiny_model("qwen2")) == "passed" and len(checks) == 4


def test_the_check_changes_nothing_of_the_run(tiny_model):
    (checked, run), (unchecked, expected) = (
        trained(tiny_model(), verify=flag, lora_dropout=0.1, output_dir=str(flag)) for flag in (True, False)
    )
    assert (run.verified, run.losses) == ("passed", expected.losses)
    assert torch.equal(weights_of(checked), weights_of(unchecked))


def test_running_out_of_memory_blames_no_part(tiny_model, monkeypatch):
    real, failures, events = Stepper.log_probs, [torch.OutOfMemoryError("CUDA out of memory.")], Events()

    def log_probs(*args):
        if failures:
            raise failures.pop()
        return real(*args)

    monkeypatch.setattr(Stepper, "log_probs", log_probs)
    assert trained(tiny_model(), progress=events)[1].verified == "skipped" and "memory ran out" in events.notes


def test_a_part_that_saved_memory_is_made_up_for(tiny_model, monkeypatch):
    unknown_logit_scale(monkeypatch)
    model = loaded(tiny_model(vocab_size=50_000), max_steps=1)
    planned = nbt.plan(model.plan.recipe, colours())
    nbt.train(model, colours(), progress=Events())
    assert model.plan.memory.loss_bytes > 5 * planned.memory.loss_bytes and "passed" in model.plan.reasons["fast"]


@pytest.mark.parametrize("dtype", ["fp32", "bf16", "fp16"])
@pytest.mark.parametrize("family", [*FAST_FAMILIES, "bloom", "cohere", "mixtral"])
@pytest.mark.sample(15)
def test_no_family_raises_a_false_alarm(tiny_model, family, dtype):
    model, events = loaded(tiny_model(family), dtype=dtype), Events()
    lora.add_adapter(model)
    assert verification.verify(model, events) == "passed", events.notes


@pytest.mark.hub
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("quantization", ["none", "nf4", "int8"])
@pytest.mark.sample(1)
def test_smollm2_raises_no_false_alarm(device, quantization):
    recipe = nbt.Recipe("HuggingFaceTB/SmolLM2-135M-Instruct", device=device, quantization=quantization, max_length=128)
    model, events = nbt.quantize(nbt.load(recipe, progress=None), progress=None), Events()
    lora.add_adapter(model)
    assert verification.verify(model, events) == "passed", events.notes
    model.unload()
