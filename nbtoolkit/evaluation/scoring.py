"""`evaluate`: each model answers the rows, every Scorer scores the answers, and the changes are judged."""

from __future__ import annotations

import dataclasses
import math
import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeVar, cast

from nbtoolkit.adapters.peft_adapter import PeftAdapter
from nbtoolkit.common.errors import ToolkitError, count, switch
from nbtoolkit.common.messages import if_typed, setting
from nbtoolkit.data import Data, Pairs, Prompts, RowKinds
from nbtoolkit.data.chat.answers import Answer, final_form
from nbtoolkit.data.chat.pairs import has_pairs
from nbtoolkit.data.chat.prompts import reward_columns
from nbtoolkit.evaluation import tasks, verdicts
from nbtoolkit.evaluation.advice import TrainingFacts
from nbtoolkit.evaluation.baselines import baseline_replies, passages_of
from nbtoolkit.evaluation.forgetting import Forgetting, check_forgetting
from nbtoolkit.evaluation.intervals import Change, RowScores, changes, restricted_to
from nbtoolkit.evaluation.judge import Judge, JudgeScorer
from nbtoolkit.evaluation.questions import (
    ROOM_FOR_A_SENTENCE,
    Question,
    answer_limits,
    has_answers,
    questions_of,
    room_to_reason,
)
from nbtoolkit.evaluation.scorers import (
    LossScorer,
    Metric,
    MetricScorer,
    ModelAnswers,
    PreferenceScorer,
    RewardScorer,
    Scorer,
    TaskScorer,
    metrics_by_name,
)
from nbtoolkit.evaluation.scores import Baseline, Breakdown, Evaluation, Scores, places_of
from nbtoolkit.evaluation.tasks import Reply, Task
from nbtoolkit.evaluation.thresholds import Classified
from nbtoolkit.evaluation.trained_rows import TrainedRows
from nbtoolkit.events import Listener, Note
from nbtoolkit.installing import features
from nbtoolkit.methods import method_named
from nbtoolkit.methods.rewards import Rewards
from nbtoolkit.model.endpoint import Endpoint, check_failures
from nbtoolkit.model.generation import Conversation, ModelResponder
from nbtoolkit.model.handle import Model
from nbtoolkit.model.teachers import Teacher
from nbtoolkit.pretrained import hub

# Whom a model is compared with, in the verdict's words.
BASE = "the base model"
PARENT = "the run that it went on from"
OTHER = "the other model"

# The tokens of an answer that no expected answer gives a limit for.
_ROOM_FOR_A_METRIC = 256
_ROOM_FOR_A_REWARD = 512  # As in GRPO's training by default.
# A model that seldom writes a label spreads its probability over all of them, and `classify` must score nearly each in
# full. That could take many times as long as the rest of the evaluation, so it gets only so many rows times labels.
_KNOWS_THE_LABELS = 0.5
_MOST_SCORED_IN_FULL = 20_000
# Answers about documents repeat where a question is reworded. Only so few different ones are labels, as yes and no are.
_MOST_LABELS_OF_DOCUMENTS = 5

T = TypeVar("T")


@dataclass(frozen=True)
class TrainingHistory:
    """What is known of the training of the model that is evaluated."""

    training: TrainingFacts | None = None
    parent: PeftAdapter | None = None
    """The adapter of `start_from`."""
    parent_is_gone: bool = False
    trained_rows: TrainedRows | None = None
    """With those of the model that it is compared with."""
    knows_own_rows: bool = True
    """False for another trainer's adapter, and for a run that has no digests."""
    read_training_data: Callable[[], Data | None] = lambda: None
    """Gives the training rows themselves, if they are at hand. Only some baselines need them."""
    data_fingerprint: str | None = None
    """All that a run of format 1 or 2 knows of its rows."""
    replay: float | None = None
    """The share of replayed rows, which "auto" may have made 0. None unless the run asked for replay."""


@dataclass(frozen=True)
class _ScoredAnswers:
    """One model's answers, and their scores row by row."""

    answered: ModelAnswers
    scores: dict[str, RowScores]


def evaluate(
    model: Model,
    data: Data,
    history: TrainingHistory,
    progress: Listener,
    *,
    against: Model | PeftAdapter | Endpoint | None = None,
    judge: Judge | None = None,
    metric: object = None,
    max_new_tokens: int | None = None,
    forgetting: bool = True,
    rewards: object = None,
) -> Evaluation:
    """Score the model, its base and what it is compared with. `pipeline.evaluate` describes the options.

    The caller reserves the models. An adapter as `against` must fit in the place of the model's own.
    """
    checks_forgetting = switch("forgetting", forgetting) and model.has_adapter
    if max_new_tokens is not None:
        count("max_new_tokens", max_new_tokens)
    if isinstance(against, Model):  # Before the other models have taken their time.
        against.require_sight(data.images[:1])
    evaluator = _Evaluator(model, data, history, metrics_by_name(metric), rewards, judge, max_new_tokens, progress)
    # An Endpoint goes first, so that a wrong address or key costs no time.
    of_endpoint = evaluator.result_of_endpoint(against) if isinstance(against, Endpoint) else None
    tuned = evaluator.result_of(evaluator.tuned)
    base = evaluator.result_of(evaluator.base) if model.has_adapter else tuned
    if against is not None:
        before = of_endpoint or evaluator.result_of(evaluator.responder_for(cast("Model | PeftAdapter", against)))
        compared_with = OTHER
    elif evaluator.parent:
        before = evaluator.result_of(evaluator.parent)
        compared_with = PARENT
    else:
        before = base
        compared_with = BASE
    forgotten = evaluator.forgetting() if checks_forgetting else None
    return evaluator.judged(tuned, base, before, compared_with, forgotten)


class _Evaluator:
    """The questions and the scorers of one evaluation, which are the same for each model."""

    def __init__(
        self,
        model: Model,
        data: Data,
        history: TrainingHistory,
        metrics: dict[str, Metric],
        rewards: object,
        judge: Judge | None,
        max_new_tokens: int | None,
        progress: Listener,
    ) -> None:
        self._model = model
        self._given = data
        self._data = model.trained.prompted(data)  # With the system prompt and the prompt template of training.
        self._history = history
        self._metrics = metrics
        self._max_new_tokens = max_new_tokens
        self._progress = progress
        self.tuned = ModelResponder(model, _kinds(model, data))
        self.base = dataclasses.replace(self.tuned, uses_adapter=False)
        self.parent = self.responder_for(history.parent) if history.parent else None

        self._rewards = self._reward_scorer(rewards)
        self._has_answers = has_answers(self._data)
        takes_prompts = self._rewards is not None or (bool(metrics) and not self._has_answers)
        self._questions = questions_of(self._data, self.tuned, progress, needs_answer=not takes_prompts)
        self._passages = passages_of(data, self._questions)
        self._task = self._task_of_the_rows()
        self._judge = JudgeScorer(judge, self._questions, progress) if judge else None
        self._scorers = self._all_scorers()

    def responder_for(self, other: Model | PeftAdapter) -> ModelResponder:
        """What answers for another model, or for another adapter in the place of the model's own."""
        if isinstance(other, Model):
            return ModelResponder(other, _kinds(other, self._given))
        kinds = other.trained.kinds if other.trained.kinds.reasoning else self.tuned.kinds
        return ModelResponder(self._model, kinds, other_weights=other)

    def result_of(self, responder: ModelResponder) -> _ScoredAnswers:
        """A model's answers and their scores. It is prompted as it was trained, or else as the tuned model is."""
        trained = responder.other_weights.trained if responder.other_weights else responder.model.trained
        data = trained.prompted(self._given) if trained.base or trained.system else self._data
        conversations = [question.conversation_in(data) for question in self._questions]
        answers = responder.answer(conversations, self._limits(responder), self._progress)
        return self._scored(ModelAnswers(responder, data, self._questions, answers, self._progress))

    def result_of_endpoint(self, endpoint: Endpoint) -> _ScoredAnswers:
        """An Endpoint's answers and their scores. It is prompted as the tuned model is."""
        if not self._questions:
            raise ToolkitError("An Endpoint has no loss, so it cannot be compared on raw text. Give rows with prompts.")
        teacher = Teacher(endpoint, None)
        conversations = [question.conversation_in(self._data) for question in self._questions]
        answers = teacher.answer(conversations, self._limits(self.tuned), self._progress)
        check_failures(answers, self._progress)
        return self._scored(ModelAnswers(teacher, self._data, self._questions, answers, self._progress))

    def _scored(self, answered: ModelAnswers) -> _ScoredAnswers:
        """Give the answers to each scorer. A request that failed is no wrong answer, so its row has no score."""
        scores: dict[str, RowScores] = {}
        for scorer in self._scorers:
            scores |= scorer.score(answered)
        scores = restricted_to(scores, set(range(len(self._data))) - answered.failed_rows)
        if not scores:
            raise ToolkitError(f"No row of {self._data.origin.name} could be scored. Give rows that have answers.")
        return _ScoredAnswers(answered, scores)

    def forgetting(self) -> Forgetting:
        """Ask the base and the tuned model the general questions."""
        room = room_to_reason(self.tuned.chat, self._questions)
        labels = [*self._model.trained.kinds.labels, *self._labels]
        return check_forgetting(self.base, self.tuned, labels, reasons=room > 0, progress=self._progress)

    def judged(
        self,
        tuned: _ScoredAnswers,
        base: _ScoredAnswers,
        before: _ScoredAnswers,
        compared_with: str,
        forgotten: Forgetting | None,
    ) -> Evaluation:
        """The Evaluation: scores on all rows, and the baselines and the verdict on those that were not trained on."""
        rows, is_mostly_text = self._judged_rows(tuned)
        unseen = rows - self._trained_rows(rows)
        deciding_rows = unseen or rows
        baselines = {} if is_mostly_text else self._baselines(unseen)
        judge = self._judge.report if self._judge else None
        deciding = restricted_to(tuned.scores, deciding_rows)
        if is_mostly_text or not self._deciding_judge:
            deciding.pop(tasks.JUDGED, None)
        over_baselines = {name: changes(scores, deciding) for name, scores in baselines.items()}
        earlier = {} if before is tuned else before.scores

        scores = self._scores(tuned)
        base_scores = self._scores(base)
        base_texts = self._with_expected(base_scores.answers)
        texts = self._with_expected(scores.answers)
        by_field = self._task.by_field(base_texts, texts)
        confusions = self._task.confusions(texts)
        cut_short = self._cut_short(tuned, scores)
        judged_task = self._task.on_rows(question.row for question in self._answerable(deciding_rows))

        evidence = verdicts.Evidence(
            task=tasks.RAW_TEXT if is_mostly_text else scores.task,
            scores={name: values.measure().value for name, values in deciding.items()},
            changes=changes(earlier, deciding),
            compared_with=compared_with,
            rows=len(deciding_rows),
            is_untrained=before is tuned,
            trained_rows=len(rows - unseen),
            are_all_trained=not unseen,
            knows_trained_rows=self._history.knows_own_rows,
            over_baselines=over_baselines,
            is_against_another=compared_with == OTHER,
            different_answers=judged_task.different_answers,
            answers_are_phrases=self._task.answers_are_phrases,
            parent_is_gone=self._history.parent_is_gone and compared_with == BASE,
            cut_short=len(cut_short & deciding_rows),
            has_forgotten=bool(forgotten and forgotten.flagged),
            takes_replay=method_named(self._model.plan.method).has_token_loss,
            replay=self._history.replay,
            has_parent=self._history.parent is not None or self._history.parent_is_gone,
            confusions=[confusion for confusion in confusions if confusion[1] in self._task.labels],
            weakest_field=next((name for name, row in by_field.items() if row["accuracy"] < 1), None),
            training=self._history.training,
            against_the_judge=judge.objection if judge else "",
        )
        verdict = verdicts.Verdict(evidence)

        return Evaluation(
            **vars(scores),
            base=base_scores,
            before=base_scores if before is base else self._scores(before),
            compared_with=compared_with,
            prompts=tuple(question.prompt for question in self._questions),
            images=tuple(question.images for question in self._questions) if self._data.images else (),
            expected=tuple(question.expected.text if question.expected else "" for question in self._questions),
            places=places_of(self._given, [question.row for question in self._questions]),
            classified=self._classified(tuned, unseen),
            model=self._model.plan.model,
            run_directory=self._model.run_directory,
            data_name=self._data.origin.name,
            rows=len(rows),
            trained_rows=evidence.trained_rows,
            intervals={name: (change.low, change.high) for name, change in changes(earlier, tuned.scores).items()},
            counted_rows={name: len(values.rows) for name, values in tuned.scores.items()},
            by_label=Breakdown("Label", self._task.by_label(base_texts, texts)),
            by_field=Breakdown("Field", by_field),
            confusions=confusions,
            forgetting=forgotten,
            judge=judge,
            baseline_details=self._baseline_details(over_baselines),
            outcome=verdict.outcome,
            verdict=verdict.text,
            deciding_score=verdict.deciding_score,
            deciding_value=evidence.scores[verdict.deciding_score],
        )

    # Choosing the scorers

    def _reward_scorer(self, given: object) -> RewardScorer | None:
        """The scorer for the rewards that were `given`, or else for those of training. None if there are none."""
        model = self._model
        rewards: Rewards | None
        if given is not None:
            rewards = Rewards((), given)
        else:
            rewards = model.rewards if model.has_adapter else Rewards(model.plan.rewards)
        method = method_named(model.plan.method)
        if not rewards:
            if method.uses_rewards:
                self._report_unknown_rewards()
            return None
        options = method.options(model.plan.settings)
        answer_tokens = self._max_new_tokens or options.get("max_completion_length", _ROOM_FOR_A_REWARD)
        max_length = model.plan.recipe.max_length
        most_tokens = hub.context_length(model.module.config) if max_length == "auto" else max_length
        chat = model.chat_format_for(self.tuned.kinds)
        prompts = Prompts(self._data, chat, answer_tokens=answer_tokens, most_tokens=most_tokens)
        return RewardScorer(rewards, prompts, options.get("reward_weights"), model.plan.steps, chat.encode_text)

    def _report_unknown_rewards(self) -> None:
        """Warn that a reopened run lacks its reward functions, or raise if that leaves nothing to score."""
        advice = if_typed(" Pass them as " + setting("rewards=") + ".")
        problem = "The reward is not scored, because the run's functions are not known." + advice
        if not (has_answers(self._data) or self._metrics):
            raise ToolkitError(f"{self._data.origin.name} has no answers to compare with. " + problem)
        self._progress(Note(problem, "warning"))

    def _preference_scorer(self) -> PreferenceScorer | None:
        """The scorer for a model that was trained on pairs, if these rows are pairs too."""
        model = self._model
        method = method_named(model.plan.method)
        if not (method.needs_pairs and model.has_adapter and has_pairs(self._data)):
            return None
        if self._history.parent_is_gone:
            lost = "they are measured against the adapter of start_from, which is gone or has changed"
            self._progress(Note(f"The preferences are not scored, because {lost}.", "warning"))
            return None
        pairs = model.examples(self._data, self._progress, self.tuned.kinds)
        assert isinstance(pairs, Pairs)
        # The first warnings are those about the data itself, which the loss reports.
        for warning in pairs.warnings()[len(self._data.origin.warnings()) :]:
            self._progress(Note(warning, "warning"))
        return PreferenceScorer(pairs, self.parent or self.base, method.options(model.plan.recipe)["beta"])

    def _task_of_the_rows(self) -> Task:
        expected = {question.row: question.expected for question in self._questions if question.expected}
        trained_labels = set(self._model.trained.kinds.labels)
        if self._history.trained_rows:  # Of many labels, most may have had only one training row.
            trained_labels |= self._history.trained_rows.short_answers_among(reply.text for reply in expected.values())
        is_about_documents = len(self._passages) > len(expected) / 2
        are_facts = is_about_documents and len(set(expected.values())) > _MOST_LABELS_OF_DOCUMENTS
        task = Task(expected, (), ()) if are_facts else Task(expected, self._data.kinds.labels, trained_labels)
        if task.kind == tasks.FREE_TEXT and not features.installed("sacrebleu"):
            self._progress(Note("Free text gets no chrF score. For that, run `pip install sacrebleu`.", "warning"))
        return task

    def _all_scorers(self) -> list[Scorer]:
        """The scorers that apply, in the order in which the scores are shown."""
        aim = self._rewards or self._preference_scorer()
        scorers: list[Scorer] = [aim] if aim else []
        scorers.append(TaskScorer(self._task))
        if self._judge:
            scorers.insert(0 if self._deciding_judge else len(scorers), self._judge)
        columns = reward_columns(self._data) if self._metrics else []
        for name, metric in self._metrics.items():
            scorers.append(MetricScorer(name, metric, columns, has_answers=self._has_answers))
        if self._has_answers or not self._questions:
            scorers.append(LossScorer())
        return scorers

    # Answering

    @property
    def _labels(self) -> list[str]:
        return sorted(self._task.labels) if self._task.kind == tasks.LABELS else []

    def _limits(self, responder: ModelResponder) -> list[int]:
        """The most tokens that a model may write for each question."""
        if self._max_new_tokens:
            return [self._max_new_tokens] * len(self._questions)
        is_judged = self._judge is not None and self._task.kind in tasks.JUDGED_TASKS
        least = 0
        if self._metrics:
            least = _ROOM_FOR_A_METRIC
        elif is_judged:
            least = ROOM_FOR_A_SENTENCE
        limits = answer_limits(responder.chat, self._questions, self._labels, least)
        if self._rewards is None:
            return limits
        for_rewards = {prompt.row: prompt.limit for prompt in self._rewards.prompts.prompts}
        return [
            max(for_rewards.get(question.row, 1), limit if question.expected or self._metrics else 0)
            for question, limit in zip(self._questions, limits, strict=True)
        ]

    def _classified(self, tuned: _ScoredAnswers, unseen: set[int]) -> tuple[Classified, ...]:
        """What `classify` gives for each question, if the task is one of labels. Only `unseen` rows are judged."""
        if not self._labels:
            return ()
        # The labels that `classify` has by default, if they are this task's. Other ones would change each confidence.
        labels = list(self._model.trained.kinds.labels)
        if self._task.labels.isdisjoint(labels):
            labels = [label for label in self._labels if label.strip()]
        conversations = [question.conversation_in(tuned.answered.data) for question in self._questions]
        if tuned.scores["valid_label"].measure().value < _KNOWS_THE_LABELS:
            order = random.Random(0).sample(range(len(conversations)), len(conversations))
            order.sort(key=lambda index: self._questions[index].row not in unseen)
            for index in order[_MOST_SCORED_IN_FULL // len(labels) :]:
                conversations[index] = Conversation([])
        given = self.tuned.classify(conversations, labels, self._limits(self.tuned), self._progress)
        rights = self._task.are_right(self._with_expected([Reply(str(label)) for label in given]))
        return tuple(
            Classified(str(label), label.confidence, rights.get(question.row) if question.row in unseen else None)
            for question, label in zip(self._questions, given, strict=True)
        )

    # Judging

    @property
    def _deciding_judge(self) -> JudgeScorer | None:
        """The judge, if the verdict goes by it. Labels, JSON and calls are read by programs, so they must be exact."""
        is_trusted = self._judge is not None and not self._judge.report.objection
        return self._judge if is_trusted and self._task.kind in tasks.JUDGED_TASKS else None

    def _judged_rows(self, tuned: _ScoredAnswers) -> tuple[set[int], bool]:
        """The rows that the verdict is about, and whether their loss must decide because too few are questions."""
        asked = {question.row for question in self._questions}
        if "loss" not in tuned.scores or len(asked) >= verdicts.FEW_ROWS:
            return asked, False
        with_loss = set(tuned.scores["loss"].rows.tolist())
        if len(with_loss - asked) > len(asked):
            return asked | with_loss, True
        return asked, False

    def _answerable(self, rows: set[int]) -> list[Question]:
        """The questions of these rows that have an expected answer."""
        return [question for question in self._questions if question.expected and question.row in rows]

    def _with_expected(self, values: Sequence[T]) -> list[T]:
        """Of one value for each question, those of the questions that have an expected answer."""
        return [value for value, question in zip(values, self._questions, strict=True) if question.expected]

    def _scores(self, result: _ScoredAnswers) -> Scores:
        """One model's result as the user sees it."""
        answers = result.answered.answers
        values = {name: scores.measure().value for name, scores in result.scores.items()}
        replies = self._with_expected([Reply.of(answer.message) for answer in answers])
        grades = self._judge.grades(result.answered) if self._judge else ()
        failed = result.answered.failed_rows
        rights: dict[int, bool | None]
        if self._deciding_judge:
            rights = {asked.row: grade.is_right for asked, grade in zip(self._questions, grades, strict=True) if grade}
        else:
            rights = {row: right for row, right in self._task.are_right(replies).items() if row not in failed}
        per_answer = {}
        for name, scores in result.scores.items():
            if name in self._metrics or name.startswith("reward"):
                by_row = dict(zip(scores.rows.tolist(), scores.values.tolist(), strict=True))
                per_answer[name] = tuple(by_row.get(question.row) for question in self._questions)
        return Scores(
            loss=values.get("loss", math.nan),
            exact_match=values.get("exact_match", self._task.exact_match(replies)),
            metric=values.get(next(iter(self._metrics), "")),
            answers=tuple(final_form(answer.message).scored for answer in answers),
            reasonings=tuple(answer.reasoning for answer in answers),
            are_cut=tuple(answer.was_cut for answer in answers),
            are_right=tuple(rights.get(question.row) for question in self._questions) if rights else None,
            grades=grades,
            scores=values,
            answer_scores=per_answer,
            task=tasks.PROMPTS if self._questions and not self._has_answers else self._task.kind,
        )

    def _cut_short(self, result: _ScoredAnswers, scores: Scores) -> set[int]:
        """The rows whose answer had too few tokens to be right. One that merely runs on is the model's own fault."""
        ample = answer_limits(self.tuned.chat, self._questions, self._labels, 0)
        rows = set()
        for index, (question, answer) in enumerate(zip(self._questions, result.answered.answers, strict=True)):
            is_right = bool(scores.are_right and scores.are_right[index])
            if answer.was_cut and not is_right and self._lacked_room(question, answer, ample[index]):
                rows.add(question.row)
        if rows:
            cut = f"{len(rows):,} of {len(self._questions):,} answers were cut short"
            advice = if_typed("; a larger " + setting("max_new_tokens") + " gives them room")
            self._progress(Note(f"{cut}. They count as wrong" + advice + ".", "warning"))
        return rows

    def _lacked_room(self, question: Question, answer: Answer, ample: int) -> bool:
        """Whether a cut answer could not have been right in its limit. `ample` is the limit without max_new_tokens."""
        limit = self._max_new_tokens
        if not answer.reasoning:
            return limit is not None and question.answer_length(self.tuned.chat) >= limit
        if limit is not None and limit < ample:
            return True
        # Where the row shows reasoning, the limit has room for twice that. Elsewhere nobody knows how much it takes.
        shows_reasoning = question.answer is not None and bool(final_form(question.answer).reasoning)
        return not shows_reasoning and not final_form(answer.message).scored

    def _trained_rows(self, rows: set[int]) -> set[int]:
        """Those of `rows` that are known to have been trained on."""
        history = self._history
        if history.data_fingerprint and (self._has_answers or not self._questions):
            examples = self._model.tokenized(self._data, self._progress, self.tuned.kinds)
            if examples.fingerprint == history.data_fingerprint:
                return rows
        if history.trained_rows:
            return rows & history.trained_rows.seen_in(self._data, self._model.trained)
        return set()

    def _baselines(self, unseen: set[int]) -> dict[str, dict[str, RowScores]]:
        """Each baseline's scores on the rows that were not trained on."""

        def read_training_rows() -> Data | None:
            training_data = self._history.read_training_data()
            return self._model.trained.prompted(training_data) if training_data else None

        questions = self._answerable(unseen)
        replies = baseline_replies(
            self._task, questions, self._data, self.base, read_training_rows, self._passages, self._progress
        )
        scores = {name: self._task.on_rows(by_row).scores(list(by_row.values())) for name, by_row in replies.items()}
        if judge := self._deciding_judge:
            for name, by_row in replies.items():
                scores[name] |= judge.score_texts({row: reply.text for row, reply in by_row.items()})
        return scores

    def _baseline_details(self, over_baselines: dict[str, dict[str, Change]]) -> dict[str, Baseline]:
        """Each baseline beside the model, by the score that says most about the task."""
        details = {}
        for baseline, leads in over_baselines.items():
            name = verdicts.task_score(self._task.kind, leads)
            if name:
                lead = leads[name]
                details[baseline] = Baseline(name, lead.before, lead.after, lead.low, lead.high, lead.rows)
        return details


def _kinds(model: Model, data: Data) -> RowKinds:
    """The kinds of answer to ask a model for. Where its training rows are not known, `data` says how one begins."""
    known = model.trained.kinds
    # A run of format 1 was trained on reasoning as inline text, which only some templates take for reasoning.
    if known.reasoning is not None or not (known.wraps_tools or model.chat_format.template.reasoning.takes_inline):
        return known
    return dataclasses.replace(data.kinds, wraps_tools=known.wraps_tools, image_size=known.image_size)
