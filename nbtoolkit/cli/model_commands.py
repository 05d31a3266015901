"""The commands that use a model or a finished run: generate, evaluate, export and code."""

from __future__ import annotations

import argparse
import contextlib
import json
import os
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from nbtoolkit import pipeline
from nbtoolkit.cli import Outcome
from nbtoolkit.cli.arguments import InputFile, add_reading_arguments, data_from, reading_options
from nbtoolkit.cli.teachers import add_teacher_arguments, endpoint_from
from nbtoolkit.common.errors import ToolkitError
from nbtoolkit.common.files import user_path
from nbtoolkit.data.prompt_files import PromptFile
from nbtoolkit.data.records import counted
from nbtoolkit.data.row_files import checked_target
from nbtoolkit.events import Event, Listener, Note
from nbtoolkit.recipe import Recipe

if TYPE_CHECKING:
    from nbtoolkit.model.handle import Model

# Each flag's `dest` is the name of the argument in code, which is how `Terminal` finds the flag for a setting.


def add_generate_arguments(parser: argparse.ArgumentParser) -> None:
    _add_model_arguments(parser)
    # With nargs="*", a prompt could not follow an option.
    prompts = parser.add_argument("prompts", metavar="PROMPT", nargs="+")
    prompts.required = False
    parser.add_argument("--input", metavar="FILE", help="a data file with a prompt in each row, in place of PROMPT")
    parser.add_argument(
        "--output", metavar="FILE", help="a .csv or .jsonl file to write; after a stop, it is continued"
    )
    parser.add_argument("--overwrite", action="store_true", help="replace the file at --output")
    parser.add_argument("--max-new-tokens", type=int, default=256)
    parser.add_argument("--temperature", type=float, default=0)
    parser.add_argument("--top-p", type=float, default=1)
    parser.add_argument("--seed", type=int)
    parser.add_argument("--no-adapter", dest="adapter", action="store_false", help="ask the base model")
    parser.add_argument("--tools", metavar="FILE", help="a JSON list of the schemas of tools that the model may call")
    parser.add_argument("--schema", metavar="FILE", help="a JSON Schema that each answer must fit")
    parser.add_argument(
        "--confidence", action="store_true", help="answer with one of the labels, and add its probability"
    )
    parser.add_argument(
        "--label",
        dest="labels",
        action="append",
        metavar="LABEL",
        help="with --confidence, a possible answer; give the flag once for each (default: those of training)",
    )
    add_reading_arguments(parser, image_also=". Without --input, it is the file of a picture to ask about")


def run_generate(args: argparse.Namespace) -> Outcome:
    from nbtoolkit.model import answer_tables, labelling, schemas
    from nbtoolkit.model.generation import Request
    from nbtoolkit.model.labels import Label

    pictures = [] if args.input else args.image or []
    if bool(args.prompts or pictures) == bool(args.input):
        raise ToolkitError("Give either prompts or --input FILE.")
    if args.output:
        answer_tables.require_free_or_unfinished(args.output, overwrite=args.overwrite)
    tools = _json_in(args.tools, "--tools", "a list of schemas")
    schema = None if args.schema is None else schemas.checked_schema(_json_in(args.schema, "--schema", "a JSON Schema"))
    file = PromptFile(args.input, reading_options(args)) if args.input else None
    model = _model_from(args)
    request = Request.checked(
        model,
        args.max_new_tokens,
        args.adapter,
        temperature=args.temperature,
        top_p=args.top_p,
        seed=args.seed,
        tools=tools,
        schema=schema,
        labels=args.labels,
        classifies=args.confidence or bool(args.labels),
    )
    with args.terminal.progress() as progress:
        if file:
            rows = labelling.rows_of_file(model, file, progress)
        else:
            rows = labelling.rows_of(model, args.prompts or [], progress, pictures)
        answers = labelling.answer_rows(model, rows, request, args.output, progress, overwrite=args.overwrite)

    prompts = [row.question for row in rows]
    result: dict[str, object] = {"prompts": prompts, "answers": answers}
    result["messages"] = [answer.message for answer in answers]
    texts: list[str] = list(answers)
    if request.labels:
        confidences = [answer.confidence if isinstance(answer, Label) else None for answer in answers]
        result["confidences"] = confidences
        texts = [f"{text} ({share:.1%})" if share else "" for text, share in zip(texts, confidences, strict=True)]
    if not args.output:
        return Outcome("\n\n".join(texts), result)
    path = checked_target(args.output)
    return Outcome(f"Wrote {counted(len(answers), 'row')} to {path}.", result | {"path": path})


def _json_in(argument: str | None, flag: str, what: str) -> object:
    """The content of the JSON file that a flag names. The JSON itself may stand in the file's place."""
    if argument is None or (argument.lstrip().startswith(("[", "{")) and not os.path.exists(argument)):
        return argument
    path = user_path(argument, f"a JSON file with {what}")
    try:
        return json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        cause = getattr(error, "strerror", None) or error
        raise ToolkitError(f"Cannot read {path}: {cause}. {flag} takes a JSON file with {what}.") from None


def add_evaluate_arguments(parser: argparse.ArgumentParser) -> None:
    _add_model_arguments(parser)
    parser.add_argument("data", metavar="DATA", help="the test data")
    parser.add_argument("--max-new-tokens", type=int)
    parser.add_argument("--rewards", action="append", metavar="NAME", help="a reward to score with, as in a recipe")
    parser.add_argument(
        "--accuracy",
        type=float,
        metavar="SHARE",
        help="say above which confidence answers are this accurate, such as 0.95",
    )
    parser.add_argument(
        "--no-forgetting", dest="forgetting", action="store_false", help="leave out the general questions"
    )
    parser.add_argument("--output", metavar="FILE", help="a .csv or .jsonl file to write, with a row for each answer")
    parser.add_argument("--overwrite", action="store_true", help="replace the file at --output")
    add_teacher_arguments(parser, "against", "it is compared with")
    add_teacher_arguments(parser, "judge", "grades the answers")
    add_reading_arguments(parser)


def run_evaluate(args: argparse.Namespace) -> Outcome:
    from nbtoolkit.evaluation.thresholds import checked_accuracy

    _check_output(args)
    if args.accuracy is not None:
        checked_accuracy(args.accuracy)
    against = endpoint_from(args, "against") or args.against
    judge = endpoint_from(args, "judge") or args.judge
    file = InputFile(args.data, args)
    model = _model_from(args)
    data = file.test_rows(model.trained.prompt_template, model.plan.method, model.trained.kinds.labels)
    with args.terminal.progress() as progress:
        evaluation = pipeline.evaluate(
            model,
            data,
            against=against,
            judge=judge,
            max_new_tokens=args.max_new_tokens,
            forgetting=args.forgetting,
            rewards=args.rewards,
            progress=progress,
        )
    if args.output:
        evaluation.save(args.output, overwrite=True)
    text = args.terminal.shown(evaluation, [evaluation.verdict])
    if args.accuracy is None:
        return Outcome(text, evaluation.to_dict())
    found = evaluation.threshold(args.accuracy)
    text += "\n" + args.terminal.worded(evaluation.describe_threshold(args.accuracy))
    return Outcome(text, evaluation.to_dict() | {"threshold": found and found._asdict()})


def add_export_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", metavar="RUN", help="a run folder")
    parser.add_argument("path", metavar="PATH", help="the folder or .gguf file to write")
    parser.add_argument("--format", help="adapter, merged or gguf (default: gguf for a .gguf path, else merged)")
    parser.add_argument("--precision", help="the stored type, such as bf16, or q8_0 and q4_k_m for gguf")
    parser.add_argument("--base", default="trained", help="merge into the trained (default) or the original weights")
    parser.add_argument("--overwrite", action="store_true", help="replace what is at PATH")
    parser.add_argument(
        "--no-check", dest="check", action="store_false", help="do not compare the export with the trained model"
    )
    parser.add_argument("--check-data", metavar="DATA", help="count the rows that get the trained model's answer")
    parser.add_argument("--schema", metavar="FILE", help="a JSON Schema for the request in the model card")
    parser.add_argument("--llama-cpp", metavar="DIR", help="a checkout whose converter writes other families' GGUF")
    parser.add_argument("--model", dest="base_model", help="where the run's base model is now, if it has moved")
    parser.add_argument("--device", help="where to merge (default: cpu)")
    parser.add_argument("--trust-remote-code", action="store_true")
    add_reading_arguments(parser)


def run_export(args: argparse.Namespace) -> Outcome:
    options = _given(args, "format", "precision", "base", "overwrite", "base_model", "device", "trust_remote_code")
    check_data = InputFile(args.check_data, args).source if args.check_data else args.check_data
    with _keeping_notes(args) as (progress, notes):
        path = pipeline.export(
            args.source,
            args.path,
            check=args.check,
            check_data=check_data,
            llama_cpp=args.llama_cpp,
            schema=_json_in(args.schema, "--schema", "a JSON Schema"),
            progress=progress,
            **options,
        )
    return Outcome(str(path), {"path": path, "notes": notes})


def add_code_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run_folder", metavar="RUN", help="a run folder")
    parser.add_argument("path", metavar="PATH", help="the .py or .ipynb file to write")
    parser.add_argument("--overwrite", action="store_true", help="replace PATH and the files beside it")
    parser.add_argument("--data", metavar="DATA", help="the training rows, if their file has moved")
    parser.add_argument("--rewards", action="append", metavar="NAME", help="a reward of the run, as module:function")
    parser.add_argument("--model", help="where the run's base model is now, if it has moved")
    parser.add_argument("--start-from", metavar="RUN", help="where the adapter that it went on from is now")
    parser.add_argument("--trust-remote-code", action="store_true")
    add_reading_arguments(parser)


def run_code(args: argparse.Namespace) -> Outcome:
    from nbtoolkit.runs.run import Run

    run = Run.open(args.run_folder)
    data = None if args.data is None else data_from(args.data, args, run.method)
    options = _given(args, "rewards", "model", "start_from", "trust_remote_code")
    with _keeping_notes(args) as (progress, notes):
        path = pipeline.save_code(run, args.path, args.overwrite, data=data, progress=progress, **options)
    return Outcome(str(path), {"path": path, "notes": notes})


# Shared by the commands


@contextlib.contextmanager
def _keeping_notes(args: argparse.Namespace) -> Iterator[tuple[Listener, list[dict[str, str]]]]:
    """A listener that shows progress in the terminal, and the list in which it keeps the notes for --json."""
    notes: list[dict[str, str]] = []
    with args.terminal.progress() as progress:

        def show_and_keep(event: Event) -> None:
            progress(event)
            if isinstance(event, Note):
                notes.append({"severity": event.severity, "message": event.message})

        yield show_and_keep, notes


def _add_model_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", metavar="RUN", help="a run folder, or a model's Hub name or folder")
    parser.add_argument("--model", help="where the run's base model is now, if it has moved")
    parser.add_argument("--device")
    parser.add_argument("--dtype")
    parser.add_argument("--trust-remote-code", action="store_true")


def _model_from(args: argparse.Namespace) -> Model:
    """Load the run, the adapter or the base model that the command names."""
    changes = _given(args, "model", "device", "dtype", "trust_remote_code")
    folder = user_path(args.source, "a run's folder or a model")
    with args.terminal.progress() as progress:
        if folder.is_dir() and not (folder / "config.json").exists():
            return pipeline.load_run(folder, progress=progress, **changes)
        # A plan judges training. Answering needs far less memory, so the model is loaded even if its plan does not fit.
        return pipeline.load(Recipe(args.source).replace(**changes), force=True, progress=progress)


def _check_output(args: argparse.Namespace) -> None:
    """Refuse --output before the answers, which may take long. A file that is there may well be training data."""
    if args.output and checked_target(args.output).exists() and not args.overwrite:
        raise ToolkitError(f"{args.output} exists. Choose another path, or add --overwrite.")


def _given(args: argparse.Namespace, *names: str) -> dict[str, Any]:
    """Those of these flags that have a value, as keyword arguments."""
    return {name: getattr(args, name) for name in names if getattr(args, name)}
