"""One call of `train`: find or make the run, train it, and save what is sound whether it finishes, stops or fails."""

from __future__ import annotations

import contextlib
import dataclasses
import datetime
import functools
import os
import threading
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch

from nbtoolkit import hardware
from nbtoolkit.common.errors import ToolkitError
from nbtoolkit.common.files import WriteError
from nbtoolkit.common.messages import if_offered, in_code, joined, message_of, setting
from nbtoolkit.common.stopping import Stop
from nbtoolkit.data import Data, Prompts, count_overlap
from nbtoolkit.evaluation.trained_rows import TrainedRows
from nbtoolkit.events import Listener, Note, Step, TrainingStarted
from nbtoolkit.methods import method_named
from nbtoolkit.methods.base import TrainingInputs
from nbtoolkit.methods.replay import rows_per_epoch
from nbtoolkit.model import lora, replanning, tokens
from nbtoolkit.model.generation import answer_tokens, stop_tokens
from nbtoolkit.model.handle import Model
from nbtoolkit.planning.plans import record_speed
from nbtoolkit.planning.prompting import prompting
from nbtoolkit.planning.workload import turn_groups, with_replay
from nbtoolkit.pretrained import hub
from nbtoolkit.runs import checkpoints, folder, identity, reward_source, saved_adapter, training_rows
from nbtoolkit.runs.checkpoints import CheckpointState
from nbtoolkit.runs.reward_record import RewardCheck
from nbtoolkit.runs.run import Run, TrainingInterrupted
from nbtoolkit.runs.writer import RunWriter
from nbtoolkit.step.cpu import tuned_heap
from nbtoolkit.step.parallel import Parallel
from nbtoolkit.step.stepper import Stepper
from nbtoolkit.training.continuing import earlier_run
from nbtoolkit.training.loop import Diverged, PartialUpdate, Schedule, TrainingLoop
from nbtoolkit.training.optimiser import Optimiser
from nbtoolkit.training.replaying import replayed_rows
from nbtoolkit.training.trackers import require_trackers, tracking

# The outcomes of checking the fast step. A run records the first of these that any rank had.
_VERIFIED = ("fell back", "skipped", "passed")
# The speed that later plans show is the mean over so many steps.
_RECENT_STEPS = 20


class Job:
    """One training call. Making it reserves the model and the run folder; `execute` trains and lets go of both."""

    def __init__(
        self,
        model: Model,
        data: Data,
        eval_data: Data | None,
        progress: Listener,
        *,
        resume: bool | Path,
        rewards: object = None,
    ) -> None:
        """`resume` says whether to continue a matching run, or names the very folder to continue."""
        self._model = model
        self._progress = progress
        self._method = method_named(model.plan.method)
        self._rewards = self._method.rewards(model.plan.settings, rewards)
        self.stop = Stop()
        self._parallel = Parallel(self.stop, progress)
        # Only rank 0 has these: a writer if there is training to do, and a check if the method uses rewards.
        self._writer: RunWriter | None = None
        self._reward_check: RewardCheck | None = None
        self._report_to_trackers: Callable[[Step, float], None] | None = None
        with contextlib.ExitStack() as held:
            held.enter_context(model.reserved("training"))
            self._prepare(data, eval_data, resume)
            if model.shards:
                model.shards.join(self._parallel)
            opened = self._open_folder(data, resume, held) if self._parallel.is_main else None
            opened = self._parallel.broadcast(opened)
            assert opened is not None
            self.run = Run(*opened)
            self.run.began_afresh = not resume
            if self._parallel.is_main:
                self._keep_row_digests(data)
                training_rows.keep(self.run.record, data)
                reward_source.keep(self.run.directory, self._rewards)
            self._held = held.pop_all()

    def execute(self) -> Run:
        """Train the run to its end, or load its adapter if it is already finished."""
        with self._held, self.stop.on_signals():
            if self.run.record.status == "finished":
                self._load_finished()
            else:
                self._train()
            if self.run.advice:
                self._progress(Note(self.run.advice, "warning"))
        if self.stop.signalled:  # Too late to stop the run, but the cells after it must not start.
            raise TrainingInterrupted(self.run)
        return self.run

    # Before training

    def _prepare(self, data: Data, eval_data: Data | None, resume: bool | Path) -> None:
        """Plan again for these rows, tokenise them, and refuse what cannot work, all before there is a run folder."""
        model = self._model
        progress = self._progress
        require_trackers(model.plan.report_to)
        if model.plan.early_stopping and eval_data is None:
            way_out = in_code(
                setting("eval_data=", verb="Pass") + ", for instance from data.split().",
                otherwise="Hold out some of the data, or clear that setting.",
            )
            raise ToolkitError(setting("early_stopping") + " needs a held-out loss. " + way_out)

        images = [*data.images, *(eval_data.images if eval_data else ())]
        self._method.check_images(eval_data or data)
        model.require_sight(images)
        plan = replanning.replan_for_data(model, data, progress)
        located = plan.settings.replace(model=plan.blueprint.source)
        current = prompting(located, data, plan.blueprint.start, model.tokenizer, reasoning=model.chosen_reasoning)
        opened = resume if isinstance(resume, Path) else model.run_directory
        earlier = earlier_run(model, data, plan, current, self._rewards, opened, progress) if resume else None
        if earlier:
            plan, self._prompting = earlier
        else:
            self._prompting = current
            tokens.end_on_a_known_token(model, progress)
        # One rank may have to quantize after all, or be the only one to see the folder of a run that began quantized.
        quantizations = set(self._parallel.gather(plan.quantization)) - {"none"}
        if quantizations and plan.quantization == "none":
            plan = replanning.replan_for_data(model, data, progress, quantization=min(quantizations))

        kinds = self._prompting.trained.kinds
        self._examples = model.examples(self._prompting.data, progress, kinds)
        self._eval_examples = None
        if eval_data is not None:
            self._eval_examples = model.examples(self._prompting.held_out(eval_data), progress, kinds)
        self._method.check_loss(model.plan.settings, self._examples, self._eval_examples, self._rewards)

        # A run of an earlier release keeps its own prompts, so today's warnings about them do not apply.
        outdated = set(current.warnings) - set(self._prompting.warnings)
        warnings = [warning for warning in plan.warnings if warning not in outdated]
        if eval_data is not None and (repeated := count_overlap(data, eval_data)):
            warnings.append(f"{repeated:,} evaluation rows ask what training rows do, so their loss flatters the run.")
        for warning in warnings:
            progress(Note(warning, "warning"))
        replanning.adopt(model, plan, progress)
        if model.tower:
            model.tower.keep_only(image.digest for image in images)
            if images:
                model.tower.load()

    def _open_folder(
        self, data: Data, resume: bool | Path, held: contextlib.ExitStack
    ) -> tuple[Path, folder.RunRecord, list[Step]]:
        """Find or make the run's folder, and give it with its record and, if the run is finished, its steps."""
        model = self._model
        plan = model.plan
        wanted = identity.new_record(plan, model.digest, self._examples, self._eval_examples, self._rewards)
        wanted.data_name = data.origin.name
        wanted.supplies_prompts = self._prompting.supplies_prompts
        self._warn_of_replaced_adapter(wanted, resume)
        if isinstance(self._examples, Prompts):
            self._reward_check = RewardCheck(self._rewards, self._examples)
        found = identity.find_run(plan, wanted, resume, model.run_directory, self._progress, self._reward_check)
        directory, record = found or (None, wanted)
        self._record_is_stale = self._update_record(record, wanted)

        if directory and record.status == "finished":
            if saved_adapter.read(directory, record) is not None:
                if self._reward_check:
                    with contextlib.suppress(WriteError):  # A run on a read-only disk still loads.
                        self._reward_check.keep_in(directory)
                return directory, record, checkpoints.history(directory, record.fingerprint)
            self._progress(Note(f"The adapter in {directory} is damaged or missing; making it again.", "warning"))
        self._writer = RunWriter(plan, record, directory, self._progress)
        held.callback(self._writer.release)
        self._writer.begin()
        return self._writer.directory, record, []

    def _update_record(self, record: folder.RunRecord, wanted: folder.RunRecord) -> bool:
        """Bring a run's record up to date with this call, and say whether a finished run's must be written again."""
        # The fingerprint says that the weights are the same, so this is where the base model is now.
        has_moved = record.model != wanted.model and os.path.isabs(record.model) and not hub.is_folder(record.model)
        if has_moved or record.status != "finished":
            record.model = wanted.model
            record.revision = wanted.revision
        trained = self._prompting.trained
        trained = dataclasses.replace(
            trained,
            longest_row=max(self._examples.max_length, trained.longest_row or 0),
            # The same tokens may have been read from a file that no longer shows their template.
            prompt_template=trained.prompt_template or record.trained.prompt_template,
            teachers=trained.teachers or record.trained.teachers,
        )
        has_new_prompting = record.set_prompting(trained)
        record.reward_code = wanted.reward_code
        record.built_in_rewards = wanted.built_in_rewards
        record.parent = wanted.parent
        record.data_name = wanted.data_name
        return has_moved or has_new_prompting

    def _keep_row_digests(self, data: Data) -> None:
        """Store the digests by which `evaluate` knows the training rows. A run of format 1 or 2 gets them now."""
        start = self._model.plan.blueprint.start
        own = TrainedRows.of(self._prompting.data, self._prompting.trained)
        of_parent = training_rows.read(training_rows.run_of(start)) if start else None
        stored = training_rows.read(self.run.directory)
        with contextlib.suppress(WriteError):  # A finished run on a read-only disk still loads.
            training_rows.write(self.run.directory, data, TrainedRows.union([own, of_parent, stored]) or own)

    def _warn_of_replaced_adapter(self, wanted: folder.RunRecord, resume: bool | Path) -> None:
        """Say that training replaces the model's present adapter, or refuse if that would lose its only copy."""
        model = self._model
        if not model.has_adapter or identity.record_if_same(model.run_directory, wanted):
            return
        start = model.plan.blueprint.start
        if start and not model.adapter_is_unsaved and model.run_directory in (None, Path(start.source)):
            return  # It is the adapter that this run starts from.
        to_go_on = "To go on from it, set " + setting("start_from") + " to its run or its export."
        if model.adapter_is_unsaved and not model.run_directory and resume:
            way_out = in_code(
                'To keep it, call export(model, "folder", format="adapter") first; to drop it, pass resume=False.',
                otherwise="Export it first.",
            )
            raise ToolkitError(
                "train starts from a fresh adapter, and the model's present one is saved nowhere. "
                + to_go_on
                + " "
                + way_out
            )
        kept = f", which stays in {model.adapter_place}" if model.adapter_place else ""
        self._progress(Note(f"This run does not start from the model's present adapter{kept}. " + to_go_on, "warning"))

    def _add_adapter(self) -> None:
        """Put the run's initial adapter on the model, and tell the model which run it belongs to."""
        lora.add_adapter(self._model)
        self._model.run_directory = self.run.directory
        self._model.trained = self.run.record.trained
        self._model.rewards = self._rewards

    def _load_finished(self) -> None:
        """Give the model the adapter of a finished run, and repair the files around that adapter."""
        directory = self.run.directory
        record = self.run.record
        self._add_adapter()
        if self._parallel.is_main:
            lora.set_adapter_weights(self._model.module, saved_adapter.read(directory, record) or {})
            self._model.note_adapter_as_stored()
            if self._record_is_stale:
                with contextlib.suppress(WriteError):  # A run on a read-only disk still loads.
                    record.write(directory)
            template = record.chat_template or self._model.tokenizer.chat_template
            if damaged := saved_adapter.damaged_files(directory, record, template):
                problem = f"The adapter in {directory} has damaged or missing files ({', '.join(damaged)})"
                self._progress(Note(f"{problem}; writing them again.", "warning"))
                saved_adapter.write(self._model, directory, record, self.run.history)
                record.write(directory)
        note = f"This run is already finished, so its adapter was loaded from {directory}."
        if self._eval_examples is not None:
            note += in_code(" Nothing was evaluated now; evaluate(model, eval_data) does that.")
        note += if_offered(
            "resume",
            " To train again, " + setting("resume=False", verb="pass") + ".",
            otherwise=" For a new run, change a setting or the data.",
        )
        self._progress(Note(note))

    # Training

    def _train(self) -> None:
        """Set the process and the model up for training, train, and record how it ended."""
        plan = self._model.plan
        try:
            with contextlib.ExitStack() as stack:
                self._peak_meters = [stack.enter_context(hardware.PeakMeter(device)) for device in plan.devices]
                if plan.device == "cpu":
                    stack.enter_context(tuned_heap(frugal=plan.gradient_checkpointing or plan.sharding))
                if self._reward_check:
                    stack.enter_context(self._reward_check.watching(self.run.directory))
                self._add_adapter()
                outcomes = self._parallel.gather(replanning.verify_and_replan(self._model, self._progress))
                self.run.record.verified = min(outcomes, key=_VERIFIED.index)
                self._replayed = replayed_rows(self._model, self.run, self._parallel, self._progress)
                with self._model.computing(training=True) as stepper:
                    stack.callback(stepper.drop_speed_ups)  # Before the heap is trimmed, or it would keep that memory.
                    stepper.borrows_generators = threading.current_thread() is threading.main_thread()
                    self._parallel.device = stepper.device
                    while self.run.record.status == "running":
                        self._train_from_checkpoint(stepper)
        except KeyboardInterrupt:
            self._set_status("interrupted")
            raise TrainingInterrupted(self.run) from None
        except BaseException:
            with contextlib.suppress(ToolkitError):
                self._set_status("failed")
            raise
        finally:
            hardware.release_cached(plan.device)

    def _train_from_checkpoint(self, stepper: Stepper) -> None:
        """Train from the last checkpoint to the end, and save.

        If memory runs out in the middle of an update, it returns with the run still running, and must be called again.
        """
        self._loop = self._restored_loop(stepper)
        try:
            self._run_loop(self._loop)
            self._save(self._loop)
            self._set_status("finished")
            self._model.note_adapter_as_stored()
        except PartialUpdate:
            if self._parallel.world_size > 1:
                raise
            self._add_adapter()
            stepper.module = self._model.module.train()
        except ToolkitError as error:
            self._say_what_is_saved(error)
            raise
        finally:
            stepper.module.zero_grad()
            del self._loop

    def _restored_loop(self, stepper: Stepper) -> TrainingLoop:
        """Make the training loop, with the weights, the moments and the history of the last checkpoint."""
        plan = self._model.plan
        run = self.run
        groups = turn_groups(self._examples) if run.record.joins_turns else None
        if groups is None:
            groups = np.arange(len(self._examples))
        schedule = Schedule(plan.settings, rows_per_epoch(plan.replay, len(self._examples)), groups)
        examples = with_replay(self._examples, self._replayed)
        # The objective comes before the checkpoint is restored, so that a reference policy is the initial adapter.
        inputs = TrainingInputs(
            settings=plan.settings,
            total_steps=schedule.steps,
            stepper=stepper,
            parallel=self._parallel,
            examples=examples,
            eval_examples=self._eval_examples,
            rewards=self._rewards,
            first_epoch=schedule.first_epoch,
            chat_format=self._model.chat_format,
            stop_tokens=stop_tokens(self._model),
            generate=functools.partial(answer_tokens, self._model, stepper, with_end=True),
        )
        objective = self._method.objective(inputs)
        optimiser = Optimiser(stepper.module, plan)

        state = CheckpointState(run.record.fingerprint)
        history: list[Step] = []
        best_adapter: dict[str, torch.Tensor] = {}
        if self._writer:
            history = self._writer.rewind(self._eval_examples.fingerprint if self._eval_examples else None)
            if checkpoint := self._writer.checkpoint:
                state = checkpoint.state
                saved = checkpoint.tensors()
                optimiser.restore(saved)
                best_adapter = {name.removeprefix("best/"): saved[name] for name in saved if name.startswith("best/")}
        state, history = self._parallel.broadcast((state, history), optimiser.tensors().values())
        if state.scaler:
            optimiser.scaler.load_state_dict(state.scaler)
        run.history[:] = history
        run.record.peak_bytes = state.peak_bytes
        return TrainingLoop(
            plan=plan,
            schedule=schedule,
            stepper=stepper,
            objective=objective,
            optimiser=optimiser,
            examples=examples,
            has_eval_examples=bool(self._eval_examples),
            history=run.history,
            parallel=self._parallel,
            stop=self.stop,
            progress=self._progress,
            on_step=self._on_step,
            best_adapter=best_adapter,
        )

    def _run_loop(self, loop: TrainingLoop) -> None:
        """Run the loop. If it ends early, save its state if that is sound, and else go back to the last checkpoint."""
        model = self._model
        try:
            self._progress(self._started_event(loop))
            with contextlib.ExitStack() as stack:
                if self._writer and model.plan.report_to:
                    trackers = tracking(model.plan, model.module, self.run.directory)
                    self._report_to_trackers = stack.enter_context(trackers)
                stack.enter_context(loop.stepper.installed())
                if loop.evaluate_if_missed() and self._writer:
                    self._writer.rewrite_logs(loop.history)
                loop.run()
        except (PartialUpdate, WriteError):
            raise
        except BaseException as error:
            if loop.optimiser.is_consistent() and not isinstance(error, Diverged):
                self._save(loop)
            elif self._writer and self._writer.checkpoint:
                lora.set_adapter_weights(model.module, self._writer.checkpoint.tensors("adapter/"))
            else:
                lora.remove_adapter(model)
            raise
        finally:
            self._report_to_trackers = None

    def _started_event(self, loop: TrainingLoop) -> TrainingStarted:
        return TrainingStarted(
            directory=str(self.run.directory),
            device=self._model.plan.device,
            total_steps=loop.schedule.steps,
            losses=tuple(self.run.losses),
            predicted_peak_bytes=self._model.plan.memory.peak_bytes,
            eval_losses=self.run.eval_losses,
            metrics=tuple(step.metrics for step in self.run.history if step.metrics),
        )

    def _on_step(self, step: Step, gradient_norm: float) -> None:
        """Note a finished step's memory and speed, log it, save a checkpoint if one is due, and report it."""
        record = self.run.record
        record.peak_bytes = max(record.peak_bytes, sum(meter.peak_bytes for meter in self._peak_meters))
        recent = self.run.history[-_RECENT_STEPS:]
        if not self._model.plan.blueprint.work.images:  # Their first epoch is far slower than the others.
            record_speed(self._model.plan, sum(one.tokens for one in recent) / sum(one.seconds for one in recent))
        if self._writer:
            checkpoint_is_due = self._writer.add_step(step)
            if checkpoint_is_due:
                self._save_checkpoint(self._loop)
        if self._report_to_trackers:
            self._report_to_trackers(step, gradient_norm)
        self._progress(step)

    # Saving

    def _save_checkpoint(self, loop: TrainingLoop) -> None:
        """Write the weights, the moments and early stopping's best adapter, unless a value is not finite."""
        if self._writer and loop.optimiser.is_finite():
            best = {f"best/{name}": weight for name, weight in loop.best_adapter.items()}
            scaler = loop.optimiser.scaler.state_dict()
            self._writer.save_checkpoint(loop.history, loop.best_step, loop.optimiser.tensors() | best, scaler)

    def _save(self, loop: TrainingLoop) -> None:
        """Write a checkpoint and the peft adapter. A run that early stopping has watched ends on its best adapter."""
        if not (self._writer and loop.steps_done):
            return
        self._save_checkpoint(loop)
        if loop.is_over and loop.best_adapter:
            lora.set_adapter_weights(self._model.module, loop.best_adapter)
            self.run.record.best_step = loop.best_step
            self._progress(Note(f"Kept the adapter of step {loop.best_step:,}, which had the lowest held-out loss."))
        saved_adapter.write(self._model, self._writer.directory, self.run.record, loop.history)
        training_rows.remember_run(self._writer.directory, self.run.record)

    def _say_what_is_saved(self, error: ToolkitError) -> None:
        """Add to an error's message how much of the run is on disk, and how to save the rest."""
        sentences = [message_of(error)]
        if self._writer:
            sentences.append(self._writer.what_is_safe())
        if isinstance(error, WriteError):
            self._model.adapter_is_unsaved = True
            export = in_code(
                'export(model, "other/folder", format="adapter")', otherwise="exporting it to another disk"
            )
            sentences.append("The adapter is still in memory: " + export + " saves it.")
        error.args = (joined(" ", filter(None, sentences)),)

    def _set_status(self, status: str) -> None:
        self.run.record.status = status
        if status == "finished":
            self.run.record.finished = datetime.datetime.now(datetime.UTC).isoformat()
        if self._writer:
            self._writer.set_status(status)
