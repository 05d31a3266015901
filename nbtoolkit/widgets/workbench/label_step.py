"""The step "Label a file": the picked run answers every row of a file, for labels with the confidence."""

from __future__ import annotations

import functools
import os
import threading
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

import ipywidgets

from nbtoolkit.common import markup
from nbtoolkit.common.errors import AlreadyExists, ToolkitError
from nbtoolkit.common.messages import message_of
from nbtoolkit.data.columns import UnclearColumns
from nbtoolkit.data.prompt_files import PromptFile
from nbtoolkit.data.records import counted
from nbtoolkit.evaluation import tasks
from nbtoolkit.events import Event, Note, Progress
from nbtoolkit.widgets.base import (
    PAST_THE_LABELS,
    fitted_button,
    hidden_line,
    indented,
    labelled,
    set_line,
    set_notice,
    set_visible,
    threads_can_draw,
)
from nbtoolkit.widgets.data_picker import ENCODING_HINT, first_records, images_left_behind, records_html, typed_path
from nbtoolkit.widgets.downloads import Download
from nbtoolkit.widgets.uploader import Uploader
from nbtoolkit.widgets.wording import CONTROL_LABELS
from nbtoolkit.widgets.workbench.evaluate_step import EvaluateStep
from nbtoolkit.widgets.workbench.run_picker import RunPicker
from nbtoolkit.widgets.workbench.session import WorkbenchSession
from nbtoolkit.widgets.workbench.step import ATTENTION, DONE, RUNNING, TO_DO, StepStatus, WorkbenchStep

if TYPE_CHECKING:
    from nbtoolkit.evaluation.scores import Evaluation

_LABEL = "Label the file"
_AS_IN_TRAINING = ("As in training, or else found by its name", None)
_ACCURACIES = [(f"{percent}%", percent / 100) for percent in (80, 90, 95, 98, 99)]


class LabelStep(WorkbenchStep):
    """Writes a table of a file's rows with the run's answers. It works in a thread, so that Stop can reach it."""

    title = "Label a file"

    def __init__(self, session: WorkbenchSession, run_picker: RunPicker, evaluate: EvaluateStep) -> None:
        super().__init__()
        self._session = session
        self._run_picker = run_picker
        self._evaluate = evaluate
        self.thread: threading.Thread | None = None
        self._stop = threading.Event()
        self._rows_done = 0
        self._row_count = 0
        self._is_labelling = False
        # The outcome of the last click: what was written, how far it came, or the question whether to replace a file.
        self._outcome: StepStatus | None = None
        self._asks_to_replace = False
        self._confidences: list[float] = []
        self._suggested_target = ""

        self._make_controls()
        self.add_button(_LABEL, functools.partial(self._label, overwrite=False), style="primary")
        self.add_button("Replace the file", functools.partial(self._label, overwrite=True), style="danger")
        self.add_button("Keep the file", self._keep_file)
        self.stop_button = fitted_button("Stop")
        self.stop_button.on_click(lambda button: self._stop.set())
        self._button_row.children += (self.stop_button,)
        source = (self.source, self._uploader, self._uploader.line)
        of_labels = (self.confidence, self.accuracy, self._threshold)
        self.lay_out(run_picker, *source, self._options, *of_labels, self.limit, self.target, self._outcome_line)

    def status(self) -> StepStatus:
        if self._is_labelling:
            return StepStatus(RUNNING, f"Labelled {self._rows_done:,} of {counted(self._row_count, 'row')}")
        run = self._run_picker.run
        if run and self._outcome and self._outcome.kind == DONE:  # The run may have been renamed since.
            where = typed_path(self.target.value)
            return StepStatus(DONE, f"{self._outcome.summary} with {self._run_picker.describe(run)}, in {where}.")
        if self._outcome:
            return self._outcome
        if run:
            return StepStatus(TO_DO, f"Have {self._run_picker.describe(run)} answer each row of a file")
        return StepStatus(TO_DO, "After training, have the model answer each row of a file")

    def inputs(self) -> object:
        return self._last_inputs if self._is_labelling else self._picks()

    def draw(self) -> None:
        is_labelling = self._is_labelling
        for control in self._controls:
            control.disabled = is_labelling
        set_visible(self._uploader, not is_labelling)
        self.buttons[_LABEL].disabled = is_labelling
        self.buttons[_LABEL].button_style = "" if self._asks_to_replace or self.result else "primary"
        set_visible(self.stop_button, is_labelling and threads_can_draw())
        for label in ("Replace the file", "Keep the file"):
            set_visible(self.buttons[label], self._asks_to_replace)
        outcome = self._outcome
        if outcome is None:
            set_line(self._outcome_line, "")
        else:
            severity = "warning" if self._asks_to_replace else "ok" if outcome.kind == DONE else "info"
            set_notice(self._outcome_line, severity, self.status().summary)

        set_visible(self.confidence, self._knows_labels)
        set_visible(self.limit, self._run_picker.run is not None and not self._classifies)
        run = self._run_picker.run
        set_visible(self.image, run is not None and run.record.trained.kinds.image_size is not None)
        self._draw_threshold()

    def forget_outcome(self) -> None:
        super().forget_outcome()
        self._confidences = []
        self._outcome = None
        self._asks_to_replace = False

    def close(self) -> None:
        self._stop.set()  # Nothing else could stop it. The next Workbench continues the file.
        super().close()

    # The controls

    def _make_controls(self) -> None:
        self.source = labelled(ipywidgets.Text, "File to label", continuous_update=False)
        self.source.placeholder = "Type a path and press Enter, or upload the file"
        self._uploader = Uploader(lambda path: setattr(self.source, "value", path), self.guarded)
        self._uploader.layout.margin = PAST_THE_LABELS
        self._first_rows = ipywidgets.HTML()
        self.column = labelled(ipywidgets.Dropdown, CONTROL_LABELS["prompt"], options=[_AS_IN_TRAINING])
        self.image = labelled(ipywidgets.Dropdown, CONTROL_LABELS["image"], options=[_AS_IN_TRAINING])
        self.encoding = labelled(ipywidgets.Text, CONTROL_LABELS["encoding"], continuous_update=False)
        self.encoding.placeholder = ENCODING_HINT
        self.skip = labelled(ipywidgets.Checkbox, CONTROL_LABELS["on_error"])
        self._options = ipywidgets.VBox([self._first_rows, self.column, self.image, self.encoding, self.skip])
        set_visible(self._options, False)
        self.confidence = labelled(
            ipywidgets.Checkbox, "Keep to the trained labels, and add the confidence", value=True
        )
        self.accuracy = labelled(ipywidgets.Dropdown, "Accuracy goal", options=_ACCURACIES, value=0.95)
        self._threshold = hidden_line()
        self.limit = labelled(ipywidgets.BoundedIntText, CONTROL_LABELS["max_new_tokens"], value=256, min=1, max=2**15)
        self.target = labelled(ipywidgets.Text, "Save to", continuous_update=False)
        self.target.placeholder = "A .csv or .jsonl file"
        self._outcome_line = hidden_line()

        reading = (self.source, self.column, self.image, self.encoding, self.skip)
        self._controls = (*reading, self.confidence, self.limit, self.target)
        self.source.observe(self.guarded(self._show_source), "value")
        self.encoding.observe(self.guarded(self._show_source), "value")
        for control in (*self._controls, self.accuracy):
            control.observe(lambda change: self.on_change(), "value")

    def _picks(self) -> object:
        return self._run_picker.run_version, [control.value for control in self._controls]

    @property
    def _knows_labels(self) -> bool:
        run = self._run_picker.run
        return run is not None and run.record.trained.kinds.has_classes

    @property
    def _classifies(self) -> bool:
        return self._knows_labels and self.confidence.value

    def _show_source(self, change: object) -> None:
        """Show the file's first rows, offer its columns, and let the target follow its name unless one was typed."""
        source = typed_path(self.source.value)
        self._uploader.clear(images_left_behind(source))
        records = first_records(source, self.encoding.value.strip() or None) if source else []
        self._first_rows.value = records_html(records, f"The first rows of {os.path.basename(source)}")
        set_visible(self._options, bool(source))
        columns = list(dict.fromkeys(str(name) for record in records for name in record))
        for dropdown in (self.column, self.image):
            chosen = dropdown.value
            dropdown.options = [_AS_IN_TRAINING, *((name, name) for name in columns)]
            dropdown.index = columns.index(chosen) + 1 if chosen in columns else 0
        if self.target.value in ("", self._suggested_target):
            self._suggested_target = f"exports/{Path(source).stem}-labelled.csv" if source else ""
            self.target.value = self._suggested_target

    def _draw_threshold(self) -> None:
        """Say above which confidence the labels can be trusted, as far as the run's evaluation tells."""
        evaluation = self._evaluate.evaluation if self._classifies else None
        has_confidences = evaluation is not None and evaluation.has_confidences
        set_visible(self.accuracy, has_confidences)
        if evaluation and has_confidences:
            text = f"{evaluation.describe_threshold(self.accuracy.value)} {self._what_to_check(evaluation)}"
        elif evaluation and evaluation.task != tasks.LABELS:
            text = "The confidence is the model's probability for its answer, among those of the training rows."
        else:
            text = "Evaluate this run to learn above which confidence its labels can be trusted."
        set_line(self._threshold, indented(markup.muted(text)) if self._classifies else "")

    def _what_to_check(self, evaluation: Evaluation) -> str:
        """What the accuracy goal means for the labelled file, which is the same whatever the goal."""
        found = evaluation.threshold(self.accuracy.value)
        if found is None:
            return "So check the answers by hand, those with the lowest confidence first."
        if not self._confidences:
            return "All rows get a label, so check those with a lower confidence by hand."
        unsure = sum(confidence < found.confidence for confidence in self._confidences)
        return f"Your file has {counted(unsure, 'answer')} with a lower confidence, to check by hand."

    # Labelling

    def _keep_file(self) -> None:
        """Leave the file that is there, and offer it for download."""
        self.forget_outcome()
        path = Path(typed_path(self.target.value)).expanduser()
        if path.is_file():
            self.set_result(Download.of(path))

    def _label(self, *, overwrite: bool) -> None:
        from nbtoolkit.model import answer_tables, labelling
        from nbtoolkit.model.generation import Request
        from nbtoolkit.model.labels import Label

        self._outcome = None
        self._confidences = []
        self._asks_to_replace = False
        self.set_result(None)
        run = self._run_picker.require_run()
        file = self._open_source()
        target = typed_path(self.target.value)
        try:
            answer_tables.require_free_or_unfinished(target, overwrite=overwrite)
        except AlreadyExists as error:
            self._ask_to_replace(error)
            return
        model = self._run_picker.load(run, self.progress)
        try:
            rows = labelling.rows_of_file(model, file, self.progress)
        except UnclearColumns:
            raise ToolkitError(
                'This file lacks the column of training. Under "Prompt", choose the one to use.'
            ) from None
        request = Request.checked(model, self.limit.value, True, classifies=self._classifies)

        def write() -> None:
            answers = labelling.answer_rows(model, rows, request, target, self._on_event, overwrite=overwrite)
            count = counted(sum(map(bool, answers)), "row")
            self._outcome = StepStatus(DONE, f"Labelled {count}")
            self._confidences = [
                answer.confidence for answer in answers if isinstance(answer, Label) and answer.confidence
            ]
            path = Path(target).expanduser()
            preview = records_html(first_records(str(path)), "The first labelled rows")
            self.set_result(ipywidgets.VBox([Download.of(path), ipywidgets.HTML(preview)]))

        self._start(write, len(rows))

    def _open_source(self) -> PromptFile:
        source = typed_path(self.source.value)
        if not source:
            raise ToolkitError("Type the path of the file to label, or upload it.")
        options = {
            "prompt": self.column.value,
            "image": self.image.value,
            "encoding": self.encoding.value.strip() or None,
        }
        return PromptFile(source, options | {"on_error": "skip" if self.skip.value else "raise"})

    def _start(self, write: Callable[[], None], row_count: int) -> None:
        """Write in a thread. Where threads cannot draw, write here and return at the end."""
        self._stop.clear()
        self._rows_done = 0
        self._row_count = row_count
        self._is_labelling = True
        self._session.set_labelling(True)
        if threads_can_draw():
            self.thread = threading.Thread(target=self._work, args=(write,), name="nbtoolkit-label", daemon=True)
            self.thread.start()
        else:
            self.progress(Note("To stop and keep what is labelled, choose Runtime, Interrupt execution."))
            self._work(write)

    def _work(self, write: Callable[[], None]) -> None:
        try:
            write()
        except KeyboardInterrupt:
            self._outcome = StepStatus(TO_DO, f'Stopped. "{_LABEL}" goes on from the last rows that were saved.')
        except AlreadyExists as error:
            self._ask_to_replace(error)
        except Exception as error:  # A thread has nobody to raise it to.
            if self.comm:
                self.report(message_of(error))
        finally:
            self.progress.remove_bar()
            self._last_inputs = self._picks()
            self._is_labelling = False
            self._session.set_labelling(False)

    def _on_event(self, event: Event) -> None:
        if self._stop.is_set():
            raise KeyboardInterrupt
        self.progress(event)
        if isinstance(event, Progress) and event.done != self._rows_done:
            self._rows_done = event.done
            self.draw_status()

    def _ask_to_replace(self, error: AlreadyExists) -> None:
        self._asks_to_replace = True
        what = "already exists"
        if Path(f"{error.path}.progress").exists():
            what = "is unfinished, but was begun with another run, file or choice, or was edited since"
        self._outcome = StepStatus(ATTENTION, f'{error.path} {what}. Replace it, or type another name under "Save to".')
