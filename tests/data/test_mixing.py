"""Joining data sets, and dropping rows."""

from collections import Counter

import numpy as np
import pytest

import nbtoolkit as nbt
from nbtoolkit.data import load_data


def rows(name, count, **options):
    return load_data([{"prompt": f"{name} {n}", "response": name, "id": n} for n in range(count)], **options)


def answers(data):
    return Counter(row["messages"][-1]["content"] for row in data)


def test_without_weights_the_sets_follow_one_another_with_their_columns():
    first, second = rows("a", 3, prompt="Say: {prompt}"), rows("b", 2)
    mixed = nbt.mix([first, second])
    assert list(mixed) == [*first, *second] and mixed.extras == first.extras + second.extras
    assert load_data(mixed.save("mixed.jsonl")) == mixed
    assert mixed.origin.prompt_template is None
    assert nbt.mix([first, first]).origin.prompt_template == first.origin.prompt_template


def test_weights_are_met_by_repeating_and_no_row_is_lost():
    sets = [rows("a", 30), rows("b", 4), rows("c", 9)]
    mixed = nbt.mix(sets, np.array([0.75, 0.25, 0]))
    assert answers(mixed) == {"a": 30, "b": 10} and answers(mixed[:8]) == {"a": 6, "b": 2}
    uses = Counter(row["messages"][0]["content"] for row in mixed)
    assert len(uses) == 34 and sorted(uses[f"b {n}"] for n in range(4)) == [2, 2, 3, 3]
    assert mixed == nbt.mix(sets, [3, 1, 0]) and "are repeated to 10" in repr(mixed)


@pytest.mark.parametrize("stratify", [False, True])
def test_the_copies_of_a_repeated_row_stay_on_one_side_of_a_split(stratify):
    train, test = nbt.mix([rows("a", 40, system="S"), rows("b", 10)], [1, 1]).split(test_size=0.3, stratify=stratify)
    assert answers(test)["b"] and not [row for row in test if row in list(train)]


@pytest.mark.parametrize("weights", [[1], [1, -1], [0, 0], [1, float("nan")], "12", 2, [1, "2"], [1, 1e-300]])
def test_bad_weights_are_refused(weights):
    with pytest.raises(nbt.ToolkitError, match="weights"):
        nbt.mix([rows("a", 2), rows("b", 2)], weights)


def test_what_is_no_list_of_data_sets_is_refused():
    for datasets in (rows("a", 2), "a.csv", [], list(rows("a", 2))):
        with pytest.raises(nbt.ToolkitError, match="a list of one or more data sets"):
            nbt.mix(datasets)


def test_without_drops_rows_by_index_and_changes_nothing():
    data = rows("a", 5)
    assert [extras["id"] for extras in data.without(np.array([3, 0, 3])).extras] == [1, 2, 4]
    assert data.without([]) == data and data.without({-1}) == data[:4] and len(data) == 5
    for indices, message in [([5], "no row 5"), ([[0, 1]], "not groups"), ([True], "whole number"), ("1", "whole")]:
        with pytest.raises(nbt.ToolkitError, match=message):
            data.without(indices)


def test_repeated_rows_do_not_change_what_counts_as_labels():
    def names(first_name, count):
        return [{"prompt": f"Who wrote letter {n}?", "response": f"{first_name} {n}"} for n in range(count)]

    assert not nbt.mix([names("Anna", 40), names("Bob", 10)], [1, 1]).kinds.labels
    tickets = [{"prompt": f"Ticket {n}", "response": ["cards", "loans"][n % 2]} for n in range(100)]
    chats = [
        {"prompt": f"Chat {n}", "response": f"This is answer {n}, and it has more than eight words."} for n in range(5)
    ]
    assert nbt.mix([tickets, chats], [3, 1]).kinds.labels == ("cards", "loans")
