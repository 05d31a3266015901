"""`RunPicker`: the runs on disk, the one that is picked, and the way back to its settings."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

import ipywidgets
import traitlets

from nbtoolkit.common import markup
from nbtoolkit.common.errors import ToolkitError
from nbtoolkit.common.messages import message_of
from nbtoolkit.events import Listener
from nbtoolkit.recipe import Recipe
from nbtoolkit.widgets.base import PAST_THE_LABELS, fitted_button, hidden_line, labelled, set_notice, set_visible
from nbtoolkit.widgets.control_panel import ControlPanel
from nbtoolkit.widgets.wording import for_widgets
from nbtoolkit.widgets.workbench.data_choice import RunNote, held_out_digest
from nbtoolkit.widgets.workbench.data_step import DataStep
from nbtoolkit.widgets.workbench.session import WorkbenchSession

if TYPE_CHECKING:
    from nbtoolkit.model.handle import Model
    from nbtoolkit.runs.run import Run

_OTHER_SETTINGS = "This run had other settings or data than the first steps show now."


class RunPicker(ipywidgets.VBox):
    """A dropdown of the runs on disk, to pick the one that is evaluated, chatted with and exported.

    Every step that acts on a run shows this same widget.
    """

    def __init__(self, session: WorkbenchSession, panel: ControlPanel, data: DataStep, picked_name: str) -> None:
        self.on_change: Callable[[], None] = lambda: None
        self.picked_name = picked_name
        """The name of the picked run's folder."""
        self.runs: list[Run] = []
        """The oldest comes first."""
        self.problems: list[str] = []
        """Why folders could not be read, in the widgets' words."""
        self.names: dict[Path, str] = {}
        """Each run's readable name, by its folder."""
        self._session = session
        self._data = data
        self._panel = panel
        self._is_drawing = False
        self.dropdown = labelled(ipywidgets.Dropdown, "Run")
        self.dropdown.observe(self._on_pick, "value")
        self._unfinished_warning = hidden_line()
        self.restore_button = fitted_button("Go back to its settings and data")
        self.restore_button.layout.flex = "none"
        remark = ipywidgets.HTML(markup.muted(_OTHER_SETTINGS))
        layout = {"margin": PAST_THE_LABELS, "align_items": "center", "flex_flow": "row wrap"}
        self._offer = ipywidgets.HBox([remark, self.restore_button], layout=layout)
        super().__init__([self.dropdown, self._unfinished_warning, self._offer])
        self.read()

    @property
    def picked_run(self) -> Run | None:
        """The run that the user or a training has picked, while it is there."""
        return next((run for run in self.runs if run.directory.name == self.picked_name), None)

    @property
    def run(self) -> Run | None:
        """The run to act on: the picked one, or else the newest."""
        if not self.runs:
            return None
        return self.picked_run or self.runs[-1]

    @property
    def run_version(self) -> object:
        """A value that changes when another run is picked, and when that is trained further."""
        run = self.run
        return version_of(run) if run else None

    def require_run(self) -> Run:
        """The run on show, read again from its folder. It is an error if that is gone, or if a run is training."""
        self._session.require_idle()
        shown = self.run
        shown_name = self.name(shown) if shown else ""
        self.read()
        if self.run is None:
            raise ToolkitError('There is no trained model yet. Click "Train" in the step Train.')
        if shown and shown.directory != self.run.directory:
            raise ToolkitError(f'The run "{shown_name}" is gone from its folder. Pick another.')
        return self.run

    def name(self, run: Run) -> str:
        return self.names.get(run.directory, run.directory.name)

    def name_at(self, place: str) -> str:
        """The name of the run in this folder. For any other adapter, the last part of its path or name."""
        return next((self.name(run) for run in self.runs if run.directory.name == Path(place).name), Path(place).name)

    def describe(self, run: Run) -> str:
        """A run as a sentence names it: 'the run "NAME"' or 'the unfinished run "NAME"'."""
        kind = "run" if run.status == "finished" else "unfinished run"
        return f'the {kind} "{self.name(run)}"'

    def options(self) -> tuple[tuple[str, str], ...]:
        """The entries of a list of the runs as (text, folder's name), newest first."""
        options = []
        for run in reversed(self.runs):
            text = self.name(run) if run.status == "finished" else f"{self.name(run)} · {describe_progress(run)}"
            options.append((text, run.directory.name))
        return tuple(options)

    def trusts_code_of(self, run: Run) -> bool:
        """Whether the run's model may execute remote code.

        A run's folder cannot vouch for that. Only the settings on show can, for the model that they name.
        """
        recipe = self._panel.value
        return recipe.trust_remote_code and recipe.model == run.recipe.model

    def load(self, run: Run, log: Listener) -> Model:
        """A model with this run's adapter."""
        model = self._session.load(run, log, trusts_code=self.trusts_code_of(run))
        self._panel.link.changed()
        return model

    def recipe_of(self, run: Run) -> Recipe:
        """The settings with which "Train" continues or repeats a run."""
        session = self._session
        if session.run and session.trained_with and session.run.directory == run.directory:
            return session.trained_with[0]
        return run.recipe.replace(trust_remote_code=self.trusts_code_of(run), output_dir=self.folder)

    def shows_settings_of(self, run: Run) -> bool:
        """Whether the controls have the settings of this run, and its data as far as that is known."""
        if self.recipe_of(run) != self._panel.value:
            return False
        note = RunNote.of(run)
        if note is None:
            return True
        held_out = self._data.held_out
        choice = held_out.choice
        # A run of format 2 drew single rows, which is the same split unless prompts repeat.
        is_same_split = note.choice.by_prompt == choice.by_prompt or note.test_digest == held_out_digest(held_out.split)
        return is_same_split and dataclasses.replace(note.choice, by_prompt=choice.by_prompt) == choice

    def restore(self, run: Run) -> None:
        """Put a run's settings and data back into the controls."""
        self._panel.value = self.recipe_of(run)
        if note := RunNote.of(run):
            self._data.restore(note.choice)

    def restore_picked(self) -> None:
        if self.run:
            self.restore(self.run)

    def draw_offer(self) -> None:
        """Offer the picked run's settings while the controls have others."""
        set_visible(self._offer, self.run is not None and not self.shows_settings_of(self.run))

    def pick(self, run: Run) -> None:
        self.picked_name = run.directory.name
        self.read()

    def read(self) -> None:
        """List the runs in the settings' output folder again."""
        from nbtoolkit.widgets.run_list import readable_names

        self.folder = self._panel.value.output_dir
        runs = {run.directory: run for run in self._runs_on_disk()}
        session_run = self._session.run
        if session_run and self._prefers_memory(session_run, runs.get(session_run.directory)):
            runs[session_run.directory] = session_run
        self.runs = sorted(runs.values(), key=lambda run: run.record.created)
        self.names = readable_names(self.runs)
        self._draw()

    def _runs_on_disk(self) -> list[Run]:
        """Open the runs in the folder, and note what cannot be read in `problems`."""
        from nbtoolkit.widgets.run_list import RunList

        try:
            runs = RunList(self.folder)
        except (ToolkitError, OSError) as error:
            self.problems = [for_widgets(message_of(error))]
            return []
        self.problems = [for_widgets(problem) for problem in runs.problems]
        return runs

    def _prefers_memory(self, in_memory: Run, on_disk: Run | None) -> bool:
        """Whether to list the session's run in place of what its folder holds, which may be fewer steps."""
        if self._session.is_training:
            return True
        if not self._session.loaded_model(in_memory):
            return False
        return on_disk is None or len(on_disk.history) <= len(in_memory.history)

    def _on_pick(self, change: traitlets.Bunch) -> None:
        if not self._is_drawing:
            self.picked_name = change.new
            self._draw()
            self.on_change()

    def _draw(self) -> None:
        run = self.run
        options = self.options()
        self._is_drawing = True
        try:
            if options != tuple(self.dropdown.options):
                self.dropdown.options = options
            self.dropdown.value = run.directory.name if run else None
        finally:
            self._is_drawing = False
        set_visible(self, run is not None)
        warning = ""
        if run and run.status != "finished":
            warning = f"This run is {describe_progress(run)}. "
            warning += "Its answers and exports are those of a partly trained model."
        set_notice(self._unfinished_warning, "warning", warning)


def version_of(run: Run) -> tuple[Path, str, int]:
    """A value that tells runs apart, and changes when a run has been trained further. It is constant in training."""
    steps_done = 0 if run.status == "running" else len(run.history)
    return run.directory, run.status, steps_done


def describe_progress(run: Run) -> str:
    """How far a run has come: "finished", or something like "unfinished: paused after step 2 of 30"."""
    from nbtoolkit.widgets.run_list import STATUS_WORDS

    if run.status == "finished":
        return "finished"
    words = f"unfinished: {STATUS_WORDS.get(run.status, run.status)}"
    if run.status != "running":
        words += f" after step {len(run.history):,} of {run.record.total_steps:,}"
    return words
