"""Processes that take turns, one training step each, so that a machine's changing speed reaches them alike.

The sides import this too, LLaMA-Factory's in an environment that has no nbtoolkit.
"""

from __future__ import annotations

import contextlib
import json
import os
import subprocess
import tempfile
import threading
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import IO, Any, cast

import psutil

_MARK = "turns:"
_WATCH_SECONDS = 0.1


class SideError(Exception):
    """A side ended without a report."""


def take_turns(commands: Mapping[str, Sequence[str | Path]], memory_limit: int) -> dict[str, dict[str, Any]]:
    """What each named command reports. While one of them takes a step, the others wait.

    A side whose resident memory passes the limit is stopped, before it can take the machine down with it.
    """
    with contextlib.ExitStack() as stack:
        sides = {}
        for name, command in commands.items():
            errors = stack.enter_context(tempfile.TemporaryFile("w+"))
            pipe = subprocess.PIPE
            process = stack.enter_context(subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=errors, text=True))
            stack.callback(process.kill)
            sides[name] = _Side(name, process, errors, memory_limit)
        reports = {name: side.listen() for name, side in sides.items()}
        while not all(reports.values()):
            reports = {name: reports[name] or side.take_turn() for name, side in sides.items()}
        return reports


class _Side:
    def __init__(self, name: str, process: subprocess.Popen[str], errors: IO[str], memory_limit: int) -> None:
        self._name, self._process, self._errors = name, process, errors
        self._stopped = ""
        threading.Thread(target=self._watch, args=(memory_limit,), daemon=True).start()

    def take_turn(self) -> dict[str, Any]:
        with contextlib.suppress(BrokenPipeError):  # It has ended, and listening tells why.
            os.write(cast(IO[str], self._process.stdin).fileno(), b"\n")
        return self.listen()

    def listen(self) -> dict[str, Any]:
        """The side's report, or nothing if it waits for its turn."""
        for line in self._process.stdout or ():
            if line.startswith(_MARK):
                return dict(json.loads(line.removeprefix(_MARK)))
        self._errors.seek(0)
        failure = f"ended with status {self._process.wait()}:\n{self._errors.read()[-3000:]}"
        raise SideError(f"{self._name} {self._stopped or failure}")

    def _watch(self, limit: int) -> None:
        with contextlib.suppress(psutil.Error):
            watched = psutil.Process(self._process.pid)
            while watched.memory_info().rss <= limit:
                time.sleep(_WATCH_SECONDS)
            self._stopped = f"was stopped at {limit / 2**30:.1f} GiB of RAM, which --memory-limit sets."
            watched.kill()


def report(**result: Any) -> None:
    print(f"\n{_MARK}{json.dumps(result)}", flush=True)


def wait_for_turn() -> None:
    report()
    input()


def trainer_clock(device: str, seconds: list[float], losses: list[float]) -> Any:
    """A callback for transformers' Trainer, which takes turns and fills the two lists."""
    import torch
    from transformers import TrainerCallback

    class Clock(TrainerCallback):
        def on_step_begin(self, *args: Any, **kwargs: Any) -> None:
            wait_for_turn()
            self.began = time.perf_counter()

        def on_step_end(self, *args: Any, **kwargs: Any) -> None:
            if device != "cpu":
                torch.accelerator.synchronize(device)
            seconds.append(time.perf_counter() - self.began)

        def on_log(self, *args: Any, logs: dict[str, float], **kwargs: Any) -> None:
            losses.extend([logs["loss"]] if "loss" in logs else [])

        def on_train_end(self, *args: Any, **kwargs: Any) -> None:
            wait_for_turn()

    return Clock()
