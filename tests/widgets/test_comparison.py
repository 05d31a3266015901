import dataclasses
import re

import pytest

from nbtoolkit import ToolkitError
from nbtoolkit.evaluation.scores import Breakdown, Evaluation, Scores
from nbtoolkit.widgets.comparison import Comparison
from nbtoolkit.widgets.label_views import label_views


def evaluation(count):
    """Before, only row 0 is right. After, all but rows 0 and 7 are."""
    rows = range(count)

    def scores(loss, exact, own, rights):
        named = {"exact_match": exact, "metric": own, "loss": loss}
        return Scores(
            loss, exact, own, tuple("yes" if right else "<no>" for right in rights), scores=named, are_right=rights
        )

    before, after = (
        scores(2.0, 0.1, 0.25, [not n for n in rows]),
        scores(0.5, 0.8, 0.75, [n not in (0, 7) for n in rows]),
    )
    questions = {"prompts": tuple(f"<q{n}>" for n in rows), "expected": ("yes",) * count}
    counted = dict.fromkeys(after.scores, count)
    judged = {"outcome": "better", "verdict": "It is better.", "deciding_score": "exact_match", "deciding_value": 0.8}
    questions |= judged | {"before": before, "compared_with": "the base model"}
    return Evaluation(**vars(after), base=before, **questions, model="<m>", run_directory=None, counted_rows=counted)


def shown(view):
    return [n for n in range(12) if f"&lt;q{n}&gt;" in view._table.value]


def test_pages_and_filters():
    view = Comparison(evaluation(12))
    assert (shown(view), view._previous.disabled) == ([0, 1, 2, 3, 4], True)
    for _ in range(3):
        view._next.click()
    assert (shown(view), view._position.value, view._next.disabled) == ([10, 11], "11 to 12 of 12", True)
    view._previous.click()
    assert shown(view) == [5, 6, 7, 8, 9]
    for name, rows in (("Wrong answers", [0, 7]), ("Broken by training", [0]), ("Fixed by training", [1, 2, 3, 4, 5])):
        view._filter.value = name
        assert shown(view) == rows


def test_scores_are_shown_and_text_stays_text():
    view = Comparison(evaluation(1))
    assert all(figure in view.children[0].value for figure in ("2.000", "0.500", "1.65", "80.0%", "0.750", "&lt;m&gt;"))
    assert "<no>" not in view._table.value
    assert "Perplexity" in repr(view)
    view._filter.value = "Fixed by training"
    assert "There are none" in view._table.value


def test_raw_text_and_bad_input():
    assert "no answers" in Comparison(evaluation(0)).children[1].value
    with pytest.raises(ToolkitError, match="evaluate"):
        Comparison(evaluation(1).base)


def test_the_matrix_of_many_labels_has_the_most_confused_ones_and_all_their_rows():
    labels = [f"<{n}>" for n in range(77)]
    figures = {label: {"rows": 40} for label in labels}
    confusions = (("<70>", "<3>", 9), ("<70>", "nonsense", 4), ("<3>", "<70>", 2))
    page = label_views(dataclasses.replace(evaluation(1), by_label=Breakdown("Label", figures), confusions=confusions))
    rows = [re.findall(r">([^<>]*)</td>", row) for row in page.split("<tr")[2:]]
    assert [rows[0][:2], rows[0][-1], rows[1][:2], len(rows)] == [["27", "9"], "4", ["2", "38"], 12]
    assert "12 most confused of 77" in page and "&lt;70&gt;" in page and "<70>" not in page
