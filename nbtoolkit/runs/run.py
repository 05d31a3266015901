"""`Run`, which shows a training run and its folder, and the evaluations that are kept there.

The folder has one evaluation for each set of rows and each judge, so that a restart loses none.
"""

from __future__ import annotations

import contextlib
import dataclasses
import datetime
import json
import numbers
import threading
from pathlib import Path
from typing import NamedTuple, Protocol

from nbtoolkit.common import markup
from nbtoolkit.common.errors import ToolkitError, refused
from nbtoolkit.common.files import PathLike, WriteError, write_text
from nbtoolkit.common.messages import if_offered, setting
from nbtoolkit.common.units import format_bytes, format_seconds
from nbtoolkit.data import Data
from nbtoolkit.evaluation.advice import TrainingFacts
from nbtoolkit.evaluation.scores import Evaluation
from nbtoolkit.events import Step, headline
from nbtoolkit.planning.tuning import usual_learning_rate
from nbtoolkit.recipe import Recipe
from nbtoolkit.runs import checkpoints, folder, naming
from nbtoolkit.runs.folder import EVALUATIONS, RunRecord
from nbtoolkit.runs.writer import is_locked

_EVALUATION_FORMAT = 4
# Ends the name of an evaluation against a model that the user named.
_AGAINST = "-against"
# These always come from run.json. The adapter's scale is not in its weights, so an edited recipe.toml would change its
# answers unnoticed.
_ADAPTER_FIELDS = ("lora_rank", "lora_alpha", "lora_variant", "new_tokens", "chat_template", "start_from", "method")


class BackgroundControls(Protocol):
    """The thread behind a background run, to which `Run` passes its calls of the same names."""

    @property
    def is_running(self) -> bool: ...
    def wait(self, timeout: float | None) -> None: ...
    def stop(self) -> None: ...
    def resume(self) -> None: ...


class Run:
    """A training run: its folder, status, losses and speed. `train` and `list_runs` make it.

    It holds no model, so keeping it keeps no memory. `load_run` gives its model.

    >>> run.status, run.losses[-1], run.adapter_path
    """

    def __init__(self, directory: Path, record: RunRecord, history: list[Step]) -> None:
        self.directory = directory
        self.record = record
        self.history = history
        self.controls: BackgroundControls | None = None
        self.began_afresh = False
        """Whether `train` was called with resume=False."""

    @classmethod
    def open(cls, directory: PathLike) -> Run:
        """The run as its folder shows it now."""
        path = folder.locate(directory)
        claimed = is_locked(path)  # Asked first, because a run that ends writes its status before it lets go.
        record = RunRecord.read(path)
        if record.status == "running" and not claimed:
            record.status = "interrupted"
        return cls(path, record, checkpoints.history(path, record.fingerprint))

    @property
    def status(self) -> str:
        """One of "running", "finished", "interrupted" and "failed". A background run runs until it frees its model."""
        return "running" if self.controls and self.controls.is_running else self.record.status

    @property
    def name(self) -> str:
        """The name that `rename` gave the run, or else one made of its method, its data and when it began."""
        return naming.name_of(self.directory, self.record)

    def rename(self, name: str) -> Run:
        """Give the run a name for tables and charts. Its folder stays, and "" brings back its first name."""
        if not isinstance(name, str):
            raise refused("name", name, "text")
        naming.rename(self.directory, name)
        return self

    @property
    def finished_at(self) -> datetime.datetime | None:
        """When the run finished, if it has. Run format 1 does not say, so there it is when run.json last changed."""
        if self.status != "finished":
            return None
        if self.record.finished:
            return datetime.datetime.fromisoformat(self.record.finished)
        return datetime.datetime.fromtimestamp((self.directory / folder.RECORD).stat().st_mtime, datetime.UTC)

    @property
    def data_name(self) -> str | None:
        """The name of the training rows' file or data set, if the run recorded it."""
        return self.record.data_name

    @property
    def adapter_path(self) -> Path:
        """The folder of the saved adapter, which peft loads as it is."""
        return self.directory / folder.ADAPTER

    @property
    def recipe(self) -> Recipe:
        """The recipe as it was asked for, or as it was resolved if that file is lost."""
        settings = self.record.settings
        try:
            asked = Recipe.load(self.directory / folder.RECIPE)
        except ToolkitError:
            return Recipe(self.record.model).replace(**settings)
        names = list(_ADAPTER_FIELDS)
        if self.parent:
            names += ["lora_targets", "train_vision"]
        return asked.replace(**{name: settings[name] for name in names if name in settings})

    @property
    def parent(self) -> str | None:
        """The folder or Hub name of the adapter that it went on from."""
        return self.record.parent

    @property
    def metrics(self) -> list[dict[str, float]]:
        """For each step its loss and learning rate, and the figures of DPO or GRPO, all under trl's names."""
        return [{"step": step.step} | step.figures for step in self.history]

    @property
    def method(self) -> str:
        """The name of the training method. Run format 1 had only SFT."""
        return str(self.record.settings.get("method", "sft"))

    @property
    def losses(self) -> list[float]:
        """The training loss of each optimiser step, those before a resume included."""
        return [step.loss for step in self.history]

    @property
    def eval_losses(self) -> dict[int, float]:
        """The held-out losses by step. If the rows were changed on resuming, only those on the latest rows."""
        steps = self.history[self.record.other_eval_until :]
        return {step.step: step.eval_loss for step in steps if step.eval_loss is not None}

    @property
    def held_out_loss(self) -> float | None:
        """The held-out loss of the adapter that was kept, or the latest one so far. None without evaluation rows."""
        losses = self.eval_losses
        return losses.get(self.best_step or max(losses, default=0))

    def show_loss_on(self, rows: str, loss: float) -> None:
        """Have this object, but not the folder, give the loss of the kept adapter on the rows of this fingerprint."""
        kept_step = self.best_step or len(self.history)
        self.history = [
            dataclasses.replace(step, eval_loss=loss if step.step == kept_step else None) for step in self.history
        ]
        self.record = dataclasses.replace(self.record, eval_data=rows, other_eval_until=0)

    @property
    def training(self) -> TrainingFacts:
        """The settings and the curves that advice goes by."""
        settings = self.record.settings
        has_stopped_early = (self.best_step or len(self.history)) < len(self.history)
        is_finished = self.record.status == "finished"
        usual_rate = usual_learning_rate(self.method, settings["lora_alpha"], self.record.model_width)
        asked = self.recipe
        return TrainingFacts(
            method=self.method,
            learning_rate=settings["learning_rate"],
            usual_learning_rate=settings["learning_rate"] if asked.learning_rate == "auto" else usual_rate,
            epochs_are_auto=asked.epochs == "auto",
            has_max_steps=bool(settings.get("max_steps")),
            losses=self.losses,
            held_out_losses=self.eval_losses if is_finished and not has_stopped_early else {},
            is_finished=is_finished,
        )

    @property
    def advice(self) -> str | None:
        """What to set, if the held-out loss of a finished run was still falling fast, or rising."""
        trend = self.training.trend()
        return trend.sentences if trend else None

    @property
    def evaluation(self) -> Evaluation | None:
        """The latest result of `evaluate` for this run, as it is kept in the run's folder."""
        return _latest_evaluation(self.directory, len(self.history))

    @property
    def best_step(self) -> int | None:
        """With early stopping, the step whose adapter was kept."""
        return self.record.best_step

    @property
    def verified(self) -> str:
        """How the fast step compared with the stock one before training: "passed", "fell back" or "skipped"."""
        return self.record.verified

    @property
    def train_seconds(self) -> float:
        """The time spent in steps, without loading, evaluating and saving."""
        return sum(step.seconds for step in self.history)

    @property
    def tokens_per_second(self) -> float:
        """The mean speed over `train_seconds`."""
        return sum(step.tokens for step in self.history) / self.train_seconds if self.history else 0.0

    @property
    def peak_bytes(self) -> int:
        """The most memory used in training: allocated tensors on a GPU, the process's resident memory on a CPU."""
        return self.record.peak_bytes

    def wait(self, *, timeout: float | None = None) -> Run:
        """Block until a background run ends or `timeout` seconds pass. An error that ended it is raised here."""
        if timeout is not None and not (isinstance(timeout, numbers.Real) and timeout >= 0):
            raise ToolkitError(f"timeout is {timeout!r}, but must be a number of seconds, or None to wait for the end.")
        controls = self._controls_for("wait")
        if controls:
            controls.wait(timeout and min(float(timeout), threading.TIMEOUT_MAX))
        return self

    def stop(self) -> Run:
        """Save and pause a background run."""
        controls = self._controls_for("stop")
        if controls:
            controls.stop()
        return self

    def resume(self) -> Run:
        """Go on with a paused background run."""
        if not self.controls:
            raise ToolkitError(
                "Only a background run has resume(). To continue this one, make the same train call again."
            )
        self.controls.resume()
        return self

    def _controls_for(self, action: str) -> BackgroundControls | None:
        """The controls of a background run. It is an error to steer a running run that this object only shows."""
        if not self.controls and self.status == "running":
            raise ToolkitError(
                f"This Run only shows the folder {self.directory}. Call {action}() on the Run that "
                "train(..., background=True) returned, in the kernel that trains it."
            )
        return self.controls

    def to_dict(self) -> dict[str, object]:
        """The run's paths, status, figures and curves, by their attributes' names."""
        return {
            "directory": self.directory,
            "adapter_path": self.adapter_path,
            "status": self.status,
            "train_seconds": self.train_seconds,
            "tokens_per_second": self.tokens_per_second,
            "peak_bytes": self.peak_bytes,
            "best_step": self.best_step,
            "verified": self.verified,
            "losses": self.losses,
            "eval_losses": self.eval_losses,
            "advice": self.advice,
            "parent": self.parent,
            "metrics": self.metrics,
        }

    def facts(self) -> list[tuple[str, str]]:
        """The rows of the table that shows the run."""
        rows = [("Model", self.record.model), ("Steps", f"{len(self.history):,} of {self.record.total_steps:,}")]
        if self.parent:
            rows.append(("Went on from", self.parent))
        if share := self.record.settings.get("replay"):
            rows.append(("Replay", f"{100 * share:.3g}% of the rows are general prompts"))
        if self.history:
            first = headline(self.history[0].loss, self.history[0].metrics)
            last = headline(self.history[-1].loss, self.history[-1].metrics)
            rows += [(name.capitalize(), f"{first.get(name, '?')} at first, {last[name]} at last") for name in last]
            speed = f"{self.tokens_per_second:,.0f} tokens a second"
            rows.append(("Time", f"{format_seconds(self.train_seconds)} at {speed}"))
            rows.append(("Peak memory", format_bytes(self.peak_bytes)))
        if self.best_step and self.best_step in self.eval_losses:
            rows.append(("Kept", f"step {self.best_step}, held-out loss {self.eval_losses[self.best_step]:.3f}"))
        if self.advice:
            rows.append(("Advice", self.advice))
        if self.verified == "fell back":
            rows.append(("Fast step", "parts of it failed their check here and were left out"))
        return [*rows, ("Folder", str(self.directory))]

    def __repr__(self) -> str:
        return f"Run ({self.status})\n{markup.text_table(self.facts())}"

    def _repr_html_(self) -> str:
        return markup.card(f"Run ({self.status})", markup.table(self.facts()))


class TrainingInterrupted(KeyboardInterrupt):
    """Training was stopped, and `run` is saved. It is a KeyboardInterrupt, so a notebook's Run All ends here.

    >>> try:
    ...     run = nbt.train(model, data)
    ... except nbt.TrainingInterrupted as stopped:
    ...     run = stopped.run
    """

    def __init__(self, run: Run) -> None:
        self.run = run
        call = "The same call"
        if run.began_afresh:
            call += if_offered("resume", " without " + setting("resume=False"))
        if run.record.status == "finished":
            super().__init__(f"The run had already finished, and is saved in {run.directory}. " + call + " loads it.")
        else:
            steps = f"{len(run.losses):,} of {run.record.total_steps:,}"
            super().__init__(
                f"Stopped after step {steps} and saved in {run.directory}. " + call + " continues the run."
            )

    def _render_traceback_(self) -> list[str]:
        """Have IPython show the message alone."""
        return [f"TrainingInterrupted: {self}"]


# The evaluations in a run's folder. In each function, `steps` is how far the run has been trained.


class _KeptEvaluation(NamedTuple):
    made: str
    """The time, in ISO format."""
    evaluation: Evaluation


def keep_evaluation(directory: Path, steps: int, rows: Data, evaluation: Evaluation, *, is_against: bool) -> None:
    """Store an evaluation in a run's folder. One against another model leaves the run's own verdict in place."""
    made = datetime.datetime.now(datetime.UTC).isoformat()
    content = {"format": _EVALUATION_FORMAT, "steps": steps, "made": made, "evaluation": evaluation.to_record()}
    judge = f"-{evaluation.judge.digest}" if evaluation.judge else ""
    name = rows.digest + judge + (_AGAINST if is_against else "")
    with contextlib.suppress(WriteError):  # A run on a read-only disk can still be evaluated.
        write_text(directory / EVALUATIONS / f"{name}.json", json.dumps(content))


def kept_evaluation(directory: Path, steps: int, digest: str) -> Evaluation | None:
    """The newest stored evaluation on the rows that have this `Data.digest`, with whichever judge."""
    files = [file for file in (directory / EVALUATIONS).glob(f"{digest}*.json") if not file.stem.endswith(_AGAINST)]
    kept = [found for file in files if (found := _read_evaluation(file, steps))]
    return max(kept, key=lambda found: found.made).evaluation if kept else None


def _latest_evaluation(directory: Path, steps: int) -> Evaluation | None:
    """The newest evaluation. One against another model, or on training rows alone, counts only if there is no other."""
    by_rank: dict[tuple[bool, bool, str], Evaluation] = {}
    for file in (directory / EVALUATIONS).glob("*.json"):
        kept = _read_evaluation(file, steps)
        if kept:
            has_unseen_rows = kept.evaluation.trained_rows < kept.evaluation.rows
            is_own_verdict = not file.stem.endswith(_AGAINST)
            by_rank.setdefault((has_unseen_rows, is_own_verdict, kept.made), kept.evaluation)
    return by_rank[max(by_rank)] if by_rank else None


def _read_evaluation(file: Path, steps: int) -> _KeptEvaluation | None:
    """Read a stored evaluation. None if the file is damaged, or if the run has been trained further since."""
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError, AttributeError):
        content = json.loads(file.read_bytes())
        if content["format"] in (1, 2, 3, _EVALUATION_FORMAT) and content["steps"] == steps:
            evaluation = Evaluation.from_record(content["evaluation"])
            return _KeptEvaluation(content["made"], dataclasses.replace(evaluation, run_directory=file.parents[1]))
    return None
