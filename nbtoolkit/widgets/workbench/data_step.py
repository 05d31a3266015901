"""The step Data: which rows are trained on, which are held out, and the method that suits them."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Iterable
from pathlib import Path

import ipywidgets
import traitlets

from nbtoolkit.common import markup
from nbtoolkit.common.errors import ToolkitError
from nbtoolkit.data import Data, count_overlap, load_data
from nbtoolkit.data.chat.pairs import has_pairs
from nbtoolkit.data.columns import UnclearColumns, listed
from nbtoolkit.data.records import counted
from nbtoolkit.data.samples import sample_path
from nbtoolkit.methods import method_named
from nbtoolkit.widgets.base import (
    PAST_THE_LABELS,
    Panel,
    hidden_line,
    indented,
    labelled,
    set_line,
    set_notice,
    set_visible,
)
from nbtoolkit.widgets.control_panel import ControlPanel
from nbtoolkit.widgets.data_picker import COLUMN_ARGUMENTS, DataPicker, LoadArguments, images_left_behind, typed_path
from nbtoolkit.widgets.uploader import Uploader
from nbtoolkit.widgets.wording import for_widgets
from nbtoolkit.widgets.workbench.data_choice import (
    FEWEST_TO_SPLIT,
    HOLD_OUT_AUTO,
    HOLD_OUT_FILE,
    HOLD_OUT_NOTHING,
    HOLD_OUT_REWORDINGS,
    SAMPLE,
    SHARES,
    DataChoice,
    DataSplit,
    DroppedRows,
    content_digest,
)
from nbtoolkit.widgets.workbench.row_maker import RowMaker
from nbtoolkit.widgets.workbench.step import ATTENTION, DONE, TO_DO, StepStatus, WorkbenchStep

_HOLD_OUT_OPTIONS = {
    HOLD_OUT_AUTO: "Automatic: a tenth to a fifth of the rows, at most 200",
    **{share: f"{share} of the rows" for share in SHARES},
    HOLD_OUT_REWORDINGS: "Rewordings of trained questions, to test recall of documents",
    HOLD_OUT_FILE: "A test file",
    HOLD_OUT_NOTHING: "Nothing",
}

_NO_TEST_FILE = 'Give the test file\'s path or upload it, or choose a share under "Hold out".'
_METHOD_OPTIONS = {"One answer in each row (SFT)": "sft", "Chosen against rejected answers (DPO)": "dpo"}
# The Recipe fields that the preview of the tokens depends on.
_TOKENIZING_FIELDS = (
    "model",
    "revision",
    "trust_remote_code",
    "max_length",
    "image_size",
    "chat_template",
    "new_tokens",
    "start_from",
    "method",
    "method_options",
)


class DataStep(WorkbenchStep):
    """The data picker, the rows to hold out, and the choice of method for data that has pairs.

    With `may_choose_method`, a new file of pairs makes the method DPO, and one without pairs makes it SFT again.
    """

    title = "Data"

    def __init__(
        self, picker: DataPicker, held_out: HeldOutPicker, panel: ControlPanel, *, may_choose_method: bool
    ) -> None:
        super().__init__()
        self.picker = picker
        self.held_out = held_out
        self._panel = panel
        self._may_choose_method = may_choose_method
        self._source_of_method = picker.source
        # `has_pairs` reads the rows, and `draw` asks after every change.
        self._has_pairs = functools.lru_cache(maxsize=1)(has_pairs)
        self.add_button("Use the sample", self._use_sample)
        self.add_button("Preview the tokens", self._preview)
        self.method = labelled(ipywidgets.Dropdown, "Learn from", options=_METHOD_OPTIONS)
        self.method.observe(self.guarded(self._on_method), "value")
        self.add_button("Make the rows", self._make_rows)
        self.maker = RowMaker(self.take_button("Make the rows"))
        self.lay_out(picker, held_out, self.method, self.maker)
        panel.observe(self.guarded(lambda change: picker.follow_method(change.new.method)), "value")
        picker.follow_method(panel.value.method)
        picker.observe(self.guarded(self._choose_method), "value")
        # The sample is another way to give data, so its button stands beside the upload.
        picker.buttons.children += (self.take_button("Use the sample"),)

    def require_split(self) -> DataSplit:
        """The rows to train and test on, or an error that says what is missing."""
        if self.held_out.split:
            return self.held_out.split
        if self._reading_error:
            raise ToolkitError(f"The step Data needs attention. {self._reading_error}")
        raise ToolkitError(
            'There is no data yet. In the step Data, give a path, upload a file or click "Use the sample".'
        )

    def restore(self, choice: DataChoice) -> None:
        """Set the controls to an earlier run's data."""
        self._source_of_method = choice.source
        self.picker.restore(choice.source, choice.arguments)
        self.held_out.restore(choice)

    def status(self) -> StepStatus:
        if self.picker.needs_columns:
            return StepStatus(TO_DO, "Choose the columns of the prompt and the answer")
        if self._reading_error:
            return StepStatus(ATTENTION, self._reading_error)
        if self.held_out.split is None:
            return StepStatus(TO_DO, "Give a file, upload one, or use the sample")
        return StepStatus(DONE, f"{Path(self.picker.source).name}: {self.held_out.summary()}")

    def inputs(self) -> object:
        tokenizing = [getattr(self._panel.value, name) for name in _TOKENIZING_FIELDS]
        return self.held_out.choice, self.held_out.split, tokenizing

    def draw(self) -> None:
        has_choice = self._has_choice_of_method()
        set_visible(self.method, has_choice)
        if has_choice:
            self.method.value = self._panel.value.method

    @property
    def _reading_error(self) -> str:
        return self.picker.error or self.held_out.error

    def _has_choice_of_method(self) -> bool:
        """Whether to show "Learn from": the dropdown lists the method, and the method or the data is about pairs."""
        method = self._panel.value.method
        if method not in _METHOD_OPTIONS.values():
            return False
        if method_named(method).needs_pairs:
            return True
        return self.picker.value is not None and self._has_pairs(self.picker.value)

    def _on_method(self, change: traitlets.Bunch) -> None:
        if change.new != self._panel.value.method:
            self._panel.value = self._panel.value.replace(method=change.new, method_options={})

    def _choose_method(self, change: traitlets.Bunch) -> None:
        """Choose the method when a new file is first read. After that, the choice is the user's."""
        if change.new is None or self.picker.source == self._source_of_method:
            return
        self._source_of_method = self.picker.source
        recipe = self._panel.value
        if self._may_choose_method and recipe.method in _METHOD_OPTIONS.values():
            are_pairs = self._has_pairs(change.new)
            method = next(name for name in _METHOD_OPTIONS.values() if method_named(name).needs_pairs == are_pairs)
            if method != recipe.method:
                self._panel.value = recipe.replace(method=method, method_options={})

    def _use_sample(self) -> None:
        self.picker.path.value = str(sample_path(SAMPLE))

    def _make_rows(self) -> None:
        path = self.maker.make(self._panel.value.output_dir, self.progress)
        self.picker.restore(str(path), {})

    def _preview(self) -> None:
        from nbtoolkit.widgets.data_preview import DataPreview

        split = self.require_split()
        self.set_result(DataPreview(split.train, self._panel.value, test=split.test, progress=self.progress))


class HeldOutPicker(Panel):
    """The controls that keep rows out of training: a share of the data, or a test file.

    `split` is None while there is no data, or no way to hold out what was asked for.
    """

    def __init__(self, picker: DataPicker, kind: str, test_file: str, dropped: DroppedRows) -> None:
        super().__init__()
        self.on_change: Callable[[], None] = lambda: None
        self.split: DataSplit | None = None
        self.dropped = dropped
        """They are remembered while the picker has other rows, and left out again when it returns to theirs."""
        self._picker = picker
        self._test_arguments: LoadArguments = {}
        # The choice of a resumed run that was not split by prompt. It holds for as long as the controls show it.
        self._choice_split_by_row: DataChoice | None = None

        options = [(text, value) for value, text in _HOLD_OUT_OPTIONS.items()]
        if kind not in _HOLD_OUT_OPTIONS:
            kind = HOLD_OUT_AUTO
        self.kind = labelled(ipywidgets.Dropdown, "Hold out", options=options, value=kind)
        self.path = labelled(ipywidgets.Text, "Test file", value=test_file, continuous_update=False)
        self.path.placeholder = "Type the path of a file with the same columns, and press Enter"
        self._uploader = Uploader(self._on_upload, self.guarded)
        self._uploader.layout.margin = PAST_THE_LABELS
        self._file_controls = ipywidgets.VBox([self.path, self._uploader, self._uploader.line])
        self._description = hidden_line()
        self.show(self.kind, self._file_controls, self._description)

        self.kind.observe(self._update, "value")
        self.path.observe(self._update, "value")
        picker.on_read = self._update
        self._update()

    @property
    def choice(self) -> DataChoice:
        """What these controls and the data picker show."""
        uses_file = self.kind.value == HOLD_OUT_FILE
        data = self._picker.value
        has_dropped = self.dropped.indices and data is not None and self.dropped.of_rows == content_digest(data)
        choice = DataChoice(
            source=self._picker.source,
            arguments=self._picker.arguments,
            held_out=self.kind.value,
            test_source=typed_path(self.path.value) if uses_file else "",
            test_arguments=self._test_arguments if uses_file else {},
            dropped=self.dropped if has_dropped else DroppedRows(),
        )
        by_row = dataclasses.replace(choice, by_prompt=False)
        return by_row if by_row == self._choice_split_by_row else choice

    def restore(self, choice: DataChoice) -> None:
        """Hold out the rows that a run was trained without."""
        self._choice_split_by_row = None if choice.by_prompt else choice
        self.dropped = choice.dropped
        self.path.value = choice.test_source or self.path.value
        self.kind.value = choice.held_out
        self._update()

    def drop(self, indices: Iterable[int]) -> None:
        """Leave out these rows of the picker's data, in place of those that were left out before."""
        dropped = tuple(sorted(set(indices)))
        if len(dropped) == len(self._picker.value):
            raise ToolkitError("That would drop every row. Tick fewer.")
        self.dropped = DroppedRows(dropped, content_digest(self._picker.value)) if dropped else DroppedRows()
        self._update()

    def summary(self) -> str:
        if self.split is None:
            return ""
        held_out = "none" if self.split.test is None else f"{len(self.split.test):,}"
        summary = f"{counted(len(self.split.train), 'row')} to train on, {held_out} held out"
        dropped = self.choice.dropped.indices
        return f"{summary}, {len(dropped):,} dropped" if dropped else summary

    def report(self, message: str) -> None:
        super().report(message)
        if message == _NO_TEST_FILE:  # The user has only just chosen to give one.
            set_notice(self.problem, "info", message)

    def _on_upload(self, path: str) -> None:
        self.path.value = path

    def _update(self, change: object = None) -> None:
        self.split = None
        self._test_arguments = self._picker.arguments
        set_visible(self._file_controls, self.kind.value == HOLD_OUT_FILE)
        self._uploader.clear(images_left_behind(typed_path(self.path.value)))
        self.guarded(self._split_data)()
        set_line(self._description, self._describe(self.split) if self.split else "")
        self.on_change()

    def _split_data(self) -> None:
        data = self._picker.value
        if data is None:
            return
        if self.kind.value in SHARES and len(self.choice.kept(data)) == 1:
            raise ToolkitError('The data has one row, which cannot be divided. Under "Hold out", choose "Nothing".')
        if self.kind.value == HOLD_OUT_FILE:
            self.split = DataSplit(self.choice.kept(data), self._read_test_file())
        else:
            self.split = self.choice.split(data)

    def _read_test_file(self) -> Data:
        """Read the test file by the columns of the training data, or by its own if it lacks those."""
        source = typed_path(self.path.value)
        if not source:
            raise ToolkitError(_NO_TEST_FILE)
        with_columns = self._picker.arguments
        without_columns = {name: value for name, value in with_columns.items() if name not in COLUMN_ARGUMENTS}
        for arguments in (with_columns, without_columns):
            try:
                rows = load_data(source, **arguments)
            except UnclearColumns as error:
                columns = error.columns
            else:
                self._test_arguments = arguments
                return rows
        raise ToolkitError(f"The test file needs the columns of the data, but has {listed(columns)}.")

    def _describe(self, split: DataSplit) -> markup.Html:
        """Say how the rows are divided, with any warnings about the held-out ones."""
        if split.test is None:
            is_auto = self.kind.value == HOLD_OUT_AUTO
            why = f"there are fewer than {FEWEST_TO_SPLIT} rows" if is_auto else "you chose so"
            consequence = 'There will be no verdict, unless you choose a share or a test file under "Hold out".'
            return markup.notice("info", f"Nothing is held out, because {why}. {consequence}")

        notices = split.test.origin.notices(for_widgets) if self.kind.value == HOLD_OUT_FILE else []
        repeated = count_overlap(split.train, split.test)
        if repeated:
            warning = f"{repeated:,} of the held-out rows are also training prompts, which flatters the scores."
            notices.append(markup.notice("warning", warning, ' The step "Check the data" can drop those.'))
        line = markup.muted(f"{self.summary()}. The model is judged on the rows that it has not seen.")
        return markup.tag("div", indented(line), *notices)
