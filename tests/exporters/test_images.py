"""Exports of a model that was trained on images, in stock transformers and peft, and in llama-server."""

import contextlib
import json
import re
import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from PIL import Image
from transformers import AutoProcessor, ProcessorMixin

import nbtoolkit as nbt
from nbtoolkit.data.images import IMAGE_MARK, ImageFile
from nbtoolkit.events import ignore
from nbtoolkit.exporters import folders, predictions, serving
from nbtoolkit.exporters.gguf import llama_cpp
from nbtoolkit.exporters.gguf.file import GgufFile
from nbtoolkit.exporters.pictures import image_part
from nbtoolkit.exporters.source import ExportSource, open_export_source
from nbtoolkit.pretrained.processors import Processors
from tests import pictures, pipeline
from tests.exporters.common import needs_llama_cpp, warnings_in
from tests.exporters.test_upload import downloaded, repos  # noqa: F401
from tests.pictures import COLOURS
from tests.pipeline import Events

pytest.importorskip("gguf")
pytest.importorskip("openai")

SIZE = 64
_COLON = "{{ ':' if m.content is not string and m.content[0].type == 'image' else ': ' }}"
_NO_SYSTEM = "{{ raise_exception('No system role') if m.role == 'system' else '' }}"


def rows(folder, size=(32, 32)):
    table = [
        {"photo": pictures.picture(Path(folder, f"{name}.png").absolute(), name, size), "answer": name}
        for name in COLOURS
    ]
    return nbt.load_data(table, image="photo", prompt="Colour?", response="answer", system="Be brief.", progress=None)


def trained(folder, **fields):
    return pipeline.trained(
        folder, data=rows("."), **{"max_steps": 3, "image_size": SIZE, "learning_rate": 1e-2} | fields
    )


def questions():
    """Pictures that are smaller and larger than SIZE, the second time two in one message."""
    small, large = pictures.picture("small.png", "green", (20, 14)), pictures.picture("large.png", "blue", (150, 70))
    return [[pictures.asking(small, "Colour?")], [pictures.asking("This: ", large, " and ", small)]]


def next_token(model, messages):
    """The trained Model's log-probabilities."""
    ids, inputs = model.chat_format.prompt_with_inputs(model.trained.with_system(messages), None)
    with open_export_source(model, ignore, {}) as source:
        return predictions.log_probs_of_trained(source, [predictions.CheckPrompt(messages, None, ids, inputs)], Path())[
            0
        ][-1]


def stock_next_token(module, processor, messages):
    options = {"add_generation_prompt": True, "tokenize": True, "return_dict": True, "return_tensors": "pt"}
    with torch.no_grad():  # SmolVLM's own method wants its processor for video.
        return (
            module(**ProcessorMixin.apply_chat_template(processor, messages, **options)).logits[0, -1].log_softmax(-1)
        )


def stock(folder, base=None):
    from peft import PeftModel
    from transformers import AutoModelForImageTextToText

    module = AutoModelForImageTextToText.from_pretrained(base or folder)
    return PeftModel.from_pretrained(module, folder) if base else module


def processor_in(folder, base):
    """AutoProcessor needs torchvision for some families, and the stand-in a config.json."""
    if not Path(folder, "config.json").exists():
        folder = shutil.copytree(folder, f"{folder}-with-config")
        shutil.copy(Path(base, "config.json"), folder)
    return Processors(str(Path(folder).absolute())).at(None)


@pytest.mark.parametrize("family", pictures.NAMES)
def test_stock_code_answers_as_the_model_whose_tower_was_trained(seeing_model, family):
    base = seeing_model(family)
    model, run = trained(base, train_vision=True)
    events = Events()
    nbt.export(run, "merged", progress=events)
    nbt.export(model, "adapter", format="adapter", progress=events)
    assert not warnings_in(events)
    for folder, module in (("merged", stock("merged")), ("adapter", stock("adapter", base))):
        processor = processor_in(folder, base)
        for messages in questions():
            found = stock_next_token(module, processor, messages)
            torch.testing.assert_close(found, next_token(model, messages), atol=2e-4, rtol=0)


def notes_in(events):
    return " ".join(getattr(event, "message", "") for event in events)


def code_in(card):
    return re.findall(r"```python\n(.*?)```", Path(card).read_text(encoding="utf-8"), re.DOTALL)


@pytest.fixture(scope="module")
def reader(seeing_model, tmp_path_factory):
    """A Model that names colours, trained in nf4 with its tower, and its Run. Its template has no system role."""
    folder = tmp_path_factory.mktemp("reader")
    base = shutil.copytree(seeing_model(), folder / "base")
    (base / "chat_template.json").write_text(json.dumps({"chat_template": "stale"}))
    # As in SmolVLM's own template, the text before a message depends on whether an image comes first.
    template = pictures.template("<image>").replace("{{ m.role }}", "{{ m.role }}" + _COLON + _NO_SYSTEM)
    (base / "chat_template.jinja").write_text(template)
    data = rows(folder)
    fields = {"image_size": SIZE, "train_vision": True, "quantization": "nf4", "output_dir": str(folder / "runs")}
    return pipeline.trained(str(base), data=data, max_steps=40, learning_rate=1e-2, batch_size=3, **fields)


def test_an_upload_answers_as_the_model_and_keeps_the_size_of_training(reader, repos):  # noqa: F811
    model, run = reader
    nbt.push_to_hub(run, "merged", format="merged", progress=None)
    folder = downloaded(repos["me/merged"]["files"])
    for file in Path(folder).iterdir():
        assert str(run.directory.parent.parent).encode() not in file.read_bytes()
    module, processor = stock(folder), AutoProcessor.from_pretrained(folder)
    reloaded = pipeline.loaded(folder)
    for messages in questions():
        wanted = next_token(model, messages)
        torch.testing.assert_close(stock_next_token(module, processor, messages), wanted, atol=2e-3, rtol=0)
        as_trained = model.chat_format.encode_prompt(model.trained.with_system(messages))
        assert reloaded.chat_format.encode_prompt(messages) == as_trained

    Image.open(pictures.picture("picture.png", "blue", (40, 40))).save("picture.jpg")
    names = {"transformers": transformers, "folder": folder, "model": module}
    exec(code_in(f"{folder}/README.md")[0], names)
    assert names["answer"] == "blue"


def test_an_adapter_needs_no_base_and_is_merged_from_its_folder(reader):
    model, run = reader
    base = Path(model.plan.model)
    away = base.rename(base.with_name("away"))
    try:
        nbt.export(run, "adapter", format="adapter", check=False, progress=None)
    finally:
        away.rename(base)
    assert AutoProcessor.from_pretrained("adapter").image_processor.size["longest_edge"] == SIZE
    events = Events()
    nbt.export("adapter", "merged", check_data=rows("held_out", (90, 50)), progress=events)
    assert not warnings_in(events)
    assert "3 of 3 rows" in notes_in(events)


@pytest.mark.parametrize("lost", ["size", "tower"])
def test_the_check_notices_what_only_a_picture_shows(reader, monkeypatch, lost):
    if lost == "size":
        monkeypatch.setattr(folders, "_save_processor", lambda *arguments: None)
    else:
        whole = ExportSource.lora.func
        in_text = property(lambda source: {name: ab for name, ab in whole(source).items() if "text_model" in name})
        monkeypatch.setattr(ExportSource, "lora", in_text)
    events = Events()
    with contextlib.suppress(nbt.ToolkitError):
        nbt.export(reader[0], "merged", progress=events)
    assert "differs" in warnings_in(events) or not Path("merged").exists()


@needs_llama_cpp
def test_llama_server_sees_the_tiles_of_training(reader):
    model, run = reader
    events = Events()
    gguf = nbt.export(run, "out/a.gguf", precision="f32", check_data=rows("held_out", (90, 50)), progress=events)
    assert not warnings_in(events)
    assert "5 of 5 conversations" in notes_in(events)
    assert "3 of 3 rows" in notes_in(events)
    command = shlex.split(serving.commands_of(gguf))
    with llama_cpp.serving(gguf, 512, gguf.parent / command[command.index("--mmproj") + 1]) as server:
        Image.open(pictures.picture("picture.png")).save("picture.jpg")
        code = code_in(serving.card_of(gguf))[0].replace(":8080", f":{server.port}").replace('"none"', repr(server.key))
        exec(code, names := {})
        assert [names["ask"](pictures.picture("new.png", colour, (33, 70))) for colour in COLOURS] == list(COLOURS)

        # These have whole tiles already, so that only the overview is scaled otherwise than in transformers.
        for size in (64, 64), (64, 32), (32, 64):
            Image.new("RGB", size, (120, 120, 40)).save("plain.png")
            content = [
                {"type": "text", "text": "Is "},
                image_part("plain.png", SIZE, 32),
                {"type": "text", "text": "?"},
            ]
            request = {"messages": [{"role": "user", "content": content}], "max_tokens": 1, "temperature": 0}
            reply = server.ask("/v1/chat/completions", request | {"logprobs": True, "top_logprobs": 5})
            messages = [pictures.asking("Is ", "plain.png", "?")]
            assert reply["usage"]["prompt_tokens"] == len(
                model.chat_format.encode_prompt(model.trained.with_system(messages))
            )
            wanted = next_token(model, messages)
            for token in reply["choices"][0]["logprobs"]["content"][0]["top_logprobs"]:
                assert token["logprob"] == pytest.approx(wanted[token["id"]].item(), abs=0.05)

    assert "FROM ./mmproj-a.gguf" in Path("out/Modelfile").read_text().splitlines()


@needs_llama_cpp
def test_a_picture_of_one_tile_is_shown_once_and_the_files_come_together(seeing_model, monkeypatch):
    model, _ = trained(seeing_model(), image_size=32, max_steps=25)
    events = Events()
    nbt.export(model, "a.gguf", precision="q8_0", progress=events)
    assert "5 of 5 conversations" in notes_in(events)
    assert "empty line" in notes_in(events)

    def fail(*arguments, **options):
        raise nbt.ToolkitError("The disk is full.")

    monkeypatch.setattr(GgufFile, "write", fail)
    with pytest.raises(nbt.ToolkitError, match="disk is full"):
        nbt.export(model, "out/b.gguf", progress=None)
    assert not list(Path("out").iterdir())
    Path("mmproj-c.gguf").write_text("mine")
    with pytest.raises(nbt.ToolkitError, match=r"mmproj-c\.gguf"):
        nbt.export(model, "c.gguf", progress=None)


def test_a_blind_gguf_and_plain_code_are_refused(seeing_model):
    recipe = nbt.Recipe(seeing_model("qwen3_vl"))
    assert "would not see images" in nbt.plan(recipe, rows("."), progress=None).export_note
    assert not nbt.plan(recipe, pipeline.colours(), progress=None).export_note
    assert not nbt.plan(nbt.Recipe(seeing_model()), rows("."), progress=None).export_note
    _, run = trained(recipe.model, max_steps=1)
    with pytest.raises(nbt.ToolkitError, match=r"would not see images.*merged"):
        nbt.export(run, "out/a.gguf", progress=None)
    with pytest.raises(nbt.ToolkitError, match="A run on images"):
        nbt.save_code(run, "out/train.py", progress=None)
    assert not Path("out").exists()


@pytest.mark.parametrize(
    ("prompt", "texts", "sent"),
    [
        (None, (), ["image"]),
        ("`Is` <image>\n{kind}?", ("red",), ["`Is` ", "image", "red?"]),
        ("kind", ("red",), ["image", "red"]),
    ],
)
def test_the_cards_request_puts_the_picture_where_training_did(seeing_model, prompt, texts, sent):
    Image.fromarray(np.full((8, 8), 128 * 256, np.uint16)).save("picture.jpg", "PNG")
    row = {"photo": "picture.jpg", "answer": "It is so."} | ({"kind": "red"} if prompt else {})
    data = nbt.load_data([row], image="photo", prompt=prompt, response="answer", progress=None)
    model, _ = pipeline.trained(seeing_model(), data=data, max_steps=1)
    nbt.export(model, "merged", check=False, progress=None)
    exec(code_in("merged/README.md")[1].rpartition("print(")[0], names := {})
    names["request"] = lambda message: message
    parts = names["ask"](*texts, "picture.jpg")
    assert [part.get("text", "image") for part in parts] == sent
    assert data[0]["messages"][0]["content"].replace(IMAGE_MARK, "image") == "".join(sent)
    assert ImageFile.of(parts[sent.index("image")]["image_url"]["url"]).open().getpixel((0, 0)) == (128, 128, 128)
