"""An export is prompted as the model was trained, and says what its user has to do for that."""

import json
import shutil
from pathlib import Path

import pytest
from transformers import AutoTokenizer

import nbtoolkit as nbt
from nbtoolkit.exporters import checks, folders
from nbtoolkit.exporters.gguf import llama_cpp
from nbtoolkit.exporters.jinja_template import ExportPrompts
from nbtoolkit.exporters.source import open_export_source
from tests import pipeline, tiny
from tests.exporters.common import needs_llama_cpp, warnings_in
from tests.pipeline import SYSTEM, Events

HOSTILE = 'It\'s "{{ 7 * 7 }}" -%} {%- endif %} {# é 🙂 \\n \\ \\x41 SYSTEM\r\n\t{% raw %}\u2028  end\\'
TEMPLATE = "Färg, please.\nThing: {thing}"
QUESTION = [{"role": "user", "content": "Why?"}]


def stock_prompt(folder, messages=QUESTION):
    tokenizer = AutoTokenizer.from_pretrained(folder)
    return tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)


def chatml(system, question="Why?"):
    return f"<|im_start|>system\n{system}<|im_end|>\n<|im_start|>user\n{question}<|im_end|>\n<|im_start|>assistant\n"


@pytest.fixture(scope="module")
def templated(tiny_model, tmp_path_factory):
    rows = [{"thing": thing, "colour": colour} for thing, colour in tiny.COLOURS.items()]
    data = nbt.load_data(rows, prompt=TEMPLATE, response="colour", system=SYSTEM, progress=None)
    return pipeline.trained(tiny_model(), data=data, max_steps=1, output_dir=str(tmp_path_factory.mktemp("runs")))[1]


@pytest.mark.parametrize("format", ["adapter", "merged"])
def test_stock_transformers_supplies_the_system_prompt_as_text(tiny_model, format):
    model, events = pipeline.with_random_adapter(tiny_model()), Events()
    model.system = HOSTILE
    nbt.export(model, "out", format=format, progress=events)
    assert stock_prompt("out") == chatml(HOSTILE)
    assert stock_prompt("out", [{"role": "system", "content": "Mine."}, *QUESTION]) == chatml("Mine.")
    assert not warnings_in(events)


@needs_llama_cpp
def test_llama_server_takes_the_system_prompt_as_text_too(tiny_model):
    pytest.importorskip("gguf")
    model = pipeline.with_random_adapter(tiny_model())
    model.system = HOSTILE
    nbt.export(model, "out.gguf", check=False, progress=None)
    with llama_cpp.serving(Path("out.gguf"), 256) as server:
        assert server.ask("/apply-template", {"messages": QUESTION})["prompt"] == chatml(HOSTILE)


@pytest.mark.parametrize("format", ["adapter", "merged"])
def test_the_check_notices_a_template_that_leaves_the_system_prompt_out(templated, monkeypatch, format):
    monkeypatch.setattr(folders, "ExportPrompts", lambda chat, system: ExportPrompts(chat, None))
    events = Events()
    nbt.export(templated, "out", format=format, progress=events)
    assert "4 of 4 conversations in other tokens" in warnings_in(events)
    assert "matches the trained one" not in events.notes


@pytest.mark.parametrize("has_named_templates", [False, True])
def test_a_reopened_export_can_go_without_the_system_prompt_and_exports_alike(tiny_model, has_named_templates):
    model = pipeline.with_random_adapter(tiny_model())
    model.system = SYSTEM
    if has_named_templates:
        model.tokenizer.chat_template = {"default": tiny.CHATML, "tool_use": f"Tools.{tiny.CHATML}"}
    reopened = nbt.load_run(nbt.export(model, "out", format="adapter", progress=None), progress=None)
    assert reopened.system == SYSTEM
    assert reopened.chat_format.encode_prompt(QUESTION) == model.chat_format.encode_prompt(QUESTION)
    again = nbt.export("out", "again", format="adapter", progress=None)
    assert (again / "chat_template.jinja").read_text().count(SYSTEM) == 1
    assert stock_prompt(again) == chatml(SYSTEM)


def test_a_stage_without_the_system_prompt_is_the_same_run_from_the_export(tiny_model, templated):
    starts = [templated, nbt.export(templated, "out", format="adapter", progress=None)]
    data = pipeline.colours(4, system="")
    runs = [pipeline.trained(tiny_model(), data=data, max_steps=1, start_from=start)[1] for start in starts]
    assert runs[0].directory == runs[1].directory


def test_check_data_is_prompted_as_in_training(templated):
    rows = [{"thing": "sky", "colour": "blue"}]
    with open_export_source(templated, Events(), {}) as source:
        for system, lead in ((None, chatml(SYSTEM, "")), ("Mine.", chatml("Mine.", ""))):
            data = nbt.load_data(rows, prompt="thing", response="colour", system=system, progress=None)
            wanted = lead.replace("user\n", "user\nFärg, please.\nThing: sky")
            assert source.tokenizer.decode(checks.prompts_of(source, data, Events())[0].ids) == wanted


@pytest.mark.parametrize("path", ["adapter", "merged", "out.gguf"])
def test_the_prompt_template_is_in_the_card_and_the_note(templated, path):
    is_gguf, events = path.endswith(".gguf"), Events()
    if is_gguf:
        pytest.importorskip("gguf")
    nbt.export(templated, path, format=None if is_gguf else path, check=False, progress=events)
    cards = [Path("Modelfile")] if is_gguf else [Path(path, "README.md"), templated.adapter_path / "README.md"]
    for text in (events.notes, *(card.read_text(encoding="utf-8") for card in cards)):
        assert json.dumps(TEMPLATE, ensure_ascii=False) in text and "rite each" in text
    assert ("Ollama and llama.cpp do not fill" in events.notes) == is_gguf


@pytest.fixture(scope="module")
def long_rows(tiny_model, tmp_path_factory):
    """A Model and its Run, with one row of over 4,096 tokens, and that row's prompt."""
    pytest.importorskip("gguf")
    prompt = "Z" * 4200
    rows = [{"text": prompt, "label": "blue"}]
    data = nbt.load_data(rows, prompt="Name it: {text}", response="label", progress=None)
    fields = {"max_length": "auto", "max_steps": 1, "output_dir": str(tmp_path_factory.mktemp("runs"))}
    return *pipeline.trained(tiny_model(max_position_embeddings=16384), data=data, **fields), f"Name it: {prompt}"


@pytest.mark.parametrize("door", ["model", "run", "adapter", "released run"])
def test_ollamas_context_holds_the_longest_row_and_an_answer(long_rows, door):
    model, run, _ = long_rows
    source = model if door == "model" else run
    if door == "adapter":
        source = nbt.export(run, "adapter", format="adapter", progress=None)
    if door == "released run":
        source = Path(shutil.copytree(run.directory, "released"))
        record = json.loads((source / "run.json").read_text())
        del record["longest_row"]
        (source / "run.json").write_text(json.dumps(record | {"format": 2}))
    nbt.export(source, "out.gguf", check=False, progress=None)
    assert "PARAMETER num_ctx 6144\n" in Path("Modelfile").read_text()


def test_ollama_reads_the_whole_of_a_long_prompt(long_rows, ollama):
    model, _, prompt = long_rows
    nbt.export(model, "out.gguf", check=False, progress=None)
    messages = [{"role": "user", "content": prompt}]
    (reply,) = ollama("Modelfile", {"messages": messages, "options": {"num_thread": 1, "num_predict": 1}})
    assert reply["prompt_eval_count"] == len(model.chat_format.encode_prompt(messages)) > 4096
