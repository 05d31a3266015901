"""Which parts of the fast step apply to a model on a backend, and why. Planning reads this, so it imports no torch."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

from nbtoolkit.installing.features import FLA_OFFER
from nbtoolkit.pretrained.families import family_in

if TYPE_CHECKING:
    from torch import Tensor
    from transformers import PretrainedConfig

WIDEST_BLOCK = 8192
"""The most vocabulary entries that the output head scores at once."""
CPU_TILE = 96
GPU_TILE = 512
"""Tiled attention takes this many queries of a row at once."""
SCAN_CHUNK = 64
"""A recurrent layer's scan takes up to this many tokens of a row at once."""
KEPT_KEYS = 512
"""On a CPU, tiled attention keeps the probabilities of this many tokens at a row's start for the backward pass."""

Kernel = Literal["matmul", "sdpa", "flash", "efficient", "varlen"]
"""How packed rows attend. "matmul" is tiled attention."""
VARLEN_KERNELS = ("flash", "efficient", "varlen")
"""These take rows of any lengths in one call. The first two are torch's, and the last is the flash-attn package's."""
_KERNEL_WORDS: dict[Kernel | None, str] = {
    "flash": "torch's variable-length flash",
    "efficient": "torch's variable-length memory-efficient",
}


@dataclass(frozen=True)
class StepOptions:
    """The optimisations that a step uses. The defaults are the stock step: padded rows through the model's forward."""

    attention: Kernel | None = None
    """Pack rows without padding and attend within each by this kernel."""
    sdpa_up_to: int = 0
    """Rows of up to this many tokens take SDPA in place of matmuls."""
    varlen_windows: bool = True
    """Whether a variable-length kernel may take layers with a sliding window. If not, they attend in tiles."""
    shared_prefix: bool = False
    """Compute only once the tokens that several packed rows start with."""
    head: Literal["blocks", "trl"] | None = None
    """Run the output head on the scored tokens alone, by our blockwise loss or by trl's."""
    fused_lora: bool = False
    """Linear layers and their adapters as `FusedLinears`."""
    fused_layers: bool = False
    """RMS norms, the rotary embedding and the gated MLP, which need a known family."""
    torch_norm: bool = False
    """The RMS norms by torch's fused kernel."""
    liger: bool = False
    """SwiGLU and the rotary embedding by Liger's kernels."""
    fla: bool = False
    """The gated delta rule of packed rows by flash-linear-attention's variable-length kernel."""
    widen: bool = False
    """Multiply in fp32 what is stored in 16 bits, for CPUs that only emulate that dtype."""
    align: int = 1
    """Round token counts up to a multiple of this: oneDNN compiles and keeps a kernel for every 16-bit shape."""


@dataclass(frozen=True)
class SpeedUps:
    """Ways to spend left-over memory on speed. None of them changes a result by more than rounding."""

    layers_without_checkpoint: int = 0
    """With checkpointing, this many of the last layers go without."""
    dequantized_weights: bool = False
    """The quantized matrices that a checkpointed layer unpacks for its second pass serve its backward pass too."""
    dequantized_scales: bool = False
    """The scales of 4-bit matrices, which are themselves quantized, are unpacked once for the run."""
    keep_mlp_activations: bool = False
    """A layer without a checkpoint keeps all of its MLP's wide tensors."""
    prepacked_weights: bool = False
    """A CPU keeps two more copies of the frozen matrices, in the layout that it multiplies fastest."""
    worker_threads: int = 1
    """A CPU runs micro-batches in this many worker threads at once."""


@dataclass(frozen=True)
class Scoring:
    """How a layer turns queries and keys into attention weights."""

    scale: float
    window: int | None = None
    """The sliding window: how many keys a query sees, its own included."""
    softcap: float | None = None
    dropout: float = 0.0
    sinks: Tensor | None = None
    """(heads,): for each head, the score of a key that has no value."""


@dataclass(frozen=True)
class Backend:
    """What `choose_options` needs to know about the hardware."""

    is_cpu: bool
    dtype: str
    native_dtype: bool
    """Whether the device computes in `dtype` without emulating it."""
    attention: str
    """transformers' name of the attention implementation that the model is loaded with."""
    attention_is_explicit: bool
    """Whether the user chose that implementation."""
    efficient_sdpa: bool
    """Whether SDPA has a kernel here whose memory is linear in the row's length."""
    passed: frozenset[str]
    """The trials that the device has passed. An optional kernel is used only on their word."""
    packages: frozenset[str]
    """Those of the packages that a Machine records which are installed."""


def choose_options(
    config: PretrainedConfig,
    backend: Backend,
    *,
    lora_dropout: float,
    longest_row: int,
    plain_head: bool = True,
    dora: bool = False,
) -> tuple[StepOptions, str]:
    """The fastest options that are safe for this model and backend, and the reason as the plan shows it.

    `plain_head` is False once the loaded model has shown that its head does more than ours.
    """
    text_config = config.get_text_config()
    family = family_in(config)
    is_half_on_cpu = backend.is_cpu and backend.dtype != "fp32"
    is_sdpa_in_cpu_fp32 = backend.is_cpu and backend.dtype == "fp32" and backend.attention == "sdpa"
    has_dropout = lora_dropout > 0 or _has_rate(text_config, ("dropout", "pdrop"))
    obstacle = _packing_obstacle(text_config, backend, longest_row, family.attention_sinks) if family.packing else None
    packs = family.packing and not obstacle
    kernel = _choose_kernel(text_config, backend) if packs else None
    options = StepOptions(
        attention=kernel,
        varlen_windows=kernel != "flash" or "flash_varlen_window" in backend.passed,
        sdpa_up_to=CPU_TILE if is_sdpa_in_cpu_fp32 else 0,
        shared_prefix=packs and not has_dropout,
        head=_choose_head(backend) if plain_head else None,
        fused_lora=lora_dropout == 0 and not dora,
        fused_layers=family.fused_layers,
        torch_norm=family.fused_layers and bool(family.norm) and "fused_norm" in backend.passed,
        liger=family.fused_layers and "liger_kernel" in backend.passed,
        fla=packs and family.delta_rule and backend.dtype == "bf16" and "fla" in backend.passed,
        widen=is_half_on_cpu and not backend.native_dtype,
        align=16 if is_half_on_cpu and backend.native_dtype else 1,
    )

    sentences = []
    if used := _parts_in_words(options):
        sentences.append(f"Uses {', '.join(used)}.")
    if not family.packing:
        sentences.append(f"{config.model_type} is not known to pack safely, so it keeps stock padded rows.")
    elif obstacle:
        sentences.append(f"Rows are padded on the stock path, because {obstacle}.")
    elif has_dropout:
        sentences.append("Dropout differs from row to row, so each row computes the shared prefix for itself.")
    if packs and family.delta_rule and _is_worth_installing_fla(backend):
        sentences.append(FLA_OFFER)
    if not plain_head:
        sentences.append("Its output head does more than a product, a scale and a cap, so the stock head stays.")
    if lora_dropout or dora:
        sentences.append(f"{'DoRA' if dora else 'lora_dropout'} needs the stock LoRA layers.")
    return options, " ".join(sentences)


def varlen_takes(options: StepOptions, head_size: int, *, windowed: bool, softcap: bool) -> bool:
    """Whether the options name a variable-length kernel that can serve such a layer."""
    kernel = options.attention
    if windowed and not options.varlen_windows:
        return False
    if kernel == "flash":
        # Between 192 and 256, its backward pass does not run on consumer cards.
        takes_head_size = head_size % 8 == 0 and (head_size <= 192 or head_size == 256)
        return takes_head_size and not softcap
    if kernel == "efficient":  # torch's gradient for it forgets the window.
        return head_size % 8 == 0 and not softcap and not windowed
    return kernel == "varlen"


def head_block_width(targets: int, *, on_cpu: bool) -> int:
    """How many vocabulary entries to score at once.

    On a CPU the logits should stay in cache. On a GPU the blocks should be few.
    """
    logits_at_once = 2**19 if on_cpu else 2**25
    width = logits_at_once // targets // 256 * 256
    return max(512, min(WIDEST_BLOCK, width))


def draws_random_numbers(config: PretrainedConfig, lora_dropout: float) -> bool:
    """Whether a training step draws random numbers, for dropout or for a router's noise."""
    endings = "dropout", "drop", "dropout_prob", "noise", "dropout_rate"
    return lora_dropout > 0 or _has_rate(config.get_text_config(), endings)


def rope_limit(text_config: PretrainedConfig) -> int | None:
    """The length past which the rotary frequencies depend on the longest row in the batch. None if they never do."""
    rope = getattr(text_config, "rope_parameters", None) or {}
    per_layer_type = [value for value in rope.values() if isinstance(value, dict)]
    for parameters in per_layer_type or [rope]:
        if parameters.get("rope_type") in ("dynamic", "longrope"):
            return int(parameters.get("original_max_position_embeddings") or text_config.max_position_embeddings)
    return None


def _packing_obstacle(text_config: PretrainedConfig, backend: Backend, longest_row: int, has_sinks: bool) -> str | None:
    """Why this model of a family that packs cannot, as the end of a sentence."""
    is_bidirectional = getattr(text_config, "use_bidirectional_attention", None) not in (None, False, "vision")
    if is_bidirectional or not getattr(text_config, "is_causal", True):
        return "this model attends in both directions"
    if "mamba-ssm" in backend.packages and not backend.is_cpu and _has_mamba_layers(text_config):
        return "mamba-ssm's kernels are installed, which transformers' own layers use"
    limit = rope_limit(text_config)
    if limit and longest_row > limit:
        return "its rotary frequencies change with the length of the batch"
    has_softcap = getattr(text_config, "attn_logit_softcapping", None)
    if _has_attention_dropout(text_config) and (has_sinks or has_softcap):
        return f"no packed kernel has both attention dropout and {'sinks' if has_sinks else 'a softcap'}"
    return None


def _has_mamba_layers(text_config: PretrainedConfig) -> bool:
    return hasattr(text_config, "mamba_d_state") and not all(
        kind in ("attention", "full_attention") for kind in getattr(text_config, "layers_block_type", ())
    )


def _is_worth_installing_fla(backend: Backend) -> bool:
    """Whether flash-linear-attention is missing where Triton has been seen to work. Its kernels are in fla-core."""
    return backend.dtype == "bf16" and "triton" in backend.passed and "fla-core" not in backend.packages


def _choose_kernel(text_config: PretrainedConfig, backend: Backend) -> Kernel:
    if backend.attention == "flash_attention_2":
        return "varlen"
    if _has_attention_dropout(text_config):
        return "sdpa"
    if backend.attention == "eager":
        return "matmul"
    if backend.attention_is_explicit:
        return "sdpa"
    # On a CPU, SDPA scores the keys that causality hides too, and its backward pass is slow in 16 bits. On cards
    # without an efficient kernel it keeps quadratic matrices.
    if backend.is_cpu or not backend.efficient_sdpa:
        return "matmul"
    if "flash_varlen" in backend.passed and backend.dtype != "fp32":
        return "flash"
    if "efficient_varlen" in backend.passed:
        return "efficient"
    return "sdpa"


def _choose_head(backend: Backend) -> Literal["blocks", "trl"]:
    runs_trls_kernel = backend.dtype == "bf16" and backend.native_dtype and "triton" in backend.passed
    return "trl" if runs_trls_kernel else "blocks"


def _parts_in_words(options: StepOptions) -> list[str]:
    """The optimisations that are on, as the plan names them."""
    kernel = _KERNEL_WORDS.get(options.attention, options.attention)
    parts = {
        f"packed rows with {kernel} attention": options.attention,
        "a shared prefix computed once": options.shared_prefix,
        "the output head on answer tokens only": options.head,
        "fused LoRA layers": options.fused_lora,
        "torch's fused norm": options.torch_norm,
        "Liger's kernels": options.liger,
        "flash-linear-attention's kernel": options.fla,
    }
    return [words for words, is_used in parts.items() if is_used]


def _has_attention_dropout(text_config: PretrainedConfig) -> bool:
    return _has_rate(text_config, ("attention_dropout", "attn_pdrop"))


def _has_rate(text_config: PretrainedConfig, endings: tuple[str, ...]) -> bool:
    """Whether a field with one of these endings is above 0. GPT-2's "summary" fields are for an unused head."""
    fields = vars(text_config)
    return any(fields[name] for name in fields if name.endswith(endings) and not name.startswith("summary"))
