"""The step Evaluate: which rows the picked run is judged on, its scores and answers, and the files to take away."""

from __future__ import annotations

import functools
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import ipywidgets

from nbtoolkit.common import markup
from nbtoolkit.common.errors import ToolkitError
from nbtoolkit.common.messages import message_of
from nbtoolkit.data import Data, load_data
from nbtoolkit.data.columns import UnclearColumns
from nbtoolkit.data.records import counted, shortened
from nbtoolkit.events import Listener
from nbtoolkit.methods import method_named
from nbtoolkit.widgets.base import hidden_line, indented, labelled, set_line, set_visible, wrapping_row
from nbtoolkit.widgets.charts import headline_charts, loss_chart
from nbtoolkit.widgets.comparison import Comparison
from nbtoolkit.widgets.data_picker import COLUMN_ARGUMENTS, LoadArguments
from nbtoolkit.widgets.downloads import Download
from nbtoolkit.widgets.teacher_picker import EndpointPicker
from nbtoolkit.widgets.wording import for_widgets
from nbtoolkit.widgets.workbench.data_choice import RunNote, held_out_digest
from nbtoolkit.widgets.workbench.data_step import DataStep
from nbtoolkit.widgets.workbench.run_picker import RunPicker, version_of
from nbtoolkit.widgets.workbench.session import WorkbenchSession
from nbtoolkit.widgets.workbench.step import ATTENTION, DONE, TO_DO, StepStatus, WorkbenchStep

if TYPE_CHECKING:
    from nbtoolkit.evaluation.scores import Evaluation
    from nbtoolkit.runs.run import Run

# The choices under "Test on".
_TEST_FILE = "file"
_OWN_ROWS = "own"
# Those under "Judge".
_NO_JUDGE = "None"
_LOADED_JUDGE = "A model to load here"
_SERVED_JUDGE = "A model on a server"
_PROMPTING = (*COLUMN_ARGUMENTS, "system")
_NOTHING_HELD_OUT = (
    'No rows were held out from this run. In the step Data, under "Hold out", choose a test file, or choose a share '
    "and train again."
)


class _TestRows(NamedTuple):
    """The rows that a run is judged on. Its own are only read when they are needed, so `rows` may be None."""

    digest: str = ""
    """Empty if there are none, and `description` then says why."""
    description: str = _NOTHING_HELD_OUT
    rows: Data | None = None


class EvaluateStep(WorkbenchStep):
    """Scores the picked run on the chosen test file, or else on the rows that were held out from it."""

    title = "Evaluate"

    def __init__(self, session: WorkbenchSession, run_picker: RunPicker, data: DataStep) -> None:
        super().__init__()
        self._session = session
        self._run_picker = run_picker
        self._data = data
        self.test_on = labelled(ipywidgets.Dropdown, "Test on")
        self._file_in_test_on = ""
        self.judge = labelled(ipywidgets.Dropdown, "Judge", options=(_NO_JUDGE, _LOADED_JUDGE, _SERVED_JUDGE))
        self.judge_model = labelled(ipywidgets.Text, "Judge's model", placeholder="A Hub name, a folder or a run")
        self.judge_endpoint = EndpointPicker("Judge")
        # What the judge's controls held when each run was last evaluated here.
        self._judged_by: dict[Path, object] = {}
        self._description = hidden_line()
        self.curve = hidden_line()
        self._version_in_curve: object = None
        # The test file as it was read for each run, for as long as the split stays the same.
        self._read_for_runs: dict[Path, _TestRows] = {}
        self._split_when_read: object = None
        self.add_button("Evaluate", self._evaluate, style="primary")
        self.lay_out(run_picker, self.test_on, self._description, self.judge, self.judge_model, self.judge_endpoint)
        self.body.children += (self.curve,)
        for control in (self.test_on, self.judge, self.judge_model, *self.judge_endpoint.children):
            control.observe(self.guarded(lambda change: self.on_change()), "value")

    @property
    def evaluation(self) -> Evaluation | None:
        run = self._run_picker.run
        return self.evaluation_of(run) if run else None

    def evaluation_of(self, run: Run) -> Evaluation | None:
        """A run's latest evaluation on the rows that it would be tested on now, from memory or from its folder."""
        from nbtoolkit.runs.run import kept_evaluation

        evaluations = self._session.evaluations
        digest = self._test_rows(run).digest
        key = (version_of(run), digest)
        if digest and key not in evaluations and run.status != "running":
            kept = kept_evaluation(run.directory, len(run.history), digest)
            if kept:
                evaluations[key] = kept
        return evaluations.get(key)

    def is_wanted_for(self, run: Run) -> bool:
        """Whether a run has rows to be judged on, and no evaluation on them by the chosen judge."""
        lacks_the_judge = self.judge.value != _NO_JUDGE and self._judged_by.get(run.directory) != self._judge_as_typed()
        is_missing = lacks_the_judge or not self.evaluation_of(run)
        return run.status != "running" and bool(self._test_rows(run).digest) and is_missing

    def evaluate_run(self, run: Run, progress: Listener) -> None:
        from nbtoolkit.runs.evaluating import evaluate

        test = self._test_rows(run)
        if not test.digest:
            raise ToolkitError(test.description)
        judge = self._chosen_judge()
        rows = test.rows or self._rows_kept_from(run)
        model = self._run_picker.load(run, progress)
        self._session.evaluations[version_of(run), test.digest] = evaluate(model, rows, progress, judge=judge)
        self._judged_by[run.directory] = self._judge_as_typed()

    def judge_as_code(self) -> str:
        """The chosen judge as an argument of `evaluate`. Empty if there is none."""
        if self.judge.value == _SERVED_JUDGE:
            return self.judge_endpoint.as_code()
        name = self.judge_model.value.strip()
        return repr(name) if name and self.judge.value == _LOADED_JUDGE else ""

    def status(self) -> StepStatus:
        if evaluation := self.evaluation:
            return StepStatus(DONE if evaluation.is_good else ATTENTION, for_widgets(evaluation.verdict))
        if run := self._run_picker.run:
            return StepStatus(TO_DO, f"See how well {self._run_picker.describe(run)} answers")
        return StepStatus(TO_DO, "After training, see whether the model is better")

    def inputs(self) -> object:
        picker = self._run_picker
        run = picker.run
        of_run = run and (picker.name(run), self._test_rows(run).digest)
        return picker.run_version, of_run, self._session.is_training

    def draw(self) -> None:
        run = self._run_picker.run
        self._draw_test_rows(run)
        set_visible(self.judge_model, self.judge.value == _LOADED_JUDGE)
        set_visible(self.judge_endpoint, self.judge.value == _SERVED_JUDGE)
        evaluation = self.evaluation
        self.buttons["Evaluate"].button_style = "" if evaluation else "primary"
        if evaluation and self.result is None:
            self.set_result(ipywidgets.VBox([Comparison(evaluation)]))
        # The files and the curve take a while, so they wait until the step is open.
        if evaluation and self.is_open and self.result and len(self.result.children) == 1:
            self.result.children = (_downloads(evaluation), *self.result.children)
        version = self._run_picker.run_version
        if version == self._version_in_curve:
            return
        is_needed = self.is_open or evaluation is not None
        self._version_in_curve = version if is_needed else None
        set_line(self.curve, _curve_html(run) if is_needed else "")

    def _evaluate(self) -> None:
        self.evaluate_run(self._run_picker.require_run(), self.progress)
        self.set_result(None)  # `draw` then shows the new evaluation.

    def _chosen_judge(self) -> object:
        """An Endpoint, the name of a model to load, or None."""
        if self.judge.value == _NO_JUDGE:
            return None
        is_served = self.judge.value == _SERVED_JUDGE
        judge = self.judge_endpoint.endpoint() if is_served else self.judge_model.value.strip()
        if not judge:
            control = self.judge_endpoint.url if is_served else self.judge_model
            raise ToolkitError(f'Fill in "{control.description}", or choose "{_NO_JUDGE}" under "Judge".')
        return judge

    def _judge_as_typed(self) -> object:
        return self.judge.value, self.judge_model.value, self.judge_endpoint.typed

    # The rows

    def _draw_test_rows(self, run: Run | None) -> None:
        """Say which rows are used, and offer the choice where the run has rows of its own beside the test file."""
        test_source = self._data.held_out.choice.test_source
        note = RunNote.of(run) if run else None
        has_choice = _has_other_rows(note, test_source)
        if has_choice and test_source != self._file_in_test_on:
            self._file_in_test_on = test_source
            self.test_on.options = (
                (f"The test file {Path(test_source).name}", _TEST_FILE),
                ("The rows that were held out from this run", _OWN_ROWS),
            )
            self.test_on.value = _TEST_FILE
        set_visible(self.test_on, has_choice)
        test = self._test_rows(run) if run else None
        if test is None:
            set_line(self._description, "")
        elif test.digest:
            set_line(self._description, indented(markup.muted(test.description)))
        else:
            set_line(self._description, markup.notice("info", test.description))

    def _test_rows(self, run: Run) -> _TestRows:
        held_out = self._data.held_out
        test_source = held_out.choice.test_source
        note = RunNote.of(run)
        wants_own_rows = self.test_on.value == _OWN_ROWS and self._file_in_test_on == test_source
        if test_source and not (wants_own_rows and _has_other_rows(note, test_source)):
            return self._test_file_for(run, note)
        if note and note.test_digest:
            name = Path(note.choice.test_source or note.choice.source).name
            return _TestRows(note.test_digest, f"It is tested on the rows of {name} that were held out from it.")
        rows = held_out.split.test if held_out.split else None
        if note or rows is None:
            return _TestRows()
        description = f"This run was made in code. It is tested on the {counted(len(rows), 'row')} held out now."
        return _TestRows(rows.digest, description, rows)

    def _test_file_for(self, run: Run, note: RunNote | None) -> _TestRows:
        held_out = self._data.held_out
        state = (held_out.choice, held_out.split)
        if state != self._split_when_read:
            self._split_when_read = state
            self._read_for_runs = {}
        if run.directory not in self._read_for_runs:
            try:
                rows = self._read_test_file(run, note)
                test = _TestRows(rows.digest, _describe_test_file(rows, run), rows)
            except ToolkitError as error:
                test = _TestRows(description="The test file does not suit this run. " + for_widgets(message_of(error)))
            self._read_for_runs[run.directory] = test
        return self._read_for_runs[run.directory]

    def _read_test_file(self, run: Run, note: RunNote | None) -> Data:
        """Read the chosen test file with the run's system prompt, and by the run's columns if it has them."""
        choice = self._data.held_out.choice
        of_run = note.choice.arguments if note else {}
        reading = {name: value for name, value in choice.test_arguments.items() if name not in _PROMPTING}
        read = functools.partial(load_data, choice.test_source, **reading)
        try:
            columns = _columns_in(of_run if note else choice.test_arguments)
            rows = read(**columns)
        except UnclearColumns:
            columns = _columns_in(choice.test_arguments)
            rows = read(**columns)
        # A column's name would be taken for the system prompt itself in a file that lacks the column.
        system = of_run.get("system")
        if system is not None and system in (run.record.system, *rows.origin.columns):
            return read(**columns, system=system)
        return rows

    def _rows_kept_from(self, run: Run) -> Data:
        """The rows that a run was trained without. They are read again unless they are the ones held out now."""
        note = RunNote.of(run)
        assert note is not None
        split = self._data.held_out.split
        is_held_out_now = split is not None and held_out_digest(split) == note.test_digest
        rows = split.test if split and is_held_out_now else note.choice.read_test_rows()
        if rows is None or rows.digest != note.test_digest:
            raise ToolkitError(
                f"{note.choice.test_source or note.choice.source} has changed since this run was trained, so the rows "
                "that were held out are lost. In the step Data, choose a test file."
            )
        return rows


def _has_other_rows(note: RunNote | None, test_source: str) -> bool:
    """Whether a test file is chosen, and other rows were held out from the run."""
    return bool(test_source and note and note.test_digest and note.choice.test_source != test_source)


def _columns_in(arguments: LoadArguments) -> LoadArguments:
    return {name: arguments[name] for name in COLUMN_ARGUMENTS if name in arguments}


def _describe_test_file(rows: Data, run: Run) -> str:
    """Say which rows a run is tested on, and under which system prompt."""
    description = f"It is tested on the {counted(len(rows), 'row')} of {Path(rows.origin.name).name}"
    trained = run.record.system
    if rows.system_prompts.keys() - {None, trained}:
        return f"{description}, with the system prompts that this file has."
    if trained:
        return f'{description}, with the system prompt that it was trained with: "{shortened(trained)}"'
    return f"{description}."


def _downloads(evaluation: Evaluation) -> ipywidgets.HBox:
    """The links to an evaluation's wrong rows, all its answers, and its report."""
    from nbtoolkit.widgets.report import save_report

    links = []
    if evaluation.wrong_rows:
        label = f"the {counted(len(evaluation.wrong_rows), 'wrong row')}"
        links.append(Download(label, functools.partial(evaluation.save, wrong_only=True), "wrong-rows.csv"))
    if evaluation.prompts:
        links.append(Download("all answers", evaluation.save, "answers.csv"))
    links.append(Download("the report", functools.partial(save_report, evaluation), "report.html"))
    return wrapping_row(links, grid_gap="0 24px")


def _curve_html(run: Run | None) -> str:
    """A run's curve with any advice on it. A run in training has its curve on the dashboard."""
    if run is None or run.status == "running" or not run.losses:
        return ""
    steps = run.record.total_steps
    if method_named(run.method).uses_rewards:  # Its loss stays near 0, whatever is learned.
        charts = headline_charts([step.metrics for step in run.history], steps)
    else:
        charts = [loss_chart({"training": run.losses}, eval_losses=run.eval_losses, steps=steps)]
    advice = markup.notice("warning", for_widgets(run.advice)) if run.advice else ""
    return markup.tag("div", *charts, advice)
