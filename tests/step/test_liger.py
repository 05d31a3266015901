"""Liger's real kernels in our step: on a GPU, or on a CPU in Triton's interpreter, which `make test-liger` sets up."""

import dataclasses
import os

import numpy as np
import pytest

import nbtoolkit as nbt
from nbtoolkit.planning import planner
from nbtoolkit.step import trial_child
from nbtoolkit.step.options import SpeedUps
from tests.devices import GPUS
from tests.pipeline import Events, colours, loaded, with_random_adapter
from tests.step.reference import assert_close, errors, ours, random_rows, stock

if os.environ.get("TRITON_INTERPRET"):
    import triton.language as tl
    from liger_kernel.ops import rope, swiglu
    from triton.runtime import interpreter

    def _as_compiled(argument, convert=interpreter._implicit_cvt):
        """The compiler makes an fp32 scalar of a float argument. The interpreter leaves it a Python float."""
        if not isinstance(argument, float):
            return convert(argument)
        return tl.tensor(interpreter.TensorHandle(np.array([argument], np.float32), tl.float32), tl.float32)

    interpreter._implicit_cvt = _as_compiled
    pytestmark = pytest.mark.parametrize("device", ["cpu"])
else:
    rope, swiglu = (pytest.importorskip(f"liger_kernel.ops.{name}") for name in ("rope", "swiglu"))
    pytestmark = pytest.mark.parametrize("device", GPUS)

ROWS = random_rows((24, 17, 20), prefix=5)


def test_the_trial_passes_and_fails_a_wrong_kernel(device, monkeypatch):
    trial_child.liger(device)
    monkeypatch.setattr(rope, "rope_backward", lambda query, key, cos, sin, **_: (query, key))
    with pytest.raises(ArithmeticError):
        trial_child.liger(device)


@pytest.mark.parametrize("family", ["llama", "qwen3", "phi3", "gemma2"])
def test_the_step_matches_stock(tiny_model, device, family):
    model = with_random_adapter(tiny_model(family), device=device)
    expected = stock(model, ROWS)
    for variant in ({}, {"checkpointing": True}, {"speed_ups": SpeedUps(keep_mlp_activations=True)}):
        assert_close(ours(model, ROWS, liger=True, **variant), expected, 1e-4 if device == "cpu" else 5e-3)


def test_fp16_is_as_near_to_fp32_as_stock_is(tiny_model, device):
    exact = stock(with_random_adapter(tiny_model()), ROWS)
    model = with_random_adapter(tiny_model(), device=device, dtype="fp16")
    assert_close(ours(model, ROWS, scale=1024, liger=True), exact, 1.5 * errors(stock(model, ROWS), exact)[1])


@pytest.mark.parametrize(
    ("kernels", "name", "wrong"),
    [
        (rope, "rope_backward", lambda query, key, cos, sin, **_: (query, key)),
        (swiglu, "swiglu_backward", lambda gate, up, grad, *_: (grad * up, grad * gate)),
    ],
)
def test_the_check_before_training_drops_a_wrong_kernel_and_nothing_else(
    tiny_model, device, monkeypatch, kernels, name, wrong
):

    def with_liger(*args, real=planner.choose_options, **options):
        chosen, reason = real(*args, **options)
        return dataclasses.replace(chosen, liger=True), reason

    monkeypatch.setattr(planner, "choose_options", with_liger)
    monkeypatch.setattr(kernels, name, wrong)
    model, events = loaded(tiny_model(), device=device, max_steps=1, batch_size=2), Events()
    assert nbt.train(model, colours(2), progress=events).verified == "fell back"
    options = model.plan.blueprint.options
    assert "Liger" in events.notes and not options.liger and options.fused_layers and options.fused_lora
