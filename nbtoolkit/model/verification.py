"""Checking the fast step against the stock one on the user's own model and device, and remembering the outcome.

step/verifying.py makes the comparisons. This file decides when they are needed, and keeps their results on disk.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import hashlib
import json
from pathlib import Path
from typing import TYPE_CHECKING, Protocol

import torch

from nbtoolkit import hardware, step
from nbtoolkit.common.files import WriteError, remove, write_text
from nbtoolkit.common.messages import message_of
from nbtoolkit.data import ChatFormat
from nbtoolkit.events import Listener, Note, Progress
from nbtoolkit.hardware.trials import cache_file
from nbtoolkit.planning import Plan
from nbtoolkit.pretrained import hub
from nbtoolkit.pretrained.families import family_in
from nbtoolkit.step import verifying
from nbtoolkit.step.options import StepOptions
from nbtoolkit.step.stepper import Stepper

if TYPE_CHECKING:
    from transformers import PretrainedConfig, PreTrainedModel, PreTrainedTokenizerBase

_SAMPLE_TEXT = (
    "Please read the note below and reply. My new card was sent on the third of May, but it has not arrived, and I "
    "would like to know where it is. The river runs past the old mill and under a stone bridge before it reaches the "
    "sea. Two and two make four."
)
# The stock step keeps about this many times as much of a token as the fast one, for which the memory is planned.
_STOCK_ACTIVATIONS = 3
_TASK = "Checking the fast step"

# What this process has written to each cache file, which serves when the cache folder is read-only.
_verdicts: dict[Path, StepOptions] = {}


class CheckedModel(Protocol):
    """What the checks need of a `Model`. That class is built on this file, since it computes with `sound_options`."""

    plan: Plan
    config: PretrainedConfig
    tokenizer: PreTrainedTokenizerBase
    digest: str
    quantization: str

    @property
    def module(self) -> PreTrainedModel: ...

    @property
    def chat_format(self) -> ChatFormat: ...

    def computing(self, *, training: bool = False) -> contextlib.AbstractContextManager[Stepper]: ...


def verify(model: CheckedModel, progress: Listener) -> str:
    """Check the planned fast step on a model with an adapter, and give "passed", "fell back" or "skipped".

    Only a pass is never checked again.
    """
    plan = model.plan
    file = _cache_file(model)
    planned = plan.blueprint.options
    has_fast_parts = planned.attention or planned.head or planned.fused_lora or planned.fused_layers
    if not (plan.verify and has_fast_parts):
        return "skipped"
    if _remembered(file) == planned:
        return "passed"

    progress(Progress(_TASK, 0, 1))
    try:
        with model.computing(training=True) as stepper:
            _prepare_for_check(stepper, plan)
            verdict = verifying.verify(stepper, model.chat_format.encode_text(_SAMPLE_TEXT), rounding(model))
    except Exception as error:
        if not (isinstance(error, verifying.StockStepFailed) or hardware.is_out_of_memory(error)):
            raise
        cause = "memory ran out" if hardware.is_out_of_memory(error) else message_of(error)
        progress(Note("The fast step was not checked against the stock one, because " + cause + ".", "warning"))
        return "skipped"
    finally:
        progress(Progress(_TASK, 1, 1))

    _remember(file, verdict.options)
    if not verdict.faults:
        return "passed"
    warning = (
        f"On {plan.machine.device(plan.device).name} in {plan.dtype}, parts of the fast step disagree with the "
        f"stock step. Training goes on, more slowly, without {'; and without '.join(verdict.faults)}. "
        "For a bug report, attach the output of `nbtoolkit selftest --json`."
    )
    progress(Note(warning, "warning"))
    return "fell back"


def sound_options(model: CheckedModel) -> StepOptions:
    """The planned step without the parts that failed their check, which generating and evaluating must avoid too."""
    return _remembered(_cache_file(model)) or model.plan.blueprint.options


def forget(model: CheckedModel) -> None:
    """Drop the outcome for this model, so that the next `verify` checks again."""
    file = _cache_file(model)
    _verdicts.pop(file, None)
    remove(file)


def has_plain_head(model: CheckedModel) -> bool:
    """Whether the fast step's head gives the model's own logits. It is tried unless the family's record vouches."""
    if family_in(model.module.config).blockwise_head:
        return True
    with model.computing() as stepper:
        return verifying.is_head_plain(stepper, _a_few_tokens(model), rounding(model))


def is_causal(model: CheckedModel) -> bool:
    """Whether no token of a text sees those after it. Only a multimodal model of an unknown family is tried."""
    is_known_family = family_in(model.config).blockwise_head  # Only a family whose code was read has that.
    if not hub.is_multimodal(model.module.config) or is_known_family:
        return True
    with model.computing() as stepper:
        return verifying.is_causal(stepper, _a_few_tokens(model), rounding(model))


def rounding(model: CheckedModel) -> float:
    """The relative precision of the model's coarsest arithmetic."""
    plan = model.plan
    if plan.dtype == "bf16" or model.quantization == "int8":  # A stock int8 layer rounds its inputs to 8 bits too.
        return torch.finfo(torch.bfloat16).eps
    if plan.dtype == "fp16" or hardware.use_tf32(plan.machine, plan.device):
        return torch.finfo(torch.float16).eps
    return 2**-13  # In fp32 the order of long sums matters far more than the last bit.


def _prepare_for_check(stepper: Stepper, plan: Plan) -> None:
    """Set up the whole planned step, without dropout, and with checkpoints if the stock step would not fit."""
    stepper.module.eval()
    stepper.options = plan.blueprint.options
    stepper.borrows_generators = False  # The check must leave torch's random state alone.
    stepper.speed_ups = dataclasses.replace(stepper.speed_ups, layers_without_checkpoint=0)
    planned_tokens = min(plan.micro_batch_tokens, plan.blueprint.work.step_tokens)
    if planned_tokens < _STOCK_ACTIVATIONS * verifying.LONGEST_ROW:
        stepper.checkpointing = True


def _a_few_tokens(model: CheckedModel) -> list[int]:
    return list(model.tokenizer.encode(_SAMPLE_TEXT)[:4])


# The cache


def _remember(file: Path, options: StepOptions) -> None:
    _verdicts[file] = options
    with contextlib.suppress(WriteError):
        write_text(file, json.dumps(dataclasses.asdict(options)))


def _remembered(file: Path) -> StepOptions | None:
    with contextlib.suppress(OSError, ValueError, TypeError):
        return _verdicts.get(file) or StepOptions(**json.loads(file.read_bytes()))
    return None


def _cache_file(model: CheckedModel) -> Path:
    """The cache file for a model's outcome. Its name is a digest of all that the outcome depends on."""
    plan = model.plan
    subject = [
        model.digest,
        plan.dtype,
        model.quantization,
        plan.attention,
        plan.devices,
        plan.offload,
        plan.sharding,
        plan.has_quantized_experts,
        plan.blueprint.peft_targets,
        plan.lora_variant,
        bool(plan.new_tokens),
        repr(plan.blueprint.options),
        repr(dataclasses.replace(plan.blueprint.speed_ups, layers_without_checkpoint=0, worker_threads=1)),
        _step_source_digest(),
    ]
    return cache_file("verified", plan.machine, plan.machine.device(plan.device), subject)


@functools.cache
def _step_source_digest() -> str:
    """A digest of the fast step's code, because in a checkout that changes while the version stays."""
    files = sorted(Path(step.__file__).parent.glob("*.py"))
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()
