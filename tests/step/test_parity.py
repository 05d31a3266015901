import pytest
import torch

import nbtoolkit as nbt
from nbtoolkit.installing import features
from nbtoolkit.pretrained.families import family_in
from nbtoolkit.step import head, linears, tiled_attention
from nbtoolkit.step.options import SpeedUps
from tests.grids import sampled
from tests.pipeline import assert_stock, with_random_adapter
from tests.step.reference import assert_close, branching_rows, errors, ours, random_rows, stock
from tests.step.stand_ins import install_flash_attn
from tests.tiny import FAST_FAMILIES

HAS_TRLS_HEAD = features.installed("trl", features.TRL_WITH_FUSED_HEAD)
ROWS = random_rows() + branching_rows()[:3]


@pytest.fixture(autouse=True)
def _several_tiles_and_blocks(monkeypatch):
    monkeypatch.setattr(tiled_attention, "CPU_TILE", 12)
    monkeypatch.setattr(tiled_attention, "KEPT_KEYS", 30)
    monkeypatch.setattr(head, "head_block_width", lambda targets, on_cpu: 100)


@pytest.mark.parametrize(
    ("family", "quantization"),
    [
        *((family, "none") for family in FAST_FAMILIES),
        *((family, "nf4") for family in sampled(FAST_FAMILIES, one_in=3, always=("llama", "qwen3_moe"))),
    ],
)
@pytest.mark.sample(10)
def test_every_variant_matches_stock_in_fp32(tiny_model, monkeypatch, family, quantization):
    model = with_random_adapter(tiny_model(family), quantization=quantization)
    options = model.plan.blueprint.options
    record = family_in(model.config)
    assert (options.attention, options.shared_prefix) == (("matmul", True) if record.packing else (None, False))
    assert options.head and options.fused_lora and options.fused_layers
    expected = stock(model, ROWS)
    install_flash_attn(monkeypatch)
    for variant in (
        {},
        {"checkpointing": True},
        {"sdpa_up_to": 0},
        {"sdpa_up_to": 0, "shared_prefix": False, "align": 16, "checkpointing": True},
        {"attention": "sdpa", "align": 16, "tokens": 1000},
        {"attention": "varlen"},
        {"attention": "varlen", "shared_prefix": False, "head": "trl" if HAS_TRLS_HEAD else "blocks"},
        {"attention": None, "fused_lora": False},
        {"attention": None, "head": None, "fused_lora": False, "fused_layers": False, "checkpointing": True},
        {"tokens": 1},
        {"speed_ups": SpeedUps(keep_mlp_activations=True, prepacked_weights=True), "torch_norm": True},
        {"speed_ups": SpeedUps(layers_without_checkpoint=1, dequantized_weights=True), "checkpointing": True},
    ):
        kernel = variant.get("attention")
        if (kernel and not record.packing) or (kernel == "varlen" and record.attention_sinks):
            continue
        assert max(errors(ours(model, ROWS, **variant), expected)) < 1e-4, variant
    assert_stock(model)


@pytest.mark.parametrize(("experts", "positions"), [(0, "rope"), (4, "nope")])
def test_granite_4_without_mamba_layers_matches_stock(tiny_model, experts, positions):
    sizes = {"layer_types": ["attention"] * 2, "num_local_experts": experts, "position_embedding_type": positions}
    model = with_random_adapter(tiny_model("granitemoehybrid", **sizes))
    assert model.plan.blueprint.options.shared_prefix
    expected = stock(model, ROWS)
    for variant in ({}, {"checkpointing": True}, {"speed_ups": SpeedUps(keep_mlp_activations=True)}):
        assert_close(ours(model, ROWS, **variant), expected, 1e-4)


@pytest.mark.parametrize("dtype", ["bf16", "fp16"])
@pytest.mark.parametrize("family", ["llama", "qwen2", "granite", "gemma2", "phi3", "gpt2", "ministral3"])
@pytest.mark.sample(5)
def test_half_precision_is_as_near_to_fp32_as_stock_is(tiny_model, family, dtype):
    exact = stock(with_random_adapter(tiny_model(family)), ROWS)
    model = with_random_adapter(tiny_model(family), dtype=dtype)
    rounding = errors(stock(model, ROWS), exact)[1]
    assert rounding < {"bf16": 0.1, "fp16": 0.02}[dtype]
    for variant in ({"widen": False, "align": 16}, {"widen": False, "attention": "sdpa"}, {"widen": True}):
        assert_close(ours(model, ROWS, scale=1024, **variant), exact, 1.5 * rounding)


@pytest.mark.parametrize("quantization", ["fp4", "int8"])
def test_other_quantizations_match_stock(tiny_model, quantization):
    model = with_random_adapter(tiny_model("qwen2"), quantization=quantization)
    assert_close(ours(model, ROWS), stock(model, ROWS))


@pytest.mark.parametrize("kernel", ["matmul", "sdpa"])
@pytest.mark.parametrize("family", ["llama", "gemma2"])
def test_rows_that_branch_anywhere_match_stock(tiny_model, family, kernel):
    model = with_random_adapter(tiny_model(family))
    expected = stock(model, branching_rows())
    for tokens in (60, 1000):
        assert_close(ours(model, branching_rows(), attention=kernel, tokens=tokens), expected)


def test_layers_without_an_adapter_pass_the_gradient_on(tiny_model):
    model = with_random_adapter(tiny_model(), lora_targets=["v_proj", "up_proj"])
    assert_close(ours(model, ROWS), stock(model, ROWS))


@pytest.mark.parametrize("family", ["bloom", "cohere", "mixtral"])
def test_other_architectures_are_padded_and_say_so(tiny_model, family):
    model = with_random_adapter(tiny_model(family))
    assert model.plan.blueprint.options.attention is None and model.plan.blueprint.options.head
    assert "stock padded rows" in model.plan.reasons["fast"]
    for checkpointing in (False, True):
        assert_close(ours(model, ROWS, checkpointing=checkpointing), stock(model, ROWS))


def test_a_tiny_fp16_gradient_survives_the_head():
    hidden = torch.randn(8, 64, generator=torch.Generator().manual_seed(0)).half().requires_grad_()
    weight = (0.05 * torch.randn(384, 64, generator=torch.Generator().manual_seed(1))).half()
    targets, many_tokens, loss_scale = torch.arange(8), 1e7, 2.0**16
    loss = -head.blockwise_log_probs(hidden, targets, head.Head(weight, 1.0, None), widen=False).sum()
    (loss / many_tokens * loss_scale).backward()
    exact = hidden.detach().float().requires_grad_()
    torch.nn.functional.cross_entropy(exact @ weight.float().T, targets, reduction="sum").backward()
    assert (hidden.grad.float() * many_tokens / loss_scale - exact.grad).norm() < 0.01 * exact.grad.norm()


@pytest.mark.parametrize(
    ("family", "config", "fields", "off", "words"),
    [
        ("llama", {}, {"lora_dropout": 0.1}, ["shared_prefix", "fused_lora"], "Dropout"),
        ("gpt2", {"attn_pdrop": 0.1}, {}, ["shared_prefix"], "Dropout"),
        ("gemma2", {"attention_dropout": 0.1}, {}, ["attention"], "softcap"),
        ("llama", {}, {"fast": False}, ["attention", "head", "fused_lora", "fused_layers", "shared_prefix"], "stock"),
    ],
)
def test_a_broken_assumption_takes_the_stock_path_for_that_part(tiny_model, family, config, fields, off, words):
    plan = nbt.plan(nbt.Recipe(tiny_model(family, **config), **fields))
    assert not any(getattr(plan.blueprint.options, part) for part in off)
    assert words in plan.reasons["fast"]


def test_length_dependent_rope_is_packed_only_below_its_limit(tiny_model):
    rope = {"rope_type": "longrope", "short_factor": [1.0] * 8, "long_factor": [4.0] * 8, "rope_theta": 1e4}
    folder = tiny_model("phi3", rope_parameters=rope, original_max_position_embeddings=64)
    assert nbt.plan(nbt.Recipe(folder, max_length=65)).blueprint.options.attention is None
    model = with_random_adapter(folder, max_length=64)
    assert model.plan.blueprint.options.attention
    assert_close(ours(model, ROWS), stock(model, ROWS))


@pytest.mark.parametrize(
    ("machine", "kernel", "loss"),
    [
        ("colab-t4", "sdpa", "blocks"),
        ("openshift-a100", "sdpa", "blocks"),
        ("rx6800", "matmul", "blocks"),
        ("macbook", "matmul", "blocks"),
    ],
)
def test_each_backend_gets_its_variant(tiny_model, machine, kernel, loss):
    options = nbt.plan(nbt.Recipe(tiny_model()), machine=machine).blueprint.options
    assert (options.attention, options.head, options.widen) == (kernel, loss, False)


@pytest.mark.parametrize("tokens", [1, 5, 200])
@pytest.mark.parametrize("threads", [1, 2, 3, 5])
def test_a_thin_product_is_the_plain_one(monkeypatch, tokens, threads):
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
    x, weight = torch.randn(tokens, 16), torch.randn(24, 16)
    torch.testing.assert_close(linears.times_transposed(x, weight), x @ weight.T)
