"""The commands and requests in an export's card, run as they stand against llama-server and Ollama."""

import contextlib
import json
import re
import shlex
import socket
import subprocess
import time
from pathlib import Path

import pytest

import nbtoolkit as nbt
from nbtoolkit.cli import main
from nbtoolkit.exporters import serving
from nbtoolkit.exporters.answer_schema import schema_of_answers
from nbtoolkit.exporters.gguf import llama_cpp
from nbtoolkit.runs import training_rows
from tests import pipeline, tiny
from tests.exporters.common import needs_llama_cpp, warnings_in

pytest.importorskip("gguf")
pytest.importorskip("openai")

LABELS = dict(zip(tiny.COLOURS, ['a "b"', "c\\d's", "$(x) ```", "青", "red", "red <b>"], strict=True))
TEMPLATE = 'It\'s "{thing}"\\ ```\n{{x}}?'
OBJECTS = {
    "sky": {"colour": "blue", "n": 1},
    "grass": {"colour": "green", "wet": True, "n": 2},
    "snow": {"colour": None, "n": 3},
}


def blocks(card, language):
    return re.findall(rf"```{language}\n(.*?)```", Path(card).read_text(encoding="utf-8"), re.DOTALL)


def asker(code, host):
    """The card's `ask`, with the address of the test's own server."""
    code, changed = re.subn(r"http://127\.0\.0\.1:\d+/v1", f"http://{host}/v1", code)
    assert changed == 1
    names = {}
    exec(code, names)
    return names["ask"]


@contextlib.contextmanager
def served(gguf, ollama):
    """Run the card's commands, and give its `ask` for llama-server and for Ollama."""
    start, create, _ = map(shlex.split, serving.commands_of(gguf).splitlines())
    with (gguf.parent / "Modelfile").open("a") as modelfile:
        modelfile.write("PARAMETER num_thread 1\n")
    subprocess.run(create, cwd=gguf.parent, env=ollama.env, check=True, capture_output=True)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [*start, "--port", str(port), "--threads", "1"]
    server = subprocess.Popen(command, cwd=gguf.parent, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    try:
        while not llama_cpp.Server(port, "").is_ready():
            assert server.poll() is None
            time.sleep(0.05)
        hosts = [f"127.0.0.1:{port}", ollama.host]
        yield [asker(code, host) for code, host in zip(blocks(serving.card_of(gguf), "python"), hosts, strict=True)]
    finally:
        server.kill()
        server.wait()


def trained_on(folder, answers, **reading):
    rows = [{"thing": thing, "answer": answer} for thing, answer in answers.items()] * 2
    data = nbt.load_data(rows, response="answer", progress=None, **reading)
    return pipeline.trained(folder, data=data, max_steps=90, lora_rank=24, learning_rate=1e-2, batch_size=6)


@needs_llama_cpp
def test_both_servers_give_the_notebooks_labels_and_never_another_answer(tiny_model, ollama):
    model, run = trained_on(tiny_model(), LABELS, prompt=TEMPLATE, system=pipeline.SYSTEM)
    assert nbt.generate(model, list(LABELS), progress=None) == list(LABELS.values())
    gguf = nbt.export(run, "out/-it's $(mine).gguf", precision="f32", check=False, progress=None)
    with served(gguf, ollama) as askers:
        for ask in askers:
            assert [ask(thing) for thing in LABELS] == list(LABELS.values())
            # Now the model's own answer is no label, so the server has to hold it to them.
            allowed = ask.__globals__["LABELS"]
            for label in LABELS.values():
                allowed[:] = [label, label + "!"]
                assert ask("snow" if label == LABELS["sky"] else "sky") in allowed


@needs_llama_cpp
def test_both_servers_give_the_notebooks_json_and_keep_to_the_schema(tiny_model, ollama):
    model, _ = trained_on(tiny_model(), {key: json.dumps(value) for key, value in OBJECTS.items()}, prompt="thing")
    in_notebook = nbt.generate(model, list(OBJECTS), progress=None)
    assert list(map(json.loads, in_notebook)) == list(OBJECTS.values())
    with served(nbt.export(model, "out/a.gguf", precision="f32", check=False, progress=None), ollama) as askers:
        for ask in askers:
            assert [ask(thing) for thing in OBJECTS] == in_notebook
            assert [choice["required"] for choice in ask.__globals__["SCHEMA"]["anyOf"]] == [
                ["colour", "wet", "n"],
                ["colour", "n"],
            ]
            ask.__globals__["SCHEMA"] = {"type": "object", "properties": {"n": {"const": 7}}, "required": ["n"]}
            ask.__globals__["SCHEMA"]["additionalProperties"] = False
            assert json.loads(ask("sky")) == {"n": 7}


def test_the_schema_comes_from_the_rows_or_else_from_the_evaluation(tiny_model, monkeypatch):
    rows = [tiny.chat(f"Q{n}", json.dumps({"town": "x" * 90 + str(n)})) for n in range(4)]
    model, run = pipeline.trained(tiny_model(), data=nbt.load_data(rows, progress=None), max_steps=1)

    def request():
        folder = nbt.export(run, "out", format="adapter", check=False, overwrite=True, progress=None)
        return blocks(folder / "README.md", "python")[0]

    assert "'town': {'type': 'string'}" in request() and "xxx" not in request()
    monkeypatch.setattr(training_rows, "_kept", {})
    assert "SCHEMA" not in request()
    nbt.evaluate(model, rows, max_new_tokens=1, forgetting=False, progress=None)
    assert "'town'" in request()


def test_a_given_schema_takes_the_place_of_the_labels(tuned):
    schema = {"type": "object", "properties": {"it's ```": {"enum": ["é\n" * 60, None, True]}}}
    Path("schema.json").write_text(json.dumps(schema))
    assert main(["export", str(tuned[1].directory), "out", "--format", "adapter", "--schema", "schema.json"]) == 0
    (code,) = blocks("out/README.md", "python")
    names = {}
    exec(code[code.index("SCHEMA =") : code.index("def request")], names)
    assert names["SCHEMA"] == schema and "LABELS" not in code
    with pytest.raises(nbt.ToolkitError, match="schema"):
        nbt.export(tuned[0], "other", schema=["red"])


def test_vllm_gets_the_flags_and_fields_of_each_folder(tuned):
    for format, words in {"merged": "./ --served-model-name tuned", "adapter": "tuned=./ --max-lora-rank 16"}.items():
        folder = nbt.export(tuned[0], format, format=format, check=False, progress=None)
        assert serving.commands_of(folder).startswith("vllm serve ./") and words in serving.commands_of(folder)
        (code,) = blocks(folder / "README.md", "python")
        compile(code, "card", "exec")
        assert 'structured_outputs={"choice": LABELS}' in code and "'yellow'," in code
        assert f'"stop_token_ids": [{tuned[0].tokenizer.convert_tokens_to_ids("<|im_end|>")}' in code


def test_an_adapter_that_vllm_refuses_gets_no_command(tiny_model):
    model = pipeline.with_random_adapter(tiny_model(), lora_variant="dora")
    folder = nbt.export(model, "out", format="adapter", check=False, progress=None)
    assert not serving.commands_of(folder) and "no adapter with DoRA" in (folder / "README.md").read_text()


def test_the_card_never_replaces_the_users_own_text(tuned):
    Path("a.README.md").write_text("mine")
    events = pipeline.Events()
    nbt.export(tuned[0], "a.gguf", check=False, overwrite=True, progress=events)
    assert Path("a.README.md").read_text() == "mine" and "no new card" in warnings_in(events)


def test_a_schema_has_the_keys_in_the_order_of_training_and_no_values():
    def schema(*values):
        return schema_of_answers([json.dumps(value) for value in values])

    found = schema({"a": 1, "c": [], "d": None}, {"a": 1.5, "b": "x", "d": {}}, *[{"a": 2, "b": "y", "c": [True]}] * 2)
    assert list(found["properties"].items())[:3] == [
        ("a", {"type": "number"}),
        ("b", {"type": "string"}),
        ("c", {"type": "array", "items": {"type": "boolean"}}),
    ]
    assert found["required"] == ["a"] and found["properties"]["d"]["anyOf"][0] == {"type": "null"}
    by_name = schema({"Ann": 1}, {"Bo": 2}, {"Cy": 3})
    assert by_name == {"type": "object", "additionalProperties": {"type": "integer"}}
    assert schema({"a": 1}, "no order found") is None and schema_of_answers(["[urgent]", "{x}"]) is None
