"""Data sets on the Hugging Face Hub."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path

from nbtoolkit.data.readers.arrow_sources import choose_split, read_dataset
from nbtoolkit.data.readers.files import Part, has_reader, read_file
from nbtoolkit.data.records import Reading
from nbtoolkit.errors import ToolkitError

_READ_HERE = ("csv", "json", "parquet")


def read_hub(name: str, reading: Reading) -> Iterator[Part]:
    """`datasets` finds and fetches the training files. They are read here, where "N/A" and 007 stay as typed."""
    import datasets

    try:
        builder = datasets.load_dataset_builder(name)
        splits = {str(split): files for split, files in builder.config.data_files.items()}
        split = choose_split(list(splits), name, reading)
        has_own_rules = any(getattr(builder.config, option, None) for option in ("field", "names", "column_names"))
        if builder.name in _READ_HERE and not has_own_rules and all(has_reader(Path(file)) for file in splits[split]):
            downloads = datasets.DownloadManager(download_config=datasets.DownloadConfig())
            paths = [Path(path) for path in downloads.download(list(splits[split]))]
            if all(map(has_reader, paths)) and not _has_class_labels(builder.info.features):
                return iter([(name, read_file(path, reading)) for path in paths])
        return iter([(name, read_dataset(datasets.load_dataset(name, split=split), name, reading))])
    except ToolkitError:
        raise
    except Exception as error:  # datasets, the Hub client and fsspec have no base class in common.
        cause = " ".join(str(error).split())[:400].rstrip(".") or type(error).__name__
        raise ToolkitError(
            f"{name} is not a file or folder in {Path.cwd()}, and could not be loaded as a Hub data set ({cause}). "
            "Check the name and the network. For a private or gated set, run `hf auth login`. To choose a "
            "configuration or split, pass datasets.load_dataset(name, configuration, split=...) instead of the name."
        ) from error


def _has_class_labels(features: dict[str, object] | None) -> bool:
    return any(hasattr(kind, "int2str") for kind in (features or {}).values())
