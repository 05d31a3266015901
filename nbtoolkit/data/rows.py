"""`Data`: the rows to train on, held in Arrow as one line of JSON each. `Origin` says how they were read."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import json
import math
import numbers
import operator
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, overload

import numpy as np
import pyarrow as pa

from nbtoolkit.common import markup
from nbtoolkit.common.errors import ToolkitError, refused, switch
from nbtoolkit.common.files import JsonValue, PathLike, staged_output, user_path
from nbtoolkit.common.messages import in_code, joined, setting
from nbtoolkit.data.chat.row_kinds import RowDict, RowKinds
from nbtoolkit.data.columns import CELLS, EXTRAS, PROMPTING, REJECTED, column_matching
from nbtoolkit.data.images import IMAGE_MARK, ImageFile, images_in, with_images_as, without_paths
from nbtoolkit.data.messages import REASONING, THINK, THINK_END, say, split_reasoning
from nbtoolkit.data.places import Places
from nbtoolkit.data.prompt_template import PromptTemplate
from nbtoolkit.data.provenance import PROVENANCE, Provenance
from nbtoolkit.data.records import as_text, counted, is_filled, rows_of, shortened, to_json
from nbtoolkit.data.splitting import PromptDigests, held_out_indices, related_rows
from nbtoolkit.data.thumbnails import in_words, thumbnails

BATCH_ROWS = 1000
"""So many rows at a time pass between Arrow and Python."""

_ROWS_SHOWN = 3
_TURNS_SHOWN = 6
_SKIPPED_SHOWN = 3
# Every control character but tab and line feed.
_ESCAPES = {code: f"\\x{code:02x}" for code in [*range(32), *range(127, 160)] if chr(code) not in "\t\n"}


@dataclass(frozen=True)
class Origin:
    """How the rows were read: from where, in what layout, after which guesses, and without which broken records."""

    name: str
    """The source as messages name it, such as "tickets.csv"."""
    layout: str
    """In words, which columns became what."""
    columns: tuple[str, ...]
    notes: tuple[str, ...] = ()
    """A warning for each guess that was made, and for anything that was passed over."""
    skipped: tuple[str, ...] = ()
    """The place and cause of each broken record that was left out."""
    unused: tuple[str, ...] = ()
    """Every key of a record, a message or a part that is not trained on."""
    harmless: str = ""
    """Those of the unused keys that need no warning, listed in words."""
    prompt_column: str | None = None
    answer_column: str | None = None
    prompt_template: PromptTemplate | None = None
    """How the prompts were made of columns. None for conversations and plain text."""
    names_system: bool = False
    """Whether `system=` was given, so that a row without a system prompt is meant to have none."""
    read_with: str | None = None
    """For a file on this computer: its absolute path and the arguments of `load_data`, as JSON."""
    dropped: tuple[tuple[str, int], ...] = ()

    def prompting(self) -> dict[str, JsonValue]:
        """How the prompts were made, as JSON. The rows do not show that, so it is saved with them."""
        return {
            "template": self.prompt_template.to_json() if self.prompt_template else None,
            "names_system": self.names_system,
            "prompt_column": self.prompt_column,
            "answer_column": self.answer_column,
        }

    def warnings(self) -> list[str]:
        """The notes, and a sentence on the skipped records. Each keeps the settings that it mentions."""
        if not self.skipped:
            return list(self.notes)
        listing: str = joined("; ", self.skipped[:_SKIPPED_SHOWN])
        if len(self.skipped) > _SKIPPED_SHOWN:
            listing += f"; and {len(self.skipped) - _SKIPPED_SHOWN:,} more" + in_code(", listed in data.skipped")
        return [*self.notes, f"Skipped {counted(len(self.skipped), 'broken record')}: " + listing + "."]

    def notices(self, worded: Callable[[str], str] = str) -> list[markup.Html]:
        """The warnings as HTML, and a list of all skipped records. `worded` names the settings in a message."""
        notices = [markup.notice("warning", worded(warning)) for warning in self.warnings()]
        if len(self.skipped) > _SKIPPED_SHOWN:
            records = [markup.tag("div", worded(record)) for record in self.skipped]
            notices.append(markup.folded(f"Show all {len(records):,} broken records", scrolling(*records)))
        return notices


class Data:
    """Rows in file order, each ``{"messages": [{"role", "content"}, ...]}`` or ``{"text": ...}``.

    `load_data` makes one. It has a length, and gives a row for an index and a Data for a slice. It never changes: a
    slice, `shuffle`, `split` and `without` give new ones. `places[i]` is the line of row i in its file.

    >>> tickets = nbt.load_data("tickets.csv")
    >>> tickets[0]["messages"]
    >>> train, test = tickets.split(test_size=0.2, seed=1)
    >>> train[:500].save("small.jsonl")
    """

    def __init__(
        self,
        lines: pa.ChunkedArray,
        origin: Origin,
        extras: pa.ChunkedArray | None = None,
        source_cells: pa.ChunkedArray | None = None,
        places: pa.ChunkedArray | None = None,
    ) -> None:
        """`lines`, `extras` and `source_cells` have a JSON text for each row. In the last two, that may be null."""
        nulls = pa.chunked_array([pa.nulls(len(lines), pa.large_string())])
        self._lines = lines
        self._extras = nulls if extras is None else extras
        self._source_cells = nulls if source_cells is None else source_cells
        if places is None:
            places = _arrow_column(f"the list, row {index}" for index in range(len(lines)))
        self.places = Places(places)
        self.origin = origin
        # Caches of modules that import this one, so their types cannot be named here.
        self.token_cache: dict[str, Any] = {}  # Filled by `tokenize`, with an entry for each tokenizer.
        self.sides: Any = None  # Filled by `pairs.sides_of`.
        self._last_prompted: dict[tuple[str | None, PromptTemplate | None], Data] = {}

    @classmethod
    def joined(cls, parts: Sequence[Data], origin: Origin) -> Data:
        """The rows of these parts, one after the other."""
        lines, *others = (
            pa.chunked_array([chunk for column in columns for chunk in column.chunks], pa.large_string())
            for columns in zip(*(part._columns() for part in parts), strict=True)
        )
        return cls(lines, origin, *others)

    def _columns(self) -> tuple[pa.ChunkedArray, ...]:
        return self._lines, self._extras, self._source_cells, self.places.texts

    def __len__(self) -> int:
        return len(self._lines)

    def __iter__(self) -> Iterator[RowDict]:
        return map(json.loads, self._each_line())

    @overload
    def __getitem__(self, index: int) -> RowDict: ...
    @overload
    def __getitem__(self, index: slice) -> Data: ...
    def __getitem__(self, index: int | slice) -> RowDict | Data:
        if isinstance(index, slice):
            return self._take(np.arange(len(self))[index])
        if not hasattr(index, "__index__"):
            raise ToolkitError(
                f"Data takes a row's number or a slice, not {shortened(repr(index))}. It has rows and no columns: "
                'for instance, [row["messages"] for row in data].'
            )
        return dict(json.loads(self._lines[operator.index(index)].as_py()))

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Data) or len(self) != len(other):
            return False
        if self._lines.equals(other._lines):
            return True
        return bool(self.images) and all(map(operator.eq, self._compared_lines(), other._compared_lines()))

    def __hash__(self) -> int:
        return hash(self._row_hashes.tobytes())

    def __reduce__(self) -> tuple[type[Data], tuple[object, ...]]:
        # Leaves out the caches: hashes differ between processes.
        return Data, (self._lines, self.origin, self._extras, self._source_cells, self.places.texts)

    # What the rows hold

    @property
    def skipped(self) -> tuple[str, ...]:
        """The place and cause of each record that ``on_error="skip"`` left out."""
        return self.origin.skipped

    @property
    def size_in_bytes(self) -> int:
        """About how much text the rows and their other columns hold."""
        return int(self._lines.nbytes + self._extras.nbytes)

    @functools.cached_property
    def extras(self) -> list[dict[str, JsonValue]]:
        """For each row, the columns that are not trained on. A preference pair's other side is under "rejected"."""
        return [json.loads(line or "{}") for line in self._extras.to_pylist()]

    @functools.cached_property
    def source_cells(self) -> list[dict[str, JsonValue]]:
        """For each row, the columns of a template, and a prompt or answer that is not text, as the source has them."""
        return [json.loads(line or "{}") for line in self._source_cells.to_pylist()]

    @functools.cached_property
    def images(self) -> tuple[ImageFile, ...]:
        """The images of all rows, each once. Rows of text have none."""
        rows = (json.loads(line) for line in self._each_line() if '"images"' in line)
        return tuple({image.digest: image for row in rows for image in images_in(row.get("messages", ()))}.values())

    @functools.cached_property
    def provenance(self) -> list[Provenance | None]:
        """For each row that `synthesize` made, its teacher and its source. Any other row has None."""
        lines = self._extras.to_pylist()
        return [Provenance.among(json.loads(line)) if line and PROVENANCE in line else None for line in lines]

    @functools.cached_property
    def teachers(self) -> tuple[str, ...]:
        """The names of the models that wrote any of the rows."""
        return tuple(dict.fromkeys(source.teacher for source in self.provenance if source))

    @property
    def dropped(self) -> dict[str, int]:
        """How many rows `synthesize` left out, for each fault."""
        return dict(self.origin.dropped)

    @functools.cached_property
    def system_prompts(self) -> Counter[str | None]:
        """How many conversations have each system prompt. Those without one count under None."""
        first_messages = (row["messages"][0] for row in self if row.get("messages"))
        return Counter(message["content"] if message["role"] == "system" else None for message in first_messages)

    @property
    def system(self) -> str | None:
        """The system prompt, if every conversation has the same one."""
        return next(iter(self.system_prompts)) if len(self.system_prompts) == 1 else None

    @property
    def usual_system(self) -> str | None:
        """The system prompt of at least half of the conversations, unless another one is as common."""
        counts = self.system_prompts
        usual = [system for system, count in counts.items() if system and 2 * count >= counts.total()]
        return usual[0] if len(usual) == 1 else None

    @functools.cached_property
    def kinds(self) -> RowKinds:
        """Whether the answers have reasoning, call tools, or are labels."""
        kinds = RowKinds.of(self._without_copies())
        # Rewordings repeat an answer about a document, which does not make it a label.
        is_about_documents = kinds.labels and any(source and source.passage for source in self.provenance)
        return replace(kinds, labels=()) if is_about_documents else kinds

    def _without_copies(self) -> Iterator[RowDict]:
        """The rows without those that `mix` has repeated, which would make any short answer look like a label."""
        places = self.places.texts
        if len(places.unique()) == len(self):
            yield from self
            return
        seen = set()
        for place, row in zip(places, self, strict=True):
            identity = hash((place.as_py(), to_json(row)))
            if identity not in seen:
                seen.add(identity)
                yield row

    @functools.cached_property
    def multi_turn(self) -> bool:
        """Whether any conversation has more than one user's message."""
        for row in self:
            roles = [message["role"] for message in row.get("messages", ())]
            if roles.count("user") > 1:
                return True
        return False

    @functools.cached_property
    def digest(self) -> str:
        """A SHA-256 of the rows, by which stored files refer to them. Where their images lie plays no part."""
        return hashlib.sha256(json.dumps(list(map(without_paths, self))).encode()).hexdigest()

    @functools.cached_property
    def _prompt_digests(self) -> list[int]:
        """For each row, a number that rows with the same prompt share."""
        digests = PromptDigests(self.usual_system, template=None)
        return [digests.key(row) for row in self]

    @functools.cached_property
    def _row_hashes(self) -> np.ndarray:
        """Python's hash of each row, which holds only within this process."""
        return np.fromiter(map(hash, self._compared_lines()), np.int64, len(self))

    def _compared_lines(self) -> Iterator[str]:
        return (to_json(without_paths(json.loads(line))) if '"images"' in line else line for line in self._each_line())

    def _each_line(self) -> Iterator[str]:
        for start in range(0, len(self), BATCH_ROWS):
            yield from self._lines.slice(start, BATCH_ROWS).to_pylist()

    # Choosing rows

    def shuffle(self, *, seed: int = 0) -> Data:
        """The rows in a random order, which is the same for the same `seed`."""
        return self._take(self._permutation(seed))

    def split(
        self,
        *,
        test_size: float = 0.1,
        seed: int = 0,
        stratify: bool = False,
        by_prompt: bool = True,
        recall: bool = False,
    ) -> tuple[Data, Data]:
        """Split the rows into ``(train, test)``, each in file order. Rows with the same prompt or images stay together.

        Args:
            test_size: A fraction, or a number of rows. It is met as far as whole groups of equal prompts allow.
            seed: Fixes the draw.
            stratify: Give each label the same share of the test rows as it has of all rows.
            by_prompt: False draws single rows, so that a prompt may be on both sides.
            recall: For the rows of `synthesize`: hold out rewordings of questions that stay in training. Otherwise,
                a question's rewordings and all rows of its passage stay on one side.
        """
        test_count = self._test_count(test_size)
        prompts = self._prompt_digests if switch("by_prompt", by_prompt) else range(len(self))
        labels: Sequence[Hashable] | None = self._labels() if switch("stratify", stratify) else None
        if switch("recall", recall):
            # Each group counts as a label, since a label always keeps a row for training.
            groups = [source.group if source else None for source in self.provenance]
            labels = [group or prompt for group, prompt in zip(groups, prompts, strict=True)]
            if len(set(labels)) >= len(set(prompts)):
                raise ToolkitError(
                    f"To test recall, a question must be there in several wordings, and none in {self.origin.name} is. "
                    "Only rows that were made from documents have those. Split the rows in the usual way."
                )
        elif by_prompt and (self.teachers or self.images):
            prompts = related_rows(prompts, self.provenance, self)
        test_indices = held_out_indices(self._permutation(seed), test_count, prompts, labels)
        train_indices = np.setdiff1d(np.arange(len(self)), test_indices)
        return self._take(train_indices), self._take(test_indices)

    def without(self, indices: int | Iterable[int]) -> Data:
        """The other rows, in their order. `indices` count from 0 in this data, as those of an audit do."""
        is_kept = np.ones(len(self), bool)
        for index in indices if isinstance(indices, Iterable) else [indices]:
            if isinstance(index, list | tuple):
                raise ToolkitError(
                    f"without takes rows' indices, not groups such as {index!r:.60}. To keep one row of each group, "
                    'pass audit.to_drop("duplicates").'
                )
            if isinstance(index, bool) or not isinstance(index, numbers.Integral):
                raise refused("An index", index, "a whole number")
            if not -len(self) <= int(index) < len(self):
                raise ToolkitError(
                    f"There is no row {index} among {counted(len(self), 'row')}. Give indices of this very data, which "
                    "count from 0, and not lines of its file."
                )
            is_kept[int(index)] = False
        return self._take(np.flatnonzero(is_kept))

    def rows_at(self, indices: Iterable[int]) -> Data:
        """The rows with these indices, in that order."""
        return self._take(np.fromiter(indices, np.int64))

    def _take(self, indices: np.ndarray) -> Data:
        lines, *others = (column.take(indices) for column in self._columns())
        return Data(lines, self.origin, *others)

    def _permutation(self, seed: int) -> np.ndarray:
        if not isinstance(seed, numbers.Integral) or not 0 <= int(seed) < 2**32:
            raise ToolkitError(f"seed must be a whole number from 0 to {2**32 - 1}, not {seed!r}.")
        return np.random.RandomState(seed).permutation(len(self))  # NumPy keeps only this generator's stream fixed.

    def _test_count(self, test_size: object) -> int:
        """The number of rows that `test_size` asks for."""
        count = 0
        if isinstance(test_size, numbers.Integral) and not isinstance(test_size, bool):
            count = int(test_size)
        elif isinstance(test_size, numbers.Real) and 0 < float(test_size) < 1:
            share_of_rows = round(float(test_size) * len(self), 6)  # Or 0.07 of 100 rows would round up to 8.
            count = min(math.ceil(share_of_rows), len(self) - 1)
        if not 0 < count < len(self):
            raise ToolkitError(
                setting(f"test_size={test_size!r}")
                + f" cannot split {counted(len(self), 'row')}. Give a fraction between 0 and 1, "
                "or a whole number of rows, that leaves at least one row on each side."
            )
        return count

    def _labels(self) -> list[str]:
        """Each row's last answer, for stratifying. Raises if the answers are too varied to be labels."""
        answers = (row["messages"][-1]["content"] if row.get("messages") else "" for row in self)
        labels = [split_reasoning(answer)[1].strip() for answer in answers]
        different = len(set(labels))
        if 2 * different > len(labels) and not self.kinds.labels:
            raise ToolkitError(
                setting("stratify=True") + f" needs answers that are labels, and the {counted(len(self), 'row')} of "
                f"{self.origin.name} have {different:,} different answers. Leave stratify out."
            )
        return labels

    # Prompting the rows as a model was trained

    def prompted_with(self, system: str | None, template: PromptTemplate | None) -> Data:
        """The rows with this system prompt where they have none, and with their prompts in this template.

        Rows that were read with a template of their own keep it. The last result is cached, and so are its tokens.
        """
        if None not in self.system_prompts:
            system = None
        if not _adds_words(template) or _adds_words(self.origin.prompt_template):
            template = None
        elif template and not template.columns and (self.origin.prompt_column or not self.images):
            template = None  # Words without a column are for images that come without a question.
        if not (system or template):
            return self
        if (system, template) not in self._last_prompted:
            self._last_prompted = {(system, template): self._with_prompts(system, template)}
        return self._last_prompted[system, template]

    def _with_prompts(self, system: str | None, template: PromptTemplate | None) -> Data:
        rows = list(self)
        all_extras = [dict(extras) for extras in self.extras]
        prompt_column = self.origin.prompt_column
        for row, extras, source_cells in zip(rows, all_extras, self.source_cells, strict=True):
            messages = row.get("messages", [])
            questions = [message for message in messages if message["role"] == "user"]
            if template and questions and (template.for_text or "images" in questions[-1]):
                content = questions[-1]["content"]
                text = content.lstrip(IMAGE_MARK) if "images" in questions[-1] else content
                record = extras | {prompt_column: text}
                has_columns = len(template.columns) > 1 and not template.missing_in(record)
                filled = template.fill(record) if has_columns else template.fill_with_text(text)
                filled = template.with_marks(filled, len(content) - len(text))
                if "images" not in questions[-1] or filled.count(IMAGE_MARK) == content.count(IMAGE_MARK):
                    questions[-1]["content"] = filled
                # Rewards and metrics get the column as the file has it.
                if prompt_column is not None and prompt_column != "prompt" and prompt_column not in source_cells:
                    extras[prompt_column] = text
            if system and messages and messages[0]["role"] != "system":
                messages.insert(0, say("system", system))
        origin = replace(self.origin, prompt_template=template or self.origin.prompt_template)
        lines = _arrow_column(map(to_json, rows))
        return Data(lines, origin, _arrow_column(map(json.dumps, all_extras)), self._source_cells, self.places.texts)

    # Saving

    def save(self, path: PathLike, *, extras: bool = True, copy_images: bool = False, overwrite: bool = False) -> Path:
        """Write the rows to `path`, a .jsonl file that loads back equal, and return the path.

        Args:
            extras: False writes the rows alone, for other tools. Rejected answers and the columns for rewards are
                then not in the file.
            copy_images: Copy every image into the folder NAME_images beside the file. Otherwise only those that have
                no file of their own go there, and the others are referred to where they are.
            overwrite: Replace a file that nbtoolkit did not write, or that was changed since.
        """
        lines = map(to_json, self.records()) if switch("extras", extras) else self._each_line()
        target = user_path(path, "a .jsonl file")
        if target.suffix.lower() not in (".jsonl", ".ndjson", ".json") or target.is_dir():
            raise ToolkitError(f"Data is saved as JSON Lines, so give a file name that ends in .jsonl, not {target}.")
        if switch("copy_images", copy_images) or self.images:
            saved = functools.partial(ImageFile.record_for, file=target, copies=copy_images)
            lines = (to_json(with_images_as(json.loads(line), saved)) if '"images"' in line else line for line in lines)
        with (
            staged_output(target, overwrite=switch("overwrite", overwrite)) as scratch,
            # Extras may hold half a character, which this writes as JSON's escape for it.
            scratch.open("w", encoding="utf-8", errors="backslashreplace", newline="\n") as file,
        ):
            file.writelines(f"{line}\n" for line in lines)
        return target

    def records(self) -> Iterator[RowDict]:
        """The rows with everything else that `load_data` needs to read them back as they are."""
        origin = self.origin
        has_named_answers = origin.answer_column is not None and bool(self.system_prompts)
        has_named_prompts = origin.prompt_template or origin.prompt_column
        has_prompting = has_named_prompts or has_named_answers or origin.names_system
        for index, (row, extras, cells) in enumerate(zip(self, self._extras, self._source_cells, strict=True)):
            if extras.is_valid:
                row[EXTRAS] = json.loads(extras.as_py())
            if cells.is_valid:
                row[CELLS] = json.loads(cells.as_py())
            if index == 0 and has_prompting:
                row[PROMPTING] = origin.prompting()
            yield row

    # Display

    def __repr__(self) -> str:
        lines = [self._title(), markup.text_table(self._first_rows()), *self._footnotes(), *self.origin.warnings()]
        return printable("\n".join(lines))

    def _repr_html_(self) -> str:
        return self.to_html()

    def to_html(self, worded: Callable[[str], str] = str) -> markup.Html:
        """The first rows and the warnings. `worded` names the settings in a warning, as a front end does."""
        table = markup.table(self._first_rows(with_thumbnails=True), ["Where", "Role", "Text"])
        footnotes = [markup.muted(footnote) for footnote in self._footnotes()]
        return markup.card(self._title(), table, *footnotes, *self.origin.notices(worded))

    def _title(self) -> str:
        return f"{rows_of(len(self), self.origin.name)}: {self.origin.layout}"

    def _first_rows(self, *, with_thumbnails: bool = False) -> list[tuple[object, ...]]:
        """The table that shows the first rows. It has a line for each turn: the row's place, the role and the text."""
        lines: list[tuple[object, ...]] = []
        for number in range(min(len(self), _ROWS_SHOWN)):
            shown = turns(self[number])[:_TURNS_SHOWN] + self.rejected_turns(number)[:_TURNS_SHOWN]
            messages = self[number].get("messages", [])[:_TURNS_SHOWN]
            for turn, (role, text) in enumerate(shown):
                cell = shortened(" ".join(text.split()), width=100)
                if with_thumbnails and (images := images_in(messages[turn : turn + 1])):
                    cell = markup.tag("div", thumbnails(images), cell)
                lines.append(("" if turn else self.places[number].short, role, cell))
        return lines

    def rejected_turns(self, index: int) -> list[tuple[str, str]]:
        """What `turns` gives, for the rejected side of a preference pair. Any other row has none."""
        extras = json.loads(self._extras[index].as_py() or "{}")
        side = extras.get(column_matching(REJECTED, list(extras)))
        if not is_filled(side):
            return []
        with contextlib.suppress(KeyError, TypeError):
            shown = turns({"messages": side})
            return [("rejected" if role == "assistant" else role, text) for role, text in shown]
        return [("rejected", as_text(side))]  # A cell that was not read as messages.

    def _footnotes(self) -> list[str]:
        listings = {
            "Model-written by": ", ".join(self.teachers),
            "Dropped:": ", ".join(f"{count:,} {fault}" for fault, count in self.origin.dropped),
            "Not trained on:": self.origin.harmless,
        }
        return [f"{title} {listing}." for title, listing in listings.items() if listing]


def find_duplicates(data: Data) -> np.ndarray:
    """The indices of the rows that repeat an earlier row."""
    _, first_occurrences = np.unique(data._row_hashes, return_index=True)
    is_repeat = np.ones(len(data), bool)
    is_repeat[first_occurrences] = False
    return np.flatnonzero(is_repeat)


def count_overlap(train: Data, test: Data) -> int:
    """How many rows of `test` have a prompt that is in `train` too."""
    return int(np.isin(test._prompt_digests, train._prompt_digests).sum())


def turns(row: RowDict) -> list[tuple[str, str]]:
    """The role and text of each message of a row, with its reasoning and its tool calls, for display."""
    if "text" in row:
        return [("text", row["text"])]
    shown = []
    for message in row["messages"]:
        reasoning = f"{THINK}{message[REASONING]}{THINK_END}" if REASONING in message else ""
        calls = to_json(message["tool_calls"]) if "tool_calls" in message else ""
        shown.append((message["role"], reasoning + in_words(message) + calls))
    return shown


def scrolling(*children: object) -> markup.Html:
    """A block of HTML that scrolls once it is some twelve lines high."""
    return markup.tag("div", *children, style="max-height:280px;overflow:auto;overflow-wrap:break-word")


def printable(text: str) -> str:
    """Text with its control characters written as escapes, so that a terminal does not act on them."""
    return text.translate(_ESCAPES)


def _adds_words(template: PromptTemplate | None) -> bool:
    return template is not None and not template.is_one_column


def _arrow_column(lines: Iterable[str]) -> pa.ChunkedArray:
    return pa.chunked_array([list(lines)], pa.large_string())
