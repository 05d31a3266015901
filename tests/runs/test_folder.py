import json
import pickle
import shutil
from pathlib import Path

import pytest
import torch
import yaml

import nbtoolkit as nbt
from tests.pipeline import Events, colours, trained
from tests.tiny import chat

# Never to be regenerated: a tiny model, and for each format a finished run and one interrupted after step 3 of 6.
FROZEN = Path(__file__).parents[1] / "training" / "format_1"


def test_a_run_folder_describes_itself_and_holds_no_pickle(tiny_model, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hf_secret")
    model, run = trained(tiny_model(), data=colours(system="<b>Be\nbrief</b>"))
    record = json.loads((run.directory / "run.json").read_text())
    assert (record["format"], record["status"], record["versions"]["torch"]) == (3, "finished", torch.__version__)
    assert nbt.Recipe.load(run.directory / "recipe.toml") == model.plan.recipe
    assert nbt.Machine.load(run.directory / "machine.json").same_hardware(nbt.probe())
    assert [
        json.loads(line)["loss"] for line in (run.directory / "metrics.jsonl").read_text().splitlines()
    ] == run.losses
    assert run.train_seconds > 0 and run.peak_bytes > model.weights_bytes
    card = (run.adapter_path / "README.md").read_text()
    assert (
        yaml.safe_load(card.split("---")[1])["library_name"] == "peft"
        and '    system prompt: "<b>Be\\nbrief</b>"' in card
    )
    files = [path for path in run.directory.rglob("*") if path.is_file()]
    assert {path.suffix for path in files} <= {".json", ".jsonl", ".toml", ".md", ".jinja", ".safetensors"}
    assert not any(b"hf_secret" in path.read_bytes() for path in files)
    for owner, name in ((torch, "load"), (pickle, "load")):
        monkeypatch.setattr(owner, name, None)
    assert nbt.load_run(run.adapter_path).system == "<b>Be\nbrief</b>"


@pytest.mark.parametrize("version", [1, 2, 3])
def test_each_format_opens_and_resumes(version):
    shutil.copytree(FROZEN, ".", ignore=shutil.ignore_patterns("finished", "interrupted"), dirs_exist_ok=True)
    shutil.copytree(FROZEN.with_name(f"format_{version}"), ".", dirs_exist_ok=True)
    finished, unfinished = nbt.list_runs("finished")[0], nbt.list_runs("interrupted")[0]
    assert (finished.status, len(finished.losses), unfinished.status, len(unfinished.losses)) == (
        "finished",
        6,
        "interrupted",
        3,
    )
    scores = nbt.evaluate(
        nbt.load_run(finished, model="model", dtype="fp32", device="cpu"), "rows.jsonl", max_new_tokens=1
    )
    assert scores.loss == pytest.approx(finished.eval_losses[6], rel=1e-4)
    events = Events()
    run = nbt.train(nbt.load(unfinished.recipe), "rows.jsonl", progress=events)
    assert events.steps == [4, 5, 6] and run.losses == pytest.approx(finished.losses, rel=1e-4)


def test_format_3_keeps_its_evaluation_and_knows_its_rows():
    run = nbt.list_runs(shutil.copytree(FROZEN.with_name("format_3") / "finished", "finished"))[0]
    kept = run.evaluation
    assert (kept.rows, kept.trained_rows, kept.outcome, kept.forgetting.prompts) == (12, 12, "unknown", 24)
    assert kept.loss == pytest.approx(run.eval_losses[6], rel=1e-4) and kept.verdict in repr(kept)
    model = nbt.load_run(run, model=str(FROZEN / "model"), dtype="fp32", device="cpu")
    rows = [*nbt.load_data(FROZEN / "rows.jsonl")[3:8], chat("Something new?", "blue")]
    assert nbt.evaluate(model, rows, max_new_tokens=1, forgetting=False).trained_rows == 5


def test_an_exported_adapter_of_format_1_opens():
    adapter, run = FROZEN.with_name("adapter_format_1"), nbt.list_runs(FROZEN.with_name("format_2") / "finished")[0]
    model = nbt.load_run(adapter, model=str(FROZEN / "model"), dtype="fp32", device="cpu")
    loss = nbt.evaluate(model, FROZEN / "rows.jsonl", max_new_tokens=1, forgetting=False).loss
    assert loss == pytest.approx(run.eval_losses[6], rel=1e-4)
    assert model.plan.blueprint.start.trained.base.digest == run.record.identity["model"]


def test_load_run_names_what_is_wrong(tiny_model):
    folder = shutil.copytree(tiny_model(), "model")
    _, run = trained(folder, max_steps=1, trust_remote_code=True)
    assert not nbt.load_run(run).plan.trust_remote_code
    with pytest.raises(nbt.ToolkitError, match=f"It holds these runs: {run.directory}"):
        nbt.load_run("runs")
    with pytest.raises(nbt.ToolkitError, match="load_run"):
        nbt.load(nbt.Recipe(run.directory))
    shutil.copy(Path(tiny_model(initializer_range=0.09), "model.safetensors"), folder)
    with pytest.raises(nbt.ToolkitError, match="not those that the run"):
        nbt.load_run(run)
    shutil.rmtree(folder)
    with pytest.raises(nbt.ToolkitError, match="model="):
        nbt.load_run(run)
    assert nbt.load_run(run, model=tiny_model()).has_adapter
    record = run.directory / "run.json"
    record.write_text(record.read_text().replace('"format": 3', '"format": 4'))
    with pytest.raises(nbt.ToolkitError, match="Upgrade"):
        nbt.load_run(run)


def test_a_finished_run_outlives_its_other_files(tiny_model):
    model, run = trained(tiny_model(), max_steps=2, eval_data=colours(2), early_stopping=1, lora_alpha=8)
    recipe, template = run.directory / "recipe.toml", run.adapter_path / "chat_template.jinja"
    recipe.write_text(recipe.read_text().replace("lora_alpha = 8", "lora_alpha = 9"))
    assert run.recipe.lora_alpha == 8 != nbt.Recipe.load(recipe).lora_alpha
    for path in (recipe, template, run.directory / "machine.json", run.directory / "metrics.jsonl"):
        path.unlink()
    events = Events()
    reopened = nbt.load_run(run, progress=events)
    assert reopened.tokenizer.chat_template == model.tokenizer.chat_template and template.name in events.notes
    assert reopened.plan.lora_alpha == 8 and nbt.list_runs()[0].losses == run.losses
    assert nbt.train(model, colours(), eval_data=colours(2), progress=None).losses == run.losses and template.exists()


@pytest.mark.parametrize(
    "damage", [Path.unlink, lambda path: path.write_text(path.read_text().replace('"model"', '"m"', 1))]
)
def test_checkpoints_without_their_record_are_continued(tiny_model, damage):
    model, run = trained(tiny_model(), max_steps=1)
    damage(run.directory / "run.json")
    with pytest.raises(nbt.ToolkitError, match=r"run\.json"):
        nbt.load_run(run)
    events = Events()
    assert nbt.train(model, colours(), progress=events).directory == run.directory
    assert not events.steps and nbt.list_runs()[0].status == "finished"


def test_list_runs_shows_a_table_and_curves_and_survives_a_broken_folder(tiny_model):
    assert "No runs" in repr(nbt.list_runs())
    runs = [trained(tiny_model(), max_steps=2, lora_rank=rank)[1] for rank in (2, 4)]
    Path("runs/<script>").mkdir()
    Path("runs/<script>/run.json").write_text("{")
    listed = nbt.list_runs("runs")
    assert [run.losses for run in listed] == [run.losses for run in runs] and len(listed.problems) == 1
    assert runs[1].directory.name in repr(listed)
    runs[1].rename(" <i>rank\n4 ")
    assert "&lt;i&gt;rank 4: " in listed._repr_html_() and "<i>rank 4" in repr(listed)
    assert "<script>" not in listed._repr_html_() and "<i>" not in listed._repr_html_()
    runs[1].rename("")
    assert repr(listed).count("SFT on ") == 2
