"""A run's replay.json: the general prompts that it replays, with the starting model's answers.

Another device or dtype may answer differently, so a run that continues trains on these and does not ask again.
"""

from __future__ import annotations

import contextlib
import hashlib
import json
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from nbtoolkit.common.files import write_text
from nbtoolkit.data import Row
from nbtoolkit.methods.replay import replayed_row
from nbtoolkit.runs.folder import REPLAY

_FORMAT = 1


class ReplayedAnswer(NamedTuple):
    """One general prompt and its answer. Training takes the tokens, and the texts are for reading."""

    prompt: str
    answer: str
    prompt_tokens: list[int]
    answer_tokens: list[int]
    """They close with an end token only if the model wrote one."""

    @property
    def row(self) -> Row:
        return replayed_row(self.prompt_tokens, self.answer_tokens)


def write(directory: Path, fingerprint: str, answers: Sequence[ReplayedAnswer]) -> None:
    """Store the answers of the run with this fingerprint, one to a line."""
    lines = ",\n".join(json.dumps(answer._asdict(), ensure_ascii=False) for answer in answers)
    digest = _digest(fingerprint, answers)
    write_text(directory / REPLAY, f'{{"format": {_FORMAT}, "digest": "{digest}", "answers": [\n{lines}\n]}}\n')


def read(directory: Path, fingerprint: str) -> list[ReplayedAnswer] | None:
    """The stored answers. None if the file is missing, damaged or another run's."""
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
        content = json.loads((directory / REPLAY).read_bytes())
        answers = [ReplayedAnswer(**fields) for fields in content["answers"]]
        if content["format"] == _FORMAT and content["digest"] == _digest(fingerprint, answers):
            return answers
    return None


def _digest(fingerprint: str, answers: Sequence[ReplayedAnswer]) -> str:
    tokens = [[answer.prompt_tokens, answer.answer_tokens] for answer in answers]
    return hashlib.sha256(json.dumps([fingerprint, tokens]).encode()).hexdigest()
