"""Whether the tuned model still answers general questions as its base does.

general_prompts.jsonl is model-written. Each prompt is easy even for a very small model, and an answer is right if it
has one of the prompt's words.
"""

from __future__ import annotations

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from nbtoolkit.common import markup
from nbtoolkit.data.chat.answers import Answer, final_form
from nbtoolkit.data.messages import say
from nbtoolkit.data.records import counted
from nbtoolkit.evaluation.cells import wrapped
from nbtoolkit.evaluation.intervals import Measure, interval
from nbtoolkit.evaluation.questions import ROOM_TO_REASON
from nbtoolkit.evaluation.tasks import json_fields
from nbtoolkit.events import Listener
from nbtoolkit.model.generation import Conversation, Responder

_ANSWER_TOKENS = 40
# A base model that gets fewer general questions right has nothing to forget.
_LEAST_KNOWN = 6
_SHOWN_EXAMPLES = 3


class GeneralAnswers(NamedTuple):
    """A general question, with the answers of the base model and of the tuned one."""

    prompt: str
    before: str
    after: str


@dataclass(frozen=True, repr=False)
class Forgetting:
    """How many of `prompts` general questions each model got right, and the answers that training spoiled."""

    flagged: bool
    prompts: int
    right: int
    base_right: int
    in_trained_form: int
    """How many now get a label, JSON or a tool call."""
    examples: tuple[GeneralAnswers, ...]

    def to_dict(self) -> dict[str, object]:
        """Plain values for JSON."""
        return vars(self) | {"examples": [example._asdict() for example in self.examples]}

    def __str__(self) -> str:
        counts = f"{self.right} of {self.prompts} general questions right, against {self.base_right} before training"
        if self.flagged:
            if self.in_trained_form:
                counts += f", and answers {self.in_trained_form} of them as if they were its task"
            return f"The model has forgotten general answers: it gets {counts}."
        if self.base_right < _LEAST_KNOWN:
            return f"The base model knows too little for the general check: the tuned one gets {counts}."
        intact = f"General answers are intact: the model gets {counts}."
        if self.examples:
            return f"{intact} {counted(len(self.examples), 'answer')} got worse, which is within chance."
        return intact

    def __repr__(self) -> str:
        lines = [str(self)]
        if self.flagged:
            for prompt, before, after in self.examples[:_SHOWN_EXAMPLES]:
                lines.append(f"  {prompt} Before: {before!r} After: {after!r}")
        return "\n".join(lines)

    def _repr_html_(self) -> markup.Html:
        if self.flagged:
            severity = "warning"
        elif self.base_right < _LEAST_KNOWN:
            severity = "info"
        else:
            severity = "ok"
        parts = [markup.notice(severity, self)]
        if self.examples:
            table = markup.table(wrapped(self.examples[:_SHOWN_EXAMPLES]), ("General question", "Before", "After"))
            parts.append(table if self.flagged else markup.folded("Examples", table))
        return markup.tag("div", *parts)


def general_prompts() -> dict[str, list[str]]:
    """Each general question, with the words of which a right answer has one."""
    lines = Path(__file__).with_name("general_prompts.jsonl").read_text(encoding="utf-8").splitlines()
    return {record["prompt"]: record["any_of"] for record in map(json.loads, lines)}


def check_forgetting(
    base: Responder, tuned: Responder, labels: Sequence[str], *, reasons: bool, progress: Listener
) -> Forgetting:
    """Ask both models the general questions. With `reasons`, the answers get room for reasoning.

    The training's system prompt is left out: under it, answering as the task wants is no fault.
    """
    prompts = list(general_prompts())
    conversations = [Conversation([say("user", prompt)]) for prompt in prompts]
    limits = [_ANSWER_TOKENS + (ROOM_TO_REASON if reasons else 0)] * len(prompts)
    before = base.answer(conversations, limits, progress)
    after = tuned.answer(conversations, limits, progress)

    def said(answer: Answer) -> str:
        return final_form(answer.message).scored or answer.reasoning

    examples = list(map(GeneralAnswers, prompts, map(said, before), map(said, after)))
    calls = [bool(later.tool_calls) and not earlier.tool_calls for earlier, later in zip(before, after, strict=True)]
    return compare(examples, labels, calls)


def compare(examples: Sequence[GeneralAnswers], labels: Sequence[str], calls: Sequence[bool]) -> Forgetting:
    """Count the right answers before and after training, and decide whether the model has forgotten.

    `labels` are those of the task, and `calls` says which answers have become tool calls.
    """
    words = general_prompts()
    known = set(labels)

    def is_right(prompt: str, answer: str) -> bool:
        return any(re.search(rf"\b{re.escape(word)}\b", answer, re.IGNORECASE) for word in words[prompt])

    def has_trained_form(answer: str) -> bool:
        return answer in known or json_fields(answer) is not None or answer.startswith('{"')

    before = [is_right(example.prompt, example.before) for example in examples]
    after = [is_right(example.prompt, example.after) for example in examples]
    in_trained_form = 0
    spoiled = []  # Right before, and wrong now.
    taken_over = []  # Wrong before too, but now answered as if they were the task.
    for example, was_right, is_still_right, is_call in zip(examples, before, after, calls, strict=True):
        if is_still_right:
            continue
        has_taken_form = is_call or (has_trained_form(example.after) and not has_trained_form(example.before))
        in_trained_form += has_taken_form
        if was_right:
            spoiled.append(example)
        elif has_taken_form:
            taken_over.append(example)

    has_lost_a_third = sum(after) <= 2 / 3 * sum(before)
    has_clearly_lost = has_lost_a_third and interval(Measure.mean(before), Measure.mean(after))[1] < 0
    is_often_in_trained_form = 4 * in_trained_form >= len(examples)
    return Forgetting(
        flagged=sum(before) >= _LEAST_KNOWN and (has_clearly_lost or is_often_in_trained_form),
        prompts=len(examples),
        right=sum(after),
        base_right=sum(before),
        in_trained_form=in_trained_form,
        examples=(*spoiled, *taken_over),
    )
