"""Reading documents as passages: along their headings, or a PDF by its pages."""

from __future__ import annotations

import itertools
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from nbtoolkit.common.errors import ToolkitError
from nbtoolkit.common.messages import message_of
from nbtoolkit.data.chat.row_kinds import word_count
from nbtoolkit.data.records import Reading, shortened
from nbtoolkit.installing import features
from nbtoolkit.synthesis.converting import as_markdown

if TYPE_CHECKING:
    from pypdf import PageObject

DOCUMENT_ENDINGS = (".md", ".markdown", ".txt", ".rst", ".pdf", ".docx", ".html", ".htm")
_FOR_HTML = ["markdownify", "lxml"]
_PACKAGES = {".pdf": ["pypdf"], ".docx": ["mammoth", *_FOR_HTML], ".html": _FOR_HTML, ".htm": _FOR_HTML}
_PASSAGE_CHARACTERS = 1200
_FEWEST_LETTERS = 10
# A page that a picture fills, and that has fewer letters, is a scan with a stamp, such as "Scanned with CamScanner".
_FEWEST_LETTERS_ON_A_PICTURE = 50
_LONGEST_HEADING = 150
_FEWEST_WORDS_OF_A_STATEMENT = 5
_FRONT_MATTER = re.compile(r"\A---\n\w+:.*?\n---\n", re.DOTALL)
_COMMENT = re.compile(r"^<!--.*?-->", re.DOTALL | re.MULTILINE)
# Google Docs and many editors put a picture's bytes into the Markdown, in a link or on a line of its own.
_EMBEDDED_FILE = re.compile(r"(?:^\[[^\]\n]+\]: *<?)?data:[\w/+.-]+;base64,[\w+/=]+>?", re.MULTILINE)
_TABLE = re.compile(r"^(?P<header>(?=.*\|).*\n(?=.*\|)(?=.*-)[ :|-]+\n)(?:(?=.*\|).*\n?)+", re.MULTILINE)


class Excerpt(NamedTuple):
    """A passage with its place. The fields are those of a row's `Provenance`."""

    file: str
    page: int | None
    heading: str | None
    passage: str

    @property
    def title(self) -> str:
        return self.heading or self.file

    @property
    def place(self) -> str:
        within = f"page {self.page}" if self.page else self.heading
        return f"{self.file}, {within}" if within else self.file


def read_documents(files: list[Path], reading: Reading) -> list[Excerpt]:
    """The passages of these files, each once. `reading` gets a note on each file or page that gives none."""
    for ending in {file.suffix.lower() for file in files}:
        for package in ("semantic-text-splitter", "markdown-it-py", *_PACKAGES.get(ending, ())):
            features.require(package, f"Reading {ending} documents")
    root = os.path.commonpath([file.absolute().parent for file in files])  # The rows name no private folder.
    excerpts: dict[tuple[str | None, str], Excerpt] = {}
    for file in files:
        name = _valid(file.absolute().relative_to(root).as_posix())
        try:
            is_pdf = file.suffix.lower() == ".pdf"
            sections = list(_pages(file, name, reading) if is_pdf else _sections(file, reading))
        except Exception as error:  # Each converter has errors of its own, for a damaged or encrypted file.
            reading.note(f"{name} cannot be read, and is left out: {shortened(message_of(error), width=200)}.")
            continue
        found = [
            Excerpt(name, page, heading, passage)
            for page, heading, text in sections
            for passage in _passages(_valid(text))
            if _says_something(passage, heading)
        ]
        if not found:
            reading.note(f"{name} has no text, and is left out. If it is a scan, run OCR on it first.")
        for excerpt in found:
            excerpts.setdefault((excerpt.heading, excerpt.passage), excerpt)
    if not excerpts:
        raise ToolkitError("There is no text to ask about. " + " ".join(reading.notes))
    return list(excerpts.values())


def _passages(text: str) -> Iterator[str]:
    """The text in pieces. One that begins within a table gets that table's header, which says what the cells are."""
    from semantic_text_splitter import MarkdownSplitter

    tables = list(_TABLE.finditer(text))
    for start, passage in MarkdownSplitter(_PASSAGE_CHARACTERS).chunk_indices(text):
        header = next((table["header"] for table in tables if table.end("header") <= start < table.end()), "")
        if not any(passage == table["header"].strip() for table in tables):
            yield header + passage


def _pages(file: Path, name: str, reading: Reading) -> Iterator[tuple[int | None, str | None, str]]:
    from pypdf import PdfReader

    texts = list(map(_text_on, PdfReader(file).pages))
    blank = [str(number) for number, text in enumerate(texts, 1) if not text]
    if 0 < len(blank) < len(texts):
        pages = "page" if len(blank) == 1 else "pages"
        numbers = shortened(", ".join(blank), width=200)
        reading.note(f"{name} has no text on {pages} {numbers}. If that is a scan, run OCR on the file first.")
    for number, text in enumerate(texts, 1):
        yield number, None, text


def _text_on(page: PageObject) -> str:
    """Empty for a blank page or a scan."""
    picture_areas = [0.0]

    def note_picture(operator: bytes, operands: object, matrix: list[float], text_matrix: object) -> None:
        if operator == b"Do":  # It draws a picture as a unit square, which the matrix stretches.
            a, b, c, d = matrix[:4]
            picture_areas.append(abs(a * d - b * c))

    text = page.extract_text(visitor_operand_before=note_picture)
    page_area = abs(page.mediabox.width * page.mediabox.height)
    is_a_picture = max(picture_areas) > page_area / 2
    fewest = _FEWEST_LETTERS_ON_A_PICTURE if is_a_picture else _FEWEST_LETTERS
    return text if _letters_in(text) >= fewest else ""


def _sections(file: Path, reading: Reading) -> Iterator[tuple[int | None, str | None, str]]:
    """The text under each heading, with the headings above it."""
    from markdown_it import MarkdownIt

    text = _valid(as_markdown(file, reading))
    for no_prose in (_FRONT_MATTER, _COMMENT, _EMBEDDED_FILE):
        text = no_prose.sub("", text)
    lines = text.split("\n")
    tokens = MarkdownIt().parse(text)
    titles: dict[str, str] = {}  # By their tags, "h1" to "h6".
    start = 0
    for opening, inline in itertools.pairwise(tokens):
        if opening.type == "heading_open" and opening.map and _is_title(inline.content, opening.markup):
            has_subsections = all(tag < opening.tag for tag in titles)
            yield _section(list(titles.values()), lines[start : opening.map[0]], has_subsections=has_subsections)
            titles = {tag: title for tag, title in titles.items() if tag < opening.tag}
            titles[opening.tag] = " ".join(inline.content.split())
            start = opening.map[1]
    yield _section(list(titles.values()), lines[start:], has_subsections=False)


def _section(titles: list[str], lines: list[str], *, has_subsections: bool) -> tuple[None, str | None, str]:
    """What `_sections` yields. A statement that is set as a heading, with nothing under it, is its own text."""
    text = "\n".join(lines)
    if titles and not (has_subsections or text.strip()) and word_count(titles[-1]) >= _FEWEST_WORDS_OF_A_STATEMENT:
        *titles, text = titles
    return None, " > ".join(titles) or None, text


def _is_title(heading: str, markup: str) -> bool:
    """Whether a heading is meant as one. To Markdown, any paragraph above a rule of dashes is a heading."""
    is_underlined = not markup.startswith("#")
    is_prose = "\n" in heading or heading.endswith((".", "\u3002"))
    return len(heading) <= _LONGEST_HEADING and not (is_underlined and is_prose)


def _says_something(passage: str, heading: str | None) -> bool:
    """Whether a passage has enough text. Under its heading, even "$40" is a fact."""
    letters = _letters_in(passage)
    return letters > 0 and letters + _letters_in(heading or "") >= _FEWEST_LETTERS


def _letters_in(text: str) -> int:
    return sum(map(str.isalnum, text))


def _valid(text: str) -> str:
    """The text with "?" for each byte that could not be decoded."""
    return text.encode(errors="replace").decode()
