"""Comparing the fast step with the stock one on a real model and device, and finding the parts that agree."""

from __future__ import annotations

import contextlib
import functools
import inspect
import itertools
import re
import traceback
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor, nn

from nbtoolkit import hardware
from nbtoolkit.data import Row
from nbtoolkit.pretrained.modules import autocast, causal_model, swapped, trained_weights
from nbtoolkit.step.attention import reference_attention
from nbtoolkit.step.head import Head
from nbtoolkit.step.options import StepOptions
from nbtoolkit.step.stepper import Stepper

if TYPE_CHECKING:
    from peft import PeftModel

# The check's rows share a prefix. Two of them attend side by side, one padded. The last tokens of each are scored.
_ROW_LENGTHS = (30, 27, 13)
_PREFIX_TOKENS = 8
_SCORED_TOKENS = 5
LONGEST_ROW = max(_ROW_LENGTHS)
# A difference passes at once within so many units of the dtype's rounding. Gradients gather it over every layer.
_LOG_PROB_ROUNDINGS = 4
_GRADIENT_ROUNDINGS = 16
# Beyond that, it passes within this multiple of what rounding does to the stock step itself on this model.
_NOISE_MULTIPLE = 4
# Keeps fp16 gradients clear of underflow.
_LOSS_SCALE = 16.0
# A softcap shows on logits of this size, and a sliding window of this size shows on the check's rows.
_LARGE_LOGIT = 100
_NARROW_WINDOW = 12

# The fields of StepOptions that are checked, in order, with their names in a message.
# Attention is first: if the model's own kernel is faulty, no other part can be judged until ours replaces it.
_PARTS = {
    "attention": "packed attention",
    "head": "the output head on answer tokens",
    "shared_prefix": "the shared prefix",
    "fused_lora": "the fused LoRA layers",
    "fused_layers": "the fused norms, rotary embedding and MLP",
    "torch_norm": "torch's fused norm",
    "liger": "Liger's kernels",
    "fla": "flash-linear-attention's kernel",
}
_PREREQUISITES = {
    "shared_prefix": "attention",
    "fla": "attention",
    "torch_norm": "fused_layers",
    "liger": "fused_layers",
}
# What may stand in for a faulty kernel, best first. "matmul" stands in for itself by leaving out SDPA for short rows.
_FALLBACKS = {
    "trl": ["blocks"],  # The output head: trl's fused kernel, and our blockwise one.
    "sdpa": ["matmul"],
    "matmul": ["matmul"],
    "varlen": ["matmul"],
    "flash": ["sdpa", "matmul"],
    "efficient": ["sdpa", "matmul"],
}

_StepResult = dict[str, Tensor]
"""A step's "log_probs", and the gradient of each trained weight under the weight's name."""
_FindFault = Callable[[StepOptions], str | None]
"""Says what is wrong with the step that has these options, if anything."""


class StockStepFailed(Exception):
    """The stock step itself does not run, so there is nothing to compare with."""


@dataclass(frozen=True)
class StepVerdict:
    """The outcome of `verify`."""

    options: StepOptions
    """The parts that agree with the stock step."""
    faults: tuple[str, ...]
    """For each part that does not, what was wrong."""


def verify(stepper: Stepper, tokens: Sequence[int], rounding: float) -> StepVerdict:
    """Run both steps on a few short rows made of `tokens`, and leave the model as it was.

    `rounding` is the relative precision of the model's arithmetic. Running out of memory is raised, as no part's fault.
    """
    planned = stepper.options
    rows = _rows_from(tokens)
    with _non_zero_adapter(stepper.module):
        comparisons = [_StockComparison(stepper, rows, rounding)]
        if planned.attention and _wide_window_holders(stepper.backbone):  # A layer's window may change its kernel.
            comparisons.append(_StockComparison(stepper, rows, rounding, narrows_windows=True))

        def find_fault(options: StepOptions) -> str | None:
            for comparison in comparisons:
                if fault := comparison.fault(options):
                    return fault
            return None

        if not find_fault(planned):
            return StepVerdict(planned, ())
        return _sound_parts(planned, find_fault)


def is_head_plain(stepper: Stepper, tokens: Sequence[int], rounding: float) -> bool:
    """Whether `Head` on the language model's states gives the model's logits. They are enlarged, for a cap to show."""
    model = causal_model(stepper.module)
    layer = model.get_output_embeddings()
    if type(layer) is not nn.Linear:
        return False
    ids = torch.tensor([tokens], device=stepper.device)
    inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids), "use_cache": False}
    head = Head.of(model)
    try:
        with autocast(stepper.device, stepper.dtype):
            hidden = stepper.backbone(**inputs).last_hidden_state.to(head.weight)
            largest_logit = float((hidden @ head.weight.T).abs().max() * head.scale)
            gain = _LARGE_LOGIT / largest_logit
            with layer.register_forward_pre_hook(lambda layer, arguments: (arguments[0] * gain,)):
                expected = model(**inputs).logits.float()
            actual = head.finish(hidden * gain @ head.weight.T).to(expected.device)
            error = (actual - expected).norm()
    except (AttributeError, TypeError, ValueError, RuntimeError, ZeroDivisionError):  # It is built in another way.
        return False
    return bool(error <= _LOG_PROB_ROUNDINGS * rounding * expected.norm())


def is_causal(stepper: Stepper, tokens: Sequence[int], rounding: float) -> bool:
    """Whether changing the last of `tokens` leaves the predictions before it alone."""
    with_other_end = [*tokens[:-1], tokens[0]]
    ids = torch.tensor([tokens, with_other_end], device=stepper.device)
    with autocast(stepper.device, stepper.dtype):
        logits = stepper.module(input_ids=ids, attention_mask=torch.ones_like(ids), use_cache=False).logits
    original, changed = logits[:, :-1].float()
    differs = (original - changed).norm() > _LOG_PROB_ROUNDINGS * rounding * original.norm()
    return not differs


def _sound_parts(planned: StepOptions, find_fault: _FindFault) -> StepVerdict:
    """Starting from the stock step, add each planned part unless it brings a fault. This finds several faults too."""
    # These four only adjust other parts to the machine, and are no parts to check.
    sound = StepOptions(
        widen=planned.widen,
        align=planned.align,
        sdpa_up_to=planned.sdpa_up_to,
        varlen_windows=planned.varlen_windows,
    )
    faults = []
    for part, words in _PARTS.items():
        lacks_prerequisite = part in _PREREQUISITES and not getattr(sound, _PREREQUISITES[part])
        if not getattr(planned, part) or lacks_prerequisite:
            continue
        candidate = replace(sound, **{part: getattr(planned, part)})
        fault = find_fault(candidate)
        if not fault:
            sound = candidate
        elif fallback := _with_sound_fallback(candidate, part, find_fault):
            sound = fallback
            faults.append(f"the kernel of {words}, for which plain torch stands in ({fault})")
        else:
            faults.append(f"{words} ({fault})")
    return StepVerdict(sound, tuple(faults))


def _with_sound_fallback(faulty: StepOptions, part: str, find_fault: _FindFault) -> StepOptions | None:
    """These options with the best other kernel for `part` that has no fault, if there is one."""
    for kernel in _FALLBACKS.get(getattr(faulty, part), ()):
        candidate = replace(faulty, **{part: kernel, "sdpa_up_to": 0})  # type: ignore[arg-type]
        if candidate != faulty and not find_fault(candidate):
            return candidate
    return None


class _StockComparison:
    """Runs the stock step once, and compares fast steps with it.

    With `narrows_windows`, both sides run with sliding windows that these short rows reach beyond.
    """

    def __init__(self, stepper: Stepper, rows: list[Row], rounding: float, *, narrows_windows: bool = False) -> None:
        self._stepper = stepper
        self._rows = rows
        self._rounding = rounding
        self._window_holders = _wide_window_holders(stepper.backbone) if narrows_windows else []
        self._stock = self._stock_step()

    def fault(self, options: StepOptions) -> str | None:
        """What is wrong with the step that has these options, if anything."""
        variants = [options]
        if options.sdpa_up_to:  # On a CPU, rows as short as these take another attention kernel than long ones do.
            variants.append(replace(options, sdpa_up_to=0))
        for variant in variants:
            try:
                differences = self._differences(self._fast_step(variant))
            except Exception as error:
                if hardware.is_out_of_memory(error):
                    raise
                traceback.clear_frames(error.__traceback__)
                first_line = f"{type(error).__name__}: {error}".strip().splitlines()[0]
                return first_line[:200].rstrip(".")
            for kind, difference in differences.items():
                if not self._is_rounding(kind, difference):
                    return f"{'the loss' if kind == 'log_probs' else 'a gradient'} is off by {difference:.1%}"
        return None

    def _is_rounding(self, kind: str, difference: float) -> bool:
        """Whether rounding can explain a difference. It cannot explain NaN."""
        roundings = _LOG_PROB_ROUNDINGS if kind == "log_probs" else _GRADIENT_ROUNDINGS
        return difference <= roundings * self._rounding or difference <= _NOISE_MULTIPLE * self._noise[kind]

    @functools.cached_property
    def _noise(self) -> dict[str, float]:
        """How far the stock step moves when its embeddings move by one unit of rounding."""
        generator = torch.Generator().manual_seed(0)

        def disturb(module: nn.Module, inputs: object, output: Tensor) -> Tensor:
            factors = 1 + self._rounding * torch.randn(output.shape, generator=generator)
            return (output * factors.to(output.device)).to(output.dtype)

        with self._stepper.module.get_input_embeddings().register_forward_hook(disturb):
            return self._differences(self._stock_step())

    def _differences(self, result: _StepResult) -> dict[str, float]:
        """The relative difference from the stock step for each kind of matrix, such as all layers' `q_proj.lora_A`.

        Over all matrices at once, a fault in those with small gradients would not show.
        """
        norms_by_kind = defaultdict(list)
        for name, expected in self._stock.items():
            kind = re.sub(r"\d+", "", name)
            error = (result.get(name, 0) - expected).norm()
            norms_by_kind[kind].append(torch.stack([error, expected.norm()]).cpu())
        differences = {}
        for kind, norms in norms_by_kind.items():
            total_error, total_size = torch.stack(norms).norm(dim=0).tolist()
            differences[kind] = total_error / max(total_size, 1e-30)
        return differences

    def _fast_step(self, options: StepOptions) -> _StepResult:
        # There is room for all rows in one micro-batch, whether they are packed or padded.
        stepper = replace(self._stepper, options=options, micro_batch_tokens=sum(_ROW_LENGTHS) + LONGEST_ROW)
        with stepper.installed(), self._narrowed_windows():
            (batch,) = stepper.split(self._rows)
            per_row = stepper.log_probs(batch).view(-1, _SCORED_TOKENS)
            return self._backpropagated([per_row[np.argsort(batch.rows)].flatten()])

    def _stock_step(self) -> _StepResult:
        """Run the model's own forward on one row at a time, so that no padding or packing of ours is part of it.

        Where the fast step has an attention of its own, this side avoids the fused kernels. Otherwise a faulty
        one would be on both sides, and agree with itself.
        """
        stepper = replace(self._stepper, options=StepOptions())
        parameters = inspect.signature(causal_model(stepper.module).forward).parameters
        few_logits = {"logits_to_keep": _SCORED_TOKENS} if "logits_to_keep" in parameters else {}

        def log_probs(row: Row) -> Tensor:
            ids = torch.tensor(row.input_ids, device=stepper.device)
            with autocast(stepper.device, stepper.dtype):
                output = stepper.module(ids[None, :-1], use_cache=False, **few_logits)
            logits = output.logits[0, -_SCORED_TOKENS:].to(stepper.device, torch.float32)
            return logits.log_softmax(-1).gather(1, ids[-_SCORED_TOKENS:, None])[:, 0]

        try:
            with contextlib.ExitStack() as stack:
                stack.enter_context(stepper.installed())
                stack.enter_context(self._narrowed_windows())
                if self._stepper.options.attention:
                    stack.enter_context(reference_attention(stepper.backbone))
                result = self._backpropagated(map(log_probs, self._rows))
        except Exception as error:
            raise StockStepFailed(f"the stock step failed ({type(error).__name__}: {error})") from error
        if not nn.utils.get_total_norm(result.values()).isfinite():
            raise StockStepFailed("the stock step's result is not finite")
        return result

    def _backpropagated(self, passes: Iterable[Tensor]) -> _StepResult:
        """Take the gradient of each forward pass's log-probabilities in turn, and leave none on the model."""
        weights = trained_weights(self._stepper.module)
        all_log_probs = []
        try:
            for log_probs in passes:
                (log_probs.sum() * _LOSS_SCALE).backward()
                all_log_probs.append(log_probs.detach())
            gradients = {name: weight.grad for name, weight in weights.items() if weight.grad is not None}
            return {"log_probs": torch.cat(all_log_probs), **gradients}
        finally:
            self._stepper.module.zero_grad()

    @contextlib.contextmanager
    def _narrowed_windows(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for holder in self._window_holders:
                stack.enter_context(swapped(holder, "sliding_window", _NARROW_WINDOW))
            yield


def _wide_window_holders(backbone: nn.Module) -> list[object]:
    """The modules and configs that hold a sliding window too wide to show on the check's rows."""
    modules = list(backbone.modules())
    configs = {id(module.config): module.config for module in modules if hasattr(module, "config")}
    holders: list[object] = []
    for holder in (*modules, *configs.values()):
        window = vars(holder).get("sliding_window")
        if isinstance(window, int) and window > _NARROW_WINDOW:
            holders.append(holder)
    return holders


def _rows_from(tokens: Sequence[int]) -> list[Row]:
    """The check's rows, filled with `tokens` over and over."""
    supply = itertools.cycle(tokens)
    prefix = list(itertools.islice(supply, _PREFIX_TOKENS))
    rows = []
    for length in _ROW_LENGTHS:
        ids = np.array([*prefix, *itertools.islice(supply, length + 1 - _PREFIX_TOKENS)])
        rows.append(Row(ids, np.arange(len(ids)) >= len(ids) - _SCORED_TOKENS))
    return rows


@contextlib.contextmanager
def _non_zero_adapter(module: PeftModel) -> Iterator[None]:
    """Fill a fresh adapter's B matrices for the block. As zeros they would hide its effect and half its gradients."""
    config = module.peft_config[module.active_adapter]
    generator = torch.Generator().manual_seed(0)
    # The adapter then adds about a tenth to a layer's output.
    spread = 0.1 * (1 if config.use_rslora else config.r**0.5) / config.lora_alpha
    zeros = [weight.data for weight in trained_weights(module).values() if not weight.any()]
    try:
        for weight in zeros:
            weight.copy_(spread * torch.randn(weight.shape, generator=generator))
        yield
    finally:
        for weight in zeros:
            weight.zero_()
