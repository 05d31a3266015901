"""Answers that fit a JSON Schema, from random models, which would write anything else."""

import importlib.metadata
import json
from typing import Literal

import jsonschema
import pandas as pd
import pydantic
import pytest
import torch

import nbtoolkit as nbt
from nbtoolkit.model.schemas import SchemaGuide, checked_schema
from tests import tiny
from tests.data import templates
from tests.data.shipped import shipped
from tests.devices import DEVICES
from tests.exporters.common import model_with, sentencepiece
from tests.pipeline import Events, loaded

PROMPTS = ["Hi", "What colour is the the lemon?", "sky", "?"]


class Stop(pydantic.BaseModel):
    city: str
    nights: int | None


class Trip(pydantic.BaseModel):
    kind: Literal["work", "休暇"]
    stops: list[Stop] = pydantic.Field(min_length=1)
    code: str = pydantic.Field(pattern=r"^[A-Z]{3}$")
    paid: bool


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("family", "temperature"), [("llama", 0), ("llama", 1.5), ("lfm2", 1)])
def test_answers_fit_even_where_they_are_cut(tiny_model, family, temperature, device):
    model, events = loaded(tiny_model(family), device=device), Events()
    options = {"max_new_tokens": 30, "temperature": temperature, "seed": 0}
    answers = nbt.generate(model, PROMPTS, schema=Trip, progress=events, **options)
    for answer in answers:
        Trip.model_validate_json(answer)
    assert all(answer.was_cut for answer in answers) and "In 4 of 4 answers" in events.notes


@pytest.mark.parametrize(
    "schema",
    [
        {"type": "string", "pattern": r"^[a-z]+@[a-z]+\.com$"},
        {"type": "string", "pattern": r"order \d\."},
        {"type": "string", "minLength": 200},
        {"type": "array", "items": {"type": "object", "required": ["a"]}, "minItems": 20},
    ],
)
def test_json_is_closed_where_the_schema_asks_for_more(tiny_model, schema):
    answer = nbt.generate(loaded(tiny_model()), "Hi", schema=schema, max_new_tokens=8, temperature=1, seed=1)
    jsonschema.validate(json.loads(answer), schema)


def test_json_is_closed_before_the_context_ends_or_else_it_is_not_given(tiny_model):
    model, events = loaded(tiny_model(max_position_embeddings=96), max_length=64), Events()
    Stop.model_validate_json(nbt.generate(model, "Hi", schema=Stop, max_new_tokens=500))
    too_long = {"type": "array", "minItems": 200}
    with pytest.raises(nbt.ToolkitError, match="ran out of tokens before its JSON"):
        nbt.generate(model, "Hi", schema=too_long)
    assert nbt.label(model, pd.Series(["Hi"]), schema=too_long, progress=events).answer.isna().all()
    assert "JSON could fit the schema (row 0)" in events.notes


@pytest.mark.parametrize("tokenizer", [sentencepiece, lambda: templates.sentencepiece_like(tiny.CHATML, "always")])
def test_a_sentencepiece_model_keeps_to_a_schema(tokenizer, tmp_path):
    model, pieces = loaded(model_with(tokenizer(), tmp_path / "base")), []
    word = "é 休暇" if tokenizer is sentencepiece else "a b"  # Only the first falls back on bytes.
    schema = {"type": "array", "prefixItems": [{"const": word}, {"type": "string"}], "minItems": 2}
    answer = nbt.generate(model, "Hi", schema=schema, max_new_tokens=24, stream=pieces.append)
    assert json.loads(answer)[0] == word and "".join(pieces) == answer == answer.content


def test_a_batch_and_a_stream_give_the_same_whole_answers(tiny_model):
    model, pieces = loaded(tiny_model()), []
    schema = {"type": "array", "items": {"enum": ["red", "青", 7]}, "minItems": 2, "maxItems": 3}
    answers = nbt.generate(model, PROMPTS, schema=schema)
    assert answers == [nbt.generate(model, prompt, schema=schema, stream=pieces.append) for prompt in PROMPTS]
    assert "".join(pieces) == "".join(answers) and len(pieces) > 8
    for answer in answers:
        jsonschema.validate(json.loads(answer), schema)
        assert not answer.was_cut


def written_by(model, schema, wish, limit=60):
    """The answer of a model that likes the tokens of `wish` best, each in its turn, and after them whitespace."""
    guide = SchemaGuide(model.chat_format, schema, set(model.chat_format.stop_ids), [limit], [9999])
    guide.begin(0)
    wished, tokens = guide.encoded(wish), []
    while guide.end_id not in tokens and len(tokens) < guide.most_tokens[0]:
        logits = torch.zeros(1, len(model.tokenizer))
        logits[0, guide.encoded(" ") + guide.encoded("\n")] = 1
        logits[0, wished[len(tokens) : len(tokens) + 1]] = 2
        tokens += guide.pick(logits, [0], lambda allowed: allowed.argmax(-1)).tolist()
    return model.tokenizer.decode(tokens[:-1]), guide[0].was_cut


def test_a_model_keeps_its_own_layout_but_whitespace_ends(tiny_model):
    model = loaded(tiny_model())
    schema = {"type": "object", "properties": {"a": {"const": 1}}, "required": ["a"], "additionalProperties": False}
    for layout in ({}, {"indent": 4}, {"separators": (",", ":")}):
        text = json.dumps({"a": 1}, **layout)
        assert written_by(model, schema, text) == (text, False)
    text, was_cut = written_by(model, schema, "", limit=200)
    assert json.loads(text) == {"a": 1} and not was_cut
    assert written_by(model, {"type": "string"}, '"a\\"bcdefg"', limit=3) == ('"a\\""', True)


@pytest.mark.parametrize("mode", ["always", "mixed", "never"])
@pytest.mark.parametrize("name", ["qwen3", "qwen3_5_think", "glm5", "gptoss"])
@pytest.mark.sample(4)
def test_the_json_comes_after_any_reasoning(name, mode, tmp_path):
    model = loaded(model_with(shipped(name), tmp_path / "base", max_position_embeddings=2048), max_length=1024)
    model.reasoning = mode
    schema = {"enum": [[1], [2]]}
    pieces = []
    answer = nbt.generate(model, "Hi", schema=schema, max_new_tokens=8, stream=pieces.append)
    assert json.loads(answer.content) in schema["enum"] and "".join(pieces) == answer
    assert answer.endswith(answer.content) and (bool(answer.reasoning) == (mode == "always") or mode == "mixed")

    # What training would teach the model to write goes through unchanged.
    for reasoning in {"always": ["So {"], "mixed": ["So {", ""], "never": [""]}[mode]:
        message = {"role": "assistant", "content": "[2]"} | ({"reasoning_content": reasoning} if reasoning else {})
        pieces = model.chat_format.sequences([{"role": "user", "content": "Hi"}, message], None)[-1]
        taught = "".join(text for text, part in pieces if part).removesuffix(model.chat_format.masker.end_of_turn)
        assert written_by(model, schema, taught) == (taught, False)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"schema": {"type": "array", "uniqueItems": True}}, r'schema: Unimplemented keys: \["uniqueItems"\]. Change'),
        ({"schema": {"type": "integer", "minimum": 5, "maximum": 1}}, "minimum .5. is greater"),
        ({"schema": {"items": {"enum": [1, 2**53 + 1]}}}, "cannot write 9007199254740993 exactly"),
        ({"schema": {"const": "a <|im_end|>"}}, "a token that ends the model's answer"),
        ({"schema": {"city": "string"}}, "must be a JSON Schema"),
        ({"schema": Stop(city="Oslo", nights=1)}, "must be a JSON Schema"),
        ({"schema": {"const": {1}}}, "cannot be read as JSON"),
        ({"schema": Stop, "tools": [{"name": "tide"}]}, "either tools or a schema"),
    ],
)
def test_a_schema_is_refused_with_the_reason(tiny_model, options, words):
    with pytest.raises(nbt.ToolkitError, match=words):
        nbt.generate(loaded(tiny_model()), "Hi", **options)


def test_an_old_llguidance_is_refused(monkeypatch):
    monkeypatch.setattr(importlib.metadata, "version", lambda package: "1.7.6")
    with pytest.raises(nbt.ToolkitError, match=r"needs llguidance>=1\.8, and this is 1\.7\.6"):
        checked_schema(Stop)
