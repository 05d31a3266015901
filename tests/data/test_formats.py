import json
import pickle
import re

import pytest

from nbtoolkit import ToolkitError
from nbtoolkit.data import count_overlap, load_data
from tests.data.forms import chats, write
from tests.data.templates import dialogue
from tests.tiny import chat, colour_rows

PAIR = chat("a", "b")["messages"]


@pytest.mark.parametrize(
    ("record", "row"),
    [
        ({"instruction": "a", "input": "x", "output": "b", "text": "ignored"}, chat("a\n\nx", "b")),
        ({"instruction": "a", "context": "x", "response": "b", "category": "c"}, chat("a\n\nx", "b")),
        ({"instruction": "a", "output": "b", "chosen": "c", "rejected": "d"}, chat("a", "b")),
        ({"prompt": "a", "chosen": PAIR, "rejected": PAIR[:1]}, chat("a", "b")),
        ({"input": "a", "output": "b"}, chat("a", "b")),
        ({"instruction": "c", "output": "d", "history": [["a", "b"]]}, dialogue("a", "b", "c", "d")),
        ({"system": "s", "user": "a", "assistant": "b"}, dialogue("a", "b", system="s")),
        ({"system": "s", "conversations": PAIR}, dialogue("a", "b", system="s")),
        ({"messages": [{"role": "Developer", "content": "s", "x": 1}, *PAIR]}, dialogue("a", "b", system="s")),
        ({"messages": [{"role": "system", "content": "s"}, {"role": "pretraining", "content": "t"}]}, {"text": "t"}),
        ({"question": "a", "answer": "b", "tools": "hammer", "history": "none", "conversation": 7}, chat("a", "b")),
        ({"question": "a", "answer": json.dumps(PAIR)}, chat("a", json.dumps(PAIR))),
        ({"text": "t", "id": 1, "url": "u"}, {"text": "t"}),
    ],
)
def test_record_formats_are_detected(record, row):
    assert list(load_data([record])) == [row]


def test_tool_fields_are_kept():
    call = {"id": "1", "type": "function", "function": {"name": "f", "arguments": '{"x": 1}'}}
    messages = [
        PAIR[0],
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "content": "2", "tool_call_id": "1"},
        PAIR[1],
    ]
    row = {"messages": messages, "tools": [{"type": "function", "function": {"name": "f"}}]}
    assert list(load_data(load_data([row]).save("d.jsonl"))) == [row]


def test_what_cannot_be_trained_on_is_not_dropped_silently():
    with pytest.raises(ToolkitError, match=r"row 0: message 1 has a part of type 'video_url'"):
        load_data([chat([{"type": "video_url", "video_url": {"url": "x"}}], "b")])


def test_a_dropped_input_and_a_structured_answer_are_named():
    alpaca = [{"instruction": "a", "input": "x", "output": "b"}]
    (warning,) = load_data(alpaca, prompt="instruction").origin.notes
    assert list(eval(f"load_data({alpaca}, {warning.partition('; ')[2].removesuffix(' includes it.')})")) == list(
        load_data(alpaca)
    )
    assert not load_data(alpaca).origin.notes
    assert "as JSON text" in repr(load_data([{"question": "a", "answers": {"text": ["b"]}}]))


@pytest.mark.parametrize("order", [1, -1])
def test_another_field_never_stands_in_for_a_missing_answer(order):
    records = [{"instruction": "a", "category": "c"}, {"instruction": "a", "response": "b", "category": "c"}]
    assert list(load_data(records[::order])) == chats([("a", ""), ("a", "b")])[::order]
    assert (
        list(load_data([{"text": "a"}, {"text": "a", "label": 1}][::order])) == chats([("a", ""), ("a", "1")])[::order]
    )


def test_formats_can_be_mixed():
    records = [chat("a", "b"), {"text": "t"}, {"Prompt": "c", "Response": "d"}, {"question": "e", "answer": "f"}]
    assert list(load_data(records)) == [chat("a", "b"), {"text": "t"}, chat("c", "d"), chat("e", "f")]


@pytest.mark.parametrize(
    ("options", "row"),
    [
        ({"prompt": "ticket title", "response": "TEAM"}, chat("T", "cards")),
        ({"prompt": "{Ticket Title}: {body}", "response": "team"}, chat("T: {team}", "cards")),
        ({"prompt": "body", "response": '{"a": {"team": "{team}"}}'}, chat("{team}", '{"a": {"team": "cards"}}')),
        ({"prompt": "body", "response": '{{"team": "{team}"}}'}, chat("{team}", '{"team": "cards"}')),
        (
            {"prompt": "body", "response": "team", "system": "Use {json}."},
            dialogue("{team}", "cards", system="Use {json}."),
        ),
        ({"prompt": "body", "response": "team", "system": "Ticket Title"}, dialogue("{team}", "cards", system="T")),
        ({"prompt": "", "response": "team"}, {"text": "cards"}),
    ],
)
def test_columns_and_templates(options, row):
    assert list(load_data(write("d.csv", "Export\nTicket Title;body;team\nT;{team};cards\n"), **options)) == [row]


def test_conversations_under_another_name():
    assert list(load_data([{"dialog": PAIR}], prompt="", response="dialog")) == [chat("a", "b")]


def test_a_system_prompt_replaces_the_rows_own():
    data = load_data([dialogue("a", "b", system="old"), chat("c", "d")])
    assert data.system is None and data[:1].system == "old" and load_data(data) is data
    assert load_data(data, system="new").system == "new"
    assert load_data([{"messages": [{"role": "system", "content": "s"}]}], system="").system is None


@pytest.mark.parametrize(
    "header", ["english,french", "text,french", "prompt,question,answer", "prompt,answer,response", 'size 5",a\\b']
)
def test_unclear_columns_are_listed_with_a_call_that_works(header):
    write("d.csv", f"{header}\n{header.upper().replace(',', '!,')}!\n")
    with pytest.raises(ToolkitError, match=re.escape(", ".join(map(repr, header.split(","))))) as caught:
        load_data("d.csv")
    call = str(caught.value).partition("as in ")[2].partition(", or with")[0]
    assert len(eval(call)) == 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"prompt": "qestion"}, "no column 'qestion' for prompt=. The columns are 'question', 'answer'"),
        ({"response": "{answer} {typo}"}, "no column 'typo' for response="),
        ({"prompt": "{question} {answer.text}"}, "no column 'answer.text' for prompt="),
        ({"system": "{question} {typo}"}, "no column 'typo' for system="),
        ({"prompt": 0}, "must be text"),
        ({"on_error": "ignore"}, "Choose from: raise, skip"),
    ],
)
def test_wrong_arguments(options, message):
    with pytest.raises(ToolkitError, match=message):
        load_data([{"question": "a", "answer": "b"}], **options)


@pytest.mark.parametrize("source", [None, 7, b"bytes", "", [], "https://example.com/d.csv", [[1, 2]]])
def test_wrong_sources(source):
    with pytest.raises(ToolkitError):
        load_data(source)


def test_split_shuffle_and_slices():
    rows = colour_rows()
    data = load_data(rows)
    assert data[-1] == rows[-1] and list(data[3:9:2]) == rows[3:9:2] and len(data[:0]) == 0
    train, test = data.split(test_size=0.25, seed=1)
    assert (len(train), len(test), count_overlap(train, test)) == (18, 6, 0)
    assert list(test) == [row for row in rows if row not in list(train)]
    assert test == data.split(test_size=6, seed=1)[1] != data.split(test_size=6, seed=2)[1]
    assert list(data.shuffle()) != rows and sorted(data.shuffle(), key=rows.index) == rows
    assert count_overlap(data[:10], data[7:]) == 3 and pickle.loads(pickle.dumps(data)) == data


def test_habits_from_datasets_get_advice():
    data = load_data(colour_rows())
    with pytest.raises(ToolkitError, match="no columns"):
        data["messages"]
    with pytest.raises(ToolkitError, match="train, test = "):
        load_data(data.split())


@pytest.mark.parametrize("test_size", [0, 24, 1.0, -0.1, "half", True])
def test_a_split_must_leave_rows_on_both_sides(test_size):
    with pytest.raises(ToolkitError, match="cannot split 24 rows"):
        load_data(colour_rows()).split(test_size=test_size)


def test_the_saved_form_without_extras_is_plain_json_lines():
    path = load_data([{"q": "é", "a": "b"}]).save("out/d.jsonl", extras=False)
    assert path.read_text(encoding="utf-8") == json.dumps(chat("é", "b"), ensure_ascii=False) + "\n"
    with pytest.raises(ToolkitError, match=r"ends in \.jsonl"):
        load_data(path).save("d.csv")


def test_reprs_keep_text_as_text():
    data = load_data([{"<b>": "<script>\x1b[2J", "answer": "b"}], prompt="<b>")
    assert "<script>" not in data._repr_html_() and "<b>" not in data._repr_html_()
    assert "<script>\\x1b[2J" in repr(data)
