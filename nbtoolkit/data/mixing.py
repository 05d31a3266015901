"""`mix`: joining data sets, each with its share of the rows."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import TypeVar

import numpy as np

from nbtoolkit.common.errors import ToolkitError, not_negative, refused
from nbtoolkit.data.loading import load_for_any
from nbtoolkit.data.prompt_template import PromptTemplate
from nbtoolkit.data.records import counted, rows_of
from nbtoolkit.data.rows import Data, Origin

_MOST_ADDED_ROWS = 5_000_000

_Value = TypeVar("_Value")


def mix(datasets: Sequence[object], weights: Iterable[float] | None = None) -> Data:
    """Join data sets into one Data. Each row keeps its other columns, and its line in its own file.

    Args:
        datasets: A list of Data, or of what `load_data` takes.
        weights: For each set, its share of the result's rows, such as ``[3, 1]``. No row is left out to meet the
            shares: a set that is too small for its share is repeated, and only a weight of 0 leaves a set out. The
            sets are then interleaved. Without weights, they follow one another, and each row is there once.

    >>> mixed = nbt.mix([data, "tickets.csv"], weights=[3, 1])
    """
    if not isinstance(datasets, list | tuple) or not datasets or any(map(_is_row, datasets)):
        raise refused("datasets", datasets, "a list of one or more data sets, as in mix([tickets, chats])")
    shares = None if weights is None else _checked_weights(weights, len(datasets))
    sets = [load_for_any(source) for source in datasets]
    if shares is None:
        return Data.joined(sets, _origin_of(sets))

    weighted = [(data, share) for data, share in zip(sets, shares, strict=True) if share]
    sizes = _sizes(weighted)
    sets = [data for data, _ in weighted]
    origin = _origin_of(sets)
    notes = [
        f"To reach their weight, the {rows_of(len(data), data.origin.name)} are repeated to {size:,}."
        for data, size in zip(sets, sizes, strict=True)
        if size > len(data)
    ]
    joined = Data.joined(list(map(_repeated, sets, sizes)), replace(origin, notes=(*origin.notes, *notes)))
    # Each set is spread evenly over the whole, so that a slice has the same shares.
    positions = np.concatenate([(np.arange(size) + 0.5) / size for size in sizes])
    return joined.rows_at(np.argsort(positions, kind="stable"))


def _is_row(item: object) -> bool:
    """Whether an item is a single record. A dict of columns, or of splits, is a data set."""
    return isinstance(item, Mapping) and ("messages" in item or any(isinstance(cell, str) for cell in item.values()))


def _checked_weights(weights: object, count: int) -> list[float]:
    is_list = isinstance(weights, Iterable) and not isinstance(weights, str | Mapping)
    given = list(weights) if is_list and isinstance(weights, Iterable) else []
    if len(given) != count:
        raise refused("weights", weights, f"a list of {counted(count, 'number')}, one for each data set")
    shares = [not_negative(f"weights[{index}]", weight) for index, weight in enumerate(given)]
    if not any(shares):
        raise refused("weights", weights, "above 0 for at least one data set")
    return [share / max(shares) for share in shares]


def _sizes(weighted: list[tuple[Data, float]]) -> list[int]:
    """The fewest rows for each set that meet the shares and leave no row out."""
    for data, _ in weighted:
        if not len(data):
            raise ToolkitError(f"No row of {data.origin.name} is left to fill its share. Leave that data set out.")
    rows_per_share = max(len(data) / share for data, share in weighted)
    sizes = [rows_per_share * share for _, share in weighted]
    if sum(sizes) - sum(len(data) for data, _ in weighted) > _MOST_ADDED_ROWS:
        raise ToolkitError(
            f"These weights would repeat rows until there are {sum(sizes):,.0f}. Give weights that are nearer to the "
            "sets' sizes, or take a part of the largest set, as in data.shuffle()[:1000]."
        )
    return list(map(round, sizes))


def _repeated(data: Data, size: int) -> Data:
    """`size` rows: all rows as often as they fit, and then a random part of them."""
    rounds, rest = divmod(size, len(data))
    return Data.joined([data] * rounds + [data.shuffle()[:rest]], data.origin)


def _origin_of(sets: list[Data]) -> Origin:
    """The origin of the whole. It says how prompts were made only if that holds for every set."""
    origins = [data.origin for data in sets]
    return Origin(
        name=" + ".join(dict.fromkeys(origin.name for origin in origins)),
        layout="; ".join(dict.fromkeys(origin.layout for origin in origins)),
        columns=_distinct(origin.columns for origin in origins),
        notes=_distinct(origin.notes for origin in origins),
        skipped=_distinct(origin.skipped for origin in origins),
        unused=_distinct(origin.unused for origin in origins),
        harmless="; ".join(dict.fromkeys(origin.harmless for origin in origins if origin.harmless)),
        prompt_column=_shared(origin.prompt_column for origin in origins),
        answer_column=_shared(origin.answer_column for origin in origins),
        prompt_template=PromptTemplate.shared_by(origin.prompt_template for origin in origins),
        names_system=any(origin.names_system for origin in origins),
    )


def _distinct(lists: Iterable[Iterable[str]]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(itertools.chain.from_iterable(lists)))


def _shared(values: Iterable[_Value]) -> _Value | None:
    different = set(values)
    return different.pop() if len(different) == 1 else None
