"""The step Export: the picked run as an adapter, a merged model or a GGUF file, with the links to download it."""

from __future__ import annotations

import functools
import itertools
from pathlib import Path
from typing import NamedTuple

import ipywidgets
import traitlets

from nbtoolkit.common import markup
from nbtoolkit.common.errors import AlreadyExists
from nbtoolkit.widgets.base import hidden_line, labelled, set_notice, set_visible, wrapping_row
from nbtoolkit.widgets.data_picker import typed_path
from nbtoolkit.widgets.downloads import Download, copyable
from nbtoolkit.widgets.wording import CONTROL_LABELS
from nbtoolkit.widgets.workbench.run_picker import RunPicker
from nbtoolkit.widgets.workbench.session import WorkbenchSession
from nbtoolkit.widgets.workbench.step import ATTENTION, DONE, TO_DO, StepStatus, WorkbenchStep


class _FormatOption(NamedTuple):
    usual_path: str
    purpose: str


_FORMATS = {
    "adapter": _FormatOption("exports/adapter", "a small folder for peft, without the base model"),
    "merged": _FormatOption("exports/merged", "a whole model in a folder, for transformers and vLLM"),
    "gguf": _FormatOption("exports/tuned.gguf", "one file, for Ollama and llama.cpp"),
}


class ExportStep(WorkbenchStep):
    """Writes the picked run to a folder or a file, and asks before it replaces anything."""

    title = "Export"

    def __init__(self, session: WorkbenchSession, run_picker: RunPicker, format: str, path: str) -> None:
        super().__init__()
        self._session = session
        self._run_picker = run_picker
        # Whether to replace what is there, if the last click had to ask.
        self._question = ""
        if format not in _FORMATS:
            format = "adapter"
        options = [(f"{name}: {option.purpose}", name) for name, option in _FORMATS.items()]
        self.format = labelled(ipywidgets.Dropdown, CONTROL_LABELS["format"], options=options, value=format)
        path = path or _FORMATS[format].usual_path
        self.path = labelled(ipywidgets.Text, "Save to", value=path, continuous_update=False)
        self._outcome = hidden_line()
        self.add_button("Export", functools.partial(self._export, overwrite=False), style="primary")
        self.add_button("Replace", functools.partial(self._export, overwrite=True), style="danger")
        self.add_button("Cancel", self.forget_outcome)
        self.lay_out(run_picker, self.format, self.path, self._outcome)
        self.format.observe(self._suggest_path, "value")

    @property
    def target(self) -> str:
        """The path to write to."""
        return typed_path(self.path.value)

    def status(self) -> StepStatus:
        if self._question:
            return StepStatus(ATTENTION, self._question)
        run = self._run_picker.run
        if run is None:
            return StepStatus(TO_DO, "After training, save the model for other programs")
        if self.result:
            return StepStatus(DONE, f"Wrote {self._run_picker.describe(run)} to {self.target}")
        return StepStatus(TO_DO, f"Save {self._run_picker.describe(run)} for other programs")

    def inputs(self) -> object:
        return self._run_picker.run_version, self._session.is_training, self.format.value, self.target

    def draw(self) -> None:
        set_notice(self._outcome, "warning", self._question)
        self.buttons["Export"].button_style = "" if self._question or self.result else "primary"
        for label in ("Replace", "Cancel"):
            set_visible(self.buttons[label], bool(self._question))

    def forget_outcome(self) -> None:
        super().forget_outcome()
        self._question = ""

    def _suggest_path(self, change: traitlets.Bunch) -> None:
        """Let the path follow the format, unless the user has typed one."""
        if self.path.value == _FORMATS[change.old].usual_path:
            self.path.value = _FORMATS[change.new].usual_path

    def _export(self, *, overwrite: bool) -> None:
        from nbtoolkit.exporters import export

        self._question = ""
        self.set_result(None)
        run = self._run_picker.require_run()
        model = self._session.loaded_model(run)
        changes = {} if model else {"trust_remote_code": self._run_picker.trusts_code_of(run)}
        try:
            source = model or run
            path = export(source, self.target, self.progress, changes, format=self.format.value, overwrite=overwrite)
        except AlreadyExists as error:
            warning = "" if error.is_export else " It is not an export, and all that it holds would be deleted."
            self._question = f"{error.path} already exists.{warning} Replace it with {self._run_picker.describe(run)}?"
            return
        self.set_result(_to_take_away(path.resolve()))


def _to_take_away(path: Path) -> ipywidgets.VBox:
    """The links to an export, for a GGUF file also to its Modelfile and card, and the commands that serve it."""
    from nbtoolkit.exporters import serving
    from nbtoolkit.exporters.gguf.modelfile import place_beside
    from nbtoolkit.exporters.pictures import projector_beside

    files = [path, place_beside(path), serving.card_of(path)] if path.is_file() else [path]
    commands = serving.commands_of(path).splitlines()
    if any("--mmproj" in command for command in commands):
        files.insert(1, projector_beside(path))
    parts = [wrapping_row([Download.of(file) for file in files], grid_gap="0 24px")]
    if commands:
        where = "Put the files into one folder" if path.is_file() else "Unpack the folder"
        advice = f"{where}, and serve the model from there. {serving.card_of(path).name} shows how to send it requests."
        blocks = [markup.muted(advice)]
        # One server is enough, so each has a block of its own.
        for program, lines in itertools.groupby(commands, key=lambda line: line.partition(" ")[0]):
            blocks += [markup.muted(f"With {program}:"), copyable("\n".join(lines))]
        parts.append(ipywidgets.HTML("".join(blocks)))
    return ipywidgets.VBox(parts)
