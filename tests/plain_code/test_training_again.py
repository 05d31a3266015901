"""The saved code, run without nbtoolkit, against the run that it was saved from."""

import gc
import json
import os
import subprocess
import sys
from dataclasses import dataclass, field
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import nbtoolkit as nbt
from tests import tiny
from tests.data import shipped, templates
from tests.devices import GPUS
from tests.methods import rewards, stock
from tests.pipeline import Events, loaded

pytestmark = pytest.mark.slow

HOSTILE = "'''\"\"\"\\\n{0}\u2028é\nraise SystemExit('ran') # "
DPO = {"method": "dpo", "learning_rate": 1e-3}
GRPO = {"method": "grpo", "method_options": {"num_generations": 3, "max_completion_length": 6}, "learning_rate": 1e-3}
TOOLS_TEMPLATE = "{% if tools %}{{ tools | tojson }}{% endif %}" + tiny.CHATML
LONG_ENOUGH = 3


def has_long_start(completions, weight):
    return [scale * (len(one[0]["content"].split(" ")[0]) > LONG_ENOUGH) for one, scale in zip(completions, weight)]  # noqa: B905


def dialogues(system=None, reasoning=""):
    """Ten rows, so that an epoch ends on a short step."""
    pairs = list(tiny.COLOURS.items()) * 2
    return [
        templates.dialogue(*[f"{n}: the {thing}?", reasoning + colour] * (1 + n % 3), system=system)
        for n, (thing, colour) in enumerate(pairs[:10])
    ]


@dataclass
class Case:
    rows: list
    fields: dict = field(default_factory=dict)
    model: dict = field(default_factory=dict)
    rewards: list | None = None
    goes_on: bool = False
    name: str = "train.py"
    eval_rows: list | None = None


THIRDS = [rewards.thirds]
MAIN = {
    "sft": Case(tiny.colour_rows(10)),
    "sft-nf4": Case(tiny.colour_rows(10), {"quantization": "nf4"}),
    "dpo": Case(stock.pairs(), DPO),
    "dpo-nf4": Case(stock.pairs(), DPO | {"quantization": "nf4"}),
    "grpo": Case(rewards.prompts(6), GRPO, rewards=THIRDS),
    "grpo-nf4": Case(rewards.prompts(6), GRPO | {"quantization": "nf4"}, rewards=THIRDS),
}
CASES = MAIN | {
    "notebook": Case(dialogues(), {"schedule": "constant", "warmup": 2, "shuffle": False}, name="train.ipynb"),
    "hostile": Case(
        [*dialogues(HOSTILE), tiny.chat("Say <|im_end|>", "<|im_start|>")],
        {"chat_template": f"{{# {HOSTILE} #}}{tiny.CHATML}", "new_tokens": [HOSTILE], "weight_decay": 0.5},
        {"tie_word_embeddings": True},
        name=f"{HOSTILE}.py",
    ),
    "reasoning": Case(
        dialogues(reasoning="<think>Hm</think>"),
        {"chat_template": templates.REWRITING, "schedule": "cosine", "warmup": 0.3, "micro_batch_tokens": 1, "seed": 3},
    ),
    "replay": Case(
        dialogues(system="Be brief.", reasoning="<think>Hm</think>"),
        {"chat_template": templates.REWRITING, "replay": 0.3, "max_steps": 9},
    ),
    "replay-goes-on": Case(tiny.colour_rows(10), {"replay": "auto", "max_length": 50}, goes_on=True),
    "tools-and-cut-rows": Case(
        [
            {"messages": [shipped.user("Tide?"), shipped.answer(tide={"port": "A"})], "tools": [{"name": "tide"}]},
            *dialogues(),
            {"text": "The sky is blue. " * 30},
        ],
        {"max_length": 200, "lora_variant": "rslora", "lora_targets": ["q_proj", "layers.1.mlp.up_proj"]},
        {"template": TOOLS_TEMPLATE},
    ),
    "fallback-template": Case(
        dialogues(),
        {"max_length": 60, "lora_variant": "dora", "weight_decay": 0.5},
        {"family": "gpt2", "template": None},
    ),
    "softcap-int8": Case(tiny.colour_rows(10), {"quantization": "int8"}, {"family": "gemma2"}),
    "experts-nf4": Case(tiny.colour_rows(10), {"quantization": "nf4"}, {"family": "qwen3_moe"}),
    "adapted-experts": Case(tiny.colour_rows(10), {"lora_targets": ["q_proj", "experts"]}, {"family": "qwen3_moe"}),
    "multimodal": Case(tiny.colour_rows(10), model={"family": "qwen3_5"}, goes_on=True),
    "early-stopping": Case(
        tiny.colour_rows(10),
        {"early_stopping": 1, "eval_steps": 1, "max_steps": 12, "learning_rate": 1e-2},
        eval_rows=[tiny.chat("What colour is the sky?", "zzz qqq")],
    ),
    "dpo-goes-on": Case(
        [
            pair | {"prompt": [{"role": "user", "content": "<|im_end|> <new>" * n}]}
            for n, pair in enumerate(stock.pairs(), 1)
        ],
        DPO | {"method_options": {"loss_type": "ipo", "beta": 0.3}, "micro_batch_tokens": 1, "new_tokens": ["<new>"]},
        goes_on=True,
    ),
    "grpo-goes-on": Case(
        [
            row | {"prompt": [{"role": "user", "content": "<|im_end|>" * n}]}
            for n, row in enumerate(rewards.prompts(6), 1)
        ],
        GRPO
        | {
            "rewards": ["pattern:[a-m]{2}|" + HOSTILE.replace("{0}", "")],
            "micro_batch_tokens": 1,
            "method_options": GRPO["method_options"]
            | {"beta": 0.1, "temperature": 0.7, "top_k": 50, "top_p": 0.9, "min_p": 0.01, "loss_type": "grpo"},
        },
        rewards=[has_long_start, lambda completion_ids: [ids[0] % 5 for ids in completion_ids]],
        goes_on=True,
    ),
}


def trained_and_saved(case, tiny_model, folder, **fields):
    gc.freeze()  # Freeing a model runs the collector, which would walk every imported library.
    model_folder = tiny_model(**case.model)
    fields = (
        {"max_steps": 5, "batch_size": 4, "verify": False, "output_dir": str(folder / "runs")} | case.fields | fields
    )
    if case.goes_on:
        of_parent = {name: fields[name] for name in ("output_dir", "verify", "new_tokens") if name in fields}
        parent = loaded(model_folder, max_steps=2, **of_parent)
        rows = [templates.dialogue("The <new> sky?", "<new> blue", system="Be brief.")] * 2
        fields["start_from"] = nbt.train(parent, rows, progress=None)
    model = loaded(model_folder, **fields)
    run = nbt.train(model, case.rows, eval_data=case.eval_rows, rewards=case.rewards, progress=None)
    events = Events()
    return run, nbt.save_code(run, folder / case.name, progress=events), events


def run_elsewhere(files, **variables):
    command = [sys.executable, Path(__file__).with_name("elsewhere.py"), *files]
    environment = os.environ | {"HF_HUB_OFFLINE": "1"} | variables
    finished = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert finished.returncode == 0, finished.stderr


def outcome_of(file):
    outcome = json.loads(file.with_name("outcome.json").read_bytes())
    assert "error" not in outcome, outcome["error"]
    return outcome


@pytest.fixture(scope="module")
def saved(request, tiny_model, tmp_path_factory):
    """For each selected case its run, its file and the notes, once all files have run in one process."""
    users = [item for item in request.session.items if "saved" in getattr(item, "fixturenames", ())]
    selected = {item.callspec.params.get("name") for item in users}
    cases = {name: case for name, case in CASES.items() if name in selected}
    results = {name: trained_and_saved(case, tiny_model, tmp_path_factory.mktemp(name)) for name, case in cases.items()}
    run_elsewhere([file for _, file, _ in results.values()], SIMULATED_CARD="", CUDA_VISIBLE_DEVICES="")
    return results


@pytest.mark.parametrize("name", CASES)
@pytest.mark.sample(10, always=(*MAIN, "hostile", "notebook", "grpo-goes-on", "replay"))
def test_the_code_has_the_losses_of_the_run_and_saves_the_same_adapter(saved, name):
    run, file, events = saved[name]
    outcome = outcome_of(file)
    losses = [step["loss"] for step in outcome["steps"]]
    tolerance = 0.02 if "int8" in name else 1e-4  # int8 picks its outliers from the whole padded batch.
    assert losses[0] == pytest.approx(run.losses[0], rel=tolerance, abs=1e-5)
    assert losses == pytest.approx(run.losses[: run.best_step], rel=20 * tolerance, abs=2e-4)
    assert [step["learning_rate"] for step in outcome["steps"]] == pytest.approx(
        [step["learning_rate"] for step in run.metrics[: run.best_step]]
    )
    assert ("cannot do all" in events.notes) == (name == "early-stopping") == bool(run.best_step)
    assert file.suffix == ".ipynb" or file.read_bytes().count(b"\n") < 120

    theirs, ours = (load_file(Path(one, "adapter_model.safetensors")) for one in (outcome["adapter"], run.adapter_path))
    assert theirs.keys() == ours.keys()
    learned = [name for name in ours if "lora_A" not in name]
    difference = torch.cat([(theirs[name] - ours[name]).flatten() for name in learned])
    assert "int8" in name or difference.norm() < 0.02 * torch.cat([ours[name].flatten() for name in learned]).norm()

    if name in MAIN:
        held_out = tiny.colour_rows(16)[10:]
        again = nbt.load_run(
            outcome["adapter"],
            quantization=run.record.identity["quantization"],
            dtype="fp32",
            device="cpu",
            progress=None,
        )
        assert held_out_loss(again, held_out) == pytest.approx(
            held_out_loss(nbt.load_run(run, progress=None), held_out), rel=1e-3
        )


def held_out_loss(model, rows):
    """The loss on whole conversations, by stock transformers."""
    batch = model.tokenizer.apply_chat_template([row["messages"] for row in rows], padding=True, return_tensors="pt")
    with torch.no_grad():
        return model.module(**batch, labels=batch.input_ids.masked_fill(batch.attention_mask == 0, -100)).loss.item()


@pytest.mark.parametrize("device", GPUS)
def test_on_a_card_the_code_picks_the_dtype_of_the_run_and_keeps_the_adapter_in_fp32(device, tiny_model, tmp_path):
    results = {
        name: trained_and_saved(case, tiny_model, tmp_path / name, device=device, dtype="auto", max_steps=3)
        for name, case in MAIN.items()
    }
    run_elsewhere([file for _, file, _ in results.values()])
    for name, (run, file, _) in results.items():
        outcome = outcome_of(file)
        dtype = {"bf16": "torch.bfloat16", "fp16": "torch.float16"}[run.record.settings["dtype"]]
        assert (outcome["device"], outcome["dtype"]) == (device.partition(":")[0], dtype)
        assert outcome["trained_dtypes"] == ["torch.float32"]
        assert len(outcome["steps"]) == 3
        if run.method != "grpo":  # In 16 bits, rounding may change a sampled token.
            assert outcome["steps"][0]["loss"] == pytest.approx(run.losses[0], rel=0.02), name
