"""Training on images from end to end, on tiny models."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import nbtoolkit as nbt
from nbtoolkit.data.chat.image_tokens import ImageTokens
from nbtoolkit.data.images import ImageFile
from nbtoolkit.model import tower
from nbtoolkit.pretrained.processors import Processors
from tests import pictures, tiny
from tests.devices import DEVICES
from tests.pictures import asking, picture
from tests.pipeline import Events, colours, interrupt, loaded, trained, weights_of


def colour_pictures(count=12, **options):
    return nbt.load_data(pictures.colour_rows("pictures", count, **options), progress=None)


def planned(folder, data, **fields):
    return nbt.plan(nbt.Recipe(folder, device="cpu", dtype="fp32", **fields), data, progress=None)


@pytest.fixture
def computed(monkeypatch):
    """The files on which the tower has run."""
    files = []

    def recording(self, image, compute=tower.Tower._computed):
        files.append(image.file.path)
        return compute(self, image)

    monkeypatch.setattr(tower.Tower, "_computed", recording)
    return files


@pytest.mark.parametrize("device", DEVICES)
def test_pictures_alone_decide_the_answers_live_and_after_loading(seeing_model, device, computed):
    data = colour_pictures()
    model, run = trained(seeing_model(), data=data, device=device, max_steps=24, batch_size=6, learning_rate=1e-2)
    assert sorted(computed) == sorted(image.path for image in data.images)

    prompts = [[asking(picture(f"new-{colour}.png", colour), "What colour?")] for colour in pictures.COLOURS]
    prompts[0][0]["content"][0]["image"] = pictures.Image.open("new-red.png")
    for one in (model, nbt.load_run(run, progress=None)):
        assert nbt.generate(one, prompts, progress=None) == list(pictures.COLOURS)
        assert nbt.classify(one, prompts, progress=None) == list(pictures.COLOURS)
    schema = {"enum": ["a", "b"]}
    assert json.loads(nbt.generate(model, prompts[0], schema=schema, progress=None)) in schema["enum"]
    assert json.loads((run.adapter_path / "preprocessor_config.json").read_bytes())["size"] == {"longest_edge": 32}


@pytest.mark.parametrize("device", DEVICES)
def test_a_quantized_run_with_a_trained_tower_resumes_loads_and_goes_on(seeing_model, device):
    data = colour_pictures(6)
    fields = {"device": device, "quantization": "nf4", "train_vision": True, "max_steps": 3, "batch_size": 2}
    whole, _ = trained(seeing_model("qwen3_5"), data=data, output_dir="whole", **fields)
    with pytest.raises(nbt.TrainingInterrupted):
        trained(seeing_model("qwen3_5"), data=data, progress=Events(at_step=2, do=interrupt), **fields)
    events = Events()
    model, run = trained(seeing_model("qwen3_5"), data=data, progress=events, **fields)
    assert events.steps == [3] and run.verified == "passed"
    assert weights_of(model).tolist() == pytest.approx(weights_of(whole).tolist(), abs=1e-5)
    assert all(
        weight.any() for name, weight in model.module.named_parameters() if "visual" in name and "lora_B" in name
    )

    for place in (run, run.adapter_path):
        assert weights_of(nbt.load_run(place, progress=None)).equal(weights_of(model))
    later, stage = trained(seeing_model("qwen3_5"), device=device, start_from=run, max_steps=1, verify=False)
    reopened = nbt.load_run(stage, progress=None)
    assert weights_of(reopened).equal(weights_of(later)) and reopened.trained.kinds.image_size == model.plan.image_size


def test_text_alone_loads_no_tower_and_an_image_then_does(seeing_model):
    model, _ = trained(seeing_model(), max_steps=1, verify=False)
    without = model.weights_bytes
    assert not model.tower.parts and "train_vision" not in model.plan.reasons
    nbt.generate(model, [asking(picture("a.png"), "What?")], max_new_tokens=1, progress=None)
    assert (
        model.weights_bytes - without
        == 4 * planned(seeing_model(), colour_pictures(1)).blueprint.work.images.tower.parameters
    )


def test_a_replaced_picture_makes_another_run_and_a_moved_one_does_not(seeing_model):
    rows = pictures.colour_rows("pictures", 2)
    model = loaded(seeing_model(), max_steps=1, verify=False)
    data = nbt.load_data(rows, progress=None)
    first = nbt.train(model, data, progress=None)

    shutil.copytree("pictures", "moved")
    moved = json.loads(json.dumps(rows).replace("/pictures/", "/moved/"))
    assert nbt.train(model, moved, progress=None).directory == first.directory
    picture("pictures/0.png", "blue")
    with pytest.raises(nbt.ToolkitError, match=r"0\.png has changed.*Read the data again"):
        nbt.train(model, data, progress=None)
    second = nbt.train(model, rows, progress=None)
    assert second.directory != first.directory and second.losses != first.losses


def test_features_beyond_the_budget_are_computed_again_with_the_same_losses(seeing_model, computed, monkeypatch):
    fields = {"data": colour_pictures(4), "max_steps": 2, "batch_size": 4, "verify": False}
    _, with_room = trained(seeing_model(), **fields)
    monkeypatch.setattr(tower, "FEATURE_BUDGET", 3 * 4 * 64 * 4)  # Three pictures of four tokens.
    computed.clear()
    _, run = trained(seeing_model(), output_dir="other", **fields)
    assert [computed.count(file) == 1 for file in set(computed)].count(True) == 3 and run.losses == with_room.losses


@pytest.mark.parametrize(
    ("family", "side", "size", "tokens"),
    [
        ("idefics3", 20, 32, 4),
        ("idefics3", 70, 64, 20),
        ("idefics3", 900, 128, 68),
        ("qwen3_vl", 50, 64, 9),
        ("qwen3_vl", 900, 128, 64),
        ("mistral3", 48, 48, 9),
        ("mistral3", 5, 16, 1),
        ("gemma3", 900, 32, 16),
    ],
)
def test_auto_follows_the_pictures_and_the_saved_processor_does_the_same(seeing_model, family, side, size, tokens):
    plan = planned(seeing_model(family), colour_pictures(1, size=(side, side)))
    assert plan.image_size == size and plan.blueprint.work.images.distinct_tokens == tokens
    assert "pixels" in plan.reasons["image_size"] or family == "gemma3"

    copy = Path(shutil.copytree(seeing_model(family), "copy")).absolute()
    Processors(seeing_model(family)).save(copy, size)
    saved = Processors(str(copy))
    (ids,) = saved.at(None)(text=[saved.placeholder], images=[[pictures.Image.new("RGB", (side, side))]])["input_ids"]
    assert list(ids).count(saved.config.image_token_id) == tokens


def test_a_row_is_never_cut_inside_an_image(seeing_model):
    turn = [asking(picture("a.png", size=(64, 64)), "?"), {"role": "assistant", "content": "red"}]
    data = nbt.load_data([{"messages": turn * 2}], progress=None)
    model = loaded(seeing_model("qwen3_vl"), max_length="auto")
    (whole,) = model.tokenized(data, Events(), data.kinds)
    inside_second = int(whole.inputs.images[1].places[3])
    (cut,) = model.examples(data, Events(), data.kinds, max_length=inside_second)
    assert len(cut.inputs.images) == 1 and cut.trained[-1]


def test_text_that_spells_the_image_token_stays_text(seeing_model):
    data = nbt.load_data([tiny.chat("What is <image>?", "a tag"), *pictures.colour_rows("pictures", 1)], progress=None)
    model = loaded(seeing_model())
    text, with_picture = model.tokenized(data, Events(), data.kinds)
    assert text.inputs is None and model.config.image_token_id not in text.input_ids and with_picture.inputs


def test_what_cannot_work_is_refused_with_the_reason(seeing_model, tiny_model):
    data = colour_pictures(2)
    for folder, rows, fields, message in [
        (tiny_model(), data, {}, "takes no images.*SmolVLM"),
        (seeing_model(), data, {"method": "dpo"}, "DPO cannot train on images"),
        (seeing_model(), data, {"method": "grpo", "rewards": "exact_match"}, "GRPO cannot train on images"),
        (seeing_model(), colours(2), {"train_vision": True}, "rows without images"),
        (seeing_model(), data, {"train_vision": True, "lora_dropout": 0.1}, "takes no dropout"),
        (seeing_model("gemma3"), data, {"image_size": 16}, "scales every picture to 32"),
        (seeing_model(), data, {"chat_template": tiny.CHATML}, "does not write <image> for each image"),
        (tiny_model("gemma3"), data, {}, "Cannot load the image processor"),
    ]:
        with pytest.raises(nbt.ToolkitError, match=message):
            planned(folder, rows, **fields)
    with pytest.raises(nbt.ToolkitError, match="takes no images"):
        nbt.generate(loaded(tiny_model()), data[0], progress=None)


@pytest.mark.parametrize(("train_vision", "trims"), [(False, 0), (True, 6)])
def test_only_a_trained_tower_trims_the_heap_around_each_image(seeing_model, monkeypatch, train_vision, trims):
    calls = []
    monkeypatch.setattr(tower, "trim_heap", lambda: calls.append(None))
    fields = {"device": "cpu", "train_vision": train_vision, "max_steps": 1, "batch_size": 3, "verify": False}
    trained(seeing_model(), data=colour_pictures(), **fields)
    assert len(calls) == trims


@pytest.mark.parametrize("device", DEVICES)
def test_ways_of_saving_memory_change_no_loss(seeing_model, device):
    data = colour_pictures(4)
    fields = {"data": data, "eval_data": data[:2], "device": device, "max_steps": 2, "batch_size": 2, "verify": False}
    fields |= {"train_vision": True, "new_tokens": ["<red>"]}
    _, plain = trained(seeing_model("qwen3_vl"), **fields)
    _, frugal = trained(seeing_model("qwen3_vl"), offload=True, micro_batch_tokens=1, output_dir="other", **fields)
    assert frugal.losses == pytest.approx(plain.losses, rel=1e-4)
    assert frugal.eval_losses == pytest.approx(plain.eval_losses, rel=1e-4)


@pytest.mark.slow
@pytest.mark.further
def test_a_sharded_launch_has_the_losses_of_one_process(seeing_model):
    data = nbt.load_data([*pictures.colour_rows("pictures", 4), *tiny.colour_rows(1)], progress=None)
    _, alone = trained(seeing_model("gemma3"), data=data, train_vision=True, max_steps=3, batch_size=3, verify=False)
    recipe = alone.recipe.replace(sharding=True, output_dir="launched")
    assert nbt.launch(recipe, data, processes=2, progress=None).losses == pytest.approx(alone.losses, rel=1e-4)


def test_a_stored_run_on_images_goes_on():
    """Never to be regenerated: it was stopped after step 2 of 4, and its release went on to these losses."""
    shutil.copytree(Path(__file__).with_name("images_format_3"), ".", dirs_exist_ok=True)
    (stored,) = nbt.list_runs("interrupted")
    events = Events()
    run = nbt.train(nbt.load(stored.recipe, progress=None), "pictures/rows.csv", progress=events)
    assert run.directory == stored.directory and events.steps == [3, 4]
    assert run.losses[2:] == pytest.approx([6.14096, 5.75027], rel=1e-3)


@pytest.mark.parametrize("family", ["idefics3", "qwen3_vl", "gemma4", "mistral3"])
def test_a_large_picture_gets_the_tokens_that_its_processor_gives_it(seeing_model, family):
    processors = Processors(seeing_model(family))
    tokens = ImageTokens(processors, 96)
    for size in [(400, 300), (300, 450), (200, 600), *np.random.default_rng(0).integers(230, 800, (12, 2)).tolist()]:
        (text,) = tokens.expanded([processors.placeholder], [ImageFile("unread.png", "", tuple(size))])
        (ids,) = processors.process(pictures.Image.new("RGB", size), 96)["input_ids"]
        assert text == processors.at(96).tokenizer.decode(ids), size


def test_another_adapter_sees_pictures_at_its_own_size(seeing_model):
    fields = {"data": colour_pictures(2, size=(64, 64)), "max_steps": 1, "verify": False}
    small, run = trained(seeing_model(), image_size=32, **fields)
    large, _ = trained(seeing_model(), image_size=64, **fields)
    asked = {"data": colour_pictures(3, size=(70, 70)), "forgetting": False, "max_new_tokens": 1, "progress": None}
    assert nbt.evaluate(large, against=run, **asked).before.loss == pytest.approx(nbt.evaluate(small, **asked).loss)
