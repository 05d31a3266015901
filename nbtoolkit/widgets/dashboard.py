"""Progress in a notebook: notes as lines, a bar for a slow task, and the `Dashboard` for training.

`NotebookProgress` listens to a call in a cell, and `ProgressLog` to a call that a widget makes. `DashboardCallback`
uses the dashboard without the pipeline, so this module imports the data and run packages only where it needs them.
"""

from __future__ import annotations

import collections
import contextlib
import html
import json
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING
from urllib.parse import quote

import ipywidgets
from IPython.display import DisplayHandle, display

from nbtoolkit.common import kernel, markup
from nbtoolkit.common.files import WriteError, write_text
from nbtoolkit.common.units import format_seconds
from nbtoolkit.events import HEADLINES, Event, Note, Progress, Sampled, Step, TrainingStarted, headline
from nbtoolkit.widgets.base import (
    PANEL_STYLE,
    Panel,
    as_html,
    batched_updates,
    is_visible,
    set_visible,
    threads_can_draw,
)
from nbtoolkit.widgets.charts import loss_chart, metric_chart
from nbtoolkit.widgets.gauge import MemoryGauge
from nbtoolkit.widgets.wording import for_widgets

if TYPE_CHECKING:
    from nbtoolkit.runs.run import Run
    from nbtoolkit.training.background import Background

_SECONDS_BEFORE_BAR = 1.0
_BAR_REDRAW_SECONDS = 0.2
# After each redraw of the dashboard, this many times its cost goes to training before the next, up to a limit.
_WORK_PER_REDRAW = 150
_MOST_SECONDS_BETWEEN_REDRAWS = 15
# The speed and the time left are averaged over so many steps.
RECENT_STEPS = 20
# The file in a run's folder that keeps the sampled answers which the dashboard showed last.
_SAMPLES = "samples.json"


class NotebookProgress:
    """The listener for a call in a notebook cell. It writes to the cell's output."""

    def __init__(self) -> None:
        self._dashboard: Dashboard | None = None
        self._bar: DisplayHandle | None = None
        self._next_draw = time.monotonic() + _SECONDS_BEFORE_BAR

    def __call__(self, event: Event) -> None:
        if isinstance(event, TrainingStarted):
            self._show_dashboard()
        is_in_background = self._dashboard is not None and self._dashboard.is_in_background
        if isinstance(event, Note) and not is_in_background:
            # As an output of its own, a note stays in the saved notebook. A background run has no cell to write to.
            display(_note_output(event.severity, event.message), raw=True)
        elif self._dashboard:
            self._dashboard(event)
        elif isinstance(event, Progress) and time.monotonic() >= self._next_draw:
            self._next_draw = time.monotonic() + _BAR_REDRAW_SECONDS
            if self._bar is None:
                self._bar = _empty_output()
            self._bar.update({"text/html": _progress_bar(event), "text/plain": ""}, raw=True)

    def late_warning(self, describe: Callable[[], str]) -> Callable[[], None]:
        """Keep a place in this cell's output, and return a function that writes `describe()` there.

        `train` uses it to say that a control panel was changed during Run All, which the kernel hears of afterwards.
        """
        output = _empty_output()
        return lambda: output.update(_note_output("warning", describe()), raw=True)

    def follow(self, controls: Background) -> None:
        """Show the dashboard of a background run, with its buttons."""
        self._show_dashboard().follow(controls)

    def show_finished(self, run: Run) -> None:
        """Show the dashboard of a run that had finished before this call. One that trained now has its own."""
        if self._dashboard is None and run.status == "finished":
            dashboard = Dashboard()
            dashboard.finish(run=run)
            self._show_dashboard(dashboard)

    def close(self) -> None:
        self._remove_bar()
        if self._dashboard:
            self._dashboard.finish()

    def _show_dashboard(self, dashboard: Dashboard | None = None) -> Dashboard:
        if self._dashboard is None:
            self._remove_bar()
            self._dashboard = dashboard or Dashboard()
            display(self._dashboard)
        return self._dashboard

    def _remove_bar(self) -> None:
        if self._bar is not None:
            self._bar.update({"text/plain": ""}, raw=True)
            self._bar = None


class ProgressLog(ipywidgets.VBox):
    """The listener for a call that a widget makes, where there is no cell to write to."""

    def __init__(self) -> None:
        self._notes = ipywidgets.HTML()
        self._bar = ipywidgets.HTML()
        self._next_draw = 0.0
        super().__init__([self._notes, self._bar])

    def __call__(self, event: Event) -> None:
        if isinstance(event, Note):
            self._notes.value += markup.notice(event.severity, for_widgets(event.message))
        elif isinstance(event, Progress) and time.monotonic() >= self._next_draw:
            self._next_draw = time.monotonic() + _BAR_REDRAW_SECONDS
            self._bar.value = _progress_bar(event)

    def begin(self) -> None:
        """Show that a new call is under way."""
        self.clear_notes()
        self._bar.value = markup.muted("Working…")

    def clear_notes(self) -> None:
        self._notes.value = ""

    def remove_bar(self) -> None:
        self._bar.value = ""


class Dashboard(Panel):
    """The live view of a training run: its step, speed, curves and memory.

    It is a listener, and redraws on events, because some front ends show no update that comes from another thread.
    """

    def __init__(self) -> None:
        super().__init__()
        self.status = ipywidgets.HTML()
        self.bar = ipywidgets.IntProgress(max=1, layout={"width": "auto", "margin": "0 2px"})
        self.chart = ipywidgets.HTML()
        self.samples = ipywidgets.HTML()
        self.gauge: MemoryGauge | None = None
        self.stop_button = ipywidgets.Button(description="Stop", tooltip="Save and pause the run")
        self.resume_button = ipywidgets.Button(description="Resume", disabled=True)
        self._stop_hint = ipywidgets.HTML(markup.muted("Stop saves and pauses the run. You can resume it later."))
        self.buttons = ipywidgets.HBox([self.stop_button, self.resume_button, self._stop_hint])
        self.buttons.layout.align_items = "center"
        set_visible(self.buttons, False)
        self.notes = ipywidgets.HTML()

        self._state = "Preparing"
        self.losses: list[float] = []
        self.logged_steps: list[int] | None = None
        """The step of each of the `losses`, unless every step has one."""
        self._eval_losses: dict[int, float] = {}
        self._metrics: list[dict[str, float]] = []
        self._sampled = Sampled(0, ())
        self._recent_steps: collections.deque[Step] = collections.deque(maxlen=RECENT_STEPS)
        self._directory: Path | None = None
        self._page: ProgressPage | None = None
        self._status_throttle = _RedrawThrottle()
        self._chart_throttle = _RedrawThrottle()
        self._draw_status()
        self.show(self.status, self.bar, self.chart, self.samples, self.buttons, self.notes)

    def __call__(self, event: Event) -> None:
        if isinstance(event, Note):
            self.notes.value += markup.notice(event.severity, event.message)
        elif isinstance(event, TrainingStarted):
            with batched_updates():
                self._on_start(event)
        elif isinstance(event, Step):
            self._on_step(event)
        elif isinstance(event, Sampled):
            self._sampled = event

    @property
    def steps_done(self) -> int:
        return len(self.losses)

    @property
    def is_in_background(self) -> bool:
        """Whether the dashboard follows a background run."""
        return is_visible(self.buttons)

    def follow(self, controls: Background, on_change: Callable[[], None] = lambda: None) -> None:
        """Show the buttons of a background run, and call `on_change` whenever it starts or ends.

        A blocking run has no buttons, because a click cannot reach it.
        """

        def stop(button: object) -> None:
            self.stop_button.disabled = True
            self._state = "Stopping"
            self._draw_status()
            controls.request_stop()

        def resume(button: object) -> None:
            self.notes.value = ""
            controls.resume()

        def started_or_ended() -> None:
            status = controls.run.status
            self.stop_button.disabled = status != "running"
            self.resume_button.disabled = status in ("running", "finished")
            set_visible(self._stop_hint, status == "running")
            set_visible(self.buttons, status != "finished")
            if status != "running":
                self.finish(status.capitalize(), controls.run)
            on_change()

        self.stop_button.on_click(self.guarded(stop))
        self.resume_button.on_click(self.guarded(resume))
        set_visible(self.buttons, True)
        controls.on_change = started_or_ended
        if not threads_can_draw():
            self(Note("Colab shows no progress of a background run. Look at `run`, or train without background=True."))

    def finish(self, state: str | None = None, run: Run | None = None) -> None:
        """Draw the final state. With `run`, the curves are taken from it and not from the events."""
        if run:
            self.losses = run.losses
            self.bar.max = run.record.total_steps
            self._eval_losses = run.eval_losses
            self._metrics = [step.metrics for step in run.history if step.metrics]
            self._recent_steps.clear()
            self._recent_steps.extend(run.history)
            self._directory = run.directory
        self._keep_samples()
        if not state:
            state = "Finished" if self.steps_done == self._total_steps else "Stopped"
        self._state = "Stopped" if state == "Interrupted" else state
        with batched_updates():
            self._draw_chart()
            self._draw_samples()
            self._draw_status()
            if self.gauge:
                self.gauge.pause_remark = "when training ended"
                self.gauge.stop()

    def summary(self) -> str:
        parts = [self._state]
        if self._state != "Preparing":
            parts.append(f"step {self.steps_done:,} of {self._total_steps:,}")
        return " · ".join(parts + self._latest_results() + self._speed_and_time_left())

    def static_html(self) -> markup.Html:
        if not (self._page and self._state == "Training"):
            return super().static_html()
        when_saved = markup.muted(f"When this notebook was saved: {self.summary()}")
        return markup.tag("div", self._page.iframe(), when_saved, as_html(self.notes), style=PANEL_STYLE)

    @property
    def _total_steps(self) -> int:
        return self.bar.max

    @property
    def _latest_metrics(self) -> dict[str, float]:
        return self._metrics[-1] if self._metrics else {}

    def _on_start(self, event: TrainingStarted) -> None:
        self._state = "Training"
        self.losses = list(event.losses)
        self.bar.max = event.total_steps
        self._eval_losses = dict(event.eval_losses)
        self._metrics = list(event.metrics)
        self._recent_steps.clear()
        self._directory = Path(event.directory) if event.directory else None
        # Colab needs no page: it keeps a cell's output by itself.
        if not self.is_in_background and threads_can_draw():
            self._page = ProgressPage.of(event.directory)
        if self.gauge is None:
            self.gauge = MemoryGauge(device=event.device)
        self.gauge.predicted_peak = event.predicted_peak_bytes
        self.gauge.start()
        self.show(self.status, self.bar, self.chart, self.samples, self.gauge, self.buttons, self.notes)
        self._draw_status()

    def _on_step(self, step: Step) -> None:
        self.losses.append(step.loss)
        self._recent_steps.append(step)
        if step.metrics:
            self._metrics.append(step.metrics)
        if step.eval_loss is not None:
            self._eval_losses[step.step] = step.eval_loss
        self.redraw_if_due()

    def redraw_if_due(self) -> None:
        """Draw the curves and the figures again, as often as their cost allows."""
        if self.losses and self._chart_throttle.is_due():
            with self._chart_throttle.timed():
                self._draw_chart()
                self._draw_samples()
        if self._status_throttle.is_due():
            with self._status_throttle.timed(), batched_updates():
                self._draw_status()
                if self.gauge:
                    self.gauge.refresh()

    def _draw_status(self) -> None:
        self.bar.value = self.steps_done
        self.status.value = markup.tag("div", self.summary(), style="font-variant-numeric:tabular-nums;line-height:1.6")
        if self._page:
            self._page.write(self.status.value + self.chart.value)

    def _draw_chart(self) -> None:
        """Draw the headline metrics of DPO or GRPO, or else the loss."""
        if not self.losses:
            return
        charts = [
            metric_chart(self._metrics, name, title, self._total_steps, at=self.logged_steps)
            for name, title, _ in HEADLINES
            if name in self._latest_metrics
        ]
        if not charts:
            curves = {"training": self.losses}
            charts = [loss_chart(curves, eval_losses=self._eval_losses, steps=self._total_steps, at=self.logged_steps)]
        self.chart.value = "".join(charts)

    def _keep_samples(self) -> None:
        """Store the sampled answers in the run's folder. If this dashboard has seen none, take the stored ones."""
        if self._directory is None or not self._directory.is_dir():
            return
        path = self._directory / _SAMPLES
        # They are only for show, so neither a read-only disk nor a damaged file is an error.
        with contextlib.suppress(WriteError, OSError, ValueError, KeyError, TypeError):
            if self._sampled.answers:
                write_text(path, json.dumps({"step": self._sampled.step, "answers": self._sampled.answers}))
            else:
                stored = json.loads(path.read_bytes())
                answers = [(str(prompt), str(answer), float(reward)) for prompt, answer, reward in stored["answers"]]
                self._sampled = Sampled(int(stored["step"]), tuple(answers))

    def _draw_samples(self) -> None:
        """Show answers that GRPO has sampled."""
        if not self._sampled.answers:
            return
        from nbtoolkit.data.records import shortened

        rows = [
            (shortened(prompt, width=300), shortened(answer, width=300), f"{reward:.3g}")
            for prompt, answer, reward in self._sampled.answers
        ]
        caption = markup.muted(f"The best and the worst answer to a prompt of step {self._sampled.step:,}")
        self.samples.value = caption + markup.table(rows, ("Prompt", "Answer", "Reward"))

    def _latest_results(self) -> list[str]:
        """The last step's loss or headline metrics, and the last evaluation."""
        parts = []
        if self.losses:
            parts += [f"{title} {value}" for title, value in headline(self.losses[-1], self._latest_metrics).items()]
        if self._eval_losses:
            eval_loss = list(self._eval_losses.values())[-1]
            if "reward" in self._latest_metrics:  # With rewards, the held-out loss is the negated mean reward.
                parts.append(f"held-out reward {-eval_loss:.3f}")
            else:
                parts.append(f"held-out loss {eval_loss:.3f}")
        return parts

    def _speed_and_time_left(self) -> list[str]:
        steps = list(self._recent_steps)  # A copy, because a background run appends to it meanwhile.
        if not steps:
            return []
        seconds = sum(step.seconds for step in steps)
        tokens = sum(step.tokens for step in steps)
        parts = [f"{tokens / seconds:,.0f} tokens a second"]
        if self._state == "Training":
            steps_left = self._total_steps - self.steps_done
            parts.append(f"{format_seconds(steps_left * seconds / len(steps))} left")
        return parts


class ProgressPage:
    """A run's progress as a page in its folder, for a notebook that was reloaded during training.

    A busy kernel cannot hand its widgets to a reloaded notebook, and its updates no longer reach the cell. The Jupyter
    server can still serve a file, so the cell's saved output frames this page and keeps reloading it.
    """

    def __init__(self, path: Path, address: str) -> None:
        self._path = path
        self._address = address

    @classmethod
    def of(cls, run_directory: str) -> ProgressPage | None:
        """The page of a run. None unless it lies under the notebook's folder, where the server is sure to reach it."""
        if not (run_directory and kernel.in_notebook()):
            return None
        from nbtoolkit.runs.folder import PROGRESS

        path = Path(run_directory, PROGRESS).resolve()
        notebook_folder = Path(kernel.shell().starting_dir).resolve()
        if not path.is_relative_to(notebook_folder):
            return None
        return cls(path, quote(path.relative_to(notebook_folder).as_posix()))

    def write(self, content: str) -> None:
        """Replace the page with this HTML and the time of day."""
        style = f"margin:0;font:14px system-ui,sans-serif;color:{markup.GREY}"
        body = markup.tag("body", markup.Html(content), markup.muted(f"As of {time.strftime('%X %Z')}"), style=style)
        with contextlib.suppress(WriteError):  # The run reports a full disk by itself.
            write_text(self._path, f'<!doctype html><meta charset="utf-8">{body}')

    def iframe(self) -> markup.Html:
        """A frame that shows the page. It is lazy, so it loads nothing while the live widget hides it."""
        # The frame does the reloading, because Jupyter serves the page in a sandbox, whose own requests it refuses.
        reload = "setTimeout(() => this.src = this.src, 3000)"
        attributes = 'title="Training progress" loading="lazy" style="border:0;width:100%;height:300px"'
        return markup.Html(f'<iframe src="{html.escape(self._address)}" onload="{reload}" {attributes}></iframe>')


class _RedrawThrottle:
    """Spaces redraws out by what they cost, so that they take a small share of the training time."""

    def __init__(self) -> None:
        self._next_redraw = 0.0

    def is_due(self) -> bool:
        return time.perf_counter() >= self._next_redraw

    @contextlib.contextmanager
    def timed(self) -> Iterator[None]:
        """Measure the redraw in this block, and set the time of the next."""
        began = time.perf_counter()
        yield
        ended = time.perf_counter()
        self._next_redraw = ended + min(_WORK_PER_REDRAW * (ended - began), _MOST_SECONDS_BETWEEN_REDRAWS)


def _progress_bar(event: Progress) -> markup.Html:
    """A task's name and count over a thin bar. Without a total, the bar stays empty."""
    caption = f"{event.task}: {event.done:,}"
    share = 0.0
    if event.total:
        caption += f" of {event.total:,}"
        share = event.done / event.total
    filled = markup.tag("div", style=f"height:6px;background:{markup.BLUE};width:{share:.0%}")
    track = markup.tag("div", filled, style=f"background:{markup.SHADE};max-width:520px")
    return markup.muted(caption, track)


def _note_output(severity: str, message: str) -> dict[str, str]:
    """A note as a MIME bundle. An empty one shows nothing."""
    if not message:
        return {"text/plain": ""}
    return {"text/html": markup.notice(severity, message), "text/plain": message}


def _empty_output() -> DisplayHandle:
    """Add an output to the cell, to be filled later."""
    return display({"text/plain": ""}, raw=True, display_id=True)
