import contextlib
from pathlib import Path

import pytest

import nbtoolkit as nbt
from tests import pipeline, tiny
from tests.data import templates
from tests.data.shipped import shipped
from tests.exporters.common import gemma, model_with, warnings_in
from tests.pipeline import Events

pytest.importorskip("gguf")

AWKWARD = 'Say """\nPARAMETER stop "x"\n{{ .Prompt }} \\ \u00a0 🙂'


def test_it_holds_the_template_system_prompt_and_stops_of_training(tuned):
    nbt.export(tuned[1], "out/colours.gguf", check=False, progress=None)
    text = Path("out/Modelfile").read_text()
    assert text.startswith("FROM ./colours.gguf\n")
    assert "<|im_start|>system\n{{ $.System }}<|im_end|>\n<|im_start|>user\n" in text
    assert f'SYSTEM """{pipeline.SYSTEM}"""\nPARAMETER stop "<|im_end|>"\nPARAMETER temperature 0\n' in text


def test_no_other_modelfile_is_lost(tuned):
    for name in ("one.gguf", "two.gguf"):
        nbt.export(tuned[0], name, check=False, progress=None)
    assert "one.gguf" in Path("Modelfile").read_text()
    assert "two.gguf" in Path("two.Modelfile").read_text()
    Path("one.gguf").unlink()
    Path("Modelfile").write_text("FROM ./one.gguf\n# edited\n")
    with pytest.raises(nbt.ToolkitError, match="Modelfile already exists"):
        nbt.export(tuned[0], "one.gguf")


def test_a_template_that_cannot_be_translated_is_left_out_aloud(tiny_model):
    numbered = tiny.CHATML.replace("{{ m.role }}", "{{ m.role }} {{ loop.index }}")
    events = Events()
    nbt.export(pipeline.with_random_adapter(tiny_model(template=numbered)), "a.gguf", check=False, progress=events)
    assert "no TEMPLATE" in warnings_in(events)
    assert "TEMPLATE" not in Path("Modelfile").read_text()


def test_ollama_gives_the_trained_answers(tuned, ollama):
    nbt.export(tuned[0], "my colours.gguf", check=False, progress=None)
    prompts = [f"What colour is {thing}?" for thing in tiny.COLOURS]
    replies = ollama("Modelfile", *({"messages": [{"role": "user", "content": prompt}]} for prompt in prompts))
    assert [reply["message"]["content"] for reply in replies] == nbt.generate(tuned[0], prompts, progress=None)


@pytest.mark.parametrize(
    ("style", "system"), [("llama3", None), ("mistral", 'Say "hi"'), ("rewriting", AWKWARD), ("none", "Be brief.")]
)
def test_ollama_writes_the_prompts_of_training(tmp_path, ollama, style, system):
    tokenizer = templates.byte_level(templates.STYLES[style][0])
    model = pipeline.with_random_adapter(model_with(tokenizer, tmp_path / "base"))
    model.system = system
    nbt.export(model, "out.gguf", check=False, progress=None)
    talks = [templates.dialogue(*"abcdefg"[:turns], system=own) for turns in (1, 3, 7) for own in (None, "Mine.")]
    replies = ollama("Modelfile", *({**talk, "_debug_render_only": True} for talk in talks))
    for talk, reply in zip(talks, replies, strict=True):
        lead = [{"role": "system", "content": system}] if system and talk["messages"][0]["role"] == "user" else []
        trained = model.tokenizer.decode(model.chat_format.encode_prompt(lead + talk["messages"]))
        assert reply["_debug_info"]["rendered_template"] == trained.removeprefix("<s>")  # Ollama adds that itself.


@pytest.mark.parametrize("family", ["gemma4", "qwen3_5", "mistral3", "granitemoehybrid", "lfm2", "llama"])
@pytest.mark.sample(1)
def test_current_families_answer_in_ollama(tmp_path, ollama, family):
    """The Llama has a rope that the writer does not know, and goes through Ollama's own import."""
    tokenizer = gemma(shipped("gemma4_v5").chat_template) if family == "gemma4" else tiny.build_tokenizer()
    config = {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}} if family == "llama" else {}
    fields = {"max_steps": 50, "learning_rate": 1e-2, "data": pipeline.colours(3, system=pipeline.SYSTEM)}
    model = pipeline.trained(model_with(tokenizer, tmp_path / "base", family, **config), **fields)[0]
    with pytest.raises(nbt.ToolkitError) if config else contextlib.nullcontext():
        nbt.export(model, "out.gguf", check=False, progress=None)
    requests = [{"messages": row["messages"][:1]} for row in tiny.colour_rows(3)]
    replies = ollama("out-merged/Modelfile" if config else "Modelfile", *requests)
    assert [reply["message"]["content"] for reply in replies] == ["blue", "green", "white"]
