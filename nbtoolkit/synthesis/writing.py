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
from nbtoolkit.synthesis.sifting import Pair, Sieve, answers_agree, asks_the_same

_QUESTIONS = """Write {count} different questions about the facts in this passage, each with its answer. \
Ask about another fact each time, and vary the kind of question. \
Each question names its subject, so that it is clear without the passage. \
Each answer is a full sentence that the passage supports, such as "The bridge was built in 1932." \
Use the passage's language.{asked}
Reply with JSON: {{"pairs": [{{"question": "...", "answer": "..."}}]}}"""
_AFRESH = """Answer the question below with the few words of the passage that tell it. \
If the passage does not tell, the answer is empty. Reply with JSON: {{"answer": "..."}}

Question: {question}"""
_CHECK = """Question: {question}
Answer: {answer}

Does the passage say that this is the answer to this question? Reply with JSON: {{"supported": true or false}}"""
_REWORD = """Ask the question below in two other ways, with other words and in the same language. \
Both must be questions with the same meaning and the same names. Reply with JSON: {{"rewordings": ["...?", "...?"]}}

Question: {question}"""
_EXAMPLES = "Here are examples of a task, each a prompt with its answer.\n\n{}\n\n"
_MORE = """Write {count} new examples of the same task, in the same style and language. \
Give each another subject than those above, and a correct answer.{label} This is set {number}.
Reply with JSON: {{"examples": [{{"prompt": "...", "answer": "..."}}]}}"""
_SOLVE = """Answer the prompt below as briefly as they do. Reply with JSON: {{"answer": "..."}}

Prompt: {question}"""
_REVIEW = """Does the answer below do what its prompt asks, without a mistake? \
Reply with JSON: {{"supported": true or false}}

Prompt: {question}
Answer: {answer}"""
_TEXT = {"type": "string"}
_YES_OR_NO = object_schema(supported={"type": "boolean"})
_BY_THE_PASSAGE = r"(?:according to|based on|(?:as )?(?:mentioned|stated|described) in) the (?:passage|text)"
# Those words are about something else in "The fee is based on the text" and in "according to the text of the treaty".
_NO_PREDICATE = r"(?<! is)(?<! are)(?<! was)(?<! were)"
_END_OF_PHRASE = r"(?:,|(?=[.?!]|$| (?:wh\w+|how|the|an?|it|there|is|are|was|were|do|does|did|has|have|can)\b))"
_ACCORDING_TO = re.compile(
    rf"(?:^|,?{_NO_PREDICATE} ){_BY_THE_PASSAGE}{_END_OF_PHRASE}"
    r"|^according to the passage(?= (?!of))"
    r"| in the (?:passage|text)(?=\?)",
    re.IGNORECASE,
)

_REWORDINGS = 2
# A question is answered afresh, checked and reworded, and each rewording is answered afresh.
_REQUESTS_PER_QUESTION = 3 + _REWORDINGS
_WORDS_PER_QUESTION = 8
_MOST_QUESTIONS = 10
_TOKENS_PER_PAIR = 160
_EXAMPLES_SHOWN = 5
_EXAMPLES_ASKED = 5
# Beside those, a request shows some of the teacher's own examples, and some seeds of the label that it asks for.
_WRITTEN_SHOWN = 2
_OF_THE_LABEL_SHOWN = 3
_EXAMPLES_TEMPERATURE = 0.9
_WORDS_OF_A_NAME = 3
# Steps of this share, the golden section, do not come back to the same start.
_SHIFT_PER_ROUND = 0.38
# With `rows`, a round asks for so many times what is missing, since some will be dropped.
_SURPLUS = 1.25
_MOST_ROUNDS = 6


class _Request(NamedTuple):
    prompt: str
    schema: JsonObject
    limit: int = _TOKENS_PER_PAIR


@dataclass
class Writer:
    """Has a teacher write pairs of a question and its answer. The sieve counts what is dropped."""

    teacher: Teacher
    progress: Listener
    sieve: Sieve = field(default_factory=Sieve)

    # Documents

    def from_passages(self, asked: dict[Excerpt, list[str]], rows: int | None) -> list[Pair]:
        """Pairs that their passages support. `asked` has each passage's earlier questions, and gets the new ones."""
        kept: list[Pair] = []
        sizes = [word_count(excerpt.passage) / _WORDS_PER_QUESTION for excerpt in asked]
        if rows is None:
            return self._round([math.ceil(size) for size in sizes], asked)
        for round_number in range(_MOST_ROUNDS):
            questions = math.ceil(_SURPLUS * (rows - len(kept)) / (1 + _REWORDINGS))
            counts = _spread(questions, sizes, round_number)
            new = self._round(counts, asked)
            kept += new
            is_in_vain = round_number > 0 and not new and (all(counts) or not kept)
            if is_in_vain or len(kept) >= rows:
                break
        # Where there are too many, the rewordings go before any question does.
        wanted = set(sorted(kept, key=lambda pair: pair.rewords is not None)[:rows])
        return [pair for pair in kept if pair in wanted]

    def _round(self, counts: list[int], asked: dict[Excerpt, list[str]]) -> list[Pair]:
        """So many pairs for each passage, less those that fail a check. Each is followed by its rewordings."""
        wanted = {excerpt: min(count, _MOST_QUESTIONS) for excerpt, count in zip(asked, counts, strict=True) if count}
        pairs = self._questions(wanted, asked)
        pairs = self._answered_alike(pairs, "Answering afresh", fault="unsupported")
        pairs = [pair for pair in self._confirmed(pairs) if self.sieve.is_new(pair.question)]
        rewordings = self._answered_alike(self._rewordings(pairs), "Checking rewordings", fault="changed")
        places = {pair.question: place for place, pair in enumerate(pairs)}
        return sorted(pairs + rewordings, key=lambda pair: places[pair.rewords or pair.question])

    def _questions(self, wanted: dict[Excerpt, int], asked: dict[Excerpt, list[str]]) -> list[Pair]:
        requests = []
        for excerpt, count in wanted.items():
            earlier = f"\nThese were asked already: {to_json(asked[excerpt])}" if asked[excerpt] else ""
            prompt = _about(excerpt) + _QUESTIONS.format(count=count, asked=earlier)
            schema = object_schema(pairs=_list_of(object_schema(question=_TEXT, answer=_TEXT), count))
            requests.append(_Request(prompt, schema, count * _TOKENS_PER_PAIR))
        checks = [_about(excerpt) + _CHECK for excerpt, count in wanted.items() for _ in range(count)]
        replies = self._ask(requests, "Writing questions", then=checks * _REQUESTS_PER_QUESTION)
        pairs = []
        for (excerpt, count), reply in zip(wanted.items(), replies, strict=True):
            for written in reply.get("pairs", ())[:count]:
                pair = Pair(_standing_alone(written["question"]), _standing_alone(written["answer"]), excerpt)
                asked[excerpt].append(pair.question)
                if self.sieve.is_supportable(pair):
                    pairs.append(pair)
        return pairs

    def _answered_alike(self, pairs: list[Pair], task: str, fault: str) -> list[Pair]:
        """The pairs whose answer the teacher gives again, when it sees only the passage and the question.

        A small teacher confirms any answer that has the passage's words, even if they answer another question.
        """
        prompts = [_about(pair.excerpt) + _AFRESH.format(question=pair.question) for pair in pairs]
        return self._passing(pairs, [_Request(prompt, object_schema(answer=_TEXT)) for prompt in prompts], task, fault)

    def _confirmed(self, pairs: list[Pair]) -> list[Pair]:
        """The pairs whose answer the teacher finds supported. Like words do not show a "not" or an added claim."""
        prompts = [_about(pair.excerpt) + _CHECK.format(question=pair.question, answer=pair.answer) for pair in pairs]
        return self._passing(pairs, [_Request(prompt, _YES_OR_NO) for prompt in prompts], "Checking answers")

    def _rewordings(self, pairs: list[Pair]) -> list[Pair]:
        """The pairs in other words. A fact that is trained in one wording is recalled only in that one."""
        schema = object_schema(rewordings=_list_of(_TEXT, _REWORDINGS))
        requests = [_Request(_REWORD.format(question=pair.question), schema) for pair in pairs]
        rewordings = []
        for pair, reply in zip(pairs, self._ask(requests, "Rewording questions"), strict=True):
            for text in map(_standing_alone, reply.get("rewordings", ())[:_REWORDINGS]):
                if not asks_the_same(pair.question, text):
                    self.sieve.drop("changed")
                elif self.sieve.is_new(text):
                    rewordings.append(pair._replace(question=text, rewords=pair.question))
        return rewordings

    # Examples

    def from_seeds(self, seeds: list[Pair], labels: Sequence[str], rows: int) -> list[Pair]:
        """New pairs like the seeds. With `labels`, the requests take turns at them, so that each gets its share."""
        turns = enumerate(itertools.cycle(labels or [None]), 1)
        examples = _shown(seeds[:_EXAMPLES_SHOWN])
        kept: list[Pair] = []
        for _ in range(_MOST_ROUNDS):
            count = math.ceil(_SURPLUS * (rows - len(kept)) / _EXAMPLES_ASKED)
            requests = [_for_more(seeds, kept, label, number) for number, label in itertools.islice(turns, count)]
            checks = [examples + _REVIEW] * count * _EXAMPLES_ASKED
            pairs = self._new_examples(self._ask(requests, "Writing examples", checks, _EXAMPLES_TEMPERATURE))
            new = self._passing(pairs, [_check_of(pair, examples, labels) for pair in pairs], "Checking answers")
            kept += new
            if not new or len(kept) >= rows:
                break
        return kept[:rows]

    def _new_examples(self, replies: list[JsonObject]) -> list[Pair]:
        pairs = []
        for reply in replies:
            for example in reply.get("examples", ())[:_EXAMPLES_ASKED]:
                pair = Pair(example["prompt"].strip(), example["answer"].strip())
                if self.sieve.is_answer(pair.answer) and self.sieve.is_new(pair.question):
                    pairs.append(pair)
        return pairs

    # Asking

    def _passing(self, pairs: list[Pair], checks: list[_Request], task: str, fault: str = "unsupported") -> list[Pair]:
        """The pairs that pass their checks. A check asks for the answer afresh, or whether it is supported."""
        passed = []
        for pair, check, reply in zip(pairs, checks, self._ask(checks, task), strict=True):
            if not reply:
                continue
            if _passes(pair, check, reply):
                passed.append(pair)
            else:
                self.sieve.drop(fault)
        return passed

    def _ask(
        self, requests: list[_Request], task: str, then: Sequence[str] = (), temperature: float = 0
    ) -> list[JsonObject]:
        """The JSON of each reply, which is empty if that is dropped. `then` are like the prompts that may follow."""
        conversations = [Conversation([say("user", request.prompt)]) for request in requests]
        limits = [request.limit for request in requests]
        manners = [Manner(request.schema, temperature) for request in requests]
        later = Cost(len(then), characters=sum(map(len, then)), written=len(then) * _TOKENS_PER_PAIR)
        answers = self.teacher.ask(conversations, limits, self.progress, manners, task=task, then=later)
        return [json.loads(answer.content) if self.sieve.is_whole(answer) else {} for answer in answers]


def _passes(pair: Pair, check: _Request, reply: JsonObject) -> bool:
    if check.schema == _YES_OR_NO:
        return bool(reply["supported"])
    is_a_label = "enum" in check.schema["properties"]["answer"]
    return reply["answer"] == pair.answer if is_a_label else answers_agree(pair.question, pair.answer, reply["answer"])


def _spread(questions: int, sizes: list[float], round_number: int) -> list[int]:
    """Share questions out among passages by their sizes. The remainders go to other passages in each round."""
    start = (0.5 + _SHIFT_PER_ROUND * round_number) % 1
    share_up_to_each = np.cumsum(sizes) / np.sum(sizes)
    questions_up_to_each = np.floor(share_up_to_each * questions + start)
    return [int(count) for count in np.diff(questions_up_to_each, prepend=0)]


def _for_more(seeds: list[Pair], written: list[Pair], label: str | None, number: int) -> _Request:
    """The request for examples that has this number, which fixes the examples that it shows."""
    draw = random.Random(number)
    shown = draw.sample(seeds, min(len(seeds), _EXAMPLES_SHOWN))
    shown += draw.sample(written, min(len(written), _WRITTEN_SHOWN))
    shown += [seed for seed in seeds if seed.answer == label and seed not in shown][:_OF_THE_LABEL_SHOWN]
    only = f" All must be prompts whose answer is {to_json(label)}." if label else ""
    prompt = _shown(shown) + _MORE.format(count=_EXAMPLES_ASKED, label=only, number=number)
    example = object_schema(prompt=_TEXT, answer=_one_of([label] if label else []))
    longest_bytes = max(len((seed.question + seed.answer).encode()) for seed in seeds)
    limit = _EXAMPLES_ASKED * (_TOKENS_PER_PAIR + 2 * longest_bytes // CHARACTERS_PER_TOKEN)
    return _Request(prompt, object_schema(examples=_list_of(example, _EXAMPLES_ASKED)), limit)


def _check_of(pair: Pair, examples: str, labels: Sequence[str]) -> _Request:
    """A label, name or number must come again. Any other answer may be right in other words, so it is reviewed."""
    if labels or word_count(pair.answer) <= _WORDS_OF_A_NAME:
        return _Request(examples + _SOLVE.format(question=pair.question), object_schema(answer=_one_of(labels)))
    return _Request(examples + _REVIEW.format(question=pair.question, answer=pair.answer), _YES_OR_NO)


def _shown(pairs: list[Pair]) -> str:
    return _EXAMPLES.format("\n".join(to_json({"prompt": pair.question, "answer": pair.answer}) for pair in pairs))


def _about(excerpt: Excerpt | None) -> str:
    assert excerpt is not None
    return f"<passage>\n{excerpt.title}\n\n{excerpt.passage}\n</passage>\n\n"


def _one_of(labels: Sequence[str]) -> JsonObject:
    """The schema of one of these labels, or without labels, of any text."""
    return {**_TEXT, "enum": list(labels)} if labels else _TEXT


def _list_of(item: object, count: int) -> JsonObject:
    return {"type": "array", "items": item, "minItems": count, "maxItems": count}


def _standing_alone(text: str) -> str:
    """The text without "according to the passage", which the student will not see."""
    bare = _ACCORDING_TO.sub("", text).strip()
    if bare == text.strip():
        return bare
    return bare[:1].upper() + bare[1:]
