"""`Recipe`: every setting of a fine-tune, declared once. Widgets, the command line and cluster jobs all produce one.

The checks of the fields come first, because the declarations name them.
"""

from __future__ import annotations

import contextlib
import dataclasses
import json
import os
import tomllib
from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass
from functools import partial
from pathlib import Path
from typing import Any, ClassVar, Literal, Self

import tomli_w

from nbtoolkit.common import markup
from nbtoolkit.common.errors import (
    Check,
    ToolkitError,
    count,
    flag,
    not_negative,
    not_one_of,
    number,
    one_of,
    or_blank,
    positive,
    refused,
    text,
)
from nbtoolkit.common.files import PathLike, user_path, write_text
from nbtoolkit.common.messages import in_code, message_of, setting
from nbtoolkit.common.names import ATTENTIONS, check_device, check_dtype, check_quantization
from nbtoolkit.common.units import parse_bytes

FORMAT = 1
TRACKERS = ("tensorboard", "mlflow", "wandb")
METHODS = ("sft", "dpo", "grpo")
"""Each is a file in methods/."""
SMALLEST_IMAGE_SIZE = 16
LORA_SHAPE = ("lora_rank", "lora_alpha", "lora_variant", "lora_targets", "new_tokens", "train_vision")

# What peft, trl and transformers call a setting, and what to write here.
_OTHER_LIBRARIES_NAMES = {
    "r": "Use lora_rank.",
    "lr": "Use learning_rate.",
    "target_modules": "Use lora_targets.",
    "num_train_epochs": "Use epochs.",
    "attn_implementation": "Use attention.",
    "device_map": "Use device.",
    **dict.fromkeys(("fsdp", "fsdp_config", "deepspeed"), "Use sharding."),
    "lr_scheduler_type": "Use schedule.",
    "reward_funcs": "Use rewards, or give functions to train(..., rewards=[...]).",
    **dict.fromkeys(("warmup_steps", "warmup_ratio"), "Use warmup."),
    **dict.fromkeys(("use_dora", "use_rslora"), "Use lora_variant."),
    **dict.fromkeys(("beta", "loss_type", "num_generations"), "Put it in method_options."),
    **dict.fromkeys(("bf16", "fp16"), "Use dtype."),
    **dict.fromkeys(("load_in_4bit", "load_in_8bit"), "Use quantization."),
    **dict.fromkeys(
        ("per_device_train_batch_size", "gradient_accumulation_steps"),
        "Use batch_size, the rows in an optimiser step; it is split to fit by itself.",
    ),
}

Auto = Literal["auto"]


def _size(name: str, value: Any) -> str | int | None:
    """Check an amount of memory, and keep it as it was written."""
    if value in (None, "auto"):
        return None
    if isinstance(value, float) and abs(value) < 2**63:
        value = int(value)
    try:
        size = parse_bytes(value)
    except ToolkitError as error:
        raise ToolkitError(name + f": {error}") from None
    if size < 1024:  # Whoever writes 6 means 6 GiB.
        raise refused(name, value, "at least 1KiB. A bare number counts bytes, so write a unit, as in '6GiB'")
    return value


def _names(name: str, value: object, accepted: str) -> tuple[str, ...]:
    """Check a list of names. Text is split at commas and spaces."""
    names = value.replace(",", " ").split() if isinstance(value, str) else value
    if not isinstance(names, list | tuple | set) or not all(isinstance(item, str) and item for item in names):
        raise refused(name, value, accepted)
    return tuple(sorted(names) if isinstance(names, set) else names)


def _targets(name: str, value: object) -> str | tuple[str, ...]:
    accepted = "'all-linear' or a list of layer names such as ['q_proj', 'v_proj']"
    names = _names(name, value, accepted)
    if not names:
        raise refused(name, value, accepted)
    return "all-linear" if names == ("all-linear",) else names


def _trackers(name: str, value: object) -> tuple[str, ...]:
    names = () if value in (None, "none") else _names(name, value, f"a list out of {', '.join(TRACKERS)}")
    return tuple(one_of(*TRACKERS)(name, item) for item in names)


class Options(dict[str, Any]):
    """A dict that leaves its Recipe hashable."""

    def __hash__(self) -> int:  # type: ignore[override]
        return hash(frozenset(self))


def _options(name: str, value: object) -> Options:
    """Check `method_options`: a dict, its JSON, or text such as "beta=0.2,loss_type=ipo". None values are dropped."""
    accepted = """a dict of plain values such as {"beta": 0.2}, or as text: beta=0.2,loss_type=ipo"""
    try:
        if value is None:
            return Options()
        if isinstance(value, str) and not value.lstrip().startswith("{"):
            pairs = [item.split("=", 1) for item in value.split(",") if item.strip()]
            value = {key.strip(): parse_value(entry.strip()) for key, entry in pairs}
        given = json.loads(value) if isinstance(value, str) else value
        if isinstance(given, Mapping):
            plain = json.loads(json.dumps(dict(given), allow_nan=False))
            return Options(sorted((key, item) for key, item in plain.items() if item is not None))
    except (ValueError, TypeError):
        pass
    raise refused(name, value, accepted)


def _texts(accepted: str) -> Check:
    """The check for one text or a list of them. Unlike names, a text is not split at spaces and commas."""

    def check(name: str, value: object) -> tuple[str, ...]:
        if value is None:
            return ()
        given = [value] if isinstance(value, str) else value
        if not isinstance(given, list | tuple) or not all(isinstance(item, str) and item.strip() for item in given):
            raise refused(name, value, accepted)
        return tuple(dict.fromkeys(given))

    return check


def _method(name: str, value: object) -> str:
    return one_of(*METHODS)(name, value)


def _adapter(name: str, value: object) -> str:
    accepted = "a Run, a run's folder, or the folder or Hub name of a peft LoRA adapter"
    return text(accepted)(name, getattr(value, "directory", value))


_auto_positive = or_blank("auto", number("a number above 0, or 'auto'", lambda value: value > 0))
_share = number("at least 0 and below 1", lambda value: 0 <= value < 1)
_auto_share = or_blank("auto", number("a share of at least 0 and below 1, or 'auto'", lambda value: 0 <= value < 1))
_warmup = number(
    "a share below 1, a whole number of steps, or 'auto'", lambda value: value >= 0 and (value < 1 or not value % 1)
)
_rewards = _texts(
    "a list out of 'exact_match', 'valid_json', 'pattern:REGEX' and 'module:function'. "
    "Functions themselves go to train(..., rewards=[...])"
)
_seed = number("a whole number from 0 to 4294967295", lambda value: 0 <= value < 2**32, whole=True)
_auto_flag = or_blank("auto", partial(flag, accepted="True, False or 'auto'"))
_auto_count = or_blank("auto", partial(count, otherwise=", or 'auto'"))
_auto_length = or_blank("auto", partial(count, least=2, otherwise=", or 'auto'"))
_side = number(
    f"a whole number of pixels from {SMALLEST_IMAGE_SIZE} to 4096, or 'auto'",
    lambda value: SMALLEST_IMAGE_SIZE <= value <= 4096,
    whole=True,
)
_optional_count = or_blank(None, partial(count, otherwise=", or None"))


def _field(default: Any, check: Check, help: str, *, label: str | None = None, fingerprint: str | None = None) -> Any:
    """Declare a field of the Recipe. Its check, its flag and its row in docs/reference.md follow from it.

    With a `label`, the control panel has a box for it. `fingerprint` says that another value makes another run:
    "always" is for the fields of run format 1, and a later field takes "unless default", so that older runs continue.
    "unless 0" is for a later field whose default was 0 before it became "auto".
    """
    metadata = {"check": check, "help": help, "label": label, "fingerprint": fingerprint}
    return dataclasses.field(default=default, metadata=metadata)


# A field that run format 1 did not have.
_later_field = partial(_field, fingerprint="unless default")


@dataclass(frozen=True, repr=False)
class Recipe:
    """The settings of one fine-tune. `plan` resolves each "auto"; any other value is obeyed or refused.

    docs/reference.md and `nbtoolkit train --help` describe every field. `device` and `dtype` also take torch's objects.

    >>> nbt.Recipe("HuggingFaceTB/SmolLM2-135M-Instruct", learning_rate="auto", epochs="auto")
    """

    model: str = _field(
        dataclasses.MISSING,
        text("a Hub name such as 'HuggingFaceTB/SmolLM2-135M-Instruct', or a folder"),
        "a Hub name, or a folder with a causal language model or a multimodal one",
    )
    _: KW_ONLY
    revision: str | None = _field(
        None, or_blank(None, text("a branch, tag or commit of the model, or None")), "its branch, tag or commit"
    )
    device: str = _field("auto", check_device, "cpu, cuda, cuda:N (AMD too), mps, xpu or xpu:N")
    dtype: str = _field("auto", check_dtype, "bf16, fp16 or fp32")
    quantization: str = _field(
        "auto", check_quantization, "none, nf4, fp4 or int8; auto is nf4 only to fit", fingerprint="always"
    )
    quantize_experts: bool = _field(True, flag, "with nf4 or fp4, store a mixture's experts in 4 bits too")
    attention: str = _field("auto", one_of("auto", *ATTENTIONS), "sdpa, eager or flash_attention_2")
    gradient_checkpointing: bool | Auto = _field("auto", _auto_flag, "compute each layer twice, to save memory")
    micro_batch_tokens: int | Auto = _field("auto", _auto_count, "the most tokens in a pass; a longer row goes alone")
    offload: bool | Auto = _field("auto", _auto_flag, "keep frozen layers in RAM until their turn")
    sharding: bool | Auto = _field("auto", _auto_flag, "under launch, each process holds a share of the frozen layers")
    max_length: int | Auto = _field(
        "auto", _auto_length, "where rows are cut; auto covers the data", label="Max length"
    )
    image_size: int | Auto = _field(
        "auto", or_blank("auto", _side), "the longest side of an image in pixels; auto follows the data"
    )
    memory_limit: str | int | None = _field(None, _size, "such as 6GiB, for each device; a bare number counts bytes")
    batch_size: int = _field(8, count, "rows in a step, over all devices", label="Batch size", fingerprint="always")
    epochs: float | Auto = _field(1, _auto_positive, "passes over the data; auto goes by its size", label="Epochs")
    max_steps: int | None = _field(None, _optional_count, "optimiser steps; it outranks epochs")
    learning_rate: float | Auto = _field(
        2e-4, _auto_positive, "at its peak; auto goes by the model's width", label="Learning rate", fingerprint="always"
    )
    warmup: float | Auto = _field(
        "auto",
        or_blank("auto", _warmup),
        "the rate rises for so many steps, or below 1 for this share of them; auto is 0 unless the rate is auto too",
        fingerprint="unless 0",
    )
    schedule: str = _later_field("linear", one_of("linear", "cosine", "constant"), "linear, cosine or constant")
    weight_decay: float = _later_field(0, not_negative, "AdamW's, on the adapter's two matrices")
    max_grad_norm: float = _later_field(1, not_negative, "where the gradient's norm is clipped; 0 does not clip")
    replay: float | Auto = _later_field(
        0, _auto_share, "the share of rows that are general prompts with the model's own answers, against forgetting"
    )
    lora_rank: int = _field(16, count, "the adapter's width", label="LoRA rank", fingerprint="always")
    lora_alpha: float = _field(32, positive, "its scale times its rank", label="LoRA alpha", fingerprint="always")
    lora_dropout: float = _field(0, _share, "the share of its inputs dropped in training", fingerprint="always")
    lora_targets: str | tuple[str, ...] = _field(
        "all-linear",
        _targets,
        "or layer names. In a mixture of experts, all-linear is attention alone; the name experts adds those",
    )
    lora_variant: str = _later_field("lora", one_of("lora", "rslora", "dora"), "lora, rslora or dora")
    train_vision: bool = _later_field(False, flag, "for rows with images: the vision tower gets adapters too")
    new_tokens: tuple[str, ...] = _later_field(
        (), _texts("a list of tokens such as ['<tool>']"), "tokens to add; only their embeddings are trained"
    )
    chat_template: str | None = _field(
        None, or_blank(None, text("a Jinja template or its file")), "a Jinja template or its file, for the model's own"
    )
    start_from: str | None = _field(
        None, or_blank(None, _adapter), "a run, or any peft LoRA adapter (a folder or a Hub name), to go on from"
    )
    method: str = _later_field("sft", _method, "sft, dpo (preference pairs) or grpo (rewards)")
    method_options: dict[str, Any] = _later_field(
        Options(), _options, "fields of trl's DPOConfig or GRPOConfig; as a flag, JSON or beta=0.2,loss_type=ipo"
    )
    rewards: tuple[str, ...] = _field(
        (), _rewards, "for grpo: exact_match, valid_json, pattern:REGEX or module:function"
    )
    seed: int = _field(0, _seed, "for the first adapter, the order of the rows and dropout", fingerprint="always")
    shuffle: bool = _field(True, flag, "a new order of the rows in each epoch", fingerprint="always")
    output_dir: str = _field("runs", text("a folder"), "the folder that holds the runs")
    save_steps: int | None = _field(None, _optional_count, "steps between checkpoints; without it they come by time")
    eval_steps: int | None = _field(None, _optional_count, "steps between evaluations; needs eval_data")
    early_stopping: int | None = _field(None, _optional_count, "stop after so many evaluations without a new best")
    report_to: tuple[str, ...] = _field((), _trackers, "tensorboard, mlflow or wandb")
    fast: bool = _field(True, flag, "the fast step; False takes the stock one")
    verify: bool = _field(True, flag, "compare the fast step with the stock one before training")
    trust_remote_code: bool = _field(False, flag, "run the Python code that comes with the model")

    # For a control panel's value: its link, and the fields as it showed them. See widgets/panel_links.py.
    picked_in: ClassVar[tuple[str, dict[str, Any]] | None] = None

    def __new__(cls, /, *args: object, **fields: object) -> Self:
        for name in fields:
            if name in _OTHER_LIBRARIES_NAMES:
                raise ToolkitError(
                    f"Unknown Recipe field {name!r}. {_OTHER_LIBRARIES_NAMES[name]} Choose from: {', '.join(FIELDS)}."
                )
            if name not in FIELDS:
                raise not_one_of("Recipe field", name, FIELDS)
        return super().__new__(cls)

    def __post_init__(self) -> None:
        for name, field in FIELDS.items():
            checked = field.metadata["check"](_NAMES_IN_ERRORS[name], getattr(self, name))
            object.__setattr__(self, name, checked)

    def replace(self, **fields: Any) -> Recipe:
        """A copy with these fields changed."""
        copy = dataclasses.replace(self, **fields)
        if self.picked_in:
            object.__setattr__(copy, "picked_in", self.picked_in)
        return copy

    def save(self, path: PathLike) -> Path:
        """Write the recipe as TOML."""
        # Defaults are written too, so that a saved recipe means the same after a default changes.
        fields = {name: value for name, value in dataclasses.asdict(self).items() if value is not None}
        for name in ("sharding", "image_size", "train_vision"):
            if fields[name] == FIELDS[name].default:  # Left out, so that releases without it still read the file.
                del fields[name]
        return write_text(path, tomli_w.dumps({"format": FORMAT, **fields}))

    @classmethod
    def load(cls, path: PathLike) -> Recipe:
        """Read a recipe that `save` wrote, or that was written by hand."""
        try:
            fields = tomllib.loads(user_path(path, "a saved recipe").read_text(encoding="utf-8-sig"))
        except (OSError, ValueError) as error:
            raise ToolkitError(f"Cannot read the recipe {path}: {error}. A recipe is a TOML file in UTF-8.") from error
        version = fields.pop("format", FORMAT)
        if version != FORMAT:
            raise ToolkitError(f"{path} has recipe format {version!r}; this release reads {FORMAT}. Upgrade it.")
        if "model" not in fields:
            raise ToolkitError(f'{path} names no model. Add a line such as: model = "organisation/name"')
        try:
            return cls(**fields)
        except ToolkitError as error:
            raise ToolkitError(f"{path}: " + message_of(error)) from None

    def __repr__(self) -> str:
        changed = [
            f", {field.name}={getattr(self, field.name)!r}"
            for field in dataclasses.fields(self)[1:]
            if getattr(self, field.name) != field.default
        ]
        return f"Recipe({self.model!r}{''.join(changed)})"

    def _repr_html_(self) -> str:
        return markup.code(repr(self))


FIELDS = {field.name: field for field in dataclasses.fields(Recipe)}
_NAMES_IN_ERRORS = {name: in_code("Recipe field ") + setting(name) for name in FIELDS}
LABELS = {name: field.metadata["label"] for name, field in FIELDS.items() if field.metadata["label"]}
# The fields with which one model learns something else from the same data. The others change speed or memory.
RESULT_FIELDS = tuple(
    name
    for name, field in FIELDS.items()
    if field.metadata["fingerprint"]
    or name in ("max_length", "image_size", "epochs", "max_steps", "lora_targets", "early_stopping")
)
# What a model card and a report say of a run.
SHOWN = ("quantization", "dtype", *(name for name in LABELS if name != "epochs"), "seed")


def fingerprinted(recipe: Recipe) -> dict[str, Any]:
    """The values that enter a run's fingerprint. Numbers become floats, so that 32 and 32.0 are one value."""
    values = {}
    for name, field in FIELDS.items():
        rule, value = field.metadata["fingerprint"], getattr(recipe, name)
        if rule == "always" or (rule and value != unrecorded_value(name)):
            if type(value) is int:
                value = float(value)
            elif type(value) is tuple:
                value = list(value)
            values[name] = value
    return values


def unrecorded_value(name: str) -> object:
    """The value of a field in a run whose record does not name it."""
    field = FIELDS[name]
    return 0 if field.metadata["fingerprint"] == "unless 0" else field.default


def as_recipe(recipe: object) -> Recipe:
    """A Recipe as it is, or the one for a model's name or in a .toml file."""
    if isinstance(recipe, str | os.PathLike):
        return Recipe.load(recipe) if os.fspath(recipe).endswith(".toml") else Recipe(os.fspath(recipe))
    if not isinstance(recipe, Recipe):
        raise ToolkitError(
            f"Expected a Recipe (such as panel.value) or a model's name, but got a {type(recipe).__name__}."
        )
    return recipe


def parse_value(entry: str) -> object:
    """Read typed text as a number, True or False, or else leave it. The Recipe then checks it as it would in Python."""
    for kind in (int, float):
        with contextlib.suppress(ValueError):
            return kind(entry)
    return {"true": True, "false": False}.get(entry.lower(), entry)
