"""Training in a thread, so that the notebook stays responsive."""

from __future__ import annotations

import atexit
import contextlib
import signal
import threading
import traceback
import weakref
from collections.abc import Callable
from types import FrameType

from nbtoolkit.common.errors import ToolkitError
from nbtoolkit.common.interrupts import calm_interrupt
from nbtoolkit.common.messages import in_code, message_of
from nbtoolkit.common.stopping import signals_handled
from nbtoolkit.data import Data
from nbtoolkit.events import Listener, Note
from nbtoolkit.model.handle import Model
from nbtoolkit.runs.run import TrainingInterrupted
from nbtoolkit.training.job import Job

_running: set[Background] = set()
# Holds the SIGTERM and exit handlers, which save the running runs.
_exit_handlers = contextlib.ExitStack()


class Background:
    """The controls behind `Run.wait`, `stop` and `resume`. `on_change` is called when the thread starts and ends."""

    def __init__(
        self,
        model: Model,
        data: Data,
        eval_data: Data | None,
        progress: Listener,
        *,
        resume: bool,
        rewards: object = None,
    ) -> None:
        self._rewards = rewards
        self._model = weakref.ref(model)  # A paused run must not keep the model in memory.
        self._data = data
        self._eval_data = eval_data
        self._progress = progress
        self.on_change: Callable[[], None] = lambda: None
        self._error: BaseException | None = None
        # At most one. The thread takes it out, so that no reference to the model outlives the training.
        self._pending_jobs = [Job(model, data, eval_data, progress, resume=resume, rewards=rewards)]
        self.run = self._pending_jobs[0].run
        self.run.controls = self

    @property
    def is_running(self) -> bool:
        return self in _running

    @calm_interrupt()
    def wait(self, timeout: float | None) -> None:
        """Block until the thread ends, and raise its error if it had one. An interrupt stops the run."""
        try:
            self._ended.wait(timeout)
        except KeyboardInterrupt:
            self.stop()
            raise TrainingInterrupted(self.run) from None
        _remove_exit_handlers_if_idle()
        if self._error:
            raise self._error

    def request_stop(self) -> None:
        """Ask the run to save and pause, without waiting for that."""
        self._stop.request()

    def stop(self) -> None:
        """Ask the run to save and pause, and wait until it has."""
        self.request_stop()
        if threading.current_thread() is not self._thread:
            self._thread.join()
            _remove_exit_handlers_if_idle()

    def resume(self) -> None:
        """Continue a paused or failed run in a new thread."""
        if self._stop.wanted:
            self.stop()
        if self.run.status in ("running", "finished"):
            return
        model = self._model()
        if model is None:
            raise ToolkitError(
                "This run's model is gone. "
                + in_code(
                    "Load it again and make the same train call.",
                    otherwise="Start the same training again, which continues it.",
                )
            )
        job = Job(model, self._data, self._eval_data, self._progress, resume=self.run.directory, rewards=self._rewards)
        # The user holds the earlier Run, so the new job trains into that one.
        self.run.record = job.run.record
        if job.run.history:
            self.run.history[:] = job.run.history
        job.run = self.run
        self._pending_jobs = [job]
        self.start()

    def start(self) -> None:
        """Start the thread on the pending job."""
        self._stop = self._pending_jobs[0].stop
        self._error = None
        self._ended = threading.Event()
        self._thread = threading.Thread(target=self._train, args=(self._ended,), name="nbtoolkit-train", daemon=True)
        _running.add(self)
        _install_exit_handlers()
        self.on_change()
        self._thread.start()

    def _train(self, ended: threading.Event) -> None:
        try:
            self._pending_jobs.pop().execute()
        except TrainingInterrupted:
            self._progress(Note(f"Paused after step {len(self.run.losses):,} and saved. Resume continues the run."))
        except BaseException as error:
            traceback.clear_frames(error.__traceback__)
            self._error = error
            self._progress(Note("The run has stopped. " + message_of(error), "warning"))
        finally:
            _running.discard(self)
            try:
                self.on_change()
            finally:
                ended.set()


def _stop_all() -> None:
    for background in list(_running):
        background.stop()


def _on_sigterm(number: int, frame: FrameType | None) -> None:
    """Save the running runs, and then let the signal do what it would have done."""
    _stop_all()
    _exit_handlers.close()
    signal.raise_signal(number)


def _install_exit_handlers() -> None:
    if threading.current_thread() is threading.main_thread():
        _exit_handlers.close()
        _exit_handlers.enter_context(signals_handled([signal.SIGTERM], _on_sigterm))
        atexit.register(_stop_all)
        _exit_handlers.callback(atexit.unregister, _stop_all)


def _remove_exit_handlers_if_idle() -> None:
    if not _running and threading.current_thread() is threading.main_thread():
        _exit_handlers.close()
