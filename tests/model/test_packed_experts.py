"""Experts in 4 bits are unpacked for one call at a time. .ci/floors runs this file with the oldest bitsandbytes too."""

import gc
import weakref

import bitsandbytes
import pytest
import torch

from tests.devices import DEVICES
from tests.pipeline import interrupt, with_random_adapter
from tests.step.reference import assert_close, ours, random_rows, stock

ROWS = random_rows((24, 17), prefix=5)


@pytest.fixture(autouse=True)
def _oldest_bitsandbytes_on_a_cpu(monkeypatch):
    """The toolkit uses 0.49 on NVIDIA cards only. Its CPU kernels stand in for theirs."""
    monkeypatch.setattr("nbtoolkit.hardware.quantization._FIRST_PORTABLE_RELEASE", (0, 49))


@pytest.fixture
def unpacked(monkeypatch):
    """A weak reference to each stack of experts that gets unpacked."""
    real, stacks = bitsandbytes.functional.dequantize_4bit, []

    def dequantize(*args, **options):
        weight = real(*args, **options)
        if weight.ndim == 3:
            stacks.append(weakref.ref(weight))
        return weight

    monkeypatch.setattr(bitsandbytes.functional, "dequantize_4bit", dequantize)
    return stacks


def still_in_memory(stacks):
    gc.collect()
    assert stacks
    return sum(stack() is not None for stack in stacks)


def experts_of(model):
    return [module for module in model.module.modules() if hasattr(module, "parametrizations")]


@pytest.mark.parametrize("targets", [["q_proj"], ["q_proj", "experts"]], ids=["attention", "experts"])
@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss"])
def test_a_step_is_right_and_leaves_no_experts_unpacked(tiny_model, unpacked, family, targets):
    model = with_random_adapter(tiny_model(family), quantization="nf4", lora_targets=targets, lora_rank=2)
    expected = stock(model, ROWS)
    for checkpointing in (False, True):
        assert_close(ours(model, ROWS, checkpointing=checkpointing), expected, 1e-3)
        assert still_in_memory(unpacked) == 0


def test_an_interrupt_among_the_experts_leaves_none_unpacked(tiny_model, unpacked):
    model = with_random_adapter(tiny_model("qwen3_moe"), quantization="nf4")
    with experts_of(model)[0].act_fn.register_forward_hook(lambda *args: interrupt()), pytest.raises(KeyboardInterrupt):
        ours(model, ROWS)
    ours(model, ROWS)
    assert still_in_memory(unpacked) == 0


def test_a_loop_over_the_experts_unpacks_each_stack_once(tiny_model, unpacked):
    model = with_random_adapter(tiny_model("qwen3_moe"), quantization="nf4")
    model.module.config._experts_implementation = "eager"
    unpacked.clear()
    with torch.no_grad():
        model.module(torch.arange(3, 40)[None])
    assert len(unpacked) == 2 * len(experts_of(model))


@pytest.mark.parametrize("implementation", ["eager", "grouped_mm"])
@pytest.mark.parametrize(("family", "dtype"), [("qwen3_moe", "fp32"), ("gpt_oss", "fp32"), ("gpt_oss", "fp16")])
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.sample(3)
def test_decoding_unpacks_only_the_chosen_experts(tiny_model, monkeypatch, device, family, dtype, implementation):
    model = with_random_adapter(tiny_model(family), device=device, dtype=dtype, quantization="nf4")
    model.module.config._experts_implementation = implementation
    experts = experts_of(model)[0]
    for bias in experts.parameters(recurse=False):
        bias.data.normal_()
    hidden = torch.randn(2, 64).to(device)
    routing = torch.tensor([[3, 1], [1, 3]], device=device), torch.rand(2, 2).to(device)
    from_all = experts(hidden, *routing)  # With autograd on, all are unpacked.

    real, counts = bitsandbytes.functional.dequantize_4bit, []

    def dequantize(*args):
        counts.append(args[1].shape[0])
        return real(*args)

    monkeypatch.setattr(bitsandbytes.functional, "dequantize_4bit", dequantize)
    with torch.no_grad():
        torch.testing.assert_close(experts(hidden, *routing), from_all)
    assert counts == [2, 2]
