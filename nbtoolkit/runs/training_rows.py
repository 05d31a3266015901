"""What a run keeps of its training rows: digests, and where to read the rows again. It keeps none of their text.

The process that trains also keeps the rows in memory, since those of a list or a DataFrame have no file.
"""

from __future__ import annotations

import contextlib
import copy
import json
import math
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from nbtoolkit.adapters.peft_adapter import PeftAdapter
from nbtoolkit.common.errors import ToolkitError
from nbtoolkit.common.files import WriteError, cache_directory, checksum, staged, write_text
from nbtoolkit.data import Data, load_data
from nbtoolkit.data.columns import PROMPTING
from nbtoolkit.data.images import without_paths
from nbtoolkit.data.records import to_json
from nbtoolkit.data.splitting import digest
from nbtoolkit.evaluation.trained_rows import TrainedRows
from nbtoolkit.runs.folder import RECORD, TRAINED_ROWS, RunRecord

_LARGEST_FILE_READ_AGAIN = 200 * 2**20
_UNREADABLE = OSError, SafetensorError, KeyError, TypeError, ValueError
# The rows of so many runs stay in memory. Runs on the same rows count as one.
_MOST_KEPT = 32

# By the fingerprint of their examples, the oldest first.
_kept: dict[str, Data] = {}


def write(directory: Path, given: Data, trained_rows: TrainedRows) -> None:
    """Store the digests of a run's rows, and the arguments of `load_data` that read them.

    `given` has the rows as they were read, and `trained_rows` includes those of the earlier stages.
    """
    arrays = {
        "prompts": trained_rows.prompts,
        "short_answers": trained_rows.short_answers,
        "rows": np.unique(_row_digests(given)),
        "order": _record_digests(given),
    }
    with staged(directory / TRAINED_ROWS) as scratch:
        scratch.write_bytes(save(arrays, {"source": given.origin.read_with or ""}))


def read(directory: Path | None) -> TrainedRows | None:
    """The digests that a run has stored. None for a run of format 1 or 2, and for a damaged file."""
    if directory is None:
        return None
    with contextlib.suppress(*_UNREADABLE), safe_open(directory / TRAINED_ROWS, "numpy") as file:
        return TrainedRows(file.get_tensor("prompts"), file.get_tensor("short_answers"))
    return None


def read_again(directory: Path) -> Data | None:
    """The training rows from their file, if that is still there and has all of them."""
    data = _read_source(directory, _LARGEST_FILE_READ_AGAIN)
    return None if data is None else _in_file_order(directory, data)


def keep(record: RunRecord, given: Data) -> None:
    """Keep a run's rows for as long as this process lives."""
    fingerprint = record.identity["data"]
    _kept.pop(fingerprint, None)
    _kept[fingerprint] = copy.copy(given)  # A copy shares the rows, and has none of the cached tokens.
    for oldest in list(_kept)[:-_MOST_KEPT]:
        del _kept[oldest]


def candidates(directory: Path, record: RunRecord, given: Data | None) -> Iterator[Data]:
    """What may be a run's rows in their order, likeliest first. Only the run's fingerprint can tell for sure.

    They are taken from `given`, which may have other rows too. Without that, they come from memory or their file.
    """
    if given is None and record.identity["data"] in _kept:
        yield copy.copy(_kept[record.identity["data"]])
    source = _read_source(directory, math.inf) if given is None else given
    if source is not None:
        yield from filter(None, [_in_training_order(directory, source), source, _in_file_order(directory, source)])


def _read_source(directory: Path, most_bytes: float) -> Data | None:
    """All rows of the file that the training rows came from, if there was one and it is still there."""
    with contextlib.suppress(ToolkitError, *_UNREADABLE), safe_open(directory / TRAINED_ROWS, "numpy") as file:
        arguments = json.loads(file.metadata()["source"])
        path = Path(arguments.pop("path"))
        if path.exists() and path.stat().st_size <= most_bytes:
            return load_data(path, **arguments)
    return None


def _in_file_order(directory: Path, data: Data) -> Data | None:
    """Those rows of `data` that were trained on. None unless it has them all."""
    with contextlib.suppress(*_UNREADABLE), safe_open(directory / TRAINED_ROWS, "numpy") as file:
        in_file = _row_digests(data)
        trained = file.get_tensor("rows")
        if np.isin(trained, in_file).all():
            return data.rows_at(np.flatnonzero(np.isin(in_file, trained)))
    return None


def _in_training_order(directory: Path, data: Data) -> Data | None:
    """The same in the order and with the repeats that `train` was given. None also if the run did not store those."""
    with contextlib.suppress(*_UNREADABLE), safe_open(directory / TRAINED_ROWS, "numpy") as file:
        order = file.get_tensor("order").tolist()
        index_of = {row: index for index, row in enumerate(_record_digests(data).tolist())}
        return data.rows_at([index_of[row] for row in order])
    return None


def remember_run(directory: Path, record: RunRecord) -> None:
    """Note in this computer's cache which run an adapter came from, because its export holds no digests."""
    with contextlib.suppress(WriteError):
        write_text(_cache_entry(record.adapter_sha256 or ""), str(directory))


def run_of(adapter: PeftAdapter) -> Path | None:
    """The folder of the run that trained an adapter, if this computer has it."""
    around_adapter = adapter.file.parents[1]
    if (around_adapter / RECORD).exists():
        return around_adapter
    with contextlib.suppress(OSError):
        return Path(_cache_entry(checksum(adapter.file)).read_text(encoding="utf-8"))
    return None


def _cache_entry(weights_checksum: str) -> Path:
    return cache_directory() / "runs" / weights_checksum


def _row_digests(data: Data) -> np.ndarray:
    return np.fromiter((digest(to_json(without_paths(row))) for row in data), np.int64, len(data))


def _record_digests(data: Data) -> np.ndarray:
    """Digests of the rows with their other columns, such as a rejected answer or what a reward reads."""
    records = ({**without_paths(record), PROMPTING: None} for record in data.records())
    return np.fromiter((digest(json.dumps(record, sort_keys=True)) for record in records), np.int64, len(data))
