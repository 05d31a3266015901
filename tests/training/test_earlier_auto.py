"""Runs that began when "auto" stood for other values."""

import shutil
from pathlib import Path

import pytest

import nbtoolkit as nbt
from nbtoolkit.model import replanning
from tests.pipeline import Events, interrupt, numbered

HERE = Path(__file__).parent
# Never to be regenerated: a run with these fields on 136 rows of 21 labels, which the release of run format 2 stopped
# after step 98 of 102. That release went on to these losses.
FROZEN = HERE / "auto_format_2"
FIELDS = {"learning_rate": "auto", "epochs": "auto", "batch_size": 4, "lora_rank": 2, "output_dir": "interrupted"}
LAST_LOSSES = [4.668116, 4.726741, 4.647898, 4.661309]


@pytest.fixture
def recipe():
    shutil.copytree(HERE / "format_1" / "model", "model")
    return nbt.Recipe("model", device="cpu", dtype="fp32", **FIELDS)


def begun(model, **arguments):
    """The run that `train` takes, stopped after its second step."""
    with pytest.raises(nbt.TrainingInterrupted) as stop:
        nbt.train(model, numbered(136, 21), progress=Events(at_step=2, do=interrupt), **arguments)
    return stop.value.run


@pytest.mark.parametrize("from_its_folder", [False, True])
def test_a_released_run_goes_on_as_it_began(recipe, from_its_folder):
    shutil.copytree(FROZEN, ".", dirs_exist_ok=True)
    (old,) = nbt.list_runs("interrupted")
    model = nbt.load(old.recipe if from_its_folder else recipe, progress=None)
    events = Events()
    run = nbt.train(model, numbered(136, 21), progress=events)
    assert run.directory == old.directory and events.steps == [99, 100, 101, 102] and "epochs=3" in events.notes
    assert run.losses[98:] == pytest.approx(LAST_LOSSES, rel=1e-5)
    assert run.history[-1].learning_rate == pytest.approx(run.history[0].learning_rate / 102)
    after_a_failed_check = replanning.replan_as_loaded(model)
    assert (after_a_failed_check.steps, after_a_failed_check.warmup) == (102, 0)

    events = Events()
    assert nbt.train(model, numbered(136, 21), progress=events).directory == old.directory and not events.steps
    afresh = begun(model, resume=False)
    assert afresh.record.total_steps == 170 and model.plan.warmup == (0 if from_its_folder else 0.1)


def test_a_run_that_was_asked_for_the_earlier_values_is_another_run(recipe):
    explicit = begun(nbt.load(recipe.replace(epochs=3, warmup=0), progress=None))
    automatic = begun(nbt.load(recipe, progress=None))
    assert (explicit.record.total_steps, automatic.record.total_steps) == (102, 170)
    peak = explicit.history[0].learning_rate
    assert [step.learning_rate for step in automatic.history] == pytest.approx([0, peak / 17])
    assert "warmup_steps=17" in nbt.save_code(automatic, "train.py", progress=None).read_text()
