import threading

import pytest

from nbtoolkit import DevicePicker, DtypeSelector, Machine, QuantizationSelector, Recipe, ToolkitError, hardware
from tests.hardware.fakes import card, with_device


def labels(picker):
    return {value: text for text, value in picker.dropdown.options}


def test_each_device_is_listed_with_name_backend_and_free_memory():
    listed = labels(DevicePicker(machine="rx7900xt-igpu"))
    assert list(listed) == ["auto", "cuda:0", "cuda:1", "cpu"]
    assert listed["auto"].startswith("auto → cuda:1") and listed["cuda:0"].endswith("unusable")
    assert listed["cuda:1"] == "cuda:1 · AMD Radeon RX 7900 XT · ROCm · 19.2 GiB free"


@pytest.mark.parametrize("name", hardware.machine_names())
def test_every_entry_is_either_a_recipe_value_or_refused_on_screen(name):
    device = DevicePicker(machine=name)
    pickers = {"dtype": DtypeSelector(device=device), "quantization": QuantizationSelector(device=device)}
    for field, picker in {"device": device, **pickers}.items():
        for value in labels(picker):
            picker.dropdown.value = value
            assert picker.dropdown.value == picker.value == getattr(Recipe("m", **{field: picker.value}), field)
            assert bool(picker.problem.value) == (picker.value != value)


@pytest.mark.parametrize(
    ("kind", "good", "bad", "said"),
    [
        (DevicePicker, "cpu", "cuda:7", "cuda:0"),
        (DevicePicker, "cpu", 0, "cuda:0"),
        (DtypeSelector, "fp32", "float16", "bf16, fp16, fp32"),
        (DtypeSelector, "fp32", None, "bf16, fp16, fp32"),
        (QuantizationSelector, "none", "nf8", "auto, none, nf4"),
        (QuantizationSelector, "none", "nf4", "probably lacks gfx1030"),
    ],
)
def test_a_bad_value_is_refused_and_the_old_one_stays(kind, good, bad, said):
    picker = kind(machine="rx6800", value=good)
    with pytest.raises(ToolkitError, match=said):
        picker.value = bad
    assert picker.value == picker.dropdown.value == good
    with pytest.raises(ToolkitError, match=said):
        kind(machine="rx6800", value=bad)


def test_dtypes_follow_the_device_and_the_model():
    device = DevicePicker(machine="colab-t4")
    dtype = DtypeSelector(device=device)
    assert list(labels(dtype).values()) == ["auto → fp16", "bf16 · emulated", "fp16 · native", "fp32 · native"]
    dtype.model_type = "gemma3n"
    assert repr(dtype) == "Dtype: auto → fp32" and "overflow" in dtype.reason.value
    device.dropdown.value = "cpu"
    assert (dtype.device, dtype.value, labels(dtype)["fp16"]) == ("cpu", "auto", "fp16 · emulated")
    dtype.close()
    device.value = "cuda"
    assert (device.value, dtype.device) == ("cuda:0", "cpu")


def test_a_choice_that_later_trials_rule_out_is_marked_not_replaced():
    device = DevicePicker(machine=card("sm_86"))
    dtype = DtypeSelector(device=device, value="bf16")
    changes = []
    dtype.observe(changes.append, "value")
    device.machine = with_device(device.machine, trials={"fp32": "ok", "bf16": "timeout"})
    assert (dtype.value, changes) == ("bf16", []) and "hung" in dtype.problem.value
    dtype.value = "auto"
    assert not dtype.problem.value and labels(dtype)["auto"] == "auto → fp16"


def test_a_device_that_the_new_machine_lacks_is_marked():
    device = DevicePicker(machine="lumi-mi250x", value="cuda:5")
    quantization = QuantizationSelector(device=device)
    device.machine = "binder"
    assert device.value == "cuda:5" and "no device" in device.problem.value and quantization.problem.value
    device.value = "auto"
    assert not quantization.problem.value and "only if memory is short" in repr(quantization)


def test_falling_back_to_the_cpu_is_shown_with_the_fix():
    assert "HSA_OVERRIDE_GFX_VERSION=10.3.0" in DevicePicker(machine="rx6600").reason.value


def test_a_cards_name_stays_text():
    reason = DevicePicker(machine=card("sm_86", name="<script>")).reason.value
    assert "&lt;script&gt;" in reason and "<script>" not in reason


def test_a_picker_appears_before_the_trials_and_takes_them_afterwards(monkeypatch):
    tried = with_device(Machine.load("rx6800"), trials={"fp32": "timeout"})
    release, taken = threading.Event(), threading.Event()

    def probe(*, trials=True):
        return tried if trials and release.wait(30) else with_device(tried, trials={})

    monkeypatch.setattr(hardware, "probe", probe)
    picker = DevicePicker()
    assert "auto → cuda:0" in repr(picker)
    picker.observe(lambda change: taken.set(), "machine")
    release.set()
    assert taken.wait(30) and "auto → cpu" in repr(picker)
