"""Writing a run's code as a script or a notebook, with the files that it reads beside it."""

from __future__ import annotations

import contextlib
import io
import itertools
import json
import os
import re
import textwrap
import tokenize
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from nbtoolkit.common.errors import ToolkitError, refused
from nbtoolkit.common.files import JsonObject, PathLike, remove, staged_output, user_path, writing
from nbtoolkit.common.messages import setting
from nbtoolkit.data import Data
from nbtoolkit.events import Listener, Note
from nbtoolkit.exporters.plain_code.retracing import retrace
from nbtoolkit.exporters.plain_code.script import Script
from nbtoolkit.methods import method_named
from nbtoolkit.methods.rewards import Rewards
from nbtoolkit.runs import reward_source
from nbtoolkit.runs.reward_source import RewardSource
from nbtoolkit.runs.run import Run

_MOST_LINES = 119
_DIFFERS = "Unlike the run: "


def save(
    source: object,
    path: PathLike,
    progress: Listener,
    changes: Mapping[str, Any],
    *,
    overwrite: bool,
    read_rows: Callable[..., Data] | None,
    rewards: object,
) -> Path:
    """Write the code of a Run, or of a run's folder. `read_rows` is `load_for` on the rows that the user gave."""
    if not isinstance(source, Run | str | os.PathLike):
        raise refused("run", source, "the Run that train returned, or a run's folder")
    run = Run.open(source.directory if isinstance(source, Run) else source)
    target = user_path(path, "a .py or .ipynb file")
    if target.suffix.lower() not in (".py", ".ipynb") or os.path.isdir(target):
        raise ToolkitError(f"Code is saved as a script or a notebook, so give a .py or .ipynb file, not {target}.")
    method = method_named(run.recipe.method)
    method.require_plain_code()
    if run.record.trained.kinds.image_size:
        raise ToolkitError(
            "A run on images cannot be saved as plain code, because the script holds its rows as token ids alone. "
            "Export the run's adapter instead, which stock transformers and peft load with its processor."
        )

    given = read_rows(needs_answers=method.needs_answers) if read_rows else None
    retraced = retrace(run, given, changes, progress)
    of_rewards = None
    if rewards is not None:
        of_rewards = _checked_source(method.rewards(retraced.settings, rewards), run)
    elif method.uses_rewards:
        of_rewards = reward_source.of_run(run.directory, run.record)
    is_notebook = target.suffix.lower() == ".ipynb"
    script = Script(retraced, of_rewards, target, is_notebook=is_notebook)

    text = _notebook(script) if is_notebook else _python(script)
    beside = {target.with_name(name): content for name, content in script.files.items()}
    _write_all({target: text.encode()} | beside, overwrite)
    progress(Note(f"Wrote {target}. Keep it together with {', '.join(script.files)}."))
    for difference in script.differences:
        progress(Note(f"{target.name} cannot do all as the run did. {difference}", "warning"))
    if of_rewards and rewards is None and not of_rewards.is_whole:
        progress(Note("If the run's reward functions are at hand, give them with " + setting("rewards=") + "."))
    return target


def _checked_source(rewards: Rewards, run: Run) -> RewardSource:
    """The source of rewards that the user gave, which must be those of the run by name and order."""
    expected = run.record.identity["rewards"]
    if rewards.names != expected:
        raise ToolkitError(
            f"The run was trained with the rewards {', '.join(expected)}, and not with {', '.join(rewards.names)}. "
            "Give the same ones in the same order."
        )
    return reward_source.source_of(rewards)


def _python(script: Script) -> str:
    """The text of a .py file. One with many options gives up blank lines to stay short."""
    head = '"""{}\n\n{}\n"""'.format(*script.summary)
    blocks = ["\n".join([head, *_difference_comments(script)])]
    for section in script.sections:
        blocks += section.blocks
    text = _with_double_quotes(_joined(blocks))
    for blank_line in (r"(?<=\n\n)\n", r"(?<=\n)\n(?= )", r"(?<=\n)\n"):  # Second ones, those in a block, and any.
        if text.count("\n") >= _MOST_LINES:
            text = re.sub(blank_line, "", text)
    return f"{text}\n"


def _difference_comments(script: Script) -> list[str]:
    lines = []
    for difference in script.differences:
        lines += textwrap.wrap(_DIFFERS + difference, 120, initial_indent="# ", subsequent_indent="# ")
    return lines


def _joined(blocks: list[str]) -> str:
    """Blocks of code with a blank line between them, and two around a function or class."""
    text = blocks[0]
    for previous, block in itertools.pairwise(blocks):
        has_definition = any(one.startswith(("def ", "class ")) for one in (previous, block))
        text += ("\n\n\n" if has_definition else "\n\n") + block
    return text


def _with_double_quotes(code: str) -> str:
    """Put the plain literals that `!a` wrote into double quotes, as the rest of the code has them."""
    lines = code.split("\n")
    for token in tokenize.generate_tokens(io.StringIO(code).readline):
        if token.type == tokenize.STRING and re.fullmatch(r"'[^'\"]*'", token.string):
            (number, start), (_, end) = token.start, token.end
            line = lines[number - 1]
            lines[number - 1] = f'{line[:start]}"{token.string[1:-1]}"{line[end:]}'
    return "\n".join(lines)


def _notebook(script: Script) -> str:
    """The text of an .ipynb file, with a cell for each section."""
    cells = [_cell("markdown", "# Fine-tune with transformers, peft and trl\n\n" + "\n\n".join(script.summary))]
    for place, section in enumerate(script.sections):
        code = _with_double_quotes(_joined(section.blocks)).replace("\n\n\n", "\n\n")
        comments = [f"# {section.title}", *(() if place else _difference_comments(script))]
        cells.append(_cell("code", "\n".join([*comments, code])))
    for number, cell in enumerate(cells):
        cell["id"] = f"cell-{number}"
    kernel = {"name": "python3", "display_name": "Python 3", "language": "python"}
    metadata = {"kernelspec": kernel, "language_info": {"name": "python"}}
    return json.dumps({"cells": cells, "metadata": metadata, "nbformat": 4, "nbformat_minor": 5}, indent=1) + "\n"


def _cell(kind: str, text: str) -> JsonObject:
    cell: JsonObject = {"cell_type": kind, "metadata": {}, "source": text.splitlines(keepends=True)}
    return cell | {"execution_count": None, "outputs": []} if kind == "code" else cell


def _write_all(files: Mapping[Path, bytes], overwrite: bool) -> None:
    """Write each file as `staged_output` does. If one is refused, those before it get back what they held."""
    with contextlib.ExitStack() as undo:
        for path, content in files.items():
            with writing(path):
                before = path.read_bytes() if path.is_file() else None
            _write(path, content, overwrite)
            if before is None:
                undo.callback(remove, path)
            else:
                undo.callback(_write, path, before, True)
        undo.pop_all()


def _write(path: Path, content: bytes, overwrite: bool) -> None:
    with staged_output(path, overwrite=overwrite) as scratch:
        scratch.write_bytes(content)
