"""A user's own trl trainers under `fast_step`, against the same trainers on the stock path."""

import contextlib

import pytest
import torch
import trl
from datasets import Dataset
from peft import LoraConfig

import nbtoolkit as nbt
from nbtoolkit.model.verification import rounding
from nbtoolkit.pretrained.modules import trained_weights
from nbtoolkit.step import batches
from nbtoolkit.step.stepper import Stepper
from tests import tiny
from tests.devices import DEVICES
from tests.pipeline import Events, assert_stock, colours, loaded, weights_of, with_random_adapter

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")

PAIRS = [{"prompt": row["messages"][:1], "completion": row["messages"][1:]} for row in tiny.colour_rows(16)]
WRONG = [{"role": "assistant", "content": "no colour that I know"}]
METHODS = {
    "SFT": PAIRS,
    "DPO": [{"prompt": row["prompt"], "chosen": row["completion"], "rejected": WRONG} for row in PAIRS],
    "KTO": [
        row | {"label": True} if n % 2 else row | {"completion": WRONG, "label": False} for n, row in enumerate(PAIRS)
    ],
    "GRPO": [{"prompt": row["prompt"]} for row in PAIRS],
}
ROLLOUTS = {"num_generations": 4, "max_completion_length": 6, "temperature": 0.7, "beta": 0.1}


@pytest.fixture(autouse=True)
def _no_telemetry(monkeypatch):
    monkeypatch.setenv("CI", "true")


@pytest.fixture
def packed_rows(monkeypatch):
    """How many rows each packed micro-batch of a trainer held."""
    real, counts = Stepper.scored_states, []

    def counting(self, batch, **options):
        counts.append(len(batch.rows))
        return real(self, batch, **options)

    monkeypatch.setattr(Stepper, "scored_states", counting)
    return counts


def length(completions, **_):
    return [float(len(completion[0]["content"])) for completion in completions]


def trainer_for(model, method, **settings):
    common = {"max_steps": 3, "learning_rate": 1e-3, "logging_steps": 1, "save_strategy": "no", "disable_tqdm": True}
    arguments = nbt.trainer_arguments(model) | common | (ROLLOUTS if method == "GRPO" else {})
    if settings.pop("checkpointing", False):
        arguments |= {name: True for name in arguments if name.endswith("checkpointing")}
    return getattr(trl, f"{method}Trainer")(
        model.module,
        args=getattr(trl, f"{method}Config")("out", report_to=[], **arguments | settings),
        train_dataset=Dataset.from_list(METHODS[method]),
        processing_class=model.tokenizer,
        **{"reward_funcs": [length]} if method == "GRPO" else {},
    )


def logs_of(model, method, *, fast, **settings):
    with nbt.fast_step(model, progress=None) if fast else contextlib.nullcontext():
        trainer = trainer_for(model, method, **settings)
        trainer.train()
    timeless = lambda entry: {name: value for name, value in entry.items() if "time" not in name and "flos" not in name}  # noqa: E731
    return [timeless(entry) for entry in trainer.state.log_history[:-1]]


@pytest.mark.parametrize(
    ("family", "method", "settings"),
    [
        *(("llama", method, {"checkpointing": flag}) for method in METHODS for flag in (False, True)),
        ("llama", "SFT", {"padding_free": True, "max_length": None}),
        ("llama", "SFT", {"packing": True, "max_length": 96}),
        ("llama", "SFT", {"loss_type": "dft", "per_device_train_batch_size": 4, "gradient_accumulation_steps": 2}),
        ("llama", "DPO", {"use_weighting": True, "loss_type": ["sigmoid", "sft"]}),
        ("gemma2", "DPO", {}),
        ("granite", "GRPO", {}),
        ("gpt2", "GRPO", {}),
        ("lfm2", "SFT", {"checkpointing": True}),
    ],
)
@pytest.mark.sample(4)
def test_every_figure_that_trl_logs_is_the_same(tiny_model, packed_rows, family, method, settings):
    models = [with_random_adapter(tiny_model(family), verify=False) for _ in range(2)]
    found, expected = (logs_of(model, method, fast=model is models[0], **settings) for model in models)
    assert len(found) == 3 and expected[0]["grad_norm"] > 0
    for own, stock in zip(found, expected, strict=True):
        assert own == pytest.approx(stock, rel=2e-3, abs=1e-5)
    assert max(packed_rows, default=0) > 1 or family == "gpt2"
    assert_stock(models[0])
    assert list(models[0].module.peft_config) == ["default"]


def test_dpo_has_the_gradient_of_stock_trl(tiny_model):
    def gradient(model):
        trainer = trainer_for(model, "DPO")
        with torch.no_grad():  # Away from the reference, where the loss is no longer just log 2.
            for weight in trained_weights(model.module).values():
                weight.mul_(1.5)
        batch = trainer.data_collator(list(trainer.train_dataset)[:6])
        trainer.compute_loss(model.module.train(), batch).backward()
        return torch.cat([weight.grad.flatten() for weight in trained_weights(model.module).values()])

    model, expected = with_random_adapter(tiny_model()), gradient(with_random_adapter(tiny_model()))
    with nbt.fast_step(model):
        assert (gradient(model) - expected).norm() < 1e-4 * expected.norm()


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("method", "fields"),
    [*((method, {}) for method in METHODS), ("SFT", {"quantization": "nf4"}), ("DPO", {"offload": True})],
)
@pytest.mark.sample(2)
def test_a_fresh_model_trains_on_its_device_and_then_answers_and_exports(tiny_model, device, method, fields):
    model, events = nbt.load(nbt.Recipe(tiny_model(), device=device, max_length=128, **fields), progress=None), Events()
    logs = logs_of(model, method, fast=True)
    if method != "GRPO":  # Its samples depend on the device.
        on_cpu = logs_of(loaded(tiny_model(), quantization=model.quantization), method, fast=True)
        losses = ([entry["loss"] for entry in side] for side in (logs, on_cpu))
        assert next(losses) == pytest.approx(next(losses), rel=8 * rounding(model))
    weights = trained_weights(model.module).values()
    assert {(weight.device, weight.dtype) for weight in weights} == {
        (torch.empty(0, device=device).device, torch.float32)
    }
    assert model.quantization == fields.get("quantization", "none") and all(weight.any() for weight in weights)
    scores = nbt.evaluate(model, colours(6), max_new_tokens=2, progress=None)
    assert scores.loss != scores.base.loss
    nbt.export(model, "merged", progress=events)
    assert "matches the trained one" in events.notes


def test_a_run_is_left_alone_and_an_error_leaves_the_model_stock(tiny_model):
    model = loaded(tiny_model(), max_steps=1)
    run, before = nbt.train(model, colours(), progress=None), weights_of(model)
    with pytest.raises(ZeroDivisionError), nbt.fast_step(model):
        trainer_for(model, "DPO", checkpointing=True).train()
        assert isinstance(nbt.generate(model, "Hi", max_new_tokens=2), str)
        raise ZeroDivisionError
    assert_stock(model)
    assert model.run_directory is None and not torch.equal(weights_of(model), before)
    assert torch.equal(weights_of(nbt.load_run(run)), before)


def test_a_second_adapter_is_refused_with_the_way_out(tiny_model):
    def with_peft_config(model):
        config, lora = trl.SFTConfig("out", **nbt.trainer_arguments(model)), LoraConfig(task_type="CAUSAL_LM")
        rows = Dataset.from_list(PAIRS)
        trl.SFTTrainer(model.module, config, train_dataset=rows, processing_class=model.tokenizer, peft_config=lora)

    model = loaded(tiny_model())
    with pytest.raises(nbt.ToolkitError, match="Leave peft_config out"), nbt.fast_step(model):
        with_peft_config(model)
    with_peft_config(model := loaded(tiny_model()))
    with pytest.raises(nbt.ToolkitError, match="without peft_config"), nbt.fast_step(model):
        pass


@pytest.mark.parametrize(
    ("mask", "labels"),
    [([1, 0, 1, 1], [-100, -100, -100, 7]), ([0, 1, 1, 1], [-100, 5, 6, 7]), ([1, 1, 1, 1], [-100] * 4)],
    ids=["a hole", "a target after padding", "no target"],
)
def test_a_batch_that_is_not_just_rows_is_not_packed(mask, labels):
    ids, labels, mask = (torch.tensor([values]).numpy() for values in ([4, 5, 6, 7], labels, mask))
    assert batches.unpadded(ids, labels, mask, None) is None


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("family", "fields"),
    [("gemma4", {"dtype": "fp16"}), ("qwen3_5_moe", {"quantization": "nf4", "lora_targets": "q_proj experts"})],
)
def test_a_current_family_takes_a_trainer(tiny_model, device, family, fields):
    model = loaded(tiny_model(family), device=device, max_steps=1, batch_size=16, **fields)
    with nbt.fast_step(model, progress=None):
        first = trainer_for(model, "SFT", max_steps=1, per_device_train_batch_size=16).train().training_loss
    own = nbt.train(model, nbt.load_data(PAIRS, progress=None), resume=False, progress=None)
    assert first == pytest.approx(own.losses[0], rel=0.05)  # trl also trains the line break after the end of a turn.
