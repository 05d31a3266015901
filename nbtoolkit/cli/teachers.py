"""The flags that name a teacher or a judge: an endpoint's URL with its model, or a model or run to load."""

from __future__ import annotations

import argparse
import re
from typing import TYPE_CHECKING

from nbtoolkit.common.errors import ToolkitError

if TYPE_CHECKING:
    from nbtoolkit.model.endpoint import Endpoint


def add_teacher_arguments(parser: argparse.ArgumentParser, role: str, purpose: str, *, required: bool = False) -> None:
    """Add --ROLE, --ROLE-model and --ROLE-key-variable. `purpose` completes the words "the model that"."""
    group = parser.add_argument_group(f"the model that {purpose}")
    group.add_argument(
        f"--{role}", metavar="URL|MODEL", required=required, help="an OpenAI-style API, or a model or run to load"
    )
    group.add_argument(f"--{role}-model", metavar="NAME", help="with a URL, the model's name on that server")
    group.add_argument(
        f"--{role}-key-variable", metavar="NAME", help="with a URL, the environment variable that holds the key"
    )


def endpoint_from(args: argparse.Namespace, role: str) -> Endpoint | None:
    """The Endpoint that the flags name. None if --ROLE is missing, or names a model or run to load."""
    from nbtoolkit.model.endpoint import Endpoint

    place, model, key_variable = (getattr(args, role + ending) for ending in ("", "_model", "_key_variable"))
    if place and re.match(r"\w+://|[\w.-]+:\d+(/|$)", place):
        if not model:
            raise ToolkitError(f"Add --{role}-model with the name under which that server knows the model.")
        return Endpoint(place, model, key_variable)
    if model or key_variable:
        raise ToolkitError(f"--{role}-model and --{role}-key-variable need a URL in --{role}.")
    return None
