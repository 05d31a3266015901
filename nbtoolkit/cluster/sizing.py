"""Planning a job before it is written: whether it can run, and how much RAM and disk it must ask for."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

from nbtoolkit.cluster.jobs import JobSpec
from nbtoolkit.common.errors import ToolkitError
from nbtoolkit.common.files import PathLike
from nbtoolkit.common.messages import message_of, setting
from nbtoolkit.common.units import GIB, format_bytes
from nbtoolkit.data import Data
from nbtoolkit.data.chat.tokenizer import load_tokenizer
from nbtoolkit.events import Listener, Note
from nbtoolkit.hardware.machine import Machine, named_machine, names_a_card, with_ram
from nbtoolkit.planning import Occupancy, Plan, Ranks, make_plan
from nbtoolkit.planning.anatomy import anatomy_of
from nbtoolkit.planning.planner import weight_file_bytes
from nbtoolkit.planning.ranks import idle_warning
from nbtoolkit.pretrained import hub
from nbtoolkit.recipe import Recipe

if TYPE_CHECKING:
    from transformers import PretrainedConfig

# Unknown cards are taken to be large ones, on which a plan shows the least that any card must have.
_LARGE_CARD = "H200"
# A job that needs no more than this runs on any card that a cluster is likely to have.
_SMALLEST_CARD_BYTES = 14 * GIB
# A node of which only the card is known is taken to offer this much.
_MOST_CARDS = 8
_MOST_RAM_BYTES = 2048 * GIB
# A job asks for this multiple of the RAM in its plan, for the files that it reads and for the estimate's error.
_RAM_MARGIN = 1.3
_LEAST_RAM_GIB_PER_PROCESS = 16
# The share of a node's RAM that its scheduler hands out.
_ALLOCATABLE_SHARE = 0.9
# The disk holds this much besides the model and the checkpoints: the rows, and the packages that pip adds.
_FURTHER_DISK_BYTES = 10 * GIB
_ADAPTER_COPIES_ON_DISK = 3


Planning = Callable[[Machine, Ranks], Plan]
"""Plans one job for a node and its processes."""


class Sizing(NamedTuple):
    """What planning found out about a job. Without a plan, it has only the summary."""

    summary: str
    plan: Plan | None = None
    """None if the model's config cannot be read here, or the cards are not known."""
    ram_gib: int | None = None
    """What each node should ask for."""
    download_bytes: int = 0
    disk_bytes: int = 0
    """What a node needs that starts with an empty disk."""


def node_for(machine: Machine | PathLike, processes: int, ram_bytes: int | None) -> Machine:
    """An idle node like this machine, with no more RAM than `ram_bytes`."""
    node = named_machine(machine, devices=max(processes, _MOST_CARDS))
    most_ram = _MOST_RAM_BYTES if names_a_card(machine) else node.cpu.host_bytes or node.cpu.total_bytes
    if node.platform == "openshift-ai" and node.devices:  # A workbench sees only its own pod's share of the node.
        most_ram = node.cpu.host_bytes or _MOST_RAM_BYTES
        cards = (dataclasses.replace(node.devices[0], id=f"cuda:{index}") for index in range(processes))
        node = dataclasses.replace(node, devices=tuple(cards))
    idle = tuple(
        dataclasses.replace(gpu, free_bytes=max(gpu.free_bytes, gpu.total_bytes - GIB)) for gpu in node.devices
    )
    cpu = dataclasses.replace(node.cpu, free_bytes=node.cpu.total_bytes)
    label = node.devices[0].name if names_a_card(machine) else node.label
    node = dataclasses.replace(node, label=label, cpu=cpu, devices=idle, free_disk_bytes=None)
    return with_ram(node, min(most_ram, ram_bytes or most_ram))


def size_for_scheduler(
    spec: JobSpec,
    progress: Listener,
    machine: Machine | PathLike | None,
    ranks: Ranks,
    ram_bytes: int | None,
    ram_option: str = setting("memory"),
) -> Sizing:
    """Plan a job whose scheduler gives each process a card. The user has asked for `ram_bytes` with `ram_option`."""
    ranks = dataclasses.replace(ranks, is_job=True, reserve_cards=True)
    like = _LARGE_CARD if machine is None else machine

    def way_out(planning: Planning) -> str:
        fits_with_more = ram_bytes and planning(node_for(like, ranks.per_node, None), ranks).fits
        return " Without " + ram_option + ", the job asks for the RAM that it needs." if fits_with_more else ""

    node = node_for(like, ranks.per_node, ram_bytes)
    is_known = machine is not None or (spec.recipe.device == "cpu" and ram_bytes is not None)
    return size_job(spec, progress, node, ranks, cards_are_known=is_known, way_out=way_out)


def size_job(
    spec: JobSpec,
    progress: Listener,
    node: Machine | None,
    ranks: Ranks,
    *,
    cards_are_known: bool,
    way_out: Callable[[Planning], str],
) -> Sizing:
    """Plan a job for this node, and refuse it if it cannot run. `way_out` gives the target's own advice."""
    recipe = spec.recipe
    try:  # The nodes may have a network, a token or a package that this computer lacks.
        config = _config(recipe)
        planning = _planning(spec, config, progress)
    except ToolkitError as error:
        return _unplanned(error, progress)
    try:
        plan = planning(node or node_for(_LARGE_CARD, ranks.per_node, None), ranks)
    except ToolkitError as error:
        if not spec.force:
            raise
        return _unplanned(error, progress)

    if cards_are_known:
        require_fit(plan, spec, "No job was written.", lambda: way_out(planning))
        summary = plan.verdict + (f" {plan.to_dict()['time']}" if plan.fits else "")
        if plan.sharding and recipe.sharding == "auto":
            progress(Note(plan.reasons["sharding"]))
    else:
        summary = _least_need(plan)
    if not plan.fits or (not cards_are_known and plan.memory.least_bytes > _SMALLEST_CARD_BYTES):
        progress(Note(summary, "warning"))
    for warning in plan.warnings:
        if warning != idle_warning(recipe.batch_size, ranks.world_size):  # Each target has given that one.
            progress(Note(warning, "warning"))

    needed = plan.memory.node_ram_bytes
    if plan.device == "cpu" and not cards_are_known:  # That plan spends all that it can of the most RAM.
        needed = ranks.per_node * plan.memory.least_bytes
    wanted = max(_LEAST_RAM_GIB_PER_PROCESS * ranks.per_node, math.ceil(_RAM_MARGIN * needed / GIB))
    ram_gib = min(wanted, math.ceil(_ALLOCATABLE_SHARE * plan.machine.cpu.total_bytes / GIB))
    files = weight_file_bytes(config, plan.blueprint.anatomy)
    disk = files + _ADAPTER_COPIES_ON_DISK * plan.memory.adapter_bytes + _FURTHER_DISK_BYTES
    download = 0 if hub.is_folder(recipe.model) else files
    if download:
        summary += f" The model's files take {format_bytes(download)} of disk."
    return Sizing(summary, plan if cards_are_known else None, ram_gib, download, disk)


def _least_need(plan: Plan) -> str:
    """What a plan for the largest node tells about one that is not known."""
    if not plan.fits:
        return "The nodes are not known, so this plan is for very large ones. " + plan.verdict
    who, name = ("process", "a Machine") if plan.device == "cpu" else ("card", "a card's name")
    need = f"Each {who} needs at least {format_bytes(plan.memory.least_bytes)}, or the job will be slow or fail. "
    way_out = setting("machine=", verb="Pass") + f" with {name} to plan it."
    return "Not checked, because the nodes are not known. " + need + way_out


def _config(recipe: Recipe) -> PretrainedConfig:
    """The config of a model that can be built here. For a suggested model that is out of reach, its listed shape."""
    try:
        config = hub.load_config(recipe.model, revision=recipe.revision, trust_remote_code=recipe.trust_remote_code)
    except ToolkitError:
        listed = hub.suggested_config(recipe.model)
        if listed is None or recipe.start_from:  # An adapter's sizes must match exactly.
            raise
        return listed
    anatomy_of(config, trust_remote_code=recipe.trust_remote_code)
    return config


def _planning(spec: JobSpec, config: PretrainedConfig, progress: Listener) -> Planning:
    """Read what the plans need. Without the model's tokenizer, they are for rows of `max_length`."""
    # Which card a process gets, and which kernels the image has, is found out on the node.
    recipe = spec.recipe.replace(device="cpu" if spec.recipe.device == "cpu" else "auto")
    if recipe.attention == "flash_attention_2":
        recipe = recipe.replace(attention="auto")
    data: Data | None = spec.data
    try:
        load_tokenizer(recipe.model, revision=recipe.revision, trust_remote_code=recipe.trust_remote_code)
    except ToolkitError:
        if recipe.new_tokens:  # No plan for them can do without it.
            raise
        data = None

    def planning(node: Machine, ranks: Ranks) -> Plan:
        return make_plan(recipe, data, node, Occupancy(), ranks=ranks, config=config, progress=progress)

    return planning


def require_fit(plan: Plan, spec: JobSpec, outcome: str, way_out: Callable[[], str] = str) -> None:
    """Refuse a job whose plan does not fit, unless it is forced."""
    if not (plan.fits or spec.force):
        force = " To try anyway, " + setting("force=True", verb="pass") + "."
        raise ToolkitError(plan.verdict + way_out() + f" {outcome}" + force)


def _unplanned(error: ToolkitError, progress: Listener) -> Sizing:
    summary = "Not checked, because the job cannot be planned here. " + message_of(error)
    progress(Note(summary, "warning"))
    return Sizing(summary)
