"""The step "The same in code": a script that does what the clicks do, and a run's code without nbtoolkit."""

from __future__ import annotations

import itertools
import os
import tempfile
import textwrap
from pathlib import Path
from typing import TYPE_CHECKING

import ipywidgets

from nbtoolkit.common import markup
from nbtoolkit.common.files import write_text
from nbtoolkit.data.samples import sample_path
from nbtoolkit.events import Event, Note
from nbtoolkit.recipe import Recipe
from nbtoolkit.widgets.base import close_all, labelled, set_visible
from nbtoolkit.widgets.control_panel import ControlPanel
from nbtoolkit.widgets.data_picker import LoadArguments
from nbtoolkit.widgets.downloads import Download, copyable
from nbtoolkit.widgets.workbench.data_choice import (
    HOLD_OUT_FILE,
    HOLD_OUT_NOTHING,
    HOLD_OUT_REWORDINGS,
    SAMPLE,
    DataChoice,
    RunNote,
)
from nbtoolkit.widgets.workbench.data_step import DataStep
from nbtoolkit.widgets.workbench.evaluate_step import EvaluateStep
from nbtoolkit.widgets.workbench.export_step import ExportStep
from nbtoolkit.widgets.workbench.run_picker import RunPicker
from nbtoolkit.widgets.workbench.step import ATTENTION, DONE, TO_DO, StepStatus, WorkbenchStep
from nbtoolkit.widgets.workbench.training_steps import TrainStep

if TYPE_CHECKING:
    from nbtoolkit.runs.run import Run

_PLAIN_CODE = "Show this run in plain transformers, peft and trl"
_OF_RUN = "The picked run"
_OF_CONTROLS = "The settings and data in the first steps"


class CodeStep(WorkbenchStep):
    """Shows a script that trains, evaluates and exports one and the same model."""

    title = "The same in code"

    def __init__(
        self,
        panel: ControlPanel,
        data: DataStep,
        train: TrainStep,
        run_picker: RunPicker,
        evaluate: EvaluateStep,
        export: ExportStep,
    ) -> None:
        super().__init__()
        self._panel = panel
        self._data = data
        self._train = train
        self._run_picker = run_picker
        self._evaluate = evaluate
        self._export = export
        self.subject = labelled(ipywidgets.Dropdown, "Code for", options=[_OF_RUN, _OF_CONTROLS])
        self._subject_chosen_for: object = None
        self.listing = ipywidgets.HTML()
        self._link_box = ipywidgets.VBox()
        self._linked_code = ""
        self._plain_code_folder: tempfile.TemporaryDirectory[str] | None = None
        self.add_button(_PLAIN_CODE, self._write_plain_code)
        self.lay_out(run_picker, self.subject, self.listing, self._link_box)
        self.subject.observe(self.guarded(lambda change: self.on_change()), "value")

    @property
    def code(self) -> str:
        run = self._shown_run
        if run is None:
            return self._script("", self._panel.value, self._data.held_out.choice)
        comment = f"This repeats {self._run_picker.describe(run)}."
        note = RunNote.of(run)
        if note is None:
            comment += " That was made in code, so check how its data was read."
        choice = note.choice if note else DataChoice(run.data_name or "", {}, HOLD_OUT_NOTHING, "", {})
        return self._script(comment, self._run_picker.recipe_of(run), choice, note)

    def status(self) -> StepStatus:
        if run := self._shown_run:
            return StepStatus(DONE, f"A script that repeats {self._run_picker.describe(run)}")
        if self._panel.link.refused:
            return StepStatus(ATTENTION, "The code lacks a setting whose entry was refused")
        if self._data.held_out.split is None:
            return StepStatus(TO_DO, "The code needs the data")
        return StepStatus(DONE, "A script for the settings and data in the first steps")

    def inputs(self) -> object:
        return self._run_picker.run_version

    def draw(self) -> None:
        picker = self._run_picker
        run = picker.run
        # Whoever goes back to an earlier run wants its code. Whoever changes the latest run's settings wants those.
        state = (picker.run_version, run is self._train.latest_run)
        if state != self._subject_chosen_for:
            self._subject_chosen_for = state
            is_earlier = picker.picked_run is not None and run is not self._train.latest_run
            self.subject.value = _OF_RUN if is_earlier else _OF_CONTROLS
        set_visible(self.subject, run is not None and not picker.shows_settings_of(run))
        set_visible(self.buttons[_PLAIN_CODE], run is not None)
        code = self.code
        self.listing.value = copyable(code)
        if self.is_open and code != self._linked_code:
            self._linked_code = code
            earlier = self._link_box.children
            self._link_box.children = (Download("the script", lambda path: write_text(path, code), "fine_tune.py"),)
            for link in earlier:
                close_all(link)

    def forget_outcome(self) -> None:
        super().forget_outcome()
        if self._plain_code_folder:
            self._plain_code_folder.cleanup()

    @property
    def _shown_run(self) -> Run | None:
        """The run that the script repeats. None if the script follows the controls."""
        run = self._run_picker.run
        return run if run and self.subject.value == _OF_RUN else None

    def _script(self, comment: str, recipe: Recipe, choice: DataChoice, note: RunNote | None = None) -> str:
        lines = [f"# {comment}"] if comment else []
        lines += ["import nbtoolkit as nbt", "", f"recipe = nbt.{recipe!r}"]
        lines.append(f"data = {_load_data_call(choice.source or 'your_data.csv', choice.arguments)}")
        if choice.dropped.indices:
            call = f"data = data.without({list(choice.dropped.indices)})"
            lines += textwrap.wrap(call, 110, subsequent_indent="    ")
        held_out_line = self._held_out_line(choice, note)
        if held_out_line:
            lines.append(held_out_line)
        lines.append("model = nbt.load(nbt.plan(recipe, data))")
        if held_out_line:
            lines.append("run = nbt.train(model, data, eval_data=held_out)")
            lines += self._evaluating_lines()
        else:
            lines.append("run = nbt.train(model, data)")
        lines.append("print(nbt.generate(model, data[0]))")
        lines.append(f"nbt.export(model, {_free_path(self._export.target)!r}, format={self._export.format.value!r})")
        return "\n".join(lines) + "\n"

    def _evaluating_lines(self) -> list[str]:
        judge = self._evaluate.judge_as_code()
        if not judge:
            return ["print(nbt.evaluate(model, held_out))"]
        return [f"judge = {judge}", "print(nbt.evaluate(model, held_out, judge=judge))"]

    def _held_out_line(self, choice: DataChoice, note: RunNote | None) -> str:
        """The line that makes `held_out`. Empty if nothing is held out."""
        if choice.held_out == HOLD_OUT_FILE:
            return f"held_out = {_load_data_call(choice.test_source or 'your_test_data.csv', choice.test_arguments)}"
        size = choice.test_size(self._row_count(choice, note))
        if not size:
            return ""
        by_prompt = "" if choice.by_prompt else ", by_prompt=False"
        recall = ", recall=True" if choice.held_out == HOLD_OUT_REWORDINGS else ""
        return f"data, held_out = data.split(test_size={size}{by_prompt}{recall})"

    def _row_count(self, choice: DataChoice, note: RunNote | None) -> int:
        """How many rows were there to be split."""
        if note:
            return note.count_rows()
        data = self._data.picker.value
        return 0 if data is None else len(data) - len(choice.dropped.indices)

    def _write_plain_code(self) -> None:
        from nbtoolkit.exporters import plain_code

        def show_warnings(event: Event) -> None:
            if not isinstance(event, Note) or event.severity != "info":  # Those name the scratch folder.
                self.progress(event)

        run = self._run_picker.require_run()
        self.forget_outcome()
        self._plain_code_folder = tempfile.TemporaryDirectory(prefix="nbtoolkit-")
        script = Path(self._plain_code_folder.name, "plain-code", "train.py")
        changes = {"trust_remote_code": self._run_picker.trusts_code_of(run)}
        plain_code.save(run, script, show_warnings, changes, overwrite=False, read_rows=None, rewards=None)
        remark = f"This trains {self._run_picker.describe(run)} without nbtoolkit. The download has it with its rows."
        parts = [ipywidgets.HTML(markup.muted(remark)), Download.of(script.parent)]
        self.set_result(ipywidgets.VBox([*parts, ipywidgets.HTML(copyable(script.read_text(encoding="utf-8")))]))


def _load_data_call(source: str, arguments: LoadArguments) -> str:
    """A call of `load_data` as code. The sample goes by its name, because its path differs between computers."""
    is_sample = source == str(sample_path(SAMPLE))
    parts = [f"nbt.sample_path({SAMPLE!r})" if is_sample else repr(source)]
    parts += [f"{name}={value!r}" for name, value in arguments.items()]
    return f"nbt.load_data({', '.join(parts)})"


def _free_path(path: str) -> str:
    """The path, with a number in it if it is taken, so that the script replaces nothing."""
    stem, suffix = os.path.splitext(path.rstrip("/\\"))
    candidates = itertools.chain([path], (f"{stem}-{number}{suffix}" for number in itertools.count(2)))
    return next(candidate for candidate in candidates if not os.path.exists(os.path.expanduser(candidate)))
