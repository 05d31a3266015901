"""What makes two runs the same run, and finding the one to continue.

A run's identity is a dict of everything that decides what it learns, and its fingerprint is the hash of that dict.
"""

from __future__ import annotations

import contextlib
import datetime
import hashlib
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from nbtoolkit.common.errors import ToolkitError
from nbtoolkit.common.messages import if_offered, in_code, joined, message_of, setting
from nbtoolkit.data import Examples
from nbtoolkit.events import Listener, Note, ignore
from nbtoolkit.methods.replay import rows_per_epoch
from nbtoolkit.methods.rewards import Rewards, is_built_in
from nbtoolkit.planning import Plan
from nbtoolkit.planning.tuning import AUTO_RULES
from nbtoolkit.planning.workload import total_steps
from nbtoolkit.pretrained import hub
from nbtoolkit.recipe import FIELDS, LABELS, fingerprinted, unrecorded_value
from nbtoolkit.runs import checkpoints, folder
from nbtoolkit.runs.folder import DamagedRecord, RunRecord
from nbtoolkit.runs.reward_code import bytecode_digest
from nbtoolkit.runs.reward_record import RewardCheck, RewardComparison


def new_record(
    plan: Plan,
    digest: str,
    rows: Examples,
    eval_rows: Examples | None,
    rewards: Rewards | None = None,
) -> RunRecord:
    """The record of a run that would begin now. `digest` is that of the base model's weights."""
    identity = _identity(plan, digest, rows, eval_rows, rewards)
    source = plan.blueprint.source
    snapshot = None if os.path.isabs(source) else hub.local_snapshot(source, revision=plan.revision)
    record = RunRecord(
        fingerprint=hashlib.sha256(json.dumps(identity, sort_keys=True).encode()).hexdigest(),
        identity=identity,
        model=source,
        revision=snapshot.name if snapshot else None,
        system=None,
        total_steps=identity["steps"],
        created=datetime.datetime.now(datetime.UTC).isoformat(),
        parent=plan.start_from,
        built_in_rewards=rewards.given if rewards and all(map(is_built_in, rewards.given)) else [],
        reward_code=bytecode_digest(rewards.functions) if rewards else None,
        joins_turns=True,  # A new run shuffles a conversation's examples as one.
        auto_rules=AUTO_RULES,
    )
    record.describe(plan)
    return record


def find_run(
    plan: Plan,
    wanted: RunRecord,
    resume: bool | Path,
    opened: Path | None,
    progress: Listener,
    rewards: RewardCheck | None = None,
) -> tuple[Path, RunRecord] | None:
    """The run to load or continue. `resume` may name its very folder, and `opened` is that of the model's adapter.

    A run with the same rewards comes before one that a reward's error stopped, which may go on once
    that reward is edited.
    """
    if isinstance(resume, Path):
        return _paused_run(resume, wanted, progress, rewards)
    if not resume:
        return None
    with_edits = []
    for directory, record in _with_fingerprint(plan, wanted, opened, progress):
        comparison = rewards.compare(directory, record) if rewards else RewardComparison()
        if not comparison.edits:
            return _taken(directory, record, wanted, comparison, progress)
        with_edits.append((directory, record, comparison))
    for directory, record, comparison in with_edits:
        if comparison.is_mended:
            return _taken(directory, record, wanted, comparison, progress)
    if with_edits:
        directory, record, comparison = with_edits[0]
        kept = f"The {'finished' if record.status == 'finished' else 'unfinished'} one in {directory} is kept."
        progress(Note(f"Starting a new run, because {comparison.edits}. {kept}", "warning"))
    return None


def runs_on(rows: Examples, plan: Plan, digest: str, rewards: Rewards, opened: Path | None) -> Iterator[Path]:
    """The runs of this plan on these rows, whatever their early stopping."""
    without_early_stopping = {"early_stopping": None}
    identity = _identity(plan, digest, rows, None, rewards)
    as_stored = json.loads(json.dumps(identity))  # Tuples have become lists.
    for directory in filter(None, [opened, *folder.folders_in(folder.output_folder(plan))]):
        with contextlib.suppress(ToolkitError):
            if RunRecord.read(directory).identity | without_early_stopping == as_stored:
                yield directory


def record_if_same(directory: Path | None, wanted: RunRecord) -> RunRecord | None:
    """The record in `directory`, if it can be read and has the fingerprint of `wanted`."""
    if directory is None:
        return None
    try:
        record = RunRecord.read(directory)
    except ToolkitError:
        return None
    return record if record.fingerprint == wanted.fingerprint else None


def _identity(
    plan: Plan, digest: str, rows: Examples, eval_rows: Examples | None, rewards: Rewards | None
) -> dict[str, Any]:
    """All that decides what a run learns.

    Device, dtype, attention, micro-batch size, checkpointing, offload, sharding and `fast` change only the rounding.
    """
    early_stopping = None
    if plan.early_stopping and eval_rows:
        early_stopping = [plan.early_stopping, plan.eval_steps, eval_rows.fingerprint]
    identity = fingerprinted(plan.settings) | {
        "model": digest,
        "data": rows.fingerprint,
        "steps": total_steps(plan.settings, rows_per_epoch(plan.replay, len(rows))),
        "lora_targets": sorted(plan.blueprint.peft_targets),
        "early_stopping": early_stopping,
    }
    if (
        plan.has_quantized_experts
    ):  # Only then, so that the runs from before experts were quantized keep their fingerprints.
        identity["quantize_experts"] = True
    if cut_at := plan.blueprint.work.replay_cut_at:  # The task's tokens need not show this max_length.
        identity["replay_length"] = cut_at
    if plan.blueprint.start:
        identity["start_from"] = plan.blueprint.start.digest
    if rewards:
        identity["rewards"] = rewards.names
    return identity


def _paused_run(
    directory: Path, wanted: RunRecord, progress: Listener, rewards: RewardCheck | None
) -> tuple[Path, RunRecord]:
    """The run in this very folder. It is an error if that cannot go on."""
    record = RunRecord.read(directory)
    if record.fingerprint != wanted.fingerprint:
        way_out = in_code("Call train again.", otherwise="Start the training again.")
        raise ToolkitError(f"The model or its quantization has changed since {directory} was paused. " + way_out)
    comparison = rewards.compare(directory, record) if rewards else RewardComparison()
    if comparison.is_another_run:
        raise ToolkitError(
            f"The run in {directory} cannot go on, because {comparison.edits}. Undo that edit, or "
            + in_code("call train again", otherwise="start the training again")
            + " for a new run."
        )
    return _taken(directory, record, wanted, comparison, progress)


def _taken(
    directory: Path, record: RunRecord, wanted: RunRecord, comparison: RewardComparison, progress: Listener
) -> tuple[Path, RunRecord]:
    """The run that was found, after a warning for whatever is unusual about it."""
    if record is wanted:
        problem = f"{directory / folder.RECORD} is damaged or missing"
        progress(Note(f"{problem}. The checkpoints beside it are this run's, so it is written again.", "warning"))
    if comparison.is_mended:
        changed = f"The reward functions have changed since an error stopped {directory}: {comparison.edits}."
        advice = if_offered("resume", "; " + setting("resume=False") + " starts afresh")
        progress(Note(f"{changed} The run goes on with the new ones" + advice + ".", "warning"))
    elif comparison.doubt:
        progress(Note(comparison.doubt, "warning"))
    return directory, record


def _with_fingerprint(
    plan: Plan, wanted: RunRecord, opened: Path | None, progress: Listener
) -> Iterator[tuple[Path, RunRecord]]:
    """The runs with this fingerprint: `opened`, and then those under `output_dir`, the newest first.

    Those that have lost their record come last, with `wanted` in its place.
    If there is none and the newest run is unfinished, a note says what differs.
    """
    matching = []
    opened_record = record_if_same(opened, wanted)
    if opened and opened_record and _continues(plan, opened_record, wanted):
        matching.append(opened)
        yield opened, opened_record

    runs, without_record = _read_runs(folder.output_folder(plan), wanted.fingerprint, progress)
    for directory, record in runs:
        if directory not in matching and _continues(plan, record, wanted):
            matching.append(directory)
            yield directory, record
    for directory in without_record:
        matching.append(directory)
        yield directory, wanted

    if runs and not matching:
        directory, record = runs[0]
        if record.status != "finished":
            kept = f"Starting a new run. The unfinished one in {directory} is kept"
            progress(Note(f"{kept}; it differs in: " + _differences(record, wanted) + ".", "warning"))


def _read_runs(output: Path, fingerprint: str, progress: Listener) -> tuple[list[tuple[Path, RunRecord]], list[Path]]:
    """All runs in `output` with their records, and those without one whose checkpoints have this fingerprint.

    Both lists have the newest run first.
    """
    with_checkpoints = [path.parent for path in output.glob(f"*/{folder.CHECKPOINTS}")]
    runs = []
    without_record = []
    for directory in sorted({*folder.folders_in(output), *with_checkpoints}):
        try:
            runs.append((directory, RunRecord.read(directory)))
        except ToolkitError as error:
            saved = directory / folder.CHECKPOINTS
            if isinstance(error, DamagedRecord) and checkpoints.newest(saved, fingerprint, ignore):
                without_record.append(directory)
            elif os.path.exists(directory / folder.RECORD):
                progress(Note("Passed over a run. " + message_of(error), "warning"))
    runs.sort(key=lambda run: run[1].created, reverse=True)
    return runs, without_record[::-1]


def _continues(plan: Plan, record: RunRecord, wanted: RunRecord) -> bool:
    """Whether training by this plan should continue or load the run of `record`."""
    # Whoever asks for another dtype than a finished run's wants to see that dtype train.
    other_dtype = record.status == "finished" and plan.recipe.dtype not in ("auto", record.settings.get("dtype"))
    return record.fingerprint == wanted.fingerprint and not other_dtype


def _differences(old: RunRecord, new: RunRecord) -> str:
    """Each part of the identity that differs, with both of its values."""
    differences = []
    for name in new.identity | old.identity:
        if old.identity.get(name) != new.identity.get(name):
            subject = setting(name) if name in LABELS else name
            differences.append(subject + f" (was {_in_words(old, name)}, now {_in_words(new, name)})")
    return joined(", ", differences)


def _in_words(record: RunRecord, name: str) -> str:
    """One part of a run's identity, in words that a user knows."""
    default = unrecorded_value(name) if name in FIELDS else None
    value = record.identity.get(name, default)
    if name == "model":
        return f"{record.model} with digest {str(value)[:6]}"
    if name == "data":
        return f"{record.data_name or 'rows'} with digest {str(value)[:6]}"
    if name == "start_from" and value:
        return f"{record.parent} with digest {value[:6]}"
    if name == "early_stopping" and value:
        patience, eval_steps, rows_digest = value
        return f"after {patience} evaluations on rows with digest {rows_digest[:6]}, every {eval_steps} steps"
    if isinstance(value, float):
        return f"{value:.12g}"
    return " ".join(value) if isinstance(value, list) else str(value)
