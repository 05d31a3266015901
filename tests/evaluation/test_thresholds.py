"""`threshold`, against models whose true accuracy at each confidence is known, and on a trained one."""

import csv
import dataclasses
import json
from pathlib import Path

import numpy as np
import pytest

import nbtoolkit as nbt
from nbtoolkit.cli import main
from nbtoolkit.evaluation import scoring
from nbtoolkit.evaluation.scores import Evaluation
from nbtoolkit.evaluation.thresholds import Classified, CoverageCurve, described
from nbtoolkit.widgets.wording import for_widgets
from tests import pipeline, tiny

# The chance that an answer of a given confidence is right.
TRUTHS = {
    "calibrated": lambda confidence: confidence,
    "overconfident": lambda confidence: confidence**3,
    "wrong labels in the test rows": lambda confidence: 0.96 * confidence,
    "confidence says nothing": lambda confidence: np.full_like(confidence, 0.92),
}


@pytest.mark.parametrize("rows", [100, 300, 3000])
@pytest.mark.parametrize("truth", TRUTHS)
def test_the_promised_accuracy_holds_on_new_rows(truth, rows):
    random = np.random.default_rng(0)
    new = np.sort(random.beta(3, 0.5, 100_000))[::-1]
    true_accuracy = np.cumsum(TRUTHS[truth](new)) / np.arange(1, len(new) + 1)
    trials = 300
    broken = flattered = 0
    coverages = []
    for _ in range(trials):
        confidences = random.beta(3, 0.5, rows)
        curve = CoverageCurve(confidences, random.random(rows) < TRUTHS[truth](confidences))
        flattered += any(true_accuracy[(curve.coverage[curve.observed >= 0.95] * (len(new) - 1)).astype(int)] < 0.95)
        if found := curve.threshold(0.95):
            assert found.rows == (confidences >= found.confidence).sum() and found.accuracy >= 0.95
            accepted = np.count_nonzero(new >= found.confidence)
            broken += true_accuracy[accepted - 1] < found.accuracy
            coverages.append(accepted / len(new))
    assert broken <= 0.1 * trials < flattered / 2  # The accuracy on the rows themselves would mislead.
    if truth == "calibrated" and rows == 3000:  # Nor is it needlessly cautious.
        assert len(coverages) == trials and np.mean(coverages) > 0.9 * np.mean(true_accuracy >= 0.95)


def test_equal_confidences_stay_together_and_the_number_is_short():
    curve = CoverageCurve([0.999912] * 70 + [0.99971] * 70, [True] * 110 + [False] * 30)
    assert curve.threshold(0.95)[:2] == (0.9999, 0.5)


@pytest.mark.parametrize(
    ("rows", "accuracy", "words"),
    [
        ([Classified("a", 0.9, True)] * 70, 0.95, "at least 0.9. Those are 100% of the rows (70 of 70)"),
        ([Classified("a", 0.9, True)] * 20, 0.95, "at least 62 held-out rows"),
        ([Classified("a", 0.9, True)] * 60, 1, "No number of rows"),
        ([Classified("a", 0.9, n > 1) for n in range(70)], 0.95, "could be chance"),
        ([Classified("a", 0.9, False)] * 70, 0.95, "at no confidence"),
        ([Classified("a", 0.9, None)] * 60, 0.95, "not trained on"),
        ([Classified()] * 60, 0.95, "seldom gives a label"),
    ],
)
def test_it_says_why_there_is_no_threshold(rows, accuracy, words):
    assert words in described(rows, accuracy)


@pytest.fixture(scope="module")
def evaluated(tiny_model, tmp_path_factory):
    """A model, its run, and its evaluation on a file whose line 2 is a training row and whose line 4 is mislabelled."""
    folder = tmp_path_factory.mktemp("thresholds")
    things = list(tiny.COLOURS.items())
    rows = [{"text": f"{n} {things[n % 6][0]}", "label": things[n % 6][1]} for n in range(100, 196)]
    data = nbt.load_data(rows[:60], prompt="text", response="label", progress=None)
    model, run = pipeline.trained(tiny_model(), data=data, max_steps=70, learning_rate=1e-2, output_dir=str(folder))
    lines = [f"{row['text']},{row['label']}" for row in rows[59:]]
    lines[1] = f"{rows[60]['text']},no such colour"
    (folder / "test.csv").write_text("\n".join(["text,label", lines[0], "", *lines[1:]]))
    test = nbt.load_data(folder / "test.csv", prompt="text", response="label", progress=None).shuffle()
    return model, run, test, nbt.evaluate(model, test, forgetting=False, progress=None)


def test_it_goes_by_classify_on_the_rows_that_were_not_trained_on(evaluated):
    model, run, test, evaluation = evaluated
    labels = nbt.classify(model, test, progress=None)
    assert [row.confidence for row in evaluation.classified] == pytest.approx([label.confidence for label in labels])
    found = evaluation.threshold(0.7)
    unseen = [(label, test[index]) for index, label in enumerate(labels) if test.places[index].number != 2]
    rights = [label == row["messages"][-1]["content"] for label, row in unseen if label.confidence >= found.confidence]
    assert (found.coverage, found.observed) == pytest.approx((len(rights) / 36, np.mean(rights)))
    assert 0.7 <= found.accuracy < found.observed and evaluation.threshold(0.95) is None
    reopened = nbt.list_runs(run.directory.parent)[0].evaluation
    assert reopened.threshold(0.7) == found and reopened.places == evaluation.places
    assert for_widgets(reopened.verdict) == for_widgets(evaluation.verdict)


def test_a_model_that_seldom_writes_a_label_is_classified_on_as_many_rows_as_are_quick(tiny_model, monkeypatch):
    model, rows = pipeline.loaded(tiny_model()), pipeline.numbered(44, labels=22)
    monkeypatch.setattr(scoring, "_MOST_SCORED_IN_FULL", 22 * 10)
    evaluation = nbt.evaluate(model, rows, forgetting=False, max_new_tokens=2, progress=None)
    assert evaluation.scores["valid_label"] == 0 and evaluation.coverage_curve.total == 10


def test_the_wrong_rows_are_saved_with_their_lines(evaluated):
    evaluation = evaluated[-1]
    with evaluation.save("wrong.csv", wrong_only=True).open(encoding="utf-8-sig") as file:
        rows = list(csv.DictReader(file))
    assert len(rows) == evaluation.are_right.count(False) and {row["right"] for row in rows} == {"false"}
    (planted,) = [row for row in rows if row["expected"] == "no such colour"]
    assert planted["line"] == "4" and 0 < float(planted["confidence"]) <= 1
    view = nbt.Comparison(evaluation)
    view._filter.value = "Wrong answers"
    assert ">Line<" in view._table.value and f">{rows[0]['line']}</td>" in view._table.value
    for page in (view.children[0].value, nbt.save_report(evaluation, "report.html").read_text()):
        assert 'alt="Accuracy against coverage' in page and "Confusion matrix" in page


def test_the_command_finds_the_same_threshold(evaluated, capsys):
    _, run, _, evaluation = evaluated
    command = ["evaluate", str(run.directory), str(run.directory.parent / "test.csv"), "--no-forgetting", "--accuracy"]
    assert main([*command, "0.7", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["threshold"] == pytest.approx(evaluation.threshold(0.7)._asdict())
    assert main([*command, "95"]) != 0 and "such as 0.95" in capsys.readouterr().err


def test_bad_input(evaluated):
    evaluation = evaluated[-1]
    for accuracy in (95, 0, "high", None, True, float("nan")):
        with pytest.raises(nbt.ToolkitError, match=r"such as 0\.95"):
            evaluation.threshold(accuracy)
    free_text = dataclasses.replace(evaluation, task="free text", classified=(), are_right=None)
    with pytest.raises(nbt.ToolkitError, match="scored as free text"):
        free_text.threshold(0.9)
    with pytest.raises(nbt.ToolkitError, match="Save all"):
        free_text.save("wrong.csv", wrong_only=True)


def test_stored_evaluations_of_both_formats_open():
    def opened(file):
        return Evaluation.from_record(json.loads(file.read_bytes())["evaluation"])

    tests = Path(__file__).parents[1]
    first = opened(min(tests.glob("training/format_3/finished/*/evaluations/*.json")))
    assert "Prompt" in nbt.Comparison(first)._table.value and first.save("first.csv").exists()
    with pytest.raises(nbt.ToolkitError, match="Evaluate the model again"):
        first.threshold(0.9)
    second = opened(tests / "evaluation" / "evaluation_format_2.json")
    assert second.threshold(0.7).rows >= 30 and second.places.unit == "line"
