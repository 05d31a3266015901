"""Static HTML and text for reprs and widgets. Every string is escaped unless it is marked as `Html`."""

from __future__ import annotations

import html
import re
from collections.abc import Iterable, Sequence

# Mid-tone colours and translucent greys read on light and dark themes alike; text keeps the theme's own colour.
BLUE = "#3b82c4"
GREEN = "#3a9a5c"
AMBER = "#d98e04"
RED = "#d6493f"
PURPLE = "#9168c0"
GREY = "#8a8f98"
RULE = "1px solid rgba(128,128,128,.3)"
SHADE = "rgba(128,128,128,.14)"

_SEVERITIES = {"ok": ("✓", GREEN), "info": ("•", BLUE), "warning": ("▲", AMBER), "error": ("✕", RED)}
# What a message has between backticks, or on indented lines.
_CODE_IN_MESSAGE = re.compile(r"(?<!`)`([^`\n]+)`(?!`)|((?:\n    .*)+)\n?")


class Html(str):
    """Markup that is already safe."""


def escape(value: object) -> Html:
    """Make any value safe to put into HTML as text."""
    if isinstance(value, Html):
        return value
    # Notebook front ends typeset the text between two dollar signs, unless the signs sit in elements of their own.
    return Html(html.escape(str(value)).replace("$", "<span>$</span>"))


def tag(name: str, *children: object, style: str = "") -> Html:
    """An element with these children, each escaped unless it is `Html`."""
    attribute = f' style="{html.escape(style)}"' if style else ""
    return Html(f"<{name}{attribute}>{''.join(map(escape, children))}</{name}>")


def prose(message: object) -> Html:
    """A message, with its backticks and its indented lines set as code. It is for our sentences, not users' rows."""
    if isinstance(message, Html):
        return message
    style = f"background:{SHADE};color:inherit;font-size:.92em;padding:1px 4px;border-radius:3px;white-space:pre-wrap"
    first, *rest = _CODE_IN_MESSAGE.split(str(message))
    parts = [escape(first)]
    for words, lines, text in zip(rest[::3], rest[1::3], rest[2::3], strict=True):
        parts += [tag("code", words, style=style) if words else code(lines.replace("\n    ", "\n")[1:]), escape(text)]
    return Html("".join(parts))


def muted(*children: object) -> Html:
    """A block of smaller, fainter text."""
    return tag("div", *children, style="opacity:.75;font-size:.92em;line-height:1.4")


def folded(summary: object, *children: object) -> Html:
    """A block that shows only its summary until that is clicked."""
    return tag(
        "details", tag("summary", summary, style="opacity:.75;cursor:pointer;display:list-item"), muted(*children)
    )


def code(*children: object) -> Html:
    """A block that keeps its line breaks, for commands and users' text."""
    style = f"white-space:pre-wrap;overflow-wrap:anywhere;margin:4px 0;padding:6px 8px;background:{SHADE}"
    style += ";word-break:normal"  # JupyterLab breaks the lines of a <pre> in the middle of a word.
    return tag("pre", *children, style=f"{style};color:inherit;border-radius:4px;line-height:1.4")


def notice(severity: str, *children: object) -> Html:
    """A line marked "ok", "info", "warning" or "error" by a symbol as well as a colour."""
    symbol, colour = _SEVERITIES[severity]
    mark = tag("span", symbol, style=f"color:{colour};font-weight:700;flex:0 0 1.2em")
    body = tag("div", *map(prose, children), style="min-width:0;flex:1;white-space:pre-line;overflow-wrap:anywhere")
    return tag("div", mark, body, style="display:flex;gap:4px;line-height:1.45;margin:2px 0")


def table(rows: Iterable[Sequence[object]], header: Sequence[object] = ()) -> Html:
    """A table with a line under each row, which scrolls sideways if it is too wide."""
    cell = f"text-align:left;vertical-align:top;padding:3px 14px 3px 0;border-bottom:{RULE};white-space:pre-line"

    def line(name: str, values: Sequence[object]) -> Html:
        return tag("tr", *(tag(name, value, style=cell) for value in values), style="background:none")

    lines = ([line("th", header)] if header else []) + [line("td", row) for row in rows]
    style = "border-collapse:collapse;table-layout:auto;margin:4px 0;font-size:inherit;line-height:1.4"
    return tag("div", tag("table", *lines, style=style), style="overflow-x:auto")


def card(title: object, *children: object) -> Html:
    """A box with a border and a heading."""
    heading = tag("div", title, style="font-weight:600;margin-bottom:4px")
    style = f"border:{RULE};border-radius:6px;padding:10px 14px;max-width:880px;box-sizing:border-box;line-height:1.45"
    return tag("div", heading, *children, style=style)


def text_table(rows: Iterable[Sequence[object]], header: Sequence[object] = ()) -> str:
    """The same rows as `table`, aligned for a terminal."""
    lines = [[str(value) for value in row] for row in ([header] if header else []) + list(rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)
