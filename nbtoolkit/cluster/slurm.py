"""A Slurm job, as an sbatch script: one task on each node, in which torchrun starts one process for each GPU."""

from __future__ import annotations

import dataclasses
import os
import re
import shlex
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from nbtoolkit.cluster.jobs import ENTRY, ClusterJob, JobSpec, in_minutes, matching, real_path, run_client, write_job
from nbtoolkit.cluster.sizing import size_for_scheduler
from nbtoolkit.common.errors import ToolkitError, count, refused
from nbtoolkit.common.files import PathLike
from nbtoolkit.common.messages import joined, setting
from nbtoolkit.events import Listener
from nbtoolkit.hardware import Machine
from nbtoolkit.planning import Ranks

_CORES_PER_PROCESS = 7  # LUMI's 56 usable cores over its 8 GPUs.
# How long before the time limit the run is told to save and stop, unless that is over half of the limit.
_SAVING_SECONDS = 300
_BODY = """
set -eo pipefail
cd {folder}

# Slurm's device masks are left as they are: each process picks its GPU within them.
PET_MASTER_ADDR=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)
PET_MASTER_PORT=${{MASTER_PORT:-$((20000 + SLURM_JOB_ID % 10000))}}
export PET_MASTER_ADDR PET_MASTER_PORT

# Shortly before the time limit, this file has the run save and stop. Submitting again continues it.
rm -f "stop-$SLURM_JOB_ID"
trap 'touch "stop-$SLURM_JOB_ID"' USR1
srun --kill-on-bad-exit=1 --cpus-per-task={cpus} {command} &
step=$!
while kill -0 "$step" 2>/dev/null; do
    wait "$step" || true  # The signal ends a wait early.
done
wait "$step"
"""


def start(
    spec: JobSpec,
    progress: Listener,
    *,
    nodes: int = 1,
    hours: float = 4,
    account: str | None = None,
    partition: str | None = None,
    cpus: int | None = None,
    memory: str | None = None,
    directives: Sequence[str] = (),
    setup: Sequence[str] = (),
    python: str | Sequence[str] = sys.executable,
    machine: Machine | PathLike | None = None,
    name: str | None = None,
    directory: PathLike = "jobs",
) -> ClusterJob:
    """Write the job's folder, with its script. docs/clusters.md describes the options.

    `setup` is the one option that is shell code. `python` may be a list, such as a container's command.
    """
    processes = spec.processes or 1
    minutes = in_minutes(hours)
    spec.check_processes(processes, count("nodes", nodes), progress)
    cpus = count("cpus", _CORES_PER_PROCESS * processes if cpus is None else cpus)
    saving_seconds = min(_SAVING_SECONDS, minutes * 60 // 2)
    settings = {
        "nodes": nodes,
        "ntasks-per-node": 1,
        "gpus-per-node": None if spec.recipe.device == "cpu" else processes,
        "cpus-per-task": cpus,
        "mem": None if memory is None else matching("memory", memory, r"\d+[KMGT]?", "a size such as '480G'"),
        "time": f"{minutes // 60}:{minutes % 60:02}:00",
        "account": None if account is None else _checked_name("account", account),
        "partition": None if partition is None else _checked_name("partition", partition),
        "signal": f"B:USR1@{saving_seconds}",
        "output": "slurm-%j.out",
    }
    further_options = [_checked_directive(directive) for directive in _as_texts("directives", directives)]
    setup_commands = _as_texts("setup", setup)
    interpreter = _as_texts("python", python)
    if not interpreter or "" in interpreter:
        raise refused("python", python, "an interpreter's path, or the words of a command that starts one")
    request = _ram_request(memory, further_options, cpus=cpus, gpus=processes)
    ranks = Ranks(processes, nodes)
    sizing = size_for_scheduler(spec, progress, machine, ranks, request.node_bytes, request.option)
    if sizing.plan and not request.option:
        settings["mem"] = f"{sizing.ram_gib}G"
    sbatch_options = [f"--{key}={value}" for key, value in settings.items() if value is not None] + further_options

    def render(folder: Path) -> str:
        lines = ["#!/bin/bash", f"#SBATCH --job-name={folder.name}"]
        lines += [f"#SBATCH {option}" for option in sbatch_options]
        if setup_commands:
            lines += ["", *setup_commands]
        command = shlex.join([*interpreter, str(folder / ENTRY), "slurm"])
        lines.append(_BODY.format(folder=shlex.quote(str(folder)), cpus=cpus, command=command))
        return "\n".join(lines)

    spec = dataclasses.replace(spec, processes=processes)
    path = write_job(spec, real_path("directory", directory), name, "job.sbatch", render)
    advice = "Submit it with submit(), or with sbatch."
    return ClusterJob("slurm", path.parent.name, path, _submit, advice, sizing.summary, sizing.plan)


class _RamRequest(NamedTuple):
    option: str = ""
    """How the user asked for the RAM. Empty if they did not."""
    node_bytes: int | None = None
    """None also for a size of 0, which asks for all of a node's."""


def _ram_request(memory: str | None, directives: Sequence[str], *, cpus: int, gpus: int) -> _RamRequest:
    """The RAM that `memory` or a directive gives each node."""
    # A directive comes later in the script than the option for the same thing, and so outranks it.
    counts = dict(re.findall(r"--(cpus-per-task|gpus-per-node)=(?:\S+:)?(\d+)(?!\S)", " ".join(directives)))
    shares = {
        "--mem": 1,
        "--mem-per-cpu": int(counts.get("cpus-per-task", cpus)),
        "--mem-per-gpu": int(counts.get("gpus-per-node", gpus)),
    }
    requests = [] if memory is None else [_RamRequest(setting("memory"), _in_bytes(memory) or None)]
    for directive in directives:
        option, _, size = directive.partition("=")
        if option in shares:
            size = matching(option, size, r"(?i:\d+(?:[KMGT]B?)?)", "a size such as '60G'").upper().removesuffix("B")
            requests.append(_RamRequest(f"the directive {option}", shares[option] * _in_bytes(size) or None))
    if len(requests) > 1:
        both = joined(" and ", [request.option for request in requests])
        raise ToolkitError("Slurm takes one request for RAM, but the job has " + both + ". Keep one of them.")
    return requests[0] if requests else _RamRequest()


def _in_bytes(size: str) -> int:
    """A size as Slurm writes it, which counts MiB unless it has a unit."""
    number, unit = (size, "M") if size.isdigit() else (size[:-1], size[-1])
    return int(number) << 10 * (1 + "KMGT".index(unit))


def _checked_name(option: str, value: object) -> str:
    return matching(option, value, r"[\w.,:@+-]+", "a name made of letters, digits and . , : @ + - _")


def _checked_directive(directive: str) -> str:
    return matching("A directive", directive, r"--[a-z-]+(=[!-~]+)?", "one option such as '--qos=high'")


def _as_texts(option: str, value: object) -> list[str]:
    """Check an option that takes one text or several, and give it as a list."""
    items = [value] if isinstance(value, str | os.PathLike) else value
    if not (isinstance(items, Sequence) and all(isinstance(item, str | os.PathLike) for item in items)):
        raise refused(option, value, "a text or a list of texts")
    return [os.fspath(item) for item in items]


def _submit(path: Path) -> str:
    """Queue the script with sbatch, and return the job's number."""
    output = run_client(["sbatch"], ["--parsable", path.name], path)
    last_line = output.rpartition("\n")[2]  # It is "number" or "number;cluster".
    return last_line.partition(";")[0]
