"""The steps that make a run: "Model and settings", and "Train", which also resumes a run that was paused."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

import ipywidgets

from nbtoolkit import hardware
from nbtoolkit.common import markup
from nbtoolkit.common.errors import ToolkitError
from nbtoolkit.methods import method_named
from nbtoolkit.widgets.base import hidden_line, set_line, set_visible
from nbtoolkit.widgets.control_panel import ControlPanel
from nbtoolkit.widgets.wording import for_widgets
from nbtoolkit.widgets.workbench.data_choice import RunNote, held_out_digest
from nbtoolkit.widgets.workbench.data_step import DataStep
from nbtoolkit.widgets.workbench.run_picker import RunPicker, describe_progress, version_of
from nbtoolkit.widgets.workbench.session import WorkbenchSession
from nbtoolkit.widgets.workbench.step import ATTENTION, DONE, RUNNING, TO_DO, StepStatus, WorkbenchStep

if TYPE_CHECKING:
    from nbtoolkit.model.handle import Model
    from nbtoolkit.planning import Plan
    from nbtoolkit.runs.run import Run

_CHANGED = 'The settings or the data have changed since the last run. Click "Train" to use them.'
_CHANGED_IN_TRAINING = "The settings or the data have changed. The run in training keeps those that it began with."


class SettingsStep(WorkbenchStep):
    """The control panel, and a button that runs the doctor."""

    title = "Model and settings"

    def __init__(self, panel: ControlPanel, run_picker: RunPicker) -> None:
        super().__init__()
        self._run_picker = run_picker
        self._panel = panel
        self.add_button("Check this machine", self._run_doctor)
        self.lay_out(panel)
        for line in (panel.problem, panel.view.problem, panel.view.verdict):
            line.observe(self.draw_status, "value")

    def status(self) -> StepStatus:
        panel = self._panel
        plan = panel.view.plan
        problem = " ".join(panel.link.refused.values()) or panel.error or panel.view.error
        if problem:
            return StepStatus(ATTENTION, problem)
        if plan is None:
            return StepStatus(RUNNING, "Reading the model's config…")
        # What came up in reading the file stands in the step Data, and no setting changes it.
        if concern := panel.view.concern(known=panel.data.origin.warnings() if panel.data else ()):
            return StepStatus(ATTENTION, concern)
        return StepStatus(DONE, _describe_plan(plan, self._run_picker))

    def inputs(self) -> object:
        return self._panel.value

    def _run_doctor(self) -> None:
        self.set_result(ipywidgets.HTML(hardware.doctor()._repr_html_()))


class TrainStep(WorkbenchStep):
    """Starts or resumes a run, and shows its dashboard. `bench_name` marks the runs that this Workbench makes."""

    title = "Train"

    def __init__(
        self, session: WorkbenchSession, panel: ControlPanel, data: DataStep, run_picker: RunPicker, bench_name: str
    ) -> None:
        super().__init__()
        self._session = session
        self._panel = panel
        self._data = data
        self._run_picker = run_picker
        self._bench_name = bench_name
        self._advice = hidden_line()
        self._run_name = hidden_line()
        self._dashboard_box = ipywidgets.VBox()
        self.add_button("Resume", self._resume, style="primary")
        self.add_button("Train", self._train)
        self.lay_out(self._advice, below=(self._run_name, self._dashboard_box))

    @property
    def latest_run(self) -> Run | None:
        """The last run that this Workbench trained, in this kernel or an earlier one."""
        runs = self._run_picker.runs
        session_run = self._session.run
        if session_run:
            return next((run for run in runs if run.directory == session_run.directory), None)
        return next((run for run in reversed(runs) if self._was_made_here(run)), None)

    @property
    def paused_run(self) -> Run | None:
        """The run that Resume continues: the picked one if that is unfinished and has a note, or else the latest."""
        if self._session.is_training:
            return None
        picked = self._run_picker.picked_run
        if picked and _can_resume(picked) and RunNote.of(picked):
            return picked
        latest = self.latest_run
        return latest if latest and _can_resume(latest) else None

    def status(self) -> StepStatus:
        dashboard = self._session.dashboard
        if dashboard and self._session.is_training:
            return StepStatus(RUNNING, dashboard.summary())
        if paused := self.paused_run:
            return StepStatus(ATTENTION, f"A run is {describe_progress(paused)}. It can be resumed")
        run = self.latest_run
        if run is None:
            return StepStatus(TO_DO, "Nothing is trained yet")
        if run.status == "running":
            return StepStatus(RUNNING, f"Another process is training {self._run_picker.describe(run)}")
        if not self._matches_controls(run):
            return StepStatus(TO_DO, _CHANGED)
        if run.advice:
            return StepStatus(ATTENTION, f"Finished. {for_widgets(run.advice)}")
        summary = f"Finished · step {len(run.history):,} of {run.record.total_steps:,}"
        if run.held_out_loss is not None:
            summary += f" · held-out loss {run.held_out_loss:.3f}"
        return StepStatus(DONE, summary)

    def inputs(self) -> object:
        held_out = self._data.held_out
        return self._panel.value, dict(self._panel.link.refused), held_out.choice, held_out.split

    def draw(self) -> None:
        paused = self.paused_run
        latest = self.latest_run
        self.buttons["Train"].disabled = self._session.is_training
        is_trained = latest is not None and self._matches_controls(latest)
        self.buttons["Train"].button_style = "" if paused or is_trained else "primary"
        set_visible(self.buttons["Resume"], paused is not None)
        set_line(self._advice, self._advice_html(paused, latest))
        self._draw_dashboard(latest)

    def has_outcome(self) -> bool:
        return bool(self._dashboard_box.children)

    def release_dashboard(self) -> None:
        """Stop showing the dashboard. It belongs to the session, and must not be closed with this step."""
        self._unobserve_dashboard()
        self._dashboard_box.children = ()

    def _train(self) -> None:
        self._panel.link.require_usable()
        split = self._data.require_split()
        choice = self._data.held_out.choice
        rows = len(self._data.picker.value) - len(choice.dropped.indices)
        note = RunNote(self._bench_name, choice, held_out_digest(split), rows)

        def on_start(model: Model, run: Run) -> None:
            note.write(run)
            self.progress.remove_bar()
            self._panel.link.loaded(model, advice='click "Train" again')
            self._run_picker.pick(run)

        self._session.train(self._panel.value, split, self.progress, on_start)

    def _resume(self) -> None:
        """Put the paused run's settings and data back into the controls, and train."""
        self._run_picker.read()
        run = self.paused_run
        if run is None:
            raise ToolkitError("There is no paused run to resume.")
        if RunNote.of(run) and not self._matches_controls(run):
            self._run_picker.restore(run)
        self._train()

    def _was_made_here(self, run: Run) -> bool:
        note = RunNote.of(run)
        return note.workbench == self._bench_name if note else self._matches_controls(run)

    def _matches_controls(self, run: Run) -> bool:
        """Whether the controls have the settings and the data of this run."""
        session = self._session
        split = self._data.held_out.split
        if session.run and session.run.directory == run.directory:
            return session.trained_with == (self._panel.value, split)
        is_known_data = RunNote.of(run) or (split is not None and run.data_name == split.train.origin.name)
        return bool(is_known_data) and self._run_picker.shows_settings_of(run)

    def _advice_html(self, paused: Run | None, latest: Run | None) -> str:
        """The line above the buttons: the offer to resume, or that the controls have changed since the last run."""
        if paused:
            offer = f'The run "{self._run_picker.name(paused)}" is {describe_progress(paused)}. "Resume" continues it'
            if not self._matches_controls(paused):
                offer += ', and brings back its settings and data. "Train" starts a new run with the present ones'
            return markup.notice("warning", f"{offer}.")
        if latest and not self._matches_controls(latest):
            return markup.notice("info", _CHANGED_IN_TRAINING if self._session.is_training else _CHANGED)
        return ""

    def _draw_dashboard(self, latest: Run | None) -> None:
        """Show the session's dashboard, unless its run is gone or has been trained further elsewhere."""
        session = self._session
        dashboard = session.dashboard
        if not (dashboard and latest and session.run and version_of(latest) == version_of(session.run)):
            set_line(self._run_name, "")
            self.release_dashboard()
            return
        set_line(self._run_name, markup.tag("b", self._run_picker.name(latest)))
        if dashboard not in self._dashboard_box.children:
            self._unobserve_dashboard()
            self._dashboard_box.children = (dashboard,)
            dashboard.status.observe(self.draw_status, "value")

    def _unobserve_dashboard(self) -> None:
        for dashboard in self._dashboard_box.children:
            dashboard.status.unobserve(self.draw_status, "value")


def _describe_plan(plan: Plan, run_picker: RunPicker) -> str:
    """A plan in one line, such as "Qwen3-4B on cuda:0 in bf16, nf4, learning rate 0.0002, 120 steps"."""
    facts = [f"{Path(plan.model).name} on {plan.device} in {plan.dtype}"]
    if method_named(plan.method).refines:
        facts.append(plan.method.upper())
    if plan.start_from:
        facts.append(f'going on from "{run_picker.name_at(plan.start_from)}"')
    if plan.quantization != "none":
        facts.append(plan.quantization)
    facts.append(f"learning rate {plan.learning_rate:g}")
    if plan.steps:
        facts.append(f"{plan.steps:,} steps")
    return ", ".join(facts)


def _can_resume(run: Run) -> bool:
    return run.status in ("interrupted", "failed")
