import pytest
import torch

import nbtoolkit as nbt
from benchmarks import scaled_memory
from nbtoolkit.common.units import GIB
from tests.devices import GPUS
from tests.pipeline import Events, with_random_adapter
from tests.planning.shapes import mistral_7b
from tests.tiny import FAMILIES

TEXTS = [{"text": f"{number}" + "x" * 127} for number in range(2)]


def bytes_kept_for_backward(model):
    weights = {tensor.untyped_storage().data_ptr() for tensor in model.module.parameters()}
    storages = {}

    def keep(tensor):
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
        return tensor.detach()

    rows = list(model.tokenized(nbt.load_data(TEXTS, progress=None), Events(), model.trained.kinds))
    with (
        model.computing(training=True) as stepper,
        stepper.installed(),
        torch.autograd.graph.saved_tensors_hooks(keep, lambda x: x),
    ):
        (batch,) = stepper.split(rows)
        stepper.log_probs(batch)
    return sum(storage.nbytes() for address, storage in storages.items() if address not in weights)


@pytest.mark.parametrize(
    "fields", [{}, {"fast": False}, {"dtype": "bf16"}, {"dtype": "bf16", "fast": False, "attention": "eager"}]
)
@pytest.mark.parametrize("family", ["llama", "qwen3", "gemma2", "phi3", "gpt2", "bloom", "cohere", "mixtral"])
@pytest.mark.sample(8)
def test_the_formula_follows_what_autograd_really_keeps(tiny_model, family, fields):
    """The difference between three layers and two is one layer's share."""
    name = "n_layer" if "n_layer" in FAMILIES[family] else "num_hidden_layers"
    models = [with_random_adapter(tiny_model(family, **{name: count}), lora_rank=2, **fields) for count in (2, 3)]
    measured = [bytes_kept_for_backward(model) for model in models]
    predicted = [nbt.plan(model.plan.recipe, TEXTS).memory.activation_bytes for model in models]
    # The formula takes the eager softmax to be in fp32. GPT-2's is not, on a CPU, so there it errs on the safe side.
    most = 1.6 if (family, fields.get("attention")) == ("gpt2", "eager") else 1.3
    assert 0.85 < (predicted[1] - predicted[0]) / (measured[1] - measured[0]) < most


@pytest.mark.parametrize(
    ("family", "kinds", "sizes"),
    [
        (
            "qwen3_5_text",
            ("linear_attention", "full_attention"),
            {"linear_key_head_dim": 64, "linear_value_head_dim": 64},
        ),
        ("granitemoehybrid", ("mamba", "attention"), {"mamba_d_state": 64, "num_local_experts": 0}),
    ],
)
def test_the_formula_follows_what_a_packed_scan_keeps(tiny_model, family, kinds, sizes):
    folders = [
        tiny_model(family, num_hidden_layers=n, layer_types=[kinds[0]] * (n - 1) + [kinds[1]], **sizes) for n in (2, 3)
    ]
    models = [with_random_adapter(folder, lora_rank=2) for folder in folders]
    measured = [bytes_kept_for_backward(model) for model in models]
    predicted = [nbt.plan(model.plan.recipe, TEXTS).memory.activation_bytes for model in models]
    assert 0.95 < (predicted[1] - predicted[0]) / (measured[1] - measured[0]) < 1.2


@pytest.mark.parametrize("family", ["llama", "gpt2", "mixtral", "lfm2", "gemma3"])
@pytest.mark.parametrize("quantization", ["none", "nf4"])
def test_weights_and_adapter_are_counted_from_the_module_tree(tiny_model, family, quantization):
    model = with_random_adapter(tiny_model(family), quantization=quantization, fast=False)
    adapter = sum(weight.nbytes for weight in model.module.parameters() if weight.requires_grad)
    assert model.plan.memory.adapter_bytes == 4 * adapter
    assert model.plan.memory.weights_bytes == pytest.approx(model.weights_bytes - adapter, rel=0.02)


@pytest.mark.parametrize(
    ("quantization", "batch", "published"),
    [("none", 4, 24.871), ("none", 8, 36.082), ("nf4", 4, 15.249), ("nf4", 8, 26.461)],
)
def test_published_a100_peaks_of_the_stock_step(tmp_path, quantization, batch, published):
    """Allocated GiB from foundation-model-stack/fms-acceleration, scripts/benchmarks/refs/a100_80gb.csv."""
    step = {"batch_size": batch, "max_length": 4096, "micro_batch_tokens": 4096 * batch, "gradient_checkpointing": True}
    lora = {"lora_targets": "q_proj k_proj v_proj o_proj", "lora_dropout": 0.1}
    recipe = nbt.Recipe(mistral_7b(tmp_path), quantization=quantization, fast=False, offload=False, **step, **lora)
    assert nbt.plan(recipe, machine="openshift-a100").memory.peak_bytes / GIB == pytest.approx(published, rel=0.1)


@pytest.mark.parametrize("family", ["mamba", "falcon", "gpt_neox", "opt", "gpt_oss", "qwen3_5_text", "deepseek_v3"])
def test_any_causal_architecture_is_planned_from_its_config(tmp_path, family):
    from transformers import AutoConfig

    AutoConfig.for_model(family).save_pretrained(tmp_path)
    memory = nbt.plan(nbt.Recipe(tmp_path, max_length=256), machine="openshift-a100").memory
    assert min(memory.weights_bytes, memory.adapter_bytes, memory.activation_bytes + memory.loss_bytes) > 0


@pytest.mark.parametrize(("name", "tokens", "is_for_t4"), scaled_memory.CASES)
def test_the_larger_suggestions_fit_without_offload(name, tokens, is_for_t4):
    plan = scaled_memory.full_plan(name, tokens, is_for_t4)
    assert plan.fits and plan.dtype == ("fp16" if is_for_t4 else "bf16")


@pytest.mark.parametrize("device", GPUS)
@pytest.mark.parametrize("name", ["Qwen/Qwen3.5-9B", "openai/gpt-oss-20b"])
def test_the_estimate_follows_a_cards_allocations(device, name):
    fields = {"device": device, "quantization": "nf4", "gradient_checkpointing": True, "verify": False}
    before = torch.cuda.memory_allocated(device)
    memory, peak = scaled_memory.measure(name, 16, 4, 128, **fields)
    assert memory.peak_bytes == pytest.approx(peak - before, rel=0.1)
