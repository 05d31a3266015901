"""Choosing who listens to a long call: the notebook, a terminal, the user's own function, or nobody.

`pipeline.py` imports this module, so it must not import ipywidgets, torch or numpy until a notebook needs them.
"""

from __future__ import annotations

import contextlib
import logging
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, Literal

from tqdm import tqdm

from nbtoolkit.common.errors import ToolkitError
from nbtoolkit.common.interrupts import calm_interrupt
from nbtoolkit.common.kernel import in_notebook
from nbtoolkit.events import Event, Listener, Note, Progress, Step, TrainingStarted

if TYPE_CHECKING:
    from nbtoolkit.runs.run import Run
    from nbtoolkit.training.background import Background

ProgressOption = Literal["auto"] | Listener | None
"""What the `progress` argument of a public function takes."""

_TRAINING = "Training"


@contextlib.contextmanager
def listening(progress: ProgressOption) -> Iterator[Listener]:
    """Give the listener for `progress`, and close it after the block if it is one of ours."""
    listener = listener_for(progress)
    try:
        with calm_interrupt():
            yield listener
    finally:
        if progress == "auto":
            listener.close()


def listener_for(progress: ProgressOption) -> Any:
    """The listener for `progress`. That for "auto" also has `close()`, and `follow(controls)` for a background run."""
    if progress is None:
        return _log_warnings
    if callable(progress):
        return progress
    if progress != "auto":
        raise ToolkitError(f'progress is {progress!r}, but must be "auto", None or a function that takes an event.')
    if in_notebook():
        from nbtoolkit.widgets.dashboard import NotebookProgress

        return NotebookProgress()
    return TerminalProgress()


def with_its_curve(run: Run, listener: Listener) -> Run:
    """Return `run`. If it had finished earlier, so that no step was reported, a notebook shows its dashboard now."""
    if show_finished := getattr(listener, "show_finished", None):
        show_finished(run)
    return run


def steps_as_bars(listener: Listener) -> Listener:
    """Wrap a listener so that each run gets a passing bar in place of a dashboard. That suits a call with many runs."""

    def listen(event: Event) -> None:
        if isinstance(event, Step):
            listener(Progress("Training steps", event.step, event.total_steps))
        elif not isinstance(event, TrainingStarted):
            listener(event)

    return listen


class TerminalProgress:
    """The listener for a terminal: notes as lines and progress as a bar, both on standard error."""

    def __init__(self) -> None:
        self._task = ""
        self._bar: tqdm | None = None

    def __call__(self, event: Event) -> None:
        match event:
            case Note(message, severity):
                tqdm.write(f"Warning: {message}" if severity == "warning" else message, file=sys.stderr)
            case Progress(task, done, total):
                self._advance(task, done, total)
            case TrainingStarted():
                self._advance(_TRAINING, len(event.losses), event.total_steps)
            case Step():
                status = f"{event.summary}, {event.tokens / event.seconds:,.0f} tokens/s"
                self._advance(_TRAINING, event.step, event.total_steps, status)

    def follow(self, controls: Background) -> None:
        """Close the bar whenever a background run ends."""
        controls.on_change = self.close

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
        self._task = ""
        self._bar = None

    def _advance(self, task: str, done: int, total: int | None, status: str = "") -> None:
        if self._bar is None or task != self._task:
            self.close()
            self._task = task
            # Only the bar of training stays. Any other appears after a second, and goes when its task is done.
            is_training = task == _TRAINING
            delay = 0 if is_training else 1
            self._bar = tqdm(desc=task, total=total, initial=done, delay=delay, leave=is_training, file=sys.stderr)
        self._bar.total = total
        self._bar.set_postfix_str(status, refresh=False)
        self._bar.update(done - self._bar.n)


def _log_warnings(event: Event) -> None:
    """The listener for `progress=None`. Asking for no progress does not silence a warning."""
    if isinstance(event, Note) and event.severity == "warning":
        logging.getLogger("nbtoolkit").warning(event.message)
