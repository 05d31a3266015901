"""Which of a teacher's rows are kept, and which of them ask the same thing."""

from __future__ import annotations

import itertools
import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from nbtoolkit.data.auditing.near_copies import near_copies
from nbtoolkit.data.auditing.spelling import key_of, tokens_of
from nbtoolkit.data.chat.answers import Answer
from nbtoolkit.data.splitting import components
from nbtoolkit.model.endpoint import NoAnswer
from nbtoolkit.synthesis.passages import Excerpt

QUESTION_MARKS = ("?", "\uff1f", "\u061f")
_I_CANNOT = r"\bI(?: am|'m)? (?:can ?not|can't|won't|will not|unable to|not able to|must decline to)"
_SERVE = "help(?! but)|assist|comply|answer|fulfil|provide|do (?:that|this)|continue|create|generate|write|share|engage"
_REFUSALS = (
    rf"{_I_CANNOT} (?:{_SERVE}|support)",
    rf"{_I_CANNOT} (?:(?:give|offer) (?:\w+ ){{0,2}}(?:advice|instructions)|(?:discuss|talk about) th(?:at|is))",
    r"\bI (?:must |have to )?(?:\w+ly )?(?:decline|refuse) (?:to (?:answer|help|assist)|th(?:at|is) request)",
    rf"\bsorry, but {_I_CANNOT}\.?$",
    r"\bas an AI(?: [\w-]+){0,4},? I\b",
    r"\bI (?:don't|do not) (?:know\.?$|have (?:enough |any )?information)",
    r"\b(?:ich kann|kann ich) (?:\w+ ){0,4}nicht (?:weiter)?(?:helfen|beantworten)",
    r"\bje ne peux pas (?:vous |t')?(?:aider|répondre)",
    r"\b(?:no puedo|não posso|non posso) (?:a[yj]udar|aiutar|responder|rispondere)",
    r"\bя не могу (?:вам )?(?:помочь|ответить)",
    "我(?:无法|無法|不能)(?:回答|提供|帮|幫|协助|協助)",
    "お(?:手伝い|答え)(?:することは)?できません",
)
_REFUSAL = re.compile("|".join(_REFUSALS), re.IGNORECASE)
# To a question about a passage this is no answer. To a prompt such as "Check this text", it is one.
_NOT_IN_THE_PASSAGE = re.compile(
    r"\b(?:passage|text|document|context) (?:does not|doesn't) (?:say|mention|state|specify|provide|contain)",
    re.IGNORECASE,
)
# An answer that declines one part further on has still answered.
_OPENING_CHARACTERS = 120
# Words are compared by so many letters, which passes over most endings.
_STEM = 5
_SHORT_WORD = 3
# Words that tell nothing of what a text is about. In other languages, every word counts.
_FUNCTION_WORDS = frozenset(
    "a an the this that these those it its they their there he she his her i me my we our you your is are was were "  # noqa: SIM905
    "be been do does did has have had can could must shall should will would and or but if so as at by for from "
    "in into of on to with about what which who whom whose when where why how much many name "
    "named called yes no".split()
)
_LEAST_SHARE_IN_PASSAGE = 0.5
# The start of a sentence, unless that goes on about the subject of the one before.
_NEW_SUBJECT = re.compile(r"(?<=[.!?])\s+(?=[A-Z])(?!(?:It|Its|They|Their|He|His|She|Her|This|That|These|Those)\b)")
_WORD_WITHIN_A_SENTENCE = re.compile(r"(?<=[\w,] )\w+")
# In German, which writes each noun with a capital, these words show that a capital is no sign of a name.
_GERMAN_WORDS = re.compile(r"\b(?:und|ist|sind|wird|werden|nicht|für|mit|eine?[mnr]?|das|der)\b")
_LEAST_GERMAN_WORDS = 2
_ONE_AS_A_WORD = re.compile(r"\bone\b", re.IGNORECASE)  # It is more often a pronoun than a number.
_THOUSANDS_COMMA_OR_ZERO_ENDING = re.compile(r",(?=\d{3})|[.:]0+$")
_LEAST_SHARED_WORDS = 0.5
# A question is compared with so many earlier ones for each of its rarest words.
_NEIGHBOURS = 20
_RAREST_WORDS = 3
# A word is a template's if more than half of the questions have it, and more than so many.
_MOST_REWORDINGS = 8
# Two answers that have so many words in common are not alike by chance.
_LONG_ANSWER_WORDS = 4
_NUMBER_WORDS = "zero one two three four five six seven eight nine ten eleven twelve"
_DIGITS = {word: str(number) for number, word in enumerate(_NUMBER_WORDS.split())}


class Pair(NamedTuple):
    question: str
    answer: str
    excerpt: Excerpt | None = None
    rewords: str | None = None
    """The question that this one asks in other words."""


class Sieve:
    """Lets good answers and new questions through, and counts the others in `dropped` by their fault."""

    def __init__(self) -> None:
        self.dropped: Counter[str] = Counter()
        self.failure = ""
        """Why the last failed request had no answer."""
        self._questions: set[str] = set()
        self._seeds_refuse = False

    def drop(self, fault: str) -> bool:
        """Count a fault. It returns False, as each check does for what it drops."""
        self.dropped[fault] += 1
        return False

    def is_whole(self, answer: Answer) -> bool:
        """Whether a reply came, and came to its end."""
        if isinstance(answer, NoAnswer):
            self.failure = answer.cause
            return self.drop("failed")
        if answer.was_cut:
            return self.drop("cut short")
        if answer.was_refused:
            return self.drop("refused")
        if not (answer.content.strip() or answer.tool_calls):
            return self.drop("empty")
        return True

    def is_answer(self, text: str) -> bool:
        """Whether a text is neither empty nor a refusal."""
        if _REFUSAL.search(_opening(text)) and not self._seeds_refuse:
            return self.drop("refused")
        if not text.strip():
            return self.drop("empty")
        return True

    def is_supportable(self, pair: Pair) -> bool:
        """Whether a pair has an answer, and one that its passage may support."""
        if _NOT_IN_THE_PASSAGE.search(_opening(pair.answer)):
            return self.drop("refused")
        return self.is_answer(pair.answer) and (could_be_from_its_passage(pair) or self.drop("unsupported"))

    def note_seed(self, seed: Pair) -> None:
        """Take a seed's question as asked. If a seed declines to answer, so may the new rows."""
        self._questions.add(key_of(tokens_of(seed.question)))
        self._seeds_refuse |= bool(_REFUSAL.search(_opening(seed.answer)))

    def is_new(self, question: str) -> bool:
        """Whether a question differs from the earlier ones in more than case, spacing and punctuation."""
        key = key_of(tokens_of(question))
        if not key:
            return self.drop("empty")
        if key in self._questions:
            return self.drop("duplicate")
        self._questions.add(key)
        return True


def _opening(text: str) -> str:
    return text.replace("\u2019", "'").strip()[:_OPENING_CHARACTERS]


def could_be_from_its_passage(pair: Pair) -> bool:
    """Whether the passage has the question's subject, the answer's numbers and names, and half of its other words.

    This catches what a small teacher would confirm: an invention, a heading for an answer, or two facts spliced.
    """
    question, answer, excerpt, _ = pair
    assert excerpt is not None
    in_passage = _stems(excerpt.passage)
    known = in_passage | _stems(excerpt.title)
    particulars = _numbers(answer)
    if len(set(_GERMAN_WORDS.findall(excerpt.passage))) < _LEAST_GERMAN_WORDS:
        particulars |= _names(answer)
    subject = _content(question) - _numbers(question)
    added = _content(answer) - _content(question)
    is_about_another_subject = len(subject) > 1 and not subject & known
    is_only_the_title = bool(added) and added <= known - in_passage
    if is_about_another_subject or is_only_the_title or not particulars <= known:
        return False
    if _is_spliced(excerpt.passage, (subject - _stems(excerpt.title)) & in_passage, added):
        return False
    telling = {stem for stem in added if len(stem) > _SHORT_WORD or not stem.isascii()}
    return len(telling & known) >= _LEAST_SHARE_IN_PASSAGE * len(telling)


def _is_spliced(passage: str, subject: set[str], added: set[str]) -> bool:
    """Whether the subject is in one sentence, and the answer is a scrap of another that is about something else."""
    sources = [sentence for sentence in map(_content, _NEW_SUBJECT.split(passage)) if sentence & added]
    if not (subject and sources) or any(sentence & subject for sentence in sources):
        return False
    return all(len(sentence & added) < _LEAST_SHARE_IN_PASSAGE * len(sentence) for sentence in sources)


def answers_agree(question: str, answer: str, again: str) -> bool:
    """Whether two answers add the same to a question: a number if both have one, and most words of the shorter."""
    both = answer, again
    numbers = [_numbers(text) - _numbers(question) for text in both]
    are_yes_and_no = {token for text in both for token in tokens_of(text)[:1]} == {"yes", "no"}
    if not again.strip() or are_yes_and_no or (all(numbers) and numbers[0].isdisjoint(numbers[1])):
        return False
    added = [_content(text) - _content(question) for text in both]
    if not any(added):  # The question offers a choice.
        added = list(map(_content, both))
    shorter, longer = sorted(added, key=len)
    return not shorter or len(shorter & longer) > _LEAST_SHARED_WORDS * len(shorter)


def asks_the_same(question: str, rewording: str) -> bool:
    """Whether a rewording is still a question, with the same numbers and a word of the subject."""
    is_a_statement = question.endswith(QUESTION_MARKS) and not rewording.endswith(QUESTION_MARKS)
    subject = _content(question)
    has_drifted = bool(subject) and subject.isdisjoint(_content(rewording))
    return not is_a_statement and not has_drifted and _numbers(rewording) == _numbers(question)


def _names(text: str) -> set[str]:
    capitalised = [word for word in _WORD_WITHIN_A_SENTENCE.findall(text) if word[0].isupper() and len(word) > 1]
    return _stems(" ".join(capitalised))


def _numbers(text: str) -> set[str]:
    return {stem for stem in _stems(_ONE_AS_A_WORD.sub("", text)) if stem[0].isdigit()}


def _content(text: str) -> set[str]:
    return {_stem(token) for token in set(tokens_of(text)) - _FUNCTION_WORDS}


def _stems(text: str) -> set[str]:
    return set(map(_stem, tokens_of(text)))


def _stem(token: str) -> str:
    """The start of a word, or a number in one spelling."""
    token = _DIGITS.get(token, token)
    if token[0].isdigit():
        return _THOUSANDS_COMMA_OR_ZERO_ENDING.sub("", token)
    singular = token.removesuffix("s") if len(token) > _SHORT_WORD else token
    return singular[:_STEM]


def groups_of(pairs: Sequence[Pair], *, are_labels: bool = False) -> list[int]:
    """For each pair, the first whose question it rewords: on request, as a near copy, or with a like answer.

    Beside a like answer, one word or the passage in common is enough, and beside a long one nothing is needed. Many
    unrelated questions have the same label, so those must share most words. No two of the questions may be equal.
    """
    places = {pair.question: place for place, pair in enumerate(pairs)}
    links = [(places[pair.rewords], place) for place, pair in enumerate(pairs) if pair.rewords]
    links += [(copy.first, copy.second) for copy in near_copies([tokens_of(pair.question) for pair in pairs])]
    asked = _own_words([pair.question for pair in pairs])
    answered = _own_words(["" if are_labels else pair.answer for pair in pairs])
    numbers = [_numbers(pair.question) for pair in pairs]

    def ask_the_same(first: int, second: int) -> bool:
        in_questions = asked[first] | asked[second]
        added, other_added = answered[first] - in_questions, answered[second] - in_questions
        if not _are_alike(added, other_added):
            return pairs[first].answer == pairs[second].answer and _are_alike(asked[first], asked[second])
        has_one_passage = pairs[first].excerpt is not None and pairs[first].excerpt == pairs[second].excerpt
        return has_one_passage or bool(asked[first] & asked[second]) or len(added & other_added) >= _LONG_ANSWER_WORDS

    for first, second in _sharing_a_rare_word(asked) | _sharing_a_rare_word(answered):
        if numbers[first] == numbers[second] and ask_the_same(first, second):
            links.append((first, second))
    return components(len(pairs), links)


def _own_words(texts: Sequence[str]) -> list[set[str]]:
    """Each text's words, without those of an instruction or a greeting that most of them have."""
    words = list(map(_content, texts))
    counts = Counter(itertools.chain.from_iterable(words))
    most = max(_MOST_REWORDINGS, len(texts) / 2)
    return [{stem for stem in stems if counts[stem] <= most} for stems in words]


def _sharing_a_rare_word(texts: list[set[str]]) -> set[tuple[int, int]]:
    """The pairs that are worth comparing. Comparing all would take too long for a large log."""
    counts = Counter(itertools.chain.from_iterable(texts))
    having: dict[str, list[int]] = defaultdict(list)
    pairs: set[tuple[int, int]] = set()
    for index, stems in enumerate(texts):
        by_rarity = sorted((counts[stem], stem) for stem in stems if stem in having)
        for _, stem in by_rarity[:_RAREST_WORDS]:
            pairs.update((earlier, index) for earlier in having[stem][-_NEIGHBOURS:])
        for stem in stems:
            having[stem].append(index)
    return pairs


def _are_alike(first: set[str], second: set[str]) -> bool:
    return len(first & second) > _LEAST_SHARED_WORDS * len(first | second)
