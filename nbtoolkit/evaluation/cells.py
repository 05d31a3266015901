"""Table cells for the user's text and the model's, which may run on without a space."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from nbtoolkit.common import markup

# A shorter text may stay in one piece.
_LONG = 20


def text_cell(*children: object) -> markup.Html:
    """A cell that keeps its line breaks, and breaks anywhere rather than push the next column out of sight."""
    style = "white-space:pre-wrap;overflow-wrap:anywhere;min-width:7em;max-height:16em;overflow-y:auto"
    return markup.tag("div", *children, style=style)


def wrapped(rows: Iterable[Sequence[object]]) -> list[list[object]]:
    """The rows of a table, with each long text in a `text_cell`."""
    return [[text_cell(cell) if len(str(cell)) > _LONG else cell for cell in row] for row in rows]
