from types import SimpleNamespace

import pytest

from nbtoolkit import Recipe, ToolkitError
from nbtoolkit.data import load_data, load_tokenizer
from nbtoolkit.widgets.data_preview import DataPreview
from tests.data.forms import write
from tests.tiny import chat, colour_rows


def test_the_preview_pages_through_rows_with_the_answers_highlighted(tiny_model):
    data = load_data([chat("<script>", "<b>語</b>"), chat("grass", "green")])
    preview = DataPreview(data, tiny_model(), test=data[:1])
    before, _, marked = preview.row.value.partition("<mark")
    assert "&lt;script&gt;" in before and ">&lt;b&gt;語&lt;/b&gt;&lt;|im_end|&gt;</mark>" in marked
    assert preview.previous.disabled and "also in the training data" in repr(preview)
    preview.next.click()
    assert ">green&lt;" in preview.row.value and preview.next.disabled and preview.number.value == 2
    preview.number.value = 1
    assert preview.index == 0 and "data[0]" in preview.row.value
    assert any(child.value.startswith('<img alt="Histogram') for child in preview.children[1:])


def test_the_preview_takes_its_cut_off_from_a_recipe_or_a_model(tiny_model):
    recipe = Recipe(tiny_model(), max_length=16)
    model = SimpleNamespace(plan=recipe, tokenizer=load_tokenizer(tiny_model()))
    for source in (recipe, model):
        assert DataPreview(colour_rows(), source).findings.to_dict()["max_length"] == 16
    assert DataPreview(colour_rows(6), recipe, max_length=40).findings.warnings() == []
    with pytest.raises(ToolkitError, match="no data to preview"):
        DataPreview(None, recipe)


def test_the_preview_names_lines_has_the_cheap_checks_and_does_not_repeat_the_warnings_of_reading(tiny_model):
    lines = ["sky,blue", "Sky!,blue", "grass,green", "grass,blue", "too few cells", *["a,b,c"] * 14]
    write("d.csv", "\n".join(["prompt,response", *lines]))
    data = load_data("d.csv", on_error="skip")
    preview = DataPreview(data, tiny_model(), test=[chat("the sky", "blue"), chat("GRASS", "green")])
    text, card = repr(preview), preview.children[-2].value
    assert "missing answer is not trained on: 1 row of 5 (line 6)" in text
    assert (
        "a small edit, and kept: 1 row of 5 (line 3)" in text and "different answers: 2 rows of 5 (lines 4, 5)" in text
    )
    assert preview.findings.test_rows_in_train == 1 and "d.csv, line 2" in preview.row.value
    assert "cells under a header" not in text and "14 broken records skipped" in text
    assert "Over Max length" in card and "max_length" not in card
    for page in (card, data._repr_html_()):
        assert all(f"d.csv, line {line}:" in page for line in range(7, 21))


def test_pairs_are_shown_with_their_rejected_side(tiny_model):
    data = load_data([{"prompt": "sky", "chosen": "blue", "rejected": "pink"}])
    assert repr(data).startswith("1 row from a Python list") and "rejected   pink" in repr(data)
    assert "pink" in DataPreview(data, tiny_model()).row.value.partition("rejected")[2]
