"""Reading documents as passages: along their headings, or a PDF by its pages. No converter fetches anything."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from nbtoolkit.common.errors import ToolkitError
from nbtoolkit.common.messages import message_of
from nbtoolkit.data.readers.decoding import open_text
from nbtoolkit.data.records import Reading, shortened
from nbtoolkit.installing import features

DOCUMENT_ENDINGS = (".md", ".markdown", ".txt", ".rst", ".pdf", ".docx", ".html", ".htm")
_PACKAGES = {".pdf": ["pypdf"], ".docx": ["mammoth", "markdownify"], ".html": ["markdownify"], ".htm": ["markdownify"]}
_PASSAGE_CHARACTERS = 1200
_FEWEST_LETTERS = 10
_FRONT_MATTER_OR_COMMENT = re.compile(r"\A---\n\w+:.*?\n---\n|^<!--.*?-->", re.DOTALL | re.MULTILINE)


class Excerpt(NamedTuple):
    """A passage with its place. The fields are those of a row's `Provenance`."""

    file: str
    page: int | None
    heading: str | None
    passage: str

    @property
    def place(self) -> str:
        within = f"page {self.page}" if self.page else self.heading
        return f"{self.file}, {within}" if within else self.file


def read_documents(files: list[Path], reading: Reading) -> list[Excerpt]:
    """The passages of these files, each once. `reading` gets a note on each file or page that gives none."""
    for ending in {file.suffix.lower() for file in files}:
        for package in ("semantic-text-splitter", "markdown-it-py", *_PACKAGES.get(ending, ())):
            features.require(package, f"Reading {ending} documents")
    from semantic_text_splitter import MarkdownSplitter

    splitter = MarkdownSplitter(_PASSAGE_CHARACTERS)
    root = os.path.commonpath([file.absolute().parent for file in files])  # The rows name no private folder.
    excerpts: dict[tuple[str | None, str], Excerpt] = {}
    for file in files:
        name = _valid(file.absolute().relative_to(root).as_posix())
        try:
            sections = list(_pages(file, name, reading) if file.suffix.lower() == ".pdf" else _sections(file, reading))
        except Exception as error:  # Each converter has errors of its own, for a damaged or encrypted file.
            reading.note(f"{name} cannot be read, and is left out: {shortened(message_of(error), width=200)}.")
            continue
        found = [
            Excerpt(name, page, heading, passage)
            for page, heading, text in sections
            for passage in splitter.chunks(_valid(text))
            if _has_text(passage)
        ]
        if not found:
            reading.note(f"{name} has no text, and is left out. If it is a scan, run OCR on it first.")
        for excerpt in found:
            excerpts.setdefault((excerpt.heading, excerpt.passage), excerpt)
    if not excerpts:
        raise ToolkitError("There is no text to ask about. " + " ".join(reading.notes))
    return list(excerpts.values())


def _pages(file: Path, name: str, reading: Reading) -> Iterator[tuple[int | None, str | None, str]]:
    from pypdf import PdfReader

    texts = [page.extract_text() for page in PdfReader(file).pages]
    blank = [str(number) for number, text in enumerate(texts, 1) if not _has_text(text)]
    if 0 < len(blank) < len(texts):
        pages = f"page{'s' * (len(blank) > 1)} {shortened(', '.join(blank), width=200)}"
        reading.note(f"{name} has no text on {pages}. If that is a scan, run OCR on the file first.")
    for number, text in enumerate(texts, 1):
        yield number, None, text


def _sections(file: Path, reading: Reading) -> Iterator[tuple[int | None, str | None, str]]:
    """The text under each heading, with the headings above it."""
    from markdown_it import MarkdownIt

    text = _FRONT_MATTER_OR_COMMENT.sub("", re.sub(r"\r\n?", "\n", _valid(_as_markdown(file, reading))))
    lines = text.split("\n")
    tokens = MarkdownIt().parse(text)
    titles: dict[str, str] = {}  # By their tags, "h1" to "h6".
    start = 0
    for opening, inline in zip(tokens, tokens[1:], strict=False):  # noqa: RUF007
        if opening.type == "heading_open" and opening.map:
            yield None, " > ".join(titles.values()) or None, "\n".join(lines[start : opening.map[0]])
            titles = {tag: title for tag, title in titles.items() if tag < opening.tag}
            titles[opening.tag] = " ".join(inline.content.split())
            start = opening.map[1]
    yield None, " > ".join(titles.values()) or None, "\n".join(lines[start:])


def _as_markdown(file: Path, reading: Reading) -> str:
    ending = file.suffix.lower()
    if ending == ".docx":
        import mammoth

        with file.open("rb") as content:
            html = mammoth.convert_to_html(content, convert_image=lambda image: [], style_map="p.Title => h1").value
    else:
        with open_text(file, reading) as content:
            html = content.read()
        if ending not in _PACKAGES:
            return html
    from bs4 import BeautifulSoup
    from markdownify import MarkdownConverter

    page = BeautifulSoup(html, "html.parser")
    for element in page.select("script, style, title, nav, footer, template, noscript, svg, [hidden]"):
        element.extract()
    converter = MarkdownConverter(
        heading_style="atx", strip=["a", "img"], escape_underscores=False, escape_asterisks=False
    )
    return converter.convert_soup(page)


def _has_text(text: str) -> bool:
    return sum(map(str.isalnum, text)) >= _FEWEST_LETTERS


def _valid(text: str) -> str:
    """The text with "?" for each byte that could not be decoded."""
    return text.encode(errors="replace").decode()
