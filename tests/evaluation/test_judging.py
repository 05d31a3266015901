import csv
import dataclasses
import json
import re
from pathlib import Path

import pytest

import nbtoolkit as nbt
from nbtoolkit.cli import main
from tests import tiny
from tests.pipeline import colours, loaded, trained

QUESTION = "What colour is snow?"
FORMULAS = ["=1+1", " =cmd|x", "@SUM(A1)", "-2+3", "+1"]
UNSEEN = [tiny.chat(f"What colour is {thing}?", colour) for thing, colour in tiny.COLOURS.items()]


@pytest.fixture(scope="module")
def learned(tiny_model, tmp_path_factory):
    return trained(tiny_model(), max_steps=90, learning_rate=1e-2, output_dir=str(tmp_path_factory.mktemp("runs")))


@pytest.fixture(scope="module")
def evaluation(learned):
    return nbt.evaluate(learned[0], colours(), progress=None)


def sentences(text):
    return re.split(r"(?<=\.) (?=[A-Z\d])", text)


def read_csv(path):
    with open(path, encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def test_a_classifier_is_judged_as_one(evaluation):
    assert evaluation.task == "labels" and set(evaluation.by_label) == set(tiny.COLOURS.values())
    assert list(evaluation.scores) == list(evaluation.intervals) == ["exact_match", "macro_f1", "valid_label", "loss"]
    assert (evaluation.scores["macro_f1"], evaluation.base.scores["valid_label"]) == (1, 0)
    assert evaluation.intervals["loss"][1] < 0 < evaluation.intervals["exact_match"][0] < 1
    assert not evaluation.forgetting.flagged and evaluation.forgetting.examples[0].after in tiny.COLOURS.values()
    for shown in (repr(evaluation), evaluation._repr_html_()):
        assert all(words in shown for words in ("Accuracy", "95% interval", "24 rows from a Python list", "general"))
    assert json.loads(json.dumps(evaluation.to_dict(), allow_nan=False))["forgetting"]["base_right"] == 0


def test_a_reopened_run_knows_its_labels_and_takes_several_metrics(learned):
    def exact_match(answer, expected):
        return len(answer)

    model = nbt.load_run(learned[1], progress=None)
    one = nbt.evaluate(model, UNSEEN[:1], metric=[exact_match, lambda *_: 2, lambda *_: True], forgetting=False)
    assert (one.task, one.forgetting, one.metric) == ("labels", None, len(one.answers[0]))
    assert [one.scores[name] for name in ("your_exact_match", "metric", "metric_3")] == [one.metric, 2, 1]
    assert "unknown" in repr(one) and one.to_dict()["intervals"]["loss"] is None
    assert nbt.evaluate(model, UNSEEN[:2], metric={"<b>": lambda *_: 3}, max_new_tokens=2).base.scores["<b>"] == 3
    with pytest.raises(nbt.ToolkitError, match="list of such functions"):
        nbt.evaluate(model, UNSEEN, metric=["bleu"])


def test_free_text_and_an_untrained_model(tiny_model):
    rows = [tiny.chat(f"Why {n}?", f"Because of {n} things,\nnone of them short.") for n in range(3)]
    result = nbt.evaluate(loaded(tiny_model()), rows, max_new_tokens=4, progress=None)
    assert (list(result.scores), result.intervals, result.forgetting) == (["chrf", "loss"], {}, None)
    assert "Exact" not in repr(result) and "not trained" in result.verdict and len(sentences(result.verdict)) == 2


def test_saved_rows_stay_text_and_replace_only_their_like(evaluation):
    prompts = (*FORMULAS, "-2.5", 'é,"\n', *evaluation.prompts[7:])
    evaluation = dataclasses.replace(evaluation, prompts=prompts)
    rows = read_csv(evaluation.save(evaluation.save("out/rows.csv")))
    assert [row["prompt"] for row in rows[:7]] == [*(f"'{text}" for text in FORMULAS), "-2.5", 'é,"\n']
    lines = evaluation.save(evaluation.save("rows.jsonl")).read_text(encoding="utf-8").splitlines()
    assert [(row["prompt"], row["right"]) for row in map(json.loads, lines)] == [(text, True) for text in prompts]
    Path("mine.csv").write_text("prompt,answer\nHi,Ho\n")
    for path, words in (("mine.csv", "did not write it"), ("rows.xlsx", "ends in .csv or .jsonl")):
        with pytest.raises(nbt.ToolkitError, match=words):
            evaluation.save(path)
    assert len(read_csv("mine.csv")) == 1 and len(read_csv(evaluation.save("mine.csv", overwrite=True))) == 24


@pytest.mark.parametrize(
    ("name", "content", "flags", "kept"),
    [
        ("in.csv", "id,prompt\n=7,What colour is snow?\n", (), {"id": "'=7"}),
        ("in.csv", "id,body\n7,What colour is snow?\n", ("--prompt", "body"), {"id": "7", "body": QUESTION}),
        ("in.txt", "What colour is snow?\n", (), {}),
        ("in.jsonl", json.dumps(tiny.chat("What colour is snow?", "red")), (), {"expected": "red"}),
    ],
)
def test_the_generate_command_reads_and_writes_rows(learned, capsys, name, content, flags, kept):
    Path(name).write_text(content)
    command = ["generate", str(learned[1].directory), "--input", name, "--output", "out.csv", *flags]
    assert main(command) == 0
    assert read_csv("out.csv") == [{"prompt": "What colour is snow?", "answer": "white"} | kept]
    assert main(command) == 2 and "--overwrite" in capsys.readouterr().err


def test_a_prompt_may_follow_an_option(learned, capsys):
    command = ["generate", str(learned[1].directory), "--max-new-tokens", "9"]
    assert (main(command), main([*command, "What colour is snow?"]), capsys.readouterr().out) == (2, 0, "white\n")
