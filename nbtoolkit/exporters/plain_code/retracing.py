"""Finding again what a run was trained with: its settings, tokenizer, first adapter and rows. It reads no weights."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from nbtoolkit.adapters.peft_adapter import PeftAdapter
from nbtoolkit.common.errors import ToolkitError, not_one_of
from nbtoolkit.common.messages import setting
from nbtoolkit.data import Data, Examples
from nbtoolkit.events import Listener
from nbtoolkit.methods import method_named
from nbtoolkit.planning.anatomy import Anatomy, anatomy_of
from nbtoolkit.planning.prompting import prompting
from nbtoolkit.pretrained import hub
from nbtoolkit.recipe import Recipe
from nbtoolkit.runs import folder, reopening, replayed_answers, training_rows
from nbtoolkit.runs.replayed_answers import ReplayedAnswer
from nbtoolkit.runs.run import Run

if TYPE_CHECKING:
    from transformers import PretrainedConfig, PreTrainedTokenizerBase

_CHANGES = ("model", "start_from", "trust_remote_code")


@dataclass(frozen=True)
class RetracedRun:
    """A run with all that its folder does not hold."""

    run: Run
    settings: Recipe
    """The recipe with every "auto" resolved, and with the base model where it is now."""
    config: PretrainedConfig
    anatomy: Anatomy
    tokenizer: PreTrainedTokenizerBase
    """That of training, with its chat template and its new tokens."""
    start: PeftAdapter | None
    data: Data
    """The rows, as they were prompted."""
    examples: Examples
    """They have the run's fingerprint."""
    replayed: list[ReplayedAnswer]


def retrace(run: Run, given: Data | None, changes: Mapping[str, Any], progress: Listener) -> RetracedRun:
    """Gather what `run` was trained with. `given` has its rows, if the user has named them."""
    settings = _settings(run, changes, progress)
    config = hub.load_config(settings.model, revision=settings.revision, trust_remote_code=settings.trust_remote_code)
    anatomy = anatomy_of(config, trust_remote_code=settings.trust_remote_code)
    tokenizer = reopening.tokenizer_of(run, settings, progress)
    tokenizer.chat_template = run.record.chat_template or tokenizer.chat_template
    start = _start(run, changes.get("start_from"))
    replayed = _replayed(run)

    method = method_named(settings.method)
    kinds = run.record.trained.kinds
    for rows in training_rows.candidates(run.directory, run.record, given):
        with contextlib.suppress(ToolkitError):  # Rows that the method refuses are not the run's.
            data = prompting(settings, rows, start, tokenizer).data if run.record.supplies_prompts else rows
            examples = method.examples(settings, data, tokenizer, hub.context_length(config), kinds, progress)
            if examples.fingerprint == run.record.identity["data"]:
                return RetracedRun(run, settings, config, anatomy, tokenizer, start, data, examples, replayed)
    raise _no_rows(run, given)


def _settings(run: Run, changes: Mapping[str, Any], progress: Listener) -> Recipe:
    """The run's resolved recipe. A folder's word is not enough to run remote code."""
    for name in changes:
        if name not in _CHANGES:
            raise not_one_of("argument of save_code", name, ("data", "rewards", "overwrite", "progress", *_CHANGES))
    record = run.record
    if "model" not in changes and os.path.isabs(record.model) and not hub.is_folder(record.model):
        way_out = "Say where it is now with " + setting("model=") + "."
        raise ToolkitError(f"This run's base model was in {record.model}, which is not there. " + way_out)
    base = reopening.trained_recipe(run, dict(changes))
    of_base = ("revision", "quantization", "quantize_experts", "trust_remote_code")
    fields = record.settings | {name: getattr(base, name) for name in of_base}
    settings = base.replace(**fields | {"model": hub.locate(base.model)})
    if hub.is_folder(settings.model):
        digest = hub.digest(Path(settings.model))
        reopening.require_same_base(run, digest, settings.model, progress, chosen="model" in changes)
    return settings


def _start(run: Run, moved_to: object) -> PeftAdapter | None:
    """The adapter that the run went on from."""
    if run.parent is None:
        return None
    place = None if moved_to is None else str(getattr(moved_to, "directory", moved_to))
    start = reopening.parent_of(run, place)
    if start is None:
        raise ToolkitError(
            f"This run went on from an adapter that is not in {place or run.parent}, or has changed since. "
            "Say where it is now with " + setting("start_from=") + "."
        )
    return start


def _replayed(run: Run) -> list[ReplayedAnswer]:
    """The general prompts that the run replayed, with their answers."""
    if not run.record.settings.get("replay"):
        return []
    answers = replayed_answers.read(run.directory, run.record.fingerprint)
    if answers is None:
        raise ToolkitError(
            f"This run replays general prompts, and their answers in {run.directory / folder.REPLAY} are damaged or "
            "missing. Restore that file, continue the run if it is unfinished, or train a new one."
        )
    return answers


def _no_rows(run: Run, given: Data | None) -> ToolkitError:
    name = run.data_name or "its data"
    if given is not None:
        return ToolkitError(
            f"The rows of {given.origin.name} do not give the tokens that the run in {run.directory} was trained on. "
            f"Give the rows of {name}, read with the same prompt, response and system as for training."
        )
    return ToolkitError(
        f"A run does not store its rows, and those of the run in {run.directory} ({name}) are neither in this "
        "process's memory nor unchanged in a file that it knows. Give them with " + setting("data=") + "."
    )
