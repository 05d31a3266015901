"""The commands on data: `data` shows what would be trained on, `audit` what is wrong, and `synthesize` makes it."""

from __future__ import annotations

import argparse
import math
import os
from typing import NamedTuple

from nbtoolkit.cli import Outcome
from nbtoolkit.cli.arguments import (
    add_reading_arguments,
    add_recipe_flags,
    data_from,
    flag_for,
    read_without_warnings,
    reading_options,
    recipe_from,
)
from nbtoolkit.cli.teachers import add_teacher_arguments, endpoint_from
from nbtoolkit.cli.terminal import Terminal
from nbtoolkit.common import markup
from nbtoolkit.common.errors import ToolkitError, one_of
from nbtoolkit.data import Data
from nbtoolkit.data.auditing import audit, with_cheap_checks
from nbtoolkit.data.auditing.findings import KINDS, checked_audit_path
from nbtoolkit.data.preview import Passage, abridged
from nbtoolkit.data.records import counted
from nbtoolkit.data.report import Report
from nbtoolkit.data.rows import printable, turns
from nbtoolkit.methods import likely_method, method_named
from nbtoolkit.recipe import METHODS, Recipe

# The Recipe fields that have flags here. The first group means nothing without a model's tokenizer.
_TOKEN_FIELDS = ("max_length", "chat_template", "new_tokens", "start_from", "method_options")
_FIELDS = ("method", *_TOKEN_FIELDS, "revision", "trust_remote_code")
# The report's warning quotes so many skipped records. If there are more, the command lists them all.
_SKIPPED_IN_REPORT = 3
_HISTOGRAM_BINS = 10
_BAR_WIDTH = 40


class _DataView(NamedTuple):
    """A report on the data, and what is shown beside it."""

    report: Report
    paragraphs: list[str]
    json_fields: dict[str, object]


def add_data_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", help="a file, a folder or the name of a Hub data set")
    parser.add_argument(
        "--model", help="a Hub name, a model's folder or a saved recipe (.toml), to show the trained tokens and lengths"
    )
    parser.add_argument("--test", metavar="FILE", help="count this file's rows that are also in the data")
    parser.add_argument("--rows", type=int, default=3, metavar="N", help="how many rows to show (default: 3)")
    add_recipe_flags(parser, _FIELDS)
    add_reading_arguments(parser)


def run_data(args: argparse.Namespace) -> Outcome:
    _check_flags(args)
    recipe = recipe_from(args, _FIELDS) if args.model else None
    method = _chosen_method(args, recipe)
    needs_answers = method_named(method).needs_answers if method else None
    data = read_without_warnings(args.file, args, needs_answers)  # The report has them.
    test_data = data_from(args.test, args, method) if args.test else None

    if recipe:
        view = _view_with_model(data, recipe.replace(method=method or likely_method(data)), args.rows, args.terminal)
    else:
        view = _view_without_model(data, args.rows, needs_answers)
    report = with_cheap_checks(view.report, data, test_data)

    paragraphs = [report.to_text(args.terminal.worded)]
    if len(data.skipped) > _SKIPPED_IN_REPORT:
        paragraphs.append("\n".join(["Skipped:", *map(args.terminal.worded, data.skipped)]))
    paragraphs += view.paragraphs
    return Outcome(printable("\n\n".join(paragraphs)), report.to_dict() | view.json_fields)


def add_audit_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", help="a file, a folder or the name of a Hub data set")
    parser.add_argument("--test", "--held-out", metavar="FILE", help="find this file's rows that are also in the data")
    parser.add_argument("--output", metavar="FILE", help="save every finding, as .csv, .jsonl, .json or .html")
    parser.add_argument("--cleaned", metavar="FILE", help="save the data without the rows of --drop, as .jsonl")
    parser.add_argument(
        "--drop",
        action="append",
        choices=KINDS,
        help="a kind of finding to leave out of --cleaned; give the flag once for each (default: duplicates and leaks)",
    )
    parser.add_argument("--overwrite", action="store_true", help="replace files that nbtoolkit did not write")
    add_reading_arguments(parser)


def run_audit(args: argparse.Namespace) -> Outcome:
    if args.drop and not args.cleaned:
        raise ToolkitError("--drop never changes your file. Add --cleaned FILE.jsonl, to save the other rows there.")
    if args.output:
        checked_audit_path(args.output)
    paths = [os.path.realpath(os.path.expanduser(path)) for path in (args.output, args.cleaned) if path]
    inputs = {os.path.realpath(os.path.expanduser(path)) for path in (args.file, args.test) if path}
    if len(set(paths) - inputs) < len(paths):
        raise ToolkitError("--output and --cleaned each need a file of their own, which is not one of the data.")
    data = data_from(args.file, args, None)
    test_data = data_from(args.test, args, None) if args.test else None
    with args.terminal.progress() as progress:
        found = audit(data, test_data, progress=progress)

    paragraphs = [found.to_text(args.terminal.worded)]
    if args.output:
        paragraphs.append(f"Saved the findings to {found.save(args.output, overwrite=args.overwrite)}.")
    if args.cleaned:
        kept = data.without(found.to_drop(*args.drop or ()))
        path = kept.save(args.cleaned, overwrite=args.overwrite)
        paragraphs.append(f"Saved {counted(len(kept), 'row')} of {len(data):,} to {path}.")
    if found.findings and not paths:
        paragraphs.append("Nothing was changed. --output FILE saves all findings, and --cleaned FILE the other rows.")
    return Outcome("\n\n".join(paragraphs), found.to_dict())


def add_synthesize_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", nargs="+", help="documents or their folder, or a file of prompts or of examples")
    parser.add_argument("--output", metavar="FILE", required=True, help="the .jsonl file to write")
    parser.add_argument("--overwrite", action="store_true", help="replace a file that nbtoolkit did not write")
    parser.add_argument("--rows", type=int, metavar="N", help="how many rows to make")
    parser.add_argument("--label", dest="labels", action="append", help="an answer to pick; the flag once for each")
    parser.add_argument("--kind", default="auto", help="documents, prompts or examples (default: found out)")
    parser.add_argument("--max-new-tokens", type=int, default=1024, help="for the answer to a prompt")
    parser.add_argument("--output-dir", default="runs", metavar="DIR", help="where the teacher's answers are kept")
    add_teacher_arguments(parser, "teacher", "writes the rows", required=True)
    add_reading_arguments(parser)


def run_synthesize(args: argparse.Namespace) -> Outcome:
    from nbtoolkit.runs import evaluating
    from nbtoolkit.synthesis.making import Order

    endpoint = endpoint_from(args, "teacher")
    source = args.source if len(args.source) > 1 else args.source[0]
    order = Order(source, args.rows, args.labels, args.kind, args.max_new_tokens, reading_options(args))
    order.check_output(args.output, args.source)
    with args.terminal.progress() as progress:
        teacher = endpoint or evaluating.load_for_answering(args.teacher, progress)
        data = order.filled_by(teacher, args.output_dir, progress)
    path = data.save(args.output, overwrite=args.overwrite)
    result = {"path": path, "rows": len(data), "dropped": data.dropped, "teachers": data.teachers}
    return Outcome(f"{data!r}\n\nSaved {counted(len(data), 'row')} to {path}.", result | {"sample": list(data[:3])})


def _check_flags(args: argparse.Namespace) -> None:
    if args.rows < 0:
        raise ToolkitError(f"--rows must be 0 or more, not {args.rows}.")
    for name in _TOKEN_FIELDS:
        if not args.model and getattr(args, name) not in (None, "auto"):
            raise ToolkitError(f"{flag_for(name)} is about tokens, which depend on the model. Add --model NAME.")


def _chosen_method(args: argparse.Namespace, recipe: Recipe | None) -> str | None:
    """The method of --method or of a saved recipe. With neither, rows for any method are accepted."""
    if recipe and args.model.endswith(".toml"):
        return recipe.method
    return one_of(*METHODS)("method", args.method) if args.method else None


def _view_without_model(data: Data, row_count: int, needs_answers: bool | None) -> _DataView:
    """The first rows as they were read."""
    report = Report.of(data)
    if needs_answers is False:
        report.findings.pop("empty_answers", None)
    rows = list(data[:row_count])
    paragraphs = []
    for index, row in enumerate(rows):
        lines = [f"{role}: {abridged(text)}" for role, text in turns(row) + data.rejected_turns(index)]
        paragraphs.append("\n".join([str(data.places[index]), *lines]))
    paragraphs.append("Add --model NAME to see the trained tokens and the lengths.")
    return _DataView(report, paragraphs, {"sample": rows})


def _view_with_model(data: Data, recipe: Recipe, row_count: int, terminal: Terminal) -> _DataView:
    """The first rows as the model would be trained on them, and a histogram of all rows' lengths."""
    from nbtoolkit.planning.resolving import preview_training  # It brings torch.

    with terminal.progress() as progress:
        preview = preview_training(recipe, data, progress=progress)
    passages = []
    for index in range(min(row_count, len(preview))):
        passages += preview.passages(index)
    bins = preview.histogram(bins=_HISTOGRAM_BINS)

    paragraphs = [_passage_as_text(passage, terminal) for passage in passages]
    paragraphs.append(_histogram(bins, preview.max_length))
    json_fields: dict[str, object] = {
        "sample": list(data[:row_count]),
        "as_trained": [_passage_as_json(passage) for passage in passages],
        "histogram": [{"from": low, "to": high, "count": count} for low, high, count in bins],
    }
    return _DataView(preview.report, paragraphs, json_fields)


def _passage_as_json(passage: Passage) -> list[dict[str, object]]:
    return [{"text": text, "trained": is_trained} for text, is_trained in passage.stretches]


def _passage_as_text(passage: Passage, terminal: Terminal) -> str:
    """A passage under its caption, with [[ and ]] around the trained tokens."""
    marked = ""
    for text, is_trained in passage.stretches:
        marked += f"[[{abridged(text)}]]" if is_trained else abridged(text)
    legend = " (between [[ and ]])" if passage.is_trained else ""
    return f"{terminal.worded(passage.caption)}{legend}\n{marked.rstrip()}"


def _histogram(bins: list[tuple[int, int, int]], max_length: int) -> str:
    """A bar for each bin of (fewest tokens, most tokens, rows), and a line where `max_length` cuts."""
    tallest = max(count for _, _, count in bins)
    lines = []
    for low, high, count in bins:
        bar = "#" * math.ceil(count * _BAR_WIDTH / tallest)
        lines.append((f"{low:,}-{high:,}", f"{count:,}", bar))
    bins_that_fit = sum(high <= max_length for _, high, _ in bins)
    lines.insert(bins_that_fit, ("", "", f"--- max_length {max_length:,} ---"))
    return markup.text_table(lines, ["Tokens", "Rows", ""])
