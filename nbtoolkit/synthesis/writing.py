"""What a teacher is asked, for documents and for seed examples.

All requests about a passage begin with that passage, so that a server computes it once.
"""

from __future__ import annotations

import itertools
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
from nbtoolkit.synthesis.sifting import Sieve, asks_the_same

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
# Beside those, a request shows some of the teacher's own examples, and some seeds of the label that it asks for.
_WRITTEN_SHOWN = 2
_OF_THE_LABEL_SHOWN = 3
_EXAMPLES_TEMPERATURE = 0.9
# About so many tokens the requests to check and to reword a question hold, beside the passage.
_FOLLOW_UP_TOKENS = 100
# Steps of this share, the golden section, do not come back to the same start.
_SHIFT_PER_ROUND = 0.38
# With `rows`, a round asks for so many times what is missing, since some will be dropped.
_SURPLUS = 1.25
_MOST_ROUNDS = 6


class Pair(NamedTuple):
    question: str
    answer: str
    excerpt: Excerpt | None = None
    rewordings: tuple[str, ...] = ()

    @property
    def wordings(self) -> tuple[str, ...]:
        return self.question, *self.rewordings


@dataclass
class Writer:
    """Has a teacher write pairs of a question and its answer. The sieve counts what is dropped."""

    teacher: Teacher
    progress: Listener
    sieve: Sieve = field(default_factory=Sieve)

    def from_passages(self, asked: dict[Excerpt, list[str]], rows: int | None) -> list[Pair]:
        """Pairs that their passages support. `asked` has each passage's earlier questions, and gets the new ones."""
        kept: list[Pair] = []
        sizes = [word_count(excerpt.passage) / _WORDS_PER_QUESTION for excerpt in asked]
        if rows is None:
            return self._round([math.ceil(size) for size in sizes], asked)
        for round_number in range(_MOST_ROUNDS):
            missing_rows = rows - sum(len(pair.wordings) for pair in kept)
            if missing_rows <= 0:
                break
            questions = math.ceil(_SURPLUS * missing_rows / _WORDINGS)
            kept += self._round(_spread(questions, sizes, round_number), asked)
            if round_number > 0 and not kept:
                break
        return kept

    def _round(self, counts: list[int], asked: dict[Excerpt, list[str]]) -> list[Pair]:
        """Ask for so many questions about each passage, check their answers, and reword them."""
        wanted = {excerpt: min(count, _MOST_QUESTIONS) for excerpt, count in zip(asked, counts, strict=True) if count}
        written = self._questions(wanted, asked)
        return self._reworded(self._confirmed(written))

    def _questions(self, wanted: dict[Excerpt, int], asked: dict[Excerpt, list[str]]) -> list[Pair]:
        prompts = []
        for excerpt, count in wanted.items():
            earlier = f"\nThese were asked already: {to_json(asked[excerpt])}" if asked[excerpt] else ""
            prompts.append(_about(excerpt, _QUESTIONS.format(count=count, asked=earlier)))
        counts = list(wanted.values())
        item = object_schema(question=_TEXT, answer=_TEXT)
        schemas = [object_schema(pairs=_list_of(item, count)) for count in counts]
        limits = [count * _TOKENS_PER_PAIR for count in counts]
        replies = self._ask(prompts, schemas, limits, "Writing questions", _follow_up(prompts, counts))
        pairs = []
        for excerpt, reply in zip(wanted, replies, strict=True):
            for written in reply.get("pairs", ()):
                question = _standing_alone(written["question"])
                answer = _standing_alone(written["answer"])
                asked[excerpt].append(question)
                if self.sieve.is_answer_from(_titled(excerpt), question, answer):
                    pairs.append(Pair(question, answer, excerpt))
        return pairs

    def _confirmed(self, pairs: list[Pair]) -> list[Pair]:
        """The new pairs in which the teacher finds the answer supported."""
        prompts = [_about(pair.excerpt, _CHECK.format(question=pair.question, answer=pair.answer)) for pair in pairs]
        schemas = [object_schema(supported={"type": "boolean"})] * len(pairs)
        replies = self._ask(prompts, schemas, [_TOKENS_PER_PAIR] * len(pairs), "Checking answers")
        confirmed = []
        for pair, reply in zip(pairs, replies, strict=True):
            if not reply:
                continue
            if not reply["supported"]:
                self.sieve.drop("unsupported")
            elif self.sieve.is_new(pair.question):
                confirmed.append(pair)
        return confirmed

    def _reworded(self, pairs: list[Pair]) -> list[Pair]:
        """The pairs with their rewordings. A fact that is trained in one wording is recalled only in that one."""
        prompts = [_REWORD.format(question=pair.question) for pair in pairs]
        schemas = [object_schema(rewordings=_list_of(_TEXT, _WORDINGS - 1))] * len(pairs)
        replies = self._ask(prompts, schemas, [_TOKENS_PER_PAIR] * len(pairs), "Rewording questions")
        reworded = []
        for pair, reply in zip(pairs, replies, strict=True):
            rewordings = []
            for text in map(str.strip, reply.get("rewordings", ())):
                if not asks_the_same(pair.question, text):
                    self.sieve.drop("changed")
                elif self.sieve.is_new(text):
                    rewordings.append(text)
            reworded.append(pair._replace(rewordings=tuple(rewordings)))
        return reworded

    def from_seeds(self, seeds: list[Pair], labels: Sequence[str], rows: int) -> list[Pair]:
        """New pairs like the seeds. With `labels`, the requests take turns at them, so that each gets its share."""
        longest_bytes = max(len(to_json([seed.question, seed.answer]).encode()) for seed in seeds)
        tokens_per_example = _TOKENS_PER_PAIR + 2 * longest_bytes // CHARACTERS_PER_TOKEN
        turns = enumerate(itertools.cycle(labels or [None]), 1)
        kept: list[Pair] = []
        for _ in range(_MOST_ROUNDS):
            request_count = math.ceil(_SURPLUS * (rows - len(kept)) / _EXAMPLES_ASKED)
            requests = list(itertools.islice(turns, request_count))
            prompts = [_asking_for_more(seeds, kept, label, number) for number, label in requests]
            schemas = [_examples_schema(label) for _, label in requests]
            limits = [_EXAMPLES_ASKED * tokens_per_example] * request_count
            replies = self._ask(prompts, schemas, limits, "Writing examples", Cost(), _EXAMPLES_TEMPERATURE)
            new = self._good_examples(replies)
            kept += new
            if not new or len(kept) >= rows:
                break
        return kept

    def _good_examples(self, replies: list[JsonObject]) -> list[Pair]:
        pairs = []
        for reply in replies:
            for example in reply.get("examples", ()):
                pair = Pair(example["prompt"].strip(), example["answer"].strip())
                if self.sieve.is_answer(pair.answer) and self.sieve.is_new(pair.question):
                    pairs.append(pair)
        return pairs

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


def _spread(questions: int, sizes: list[float], round_number: int) -> list[int]:
    """Share questions out among passages by their sizes. The remainders go to other passages in each round."""
    start = (0.5 + _SHIFT_PER_ROUND * round_number) % 1
    share_up_to_each = np.cumsum(sizes) / np.sum(sizes)
    questions_up_to_each = np.floor(share_up_to_each * questions + start)
    return [int(count) for count in np.diff(questions_up_to_each, prepend=0)]


def _follow_up(prompts: list[str], counts: list[int]) -> Cost:
    """What one request for questions leads to: two more for each question, to check it and to reword it."""
    questions = sum(counts) / len(counts)
    passage_tokens = sum(map(len, prompts)) / len(prompts) / CHARACTERS_PER_TOKEN
    requests = 2 * questions
    return Cost(requests, read=questions * (passage_tokens + _FOLLOW_UP_TOKENS), written=requests * _TOKENS_PER_PAIR)


def _asking_for_more(seeds: list[Pair], written: list[Pair], label: str | None, number: int) -> str:
    """The prompt of the request with this number, which fixes the examples that it shows."""
    draw = random.Random(number)
    shown = draw.sample(seeds, min(len(seeds), _EXAMPLES_SHOWN))
    shown += draw.sample(written, min(len(written), _WRITTEN_SHOWN))
    of_the_label = [seed for seed in seeds if seed.answer == label and seed not in shown]
    shown += of_the_label[:_OF_THE_LABEL_SHOWN]
    examples = "\n".join(to_json({"prompt": pair.question, "answer": pair.answer}) for pair in shown)
    only = f" All must be prompts whose answer is {to_json(label)}." if label else ""
    return _MORE.format(examples=examples, count=_EXAMPLES_ASKED, label=only, number=number)


def _examples_schema(label: str | None) -> JsonObject:
    answer = {**_TEXT, "enum": [label]} if label else _TEXT
    return object_schema(examples=_list_of(object_schema(prompt=_TEXT, answer=answer), _EXAMPLES_ASKED))


def _titled(excerpt: Excerpt) -> str:
    return f"{excerpt.heading or excerpt.file}\n\n{excerpt.passage}"


def _about(excerpt: Excerpt | None, request: str) -> str:
    assert excerpt is not None
    return f"<passage>\n{_titled(excerpt)}\n</passage>\n\n{request}"


def _list_of(item: object, count: int) -> JsonObject:
    return {"type": "array", "items": item, "minItems": count, "maxItems": count}


def _standing_alone(text: str) -> str:
    """The text without "according to the passage", which the student will not see."""
    bare = _ACCORDING_TO.sub("", text).strip()
    if bare == text.strip():
        return bare
    return bare[:1].upper() + bare[1:]
