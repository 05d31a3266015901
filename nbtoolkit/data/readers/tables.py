"""Reading CSV files, whose cells stay the text that was typed, and finding a table's header, which sheets need too.

People's files have titles above the header, several kinds of separator, and stray double quotes. A stray quote can
swallow many rows, so `CsvRows` works out which lines it spoils.
"""

from __future__ import annotations

import csv
import itertools
import re
from collections import Counter, deque
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from nbtoolkit.data.columns import normalize_name
from nbtoolkit.data.readers.decoding import bounded_lines, open_text
from nbtoolkit.data.records import MAX_RECORD_CHARACTERS, TOO_LARGE, BadRecord, Reading, Record, counted, shortened

# The header and the separator are found from so many rows, which are taken from so many lines at most.
ROWS_INSPECTED = 40
_LINES_INSPECTED = 2000
_ROWS_PER_BATCH = 40
_MAX_BROKEN_RECORD_LINES = 1000

# In the order of preference.
_CSV_SEPARATORS = ",;\t|"
_TSV_SEPARATORS = "\t,;|"
_DECLARED_SEPARATOR = re.compile(r'"?sep=(.)"?[,;\t ]*\s*', re.IGNORECASE)  # Excel's first line.
_CODE_FENCE = re.compile(r"```\w*\s*")
_FILE_ENDS = "\x1a\0"  # DOS ends a file with ^Z, and some programs pad it.
_AROUND_A_NAME = ' \t"\xa0\ufeff'
_QUOTED_CELL = re.compile(r'"((?:[^"]|"")*)" *')
_QUOTATION = re.compile(r'(?<!\S)"[^"\s][^"]*"')
_MISPLACED_QUOTE = 'a double quote is not closed where its cell ends; a quote inside a quoted cell is written ""'

Cells = list[str]
NumberedRow = tuple[int, Cells | BadRecord]
"""A row after the number of its first line."""


class HeaderScore(NamedTuple):
    """How convincing a header is. Scores compare field by field, and the best separator has the highest."""

    names_usable_columns: bool
    has_several_columns: bool
    share_of_fitting_rows: float


class TableHeader(NamedTuple):
    score: HeaderScore
    line: int


# CSV files


def read_delimited(path: Path, reading: Reading) -> Iterator[Record]:
    """The records of a CSV or TSV file. Its separator is the one that gives the most convincing header."""
    with open_text(path, reading) as file:
        remaining = bounded_lines(file)
        head = _read_head(remaining)
        separators = _TSV_SEPARATORS if ".tsv" in path.name.lower() else _CSV_SEPARATORS
        declared = _DECLARED_SEPARATOR.fullmatch(head[0] or "") if head else None
        if declared:
            separators = declared[1].replace('"', ",")
            head[0] = "\n"  # A blank line keeps the numbers of the others.

        samples = {separator: _first_rows(head, separator) for separator in separators}
        headers = {separator: find_header(rows, reading) for separator, rows in samples.items()}
        separator = max(headers, key=lambda candidate: headers[candidate].score)
        header_line = headers[separator].line
        table = [cells for number, cells in samples[separator] if number >= header_line and isinstance(cells, list)]
        width = len(table[0]) if table else 0

        rows = CsvRows(itertools.chain(head, remaining), separator, width, is_spaced=_is_spaced(table))
        yield from table_records(rows, header_line, f"{path}, line", reading)
        if rows.folded:
            reading.note(_folded_rows_note(path, rows.folded))


def is_header_line(line: str, reading: Reading) -> bool:
    """Whether a line, with any separator, names two or more columns to train on."""
    for separator in _CSV_SEPARATORS:
        for _, cells in _first_rows([line], separator):
            if isinstance(cells, list) and len(cells) > 1 and reading.is_header(cells):
                return True
    return False


def _read_head(lines: Iterator[str | None]) -> list[str | None]:
    """Take the first lines. A table that was copied from a chat is taken whole, and loses its code fence."""
    head = list(itertools.islice(lines, _LINES_INSPECTED))
    if not head or not head[0]:
        return head
    head[0] = head[0].lstrip("\ufeff")  # A program that overlooked the first byte-order mark adds a second.
    if _CODE_FENCE.fullmatch(head[0]):
        head = ["\n", *head[1:], *lines]
        if _CODE_FENCE.fullmatch(head[-1] or ""):
            head.pop()
    return head


def _first_rows(lines: Iterable[str | None], separator: str) -> list[NumberedRow]:
    filled_rows = ((number, cells) for number, cells in CsvRows(lines, separator) if not is_blank(cells))
    return list(itertools.islice(filled_rows, ROWS_INSPECTED))


def _is_spaced(table: list[Cells]) -> bool:
    """Whether a space after the separator is part of it, which it is if the header and most rows have one."""
    has_space = [cells[1].startswith(" ") for cells in table if len(cells) > 1]
    return bool(has_space) and has_space[0] and sum(has_space) > len(has_space) / 2


def _folded_rows_note(path: Path, folded: list[tuple[int, int]]) -> str:
    first, last = folded[0]
    note = (
        f"{path}, line {first}: a quoted cell runs to line {last}, and its lines look like rows. They are read as one "
        f"cell of one row. If they are meant as rows, remove the stray double quotes in lines {first} and {last}."
    )
    if len(folded) > 1:
        note += f" The same holds for {counted(len(folded) - 1, 'more cell')}, starting in line {folded[1][0]}."
    return note


# The header and the records, of a CSV file or a sheet


def find_header(first_rows: Sequence[NumberedRow], reading: Reading) -> TableHeader:
    """Find the header among a table's first rows. It is the first that names columns to train on, if any does."""
    filled_rows = [(number, cells) for number, cells in first_rows if not is_blank(cells)]
    numbers = [number for number, cells in filled_rows if not isinstance(cells, BadRecord)]
    rows = [cells for _, cells in filled_rows if not isinstance(cells, BadRecord)]
    if not rows:
        return TableHeader(HeaderScore(False, False, 0), line=0)
    cell_counts = [sum(bool(cell.strip()) for cell in cells) for cells in rows]  # Of the filled cells.
    has_gap_below = [below > number + 1 for number, below in itertools.pairwise(numbers)] + [False]

    def names_several_columns(index: int) -> bool:
        return cell_counts[index] > 1 and reading.is_header(rows[index])

    # 1. A header with two or more names. A title such as "Questions, answers" stands apart above the real one.
    for index, cells in enumerate(rows):
        if names_several_columns(index) and not (has_gap_below[index] and names_several_columns(index + 1)):
            fitting = sum(len(row) == len(cells) for row in rows[index:])
            return TableHeader(HeaderScore(True, True, fitting / (len(rows) - index)), numbers[index])

    # 2. A header with one name, such as "text".
    widths = [len(cells) for cells in rows]
    usual_width = _commonest(widths)
    share_of_usual_width = widths.count(usual_width) / len(filled_rows)
    usual_count = _commonest(cell_counts)
    for index, cells in enumerate(rows if usual_count == 1 else rows[:1]):
        if reading.is_header(cells):
            return TableHeader(HeaderScore(True, False, share_of_usual_width), numbers[index])

    # 3. Unknown names. A title has fewer cells than the rows below it. A header may lack one name, above the index
    # that pandas writes.
    enough = max(usual_count - 1, min(usual_count, 2))
    index = next(index for index, count in enumerate(cell_counts) if count >= enough)
    may_be_title = has_gap_below[index] and cell_counts[index] < usual_count == cell_counts[index + 1]
    if may_be_title and rows[index][0].strip():
        index += 1
    return TableHeader(HeaderScore(False, usual_width > 1, share_of_usual_width), numbers[index])


def table_records(rows: Iterable[NumberedRow], header_line: int, where: str, reading: Reading) -> Iterator[Record]:
    """A record for each row below the header. `where` is a place without its number, such as "tickets.csv, line"."""
    header: Cells = []
    names: list[str] = []
    lines_above = []
    for number, cells in rows:
        if is_blank(cells):
            if reading.keeps_empty_rows and header and isinstance(cells, list) and len(cells) == len(header):
                yield Record(f"{where} {number}", dict.fromkeys(names, ""))
            continue
        place = f"{where} {number}"
        if number < header_line:
            lines_above.append("" if isinstance(cells, BadRecord) else " ".join(cells).strip())
        elif isinstance(cells, BadRecord):
            yield Record(place, cells)
        elif not header:
            header = cells
            names = _column_names(header, place, reading)
            if lines_above:
                passed_over = f"{counted(len(lines_above), 'line')} above it, starting {shortened(lines_above[0])!r}"
                reading.note(f"The header is at {place}; not read as data: {passed_over}.")
        elif len(header) > 1 and _repeats_header(cells, header):
            reading.note(f"The header is repeated among the rows of {where.rpartition(',')[0]}; that is not data.")
        elif "".join(cells[len(names) :]).strip():
            cause = f"there are {len(cells)} cells under a header of {len(names)}"
            if where.endswith("line"):  # A sheet has no separator.
                cause += "; a cell that contains the separator needs double quotes around it"
            yield Record(place, BadRecord(cause))
        else:
            padded = cells + [""] * (len(names) - len(cells))
            yield Record(place, dict(zip(names, padded, strict=False)))


def is_blank(cells: Cells | BadRecord) -> bool:
    return not isinstance(cells, BadRecord) and not "".join(cells).strip().strip(_FILE_ENDS)


def _commonest(values: list[int]) -> int:
    """The most common value. In a tie it is the last one, since titles come first."""
    ((value, _),) = Counter(reversed(values)).most_common(1)
    return value


def _column_names(header: Cells, place: str, reading: Reading) -> list[str]:
    """The header's names, trimmed and made distinct. A column without one is named by its position."""
    cells = [cell.strip(" \t\r\n\xa0\ufeff") for cell in header]
    while cells and not cells[-1]:
        cells.pop()
    names: dict[str, str] = {}
    for position, cell in enumerate(cells, 1):
        name = cell or f"column_{position}"
        if normalize_name(name) in names:
            reading.note(f"Two columns are named {name!r} ({place}); the later one is read as '{name}_{position}'.")
            name = f"{name}_{position}"
        names[normalize_name(name)] = name
    return list(names.values())


def _repeats_header(cells: Cells, header: Cells) -> bool:
    """Whether a row is the header again.

    Files that were joined each bring their header, and perhaps a byte-order mark, which spoils its first quote.
    """
    return len(cells) == len(header) and all(
        name.strip(_AROUND_A_NAME).casefold() == cell.strip(_AROUND_A_NAME).casefold()
        for name, cell in zip(header, cells, strict=True)
    )


# Lines to rows


class CsvRows:
    """Iterates over the rows in `lines`, where None stands for a line that is too long.

    `width` is the number of the header's cells, or 0 while that is unknown. With `is_spaced`, a space follows each
    separator. A record that the csv module refuses becomes one `BadRecord`, and reading goes on after it.
    """

    def __init__(self, lines: Iterable[str | None], separator: str, width: int = 0, *, is_spaced: bool = False) -> None:
        self._separator = separator
        self._width = width
        self._is_spaced = is_spaced
        # Each of these three holds lines after their numbers.
        self._unread = enumerate(lines, 1)
        self._put_back: deque[tuple[int, str | None]] = deque()
        self._record_lines: list[tuple[int, str | None]] = []
        self.folded: list[tuple[int, int]] = []
        """The first and last line of each record with a cell whose lines look like rows of their own."""

    def __iter__(self) -> Iterator[NumberedRow]:
        while batch := self._next_batch():
            yield from batch

    def _next_batch(self) -> list[NumberedRow]:
        """Read some rows. The csv module's limit on a cell holds for the whole process, so each batch puts it back."""
        batch: list[NumberedRow] = []
        previous_limit = csv.field_size_limit(MAX_RECORD_CHARACTERS)
        try:
            for cells in itertools.islice(self._parse(self._next_lines()), _ROWS_PER_BATCH):
                row = self._check_for_folded_rows(cells) if len(self._record_lines) > 1 else cells
                batch.append(self._end_record(row))
        except csv.Error as error:
            batch.append(self._end_record(self._recover(error)))
        finally:
            csv.field_size_limit(previous_limit)
        return batch

    def _parse(self, lines: Iterable[str]) -> Iterator[Cells]:
        return csv.reader(lines, delimiter=self._separator, strict=True, skipinitialspace=self._is_spaced)

    def _next_lines(self) -> Iterator[str]:
        """The lines that are left. Each is added to the current record."""
        while True:
            numbered_line = self._put_back.popleft() if self._put_back else next(self._unread, None)
            if numbered_line is None:
                return
            self._record_lines.append(numbered_line)
            _, line = numbered_line
            if line is None:
                raise csv.Error("field limit")
            yield line

    def _end_record(self, row: Cells | BadRecord) -> NumberedRow:
        first_number, _ = self._record_lines[0]
        self._record_lines.clear()
        return first_number, row

    def _keep_lines(self, count: int) -> None:
        """Cut the current record to `count` lines. The others are read again."""
        self._put_back.extendleft(reversed(self._record_lines[count:]))
        del self._record_lines[count:]

    def _check_for_folded_rows(self, cells: Cells) -> Cells | BadRecord:
        """Check a record of several lines: two stray quotes make valid CSV of all the rows between them, as one cell.

        An honest cell may hold a table too, so the record is broken only if its cells do not fit the header.
        """
        lines = [line for _, line in self._record_lines if line and line.strip()]
        if self._width < 2 or not self._look_like_rows(lines):
            return cells
        first, _ = self._record_lines[0]
        last, _ = self._record_lines[-1]
        if len(cells) != self._width:
            return BadRecord(f"a stray double quote here and one in line {last} join the rows between them into one")
        self.folded.append((first, last))
        return cells

    def _look_like_rows(self, lines: Sequence[str]) -> bool:
        """Whether most lines look like rows. The first and the last need not, since they hold the wrong quotes."""
        is_row = [self._looks_like_row(line) for line in lines]
        inner = is_row[1:-1]
        return all(is_row) or sum(inner) >= max(2, 0.8 * len(inner))

    def _looks_like_row(self, line: str) -> bool:
        """Whether a line has the header's number of cells, and is neither prose nor code.

        Prose has a space after its commas, and code has its tabs and semicolons at the ends of a line.
        """
        cells = self._split_plainly(line)
        if len(cells) != self._width:
            return False
        is_prose = not self._is_spaced and all(cell.startswith(" ") for cell in cells[1:] if cell)
        filled_count = sum(bool(cell.strip()) for cell in cells)
        return self._width == 1 or (filled_count > 1 and not is_prose)

    def _split_plainly(self, line: str) -> Cells:
        """Split a line at every separator, with no regard to quotes."""
        return line.rstrip("\r\n").split(self._separator)

    def _recover(self, error: csv.Error) -> Cells | BadRecord:
        """Read the record at whose quotes the csv module stopped. Its other lines must not be taken for rows."""
        self._keep_lines(1)
        _, first_line = self._record_lines[0]
        # The csv module says "field larger than field limit", and `_next_lines` says "field limit".
        if first_line is None or "field l" in str(error):
            return BadRecord(f"{TOO_LARGE}, or a double quote is never closed")
        if cells := self._cells_with_literal_quotes(first_line):
            return cells
        if self._width:
            self._keep_lines(self._count_broken_lines(first_line))
        if len(self._record_lines) == 1:
            return BadRecord(_MISPLACED_QUOTE)
        last, _ = self._record_lines[-1]
        return BadRecord(f"in the record that runs to line {last}, {_MISPLACED_QUOTE}")

    def _cells_with_literal_quotes(self, line: str) -> Cells | None:
        """The cells of a line whose quotes are part of its text, as in ``"Hello" in French,Bonjour``."""
        cells = self._split_plainly(line)
        if len(cells) != self._width or any(cell.count('"') % 2 for cell in cells):
            return None
        return list(map(_unquoted, cells))

    def _count_broken_lines(self, first_line: str) -> int:
        """How many lines a broken record has: up to the quote that closes its last cell, or else until a row begins."""
        if not self._ends_in_quotes(first_line, starts_in_quotes=False):
            return 1
        count = 1
        count_before_first_row = 0
        try:
            for line in itertools.islice(self._next_lines(), _MAX_BROKEN_RECORD_LINES):
                if self._begins_quoted_row(line):
                    break
                if not self._ends_in_quotes(line, starts_in_quotes=True):
                    return count + 1
                if not count_before_first_row and self._looks_like_row(line):
                    count_before_first_row = count
                count += 1
        except csv.Error:  # A line that is too long, and so a broken record of its own.
            pass
        return count_before_first_row or count

    def _ends_in_quotes(self, line: str, *, starts_in_quotes: bool) -> bool:
        """Whether a line ends inside a quoted cell.

        This is a lenient reading, in which a quote opens a cell only at its start and closes it only at its end.
        """
        in_quotes = starts_in_quotes
        for piece in line.strip().split(self._separator):
            text = piece.strip()
            if not in_quotes and text.startswith('"'):
                in_quotes = True
                text = text[1:]
            # The quotes of a quotation, as in: He said "no", neither open nor close the cell.
            if _QUOTATION.sub("", text).replace('""', "").endswith('"'):
                in_quotes = False
        return in_quotes

    def _begins_quoted_row(self, line: str) -> bool:
        """Whether `line` is the sound beginning of a row with a quoted cell, so that an earlier quote stayed open."""
        before, quote, after = line.partition('"')
        if self._is_spaced:
            before = before.rstrip(" ")
        is_at_cell_start = not before.strip() or before.endswith(self._separator)
        is_at_cell_end = not after.strip() or after.startswith(self._separator)
        if not quote or not is_at_cell_start or is_at_cell_end:
            return False
        try:
            return len(next(self._parse([line]))) == self._width
        except csv.Error as error:
            return "unexpected end of data" in str(error)  # The cell goes on in the next line.


def _unquoted(cell: str) -> str:
    """The text of a cell that is properly quoted. Any other stays as it is."""
    match = _QUOTED_CELL.fullmatch(cell)
    return match[1].replace('""', '"') if match else cell
