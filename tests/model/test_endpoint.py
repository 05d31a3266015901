"""An Endpoint against a stand-in server, and a Teacher's kept answers."""

import json
import threading
import traceback
from pathlib import Path

import pytest

import nbtoolkit as nbt
from nbtoolkit.data.messages import say
from nbtoolkit.events import Progress, ignore
from nbtoolkit.model.endpoint import Manner, NoAnswer
from nbtoolkit.model.generation import Conversation
from nbtoolkit.model.teachers import Teacher, object_schema
from tests import pipeline
from tests.endpoints import THROTTLED, Raw, completion, needs_openai, serving

pytestmark = needs_openai
KEY = "sk-0123456789-secret"
CITY = object_schema(city={"type": "string", "maxLength": 5})


def ask(teacher, prompts, progress=ignore, **options):
    conversations = [Conversation([say("user", prompt)]) for prompt in prompts]
    return teacher.ask(conversations, [40] * len(prompts), progress, **options)


def test_requests_run_together_and_come_back_in_order():
    together = threading.Barrier(4, timeout=30)

    def reply(asked):
        together.wait()
        return asked.prompt.upper()

    prompts = [f"p{number}" for number in range(12)]
    events = pipeline.Events()
    with serving(reply) as server:
        answers = nbt.generate(server.endpoint(concurrency=4), prompts, max_new_tokens=10, progress=events)
    assert answers == [prompt.upper() for prompt in prompts]
    assert "12 requests to stand-in" in events[0].message and "up to 120 to write" in events[0].message


def test_an_answer_has_its_parts():
    call = {"id": "1", "type": "function", "function": {"name": "tide", "arguments": '{"port": "Hull"}'}}
    replies = {
        "think": completion("Yes", reasoning_content="Hm"),
        "tags": "<think>Hm</think> Yes",
        "cut": completion("Ye", "length"),
        "call": completion(None, "tool_calls", tool_calls=[call]),
    }
    with serving(lambda asked: replies[asked.prompt]) as server:
        think, tags, cut, called = nbt.generate(server.endpoint(), list(replies), progress=None)
    assert (think.reasoning, think.content) == (tags.reasoning, tags.content) == ("Hm", "Yes")
    assert cut.was_cut and not think.was_cut
    assert called.tool_calls[0]["function"]["arguments"] == {"port": "Hull"}


def test_a_schema_is_sent_and_held_to():
    replies = {"a": {"city": "Hull"}, "b": {"town": "Hull"}, "c": completion('{"ci', "length")}
    with serving(lambda asked: {"label": "no"} if "label" in asked.fields else replies[asked.prompt]) as server:
        assert json.loads(nbt.generate(server.endpoint(), "a", schema=CITY, progress=None)) == {"city": "Hull"}
        for prompt, error in [("b", "does not fit the schema"), ("c", "ran out of tokens")]:
            with pytest.raises(nbt.ToolkitError, match=error):
                nbt.generate(server.endpoint(), prompt, schema=CITY, progress=None)
        assert nbt.classify(server.endpoint(), ["Rain?"], ["yes", "no"], progress=None) == ["no"]
    assert server.requests[-1].fields["label"]["enum"] == ["yes", "no"]


def test_nothing_of_the_environment_is_sent_and_nothing_goes_elsewhere(monkeypatch):
    with serving() as server, serving() as other:
        for name in ("API_KEY", "ADMIN_KEY", "ORG_ID", "PROJECT_ID"):
            monkeypatch.setenv(f"OPENAI_{name}", "ambient")
        monkeypatch.setenv("OPENAI_CUSTOM_HEADERS", "X-Team: ambient\nAuthorization: ambient")
        for name in ("OPENAI_BASE_URL", "HTTP_PROXY", "http_proxy", "ALL_PROXY"):
            monkeypatch.setenv(name, other.url)
        for name in ("NO_PROXY", "no_proxy"):
            monkeypatch.delenv(name, raising=False)
        monkeypatch.setenv("MY_KEY", KEY)
        nbt.generate(server.endpoint(), "a", progress=None)
        nbt.generate(server.endpoint(key_variable="MY_KEY"), "a", progress=None)
        server.reply = lambda asked: Raw(307, "", {"Location": other.url + "/chat/completions"})
        with pytest.raises(nbt.ToolkitError, match="Redirects are not followed"):
            nbt.generate(server.endpoint(), "a", progress=None)
    assert [asked.headers.get("authorization") for asked in server.requests] == [None, f"Bearer {KEY}", None]
    assert "ambient" not in repr(server.requests) and not other.requests


def test_the_key_is_in_no_error_and_no_file(monkeypatch):
    monkeypatch.setenv("MY_KEY", KEY)
    with serving(lambda asked: asked.headers["authorization"]) as server:
        endpoint = server.endpoint(key_variable="MY_KEY")
        ask(Teacher(endpoint, "runs"), ["a"])
        server.reply = lambda asked: Raw(401, {"error": {"message": f"Wrong key {KEY}"}})
        mistakes = [
            lambda: nbt.generate(endpoint, "a", progress=None),
            lambda: server.endpoint(key_variable=KEY),
            lambda: nbt.Endpoint(server.url.replace("//", f"//me:{KEY}@"), "m"),
            lambda: nbt.Endpoint(f"{server.url}?key={KEY}", "m"),
            lambda: nbt.generate(server.endpoint(key_variable="NO_SUCH_KEY"), "a", progress=None),
        ]
        for mistake in mistakes:
            with pytest.raises(nbt.ToolkitError, match="key") as caught:
                mistake()
            assert KEY not in "".join(traceback.format_exception(caught.value))
    (file,) = Path("runs").rglob("*.jsonl")
    assert "Bearer" in file.read_text() and KEY not in file.read_text() + repr(endpoint)


def test_throttling_is_waited_out_and_a_failed_request_is_asked_again():
    throttles = [THROTTLED, THROTTLED]
    bad = {"html": Raw(200, "<html>"), "none": Raw(200, {"choices": []}), "long": Raw(400, {"error": "too long"})}

    def reply(asked):
        if asked.prompt == "hang":
            server.closing.wait()
        return throttles.pop() if throttles else bad.get(asked.prompt, "fine")

    with serving(reply) as server:
        assert ask(Teacher(server.endpoint(), "runs"), ["a"]) == ["fine"]
        answers = ask(Teacher(server.endpoint(timeout=1, retries=0), "runs"), ["a", "hang", *bad])
        assert [isinstance(answer, NoAnswer) for answer in answers] == [False, True, True, True, True]
        assert "within 1 s" in answers[1].cause and "too long" in answers[4].cause
        server.requests.clear()
        server.reply = lambda asked: "mended"
        assert ask(Teacher(server.endpoint(), "runs"), ["a", *bad, "html"]) == ["fine", *["mended"] * 4]
        assert len(server.requests) == 3

        server.reply = lambda asked: Raw(400, {"error": {"message": "no such field"}})
        with pytest.raises(nbt.ToolkitError, match="no such field"):
            ask(Teacher(server.endpoint(), None), list(map(str, range(200))))
        assert len(server.requests) < 100


def test_requests_that_always_fail_do_not_stop_the_job_or_its_repeat():
    prompts = ["good", "broken"] * 9 + ["long"] * 9 + ["good"]
    replies = {"good": "fine", "broken": Raw(500), "long": Raw(400, {"error": "too long"})}
    numbered = [f"{prompt} {number}" for number, prompt in enumerate(prompts)]
    with serving(lambda asked: replies[asked.prompt.split()[0]]) as server:
        for _ in range(2):
            answers = ask(Teacher(server.endpoint(retries=0, concurrency=1), "runs"), numbered)
            assert [answer == "fine" for answer in answers] == [prompt == "good" for prompt in prompts]


def test_a_teacher_may_write_fewer_items_than_asked_for_but_no_others():
    schema = object_schema(cities={"type": "array", "items": {"type": "string"}, "minItems": 3})
    replies = {"few": {"cities": ["Hull"], "note": "No more."}, "other": {"cities": [1, 2, 3]}}
    with serving(lambda asked: replies[asked.prompt]) as server:
        few, other = ask(Teacher(server.endpoint(), None), list(replies), manner=Manner(schema))
        assert json.loads(few)["cities"] == ["Hull"] and isinstance(other, NoAnswer)
        with pytest.raises(nbt.ToolkitError, match="does not fit the schema"):
            nbt.generate(server.endpoint(), "few", schema=schema, progress=None)


def test_fields_that_a_reasoning_model_refuses_are_replaced():
    def reply(asked):
        for field in asked.body.keys() & {"max_tokens", "temperature"}:
            return Raw(400, {"error": {"message": "No", "param": field, "code": "unsupported_parameter"}})
        has_room = asked.body["max_completion_tokens"] > 1000
        return "fine" if has_room else completion("", "length")

    events = pipeline.Events()
    with serving(reply) as server:
        assert ask(Teacher(server.endpoint(), None), ["a"], events) == ["fine"]
    assert "takes no temperature" in events.notes


def test_an_interrupt_drops_the_open_requests_and_loses_no_answer():
    def reply(asked):
        if int(asked.prompt) >= 5:
            server.closing.wait()
        return asked.prompt

    def interrupt(event):
        if isinstance(event, Progress) and event.done == 5:
            raise KeyboardInterrupt

    prompts = list(map(str, range(20)))
    with serving(reply) as server:
        with pytest.raises(KeyboardInterrupt):
            ask(Teacher(server.endpoint(concurrency=2), "runs"), prompts, interrupt)
        (file,) = Path("runs").rglob("*.jsonl")
        file.write_text(file.read_text() + '{"format": 1, "requ')
        server.reply = lambda asked: "later"
        assert ask(Teacher(server.endpoint(), "runs"), prompts) == [*prompts[:5], *["later"] * 15]


def test_a_model_is_a_teacher_whose_answers_hold_for_its_own_weights(tiny_model):
    pytest.importorskip("llguidance")
    model = pipeline.loaded(tiny_model())
    answers = ask(Teacher(model, "runs"), ["a", "b", "long " * 9000], manner=Manner(CITY))
    assert "city" in json.loads(answers[0].content) and isinstance(answers[2], NoAnswer)
    with model.reserved("training"):
        assert ask(Teacher(model, "runs"), ["a", "b"], manner=Manner(CITY)) == answers[:2]
    assert Teacher(pipeline.with_random_adapter(tiny_model()), "runs").digest != Teacher(model, "runs").digest


@pytest.mark.parametrize("escapes", [{"/": "\\/"}, {"+": "\\u002B"}])
def test_a_key_that_json_has_escaped_is_blanked_too(monkeypatch, escapes):
    monkeypatch.setenv("MY_KEY", "abc/DEF+ghi/1234567890=")

    def echo(asked):
        return Raw(200, json.dumps(completion(asked.headers["authorization"]).body).translate(str.maketrans(escapes)))

    with serving(echo) as server:
        assert ask(Teacher(server.endpoint(key_variable="MY_KEY"), None), ["a"]) == ["Bearer [key]"]


def test_an_answer_that_the_server_broke_off_is_neither_whole_nor_kept():
    odd_refusal = Raw(400, {"error": {"message": "bad", "param": ["x"]}})
    with serving(lambda asked: odd_refusal if asked.prompt == "odd" else completion("Half", asked.prompt)) as server:
        reasons = ["stop", "model_length", "abort", "error", "odd"]
        whole, cut, *failed = ask(Teacher(server.endpoint(), "runs"), reasons)
        assert not whole.was_cut and cut.was_cut and all(isinstance(answer, NoAnswer) for answer in failed)
        server.reply = lambda asked: "mended"
        assert ask(Teacher(server.endpoint(), "runs"), reasons)[2:] == ["mended"] * 3
