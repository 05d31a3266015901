"""The flags that several commands share, and what is made from them: a Recipe, and the rows of a data file."""

from __future__ import annotations

import argparse
from collections.abc import Iterable, Sequence
from typing import Any

from nbtoolkit.data import Data
from nbtoolkit.data.loading import ON_ERROR, load_for, load_for_any
from nbtoolkit.data.prompt_template import PromptTemplate
from nbtoolkit.data.trained_columns import SourceForModel
from nbtoolkit.events import Event, Note
from nbtoolkit.methods import method_named
from nbtoolkit.recipe import FIELDS, Recipe, as_recipe, parse_value

ALL_FIELDS = tuple(name for name in FIELDS if name != "model")
"""The Recipe fields that can be flags. The model is an argument of its own."""

# The arguments of `load_data` that have flags.
_READING_OPTIONS = ("prompt", "response", "system", "on_error", "encoding", "ignore", "parse_chat")


def flag_for(name: str) -> str:
    """The flag for an argument or a Recipe field, such as --max-length for max_length."""
    return "--" + name.replace("_", "-")


# The recipe


def add_recipe_flags(parser: argparse.ArgumentParser, names: Iterable[str]) -> None:
    """Add a flag for each of these Recipe fields, in the form that suits the field's type."""
    group = parser.add_argument_group("recipe fields")
    for name in names:
        field = FIELDS[name]
        flag = flag_for(name)
        annotation = str(field.type)
        default = "none" if field.default in ((), {}) else field.default
        description = f"{field.metadata['help']} (default: {default})"
        if isinstance(field.default, bool):
            group.add_argument(flag, action=argparse.BooleanOptionalAction, help=description)
        elif annotation.startswith("tuple") and name != "report_to":
            description += "; give the flag once for each"
            group.add_argument(flag, action="append", metavar="VALUE", help=description)
        elif annotation.startswith("bool"):
            group.add_argument(
                flag, nargs="?", const=True, type=parse_value, metavar="true|false|auto", help=description
            )
        elif "int" in annotation or "float" in annotation:
            group.add_argument(flag, type=parse_value, metavar="VALUE", help=description)
        else:
            group.add_argument(flag, metavar="VALUE", help=description)


def recipe_from(args: argparse.Namespace, names: Iterable[str] = ALL_FIELDS) -> Recipe:
    """The recipe that `args.model` names, changed by those flags of the fields `names` that were given."""
    values = {name: getattr(args, name) for name in names}
    changes = {name: value for name, value in values.items() if value is not None}
    return as_recipe(args.model).replace(**changes)


# The data


def add_reading_arguments(parser: argparse.ArgumentParser, *, image_also: str = "") -> None:
    """Add the flags that say how to read a data file. `image_also` says what else --image is to this command."""
    group = parser.add_argument_group("reading the data")
    group.add_argument(
        "--prompt", metavar="COLUMN", help="the prompt's column, or a template such as '{title}: {body}'"
    )
    group.add_argument("--response", metavar="COLUMN", help="the answer's column, or a template; '' for no answers")
    group.add_argument("--system", metavar="TEXT", help="a system prompt, or its column or template")
    image_help = f"the column of images; give the flag once for each{image_also}"
    group.add_argument("--image", action="append", metavar="COLUMN", help=image_help)
    group.add_argument(
        "--on-error", choices=ON_ERROR, default="raise", help="stop at a broken line, or skip and list it"
    )
    group.add_argument("--encoding", metavar="NAME", help="of text files, such as cp1250 (default: guessed)")
    group.add_argument(
        "--ignore", action="append", default=[], metavar="FIELD", help="a field to set aside, such as images"
    )
    group.add_argument("--parse-chat", action="store_true", help="read texts in a chat format as conversations")


def reading_options(args: argparse.Namespace) -> dict[str, Any]:
    """The arguments of `load_data` that the flags give."""
    return {name: getattr(args, name) for name in _READING_OPTIONS} | ({"image": args.image} if args.image else {})


def data_from(path: str, args: argparse.Namespace, method: str | None) -> Data:
    """Load `path` as `train` does for `method`, or for any method. Progress and warnings go to standard error."""
    needs_answers = method_named(method).needs_answers if method else None
    data = read_without_warnings(path, args, needs_answers)
    _print_warnings(data, args)
    return data


def read_without_warnings(path: str, args: argparse.Namespace, needs_answers: bool | None, **changes: object) -> Data:
    """Load `path` by the command's flags, and leave its warnings to the caller. `changes` replace flags."""
    options = reading_options(args) | changes
    with args.terminal.progress() as progress:

        def bars_only(event: Event) -> None:
            if not isinstance(event, Note):
                progress(event)

        if needs_answers is None:
            return load_for_any(path, **options, progress=bars_only)
        return load_for(path, needs_answers=needs_answers, **options, progress=bars_only)


def _print_warnings(data: Data, args: argparse.Namespace) -> None:
    with args.terminal.progress() as progress:
        for warning in data.origin.warnings():
            progress(Note(warning, "warning"))


class InputFile:
    """A file of rows for a trained model. Without --prompt, it is read by the columns that training took.

    Making one reads the file, so that a wrong path or a broken line is found before the model has loaded.
    """

    def __init__(self, path: str, args: argparse.Namespace) -> None:
        self._path = path
        self._args = args
        self.source = SourceForModel(self._read, args.prompt, args.response, args.image)

    def test_rows(self, template: PromptTemplate | None, method: str, labels: Sequence[str]) -> Data:
        """The prompts with their expected answers. `template`, `method` and `labels` are those of training."""
        data = self.source.test_rows(template, method_named(method).needs_answers, labels)
        _print_warnings(data, self._args)
        return data

    def _read(self, needs_answers: bool, **changes: object) -> Data:
        return read_without_warnings(self._path, self._args, needs_answers, **changes)
