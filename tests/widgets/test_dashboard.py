import shutil
import threading
from pathlib import Path

import nbtoolkit as nbt
from nbtoolkit.events import Note, Step, TrainingStarted
from nbtoolkit.widgets.dashboard import Dashboard
from tests.pipeline import colours, loaded


def test_it_shows_progress_time_left_speed_and_the_curve():
    dashboard = Dashboard()
    dashboard(TrainingStarted("runs/x", "cpu", 100, losses=(3.0,), predicted_peak_bytes=2**30))
    dashboard(Step(2, 100, 2.5, 1e-3, tokens=600, seconds=2.0, eval_loss=2.75))
    dashboard(Note("<script>", "warning"))
    for words in ("step 2 of 100", "loss 2.500", "held-out loss 2.750", "300 tokens a second", "3 min 16 s left"):
        assert words in dashboard.status.value
    assert dashboard.bar.value == 2 and "3.000 to 2.500 in 2 steps" in dashboard.chart.value
    assert dashboard.gauge.predicted_peak == 2**30 and "&lt;script&gt;" in dashboard.notes.value
    dashboard.finish()
    assert repr(dashboard).startswith("Stopped") and "when training ended" in repr(dashboard.gauge)


def test_stored_samples_of_format_1_are_shown():
    shutil.copy(Path(__file__).with_name("samples_format_1.json"), "samples.json")
    dashboard = Dashboard()
    dashboard(TrainingStarted(".", "cpu", 2))
    dashboard.finish()
    assert "Blau, &lt;b&gt;grün" in dashboard.samples.value


def test_the_buttons_stop_and_resume_a_background_run(tiny_model):
    dashboard, model, shown = Dashboard(), loaded(tiny_model(), max_steps=5), threading.Event()

    def listen(event):
        if isinstance(event, Step):
            assert shown.wait(60)
        dashboard(event)
        if isinstance(event, Step) and event.step == 2:
            dashboard.stop_button.click()

    run = nbt.train(model, colours(), background=True, progress=listen)
    dashboard.follow(run.controls)
    shown.set()
    assert (
        run.wait().status == "interrupted" and dashboard.stop_button.disabled and not dashboard.resume_button.disabled
    )
    dashboard.resume_button.click()
    assert run.wait().status == "finished" and dashboard.losses == run.losses and len(run.losses) == 5
    assert repr(dashboard).startswith("Finished") and dashboard.resume_button.disabled
