"""What a new Workbench finds of an earlier one's runs."""

import dataclasses
import json
from pathlib import Path

import nbtoolkit as nbt
from tests.widgets.test_workbench import bench, click, new_bench, pause, step  # noqa: F401

# ruff: noqa: F811


def test_the_evaluation_is_shown_again_without_loading_a_model(bench, new_bench):
    click(bench, "Train", "Evaluate")
    evaluation = bench.evaluation
    bench.close()

    later = new_bench()
    assert later.evaluation == evaluation and later.evaluation is not evaluation
    assert evaluation.verdict in repr(step(later, "Evaluate")) and "95% interval" in later.static_html()


def test_a_run_of_format_2_keeps_its_held_out_rows_where_prompts_repeat(bench, new_bench, pause):
    """Such a run drew single rows, and its note does not say so."""
    Path("repeated.csv").write_text("left,right\n" + "".join(f"Is {n % 7} even?,{n}\n" for n in range(21)))
    bench._data_step.restore(dataclasses.replace(bench._held_out.choice, source="repeated.csv", by_prompt=False))
    paused = click(bench, "Train")
    bench.close()
    note = json.loads((paused.directory / "workbench.json").read_text())
    del note["choice"]["by_prompt"], note["choice"]["dropped"], note["rows"]
    (paused.directory / "workbench.json").write_text(json.dumps(note))
    (paused.directory / "trained_rows.safetensors").unlink()

    data = nbt.load_data("repeated.csv", prompt="left", response="right")
    own_rows = data.split(test_size=0.2, by_prompt=False)[1]
    later = new_bench()
    assert later._held_out.split.test != own_rows
    assert click(later, "Resume").directory == paused.directory and later.run.status == "finished"
    later.close()

    last = new_bench()
    click(last, "Evaluate")
    assert last.evaluation.expected == tuple(row["messages"][-1]["content"] for row in own_rows)
    assert last.evaluation.trained_rows == len(own_rows)
