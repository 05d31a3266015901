"""`Workbench`, which makes the steps, opens one at a time and keeps them up to date."""

from __future__ import annotations

import functools
import itertools
import threading
from collections.abc import Mapping
from dataclasses import asdict
from typing import TYPE_CHECKING

import ipywidgets

from nbtoolkit.common import kernel
from nbtoolkit.common.files import PathLike
from nbtoolkit.pretrained import hub
from nbtoolkit.recipe import Recipe
from nbtoolkit.widgets.base import Panel, batched_updates, close_all
from nbtoolkit.widgets.control_panel import ControlPanel
from nbtoolkit.widgets.data_picker import DataPicker
from nbtoolkit.widgets.picks import Picks
from nbtoolkit.widgets.workbench.audit_step import AuditStep
from nbtoolkit.widgets.workbench.chat_step import ChatStep
from nbtoolkit.widgets.workbench.code_step import CodeStep
from nbtoolkit.widgets.workbench.data_choice import HOLD_OUT_AUTO, HOLD_OUT_NOTHING
from nbtoolkit.widgets.workbench.data_step import DataStep, HeldOutPicker
from nbtoolkit.widgets.workbench.evaluate_step import EvaluateStep
from nbtoolkit.widgets.workbench.export_step import ExportStep
from nbtoolkit.widgets.workbench.label_step import LabelStep
from nbtoolkit.widgets.workbench.run_picker import RunPicker
from nbtoolkit.widgets.workbench.runs_step import RunsStep
from nbtoolkit.widgets.workbench.session import BUSY_MESSAGES, WorkbenchSession
from nbtoolkit.widgets.workbench.step import STEP_STYLES, WorkbenchStep
from nbtoolkit.widgets.workbench.store import SettingsStore
from nbtoolkit.widgets.workbench.training_steps import SettingsStep, TrainStep

if TYPE_CHECKING:
    from nbtoolkit.evaluation.scores import Evaluation
    from nbtoolkit.model.handle import Model
    from nbtoolkit.runs.run import Run


class Workbench(Panel):
    """The whole way from data to export by clicks. The settings are saved at each change, and come back from there.

    recipe_path: the file for the settings. Without it, each notebook has a file of its own.
    fields: Recipe fields, which outrank the saved settings.

    >>> bench = nbt.Workbench(model=recipe.model)
    >>> print(bench.code)
    """

    _steps: tuple[WorkbenchStep, ...] = ()

    def __init__(self, *, recipe_path: PathLike | None = None, **fields: object) -> None:
        store = SettingsStore(recipe_path)
        had_recipe = store.recipe_path.exists()
        self._store = store
        self.panel = _restored_panel(store, fields)
        super().__init__()
        self.picker = DataPicker(remember=store.picks_path)
        # Settings that do not say what to hold out were used on all the rows, and their runs go on only with all.
        was_used_before = had_recipe or bool(self.picker.picks.earlier)
        held_out = store.picks.get("held_out", HOLD_OUT_NOTHING if was_used_before else HOLD_OUT_AUTO)
        self._held_out = HeldOutPicker(self.picker, held_out, store.picks.get("test_file", ""), store.dropped)
        self._data_step = DataStep(self.picker, self._held_out, self.panel, may_choose_method="method" not in fields)

        cell = kernel.current_cell()
        self._session = WorkbenchSession.for_cell(store.recipe_path, cell)
        self._run_picker = RunPicker(self._session, self.panel, self._data_step, store.picks.get("run", ""))
        self._drawing = threading.RLock()  # A background run redraws from its own thread when it ends.
        steps = self._make_steps()
        self._connect_steps(steps)
        self._steps = steps
        self._connect_controls()
        self._session.attach(self, cell, self._on_start_or_end)
        for replaced in self._session.benches_replaced_by(cell):
            replaced.close()
        self.show(ipywidgets.HTML(STEP_STYLES, layout={"display": "none"}), *self._steps)
        self._open_only(self._first_step())

    @property
    def model(self) -> Model | None:
        """The model in memory: the one trained last, until another run is evaluated or chatted with."""
        return self._session.model

    @property
    def run(self) -> Run | None:
        """The run that Train or Resume started last."""
        return self._session.run

    @property
    def evaluation(self) -> Evaluation | None:
        """The evaluation on show."""
        return self._evaluate_step.evaluation

    @property
    def code(self) -> str:
        """A script that does what the clicks do."""
        return self._code_step.code

    def summary(self) -> str:
        if not self._steps:
            return "Workbench"
        parts = [*self._steps, self.panel, self._session.dashboard, self._evaluate_step.result, self._chat_step.result]
        return "\n".join(["Workbench", *(repr(part) for part in parts if part is not None)])

    def close(self) -> None:
        was_open = bool(self._steps)
        self._steps = ()
        super().close()
        if not was_open:
            return
        with self._drawing:
            self._train_step.release_dashboard()
            self._session.detach(self)
            if self.panel.link.watchers.get("workbench") == self._refresh:
                del self.panel.link.watchers["workbench"]
            for widget in self.children:
                close_all(widget)

    def _make_steps(self) -> tuple[WorkbenchStep, ...]:
        session = self._session
        run_picker = self._run_picker
        picks = self._store.picks
        self._train_step = TrainStep(session, self.panel, self._data_step, run_picker, self._store.recipe_path.name)
        self._evaluate_step = EvaluateStep(session, run_picker, self._data_step)
        self._chat_step = ChatStep(session, run_picker)
        export_step = ExportStep(session, run_picker, picks.get("format", ""), picks.get("path", ""))
        self._code_step = CodeStep(
            self.panel, self._data_step, self._train_step, run_picker, self._evaluate_step, export_step
        )
        self.format = export_step.format
        self.path = export_step.path
        return (
            self._data_step,
            AuditStep(self._data_step),
            SettingsStep(self.panel, run_picker),
            self._train_step,
            self._evaluate_step,
            RunsStep(run_picker, self.panel, self._evaluate_step),
            self._chat_step,
            LabelStep(session, run_picker, self._evaluate_step),
            export_step,
            self._code_step,
        )

    def _connect_steps(self, steps: tuple[WorkbenchStep, ...]) -> None:
        """Number the steps, and give each but the last a button that opens the next."""
        self.buttons: dict[str, ipywidgets.Button] = {}
        for number, step in enumerate(steps, 1):
            step.set_number(number)
            step.heading.on_click(self.guarded(functools.partial(self._toggle, step)))
            step.on_change = self._refresh
            self.buttons |= step.buttons
        for step, next_step in itertools.pairwise(steps):
            label = "Show the code" if next_step is self._code_step else f"Next: {next_step.title}"
            button = ipywidgets.Button(description=label, layout={"width": "auto", "align_self": "flex-end"})
            button.on_click(self.guarded(functools.partial(self._go_to, next_step)))
            step.body.children += (button,)
            self.buttons[label] = button

    def _connect_controls(self) -> None:
        """Refresh every step after a change of any control."""
        refresh = self.guarded(self._refresh)
        self.panel.observe(refresh, ["value", "data"])
        self.panel.observe(self.guarded(lambda change: change.new.save(self._store.recipe_path)), "value")
        self.panel.link.watchers["workbench"] = self._refresh
        for control in (self.picker.problem, self.format, self.path):
            control.observe(refresh, "value")
        self._run_picker.on_change = refresh
        self._run_picker.restore_button.on_click(self.guarded(lambda button: self._run_picker.restore_picked()))
        self._held_out.on_change = self.guarded(self._on_new_split)
        self._plan_for_training_rows()

    def _first_step(self) -> WorkbenchStep:
        """The step to open: where the user left off."""
        if self._session.is_training or self._train_step.paused_run:
            return self._train_step
        if self._held_out.split is None:
            return self._data_step
        if self.evaluation:
            return self._evaluate_step
        return self._train_step if self._session.run else self._data_step

    def _toggle(self, step: WorkbenchStep, button: object) -> None:
        if step.is_open:
            self._open_only(None)
        else:
            self._go_to(step)

    def _go_to(self, step: WorkbenchStep, button: object = None) -> None:
        self._open_only(step)
        step.scroll_into_view()  # The step that was closed may have been longer than the window.

    def _open_only(self, wanted: WorkbenchStep | None) -> None:
        for step in self._steps:
            step.set_open(step is wanted)
        self._read_runs_and_refresh()

    def _on_new_split(self) -> None:
        self._refresh()
        self._plan_for_training_rows()

    def _plan_for_training_rows(self) -> None:
        split = self._held_out.split
        self.panel.data = split.train if split else self.picker.value

    def _on_start_or_end(self) -> None:
        """Follow the start or the end of the session's work, and take back what told the user to wait for it."""
        if not self._session.is_busy:
            for step in self._steps:
                if step.error in BUSY_MESSAGES:
                    step.report("")
        self._read_runs_and_refresh()

    def _read_runs_and_refresh(self) -> None:
        with self._drawing:
            self._run_picker.read()
            self._refresh()

    def _refresh(self, change: object = None) -> None:
        """Bring every step up to date, and save the picks."""
        with self._drawing, batched_updates():
            if not self._steps:
                return
            if self._run_picker.folder != self.panel.value.output_dir:
                self._run_picker.read()
            self._run_picker.draw_offer()
            for step in self._steps:
                step.refresh()
            self._store.keep_dropped(self._held_out.dropped)
            self._store.keep(
                held_out=self._held_out.kind.value,
                test_file=self._held_out.path.value,
                run=self._run_picker.picked_name,
                format=self.format.value,
                path=self.path.value,
            )


def _restored_panel(store: SettingsStore, fields: Mapping[str, object]) -> ControlPanel:
    """Make a control panel whose picks are the saved settings, except for the fields that are given in code."""
    defaults = Recipe(hub.EXAMPLE, learning_rate="auto", epochs="auto", replay="auto")
    saved = Recipe.load(store.recipe_path) if store.recipe_path.exists() else defaults
    earlier = {
        name: value for name, value in asdict(saved).items() if name not in fields and value != getattr(defaults, name)
    }
    return ControlPanel(model=defaults.replace(**fields), remember=Picks(store.shown_path, earlier))
