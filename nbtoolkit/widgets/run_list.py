"""`RunList`: the runs in a folder, shown as a table of their scores and differences, with their curves overlaid."""

from __future__ import annotations

import collections
import math
import os
from collections.abc import Hashable, Iterable, Mapping, Sequence
from pathlib import Path

from nbtoolkit.common import markup
from nbtoolkit.common.errors import ToolkitError
from nbtoolkit.common.files import PathLike, user_path
from nbtoolkit.common.messages import message_of
from nbtoolkit.common.units import format_seconds
from nbtoolkit.data.records import counted, shortened
from nbtoolkit.evaluation import tasks
from nbtoolkit.evaluation.scores import Evaluation
from nbtoolkit.methods import method_named
from nbtoolkit.recipe import FIELDS, RESULT_FIELDS
from nbtoolkit.runs import folder
from nbtoolkit.runs.run import Run
from nbtoolkit.widgets.wording import value_in_words

STATUS_WORDS = {"running": "in training", "interrupted": "paused"}
MOST_CURVES = 12

_LONGEST_SETTING = 60
_COMPARED_SETTINGS = (
    *("model", "start_from", "data", "system", "prompt"),
    *(name for name in RESULT_FIELDS if name != "method"),
    *("rewards", "dtype"),
)
_USUAL_SETTINGS = ("learning_rate", "lora_rank", "quantization")
_NOT_EVALUATED = "not evaluated"
_GO_BY_SCORE = "A lower loss need not mean better answers. Evaluate the runs, and compare their scores."
_OTHER_ROWS = (
    "Figures with different letters do not compare: they come from different rows, prompts, methods or judges."
)

_Columns = dict[str, Sequence[str]]
"""A table's columns by title, each with one cell for each run."""


class RunList(list[Run]):
    """A list of Runs. A folder that cannot be read is named in `problems`, and hides none of the others.

    Without `runs`, it has all those in `directory`, oldest first. `ranked` says that `runs` come best first.
    """

    def __init__(self, directory: PathLike, runs: Iterable[Run] | None = None, *, ranked: bool = False) -> None:
        self._directory = user_path("." if directory == "" else directory, "a folder of runs")
        self._is_ranked = ranked
        self.problems: list[str] = []
        if runs is not None:
            self.extend(runs)
            return
        if os.path.isfile(self._directory):
            raise ToolkitError(f"{directory} is a file. Give the folder that holds the runs: the recipe's output_dir.")
        for path in _run_folders(self._directory):
            try:
                self.append(Run.open(path))
            except ToolkitError as error:
                self.problems.append(message_of(error))
        self.sort(key=lambda run: run.record.created)

    def __repr__(self) -> str:
        if not self:
            return "\n".join([f"No runs in the folder {self._directory}.", *self.problems])
        table = self._table()
        return "\n".join([table.as_text(), *table.remarks(), *self.problems])

    def _repr_html_(self) -> str:
        title = f'{counted(len(self), "run")} in the folder "{self._directory}"'
        if self._is_ranked:
            title += ", best first"
        problems = [markup.notice("warning", problem) for problem in self.problems]
        if not self:
            return markup.card(title, *problems)
        drawn = self[:MOST_CURVES] if self._is_ranked else self[-MOST_CURVES:]
        return markup.card(title, self._table().as_html(), *curve_charts(drawn, readable_names(self)), *problems)

    def _table(self) -> RunTable:
        return RunTable(self, readable_names(self), [run.evaluation for run in self])


class RunTable:
    """Runs side by side: each one's name, method, deciding score, and the settings in which they differ."""

    def __init__(
        self, runs: Sequence[Run], names: Mapping[Path, str], evaluations: Sequence[Evaluation | None]
    ) -> None:
        self._runs = runs
        self._names = names
        self._scores = list(map(_score_on_rows, runs, evaluations))
        self._outcomes = [evaluation.outcome if evaluation else "" for evaluation in evaluations]
        self._score_letters = _letters([_scored_rows(evaluation) for evaluation in evaluations])
        self._loss_letters = _letters([_held_out_rows(run) for run in runs])
        self._settings = _differing_settings(runs, names)

    def as_text(self) -> str:
        """The table for a terminal, where each setting has a column. A run's number is its index in the list."""
        runs = self._runs
        settings = self._settings or {name: self._setting_column(name) for name in _USUAL_SETTINGS}
        columns = {
            "": [str(number) for number in range(len(runs))],
            "Run": [self._names[run.directory] for run in runs],
            "Method": [run.method.upper() for run in runs],
            "Score": self._score_column(),
            "Outcome": self._outcomes,
            "Held-out loss": self._loss_column(),
            **settings,
            "Status": [run.status for run in runs],
            "Steps": [f"{len(run.losses)} of {run.record.total_steps}" for run in runs],
            "Time": [format_seconds(run.train_seconds) for run in runs],
            "Folder": [run.directory.name for run in runs],
        }
        return markup.text_table(*_rows_and_header(columns))

    def as_html(self, *, picked: Run | None = None, labels: Mapping[str, str] | None = None) -> markup.Html:
        """The table with its remarks. `labels` has the words for the settings, which else go by their names.

        With a `picked` run, the first column marks that one in place of numbering them all.
        """
        runs = self._runs
        if picked:
            marks = ["▶" if run.directory == picked.directory else "" for run in runs]
        else:
            marks = [str(number) for number in range(len(runs))]
        outcomes = [f"{outcome} than before" if outcome != "unknown" else "" for outcome in self._outcomes]
        scores = [
            _cell(score, outcome if evaluated else "")
            for score, outcome, evaluated in zip(self._score_column(), outcomes, self._outcomes, strict=True)
        ]
        columns: _Columns = {
            "": marks,
            "Run": [_cell(markup.tag("b", self._names[run.directory]), _progress(run)) for run in runs],
            "Method": [run.method.upper() for run in runs],
            "Score": scores,
            "What differs": [self._differences(number, labels or {}) for number in range(len(runs))],
            markup.tag("span", "Held-out loss", style="white-space:nowrap"): self._loss_column(),
        }
        remarks = [markup.notice("info", remark) for remark in self.remarks()]
        return markup.tag("div", markup.table(*_rows_and_header(columns)), *remarks)

    def remarks(self) -> list[str]:
        """What a reader has to know before comparing the figures."""
        remarks = []
        if any(self._score_letters) or any(self._loss_letters):
            remarks.append(_OTHER_ROWS)
        if len(self._runs) > 1 and _NOT_EVALUATED in self._scores:
            remarks.append(_GO_BY_SCORE)
        return remarks

    def _score_column(self) -> list[str]:
        return [score + letter for score, letter in zip(self._scores, self._score_letters, strict=True)]

    def _loss_column(self) -> list[str]:
        return [
            f"{run.held_out_loss:.3f}{letter}" if _held_out_rows(run) else ""
            for run, letter in zip(self._runs, self._loss_letters, strict=True)
        ]

    def _setting_column(self, name: str) -> list[str]:
        return [_setting(run, name, self._names) for run in self._runs]

    def _differences(self, number: int, labels: Mapping[str, str]) -> str:
        """A line for each setting in which the runs differ, with the value that one of them has."""
        lines = [
            markup.tag("div", markup.tag("span", labels.get(name, name), ": ", style="opacity:.75"), column[number])
            for name, column in self._settings.items()
            if column[number]
        ]
        return markup.tag("div", *lines, style="overflow-wrap:anywhere;min-width:11em") if lines else ""


def readable_names(runs: Sequence[Run]) -> dict[Path, str]:
    """Each run's name, by its folder. Runs that would share a name get the end of their folder's name too."""
    names = {run.directory: run.name for run in runs}
    counts = collections.Counter(names.values())
    return {path: name if counts[name] == 1 else f"{name} ({path.name[-6:]})" for path, name in names.items()}


def deciding_score(evaluation: Evaluation) -> str:
    """The score that the verdict goes by, such as "Accuracy 75.0%"."""
    name = evaluation.deciding_score
    return f"{tasks.score_title(name, evaluation.task)} {tasks.format_score(name, evaluation.deciding_value)}"


def curve_charts(runs: Sequence[Run], names: Mapping[Path, str]) -> list[markup.Html]:
    """The runs' curves. Each method has charts of its own, because the losses of two methods do not compare."""
    from nbtoolkit.widgets.charts import held_out_chart, loss_chart, new_axes, to_html

    by_method = collections.defaultdict(list)
    for run in runs:
        if run.losses:
            by_method[run.method].append(run)
    charts = []
    for method, group in by_method.items():
        if method_named(method).uses_rewards:
            axes = new_axes("step", "reward")
            for run in group:
                rewards = [step.metrics.get("reward", math.nan) for step in run.history]
                axes.plot(range(1, len(rewards) + 1), rewards, ".-", label=names[run.directory].replace("$", r"\$"))
            charts.append(to_html(axes, "Reward curves"))
            continue
        if any(run.eval_losses for run in group):
            charts.append(held_out_chart({names[run.directory]: run.eval_losses for run in group}))
        charts.append(loss_chart({names[run.directory]: run.losses for run in group}))
    return charts


def _run_folders(directory: Path) -> Iterable[Path]:
    """The folders in `directory`, or that alone if it is itself a run."""
    if os.path.exists(directory / folder.RECORD):
        return [directory]
    return folder.folders_in(directory)


def _rows_and_header(columns: _Columns) -> tuple[list[tuple[str, ...]], tuple[str, ...]]:
    """What `markup.table` takes. An empty column is left out."""
    filled = {title: column for title, column in columns.items() if any(column)}
    return list(zip(*filled.values(), strict=True)), tuple(filled)


def _cell(text: str, detail: str) -> markup.Html:
    return markup.tag("div", text, markup.muted(detail), style="overflow-wrap:anywhere;min-width:9em")


def _progress(run: Run) -> str:
    status = STATUS_WORDS.get(run.status, run.status)
    return f"{status}, {len(run.losses):,} of {run.record.total_steps:,} steps, {format_seconds(run.train_seconds)}"


# Scores


def _score_on_rows(run: Run, evaluation: Evaluation | None) -> str:
    if evaluation:
        unseen_rows = evaluation.rows - evaluation.trained_rows
        return f"{deciding_score(evaluation)} on {counted(unseen_rows, 'row') if unseen_rows else 'training rows'}"
    if method_named(run.method).uses_rewards and run.held_out_loss is not None:
        return f"Reward {tasks.format_score('reward', -run.held_out_loss)} on held-out rows"
    return _NOT_EVALUATED


def _scored_rows(evaluation: Evaluation | None) -> Hashable:
    """A value that is equal for scores which compare. None without a score."""
    if evaluation is None:
        return None
    judge = evaluation.judge.digest if evaluation.judge and evaluation.deciding_score == tasks.JUDGED else None
    images = tuple(image.digest for images in evaluation.images for image in images)
    return evaluation.deciding_score, judge, evaluation.expected or evaluation.data_name, evaluation.prompts, images


def _held_out_rows(run: Run) -> Hashable:
    """A value that is equal for held-out losses which compare. None without one, or where it stands for a reward."""
    if run.held_out_loss is None or method_named(run.method).uses_rewards:
        return None
    return run.method, run.record.eval_data


def _letters(groups: Sequence[Hashable]) -> list[str]:
    """For each item a suffix such as " (a)" that names its group. There are none if all are in the same one."""
    distinct = list(dict.fromkeys(filter(None, groups)))
    if len(distinct) < 2:
        return [""] * len(groups)
    numbers = [distinct.index(group) if group else None for group in groups]
    return ["" if number is None else f" ({chr(ord('a') + number % 26) * (number // 26 + 1)})" for number in numbers]


# Settings


def _differing_settings(runs: Sequence[Run], names: Mapping[Path, str]) -> _Columns:
    """A column for each setting in which the runs differ."""
    columns = {name: [_setting(run, name, names) for run in runs] for name in _COMPARED_SETTINGS}
    # With the same examples, max_length cut nothing. With "auto", it follows from the data.
    have_same_examples = len({run.record.identity.get("data") for run in runs}) == 1
    if have_same_examples or all(run.recipe.max_length == "auto" for run in runs):
        del columns["max_length"]
    differing: _Columns = {name: _abridged(column) for name, column in columns.items() if len(set(column)) > 1}
    if not (have_same_examples or differing.keys() & {"model", "data", "system", "prompt", "max_length"}):
        # The file has changed, or other rows of it were dropped or held out.
        letters = _letters([run.record.identity.get("data") for run in runs])
        differing["data"] = [name + letter for name, letter in zip(_abridged(columns["data"]), letters, strict=True)]
    return differing


def _abridged(values: Sequence[str]) -> list[str]:
    """The values cut short. Long ones lose a start that they share, so that their difference stays in sight."""
    long_ones = {value for value in values if len(value) > _LONGEST_SETTING}
    shared = os.path.commonprefix(list(long_ones)) if len(long_ones) > 1 else ""  # noqa: RUF071
    start = max(0, len(shared) - _LONGEST_SETTING // 3)
    return [
        shortened(f"…{value[start:]}" if start and value in long_ones else value, width=_LONGEST_SETTING)
        for value in values
    ]


def _setting(run: Run, name: str, names: Mapping[Path, str]) -> str:
    """One setting of a run as text. It is empty where the setting does not apply."""
    record = run.record
    if name == "data":
        return os.path.basename(run.data_name or "")
    if name == "system":
        return " ".join((record.system or "none").split())
    if name == "prompt":
        return " ".join((record.trained.worded_template or "").split())
    if name == "rewards":  # The settings lack those that were given as functions.
        return ", ".join(record.identity.get("rewards", ()))
    value = record.settings.get(name, FIELDS[name].default)
    is_overruled = name == "epochs" and record.settings.get("max_steps")
    if value in (None, {}, [], ()) or is_overruled:
        return ""
    if name in ("model", "start_from"):
        by_folder = {path.name: run_name for path, run_name in names.items()}
        return by_folder.get(os.path.basename(value), os.path.basename(value))
    return f"{value:g}" if isinstance(value, float) else value_in_words(value)
