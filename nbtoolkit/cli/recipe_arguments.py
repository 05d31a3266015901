"""A command-line option for each Recipe field."""

from __future__ import annotations

import argparse
import dataclasses

from nbtoolkit.recipe import Recipe, as_recipe, parse_value

_FIELDS = dataclasses.fields(Recipe)[1:]
_TEXT = ("revision", "output_dir", "lora_targets", "report_to")


def add_recipe_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a Hub name, a model's folder, or a saved recipe (.toml)")
    group = parser.add_argument_group("recipe fields")
    for field in _FIELDS:
        flag, note = f"--{field.name.replace('_', '-')}", f"default: {field.default}".replace("()", "none")
        if isinstance(field.default, bool):
            group.add_argument(flag, action=argparse.BooleanOptionalAction, help=note)
        elif str(field.type).startswith("bool"):
            group.add_argument(flag, nargs="?", const=True, type=parse_value, metavar="true|false|auto", help=note)
        else:
            group.add_argument(flag, type=str if field.name in _TEXT else parse_value, metavar="VALUE", help=note)


def recipe_from(args: argparse.Namespace) -> Recipe:
    given = {field.name: getattr(args, field.name) for field in _FIELDS}
    return as_recipe(args.model).replace(**{name: value for name, value in given.items() if value is not None})
