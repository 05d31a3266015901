"""Spreadsheets: xlsx, and the xls and ods files that the same library reads."""

from __future__ import annotations

import datetime
import decimal
import itertools
import re
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from nbtoolkit.data.columns import listed
from nbtoolkit.data.readers.tables import ROWS_INSPECTED, Line, find_header, is_blank, table_records
from nbtoolkit.data.records import Reading, Record
from nbtoolkit.errors import ToolkitError
from nbtoolkit.units import GIB, format_bytes

MAX_UNPACKED_BYTES = GIB
MAX_SHEET_CELLS = 50_000_000
_CELL_WITH_CONTENT = re.compile(rb"""<(?:\w+:)?c\b[^>]*?\sr=["']([A-Z]{1,3})(\d+)["'][^>]*(?<!/)>""")


def read_workbook(path: Path, reading: Reading) -> Iterator[Record]:
    from python_calamine import CalamineError, CalamineWorkbook, SheetVisibleEnum

    try:
        _check_size(path)
        with path.open("rb") as file, CalamineWorkbook.from_filelike(file) as workbook:
            names = [sheet.name for sheet in workbook.sheets_metadata if sheet.visible == SheetVisibleEnum.Visible]
            headers = {}
            for name in names:
                filled = (row for row in _rows(workbook.get_sheet_by_name(name)) if not is_blank(row[1]))
                if first := list(itertools.islice(filled, ROWS_INSPECTED)):
                    headers[name] = find_header(first, reading)
            if not headers:
                return
            chosen = max(headers, key=lambda name: (headers[name][0][:2], name.strip().lower() == "train"))
            if others := [name for name in headers if name != chosen]:
                reading.note(f"The sheet {chosen!r} of {path} was read, and not {listed(others)}.")
            rows = _rows(workbook.get_sheet_by_name(chosen))
            yield from table_records(rows, headers[chosen][1], f"{path}, sheet {chosen!r}, row", reading)
    except (CalamineError, zipfile.BadZipFile) as error:
        raise ToolkitError(
            f"{path} cannot be read as a spreadsheet ({error}). Save it again, without a password, as xlsx or CSV."
        ) from None


def _check_size(path: Path) -> None:
    if not zipfile.is_zipfile(path):
        return
    with zipfile.ZipFile(path) as archive:
        size = sum(member.file_size for member in archive.infolist())
        if size > MAX_UNPACKED_BYTES:
            limit = format_bytes(MAX_UNPACKED_BYTES)
            raise ToolkitError(f"{path} unpacks to {format_bytes(size)}, over the limit of {limit}. Save it as CSV.")
        # A sheet is held as a full rectangle, so one stray cell far away would take all the memory.
        for member in archive.namelist():
            rows = columns = 0
            with archive.open(member) as file:
                rest = b""
                while "worksheets/" in member and (block := file.read(2**20)):
                    if cells := _CELL_WITH_CONTENT.findall(rest + block):
                        rows = max(rows, *(int(row) for _, row in cells))
                        columns = max(columns, *map(_column_number, {letters for letters, _ in cells}))
                    rest = block[-256:]
            if rows * columns > MAX_SHEET_CELLS:
                raise ToolkitError(
                    f"A sheet of {path} spans {rows:,} rows by {columns:,} columns, over the limit of "
                    f"{MAX_SHEET_CELLS:,} cells. Delete stray cells far from the table, or save it as CSV."
                )


def _column_number(letters: bytes) -> int:
    return sum((letter - 64) * 26**power for power, letter in enumerate(reversed(letters)))


def _rows(sheet: Any) -> Iterator[Line]:
    if sheet.start is not None:
        for number, row in enumerate(sheet.iter_rows(), 1):
            yield number, [_shown(cell) for cell in row]


def _shown(cell: object) -> str:
    """A cell as a spreadsheet shows it by default. It stores every number as a float, and shows 15 digits."""
    if isinstance(cell, bool):
        return str(cell).upper()
    if isinstance(cell, float):
        return str(int(decimal.Decimal(repr(cell)))) if cell.is_integer() and abs(cell) < 1e21 else f"{cell:.15g}"
    if isinstance(cell, datetime.datetime) and cell.time() == datetime.time():
        return str(cell.date())
    return str(cell).replace("\r\n", "\n")
