"""The pipeline on each device: the CPU in CI, and every GPU under ``pytest -m gpu``."""

import math

import pytest
import torch

import nbtoolkit as nbt
from nbtoolkit import hardware
from nbtoolkit.recipe import DTYPES, QUANTIZATIONS
from nbtoolkit.step.options import FAST_FAMILIES
from nbtoolkit.step.stepper import Stepper
from tests.devices import DEVICES
from tests.pipeline import Events, colours, loaded, trained, with_random_adapter
from tests.step.reference import assert_close, ours, random_rows, stock

pytestmark = pytest.mark.parametrize("device", DEVICES)


def require(support):
    if support.level == "unavailable":
        pytest.skip(support.reason)


@pytest.mark.parametrize("fast", [True, False])
@pytest.mark.parametrize("quantization", QUANTIZATIONS)
@pytest.mark.parametrize("dtype", DTYPES)
def test_every_dtype_and_quantization_generates_and_learns(tiny_model, device, dtype, quantization, fast):
    require(hardware.dtype_support(nbt.probe(), device, dtype))
    require(hardware.quantization_support(nbt.probe(), device, quantization))
    fields = {"device": device, "dtype": dtype, "quantization": quantization, "fast": fast, "max_steps": 3}
    model, data = loaded(tiny_model(), **fields), colours(8)
    before = nbt.evaluate(model, data, max_new_tokens=2, progress=None)
    run = nbt.train(model, data, progress=None)
    after = nbt.evaluate(model, data, max_new_tokens=2, progress=None)
    assert after.loss < before.loss == pytest.approx(after.base.loss, rel=0.01)
    assert isinstance(nbt.generate(model, "Hi", max_new_tokens=2), str)
    assert {str(weight.device).removesuffix(":0") for weight in model.module.parameters()} == {
        device.removesuffix(":0")
    }
    assert {weight.dtype for weight in model.module.parameters() if weight.requires_grad} == {torch.float32}
    assert model.module.get_input_embeddings().weight.element_size() == (4 if dtype == "fp32" else 2)
    untouched = trained(tiny_model(), data=data, output_dir="untouched", **fields)[1]
    assert run.losses == pytest.approx(untouched.losses, rel=0 if device == "cpu" else 0.01), (
        "using it first changed it"
    )


@pytest.mark.parametrize("family", FAST_FAMILIES)
def test_the_step_matches_stock(tiny_model, device, family):
    model = with_random_adapter(tiny_model(family), device=device, dtype="auto")
    exact = model.plan.dtype == "fp32" and not hardware.use_tf32(model.plan.machine, device)
    assert_close(ours(model, random_rows()), stock(model, random_rows()), 1e-4 if exact else 0.1)


def test_offload_trains_alike(tiny_model, device):
    runs = [trained(tiny_model(), device=device, offload=flag, output_dir=str(flag))[1] for flag in (False, True)]
    assert runs[1].losses == pytest.approx(runs[0].losses, rel=1e-3)


def test_a_real_failed_allocation_is_survived(tiny_model, device, monkeypatch):
    expected, real, events = trained(tiny_model(), device=device, output_dir="calm")[1].losses, Stepper.loss, Events()

    def greedy(self, batch):
        if len(batch.rows) > 4:
            torch.empty(2**46, dtype=torch.uint8, device=device)
        return real(self, batch)

    monkeypatch.setattr(Stepper, "loss", greedy)
    assert trained(tiny_model(), device=device, progress=events)[1].losses == pytest.approx(expected, rel=1e-3)
    assert "Out of memory" in events.notes


def test_the_estimate_is_near_the_measured_peak(tiny_model, device):
    folder = tiny_model(hidden_size=256, intermediate_size=1024, num_hidden_layers=6, head_dim=64)
    data = nbt.load_data([{"text": f"{number} " + "x" * 480} for number in range(4)], progress=None)
    model = loaded(folder, device=device, max_length="auto", micro_batch_tokens=2048, max_steps=2)
    held = 0 if device == "cpu" else hardware.bytes_in_use(device) - model.weights_bytes
    run = nbt.train(model, data, progress=None)
    assert math.isclose(run.peak_bytes - held, model.plan.memory.peak_bytes, rel_tol=0.25)
