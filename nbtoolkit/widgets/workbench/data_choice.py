"""Which rows a Workbench trains on and holds out, as plain values, and the note of that choice which each run gets."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import hashlib
import json
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

from nbtoolkit.common.errors import ToolkitError
from nbtoolkit.common.files import WriteError, write_text
from nbtoolkit.data import Data, load_data
from nbtoolkit.data.images import without_paths
from nbtoolkit.widgets.data_picker import LoadArguments

if TYPE_CHECKING:
    from nbtoolkit.runs.run import Run

SAMPLE = "tickets_train"

# The choices under "Hold out". They are stored with the picks and with each run.
HOLD_OUT_AUTO = "auto"
HOLD_OUT_NOTHING = "nothing"
HOLD_OUT_FILE = "file"
HOLD_OUT_REWORDINGS = "rewordings"
SHARES = {f"{percent}%": percent / 100 for percent in (5, 10, 20, 30, 50)}
# "auto" holds out a tenth, within these bounds, and never more than a fifth.
FEWEST_TO_SPLIT = 50
_FEWEST_HELD_OUT = 30
_MOST_HELD_OUT = 200

_NOTE_FILE = "workbench.json"


class DataSplit(NamedTuple):
    """The rows to train on, and those that are held out."""

    train: Data
    test: Data | None


class DroppedRows(NamedTuple):
    """The rows that the user has left out of the data."""

    indices: tuple[int, ...] = ()
    of_rows: str = ""
    """The `content_digest` of the data. In any other data, the indices would name the wrong rows."""


@dataclass(frozen=True)
class DataChoice:
    """All that is needed to read and split the same data again. It is stored as JSON under these names."""

    source: str
    arguments: LoadArguments
    held_out: str
    """The choice under "Hold out"."""
    test_source: str
    test_arguments: LoadArguments
    by_prompt: bool = True
    """That of `Data.split`. The notes of runs of format 2 lack it, and their rows were drawn one by one."""
    dropped: DroppedRows = DroppedRows()  # noqa: RUF009
    """These go before the data is split. The notes of earlier runs lack them."""

    def test_size(self, row_count: int) -> float | None:
        """The `test_size` for `Data.split`: a number of rows or a share. None if the data is not split."""
        if self.held_out == HOLD_OUT_AUTO and row_count >= FEWEST_TO_SPLIT:
            return min(max(row_count // 10, _FEWEST_HELD_OUT), row_count // 5, _MOST_HELD_OUT)
        if self.held_out == HOLD_OUT_REWORDINGS:
            return min(max(row_count // 5, 1), _MOST_HELD_OUT)
        return SHARES.get(self.held_out)

    def kept(self, data: Data) -> Data:
        """The data without the dropped rows."""
        indices, of_rows = self.dropped
        return data.without(indices) if indices and of_rows == content_digest(data) else data

    def split(self, data: Data) -> DataSplit:
        data = self.kept(data)
        size = self.test_size(len(data))
        if not size:
            return DataSplit(data, None)
        train, test = data.split(test_size=size, by_prompt=self.by_prompt, recall=self.held_out == HOLD_OUT_REWORDINGS)
        return DataSplit(train, test)

    def read_test_rows(self) -> Data | None:
        """Read the held-out rows from their file, as it is now."""
        if self.held_out == HOLD_OUT_FILE:
            return load_data(self.test_source, **self.test_arguments)
        return self.split(load_data(self.source, **self.arguments)).test


@dataclass(frozen=True)
class RunNote:
    """A file in a run's folder that says which data a Workbench trained it on.

    With it, the run is resumed on its own data and evaluated on rows that it has not seen, whatever is picked by then.
    """

    workbench: str
    """The name of the file with the Workbench's settings."""
    choice: DataChoice
    test_digest: str
    """Empty if nothing was held out."""
    rows: int | None = None
    """How many rows were there to be split. The notes of earlier runs lack it."""

    @classmethod
    def of(cls, run: Run) -> RunNote | None:
        """Read a run's note. A run that was made in code has none."""
        try:
            fields = json.loads((run.directory / _NOTE_FILE).read_bytes())
            choice_fields = {"by_prompt": False} | fields["choice"]
            indices, of_rows = choice_fields.get("dropped", DroppedRows())
            choice_fields["dropped"] = DroppedRows(tuple(indices), of_rows)
            fields["choice"] = DataChoice(**choice_fields)
            return cls(**fields)
        except (OSError, ValueError, KeyError, TypeError):
            return None

    def count_rows(self) -> int:
        """`rows`, from the file if the note lacks it. 0 if that cannot be read either."""
        if self.rows is not None:
            return self.rows
        try:
            return len(load_data(self.choice.source, **self.choice.arguments))
        except ToolkitError:
            return 0

    def write(self, run: Run) -> None:
        with contextlib.suppress(WriteError):  # A finished run on a read-only disk still loads.
            write_text(run.directory / _NOTE_FILE, json.dumps(dataclasses.asdict(self), indent=1) + "\n")


def held_out_digest(split: DataSplit | None) -> str:
    """The digest of the held-out rows. Empty if there are none."""
    if split is None or split.test is None:
        return ""
    return split.test.digest


@functools.lru_cache(maxsize=1)
def content_digest(data: Data) -> str:
    """A digest of the rows' texts without their system prompts, which may change while the rows stay the same."""
    digest = hashlib.sha256()
    for row in data:
        messages = [message for message in without_paths(row).get("messages", ()) if message["role"] != "system"]
        digest.update(json.dumps([messages, row.get("text")]).encode())
    return digest.hexdigest()
