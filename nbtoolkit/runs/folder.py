"""A run's folder on disk: the names of its files, its record run.json, and its logs of steps.

docs/reference/stored-formats.md describes the format.
"""

from __future__ import annotations

import contextlib
import dataclasses
import datetime
import importlib.metadata
import json
import os
import platform
import re
import uuid
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from nbtoolkit import __version__
from nbtoolkit.adapters.trained_adapter import TrainedAdapter
from nbtoolkit.common.errors import ToolkitError
from nbtoolkit.common.files import PathLike, staged, user_path, write_text, writing
from nbtoolkit.common.messages import in_code
from nbtoolkit.events import Step
from nbtoolkit.planning import Plan
from nbtoolkit.pretrained import hub

FORMAT = 3

RECORD = "run.json"
RECIPE = "recipe.toml"
MACHINE = "machine.json"
METRICS = "metrics.jsonl"  # Gets each step as it is taken.
HISTORY = "history.jsonl"  # Gets the same steps with each checkpoint, and is synced to the disk then.
ADAPTER = "adapter"
CHECKPOINTS = "checkpoints"
PROGRESS = "progress.html"
REWARDS = "rewards.json"
TRAINED_ROWS = "trained_rows.safetensors"
REPLAY = "replay.json"
EVALUATIONS = "evaluations"
NAME = "name.txt"
OWN_NAMES = (
    RECORD,
    RECIPE,
    MACHINE,
    METRICS,
    ADAPTER,
    CHECKPOINTS,
    HISTORY,
    PROGRESS,
    REWARDS,
    TRAINED_ROWS,
    REPLAY,
    EVALUATIONS,
    NAME,
    "samples.json",
)
ADAPTER_WEIGHTS = "adapter_model.safetensors"

# The packages whose versions a run records.
_PACKAGES = ("torch", "transformers", "peft", "trl", "datasets", "accelerate", "bitsandbytes")


class DamagedRecord(ToolkitError):
    """run.json is missing or cannot be understood."""


@dataclass
class RunRecord:
    """The content of run.json. The fields' names are its keys, and a default is what an earlier format stands for."""

    fingerprint: str
    identity: dict[str, Any]
    """What the fingerprint is made of."""
    model: str
    revision: str | None
    system: str | None
    """The system prompt of training."""
    total_steps: int
    created: str
    settings: dict[str, Any] = dataclasses.field(default_factory=dict)
    """The resolved recipe of the latest stretch of training."""
    versions: dict[str, str] = dataclasses.field(default_factory=dict)
    status: str = "running"
    peak_bytes: int = 0
    best_step: int | None = None
    verified: str = "skipped"
    """How the check of the fast step against the stock one ended: "passed", "fell back" or "skipped"."""
    adapter_sha256: str | None = None
    adapter_files: list[str] = dataclasses.field(default_factory=list)
    adapter_checksums: dict[str, str] = dataclasses.field(default_factory=dict)
    """Of the adapter's files beside its weights."""
    chat_template: str | None = None
    began_in_fp16: bool = False
    """Whether any earlier stretch of training was in fp16. If the run then left fp16, it must not reopen in it."""
    eval_data: str | None = None
    """The fingerprint of the latest evaluation rows."""
    other_eval_until: int = 0
    """The evaluations up to this step were made on other rows."""
    finished: str | None = None
    data_name: str | None = None
    multi_turn: bool | None = None
    """Whether any training row had more than one user's message. Run format 1 does not say."""
    row_kinds: dict[str, Any] | None = None
    """A stored `RowKinds`: whether the answers had reasoning or tool calls, and their tools and labels."""
    layer_paths: list[str] = dataclasses.field(default_factory=list)
    """For a multimodal model, the path of the decoder layers in this run's checkpoints, and that in its adapter/."""
    parent: str | None = None
    """The run or adapter that it went on from. Its digest is in the identity."""
    built_in_rewards: list[str] = dataclasses.field(default_factory=list)
    """Its rewards, if all of them are built in. Others are never imported just because a folder names them."""
    reward_code: str | None = None
    """A digest of the rewards' bytecode in the latest stretch of training. It counts where there is no rewards.json."""
    joins_turns: bool = False
    """Whether one conversation's examples stay side by side when shuffled. A run keeps the order that it began in."""
    some_rows_lacked_system: bool = False
    prompt_template: dict[str, list[str] | bool] | None = None
    longest_row: int | None = None
    teachers: list[str] = dataclasses.field(default_factory=list)
    model_width: int | None = None
    """The hidden size, by which the usual learning rate goes."""
    supplies_prompts: bool = False
    """Whether rows get the system prompt and template of `start_from`. A run that began in format 1 or 2 gives none."""
    auto_rules: int = 1
    """The version of the rules for "auto" under which the run began. See planning/tuning.py."""

    @property
    def quantize_experts(self) -> bool:
        """Whether a mixture's experts were quantized too. Runs of format 1 left them as they were."""
        return bool(self.settings.get("quantize_experts", False))

    @property
    def trained(self) -> TrainedAdapter:
        """What the record says of the adapter: its base model, and how it must be prompted."""
        return TrainedAdapter.from_record(vars(self))

    def set_prompting(self, trained: TrainedAdapter) -> bool:
        """Keep how the rows prompt the model, and say whether that is news: earlier formats kept less of it."""
        before = self.trained
        vars(self).update(trained.prompting_record())
        return self.trained != before

    def describe(self, plan: Plan) -> None:
        """Note the settings and the packages' versions for a stretch of training that begins now."""
        self.began_in_fp16 |= self.settings.get("dtype") == "fp16"
        self.settings = dataclasses.asdict(plan.settings)
        self.model_width = plan.blueprint.anatomy.hidden
        self.versions = {"nbtoolkit": __version__, "python": platform.python_version()}
        for name in _PACKAGES:
            with contextlib.suppress(importlib.metadata.PackageNotFoundError):
                self.versions[name] = importlib.metadata.version(name)

    def write(self, directory: Path) -> None:
        write_text(directory / RECORD, json.dumps({"format": FORMAT, **dataclasses.asdict(self)}, indent=1) + "\n")

    @classmethod
    def read(cls, directory: Path) -> RunRecord:
        """Read a run's record, in this format or an earlier one. One that makes no sense raises DamagedRecord."""
        try:
            fields = json.loads((directory / RECORD).read_bytes())
            version = fields.pop("format")
            if version not in range(1, FORMAT + 1):
                raise ToolkitError(
                    f"{directory} has run format {version!r}; this release reads up to {FORMAT}. Upgrade."
                )
            names = [field.name for field in dataclasses.fields(cls)]
            record = cls(**{name: fields[name] for name in names if name in fields})
            record._check()
            record.settings.setdefault("warmup", 0)  # Run format 1 had none, and the Recipe's default is "auto".
            return record
        except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
            way_out = in_code("make the run's train call again", otherwise="train it again")
            raise DamagedRecord(
                f"Cannot read {directory / RECORD}: {error!r}. Restore that file, or " + way_out + "."
            ) from error

    def _check(self) -> None:
        """Raise one of the errors that `read` catches, if a field that a run cannot do without is missing or wrong."""
        texts = [self.fingerprint, self.model, self.created, self.status, self.identity["model"]]
        counts = [self.total_steps, self.settings["lora_rank"], self.settings["lora_alpha"]]
        are_texts = all(isinstance(text, str) for text in [*texts, self.identity["quantization"]])
        if not are_texts or min(counts) <= 0 or self.trained.base is None:  # Making `trained` checks its fields.
            raise ValueError("a field has a wrong value")
        for name, default in [("lora_rank", None), ("lora_alpha", None), ("lora_variant", "lora")]:
            if self.settings.get(name, default) != self.identity.get(name, default):
                raise ValueError("its settings give another adapter than the one that was trained")
        if self.finished is not None:
            datetime.datetime.fromisoformat(self.finished)


def locate(directory: PathLike) -> Path:
    """The run folder that a user means: itself, or the one around its adapter."""
    path = user_path(directory, "a run's folder").absolute()
    if os.path.exists(path / RECORD):
        return path
    if path.name == ADAPTER and os.path.exists(path.parent / RECORD):
        return path.parent
    if not os.path.exists(path):
        raise hub.no_such_folder(path)
    inside = [str(run) for run in folders_in(path)]
    if inside:
        advice = f"It holds these runs: {', '.join(inside[-5:])}."
    else:
        advice = in_code("Give run.directory, or a folder from list_runs.", otherwise="Choose another run.")
    raise ToolkitError(f"{directory} is not a run folder: it has no {RECORD}. " + advice)


def is_run(directory: Path) -> bool:
    """Whether a folder is a run's, also if that run has lost its record."""
    has = {name: os.path.exists(directory / name) for name in OWN_NAMES}
    has_checkpoint = has[CHECKPOINTS] and any((directory / CHECKPOINTS).glob("step-*.safetensors"))
    has_adapter_of_a_run = has[ADAPTER] and (has[METRICS] or (has[RECIPE] and has[MACHINE]))
    return has[RECORD] or has_checkpoint or has_adapter_of_a_run


def output_folder(plan: Plan) -> Path:
    """The folder that holds the runs of a plan."""
    return user_path(plan.output_dir, "the folder for runs (output_dir)").absolute()


def folders_in(directory: Path) -> list[Path]:
    """The run folders in `directory`, by name. Hidden ones are still being made."""
    return sorted(path.parent for path in directory.glob(f"*/{RECORD}") if not path.parent.name.startswith("."))


def create(plan: Plan, record: RunRecord) -> Path:
    """Make a new run's folder. It appears only once it has its recipe, its machine and its record."""
    model = re.sub(r"[^\w.-]+", "-", Path(plan.model).name)[:40]
    name = f"{datetime.datetime.now():%Y%m%d-%H%M%S}-{model}-{uuid.uuid4().hex[:6]}"
    directory = output_folder(plan) / name
    with staged(directory) as scratch:
        scratch.mkdir()
        plan.recipe.save(scratch / RECIPE)
        plan.machine.save(scratch / MACHINE)
        record.write(scratch)
    return directory


def write_steps(path: Path, steps: Iterable[Step]) -> None:
    """Replace a log of steps."""
    write_text(path, "".join(map(_line, steps)))


def append_steps(path: Path, steps: Iterable[Step], *, durably: bool = False) -> None:
    """Add to a log of steps. With `durably`, wait until they are on the disk."""
    with writing(path), path.open("a", encoding="utf-8") as file:
        file.writelines(map(_line, steps))
        if durably:
            file.flush()
            os.fsync(file.fileno())


def read_steps(path: Path) -> list[Step]:
    """The steps so far. A last line that a kill cut short is left out."""
    steps: list[Step] = []
    with contextlib.suppress(OSError, ValueError, TypeError), path.open("rb") as file:
        for line in file:
            steps.append(Step(**json.loads(line)))
    return steps


def _line(step: Step) -> str:
    """A step as a line of JSON, without its empty fields."""
    return json.dumps({name: value for name, value in vars(step).items() if value not in ({}, [])}) + "\n"
