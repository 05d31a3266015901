"""The recurrent layers of hybrid models on packed rows: the scan against its definition, and models against stock."""

import dataclasses

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import nbtoolkit as nbt
from nbtoolkit.data import Row
from nbtoolkit.hardware.trials import trial_names
from nbtoolkit.step import recurrence, trial_child
from nbtoolkit.step.batches import Packer
from nbtoolkit.step.decoding import decode, prompt_row
from nbtoolkit.step.recurrence import PackedRecurrence, ScanInputs
from tests.devices import DEVICES
from tests.hardware.fakes import card
from tests.pipeline import assert_stock, with_random_adapter
from tests.step.reference import assert_close, branching_rows, ours, random_rows, stock
from tests.step.stand_ins import delta_rule_token_by_token, install_fla

# With what the usual tiny configs lack: groups of heads, biases, a limited time step, and a recurrent last layer.
HYBRIDS = {
    "qwen3_5_text": {"layer_types": ["full_attention", "linear_attention"], "linear_key_head_dim": 8},
    "granitemoehybrid": {"mamba_n_groups": 2, "mamba_proj_bias": True, "time_step_limit": (0.5, 1.5)},
    "lfm2": {"layer_types": ["full_attention", "conv"], "conv_bias": True},
}


@pytest.fixture(autouse=True)
def _several_chunks(monkeypatch):
    monkeypatch.setattr(recurrence, "SCAN_CHUNK", 5)


def with_long_memory(model):
    """A fresh layer forgets within a token or two and has no biases, which would hide a state that is lost."""
    generator = torch.Generator().manual_seed(0)
    for name, weight in model.module.named_parameters():
        if name.endswith(("A_log", "bias", ".D")):
            weight.data.copy_(torch.randn(weight.shape, generator=generator) / 2 - 3 * name.endswith("A_log"))
    return model


@settings(max_examples=30, derandomize=True, deadline=None)
@given(st.lists(st.lists(st.integers(0, 1), min_size=1, max_size=14), min_size=1, max_size=6), st.booleans())
def test_each_row_is_scanned_and_convolved_as_if_it_were_alone(prompts, delta_rule):
    """With two tokens to choose from, rows branch anywhere, repeat, and end inside one another."""
    rows = [Row(np.array([*prompt, 0]), np.arange(len(prompt) + 1) == len(prompt)) for prompt in prompts]
    (batch,) = Packer(rows, share=True, align=4).batches(1000)
    random = torch.Generator().manual_seed(0)
    query, key, value = torch.randn(3, batch.input_ids.size, 2, 4, generator=random) / 2
    log_decay, strength = torch.rand(2, batch.input_ids.size, 2, generator=random)
    inputs = ScanInputs(query, key, value, -log_decay / 4, strength)
    taps = torch.randn(3, 4, generator=random)

    packed = PackedRecurrence(batch, ends=batch.predictors)
    outputs, states = packed.scan_with_states(inputs, delta_rule=delta_rule)
    convolved = packed.convolve(0, value[:, 0], taps)
    for row, span, state in zip(batch.rows, batch.spans, states, strict=True):
        places = span.places[: len(prompts[row])]
        alone = [tensor[places] for tensor in inputs]
        expected = delta_rule_token_by_token(*alone, torch.zeros(2, 4, 4), corrects=delta_rule)
        torch.testing.assert_close((outputs[places], state), expected, atol=1e-4, rtol=1e-4)
        by_torch = torch.nn.functional.conv1d(value[places, 0].T, taps.flip(0).T[:, None], padding=2, groups=4)
        torch.testing.assert_close(convolved[places], by_torch.T[: len(places)])


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("family", HYBRIDS)
def test_rows_that_branch_anywhere_match_stock(tiny_model, family, device):
    model = with_long_memory(with_random_adapter(tiny_model(family, **HYBRIDS[family]), device=device, dtype="fp32"))
    assert model.plan.blueprint.options.shared_prefix
    rows = branching_rows() + random_rows()[:2]
    expected = stock(model, rows)
    for variant in ({"tokens": 1000, "align": 16}, {"tokens": 60, "checkpointing": True}):
        assert_close(ours(model, rows, **variant), expected, 1e-4 if device == "cpu" else 5e-3)
    assert_stock(model)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("family", HYBRIDS)
def test_decoding_goes_on_from_each_prompts_own_state(tiny_model, family, device):
    """The prompts repeat, end inside one another, are shorter than the convolution, and finish at different times."""
    model = with_long_memory(with_random_adapter(tiny_model(family, **HYBRIDS[family]), device=device, dtype="fp32"))
    prompts = [list(range(5, 17)), [9], list(range(5, 12)), list(range(5, 17)), [*range(5, 10), 40, 41]]
    lengths = [2, 6, 1, 5, 4]
    seen = [[] for _ in prompts]

    def pick(logits, rows):
        for row, row_logits in zip(rows, logits, strict=True):
            seen[row].append(row_logits)
        return torch.tensor([20 + row for row in rows])

    with model.computing() as stepper, stepper.installed():
        stepper.micro_batch_tokens = 14
        decode(stepper, list(map(prompt_row, prompts)), pick, lambda row, token: len(seen[row]) < lengths[row])
    for row, prompt in enumerate(prompts):
        ids = torch.tensor([prompt + [20 + row] * (lengths[row] - 1)], device=device)
        with torch.no_grad():
            expected = model.module(input_ids=ids).logits[0, len(prompt) - 1 :]
        assert (torch.stack(seen[row]) - expected).norm() < (1e-4 if device == "cpu" else 5e-3) * expected.norm()


def test_flash_linear_attention_gives_the_same_step(tiny_model, monkeypatch):
    install_fla(monkeypatch)
    model = with_long_memory(with_random_adapter(tiny_model("qwen3_5_text")))
    exact = ours(model, branching_rows())
    by_fla = ours(model, branching_rows(), fla=True)
    assert_close(by_fla, exact, 2e-2)
    assert not torch.equal(by_fla[1], exact[1])


def test_the_trial_notices_a_kernel_that_drops_the_prefix(monkeypatch):
    monkeypatch.setattr(recurrence, "SCAN_CHUNK", 64)
    monkeypatch.setattr(
        trial_child, "compare", lambda *args, real=trial_child.compare: real(*args[:2], _small(args[2]), *args[3:])
    )
    install_fla(monkeypatch)
    trial_child.fla("cpu")
    install_fla(monkeypatch, drops_initial_state=True)
    with pytest.raises(ArithmeticError, match="wrong answer"):
        trial_child.fla("cpu")


def _small(shapes):
    return [(shape[0], 1, 32)[: len(shape)] for shape in shapes]


def gpu_with(packages, **trials):
    machine = card("sm_80", trials={"fp32": "ok", "bf16": "ok", "triton": "ok", **trials})
    return dataclasses.replace(machine, packages={**machine.packages, **dict.fromkeys(packages, "1")})


@pytest.mark.parametrize(
    ("packages", "trials", "dtype", "is_used", "is_offered"),
    [
        ([], {}, "bf16", False, True),
        (["fla-core"], {"fla": "ok"}, "bf16", True, False),
        (["fla-core"], {"fla": "ok"}, "fp16", False, False),
        (["fla-core"], {"fla": "wrong answer"}, "bf16", False, False),
    ],
)
def test_the_kernel_is_offered_and_used_only_after_its_trial(tiny_model, packages, trials, dtype, is_used, is_offered):
    machine = gpu_with(packages, **trials)
    plan = nbt.plan(nbt.Recipe(tiny_model("qwen3_5_text"), dtype=dtype), machine=machine)
    findings = str(nbt.doctor(machine))
    assert plan.blueprint.options.fla == is_used
    assert ("fla" in trial_names(machine, "cuda:0")) == bool(packages)
    offer = "pip install flash-linear-attention"
    assert (offer in plan.reasons["fast"]) == (offer in findings) == is_offered
    assert ("pip uninstall -y flash-linear-attention" in findings) == ("wrong answer" in trials.values())
    assert "flash-linear" not in nbt.plan(nbt.Recipe(tiny_model(), dtype=dtype), machine=machine).reasons["fast"]


@pytest.mark.parametrize(("layer_types", "packs"), [(["mamba", "attention"], False), (["attention"] * 2, True)])
def test_mamba_layers_are_left_to_their_own_kernels_where_those_are_installed(tiny_model, layer_types, packs):
    recipe = nbt.Recipe(tiny_model("granitemoehybrid", layer_types=layer_types))
    plan = nbt.plan(recipe, machine=gpu_with(["mamba-ssm"]))
    assert bool(plan.blueprint.options.attention) == packs == ("mamba-ssm" not in plan.reasons["fast"])
