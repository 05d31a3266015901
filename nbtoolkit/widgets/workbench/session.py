"""`WorkbenchSession`: the model in memory and its training, which the steps share and which outlive the widget."""

from __future__ import annotations

import contextlib
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from nbtoolkit.common import kernel
from nbtoolkit.common.errors import ToolkitError
from nbtoolkit.events import Event, Listener, Note, ignore
from nbtoolkit.recipe import Recipe
from nbtoolkit.widgets.base import Panel, close_all, set_visible, threads_can_draw
from nbtoolkit.widgets.dashboard import Dashboard
from nbtoolkit.widgets.wording import for_widgets
from nbtoolkit.widgets.workbench.data_choice import DataSplit

if TYPE_CHECKING:
    from nbtoolkit.evaluation.scores import Evaluation
    from nbtoolkit.model.handle import Model
    from nbtoolkit.runs.run import Run

_IS_TRAINING = 'A run is training. Let it finish, or click "Stop" in the step Train to pause it.'
_IS_LABELLING = 'A file is being labelled. Let that finish, or click "Stop" in the step "Label a file".'
BUSY_MESSAGES = (_IS_TRAINING, _IS_LABELLING)

# By the path of the Workbench's settings.
_sessions: dict[Path, WorkbenchSession] = {}


class _AttachedBench(NamedTuple):
    """The cell that made a Workbench, and what to call when training starts or ends."""

    cell: kernel.Cell | None
    on_change: Callable[[], None]


class WorkbenchSession:
    """What a Workbench holds in the kernel: the loaded model, the latest training and its evaluations.

    A session outlives its widget. The Workbench that a cell makes when it runs again takes it over, training and all.
    """

    def __init__(self) -> None:
        self.model: Model | None = None
        self.run: Run | None = None
        """The run that was trained last. The dashboard shows it."""
        self.trained_with: tuple[Recipe, DataSplit] | None = None
        self.dashboard: Dashboard | None = None
        self.evaluations: dict[object, Evaluation] = {}
        # The run whose adapter `model` has. It is another than `run` after an earlier run was picked and loaded.
        self._run_of_model: Run | None = None
        self._is_labelling = False
        self._benches: dict[Panel, _AttachedBench] = {}

    @classmethod
    def for_cell(cls, recipe_path: Path, cell: kernel.Cell | None) -> WorkbenchSession:
        """The session that is training with these settings or that this cell had before, or else a new one."""
        earlier = _sessions.get(recipe_path)
        if earlier and (earlier.is_training or earlier.benches_replaced_by(cell)):
            return earlier
        _sessions[recipe_path] = cls()
        return _sessions[recipe_path]

    def attach(self, bench: Panel, cell: kernel.Cell | None, on_change: Callable[[], None]) -> None:
        """Add a Workbench that shows this session. `on_change` is called when training starts or ends."""
        self._benches[bench] = _AttachedBench(cell, on_change)

    def detach(self, bench: Panel) -> None:
        """Remove a Workbench. The session ends with its last one, unless it is training."""
        self._benches.pop(bench, None)
        if self._benches or self.is_training:
            return
        for path, session in list(_sessions.items()):
            if session is self:
                del _sessions[path]
        if self.dashboard:
            close_all(self.dashboard)

    def benches_replaced_by(self, cell: kernel.Cell | None) -> list[Panel]:
        """The Workbenches that an earlier execution of this cell made."""
        if cell is None:
            return []
        return [
            bench
            for bench, (made_in, _) in self._benches.items()
            if made_in and made_in.identity == cell.identity and made_in != cell
        ]

    @property
    def is_training(self) -> bool:
        return self.run is not None and self.run.status == "running"

    def require_idle(self) -> None:
        if self.is_training:
            raise ToolkitError(_IS_TRAINING)
        if self._is_labelling:
            raise ToolkitError(_IS_LABELLING)

    def set_labelling(self, is_labelling: bool) -> None:
        """While a file is being labelled, the model is neither used for anything else nor replaced."""
        self._is_labelling = is_labelling
        self._notify_benches()

    @property
    def is_busy(self) -> bool:
        return self.is_training or self._is_labelling

    def loaded_model(self, run: Run) -> Model | None:
        """The model in memory, if it has this run's adapter as far as that is trained."""
        model = self.model
        loaded_run = self._run_of_model
        if not (model and model.has_adapter and loaded_run):
            return None
        is_same_run = loaded_run.directory == run.directory and model.run_directory in (run.directory, None)
        return model if is_same_run and loaded_run.losses == run.losses else None

    def load(self, run: Run, log: Listener, *, trusts_code: bool) -> Model:
        """A model with this run's adapter. It is loaded unless it is in memory already."""
        from nbtoolkit.runs import reopening

        self.require_idle()
        model = self.loaded_model(run)
        if model is None:
            model = reopening.load_run(run, log, {"trust_remote_code": trusts_code})
            self._replace_model(model, run)
        return model

    def train(self, recipe: Recipe, split: DataSplit, log: Listener, on_start: Callable[[Model, Run], None]) -> None:
        """Load the recipe's model, and start or continue its run.

        The model in memory stays until the new run is sure to start, or comes back if it had to make room.
        """
        self.require_idle()
        trained_model = self.model if self.model and self.model.has_adapter else None
        model = None
        try:
            model = self._model_to_train(recipe, split, log)
            self._start(model, recipe, split, log, on_start)
        except BaseException as error:
            traceback.clear_frames(error.__traceback__)
            if model and model is not self.model:
                model.unload()
            if trained_model:
                self._reload_if_evicted(trained_model)
            raise

    def _model_to_train(self, recipe: Recipe, split: DataSplit, log: Listener) -> Model:
        """The model in memory if this continues its run, or else a newly loaded one."""
        from nbtoolkit import hardware
        from nbtoolkit.model import loading
        from nbtoolkit.model.loaded_models import occupancy
        from nbtoolkit.planning import make_plan

        if self.run and self.trained_with == (recipe, split) and self._run_of_model is self.run:
            model = self.loaded_model(self.run)
            if model:
                return model
        machine = hardware.probe()
        plan = make_plan(recipe, split.train, machine, occupancy(machine), progress=log)
        return loading.load(plan, log, quantized=True)

    def _reload_if_evicted(self, trained_model: Model) -> None:
        """Bring back a trained model that was unloaded to make room for a run which then did not start."""
        was_evicted = trained_model is self.model and not trained_model.has_adapter
        if was_evicted and self._run_of_model:
            with contextlib.suppress(ToolkitError):  # Why the run did not start is what the user needs to read.
                self.load(self._run_of_model, ignore, trusts_code=trained_model.plan.trust_remote_code)

    def _start(
        self, model: Model, recipe: Recipe, split: DataSplit, log: Listener, on_start: Callable[[Model, Run], None]
    ) -> None:
        """Train in a background thread. Where threads cannot draw, train here and return at the end."""
        from nbtoolkit.runs.run import TrainingInterrupted
        from nbtoolkit.training.background import Background
        from nbtoolkit.training.job import Job

        dashboard = Dashboard()
        set_visible(dashboard.resume_button, False)  # The step has its own, which also works after a restart.

        def listen(event: Event) -> None:
            if isinstance(event, Note):
                event = Note(for_widgets(event.message), event.severity)
            dashboard(event)

        def adopt(run: Run, controls: Background | None) -> None:
            """Make this run the session's, now that it is sure to start."""
            earlier_dashboard = self.dashboard
            self.dashboard = dashboard
            self.run = run
            self.trained_with = (recipe, split)
            self.evaluations.clear()
            self._replace_model(model, run)
            if controls:
                dashboard.follow(controls, self._notify_benches)
            on_start(model, run)
            self._notify_benches()
            if earlier_dashboard:
                close_all(earlier_dashboard)

        try:
            if threads_can_draw():
                controls = Background(model, split.train, split.test, listen, resume=True)
                adopt(controls.run, controls)
                controls.start()
            else:
                log(Note("To stop and save, choose Runtime, Interrupt execution."))
                with contextlib.suppress(TrainingInterrupted):
                    job = Job(model, split.train, split.test, listen, resume=True)
                    adopt(job.run, None)
                    job.execute()
        finally:
            if self.dashboard is not dashboard:
                close_all(dashboard)
            elif self.run and not threads_can_draw():
                dashboard.finish(self.run.status.capitalize(), self.run)
                self._notify_benches()

    def _replace_model(self, model: Model, run: Run) -> None:
        if self.model and self.model is not model and self.model.is_dispensable:
            self.model.unload()
        self.model = model
        self._run_of_model = run

    def _notify_benches(self) -> None:
        for attached in list(self._benches.values()):
            attached.on_change()
