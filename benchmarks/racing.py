"""Running the speed benchmark's sides against the first of them."""

from __future__ import annotations

import json
import math
import sys
import time
from pathlib import Path
from typing import Any

from benchmarks import turns


def race(
    commands: dict[str, list[str | Path]],
    rounds: int,
    warm_up: int,
    memory_limit: int,
    *,
    alone: bool = False,
    deadline: float = math.inf,
) -> tuple[dict[str, list[dict[str, Any]]], list[str]]:
    """Each side's runs, and why any are missing.

    All at once would not fit in memory, so each takes turns with a run of the first. With `alone`, each has the device
    to itself. None is begun if the slowest so far would end after `deadline`, which is a time of `time.monotonic`.
    """
    first, *others = commands
    heats = [[side] for side in commands] if alone or not others else [[first, other] for other in others]
    results: dict[str, list[dict[str, Any]]] = {}
    left_out: list[str] = []
    failures, slowest, beside = [], 0.0, math.nan
    for heat in heats * rounds:
        began = time.monotonic()
        if slowest and began + slowest > deadline:
            left_out += [side for side in heat if side not in (first, *results, *left_out)]
            continue
        try:
            runs = turns.take_turns({side: commands[side] for side in heat}, memory_limit)
        except turns.SideError as error:
            print(error, file=sys.stderr, flush=True)
            failures.append(str(error))
            continue
        finally:
            slowest = max(slowest, time.monotonic() - began)
        for side, run in runs.items():
            print(side, json.dumps(run), file=sys.stderr, flush=True)
            timed = sum(run["seconds"][warm_up:])
            beside = timed if side == first else beside
            results.setdefault(side, []).append(run | {"timed": timed, "beside": beside, "ratio": timed / beside})
    if left_out:
        failures.append(f"Time ran out. For the next piece, run this again with --sides {first} {' '.join(left_out)}")
    return results, failures
