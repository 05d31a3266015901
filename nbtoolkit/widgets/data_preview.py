"""`DataPreview`: the rows as the model sees them, their lengths and the report, before any weights load."""

from __future__ import annotations

import os
from dataclasses import replace
from typing import TYPE_CHECKING

import ipywidgets
import traitlets

from nbtoolkit.common import markup
from nbtoolkit.common.errors import ToolkitError
from nbtoolkit.common.files import PathLike
from nbtoolkit.data import Data
from nbtoolkit.data.auditing import with_cheap_checks
from nbtoolkit.data.loading import load_for, load_for_any
from nbtoolkit.data.preview import Passage, Preview, abridged
from nbtoolkit.data.thumbnails import thumbnails
from nbtoolkit.events import Listener, ignore
from nbtoolkit.methods import likely_method, method_named
from nbtoolkit.recipe import Recipe, as_recipe
from nbtoolkit.widgets import charts
from nbtoolkit.widgets.base import Panel, wrapping_row
from nbtoolkit.widgets.wording import for_widgets

if TYPE_CHECKING:
    from nbtoolkit.model.handle import Model
    from nbtoolkit.planning import Plan

_TRAINED_STYLE = f"background:{markup.GREEN}44;color:inherit;border-bottom:2px solid {markup.GREEN}"


class DataPreview(Panel):
    """Pages through the tokens that training would use. `index` is the example on show, and `findings` the report.

    data: a Data, or what `load_data` takes.
    model: a name, a folder, a Recipe, a Plan or a Model. The last three also bring their method, chat template, new
        tokens and `start_from`.
    max_length: where rows are cut, in place of the Recipe's.
    test: test rows. The report counts those that are also in `data`, or nearly so.
    progress: a function that receives events while the rows are read and tokenised.

    >>> nbt.DataPreview(data, recipe, test=held_out).findings
    """

    index = traitlets.Int(0)

    def __init__(
        self,
        data: object,
        model: PathLike | Recipe | Plan | Model,
        *,
        max_length: int | str = "auto",
        test: object = None,
        progress: Listener = ignore,
    ) -> None:
        from nbtoolkit.planning.resolving import preview_training  # It imports torch.

        if data is None:
            raise ToolkitError("There is no data to preview. Choose a file in the DataPicker, or call load_data.")
        recipe = _recipe_of(model)
        # A model's name or folder says nothing about the method, which is then guessed from the rows.
        is_name_only = isinstance(model, str | os.PathLike) and not os.fspath(model).endswith(".toml")
        method = None if is_name_only else recipe.method
        rows = _read_rows(data, method, progress)
        recipe = recipe.replace(method=method or likely_method(rows))
        if max_length != "auto":
            recipe = recipe.replace(max_length=max_length)
        tokenizer = getattr(model, "tokenizer", None)
        reasoning = getattr(model, "chosen_reasoning", None)
        preview = preview_training(recipe, rows, tokenizer=tokenizer, reasoning=reasoning, progress=progress)
        report = with_cheap_checks(preview.report, rows, None if test is None else _read_rows(test, method, ignore))
        if rows is data:
            report = replace(report, already_shown=rows.origin)

        super().__init__()
        self._preview = preview
        self.findings = report
        self.row = ipywidgets.HTML()
        histogram = ipywidgets.HTML(_length_histogram(preview))
        report_card = ipywidgets.HTML(report.to_html(for_widgets))
        self.show(self._make_pager(), self.row, histogram, report_card)
        self.observe(self.guarded(self._draw), "index")
        self._draw()

    def summary(self) -> str:
        return repr(self.findings)

    @traitlets.validate("index")
    def _clamp_index(self, proposal: traitlets.Bunch) -> int:
        return max(0, min(int(proposal.value), len(self._preview) - 1))

    def _make_pager(self) -> ipywidgets.HBox:
        count = len(self._preview)
        self.previous = ipywidgets.Button(description="Previous", layout={"width": "90px"})
        self.next = ipywidgets.Button(description="Next", layout={"width": "90px"})
        self.number = ipywidgets.BoundedIntText(1, min=1, max=count, description="Example", layout={"width": "190px"})
        self.previous.on_click(self.guarded(lambda _: self._go_to(self.index - 1)))
        self.next.on_click(self.guarded(lambda _: self._go_to(self.index + 1)))
        self.number.observe(self.guarded(lambda change: self._go_to(change.new - 1)), "value")
        return wrapping_row([self.previous, self.next, self.number, ipywidgets.Label(f"of {count:,}")])

    def _go_to(self, index: int) -> None:
        self.index = index

    def _draw(self, change: object = None) -> None:
        self.row.value = "".join(map(_passage_html, self._preview.passages(self.index)))
        self.number.value = self.index + 1
        self.previous.disabled = self.index == 0
        self.next.disabled = self.index == len(self._preview) - 1


def _recipe_of(model: object) -> Recipe:
    """The Recipe as it was asked for. Training measures the rows again, whatever length a plan has assumed."""
    plan = getattr(model, "plan", model)
    recipe = getattr(plan, "recipe", plan)
    if not isinstance(recipe, Recipe | str | os.PathLike):
        kind = type(model).__name__
        raise ToolkitError(f"The model must be a name, a folder, a Recipe, a Plan or a Model, not {kind}.")
    return as_recipe(recipe)


def _read_rows(source: object, method: str | None, progress: Listener) -> Data:
    """Read `source` as `train` would for this method, or for any method that can use it."""
    if method is None:
        return load_for_any(source, progress=progress)
    return load_for(source, needs_answers=method_named(method).needs_answers, progress=progress)


def _passage_html(passage: Passage) -> markup.Html:
    """A row's text under its caption, with the trained tokens highlighted."""
    pieces = []
    for text, is_trained in passage.stretches:
        shown = abridged(text)
        pieces.append(markup.tag("mark", shown, style=_TRAINED_STYLE) if is_trained else shown)
    legend = ". The model learns the highlighted text." if passage.is_trained else "."
    body = markup.tag("div", markup.code(*pieces), style="max-height:360px;overflow-y:auto")
    return markup.tag("div", markup.muted(for_widgets(passage.caption), legend), thumbnails(passage.images), body)


def _length_histogram(preview: Preview) -> markup.Html:
    """Draw the rows' lengths in tokens, with a line where they are cut."""
    max_length = preview.max_length
    bins = preview.histogram()
    axes = charts.new_axes("Tokens in a row", "Rows", height=1.9)
    axes.bar(
        x=[low - 0.5 for low, _, _ in bins],
        height=[count for _, _, count in bins],
        width=[high - low + 1 for low, high, _ in bins],
        align="edge",
        color=[markup.BLUE if high <= max_length else markup.AMBER for _, high, _ in bins],
    )
    counts = [count for _, _, count in bins if count]
    # The few long rows are the ones that matter here, and a linear scale would hide them.
    if max(counts) > 100 * min(counts):
        axes.set_yscale("log")
        axes.set_ylim(bottom=0.5)
    else:
        axes.locator_params(axis="y", integer=True)
    if len(bins) == 1:  # Rows with pictures of one size often all have the same length.
        axes.set_xlim(left=max(bins[0][0] - 10, 0), right=max(bins[0][1], max_length) + 10)
    axes.locator_params(axis="x", integer=True)
    axes.axvline(max_length + 0.5, color=markup.RED, linestyle="--", linewidth=1.2, label=f"Cut at {max_length:,}")
    longest = int(preview.uncut_lengths.max())
    description = f"Histogram of row lengths. The longest has {longest:,} tokens; the cut-off is {max_length:,}."
    return charts.to_html(axes, description)
