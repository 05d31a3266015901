import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

import nbtoolkit as nbt
from tests.pipeline import colours


def test_train_generate_and_evaluate(call, tiny_model):
    colours().save("rows.jsonl")
    nbt.Recipe(tiny_model(), max_steps=90, learning_rate=1.0).save("recipe.toml")
    status, out, err = call(
        "train", "recipe.toml", "rows.jsonl", "--learning-rate", "1e-2", "--quantization", "nf4", "--json"
    )
    run = json.loads(out)
    assert (status, run["status"], len(run["losses"])) == (0, "finished", 90) and "90/90" in err and "tokens/s" in err
    assert call("generate", run["directory"], "What colour is snow?")[:2] == (0, "white\n")
    scores = json.loads(call("evaluate", run["directory"], "rows.jsonl", "--json")[1])
    assert scores["exact_match"] > scores["base"]["exact_match"]
    untrained = call("generate", tiny_model(), "Hi", "Ho", "--max-new-tokens", 2, "--json")
    assert len(json.loads(untrained[1])["answers"]) == 2


def test_plan_prints_what_python_shows(call, tiny_model):
    flags = "--machine", "colab-t4", "--gradient-checkpointing", "--no-fast", "--lora-targets", "q_proj,v_proj"
    recipe = nbt.Recipe(tiny_model(), gradient_checkpointing=True, fast=False, lora_targets=["q_proj", "v_proj"])
    in_python = repr(nbt.plan(recipe, machine="colab-t4"))
    with_flags = in_python.replace(" and lora_alpha ", " and --lora-alpha ")
    with_flags = with_flags.replace("unless learning_rate ", "unless --learning-rate ")
    assert call("plan", tiny_model(), *flags)[:2] == (0, with_flags + "\n")
    assert json.loads(call("plan", tiny_model(), *flags, "--json")[1])["dtype"] == "fp16"


@pytest.mark.parametrize(
    "words", [("plan", "m", "--batch-size", "many"), ("train", "m", "absent.csv"), ("generate", ".", "Hi")]
)
def test_a_mistake_is_one_message_and_status_2(call, words):
    status, out, err = call(*words)
    assert (status, out) == (2, "") and err.startswith("nbtoolkit: ") and "Traceback" not in err


def test_the_module_is_the_command():
    result = subprocess.run(
        [sys.executable, "-m", "nbtoolkit", "plan", "m", "--dtype", "fp8"], capture_output=True, text=True
    )
    assert result.returncode == 2 and "bf16, fp16, fp32" in result.stderr


def test_help_and_notebooks_need_only_the_standard_library():
    root = Path(nbt.__file__).parents[1]
    for words in (["--help"], ["notebooks", "examples", "--source", "https://example.org/nbtoolkit.git"]):
        # -S leaves site-packages out.
        command = [sys.executable, "-S", "-m", "nbtoolkit", *words]
        result = subprocess.run(command, capture_output=True, text=True, env=os.environ | {"PYTHONPATH": str(root)})
        assert result.returncode == 0, result.stderr
    assert list(Path("examples").glob("*.ipynb"))


def test_doctor_does_not_import_torch():
    code = (
        "import sys; from nbtoolkit.cli import main\n"
        "assert main(['doctor', '--machine', 'colab-t4']) == 0 and 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code], check=True, capture_output=True)
