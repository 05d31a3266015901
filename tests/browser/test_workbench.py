"""The Workbench by clicks alone, at 800 pixels. The tests are one sitting: each goes on from where the last ended."""

import csv
import json
import re
import zipfile

import pytest
from playwright.sync_api import expect

from nbtoolkit.runs.run import Run
from tests.browser.lab import needs_chromium, open_notebook
from tests.endpoints import serving
from tests.synthesis.common import needs_the_extra, teacher

pytestmark = needs_chromium

MARKUP = "<script>window.hacked=1</script><img src=x onerror=window.hacked=1> $x$"
COLOURS = {"snow": "white", "grass": "green", "coal": "black", "blood": "red"}
ROWS = "left,right\n" + "".join(
    f"{n}: what colour is {thing}?,{colour}\n" for n in range(10) for thing, colour in COLOURS.items()
)
COPIES = "3: WHAT colour is snow?,white\n4: what  colour is coal?,black\n"
CELLS = {
    "bench": "import nbtoolkit as nbt\nbench = nbt.Workbench()\nbench",
    "loaded": "print('loaded', bench.model.has_adapter, bench.model.run_directory.name)",
    "copied": "",
}
END_OF_NUMBER = """nodes => nodes.map(({lastChild: text}) => {
    const range = new Range();
    range.setStart(text, text.data.indexOf("."));
    range.setEnd(text, text.data.indexOf(".") + 1);
    return Math.round(range.getBoundingClientRect().left);
})"""
ADVICE_IN_CODE = re.compile(r"overwrite=|resume=|force=|run\.(stop|wait)|eval_data|\w\(\)")


class Bench:
    """A Workbench on a page. Before it looks for a button, a control or a link, it lets the page settle."""

    def __init__(self, notebook):
        self.notebook, self.page, self.folder = notebook, notebook.page, notebook.path.parent
        self.area = notebook.output("bench").locator(".jupyter-widgets").first

    def button(self, label):
        self.notebook.settle()
        return self.area.get_by_role("button", name=re.compile(rf"^\W*{label}$")).locator("visible=true")

    def click(self, label):
        self.button(label).last.click()

    def heading(self, title):
        return self.button(rf"\d+\. {title}")

    def open(self, title):
        heading = self.heading(title)
        if heading.locator(".fa-caret-right").count():
            heading.click()
        expect(heading.locator(".fa-caret-down")).to_have_count(1)

    def control(self, label):
        self.notebook.settle()
        return self.area.get_by_label(label, exact=True).locator("visible=true")

    def enter(self, label, text):
        box = self.control(label)
        box.fill(text)
        box.press("Tab" if label == "System prompt" else "Enter")

    def choose(self, label, start):
        option = self.control(label).locator(
            "option", has_text=re.compile(r"^\s*" + re.escape(start).replace("\\ ", r"\s"))
        )
        self.control(label).select_option(label=option.text_content())

    def clear(self, label):
        self.control(label).locator("../..").get_by_role("button", name="Clear").click()

    def upload(self, name, text):
        with self.page.expect_file_chooser() as chooser:
            self.button("Upload a file").last.click()
        chooser.value.set_files({"name": name, "mimeType": "text/csv", "buffer": text.encode()})

    def download(self, label):
        """Click a link, and give the file as the browser saved it."""
        self.notebook.settle()
        with self.page.expect_download() as started:
            self.area.get_by_role("link", name=re.compile(f"^Download {label}$")).locator("visible=true").click()
        path = self.folder.with_name("downloaded") / started.value.suggested_filename
        started.value.save_as(path)
        return path

    def downloaded_rows(self, label):
        with self.download(label).open(encoding="utf-8-sig", newline="") as file:
            return list(csv.DictReader(file))

    def copy(self):
        self.page.context.grant_permissions(["clipboard-read", "clipboard-write"])
        self.button("Copy").last.click()
        expect(self.button("Copied")).to_have_count(1)
        return self.page.evaluate("navigator.clipboard.readText()")

    def is_at_the_top(self, title):
        self.page.wait_for_function(
            "node => node.getBoundingClientRect().top > 0 && node.getBoundingClientRect().top < innerHeight / 2",
            arg=self.heading(title).element_handle(),
        )

    def shows(self, text):
        expect(self.area).to_contain_text(text, use_inner_text=True)
        assert not ADVICE_IN_CODE.search(self.area.inner_text().partition("import nbtoolkit")[0])

    def lacks(self, text):
        self.notebook.settle()
        expect(self.area).not_to_contain_text(text, use_inner_text=True)

    def runs(self):
        records = self.folder.glob("runs/*/run.json")
        return [path.parent for path in sorted(records, key=lambda path: json.loads(path.read_text())["created"])]

    def name(self, index):
        return Run.open(self.runs()[index]).name

    def exported_rank(self):
        return json.loads((self.folder / "exports/adapter/adapter_config.json").read_text())["r"]


@pytest.fixture(scope="module")
def bench(tiny_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("lab") / "root"
    folder.mkdir()
    (folder / "workbench.toml").write_text(f"model = {tiny_model()!r}\nmax_steps = 1000000\nverify = false\n")
    with open_notebook(folder, CELLS, width=800, height=800, base_url="/user/me/") as notebook:
        notebook.run("bench")
        yield Bench(notebook)


def test_an_upload_over_the_limit_has_a_message_and_the_next_one_arrives(bench):
    bench.upload("large.csv", "left,right\n" + "a,b\n" * 2**22)
    bench.shows("large.csv is too large to upload")
    bench.upload("mine.csv", ROWS.replace("0: ", f"{MARKUP} ", 1) + COPIES)
    bench.shows(
        re.compile(r"To do · Choose the columns.*Uploaded mine.csv.*left\s+right.*is grass\?\s+green", re.DOTALL)
    )
    for words in ("too large", "✕", "Upload (0)"):
        bench.lacks(words)


def test_one_column_as_prompt_and_answer_is_refused(bench):
    bench.choose("Prompt", "left")
    bench.choose("Answer", "left")
    bench.shows("Needs attention · The prompt and the answer are the same column")
    bench.choose("Answer", "right")
    bench.shows(MARKUP)
    assert bench.page.evaluate("window.hacked") is None


def test_the_audit_names_the_lines_and_drops_the_ticked_rows(bench):
    bench.click("Next: Check the data")
    bench.click("Check the data")
    bench.shows(re.compile(r"2 duplicates of another row.*line 42.*line 43", re.DOTALL))
    assert {"42", "43"} < {row["line"] for row in bench.downloaded_rows("the findings")}
    bench.notebook.settle()
    bench.area.get_by_label("Drop the copies").check()
    bench.shows("Dropped 2 of 42 rows")
    bench.enter("But keep lines", "43")
    bench.shows("Dropped 1 of 42 rows")
    bench.enter("But keep lines", "")
    bench.shows("40 rows to train on, none held out, 2 dropped")
    bench.open("Data")


def test_a_share_or_a_test_file_is_held_out_and_no_preview_goes_stale(bench):
    bench.choose("Hold out", "A test file")
    bench.shows("Give the test file's path")
    bench.upload("test.csv", "left,right\nWhat colour is snow?,green\n")
    bench.shows("Done · mine.csv: 40 rows to train on, 1 held out")
    bench.choose("Hold out", "20%")
    bench.shows("32 rows to train on, 8 held out")
    bench.click("Preview the tokens")
    bench.shows("<|im_start|>assistant")
    bench.enter("System prompt", "Name a colour.")
    bench.lacks("<|im_start|>assistant")
    bench.shows('System prompt "Name a colour."')


def test_next_brings_its_step_into_view_after_a_long_one(bench):
    bench.click("Preview the tokens")
    bench.shows("<|im_start|>assistant")
    bench.click("Next: Check the data")
    bench.is_at_the_top("Check the data")


def test_the_cell_run_again_shows_the_live_run_with_stop(bench):
    bench.open("Train")
    bench.click("Train")
    bench.shows(re.compile(r"Running · Training · step [1-9]"))
    bench.notebook.run("bench")
    bench.shows(re.compile(r"Running · Training · step [1-9]"))
    bench.open("Export")
    bench.click("Export")
    bench.shows('Let it finish, or click "Stop"')
    bench.open("Train")
    bench.shows("Stop saves and pauses the run")
    bench.click("Stop")
    bench.shows("Needs attention · A run is unfinished: paused after step")
    bench.lacks("Let it finish")


def test_after_a_restart_the_data_is_back_and_the_paused_run_is_offered(bench):
    bench.notebook.restart()
    bench.notebook.run("bench")
    bench.shows(f'The run "{bench.name(0)}" is unfinished')
    expect(bench.area.locator("button.mod-primary").locator("visible=true")).to_have_text("Resume")
    bench.click("Resume")
    bench.shows("Continuing the run in")
    bench.click("Stop")
    bench.shows("Needs attention · A run is unfinished")
    bench.open("Data")
    bench.shows('Prompt left, Answer right, System prompt "Name a colour."')
    bench.shows("mine.csv: 32 rows to train on, 8 held out, 2 dropped")
    assert len(bench.runs()) == 1


def test_a_setting_without_a_control_is_shown_and_cleared(bench):
    bench.open("Model and settings")
    bench.shows('Not used while "Number of steps" is 1000000')
    bench.clear("Number of steps")
    bench.lacks("Not used while")
    for label, entry in {"Epochs": "10", "Learning rate": "0.01", "LoRA rank": "8"}.items():
        bench.enter(label, entry)
    bench.shows("learning rate 0.01, 40 steps")
    bench.shows("LoRA rank 8")


def test_the_held_out_curve_before_and_after_and_the_verdict(bench):
    bench.click("Next: Train")
    bench.click("Train")
    bench.shows(re.compile(r"Finished · step 40 of 40 · loss \S+ · held-out loss"))
    bench.click("Next: Evaluate")
    expect(bench.area.get_by_alt_text("Loss curve").locator("visible=true")).to_have_count(1)
    bench.click("Evaluate")
    bench.shows("On 8 rows the model is better")
    bench.shows(re.compile(r"Before\s+After\s+Change\s+95% interval"))
    bench.shows("Without fine-tuning")
    bench.shows("held-out rows to show 90% accuracy")
    expect(bench.area.get_by_alt_text("Accuracy against coverage")).to_be_visible()
    lines = ROWS.splitlines()
    rows = bench.downloaded_rows("all answers")
    assert len(rows) == 8 and all(lines[int(row["line"]) - 1].endswith(row["expected"]) for row in rows)
    assert "the model is better" in bench.download("the report").read_text()


def test_a_test_file_takes_the_verdict_away_and_gets_its_own(bench):
    bench.open("Data")
    bench.choose("Hold out", "A test file")
    bench.enter("System prompt", "Another one.")
    bench.lacks("On 8 rows the")
    bench.open("Evaluate")
    bench.shows('test.csv, with the system prompt that it was trained with: "Name a colour."')
    bench.click("Evaluate")
    bench.shows(re.compile(r"On 1 row it is unknown.*on 1 row of \S*test.csv", re.DOTALL))
    assert [(row["line"], row["expected"]) for row in bench.downloaded_rows("the 1 wrong row")] == [("2", "green")]
    bench.choose("Test on", "The rows that were held out")
    bench.shows("On 8 rows the")
    bench.click("Go back to its settings and data")
    bench.lacks("other settings or data")
    bench.shows("32 rows to train on, 8 held out")


def test_a_refused_train_leaves_the_trained_model_loaded(bench):
    bench.open("Model and settings")
    bench.choose("More settings", "Memory limit")
    bench.enter("Memory limit", "1MiB")
    bench.shows("Needs attention · Does not fit")
    bench.open("Train")
    bench.click("Train")
    bench.shows("Nothing was downloaded")
    bench.notebook.run("loaded")
    bench.notebook.shows("loaded", f"loaded True {bench.runs()[1].name}")
    bench.open("Model and settings")
    bench.clear("Memory limit")
    bench.lacks("Does not fit")


def test_runs_are_compared_by_their_scores_and_renamed(bench):
    bench.open("Evaluate")
    bench.click("Next: Runs")
    bench.is_at_the_top("Runs")
    bench.shows(re.compile(r"paused.*SFT\s+not evaluated.*LoRA rank: 16.*finished.*Accuracy \S+ on", re.DOTALL))
    bench.enter("Rename to", "<b>rank 8</b>")
    bench.shows('The steps use the run "<b>rank 8</b>"')
    expect(bench.area.get_by_alt_text(re.compile("Held-out loss.*rank 8"))).to_have_count(1)
    bench.click("Evaluate all runs")
    bench.lacks("not evaluated")


def test_the_picked_run_is_the_one_in_the_chat_the_export_and_the_code(bench):
    paused = bench.name(0)
    bench.choose("Run", paused)
    bench.open("Chat")
    bench.click("Open the chat")
    bench.shows(f'Chat with the unfinished run "{paused}"')
    bench.open("Export")
    bench.click("Export")
    bench.shows(f'Wrote the unfinished run "{paused}"')
    with zipfile.ZipFile(bench.download("adapter.zip")) as archive:
        assert json.loads(archive.read("adapter/adapter_config.json"))["r"] == 16
    bench.open("The same in code")
    bench.shows("max_steps=1000000")
    bench.lacks("lora_rank=8")
    bench.choose("Run", "<b>rank 8")
    bench.lacks("Wrote")
    bench.open("Chat")
    bench.lacks("Chat with the")
    bench.click("Open the chat")
    bench.enter("Max new tokens", "4")
    bench.control("Message").fill("3: what colour is grass?")
    bench.notebook.settle()
    bench.page.keyboard.press("Enter")
    bench.shows(re.compile(r"Tuned\s*green"))


def test_a_file_is_labelled_with_the_confidence_and_downloaded(bench):
    bench.click("Next: Label a file")
    bench.upload("new.csv", "id,note,question\n1,a,3: what colour is grass?\n2,b,\n3,c,4: what colour is coal?\n")
    bench.shows("The first rows of new.csv")
    bench.choose("Prompt", "question")
    bench.choose("Accuracy goal", "80%")
    bench.click("Label the file")
    bench.shows('Done · Labelled 2 rows with the run "<b>rank 8</b>"')
    rows = bench.downloaded_rows("new-labelled.csv")
    assert [(row["id"], row["answer"]) for row in rows] == [("1", "green"), ("2", ""), ("3", "black")]
    assert 0.25 < float(rows[0]["confidence"]) <= 1
    bench.shows("So check the answers by hand")


def test_an_export_is_replaced_after_a_confirmation_and_the_shown_code_runs(bench):
    bench.open("Export")
    bench.click("Export")
    bench.shows('already exists. Replace it with the run "<b>rank 8</b>"?')
    assert bench.exported_rank() == 16
    bench.button("Replace").dblclick()
    bench.shows("Done · Wrote the run")
    bench.click("Show the code")
    bench.shows("lora_rank=8")
    bench.lacks("already exists")
    assert bench.exported_rank() == 8
    code = bench.copy()
    assert "overwrite" not in code and bench.download("the script").read_text() == code
    bench.notebook.edit("copied", code + "print('all ran', run.directory.name)")
    bench.notebook.run("copied")
    bench.notebook.shows("copied", f"all ran {bench.runs()[1].name}")


def test_the_plain_code_comes_with_its_rows(bench):
    bench.click("Show this run in plain transformers, peft and trl")
    bench.shows("SFTTrainer")
    with zipfile.ZipFile(bench.download("plain-code.zip")) as archive:
        assert b"nbtoolkit import" not in archive.read("plain-code/train.py") and len(archive.namelist()) > 1


def test_a_gguf_outside_the_servers_root_comes_with_its_modelfile_and_commands(bench):
    path = bench.folder.with_name("elsewhere") / "my #1 model.gguf"
    bench.open("Export")
    bench.choose("Format", "gguf")
    bench.enter("Save to", str(path))
    bench.button("Export").dblclick()
    assert bench.download(path.name).read_bytes() == path.read_bytes()
    modelfile = bench.download("Modelfile")
    assert modelfile.name == "Modelfile" and path.name in modelfile.read_text()
    assert "ollama run my-1-model" in bench.copy()
    bench.choose("Format", "adapter")
    bench.lacks("Download Modelfile")
    assert not list(bench.folder.rglob("*.gguf"))


def test_the_notes_and_the_shown_code_follow_a_change_and_its_undoing(bench):
    note = "The settings or the data have changed since the last run"
    for rank, expectation in (("12", bench.shows), ("8", bench.lacks)):
        bench.open("Model and settings")
        bench.enter("LoRA rank", rank)
        bench.open("The same in code")
        bench.shows(f"lora_rank={rank}")
        expectation(note)


def test_no_label_is_cut_and_the_saved_notebook_has_the_final_state(bench):
    is_cut = "nodes => nodes.filter(node => node.scrollWidth > node.clientWidth + 1).map(node => node.textContent)"
    for title in ("Data", "Model and settings", "Train", "Evaluate", "Runs", "Chat", "Label a file", "Export"):
        bench.open(title)
        assert bench.area.locator(".widget-label, button").evaluate_all(is_cut) == []
    assert bench.area.locator(".widget-html").locator("visible=true").evaluate_all(is_cut) == []
    assert len(set(bench.area.locator(".nbt-heading").evaluate_all(END_OF_NUMBER))) == 1
    bench.notebook.save()
    outputs = json.loads(bench.notebook.path.read_text())["cells"][0]["outputs"]
    assert [output["text"] for output in outputs if output.get("name") == "stderr"] == []
    saved = outputs[-1]["data"]["text/html"]
    assert all(words in "".join(saved) for words in ("step 40 of 40", "the model is better", "what colour is grass?"))


def test_a_run_goes_on_with_dpo_when_the_data_has_pairs(bench):
    bench.open("Runs")
    bench.click("Train further from this run")
    bench.shows('which goes on from "<b>rank 8</b>"')
    bench.open("Data")
    bench.lacks("Learn from")
    bench.upload("pairs.csv", "prompt,chosen,rejected\n" + "".join(f"{n}: snow?,white,red\n" for n in range(10)))
    bench.shows("DPO needs a much lower rate than SFT")
    bench.open("Model and settings")
    bench.enter("Learning rate", "auto")
    bench.shows('DPO, going on from "<b>rank 8</b>"')
    bench.open("Train")
    bench.click("Train")
    bench.shows(re.compile(r"Finished · step 10 of 10"))
    bench.shows(re.compile("preference accuracy", re.IGNORECASE))


@pytest.mark.further
def test_two_notebooks_in_one_folder_keep_their_own_settings(bench):
    before = (bench.folder / "workbench.toml").read_text()
    model = re.search(r"^model = (.*)", before, re.MULTILINE)[1]
    other = Bench(bench.notebook.another("other.ipynb", {"bench": CELLS["bench"].replace("()", f"(model={model})")}))
    other.notebook.run("bench")
    other.shows("To do · Give a file")
    other.open("Model and settings")
    expect(other.control("Learning rate")).to_have_value("auto")
    other.enter("LoRA rank", "4")
    other.shows("Kept in workbench-other.toml: LoRA rank 4")
    assert (bench.folder / "workbench.toml").read_text() == before


@needs_the_extra
def test_a_teacher_makes_the_rows(bench):
    bench.open("Data")
    bench.control("No rows yet? Have a larger model make them").check()
    bench.upload("ferries.md", "# Ferries\n" + " ".join(f"The ferry to pier {n} is late." for n in range(4)))
    bench.shows("Uploaded ferries.md")
    with serving(teacher) as server:
        bench.enter("Teacher's URL", server.url)
        bench.control("Its model").last.fill("big")
        bench.click("Make the rows")
        bench.shows(re.compile("Done · model-written.jsonl.*Model-written by big.*Kept 12 rows", re.DOTALL))
