"""Turning Word, HTML and reStructuredText into Markdown that states the same facts. No converter fetches anything."""

from __future__ import annotations

import re
from pathlib import Path
from typing import TYPE_CHECKING

from nbtoolkit.data.readers.decoding import open_text
from nbtoolkit.data.records import Reading

if TYPE_CHECKING:
    from bs4 import BeautifulSoup, Tag

_NOT_CONTENT = "script, style, title, nav, footer, template, noscript, noframes, iframe, svg"
_EXPONENT = re.compile(r"[-+\u2212]?\d.*|[a-z](?:[-+\u2212].*)?")
# A longer cell that spans rows is a part of the page's layout.
_LONGEST_REPEATED_CELL = 200
_WIDEST_SPAN = 1000  # As in HTML.
# A title follows a blank line, and is underlined with one punctuation mark. It may have that mark above it too.
_RST_TITLE = re.compile(
    r"(?:\A|(?<=\n\n))(?P<above>[=\-~^\"'*+#_]{3,}\n *)?(?P<title>\S.*)\n(?P<mark>[=\-~^\"'*+#_])(?P=mark){2,} *$",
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
        if _EXPONENT.fullmatch(superscript.get_text().strip()):
            superscript.string = "^" + superscript.get_text().strip()
    for group in page.select("table, thead, tbody, tfoot"):
        _repeat_merged_cells(page, group.find_all("tr", recursive=False))
    converter = MarkdownConverter(
        heading_style="atx",
        strip=["a", "img"],
        escape_underscores=False,
        escape_asterisks=False,
        table_infer_header=True,  # Word's tables seldom mark theirs.
    )
    return converter.convert_soup(page)


def _repeat_merged_cells(page: BeautifulSoup, rows: list[Tag]) -> None:
    """Copy a cell that spans rows into each of them. Markdown has no such spans, so the cells after it would shift."""
    from_above: list[dict[int, Tag]] = [{} for _ in rows]  # For each row, by their columns.
    for number, row in enumerate(rows):
        waiting = from_above[number]
        column = 0
        for cell in [cell for cell in row.select("td, th") if cell.find_parent("tr") is row]:
            while column in waiting:
                filler = _filler(page, waiting.pop(column))
                cell.insert_before(filler)
                column += _span(filler, "colspan")
            for below in from_above[number + 1 : number + _span(cell, "rowspan")]:
                below[column] = cell
            column += _span(cell, "colspan")
        for place, cell in sorted(waiting.items()):  # These lie beyond the row's own cells.
            row.extend([*(page.new_tag("td") for _ in range(place - column)), _filler(page, cell)])
            column = place + _span(cell, "colspan")


def _filler(page: BeautifulSoup, cell: Tag) -> Tag:
    """What stands for a merged cell in a further row."""
    filler = page.new_tag("td", attrs={"colspan": str(_span(cell, "colspan"))})
    text = cell.get_text(" ", strip=True)
    filler.string = text if len(text) <= _LONGEST_REPEATED_CELL else ""
    return filler


def _span(cell: Tag, attribute: str) -> int:
    span = str(cell.get(attribute, "")).strip()
    return min(max(1, int(span)), _WIDEST_SPAN) if span.isdecimal() else 1
