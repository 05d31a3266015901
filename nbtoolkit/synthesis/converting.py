"""Turning Word, HTML and reStructuredText into Markdown that states the same facts. No converter fetches anything."""

from __future__ import annotations

import copy
import re
from pathlib import Path
from typing import TYPE_CHECKING

from nbtoolkit.data.readers.decoding import open_text
from nbtoolkit.data.records import Reading

if TYPE_CHECKING:
    from bs4 import Tag

_NOT_CONTENT = "script, style, title, nav, footer, template, noscript, svg"
_ORDINAL_ENDINGS = ("st", "nd", "rd", "th")
# Pages give a span such as 100 to mean "the whole row".
_WIDEST_REPEATED_SPAN = 50
# A title is underlined with one punctuation mark, and may have the same line above it.
_RST_TITLE = re.compile(
    r"^(?P<above>[=\-~^\"'`*+#_]{3,} *\n *)?(?P<title>\S.*)\n(?P<mark>[=\-~^\"'`*+#_])(?P=mark){2,} *$",
    re.MULTILINE,
)


def as_markdown(file: Path, reading: Reading) -> str:
    """A document's text. Markdown and plain text stay as they are."""
    ending = file.suffix.lower()
    if ending == ".docx":
        import mammoth

        with file.open("rb") as content:
            html = mammoth.convert_to_html(content, convert_image=lambda image: [], style_map="p.Title => h1").value
        return _from_html(html)
    with open_text(file, reading) as content:
        text = re.sub(r"\r\n?", "\n", content.read())
    if ending in (".html", ".htm"):
        return _from_html(text)
    return _with_markdown_headings(text) if ending == ".rst" else text


def _with_markdown_headings(text: str) -> str:
    """Rewrite reStructuredText's titles. Each style of underline takes the next level when it first appears."""
    levels: dict[tuple[bool, str], int] = {}

    def heading(match: re.Match[str]) -> str:
        level = levels.setdefault((bool(match["above"]), match["mark"]), min(len(levels) + 1, 6))
        return "#" * level + " " + match["title"]

    return _RST_TITLE.sub(heading, text)


def _from_html(html: str) -> str:
    from bs4 import BeautifulSoup
    from markdownify import MarkdownConverter

    page = BeautifulSoup(html, "lxml")  # Python's own parser does not end a cell whose closing tag is left out.
    for element in page.select(_NOT_CONTENT):
        element.extract()
    for superscript in page.select("sup"):  # Otherwise 10⁶ would read as 106.
        if superscript.get_text().strip() not in ("", *_ORDINAL_ENDINGS):
            superscript.insert_before("^")
    for table in reversed(page.select("table")):  # An inner table comes before the one that copies it.
        _repeat_merged_cells(table)
    converter = MarkdownConverter(
        heading_style="atx",
        strip=["a", "img"],
        escape_underscores=False,
        escape_asterisks=False,
        table_infer_header=True,  # Word's tables seldom mark theirs.
    )
    return converter.convert_soup(page)


def _repeat_merged_cells(table: Tag) -> None:
    """Put a copy of a merged cell in each place that it covers. Markdown has no spans, so later cells would shift."""
    rows = [row for row in table.select("tr") if row.find_parent("table") is table]
    cells_by_column: list[dict[int, Tag]] = [{} for _ in rows]
    for number, row in enumerate(rows):
        column = 0
        for cell in row.find_all(["td", "th"], recursive=False):
            while column in cells_by_column[number]:
                column += 1
            height = _take_span(cell, "rowspan")
            width = _take_span(cell, "colspan")
            for covered in cells_by_column[number : number + height]:
                covered.update(dict.fromkeys(range(column, column + min(width, _WIDEST_REPEATED_SPAN)), cell))
    for row, cells in zip(rows, cells_by_column, strict=True):
        copies = [copy.copy(cells[column]) for column in sorted(cells)]
        row.clear()
        row.extend(copies)


def _take_span(cell: Tag, attribute: str) -> int:
    """Remove a cell's rowspan or colspan, and return it."""
    span = str(cell.attrs.pop(attribute, "")).strip()
    return max(1, int(span)) if span.isdecimal() else 1
