import pytest

import nbtoolkit as nbt
from nbtoolkit.recipe import FIELDS
from nbtoolkit.widgets.setting_labels import FIELD_LABELS
from tests.pipeline import colours
from tests.planning.shapes import mistral_7b


@pytest.fixture
def panel(tmp_path):
    panel = nbt.ControlPanel(model=mistral_7b(tmp_path), machine="lumi-mi250x", seed=3)
    yield panel
    panel.close()


def test_what_is_picked_is_what_is_planned(panel):
    panel.device.dropdown.value, panel.dtype.dropdown.value, panel.quantization.dropdown.value = (
        "cuda:1",
        "fp16",
        "int8",
    )
    panel.settings["lora_rank"].value, panel.settings["learning_rate"].value = "8", " 1e-3"
    picked = {
        "device": "cuda:1",
        "dtype": "fp16",
        "quantization": "int8",
        "lora_rank": 8,
        "learning_rate": 1e-3,
        "seed": 3,
    }
    assert panel.value == nbt.Recipe(panel.model.value, **picked)
    assert all(getattr(panel.plan, name) == value for name, value in picked.items()) and panel.gauge.device == "cuda:1"


def test_the_plan_and_the_predicted_peak_follow_each_change(panel):
    before = panel.view.verdict.value, panel.gauge.predicted_peak
    panel.settings["max_length"].value = "64"
    assert (
        panel.view.verdict.value != before[0] and panel.gauge.predicted_peak == panel.plan.memory.peak_bytes < before[1]
    )
    assert "Fits" in repr(panel) and panel.view.suggestions.value.count("✓") == len(panel.model.options)


def test_setting_the_value_sets_the_controls(panel):
    panel.value = panel.value.replace(device="cuda:2", epochs=3, memory_limit="1GiB")
    assert (panel.device.value, panel.settings["epochs"].value) == ("cuda:2", "3")
    assert "Does not fit" in panel.view.verdict.value and "✕" in panel.view.suggestions.value
    with pytest.raises(nbt.ToolkitError, match="Recipe"):
        panel.value = "cuda:1"


def test_a_bad_entry_stays_with_the_reason_and_blocks_the_plan(panel):
    panel.settings["batch_size"].value = "<b>"
    assert panel.value.batch_size == 8 and panel.settings["batch_size"].value == "<b>"
    assert "&lt;b&gt;" in panel._refusals["batch_size"].value and "whole number" in repr(panel)
    for call in (nbt.plan, nbt.load, lambda recipe: nbt.launch(recipe.replace(seed=1), colours(), target="slurm")):
        with pytest.raises(nbt.ToolkitError, match="an entry that cannot be used"):
            call(panel.value)
    panel.settings["batch_size"].value = "8"
    assert nbt.plan(panel.value, machine="lumi-mi250x").fits and not panel._refusals["batch_size"].value


def test_a_model_that_cannot_be_planned_is_said_under_the_panel(panel, tiny_model):
    panel.model.value = "./not/there"
    assert panel.plan is None and "neither a folder" in panel.view.problem.value and not panel.view.verdict.value
    panel.model.value, panel.data = tiny_model(), colours()
    assert panel.plan.steps == 3 and not panel.view.problem.value


def test_the_time_is_there_from_the_start_and_follows_the_measured_steps(tiny_model):
    panel = nbt.ControlPanel(model=tiny_model(intermediate_size=96), data=colours(), max_steps=2)
    assert "a brief trial" in panel.view.verdict.value
    nbt.train(nbt.load(panel.value), colours(), progress=None)
    panel.gauge.stop()
    assert "the steps that have run" in panel.view.verdict.value


def test_a_misspelt_field_is_refused():
    with pytest.raises(nbt.ToolkitError, match="lora_rank"):
        nbt.ControlPanel(model="m", lora_rnk=4)


def test_a_setting_without_a_control_is_shown_and_can_be_set_and_cleared(tiny_model):
    def made():
        return nbt.ControlPanel(model=tiny_model(), max_steps=5, remember="picks.json")

    panel = made()
    assert "Number of steps&quot; is 5" in panel.static_html() and "max_steps" in repr(panel)
    panel.more.clear_buttons["max_steps"].click()
    assert panel.value.max_steps is None and "Not used while" not in panel.static_html()
    for name, entry in {"lora_targets": "q_proj, v_proj", "output_dir": "2024", "seed": "-1"}.items():
        panel.more.choice.value = name
        panel.settings[name].value = entry
    for shown in (panel, made()):
        assert shown.value == nbt.Recipe(tiny_model(), lora_targets=["q_proj", "v_proj"], output_dir="2024")
        assert list(shown.link.refused) == ["seed"] and shown.settings["seed"].value == "-1"
    shown.more.clear_buttons["seed"].click()
    assert not shown.link.refused


def test_every_field_has_a_control_with_a_label_of_its_own(panel):
    offered = {name: text for text, name in panel.more.choice.options if name in FIELDS}
    assert {*offered, *panel.settings, "model", "device", "dtype", "quantization"} == set(FIELDS)
    assert all(text.endswith(f" ({name})") and text.count("_") == name.count("_") for name, text in offered.items())
    assert len(set(FIELD_LABELS.values())) == len(FIELDS)
