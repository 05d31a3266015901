"""`classify` against scoring each label in full with the stock model."""

import numpy as np
import pandas as pd
import pytest
import torch

import nbtoolkit as nbt
from nbtoolkit.data.messages import say
from nbtoolkit.events import ignore
from nbtoolkit.model import labels as labels_module
from nbtoolkit.model.generation import Conversation, ModelResponder
from nbtoolkit.step import label_tree
from nbtoolkit.step.label_tree import LabelTree, Node, search
from tests import tiny
from tests.data.shipped import shipped
from tests.devices import DEVICES
from tests.exporters.common import model_with
from tests.pipeline import Events, assert_stock, loaded, trained, with_random_adapter

PROMPTS = ["What colour is sky?", "Hi", "What colour is the the the the the the lemon, I wonder?", "Hi"]
LABELS = ["re", "red", "red sky", "red sky at night", "red snow", "赤", "赤い", "أحمر", "7", "x", "<|im_end|>"]


def scored_in_full(model, prompt, labels, reasoning=""):
    """The labels' log-probabilities: each is tokenised as a training row, and run alone by the stock model."""
    thought = f"<think>\n{reasoning}\n</think>\n\n" if reasoning else ""
    data = nbt.load_data([tiny.chat(prompt, thought + label) for label in labels], progress=None)
    rows = model.tokenized(model.trained.prompted(data), ignore, model.trained.kinds)
    sums = []
    for row in (rows[index] for index in range(len(labels))):
        ids = torch.tensor(row.input_ids.tolist(), device=model.plan.device)
        with torch.no_grad():
            log_probs = model.module(ids[None], use_cache=False).logits[0, :-1].float().log_softmax(-1)
        sums.append(log_probs.gather(1, ids[1:, None])[:, 0].cpu()[row.trained[1:]].sum())
    return torch.stack(sums).log_softmax(0).numpy()


def assert_as_in_full(model, prompts, labels, monkeypatch, *, by_tree=True, precision=2e-3):
    """With pruning the probabilities agree, and without it the logarithm of even the smallest does."""
    if by_tree:
        monkeypatch.delattr(labels_module, "_scored_in_full")
    pruned = nbt.classify(model, prompts, labels, max_new_tokens=6)
    monkeypatch.setattr(label_tree, "TOLERANCE", 0.0)
    for prompt, given, exact in zip(
        prompts, pruned, nbt.classify(model, prompts, labels, max_new_tokens=6), strict=True
    ):
        reasoning = given.reasoning or "." * (model.reasoning == "always")
        expected = scored_in_full(model, prompt, labels, reasoning)
        assert np.log([exact.probabilities[label] for label in labels]) == pytest.approx(expected, abs=precision)
        assert [given.probabilities[label] for label in labels] == pytest.approx(np.exp(expected), abs=precision)
        assert given == labels[expected.argmax()] and given.confidence == max(given.probabilities.values())
    assert_stock(model)


@pytest.mark.parametrize("family", sorted({*tiny.FAMILIES, *tiny.WRAPPERS} - {"qwen3_vl_text"}))
@pytest.mark.sample(6)
def test_every_family_agrees_with_scoring_in_full(tiny_model, family, monkeypatch):
    assert_as_in_full(with_random_adapter(tiny_model(family), micro_batch_tokens=48), PROMPTS, LABELS, monkeypatch)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("family", "fields"),
    [("gpt_oss", {}), ("lfm2", {}), ("mistral", {"fast": False}), ("llama", {"quantization": "nf4"})],
)
def test_each_way_of_running_agrees_on_each_device(tiny_model, family, fields, device, monkeypatch):
    model = with_random_adapter(tiny_model(family), device=device, **fields)
    assert_as_in_full(model, PROMPTS[:2], LABELS, monkeypatch)


def test_labels_may_cross_the_length_at_which_the_rotary_frequencies_change(tiny_model, monkeypatch):
    rope = {"rope_type": "longrope", "short_factor": [1.0] * 8, "long_factor": [4.0] * 8, "rope_theta": 500.0}
    folder = tiny_model("phi3", original_max_position_embeddings=22, rope_parameters=rope)
    assert_as_in_full(
        loaded(folder), [*PROMPTS[:3], "sky " * 20], ["re", "red", "red sky", "x"], monkeypatch, by_tree=False
    )


@pytest.mark.parametrize("family", ["mamba", "rwkv"])
def test_a_model_without_attention_agrees_too(tiny_model, family, monkeypatch):
    monkeypatch.setitem(tiny.FAMILIES, family, {"hidden_size": 32, "num_hidden_layers": 2, "initializer_range": 0.1})
    assert_as_in_full(loaded(tiny_model(family)), PROMPTS[:2], LABELS[:5], monkeypatch, by_tree=family == "mamba")


@pytest.mark.parametrize("mode", ["always", "never", "mixed"])
@pytest.mark.parametrize("name", ["qwen3", "qwen3_5_think", "glm5", "gptoss"])
@pytest.mark.sample(3)
def test_labels_stand_where_a_reasoning_template_puts_them(name, mode, tmp_path, monkeypatch):
    model = loaded(model_with(shipped(name), tmp_path / "base", max_position_embeddings=2048), max_length=1024)
    model.reasoning = mode
    assert_as_in_full(model, PROMPTS[:2], LABELS[:5], monkeypatch)


class Table:
    """Continuations whose probabilities are given, and that note what they were asked."""

    def __init__(self, tree, probabilities):
        self.tree, self.probabilities, self.asked = tree, probabilities, []

    def start(self):
        return self.expand([Node(0, ())])

    def expand(self, nodes):
        self.asked += [node.path for node in nodes]
        return {n: np.log([self.probabilities[(*n.path, t)] for t in self.tree.next_tokens[n.path]]) for n in nodes}


@pytest.mark.parametrize(("first_ends", "asked"), [(0.9, [(), (1,)]), (1e-9, [(), (1,), (2,)])])
def test_an_unlikely_branch_is_left_alone_unless_the_likely_one_falls_off(first_ends, asked):
    tree = LabelTree([(1, 0), (2, 0)])
    table = Table(tree, {(1,): 0.99, (2,): 1e-5, (1, 0): first_ends, (2, 0): 0.9})
    log_probs = search(tree, table, 1)[0]
    assert table.asked == asked
    assert log_probs == pytest.approx(np.log([0.99 * first_ends, 0.9e-5]), abs=0.1)


@pytest.mark.parametrize(("on_labels", "error"), [(1, 0.03), (0.1, 1e-3)])
def test_a_large_tree_is_searched_in_part_and_further_if_the_model_writes_other_things(on_labels, error):
    random = np.random.default_rng(0)
    tree = LabelTree([(first, second, 9, 0) for first in range(12) for second in range(6)])
    for _ in range(20):
        steps = {}
        for path, tokens in tree.next_tokens.items():
            shares = random.dirichlet([0.2] * len(tokens)) * on_labels * random.uniform(0.9, 1) + 1e-12
            steps |= {(*path, token): share for token, share in zip(tokens, shares, strict=True)}
        exact = np.array([np.prod([steps[label[:length]] for length in range(1, 5)]) for label in tree.labels])
        table = Table(tree, steps)
        found = np.exp(search(tree, table, 1)[0])
        assert found.argmax() == exact.argmax() and found / found.sum() == pytest.approx(exact / exact.sum(), abs=error)
        assert on_labels < 1 or len(table.asked) < len(tree.next_tokens) / 3


@pytest.fixture(scope="module")
def sorter(tiny_model, tmp_path_factory):
    rows = [{"thing": thing, "colour": colour} for thing, colour in tiny.COLOURS.items()] * 4
    data = nbt.load_data(rows, prompt="What colour is {thing}?", response="colour", system="Be brief.", progress=None)
    folder = tmp_path_factory.mktemp("runs")
    return trained(tiny_model(), data=data, max_steps=90, learning_rate=1e-2, output_dir=folder)


def test_a_trained_model_knows_its_labels_and_its_template_wherever_it_is_loaded_from(sorter):
    model, run = sorter
    live = nbt.classify(model, list(tiny.COLOURS))
    assert live == list(tiny.COLOURS.values()) and sum(live[0].probabilities.values()) == pytest.approx(1)
    labels = sorted(tiny.COLOURS.values())
    expected = np.exp(scored_in_full(model, "What colour is sky?", labels))
    assert [live[0].probabilities[label] for label in labels] == pytest.approx(expected, abs=1e-3)
    for source in (run, nbt.export(run, "adapter", format="adapter", check=False)):
        again = nbt.classify(nbt.load_run(source), {"thing": "sky"})
        assert again.probabilities == pytest.approx(live[0].probabilities, abs=1e-3)
    assert nbt.classify(model, "sky", adapter=False).confidence != pytest.approx(live[0].confidence, abs=0.01)
    assert nbt.classify(model, "sky", ["only"]).probabilities == {"only": 1} and nbt.classify(model, []) == []
    assert set(nbt.classify(model, "sky", np.array([1, 2, 2])).probabilities) == {"1", "2"}


def test_spellings_that_the_model_cannot_tell_apart_do_not_split_the_confidence(sorter):
    label = nbt.classify(sorter[0], "sky", ["blue", " blue ", "Blue", "red"])
    assert label.probabilities.keys() == {"blue", "Blue", "red"} and label.confidence > 0.9


@pytest.mark.parametrize(
    ("answers", "labels"),
    [(["blue", "red", "pink"], {*tiny.COLOURS.values(), "pink"}), (["yes", "no"] * 2, {"yes", "no"})],
)
def test_a_later_stage_keeps_the_labels_of_the_same_task(sorter, tiny_model, answers, labels):
    data = nbt.load_data([tiny.chat(f"Thing {number}?", answer) for number, answer in enumerate(answers)])
    _, run = trained(tiny_model(), data=data, start_from=sorter[1].directory, max_steps=1, verify=False)
    assert nbt.classify(nbt.load_run(run), "sky").probabilities.keys() == labels


def test_a_merged_export_knows_its_labels_and_its_template(sorter):
    merged = loaded(str(nbt.export(sorter[1], "merged", precision="fp32", check=False)))
    assert nbt.classify(merged, "sky").probabilities == pytest.approx(
        nbt.classify(sorter[0], "sky").probabilities, abs=1e-3
    )


def test_an_empty_cell_gets_no_label_and_no_answer(sorter):
    table = pd.DataFrame({"thing": ["sky", None, " ", "coal"], "id": [1, 2, 3, 4]}, index=[7, 7, 0, 3])
    for prompts in (table, table["thing"]):
        assert nbt.classify(sorter[0], prompts) == nbt.generate(sorter[0], prompts) == ["blue", "", "", "black"]
    assert [label.confidence is None for label in nbt.classify(sorter[0], table)] == [False, True, True, False]


def test_a_responder_leaves_out_what_it_cannot_take_and_classify_refuses_it(sorter):
    model, _ = sorter
    questions = ["What colour is snow?", "snow " * 600]
    conversations = [Conversation(model.trained.with_system([say("user", text)])) for text in questions]
    responder = ModelResponder(model, model.trained.kinds)
    assert responder.classify(conversations, ["white", "red"], [8, 8], Events()) == ["white", ""]
    with pytest.raises(nbt.ToolkitError, match="takes 512"):
        nbt.classify(model, questions)


@pytest.mark.parametrize(
    ("labels", "words"),
    [(None, "knows no labels"), ("red", "a list"), ([], "a list"), ([["a"]], "a list"), (["a", None], "cannot be a")],
)
def test_bad_labels_are_refused(tiny_model, labels, words):
    with pytest.raises(nbt.ToolkitError, match=words):
        nbt.classify(loaded(tiny_model()), "Hi", labels)
