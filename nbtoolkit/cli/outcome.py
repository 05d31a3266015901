"""What a command hands back to be printed."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Outcome:
    """The same result as `text` for people and as `data` for ``--json``, and the exit status."""

    text: str
    data: object
    status: int = 0
