"""What a teacher is asked, for documents and for seed examples.

All requests about a passage begin with that passage, so that a server computes it once.
"""

from __future__ import annotations

import json
import math
import random
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from nbtoolkit.common.files import JsonObject
from nbtoolkit.data.chat.row_kinds import word_count
from nbtoolkit.data.messages import say
from nbtoolkit.data.records import to_json
from nbtoolkit.events import Listener
from nbtoolkit.model.endpoint import Manner
from nbtoolkit.model.generation import Conversation
from nbtoolkit.model.teachers import CHARACTERS_PER_TOKEN, Cost, Teacher, object_schema
from nbtoolkit.synthesis.passages import Excerpt
from nbtoolkit.synthesis.sifting import Sieve, asks_the_same, could_be_from

_QUESTIONS = """Write {count} different questions about the facts in this passage, each with its answer. \
Ask about another fact each time, and vary the kind of question. \
Each question names its subject, so that it is clear without the passage. \
Each answer is a full sentence that the passage supports, such as "The bridge was built in 1932." \
Use the passage's language.{asked}
Reply with JSON: {{"pairs": [{{"question": "...", "answer": "..."}}]}}"""
_CHECK = """Question: {question}
Answer: {answer}

Does the passage say that this is the answer to this question? Reply with JSON: {{"supported": true or false}}"""
_REWORD = """Ask the question below in two other ways, with other words and in the same language. \
Both must be questions with the same meaning and the same names. Reply with JSON: {{"rewordings": ["...?", "...?"]}}

Question: {question}"""
_MORE = """Here are examples of a task, each a prompt with its answer.

{examples}

Write {count} new examples of the same task, in the same style and language. \
Give each another subject than those above, and a correct answer.{label} This is set {number}.
Reply with JSON: {{"examples": [{{"prompt": "...", "answer": "..."}}]}}"""
_TEXT = {"type": "string"}
_ACCORDING_TO = re.compile(
    r"(?:,? |^)(?:according to|based on|(?:as )?(?:mentioned|stated|described) in) the (?:passage|text)\b,?", re.I
)

_WORDINGS = 3
_WORDS_PER_QUESTION = 8
_MOST_QUESTIONS = 10
_TOKENS_PER_PAIR = 160
_EXAMPLES_SHOWN = 5
_EXAMPLES_ASKED = 5
# With `rows`, a round asks for so many times what is missing, since some will be dropped.
_SURPLUS = 1.25
_MOST_ROUNDS = 6


class Pair(NamedTuple):
    question: str
    answer: str
    excerpt: Excerpt | None = None
    rewordings: tuple[str, ...] = ()


@dataclass
class Writer:
    """Has a teacher write pairs of a question and its answer. The sieve counts what is dropped."""

    teacher: Teacher
    progress: Listener
    sieve: Sieve = field(default_factory=Sieve)

    def from_passages(self, asked: dict[Excerpt, list[str]], rows: int | None) -> list[Pair]:
        """Pairs that their passages support. `asked` has each passage's earlier questions, and gets the new ones."""
        kept: list[Pair] = []
        sizes = np.array([word_count(excerpt.passage) for excerpt in asked]) / _WORDS_PER_QUESTION
        for number in range(1 if rows is None else _MOST_ROUNDS):
            counts = np.ceil(sizes)
            if rows is not None:
                missing = rows - sum(1 + len(pair.rewordings) for pair in kept)
                if missing <= 0:
                    break
                # The questions are spread evenly over the text, from another start in each round.
                shares = np.cumsum(sizes) / sizes.sum() * math.ceil(_SURPLUS * missing / _WORDINGS)
                counts = np.diff(np.floor(shares + (0.5 + 0.38 * number) % 1), prepend=0)
            wanted = {excerpt: min(int(n), _MOST_QUESTIONS) for excerpt, n in zip(asked, counts, strict=True) if n}
            kept += self._reworded(self._confirmed(self._questions(wanted, asked)))
            if number and not kept:
                break
        return kept

    def _questions(self, wanted: dict[Excerpt, int], asked: dict[Excerpt, list[str]]) -> list[Pair]:
        prompts = []
        for excerpt, count in wanted.items():
            earlier = f"\nThese were asked already: {to_json(asked[excerpt])}" if asked[excerpt] else ""
            prompts.append(_about(excerpt, _QUESTIONS.format(count=count, asked=earlier)))
        item = object_schema(question=_TEXT, answer=_TEXT)
        schemas = [object_schema(pairs=_list_of(item, count)) for count in wanted.values()]
        each = sum(wanted.values()) / len(wanted)
        then = Cost(
            2 * each,
            each * (100 + sum(map(len, prompts)) / len(prompts) / CHARACTERS_PER_TOKEN),
            each * 2 * _TOKENS_PER_PAIR,
        )
        limits = [count * _TOKENS_PER_PAIR for count in wanted.values()]
        pairs = []
        for excerpt, reply in zip(wanted, self._ask(prompts, schemas, limits, "Writing questions", then), strict=True):
            for written in reply.get("pairs", ()):
                pair = Pair(_standing_alone(written["question"]), _standing_alone(written["answer"]), excerpt)
                asked[excerpt].append(pair.question)
                is_grounded = could_be_from(_about(excerpt, ""), pair.question, pair.answer)
                if self.sieve.is_answer(pair.answer) and self.sieve.passes(None if is_grounded else "unsupported"):
                    pairs.append(pair)
        return pairs

    def _confirmed(self, pairs: list[Pair]) -> list[Pair]:
        prompts = [_about(pair.excerpt, _CHECK.format(**pair._asdict())) for pair in pairs]
        schemas = [object_schema(supported={"type": "boolean"})] * len(pairs)
        replies = self._ask(prompts, schemas, [_TOKENS_PER_PAIR] * len(pairs), "Checking answers")
        return [
            pair
            for pair, reply in zip(pairs, replies, strict=True)
            if reply and self.sieve.passes(None if reply["supported"] else "unsupported")
            if self.sieve.is_new(pair.question)
        ]

    def _reworded(self, pairs: list[Pair]) -> list[Pair]:
        """A fact that is trained in one wording is recalled only in that one."""
        prompts = [_REWORD.format(question=pair.question) for pair in pairs]
        schemas = [object_schema(rewordings=_list_of(_TEXT, _WORDINGS - 1))] * len(pairs)
        replies = self._ask(prompts, schemas, [_TOKENS_PER_PAIR] * len(pairs), "Rewording questions")
        reworded = []
        for pair, reply in zip(pairs, replies, strict=True):
            texts = map(str.strip, reply.get("rewordings", ()))
            alike = [t for t in texts if self.sieve.passes(None if asks_the_same(pair.question, t) else "changed")]
            reworded.append(pair._replace(rewordings=tuple(filter(self.sieve.is_new, alike))))
        return reworded

    def from_seeds(self, seeds: list[Pair], labels: Sequence[str], rows: int) -> list[Pair]:
        """New pairs like the seeds. With `labels`, the requests take turns at them, so that each gets its share."""
        kept: list[Pair] = []
        longest = max(len(to_json(seed[:2]).encode()) for seed in seeds)
        limit = _EXAMPLES_ASKED * (_TOKENS_PER_PAIR + 2 * longest // CHARACTERS_PER_TOKEN)
        number = 0
        for _ in range(_MOST_ROUNDS):
            prompts, schemas = [], []
            for _ in range(math.ceil(_SURPLUS * (rows - len(kept)) / _EXAMPLES_ASKED)):
                label = labels[number % len(labels)] if labels else None
                number += 1
                draw = random.Random(number)
                shown = draw.sample(seeds, min(len(seeds), _EXAMPLES_SHOWN)) + draw.sample(kept, min(len(kept), 2))
                shown += [seed for seed in seeds if seed.answer == label and seed not in shown][:3]
                examples = "\n".join(to_json({"prompt": pair.question, "answer": pair.answer}) for pair in shown)
                only = f" All must be prompts whose answer is {to_json(label)}." if label else ""
                prompts.append(_MORE.format(examples=examples, count=_EXAMPLES_ASKED, label=only, number=number))
                item = object_schema(prompt=_TEXT, answer=_TEXT | {"enum": [label]} if label else _TEXT)
                schemas.append(object_schema(examples=_list_of(item, _EXAMPLES_ASKED)))
            count_before = len(kept)
            for reply in self._ask(prompts, schemas, [limit] * len(prompts), "Writing examples", Cost(), 0.9):
                pairs = (Pair(each["prompt"].strip(), each["answer"].strip()) for each in reply.get("examples", ()))
                answered = (pair for pair in pairs if self.sieve.is_answer(pair.answer))
                kept += [pair for pair in answered if self.sieve.is_new(pair.question)]
            if not count_before < len(kept) < rows:
                break
        return kept

    def _ask(
        self,
        prompts: list[str],
        schemas: list[JsonObject],
        limits: list[int],
        task: str,
        then: Cost | None = None,
        temperature: float = 0,
    ) -> list[JsonObject]:
        """The JSON of each reply. That of a reply which is dropped is empty."""
        conversations = [Conversation([say("user", prompt)]) for prompt in prompts]
        manners = [Manner(schema, temperature) for schema in schemas]
        answers = self.teacher.ask(conversations, limits, self.progress, manners, task=task, then=then)
        return [json.loads(answer.content) if self.sieve.is_whole(answer) else {} for answer in answers]


def _about(excerpt: Excerpt | None, request: str) -> str:
    title = f"{excerpt.heading or excerpt.file}\n\n{excerpt.passage}" if excerpt else ""
    return f"<passage>\n{title}\n</passage>\n\n{request}"


def _list_of(item: object, count: int) -> JsonObject:
    return {"type": "array", "items": item, "minItems": count, "maxItems": count}


def _standing_alone(text: str) -> str:
    """The text without "according to the passage", which the student will not see."""
    bare = _ACCORDING_TO.sub("", text).strip()
    return bare if bare == text.strip() else bare[:1].upper() + bare[1:]
