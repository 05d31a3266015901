"""Images as prompts: each way to give one becomes the message that training had."""

from pathlib import Path
from types import SimpleNamespace

import pandas as pd
import pytest
from PIL import Image

from nbtoolkit import events
from nbtoolkit.adapters.trained_adapter import TrainedAdapter
from nbtoolkit.common.errors import ToolkitError
from nbtoolkit.data import load_data
from nbtoolkit.data.images import without_paths
from nbtoolkit.data.loading import load_for
from nbtoolkit.data.prompt_files import PromptFile
from nbtoolkit.data.trained_columns import SourceForModel
from nbtoolkit.model import labelling
from nbtoolkit.model.prompt_forms import NO_PROMPT, list_prompts, messages_and_tools


@pytest.fixture(autouse=True)
def picture():
    Image.new("RGB", (4, 4), "red").save("a.png")


def prompted_as(data):
    """All that prompting takes of a model that was trained on these rows."""
    return SimpleNamespace(trained=TrainedAdapter(prompt_template=data.origin.prompt_template))


def asked(prompts):
    return [
        None if prompt is NO_PROMPT else without_paths({"messages": messages_and_tools(prompt, None)[0]})
        for prompt in prompts
    ]


@pytest.mark.parametrize("prompt", ["", "Read this.", "Read {scan} now."])
def test_an_image_alone_is_asked_about_as_in_training(prompt):
    data = load_data([{"scan": "a.png", "total": "5"}], image="scan", prompt=prompt)
    model = prompted_as(data)
    (expected,) = asked(data)
    forms = [
        Path("a.png"),
        "a.png",
        Image.open("a.png"),
        {"scan": "a.png", "id": 1},
        {"image": "a.png"},
        {"x": "a.png"},
    ]
    for given in forms:
        prompts, is_single = list_prompts(model, given, events.ignore)
        assert is_single and asked(prompts) == [expected], given
    assert asked(row.prompt for row in labelling.rows_of(model, [], events.ignore, ["a.png"])) == [expected]

    frame = pd.DataFrame({"scan": ["a.png", None], "text": ["a note", "another"]})
    frame.to_csv("in.csv", index=False)
    frame[["scan"]].to_csv("only.csv", index=False)
    tables = [frame, frame["scan"], frame.assign(scan=[Image.open("a.png"), None])]
    all_rows = [labelling._rows_of_table(model, table, None, events.ignore) for table in tables]
    all_rows += [labelling.rows_of_file(model, PromptFile(path, {}), events.ignore) for path in ("in.csv", "only.csv")]
    for rows in all_rows:
        assert asked(row.prompt for row in rows) == [expected, None]
    with pytest.raises(ToolkitError, match=r"trained on images\. Add 'scan'"):
        list_prompts(model, {"id": 1}, events.ignore)


@pytest.mark.parametrize("column", ["page", "other"])
def test_a_question_keeps_its_image_under_any_name(column):
    trained = load_data([{"page": "a.png", "question": "Q", "answer": "A"}], image="page", prompt="Say: {question}")
    model = prompted_as(trained)
    record = {column: "a.png", "question": "Q", "answer": "A"}
    pd.DataFrame([record]).to_csv("in.csv", index=False)
    source = SourceForModel(lambda **options: load_for("in.csv", **options))
    for prompts in (
        list_prompts(model, [record], events.ignore)[0],
        list_prompts(model, pd.DataFrame([record]), events.ignore)[0],
        [row.prompt for row in labelling.rows_of_file(model, PromptFile("in.csv", {}), events.ignore)],
        [row.prompt for row in labelling.rows_of(model, ["Q"], events.ignore, ["a.png"])],
        model.trained.prompted(source.test_rows(trained.origin.prompt_template, needs_answers=True)),
    ):
        assert asked(prompts) == asked(trained)


def test_a_model_without_a_template_takes_images_beside_messages_or_a_question():
    record = {"messages": [{"role": "user", "content": "<image>Q"}], "images": ["a.png"]}
    data = load_data([record])
    given = [record, {"image": "a.png", "question": "Q"}, {"image": Path("a.png"), "text": "Q"}]
    assert asked(list_prompts(prompted_as(data), given, events.ignore)[0]) == asked(data) * 3
    with pytest.raises(ToolkitError, match=r"Cannot use this prompt: the image 'b\.png' is not at"):
        list_prompts(prompted_as(data), Path("b.png"), events.ignore)
