"""The commands that take a recipe: plan, train and launch."""

from __future__ import annotations

import argparse
import shlex
from typing import TYPE_CHECKING, Any

from nbtoolkit import pipeline
from nbtoolkit.cli import Outcome
from nbtoolkit.cli.arguments import (
    ALL_FIELDS,
    add_reading_arguments,
    add_recipe_flags,
    data_from,
    flag_for,
    recipe_from,
)
from nbtoolkit.cli.terminal import Terminal
from nbtoolkit.cluster import TARGETS
from nbtoolkit.common.errors import ToolkitError
from nbtoolkit.hardware import machine_names

if TYPE_CHECKING:
    from nbtoolkit.planning import Plan

_MACHINE_HELP = f"a card's name such as A100-40GB, a saved machine's file, or one of {', '.join(machine_names())}"
# The options of `launch` for a cluster job, each with the arguments of `add_argument` for its flag.
CLUSTER_OPTIONS: dict[str, dict[str, Any]] = {
    "nodes": {"type": int, "help": "how many machines"},
    "machine": {"help": f"the nodes, to plan the job for: {_MACHINE_HELP}"},
    "name": {"help": "how the job's name begins"},
    "directory": {"help": "where the job's folder goes (default: jobs)"},
    "hours": {"type": float, "help": "slurm, sagemaker: the time limit"},
    "cpus": {"type": int, "help": "slurm, kubeflow: cores on each node"},
    "memory": {"help": "slurm, kubeflow: RAM on each node (default: what the plan needs)"},
    "account": {"help": "slurm: the account to charge"},
    "partition": {"help": "slurm: the partition"},
    "directives": {"action": "append", "help": "slurm: one more #SBATCH option, as --directives=--qos=high"},
    "setup": {"action": "append", "help": "slurm: a line of shell to run first; may be repeated"},
    "python": {"type": shlex.split, "help": "slurm: the command that starts Python on a node"},
    "volume": {"help": "kubeflow: the volume claim that holds the job and the runs"},
    "mount_path": {"help": "kubeflow: where that volume is mounted here"},
    "vendor": {"help": "kubeflow: nvidia or amd"},
    "runtime": {"help": "kubeflow: the ClusterTrainingRuntime"},
    "namespace": {"help": "kubeflow: the namespace"},
    "shared_memory": {"help": "kubeflow: the size of /dev/shm"},
    "token_secret": {"help": "kubeflow: a Secret with the key HF_TOKEN"},
    "volume_field": {"help": "kubeflow: runtimePatches, podTemplateOverrides or podSpecOverrides"},
    "role": {"help": "sagemaker: the execution role's ARN"},
    "bucket": {"help": "sagemaker: the S3 bucket"},
    "region": {"help": "sagemaker: the region"},
    "instance_type": {"help": "sagemaker: the instance type"},
    "disk_gb": {"type": int, "help": "sagemaker: the volume's size"},
    "spot": {"action": "store_const", "const": True, "help": "sagemaker: use spot instances"},
}


def add_plan_arguments(parser: argparse.ArgumentParser) -> None:
    _add_recipe_arguments(parser)
    parser.add_argument("data", metavar="DATA", nargs="?", help="the training data; without it, rows of --max-length")
    parser.add_argument("--machine", metavar="NAME", help=_MACHINE_HELP)
    parser.add_argument("--processes", type=int, default=1, help="plan for launch, with so many on each node")
    parser.add_argument("--nodes", type=int, default=1, help="plan for launch on so many such machines")
    add_reading_arguments(parser)


def run_plan(args: argparse.Namespace) -> Outcome:
    recipe = recipe_from(args)
    data = data_from(args.data, args, recipe.method) if args.data else None
    with args.terminal.progress() as progress:
        plan = pipeline.plan(
            recipe, data, machine=args.machine, processes=args.processes, nodes=args.nodes, progress=progress
        )
    return Outcome(_plan_as_text(plan, args.terminal), plan.to_dict())


def add_train_arguments(parser: argparse.ArgumentParser, image_also: str = "") -> None:
    _add_recipe_arguments(parser)
    parser.add_argument("data", metavar="DATA", help="the training data")
    parser.add_argument("--eval-data", metavar="DATA", help="rows to measure the held-out loss on")
    parser.add_argument(
        "--no-resume", dest="resume", action="store_false", help="start afresh even if a matching run exists"
    )
    parser.add_argument("--force", action="store_true", help="try even if the plan does not fit")
    add_reading_arguments(parser, image_also=image_also)


def run_train(args: argparse.Namespace) -> Outcome:
    terminal: Terminal = args.terminal
    recipe = recipe_from(args)
    data = data_from(args.data, args, recipe.method)
    eval_data = data_from(args.eval_data, args, recipe.method) if args.eval_data else None
    with terminal.progress() as progress:
        plan = pipeline.plan(recipe, data, progress=progress)
    print(_plan_as_text(plan, terminal))

    from nbtoolkit.model import loading  # It brings torch, for which a mistake in the flags should not wait.

    with terminal.progress() as progress:
        model = loading.load(plan, progress, force=args.force, quantized=True)
    with terminal.progress() as progress:
        run = pipeline.train(model, data, eval_data=eval_data, resume=args.resume, progress=progress)
    return Outcome(repr(run), run.to_dict())


def add_launch_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--target", choices=TARGETS, default="local", help="where to train (default: local)")
    parser.add_argument("--processes", type=int, help="on each node (default for local: one for each GPU)")
    add_train_arguments(parser, image_also=". For kubeflow and sagemaker, it is the container image")
    group = parser.add_argument_group("cluster jobs")
    group.add_argument("--image-column", action="append", metavar="COLUMN", help="the column of images, for any target")
    group.add_argument("--submit", action="store_true", help="submit the job as well as write it")
    for name, arguments in CLUSTER_OPTIONS.items():
        group.add_argument(flag_for(name), **arguments)


def run_launch(args: argparse.Namespace) -> Outcome:
    from nbtoolkit.runs.run import Run

    if args.submit and args.target == "local":
        raise ToolkitError("--submit is for a cluster job. Add --target, or leave it out to train here.")
    cluster_options = {name: getattr(args, name) for name in CLUSTER_OPTIONS if getattr(args, name) is not None}
    if args.image and args.target in ("kubeflow", "sagemaker"):
        cluster_options["image"], args.image = args.image[-1], None
    args.image = args.image_column or args.image
    recipe = recipe_from(args)
    data = data_from(args.data, args, recipe.method)
    eval_data = data_from(args.eval_data, args, recipe.method) if args.eval_data else None
    with args.terminal.progress() as progress:
        result = pipeline.launch(
            recipe,
            data,
            target=args.target,
            processes=args.processes,
            force=args.force,
            eval_data=eval_data,
            resume=args.resume,
            progress=progress,
            **cluster_options,
        )
    if isinstance(result, Run):
        return Outcome(repr(result), result.to_dict())
    if not args.submit:
        text = args.terminal.shown(result, [result.to_dict()["plan"]])
        return Outcome(f"{text}\nHere, submit() is --submit.", result.to_dict() | {"submitted": None})
    job_id = result.submit()
    return Outcome(f"Submitted {result.path} as {job_id}.", result.to_dict() | {"submitted": job_id})


def _add_recipe_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a Hub name, a model's folder, or a saved recipe (.toml)")
    add_recipe_flags(parser, ALL_FIELDS)


def _plan_as_text(plan: Plan, terminal: Terminal) -> str:
    return terminal.shown(plan, [plan.verdict, *plan.reasons.values(), *plan.warnings])
