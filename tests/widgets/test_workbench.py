import shutil
import sys
import time
import types
import zipfile
from pathlib import Path

import ipywidgets
import pytest
import torch
from safetensors.torch import load_file

import nbtoolkit as nbt
from nbtoolkit.common import kernel
from nbtoolkit.events import Step
from nbtoolkit.model import loaded_models
from nbtoolkit.widgets.base import widget_tree
from nbtoolkit.widgets.dashboard import Dashboard
from nbtoolkit.widgets.downloads import Download, copyable
from tests import tiny
from tests.pipeline import colours, weights_of


def write_rows(name, count=20, start=0):
    Path(name).write_text("left,right\n" + "".join(f"Is {n} even?,{n % 2 == 0}\n" for n in range(start, start + count)))
    return name


@pytest.fixture
def new_bench(tiny_model):
    made = []

    def make(**fields):
        made.append(nbt.Workbench(**{"model": tiny_model(), "max_steps": 3, "verify": False} | fields))
        return made[-1]

    yield make
    for bench in made:
        if bench.run:
            bench.run.stop()
        bench.close()


@pytest.fixture
def bench(new_bench):
    bench = new_bench()
    bench.picker.path.value = write_rows("rows.csv")
    bench.picker.prompt.value, bench.picker.response.value = "left", "right"
    bench._held_out.kind.value = "20%"
    return bench


@pytest.fixture
def pause(monkeypatch):
    """Every run that gets to its second step is stopped there."""
    listen = Dashboard.__call__

    def stopping(dashboard, event):
        listen(dashboard, event)
        if isinstance(event, Step) and event.step == 2:
            dashboard.stop_button.click()

    monkeypatch.setattr(Dashboard, "__call__", stopping)


def step(bench, title):
    return next(step for step in bench._steps if step.title == title)


def click(bench, *labels):
    for label in labels:
        bench.buttons[label].click()
        if label in ("Train", "Resume") and bench.run:
            bench.run.wait()
    return bench.run


def adapter_in(folder):
    return load_file(Path(folder, "adapter_model.safetensors"))


def same_adapter(first, second):
    first, second = adapter_in(first), adapter_in(second)
    return all(torch.equal(first[name], second[name]) for name in first)


def test_clicks_lead_to_an_export_that_the_shown_code_reproduces(new_bench):
    bench = new_bench()
    for label, words in (("Train", "no data yet"), ("Export", "no trained model")):
        click(bench, label)
        assert words in step(bench, label).problem.value and "Needs attention" in repr(step(bench, label))
    bench.picker.path.value = str(colours().save("it's rows.jsonl"))
    assert not step(bench, "Train").error
    bench.picker.system.value, bench.panel.settings["lora_rank"].value = "Be 'brief'", "4"
    bench._held_out.kind.value = "10%"
    assert bench.panel.plan.max_length < 60 and len(bench.panel.data) == 21
    assert click(bench, "Train").status == "finished"
    click(bench, "Preview the tokens", "Evaluate", "Open the chat", "Export", "Show the code")
    assert not any(one.error for one in bench._steps)
    assert bench.evaluation.rows == 3 and bench.evaluation.verdict in repr(bench)
    assert all(
        words in bench.static_html() for words in ("Finished · step 3 of 3", "95% interval", "Chat with the run")
    )

    Path("runs").rename("first runs")
    names = {}
    exec(bench.code, names)
    assert names["run"].losses == bench.run.losses and names["run"].eval_losses == bench.run.eval_losses
    assert torch.equal(weights_of(names["model"]), weights_of(bench.model))


def test_the_shown_code_runs_on_plain_text(new_bench):
    bench = new_bench(max_steps=1)
    Path("texts.csv").write_text("text\nSnow is white.\nGrass is green.\n")
    bench.picker.path.value = "texts.csv"
    exec(bench.code, {})
    assert Path("exports/adapter/adapter_config.json").exists()


@pytest.mark.parametrize(("rows", "held_out"), [(49, 0), (50, 10), (160, 30), (1000, 100), (5000, 200)])
def test_auto_holds_out_what_the_data_can_spare(new_bench, rows, held_out):
    bench = new_bench()
    data = nbt.load_data([tiny.chat(f"Is {n} even?", str(n % 2 == 0)) for n in range(rows)])
    bench.picker.path.value = str(data.save("rows.jsonl"))
    assert len(bench.panel.data) == rows - held_out


def test_a_test_file_is_read_like_the_data_or_by_its_own_columns(bench):
    held_out = bench._held_out
    bench.picker.system.value, held_out.kind.value = "Be brief", "file"
    click(bench, "Train")
    assert bench.run is None and "Give the test file" in step(bench, "Train").error
    held_out.path.value = write_rows("test.csv", 5, start=18)
    assert held_out.split.test.system == "Be brief" and "2 of the held-out rows are also" in bench.static_html()
    held_out.path.value = str(colours(4).save("other.jsonl"))
    assert len(held_out.split.test) == 4 and "held_out = nbt.load_data('other.jsonl', system='Be brief')" in bench.code
    Path("odd.csv").write_text("x,y,z\n1,2,3\n")
    held_out.path.value = "odd.csv"
    assert held_out.split is None and "needs the columns of the data" in repr(step(bench, "Data"))


def test_a_picked_run_is_the_one_evaluated_chatted_with_and_exported(bench):
    first = click(bench, "Train")
    bench.panel.settings["learning_rate"].value, bench._held_out.kind.value = "0.01", "10%"
    assert "have changed" in repr(step(bench, "Train"))
    click(bench, "Train", "Open the chat")
    bench._run_picker.dropdown.value = first.directory.name
    assert step(bench, "Chat").result is None
    click(bench, "Export")
    name = bench._run_picker.name(first)
    assert same_adapter("exports/adapter", first.adapter_path) and name in repr(step(bench, "Export"))
    names = {}
    exec(bench.code, names)
    assert names["run"].directory == first.directory and same_adapter("exports/adapter-2", first.adapter_path)
    click(bench, "Open the chat", "Evaluate")
    assert bench.model.run_directory == first.directory and name in repr(step(bench, "Chat").result)
    assert bench.evaluation.rows == 4  # Those that were kept from that run, and not the 2 that are held out now.
    bench._run_picker.dropdown.value = bench.run.directory.name
    assert bench.evaluation is None and step(bench, "Evaluate").result is None

    write_rows("rows.csv", 30, start=1)
    click(bench, "Use the sample", "Evaluate")
    assert "rows.csv has changed since" in step(bench, "Evaluate").error
    shutil.rmtree(bench.run.directory)
    click(bench, "Export")
    assert "is gone" in step(bench, "Export").error


def test_nothing_is_replaced_without_a_confirmation_for_that_very_path(bench):
    Path("mine").mkdir()
    Path("mine/notes.txt").write_text("mine")
    export = step(bench, "Export")
    click(bench, "Train", "Export", "Export")
    assert "Replace it with the run" in repr(export) and "not an export" not in repr(export)
    bench.path.value = "mine"
    assert bench.buttons["Replace"].layout.display == "none"
    click(bench, "Replace", "Export")
    assert "not an export" in repr(export)
    click(bench, "Cancel")
    assert Path("mine/notes.txt").exists() and "To do" in repr(export)
    click(bench, "Export", "Replace")
    assert same_adapter("mine", bench.run.adapter_path) and "overwrite" not in export.static_html()


@pytest.mark.parametrize("must_make_room", [False, True])
def test_a_refused_train_leaves_the_trained_model_loaded(bench, tmp_path, monkeypatch, must_make_room):
    click(bench, "Train")
    weights, sound = weights_of(bench.model), bench.panel.value
    broken = tiny.build_model(tmp_path / "broken", "llama")
    Path(broken, "model.safetensors").write_bytes(b"")
    bench._held_out.kind.value = "nothing"
    monkeypatch.setattr(loaded_models, "_has_room", lambda plan, keep: not must_make_room)
    for fields in ({"memory_limit": "1MiB"}, {"model": broken}, {"early_stopping": 1}, {"output_dir": "rows.csv"}):
        bench.panel.value = sound.replace(**fields)
        click(bench, "Train")
        error = step(bench, "Train").error
        assert error and "=" not in error and torch.equal(weights_of(bench.model), weights), fields
    bench.panel.value = sound
    assert not step(bench, "Train").error


def test_a_paused_run_is_named_and_resumed_with_its_own_settings_and_data(bench, new_bench, pause):
    paused = click(bench, "Train")
    click(bench, "Open the chat", "Export")
    assert "Chat with the unfinished run" in repr(step(bench, "Chat").result)
    assert "Wrote the unfinished run" in repr(step(bench, "Export"))
    bench.panel.settings["lora_rank"].value = "4"
    click(bench, "Use the sample")
    bench.close()

    later = new_bench()
    assert step(later, "Train").is_open and "brings back its settings and data" in later.static_html()
    assert click(later, "Resume").directory == paused.directory and later.run.status == "finished"
    assert (later.panel.value.lora_rank, later.picker.source) == (16, "rows.csv")
    assert later.buttons["Resume"].layout.display == "none" and "unfinished" not in later.static_html()
    assert "Resume" not in repr(new_bench(recipe_path="other.toml"))


def test_resuming_keeps_the_loaded_model_and_drops_the_old_notes(bench, pause):
    click(bench, "Train", "Open the chat")
    model = bench.model
    assert "Paused after" in bench.static_html()
    assert click(bench, "Resume").status == "finished" and bench.model is model
    assert "Paused after" not in bench.static_html() and step(bench, "Chat").result is None
    click(bench, "Train")
    assert "already finished" in bench.static_html() and "resume=" not in bench.static_html()


def test_the_cell_run_again_takes_the_training_over_and_leaves_no_widgets_behind(new_bench, monkeypatch):
    def run_cell(execution):
        monkeypatch.setattr(kernel, "current_cell", lambda: kernel.Cell("id", execution, "code"))
        return new_bench(max_steps=10**6)

    first = run_cell(1)
    first.picker.path.value = str(colours().save("rows.jsonl"))
    first.buttons["Train"].click()
    while not first.run.history:
        time.sleep(0.01)
    second = run_cell(2)
    assert first.comm is None and second.run is first.run and "Running · Training" in repr(step(second, "Train"))
    click(second, "Open the chat")
    assert 'click "Stop"' in step(second, "Chat").error
    second._session.dashboard.stop_button.click()
    assert second.run.wait().status == "interrupted" and not step(second, "Chat").error
    shown = list(widget_tree(second))
    assert run_cell(3).model.has_adapter
    assert [widget for widget in shown if widget.comm] == list(widget_tree(second._session.dashboard))


@pytest.mark.parametrize(
    "change",
    [
        lambda bench: setattr(bench.picker.system, "value", "Be brief"),
        lambda bench: setattr(bench.picker.response, "value", "left"),
        lambda bench: setattr(bench.panel.settings["max_length"], "value", "8"),
        lambda bench: (write_rows("rows.csv", 9), bench.picker.reload.click()),
        lambda bench: setattr(bench.picker.path, "value", shutil.copy("rows.csv", "same.csv")),
    ],
)
def test_the_preview_and_the_code_follow_each_change(bench, change):
    click(bench, "Preview the tokens")
    bench.panel.settings["epochs"].value = "2"
    assert step(bench, "Data").result
    change(bench)
    assert step(bench, "Data").result is None
    assert step(bench, "The same in code").listing.value == copyable(bench.code)


def test_on_colab_it_trains_and_draws_without_a_thread(new_bench, monkeypatch):
    monkeypatch.setitem(sys.modules, "google.colab", types.ModuleType("google.colab"))
    bench, seen, listen = new_bench(), [], Dashboard.__call__

    def interrupting(dashboard, event):
        listen(dashboard, event)
        if isinstance(event, Step) and event.step == 2:
            seen.append(step(bench, "Train").status_line.value)
            raise KeyboardInterrupt

    monkeypatch.setattr(Dashboard, "__call__", interrupting)
    bench.picker.path.value = str(colours().save("rows.jsonl"))
    click(bench, "Train")
    assert "Training" in seen[0] and "paused after step 2" in step(bench, "Train").status_line.value
    click(bench, "Resume")
    assert bench.run.controls is None and "Finished · step 3 of 3" in repr(bench)
    assert not any(isinstance(widget, ipywidgets.Accordion) for widget in widget_tree(bench))


def test_a_run_is_continued_with_dpo_which_is_offered_only_for_pairs(bench):
    data, runs = step(bench, "Data"), step(bench, "Runs")
    bench.panel.settings["lora_rank"].value = "4"
    first = click(bench, "Train")
    bench.panel.settings["lora_rank"].value = "8"
    click(bench, "Train further from this run")
    assert (
        bench.panel.value.lora_rank == 4 and f"goes on from &quot;{bench._run_picker.name(first)}" in runs.static_html()
    )
    assert data.method.layout.display == "none"

    Path("pairs.csv").write_text("prompt,chosen,rejected\n" + "".join(f"Is {n} a number?,Yes,No\n" for n in range(20)))
    bench.picker.path.value = "pairs.csv"
    assert data.method.layout.display is None and bench.panel.value.method == "dpo"
    second = click(bench, "Train", "Evaluate", "Show the code")
    assert not any(one.error for one in bench._steps)
    assert second.method == "dpo" and Path(second.parent).name == first.directory.name
    assert "preference_accuracy" in bench.evaluation.scores
    names = {}
    exec(bench.code, names)
    assert names["run"].directory == second.directory

    bench.picker.path.value = str(colours().save("plain.jsonl"))
    assert bench.panel.value.method == "sft" and data.method.layout.display == "none"
    bench.picker.path.value = "pairs.csv"
    data.method.value = "sft"
    bench.picker.system.value = "Be brief"
    assert bench.panel.value.method == "sft"


def test_a_test_file_applies_to_a_run_on_other_data_with_that_runs_own_prompts(bench):
    bench.picker.system.value = "Be brief"
    run = click(bench, "Train")
    bench.picker.path.value = str(colours().save("other.jsonl"))
    bench.picker.system.value = "Be long"
    bench._held_out.kind.value, bench._held_out.path.value = "file", write_rows("test.csv", 5, start=50)
    click(bench, "Evaluate")
    own = nbt.load_data("test.csv", prompt="left", response="right", system="Be brief")
    assert (run.directory / "evaluations" / f"{own.digest}.json").exists() and bench.evaluation.rows == 5
    step(bench, "Evaluate").test_on.value = "own"
    click(bench, "Evaluate")
    assert bench.evaluation.rows == 4


def test_dropped_rows_stay_with_their_data_and_their_run(bench, new_bench):
    with open("rows.csv", "a") as file:
        file.write("IS 3 EVEN?,False\n")
    bench.picker.reload.click()
    click(bench, "Check the data")
    step(bench, "Check the data").result.boxes["duplicates"].value = True
    bench.picker.system.value = "Be brief"
    run = click(bench, "Train")
    assert "data.without([20])" in bench.code and len(bench.panel.data) == 16
    bench.close()

    later = new_bench()
    assert "1 dropped" in repr(step(later, "Data"))
    click(later, "Bring the dropped rows back")
    assert "dropped" not in repr(step(later, "Data")) and "without" not in later.code
    later._run_picker.restore_button.click()
    assert click(later, "Train").directory == run.directory
    write_rows("rows.csv", 30)
    later.picker.reload.click()
    assert len(later.panel.data) == 24 and "all rows are used" in repr(step(later, "Check the data"))


def test_labelling_is_stopped_and_continued_and_replaces_only_when_asked(bench, monkeypatch):
    monkeypatch.setattr("nbtoolkit.model.labelling.CHUNK_ROWS", 2)
    label, output = step(bench, "Label a file"), Path("exports/new-labelled.csv")
    listen = label._on_event

    def stop_after_a_chunk(event):
        if output.exists():
            click(bench, "Export")
            label.stop_button.click()
        listen(event)

    def run(button):
        click(bench, button)
        label.thread.join()
        return repr(label)

    click(bench, "Train")
    label.source.value = write_rows("new.csv", 6, start=50)
    with monkeypatch.context() as patch:
        patch.setattr(label, "_on_event", stop_after_a_chunk)
        assert "Stopped" in run("Label the file") and len(output.read_text().splitlines()) == 3
    assert not Path("exports/adapter").exists() and not step(bench, "Export").error
    assert "Labelled 6 rows" in run("Label the file") and "after 2 of 6 rows" in label.static_html()
    output.write_text("mine")
    assert "already exists" in run("Label the file") and output.read_text() == "mine"
    run("Keep the file")
    assert label.result.file.read_text() == "mine"
    run("Label the file")
    assert "Labelled 6 rows" in run("Replace the file") and "confidence" in output.read_text()


def test_renaming_a_run_keeps_its_chat_its_labelled_file_and_its_export(bench):
    label = step(bench, "Label a file")
    click(bench, "Train", "Evaluate")
    label.source.value = write_rows("new.csv", 3, start=50)
    click(bench, "Label the file")
    label.thread.join()
    click(bench, "Open the chat", "Export")
    steps = [step(bench, "Chat"), label, step(bench, "Export")]
    results = [one.result for one in steps]
    step(bench, "Runs").name.value = "March"
    assert all(results) and [one.result for one in steps] == results
    assert all('the run "March"' in repr(shown) for shown in (*steps, results[0]))
    assert bench.buttons["Open the chat"].layout.display == "none"


def test_the_label_step_counts_the_answers_below_the_threshold(bench):
    label = step(bench, "Label a file")
    evaluation = types.SimpleNamespace(threshold=lambda accuracy: types.SimpleNamespace(confidence=0.8))
    label._confidences = [0.5, 0.79, 0.8, 0.9]
    assert "2 answers with a lower confidence" in label._what_to_check(evaluation)


def test_faults_of_the_file_are_settled_in_the_first_two_steps(bench):
    with open("rows.csv", "a") as file:
        file.write("too,many,cells\nAnyone there?,\n")
    bench.picker.skip.value = True
    click(bench, "Check the data")
    assert "1 row without an answer" in repr(step(bench, "Check the data"))
    step(bench, "Check the data").result.boxes["empty_answers"].value = True
    assert "Skipped 1 broken record" in step(bench, "Data").static_html()
    assert "Skip broken lines on" in step(bench, "Data").static_html()
    assert not any(words in repr(step(bench, "Model and settings")) for words in ("Skipped", "empty"))


def test_an_interrupted_click_is_no_error(bench, monkeypatch):
    def interrupt(*arguments, **options):
        raise KeyboardInterrupt

    monkeypatch.setattr("nbtoolkit.data.auditing.audit", interrupt)
    click(bench, "Check the data")
    assert not step(bench, "Check the data").error and "Stopped." in bench.static_html()


def test_a_large_folder_is_packed_on_request_and_colab_streams_it(monkeypatch):
    Path("model").mkdir()
    Path("model/weights").write_bytes(b"0123")
    monkeypatch.setattr("nbtoolkit.widgets.downloads._LARGEST_COPIED_UNASKED", 3)
    link = Download.of(Path("model"))
    assert link.file is None
    link.button.click()
    assert zipfile.ZipFile(link.file).read("model/weights") == b"0123"
    assert f">{link.file.relative_to(Path.cwd())}<" in link._output.outputs[0]["data"]["text/html"]
    link.close()
    assert not Path("nbtoolkit-downloads").exists()

    sent = []
    colab = types.SimpleNamespace(files=types.SimpleNamespace(download=sent.append))
    monkeypatch.setitem(sys.modules, "google.colab", colab)
    Download.of(Path("model/weights")).button.click()
    assert sent == [str(Path("model/weights").resolve())]


def test_lists_and_options_are_typed_in_and_come_back(new_bench):
    bench = new_bench()
    entries = {
        "method": "grpo",
        "method_options": "num_generations=2, beta=0.1",
        "rewards": r"valid_json,pattern:\d{1,3}",
        "new_tokens": '["[TOOL]", "<a,b>"]',
    }
    for name, entry in entries.items():
        bench.panel.more.choice.value = name
        bench.panel.settings[name].value = entry
    recipe = bench.panel.value
    assert recipe.rewards == ("valid_json", r"pattern:\d{1,3}") and recipe.new_tokens == ("[TOOL]", "<a,b>")
    assert recipe.method_options == {"num_generations": 2, "beta": 0.1}
    assert new_bench().panel.value == recipe
