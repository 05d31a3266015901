"""What CSV files and spreadsheets share: finding the header, and naming each row's cells by it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

from nbtoolkit.data.columns import normal
from nbtoolkit.data.records import BadRecord, Reading, Record, counted, shortened

ROWS_INSPECTED = 40

Cells = list[str]
Line = tuple[int, Cells | BadRecord]


def is_blank(cells: Cells | BadRecord) -> bool:
    return not isinstance(cells, BadRecord) and "".join(cells).strip() in ("", "\x1a")  # DOS ends a file with ^Z.


def find_header(first: Sequence[Line], reading: Reading) -> tuple[tuple[bool, bool, float], int]:
    """How convincing the best header among a table's first rows is, and its line number."""
    rows = [(number, cells) for number, cells in first if not isinstance(cells, BadRecord) and not is_blank(cells)]
    if not rows:
        return (False, False, 0), 0
    width, agreeing = Counter(len(cells) for _, cells in reversed(rows)).most_common(1)[0]
    regularity = agreeing / sum(not is_blank(cells) for _, cells in first)
    filled = [sum(bool(cell.strip()) for cell in cells) for _, cells in rows]
    usual = Counter(reversed(filled)).most_common(1)[0][0]
    for (number, cells), count in zip(rows, filled, strict=True):
        if count > 1 and reading.is_header(cells):
            return (True, True, regularity), number
    for number, cells in rows if usual == 1 else rows[:1]:
        if reading.is_header(cells):
            return (True, False, regularity), number
    # A title has fewer cells than the rows below it. A header may lack one name, above the index that pandas writes.
    enough = max(usual - 1, min(usual, 2))
    number = next(number for (number, _), count in zip(rows, filled, strict=True) if count >= enough)
    return (False, width > 1, regularity), number


def table_records(rows: Iterable[Line], header_line: int, where: str, reading: Reading) -> Iterator[Record]:
    """`where` is a place without its number, such as "tickets.csv, line"."""
    header: Cells = []
    names: Cells = []
    above = []
    for number, cells in rows:
        if is_blank(cells):
            continue
        if number < header_line:
            above.append("" if isinstance(cells, BadRecord) else " ".join(cells).strip())
        elif isinstance(cells, BadRecord):
            yield Record(f"{where} {number}", cells)
        elif not header:
            header, names = cells, _names(cells, f"{where} {number}", reading)
            if above:
                passed = f"{counted(len(above), 'line')} above it, starting {shortened(above[0])!r}"
                reading.note(f"The header is at {where} {number}; not read as data: {passed}.")
        elif cells == header and len(header) > 1:
            reading.note(f"The header is repeated among the rows of {where.rpartition(',')[0]}; that is not data.")
        elif "".join(cells[len(names) :]).strip():
            cause = f"there are {len(cells)} cells under a header of {len(names)}"
            advice = "; a cell that contains the separator needs double quotes around it" * where.endswith("line")
            yield Record(f"{where} {number}", BadRecord(cause + advice))
        else:
            padded = cells + [""] * (len(names) - len(cells))
            yield Record(f"{where} {number}", dict(zip(names, padded, strict=False)))


def _names(header: Cells, place: str, reading: Reading) -> Cells:
    cells = [cell.strip(" \t\r\n\xa0\ufeff") for cell in header]
    while cells and not cells[-1]:
        cells.pop()
    names: dict[str, str] = {}
    for position, cell in enumerate(cells, 1):
        name = cell or f"column_{position}"
        if normal(name) in names:
            reading.note(f"Two columns are named {name!r} ({place}); the later one is read as '{name}_{position}'.")
            name = f"{name}_{position}"
        names[normal(name)] = name
    return list(names.values())
