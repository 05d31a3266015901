"""Reading tables with typed columns: a Parquet file, a DataFrame or a `datasets.Dataset`."""

from __future__ import annotations

import json
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING

import pyarrow as pa

from nbtoolkit.common.errors import ToolkitError
from nbtoolkit.common.messages import in_code
from nbtoolkit.common.units import MIB
from nbtoolkit.data.columns import listed
from nbtoolkit.data.records import CellValue, Fields, Reading, Record
from nbtoolkit.data.rows import BATCH_ROWS

if TYPE_CHECKING:
    from datasets import Dataset, DatasetDict, Features, IterableDataset
    from pandas import DataFrame, Series
    from pyarrow.parquet import ParquetFile

# From here on, a float no longer tells one whole number from the next.
LARGEST_EXACT_FLOAT = 2**53
# Rows that may hold whole images pass into Python a few at a time.
_IMAGE_BATCH_ROWS = 16

LabelNames = dict[str, list[str]]
"""For each column of the type `datasets.ClassLabel`, the names that its numbers stand for."""


def numbered_records(values: Iterable[object], name: str) -> Iterator[Record]:
    """A record for each value, numbered from 0 as Python indexes them."""
    return (Record(f"{name}, row {index}", value) for index, value in enumerate(values))


def arrow_rows(table: pa.Table) -> Iterator[dict[str, CellValue]]:
    """The rows of an Arrow table, without a copy of all its cells at once."""
    step = _batch_rows(getattr(table, "schema", None))
    for start in range(0, len(table), step):
        yield from table[start : start + step].to_pylist()


def _batch_rows(schema: pa.Schema | None) -> int:
    return _IMAGE_BATCH_ROWS if "binary" in str(schema) else BATCH_ROWS


# Parquet


def read_parquet(path: Path, reading: Reading) -> Iterator[Record]:
    """The rows of a Parquet file, with class labels by their names."""
    import pyarrow.parquet

    reading.has_filled_in_nulls = True
    try:
        with pyarrow.parquet.ParquetFile(path, buffer_size=MIB, pre_buffer=False) as file:
            yield from numbered_records(_parquet_rows(file), str(path))
    except (pa.ArrowException, ValueError) as error:
        raise ToolkitError(f"{path} cannot be read as Parquet ({error}). Export or download it again.") from None


def _parquet_rows(file: ParquetFile) -> Iterator[Fields]:
    # `datasets` keeps its features, and with them the names of class labels, in the file's metadata.
    metadata = file.schema_arrow.metadata or {}
    features = json.loads(metadata.get(b"huggingface", "{}")).get("info", {}).get("features", {})
    labels = {}
    for column, feature in features.items():
        if isinstance(feature, dict) and "names" in feature:
            labels[column] = feature["names"]
    for batch in file.iter_batches(_batch_rows(file.schema_arrow)):
        for row in batch.to_pylist():
            yield _with_label_names(row, labels)


# pandas


def read_frame(frame: DataFrame) -> Iterator[Record]:
    """The rows of a pandas DataFrame. An index with a name counts as a column, and a missing value is None."""
    if frame.columns.has_duplicates:
        raise ToolkitError(f"The DataFrame's columns repeat a name: {listed(list(map(str, frame)))}. Rename one.")
    index_names = [name for name in dict.fromkeys(frame.index.names) if name is not None and name not in frame.columns]
    if index_names:
        frame = frame.reset_index(index_names)
    return numbered_records(_frame_rows(with_whole_numbers(frame)), "the DataFrame")


def with_whole_numbers(frame: DataFrame) -> DataFrame:
    """The frame with whole numbers again in the columns where pandas has made floats of them."""
    names = [name for name, column in frame.items() if _was_whole_numbers(column)]
    return frame.astype(dict.fromkeys(names, "Int64")) if names else frame


def _was_whole_numbers(column: Series) -> bool:
    """Whether pandas has made floats of whole numbers because one is missing. 7 is not to be trained as 7.0."""
    if column.dtype != float or not column.hasnans:
        return False
    values = column.dropna()
    return bool((values % 1 == 0).all() and (values.abs() < LARGEST_EXACT_FLOAT).all())


def _frame_rows(frame: DataFrame) -> Iterator[Fields]:
    for start in range(0, len(frame), BATCH_ROWS):
        batch = frame.iloc[start : start + BATCH_ROWS].astype(object)
        yield from batch.where(batch.notna(), None).to_dict("records")


# datasets


def read_dataset(dataset: Dataset | IterableDataset | DatasetDict, name: str, reading: Reading) -> Iterator[Record]:
    """The rows of a `Dataset` or `IterableDataset`, or of the training split in a dictionary of them."""
    if isinstance(dataset, Mapping):
        dataset = dataset[choose_split(list(map(str, dataset)), name, reading)]
    reading.has_filled_in_nulls = True
    labels = class_labels(dataset.features)
    return numbered_records((_with_label_names(row, labels) for row in _undecoded_rows(dataset)), name)


def _undecoded_rows(dataset: Dataset | IterableDataset) -> Iterable[dict[str, CellValue]]:
    """The rows with each image as it is stored. To decode one, `datasets` would also fetch its URL."""
    if "Image(" not in repr(dataset.features):
        return dataset.with_format(None)
    if hasattr(dataset, "decode"):  # An IterableDataset.
        return dataset.decode(False).with_format(None)
    return (row for batch in dataset.with_format("arrow").iter(_IMAGE_BATCH_ROWS) for row in batch.to_pylist())


def class_labels(features: Features | None) -> LabelNames:
    return {column: feature.names for column, feature in (features or {}).items() if hasattr(feature, "int2str")}


def choose_split(splits: list[str], name: str, reading: Reading) -> str:
    """The split to train on: "train", or else the one with that word in its name, or else the only one."""
    named_for_training = [split for split in splits if "train" in split]
    candidates = ["train"] if "train" in splits else named_for_training or splits
    if len(candidates) != 1:
        advice = in_code(
            'Pass one, as in load_data(datasets.load_dataset(..., split="...")).',
            otherwise="Download the file of one, and give that.",
        )
        raise ToolkitError(f"{name} has the splits {listed(splits)}, and it is not clear which to train on. " + advice)
    (chosen,) = candidates
    if others := [split for split in splits if split != chosen]:
        reading.note(f"The split {chosen!r} of {name} was read, and not {listed(others)}.")
    return chosen


def _with_label_names(row: dict[str, CellValue], labels: LabelNames) -> Fields:
    """Put each class label's name in place of its number. A row without a label has -1, which becomes None."""
    for column, names in labels.items():
        number = row.get(column)
        if isinstance(number, int):
            row[column] = names[number] if 0 <= number < len(names) else None
    return row
