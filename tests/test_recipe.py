import dataclasses
import pickle
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from nbtoolkit import Recipe, ToolkitError


def test_format_1_opens_whole():
    recipe = Recipe.load(Path(__file__).with_name("recipe_format_1.toml"))
    assert (recipe.model, recipe.device, recipe.memory_limit, recipe.max_length) == (
        "org/model",
        "cuda:1",
        "6GiB",
        "auto",
    )
    assert (recipe.lora_targets, recipe.report_to, recipe.epochs, recipe.shuffle) == (
        ("q_proj", "v_proj"),
        ("tensorboard",),
        1.5,
        False,
    )


@given(
    st.text(min_size=1).filter(str.strip),
    st.sampled_from(["auto", True, False]),
    st.floats(1e-9, 1),
    st.none() | st.integers(1, 10**6),
)
def test_a_saved_recipe_loads_equal(tmp_path_factory, name, checkpointing, rate, steps):
    recipe = Recipe(name, output_dir=name, gradient_checkpointing=checkpointing, learning_rate=rate, max_steps=steps)
    assert (
        Recipe.load(recipe.save(tmp_path_factory.getbasetemp() / "recipe.toml"))
        == recipe
        == pickle.loads(pickle.dumps(recipe))
    )


def test_a_recipe_is_frozen_and_its_repr_is_its_code():
    recipe = Recipe(Path("m"), lora_targets=["q_proj"], lora_rank=8)
    with pytest.raises(dataclasses.FrozenInstanceError):
        recipe.lora_rank = 4
    assert eval(repr(recipe)) == recipe != recipe.replace(seed=1) and hash(recipe)


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"learning_rat": 1}, "Did you mean 'learning_rate'"),
        ({"device": "tpu"}, "Choose from: auto, cpu"),
        ({"device": "rocm"}, "AMD cards go by cuda"),
        ({"dtype": "float16"}, "bf16, fp16, fp32"),
        ({"batch_size": 0}, "from 1"),
        ({"batch_size": True}, "whole number"),
        ({"learning_rate": float("nan")}, "above 0"),
        ({"learning_rate": "1e-3"}, "above 0"),
        ({"lora_dropout": 1}, "below 1"),
        ({"memory_limit": "lots"}, "6GiB"),
        ({"offload": "yes"}, "True, False or 'auto'"),
        ({"lora_targets": []}, "all-linear"),
        ({"report_to": "twitter"}, "tensorboard"),
    ],
)
def test_a_bad_field_is_named(fields, words):
    for make in (lambda: Recipe("m", **fields), lambda: Recipe("m").replace(**fields)):
        with pytest.raises(ToolkitError, match=words):
            make()


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (None, "Cannot read"),
        ("model = ", "TOML"),
        ("seed = 1", "names no model"),
        ('format = 2\nmodel = "m"', "Upgrade"),
        ('model = "m"\nepoch = 2', "epochs"),
    ],
)
def test_a_bad_file_is_named(text, words):
    if text:
        Path("recipe.toml").write_text(text)
    with pytest.raises(ToolkitError, match=words):
        Recipe.load("recipe.toml")


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"memory_limit": 6}, "6GiB"),
        ({"memory_limit": "0.1b"}, "6GiB"),
        ({"batch_size": 10**400}, "whole number"),
        ({"learning_rate": float("nan")}, "above 0"),
        ({"target_modules": ["q_proj"]}, "Use lora_targets"),
    ],
)
def test_habits_from_elsewhere_and_extreme_numbers_are_named(fields, words):
    with pytest.raises(ToolkitError, match=words):
        Recipe("m", **fields)


def test_a_memory_limit_may_be_a_float_of_bytes():
    assert Recipe("m", memory_limit=6e9).memory_limit == 6_000_000_000
