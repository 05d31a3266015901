"""Loss curves and other charts as HTML images, in colours that suit light and dark themes.

They are drawn with matplotlib, but without pyplot and its global state.
"""

from __future__ import annotations

import base64
import html
import io
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, cast

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator, PercentFormatter

from nbtoolkit.common import markup
from nbtoolkit.events import HEADLINES

if TYPE_CHECKING:
    from nbtoolkit.evaluation.thresholds import CoverageCurve

_DOTS_PER_INCH = 130
_COLOURS = (markup.BLUE, markup.AMBER, markup.GREEN, markup.PURPLE, markup.RED, markup.GREY)
_DASHES = ("-", "--", "-.", ":")
_MOST_POINTS = 400
_FEW_POINTS = 20


def loss_chart(
    curves: Mapping[str, Sequence[float]],
    *,
    eval_losses: Mapping[int, float] | None = None,
    steps: int | None = None,
    at: Sequence[int] | None = None,
) -> markup.Html:
    """Draw one line for each named curve of training losses. `eval_losses` is by step, and the axis ends at `steps`.

    `at` has the step of each loss, unless every step has one.
    """
    axes = new_axes("step", "loss")
    needs_legend = len(curves) > 1 or bool(eval_losses)
    for number, (name, losses) in enumerate(curves.items()):
        _plot_curve(axes, losses, _as_label(name) if needs_legend else None, number, at)
    if eval_losses:
        _plot_held_out(axes, eval_losses)
    _set_step_axis(axes, steps)
    axes.set_ylim(bottom=min(0, axes.dataLim.ymin))
    descriptions = [_described(name, losses, at) for name, losses in curves.items() if losses]
    return to_html(axes, f"Loss curve. {'; '.join(descriptions)}")


def held_out_chart(curves: Mapping[str, Mapping[int, float]]) -> markup.Html:
    """Draw held-out losses by step. Each curve has the colour that `loss_chart` gives the one in its place."""
    axes = new_axes("step", "held-out loss")
    last_losses = []
    for number, (name, losses) in enumerate(curves.items()):
        if losses:
            (line,) = axes.plot(list(losses), list(losses.values()), label=_as_label(name), marker="o", markersize=3)
            _set_line_style(line, number)
            last_losses.append(f"{name}: {losses[max(losses)]:.3f}")
    _set_step_axis(axes, None)
    return to_html(axes, f"Held-out loss curves, which end at {'; '.join(last_losses)}")


def metric_chart(
    metrics: Sequence[Mapping[str, float]], name: str, title: str, steps: int, *, at: Sequence[int] | None = None
) -> markup.Html:
    """Draw the DPO or GRPO metric `name`, also on the held-out rows. `metrics` has an entry for each step in `at`.

    Without `at`, that is every step.
    """
    values = [step_metrics.get(name, np.nan) for step_metrics in metrics]
    held_out = {}
    for step, step_metrics in zip(at or range(1, len(metrics) + 1), metrics, strict=False):
        if f"eval_{name}" in step_metrics:
            held_out[step] = step_metrics[f"eval_{name}"]

    axes = new_axes("step", title)
    _plot_curve(axes, values, "training" if held_out else None, 0, at)
    if held_out:
        _plot_held_out(axes, held_out)
    _set_step_axis(axes, steps)
    return to_html(axes, f"Curve of the {_described(title, values, at)}")


def headline_charts(
    metrics: Sequence[Mapping[str, float]], steps: int, *, at: Sequence[int] | None = None
) -> list[markup.Html]:
    """Draw the metrics that say more about DPO or GRPO than the loss does. SFT has none."""
    names = set().union(*metrics)
    return [metric_chart(metrics, name, title, steps, at=at) for name, title, _ in HEADLINES if name in names]


def coverage_chart(curve: CoverageCurve) -> markup.Html:
    """Draw the accuracy of the most confident answers against their share of all rows, with its lower bound."""
    axes = new_axes("coverage: rows accepted", "accuracy", width=3.6, height=3)
    marker = "." if len(curve.rows) < _FEW_POINTS else None
    axes.plot(curve.coverage, curve.observed, color=markup.BLUE, marker=marker, label="on these rows")
    axes.plot(curve.coverage, curve.at_least, "--", color=markup.AMBER, marker=marker, label="at least, on new rows")
    # The bound of the first few rows is near 0, and would flatten all that matters.
    lowest = min(curve.observed[len(curve.rows) // 10 :].min(), curve.at_least[-1])
    bottom = max(0, lowest - 0.3 * (1 - lowest) - 0.02)
    axes.set(xlim=(0, 1.06), ylim=(bottom, 1 + 0.03 * (1 - bottom)))
    axes.xaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    axes.yaxis.set_major_locator(MaxNLocator(6, steps=[1, 2, 5, 10]))
    axes.yaxis.set_major_formatter(PercentFormatter(1, decimals=0 if bottom < 0.95 else 1))
    axes.grid(color=markup.GREY, alpha=0.2)
    half = int(np.searchsorted(curve.coverage, 0.5))
    description = (
        f"Accuracy against coverage: {curve.observed[half]:.1%} for the most confident {curve.coverage[half]:.0%} "
        f"of the rows, and {curve.observed[-1]:.1%} for all"
    )
    return to_html(axes, description)


def new_axes(x_label: str, y_label: str, *, width: float = 6.4, height: float = 2.2) -> Axes:
    """Make an empty chart. Its size is in inches."""
    figure = Figure(figsize=(width, height))
    figure.subplots_adjust(left=0.64 / width, right=0.98, top=0.96, bottom=0.48 / height)
    axes = figure.add_subplot()
    axes.set_xlabel(x_label, color=markup.GREY)
    axes.set_ylabel(y_label, color=markup.GREY)
    axes.tick_params(colors=markup.GREY, labelsize=8)
    axes.spines[["top", "right"]].set_visible(False)
    axes.spines[["left", "bottom"]].set_color(markup.GREY)
    return axes


def to_html(axes: Axes, description: str) -> markup.Html:
    """The chart as a self-contained image, with `description` for those who cannot see it."""
    buffer = io.BytesIO()
    save(axes, buffer)
    source = f"data:image/png;base64,{base64.b64encode(buffer.getvalue()).decode()}"
    style = f"width:{100 * cast(Figure, axes.figure).get_figwidth():.0f}px;max-width:100%"
    return markup.Html(f'<img alt="{html.escape(description)}" src="{source}" style="{style}">')


def save(axes: Axes, target: io.BytesIO | Path) -> None:
    """Write the chart as a PNG, with a legend if any of its curves has a label."""
    _, labels = axes.get_legend_handles_labels()
    if labels:
        axes.legend(frameon=False, labelcolor=markup.GREY, fontsize=8)
    cast(Figure, axes.figure).savefig(target, format="png", dpi=_DOTS_PER_INCH, transparent=True)


def _as_label(name: str) -> str:
    """A user's text for a legend, which would typeset what is between dollar signs, and drop what begins with "_"."""
    label = name.replace("$", r"\$")
    return f" {label}" if label.startswith("_") else label


def _plot_curve(axes: Axes, values: Sequence[float], label: str | None, number: int, at: Sequence[int] | None) -> None:
    """Plot one value for each step, or for each in `at`. A single value makes no line, so it gets a dot."""
    steps, means = _downsampled(values)
    if at:
        steps = np.asarray(at)[steps - 1]
    marker = "." if len(values) == 1 else None
    (line,) = axes.plot(steps, means, label=label, marker=marker)
    _set_line_style(line, number)


def _plot_held_out(axes: Axes, by_step: Mapping[int, float]) -> None:
    axes.plot(list(by_step), list(by_step.values()), "o--", color=markup.AMBER, markersize=4, label="held-out")


def _set_step_axis(axes: Axes, steps: int | None) -> None:
    axes.set_xlim(0, steps)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))


def _downsampled(values: Sequence[float]) -> tuple[np.ndarray, np.ndarray]:
    """Average a long curve over equal windows. Returns each window's last step, and its mean."""
    if not len(values):
        return np.empty(0), np.empty(0)
    window = math.ceil(len(values) / _MOST_POINTS)
    starts = np.arange(0, len(values), window)
    ends = np.append(starts[1:], len(values))
    sums = np.add.reduceat(np.asarray(values, dtype=float), starts)
    return ends, sums / (ends - starts)


def _set_line_style(line: Line2D, number: int) -> None:
    """Give a curve the dashes and the colour of its place in the chart."""
    line.set(linestyle=_DASHES[number % len(_DASHES)], color=_COLOURS[number % len(_COLOURS)], linewidth=1.4)


def _described(name: str, values: Sequence[float], at: Sequence[int] | None) -> str:
    return f"{name}: {values[0]:.3f} to {values[-1]:.3f} in {at[-1] if at else len(values)} steps"
