"""From prompt tokens to answer tokens, in batches that fit in memory.

A batch goes through the fast step's `decode` where the model allows it, and otherwise through transformers' `generate`
under autocast.
"""

from __future__ import annotations

import contextlib
import functools
import traceback
from collections.abc import Callable, Hashable, Sequence
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from nbtoolkit import hardware
from nbtoolkit.common.errors import ToolkitError
from nbtoolkit.common.units import parse_bytes
from nbtoolkit.data import Row, RowInputs
from nbtoolkit.events import Listener, Note, Progress
from nbtoolkit.model.handle import Model
from nbtoolkit.planning.memory import MOST_GENERATED_ROWS, generated_row_bytes
from nbtoolkit.pretrained import hub
from nbtoolkit.pretrained.modules import autocast, causal_model, swapped
from nbtoolkit.step.decoding import Sampler, decode, padded_on_the_left, prompt_row
from nbtoolkit.step.layers import switches_frequencies_after
from nbtoolkit.step.options import rope_limit
from nbtoolkit.step.stepper import Stepper


class Guide(Protocol):
    """Narrows down the tokens that answers may go on with."""

    def begin(self, index: int) -> None:
        """Start the answer to the prompt with this index afresh."""

    def pick(self, logits: Tensor, indices: Sequence[int], sample: Callable[[Tensor], Tensor]) -> Tensor:
        """Choose these answers' next tokens by `sample`, from the (answers, vocabulary) logits of those allowed."""


def answer_tokens(
    model: Model,
    stepper: Stepper,
    prompts: Sequence[list[int]],
    limits: Sequence[int],
    sampler: Sampler,
    progress: Listener,
    *,
    watch: Callable[[list[int]], None] = lambda answer: None,
    with_end: bool = False,
    guide: Guide | None = None,
    inputs: Sequence[RowInputs | None] = (),
) -> list[list[int]]:
    """Generate the tokens of each answer, at most its limit, in batches of similar length that fit in memory.

    An answer keeps its end token only if `with_end`. `watch` sees an answer each time that it grows.
    `inputs` has the images of each prompt.
    """
    config = causal_model(stepper.module).config
    limits = _limits_within_context(prompts, limits, hub.context_length(config))
    # Some rotary embeddings change their frequencies at a certain length. All rows of a batch must reach that
    # length at the same decoding step.
    rope_switches = [
        switches_frequencies_after(len(prompt), limit, rope_limit(config.get_text_config()))
        for prompt, limit in zip(prompts, limits, strict=True)
    ]
    answers = _GrowingAnswers(limits, stop_tokens(model), sampler, progress, watch, with_end, guide)

    def run(batch: list[int], finished: int) -> None:
        answers.begin_batch(batch, finished=finished)
        is_fast = bool(stepper.options.attention) and rope_switches[batch[0]] is None
        rows = [prompt_row(prompts[index], inputs[index] if inputs else None) for index in batch]
        _generate_batch(stepper, rows, answers, is_fast=is_fast)

    lengths = [len(prompt) + limit for prompt, limit in zip(prompts, limits, strict=True)]
    in_batches(model, stepper, prompts, lengths, rope_switches, run, progress)
    return answers.tokens


def in_batches(
    model: Model,
    stepper: Stepper,
    prompts: Sequence[list[int]],
    cached_tokens: Sequence[int],
    groups: Sequence[Hashable],
    run: Callable[[list[int], int], None],
    progress: Listener,
) -> None:
    """Call `run` with the indices of prompts of similar length, and with how many are done. A batch is of one group.

    `cached_tokens` says how many keys and values each prompt needs. If memory runs out, the batches are halved.
    """
    waiting = sorted(range(len(prompts)), key=lambda index: -len(prompts[index]))
    most_rows = MOST_GENERATED_ROWS
    while waiting:
        batch = [index for index in waiting if groups[index] == groups[waiting[0]]][:most_rows]
        batch = batch[: _rows_that_fit(model, max(cached_tokens[index] for index in batch))]
        try:
            run(batch, len(prompts) - len(waiting))
        except Exception as error:
            if len(batch) == 1 or not hardware.is_out_of_memory(error):
                raise
            traceback.clear_frames(error.__traceback__)
            hardware.release_cached(model.plan.device)
            most_rows = len(batch) // 2
            stepper.micro_batch_tokens = max(1, stepper.micro_batch_tokens // 2)
            progress(Note(f"Out of memory with {len(batch)} prompts at once; going on with {most_rows}.", "warning"))
        else:
            done = set(batch)
            waiting = [index for index in waiting if index not in done]


def stop_tokens(model: Model) -> set[int]:
    """The ids that end an answer: those of the chat template, and those of the model's generation config."""
    configured = getattr(causal_model(model.module).generation_config, "eos_token_id", None)
    if isinstance(configured, int):
        configured = [configured]
    return {*model.chat_format.stop_ids, *(configured or ())}


class _GrowingAnswers:
    """The answers to all prompts while they are generated. A `row` is a position in the batch that is running."""

    def __init__(
        self,
        limits: Sequence[int],
        stop_ids: set[int],
        sampler: Sampler,
        progress: Listener,
        watch: Callable[[list[int]], None],
        with_end: bool,
        guide: Guide | None,
    ) -> None:
        self.tokens: list[list[int]] = [[] for _ in limits]
        self._limits = limits
        self._stop_ids = stop_ids
        self._sampler = sampler
        self._progress = progress
        self._watch = watch
        self._with_end = with_end
        self._guide = guide
        self._batch: list[int] = []
        self._finished = 0

    def begin_batch(self, indices: list[int], *, finished: int) -> None:
        """Turn to the prompts with these indices, when so many others are answered."""
        self._batch = indices
        self._finished = finished
        for index in indices:  # They may have been begun in a batch that ran out of memory.
            self.tokens[index].clear()
            if self._guide:
                self._guide.begin(index)

    def pick(self, logits: Tensor, rows: Sequence[int]) -> Tensor:
        """Choose the next token of these rows from their (rows, vocabulary) logits."""
        indices = [self._batch[row] for row in rows]
        sample = functools.partial(self._sampler, places=[(index, len(self.tokens[index])) for index in indices])
        return self._guide.pick(logits, indices, sample) if self._guide else sample(logits)

    def take(self, row: int, token: int) -> bool:
        """Add a token to a row's answer, and say whether that answer goes on."""
        index = self._batch[row]
        answer = self.tokens[index]
        is_end = token in self._stop_ids
        if self._with_end or not is_end:
            answer.append(token)
            self._watch(answer)
        goes_on = not is_end and len(answer) < self._limits[index]
        if not goes_on and len(self.tokens) > 1:
            self._finished += 1
            self._progress(Progress("Generating", self._finished, len(self.tokens)))
        return goes_on


def _generate_batch(stepper: Stepper, prompts: list[Row], answers: _GrowingAnswers, *, is_fast: bool) -> None:
    if is_fast:
        with stepper.installed(), stepper.fixed_adapters():
            decode(stepper, prompts, answers.pick, answers.take)
    else:
        with stepper.with_stock_attention(), stepper.fixed_adapters():
            _generate_with_transformers(stepper, prompts, answers)


def _generate_with_transformers(stepper: Stepper, prompts: list[Row], answers: _GrowingAnswers) -> None:
    """Run transformers' `generate` under autocast, on prompts that are padded on the left.

    `answers` picks each token and ends each row, as it does for `decode`, so that both give the same answers.
    """
    from transformers import GenerationConfig, LogitsProcessor

    padded, is_real = padded_on_the_left(prompts)
    input_ids = torch.tensor(padded, device=stepper.device)
    seeing: contextlib.AbstractContextManager[None] = contextlib.nullcontext()
    places = np.arange(padded.size).reshape(padded.shape)
    if with_images := [(row.inputs, places[n, is_real[n]]) for n, row in enumerate(prompts) if row.inputs]:
        images = stepper.images(with_images, (is_real.cumsum(1) - 1).clip(min=0), is_real)
        input_ids = images.text_ids(input_ids)
        seeing = images.in_generate(stepper.backbone)
    is_done = [False] * len(prompts)

    class OnlyPickedTokens(LogitsProcessor):
        def __call__(self, tokens: Tensor, logits: Tensor) -> Tensor:
            picked = answers.pick(logits, range(len(prompts)))
            return torch.full_like(logits, -torch.inf).scatter_(1, picked[:, None], 0)

    def take_last_tokens(tokens: Tensor, logits: Tensor, **_: object) -> Tensor:
        for row, token in enumerate(tokens[:, -1].tolist()):
            if not is_done[row]:
                is_done[row] = not answers.take(row, token)
        return torch.tensor(is_done, device=tokens.device)

    module = causal_model(stepper.module)
    context = hub.context_length(module.config) or 2**31
    with swapped(module, "generation_config", GenerationConfig()), autocast(stepper.device, stepper.dtype), seeing:
        module.generate(
            input_ids=input_ids,
            attention_mask=torch.tensor(is_real, dtype=torch.long, device=stepper.device),
            max_new_tokens=context - padded.shape[1],
            use_cache=True,
            logits_processor=[OnlyPickedTokens()],
            stopping_criteria=[take_last_tokens],
        )


def _limits_within_context(prompts: Sequence[list[int]], limits: Sequence[int], context: int | None) -> list[int]:
    """Lower each answer's limit to what the model's context leaves. A prompt that leaves nothing is an error."""
    if not context:
        return list(limits)
    longest = max(map(len, prompts), default=0)
    if longest >= context:
        raise ToolkitError(
            f"A prompt has {longest:,} tokens, and the model takes {context:,} with the answer. Shorten it."
        )
    return [min(limit, context - len(prompt)) for prompt, limit in zip(prompts, limits, strict=True)]


def _rows_that_fit(model: Model, tokens: int) -> int:
    """How many rows of so many tokens take half of the free memory, with their cached keys and values and logits."""
    plan = model.plan
    size = 4 if plan.compute_dtype == "fp32" or plan.blueprint.options.widen else 2
    row_bytes = generated_row_bytes(plan.blueprint.anatomy, tokens, size)
    reading = hardware.read_memory(plan.device)
    allowed = min(reading.capacity - reading.other, parse_bytes(plan.memory_limit or reading.capacity))
    free = allowed - hardware.bytes_in_use(plan.device)
    return max(1, free // 2 // row_bytes)
