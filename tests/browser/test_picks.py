"""What is picked is what runs: over Run All, a restart, an edit of the code, and a pick that comes late."""

import re

import pytest
from playwright.sync_api import expect

from tests.browser.lab import needs_chromium, open_notebook

pytestmark = [needs_chromium, pytest.mark.further]

PANEL = "panel = nbt.ControlPanel(model=TINY, max_steps=2, remember='picks.json'{})\npanel"
CELLS = {
    "panel": PANEL.format(""),
    "picker": "picker = nbt.DataPicker('first.csv', remember='picks.json')\npicker",
    "plan": "plan = nbt.plan(panel.value, picker.value)",
    "load": "model = nbt.quantize(nbt.load(plan))\nwhile os.path.exists('hold'): time.sleep(0.1)",
    "train": "run = nbt.train(model, picker.value)\n"
    "print('trained', model.plan.dtype, model.quantization, run.recipe.lora_rank, run.data_name)",
}


@pytest.fixture(scope="module")
def lab(tiny_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("lab")
    (folder / "first.csv").write_text("question,answer\nWhat colour is snow?,white\n")
    (folder / "second.csv").write_text("left,right\nWhat colour is grass?,green\n")
    start = f"import os, time\nimport nbtoolkit as nbt\nTINY = {tiny_model()!r}"
    with open_notebook(folder, {"start": start} | CELLS) as opened:
        yield opened


@pytest.fixture
def notebook(lab):
    lab.path.with_name("picks.json").unlink(missing_ok=True)
    lab.edit("panel", CELLS["panel"])
    lab.run_all()
    return lab


def choose(notebook, cell, label, start):
    dropdown = notebook.output(cell).get_by_label(label, exact=True)
    dropdown.select_option(label=dropdown.locator("option", has_text=re.compile(f"^{start}")).text_content())


def test_picks_outlive_run_all_and_the_kernel_until_reset(notebook):
    choose(notebook, "panel", "Dtype", "bf16")
    choose(notebook, "panel", "Quantization", "nf4")
    notebook.enter("panel", "LoRA rank", "8")
    notebook.shows("panel", "LoRA rank 8")
    notebook.enter("picker", "Data", "second.csv")
    notebook.shows("picker", "Choose the prompt and the answer")
    choose(notebook, "picker", "Prompt", "left")
    choose(notebook, "picker", "Answer", "right")
    notebook.shows("picker", "green")
    for before in (lambda: None, notebook.restart):
        before()
        notebook.run_all()
        notebook.shows("train", "trained bf16 nf4 8 second.csv")
        notebook.shows("panel", "Restored from picks.json: Dtype bf16, Quantization nf4, LoRA rank 8.")
        notebook.shows("picker", "Restored from picks.json: Data second.csv, Prompt left, Answer right.")
    for cell in ("panel", "picker"):
        notebook.output(cell).get_by_role("button", name="Reset").click()
        expect(notebook.output(cell)).not_to_contain_text("picks.json", use_inner_text=True)
    notebook.run_all()
    notebook.shows("train", "none 16 first.csv")


def test_an_argument_that_is_edited_wins(notebook):
    notebook.enter("panel", "LoRA rank", "8")
    notebook.shows("panel", "LoRA rank 8")
    notebook.edit("panel", PANEL.format(", lora_rank=4"))
    notebook.run_all()
    notebook.shows("train", "none 4 first.csv")
    notebook.shows("panel", "The code has changed, so it replaces what was picked earlier: LoRA rank 8.")


def test_a_pick_after_the_plan_is_named_by_the_panel_and_by_train(notebook):
    notebook.enter("panel", "LoRA rank", "2")
    said = re.compile(r"The loaded model differs.*was 16, and is now 2.*cell with plan = nbt\.plan")
    notebook.shows("panel", said)
    notebook.run("train")
    notebook.shows("train", said)
    for cell in ("plan", "load", "train"):
        notebook.run(cell)
    notebook.shows("train", "none 2 first.csv")
    for cell in ("panel", "train"):
        expect(notebook.output(cell)).not_to_contain_text("differs", use_inner_text=True)


def test_a_pick_during_run_all_is_trained_or_named(notebook):
    (hold := notebook.path.with_name("hold")).touch()
    notebook.run_all(wait=False)
    notebook.shows("load", "its cell was run again")
    notebook.enter("panel", "LoRA rank", "2")
    hold.unlink()
    notebook.until_idle()
    for cell in ("panel", "train"):
        notebook.shows(cell, '"LoRA rank" was 16, and is now 2')


def test_a_refused_value_stands_beside_its_box_and_blocks_training(notebook):
    notebook.enter("panel", "Learning rate", "0,001")
    box = notebook.output("panel").get_by_label("Learning rate")
    reason = notebook.output("panel").get_by_text("Write numbers without commas").first
    expect(reason).to_be_visible()
    assert 0 < reason.bounding_box()["y"] - box.bounding_box()["y"] < 60
    notebook.run("train")
    notebook.shows("train", "The panel has an entry that cannot be used")
    notebook.run_all()
    notebook.shows("plan", "The panel has an entry that cannot be used")
    expect(box).to_have_value("0,001")
