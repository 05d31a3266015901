"""Copy the notebooks, each with a last cell that checks its results: ``python -m tests.notebook_checks FOLDER``.

The checks hold for the examples as they are written. They stay out of the notebooks, whose readers change the examples.
With ALL_CASES=1 all copies use real models. Otherwise only the first does, for a few steps, and the others a tiny one.
"""

import os
import sys
from pathlib import Path

import nbformat

from nbtoolkit.pretrained.hub import EXAMPLE
from tests import pictures, tiny

NOTEBOOKS = sorted((Path(__file__).parents[1] / "notebooks").glob("*.ipynb"))

# What holds with any model.
CHECKS = {
    "01": """
assert scores.loss < scores.base.loss
assert panel.value.quantization == plan.quantization == model.quantization == quantization
assert quantization == "none" or len(rounded.unique()) <= 16 < len(exact.unique())
assert B.any() and trained == model.module.get_nb_trainable_parameters()[1] - parameters
""",
    "02": """
assert machine.cpu.cores >= 1 and 0 < machine.cpu.free_bytes <= machine.cpu.total_bytes
assert gauge.reading.peak > 256 * 2**20
assert "autocast" in finding.fix
assert any("HSA_OVERRIDE_GFX_VERSION=10.3.0" in finding.fix for finding in findings)
""",
    "03": """
assert answers[:4] == ["cards", "payments", "007", "N/A"]
assert "€12" in example[1]["messages"][1]["content"] and len(example.skipped) == 1
counts = nbt.DataPreview(data, MODEL, max_length=64).findings.to_dict()
assert (counts["empty_answers"], counts["duplicates"], counts["prompt_too_long"]) == (1, 1, 1)
assert nbt.load_data("cleaned/tickets-train.jsonl") == train
""",
    "04": """
assert all(0 < p.seconds_range[0] <= p.seconds <= p.seconds_range[1] for p in (here, *cards.values()))
assert [plan.dtype for plan in cards.values()] == ["fp16", "bf16", "bf16"]
assert tight.fits and not table[-1, 0].fits and table[-1, 4].fits
""",
    "05": """
assert nbt.generate(model, question, schema=schema).count("urgent") == 1
assert evaluation.loss < evaluation.base.loss
assert (merged / "config.json").exists() and (exports / "tuned.gguf").exists()
assert "SFTTrainer" in script.read_text(encoding="utf-8")
""",
    "06": """
assert len(pairs) == 6 and all(abs(one - several) < 0.02 for one, several in pairs)
assert together.record.settings["sharding"] and job.plan.fits
""",
    "07": """
assert (second.parent, third.parent) == (str(first.directory), str(second.directory))
assert "preference_accuracy" in preferences.scores
assert "rewards/right_fields/mean" in third.metrics[0] and "reward" in rewards.scores
assert rewards.before is not rewards.base and "reward" in rewards.before.scores
""",
    "08": """
losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
assert losses[-1] < losses[0] and model.device == setup.device
assert getattr(model, "is_loaded_in_4bit", False) == ("nf4" in panel.quantization.available)
""",
    "09": """
assert len(test_data) and {row.group for row in test_data.provenance} <= {row.group for row in train_data.provenance}
assert name in (run.adapter_path / "README.md").read_text(encoding="utf-8") and "judged" in evaluation.scores
""",
    "10": """
assert len(data.images) == len(data) and plan.image_size == model.trained.kinds.image_size
assert evaluation.loss < evaluation.base.loss and len(evaluation.images) == len(test_data)
""",
}
# What only a real model gives.
REAL_CHECKS = {
    "01": """assert scores.outcome == "better" and scores.exact_match >= scores.baselines["prompted"] + 0.2""",
    "04": """
assert tight.memory.peak_bytes < nbt.plan(long_rows, machine="colab-t4").memory.peak_bytes
assert not hopeless.fits
""",
    "07": "assert second.losses[-1] < second.losses[0]",
    "08": """assert all(json.loads(answer(question))["team"] in PROBLEMS for question in questions)""",
    "10": "assert evaluation.exact_match >= 0.85",
}

_STAND_IN_TEACHER = f"""
import contextlib, sys
sys.path.append({str(Path(__file__).parents[1])!r})
from tests import endpoints
from tests.synthesis import common
servers = contextlib.ExitStack()
url = servers.enter_context(endpoints.serving(common.teacher)).url
"""
# What would take minutes and is measured elsewhere: by `make demo`, or in benchmarks/method_results.py.
REAL_EDITS = {
    "01": {'epochs="auto",': 'epochs="auto", max_steps=50,'},
    "05": {"nbt.evaluate(model, test_data,": "nbt.evaluate(model, test_data[:4], forgetting=False,"},
    "07": {
        "max_steps=20": "max_steps=3, verify=False",
        "max_steps=12": "max_steps=1, batch_size=2, verify=False",
        "test_pairs)\n": "test_pairs[:4], forgetting=False)\n",
        "(model, test_data)": "(model, test_data[:4], forgetting=False)",
    },
    "08": {"max_steps=40": "max_steps=15"},
    "09": {
        'url = os.getenv("TEACHER_URL")': _STAND_IN_TEACHER,
        "epochs=8": "max_steps=2, verify=False",
        "test_data, judge=teacher, max_new_tokens=32": "test_data[:6], judge=teacher, max_new_tokens=4",
    },
}
QUICK_EDITS = REAL_EDITS | {
    "01": {
        'epochs="auto",': 'epochs="auto", max_steps=3, batch_size=2, verify=False,',
        "max_new_tokens=16": "max_new_tokens=2",
        "evaluate(model, test_data)": "evaluate(model, test_data[:2], max_new_tokens=2, forgetting=False)",
    },
    "02": {"nbt.selftest(device=device.chosen)": "# tests/test_selftest.py runs the self-test."},
    "03": {"max_length=64": "max_length=128"},  # The tiny tokenizer has about one token for each letter.
    "06": {'dtype="fp32",': 'dtype="fp32", verify=False,'},
    "07": REAL_EDITS["07"]
    | {
        '"tickets_train"))': '"tickets_train"))[:24]',
        "forgetting=False": "forgetting=False, max_new_tokens=4",
    },
    "08": {"max_steps=40": "max_steps=4"},
    "10": {
        "range(120)": "range(6)",
        "test_size=40": "test_size=2",
        "epochs=3": "epochs=3, image_size=32, verify=False",
        "forgetting=False": "forgetting=False, max_new_tokens=4",
        "max_new_tokens=64": "max_new_tokens=4",
    },
}


def edited(notebook, edits):
    """The notebook without outputs, and with each old text in its code replaced. An edit must find its text."""
    cells = [cell for cell in notebook.cells if cell.cell_type == "code"]
    for cell in cells:
        cell.update(outputs=[], execution_count=None)
    for old, new in edits.items():
        assert any(old in cell.source for cell in cells), f"No cell has {old!r}."
        for cell in cells:
            cell.source = cell.source.replace(old, new)
    return notebook


def checked_copy(path, tiny_model=None):
    """A notebook, shortened and with its checks. With a tiny model's folder, it is the quick copy."""
    number = path.name[:2]
    notebook = nbformat.read(path, as_version=4)
    checks = [CHECKS[number]] if tiny_model else [CHECKS[number], REAL_CHECKS.get(number, "")]
    notebook.cells.append(nbformat.v4.new_code_cell("\n".join(check.strip() for check in checks)))
    edits = (QUICK_EDITS if tiny_model else REAL_EDITS).get(number, {})
    if tiny_model and number == "10":
        edits = edits | {
            '"HuggingFaceTB/SmolVLM-256M-Instruct"': repr(pictures.build_model(Path(tiny_model, "seeing")))
        }
    elif tiny_model and int(number) >= 3:
        edits = edits | {f'"{EXAMPLE}"': repr(tiny_model)}
    return edited(notebook, edits)


def write_copies(folder):
    """Each copy gets a folder of its own, so that none finds the runs of another."""
    tiny_model = None
    if not os.environ.get("ALL_CASES"):
        tiny_model = tiny.build_model(folder.resolve() / "tiny", max_position_embeddings=8192)
    for path in NOTEBOOKS:
        copy = folder / path.name[:2] / path.name
        copy.parent.mkdir(parents=True, exist_ok=True)
        nbformat.write(checked_copy(path, tiny_model), copy)


if __name__ == "__main__":
    write_copies(Path(sys.argv[1]))
