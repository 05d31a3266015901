"""Images as prompts: each way to give one becomes the message that training had."""

import json
import shutil
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pandas as pd
import pytest
from PIL import Image
from transformers import Idefics3Config, LlamaConfig

import nbtoolkit as nbt
from nbtoolkit import events
from nbtoolkit.adapters.model_card import model_card
from nbtoolkit.adapters.trained_adapter import TrainedAdapter
from nbtoolkit.cli import main
from nbtoolkit.common.errors import AlreadyExists, ToolkitError
from nbtoolkit.data import load_data
from nbtoolkit.data.images import without_paths
from nbtoolkit.data.loading import load_for
from nbtoolkit.data.prompt_files import PromptFile
from nbtoolkit.data.prompt_template import PromptTemplate
from nbtoolkit.data.trained_columns import SourceForModel, rows_for_model
from nbtoolkit.model import answer_tables, labelling
from nbtoolkit.model.prompt_forms import NO_PROMPT, list_prompts, messages_and_tools
from nbtoolkit.pretrained.processors import Processors
from tests import pictures
from tests.pipeline import trained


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


def at_every_door(model, record, progress=events.ignore):
    """What the model is asked by `generate`, `label` and `evaluate` for a record, its DataFrame and its file."""
    frame = pd.DataFrame([record])
    frame.to_csv("in.csv", index=False)
    source = SourceForModel(lambda **options: load_for("in.csv", **options))
    yield asked(list_prompts(model, record, progress)[0])
    yield asked(list_prompts(model, frame, progress)[0])
    yield asked(row.prompt for row in labelling._rows_of_table(model, frame, None, progress))
    yield asked(row.prompt for row in labelling.rows_of_file(model, PromptFile("in.csv", {}), progress))
    yield asked(model.trained.prompted(rows_for_model(source, model.trained.prompt_template, True, progress)))


@pytest.mark.parametrize("image", [None, "photo_2"])
def test_images_come_from_the_columns_of_training_in_their_order(image):
    Image.new("RGB", (4, 4), "blue").save("b.png")
    record = {"photo_1": "a.png", "photo_2": "b.png", "question": "Q", "answer": "A"}
    data = load_data([record], image=image)
    backwards = dict(reversed(record.items()))
    notes = []
    assert list(at_every_door(prompted_as(data), backwards, notes.append)) == [asked(data)] * 5
    assert not any("trained on images" in note.message for note in notes)
    rows_for_model(load_data([backwards]), data.origin.prompt_template, True, notes.append)
    assert "these rows have them from 'photo_2'" in notes[-1].message


def test_missing_images_are_pointed_out():
    record = {"question": "Q", "answer": "A"}
    model = prompted_as(load_data([record | {"photo_1": "a.png", "photo_2": "a.png"}]))
    notes = []
    list(at_every_door(model, record, notes.append))
    list_prompts(model, "gone.png", notes.append)
    assert sum("asked without any" in note.message for note in notes) == 6
    by_name, by_path = asked(list_prompts(model, ["a.png", Path("a.png")], events.ignore)[0])
    assert by_name == by_path
    with pytest.raises(ToolkitError, match="Add 'photo_1'"):
        list_prompts(model, record | {"photo_2": "a.png"}, events.ignore)


@pytest.mark.parametrize("sees", [True, False])
def test_a_model_that_was_tuned_on_text_takes_images_if_it_sees(sees):
    record = {"question": "Q", "answer": "A"}
    model = prompted_as(load_data([record], prompt="Say: {question}"))
    (Idefics3Config() if sees else LlamaConfig()).save_pretrained("base")
    model.processors = Processors(str(Path("base").resolve()))
    expected = load_data([record | {"image": "a.png"} if sees else record], prompt="Say: {question}")
    for given in (record | {"image": Image.open("a.png")}, pd.DataFrame([record | {"photo": "a.png"}])):
        assert asked(list_prompts(model, given, events.ignore)[0]) == asked(expected)


@pytest.mark.parametrize(("prompt", "cells"), [("Read this.", {}), ("Look: {question}", {"question": "Q"})])
def test_a_mix_with_text_keeps_the_prompt_for_images_alone(prompt, cells):
    records = [{"page": "a.png", "answer": "A"} | cells, {"question": "R", "answer": "B"}]
    sets = [load_data(records[:1], image="page", prompt=prompt), load_data(records[1:])]
    model = prompted_as(nbt.mix(sets))
    template = model.trained.prompt_template
    assert PromptTemplate.from_json(template.to_json()) == template
    for record, data in zip(records, sets, strict=True):
        assert list(at_every_door(model, record)) == [asked(data)] * 5
    assert asked(list_prompts(model, "R", events.ignore)[0]) == asked(sets[1])


def test_the_stored_template_of_a_mix_stays_with_the_images_and_the_card_says_so():
    stored = json.loads(Path(__file__).with_name("mixed_prompt_format_3.json").read_bytes())
    adapter = TrainedAdapter(prompt_template=PromptTemplate.from_json(stored))
    assert adapter.prompt_template.to_json() == stored
    assert adapter.user_message("") == "" and adapter.prompt_template.fill_with_text("") == "Read this."
    unmixed = TrainedAdapter(prompt_template=replace(adapter.prompt_template, only_with_images=False))
    options = {"library": "peft", "tags": [], "base": "a/b", "facts": {}, "loader": None, "supplies_system": False}
    assert "each user's message with an image in the" in model_card("A", trained=adapter, **options)
    assert "each user's message in the" in model_card("A", trained=unmixed, **options)


@pytest.fixture(scope="module")
def trained_on_pictures(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pictures")
    for number, colour in enumerate(["red", "blue"] * 4):
        pictures.picture(folder / "set" / colour / f"{number}.png", colour)
    data = load_data(folder / "set", prompt="What colour?")
    base = pictures.build_model(folder / "base")
    return trained(base, data=data, max_steps=60, learning_rate=1e-2, output_dir=folder / "runs")


def test_a_run_answers_pictures_at_every_door(trained_on_pictures, capsys):
    model, run = trained_on_pictures
    paths = [pictures.picture(f"new/{colour}/{colour}.png", colour) for colour in ("blue", "red")]
    assert nbt.generate(model, [Path(paths[0]), Image.open(paths[1])], max_new_tokens=8) == ["blue", "red"]
    assert nbt.classify(model, {"image": paths[0]}) == "blue"
    assert list(nbt.label(model, pd.DataFrame({"file": paths}))["answer"]) == ["blue", "red"]
    table = pd.read_csv(nbt.label(model, "new", "out.csv"))
    assert list(table["answer"]) == ["blue", "red"] and table["prompt"][0] == "[blue.png] What colour?"
    assert nbt.evaluate(model, "new", forgetting=False).exact_match == 1
    capsys.readouterr()
    assert not main(["generate", str(run.directory), "--image", paths[0], "--max-new-tokens", "8"])
    assert capsys.readouterr().out.strip() == "blue"


def test_labelling_continues_in_a_moved_folder_but_not_with_a_replaced_picture(trained_on_pictures, monkeypatch):
    model, _ = trained_on_pictures
    for number in range(3):
        pictures.picture(f"new/{number}.png", "red")
    Path("new/in.csv").write_text("image\n0.png\n1.png\n2.png\n")
    for module in (labelling, answer_tables):
        monkeypatch.setattr(module, "CHUNK_ROWS", 2)

    def stop(event):
        if Path("out.csv").exists():
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        nbt.label(model, "new/in.csv", "out.csv", progress=stop)
    shutil.copytree("new", "moved")
    pictures.picture("new/0.png", "blue")
    with pytest.raises(AlreadyExists, match="begun with another input"):
        nbt.label(model, "new/in.csv", "out.csv")
    assert list(pd.read_csv(nbt.label(model, "moved/in.csv", "out.csv"))["answer"]) == ["red"] * 3


def test_what_is_meant_as_an_image_is_never_asked_as_words():
    data = load_data([{"scan": "a.png", "total": "5"}], image="scan", prompt="Read this.")
    model = prompted_as(data)
    shutil.copy("a.png", "IMG_0001")
    for given in ("IMG_0001", [{"type": "image", "image": "a.png"}, {"type": "text", "text": "Read this."}]):
        prompts, is_single = list_prompts(model, given, events.ignore)
        assert is_single and asked(prompts) == asked(data)
    Path("scans").mkdir()
    with pytest.raises(ToolkitError, match="is a folder"):
        list_prompts(model, "scans", events.ignore)
    Path("in.csv").write_text("photo,total\ngone.png,5\n")
    with pytest.raises(ToolkitError, match=r"line 2: the image 'gone\.png'"):
        SourceForModel(lambda **options: load_for("in.csv", **options)).test_rows(data.origin.prompt_template, True)
