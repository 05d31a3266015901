"""Images beside reasoning and tools, in the families' real chat templates."""

import shutil

import pytest
from transformers import AutoConfig, AutoTokenizer

import nbtoolkit as nbt
from tests import pictures
from tests.data import shipped
from tests.data.shipped import TOOLS, answer, result
from tests.pictures import asking, picture
from tests.pipeline import Events, loaded


def with_real_template(base, name):
    """A copy of a tiny model that sees, with one of trl's templates and its control tokens."""
    folder = shutil.copytree(base, "model")
    real = shipped.shipped(name)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    tokenizer.add_tokens(list(real.added_tokens_decoder.values()))
    tokenizer.add_special_tokens({"bos_token": real.bos_token})
    tokenizer.chat_template = real.chat_template
    tokenizer.save_pretrained(folder)
    config = AutoConfig.from_pretrained(folder)
    config.text_config.max_position_embeddings = 4096  # Tools take many of the tiny tokenizer's tokens.
    config.save_pretrained(folder)
    return folder


@pytest.mark.parametrize(
    ("family", "name"), [("qwen3_5", "qwen3_5_think"), ("gemma4", "gemma4_v5"), ("mistral3", "mistral_medium_3_5")]
)
def test_a_row_has_the_processors_tokens_and_trains_only_its_answers(seeing_model, family, name):
    model = loaded(with_real_template(seeing_model(family), name), max_length=4096, image_size=32)
    photo = asking(picture("a.png"), "Where?")
    call = answer(tide={"port": "Brest"})
    reasoned = {"messages": [photo, answer("Brest.", "It is a harbour.")], "tools": None}
    calling = {"messages": [photo, call, result("12 feet"), answer("High.")], "tools": TOOLS}
    shown_by_tool = {
        "messages": [shipped.user("Where?"), call, result(photo["content"]), answer("High.")],
        "tools": TOOLS,
    }
    for row in (reasoned, calling, shown_by_tool):
        data = nbt.load_data([row], progress=None)
        (ours,) = model.tokenized(data, Events(), data.kinds)
        text = model.tokenizer.apply_chat_template(
            row["messages"], tools=row["tools"], tokenize=False, enable_thinking=row is reasoned
        )
        images = [[pictures.Image.open("a.png")]]
        (stock,) = model.processors.at(32)(text=[text], images=images, add_special_tokens=False)["input_ids"]
        assert ours.input_ids.tolist() == list(stock)
        (image,) = ours.inputs.images
        trained = model.tokenizer.decode(ours.input_ids[ours.trained])
        assert "Brest" in trained and "Where" not in trained and not ours.trained[image.places].any()
