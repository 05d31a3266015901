import numpy as np
import pytest
import torch

import nbtoolkit as nbt
from nbtoolkit.model import answer_tokens
from tests import tiny
from tests.pipeline import SYSTEM, Events, assert_stock, colours, loaded, trained, with_random_adapter
from tests.tiny import FAST_FAMILIES

PROMPTS = [
    "What colour is sky?",
    "Hi",
    "What colour is the the the the the the lemon, I wonder?",
    "What colour is coal?",
]


def stock_answer(model, prompt, limit):
    ids = model.tokenizer.apply_chat_template(
        [{"role": "user", "content": prompt}], add_generation_prompt=True, return_tensors="pt"
    )
    output = model.module.generate(**ids, max_new_tokens=limit, do_sample=False)
    return model.tokenizer.decode(output[0, ids["input_ids"].shape[1] :], skip_special_tokens=True).strip()


@pytest.fixture(scope="module")
def learned(tiny_model, tmp_path_factory):
    data = colours(system=SYSTEM)
    return trained(
        tiny_model(), data=data, max_steps=90, learning_rate=1e-2, output_dir=tmp_path_factory.mktemp("runs")
    )[0]


@pytest.mark.parametrize("family", [*FAST_FAMILIES, "bloom", "mixtral"])
@pytest.mark.sample(8)
def test_a_batch_gives_what_stock_gives_one_by_one(tiny_model, family):
    model = with_random_adapter(tiny_model(family), micro_batch_tokens=48)
    assert nbt.generate(model, PROMPTS, max_new_tokens=24) == [stock_answer(model, prompt, 24) for prompt in PROMPTS]
    assert_stock(model)


def test_answers_stop_at_the_end_of_the_turn_and_use_the_training_system_prompt(learned):
    assert learned.system == SYSTEM
    questions = [f"What colour is the {thing}?" for thing in tiny.COLOURS]
    assert nbt.generate(learned, questions) == list(tiny.COLOURS.values())
    assert nbt.generate(learned, questions[0], adapter=False, max_new_tokens=4) != "blue"


def test_rows_that_finish_early_do_not_disturb_the_others(learned):
    prompts = [*PROMPTS, "zzz", "What colour is snow?", "?!" * 9]
    together = nbt.generate(learned, prompts, max_new_tokens=12, adapter=True)
    assert together == [nbt.generate(learned, prompt, max_new_tokens=12) for prompt in prompts]


def test_the_shape_of_the_result_follows_the_prompt(learned):
    row = tiny.chat("What colour is snow?", "white")
    assert nbt.generate(learned, row["messages"][:1]) == nbt.generate(learned, row) == "white"
    assert nbt.generate(learned, [row["messages"][:1], "What colour is coal?"]) == ["white", "black"]
    assert nbt.generate(learned, []) == []


@pytest.mark.parametrize("fast", [True, False])
def test_streamed_pieces_join_to_the_answer(tiny_model, fast):
    pieces = []
    answer = nbt.generate(loaded(tiny_model(), fast=fast), "Hi", max_new_tokens=30, stream=pieces.append)
    assert len(pieces) > 3 and "".join(pieces) == answer


def test_sampling_is_seeded_and_the_models_own_defaults_are_ignored(tiny_model):
    model = loaded(tiny_model(), fast=False)
    greedy = nbt.generate(model, "Hi", max_new_tokens=12)
    model.module.generation_config.update(repetition_penalty=5.0, do_sample=True, temperature=3.0)
    assert nbt.generate(model, "Hi", max_new_tokens=12) == greedy
    first, again, other = (nbt.generate(model, "Hi", max_new_tokens=12, temperature=1, seed=seed) for seed in (1, 1, 2))
    assert first == again != other
    assert nbt.generate(model, "Hi", max_new_tokens=12, temperature=1, top_p=1e-50) == greedy
    assert nbt.generate(model, "Hi", max_new_tokens=np.int64(12), temperature=1e-50, seed=np.int64(1)) == greedy


def test_out_of_memory_halves_the_batch(learned, monkeypatch):
    expected, real, sizes = nbt.generate(learned, PROMPTS, max_new_tokens=6), answer_tokens.decode, []

    def decode(stepper, prompts, pick, take):
        sizes.append(len(prompts))
        real(stepper, prompts, pick, take)
        if len(prompts) > 1:
            raise torch.OutOfMemoryError("HIP out of memory. Tried to allocate 2 GiB")

    monkeypatch.setattr(answer_tokens, "decode", decode)
    events = Events()
    assert nbt.generate(learned, PROMPTS, max_new_tokens=6, progress=events) == expected
    assert sizes == [4, 2, 1, 1, 1, 1] and "Out of memory" in events.notes


def test_the_answer_ends_with_the_context(tiny_model):
    model = loaded(tiny_model("gpt2", n_positions=32), max_length=32)
    assert isinstance(nbt.generate(model, "Hi"), str)
    with pytest.raises(nbt.ToolkitError, match="takes 32"):
        nbt.generate(model, "word " * 50)


@pytest.mark.parametrize(
    ("prompt", "options", "words"),
    [
        (7, {}, "a string"),
        ([None], {}, "a string"),
        ([{"role": "wizard", "content": "x"}], {}, "wizard"),
        ("x", {"max_new_tokens": 0}, "from 1"),
        ("x", {"temperature": -1}, "temperature"),
        ("x", {"seed": 2**70}, "seed"),
        ("x", {"adapter": "no"}, "True"),
        ({"text": ""}, {}, "empty"),
        (b"caf\xe9".decode(errors="surrogateescape"), {}, "Unicode"),
        (["x", "y"], {"stream": print}, "one prompt"),
        ("x", {"progress": "loud"}, "progress"),
    ],
)
def test_bad_input_is_named(learned, prompt, options, words):
    with pytest.raises(nbt.ToolkitError, match=words):
        nbt.generate(learned, prompt, **options)


def test_evaluate_scores_the_adapter_and_the_base(learned, tiny_model):
    data = colours(system=SYSTEM)
    scores = nbt.evaluate(learned, data, metric=lambda answer, expected: len(answer), max_new_tokens=6)
    untrained = nbt.evaluate(loaded(tiny_model()), data)
    assert (scores.exact_match, scores.base.exact_match) == (1, 0)
    assert scores.loss < scores.base.loss == pytest.approx(untrained.loss, rel=1e-5)
    assert scores.metric == pytest.approx(sum(map(len, scores.expected)) / len(data))
    assert "100.0%" in repr(scores)


def test_evaluate_loss_is_the_stock_loss_of_the_answer_and_its_end(learned):
    row = tiny.chat("What colour is snow?", "red")
    messages = [{"role": "system", "content": SYSTEM}, *row["messages"]]
    text = learned.tokenizer.apply_chat_template(messages, tokenize=False)
    before, through = (
        learned.tokenizer(part, return_tensors="pt").input_ids for part in (text[: text.rindex("red")], text[:-1])
    )
    labels = through.masked_fill(torch.arange(through.shape[1]) < before.shape[1], -100)
    assert nbt.evaluate(learned, [row]).loss == pytest.approx(
        learned.module(through, labels=labels).loss.item(), rel=1e-4
    )


def test_raw_text_has_a_loss_but_no_exact_match(learned):
    scores = nbt.evaluate(learned, [{"text": "The sky is blue."}])
    assert scores.exact_match is None and scores.perplexity > 1


def test_a_sharegpt_conversation_is_one_prompt(learned):
    turns = [{"from": "human", "value": PROMPTS[0]}, {"from": "gpt", "value": "red"}]
    assert nbt.generate(learned, turns, max_new_tokens=6) == nbt.generate(learned, PROMPTS[0], max_new_tokens=6)
