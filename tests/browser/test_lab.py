"""The widgets in real JupyterLab. The tests share one kernel, and each runs its own cell."""

import re

import nbformat
import pytest
from playwright.sync_api import expect

from tests import pictures
from tests.browser.lab import needs_chromium, open_notebook
from tests.pipeline import colours

pytestmark = needs_chromium

RED = "[data-mime-type='application/vnd.jupyter.stderr']"
CELLS = {
    "devices": "picker = nbt.DevicePicker(machine='rx7900xt-igpu')\ndisplay(picker, nbt.DtypeSelector(device=picker))",
    "gauge": "gauge = nbt.MemoryGauge(device='cpu', interval=0.2)\ngauge",
    "load": "big = nbt.load(nbt.Recipe(BIG, device='cpu', dtype='bf16', max_length=8))",
    "blocking": "model = nbt.load(nbt.Recipe(TINY, max_steps=10**5))\nnbt.train(model, 'rows.jsonl')",
    "after": "print('went on')",
    "caught": "try:\n    nbt.train(model, 'rows.jsonl')\n"
    "except nbt.TrainingInterrupted as stop:\n    print('caught', stop.run.status)\n1 / 0",
    "panel": "nbt.ControlPanel(model=TINY, machine='rx6600', quantization='nf4')",
    "again": "kept.append(nbt.load(TINY))\nprint('loaded', sum(bool(m.weights_bytes) for m in kept))",
    "chat": "nbt.Chat(nbt.load('seer', progress=None))",
    "setup": "panel = nbt.SetupPanel(remember='setup.json')\npanel",
    "trainer": (
        "from transformers import AutoModelForCausalLM, Trainer, TrainingArguments\n"
        "setup, rows = panel.value, [{'input_ids': [5, 6, 7], 'labels': [5, 6, 7]}] * 8\n"
        "base = AutoModelForCausalLM.from_pretrained(TINY, **setup.model_arguments)\n"
        "config = TrainingArguments('out', max_steps=steps, save_strategy='no', **setup.trainer_arguments)\n"
        "with setup.applied():\n"
        "    Trainer(base, config, train_dataset=rows, callbacks=[nbt.DashboardCallback()]).train()\n"
        "steps = 10**6\n"
        "print('trained in', base.dtype)"
    ),
}


@pytest.fixture(scope="module")
def notebook(tiny_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("lab")
    colours().save(folder / "rows.jsonl")
    pictures.build_model(folder / "seer")
    big = tiny_model(hidden_size=1024, intermediate_size=4096, num_hidden_layers=3)
    start = f"import nbtoolkit as nbt\nTINY, BIG, kept, steps = {tiny_model()!r}, {big!r}, [], 5"
    with open_notebook(folder, {"start": start} | CELLS, width=800) as opened:
        opened.run("start")
        yield opened


def test_the_dtype_choices_follow_the_device(notebook):
    output = notebook.run("devices")
    expect(output.get_by_label("Dtype")).to_contain_text("fp16 · native")
    output.get_by_label("Device").select_option(index=3)
    expect(output.get_by_label("Dtype")).to_contain_text("fp16 · emulated")
    output.get_by_label("Device").select_option(index=1)
    expect(output).to_contain_text("no code for gfx1036")


def test_the_gauge_moves_while_a_model_loads(notebook):
    gauge = notebook.run("gauge").get_by_text(re.compile("this process")).first
    before = gauge.text_content()
    notebook.run("load", wait=False)
    expect(gauge).not_to_have_text(before)
    expect(notebook.page.locator(".jp-InputPrompt", has_text="*")).to_have_count(1, timeout=1000)
    notebook.until_idle()


def test_the_curve_grows_and_an_interrupt_saves_without_clutter(notebook):
    output = notebook.run("blocking", wait=False)
    notebook.run("after", wait=False)
    curve = output.get_by_alt_text("Loss curve").first
    expect(curve).not_to_have_attribute("alt", curve.get_attribute("alt"))
    expect(output).to_contain_text("left")
    notebook.command("notebook:interrupt-kernel")
    expect(output).to_contain_text("The same call continues the run")
    assert not re.search("Traceback|Warning|it/s", output.text_content())
    notebook.until_idle()
    expect(output.locator(RED)).to_have_count(0)
    expect(notebook.output("after")).to_be_empty()


def test_a_program_still_catches_the_interrupt_and_its_own_errors_stay_red(notebook):
    output = notebook.run("caught", wait=False)
    notebook.shows("caught", "left")
    notebook.command("notebook:interrupt-kernel")
    notebook.shows("caught", "caught interrupted")
    expect(output.locator(RED)).to_contain_text("ZeroDivisionError")
    notebook.until_idle()


def test_the_panel_has_one_gauge_and_names_its_settings_in_plain_words(notebook):
    output = notebook.run("panel")
    notebook.shows("panel", "predicted peak")
    text = output.inner_text()
    assert (
        text.count("■") == 1 and "`" not in text and "4 bits (QLoRA) · slow on this device" in text.replace("\xa0", " ")
    )
    assert "without a shell: restart the kernel" in text and not re.search("need not restart|does not see", text)
    expect(output.locator("code").first).to_have_text("nbtoolkit doctor")
    assert text.count("has no code for gfx1032") == 1
    expect(output.locator("pre").first).to_contain_text("export HSA_OVERRIDE_GFX_VERSION=10.3.0")
    output.get_by_role("button", name="What takes the memory").click()
    notebook.shows("panel", re.compile("Weights.*Logits", re.DOTALL))

    output.get_by_label("More settings").select_option(label="WHAT\xa0IS\xa0TRAINED")
    notebook.shows("panel", re.compile(r"What is trained.*Share of general prompts\s+Clear\s+replay", re.DOTALL))
    notebook.enter("panel", "Share of general prompts", "2")
    notebook.shows("panel", "Share of general prompts is 2, but must be")
    expect(output.get_by_label("More settings").locator("option:checked")).to_contain_text("Choose a setting")


def test_a_cell_run_again_leaves_one_model(notebook):
    notebook.run("again")
    output = notebook.run("again")
    expect(output).to_contain_text("its cell was run again")
    expect(output).to_contain_text("loaded 1")


def test_the_chat_takes_an_image(notebook):
    output = notebook.run("chat").locator(".jupyter-widgets").first
    with notebook.page.expect_file_chooser() as chooser:
        output.get_by_role("button", name="Add an image").click()
    chooser.value.set_files(pictures.picture("sky.png", "blue", (400, 300)))
    notebook.enter("chat", "Max new tokens", "2")
    output.get_by_role("button", name="Send without text").click()
    notebook.shows("chat", re.compile(r"You\s+sky.png\s+Base.*Cut short", re.DOTALL))
    expect(output.get_by_alt_text("Thumbnail")).to_have_js_property("naturalWidth", 160)


def test_a_setup_panel_and_the_callback_serve_a_stock_trainer_twice_and_are_saved(notebook):
    notebook.run("setup").get_by_label("Dtype").select_option(index=3)
    notebook.shows("setup", "Kept in setup.json: Dtype fp32")
    notebook.run("setup")
    notebook.shows("setup", "Restored from setup.json: Dtype fp32")
    notebook.run("trainer")
    notebook.shows("trainer", re.compile(r"Finished · step 5 of 5.*trained in torch.float32", re.DOTALL))

    output = notebook.run("trainer", wait=False)
    notebook.shows("trainer", re.compile(r"Training · step [1-9][\d,]* of 1,000,000"))
    notebook.command("notebook:interrupt-kernel")
    notebook.shows("trainer", re.compile(r"Stopped · step.*\(when training ended\)", re.DOTALL))
    assert output.inner_text().count("of 1,000,000") == 1
    notebook.until_idle()

    notebook.save()
    *_, panel, trainer = (str(cell.outputs) for cell in nbformat.read(notebook.path, 4).cells)
    assert "fp32 · native" in panel and "Stopped · step" in trainer
