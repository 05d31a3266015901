import shutil
import subprocess
import sys

import numpy as np
import pytest

from nbtoolkit import ToolkitError
from nbtoolkit.data import ChatFormat, has_fallback_template, load_data, load_tokenizer, tokenize
from tests import tiny
from tests.data.forms import table, write
from tests.data.templates import byte_level, dialogue, tokens_of, trained_text

LONG = "word " * 40


@pytest.fixture
def tokenizer():
    return byte_level(tiny.CHATML)


def test_clean_data_has_no_warning_and_is_not_cut(tokenizer):
    tokenized = tokens_of(tiny.colour_rows(), tokenizer, context=512)
    assert tokenized.report.warnings() == [] and len(tokenized) == 24
    assert tokenized.max_length == max(len(row.input_ids) for row in tokenized)
    assert tokenized.lengths.tolist() == [len(row.input_ids) for row in tokenized]
    assert tokenized.trained_counts.tolist() == [row.trained.sum() for row in tokenized]


def test_the_report_counts_everything_that_is_lost(tokenizer):
    unanswered = {"messages": [{"role": "user", "content": "a"}]}
    rows = [
        dialogue("a", "b"),
        dialogue("a", "b"),
        dialogue("a", " "),
        unanswered,
        dialogue("a", LONG),
        dialogue(LONG, "b"),
    ]
    tokenized = tokens_of(rows, tokenizer, max_length=30)
    expected = {"rows": 6, "examples": 3, "duplicates": 1, "empty_answers": 2, "over_max_length": 2}
    expected |= {"cut": 1, "prompt_too_long": 1, "no_trained_token": 3}
    assert tokenized.report.to_dict().items() >= expected.items()
    assert tokenized.source_rows.tolist() == [0, 1, 4]
    assert "2 rows of 6 (data[2], data[3])" in tokenized.report.warnings()[0]
    assert all(sentence in repr(tokenized.report) for sentence in tokenized.report.warnings())


def test_a_cut_answer_is_never_taught_to_end(tokenizer):
    data = load_data([dialogue("a", "blue green white")])
    whole = tokenize(data, tokenizer, max_length="auto", context=None)[0]
    first, end = np.flatnonzero(whole.trained)[[0, -1]]
    for max_length in range(first + 1, end + 2):
        tokenized = tokenize(data, tokenizer, max_length=max_length, context=None)
        assert tokenized[0].input_ids.tolist() == whole.input_ids[:max_length].tolist()
        assert tokenized.trained_counts[0] == max_length - first
        assert tokenized.report.count("cut") == (max_length <= end)


def test_auto_stays_within_the_context_and_an_explicit_length_beyond_it_is_refused(tokenizer):
    tokenized = tokens_of([dialogue("a", LONG)], tokenizer, context=32)
    assert tokenized.max_length == 32 and "most that the model can read" in tokenized.max_length_reason
    with pytest.raises(ToolkitError, match="more than the 32 tokens"):
        tokens_of([dialogue("a", "b")], tokenizer, max_length=33, context=32)


@pytest.mark.parametrize("max_length", [2, 7, 16, "auto"])
def test_every_token_of_plain_text_is_a_target_once(tokenizer, max_length):
    tokenized = tokens_of([{"text": LONG}, {"text": "a"}], tokenizer, max_length=max_length)
    assert "".join(trained_text(tokenizer, tokenized)) == f"{LONG}</s>a</s>"
    assert tokenized.lengths.max() <= tokenized.max_length and not any(row.trained[0] for row in tokenized)
    assert tokenized.trained_counts.tolist() == [row.trained.sum() for row in tokenized]
    assert tokenized[0].input_ids[0] == tokenizer.bos_token_id


@pytest.mark.parametrize(
    ("row", "advice"),
    [(dialogue("a", ""), "which column holds the answers"), (dialogue(LONG, "b"), "Raise max_length")],
)
def test_nothing_to_train_on_is_an_error(tokenizer, row, advice):
    with pytest.raises(ToolkitError, match=f"no token to train on.*{advice}"):
        tokens_of([row], tokenizer, max_length=20)


def test_tokenising_is_paid_once_for_equal_tokenizers():
    data, events = load_data(tiny.colour_rows()), []
    tokenize(data, tiny.build_tokenizer(), max_length="auto", context=None, progress=events.append)
    assert (events[-1].done, events[-1].total) == (24, 24)
    events.clear()
    again = tiny.build_tokenizer()
    tokenize(data, again, max_length=16, context=None, progress=events.append)
    assert not events
    again.chat_template = "x" + again.chat_template
    assert again.decode(tokenize(data, again, max_length="auto", context=None)[0].input_ids).startswith("x")


def test_the_fingerprint_follows_the_tokens_alone(tokenizer):
    records = [{"question": "a", "answer": "blue green"}, {"question": "c", "answer": "d"}]
    whole = tokens_of(records, tokenizer)
    assert tokens_of(write("d.csv", table(records, ";"), "utf-16"), tokenizer, 500).fingerprint == whole.fingerprint
    assert tokens_of(records[::-1], tokenizer).fingerprint != whole.fingerprint
    assert tokens_of(records, tokenizer, whole.max_length - 1).fingerprint != whole.fingerprint
    # Runs are found again by this digest, so it must never change.
    assert whole.fingerprint == "25822f111b127afadb36c88cf5b97b2e1fd5d16d37bdaa9b156a670d8a6a87ac"


def test_a_model_without_a_template_gets_one_that_is_saved_with_it():
    tiny.build_tokenizer(None).save_pretrained("base")
    tokenizer = load_tokenizer("base")
    assert has_fallback_template(tokenizer) and len(tokenizer) == len(tiny.build_tokenizer(None))
    assert ChatFormat(tokenizer).stop_ids == (tokenizer.eos_token_id,)
    tokenizer.save_pretrained("run")
    text = load_tokenizer("run").apply_chat_template(dialogue("a", "b", system="s")["messages"], tokenize=False)
    assert text == "### System:\ns\n### User:\na\n### Assistant:\nb<|im_end|>\n"
    assert has_fallback_template(load_tokenizer("run")) and not has_fallback_template(tiny.build_tokenizer())


@pytest.mark.parametrize("family", ["llama", "gpt2", "qwen2", "gemma2"])
def test_a_folder_without_tokenizer_files_is_refused(family):
    write("bare/config.json", f'{{"model_type": "{family}"}}')
    with pytest.raises(ToolkitError, match="has no tokenizer"):
        load_tokenizer("bare")


def test_a_damaged_tokenizer_is_refused(tiny_model):
    shutil.copytree(tiny_model(), "damaged")
    write("damaged/tokenizer.json", "{")
    with pytest.raises(ToolkitError, match="no tokenizer that can be loaded"):
        load_tokenizer("damaged")


def test_reading_data_imports_no_heavy_library():
    code = "import sys, nbtoolkit.data as d; d.load_data(['a']); print({'torch', 'transformers'} & set(sys.modules))"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout == "set()\n"
