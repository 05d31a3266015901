import dataclasses
import re
from pathlib import Path

import pytest

import nbtoolkit as nbt
from nbtoolkit.widgets.report import save_report
from tests import pipeline, tiny


@pytest.fixture(scope="module")
def evaluation(tiny_model, tmp_path_factory):
    model, _ = pipeline.trained(tiny_model(), max_steps=2, output_dir=str(tmp_path_factory.mktemp("runs")))
    rows = [*tiny.colour_rows(6), tiny.chat("<script>alert(1)</script> é", "<b>no</b>")]
    return nbt.evaluate(model, rows, max_new_tokens=2, progress=None)


def test_it_stands_alone_with_the_curve_and_every_answer_as_text(evaluation):
    page = save_report(evaluation, "out/report.html").read_text(encoding="utf-8")
    assert {address[:22] for address in re.findall(r'(?:src|href)="([^"]*)', page)} == {"data:image/png;base64,"}
    assert "in 2 steps" in page
    assert all(f"{scores.loss:.3f}" in page for scores in (evaluation, evaluation.base))
    assert all(thing in page for thing in tiny.COLOURS)
    assert "&lt;script&gt;alert(1)&lt;/script&gt; é" in page
    assert "&lt;b&gt;no" in page


@pytest.mark.parametrize("directory", [None, Path("gone")])
def test_without_a_run_it_says_why_there_is_no_curve(evaluation, directory):
    page = save_report(dataclasses.replace(evaluation, run_directory=directory), "report.html").read_text()
    assert "no loss curve" in page


def test_it_replaces_a_report_and_nothing_else_unless_told(evaluation):
    assert save_report(evaluation, "report.html") == save_report(evaluation, "report.html")
    Path("mine.html").write_text("mine")
    Path("noted.html").write_text(save_report(evaluation, "noted.html").read_text() + "<p>Row 3 is wrong.</p>")
    for path, message in (
        ("mine.html", "did not write it"),
        ("noted.html", "changed since"),
        (".", "must name a file"),
        ("mine.html/x.html", "Cannot write"),
    ):
        with pytest.raises(nbt.ToolkitError, match=message):
            save_report(evaluation, path)
    assert Path("mine.html").read_text() == "mine"
    assert "<html" in save_report(evaluation, "mine.html", overwrite=True).read_text()
    for name in ("scores.csv", "scores.JSONL", "scores.pdf"):
        with pytest.raises(nbt.ToolkitError, match="is an HTML page"):
            save_report(evaluation, name)


def test_grpo_is_charted_by_its_reward(tiny_model):
    options = {"num_generations": 2, "max_completion_length": 2}
    fields = {"method": "grpo", "rewards": ["exact_match"], "method_options": options, "max_steps": 2, "batch_size": 2}
    model, _ = pipeline.trained(tiny_model(), **fields)
    evaluation = nbt.evaluate(model, tiny.colour_rows(2), forgetting=False, progress=None)
    page = save_report(evaluation, "report.html").read_text()
    assert "Curve of the reward" in page and "Loss curve" not in page
