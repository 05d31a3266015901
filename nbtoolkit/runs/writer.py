"""`RunWriter`, which makes a run's folder and saves into it, and the lock that keeps a second process out.

The lock works on file systems without locks or links. A process writes a claim file of its own and then looks for
others. Of two that come together, at least one sees the other. A thread rewrites the claim as a heartbeat.
"""

from __future__ import annotations

import contextlib
import json
import math
import os
import shutil
import socket
import threading
import time
import uuid
from pathlib import Path
from typing import TYPE_CHECKING, Any

import psutil

from nbtoolkit.common.errors import ToolkitError
from nbtoolkit.common.files import PARTIAL_PREFIX, WriteError, finish_replacing, remove, write_text, writing
from nbtoolkit.common.messages import if_offered, in_code, setting
from nbtoolkit.common.units import MIB, format_bytes
from nbtoolkit.events import Listener, Note, Step
from nbtoolkit.planning import Plan
from nbtoolkit.runs import checkpoints, folder
from nbtoolkit.runs.checkpoints import Checkpoint, CheckpointState
from nbtoolkit.runs.folder import RunRecord

if TYPE_CHECKING:
    from torch import Tensor

# Without `save_steps`, the time between two checkpoints.
SAVE_SECONDS = 180

BEAT_SECONDS = 3.0
# A claim from another host is dead once it has not changed for this long. Clocks differ, so it is watched...
SILENCE_SECONDS = 20.0
# ...unless it is older than clocks are likely to differ.
_SURELY_OLD_SECONDS = 600
# A claim outlives its release if the disk was away or read-only then, so a living process is no proof of a live claim.
_held_here: set[Path] = set()


class RunWriter:
    """Writes a run's record, logs and checkpoints. It holds the folder's lock from construction until `release()`.

    Without a `directory` it makes a new one.
    """

    def __init__(self, plan: Plan, record: RunRecord, directory: Path | None, progress: Listener) -> None:
        _require_disk(plan, directory)
        self.directory = directory or folder.create(plan, record)
        self.record = record
        self.checkpoint: Checkpoint | None = None
        """The newest checkpoint that is known to be intact."""
        self._plan = plan
        self._progress = progress
        self._saved_at = time.monotonic()
        self._logged = 0  # How many steps history.jsonl holds.
        self._lock = RunLock(self.directory, progress)

    def release(self) -> None:
        self._lock.release()

    def begin(self) -> None:
        """Clear away what a killed process has left half written, and mark the run as running."""
        with writing(self.directory):
            finish_replacing(self.directory / folder.ADAPTER)
        for place in (self.directory, self.directory / folder.CHECKPOINTS):
            for leftover in place.glob(f"{PARTIAL_PREFIX}*"):
                remove(leftover)
        self.record.describe(self._plan)
        self.set_status("running")

    def rewind(self, eval_data: str | None) -> list[Step]:
        """Go back to the newest intact checkpoint, and give the steps up to it. `eval_data` is a fingerprint."""
        record = self.record
        progress = self._progress
        self.checkpoint = checkpoints.newest(self.directory / folder.CHECKPOINTS, record.fingerprint, progress)
        history = self.checkpoint.history() if self.checkpoint else []
        if history:
            progress(Note(f"Continuing the run in {self.directory} after step {len(history):,}."))
        elif folder.read_steps(self.directory / folder.METRICS):
            progress(Note(f"The run in {self.directory} has no intact checkpoint, so it starts again.", "warning"))
        lost = sum(math.isnan(step.loss) for step in history)
        if lost:
            progress(Note(f"The losses of {lost:,} earlier steps are lost. What is learned is the same.", "warning"))
        self._record_eval_data(eval_data, history)
        record.write(self.directory)
        self.rewrite_logs(history)
        return history

    def _record_eval_data(self, eval_data: str | None, history: list[Step]) -> None:
        """Note the evaluation rows of this stretch. Losses on other rows cannot be part of the same curve."""
        record = self.record
        last_evaluated = max((step.step for step in history if step.eval_loss is not None), default=0)
        record.other_eval_until = min(record.other_eval_until, last_evaluated)
        if last_evaluated and eval_data and record.eval_data not in (None, eval_data):
            record.other_eval_until = last_evaluated
            changed = in_code("eval_data has changed", otherwise="The held-out rows have changed")
            kept = f"Those up to step {last_evaluated:,} stay in {folder.METRICS} only."
            self._progress(Note(changed + f", so the held-out losses start a new curve. {kept}", "warning"))
        record.eval_data = eval_data or record.eval_data

    def rewrite_logs(self, history: list[Step]) -> None:
        """Make both logs hold exactly these steps."""
        for name in (folder.HISTORY, folder.METRICS):
            folder.write_steps(self.directory / name, history)
        self._logged = len(history)

    def add_step(self, step: Step) -> bool:
        """Log a step, and say whether a checkpoint is due."""
        self._lock.check()
        folder.append_steps(self.directory / folder.METRICS, [step])
        if self._plan.save_steps:
            return step.step % self._plan.save_steps == 0
        return time.monotonic() - self._saved_at >= SAVE_SECONDS

    def save_checkpoint(
        self, history: list[Step], best_step: int | None, tensors: dict[str, Tensor], scaler: dict[str, Any]
    ) -> None:
        """Save the state after the last step of `history`, unless that is saved already.

        The new steps are appended to a log, so that saving takes no longer as the run grows.
        """
        self._lock.check()
        last = self.checkpoint
        if last and last.state.history[-1] == history[-1]:
            return
        folder.append_steps(self.directory / folder.HISTORY, history[self._logged :], durably=True)
        self._logged = len(history)
        # Early stopping goes by the best evaluation and those since.
        since_best = [step for step in history[best_step - 1 : -1] if step.eval_loss is not None] if best_step else []
        state = CheckpointState(self.record.fingerprint, [*since_best, history[-1]], scaler, self.record.peak_bytes)
        self.checkpoint = checkpoints.save(
            self.directory / folder.CHECKPOINTS, state, tensors, keep=last.path if last else None
        )
        self._saved_at = time.monotonic()

    def set_status(self, status: str) -> None:
        self._lock.check()
        self.record.status = status
        self.record.write(self.directory)

    def what_is_safe(self) -> str:
        """A sentence on the last checkpoint, for the end of an error's message."""
        if not self.checkpoint:
            return "No checkpoint had been saved yet."
        checkpoint = f"The checkpoint of step {self.checkpoint.state.done:,}"
        if not os.path.exists(self.checkpoint.path):
            again = in_code("the same call", otherwise="training again")
            return f"{checkpoint} was in {self.directory}; once that is back, " + again + " continues from it."
        return f"{checkpoint} is intact in {self.directory}."


def _require_disk(plan: Plan, continued: Path | None) -> None:
    """Refuse a disk without room for two checkpoints, a third being written, and the adapter with its tokenizer."""
    directory = continued or folder.output_folder(plan)
    needed = plan.memory.adapter_bytes * (1 if continued else 3) + 32 * MIB
    nearest_existing = next(path for path in (directory, *directory.parents) if os.path.exists(path))
    usage = shutil.disk_usage(nearest_existing)
    if usage.total and usage.free < needed:  # Some mounts report no size at all.
        raise WriteError(
            directory, f"the run needs {format_bytes(needed)} and the disk has {format_bytes(usage.free)} free"
        )


class RunLock:
    """The right to write a run's folder, from construction until `release()`. Making it fails if another has it."""

    def __init__(self, directory: Path, progress: Listener) -> None:
        self._directory = directory
        self._path = directory / f"claim-{uuid.uuid4().hex[:12]}.json"
        self._released = threading.Event()
        owner = {"host": socket.gethostname(), "pid": os.getpid(), "started": psutil.Process().create_time()}
        self._heartbeat = threading.Thread(target=self._beat, name="nbtoolkit-claim", daemon=True)
        self._heartbeat.start()
        try:
            _held_here.add(self._path)
            write_text(self._path, json.dumps(owner | {"directory": str(directory.resolve())}))
            for other in set(directory.glob("claim-*.json")) - {self._path}:
                self._remove_if_dead(other, progress)
        except BaseException:
            self.release()
            raise

    def check(self) -> None:
        """Raise if the lock is lost. Call it before writing: a long frozen process may have been taken for dead."""
        if not self._directory.is_dir():
            raise WriteError(self._directory, "the folder is gone")
        if not self._path.exists():
            raise ToolkitError(f"Another process has taken over the run in {self._directory}, so this one stops.")

    def release(self) -> None:
        self._released.set()
        _held_here.discard(self._path)
        self._heartbeat.join()
        remove(self._path)

    def _beat(self) -> None:
        """Keep the claim's time of change fresh, by writing its first byte again."""
        while not self._released.wait(BEAT_SECONDS):
            with contextlib.suppress(OSError), self._path.open("r+b") as file:  # Some mounts ignore a bare utime.
                file.write(b"{")

    def _remove_if_dead(self, claim: Path, progress: Listener) -> None:
        """Remove another's claim, or raise if its process still trains the run."""
        alive = _is_alive(claim)
        if alive is None:
            waiting = f"Waiting up to {SILENCE_SECONDS:.0f} s to see whether another process still trains this run."
            progress(Note(waiting))
            alive = _shows_a_heartbeat(claim)
        if alive:
            raise self._taken_error(claim)
        remove(claim)

    def _taken_error(self, claim: Path) -> ToolkitError:
        if _is_held_here(claim):
            way_out = in_code("Call that run's stop() or wait()", otherwise='Click its "Stop" or wait for it')
            trainer: str = "in the background of this kernel. " + way_out
        else:
            owner = _owner(claim)
            trainer = f"by process {owner.get('pid')} on {owner.get('host')}. Stop it or wait for it"
        separate_run = if_offered(
            "resume",
            ", or " + setting("resume=False", verb="pass") + " for a separate run",
            otherwise=", or change a setting to make a separate run",
        )
        return ToolkitError(f"The run in {self._directory} is being trained " + trainer + separate_run + ".")


def is_locked(directory: Path) -> bool:
    """Whether a process seems to be training this run. It never waits, so it is only good for display."""
    for path in directory.glob("claim-*.json"):
        alive = _is_alive(path)
        if alive or (alive is None and time.time() - _changed_at(path) < SILENCE_SECONDS):
            return True
    return False


def _shows_a_heartbeat(claim: Path) -> bool:
    """Watch a claim until it changes, or until it has been silent for too long."""
    first_seen = _changed_at(claim)
    deadline = time.monotonic() + SILENCE_SECONDS
    while _changed_at(claim) == first_seen and time.monotonic() < deadline:
        time.sleep(BEAT_SECONDS / 10)
    return _changed_at(claim) not in (first_seen, 0)


def _owner(path: Path) -> dict[str, Any]:
    """The host, process and folder that a claim names. Empty if it cannot be read."""
    try:
        return dict(json.loads(path.read_bytes()))
    except (OSError, ValueError, TypeError):
        return {}


def _changed_at(path: Path) -> float:
    """A claim's time of change, or 0 if it is gone."""
    try:
        return path.stat().st_mtime
    except OSError:
        return 0


def _is_held_here(path: Path) -> bool:
    """Whether this very process holds a claim."""
    if _owner(path).get("pid") != os.getpid():
        return False
    return path.resolve() in [held.resolve() for held in list(_held_here)]


def _is_alive(path: Path) -> bool | None:
    """Whether a claim's process still trains. None if only watching for its heartbeat can tell."""
    owner = _owner(path)
    if owner.get("host") == socket.gethostname():
        try:
            process = psutil.Process(owner["pid"])
            has_reused_pid = abs(process.create_time() - owner["started"]) > 2
            if has_reused_pid or process.status() == psutil.STATUS_ZOMBIE:
                return False
        except (psutil.Error, KeyError, TypeError, ValueError):
            return False
        if process.pid == os.getpid():
            return _is_held_here(path)
        if owner.get("directory") == str(path.parent.resolve()):  # Otherwise the folder may be a copy.
            return True if time.time() - _changed_at(path) < SILENCE_SECONDS else None
    return False if time.time() - _changed_at(path) > _SURELY_OLD_SECONDS else None
