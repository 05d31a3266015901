"""Which of a teacher's rows are kept, and which of them ask the same thing."""

from __future__ import annotations

import itertools
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence

from nbtoolkit.data.auditing.near_copies import near_copies
from nbtoolkit.data.auditing.spelling import key_of, tokens_of
from nbtoolkit.data.chat.answers import Answer
from nbtoolkit.data.splitting import components
from nbtoolkit.model.endpoint import NoAnswer

_REFUSAL = re.compile(
    r"\bI(?: a|')?m? ?(?:can ?not|can't|won't|will not|unable to|not able to|must decline to) (?:help(?! but)|assist"
    r"|comply|answer|fulfil|provide|do (?:that|this)|continue|create|generate|write|share|engage|support)"
    r"|\bas an AI\b|\bI (?:don't|do not) know\.?$"
    r"|\b(?:passage|text|document|context) (?:does not|doesn't) (?:say|mention|state|specify|provide|contain)",
    re.IGNORECASE,
)
# An answer that declines one part further on has still answered.
_OPENING_CHARACTERS = 120
# Words are compared by so many letters, which passes over most endings.
_STEM = 5
_SHORT_WORD = 3
_LEAST_SHARE_IN_PASSAGE = 0.5
_LEAST_SHARED_WORDS = 0.5
_NEIGHBOURS = 20
_NUMBER_WORDS = "zero one two three four five six seven eight nine ten eleven twelve"
_DIGITS = {word: str(number) for number, word in enumerate(_NUMBER_WORDS.split())}


class Sieve:
    """Lets good answers and new questions through, and counts the others in `dropped` by their fault."""

    def __init__(self) -> None:
        self.dropped: Counter[str] = Counter()
        self.failure = ""
        """Why the last failed request had no answer."""
        self._questions: set[str] = set()
        self._seeds_refuse = False

    def passes(self, fault: str | None) -> bool:
        if fault:
            self.dropped[fault] += 1
        return not fault

    def is_whole(self, answer: Answer) -> bool:
        """Whether a reply came, and came to its end."""
        if isinstance(answer, NoAnswer):
            self.failure = answer.cause
            return self.passes("failed")
        if answer.was_cut or answer.was_refused:
            return self.passes("cut short" if answer.was_cut else "refused")
        return self.passes(None if answer.content.strip() or answer.tool_calls else "empty")

    def is_answer(self, text: str) -> bool:
        is_refusal = _refuses(text) and not self._seeds_refuse
        return self.passes("refused" if is_refusal else None if text.strip() else "empty")

    def note_seed(self, question: str, answer: str) -> None:
        """Take a seed's question as asked. If a seed declines to answer, so may the new rows."""
        self._questions.add(key_of(tokens_of(question)))
        self._seeds_refuse |= _refuses(answer)

    def is_new(self, question: str) -> bool:
        """Whether a question differs from the earlier ones in more than case, spacing and punctuation."""
        key = key_of(tokens_of(question))
        fault = "empty" if not key else "duplicate" if key in self._questions else None
        self._questions.add(key)
        return self.passes(fault)


def _refuses(text: str) -> bool:
    return bool(_REFUSAL.search(text.replace("\u2019", "'").strip()[:_OPENING_CHARACTERS]))


def could_be_from(passage: str, question: str, answer: str) -> bool:
    """Whether the passage has each number and name of an answer, and half of the words that the question lacks.

    This catches inventions that a small teacher would confirm. What a passage's own words say wrongly is left to it.
    """
    known = _stems(passage)
    names = {word for word in re.findall(r"(?<=[\w,] )\w+", answer) if word[0].isupper() and len(word) > 1}
    added = {stem for stem in _stems(answer) - _stems(question) if len(stem) > _SHORT_WORD or not stem.isascii()}
    has_particulars = _numbers(answer) | _stems(" ".join(names)) <= known
    return has_particulars and len(added & known) >= _LEAST_SHARE_IN_PASSAGE * len(added)


def asks_the_same(question: str, rewording: str) -> bool:
    """Whether a rewording is still a question, about the same numbers. Small teachers slip into statements."""
    marks = ("?", "\uff1f", "\u061f")
    return (rewording.endswith(marks) or not question.endswith(marks)) and _numbers(rewording) == _numbers(question)


def _numbers(text: str) -> set[str]:
    return {stem for stem in _stems(re.sub(r"(?i)\bone\b", "", text)) if stem[0].isdigit()}


def _stems(text: str) -> set[str]:
    """The starts of a text's words, and its numbers in one spelling."""
    tokens = (_DIGITS.get(token, token) for token in tokens_of(text))
    return {re.sub(r",(?=\d{3})|[.:]0+$", "", token) if token[0].isdigit() else token[:_STEM] for token in tokens}


def groups_of(questions: Sequence[str], answers: Sequence[str], links: Iterable[tuple[int, int]] = ()) -> list[int]:
    """For each question, the first that it rewords: by `links`, as a near copy, or with the same answer and words.

    No two of the questions may be equal.
    """
    pairs = [(copy.first, copy.second) for copy in near_copies(list(map(tokens_of, questions)))]
    stems = list(map(_stems, questions))
    by_answer: dict[str, list[int]] = defaultdict(list)
    for index, answer in enumerate(answers):
        earlier = by_answer[key_of(tokens_of(answer))]
        for other in earlier[-_NEIGHBOURS:]:
            if len(stems[index] & stems[other]) > _LEAST_SHARED_WORDS * len(stems[index] | stems[other]):
                pairs.append((other, index))
        earlier.append(index)
    return components(len(questions), itertools.chain(links, pairs))
