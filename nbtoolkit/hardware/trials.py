"""Running trials (small real operations on a device) in child processes, so that a hang or a crash is a result.

The operations themselves are in step/trial_child.py. That child prints one line of JSON for each: first "ready", and
then "ok" or the error. The results are cached on disk.
"""

from __future__ import annotations

import contextlib
import hashlib
import importlib.machinery
import json
import os
import queue
import re
import signal
import socket
import subprocess
import sys
import tempfile
import threading
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import IO

from nbtoolkit import __version__
from nbtoolkit.common.files import WriteError, cache_directory, write_text
from nbtoolkit.hardware.choices import device_family
from nbtoolkit.hardware.machine import Device, Machine
from nbtoolkit.hardware.system import read
from nbtoolkit.installing import features

FORMAT = 4
# The command of the child, to which the device and the names of the trials are added.
CHILD = (sys.executable, "-P", str(Path(__file__).parents[1] / "step" / "trial_child.py"))
START_SECONDS = 180.0  # Importing torch from a cluster's file system can take minutes.
TRIAL_SECONDS = 45.0  # The first operation on a card may compile kernels.
# These trials import the package of their name, so they get the time of a start.
_IMPORTING_TRIALS = ("bitsandbytes", "flash_attn", "triton", "liger_kernel", "fla")
_SLOW_TRIALS = (*_IMPORTING_TRIALS, "outer_product")  # This one may import Triton too.
# These errors say that someone else has the card, not that it is faulty.
_BUSY = re.compile(r"out of memory|ALLOC_FAILED|busy or unavailable|SIGKILL", re.IGNORECASE)

# Results by their cache file. This serves when the cache folder is read-only or a result is partial.
_remembered: dict[Path, dict[str, str]] = {}


def cached_trials(machine: Machine, device: Device) -> dict[str, str] | None:
    """The results of a device's earlier trials, or None if there are none or their file is damaged."""
    file = cache_file("trials", machine, device)
    if file in _remembered:
        return dict(_remembered[file])
    try:
        stored = json.loads(read(file))["trials"]
        return {name: str(result) for name, result in stored.items()}
    except (ValueError, KeyError, TypeError, AttributeError):
        return None


def fresh_trials(machine: Machine, device: Device, *, env: Mapping[str, str] | None = None) -> dict[str, str]:
    """Run a device's trials and cache them. A trial that found the card busy has no result."""
    child_env = dict(os.environ if env is None else env)
    child_env["PYTHONPATH"] = child_python_path()
    try:
        results = run_trials(device.id, trial_names(machine, device.id), env=child_env)
    except OSError:  # No process could be started, so the rules decide.
        results = {}
    conclusive = {name: result for name, result in results.items() if not _BUSY.search(result)}
    file = cache_file("trials", machine, device)
    _remembered[file] = conclusive
    if conclusive and conclusive == results:
        with contextlib.suppress(WriteError):
            write_text(file, json.dumps({"format": FORMAT, "trials": conclusive}))
    return dict(conclusive)


def trial_names(machine: Machine, device: str) -> list[str]:
    """The trials that apply to a device, in the order in which they run."""
    names = ["fp32", "fp16", "bf16", "fused_adamw"]
    if device != "mps":
        names.append("flash_sdpa")
    if device.startswith("cuda"):
        names += _cuda_and_rocm_trials(machine, device)
    if "bitsandbytes" in machine.packages:
        names += ["bitsandbytes", "nf4", "int8"]
    return names


def _cuda_and_rocm_trials(machine: Machine, device: str) -> list[str]:
    is_nvidia = machine.backend(device) == "CUDA"
    has_bf16 = device_family(machine, device).bf16
    names = ["efficient_sdpa"]
    if "flash-attn" in machine.packages:
        names.append("flash_attn")
    if has_bf16:
        names += ["flash_varlen", "flash_varlen_window"]
    if is_nvidia:  # ROCm's memory-efficient kernel cannot align causality at the end.
        names.append("efficient_varlen")
    names.append("fused_norm")
    # Triton is used only where it comes with torch and works well. On RDNA 2 it can end the process.
    if is_nvidia and machine.os == "linux":
        if has_bf16 and features.installed("trl", features.TRL_WITH_FUSED_HEAD):
            names.append("triton")
        if "liger-kernel" in machine.packages:
            names.append("liger_kernel")
    if has_bf16 and "fla-core" in machine.packages:  # That holds flash-linear-attention's kernels.
        names.append("fla")
    names.append("outer_product")
    return names


# The child processes


def run_trials(device: str, names: Sequence[str], *, env: Mapping[str, str] | None = None) -> dict[str, str]:
    """Run trials, and give each one's result: "ok", "timeout" or the error. Those that could not be run are left out.

    When a child hangs or dies, a new one takes the trials that remain.
    """
    results: dict[str, str] = {}
    while waiting := [name for name in names if name not in results]:
        new_results = _run_child(device, waiting, env)
        results |= new_results
        if not new_results or results.get("fp32", "ok") != "ok":
            break
        if results.get("bitsandbytes", "ok") != "ok":  # Its kernels cannot be tried if it cannot be imported.
            results |= {name: results["bitsandbytes"] for name in ("nf4", "int8") if name in names}
    return results


def child_python_path() -> str:
    """A PYTHONPATH with which a child imports what this process would, even a checkout that is not installed."""
    folders = [folder for folder in sys.path if folder]
    folders.append(str(Path(__file__).parents[2]))
    return os.pathsep.join(dict.fromkeys(folders))


def _run_child(device: str, names: Sequence[str], env: Mapping[str, str] | None) -> dict[str, str]:
    """The results of one child, up to and including the trial in which it hangs or dies."""
    with tempfile.TemporaryFile() as log:
        command = [*CHILD, device, *names]
        child = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=log, env=env)
        try:
            return _collect_results(child, names, log)
        finally:
            child.kill()
            with contextlib.suppress(subprocess.TimeoutExpired):  # Stuck inside a driver, it cannot even be killed.
                child.wait(timeout=5)


def _collect_results(child: subprocess.Popen[bytes], names: Sequence[str], log: IO[bytes]) -> dict[str, str]:
    """Wait for the child's result of each trial in turn. A child that never gets ready gives none."""
    replies: queue.SimpleQueue[str | None] = queue.SimpleQueue()
    threading.Thread(target=_forward_replies, args=(child.stdout, replies), daemon=True).start()
    try:
        if replies.get(timeout=START_SECONDS) != "ready":
            return {}
    except queue.Empty:
        return {}

    results: dict[str, str] = {}
    previous = "ok"
    for name in names:
        try:
            result = replies.get(timeout=START_SECONDS if name in _SLOW_TRIALS else TRIAL_SECONDS)
        except queue.Empty:
            results[name] = "timeout"
            break
        if result is None:
            if previous == "ok":  # After a failure the child may leave, and this trial is not to blame.
                results[name] = _describe_crash(child, log)
            break
        results[name] = result
        previous = result
    return results


def _forward_replies(stdout: IO[bytes], replies: queue.SimpleQueue[str | None]) -> None:
    """Queue each JSON string that the child prints, and None at its end. Other lines are a driver's chatter."""
    with stdout:
        for line in stdout:
            if line.startswith(b'"'):
                with contextlib.suppress(ValueError):
                    replies.put(json.loads(line))
    replies.put(None)


def _describe_crash(child: subprocess.Popen[bytes], log: IO[bytes]) -> str:
    """The result of the trial in which a child ended: its signal or exit status, and the last line of its log."""
    try:
        status = child.wait(timeout=TRIAL_SECONDS)
    except subprocess.TimeoutExpired:
        return "timeout"
    description = f"crashed with {killing_signal(status) or f'exit status {status}'}"
    log.seek(0)
    lines = log.read().decode(errors="replace").strip().splitlines()
    if lines:
        description += f": {lines[-1]}"
    return description[:300]


def killing_signal(exit_status: int) -> str | None:
    """The name of the signal that a negative exit status stands for, such as "SIGKILL". None for any other status."""
    try:
        return signal.Signals(-exit_status).name
    except ValueError:
        return None


# The cache


def cache_file(kind: str, machine: Machine, device: Device, subject: object = None) -> Path:
    """Where a result is kept: one file for each card, computer, software and setting, so that a fix is tried anew.

    `kind` names the cache's folder, and `subject` is whatever else the result depends on, as JSON values.
    """
    # Containers and cluster jobs get a new host name each time, so there the platform stands in for it.
    host = socket.gethostname() if machine.platform in ("local", "wsl2") else machine.platform
    software = [sys.prefix, machine.os_version, repr(machine.torch), machine.packages, _installation_times()]
    settings = [FORMAT, __version__, machine.env, os.environ.get("LD_LIBRARY_PATH")]
    hardware = [host, device.id, device.name, device.arch, device.total_bytes, repr(machine.system_gpus)]
    description = json.dumps([software, settings, hardware, subject], sort_keys=True)
    key = hashlib.sha256(description.encode()).hexdigest()[:24]
    return cache_directory() / kind / f"{key}.json"


def _installation_times() -> list[float]:
    """When the packages that trials import were installed. Reinstalling one may repair it and keep its version."""
    times = []
    for package in _IMPORTING_TRIALS:
        spec = importlib.machinery.PathFinder.find_spec(package)
        if spec and spec.origin and os.path.exists(spec.origin):
            times.append(os.path.getmtime(spec.origin))
    return times
