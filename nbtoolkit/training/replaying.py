"""Getting the rows that a run replays: from its folder, or else from the starting model, which answers once."""

from __future__ import annotations

import itertools
import os

import numpy as np

from nbtoolkit.data import Row
from nbtoolkit.events import Listener, Note, Progress
from nbtoolkit.methods.replay import ANSWERED_AT_ONCE, encode_prompts
from nbtoolkit.model.generation import answer_tokens
from nbtoolkit.model.handle import Model
from nbtoolkit.planning.replaying import most_replayed_tokens
from nbtoolkit.pretrained import hub
from nbtoolkit.runs import folder, replayed_answers
from nbtoolkit.runs.replayed_answers import ReplayedAnswer
from nbtoolkit.runs.run import Run
from nbtoolkit.step.decoding import Sampler
from nbtoolkit.step.parallel import Parallel


def replayed_rows(model: Model, run: Run, parallel: Parallel, progress: Listener) -> list[Row]:
    """The rows that the run replays. The model must have the run's initial adapter, and every rank must call this."""
    if not model.plan.replay:
        return []
    directory = run.directory
    fingerprint = run.record.fingerprint
    answers = parallel.broadcast(replayed_answers.read(directory, fingerprint) if parallel.is_main else None)
    if answers is None:
        if parallel.is_main and os.path.exists(directory / folder.METRICS):
            problem = f"{directory / folder.REPLAY} is damaged or missing, so the general prompts are answered again."
            progress(Note(f"{problem} On another device or in another dtype, some answers may differ.", "warning"))
        answers = _answer(model, parallel, progress)
        if parallel.is_main:
            replayed_answers.write(directory, fingerprint, answers)
    return [answer.row for answer in answers]


def _answer(model: Model, parallel: Parallel, progress: Listener) -> list[ReplayedAnswer]:
    """The model's likeliest answers to as many prompts as the run's steps take.

    The ranks divide whole batches, so that not even rounding depends on their number.
    """
    plan = model.plan
    most_tokens = most_replayed_tokens(plan.recipe, hub.context_length(model.module.config))
    prompts = encode_prompts(model.chat_format, most_tokens)[: len(plan.blueprint.work.replayed)]
    batches = [prompts[start : start + ANSWERED_AT_ONCE] for start in range(0, len(prompts), ANSWERED_AT_ONCE)]

    def answer_batches(numbers: list[int], listener: Listener) -> list[list[list[int]]]:
        written = []
        for done, number in enumerate(numbers):
            progress(Progress("Answering general prompts", done, len(numbers)))
            tokens = [prompt.tokens for prompt in batches[number]]
            limits = [prompt.limit for prompt in batches[number]]
            written.append(answer_tokens(model, stepper, tokens, limits, Sampler(), listener, with_end=True))
        progress(Progress("Answering general prompts", len(numbers), len(numbers)))
        return written

    with model.computing() as stepper:
        parallel.device = stepper.device
        by_batch = parallel.map(answer_batches, range(len(batches)), np.array([len(batch) for batch in batches]))
    return [
        ReplayedAnswer(prompt.text, model.tokenizer.decode(tokens), prompt.tokens, tokens)
        for prompt, tokens in zip(prompts, itertools.chain.from_iterable(by_batch), strict=True)
    ]
