"""Labelling a file or a DataFrame: what is written, and what is continued after a stop."""

import csv
import json
import os
import shutil
import signal
from dataclasses import replace
from pathlib import Path

import pandas as pd
import pytest

import nbtoolkit as nbt
from nbtoolkit.cli import main, model_commands
from nbtoolkit.common.errors import AlreadyExists
from nbtoolkit.data import RowKinds
from nbtoolkit.evaluation.tasks import LABELS as LABELS_TASK
from nbtoolkit.events import Progress
from nbtoolkit.model import answer_tables, labelling
from nbtoolkit.model.generation import Request
from tests import tiny
from tests.pipeline import Events, loaded, trained, with_random_adapter
from tests.training import children

THINGS = ["sky", "", "grass", "snow", " ", "coal", "lemon", "blood"]
LABELS = [tiny.COLOURS.get(thing, "") for thing in THINGS]
CHAT = '"[{{""role"": ""user"", ""content"": ""What colour is {}?""}}]"'


@pytest.fixture(scope="module")
def model(tiny_model, tmp_path_factory):
    rows = [{"thing": thing, "colour": colour} for thing, colour in tiny.COLOURS.items()] * 4
    data = nbt.load_data(rows, prompt="What colour is {thing}?", response="colour", progress=None)
    folder = tmp_path_factory.mktemp("runs")
    return trained(tiny_model(), data=data, max_steps=90, learning_rate=1e-2, output_dir=folder)[0]


@pytest.fixture(autouse=True)
def chunks(monkeypatch):
    """Writes in.csv, makes chunks of three rows, and gives the sizes of those that were answered."""
    Path("in.csv").write_text("id,thing\n" + "".join(f"{number},{thing}\n" for number, thing in enumerate(THINGS)))
    for module in (labelling, answer_tables):
        monkeypatch.setattr(module, "CHUNK_ROWS", 3)
    sizes, real = [], Request.answer

    def answer(request, model, prompts, *rest):
        sizes.append(len(prompts))
        return real(request, model, prompts, *rest)

    monkeypatch.setattr(Request, "answer", answer)
    return sizes


def read(path="out.csv"):
    with open(path, encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def stopped(model, source="in.csv", output="out.csv", after=6, **options):
    def listen(event):
        if isinstance(event, Progress) and event.done == after and Path(f"{output}.progress").exists():
            os.kill(os.getpid(), signal.SIGTERM)

    with pytest.raises(KeyboardInterrupt, match=r"Stopped after \d of 8 rows"):
        nbt.label(model, source, output, progress=listen, **options)


@pytest.mark.parametrize("prompt", [None, "thing", "What colour is {thing}?"])
def test_a_file_gets_labels_and_confidences_but_an_empty_prompt_does_not(model, prompt):
    events = Events()
    assert nbt.label(model, "in.csv", "out.csv", prompt=prompt, progress=events) == Path("out.csv")
    rows = read()
    assert list(rows[0]) == ["prompt", "answer", "confidence", "id", "thing"] and not list(Path().glob("*.progress"))
    assert [row["answer"] for row in rows] == LABELS and rows[1]["confidence"] == ""
    assert float(rows[0]["confidence"]) == pytest.approx(nbt.classify(model, "sky").confidence, abs=1e-3)
    assert "2 rows whose prompt is empty (in.csv, line 3; in.csv, line 6)" in events.notes
    with pytest.raises(AlreadyExists):
        nbt.label(model, "in.csv", "out.csv")


@pytest.mark.parametrize("output", ["out.csv", "out.jsonl"])
@pytest.mark.parametrize("torn", [None, "table", "journal"])
def test_a_stopped_or_killed_file_is_continued(model, chunks, output, torn):
    whole = nbt.label(model, "in.csv", "whole" + Path(output).suffix).read_bytes()
    stopped(model, output=output, after=8)
    table, journal = Path(output), Path(f"{output}.progress")
    assert whole.startswith(table.read_bytes()) and table.read_bytes().count(b"\n") >= 6
    if torn == "table":
        table.write_bytes(table.read_bytes()[:-7])
    elif torn == "journal":
        journal.write_text(journal.read_text() + '[{"text": "bl')
    chunks.clear()
    assert nbt.label(model, "in.csv", output).read_bytes() == whole and chunks == [2] and not journal.exists()


def killed_after_a_chunk(run):
    def listen(event):
        if isinstance(event, Progress) and Path("out.csv").exists():
            os.kill(os.getpid(), signal.SIGKILL)

    labelling.CHUNK_ROWS = 3
    nbt.label(nbt.load_run(run, progress=None), "in.csv", "out.csv", progress=listen)


def test_another_process_continues_after_a_kill(model, chunks):
    assert children.run(killed_after_a_chunk, model.run_directory)[0] == -signal.SIGKILL and len(read()) == 3
    nbt.label(model, "in.csv", "out.csv")
    assert [row["answer"] for row in read()] == LABELS and chunks == [3, 2]


def test_a_journal_of_format_1_is_continued(tiny_model, chunks):
    model = loaded(tiny_model())
    model.digest = "tiny"  # Random weights differ between releases of torch.
    shutil.copy(Path(__file__).with_name("journal_format_1.progress"), "out.csv.progress")
    Path("out.csv").write_text("\ufeffprompt,answer,confid", encoding="utf-8")
    nbt.label(model, "in.csv", "out.csv", prompt="thing", labels=["blue", "green"])
    kept = [(row["answer"], row["confidence"]) for row in read()[:3]]
    assert kept == [("blue", "0.75"), ("", ""), ("green", "0.625")] and chunks == [3, 2]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.csv", 'thing\nsky\n""\n\ncoal\n'),
        ("a.csv", "id,thing\n1,sky\n,\n\n3,coal\n"),
        ("a.csv", "messages,id\n" + CHAT.format("sky") + ",1\n,\n" + CHAT.format("coal") + ",3\n"),
        ("a.jsonl", '{"thing": "sky"}\n{"id": 2}\n{"thing": "coal"}\n'),
        ("a.jsonl", '{"text": "sky"}\n{}\n{"text": "coal"}\n'),
    ],
)
def test_a_row_with_nothing_in_it_keeps_its_place(model, name, text):
    Path(name).write_text(text)
    assert [row["answer"] for row in read(nbt.label(model, name, "out.csv"))] == ["blue", "", "black"]


def test_no_column_of_a_dataframe_is_lost_and_its_index_is_no_prompt(model):
    table = pd.DataFrame([["sky", "coal", float("inf"), "=A1"]], columns=["thing", "thing", "n", "answer"])
    nbt.label(model, table, "out.csv")
    cells = {"answer": "blue", "thing": "sky", "thing.1": "coal", "n": "inf", "input_answer": "'=A1"}
    assert cells.items() <= read()[0].items()
    assert nbt.label(model, pd.Series(["sky", "coal"], index=["thing", "n"])).answer.tolist() == ["blue", "black"]


def test_only_the_same_model_input_and_settings_continue_a_file(model, tiny_model, chunks):
    stopped(model)
    partial = Path("out.csv").read_bytes()
    Path("other.csv").write_text(Path("in.csv").read_text().replace("blood", "sky"))
    other = with_random_adapter(tiny_model())
    other.trained = model.trained
    for words, call in {
        "another model": lambda: nbt.label(other, "in.csv", "out.csv"),
        "another input": lambda: nbt.label(model, "other.csv", "out.csv"),
        "other settings": lambda: nbt.label(model, "in.csv", "out.csv", confidence=False),
    }.items():
        with pytest.raises(AlreadyExists, match=f"begun with {words}. Choose"):
            call()
        assert Path("out.csv").read_bytes() == partial
    Path("out.csv").write_bytes(partial.replace(b"blue", b"azure"))
    with pytest.raises(AlreadyExists, match="changed since"):
        nbt.label(model, "in.csv", "out.csv")
    with pytest.raises(AlreadyExists):
        nbt.label(model, "out.csv", "out.csv")
    chunks.clear()
    nbt.label(model, "other.csv", "out.csv", overwrite=True)
    assert chunks == [3, 3, 2] and [row["answer"] for row in read()] == [*LABELS[:-1], "blue"]


def test_the_input_is_replaced_only_by_a_whole_table(model):
    before = Path("in.csv").read_bytes()
    stopped(model, output="in.csv", overwrite=True)
    assert Path("in.csv").read_bytes() == before
    nbt.label(model, "in.csv", "in.csv", overwrite=True)
    assert [row["answer"] for row in read("in.csv")] == LABELS and list(Path().glob("in.*")) == [Path("in.csv")]


def test_a_column_keeps_its_index_and_its_missing_values(model):
    table = pd.DataFrame({"thing": ["sky", None, "snow " * 600, "coal"], "n": [1, 2, 3, 4]}, index=["b", "b", 0, 9])
    renamed = table.rename(columns={"thing": "what"})
    for source, options in ((table["thing"], {}), (table, {"output": "out.jsonl"}), (renamed, {"prompt": "what"})):
        events = Events()
        labelled = nbt.label(model, source, progress=events, **options)
        assert labelled.index.equals(table.index) and list(labelled) == ["answer", "confidence"]
        assert labelled.answer.fillna("-").tolist() == ["blue", "-", "-", "black"]
        assert (
            labelled.confidence.isna().tolist() == [False, True, True, False]
            and "long for the model (row 0)" in events.notes
        )
    assert json.loads(Path("out.jsonl").read_text().splitlines()[1])["n"] == 2
    assert nbt.label(model, table["thing"][:0]).empty


def test_the_command_continues_sampled_answers_and_takes_labels_and_a_schema(model, monkeypatch, capsys):
    monkeypatch.setattr(model_commands, "_model_from", lambda args: model)
    command = ["generate", "run", "--input", "in.csv", "--temperature", "3", "--seed", "1", "--max-new-tokens", "4"]
    assert main([*command, "--output", "whole.csv"]) == 0
    with monkeypatch.context() as patch:
        add = answer_tables.GrowingTable.add
        patch.setattr(
            answer_tables.GrowingTable, "add", lambda *args: (add(*args), signal.raise_signal(signal.SIGTERM))
        )
        assert main([*command, "--output", "out.csv"]) == 130 and len(read()) == 3
    assert main([*command, "--output", "out.csv"]) == 0 and read() == read("whole.csv")

    capsys.readouterr()
    assert main(["generate", "run", "sky", "", "--confidence", "--json"]) == 0
    result = json.loads(capsys.readouterr().out)
    assert result["answers"] == ["blue", ""] and result["confidences"][0] > 0.5 and result["confidences"][1] is None
    Path("schema.json").write_text('{"enum": ["blue"]}')
    assert main(["generate", "run", "sky", "--schema", "schema.json", "--output", "json.csv"]) == 0
    assert read("json.csv") == [{"prompt": "What colour is sky?", "answer": '"blue"', "was_cut": "false"}]
    assert main([*command, "--confidence"]) == 2 and "--temperature has no use" in capsys.readouterr().err


LONG = "Credit reporting, credit repair services, or other personal consumer reports"


@pytest.mark.parametrize(
    ("answers", "label_count", "has_classes"),
    [
        (["Mortgage", "Debt collection", LONG], 3, True),
        (["Thanks!", LONG, LONG + " again"], 0, False),
        (list(map(str, range(77))), 77, True),
        (["1", "10", "100"], 3, True),
        ([str(7 * number) for number in range(30)], 30, True),
        (['{"nights": 1}', '{"nights": 2}'], 2, False),
    ],
)
def test_classes_are_told_from_stock_replies_and_records(answers, label_count, has_classes):
    kinds = nbt.load_data([{"prompt": f"Row {n}", "response": text} for n, text in enumerate(answers * 3)]).kinds
    assert (len(kinds.labels), kinds.has_classes) == (label_count, has_classes)


@pytest.mark.parametrize(
    "answers",
    [[str(7 * n) for n in [*range(30), *range(40)]], [f"Town {n}" for n in range(60)] + [LONG] * 40],
    ids=["amounts", "names beside a stock reply"],
)
def test_extracted_values_are_no_labels(answers):
    assert not nbt.load_data([{"prompt": f"Row {n}", "response": text} for n, text in enumerate(answers)]).kinds.labels


def test_a_long_label_is_offered_and_scored_after_the_run_is_reopened(tiny_model):
    answers = {"sky": "Mortgage", "grass": "Debt collection", "coal": LONG}
    data = nbt.load_data([{"text": thing, "label": label} for thing, label in answers.items()] * 4)
    _, run = trained(tiny_model(), data=data, max_steps=1, verify=False)
    reopened = nbt.load_run(run)
    assert set(nbt.classify(reopened, "coal").probabilities) == set(answers.values())
    assert nbt.evaluate(reopened, data[:3], forgetting=False).task == LABELS_TASK


def trained_as(model, monkeypatch, **changes):
    monkeypatch.setattr(model, "trained", replace(model.trained, **changes))


def test_json_is_written_unless_a_confidence_is_asked_for(model, monkeypatch):
    trained_as(model, monkeypatch, kinds=RowKinds(labels=('{"a": 1}', '{"a": 2}')))
    assert nbt.label(model, pd.Series(["sky"])).to_dict("list") == {"answer": ["blue"]}
    assert nbt.label(model, pd.Series(["sky"]), confidence=True).answer[0].startswith('{"a"')


def test_whole_numbers_beside_a_gap_are_written_as_in_training(model, monkeypatch):
    table = pd.DataFrame({"thing": [7, None]})
    for source in (table, table["thing"]):
        assert labelling._rows_of_table(model, source, None, Events())[0].question == "What colour is 7?"
    trained_as(model, monkeypatch, kinds=RowKinds(labels=("7", "8")))
    assert nbt.classify(model, "sky", labels=table["thing"].dropna().unique()) == "7"


def test_a_column_that_changes_the_system_prompt_is_named_and_can_be_ignored(model):
    table = pd.DataFrame({"thing": ["sky"], "system": ["CRM"]})
    table.to_csv("crm.csv", index=False)
    for source in (table, "crm.csv"):
        for ignore in ((), "system"):
            events = Events()
            nbt.label(model, source, "out.csv", ignore=ignore, overwrite=True, progress=events)
            assert ("'system' gives the system prompt" in events.notes) == (not ignore)
        assert (read()[0]["answer"], read()[0]["system"]) == ("blue", "CRM")


def test_a_dataframe_is_read_as_a_file_is(model):
    in_index = pd.DataFrame({"thing": ["coal"], "note": ["sky"]}).set_index("thing")
    for table in (in_index, pd.DataFrame({"what": ["coal"], "id": [1]})):
        assert nbt.label(model, table).answer.tolist() == ["black"]
    with pytest.raises(nbt.ToolkitError, match="not clear which column holds the prompts"):
        nbt.label(model, pd.DataFrame({"left": ["coal"], "right": ["sky"]}))
    with pytest.raises(nbt.ToolkitError, match="row 0: A prompt is"):
        nbt.label(model, pd.Series([["the", "coal"]]), "out.csv")
    nbt.label(model, pd.Series([[{"from": "human", "value": "What colour is sky?"}]]), "chats.csv")
    assert read("chats.csv")[0]["prompt"] == "What colour is sky?"
    Path("in.jsonl").write_text('{"thing": "coal"}\n{"thing":\n', encoding="cp1250")
    nbt.label(model, "in.jsonl", "out.csv", on_error="skip", encoding="cp1250", overwrite=True)
    assert [row["answer"] for row in read()] == ["black"]
