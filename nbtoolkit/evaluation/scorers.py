"""The scorers of an evaluation. Each takes one model's answers, and gives scores row by row.

There is one for the task's scores, the loss, rewards, preferences, and each metric that the user gives. judge.py has
the judge's.
"""

from __future__ import annotations

import copy
import inspect
import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol, SupportsFloat

import numpy as np

from nbtoolkit.common.errors import ToolkitError
from nbtoolkit.data import Data, Pairs, Prompts
from nbtoolkit.data.chat.answers import Answer, final_form
from nbtoolkit.data.records import counted, shortened
from nbtoolkit.evaluation.intervals import RowScores
from nbtoolkit.evaluation.questions import Question
from nbtoolkit.evaluation.tasks import TITLES, Reply, Task
from nbtoolkit.events import Listener, Note
from nbtoolkit.methods.rewards import Rewards, as_list
from nbtoolkit.model.endpoint import NoAnswer
from nbtoolkit.model.generation import ModelResponder, Responder
from nbtoolkit.step.scoring import pair_log_probs, row_losses

Metric = Callable[..., float | None]
"""A user's function that scores one answer."""

# A pair whose log-probabilities have moved less than this is a tie: a change of rounding size is no preference.
_LEAST_PREFERENCE = 0.01
# What a metric's first two parameters get.
_BY_POSITION = ("answer", "expected")


@dataclass(frozen=True)
class ModelAnswers:
    """One model's answers to the questions. `data` has the rows as that model is prompted."""

    responder: Responder
    """An Endpoint is no ModelResponder: it gives text alone, without tokens or their probabilities."""
    data: Data
    questions: Sequence[Question]
    answers: Sequence[Answer]
    progress: Listener

    @property
    def failed_rows(self) -> set[int]:
        """The rows for which an Endpoint gave no answer."""
        pairs = zip(self.questions, self.answers, strict=True)
        return {question.row for question, answer in pairs if isinstance(answer, NoAnswer)}


class Scorer(Protocol):
    def score(self, answered: ModelAnswers) -> dict[str, RowScores]:
        """Each score's name, and its value for the rows that it applies to."""


@dataclass(frozen=True)
class TaskScorer:
    """Compares the answers with the expected ones: accuracy, JSON fields, tool calls or chrF."""

    task: Task

    def score(self, answered: ModelAnswers) -> dict[str, RowScores]:
        pairs = zip(answered.questions, answered.answers, strict=True)
        return self.task.scores([Reply.of(answer.message) for question, answer in pairs if question.expected])


@dataclass
class LossScorer:
    """The loss of each row's trained tokens. What tokenising finds is reported for the first model only."""

    _has_warned: bool = False

    def score(self, answered: ModelAnswers) -> dict[str, RowScores]:
        responder = answered.responder
        if not isinstance(responder, ModelResponder):
            return {}
        examples = responder.model.tokenized(answered.data, answered.progress, responder.kinds)
        if not self._has_warned:
            for warning in examples.warnings():
                answered.progress(Note(warning, "warning"))
        self._has_warned = True
        with responder.computing() as stepper, stepper.installed():
            losses = row_losses(stepper, examples, range(len(examples)), answered.progress)
        # A conversation with several answers may have become several examples.
        rows, row_of_example = np.unique(examples.source_rows, return_inverse=True)
        sums = np.bincount(row_of_example, losses)
        tokens = np.bincount(row_of_example, examples.trained_counts)
        return {"loss": RowScores(rows, sums, is_share=False, counts=tokens)}


@dataclass(frozen=True)
class RewardScorer:
    """The reward functions' scores of the answers, cut where GRPO cuts them."""

    rewards: Rewards
    prompts: Prompts
    weights: Sequence[float] | None
    steps: int | None
    """Those of training, for the `trainer_state` that the functions get."""
    encode: Callable[[str], list[int]]
    """Gives the `completion_ids` of an Endpoint's answer."""

    def __post_init__(self) -> None:
        if self.weights is not None and len(self.weights) != len(self.rewards.names):
            raise ToolkitError(
                f"The run weighs {len(self.weights)} rewards, and {len(self.rewards.names)} are given. Give them all."
            )
        self.rewards.require_columns(self.prompts)

    def score(self, answered: ModelAnswers) -> dict[str, RowScores]:
        from transformers import TrainerState

        pairs = zip(answered.questions, answered.answers, strict=True)
        by_row = {question.row: answer for question, answer in pairs}
        asked = [prompt for prompt in self.prompts.prompts if prompt.row in by_row]
        if not asked:
            return {}
        answers = [by_row[prompt.row] for prompt in asked]
        if isinstance(answered.responder, ModelResponder):
            tokens = [answer.tokens[: prompt.limit] for answer, prompt in zip(answers, asked, strict=True)]
            answers = [answered.responder.read(ids, prompt.tools) for ids, prompt in zip(tokens, asked, strict=True)]
        else:
            tokens = list(map(self.encode, answers))
        state = TrainerState(global_step=self.steps or 0, max_steps=self.steps)
        table = np.array(self.rewards(asked, answers, tokens, self.prompts.columns, state))  # (answers, functions)
        rows = np.array([prompt.row for prompt in asked])
        weighted = table if self.weights is None else table * np.array(self.weights)
        scores = {"reward": RowScores(rows, np.nansum(weighted, axis=1), is_share=False)}
        if len(self.rewards.names) > 1:
            for name, values in zip(self.rewards.names, table.T, strict=True):
                applies = ~np.isnan(values)
                scores[f"rewards/{name}"] = RowScores(rows[applies], values[applies], is_share=False)
        return scores


@dataclass
class PreferenceScorer:
    """How far a model has moved towards the chosen answers of pairs, measured from DPO's reference model."""

    pairs: Pairs
    reference: ModelResponder
    beta: float
    _reference_leads: np.ndarray | None = field(default=None, init=False)

    def score(self, answered: ModelAnswers) -> dict[str, RowScores]:
        """The reference and the base model have not moved, so all their pairs tie. A tie is half right."""
        responder = answered.responder
        if not isinstance(responder, ModelResponder) or responder.model.digest != self.reference.model.digest:
            return {}  # Another base model has another reference.
        gains = np.zeros(len(self.pairs))
        if responder is not self.reference and responder.uses_adapter:
            if self._reference_leads is None:
                self._reference_leads = self._leads(self.reference, answered.progress)
            gains = self._leads(responder, answered.progress) - self._reference_leads
        wins = np.where(np.abs(gains) < _LEAST_PREFERENCE, 0.5, gains > 0)
        return {
            "preference_accuracy": RowScores(self.pairs.source_rows, wins),
            "preference_margin": RowScores(self.pairs.source_rows, self.beta * gains, is_share=False),
        }

    def _leads(self, responder: ModelResponder, progress: Listener) -> np.ndarray:
        """For each pair, the log-probability of the chosen answer minus that of the rejected one."""
        with responder.computing() as stepper, stepper.installed():
            sides = pair_log_probs(stepper, self.pairs, range(len(self.pairs)), progress)
        return np.array([chosen.sum(dtype=float) - rejected.sum(dtype=float) for chosen, rejected in sides])


class MetricScorer:
    """Calls a metric for each answer. `columns` has each row's columns by their names."""

    def __init__(
        self, name: str, metric: Metric, columns: Sequence[Mapping[str, object]], *, has_answers: bool
    ) -> None:
        self._name = name
        self._metric = metric
        self._columns = columns
        self._column_names = list(dict.fromkeys(itertools.chain.from_iterable(columns)))
        known = list(dict.fromkeys([*_BY_POSITION, "prompt", "row", *self._column_names]))
        self._positional, self._keywords = _arguments_of(name, metric, known, has_answers=has_answers)

    def score(self, answered: ModelAnswers) -> dict[str, RowScores]:
        """A row on which the metric fails, or gives None, has no score."""
        values: dict[int, float] = {}
        failures = []
        for question, answer in zip(answered.questions, answered.answers, strict=True):
            offered = self._offered_arguments(question, answer)
            positional = [offered[name] for name in self._positional]
            keywords = {name: offered[name] for name in self._keywords}
            try:
                result = self._metric(*positional, **keywords)
                if result is not None:
                    values[question.row] = _as_number(result)
            except Exception as error:  # The user's function can fail in any way.
                failures.append(f"data[{question.row}]: {type(error).__name__}: {shortened(str(error), width=150)}")
        if failures:
            count = f"{len(failures):,} of {counted(len(answered.answers), 'answer')}"
            message = f"{_subject(self._name)} failed on {count}, which it leaves out. The first is {failures[0]}."
            answered.progress(Note(message, "warning"))
        scores = np.array(list(values.values()), float)
        is_share = bool(np.isin(scores, (0, 1)).all())
        return {self._name: RowScores(np.array(list(values), int), scores, is_share=is_share)}

    def _offered_arguments(self, question: Question, answer: Answer) -> dict[str, object]:
        """All that the metric may ask for. The columns are copies, because it may change them."""
        columns = self._columns[question.row]
        row = {name: copy.deepcopy(columns.get(name)) for name in self._column_names}
        return {
            "row": row,
            **row,
            "prompt": question.prompt,
            "answer": final_form(answer.message).scored,
            "expected": question.expected.text if question.expected else "",
        }


def metrics_by_name(given: object) -> dict[str, Metric]:
    """Check and name the `metric` argument of `evaluate`: one function, a list of them, or a dict of names to them.

    The names are distinct, and none is that of a built-in score.
    """
    if isinstance(given, Mapping):
        items = [(str(name), function) for name, function in given.items()]
    else:
        items = [(getattr(function, "__name__", "<lambda>"), function) for function in as_list(given)]
    metrics: dict[str, Metric] = {}
    for name, function in items:
        if not callable(function):
            raise ToolkitError(
                f"metric is {given!r:.80}, but must be a function of (answer, expected) that returns a number, "
                "a list of such functions, or a dict of names to them."
            )
        if name == "<lambda>":
            name = "metric"
        elif name in TITLES:
            name = f"your_{name}"
        if name in metrics:
            name = f"{name}_{len(metrics) + 1}"
        metrics[name] = function
    return metrics


def _as_number(result: object) -> float:
    if not isinstance(result, SupportsFloat) or not math.isfinite(result):
        raise ValueError(f"it returned {result!r:.60}, but must return a number or a bool")
    return float(result)


def _arguments_of(name: str, metric: Metric, known: list[str], *, has_answers: bool) -> tuple[list[str], list[str]]:
    """The names of what a metric gets by position, and by keyword.

    Its first two parameters get the answer and the expected one, whatever they are called, unless they are called
    `prompt` or `row`. Where the rows have no answers, the second may also name a column. All others go by their names.
    """
    try:
        parameters = list(inspect.signature(metric).parameters.values())
    except ValueError:  # Some built-in functions do not tell.
        return list(_BY_POSITION), []
    names = {parameter.name for parameter in parameters}
    unclaimed = list(_BY_POSITION)
    positional: list[str] = []
    keywords: list[str] = []
    for place, parameter in enumerate(parameters):
        is_leading = place < len(_BY_POSITION) and parameter.kind is not parameter.KEYWORD_ONLY
        names_a_column = place > 0 and parameter.name in known and not has_answers
        if parameter.kind is parameter.VAR_POSITIONAL:
            if is_leading:
                positional += unclaimed
        elif parameter.kind is parameter.VAR_KEYWORD:
            keywords += [other for other in known if other not in {*positional, *names, "row"}]
        elif is_leading:
            goes_by_name = parameter.name in ("prompt", "row") or names_a_column
            positional.append(parameter.name if goes_by_name else unclaimed.pop(0))
        elif parameter.name in known and parameter.kind is parameter.POSITIONAL_ONLY:
            positional.append(parameter.name)
        elif parameter.name in known:
            keywords.append(parameter.name)
        elif parameter.default is parameter.empty:
            raise ToolkitError(
                f"{_subject(name)} takes {parameter.name!r}, which the data lacks. It can take: {', '.join(known)}."
            )
    return positional, keywords


def _subject(name: str) -> str:
    """A metric as the subject of a sentence."""
    return "The metric" if name == "metric" else f"The metric {name}"
