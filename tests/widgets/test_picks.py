"""The file behind `remember=`, and what is said when a panel and its model have come apart."""

import shutil
from pathlib import Path

import pytest

import nbtoolkit as nbt
from tests.pipeline import Events, colours

FROZEN = Path(__file__).with_name("picks_format_1.json")


@pytest.fixture
def panel(tiny_model):
    made = []

    def make(**arguments):
        made.append(nbt.ControlPanel(model=tiny_model(), **{"remember": "picks.json"} | arguments))
        return made[-1]

    yield make
    for one in made:
        one.close()


def test_format_1_opens_in_both_widgets(panel):
    shutil.copy(FROZEN, "picks.json")
    Path("rows.csv").write_text("left,right\nHello,Hi\n")
    assert (panel(lora_rank=4).value.lora_rank, panel(lora_rank=4).value.dtype) == (8, "fp32")
    assert nbt.DataPicker(remember="picks.json").value[0]["messages"][1]["content"] == "Hi"
    assert Path("picks.json").read_text() == FROZEN.read_text()


def test_an_edited_argument_wins_and_the_other_picks_stay(panel):
    first = panel(lora_rank=4)
    first.settings["lora_rank"].value, first.settings["epochs"].value = "8", "3"
    edited = panel(lora_rank=2)
    assert (edited.value.lora_rank, edited.value.epochs) == (2, 3) and "The code has changed" in edited.static_html()
    assert panel(lora_rank=4).value.lora_rank == 4
    assert panel(lora_rank=4, epochs=1).value.epochs == 1  # Also an argument that is new and has the default value.


def test_a_pick_that_this_machine_cannot_have_is_named(panel):
    panel(machine="lumi-mi250x").device.dropdown.value = "cuda:3"
    here = panel(machine="binder")
    assert here.value.device == "auto" and "Not restored: Device cuda:3" in here.static_html()


@pytest.mark.parametrize(
    ("content", "words", "is_replaced"),
    [
        (FROZEN.read_text()[:60], "are damaged", True),
        ('{"my": "notes"}', "not a file of picks", False),
        ('{"nbtoolkit_picks": 2}', "Upgrade it", False),
    ],
)
def test_only_a_file_of_picks_is_written_over(panel, content, words, is_replaced):
    Path("picks.json").write_text(content)
    opened = panel()
    assert words in opened.static_html()
    opened.settings["epochs"].value = "3"
    assert opened.value.epochs == 3 and (Path("picks.json").read_text() != content) == is_replaced


def test_train_names_a_pick_that_came_after_loading(panel):
    shown, events = panel(max_steps=1), Events()
    model = nbt.load(shown.value.replace(seed=5))
    assert not shown.outdated.value
    shown.settings["lora_rank"].value = "4"
    nbt.train(model, colours(), progress=events)
    for text in (events.notes, shown.outdated.value):
        assert "was 16, and is now 4." in text and "seed" not in text
    shown.picks.reset.click()
    assert not shown.outdated.value


def test_a_refused_entry_blocks_training_and_outlives_the_panel(panel):
    shown = panel()
    model = nbt.load(shown.value)
    shown.settings["learning_rate"].value = "0,001"
    with pytest.raises(nbt.ToolkitError, match="without commas"):
        nbt.train(model, colours())
    with pytest.raises(nbt.ToolkitError, match="0,001"):
        nbt.plan(panel().value)
