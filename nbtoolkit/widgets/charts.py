"""Drawing with matplotlib, without pyplot's global state, in colours that suit light and dark themes."""

from __future__ import annotations

import base64
import html
import io
from pathlib import Path
from typing import cast

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from nbtoolkit import markup

_DOTS_PER_INCH = 130


def new_axes(x_label: str, y_label: str, *, height: float = 2.2) -> Axes:
    figure = Figure(figsize=(6.4, height))
    figure.subplots_adjust(left=0.1, right=0.98, top=0.96, bottom=0.48 / height)
    axes = figure.add_subplot()
    axes.set_xlabel(x_label, color=markup.GREY)
    axes.set_ylabel(y_label, color=markup.GREY)
    axes.tick_params(colors=markup.GREY, labelsize=8)
    axes.spines[["top", "right"]].set_visible(False)
    axes.spines[["left", "bottom"]].set_color(markup.GREY)
    return axes


def save(axes: Axes, target: io.BytesIO | Path) -> None:
    if axes.get_legend_handles_labels()[1]:
        axes.legend(frameon=False, labelcolor=markup.GREY, fontsize=8)
    cast(Figure, axes.figure).savefig(target, format="png", dpi=_DOTS_PER_INCH, transparent=True)


def to_html(axes: Axes, description: str) -> markup.Html:
    """The chart as a self-contained image, with `description` for those who cannot see it."""
    buffer = io.BytesIO()
    save(axes, buffer)
    source = f"data:image/png;base64,{base64.b64encode(buffer.getvalue()).decode()}"
    return markup.Html(f'<img alt="{html.escape(description)}" src="{source}" style="width:640px;max-width:100%">')
