"""Records as other tools write them become the rows that they mean."""

import json
from pathlib import Path

import pandas as pd
import pytest

from nbtoolkit import ToolkitError
from nbtoolkit.data import ChatFormat, Prompts, load_data
from nbtoolkit.data.chat.pairs import sides_of
from nbtoolkit.data.chat.prompts import reward_columns
from tests import tiny
from tests.data.shipped import TOOLS, answer, shipped, user
from tests.data.templates import byte_level, dialogue, tokens_of, trained_text

INPUTS = Path(__file__).with_name("inputs")
Q, A = user("Q"), answer("A")
SYSTEM = {"role": "system", "content": "S"}
CONTEXT = {"weight": 0}


def spelled(port):
    return json.dumps({"name": "tide", "arguments": {"port": port}})


def calling(*ports, text=""):
    return answer(text) | {"tool_calls": [{"type": "function", "function": json.loads(spelled(one))} for one in ports]}


def tool(text):
    return {"role": "tool", "content": text}


def messages_of(record, **options):
    (row,) = load_data([record], **options)
    return row["messages"]


def texts(messages):
    return [message["content"] for message in messages]


def records_of(name):
    text = (INPUTS / name).read_text()
    return json.loads(text) if name.endswith(".json") else list(map(json.loads, text.splitlines()))


@pytest.mark.parametrize(
    "options",
    [{}, {"prompt": "instruction"}, {"prompt": "instruction", "response": "output"}, {"response": "output"}],
)
def test_history_is_read_whichever_columns_are_named(options):
    data = load_data(INPUTS / "history-dropped-with-prompt.jsonl", **options)
    assert list(data) == [dialogue("When is the first ferry?", "At eight.", "And on Sundays?", "At ten.")]


@pytest.mark.parametrize("history", [[["Q", "A"]], '[["Q", "A"]]', [Q, A], [{"user": "Q", "bot": "A"}]])
def test_history_in_each_form_stands_before_a_template_and_before_a_prompt_alone(history):
    record = {"ask": "R", "say": "B", "history": history}
    assert messages_of(record, prompt="Now {ask}", response="say") == [Q, A, user("Now R"), answer("B")]
    assert messages_of(record, prompt="ask", response="") == [Q, A, user("R")]


def test_a_history_that_is_no_conversation_is_named():
    data = load_data([{"ask": "R", "say": "B", "history": ["flu", "gout"]}], prompt="ask", response="say")
    assert list(data) == [dialogue("R", "B")]
    assert "'history' of 1 record" in data.origin.warnings()[0]


@pytest.mark.parametrize(
    "system",
    [
        [{"text": "S"}],
        [{"text": "S"}, {"cachePoint": {"type": "default"}}],
        [{"type": "text", "text": "S", "cache_control": {"type": "ephemeral"}}],
        '[{"text": "S"}]',
        {"text": "S"},
        {"parts": [{"text": "S"}]},
        ["S"],
        SYSTEM,
        [SYSTEM],
    ],
)
def test_a_system_prompt_in_parts_is_its_text(system):
    assert messages_of({"system": system, "messages": [Q, A]}) == [SYSTEM, Q, A]


@pytest.mark.parametrize("system", ['{"type": "object"}', '["a", "b"]', "[INFO] Be brief.", '[{"name": "Kim"}]'])
def test_a_system_prompt_that_is_other_json_stays_as_written(system):
    assert load_data([{"system": system, "messages": [Q, A]}]).system == system


def test_bedrock_records_with_tools_and_reasoning():
    assert load_data(INPUTS / "system-list-as-json.jsonl").system == "Be brief."
    thought = {"reasoningContent": {"reasoningText": {"text": "hm"}}}
    use = {"toolUse": {"toolUseId": "call00000", "name": "tide", "input": {"port": "N"}}}
    outcome = {"toolResult": {"toolUseId": "call00000", "content": [{"json": {"at": 9}}]}}
    function = TOOLS[0]["function"]
    spec = {"name": "tide", "description": function["description"], "inputSchema": {"json": function["parameters"]}}
    record = {
        "messages": [Q, answer([thought, use]), user([outcome]), A],
        "toolConfig": {"tools": [{"toolSpec": spec}]},
    }
    messages = [Q, answer("", "hm", tide={"port": "N"}), tool('{"at": 9}') | {"tool_call_id": "call00000"}, A]
    assert list(load_data([record])) == [{"messages": messages, "tools": TOOLS[:1]}]


def test_consecutive_calls_are_trained_as_one_turn():
    data = load_data(INPUTS / "consecutive-calls-split.jsonl")
    assert data[0]["messages"][1:4] == [calling("Northby", "Southby"), tool("high"), tool("low")]
    tokenizer = shipped("qwen3")
    first_turn = trained_text(tokenizer, tokens_of(data, tokenizer))[0].partition("<|im_end|>")[0]
    assert first_turn.count("<tool_call>") == 2


@pytest.mark.parametrize(
    ("turns", "joined"),
    [
        ([calling("N"), calling("S")], [calling("N", "S")]),
        ([answer("Wait."), {"role": "tool_call", "content": spelled("N")}], [calling("N", text="Wait.")]),
        (
            [{"from": "function_call", "value": f"<think>{port}?</think>{spelled(port)}"} for port in "NS"],
            [calling("N", "S") | {"reasoning_content": "N?\n\nS?"}],
        ),
        ([{"type": "function_call"} | json.loads(spelled(port)) for port in "NS"], [calling("N", "S")]),
        ([calling("N"), tool("9"), calling("S")], [calling("N"), tool("9"), calling("S")]),
        ([calling("N") | CONTEXT, calling("S")], [calling("N") | CONTEXT, calling("S")]),
        ([A, answer("B")], [A, answer("B")]),
    ],
)
def test_which_messages_are_one_turn(turns, joined):
    assert messages_of({"messages": [Q, *turns]}) == [Q, *joined]


@pytest.mark.parametrize("options", [{}, {"prompt": "query", "response": "answers"}])
def test_answers_beside_tools_are_calls(options):
    data = load_data(INPUTS / "xlam-answers.jsonl", **options)
    assert data[0]["messages"] == [user("High tide in Oslo?"), calling("Oslo")]
    assert data.kinds.calls
    assert not data.origin.warnings()


@pytest.mark.parametrize(
    ("cell", "tools", "message"),
    [
        (spelled("N"), TOOLS, calling("N")),
        ([json.loads(spelled(port)) for port in "NS"], TOOLS, calling("N", "S")),
        (calling("N")["tool_calls"], json.dumps(TOOLS), calling("N")),
        ("[]", TOOLS, answer("")),
        ('[{"name": "Kim", "age": 3}]', TOOLS, answer('[{"name": "Kim", "age": 3}]')),
        (spelled("N"), None, answer(spelled("N"))),
    ],
)
def test_only_calls_to_offered_tools_stop_being_text(cell, tools, message):
    assert messages_of({"query": "Q", "answers": cell, "tools": tools}) == [Q, message]


@pytest.mark.parametrize("name", ["gemma4", "gptoss", "qwen3"])
def test_the_model_sees_the_parameters_of_xlams_tools(name):
    tokenizer = shipped(name)
    assert "The port" in tokenizer.decode(tokens_of(INPUTS / "xlam-answers.jsonl", tokenizer)[0].input_ids)


def test_typed_parts_with_values():
    messages = load_data(INPUTS / "typed-value-tool-call.jsonl")[0]["messages"]
    thought = {"reasoning_content": "The tide tool knows."}
    assert messages[1:] == [calling("Oslo") | thought, tool("09:10"), answer("At 09:10.")]
    call = answer([{"type": "tool_call", "value": f"[{spelled('N')}, {spelled('S')}]"}]) | {"loss_weight": 0.0}
    outcome = tool([{"type": "tool_response", "value": {"at": 9}}])
    assert messages_of({"messages": [Q, call, outcome]}) == [Q, calling("N", "S") | CONTEXT, tool('{"at": 9}')]


def test_a_call_and_its_result_inside_one_answer_keep_their_order():
    parts = [
        {"type": "tool_use", "name": "tide", "input": {"port": "N"}},
        {"type": "tool_result", "content": "9"},
        {"type": "text", "text": "A"},
    ]
    assert messages_of({"messages": [Q, answer(parts)]}) == [Q, calling("N"), tool("9"), A]


def test_a_tree_under_a_key_is_its_best_thread():
    data = load_data(INPUTS / "tree-under-prompt.jsonl")
    assert list(data) == [dialogue(f"What should I pack for {city}?", "A light coat.") for city in ("Oslo", "Lima")]
    assert "rank" not in data.origin.unused
    tree = records_of("tree-under-prompt.jsonl")[0]
    for reply, rank in zip(tree["prompt"]["replies"], (1.0, 0.0), strict=True):
        reply["rank"] = rank
    assert messages_of(tree)[-1] == answer("No idea.")


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("tree-under-prompt.jsonl", {}),
        ("chatgpt-export.json", {}),
        ("label-studio-spans.json", {"prompt": "text", "response": "labels"}),
    ],
)
def test_an_export_of_one_record_is_not_taken_for_a_wrapper(name, options):
    Path("one.json").write_text(json.dumps(records_of(name)[:1]))
    assert load_data("one.json", **options) == load_data(INPUTS / name, **options)[:1]


def chatgpt(*messages):
    """A conversation in which each message follows the one before."""
    nodes = {"0": {"parent": None, "children": ["1"], "message": None}}
    for number, (role, content, more) in enumerate(messages, 1):
        content = {"content_type": "text", "parts": [content]} if isinstance(content, str) else content
        message = {"author": {"role": role}, "content": content, "recipient": "all"} | more
        nodes[str(number)] = {"parent": str(number - 1), "children": [], "message": message}
    return {"title": "T", "mapping": nodes, "current_node": str(len(messages))}


def test_a_chatgpt_conversation_ends_at_its_current_node():
    data = load_data(INPUTS / "chatgpt-export.json")
    assert list(data) == [dialogue(f"What should I pack for {city}?", "A light coat.") for city in ("Oslo", "Lima")]
    record = chatgpt(("user", "Q", {}), ("assistant", "A", {}), ("assistant", "regenerated", {}))
    record["mapping"]["3"]["parent"] = "1"
    assert messages_of(record) == [Q, answer("regenerated")]
    assert messages_of(record | {"current_node": "2"}) == [Q, A]
    with pytest.raises(ToolkitError, match=r"row 1: the conversation's 'current_node', '9', is not in"):
        load_data([record, record | {"current_node": "9"}])
    record["mapping"]["1"]["parent"] = "3"
    with pytest.raises(ToolkitError, match="its own ancestor"):
        load_data([record])


def test_chatgpts_instructions_thoughts_and_tools():
    hidden = {"metadata": {"is_visually_hidden_from_conversation": True}}
    record = chatgpt(
        ("system", "", hidden),
        ("user", {"content_type": "user_editable_context", "user_instructions": "S"}, hidden),
        ("user", "Q", {}),
        ("assistant", {"content_type": "thoughts", "thoughts": [{"summary": "Adding", "content": "hm"}]}, {}),
        ("assistant", {"content_type": "reasoning_recap", "content": "Thought for 2s"}, {}),
        ("assistant", {"content_type": "code", "text": "1+1"}, {"recipient": "python"}),
        ("tool", {"content_type": "execution_output", "text": "2"}, {}),
        ("assistant", "A", {}),
    )
    call = {"type": "function", "function": {"name": "python", "arguments": {"input": "1+1"}}}
    assert messages_of(record) == [SYSTEM, Q, answer("", "hm") | {"tool_calls": [call]}, tool("2"), A]


PICTURE = {"content_type": "multimodal_text", "parts": [{"content_type": "image_asset_pointer"}, "Q"]}


@pytest.mark.parametrize(
    ("record", "options"),
    [
        ({"name": "Q", "kind": "A", "image": "a.png"}, {"prompt": "name", "response": "kind"}),
        ({"name": "Q", "kind": "A", "image_1": "a.png"}, {"prompt": "name", "response": "kind"}),
        ({"question": "Q", "answer": "A", "image": "a.png"}, {"response": "answer"}),
        ({"messages": [user([{"image": {"format": "png"}}, {"text": "Q"}]), A]}, {}),
        ({"messages": [user([{"inlineData": {"mimeType": "image/png", "data": "AA=="}}, {"text": "Q"}]), A]}, {}),
        (chatgpt(("user", PICTURE, {}), ("assistant", "A", {})), {}),
    ],
)
def test_an_image_is_an_error_until_it_is_ignored(record, options):
    with pytest.raises(ToolkitError, match="If the rows make sense without"):
        load_data([record], **options)
    assert messages_of(record, ignore="images", **options) == [Q, A]


def entities(city):
    return json.dumps([{"text": "Ann Example", "label": "PER"}, {"text": city, "label": "LOC"}])


@pytest.mark.parametrize(
    "options", [{}, {"prompt": "text", "response": "labels"}, {"prompt": "text", "response": "label"}]
)
def test_a_labelled_document_is_answered_by_its_entities(options):
    data = load_data(INPUTS / "label-studio-spans.json", **options)
    assert list(data) == [dialogue(f"Ann Example flew to {city}.", entities(city)) for city in ("Oslo", "Lima")]


def task(text, *annotations):
    return {"id": 1, "data": {"text": text}, "annotations": list(annotations)}


def test_tasks_without_spans_and_skipped_ones():
    labelled = records_of("label-studio-spans.json")[0]
    labelled["annotations"][0]["result"].reverse()
    labelled["annotations"].append({"result": [], "was_cancelled": True})
    data = load_data([task("Rain.", {"result": []}), labelled, task("Not done.")], prompt="text", response="labels")
    assert list(data) == [dialogue("Rain.", "[]"), dialogue("Ann Example flew to Oslo.", entities("Oslo"))]
    assert "no annotation yet" in " ".join(data.origin.warnings())


@pytest.mark.parametrize(
    ("kind", "value", "response"),
    [
        ("choices", {"choices": ["A"]}, None),
        ("choices", {"choices": ["A"]}, "choices"),
        ("textarea", {"text": ["A"]}, "sentiment"),
    ],
)
def test_other_controls_of_a_task(kind, value, response):
    result = {"from_name": "sentiment", "to_name": "text", "type": kind, "value": value}
    assert messages_of(task("Q", {"result": [result]}), response=response) == [Q, A]


@pytest.mark.parametrize(
    "spans",
    [
        [{"start": 20, "end": 24, "label": "LOC"}, {"start": 0, "end": 11, "label": "PER"}],
        [{"start_offset": 0, "end_offset": 11, "label": "PER"}, {"start_offset": 20, "end_offset": 24, "label": "LOC"}],
        [{"start": 0, "end": 11, "text": "Ann Example", "label": "PER"}, {"start": 20, "end": 24, "label": "LOC"}],
    ],
)
def test_spans_beside_a_document(spans):
    records = [{"text": "Rain.", "spans": []}, {"text": "Ann Example flew to Oslo.", "spans": spans}]
    data = load_data(records, prompt="text", response="label")
    assert list(data) == [dialogue("Rain.", "[]"), dialogue("Ann Example flew to Oslo.", entities("Oslo"))]


@pytest.mark.parametrize("around", [{}, {"id": "7"}])
def test_the_languages_of_a_translation_are_listed_and_can_be_named(around):
    records = [around | record for record in records_of("translation-object.jsonl")]
    with pytest.raises(ToolkitError, match="'en', 'de'") as caught:
        load_data(records)
    assert caught.value.columns == [*around, "en", "de"]
    assert load_data(records, prompt="de", response="en")[0] == dialogue("Guten Morgen", "Good morning")
    assert texts(load_data(records, prompt="de", response="")[0]["messages"]) == ["Guten Morgen"]


def test_a_file_of_one_translation_is_one_record(tmp_path):
    file = tmp_path / "one.jsonl"
    file.write_text(json.dumps(records_of("translation-object.jsonl")[0]))
    with pytest.raises(ToolkitError, match="The columns are 'en', 'de'"):
        load_data(file)
    assert list(load_data(file, prompt="de", response="en")) == [dialogue("Guten Morgen", "Good morning")]


def test_label_studios_tasks_are_read_from_a_table_of_arrays(tmp_path):
    tasks = json.loads((INPUTS / "label-studio-spans.json").read_text())
    pd.DataFrame(tasks).to_parquet(tmp_path / "tasks.parquet")
    columns = {"prompt": "text", "response": "labels"}
    assert load_data(pd.read_parquet(tmp_path / "tasks.parquet"), **columns) == load_data(tasks, **columns)


def pair_of(record):
    sides = sides_of(load_data([record]))
    return sides.chosen[0]["messages"], sides.rejected[0]["messages"]


BEFORE = [SYSTEM, user("Hi"), answer("Hello"), Q]


@pytest.mark.parametrize(
    "record",
    [
        {"messages": [*BEFORE, A], "rejected_response": "B"},
        {"messages": [*BEFORE, A], "rejected_response": [answer("B")]},
        {"messages": [*BEFORE, A], "rejected_messages": [*BEFORE, answer("B")]},
        {"messages": [*BEFORE, A], "rejected_messages": json.dumps([*BEFORE[1:], answer("B")])},
        {"system": "S", "history": [["Hi", "Hello"]], "query": "Q", "response": "A", "rejected_response": "B"},
        {"prompt": BEFORE, "chosen": [Q, A], "rejected": [Q, answer("B")]},
    ],
)
def test_the_last_answer_is_the_chosen_one(record):
    prompt = [SYSTEM, user("Hi"), answer("Hello") | CONTEXT, Q]
    assert pair_of(record) == ([*prompt, A], [*prompt, answer("B")])


@pytest.mark.parametrize("prompt", ["Hi", "Q", "S", "user: Hi, bot: Hello, user: Q", "Human: Hi\nAssistant:"])
def test_a_prompt_that_the_answer_repeats_is_there_once(prompt):
    assert messages_of({"prompt": prompt, "completion": [*BEFORE, A]}) == [*BEFORE, A]


def test_what_the_answer_does_not_repeat_of_the_prompt_is_kept():
    assert messages_of({"prompt": [SYSTEM], "completion": [Q, A]}) == [SYSTEM, Q, A]
    assert messages_of({"prompt": "Q", "context": "C", "completion": [Q, A]}) == [user("Q\n\nC"), A]
    record = {"prompt": [Q, calling("N")], "completion": [tool("9"), A]}
    assert messages_of(record) == [Q, calling("N") | CONTEXT, tool("9"), A]


def test_sft_still_trains_every_answer_beside_a_rejected_one():
    data = load_data([{"messages": [*BEFORE, A], "rejected_messages": [*BEFORE, answer("B")]}])
    assert list(data) == [{"messages": [*BEFORE, A]}]
    assert not data.origin.warnings()
    assert len(sides_of(load_data(INPUTS / "rejected-response-beside-messages.jsonl")).rows) == 4


@pytest.mark.parametrize("flag", [True, "false", 3, [{"by": "Kim"}]])
def test_a_flag_named_rejected_is_no_answer(flag):
    with pytest.raises(ToolkitError, match=r"no row of the list has both"):
        pair_of({"messages": [Q, A], "rejected": flag})


def test_sides_that_differ_first_in_a_call_are_compared_from_there():
    chosen, rejected = ([Q, calling(port), tool("9"), A] for port in "NS")
    assert pair_of({"chosen": chosen, "rejected": rejected}) == (chosen, rejected)


@pytest.mark.parametrize("chosen", ["Hello!", '{"a": 1}', "[1] Yes.", {"a": 1}, [A], A])
def test_a_pair_without_its_prompt_says_so(chosen):
    with pytest.raises(ToolkitError, match=r"the pair has no prompt: 'chosen' is only an answer.*'topic'") as caught:
        load_data([{"topic": "t", "chosen": chosen, "rejected": "Go away."}])
    assert caught.value.columns == ["topic", "chosen", "rejected"]
    with pytest.raises(ToolkitError, match="row 1: the pair has no prompt"):
        load_data([{"prompt": "Q", "chosen": chosen, "rejected": "B"}, {"chosen": chosen, "rejected": "B"}])


@pytest.mark.parametrize("value", [2, 1.5, True, ["a", "b"], {"x": 1}, "2"])
def test_rewards_get_the_answer_with_its_own_type(value):
    data = load_data([{"prompt": [Q], "answer": value}])
    for rows in (data, load_data(data, system="S"), data.shuffle()):
        (columns,) = reward_columns(rows)
        assert columns == {"answer": value, "expected": value if isinstance(value, str) else json.dumps(value)}
        assert type(columns["answer"]) is type(value)


def test_exact_match_gets_text_whatever_the_answers_column_is_called():
    assert reward_columns(load_data(INPUTS / "grpo-answer-becomes-text.jsonl"))[0] == {"answer": 2, "expected": "2"}
    assert reward_columns(load_data([{"prompt": "Q", "expected": 2}], response="expected")) == [{"expected": "2"}]


def test_rewards_get_the_columns_of_a_template_and_its_runs_stay_the_same():
    data = load_data([{"numbers": [1, 2], "goal": 3}], prompt="Make {goal} of {numbers}.", response="")
    assert reward_columns(data) == [{"goal": 3, "numbers": [1, 2]}]
    chat = ChatFormat(byte_level(tiny.CHATML))
    filled_in = load_data([{"prompt": "Make 3 of [1, 2]."}])
    assert len({Prompts(one, chat, answer_tokens=4, most_tokens=None).fingerprint for one in (data, filled_in)}) == 1
