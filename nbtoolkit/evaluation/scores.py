"""`Evaluation`, which `evaluate` returns: its scores, and how it is shown, saved and stored."""

from __future__ import annotations

import dataclasses
import functools
import math
import os
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from nbtoolkit.common import markup
from nbtoolkit.common.errors import ToolkitError, switch
from nbtoolkit.common.files import JsonObject, PathLike
from nbtoolkit.data import Data
from nbtoolkit.data.images import ImageFile
from nbtoolkit.data.records import counted, rows_of, shortened
from nbtoolkit.data.row_files import write_rows
from nbtoolkit.data.rows import printable
from nbtoolkit.data.thumbnails import thumbnails
from nbtoolkit.evaluation import baselines, tasks, thresholds, verdicts
from nbtoolkit.evaluation.advice import capitalised
from nbtoolkit.evaluation.cells import wrapped
from nbtoolkit.evaluation.forgetting import Forgetting, GeneralAnswers
from nbtoolkit.evaluation.grades import Grade, JudgeReport, Planted
from nbtoolkit.evaluation.stored_messages import from_stored, to_stored
from nbtoolkit.evaluation.thresholds import Classified, CoverageCurve, Threshold

# How much the display of an Evaluation shows.
_EXAMPLES = 5
_CONFUSIONS = 5
_TABLE_ROWS = 12
_LONGEST_SHOWN = 300  # characters
_USUAL_ACCURACIES = (0.8, 0.9, 0.95, 0.99)

_COLUMNS = {"rows": "Rows", "f1": "F1", "base_f1": "F1 of the base", "base_accuracy": "Accuracy of the base"}


class ScoreTable(NamedTuple):
    """What `markup.table` and `markup.text_table` take."""

    rows: Sequence[Sequence[object]]
    header: Sequence[str]


class RowPlaces(NamedTuple):
    """Where each question stands in the user's data."""

    unit: str = ""
    """Such as "line", or "index" for a list. Empty for an evaluation that was stored without places."""
    values: tuple[int | str, ...] = ()
    """Numbers, or with several files texts such as "b.csv, line 7"."""


class Baseline(NamedTuple):
    """A baseline beside the model, on the same rows. `low` and `high` bound the model's lead."""

    score_name: str
    score: float
    model_score: float
    low: float
    high: float
    rows: int


class Breakdown(dict[str, dict[str, float]]):
    """Figures for each label or field, the weakest first."""

    def __init__(self, subject: str = "", rows: tasks.Figures | Iterable[tuple[str, dict[str, float]]] = ()) -> None:
        super().__init__(rows)
        self.subject = subject

    def table(self, limit: int | None = None) -> ScoreTable:
        """The figures of the weakest `limit` labels or fields, or of all."""
        rows = []
        for name, figures in list(self.items())[:limit]:
            cells = [f"{number:,}" if key == "rows" else f"{number:.0%}" for key, number in figures.items()]
            rows.append([shortened(name), *cells])
        keys = next(iter(self.values()), ())
        titles = [_COLUMNS.get(key, key.capitalize()) for key in keys]
        return ScoreTable(rows, [self.subject, *titles])

    def __repr__(self) -> str:
        return printable(markup.text_table(*self.table())) if self else "{}"

    def _repr_html_(self) -> markup.Html | None:
        table = self.table()
        return markup.table(wrapped(table.rows), table.header) if self else None


@dataclass(frozen=True, repr=False)
class Scores:
    """One model's answers and scores on the rows of an evaluation.

    `scores` has those that suit the task. `exact_match` and `metric` are None where the data is raw text.
    """

    loss: float
    exact_match: float | None
    metric: float | None
    """The score of the first metric that the user gave."""
    answers: tuple[str, ...]
    """Each final answer, or its tool calls as ``name({...})``."""
    reasonings: tuple[str, ...] = field(default=(), kw_only=True)
    scores: dict[str, float] = field(default_factory=dict, kw_only=True, hash=False)
    answer_scores: dict[str, tuple[float | None, ...]] = field(default_factory=dict, kw_only=True, hash=False)
    """The user's metrics and the rewards, for each answer."""
    are_right: tuple[bool | None, ...] | None = field(default=None, kw_only=True)
    """None for free text that no judge has decided, and for a row without an expected answer."""
    grades: tuple[Grade | None, ...] = field(default=(), kw_only=True)
    """The judge's grade and reason for each answer. Empty without a judge."""
    are_cut: tuple[bool, ...] = field(default=(), kw_only=True)
    """Whether the limit of tokens ended each answer."""
    task: str = field(default="", kw_only=True)

    @property
    def perplexity(self) -> float:
        """e to the power of the loss, or infinity where that would overflow."""
        return math.inf if self.loss >= 700 else math.exp(self.loss)

    @property
    def cut(self) -> int:
        """How many answers were ended by `max_new_tokens`, or by the limit that stands in for it."""
        return sum(self.are_cut)

    def to_dict(self) -> JsonObject:
        """Plain values for JSON, which has no NaN and no infinity: those are None."""
        return {
            "loss": _finite(self.loss),
            "perplexity": _finite(self.perplexity),
            "exact_match": _finite(self.exact_match),
            "metric": _finite(self.metric),
            "scores": {name: _finite(value) for name, value in self.scores.items()},
            "cut": self.cut,
        }

    def _figures(self) -> list[tuple[str, str]]:
        return [
            (tasks.score_title(name, self.task), tasks.format_score(name, value)) for name, value in self.scores.items()
        ]

    def __repr__(self) -> str:
        return markup.text_table(self._figures())

    def _repr_html_(self) -> str:
        return markup.table(self._figures())


@dataclass(frozen=True, repr=False)
class Evaluation(Scores):
    """The model's scores on all rows, beside those of its `base` and of what it is compared with, `before`."""

    base: Scores
    before: Scores
    compared_with: str
    """Whose scores `before` has, such as "the base model"."""
    prompts: tuple[str, ...]
    expected: tuple[str, ...]
    model: str
    run_directory: Path | None
    outcome: str
    """One of "better", "no better", "worse" and "unknown"."""
    verdict: str
    """Whether the model is better, and what to try next."""
    deciding_score: str
    deciding_value: float
    """That score on the rows that were not trained on."""
    data_name: str = "the data"
    rows: int = 0
    trained_rows: int = 0
    """How many of the rows are known to be training rows."""
    intervals: dict[str, tuple[float, float]] = field(default_factory=dict, hash=False)
    """For each score, the paired 95% interval of its change from `before`. Empty if there is nothing to compare."""
    counted_rows: dict[str, int] = field(default_factory=dict, hash=False)
    baseline_details: dict[str, Baseline] = field(default_factory=dict, hash=False)
    by_label: Breakdown = field(default_factory=Breakdown, hash=False)
    by_field: Breakdown = field(default_factory=Breakdown, hash=False)
    confusions: tuple[tuple[str, str, int], ...] = ()
    """The expected label, the answer and how often, the commonest first."""
    forgetting: Forgetting | None = None
    places: RowPlaces = field(default_factory=RowPlaces)
    classified: tuple[Classified, ...] = ()
    """For a task of labels: what `classify` gives for each prompt. The scores go by the answers of `generate`."""
    judge: JudgeReport | None = None
    images: tuple[tuple[ImageFile, ...], ...] = ()
    """For each prompt, the images of its conversation. Empty if the data has none."""

    @property
    def baselines(self) -> dict[str, float]:
        """The deciding score of "majority", "prompted", "tfidf" and "passage", on the rows not trained on."""
        return {name: baseline.score for name, baseline in self.baseline_details.items()}

    @property
    def is_good(self) -> bool:
        """Whether the model is better, with nothing to object."""
        has_forgotten = self.forgetting is not None and self.forgetting.flagged
        has_enough_rows = self.rows - self.trained_rows >= verdicts.FEW_ROWS
        beats_baselines = all(baseline.low > 0 for baseline in self.baseline_details.values())
        has_objection = has_forgotten or bool(self.judge and self.judge.objection)
        return self.outcome == verdicts.BETTER and has_enough_rows and beats_baselines and not has_objection

    @property
    def wrong_rows(self) -> list[int]:
        """The indices, in `prompts` and `answers`, of the answers that are wrong. Free text needs a judge."""
        return [index for index, is_right in enumerate(self.are_right or ()) if is_right is False]

    @property
    def has_confidences(self) -> bool:
        """Whether `threshold` applies."""
        return bool(self.classified)

    @functools.cached_property
    def coverage_curve(self) -> CoverageCurve | None:
        """Accuracy against coverage, on the rows that were not trained on. None without confidences."""
        return thresholds.curve_of(self.classified)

    def threshold(self, accuracy: float) -> Threshold | None:
        """Find above which confidence the answers of `classify` are this accurate, and how many those are.

        The result has `.confidence`, `.coverage` and `.accuracy`. It is None if these rows show no such confidence.
        It allows for chance, so with few rows it is cautious.

        accuracy: the share of the accepted answers that must be right on new rows.

        >>> evaluation.threshold(0.95)
        """
        accuracy = thresholds.checked_accuracy(accuracy)
        self._require_confidences()
        return self.coverage_curve.threshold(accuracy) if self.coverage_curve else None

    def describe_threshold(self, accuracy: float) -> str:
        """Say in words what `threshold` finds, or why it finds nothing."""
        accuracy = thresholds.checked_accuracy(accuracy)
        self._require_confidences()
        return thresholds.described(self.classified, accuracy)

    def _require_confidences(self) -> None:
        if self.task != tasks.LABELS:
            raise ToolkitError(
                f"A threshold needs answers that are labels, and these rows were scored as {self.task}. "
                "Evaluate on rows with labels."
            )
        if not self.classified:
            raise ToolkitError("This evaluation was stored without confidences. Evaluate the model again.")

    def save(self, path: PathLike, *, wrong_only: bool = False, overwrite: bool = False) -> Path:
        """Write a row for each answer to `path`, a .csv or .jsonl file. An unchanged earlier one is replaced.

        With `wrong_only`, the file has the wrong answers alone.
        """
        by_prefix = {"base_": self.base}
        if self.before is not self.base:
            by_prefix["before_"] = self.before
        by_prefix[""] = self
        models = by_prefix.items()

        columns: dict[str, Sequence[object]] = {self.places.unit: self.places.values} if self.places.unit else {}
        if self.images:
            paths = [[image.path for image in images] for images in self.images]
            columns |= {"images": paths} if max(map(len, paths)) > 1 else {"image": list(map("".join, paths))}
        columns |= {"prompt": self.prompts, "expected": self.expected}
        columns |= {f"{prefix}answer": scores.answers for prefix, scores in models}
        if self.are_right is not None:
            columns |= {f"{prefix}right": scores.are_right or () for prefix, scores in models}
        for prefix, scores in models if self.judge else ():
            columns[f"{prefix}judged"] = [grade and grade.is_right for grade in scores.grades]
            columns[f"{prefix}judge_reason"] = [grade and grade.reason for grade in scores.grades]
        if any(any(scores.reasonings) for _, scores in models):
            columns |= {f"{prefix}reasoning": scores.reasonings for prefix, scores in models}
        if any(row.confidence is not None for row in self.classified):
            columns["classified"] = [row.label for row in self.classified]
            columns["confidence"] = [_finite(row.confidence) for row in self.classified]
        missing = (None,) * len(self.prompts)
        for name in self.answer_scores:
            column = f"{name}_score" if name in columns else name
            columns |= {prefix + column: scores.answer_scores.get(name, missing) for prefix, scores in models}
        if self.cut:
            columns["was_cut"] = self.are_cut
        if switch("wrong_only", wrong_only):
            if self.are_right is None:
                raise ToolkitError(f"No answer is simply wrong in a task of {self.task}. Save all of them.")
            wrong = self.wrong_rows
            columns = {name: [values[index] for index in wrong] for name, values in columns.items()}
        return write_rows(path, columns, overwrite=overwrite)

    def to_dict(self) -> JsonObject:
        """The scores and the verdict as plain values for JSON, without the answers."""
        return super().to_dict() | {
            "base": self.base.to_dict(),
            "before": self.before.to_dict(),
            "intervals": {name: span if math.isfinite(span[1]) else None for name, span in self.intervals.items()},
            "forgetting": self.forgetting and self.forgetting.to_dict(),
            "judge": self.judge and {"name": self.judge.name, "objection": self.judge.objection},
            "task": self.task,
            "data_name": self.data_name,
            "rows": self.rows,
            "trained_rows": self.trained_rows,
            "by_label": self.by_label,
            "by_field": self.by_field,
            "confusions": self.confusions,
            "baselines": self.baselines,
            "thresholds": {str(goal): found and found._asdict() for goal, found in self._usual_thresholds().items()},
            "deciding_score": self.deciding_score,
            "outcome": self.outcome,
            "verdict": self.verdict,
        }

    def to_record(self) -> JsonObject:
        """All of it as plain values, which a run's folder stores as JSON. The fields' names are the stored keys."""
        record = {item.name: getattr(self, item.name) for item in dataclasses.fields(self)}
        return record | {
            "base": vars(self.base),
            "before": None if self.before is self.base else vars(self.before),
            "forgetting": self.forgetting and vars(self.forgetting),
            "judge": self.judge and vars(self.judge),
            "run_directory": None,
            "verdict": to_stored(self.verdict),
        }

    @classmethod
    def from_record(cls, record: JsonObject) -> Evaluation:
        """Read what `to_record` gave, after JSON has turned its tuples into lists. Older formats lack some fields."""
        fields = _with_tuples(record)
        for scores in filter(None, (fields, fields["base"], fields["before"])):
            scores["grades"] = tuple(grade and Grade(*grade) for grade in scores.get("grades", ()))
        if judge := fields.get("judge"):
            fields["judge"] = JudgeReport(**judge | {"planted": tuple(Planted(*row) for row in judge["planted"])})
        fields["verdict"] = from_stored(record["verdict"])
        fields["places"] = RowPlaces(*fields.get("places", ()))
        fields["classified"] = tuple(Classified(*row) for row in fields.get("classified", ()))
        fields["images"] = tuple(
            tuple(ImageFile(*image).in_this_process() for image in row) for row in fields.get("images", ())
        )
        fields["base"] = Scores(**fields["base"])
        fields["before"] = Scores(**fields["before"]) if fields["before"] else fields["base"]
        fields["baseline_details"] = {name: Baseline(*values) for name, values in fields["baseline_details"].items()}
        fields["by_label"] = Breakdown("Label", fields["by_label"])
        fields["by_field"] = Breakdown("Field", fields["by_field"])
        forgotten = fields["forgetting"]
        if forgotten:
            examples = tuple(GeneralAnswers(*texts) for texts in forgotten["examples"])
            fields["forgetting"] = Forgetting(**forgotten | {"examples": examples})
        return cls(**fields)

    # Display

    def comparison(self) -> ScoreTable:
        """The table of each score before and after, with its change."""
        rows = []
        for name, after in self.scores.items():
            before = self.before.scores.get(name)
            span = self.intervals.get(name)
            rows.append(
                (
                    tasks.score_title(name, self.task),
                    "" if before is None else tasks.format_score(name, before),
                    tasks.format_score(name, after),
                    tasks.format_change(name, after - before) if span and before is not None else "",
                    tasks.format_interval(name, *span) if span else "",
                    f"{self.counted_rows[name]:,}",
                )
            )
        if "loss" in self.scores:
            perplexity_before = tasks.format_perplexity(self.before.perplexity)
            rows.append(("Perplexity", perplexity_before, tasks.format_perplexity(self.perplexity), "", "", ""))
        return ScoreTable(rows, ("", "Before", "After", "Change", "95% interval", "Rows"))

    @property
    def model_name(self) -> str:
        """The model's Hub name, or its folder's name."""
        return without_folders(self.model)

    @property
    def short_data_name(self) -> str:
        """The data set's name, or its file's name."""
        return without_folders(self.data_name)

    @property
    def title(self) -> str:
        return f"Evaluation of {self.model_name} on {rows_of(self.rows, self.short_data_name)} ({self.task})"

    def summary_html(
        self, *, whole: bool = False, worded: Callable[[str], str] = str, charts: markup.Html | None = None
    ) -> markup.Html:
        """The verdict and all tables, without the answers. Unless it is `whole`, long tables are cut and folded.

        `worded` puts the verdict into a front end's words, and `charts` follow the scores.
        """
        verdict = markup.notice("ok" if self.is_good else "warning", worded(self.verdict))
        parts = [verdict, markup.table(*self.comparison())]
        parts += [markup.tag("p", text) for text in self._remarks()]
        if self.baseline_details:
            parts.append(markup.table(*self._baseline_table()))
        if charts:
            parts.append(charts)
        if thresholds_table := self._threshold_table():
            parts.append(markup.table(*thresholds_table))
        for caption, table in self._detail_tables(None if whole else _TABLE_ROWS).items():
            content = markup.table(wrapped(table.rows), table.header)
            if whole:
                parts += [markup.tag("h3", caption), content]
            else:
                parts.append(markup.folded(caption, content))
        if self.forgetting:
            parts.append(self.forgetting._repr_html_())
        return markup.tag("div", *parts)

    def __repr__(self) -> str:
        paragraphs = [f"{self.title}\n{markup.text_table(*self.comparison())}", *self._remarks()]
        if self.baseline_details:
            paragraphs.append(markup.text_table(*self._baseline_table()))
        if thresholds_table := self._threshold_table():
            paragraphs.append(markup.text_table(*thresholds_table))
        for caption, table in self._detail_tables(_TABLE_ROWS).items():
            paragraphs.append(f"{caption}\n{markup.text_table(*table)}")
        if self.forgetting:
            paragraphs.append(repr(self.forgetting))
        paragraphs.append(self.verdict)
        return printable("\n\n".join(paragraphs))

    def _repr_html_(self) -> str:
        parts = [self.summary_html()]
        examples = zip(self.prompts[:_EXAMPLES], self.before.answers, self.answers, self.expected, strict=False)
        rows = [list(map(_cut_for_display, example)) for example in examples]
        for row, images in zip(rows, self.images, strict=False):
            row[0] = markup.tag("div", thumbnails(images), row[0])
        if rows:
            parts.append(markup.table(wrapped(rows), ("Prompt", "Before", "After", "Expected")))
        return markup.card(self.title, *parts)

    def _remarks(self) -> list[str]:
        """What a reader of the table of scores has to know."""
        remarks = []
        if self.before is not self.base:
            remarks.append(f'"Before" is {self.compared_with}.')
        if self.judge:
            remarks.append(self.judge.remark)
        if self.trained_rows:
            remarks.append(f"The table includes {counted(self.trained_rows, 'row')} with a prompt that was trained on.")
        if self.cut:
            remarks.append(f"{self.cut:,} of {counted(len(self.answers), 'answer')} ran until the limit of tokens.")
        return remarks

    def _baseline_table(self) -> ScoreTable:
        rows = []
        title = ""
        for name, baseline in self.baseline_details.items():
            score_name = baseline.score_name
            title = tasks.score_title(score_name, self.task)
            rows.append(
                (
                    capitalised(baselines.NAMES[name]),
                    tasks.format_score(score_name, baseline.score),
                    tasks.format_score(score_name, baseline.model_score),
                    tasks.format_interval(score_name, baseline.low, baseline.high),
                    f"{baseline.rows:,}",
                )
            )
        return ScoreTable(rows, ("Without fine-tuning", title, "This model", "95% interval of its lead", "Rows"))

    def _usual_thresholds(self) -> dict[float, Threshold | None]:
        curve = self.coverage_curve
        return {accuracy: curve.threshold(accuracy) for accuracy in _USUAL_ACCURACIES} if curve else {}

    def _threshold_table(self) -> ScoreTable | None:
        """The thresholds for some usual accuracies. None if these rows show none."""
        rows = [
            (f"{accuracy:.0%}", found.confidence, f"{found.coverage:.0%}", f"{found.rows:,}")
            for accuracy, found in self._usual_thresholds().items()
            if found
        ]
        return (
            ScoreTable(rows, ("For an accuracy of", "Accept a confidence from", "Coverage", "Rows")) if rows else None
        )

    def _detail_tables(self, limit: int | None) -> dict[str, ScoreTable]:
        """The tables by label, by field and of confusions, as far as they apply, under their captions."""
        tables = {}
        for breakdown in (self.by_label, self.by_field):
            if breakdown:
                caption = f"By {breakdown.subject.lower()}"
                if limit and len(breakdown) > limit:
                    caption += f": the weakest {limit} of {len(breakdown):,}"
                tables[caption] = breakdown.table(limit)
        if self.confusions:
            commonest = self.confusions[:_CONFUSIONS]
            rows = [(shortened(expected), shortened(answer), count) for expected, answer, count in commonest]
            tables["The commonest confusions"] = ScoreTable(rows, ("Expected", "Answered", "Rows"))
        return tables


def places_of(data: Data, rows: Sequence[int]) -> RowPlaces:
    """Where these rows of `data` stand in its file, or in the list that it was read from."""
    places = [data.places[row] for row in rows]
    numbers = tuple(place.number for place in places if place.number is not None)
    if len({(place.source, place.unit) for place in places}) == 1 and len(numbers) == len(places):
        return RowPlaces(places[0].unit if places[0].is_in_file else "index", numbers)
    return RowPlaces("place", tuple(str(place._replace(source=without_folders(place.source))) for place in places))


def without_folders(name: str) -> str:
    """The last part of an absolute path, whose folders may give away a user's name. Any other name stays whole."""
    return os.path.basename(os.path.normpath(name)) if os.path.isabs(name) else name


def _finite(number: float | None) -> float | None:
    return number if number is not None and math.isfinite(number) else None


def _cut_for_display(text: str) -> str:
    return text if len(text) <= _LONGEST_SHOWN else f"{text[:_LONGEST_SHOWN]}…"


def _with_tuples(value: Any) -> Any:
    """A JSON value with each list turned back into a tuple."""
    if isinstance(value, dict):
        return {key: _with_tuples(item) for key, item in value.items()}
    return tuple(map(_with_tuples, value)) if isinstance(value, list) else value
