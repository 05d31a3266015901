"""Processes that take turns, one training step each, so that a machine's changing speed reaches them alike.

The sides import this too, LLaMA-Factory's in an environment that has no nbtoolkit.
"""

from __future__ import annotations

import contextlib
import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import IO, Any

_MARK = "turns:"


def take_turns(commands: Sequence[Sequence[str | Path]]) -> list[dict[str, Any]]:
    """What each command reports. While one of them takes a step, the others wait."""
    with contextlib.ExitStack() as stack:
        sides = []
        for command in commands:
            errors = stack.enter_context(tempfile.TemporaryFile("w+"))
            pipe = subprocess.PIPE
            process = stack.enter_context(subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=errors, text=True))
            stack.callback(process.kill)
            sides.append((process, errors))
        reports = [_listen(*side) for side in sides]
        while not all(reports):
            for number, (process, errors) in enumerate(sides):
                if not reports[number]:
                    print(file=process.stdin, flush=True)
                    reports[number] = _listen(process, errors)
        return reports


def _listen(process: subprocess.Popen[str], errors: IO[str]) -> dict[str, Any]:
    """The side's report, or nothing if it waits for its turn."""
    for line in process.stdout or ():
        if line.startswith(_MARK):
            return dict(json.loads(line.removeprefix(_MARK)))
    errors.seek(0)
    sys.exit(f"{process.args!s} failed:\n{errors.read()[-3000:]}")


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
