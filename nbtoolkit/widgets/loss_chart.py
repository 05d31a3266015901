"""Loss curves."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib.ticker import MaxNLocator

from nbtoolkit import markup
from nbtoolkit.widgets import charts

_COLOURS = (markup.BLUE, markup.AMBER, markup.GREEN, markup.PURPLE, markup.RED, markup.GREY)
_DASHES = ("-", "--", "-.", ":")
_MOST_POINTS = 400


def loss_chart(
    curves: Mapping[str, Sequence[float]], *, eval_losses: Mapping[int, float] | None = None, steps: int | None = None
) -> markup.Html:
    """One line for each named curve. A long curve is drawn as the means of equal stretches."""
    axes = charts.new_axes("step", "loss")
    for number, (name, losses) in enumerate(curves.items()):
        starts = np.arange(0, len(losses), -(-len(losses) // _MOST_POINTS) or 1)
        ends = np.append(starts[1:], len(losses))[: len(starts)]
        means = np.add.reduceat(np.asarray(losses, dtype=float), starts) / (ends - starts) if len(losses) else []
        dashes, colour = _DASHES[number % len(_DASHES)], _COLOURS[number % len(_COLOURS)]
        label = name.replace("$", r"\$") if len(curves) > 1 or eval_losses else None
        axes.plot(
            ends, means, dashes, color=colour, label=label, linewidth=1.4, marker="." if len(losses) == 1 else None
        )
    if eval_losses:
        axes.plot(
            list(eval_losses), list(eval_losses.values()), "o--", color=markup.AMBER, markersize=4, label="evaluation"
        )
    axes.set_xlim(0, steps)
    axes.set_ylim(bottom=0)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    ends_of = [
        f"{name}: {losses[0]:.3f} to {losses[-1]:.3f} in {len(losses)} steps"
        for name, losses in curves.items()
        if losses
    ]
    return charts.to_html(axes, f"Loss curve. {'; '.join(ends_of)}")
