"""`Comparison`: an evaluation's scores, and its answers a page at a time. The HTML report has the same table."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

import ipywidgets

from nbtoolkit.common import markup
from nbtoolkit.common.errors import ToolkitError
from nbtoolkit.data.thumbnails import thumbnails
from nbtoolkit.evaluation.cells import text_cell
from nbtoolkit.widgets.base import Panel, fitted_button, labelled, wrapping_row
from nbtoolkit.widgets.label_views import label_views
from nbtoolkit.widgets.wording import for_widgets

if TYPE_CHECKING:
    from nbtoolkit.evaluation.scores import Evaluation, Scores

NO_ANSWERS = "The data is raw text, so there are no answers to compare."

_ROWS_PER_PAGE = 5
# In a longer table, the other rows only name their images. Wrong answers get their thumbnails first.
_MOST_ROWS_WITH_THUMBNAILS = 500
# Each takes whether the answer was right before, and whether it is right after. None means that it was not judged.
_FILTERS: dict[str, Callable[[bool | None, bool | None], bool | None]] = {
    "Wrong answers": lambda before, after: after is False,
    "Fixed by training": lambda before, after: after and before is False,
    "Broken by training": lambda before, after: before and after is False,
}
_GRADES = {True: "Judged right", False: "Judged wrong", None: "Not judged"}


class Comparison(Panel):
    """Pages through an evaluation's prompts with the answers before and after, and the expected ones.

    evaluation: what `evaluate` returned.

    >>> nbt.Comparison(evaluation)
    """

    def __init__(self, evaluation: Evaluation) -> None:
        require_evaluation(evaluation)
        super().__init__()
        self._evaluation = evaluation
        self._page = 0
        summary = evaluation.summary_html(worded=for_widgets, charts=label_views(evaluation))
        scores = ipywidgets.HTML(markup.card(evaluation.title, summary))
        if not evaluation.prompts:
            self.show(scores, ipywidgets.HTML(markup.muted(NO_ANSWERS)))
            return

        self._rows_by_filter = _rows_by_filter(evaluation)
        options = [(f"{name} ({len(rows):,})", name) for name, rows in self._rows_by_filter.items()]
        self._filter = labelled(ipywidgets.Dropdown, "Show", options=options)
        self._previous = fitted_button("Previous")
        self._next = fitted_button("Next")
        self._position = ipywidgets.Label()
        self._table = ipywidgets.HTML()
        self._filter.observe(self.guarded(lambda _: self._turn_to(0)), "value")
        self._previous.on_click(self.guarded(lambda _: self._turn_to(self._page - 1)))
        self._next.on_click(self.guarded(lambda _: self._turn_to(self._page + 1)))
        self.show(scores, wrapping_row([self._filter, self._previous, self._next, self._position]), self._table)
        self._turn_to(0)

    def summary(self) -> str:
        return repr(self._evaluation)

    def _turn_to(self, page: int) -> None:
        rows = self._rows_by_filter[self._filter.value]
        last_page = max(0, (len(rows) - 1) // _ROWS_PER_PAGE)
        self._page = min(max(page, 0), last_page)
        self._previous.disabled = self._page == 0
        self._next.disabled = self._page == last_page
        if not rows:
            self._position.value = ""
            self._table.value = markup.muted("There are none.")
            return
        start = self._page * _ROWS_PER_PAGE
        shown = rows[start : start + _ROWS_PER_PAGE]
        self._position.value = f"{start + 1:,} to {start + len(shown):,} of {len(rows):,}"
        self._table.value = answer_table(self._evaluation, shown)


def require_evaluation(given: object) -> None:
    """Refuse anything but an Evaluation."""
    from nbtoolkit.evaluation.scores import Evaluation

    if not isinstance(given, Evaluation):
        raise ToolkitError(f"Expected what evaluate(model, data) returns, but got a {type(given).__name__}.")


def answer_table(evaluation: Evaluation, rows: Sequence[int]) -> markup.Html:
    """A table of these rows: their place in the file, the prompt, the answers before and after, and the right one."""
    unit, places = evaluation.places
    wrong = set(evaluation.wrong_rows)
    pictured = set(sorted(rows, key=lambda row: row not in wrong)[:_MOST_ROWS_WITH_THUMBNAILS])
    lines = [
        (
            places[row] if unit else row + 1,
            _prompt_cell(evaluation, row, names_only=row not in pictured),
            _answer_cell(evaluation.before, row),
            _answer_cell(evaluation, row, _confidence(evaluation, row)),
            text_cell(evaluation.expected[row]),
        )
        for row in rows
    ]
    return markup.table(lines, (unit.capitalize(), "Prompt", "Before", "After", "Expected"))


def _rows_by_filter(evaluation: Evaluation) -> dict[str, list[int]]:
    """The rows that each entry of the dropdown shows. The filters need answers that were judged right or wrong."""
    rows = {"All answers": list(range(len(evaluation.prompts)))}
    if evaluation.are_right and evaluation.before.are_right:
        outcomes = list(zip(evaluation.before.are_right, evaluation.are_right, strict=True))
        for name, keeps in _FILTERS.items():
            rows[name] = [row for row, (before, after) in enumerate(outcomes) if keeps(before, after)]
    return rows


def _prompt_cell(evaluation: Evaluation, row: int, *, names_only: bool) -> markup.Html:
    images = evaluation.images[row] if evaluation.images else ()
    return markup.Html(thumbnails(images, names_only=names_only) + text_cell(evaluation.prompts[row]))


def _confidence(evaluation: Evaluation, row: int) -> str:
    """A line with the confidence of `classify`, and with its label if that is not the model's own answer."""
    if not evaluation.classified:
        return ""
    label, confidence, _ = evaluation.classified[row]
    if confidence is None or not math.isfinite(confidence):
        return ""
    other_label = "" if label == evaluation.answers[row] else f"likeliest label {label}, "
    return markup.muted(f"{other_label}confidence {math.floor(1000 * confidence) / 1000:.3f}")


def _answer_cell(scores: Scores, row: int, footnote: str = "") -> markup.Html:
    """An answer after its folded reasoning, marked right or wrong if that is known, and with any judge's reason."""
    parts: list[str] = []
    if row < len(scores.reasonings) and scores.reasonings[row]:
        parts.append(markup.folded("Reasoning", scores.reasonings[row]))
    is_right = None if scores.are_right is None else scores.are_right[row]
    if is_right:
        parts.append(markup.tag("b", "✓ ", style=f"color:{markup.GREEN}"))
    elif is_right is not None:
        parts.append(markup.tag("b", "✕ ", style=f"color:{markup.RED}"))
    parts += [scores.answers[row], footnote]
    if scores.grades and (grade := scores.grades[row]):
        parts.append(markup.muted(f"{_GRADES[grade.is_right]}: {grade.reason}"))
    return text_cell(*parts)
