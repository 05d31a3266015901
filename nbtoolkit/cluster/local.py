"""Training on this machine under torchrun, while this process watches; and which device each rank takes."""

from __future__ import annotations

import contextlib
import math
import os
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import psutil

from nbtoolkit import hardware
from nbtoolkit.cluster.jobs import JobSpec
from nbtoolkit.cluster.reports import Follower
from nbtoolkit.cluster.sizing import require_fit
from nbtoolkit.common.files import scratch_folder, writing
from nbtoolkit.common.stopping import signals_handled
from nbtoolkit.events import Listener, Note, ignore
from nbtoolkit.hardware import Machine
from nbtoolkit.hardware.choices import MASKS
from nbtoolkit.hardware.storage import folder_warning
from nbtoolkit.hardware.trials import child_python_path
from nbtoolkit.planning import Occupancy, Ranks, make_plan
from nbtoolkit.planning.ranks import devices_for, require_devices
from nbtoolkit.runs.run import Run, TrainingInterrupted

# torch.distributed's backends, by the type of device. On ROCm, torch's "nccl" is RCCL.
_BACKENDS = {"cuda": "cpu:gloo,cuda:nccl", "xpu": "cpu:gloo,xpu:xccl"}
_POLL_SECONDS = 0.1
# How long the ranks get to save when the listener has failed.
_SAVING_SECONDS = 120


def start(spec: JobSpec, progress: Listener) -> Run:
    """Train in several processes on this machine, pass their events on, and return the finished run."""
    machine = hardware.probe()  # This tries the GPUs' kernels, and the ranks read the results from the cache.
    processes = spec.processes or len(devices_for(machine, spec.recipe.device))
    spec.check_processes(processes, 1, progress)
    require_devices(machine, spec.recipe.device, processes)
    if processes > 1:  # Each rank plans again, but only from here can another number of processes be tried.
        plan = make_plan(spec.recipe, spec.data, machine, Occupancy(), ranks=Ranks(processes), progress=progress)
        require_fit(plan, spec, "Nothing was started.")
    if warning := folder_warning(machine, spec.recipe.output_dir):
        progress(Note(warning, "warning"))

    with scratch_folder() as folder:
        spec.save(folder)
        follower = Follower(folder, processes, progress)
        noun = "process" if processes == 1 else "processes"
        progress(Note(f"Starting {processes} {noun} under torchrun."))
        torchrun = _Torchrun(folder, processes, machine, follower)
        torchrun.run()
        return _finished_run(torchrun, follower)


def _finished_run(torchrun: _Torchrun, follower: Follower) -> Run:
    """The run if it has finished. Otherwise, raise the interrupt or the error that ended it."""
    if follower.directory and (follower.has_ended or torchrun.interrupts):
        run = Run.open(follower.directory)
        if run.status == "finished":
            return run
        if follower.has_ended:
            raise TrainingInterrupted(run)
    if torchrun.interrupts:
        kept = f"The last checkpoint is in {follower.directory}." if follower.directory else "No step had begun."
        raise KeyboardInterrupt(f"Stopped without saving. {kept}")
    raise follower.failure(torchrun.log.read_text(encoding="utf-8", errors="replace"))


class _Torchrun:
    """One torchrun process with its ranks. The first interrupt has them save and stop; a second one kills them."""

    def __init__(self, folder: Path, processes: int, machine: Machine, follower: Follower) -> None:
        self.log = folder / "torchrun.log"
        self.interrupts = 0
        self._follower = follower
        self._stop_file = folder / "stop"
        self._environment = _environment(machine, processes)
        self._ranks: set[psutil.Process] = set()
        torchrun_options = [
            "--nnodes=1",
            f"--nproc-per-node={processes}",
            "--rdzv-backend=c10d",
            "--rdzv-endpoint=127.0.0.1:0",
            "--rdzv-conf=is_host=1",
            "--local-addr=127.0.0.1",
            f"--log-dir={folder}",
        ]
        worker_options = [f"--reports={folder}", f"--stop-file={self._stop_file}", f"--owner={os.getpid()}"]
        self._command = [sys.executable, "-m", "torch.distributed.run", *torchrun_options]
        self._command += ["-m", "nbtoolkit.cluster.worker", str(folder), *worker_options]

    def run(self) -> None:
        """Start torchrun and follow it to its end. This returns, or raises, only when no process is left."""
        with writing(self.log):
            log = self.log.open("wb")
        with log, signals_handled((signal.SIGINT, signal.SIGTERM), self._interrupt):
            # In a session of its own, because Jupyter interrupts the kernel's whole process group.
            torchrun = psutil.Popen(
                self._command,
                env=self._environment,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
            try:
                self._follow(torchrun, deadline=math.inf)
            except BaseException:  # From the listener. The work so far is still worth saving.
                self._follower.progress = ignore
                self._interrupt()
                self._follow(torchrun, deadline=time.monotonic() + _SAVING_SECONDS)
                raise
            finally:
                self._kill_all(torchrun)

    def _follow(self, torchrun: psutil.Popen, *, deadline: float) -> None:
        """Pass the ranks' events on until torchrun ends, the deadline passes, or it is to be killed."""
        follower = self._follower
        while torchrun.poll() is None and time.monotonic() < deadline:
            # Before the run has a folder, and after an interrupt, torchrun may leave its ranks behind.
            if not follower.directory or self.interrupts:
                with contextlib.suppress(psutil.Error):
                    self._ranks.update(torchrun.children())
            follower.poll()
            interrupts_that_kill = 2 if follower.directory else 1  # Before training begins there is nothing to save.
            if self.interrupts >= interrupts_that_kill:
                break
            time.sleep(_POLL_SECONDS)
        follower.poll()

    def _interrupt(self, *signal_and_frame: object) -> None:
        self.interrupts += 1
        self._stop_file.touch()

    def _kill_all(self, torchrun: psutil.Popen) -> None:
        with contextlib.suppress(psutil.Error):
            torchrun.suspend()  # Or it could start one more rank between listing its children and killing them.
            self._ranks.update(torchrun.children())
        for process in (torchrun, *self._ranks):
            with contextlib.suppress(psutil.Error):
                process.kill()
        torchrun.wait()


def _environment(machine: Machine, processes: int) -> dict[str, str]:
    """The environment of torchrun and its ranks: this process's, with defaults for threads and networking."""
    # PET_ variables belong to a cluster job around this one.
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("PET_")}
    defaults = {"OMP_NUM_THREADS": str(max(1, machine.cpu.cores // processes))}
    for _, interface in socket.if_nameindex():
        # Otherwise gloo needs the host's name to resolve, which in containers it may not.
        if interface in ("lo", "lo0"):
            defaults |= dict.fromkeys(("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"), interface)
    return defaults | inherited | {"PYTHONPATH": child_python_path(), "PYTHONSAFEPATH": "1"}


# Which device each rank takes, here or on a cluster's node


def device_of(machine: Machine, requested: str, local_rank: int, local_count: int) -> str:
    """A rank's device, among those that the scheduler's CUDA_VISIBLE_DEVICES or its like leaves visible."""
    devices = devices_for(machine, requested)
    has_own_mask = len(machine.devices) == 1 and any(name in machine.env for name in MASKS)
    if devices == ["cpu"] or has_own_mask:
        return devices[0]
    require_devices(machine, requested, local_count)
    return devices[local_rank]


def backend_for(device: str) -> str:
    """The torch.distributed backend for ranks on such devices."""
    return _BACKENDS.get(device.partition(":")[0], "gloo")
