"""A judge in the Workbench's step Evaluate, by clicks alone."""

import re

import pytest

import nbtoolkit as nbt
from tests.browser.lab import needs_chromium, open_notebook
from tests.browser.test_workbench import MARKUP, Bench
from tests.endpoints import needs_openai, serving
from tests.evaluation.test_judge import NEW, fair
from tests.pipeline import trained

pytestmark = [needs_chromium, needs_openai, pytest.mark.further]

CELL = """import nbtoolkit as nbt
bench = nbt.Workbench(model={!r})
bench.picker.path.value = "rows.jsonl"
bench"""


def test_a_judges_reasons_are_shown_as_text(tiny_model, tmp_path):
    folder = tmp_path / "root"
    folder.mkdir()
    nbt.load_data(NEW[6:]).save(folder / "rows.jsonl")
    trained(tiny_model(), data=nbt.load_data(NEW[:6]), output_dir=folder / "runs", max_steps=1, verify=False)
    with (
        serving(lambda asked: fair(asked) | {"reason": MARKUP}) as server,
        open_notebook(folder, {"bench": CELL.format(tiny_model())}, width=800) as notebook,
    ):
        notebook.run("bench")
        bench = Bench(notebook)
        bench.open("Data")
        bench.choose("Hold out", "20%")
        bench.open("Evaluate")
        bench.choose("Judge", "A model on a server")
        bench.enter("Judge's URL", server.url)
        bench.enter("Its model", "stand-in")
        bench.click("Evaluate")
        bench.shows(re.compile(r"the share judged right.*The judge is stand-in", re.DOTALL))
        bench.shows(f"Judged wrong: {MARKUP}")
        assert bench.page.evaluate("window.hacked") is None
        assert {row["judge_reason"] for row in bench.downloaded_rows("all answers")} == {MARKUP}
