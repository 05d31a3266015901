"""The kinds of task that expected answers can set, the scores that suit each, and how a score is named and written."""

from __future__ import annotations

import copy
import functools
import itertools
import json
import math
import re
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from decimal import Decimal
from typing import NamedTuple

import numpy as np

from nbtoolkit.data.chat.answers import final_form
from nbtoolkit.data.chat.row_kinds import is_short, word_count
from nbtoolkit.data.chat.template import with_parsed_arguments
from nbtoolkit.data.messages import ChatMessage
from nbtoolkit.data.records import sorted_json
from nbtoolkit.evaluation.intervals import Measure, RowScores
from nbtoolkit.installing import features

# The kinds of task, as `Evaluation.task` names them.
LABELS = "labels"
JSON = "JSON"
TOOL_CALLS = "tool calls"
SHORT_ANSWERS = "short answers"
FREE_TEXT = "free text"
RAW_TEXT = "raw text"
PROMPTS = "prompts"

# The score of a judge, and the tasks that it decides, where a right answer can have other words than the expected one.
JUDGED = "judged"
JUDGED_TASKS = (FREE_TEXT, SHORT_ANSWERS)

# The titles of the scores that lie between 0 and 1, and then of all built-in scores.
SHARES = {
    JUDGED: "Judged right",
    "preference_accuracy": "Preference accuracy",
    "exact_match": "Exact match",
    "macro_f1": "Macro F1",
    "valid_label": "Valid labels",
    "valid_json": "Valid JSON",
    "json_match": "All fields right",
    "json_fields": "Fields right",
    "tool_call": "Right call",
    "tool_name": "Right tool",
    "tool_arguments": "Right arguments",
    "no_needless_call": "No needless call",
}
TITLES = SHARES | {
    "chrf": "chrF",
    "loss": "Loss",
    "perplexity": "Perplexity",
    "reward": "Reward",
    "preference_margin": "Preference margin",
}
# What DPO and GRPO aim at. Both may raise the loss on the data's own answers.
AIMS = ("preference_accuracy", "reward")
# The scores whose title does not fit into a sentence.
_IN_A_SENTENCE = {
    JUDGED: "the share judged right",
    "json_match": "the share with all fields right",
    "json_fields": "the share of right fields",
    "tool_call": "the share of right calls",
    "no_needless_call": "the share without a needless call",
    "chrf": "the chrF score",
    "loss": "the loss",
    "reward": "the reward",
}
_HIGHEST_PERPLEXITY = 1_000_000

_MOST = 0.8  # The share of the expected answers that makes a kind.
_WORDS_OF_A_PHRASE = 4
_FENCED = re.compile(r"```\w*\s*(.*?)\s*```", re.DOTALL)
# Without leading zeros, which make a code of a number.
_NUMBER = re.compile(r"[-+]?(0|[1-9][0-9]{0,99})(\.[0-9]{1,100})?")
_WHOLE = "(the whole list)"

Fields = dict[str, str]
"""A JSON value made flat: each path, such as "address.city", with its value in one spelling."""
Figures = dict[str, dict[str, float]]
"""For each label or field, its figures by their names."""


class ScoredCall(NamedTuple):
    """A tool call in a form that compares by value. Its arguments are sorted `Fields`."""

    name: str
    arguments: tuple[tuple[str, str], ...]


@dataclass(frozen=True)
class Reply:
    """An answer as it is scored, without its reasoning."""

    text: str
    calls: tuple[ScoredCall, ...] = ()

    @classmethod
    def of(cls, message: ChatMessage) -> Reply:
        """Read an assistant's message. Its calls are sorted, because their order does not matter."""
        calls = []
        for call in with_parsed_arguments(message).get("tool_calls", ()):
            function = call["function"]
            arguments = _fields(json.loads(sorted_json(function["arguments"])))
            calls.append(ScoredCall(function["name"], tuple(sorted(arguments.items()))))
        return cls(final_form(message).scored, tuple(sorted(calls)))


class Task:
    """Tells the kind of task from the `expected` answers, which are given by their rows, and scores replies to them.

    `labels` are those of the rows themselves, if they have any. A few rows rarely repeat one, so `trained_labels`
    count too.
    """

    def __init__(self, expected: Mapping[int, Reply], labels: Collection[str], trained_labels: Collection[str]) -> None:
        texts = [reply.text for reply in expected.values()]
        self._spellings = _number_spellings(texts, trained_labels)
        self._expect(expected)
        known = set(map(self._spelled, trained_labels))
        is_trained_task = 3 * sum(text in known for text in self._texts) >= len(texts)
        self.labels = set(self._texts)
        if is_trained_task:
            self.labels |= known

        are_short = sum(map(is_short, texts)) >= _MOST * len(texts)
        are_like_labels = sum(is_short(text) or text in known for text in texts) >= _MOST * len(texts)
        if not expected:
            self.kind = RAW_TEXT
        elif any(reply.calls for reply in self._expected):
            self.kind = TOOL_CALLS
        elif len(self._objects) >= _MOST * len(texts):
            self.kind = JSON
        elif labels or (is_trained_task and are_like_labels):
            self.kind = LABELS
        elif are_short:
            self.kind = SHORT_ANSWERS
        else:
            self.kind = FREE_TEXT

    def _expect(self, expected: Mapping[int, Reply]) -> None:
        """Set the expected answers. From here on, a "place" is an index into them, and a "row" one into the data."""
        self._rows = np.array(list(expected), int)
        self._expected = list(expected.values())
        self._texts = [self._spelled(reply.text) for reply in self._expected]
        self._objects: dict[int, Fields] = {}  # The answers that are JSON, by their places.
        for place, text in enumerate(self._texts):
            fields = json_fields(text)
            if fields is not None:
                self._objects[place] = fields

    def on_rows(self, rows: Iterable[int]) -> Task:
        """The same task on some of its rows."""
        by_row = dict(zip(self._rows.tolist(), self._expected, strict=True))
        part = copy.copy(self)
        part._expect({row: by_row[row] for row in rows})
        return part

    @property
    def different_answers(self) -> int:
        """How many different answers the rows expect."""
        return len(set(self._texts))

    @property
    def answers_are_phrases(self) -> bool:
        """Whether most answers have several words, as titles do, where names and numbers have few."""
        return 2 * sum(word_count(text) >= _WORDS_OF_A_PHRASE for text in self._texts) > len(self._texts)

    @property
    def field_names(self) -> list[str]:
        """The paths of all fields that the expected JSON answers have."""
        return list(self._rows_with_field())

    def scores(self, replies: Sequence[Reply]) -> dict[str, RowScores]:
        """The scores that suit the task, for one reply to each expected answer."""
        if self.kind == RAW_TEXT:
            return {}
        texts = [self._spelled(reply.text) for reply in replies]
        pairs = list(zip(self._texts, texts, strict=True))
        exact = {"exact_match": self._shares(expected == text for expected, text in pairs)}
        if self.kind == LABELS:
            macro_f1 = RowScores(self._rows, np.array(pairs, object), combine=_macro_f1)
            return exact | {"macro_f1": macro_f1, "valid_label": self._shares(text in self.labels for text in texts)}
        if self.kind == JSON:
            return exact | self._json_scores(texts)
        if self.kind == TOOL_CALLS:
            return self._call_scores(replies) | exact
        if self.kind == SHORT_ANSWERS:
            return exact | _chrf(self._rows, pairs)
        return _chrf(self._rows, pairs)

    def exact_match(self, replies: Sequence[Reply]) -> float | None:
        """The share of replies that have the expected text, whatever the kind of task. None without replies."""
        if not replies:
            return None
        pairs = self._with_expected(reply.text for reply in replies)
        return float(np.mean([expected == answer for expected, answer in pairs]))

    def are_right(self, replies: Sequence[Reply]) -> dict[int, bool]:
        """Whether each reply is right, by its row. Empty for free text, which is never simply right or wrong."""
        if self.kind == FREE_TEXT:
            return {}
        if self.kind == TOOL_CALLS:
            rights = [reply.calls == wanted.calls for reply, wanted in zip(replies, self._expected, strict=True)]
        else:
            rights = [expected == answer for expected, answer in self._with_expected(reply.text for reply in replies)]
        if self.kind == JSON:
            both = self._both_objects([reply.text for reply in replies])
            for place, (wanted, given) in zip(self._objects, both, strict=True):
                rights[place] = given == wanted
        return dict(zip(self._rows.tolist(), rights, strict=True))

    def by_label(self, before: Sequence[str], after: Sequence[str]) -> Figures:
        """Each label's precision, recall and F1, the weakest first. `before` has the base model's answers."""
        if self.kind != LABELS:
            return {}
        base = _LabelCounts(self._with_expected(before))
        tuned = _LabelCounts(self._with_expected(after))
        figures = {}
        for label in sorted(tuned.expected, key=lambda label: (tuned.f1(label), label)):
            figures[label] = {
                "rows": tuned.expected[label],
                "precision": tuned.right[label] / max(1, tuned.given[label]),
                "recall": tuned.right[label] / tuned.expected[label],
                "f1": tuned.f1(label),
                "base_f1": base.f1(label),
            }
        return figures

    def confusions(self, answers: Sequence[str]) -> tuple[tuple[str, str, int], ...]:
        """Each expected label with a wrong answer to it and how often that was given, the commonest first."""
        if self.kind != LABELS:
            return ()
        counts = Counter(self._with_expected(answers)).most_common()
        return tuple((expected, answer, rows) for (expected, answer), rows in counts if expected != answer)

    def by_field(self, before: Sequence[str], after: Sequence[str]) -> Figures:
        """Each JSON field's accuracy, the weakest first. `before` has the base model's answers."""
        if self.kind != JSON:
            return {}
        rows = self._rows_with_field()
        base_right = self._right_by_field(before)
        right = self._right_by_field(after)
        figures = {}
        for name in sorted(rows, key=lambda name: (right[name] / rows[name], name)):
            figures[name] = {
                "rows": rows[name],
                "accuracy": right[name] / rows[name],
                "base_accuracy": base_right[name] / rows[name],
            }
        return figures

    def _rows_with_field(self) -> Counter[str]:
        return Counter(itertools.chain.from_iterable(self._objects.values()))

    def _right_by_field(self, answers: Sequence[str]) -> Counter[str]:
        """For each field, how many answers have its expected value."""
        right: Counter[str] = Counter()
        for wanted, given in self._both_objects(answers):
            right.update(name for name, _ in wanted.items() & (given or {}).items())
        return right

    def _both_objects(self, answers: Sequence[str]) -> list[tuple[Fields, Fields | None]]:
        """The fields of each expected JSON answer, with those of the given answer, or None if that is no JSON.

        A program that expects bare JSON cannot read it inside a code fence, so there it counts as none.
        """
        pairs = []
        for place, wanted in self._objects.items():
            has_needless_fence = _FENCED.fullmatch(answers[place]) and not _FENCED.fullmatch(self._texts[place])
            pairs.append((wanted, None if has_needless_fence else json_fields(answers[place])))
        return pairs

    def _with_expected(self, answers: Iterable[str]) -> list[tuple[str, str]]:
        """Pair each expected text with the given one."""
        return list(zip(self._texts, map(self._spelled, answers), strict=True))

    def _spelled(self, text: str) -> str:
        """Where the answers are numbers, each number in one spelling, so that 1.0 equals 1."""
        return self._spellings.get(Decimal(text), text) if self._spellings and _NUMBER.fullmatch(text) else text

    def _shares(self, values: Iterable[float], places: list[int] | None = None) -> RowScores:
        """Make a score of these values. `places` are those of the answers that they are for, if not for all."""
        return RowScores(self._rows if places is None else self._rows[places], np.fromiter(values, float))

    def _json_scores(self, answers: Sequence[str]) -> dict[str, RowScores]:
        both = self._both_objects(answers)
        places = list(self._objects)
        return {
            "valid_json": self._shares((given is not None for _, given in both), places),
            "json_match": self._shares((given == wanted for wanted, given in both), places),
            "json_fields": self._shares((_share_right(wanted, given) for wanted, given in both), places),
        }

    def _call_scores(self, replies: Sequence[Reply]) -> dict[str, RowScores]:
        """Score the calls where some are expected, and their absence elsewhere. Their order does not matter."""
        calling = [place for place, wanted in enumerate(self._expected) if wanted.calls]
        others = [place for place, wanted in enumerate(self._expected) if not wanted.calls]
        both = [(self._expected[place].calls, replies[place].calls) for place in calling]
        scores = {
            "tool_call": self._shares((given == wanted for wanted, given in both), calling),
            "tool_name": self._shares((_names(given) == _names(wanted) for wanted, given in both), calling),
            "tool_arguments": self._shares((_share_of_arguments(wanted, given) for wanted, given in both), calling),
        }
        if others:
            scores["no_needless_call"] = self._shares((not replies[place].calls for place in others), others)
        return scores


def _number_spellings(texts: Sequence[str], trained_labels: Collection[str]) -> dict[Decimal, str]:
    """If most expected answers are numbers, the first spelling of each number. Otherwise nothing."""
    numbers = [text for text in texts if _NUMBER.fullmatch(text)]
    if len(numbers) < _MOST * len(texts):
        return {}
    spellings: dict[Decimal, str] = {}
    for text in numbers + sorted(filter(_NUMBER.fullmatch, trained_labels)):
        spellings.setdefault(Decimal(text), text)
    return spellings


# JSON and tool calls


def json_fields(text: str) -> Fields | None:
    """The fields of a JSON object or list, which may stand in a code fence. None for any other text."""

    def refuse(constant: str) -> None:
        raise ValueError(f"{constant} is not JSON")

    fenced = _FENCED.fullmatch(text)
    try:
        value = json.loads(fenced[1] if fenced else text, parse_constant=refuse)
        return _fields(value) if isinstance(value, dict | list) else None
    except (ValueError, RecursionError):
        return None


def _fields(value: object, path: str = "") -> Fields:
    """Each value in one spelling, under a path such as "address.city". A list is one value."""
    if not isinstance(value, dict) or (path and not value):
        return {path or _WHOLE: sorted_json(_with_plain_numbers(value))}
    fields: Fields = {}
    for key, item in value.items():
        fields |= _fields(item, f"{path}.{key}" if path else key)
    return fields


def _with_plain_numbers(value: object) -> object:
    """Turn whole floats into integers, because JSON's 2.0 is its 2."""
    if isinstance(value, dict):
        return {key: _with_plain_numbers(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_with_plain_numbers, value))
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _share_right(wanted: Fields, given: Fields | None) -> float:
    """The share of the expected fields that have their expected value."""
    if not wanted:
        return given == wanted
    return len(wanted.items() & (given or {}).items()) / len(wanted)


def _names(calls: Sequence[ScoredCall]) -> list[str]:
    return [call.name for call in calls]


def _share_of_arguments(wanted: Sequence[ScoredCall], given: Sequence[ScoredCall]) -> float:
    """The share of the expected arguments that went to the right tool. A call without any counts as one argument."""

    def arguments(calls: Sequence[ScoredCall]) -> Counter[object]:
        counts: Counter[object] = Counter()
        for call in calls:
            counts.update((call.name, argument) for argument in call.arguments or [None])
        return counts

    expected = arguments(wanted)
    return (expected & arguments(given)).total() / expected.total()


# Labels and free text


class _LabelCounts:
    """How often each label was expected, given, and rightly given, in pairs of (expected, answer)."""

    def __init__(self, pairs: Sequence[tuple[str, str]]) -> None:
        self.expected = Counter(expected for expected, _ in pairs)
        self.given = Counter(answer for _, answer in pairs)
        self.right = Counter(expected for expected, answer in pairs if expected == answer)

    def f1(self, label: str, without: tuple[str | None, str | None] = (None, None)) -> float:
        """A label's F1 score. `without` is one pair to leave out."""
        was_expected = without[0] == label
        was_given = without[1] == label
        expected = self.expected[label] - was_expected
        given = self.given[label] - was_given
        right = self.right[label] - (was_expected and was_given)
        return 2 * right / max(1, expected + given)


def _macro_f1(table: np.ndarray) -> Measure:
    """The mean F1 of the labels that the rows expect. The table has a row of (expected, answer) for each."""
    pairs = [(expected, answer) for expected, answer in table]
    counts = _LabelCounts(pairs)
    total = sum(map(counts.f1, counts.expected))

    @functools.cache
    def without(pair: tuple[str, str]) -> float:
        """The macro F1 of all rows but one. Only the labels in that row's pair change."""
        change = sum(counts.f1(label, pair) - counts.f1(label) for label in set(pair) & counts.expected.keys())
        was_only_row_of_label = counts.expected[pair[0]] == 1
        return (total + change) / max(1, len(counts.expected) - was_only_row_of_label)

    return Measure.jackknifed(total / len(counts.expected), map(without, pairs))


def _chrf(rows: np.ndarray, pairs: Sequence[tuple[str, str]]) -> dict[str, RowScores]:
    """Each answer's chrF, from 0 to 100. It goes by characters, so it suits every language."""
    if not features.installed("sacrebleu"):
        return {}
    from sacrebleu.metrics import CHRF

    chrf = CHRF()
    scores = (chrf.sentence_score(answer, [expected]).score for expected, answer in pairs)
    return {"chrf": RowScores(rows, np.fromiter(scores, float), is_share=False)}


# How a score is named and written


def score_title(name: str, task: str) -> str:
    """A score's name as the heading of a row or column."""
    if name == "exact_match" and task == LABELS:
        return "Accuracy"
    return TITLES.get(name, "Your metric" if name == "metric" else name)


def score_in_sentence(name: str, task: str) -> str:
    """A score's name as the subject of a sentence."""
    if name not in TITLES:
        return "your metric"
    return _IN_A_SENTENCE.get(name) or score_title(name, task).lower()


def format_score(name: str, number: float) -> str:
    if name in SHARES:
        return f"{number:.1%}"
    return f"{number:.1f}" if name == "chrf" else f"{number:.3f}"


def format_change(name: str, number: float) -> str:
    """A change of a score, with its sign. A share changes by percentage points."""
    if name in SHARES:
        return f"{100 * number:+.1f}"
    return f"{number:+.1f}" if name == "chrf" else f"{number:+.3f}"


def format_interval(name: str, low: float, high: float) -> str:
    if not math.isfinite(high - low):
        return "unknown"
    unit = " points" if name in SHARES else ""
    return f"{format_change(name, low)} to {format_change(name, high)}{unit}"


def format_perplexity(number: float) -> str:
    return f"{number:,.2f}" if number < _HIGHEST_PERPLEXITY else f"over {_HIGHEST_PERPLEXITY:,}"
