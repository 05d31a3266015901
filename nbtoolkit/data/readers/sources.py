"""Opening a source of data: a file, a folder, a Hub data set or an object in memory.

This chooses the reader for each file, and has those for plain text and Markdown.
"""

from __future__ import annotations

import difflib
import itertools
import os
import re
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import IO, TYPE_CHECKING, NamedTuple

from nbtoolkit.common.errors import ToolkitError
from nbtoolkit.common.files import user_path
from nbtoolkit.common.messages import in_code, setting
from nbtoolkit.data.columns import listed
from nbtoolkit.data.images import IMAGE_ENDINGS
from nbtoolkit.data.readers.decoding import bounded_lines, open_text
from nbtoolkit.data.readers.documents import document_records, read_json, read_yaml
from nbtoolkit.data.readers.image_folders import HELD_OUT, TRAINING, held_out_folders, read_labelled, without_held_out
from nbtoolkit.data.readers.tables import is_header_line, read_delimited
from nbtoolkit.data.readers.typed_tables import (
    arrow_rows,
    choose_split,
    class_labels,
    numbered_records,
    read_dataset,
    read_frame,
    read_parquet,
)
from nbtoolkit.data.readers.workbooks import XLS_START, read_workbook
from nbtoolkit.data.records import MAX_RECORD_CHARACTERS, TOO_LARGE, BadRecord, Reading, Record, shortened
from nbtoolkit.installing import features
from nbtoolkit.pretrained.hub import hub_errors

if TYPE_CHECKING:
    from datasets import DatasetBuilder

_ZIP_START = b"PK\x03\x04"
_PARQUET_START = b"PAR1\x15"
_STARTS_LIKE_JSON = re.compile(r'\s*(\[\s*)?\{\s*"')
_TEXT_ENDINGS = (".txt", ".md")

# The names of files in a folder.
NOT_DATA = re.compile(
    r"(readme|licen[cs]e|notice|attribution|changelog)(\.(.*\.)?(md|txt|rst))?$|dataset_infos?\.json$", re.IGNORECASE
)
_LIST_OF_LABELS = ("labels.txt", "classes.txt")

_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")
# The builders of `datasets` whose files our readers can read, and the options with which they would read otherwise.
_HUB_FORMATS = ("csv", "json", "parquet")
_HUB_READING_OPTIONS = ("field", "names", "column_names")
_HUB_ADVICE = (
    "Check the name and the network. For a private or gated set, run `hf auth login`. To choose a configuration or "
    "split, "
    + in_code(
        "pass datasets.load_dataset(name, configuration, split=...) instead of the name",
        otherwise="download its file and give that",
    )
    + "."
)

FileReader = Callable[[Path, Reading], Iterator[Record]]


class SourcePart(NamedTuple):
    """One file or table of a source. Each has its own columns."""

    name: str
    records: Iterator[Record]


def open_source(source: object, reading: Reading) -> tuple[str, Iterator[SourcePart]]:
    """The source's name for messages, and its parts. A file is opened only when its records are asked for."""
    if isinstance(source, str | os.PathLike):
        return os.fspath(source), _open_by_name(source, reading)
    reading.has_filled_in_nulls = hasattr(source, "columns") or hasattr(source, "to_pylist")
    if isinstance(source, list | tuple) and source and _are_paths(source):
        parts = itertools.chain.from_iterable(_open_by_name(path, reading) for path in source)
        return ", ".join(map(str, source)), parts
    part = _open_object(source, reading)
    return part.name, iter([part])


def _open_object(source: object, reading: Reading) -> SourcePart:
    """Open data in memory. Tables are known by their methods, so that their libraries need not be imported."""
    if hasattr(source, "with_format"):
        return SourcePart("the Dataset", read_dataset(source, "the Dataset", reading))
    if hasattr(source, "iloc") and hasattr(source, "columns"):  # pandas
        return SourcePart("the DataFrame", read_frame(source))
    if hasattr(source, "iter_rows") and hasattr(source, "columns"):  # Polars
        return SourcePart("the DataFrame", numbered_records(source.iter_rows(named=True), "the DataFrame"))
    if hasattr(source, "to_pylist"):  # Arrow
        return SourcePart("the table", numbered_records(arrow_rows(source), "the table"))
    if isinstance(source, Mapping):
        return SourcePart("the dictionary", document_records(source, "the dictionary", reading))
    is_bytes_or_file = isinstance(source, bytes | bytearray) or hasattr(source, "read")
    if isinstance(source, Iterable) and not is_bytes_or_file:
        return SourcePart("the list", numbered_records(source, "the list"))
    raise ToolkitError(
        f"Cannot read data from {shortened(repr(source))}. Give the path of a file or folder, the name of a Hub "
        "data set, a datasets.Dataset, a DataFrame or a list of dicts."
    )


def _are_paths(items: Sequence[object]) -> bool:
    """Whether a list holds paths. Strings may also be plain texts, and a sentence may end in a file's name."""
    return all(map(_may_be_path, items)) and not all(map(_may_be_sentence, items))


def _may_be_path(item: object) -> bool:
    if isinstance(item, os.PathLike):
        return True
    return isinstance(item, str) and (_has_reader(Path(item)) or os.path.isdir(item))


def _may_be_sentence(item: object) -> bool:
    return isinstance(item, str) and len(item.split()) != 1 and not os.path.exists(os.path.expanduser(item))


def _open_by_name(source: str | os.PathLike[str], reading: Reading) -> Iterator[SourcePart]:
    """Open a folder or a file, or if there is none of that name, a Hub data set."""
    name = os.fspath(source)
    if not name.strip():
        raise ToolkitError("The path of the data is empty. Give a file, a folder or the name of a Hub data set.")
    path = user_path(name, "a file or a folder of data")
    if os.path.isdir(path):
        return _open_folder(path, reading)
    if os.path.exists(path):
        return iter([SourcePart(name, _read_file(path, reading))])
    if "://" in name:
        raise ToolkitError(f"{shortened(name)} is an address. Download the file, or give a Hub data set as owner/name.")
    similar = _similar_path(path)
    looks_like_hub_name = isinstance(source, str) and _HUB_NAME.fullmatch(name) and not _has_reader(path)
    if looks_like_hub_name and not similar:
        return _open_hub(name, reading)
    hint = f"Did you mean {similar}?" if similar else "Check the path; a Hub data set is named owner/name."
    where = "" if path.is_absolute() else f" in {Path.cwd()}"
    raise ToolkitError(f"There is no file or folder {shortened(name, width=300)}{where}. {hint}")


def _similar_path(path: Path) -> Path | None:
    """The file or folder that a mistyped path may mean."""
    if not (os.path.isdir(path.parent) and os.access(path.parent, os.R_OK)):
        return None
    matches = difflib.get_close_matches(path.name[:255], os.listdir(path.parent), n=1)
    return path.parent / matches[0] if matches else None


# The Hub


def _open_hub(name: str, reading: Reading) -> Iterator[SourcePart]:
    """Open the training split of a Hub data set.

    `datasets` finds and fetches its files. Where our readers can, they read them, so that "N/A" and 007 stay as typed.
    """
    features.require("datasets", f"{name} is not a file or folder, and reading it from the Hub")
    import datasets

    failure = f"{name} is not a file or folder in {Path.cwd()}, and could not be loaded as a Hub data set"
    with hub_errors(name, failure=failure, advice=_HUB_ADVICE, repo_type="dataset"):
        builder = datasets.load_dataset_builder(name)
        files_by_split = {str(split): files for split, files in builder.config.data_files.items()}
        split = choose_split(list(files_by_split), name, reading)
        if _has_plain_files(builder, files_by_split[split]):
            downloads = datasets.DownloadManager(download_config=datasets.DownloadConfig())
            paths = [Path(path) for path in downloads.download(list(files_by_split[split]))]
            if all(map(_has_reader, paths)) and not class_labels(builder.info.features):
                return iter([SourcePart(name, _read_file(path, reading)) for path in paths])
        dataset = datasets.load_dataset(name, split=split)
        return iter([SourcePart(name, read_dataset(dataset, name, reading))])


def _has_plain_files(builder: DatasetBuilder, files: Iterable[str]) -> bool:
    """Whether a data set is files of a kind that we read, with no rules of its own for reading them."""
    has_own_rules = any(getattr(builder.config, option, None) for option in _HUB_READING_OPTIONS)
    return builder.name in _HUB_FORMATS and not has_own_rules and all(_has_reader(Path(file)) for file in files)


# Folders


def _open_folder(folder: Path, reading: Reading) -> Iterator[SourcePart]:
    """Open a data set that `datasets` has saved, or else each training file in the folder and below it."""
    is_saved_dataset = any(folder.glob("*.arrow")) and (folder / "state.json").exists()
    if is_saved_dataset or (folder / "dataset_dict.json").exists():
        return iter([SourcePart(str(folder), _read_saved_dataset(folder, reading))])
    files = [file for file in visible_files(folder) if not NOT_DATA.match(file.name)]
    images = [file for file in files if _ending(file) in IMAGE_ENDINGS]
    readable = [file for file in files if _has_reader(file) and file.name not in _LIST_OF_LABELS]
    tables = [file for file in readable if _ending(file) not in _TEXT_ENDINGS]
    if images and all(map(_is_metadata_file, tables or readable)):
        return _open_image_folder(folder, images, files, reading)
    return _open_files(folder, _training_files(folder, files, reading), set(files), reading)


def _open_files(folder: Path, files: list[Path], all_files: set[Path], reading: Reading) -> Iterator[SourcePart]:
    """Open these of a folder's files, and then name the others. Images are read as the rows refer to them."""
    yield from (SourcePart(str(folder / file), _read_file(folder / file, reading)) for file in files)
    images = {file for file in all_files if reading.has_images and _ending(file) in IMAGE_ENDINGS}
    _note_unread(folder, all_files - set(files) - images, reading)


def _open_image_folder(folder: Path, images: list[Path], files: list[Path], reading: Reading) -> Iterator[SourcePart]:
    """Open the training images of an imagefolder, by their metadata files if they have any."""
    reading.is_image_folder = True
    held_out = held_out_folders(folder, images, reading)
    kept = [file for file in files if not any(map(file.is_relative_to, held_out))]
    metadata = [file for file in kept if _is_metadata_file(file)]
    images = [file for file in kept if _ending(file) in IMAGE_ENDINGS]
    _note_unread(folder, set(kept) - {*metadata, *images}, reading)
    if not metadata:
        yield SourcePart(str(folder), read_labelled(folder, images, reading))
    for file in metadata:
        yield SourcePart(str(folder / file), without_held_out(_read_file(folder / file, reading), file, held_out))


def _is_metadata_file(file: Path) -> bool:
    return file.name in ("metadata.csv", "metadata.jsonl", "metadata.parquet")


def _read_saved_dataset(folder: Path, reading: Reading) -> Iterator[Record]:
    features.require("datasets", f"Reading the saved data set {folder}")
    import datasets

    try:
        dataset = datasets.load_from_disk(str(folder))
    except (OSError, ValueError, KeyError) as error:
        raise ToolkitError(f"{folder} is a damaged saved data set ({error}). Save it again.") from None
    return read_dataset(dataset, str(folder), reading)


def _training_files(folder: Path, all_files: list[Path], reading: Reading) -> list[Path]:
    """The files to read, in order and relative to the folder."""
    files = [file for file in all_files if _has_reader(file)]
    if _has_tables(files):
        files = [file for file in files if _ending(file) != ".md"]  # Beside tables, Markdown is their documentation.
    if any(TRAINING.search(str(file)) for file in files):
        files = [file for file in files if TRAINING.search(str(file)) or not HELD_OUT.search(str(file))]
    if not files:
        raise ToolkitError(f"There is no data file in the folder {folder}. {_READABLE_KINDS}")
    texts = [str(file) for file in files if _ending(file) == ".txt"]
    if texts and _has_tables(files):
        reading.note(f"The text files in {folder} are trained on too: {listed(texts)}. Move out any that is not data.")
    return files


def _note_unread(folder: Path, files: set[Path], reading: Reading) -> None:
    if names := sorted(map(str, files)):
        reading.note(f"Not read from {folder}, being test data or another kind of file: {listed(names)}.")


def visible_files(folder: Path) -> list[Path]:
    """Paths relative to the folder and in order, without notebook checkpoints, Office lock files and the like.

    Links to folders are followed, for the files that are not there already.
    """
    files, links = _walk(folder, folder)
    seen_files = {(folder / file).resolve() for file in files} if links else set()
    seen_folders = {folder.resolve(), *folder.resolve().parents}
    while links:
        link = links.pop(0)
        target = link.resolve()
        if target in seen_folders:
            continue
        seen_folders.add(target)
        linked_files, further_links = _walk(link, folder)
        links += further_links
        for file in linked_files:
            real_file = (folder / file).resolve()
            if real_file not in seen_files:
                seen_files.add(real_file)
                files.append(file)
    return sorted(files, key=_natural_order)


def _walk(start: Path, folder: Path) -> tuple[list[Path], list[Path]]:
    """The visible files under `start`, relative to `folder`, and the links to folders among them."""
    files = []
    links = []
    for parent, subfolders, names in os.walk(start):
        subfolders[:] = [name for name in subfolders if not name.startswith((".", "__"))]
        links += [Path(parent, name) for name in subfolders if Path(parent, name).is_symlink()]
        files += [Path(parent, name).relative_to(folder) for name in names if not name.startswith((".", "~$"))]
    return files, sorted(links)


def _natural_order(path: Path) -> list[str | int]:
    """A sort key that puts "part2" before "part10"."""
    pieces = re.split(r"([0-9]+)", path.as_posix())
    return [int(piece) if index % 2 else piece for index, piece in enumerate(pieces)]


def _has_tables(files: list[Path]) -> bool:
    """Whether any of the files holds records, and not plain text."""
    return any(_ending(file) not in _TEXT_ENDINGS for file in files)


# Files


def _read_file(path: Path, reading: Reading) -> Iterator[Record]:
    reading.has_filled_in_nulls = False
    reading.folder = os.path.realpath(path.parent)
    try:
        if not path.is_file():
            raise ToolkitError(f"{path} is not a regular file. Save the data to a file first.")
        read = _choose_reader(path)
        yield from read(path, reading)
    except UnicodeError as error:
        advice = "Check that it is complete, and name its encoding with " + setting("encoding=") + "."
        raise ToolkitError(f"Cannot decode {path}: {error}. " + advice) from None
    except (OSError, EOFError, zlib.error) as error:
        cause = getattr(error, "strerror", None) or error
        raise ToolkitError(
            f"Cannot read {path}: {cause}. Check that it is complete and that you may read it."
        ) from None


def _choose_reader(path: Path) -> FileReader:
    """The reader for a file.

    Its first bytes count for more than its ending: workbooks get renamed, and some programs export CSV as .xls.
    """
    with path.open("rb") as file:
        start = file.read(8)
    ending = _ending(path) or ".txt"
    if ending not in READERS:
        is_document = ending in (".pdf", ".docx", ".html")
        hint = " A larger model can make rows from a document: see synthesize." if is_document else ""
        raise ToolkitError(f"{path} has the ending {ending!r}. {_READABLE_KINDS}{hint}")
    if start.startswith((_ZIP_START, XLS_START)):
        return read_workbook
    if start.startswith(_PARQUET_START):
        return read_parquet
    return read_delimited if ending == ".xls" else READERS[ending]


def _has_reader(path: Path) -> bool:
    return _ending(path) in READERS


def _ending(path: Path) -> str:
    """A file's suffix in lower case. That of "rows.CSV.gz" is ".csv"."""
    return Path(path.name.lower().removesuffix(".gz")).suffix


# Plain text and Markdown


def read_text(path: Path, reading: Reading) -> Iterator[Record]:
    """The records of a .txt file, which may really be JSON or a table.

    Excel saves "Unicode text" tables as .txt, and editors add the ending to anything.
    """
    with open_text(path, reading) as file:
        line_starts = (line[:2000] for line in bounded_lines(file) if line and line.strip())
        head = list(itertools.islice(line_starts, 4))
        possible_headers = head[:1] + [line for line in head[1:] if "\t" in line]
        if _STARTS_LIKE_JSON.match("".join(head)):
            yield from read_json(path, reading)
        elif any(is_header_line(line, reading) for line in possible_headers):
            yield from read_delimited(path, reading)
        else:
            yield from _read_paragraphs(file, path)


def _read_paragraphs(file: IO[str], path: Path) -> Iterator[Record]:
    """A record for each paragraph, or for each line if the file has no blank line between its texts."""
    has_paragraphs = len(list(itertools.islice(_paragraphs(file), 2))) > 1
    for paragraph in _paragraphs(file):
        if has_paragraphs:
            numbers, lines = zip(*paragraph, strict=True)
            yield _text_record(lines, f"{path}, line {numbers[0]}")
        else:
            for number, line in paragraph:
                yield _text_record([line], f"{path}, line {number}")


def _paragraphs(file: IO[str]) -> Iterator[Iterator[tuple[int, str | None]]]:
    """Each run of lines between blank ones, from the file's start. Each line comes after its number."""

    def is_blank(numbered_line: tuple[int, str | None]) -> bool:
        _, line = numbered_line
        return line is not None and not line.strip()

    file.seek(0)
    for are_blank, lines in itertools.groupby(enumerate(bounded_lines(file), 1), is_blank):
        if not are_blank:
            yield lines


def _text_record(lines: Sequence[str | None], place: str) -> Record:
    if None in lines:
        return Record(place, BadRecord(TOO_LARGE))
    return Record(place, {"text": "\n".join(line.rstrip("\r\n") for line in lines if line)})


def read_markdown(path: Path, reading: Reading) -> Iterator[Record]:
    """One record for the whole file, since headings and lists mean little apart from their text."""
    with open_text(path, reading) as file:
        text = file.read(MAX_RECORD_CHARACTERS + 1)
    if text.strip():
        is_too_large = len(text) > MAX_RECORD_CHARACTERS
        yield Record(str(path), BadRecord(TOO_LARGE) if is_too_large else {"text": text.strip("\r\n")})


READERS: dict[str, FileReader] = {
    **dict.fromkeys([".csv", ".tsv"], read_delimited),
    **dict.fromkeys([".json", ".jsonl", ".ndjson"], read_json),
    ".parquet": read_parquet,
    **dict.fromkeys([".xlsx", ".xlsm", ".xls", ".ods"], read_workbook),
    **dict.fromkeys([".yaml", ".yml"], read_yaml),
    ".txt": read_text,
    ".md": read_markdown,
}
"""The reader for each ending of a file's name."""
_READABLE_KINDS = f"The kinds of file that can be read are {', '.join(READERS)}."
