"""Rows with images in the step, against each family's own multimodal class under stock peft."""

import pytest
import torch

import nbtoolkit as nbt
from nbtoolkit.adapters.portable import portable, renamed
from nbtoolkit.model.lora import adapter_weights
from nbtoolkit.pretrained.modules import trained_weights
from nbtoolkit.step.batches import Packer
from nbtoolkit.step.options import SpeedUps
from tests import pictures, tiny
from tests.devices import DEVICES
from tests.pictures import asking, picture
from tests.pipeline import assert_stock, with_random_adapter
from tests.step.reference import assert_close, errors, ours

SIZE = 64
LABELS = ["red", "green", "light blue", "light green"]


def answer(text):
    return {"role": "assistant", "content": text}


def conversations():
    """Equal texts with other pictures, one picture with other texts, several pictures, a later turn, and none."""
    wide = picture("wide.png", "red", (96, 48))
    other = picture("other.png", "green", (96, 48))
    tall = picture("tall.png", "blue", (30, 70))
    system = {"role": "system", "content": "Look at the picture, and say what colour the sky is."}
    return [
        [system, asking(wide, "What colour?"), answer("red")],
        [system, asking(other, "What colour?"), answer("green")],
        [system, asking(wide, "And the grass?"), answer("green grass")],
        [asking("Is", tall, "like", wide, "?"), answer("no"), asking(other), answer("that is green")],
        tiny.chat("What colour is snow?", "white")["messages"],
    ]


class Stock:
    """The checkpoint's own class with a copy of the model's adapter, and its processor. It runs on the CPU."""

    def __init__(self, model):
        from peft import get_peft_model, set_peft_model_state_dict
        from transformers import AutoModelForImageTextToText

        self.model = model
        self.processor = model.processors.at(SIZE)
        paths = model.layer_paths
        weights, config = portable(adapter_weights(model.module), model.module.peft_config["default"], paths)
        config.inference_mode = False
        self.module = get_peft_model(AutoModelForImageTextToText.from_pretrained(model.plan.model), config)
        set_peft_model_state_dict(self.module, {name: weight.cpu() for name, weight in weights.items()})

    def inputs(self, messages, *, prompt=False):
        text = self.model.tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=prompt)
        parts = [part for message in messages if isinstance(message["content"], list) for part in message["content"]]
        images = [pictures.Image.open(part["image"]) for part in parts if part["type"] == "image"]
        return self.processor(text=[text], images=[images] if images else None, return_tensors="pt").to(torch.float32)

    def step(self, all_messages, rows):
        targets = sum(int(row.trained.sum()) for row in rows)
        total = 0
        for messages, row in zip(all_messages, rows, strict=True):
            inputs = self.inputs(messages)
            assert inputs["input_ids"][0].tolist() == row.input_ids.tolist()
            labels = inputs["input_ids"].masked_fill(~torch.tensor(row.trained), -100)
            loss = self.module(**inputs, labels=labels).loss * int(row.trained.sum()) / targets
            loss.backward()
            total += float(loss.detach())
        weights = trained_weights(self.module)
        in_our_order = [weights[renamed(name, self.model.layer_paths)] for name in trained_weights(self.model.module)]
        return total, torch.cat([weight.grad.flatten() for weight in in_our_order])

    @torch.no_grad()
    def greedy(self, messages, count):
        inputs = self.inputs(messages, prompt=True)
        written = self.module.generate(**inputs, max_new_tokens=count, do_sample=False)
        return written[0, inputs["input_ids"].shape[1] :].tolist()

    @torch.no_grad()
    def label_probabilities(self, messages):
        start = self.inputs(messages, prompt=True)["input_ids"].shape[1]
        sums = []
        for label in LABELS:
            inputs = self.inputs([*messages, answer(label)])
            ids = inputs["input_ids"][0, :-1]  # Without the line break behind the end token.
            log_probs = self.module(**inputs).logits[0].log_softmax(-1)
            sums.append(log_probs[torch.arange(start - 1, len(ids) - 1), ids[start:]].sum())
        return torch.stack(sums).softmax(0).tolist()


def rows_of(model, all_messages):
    data = nbt.load_data([{"messages": messages} for messages in all_messages], progress=None)
    return list(model.tokenized(data, lambda event: None, data.kinds))


def seeing(folder, **fields):
    return with_random_adapter(folder, **{"image_size": SIZE, "max_length": 512, "verify": False} | fields)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("family", pictures.NAMES)
def test_the_step_matches_stock_with_a_frozen_tower_and_a_trained_one(seeing_model, family, device):
    all_messages = conversations()
    stock_step = {"attention": None, "shared_prefix": False, "head": None, "fused_lora": False, "fused_layers": False}
    variants = {
        False: [{"tokens": 1024}, {"tokens": 1024, **stock_step}, {"checkpointing": True}],
        True: [{"tokens": 1024}, {"speed_ups": SpeedUps(worker_threads=2, prepacked_weights=device == "cpu")}],
    }
    for train_vision, step_options in variants.items():
        model = seeing(seeing_model(family), device=device, train_vision=train_vision)
        rows = rows_of(model, all_messages)
        expected = Stock(model).step(all_messages, rows)
        for options in step_options:
            assert_close(ours(model, rows, **options), expected, 1e-4 if device == "cpu" else 2e-3)
    swapped_pictures = [type(row)(row.input_ids, row.trained, other.inputs) for row, other in [rows[:2], rows[1::-1]]]
    assert errors(ours(model, swapped_pictures), ours(model, rows[:2]))[1] > 1e-3


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("family", pictures.NAMES)
@pytest.mark.sample(3, always=("qwen3_vl-cpu", "gemma3-cpu", "qwen3_5-cpu", "llama4-cpu"))
def test_answers_and_labels_are_those_of_stock(seeing_model, family, device):
    prompts = [messages[:-1] for messages in conversations()]
    del prompts[2]
    for fast in (True, False):
        model = seeing(seeing_model(family), device=device, fast=fast)
        if fast:
            stock = Stock(model)
            written = [stock.greedy(messages, 5) for messages in prompts]
            probabilities = [stock.label_probabilities(messages) for messages in prompts[:2]]
        assert [one.tokens for one in nbt.generate(model, prompts, max_new_tokens=5, progress=None)] == written
        for label, expected in zip(nbt.classify(model, prompts[:2], LABELS, progress=None), probabilities, strict=True):
            assert [label.probabilities[name] for name in LABELS] == pytest.approx(expected, abs=2e-3)
        assert_stock(model)


@pytest.mark.parametrize("device", DEVICES[1:])
@pytest.mark.parametrize(("family", "dtype"), [("idefics3", "fp16"), ("gemma3", "fp16"), ("qwen3_vl", "auto")])
def test_16_bits_stay_near_fp32(seeing_model, family, dtype, device):
    all_messages = conversations()
    model = seeing(seeing_model(family), device=device, dtype=dtype, train_vision=True)
    rows = rows_of(model, all_messages)
    assert_close(ours(model, rows, scale=256), Stock(model).step(all_messages, rows), 0.08)


def test_rows_share_all_up_to_the_first_picture_that_differs(seeing_model):
    first, other_picture, other_text, *_ = rows_of(seeing(seeing_model()), conversations())
    assert first.input_ids[:-4].tolist() == other_picture.input_ids[: len(first.input_ids) - 4].tolist()
    (image,) = first.inputs.images
    assert Packer([first, other_picture], share=True).prefix == image.places[0]
    assert Packer([first, other_text], share=True).prefix > image.places[-1]
