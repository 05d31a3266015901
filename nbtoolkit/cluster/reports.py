"""How ranks report: in the job's log, and through files to a launcher on the same machine.

Each rank's `Reporter` appends to a journal of its own, in JSON Lines. The launcher's `Follower` reads the journals, and
takes the steps from the run folder's metrics.
"""

from __future__ import annotations

import dataclasses
import json
import math
import re
import sys
import time
import traceback
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from nbtoolkit.common.errors import ToolkitError
from nbtoolkit.common.messages import Alternatives, Message, Part, Setting, in_code, message_of, setting
from nbtoolkit.events import Event, Listener, Note, Sampled, Step, TrainingStarted
from nbtoolkit.hardware.trials import killing_signal
from nbtoolkit.runs.folder import METRICS
from nbtoolkit.runs.run import Run
from nbtoolkit.step.parallel import PeerLost

_JOURNAL = "rank-{}.jsonl"
# The log gets a step at most this often.
_LOG_SECONDS = 10
# An error quotes so many of the log's lines.
_LOG_LINES = 15

# One line of a journal or of a run's metrics, as JSON values.
_JsonLine = dict[str, Any]


class Reporter:
    """A rank's listener. Rank 0 reports the run's progress, and the others only their warnings and failures."""

    def __init__(self, rank: int, folder: Path | None) -> None:
        """`folder` is where the journal goes. Without one, there is only the log."""
        self.rank = rank
        self._folder = folder
        self._step_logged_at = -math.inf

    def __call__(self, event: Event) -> None:
        is_warning = isinstance(event, Note) and event.severity == "warning"
        if self.rank != 0 and not is_warning:
            return
        if isinstance(event, Note):
            self._log(event.message)
            self._write("note", message=_message_to_json(event.message), severity=event.severity)
        elif isinstance(event, TrainingStarted):
            self._write("started", **dataclasses.asdict(event))
        elif isinstance(event, Sampled):
            self._write("sampled", **dataclasses.asdict(event))
        elif isinstance(event, Step) and time.monotonic() > self._step_logged_at + _LOG_SECONDS:
            self._step_logged_at = time.monotonic()
            self._log(f"step {event.step:,} of {event.total_steps:,}, {event.summary}")

    def ended(self, run: Run) -> None:
        """Report that the run is saved, whether it has finished or was stopped."""
        self._log(repr(run))
        self._write("ended", directory=str(run.directory))

    def failed(self, error: Exception) -> str:
        """Report the error that ends this rank, and return its message."""
        if isinstance(error, ToolkitError):
            message = message_of(error)
            details = ""
        else:
            message = "".join(traceback.format_exception_only(error)).strip()
            details = "".join(traceback.format_exception(error))
        self._log(message)
        if not isinstance(error, PeerLost):  # That only follows from another rank's failure.
            self._write("failed", rank=self.rank, time=time.time(), message=_message_to_json(message), details=details)
        return message

    def _log(self, text: str) -> None:
        print(f"[rank {self.rank}] {text}", file=sys.stderr, flush=True)

    def _write(self, kind: str, **fields: object) -> None:
        if self._folder:
            with (self._folder / _JOURNAL.format(self.rank)).open("a", encoding="utf-8") as file:
                file.write(json.dumps({"kind": kind, **fields}) + "\n")


class _RankFailure(NamedTuple):
    rank: int
    time: float
    message: str
    details: str
    """The traceback. It is empty for a ToolkitError."""


class Follower:
    """Turns the ranks' journals and the run folder's metrics back into events for `progress`."""

    def __init__(self, folder: Path, ranks: int, progress: Listener) -> None:
        self.progress = progress
        self.directory: str | None = None
        """The run's folder, once training has started."""
        self.has_ended = False
        """Whether rank 0 has reported the run as saved."""
        self._journals = [_GrowingFile(folder / _JOURNAL.format(rank)) for rank in range(ranks)]
        self._metrics: _GrowingFile | None = None
        self._notes_seen: set[Note] = set()
        self._failures: list[_RankFailure] = []

    def poll(self) -> None:
        """Report all that the ranks have written since the last call."""
        for journal in self._journals:
            for entry in journal.new_lines():
                self._report_new_steps()  # First, since the entry may be about them.
                self._take_entry(entry.pop("kind"), entry)
        self._report_new_steps()

    def failure(self, log: str) -> ToolkitError:
        """The error of the rank that failed first. Of one that was killed, only torchrun's `log` tells."""
        advice = ""
        if self.directory:
            again = in_code("the same call", otherwise="training again")
            advice = f" The run is in {self.directory}; " + again + " continues it."
        if not self._failures:
            return _error_from_log(log, advice)

        first = min(self._failures, key=lambda failure: failure.time)
        if not first.details:  # A ToolkitError says itself what to do.
            return ToolkitError(f"Rank {first.rank} failed: " + first.message)
        error = ToolkitError(f"Rank {first.rank} failed: {first.message.rstrip('.')}." + advice)
        error.__cause__ = RuntimeError(first.details)
        return error

    def _report_new_steps(self) -> None:
        if self._metrics:
            for fields in self._metrics.new_lines():
                self.progress(Step(**fields))

    def _take_entry(self, kind: str, fields: _JsonLine) -> None:
        if kind == "started":
            started = _started_from_json(fields)
            self.directory = started.directory
            self._metrics = _GrowingFile(Path(started.directory, METRICS), skip=len(started.losses))
            self.progress(started)
        elif kind == "sampled":
            answers = tuple(tuple(answer) for answer in fields["answers"])
            self.progress(Sampled(fields["step"], answers))
        elif kind == "ended":
            self.directory = fields["directory"]
            self.has_ended = True
        elif kind == "failed":
            message = _message_from_json(fields["message"])
            self._failures.append(_RankFailure(fields["rank"], fields["time"], message, fields["details"]))
        else:
            note = Note(_message_from_json(fields["message"]), fields["severity"])
            if note not in self._notes_seen:  # Every rank warns of the same data.
                self._notes_seen.add(note)
                self.progress(note)


def _error_from_log(log: str, advice: str) -> ToolkitError:
    """The error for a run that ended without any rank's report of why."""
    death = re.search(r"failed \(exitcode: (?P<status>-?\d+)\) local_rank: (?P<rank>\d+)", log)
    if not death:
        last_lines = "\n".join(log.splitlines()[-_LOG_LINES:])
        return ToolkitError("torchrun ended before the run did." + advice + f" Its last lines:\n{last_lines}")

    status = int(death["status"])
    signal_name = killing_signal(status)
    if signal_name == "SIGKILL":
        return ToolkitError(
            f"Rank {death['rank']} was killed by SIGKILL, most often a sign that the machine's memory ran out. "
            "On a CPU each process holds the whole model, unless you "
            + setting("sharding=True", verb="set")
            + ". Otherwise use fewer processes or a smaller model."
            + advice
        )
    how = f"was killed by {signal_name}" if signal_name else f"ended with status {status}"
    lines_before = "\n".join(log[: death.start()].splitlines()[-_LOG_LINES:-1])
    return ToolkitError(f"Rank {death['rank']} {how}." + advice + f" Its log:\n{lines_before}")


class _GrowingFile:
    """A file of JSON Lines that another process appends to. Its first `skip` lines are passed over."""

    def __init__(self, path: Path, *, skip: int = 0) -> None:
        self._path = path
        self._lines_to_skip = skip
        self._offset = 0

    def new_lines(self) -> Iterator[_JsonLine]:
        """The whole lines that the file has gained since the last call."""
        try:
            with self._path.open("rb") as file:
                file.seek(self._offset)
                lines = file.readlines()
        except OSError:
            return
        for line in lines:
            if not line.endswith(b"\n"):  # It is still being written.
                return
            self._offset += len(line)
            if self._lines_to_skip:
                self._lines_to_skip -= 1
            else:
                yield json.loads(line)


# Events as JSON


def _started_from_json(fields: _JsonLine) -> TrainingStarted:
    """Rebuild the event, whose tuples JSON has turned into lists, and whose step numbers into text."""
    started = TrainingStarted(**fields)
    eval_losses = {int(step): loss for step, loss in started.eval_losses.items()}
    return dataclasses.replace(
        started, losses=tuple(started.losses), metrics=tuple(started.metrics), eval_losses=eval_losses
    )


def _message_to_json(part: Part) -> object:
    """A message with its settings, so that the launcher's front end can word it in its own way."""
    if isinstance(part, Message):
        return [_message_to_json(inner) for inner in part.parts]
    if isinstance(part, Setting):
        return dataclasses.asdict(part)
    if isinstance(part, Alternatives):
        return {
            "offered": _message_to_json(part.offered),
            "otherwise": _message_to_json(part.otherwise),
            "name": part.name,
        }
    return part


def _message_from_json(value: object) -> str:
    """Undo `_message_to_json`."""
    if isinstance(value, list):
        return Message(*map(_message_from_json, value))
    if not isinstance(value, dict):
        return str(value)
    if "offered" not in value:
        return Message(Setting(**value))
    offered = _message_from_json(value["offered"])
    otherwise = _message_from_json(value["otherwise"])
    return Message(Alternatives(offered, otherwise, value["name"]))
