"""The step Runs: the runs side by side, their names, and training on from one of them."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING

import ipywidgets
import traitlets

from nbtoolkit.common import markup
from nbtoolkit.common.errors import ToolkitError
from nbtoolkit.common.messages import message_of
from nbtoolkit.data.records import counted
from nbtoolkit.events import Note
from nbtoolkit.recipe import FIELDS, LORA_SHAPE
from nbtoolkit.widgets.base import hidden_line, indented, labelled, set_line, set_notice, set_visible
from nbtoolkit.widgets.control_panel import ControlPanel
from nbtoolkit.widgets.setting_labels import FIELD_LABELS
from nbtoolkit.widgets.wording import CONTROL_LABELS
from nbtoolkit.widgets.workbench.evaluate_step import EvaluateStep
from nbtoolkit.widgets.workbench.run_picker import RunPicker, version_of
from nbtoolkit.widgets.workbench.step import ATTENTION, DONE, TO_DO, StepStatus, WorkbenchStep

if TYPE_CHECKING:
    from nbtoolkit.runs.run import Run

_EVALUATE_ALL = "Evaluate all runs"
_GO_ON = "Train further from this run"
_START_AFRESH = "Train from the base model again"
_FEWEST_RUNS_TO_FILTER = 5
_SETTING_LABELS = FIELD_LABELS | CONTROL_LABELS | {"data": "Data", "start_from": "Went on from"}


class RunsStep(WorkbenchStep):
    """Compares the runs in a table with their curves, renames the picked one, and offers to train on from it."""

    title = "Runs"

    def __init__(self, run_picker: RunPicker, panel: ControlPanel, evaluate: EvaluateStep) -> None:
        super().__init__()
        self._run_picker = run_picker
        self._panel = panel
        self._evaluate = evaluate
        self.name = labelled(ipywidgets.Text, "Rename to", continuous_update=False)
        self.name.placeholder = "Type a name for this run, and press Enter"
        self.compared = labelled(ipywidgets.SelectMultiple, "Compare only", rows=4)
        hint = markup.muted("Ctrl-click (⌘ on a Mac) marks or unmarks a run. With none marked, all are compared.")
        self._filter = ipywidgets.VBox([self.compared, ipywidgets.HTML(indented(hint))])
        self.table = hidden_line()
        self.charts = hidden_line()
        self._charts_show: object = None
        self._start_from_notice = hidden_line()
        self.add_button(_EVALUATE_ALL, self._evaluate_all, style="primary")
        self.add_button(_GO_ON, self._go_on)
        self.add_button(_START_AFRESH, self._start_afresh)
        self.add_button("Refresh the list", run_picker.read)
        self.lay_out(self.table, run_picker, self.name, below=(self._start_from_notice, self._filter, self.charts))
        self.name.observe(self.guarded(self._rename), "value")
        self.compared.observe(self.guarded(lambda change: self.draw()), "value")

    def status(self) -> StepStatus:
        picker = self._run_picker
        if picker.run:
            return StepStatus(DONE, f"{counted(len(picker.runs), 'run')}. The steps use {picker.describe(picker.run)}")
        if picker.problems:
            return StepStatus(ATTENTION, picker.problems[0])
        return StepStatus(TO_DO, "After training, compare the runs and pick one")

    def draw(self) -> None:
        picker = self._run_picker
        runs = picker.runs
        start_from = self._panel.value.start_from
        notice = (
            f'"Train" now makes a new run, which goes on from "{picker.name_at(start_from)}".' if start_from else ""
        )
        set_notice(self._start_from_notice, "info", notice)
        set_visible(self.buttons[_START_AFRESH], bool(start_from))
        set_visible(self.buttons[_GO_ON], bool(runs))
        set_visible(self.name, bool(runs))
        self._draw_filter()
        marked = self.compared.value
        if marked and len(runs) >= _FEWEST_RUNS_TO_FILTER:
            runs = [run for run in runs if run.directory.name in marked]
        # The table and the curves take a while, so they wait until the step is open.
        self._draw_table(runs if self.is_open else [])
        self._draw_charts(runs if self.is_open else [])

    def has_outcome(self) -> bool:
        return bool(self.table.value and self._run_picker.runs)

    def _draw_filter(self) -> None:
        options = self._run_picker.options()
        if options != tuple(self.compared.options):
            marked = self.compared.value  # New options clear the marks.
            self.compared.options = options
            self.compared.value = tuple(name for _, name in options if name in marked)
        set_visible(self._filter, len(options) >= _FEWEST_RUNS_TO_FILTER)

    def _draw_table(self, runs: list[Run]) -> None:
        from nbtoolkit.widgets.run_list import RunTable

        picker = self._run_picker
        parts = [markup.notice("warning", problem) for problem in picker.problems]
        if runs:
            table = RunTable(runs, picker.names, [self._evaluate.evaluation_of(run) or run.evaluation for run in runs])
            parts.insert(0, table.as_html(picked=picker.run, labels=_SETTING_LABELS))
            set_visible(self.buttons[_EVALUATE_ALL], bool(self._unevaluated()))
        elif not picker.runs:
            set_visible(self.buttons[_EVALUATE_ALL], False)
        set_line(self.table, "".join(parts))

    def _draw_charts(self, runs: list[Run]) -> None:
        from nbtoolkit.widgets.run_list import MOST_CURVES, curve_charts

        picker = self._run_picker
        contents = [(version_of(run), len(run.history), picker.name(run)) for run in runs]
        if contents != self._charts_show:
            self._charts_show = contents
            set_line(self.charts, "".join(curve_charts(runs[-MOST_CURVES:], picker.names)) if runs else "")

    def _unevaluated(self) -> list[Run]:
        return [run for run in self._run_picker.runs if self._evaluate.is_wanted_for(run)]

    def _rename(self, change: traitlets.Bunch) -> None:
        picker = self._run_picker
        run = picker.run
        if not (run and change.new.strip()):
            return
        if any(name == change.new.strip() for path, name in picker.names.items() if path != run.directory):
            raise ToolkitError(f'Another run is named "{change.new.strip()}". Choose another name.')
        run.rename(change.new)
        self.name.value = ""
        picker.read()
        self.on_change()

    def _evaluate_all(self) -> None:
        self._run_picker.require_run()
        for run in self._unevaluated():
            try:
                self._evaluate.evaluate_run(run, self.progress)
            except ToolkitError as error:
                subject = self._run_picker.name(run)
                self.progress(Note(f'"{subject}" was not evaluated. ' + message_of(error), "warning"))

    def _go_on(self) -> None:
        """Set `start_from` to the picked run, with the model and the adapter's shape that it needs."""
        run = self._run_picker.require_run()
        inherited = ("model", "revision", *LORA_SHAPE)
        fields = {name: run.record.settings.get(name, FIELDS[name].default) for name in inherited}
        self._panel.value = self._panel.value.replace(
            **fields,
            start_from=os.path.join(self._run_picker.folder, run.directory.name),
            trust_remote_code=self._run_picker.trusts_code_of(run),
        )

    def _start_afresh(self) -> None:
        self._panel.value = self._panel.value.replace(start_from=None)
