"""One call of `train`: find or make the run, train, and leave the folder right however that ends."""

from __future__ import annotations

import contextlib
import shutil
import time
from pathlib import Path

from nbtoolkit import hardware
from nbtoolkit.data import Data, count_overlap
from nbtoolkit.errors import ToolkitError
from nbtoolkit.events import Listener, Note, Step, TrainingStarted
from nbtoolkit.files import PARTIAL_PREFIX, WriteError, remove
from nbtoolkit.model import adapters, loading
from nbtoolkit.model.evaluation import tokenized_for
from nbtoolkit.model.handle import Model
from nbtoolkit.planning.plans import record_speed
from nbtoolkit.step.heap import tuned_heap
from nbtoolkit.step.stepper import Stepper
from nbtoolkit.training import checkpoints, folder, identity, saved_adapter
from nbtoolkit.training.checkpoints import Checkpoint, State
from nbtoolkit.training.claims import Claim
from nbtoolkit.training.learner import Learner
from nbtoolkit.training.loop import Diverged, Loop, TornUpdate
from nbtoolkit.training.ranks import Ranks
from nbtoolkit.training.run import Run, TrainingInterrupted
from nbtoolkit.training.stopping import Stop
from nbtoolkit.units import MIB, format_bytes

SAVE_SECONDS = 180


class Job:
    """Construction reserves the model and the run folder; `execute` trains and lets go of both."""

    def __init__(
        self, model: Model, data: Data, eval_data: Data | None, progress: Listener, *, resume: bool | Path
    ) -> None:
        """`resume` may name the very folder to continue."""
        self._model, self._progress = model, progress
        self.stop, self._ranks = Stop(), Ranks()
        self._claim: Claim | None = None
        self._checkpoint: Checkpoint | None = None
        self._saved_at = time.monotonic()
        with contextlib.ExitStack() as held:
            held.enter_context(model._reserved("training"))
            self._prepare(data, eval_data)
            opened = self._open(data.system, resume, held) if self._ranks.leads else None
            self.run = Run(*self._ranks.follow(opened))
            self._held = held.pop_all()

    def execute(self) -> Run:
        with self._held, self.stop.on_signals():
            if self.run.status == "finished":
                self._take_finished()
            else:
                self._train()
        return self.run

    def _prepare(self, data: Data, eval_data: Data | None) -> None:
        from nbtoolkit.training.trainer import require_trackers

        model, progress = self._model, self._progress
        require_trackers(model.plan.report_to)
        if model.plan.early_stopping and eval_data is None:
            raise ToolkitError(
                "early_stopping needs an evaluation loss. Pass eval_data=, for instance from data.split()."
            )
        self._rows = tokenized_for(model, data, progress)
        self._eval_rows = None if eval_data is None else tokenized_for(model, eval_data, progress)
        plan = loading.refitted(model, data, progress)
        warnings = list(plan.warnings)
        if eval_data is not None and (repeated := count_overlap(data, eval_data)):
            warnings.append(
                f"{repeated:,} evaluation rows are also training rows, so the evaluation loss flatters the run."
            )
        for warning in warnings:
            progress(Note(warning, "warning"))
        loading.adopt(model, plan, progress)

    def _open(
        self, system: str | None, resume: bool | Path, held: contextlib.ExitStack
    ) -> tuple[Path, folder.Record, list[Step]]:
        plan = self._model.plan
        record = identity.new_record(plan, self._model._digest, self._rows, self._eval_rows, system)
        earlier = identity.find_earlier(plan, record, self._progress) if resume is True else None
        if isinstance(resume, Path):
            earlier = resume, folder.Record.read(resume)
            if earlier[1].fingerprint != record.fingerprint:
                raise ToolkitError(
                    f"The model or its quantization has changed since {resume} was paused. Call train again."
                )
        if earlier and earlier[1].status == "finished":
            if saved_adapter.read(*earlier) is not None:
                return *earlier, folder.read_metrics(earlier[0])
            self._progress(Note(f"The adapter in {earlier[0]} is damaged or missing; making it again.", "warning"))
        _require_disk(Path(plan.output_dir).expanduser().absolute(), plan.memory.adapter_bytes, resuming=bool(earlier))
        directory, record = earlier or (folder.create(plan, record), record)
        self._claim = Claim(directory, self._progress)
        held.callback(self._claim.release)
        for leftover in (
            *directory.glob(f"{PARTIAL_PREFIX}*"),
            *directory.glob(f"{folder.CHECKPOINTS}/{PARTIAL_PREFIX}*"),
        ):
            remove(leftover)
        record.status = "running"
        record.describe(plan)
        record.write(directory)
        return directory, record, []

    def _attach(self) -> None:
        adapters.add_adapter(self._model)
        self._model.run_directory, self._model.system = self.run.directory, self.run._record.system

    def _take_finished(self) -> None:
        self._attach()
        if self._ranks.leads:
            adapters.set_adapter_weights(
                self._model.module, saved_adapter.read(self.run.directory, self.run._record) or {}
            )
        self._progress(
            Note(
                f"This run is already finished, so its adapter was loaded from {self.run.directory}. "
                "To train again, pass resume=False."
            )
        )

    def _train(self) -> None:
        plan, record = self._model.plan, self.run._record
        retreat: tuple[int, bool] | None = None
        try:
            with contextlib.ExitStack() as stack:
                self._meters = [stack.enter_context(hardware.PeakMeter(device)) for device in plan.devices]
                if plan.device == "cpu":
                    stack.enter_context(tuned_heap(frugal=plan.gradient_checkpointing))
                while record.status == "running":
                    self._attach()
                    with self._model._computing(training=True) as stepper:
                        stepper.micro_batch_tokens, stepper.checkpointing = retreat or (
                            plan.micro_batch_tokens,
                            plan.gradient_checkpointing,
                        )
                        self._stretch(stepper)
                        retreat = stepper.micro_batch_tokens, stepper.checkpointing
        except KeyboardInterrupt:
            self._set_status("interrupted")
            raise TrainingInterrupted(self.run) from None
        except BaseException:
            record.status = "failed"
            with contextlib.suppress(ToolkitError):
                self._set_status("failed")
            raise
        finally:
            hardware.release_cached(plan.device)

    def _stretch(self, stepper: Stepper) -> None:
        """Train from the newest checkpoint. If it returns with the run still running, it must be called again."""
        from nbtoolkit.training.trainer import trainer_for

        model, plan = self._model, self._model.plan
        loop = self._loop = self._restored(stepper)
        own_folder = self.run.directory if self._ranks.leads else None
        try:
            self._progress(
                TrainingStarted(
                    str(self.run.directory),
                    plan.device,
                    loop.schedule.steps,
                    tuple(self.run.losses),
                    plan.memory.peak_bytes,
                )
            )
            with (
                trainer_for(
                    model.module, model.tokenizer, plan, loop, loop.schedule, loop.learner.optimizer, own_folder
                ) as trainer,
                stepper.installed(),
            ):
                loop.run(trainer.train)
            self._save_all()
            self._set_status("finished")
        except TornUpdate:
            if self._ranks.count > 1:
                raise
        except WriteError as error:
            model._adapter_is_unsaved = True
            rescue = 'The adapter is still in memory: export(model, "another/folder", format="adapter") saves it.'
            raise ToolkitError(f"{error} {self._safe_point()} {rescue}") from error
        except BaseException as error:
            if loop.learner.is_whole() and not isinstance(error, Diverged):
                self._save_all()
            else:
                self._fall_back()
            if isinstance(error, ToolkitError):
                raise type(error)(f"{error} {self._safe_point()}") from error.__cause__
            raise
        finally:
            loop.learner.optimizer.zero_grad()
            del self._loop

    def _restored(self, stepper: Stepper) -> Loop:
        plan, run = self._model.plan, self.run
        learner = Learner(stepper, plan.learning_rate, self._ranks)
        state, best = State(run._record.fingerprint), {}
        if self._ranks.leads:
            self._checkpoint = checkpoints.newest(run.directory / folder.CHECKPOINTS, state.fingerprint, self._progress)
            if self._checkpoint:
                state, best = self._checkpoint.state, self._checkpoint.tensors("best/")
                learner.restore(self._checkpoint.tensors())
                self._progress(Note(f"Continuing the run in {run.directory} after step {len(state.history):,}."))
            elif folder.read_metrics(run.directory):
                self._progress(
                    Note(f"The run in {run.directory} has no intact checkpoint, so it starts again.", "warning")
                )
            folder.write_metrics(run.directory, state.history)
        state = self._ranks.follow(state, learner.tensors().values())
        if state.scaler:
            learner.scaler.load_state_dict(state.scaler)
        run._history[:], run._record.peak_bytes = state.history, state.peak_bytes
        return Loop(
            plan,
            learner,
            self._rows,
            self._eval_rows,
            run._history,
            self._ranks,
            self.stop,
            self._progress,
            self._on_step,
            best,
        )

    def _on_step(self, step: Step) -> None:
        plan, record = self._model.plan, self.run._record
        record.peak_bytes = max(record.peak_bytes, sum(meter.peak_bytes for meter in self._meters))
        recent = self.run._history[-20:]
        record_speed(plan, sum(item.tokens for item in recent) / sum(item.seconds for item in recent))
        if self._claim:
            self._claim.check()
            folder.append_metrics(self.run.directory, step)
            if (
                step.step % plan.save_steps == 0
                if plan.save_steps
                else time.monotonic() - self._saved_at >= SAVE_SECONDS
            ):
                self._save_checkpoint()
        self._progress(step)

    def _save_checkpoint(self) -> None:
        loop, last, record = self._loop, self._checkpoint, self.run._record
        if (last and len(last.state.history) == loop.done) or not loop.learner.is_finite():
            return
        state = State(record.fingerprint, list(loop.history), loop.learner.scaler.state_dict(), record.peak_bytes)
        tensors = loop.learner.tensors() | {f"best/{name}": weight for name, weight in loop.best.items()}
        self._checkpoint = checkpoints.save(
            self.run.directory / folder.CHECKPOINTS, state, tensors, keep=last.path if last else None
        )
        self._saved_at = time.monotonic()

    def _save_all(self) -> None:
        loop, record = self._loop, self.run._record
        if not (self._claim and loop.done):
            return
        self._claim.check()
        self._model._adapter_is_unsaved = True
        loop.learner.optimizer.zero_grad()
        self._save_checkpoint()
        if loop.is_over and loop.best:
            adapters.set_adapter_weights(self._model.module, loop.best)
            record.best_step = loop.best_step
            self._progress(Note(f"Kept the adapter of step {loop.best_step:,}, which had the lowest evaluation loss."))
        record.adapter_sha256 = saved_adapter.write(self._model, self.run.directory, record, loop.history)
        self._model._adapter_is_unsaved = False

    def _fall_back(self) -> None:
        """The weights in memory cannot be trusted: take the last checkpoint's, or none."""
        if self._checkpoint:
            adapters.set_adapter_weights(self._model.module, self._checkpoint.tensors("adapter/"))
        else:
            adapters.remove_adapter(self._model)

    def _safe_point(self) -> str:
        if not self._checkpoint:
            return "No checkpoint had been saved yet."
        return f"The checkpoint of step {len(self._checkpoint.state.history):,} is intact in {self.run.directory}."

    def _set_status(self, status: str) -> None:
        self.run._record.status = status
        if self._claim:
            self._claim.check()
            self.run._record.write(self.run.directory)


def _require_disk(directory: Path, adapter_bytes: int, *, resuming: bool) -> None:
    """Room for two checkpoints, a third being written, and the adapter with its tokenizer."""
    needed = adapter_bytes * (1 if resuming else 3) + 32 * MIB
    existing = next(path for path in (directory, *directory.parents) if path.exists())
    usage = shutil.disk_usage(existing)
    if usage.total and usage.free < needed:  # Some mounts report no size at all.
        raise WriteError(
            directory, f"the run needs {format_bytes(needed)} and the disk has {format_bytes(usage.free)} free"
        )
