"""One rank of a job: ``torchrun -m nbtoolkit.cluster.worker FOLDER``."""

from __future__ import annotations

import argparse
import contextlib
import dataclasses
import datetime
import math
import os
import shutil
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable
from pathlib import Path

import psutil
import torch
from torch import distributed

from nbtoolkit import hardware
from nbtoolkit.cluster import local
from nbtoolkit.cluster.jobs import JobSpec
from nbtoolkit.cluster.reports import Reporter
from nbtoolkit.common.errors import ToolkitError
from nbtoolkit.common.files import staged
from nbtoolkit.events import Listener, Note
from nbtoolkit.hardware import Machine
from nbtoolkit.model import loading
from nbtoolkit.model.loaded_models import occupancy
from nbtoolkit.planning import Plan, Ranks, make_plan
from nbtoolkit.runs import folder
from nbtoolkit.runs.run import Run, TrainingInterrupted
from nbtoolkit.step.parallel import Parallel, PeerLost
from nbtoolkit.training.job import Job

STOPPED = 75  # EX_TEMPFAIL: a scheduler must not take a saved but unfinished run for a complete one.
_WAIT_LIMIT = datetime.timedelta(hours=1)  # A node may still be downloading the model. A dead one is noticed at once.
_WATCH_SECONDS = 0.1
# All ranks take the first of these that any rank chose. A card that chose bf16 can do fp16 too, and every card can do
# fp32; a rank that needs quantized weights cannot hold larger ones, nor one that needs shards a whole copy.
_COMMON_CHOICES = {
    "sharding": (True, False),
    "dtype": ("fp32", "fp16", "bf16"),
    "quantization": ("nf4", "fp4", "int8", "none"),
}


def main() -> int:
    """Train this rank's share. The exit status is 0 for a finished run, STOPPED, 2 for a ToolkitError, or else 1."""
    args = _parse_arguments()
    reporter = Reporter(int(os.environ.get("RANK", 0)), args.reports)
    try:
        run = _train(args, reporter)
    except Exception as error:
        if not isinstance(error, ToolkitError):
            traceback.print_exc()
        message = reporter.failed(error)
        if args.failure_file and not isinstance(error, PeerLost):
            args.failure_file.write_text(message, encoding="utf-8")
        return 2 if isinstance(error, ToolkitError) else 1
    return 0 if run.status == "finished" else STOPPED


def _parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="a job's folder, as launch writes it")
    parser.add_argument("--data", type=Path, help="where the job's data folder is, if not inside it")
    parser.add_argument("--model", help="where the model is, if not where the recipe says")
    parser.add_argument("--output-dir", help="where runs go, if not where the recipe says")
    parser.add_argument("--deliver", type=Path, help="copy the run here at the end, without its checkpoints")
    parser.add_argument("--reports", type=Path, help="write events and errors here for a launcher")
    parser.add_argument("--failure-file", type=Path, help="write the error's message here")
    parser.add_argument("--stop-file", type=Path, help="save and stop once this file exists")
    parser.add_argument("--stop-at", type=float, default=math.inf, help="save and stop at this Unix time")
    parser.add_argument("--owner", type=int, help="save and stop once this process has ended")
    return parser.parse_args()


def _train(args: argparse.Namespace, reporter: Reporter) -> Run:
    """Join the other ranks, load the model, train, and leave together with them."""
    job: Job | None = None

    def stop() -> None:
        if job is None:  # Until there is a Job there is nothing to save.
            os.kill(os.getpid(), signal.SIGTERM)
        else:
            job.stop.request()

    if reporter.rank == 0:
        threading.Thread(target=_stop_when_due, args=(args, stop), daemon=True).start()
    spec = _load_spec(args)
    local_ranks = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    machine, device = _set_up_device(spec.recipe.device, local_ranks)
    parallel = Parallel()
    plan = agreed_plan(spec, machine, device, local_ranks, parallel, reporter)
    model = loading.load(plan, reporter, force=spec.force, quantized=True)
    if len(set(parallel.gather(model.digest))) > 1:
        raise ToolkitError(f"The nodes have different weights under the name {plan.model}. Give them all the same.")

    job = Job(model, spec.data, spec.eval_data, reporter, resume=spec.resume)
    is_new_run = not (job.run.directory / folder.METRICS).exists()
    if parallel.is_main and is_new_run:
        spec.recipe.save(job.run.directory / folder.RECIPE)  # As asked, not as adapted to this rank.
    try:
        run = job.execute()
    except TrainingInterrupted as interruption:
        run = interruption.run
        if parallel.is_main:
            reporter(Note(f"Stopped after step {len(run.losses):,} and saved in {run.directory}."))

    if parallel.is_main:
        if args.deliver:
            _deliver(run, args.deliver)
        reporter.ended(run)
    if parallel.world_size > 1:
        with contextlib.suppress(PeerLost):
            parallel.gather(None)  # The first rank to leave would bring the others down while rank 0 is saving.
        distributed.destroy_process_group()
    return run


def _load_spec(args: argparse.Namespace) -> JobSpec:
    """The job, with the places that the command line gives for its data, its model and its runs."""
    spec = JobSpec.load(args.folder, data=args.data)
    places = {"model": args.model, "output_dir": args.output_dir}
    given = {field: place for field, place in places.items() if place}
    return dataclasses.replace(spec, recipe=spec.recipe.replace(**given))


def _set_up_device(requested: str, local_ranks: int) -> tuple[Machine, str]:
    """Choose this rank's device, run its trials, and join the process group. Return the machine and that device."""
    machine = hardware.probe(trials=False)
    if int(os.environ.get("WORLD_SIZE", 1)) == 1:
        # Alone, a process may take the best card, or spread the layers over several.
        hardware.try_devices([gpu.id for gpu in machine.devices])
        return hardware.probe(), requested

    device = local.device_of(machine, requested, int(os.environ.get("LOCAL_RANK", 0)), local_ranks)
    hardware.try_devices([device])
    machine = hardware.probe()
    if ":" in device:
        torch.get_device_module(torch.device(device)).set_device(device)
    distributed.init_process_group(local.backend_for(device), timeout=_WAIT_LIMIT)
    return machine, device


def agreed_plan(
    spec: JobSpec, machine: Machine, device: str, local_ranks: int, parallel: Parallel, progress: Listener
) -> Plan:
    """This rank's plan, with the sharding, dtype and quantization of all. The rest changes only rounding."""
    recipe = spec.recipe.replace(device=device)
    ranks = Ranks(local_ranks, parallel.world_size // local_ranks, are_running=True)
    plan = make_plan(recipe, spec.data, machine, occupancy(machine), ranks=ranks, progress=progress)
    if parallel.world_size == 1:
        return plan

    fallback_warning = hardware.cpu_fallback_warning(machine)
    if fallback_warning and spec.recipe.device == "auto":
        progress(Note(fallback_warning, "warning"))
    device_types = sorted(set(parallel.gather(device.partition(":")[0])))
    if len(device_types) > 1:
        raise ToolkitError(f"The nodes would train on {' and '.join(device_types)}. Run `nbtoolkit doctor` on each.")

    if plan.sharding and spec.recipe.sharding == "auto":
        progress(Note(plan.reasons["sharding"]))
    for field, order in _COMMON_CHOICES.items():
        choices = parallel.gather(getattr(plan, field))
        common = min(choices, key=order.index)
        ranks_differ = len(set(choices)) > 1
        if ranks_differ and parallel.is_main:
            progress(Note(f"The devices differ, so all use the {field} that suits each of them: {common}."))
        if ranks_differ or field == "sharding":  # Or fixing one of the others might change it on a single rank.
            recipe = recipe.replace(**{field: common})
            plan = make_plan(recipe, spec.data, machine, occupancy(machine), ranks=ranks)
    if plan.quantization != "none" and spec.recipe.quantization == "auto" and parallel.is_main:
        progress(Note(f"The weights are quantized to {plan.quantization}, so that each process has room for them."))
    return plan


def _stop_when_due(args: argparse.Namespace, stop: Callable[[], None]) -> None:
    """Call `stop` once the time is up, the stop file exists, or the launcher has ended.

    Rank 0 watches for these itself, because a signal would not pass through every launcher.
    """
    while time.time() < args.stop_at:
        if args.stop_file and args.stop_file.exists():
            break
        if args.owner and not _is_alive(args.owner):
            break
        time.sleep(_WATCH_SECONDS)
    stop()


def _is_alive(pid: int) -> bool:
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def _deliver(run: Run, destination: Path) -> None:
    """Copy the run, without its checkpoints, to where the platform collects a job's output."""
    with staged(destination / "run") as scratch:
        shutil.copytree(run.directory, scratch, ignore=shutil.ignore_patterns(folder.CHECKPOINTS))


if __name__ == "__main__":
    sys.exit(main())
