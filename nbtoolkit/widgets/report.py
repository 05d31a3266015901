"""An evaluation as one HTML file that needs no kernel, script or network."""

from __future__ import annotations

import html
import mimetypes
import os
from pathlib import Path
from typing import TYPE_CHECKING

from nbtoolkit.common import markup
from nbtoolkit.common.errors import ToolkitError, switch
from nbtoolkit.common.files import PathLike, staged_output, user_path
from nbtoolkit.data.records import rows_of
from nbtoolkit.evaluation.cells import wrapped
from nbtoolkit.evaluation.scores import without_folders
from nbtoolkit.methods import method_named
from nbtoolkit.recipe import SHOWN
from nbtoolkit.widgets.charts import headline_charts, loss_chart
from nbtoolkit.widgets.comparison import NO_ANSWERS, answer_table, require_evaluation
from nbtoolkit.widgets.label_views import label_views

if TYPE_CHECKING:
    from nbtoolkit.evaluation.scores import Evaluation

_HEAD = (
    '<!doctype html>\n<html lang="en"><head><meta charset="utf-8"><meta name="generator" content="nbtoolkit">'
    '<meta name="viewport" content="width=device-width,initial-scale=1"><meta name="color-scheme" content="light dark">'
)
# Kinds of file that mimetypes does not know.
_DATA_SUFFIXES = (".jsonl", ".ndjson", ".parquet", ".xlsx", ".md", ".yaml", ".toml", ".ipynb")
_STYLE = "font:15px/1.45 system-ui,sans-serif;max-width:1100px;margin:2em auto;padding:0 1em"


def save_report(evaluation: Evaluation, path: PathLike, *, overwrite: bool = False) -> Path:
    """Write the scores of `evaluation`, the run's curves and every answer to `path`, as one HTML file.

    evaluation: what `evaluate` returned.
    path: the file to write, such as "report.html".
    overwrite: replace any file. Without it, only an earlier report that nobody has changed is replaced.

    >>> nbt.save_report(evaluation, "report.html")
    """
    require_evaluation(evaluation)
    path = _report_path(path)
    overwrite = switch("overwrite", overwrite)
    page = _page(evaluation)
    with staged_output(path, overwrite=overwrite) as scratch:
        scratch.write_text(page, encoding="utf-8", errors="replace")
    return path


def _report_path(given: PathLike) -> Path:
    """Refuse a folder, and a name whose suffix stands for another kind of file."""
    path = user_path(given, 'a file, such as "report.html"')
    if os.path.isdir(path):
        raise ToolkitError(f'The path is {str(path)!r}, but must name a file, such as "report.html".')
    mime_type, _ = mimetypes.guess_type(path.name)
    has_another_type = mime_type is not None and "html" not in mime_type
    if has_another_type or path.suffix.lower() in _DATA_SUFFIXES:
        raise ToolkitError(f"A report is an HTML page, and {path} names another kind of file. Let it end in .html.")
    return path


def _page(evaluation: Evaluation) -> str:
    title = f"Evaluation of {evaluation.model_name}"
    subtitle = f"{rows_of(evaluation.rows, evaluation.short_data_name)}, scored as {evaluation.task}."
    rows = range(len(evaluation.prompts))
    body = markup.tag(
        "body",
        markup.tag("h1", title, style="overflow-wrap:anywhere"),
        markup.tag("p", subtitle),
        evaluation.summary_html(whole=True, charts=label_views(evaluation)),
        markup.tag("h2", "Training"),
        *_training_section(evaluation.run_directory),
        markup.tag("h2", "Answers"),
        answer_table(evaluation, rows) if rows else markup.muted(NO_ANSWERS),
        style=_STYLE,
    )
    return f"{_HEAD}<title>{html.escape(title)}</title></head>{body}</html>\n"


def _training_section(directory: Path | None) -> list[markup.Html]:
    """The run's curves and a table of its facts, or the reason why there are none."""
    from nbtoolkit.runs.naming import name_of
    from nbtoolkit.runs.run import Run

    if directory is None:
        return [markup.muted("The model has no training run, so there is no loss curve.")]
    try:
        run = Run.open(directory)
    except ToolkitError:
        return [markup.notice("warning", f"There is no loss curve, because the run {directory.name} cannot be read.")]
    # A report is for passing on, so it names no folder's path.
    facts = [(title, value) for title, value in run.facts() if title not in ("Model", "Folder", "Went on from")]
    facts.append(("Run", name_of(run.directory, run.record)))
    if run.parent:
        facts.append(("Went on from", without_folders(run.parent)))
    for name in SHOWN:
        title = name.replace("_", " ").capitalize()
        facts.append((title, str(run.record.settings.get(name))))
    charts = headline_charts([step.metrics for step in run.history], len(run.history))
    if not method_named(run.method).uses_rewards:  # The loss of a policy gradient stays near 0, whatever is learned.
        charts.append(loss_chart({"training": run.losses}, eval_losses=run.eval_losses))
    return [*charts, markup.table(wrapped(facts))]
