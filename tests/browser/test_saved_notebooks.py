"""What is shown is saved: a reload during training, then the notebook without a kernel, and through nbconvert."""

import contextlib
import re
import subprocess
import sys
import time

import nbformat
import pytest
from playwright.sync_api import Error, expect

from tests.browser.lab import PATIENCE, needs_chromium, open_notebook
from tests.pipeline import colours

pytestmark = needs_chromium

# Holds up each answer while the file "hold" exists.
SLOW = "chat._stream_answer = lambda *turn, stream=chat._stream_answer: (wait(), stream(*turn))"
CELLS = {
    "panel": "panel = nbt.ControlPanel(model=TINY, max_steps=80, learning_rate=1e-2)\npanel",
    "preview": "data = nbt.load_data('rows.jsonl')\nnbt.DataPreview(data, TINY)",
    "train": "model = nbt.load(panel.value)\nrun = nbt.train(model, data)",
    "comparison": "nbt.Comparison(nbt.evaluate(model, data[:4]))",
    "chat": f"chat = nbt.Chat(model)\n{SLOW}\nchat._limit.value = 8\nchat",
    "rewarded": (
        "def short(completions, **columns):\n"
        "    calls.append(1)\n"
        "    if len(calls) > 2: wait()\n"
        "    return [-len(str(answer)) for answer in completions]\n"
        "calls, options = [], {'num_generations': 2, 'max_completion_length': 3}\n"
        "recipe = nbt.Recipe(TINY, method='grpo', method_options=options, max_steps=6, batch_size=2, verify=False)\n"
        "rewarded = nbt.train(nbt.load(recipe), data, rewards=[short])"
    ),
    "endless": "nbt.train(nbt.load(nbt.Recipe(TINY, max_steps=10**6)), data)",
}
START = """import os, time
import nbtoolkit as nbt
def wait():
    while os.path.exists("hold"): time.sleep(0.05)
"""
ROWS = [[message["content"] for message in row["messages"][-2:]] for row in colours(2)]


@pytest.fixture(scope="module")
def notebook(tiny_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("lab")
    colours().save(folder / "rows.jsonl")
    with open_notebook(folder, {"start": f"{START}TINY = {tiny_model()!r}"} | CELLS) as opened:
        opened.run("start")
        opened.run("panel")
        opened.enter("panel", "LoRA rank", "12")
        expect(opened.output("panel")).to_contain_text("LoRA rank: 12")
        for cell in ("preview", "train", "comparison", "chat"):
            opened.run(cell)
        for question, answer in ROWS:
            opened.enter("chat", "Message", question)
            expect(opened.output("chat").locator("[class^=nbt-]").last).to_contain_text(re.compile(rf"Tuned{answer}"))
        yield opened


def assert_shows_the_results(page, area):
    expect(area.get_by_alt_text("Loss curve").locator("visible=true")).to_have_count(1)
    text = area.inner_text()
    assert not re.search("Loading widget|model not found", text)
    assert all(text.count(words) == 1 for words in ("LoRA rank: 12", "Finished · step 80 of 80", "Chat with"))
    assert "<|im_start|>" in text and re.search(r"Accuracy\s+0\.0%\s+100\.0%", text)
    assert all(re.search(rf"Tuned\s+{answer}", text.partition("Chat with")[2]) for _, answer in ROWS)


def test_chat_sends_each_message_alone_and_answers_side_by_side(notebook):
    chat = notebook.output("chat")
    expect(chat.get_by_label("Send the earlier turns too")).not_to_be_checked()
    base, tuned = (chat.locator(".widget-html").first.get_by_text(name, exact=True).last for name in ("Base", "Tuned"))
    assert (
        base.bounding_box()["y"] == tuned.bounding_box()["y"] and base.bounding_box()["x"] < tuned.bounding_box()["x"]
    )
    assert chat.inner_text().count("Chat with") == 1  # The copy for the saved notebook is hidden.


def saved(notebook, cell):
    """The outputs of a cell, as they are in the notebook's file after saving."""
    notebook.save()
    return str(nbformat.read(notebook.path, 4).cells[1 + list(CELLS).index(cell)].outputs)


def until_saved(notebook, cell, text):
    deadline = time.monotonic() + PATIENCE / 1000
    while text not in saved(notebook, cell):
        assert time.monotonic() < deadline, f"{text!r} was not saved. On screen: {notebook.output(cell).inner_text()}"
        time.sleep(0.3)


def speaker(notebook, name):
    """The name and the text of a speaker's latest message in the chat."""
    return notebook.output("chat").locator(".widget-html").first.get_by_text(name, exact=True).last.locator("..")


@pytest.mark.parametrize("sent_by", ["Enter", "Send"])
def test_a_message_that_is_typed_during_an_answer_is_sent_whole(notebook, sent_by):
    (hold := notebook.path.with_name("hold")).touch()
    box = notebook.output("chat").get_by_label("Message")
    notebook.enter("chat", "Message", f"Before {sent_by}")
    expect(speaker(notebook, "You")).to_have_text(f"YouBefore {sent_by}")
    expect(box).to_have_value("")
    box.press_sequentially(f"Typed meanwhile, by {sent_by}")
    if sent_by == "Enter":
        box.press("Enter")
    else:
        notebook.output("chat").get_by_role("button", name="Send").click()
    hold.unlink()
    expect(speaker(notebook, "You")).to_have_text(f"YouTyped meanwhile, by {sent_by}")
    until_saved(notebook, "chat", f"You: Typed meanwhile, by {sent_by}")
    expect(box).to_have_value("")


def test_a_long_base_answer_leaves_the_tuned_one_and_the_system_prompt_in_view(notebook):
    chat, question = notebook.output("chat"), ROWS[0][0]
    chat.get_by_label("Message").fill(question[:4])  # A draft that is left is not sent, and can be finished.
    chat.get_by_label("System prompt").fill("Name a colour.\nBe brief.")
    notebook.enter("chat", "Max new tokens", "200")
    notebook.enter("chat", "Message", question)
    expect(speaker(notebook, "You")).to_have_text(f"You{question}")
    expect(speaker(notebook, "Base")).to_contain_text("Cut short after 200 tokens")
    notebook.shows("chat", "From here on with another system prompt")

    wide = notebook.page.viewport_size
    notebook.page.set_viewport_size({"width": 420, "height": wide["height"]})
    base_text = speaker(notebook, "Base").locator("> div").nth(1)
    notebook.page.wait_for_function("text => text.scrollHeight > text.clientHeight", arg=base_text.element_handle())
    chat.scroll_into_view_if_needed()
    for name in ("You", "Tuned"):
        expect(speaker(notebook, name)).to_be_in_viewport(ratio=0.99)
    notebook.page.set_viewport_size(wide)
    assert "Name a colour.\\nBe brief." in saved(notebook, "chat")
    chat.get_by_label("System prompt").fill("")
    notebook.enter("chat", "Max new tokens", "8")


def test_what_is_shown_after_a_reload_is_saved_and_a_finished_run_shows_it_again(notebook):
    (hold := notebook.path.with_name("hold")).touch()
    notebook.run("rewarded", wait=False)
    until_saved(notebook, "rewarded", "Training · step")
    notebook.reload()
    hold.unlink()
    until_saved(notebook, "rewarded", "Finished · step 6 of 6")
    notebook.reload()  # JupyterLab gives up on its widgets if the kernel stays busy for long after a reload.
    notebook.enter("chat", "Message", "After the reload")
    until_saved(notebook, "chat", "You: After the reload")

    samples = notebook.output("rewarded").locator("table").first.inner_text()
    output = notebook.run("rewarded")
    notebook.shows("rewarded", re.compile("already finished.*Finished · step 6 of 6.*a prompt of step 6", re.DOTALL))
    expect(output.get_by_alt_text("Curve of the reward").first).to_be_visible()
    assert output.locator("table").first.inner_text() == samples and "a prompt of step 6" in saved(notebook, "rewarded")


def next_status(output, state, *, after=None):
    """Wait for a status line that a reader sees. It is in a frame, unless the reloaded page got its widgets back."""
    line = re.compile(f"^{state} · step")
    deadline = time.monotonic() + PATIENCE / 1000
    while True:
        for place in (output, output.frame_locator("iframe:visible")):
            with contextlib.suppress(Error):  # The frame keeps reloading, and may go at any moment.
                if shown := set(place.get_by_text(line).locator("visible=true").all_text_contents()) - {after}:
                    return shown.pop()
        assert time.monotonic() < deadline, output.inner_text()
        time.sleep(0.3)


def test_a_reload_during_training_still_shows_progress(notebook):
    output = notebook.run("endless", wait=False)
    notebook.shows("endless", re.compile(r"Training · step \d\d"))
    notebook.save()
    notebook.reload()
    output.scroll_into_view_if_needed()
    status = None
    for _ in range(3):
        status = next_status(output, "Training", after=status)
    notebook.command("notebook:interrupt-kernel")
    assert "of 1,000,000" in next_status(output, "Stopped")
    notebook.clear("endless")  # Whether it has a curve of its own now depends on where the status was.


def test_the_saved_notebook_shows_its_results_in_a_new_kernel_and_through_nbconvert(notebook):
    notebook.save()
    notebook.page.evaluate("jupyterapp.shell.currentWidget.sessionContext.shutdown()")
    notebook.reload()
    assert_shows_the_results(notebook.page, notebook.page.locator(".jp-Notebook"))

    subprocess.run([sys.executable, "-m", "nbconvert", "--to", "html", notebook.path], check=True, capture_output=True)
    page = notebook.page.context.browser.new_page(offline=True)
    page.goto(notebook.path.with_suffix(".html").as_uri())
    assert_shows_the_results(page, page.locator("body"))
