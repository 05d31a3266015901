import dataclasses
import re
import shutil
import sys
from pathlib import Path

import pytest
import torch

import nbtoolkit as nbt
from nbtoolkit.exporters import checks
from nbtoolkit.exporters.gguf import architecture, llama_cpp
from nbtoolkit.exporters.source import ExportSource
from nbtoolkit.pretrained import checkpoint, gguf_tokenizers, hub
from nbtoolkit.pretrained.families import FAMILIES
from nbtoolkit.pretrained.gguf_support import why_no_gguf
from tests import pipeline, tiny
from tests.data import templates
from tests.exporters.common import gemma, leftovers, model_with, needs_llama_cpp, sentencepiece, split_by, warnings_in
from tests.grids import sampled
from tests.pipeline import Events

pytestmark = pytest.mark.slow

gguf = pytest.importorskip("gguf")

SCALED = {"rope_theta": 500.0, "factor": 8.0, "original_max_position_embeddings": 32}
LLAMA3 = {**SCALED, "rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LONG = {"rope_type": "longrope", "rope_theta": 500.0, "partial_rotary_factor": 0.5}
LONG |= {"short_factor": [1.0, 1.5, 2.0, 3.0], "long_factor": [4.0] * 4}
DYNAMIC = {"rope_type": "dynamic", "factor": 2.0}
GEMMA3 = {"full_attention": {"rope_type": "linear", "rope_theta": 1e3, "factor": 8.0}}
GEMMA3 |= {"sliding_attention": {"rope_type": "default", "rope_theta": 100.0}}
GEMMA4_MOE = {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 32}
GEMMA4_MOE |= {"attention_k_eq_v": True, "num_global_key_value_heads": 1, "hidden_size_per_layer_input": 0}
GEMMA4_MOE |= {"num_kv_shared_layers": 0}
GRANITE4 = {"embedding_multiplier": 2, "attention_multiplier": 0.4, "residual_multiplier": 0.7}
GRANITE4 |= {"shared_intermediate_size": 96, "position_embedding_type": "nope", "tie_word_embeddings": True}
DENSE = {"num_local_experts": 0, "num_experts_per_tok": 0}
ROPE = {"position_embedding_type": "rope", "rope_parameters": {"rope_type": "default", "rope_theta": 500.0}}
ATTENDING = {"layer_types": ["attention"] * 2}
LFM2 = {"num_hidden_layers": 3, "layer_types": ["conv", "full_attention", "conv"], "conv_L_cache": 4, "norm_eps": 0.01}
LFM2 |= {"block_auto_adjust_ff_dim": True, "block_ffn_dim_multiplier": 1.5, "block_multiple_of": 48}
MODELS = {
    "llama with biases": ("llama", {"attention_bias": True, "mlp_bias": True}),
    "llama 3": ("llama", {"rope_parameters": LLAMA3, "tie_word_embeddings": True}),
    "linear rope": ("llama", {"rope_parameters": {"rope_type": "linear", "rope_theta": 500.0, "factor": 4.0}}),
    "mistral": ("mistral", {"sliding_window": None, "head_dim": 32}),
    "qwen2": ("qwen2", {}),
    "qwen2 with yarn": ("qwen2", {"rope_parameters": {**SCALED, "rope_type": "yarn", "factor": 16.0}}),
    "qwen3": ("qwen3", {"head_dim": 32}),
    "granite": ("granite", {"embedding_multiplier": 2.0}),
    "granite 4": ("granitemoehybrid", GRANITE4 | ATTENDING | DENSE | ROPE),
    "granite 4 with experts and no rope": ("granitemoehybrid", GRANITE4 | ATTENDING),
    "granite 4 h-micro": ("granitemoehybrid", GRANITE4 | DENSE),
    "granite 4 h-tiny": ("granitemoehybrid", GRANITE4),
    "granite 4 hybrid with rope and groups": ("granitemoehybrid", ROPE | {"mamba_n_groups": 2, "mamba_d_conv": 3}),
    "lfm2": ("lfm2", LFM2),
    "smollm3": ("smollm3", {"num_hidden_layers": 4, "no_rope_layers": [1, 1, 1, 0]}),
    "ministral 3": ("mistral3", {}),
    "phi-3 with longrope": (
        "phi3",
        {"sliding_window": None, "original_max_position_embeddings": 256, "rope_parameters": LONG},
    ),
    "gemma 3": ("gemma3", {"query_pre_attn_scalar": 40, "rope_parameters": GEMMA3}),
    "gemma 3 for text": ("gemma3_text", {}),
    "gemma 4": ("gemma4", {"vocab_size_per_layer_input": 400}),
    "gemma 4 with experts": ("gemma4_text", GEMMA4_MOE),
    "qwen3 with experts": ("qwen3_moe", {}),
    "qwen3-vl": ("qwen3_vl", {}),
    "qwen3.5": ("qwen3_5", {}),
    "qwen3.5 with experts": ("qwen3_5_moe", {}),
}
ALWAYS = ("llama 3", "qwen3.5", "gemma 4", "granite 4", "granite 4 h-tiny", "lfm2")


def with_uneven_vectors(folder):
    """A new model's biases are all 0 and its norms all 1, which would hide their loss or their order."""
    from safetensors.torch import load_file, save_file

    file, generator = f"{folder}/model.safetensors", torch.Generator().manual_seed(0)
    weights = {
        k: w + 0.3 * torch.randn(w.shape, generator=generator) * (w.ndim == 1) for k, w in load_file(file).items()
    }
    if "gemma4" in Path(folder, "config.json").read_text():  # It has no attention scale, and counts on these norms.
        weights |= {key: weight / 4 for key, weight in weights.items() if key.endswith("k_norm.weight")}
    save_file(weights, file, metadata={"format": "pt"})
    return folder


@needs_llama_cpp
@pytest.mark.parametrize("name", sampled(MODELS, one_in=3, always=ALWAYS))
def test_llama_cpp_answers_as_the_trained_model(tmp_path, name, monkeypatch):
    monkeypatch.setattr(checkpoint, "_BLOCK_ELEMENTS", 1000)
    family, config = MODELS[name]
    base = with_uneven_vectors(tiny.build_model(tmp_path / "base", family, vocab_size=400, **config))
    model, events = pipeline.with_random_adapter(base, quantization="nf4"), Events()
    nbt.export(model, "out.gguf", progress=events)
    assert "4 of 4 conversations" in events.notes
    assert "llama.cpp" not in warnings_in(events) and bool(warnings_in(events)) == ("gemma4" in family)
    prompt = list(range(5, 105))
    with llama_cpp.serving(Path("out.gguf"), 256) as server:
        # The server reports no probabilities along with a token that is only a part of a character.
        options = {"n_predict": 1, "n_probs": 20, "grammar": 'root ::= "a"'}
        reply = server.ask("/completion", {"prompt": prompt, **options})
        answer = server.greedy(prompt, 12)
    with model.computing():
        scores = model.module(input_ids=torch.tensor([prompt + answer[:-1]])).logits[0, 99:].log_softmax(-1)
    torch.testing.assert_close(scores[range(len(answer)), answer], scores.amax(-1), atol=0.02, rtol=0)
    top = {item["id"]: item["logprob"] for item in reply["completion_probabilities"][0]["top_logprobs"]}
    torch.testing.assert_close(torch.tensor(list(top.values())), scores[0, list(top)], atol=0.02, rtol=0)


@needs_llama_cpp
@pytest.mark.parametrize("family", ["granitemoehybrid", "lfm2"])
def test_a_hybrid_with_new_tokens_runs_in_8_bits(tiny_model, family):
    targets = ["in_proj", "input_linear", "experts"] if family == "granitemoehybrid" else "all-linear"
    new_tokens = [f"<new {number}>" for number in range(100)]  # More than the embeddings have room for.
    model = pipeline.with_random_adapter(tiny_model(family), lora_targets=targets, new_tokens=new_tokens)
    nbt.export(model, "out.gguf", precision="q8_0", check=False, progress=None)
    prompt = model.tokenizer.encode("What colour is <new 99><new 0>?")
    with llama_cpp.serving(Path("out.gguf"), 256) as server:
        answer = server.greedy(prompt, 8)
    with model.computing():
        scores = model.module(input_ids=torch.tensor([prompt + answer[:-1]])).logits[0, len(prompt) - 1 :]
    torch.testing.assert_close(scores[range(len(answer)), answer], scores.amax(-1), atol=0.1, rtol=0)


TOKENIZERS = {
    name: lambda key=key: split_by(key[0], ignore_merges=key[1]) for key, name in gguf_tokenizers.PRE_TOKENIZERS.items()
} | {
    "sentencepiece": sentencepiece,
    "legacy sentencepiece": lambda: sentencepiece(legacy=True),
    "sentencepiece without a start token": lambda: sentencepiece(tiny.CHATML.replace("<|im_end|>", "</s>")),
    "gemma": gemma,
    "gemma 4": gemma,
    "llama 3 template": lambda: templates.byte_level(templates.LLAMA3),
    "reasoning template": lambda: templates.byte_level(templates.REWRITING),
    "no template": lambda: templates.byte_level(None),
}


@needs_llama_cpp
@pytest.mark.parametrize("name", sampled(TOKENIZERS, one_in=2))
def test_llama_cpp_tokenises_as_training_did(tmp_path, name):
    base = model_with(TOKENIZERS[name](), tmp_path / "base", **{"family": "gemma4_text"} if name == "gemma 4" else {})
    model, events = pipeline.with_random_adapter(base), Events()
    nbt.export(model, "phi3.gguf", progress=events)
    assert "4 of 4 conversations" in events.notes


@needs_llama_cpp
def test_the_check_notices_a_wrong_split_and_unpermuted_heads(tmp_path, monkeypatch):
    key = next(key for key, name in gguf_tokenizers.PRE_TOKENIZERS.items() if name == "qwen2")
    model, events = pipeline.with_random_adapter(model_with(split_by(key[0]), tmp_path / "base")), Events()
    monkeypatch.setitem(gguf_tokenizers.PRE_TOKENIZERS, key, "gpt-2")
    monkeypatch.setattr(architecture.Architecture, "interleaved", lambda self, tensor: tensor)
    nbt.export(model, "out.gguf", progress=events)
    assert "2 of 4 conversations" in warnings_in(events)
    assert "0 of 3 greedy answers" in warnings_in(events)


@needs_llama_cpp
@pytest.mark.parametrize("precision", ["bf16", "q8_0", "Q4_K_M"])
def test_each_precision_answers_and_stops(tuned, precision):
    model, run = tuned
    nbt.export(run, "out.gguf", precision=precision, check=False, progress=None)
    kind = gguf.GGUFReader("out.gguf").fields["general.file_type"].contents()
    assert gguf.LlamaFileType(kind).name == f"MOSTLY_{precision.upper()}"
    messages = [{"role": "system", "content": pipeline.SYSTEM}, {"role": "user", "content": "What colour is snow?"}]
    with llama_cpp.serving(Path("out.gguf"), 256) as server:
        reply = server.ask("/v1/chat/completions", {"messages": messages, "temperature": 0, "max_tokens": 20})
    assert reply["choices"][0]["message"]["content"] == nbt.generate(model, messages, progress=None)
    assert reply["choices"][0]["finish_reason"] == "stop"
    assert not leftovers()


def test_q8_0_holds_the_merged_weights_and_spares_rows_that_it_cannot_divide(tiny_model):
    from safetensors.torch import load_file

    model = pipeline.with_random_adapter(tiny_model(intermediate_size=80))
    nbt.export(model, "out.gguf", precision="q8_0", check=False, progress=None)
    merged = load_file(nbt.export(model, "merged", check=False, progress=None) / "model.safetensors")
    tensors = {tensor.name: tensor for tensor in gguf.GGUFReader("out.gguf").tensors}
    for part, kind in (("up", "Q8_0"), ("down", "F16")):
        tensor = tensors[f"blk.1.ffn_{part}.weight"]
        assert tensor.tensor_type.name == kind
        values = torch.tensor(gguf.dequantize(tensor.data, tensor.tensor_type))
        torch.testing.assert_close(values, merged[f"model.layers.1.mlp.{part}_proj.weight"], atol=3e-3, rtol=0)


@pytest.mark.parametrize(
    ("build", "named", "converter_may_know"),
    [
        (lambda folder: tiny.build_model(folder, "gemma2"), "architecture .gemma2", True),
        (lambda folder: tiny.build_model(folder, hidden_act="gelu"), "activation", False),
        (lambda folder: tiny.build_model(folder, rope_parameters=DYNAMIC), "rope", False),
        (lambda folder: tiny.build_model(folder, "smollm3"), "not every fourth", False),
        (lambda folder: tiny.build_model(folder, "granitemoehybrid", mamba_proj_bias=True), "mamba_proj_bias", False),
        (lambda folder: tiny.build_model(folder, "lfm2", conv_bias=True), "convolutions have biases", False),
        (lambda folder: tiny.build_model(folder, "lfm2", layer_types=None), "without convolutions", False),
        (lambda folder: model_with(split_by([r"\w+"]), folder), "splits text", True),
        (lambda folder: model_with(templates.sentencepiece_like(tiny.CHATML, "first"), folder), "splits text", True),
    ],
)
def test_what_is_not_known_is_foretold_and_refused_with_a_merged_folder(tmp_path, build, named, converter_may_know):
    model = pipeline.with_random_adapter(build(tmp_path / "base"))
    assert re.search(f"not as GGUF.*{named}", model.plan.export_note)
    with pytest.raises(nbt.ToolkitError, match=named) as refusal:
        nbt.export(model, "my model.gguf", check=False, progress=None)
    command = f"convert_hf_to_gguf.py '{tmp_path}/my model-merged' --outfile"
    assert (command in str(refusal.value)) == converter_may_know
    assert "ollama create" not in str(refusal.value)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["base", "my model-merged"]
    assert (tmp_path / "my model-merged/model.safetensors").exists()
    assert "TEMPLATE" in (tmp_path / "my model-merged/Modelfile").read_text()
    assert "tuned.gguf" not in (tmp_path / "my model-merged/README.md").read_text()


def test_every_form_of_the_plan_says_that_there_is_no_gguf_without_a_warning(tiny_model):
    from nbtoolkit.widgets.gauge import MemoryGauge
    from nbtoolkit.widgets.plan_view import PlanView

    for family, has_gguf in (("gpt2", False), ("granitemoehybrid", True)):
        view = PlanView(MemoryGauge())
        view.update(nbt.Recipe(tiny_model(family), device="cpu"), None, None)
        plan = view.plan
        for form in (repr(plan), plan._repr_html_(), plan.to_dict()["export_note"], view.verdict.value):
            assert ("GGUF" not in form) == has_gguf
        assert "GGUF" not in " ".join(plan.warnings)
        view.close()


def test_code_beside_a_known_model_counts_only_if_it_is_run(tmp_path):
    base = tiny.build_model(tmp_path / "base", "phi3", auto_map={"AutoModelForCausalLM": "own.Phi3"})
    assert nbt.export(pipeline.with_random_adapter(base), "out.gguf", check=False, progress=None).exists()
    assert "its own code" in why_no_gguf(hub.load_config(base), None, trust_remote_code=True)


def test_a_folder_that_was_not_written_is_not_pointed_at(tiny_model):
    Path("out-merged").mkdir()
    Path("out-merged/mine.txt").touch()
    with pytest.raises(nbt.ToolkitError, match="not written either") as refusal:
        nbt.export(pipeline.with_random_adapter(tiny_model("gemma2")), "out.gguf", progress=None)
    assert "--outfile" not in str(refusal.value) and "ollama create" not in str(refusal.value)


@needs_llama_cpp
def test_a_checkout_converts_what_is_not_known(tuned, monkeypatch):
    """The script is a stand-in that takes the real one's arguments, and hands back a file made beforehand."""
    model, events = tuned[0], Events()
    nbt.export(model, "made/first.gguf", check=False, progress=None)
    (script := Path("source", llama_cpp.CONVERTER)).parent.mkdir()
    script.write_text(
        "import pathlib, shutil, sys\n_, folder, _, file, _, kind = sys.argv\n"
        f"assert kind == 'f16' and {pipeline.SYSTEM!r} in pathlib.Path(folder, 'chat_template.jinja').read_text()\n"
        "shutil.copy('made/first.gguf', file)"
    )
    monkeypatch.setitem(FAMILIES, "llama", dataclasses.replace(FAMILIES["llama"], gguf=None))
    nbt.export(model, "out.gguf", llama_cpp="source", progress=events)
    assert "4 of 4 conversations" in events.notes and "TEMPLATE" in Path("Modelfile").read_text() and not leftovers()
    script.write_text("import a_missing_package")
    with pytest.raises(nbt.ToolkitError, match=r"could not convert.*a_missing_package"):
        nbt.export(model, "other.gguf", llama_cpp="source", progress=None)
    with pytest.raises(nbt.ToolkitError, match="has no convert_hf"):
        nbt.export(model, "other.gguf", llama_cpp="made", progress=None)
    assert not leftovers() and not list(Path().glob("other*"))


@needs_llama_cpp
@pytest.mark.parametrize("path", ["merged", "out.gguf"])
def test_the_users_rows_are_answered_by_both(tuned, path, monkeypatch):
    rows, events = [{"text": "No prompt"}, *tiny.colour_rows(6)], Events()
    nbt.export(tuned[1], path, check=False, check_data=rows, progress=events)
    assert "6 of 6 rows of check_data" in events.notes and not warnings_in(events)
    monkeypatch.setattr(ExportSource, "lora", {})
    monkeypatch.setattr(checks, "_AGREEMENT_ANSWER_TOKENS", 8)
    nbt.export(tuned[0], path, check=False, check_data=rows, overwrite=True, progress=events)
    assert "0 of 6 rows" in warnings_in(events) and "check_data[1], " in warnings_in(events)
    with pytest.raises(nbt.ToolkitError, match="no conversation"):
        nbt.export(tuned[0], f"other-{path}", check_data=rows[:1], progress=None)


def test_missing_tools_are_named(tuned, monkeypatch):
    monkeypatch.setenv("PATH", "")
    events = Events()
    nbt.export(tuned[0], "out.gguf", progress=events)
    assert "not checked, because llama-server is not on the PATH" in events.notes
    with pytest.raises(nbt.ToolkitError, match="needs llama-quantize"):
        nbt.export(tuned[0], "small.gguf", precision="q4_k_m")
    monkeypatch.setitem(sys.modules, "gguf", None)
    with pytest.raises(nbt.ToolkitError, match="pip install gguf"):
        nbt.export(tuned[0], "other.gguf")


@needs_llama_cpp
def test_a_check_that_does_not_fit_in_memory_is_skipped_aloud(tuned, monkeypatch):
    monkeypatch.setattr(checks, "memory_bytes", lambda: (10**6, 10**5))
    events = Events()
    assert nbt.export(tuned[0], "out.gguf", progress=events).exists()
    assert "not checked: llama.cpp would need" in warnings_in(events)


@needs_llama_cpp
def test_llama_cpp_failures_carry_its_words():
    Path("bad.gguf").write_text("not a model")
    with (
        pytest.raises(nbt.ToolkitError, match=r"did not load it.*(error|failed)"),
        llama_cpp.serving(Path("bad.gguf"), 9),
    ):
        pass
    with pytest.raises(nbt.ToolkitError, match=r"could not make Q4_0.*(error|failed)"):
        llama_cpp.quantize_file(Path("bad.gguf"), Path("small.gguf"), "q4_0")


def test_a_sliding_window_limits_the_context(tiny_model):
    events = Events()
    nbt.export(pipeline.with_random_adapter(tiny_model("mistral")), "out.gguf", check=False, progress=events)
    assert "beyond 8 tokens" in warnings_in(events)
    assert "PARAMETER num_ctx 8\n" in Path("Modelfile").read_text()


@pytest.mark.hub
@needs_llama_cpp
@pytest.mark.further
def test_smollm2_from_training_to_llama_cpp():
    _, run = pipeline.trained(hub.EXAMPLE, data=pipeline.colours(2), max_steps=2, learning_rate=5e-4)
    events = Events()
    nbt.export(run.directory, "smol.gguf", progress=events)
    assert "4 of 4 conversations" in events.notes
    assert not warnings_in(events)
    assert "You are a helpful AI assistant named SmolLM" in Path("Modelfile").read_text()
    Path("smol.gguf").unlink()
    shutil.rmtree(run.directory)
