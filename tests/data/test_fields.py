"""Every key of a record is used or named, in the conventions of the formats that people have."""

import json
import re
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet
import pytest

from nbtoolkit import ToolkitError
from nbtoolkit.cli import main
from nbtoolkit.data import load_data
from nbtoolkit.data.report import Report
from tests import tiny
from tests.data.shipped import TOOLS, answer, shipped, user
from tests.data.templates import byte_level, dialogue, tokens_of, trained_text

INPUTS = Path(__file__).with_name("inputs")
Q, A = user("Q"), answer("A")
CALL = '{"name": "tide", "arguments": {"port": "N"}}'


def trained(source, **options):
    tokenizer = byte_level(tiny.CHATML)
    data = load_data(INPUTS / source if isinstance(source, str) else source, **options)
    return [text.replace("<|im_end|>", "|") for text in trained_text(tokenizer, tokens_of(data, tokenizer))]


@pytest.mark.parametrize(
    ("name", "options", "texts"),
    [
        ("kto-false-label.jsonl", {}, ["Pier two.|"]),
        ("sharegpt-dpo.jsonl", {}, ["Pier two.|", "On a lead.|"]),
        ("sharegpt-dpo.jsonl", {"prompt": "conversations", "response": "chosen"}, ["Pier two.|", "On a lead.|"]),
        ("bad-column-advice/lists.jsonl", {}, ["Pier two.|"]),
        ("bad-column-advice/pairs.jsonl", {}, ["Pier two.|"]),
        ("nested-records/tasks.jsonl", {}, ["FERRY|", "reip|"]),
        ("nested-records/reading.json", {}, ["pier two|"]),
        ("nested-records/tree.jsonl", {}, ["Pier two.|"]),
        ("typed-value-parts.jsonl", {}, ["Pier two.|"]),
        ("images-column-ignored.jsonl", {"ignore": "images"}, ["The morning ferry.|"]),
        ("prompt-history-trained.jsonl", {}, ["Sorry. Pier two.|"]),
        ("preformatted-text.jsonl", {"parse_chat": True}, ["Pier two.|"]),
        ("think-before-function-call.jsonl", {}, ["<think>Look it up.</think>" + CALL.replace("N", "Northby") + "|"]),
        *(
            (f"reasoning-dropped-no-warning/{name}", {}, ["<think>The timetable says two.</think>Pier two.|"])
            for name in ("cell.csv", "column.jsonl", "completion.jsonl", "part.jsonl")
        ),
    ],
)
def test_what_is_trained_of_each_file_and_of_its_saved_copy(name, options, texts):
    assert trained(name, **options) == texts
    data = load_data(INPUTS / name, **options)
    again = load_data(data.save("copy.jsonl"))
    assert again == data and [{**one, "label": 0} for one in again.extras] == [
        {**one, "label": 0} for one in data.extras
    ]


@pytest.mark.parametrize(
    ("record", "text"),
    [
        ({"input": {"messages": [Q]}, "preferred_output": [A], "non_preferred_output": [answer("B")]}, "A|"),
        ({"prompt": "Q", "chosen": [Q, answer("B"), Q, A], "rejected": [Q, answer("B"), Q, answer("C")]}, "A|"),
        ({"prompt": "Q", "messages": [Q, A], "chosen": [Q, A], "rejected": [Q, answer("B")]}, "A|"),
        ({"question": "Q", "response_rejected": "B", "response_chosen": "A"}, "A|"),
        ({"instruction": "Q", "output": "A", "kto_tag": 1}, "A|"),
        ({"messages": [Q, A], "label": 0}, "A|"),
        ({"prompt": "Q", "completions": ["a", "b"], "labels": [True, True]}, "a\nb|"),
        ({"messages": [Q, A | {"train": False}, Q, answer("B") | {"training": True}]}, "B|"),
        ({"messages": [Q, A | {"loss": "false"}, user("R") | {"train": True}, answer("B")]}, "RB|"),
        ({"messages": [{"role": "system", "content": "Q s"}, Q, A], "unmask": True}, "QA|"),
        ({"messages": [Q | {"weight": 1}, {"role": "assistant", "content": None, "refusal": "No."}]}, "No.|"),
        (
            {
                "messages": [
                    Q,
                    answer(
                        [
                            {"type": "thinking", "thinking": "hm"},
                            {"type": "tool_use", "name": "tide", "input": {"port": "N"}},
                        ]
                    ),
                ]
            },
            f"<think>hm</think>{CALL}|",
        ),
        (
            {
                "contents": [
                    {"role": "user", "parts": [{"text": "Q"}]},
                    {"role": "model", "parts": [{"functionCall": {"name": "tide", "args": {"port": "N"}}}]},
                ]
            },
            f"{CALL}|",
        ),
        ({"messages": [Q, answer("<think>hm</think>A", "hm")]}, "<think>hm</think>A|"),
        ({"Question": "Q", "Complex_CoT": "hm", "Response": "A"}, "<think>hm</think>A|"),
        ({"input": [Q], "output": "A", "reasoning": "off"}, "A|"),
        ({"question": "Q", "context": "c", "answers": {"text": ["A", "a"], "answer_start": [0, 1]}}, "A|"),
        ({"id": 1, "data": {"question": "Q", "answer": "A"}}, "A|"),
    ],
)
def test_conventions_of_other_tools(record, text):
    assert trained([record]) == [text]


@pytest.mark.parametrize("name", ["smollm2", "llama3", "gemma3", "gemma4", "phi3", "phi4", "mistral", "deepseekv3"])
def test_text_in_a_models_format_is_read_as_that_conversation_on_request(name):
    messages = dialogue("One?", "1", "Two?", "2\nor so")["messages"]
    rows = [{"text": shipped(name).apply_chat_template(messages, tokenize=False)}]
    assert "parse_chat=True" in load_data(rows).origin.warnings()[0]
    assert load_data(rows, parse_chat=True)[0]["messages"][-4:] == messages


def test_bad_labels_are_counted_however_they_are_spelled():
    Path("d.csv").write_text("prompt,completion,label\nQ,A,TRUE\nR,B,False\n")
    assert trained(Path("d.csv")) == ["A|"] and trained(Path("d.csv"), ignore=["label"]) == ["A|", "B|"]
    assert Report.of(load_data(INPUTS / "kto-false-label.jsonl")).to_dict()["labelled_bad"] == 2


@pytest.mark.parametrize(
    "record",
    [
        {"messages": [user("<image>Q"), A], "images": ["a.png"]},
        {"question": "Q", "answer": "A", "image": {"bytes": b"\xff", "path": None}},
        {"messages": [Q | {"images": ["a.png"]}, A]},
        {"messages": [user([{"type": "input_audio", "input_audio": {}}, {"type": "text", "text": "Q"}]), A]},
    ],
)
def test_rows_with_media_are_refused_with_a_way_to_drop_them(record):
    with pytest.raises(ToolkitError, match="If the rows make sense without") as caught:
        load_data([record])
    ignore = json.loads(re.search(r"ignore=(\[.*?\])", str(caught.value))[1])
    assert list(load_data([record], ignore=ignore)) == [{"messages": [Q, A]}]


def test_an_empty_list_of_images_is_no_image():
    assert not load_data([{"messages": [Q, A], "images": []}]).origin.warnings()


def test_every_other_key_is_named_and_harmless_ones_quietly():
    part = {"type": "text", "text": "A", "tone": "dry"}
    turns = [Q | {"name": "Kim", "timestamp": 1}, answer([part]) | {"weight": 0.5}]
    data = load_data([{"messages": turns, "id": 7, "source": "web", "correct": False}] * 2)
    (warning,) = data.origin.warnings()
    assert all(
        name in warning for name in ("'correct' of 2 records", "'name' of 2 messages", "'weight'", "'tone' of 2 parts")
    )
    assert "Not trained on: 'timestamp', 'id', 'source'." in repr(data)
    assert len(Report.of(data).to_dict()["unused_fields"]) == 7
    assert not load_data([{"messages": [Q, A], "correct": False}], ignore="Correct").origin.warnings()


def test_unused_columns_the_rejected_side_and_prompts_alone_are_kept():
    records = [{"prompt": f"Q{n}", "chosen": "A", "rejected": f"B{n}", "level": n} for n in range(9)]
    part = load_data(records).shuffle(seed=1).split(test_size=3)[1]
    for row, extras in zip(part, part.extras, strict=True):
        assert (row["messages"][0]["content"], extras["rejected"]) == (
            f"Q{extras['level']}",
            [answer(f"B{extras['level']}")],
        )
    assert load_data(part, system="S").extras == part.extras
    assert list(load_data([{"prompt": "Q", "id": 1}])) == [{"messages": [Q]}]
    alone = load_data([{"prompt": [Q], "answer": "7"}], ignore="answer")
    assert (list(alone), alone.extras) == ([{"messages": [Q]}], [{"answer": "7"}])


@pytest.mark.parametrize(
    ("record", "call"),
    [
        ({"id": "1", "answer_text": "A", "question_text": "Q"}, 'prompt="question_text", response="answer_text"'),
        ({"id": "1", "dialog": [Q, A]}, 'prompt="", response="dialog"'),
        ({"prompt": "Q", "ground_truth": "A", "wrong_answer": "B"}, 'prompt="prompt", response="ground_truth"'),
        ({"prompt": "Q", "response_0": "A", "response_1": "B", "better_response_id": 1}, None),
        ({"id": "1", "name": "n", "items": [{"a": 1}]}, None),
        ({"segments": [{"label": False, "text": "Q"}, {"label": True, "text": "A"}]}, None),
        ({"input_ids": [1, 2], "labels": [1, 2]}, None),
    ],
)
def test_an_error_proposes_only_a_right_call(record, call):
    with pytest.raises(ToolkitError, match="not clear what to train on") as caught:
        load_data([record])
    assert re.findall(r"load_data\(source, (.*?)\)", str(caught.value)) == ([call] if call else [])


def test_nulls_that_arrow_adds_change_no_token():
    import datasets

    file, tokenizer = INPUTS / "tool-arguments-null-filled.jsonl", shipped("qwen2_5")
    records = [json.loads(line) for line in file.read_text().splitlines()]
    pyarrow.parquet.write_table(table := pa.Table.from_pylist(records), "d.parquet")
    sources = [file, "d.parquet", datasets.Dataset.from_list(records), table.to_pandas(), table.to_pylist()]
    assert len({tokens_of(source, tokenizer).fingerprint for source in sources}) == 1
    assert "null" in trained([{"messages": [Q, answer(tide={"port": None})], "tools": TOOLS}])[0]


def test_answers_beyond_max_length_are_counted():
    tokenizer = byte_level(tiny.CHATML)
    tokenized = tokens_of([dialogue(*["Q", "A long one"] * 100)], tokenizer, max_length=500)
    begun = len(re.findall("A", trained_text(tokenizer, tokenized)[0]))
    assert 0 < begun < 100 and tokenized.report.to_dict()["dropped_answers"] == 100 - begun
    assert f"{100 - begun} answers of 100" in " ".join(tokenized.report.warnings())


def test_the_command_names_its_own_flags(capsys):
    file = str(INPUTS / "images-column-ignored.jsonl")
    assert main(["data", file]) and "--ignore images" in capsys.readouterr().err
    assert not main(["data", file, "--ignore", "images"])
