"""A message that a click brings up names controls, and gives no advice in code."""

import html
import json
import re
import shutil
from pathlib import Path

import pytest

import nbtoolkit as nbt
from nbtoolkit.common import markup
from nbtoolkit.common.messages import if_offered, in_code, setting
from nbtoolkit.widgets.base import Panel
from nbtoolkit.widgets.wording import for_widgets
from tests.data.forms import write
from tests.pipeline import colours, loaded
from tests.planning.shapes import mistral_7b
from tests.widgets.test_workbench import bench, click, new_bench, pause, step  # noqa: F401

# ruff: noqa: F811

CODE = re.compile(r"\b[a-z_]+=|\w\(\)|\b(load|train|export|evaluate)\(|\bload_(run|data)\b|\bdata\.[a-z]|\bsame call\b")


def text_of(markup):
    """What a reader sees of some HTML."""
    return html.unescape(re.sub(r"<[^>]*>", "", markup))


def assert_says(text, *phrases):
    for phrase in phrases:
        assert phrase in text
    assert not CODE.search(text), text


@pytest.fixture
def panel(tmp_path):
    panel = nbt.ControlPanel(model=mistral_7b(tmp_path), machine="colab-t4")
    yield panel
    panel.close()


@pytest.mark.parametrize(
    ("as_code", "verb", "words"),
    [
        ("max_length", "", '"Max length"'),
        ("max_length=512", "", '"Max length" 512'),
        ("max_new_tokens", "Raise", 'Raise "Max new tokens"'),
        ("dtype='bf16'", "set", 'set "Dtype" to bf16'),
        ("dtype='bf16'", "Pass", 'Set "Dtype" to bf16'),
        ("offload=True", "", '"Keep layers in RAM" True'),
        ("trust_remote_code=True", "set", 'set "Run the model\'s own code" to True under "More settings"'),
        ("start_from", "set", 'set "Run to go on from" under "More settings"'),
        ("encoding=", "", '"Encoding"'),
        ("prompt=", "give", 'set "Prompt"'),
        ('response=""', "", '"Answer" None'),
        ('on_error="skip"', "pass", 'tick "Skip broken lines"'),
        ("parse_chat=True", "Pass", 'Tick "Read texts in a chat format as conversations"'),
        ('ignore=["images"]', "pass", 'type images under "Ignore"'),
        ('ignore=["images"]', "", 'typing images under "Ignore"'),
        ('format="adapter"', "export with", 'choose the format "adapter"'),
        ("force=True", "pass", "pass force=True"),
    ],
)
def test_a_setting_is_named_by_its_control(as_code, verb, words):
    assert for_widgets(setting(as_code, verb=verb)) == words


def test_advice_that_no_control_can_follow_is_left_out():
    advice = if_offered("force", " Force it.") + if_offered("seed", " Change the seed.") + in_code(" Call it again.")
    assert for_widgets("It failed." + advice) == "It failed. Change the seed."


@pytest.mark.parametrize(("kind", "prefix"), [(nbt.ToolkitError, ""), (ValueError, "ValueError: ")])
def test_a_handlers_error_keeps_its_settings(kind, prefix):
    def fail():
        raise kind("Lower " + setting("batch_size") + ".")

    panel = Panel()
    panel.guarded(fail)()
    assert panel.error == prefix + 'Lower "Batch size".'


def test_a_broken_line_names_the_checkbox_and_the_users_path_stays():
    Path("max_length=8").mkdir()
    picker = nbt.DataPicker(write("max_length=8/a batch_size b.csv", "question,answer\na,b\n" + "c,d,e\n" * 5))
    assert "max_length=8/a batch_size b.csv" in picker.error
    assert_says(picker.error.replace("max_length=8", ""), 'tick "Skip broken lines"')
    picker.skip.value = True
    assert_says(text_of(picker.rows.value).replace("max_length=8", ""), "and 2 more.")


@pytest.mark.parametrize(
    ("record", "words"),
    [
        ({"question": "What is this?", "answer": "A cat", "images": ["cat.png"]}, 'type images under "Ignore"'),
        ({"question": "Why?", "answer": "So", "reasoning": "Hm"}, 'typing reasoning under "Ignore" leaves it out'),
        ({"question": "Why?", "answer": "So", "weight": 2}, '"Ignore"'),
        (
            {"text": "<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\nHello<|im_end|>"},
            '"Read texts in a chat format as conversations"',
        ),
    ],
)
def test_advice_on_a_field_names_the_pickers_controls(record, words):
    picker = nbt.DataPicker(write("d.jsonl", json.dumps(record) + "\n"))
    assert_says(picker.error or text_of(picker.rows.value), words)


def test_a_guessed_encoding_names_its_box():
    Path("d.csv").write_bytes("question,answer\nOù est le café ?,Là-bas\n".encode("cp1252"))
    assert_says(text_of(nbt.DataPicker("d.csv").rows.value), '"Encoding"')


def test_the_preview_names_the_box_that_cuts_rows(tiny_model):
    preview = nbt.DataPreview(colours(), tiny_model(), max_length=16)
    assert_says(text_of(preview.static_html()), '"Max length" 16')


def test_a_plan_that_does_not_fit_names_the_controls_to_change(panel):
    panel.quantization.dropdown.value = "none"
    panel.value = panel.value.replace(offload=False)
    assert_says(text_of(panel.view.verdict.value), "Does not fit", 'What would fit: "Quantization" auto')
    assert_says(text_of(panel.view.reasons.value))


def test_too_high_a_rate_names_its_box(panel):
    panel.settings["learning_rate"].value = "0.5"
    assert_says(text_of(panel.view.verdict.value), 'Set "Learning rate" to "auto"')


def test_a_refused_entry_begins_with_its_label(panel):
    panel.settings["batch_size"].value = "0"
    assert panel.link.refused["batch_size"] == "Batch size is 0, but must be a whole number from 1."


def test_the_chat_gives_no_advice_in_code_for_a_model_that_is_busy_or_gone(tiny_model):
    model = loaded(tiny_model())
    chat = nbt.Chat(model)
    chat._entry.value = "Hello"
    with model.reserved("training"):
        chat._send_button.click()
    assert_says(chat.error, 'click "Stop"')
    model.unload()
    chat._send_button.click()
    assert_says(chat.error, "Load it again, and open a new chat.")


def test_a_refused_training_gives_no_advice_in_code(bench):
    train = step(bench, "Train")
    sound = bench.panel.value
    bench._held_out.kind.value = "nothing"
    for fields, words in [({"memory_limit": "1MiB"}, "Nothing was downloaded"), ({"early_stopping": 1}, "Hold out")]:
        bench.panel.value = sound.replace(**fields)
        click(bench, "Train")
        assert_says(train.error, words)


def test_a_run_from_its_pause_to_its_export_gives_no_advice_in_code(bench, pause):
    def shown(title):
        return text_of(step(bench, title).static_html())

    click(bench, "Train")
    assert_says(shown("Train"), "Paused after")
    click(bench, "Resume", "Train")
    assert_says(shown("Train"), "For a new run, change a setting or the data.")
    click(bench, "Evaluate", "Export", "Export")
    assert_says(shown("Evaluate"), "95% interval")
    assert_says(shown("Export"), "exports/adapter already exists. Replace it")

    broken = Path(shutil.copytree(bench.run.directory, "runs/broken"))
    (broken / "run.json").write_text("{")
    step(bench, "Runs").heading.click()
    assert_says(shown("Runs"), "broken")


def test_backticks_become_code_and_what_is_between_them_stays_text():
    shown = markup.notice("warning", "Run `pip install <x>`. A lone ` and ```a fence``` stay.")
    assert re.search(r"Run <code[^>]*>pip install &lt;x&gt;</code>\. A lone ` and ```a fence``` stay\.", shown)
