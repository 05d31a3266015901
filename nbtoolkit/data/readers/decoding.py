"""Opening a text file, gzipped or not, in the encoding that it was saved in, and reading lines of bounded length."""

from __future__ import annotations

import codecs
import gzip
import io
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from nbtoolkit.common.errors import ToolkitError
from nbtoolkit.common.messages import in_code, setting
from nbtoolkit.common.units import GIB, MIB, format_bytes
from nbtoolkit.data.records import MAX_RECORD_CHARACTERS, Reading, shortened
from nbtoolkit.installing import features

MAX_LINE_BYTES = GIB  # Far more than one record, because a whole JSON array may be on one line.
MAX_GZIP_RATIO = 200  # Text with any variety stays far below this.
ANY_RATIO_BYTES = 128 * MIB  # Up to this size, the ratio does not matter.
MAX_CHARACTERS_WITH_IMAGES = 160_000_000  # Of a line that holds images as base64. Those do not stay in its row.
_BASE64_IMAGE_STARTS = ("data:image", '"/9j/', '"iVBORw0KGg')
_GZIP_START = b"\x1f\x8b\x08"
_BLOCK_BYTES = 2**16
_SAMPLE_BYTES = 2**14
_CHARDET_VERSION = "7.8"
_GUESSED_ENCODINGS = [
    *("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-le", "utf-32-be"),
    *("cp1250", "cp1251", "cp1252", "cp1253", "cp1254", "cp1255", "cp1256", "cp1257", "cp874", "mac-roman"),
    *("cp932", "gb18030", "cp949", "cp950"),
]
# Text files do hold ^Z, terminal escapes and record separators, which chardet takes as signs of a binary file.
_CONTROLS_AS_SPACES = bytes.maketrans(b"\x1a\x1b\x1e", b"   ")
_LONG_ASCII_RUN = re.compile(rb"[\0-\x7f]{96,}")
_NON_ASCII_WORD = re.compile(r"[A-Za-z]{0,20}[^\0-\x7f]+\w*")
_WITH_THE_SETTING = "with " + setting("encoding=") + in_code(" or --encoding")


def open_text(path: Path, reading: Reading) -> IO[str]:
    """Open a file as text, in the user's encoding or a guessed one.

    Bytes that cannot be decoded come as surrogates, so that only their record is a broken one. Line ends come as "\\n",
    unless the file mixes several kinds: then the ones inside cells were typed that way.
    """
    encoding = _choose_encoding(path, reading)
    errors = "surrogatepass" if encoding.startswith(("utf-16", "utf-32")) else "surrogateescape"
    with io.TextIOWrapper(_open_bytes(path), encoding, errors, newline="") as file:
        while file.read(MIB):  # `newlines` has only the kinds that were read so far.
            pass
        has_mixed_line_ends = isinstance(file.newlines, tuple)
    return io.TextIOWrapper(_open_bytes(path), encoding, errors, newline="" if has_mixed_line_ends else None)


def bounded_lines(file: IO[str]) -> Iterator[str | None]:
    """Each line with its end, or None for one that is over the limit of a record."""
    while line := file.readline(MAX_RECORD_CHARACTERS + 1):
        limit = MAX_RECORD_CHARACTERS
        if len(line) > limit and any(start in line for start in _BASE64_IMAGE_STARTS):
            limit = MAX_CHARACTERS_WITH_IMAGES
            line += "" if line.endswith(("\n", "\r")) else file.readline(limit + 1 - len(line))
        if len(line) <= limit:
            yield line
            continue
        yield None
        while line and not line.endswith(("\n", "\r")):
            line = file.readline(MIB)


# The encoding


def _choose_encoding(path: Path, reading: Reading) -> str:
    """The encoding that the user gave, or else chardet's guess."""
    sample = _sample(path)
    if not features.installed("chardet", _CHARDET_VERSION):
        return _encoding_without_chardet(path, sample, reading.encoding)
    guess = _guess_encoding(sample)
    if reading.encoding:
        return _check_against_guess(codecs.lookup(reading.encoding).name, guess, sample, path, reading)
    if guess is None:
        raise ToolkitError(
            f"{path} is not a text file. Save the data as CSV, JSON Lines, Parquet or xlsx, or, if it is text, name "
            "its encoding " + _WITH_THE_SETTING + "."
        )
    if not guess.startswith("utf") and not sample.isascii():
        reading.note(
            f"{path} is not UTF-8 and was read as {guess}, which gives {_excerpt(sample, guess)!r}. If that looks "
            "wrong, name its encoding " + _WITH_THE_SETTING + ", or save it as UTF-8."
        )
    return guess


def _encoding_without_chardet(path: Path, sample: bytes, given: str | None) -> str:
    """The user's encoding, or else UTF-8. A file that is not UTF-8 gets the error that asks for chardet."""
    text = sample.decode(errors="replace")[:-1]  # The sample may end inside a character.
    if not given and ("\0" in text or "\ufffd" in text):
        feature = f"{path} is not UTF-8, and guessing its encoding"
        features.require("chardet", feature, at_least=_CHARDET_VERSION, otherwise="name it " + _WITH_THE_SETTING)
    encoding = codecs.lookup(given or "utf-8").name
    return "utf-8-sig" if encoding == "utf-8" else encoding


def _guess_encoding(sample: bytes) -> str | None:
    """chardet's guess, or None if it takes the sample for binary data."""
    import chardet

    unpadded = sample.rstrip(b"\0") or sample  # Some programs pad a file with zeros.
    length = min(len(unpadded) or 1, _SAMPLE_BYTES)
    result = chardet.detect(sample, max_bytes=length, include_encodings=_GUESSED_ENCODINGS, compat_names=False)
    return "utf-8" if result["encoding"] == "ascii" else result["encoding"]


def _check_against_guess(given: str, guess: str | None, sample: bytes, path: Path, reading: Reading) -> str:
    """The user's encoding, with an error or a warning if the file is evidently in a Unicode one instead."""
    if not guess or not guess.startswith("utf"):
        return given
    if sample.decode(given, "replace").lstrip("\ufeff") == sample.decode(guess, "replace").lstrip("\ufeff"):
        return guess  # It reads the same, and also drops a byte-order mark.
    conflict = f"{path} looks like {guess}, and the encoding {given} gives {_excerpt(sample, given)!r}."
    if guess != "utf-8" or given.startswith("utf"):
        raise ToolkitError(f"{conflict} Leave the encoding out, or give {guess}.")
    reading.note(f"{conflict} If that looks wrong, leave the encoding out.")
    return given


def _excerpt(sample: bytes, encoding: str) -> str:
    """The first few words that have a non-ASCII character, by which the user can judge an encoding."""
    text = sample.decode(encoding, "replace")
    words = dict.fromkeys(_NON_ASCII_WORD.findall(text))
    return shortened(" ".join(words) or text)


def _sample(path: Path) -> bytes:
    """The first non-ASCII bytes with the text around them, however late they come, or else the file's start."""
    start = b""
    sample = b""
    for block in _checked_blocks(path):
        start = start or block[:_SAMPLE_BYTES]
        # The sample's last byte may begin a character that ends in this block.
        is_wanted = len(sample) < _SAMPLE_BYTES and not (sample[-1:] + block).isascii()
        if is_wanted or not sample:
            sample += _LONG_ASCII_RUN.sub(_without_middle, block)
    return (start if sample.isascii() else sample).translate(_CONTROLS_AS_SPACES)


def _without_middle(match: re.Match[bytes]) -> bytes:
    """The two ends of a run of ASCII. It loses a multiple of four bytes, so that UTF-16 and UTF-32 stay aligned."""
    run = match[0]
    return run[: 48 + len(run) % 4] + run[-48:]


# The bytes


def _checked_blocks(path: Path) -> Iterator[bytes]:
    """The file's unpacked bytes. Raises an error once a line or the unpacked size is over its limit."""
    bytes_in_line = 0
    with _open_bytes(path) as file:
        while block := file.read(_BLOCK_BYTES):
            has_line_end = b"\n" in block or b"\r" in block
            bytes_in_line = 0 if has_line_end else bytes_in_line + len(block)
            if bytes_in_line > MAX_LINE_BYTES:
                raise ToolkitError(
                    f"{path} has a line over the limit of {format_bytes(MAX_LINE_BYTES)}. Write one record a line."
                )
            read_from_disk = os.lseek(file.fileno(), 0, os.SEEK_CUR)
            if file.tell() > max(ANY_RATIO_BYTES, MAX_GZIP_RATIO * read_from_disk):
                raise ToolkitError(
                    f"{path} unpacks to more than {format_bytes(ANY_RATIO_BYTES)}, at over the limit of "
                    f"{MAX_GZIP_RATIO} times its packed size. If it really is data, unpack it and give that file."
                )
            yield block


def _open_bytes(path: Path) -> IO[bytes]:
    """Open a file, unpacking gzip. That is told by the first bytes, as browsers unpack a download and keep its .gz."""
    with path.open("rb") as file:
        is_gzip = file.read(len(_GZIP_START)) == _GZIP_START
    return io.BufferedReader(gzip.GzipFile(path)) if is_gzip else path.open("rb")
