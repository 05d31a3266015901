"""What an evaluation of labels shows at a glance: accuracy against coverage, beside a confusion matrix.

The matrix is a table and no picture, so that the browser sets its labels: in any script, and in the theme's colour.
"""

from __future__ import annotations

import html
from collections import Counter
from typing import TYPE_CHECKING

from nbtoolkit.common import markup
from nbtoolkit.data.records import shortened
from nbtoolkit.widgets.charts import coverage_chart

if TYPE_CHECKING:
    from nbtoolkit.evaluation.scores import Evaluation

_MOST_LABELS = 12
_MODEST_ACCURACY = 0.9
_CELL = "padding:2px 3px;min-width:1.5em;text-align:center;vertical-align:middle"
_RIGHT = "58,154,92"
_WRONG = "214,73,63"


def label_views(evaluation: Evaluation) -> markup.Html:
    """The chart and the matrix, side by side where the page has room. Empty unless the task is one of labels."""
    blocks = []
    if curve := evaluation.coverage_curve:
        caption = "Accept only the most confident answers, and they are this accurate."
        if evaluation.scores.get("valid_label", 1) < 1:
            caption += " Here the model has to choose a label, so it can do better than in the table above."
        if evaluation.threshold(_MODEST_ACCURACY) is None:
            caption += f" {evaluation.describe_threshold(_MODEST_ACCURACY)}"
        blocks.append(_block("Accuracy against coverage", coverage_chart(curve), caption, flex="1 1 280px"))
    if evaluation.by_label:
        blocks.append(_confusion_block(evaluation))
    if not blocks:
        return markup.Html("")
    return markup.tag("div", *blocks, style="display:flex;flex-wrap:wrap;gap:12px 20px;margin:10px 0")


def _block(title: str, content: markup.Html, caption: str, *, flex: str) -> markup.Html:
    heading = markup.tag("div", title, style="font-weight:600")
    return markup.tag("div", heading, content, markup.muted(caption), style=f"flex:{flex};min-width:0")


def _confusion_block(evaluation: Evaluation) -> markup.Html:
    labels = _shown_labels(evaluation)
    counts = {label: Counter({label: int(evaluation.by_label[label]["rows"])}) for label in labels}
    for expected, answer, rows in evaluation.confusions:
        if expected in counts:
            counts[expected][expected] -= rows
            counts[expected][answer] += rows
    others = {label: counts[label].total() - sum(counts[label][answer] for answer in labels) for label in labels}
    has_others = any(others.values())

    header = [markup.tag("th", "Expected ↓ Answered →", style="text-align:left;font-weight:400;opacity:.75")]
    header += [_cell("th", str(number), label) for number, label in enumerate(labels, 1)]
    if has_others:
        header.append(_cell("th", "other", "any other answer"))
    lines = [header]
    for number, label in enumerate(labels, 1):
        total = counts[label].total()
        line = [_label_cell(number, label)]
        line += [_count_cell(counts[label][answer], total, label, answer) for answer in labels]
        if has_others:
            line.append(_count_cell(others[label], total, label, None))
        lines.append(line)

    rows_html = [markup.tag("tr", *line, style="background:none") for line in lines]
    style = "border-collapse:collapse;table-layout:auto;margin:4px 0;font-size:.88em;line-height:1.25"
    table = markup.tag("div", markup.tag("table", *rows_html, style=style), style="overflow-x:auto")
    caption = "A column is the label of the same number."
    if len(labels) < len(evaluation.by_label):
        caption = f"The {len(labels)} most confused of {len(evaluation.by_label):,} labels. {caption}"
    return _block("Confusion matrix", table, caption, flex="1.7 1 480px")


def _shown_labels(evaluation: Evaluation) -> list[str]:
    """All labels, or of many those with the commonest confusions, each beside the one that it is mistaken for."""
    if len(evaluation.by_label) <= _MOST_LABELS:
        return sorted(evaluation.by_label)
    confused = [label for expected, answer, _ in evaluation.confusions for label in (expected, answer)]
    in_order = dict.fromkeys([*confused, *evaluation.by_label])
    return [label for label in in_order if label in evaluation.by_label][:_MOST_LABELS]


def _label_cell(number: int, label: str) -> markup.Html:
    # Labels such as card_payment_fee_charged have no space to break at. <bdi> keeps the number left of Arabic text.
    words = [markup.escape(word) for word in shortened(label, width=80).split("_")]
    name = markup.tag("bdi", markup.Html("_<wbr>".join(words)))
    style = "text-align:left;vertical-align:middle;font-weight:400;padding:2px 6px 2px 0;overflow-wrap:anywhere"
    return markup.tag("th", markup.tag("b", number), " ", name, style=f"{style};min-width:9em;border-top:{markup.RULE}")


def _count_cell(count: int, total: int, expected: str, answer: str | None) -> markup.Html:
    """A count, shaded by its share of the expected label's rows. An `answer` of None stands for all others."""
    style = f"border:{markup.RULE}"
    if not count:
        return _cell("td", "", "", style)
    colour = _RIGHT if answer == expected else _WRONG
    style += f";background:rgba({colour},{0.15 + 0.5 * count / total:.2f})"
    return _cell("td", f"{count:,}", f"{expected} → {'other' if answer is None else answer}", style)


def _cell(name: str, text: str, tooltip: str, style: str = "") -> markup.Html:
    title = f' title="{html.escape(tooltip)}"' if tooltip else ""
    return markup.Html(f'<{name}{title} style="{_CELL};{style}">{markup.escape(text)}</{name}>')
