"""Faster forwards for the parts of a decoder layer, and what keeps its rotary angles right.

`fast_forwards` finds the linear layers, gated MLPs, RMS norms and rotary embeddings in a layer. Each new forward makes
fewer passes over memory than the stock one, and keeps less for the backward pass.

The last section gives every token its true rotary angles, whatever torch's matmul precision is and whichever rows lie
beside it.
"""

from __future__ import annotations

import contextlib
import contextvars
import functools
import inspect
import types
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from nbtoolkit.data import Row
from nbtoolkit.pretrained.families import family_in
from nbtoolkit.pretrained.modules import AutogradContext, DynamicModule, aligned, no_autocast, swapped
from nbtoolkit.step.batches import DeviceArrays, fed_tokens, longest_of_runs
from nbtoolkit.step.gated_mlp import down_projection, gated_forward
from nbtoolkit.step.linears import FusedLinears
from nbtoolkit.step.options import StepOptions

if TYPE_CHECKING:
    from transformers import PretrainedConfig

Forward = Callable[..., Any]
"""A module's forward. Its arguments and its result differ from family to family."""
Fuse = Callable[[Sequence[nn.Module]], FusedLinears | None]
"""`FusedLinears.of`, with the step's settings filled in."""

# In the known families, the linear layers of each set read the same tensor.
_SIBLINGS = (("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj"))
_STOCK_ROTARY = "apply_rotary_pos_emb"
# Carries the scored tokens from the last layer to its MLP, in each worker thread apart.
_scored_tokens: contextvars.ContextVar[DeviceArrays | None] = contextvars.ContextVar("scored", default=None)


def fast_forwards(
    parent: nn.Module, config: PretrainedConfig, options: StepOptions, fuse: Fuse
) -> Iterator[tuple[nn.Module, Forward]]:
    """Yield each module under `parent` that has a faster forward, with that forward. `config` is the whole model's."""
    norm_kind = family_in(config).norm if options.fused_layers else None

    def fused(layers: list[nn.Module]) -> FusedLinears | None:
        return fuse(layers) if options.fused_lora else None

    children: dict[str, DynamicModule] = dict(parent.named_children())
    if options.fused_layers:
        for names in _SIBLINGS:
            if not children.keys() >= set(names):
                continue
            if siblings := fused([children[name] for name in names]):
                for name, forward in zip(names, siblings.forwards(), strict=True):
                    yield children.pop(name), forward

    for child in children.values():
        if linear := fused([child]):
            yield child, linear.forwards()[0]
        elif norm_kind and _is_frozen_rms_norm(child):
            yield child, norm_forward(child, adds_one=norm_kind == "1 + weight", fused=options.torch_norm)
        elif not hasattr(child, "base_layer"):  # A peft layer that cannot be fused stays stock, with all inside it.
            if options.fused_layers:
                down_layer = down_projection(child)
                down = fused([down_layer]) if down_layer else None
                if down:
                    block_forward = gated_forward(child, down, config.get_text_config(), liger=options.liger)
                else:
                    block_forward = rotary_forward(child, liger=options.liger)
                if block_forward:
                    yield child, block_forward
            yield from fast_forwards(child, config, options, fuse)


def last_layer_forwards(layer_forward: Forward, mlp_forward: Forward, align: int) -> tuple[Forward, Forward]:
    """Wrap the forwards of a last layer and of its MLP, so that the MLP skips the tokens whose output nothing reads.

    The layer takes the tokens that are read as its keyword `scored`. Without it the MLP computes all.
    """

    def mlp_on_scored(x: Tensor) -> Tensor | tuple[Tensor, ...]:
        """From (1, tokens, hidden size) to the same, with zeros for the skipped tokens."""
        scored = _scored_tokens.get()
        if scored is None:
            return mlp_forward(x)
        places = scored.on(x.device, "distinct")
        result = mlp_forward(aligned(x.index_select(1, places), align))
        # A mixture of experts may return its router's scores too.
        computed, *routing = result if isinstance(result, tuple) else (result,)
        output = torch.zeros_like(x, dtype=computed.dtype).index_copy_(1, places, computed[:, : len(places)])
        return (output, *routing) if routing else output

    return passing_on(layer_forward, "scored", _scored_tokens), mlp_on_scored


def passing_on(layer_forward: Forward, keyword: str, variable: contextvars.ContextVar[Any]) -> Forward:
    """Let a layer take one more keyword, whose value the modules inside it find in `variable` while it runs."""

    def forward(*args: object, **kwargs: object) -> object:
        before = variable.set(kwargs.pop(keyword, None))
        try:
            return layer_forward(*args, **kwargs)
        finally:
            variable.reset(before)

    return forward


# RMS norm


def norm_forward(norm: DynamicModule, *, adds_one: bool, fused: bool) -> Callable[[Tensor], Tensor]:
    """A forward for an RMS norm with a frozen weight, from (..., width) to the same.

    It keeps only its input for the backward pass. With `adds_one` the norm multiplies by `1 + weight`, as Gemma's does.
    With `fused` it uses torch's kernel where the dtypes allow.
    """
    epsilon = norm.eps if hasattr(norm, "eps") else norm.variance_epsilon

    def forward(x: Tensor) -> Tensor:
        # The weight is read at each call, because an offloaded layer's weights come and go.
        weight = getattr(norm, "weight", None)
        kernel_takes_dtypes = weight is None or x.dtype in (weight.dtype, torch.float32)
        if kernel_takes_dtypes and (fused or _is_decoding_on_a_cpu(x)):
            return fused_norm(x, weight, epsilon, adds_one=adds_one)
        if weight is None:
            weight = x.new_ones(())
        elif adds_one:
            weight = weight.float() + 1
        if torch.is_grad_enabled():
            return _RMSNorm.apply(x, weight, epsilon)
        return _normalised(x, weight, epsilon)[0]

    return forward


def fused_norm(x: Tensor, weight: Tensor | None, epsilon: float, *, adds_one: bool = False) -> Tensor:
    """The RMS norm of `x` (..., width) by torch's kernel."""
    # The kernel wants one dtype, which a GPU's autocast would make fp32.
    with contextlib.nullcontext() if x.is_cpu else no_autocast(x.device):
        if weight is not None and adds_one:  # In 16 bits, computing `1 + weight` first would lose digits.
            unweighted = functional.rms_norm(x, x.shape[-1:], None, epsilon)
            return torch.addcmul(unweighted, unweighted, weight)
        return functional.rms_norm(x, x.shape[-1:], None if weight is None else weight.to(x.dtype), epsilon)


def _is_decoding_on_a_cpu(x: Tensor) -> bool:
    """Whether `x` (rows, tokens, ...) has one token a row, and no gradient. Then the number of calls counts most."""
    return x.is_cpu and x.shape[1] == 1 and not torch.is_grad_enabled()


def _is_frozen_rms_norm(module: nn.Module) -> bool:
    is_rms_norm = type(module).__name__.endswith("RMSNorm")
    return is_rms_norm and not any(weight.requires_grad for weight in module.parameters())


def _normalised(x: Tensor, weight: Tensor, epsilon: float) -> tuple[Tensor, Tensor]:
    """The norm's output (..., width), and each token's reciprocal root mean square (..., 1)."""
    x_fp32 = x.float()
    mean_square = torch.linalg.vector_norm(x_fp32, dim=-1, keepdim=True).square_().div_(x.shape[-1])
    inverse_rms = mean_square.add_(epsilon).rsqrt_()
    return (x_fp32 * inverse_rms).mul_(weight).to(x.dtype), inverse_rms


class _RMSNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: AutogradContext, x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        """Normalise `x` (..., width), and multiply by `weight` (width,)."""
        output, inverse_rms = _normalised(x, weight, epsilon)
        ctx.save_for_backward(x, weight, inverse_rms)
        return output

    @staticmethod
    def backward(ctx: AutogradContext, grad: Tensor) -> tuple[Tensor | None, ...]:
        """Turn `grad` (..., width) into the gradient of `x`. The weight gets none."""
        x, weight, inverse_rms = ctx.saved_tensors
        x_fp32 = x.float()
        weighted = grad.float() * weight
        # The part of the gradient along `x` changes only its length, which the norm undoes.
        along_x = (weighted * x_fp32).mean(-1, keepdim=True).mul_(inverse_rms.square())
        return weighted.addcmul_(x_fp32, along_x, value=-1).mul_(inverse_rms).to(x.dtype), None, None


# Rotary embedding


def rotary_forward(attention: nn.Module, *, liger: bool) -> Forward | None:
    """The attention module's own forward, with our rotary embedding for `apply_rotary_pos_emb`.

    None if it does not call that function, or if its forward has already been replaced.
    """
    forward = inspect.unwrap(type(attention).forward)
    if _STOCK_ROTARY not in forward.__code__.co_names or "forward" in vars(attention):
        return None
    stock = forward.__globals__[_STOCK_ROTARY]

    def embed_both(query: Tensor, key: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
        """Rotate (batch, heads, positions, head size) by angles of (batch, positions, head size)."""
        if cos.shape[-1] != query.shape[-1]:  # Only a part of each head turns.
            return stock(query, key, cos, sin)
        if liger:
            return liger_rotated(query, key, cos, sin)
        half = sin.shape[-1] // 2
        cos = cos[:, None].to(query.dtype)
        sin = sin[:, None, :, :half].to(query.dtype)
        return _rotate(query, cos, sin), _rotate(key, cos, sin)

    def embed_one(x: Tensor, cos: Tensor, sin: Tensor, unsqueeze_dim: int = 1) -> Tensor:
        """The same for families that rotate the query and the key in two calls. `unsqueeze_dim` is the heads' axis."""
        half = sin.shape[-1] // 2
        cos = cos.unsqueeze(unsqueeze_dim).to(x.dtype)
        sin = sin[..., :half].unsqueeze(unsqueeze_dim).to(x.dtype)
        return _rotate(x, cos, sin)

    stock_parameters = list(inspect.signature(getattr(stock, "forward", stock)).parameters)
    takes_one_tensor = "cos" in stock_parameters[:2]
    # The forward is copied with globals of its own. Patching its Python module would reach other models too.
    new_globals = forward.__globals__ | {_STOCK_ROTARY: embed_one if takes_one_tensor else embed_both}
    copy = types.FunctionType(forward.__code__, new_globals, None, forward.__defaults__, forward.__closure__)
    copy.__kwdefaults__ = forward.__kwdefaults__
    return types.MethodType(copy, attention)


def liger_rotated(query: Tensor, key: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    """Rotate the query and the key, (batch, heads, positions, head size), in one kernel that writes over them."""
    from liger_kernel.ops.rope import LigerRopeFunction

    with torch.cuda.device_of(query):  # Triton launches on the current card.
        return LigerRopeFunction.apply(query, key, cos, sin)


def _rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    return _Rotate.apply(x, cos, sin) if torch.is_grad_enabled() else _rotated(x, cos, sin, direction=1)


def _rotated(x: Tensor, cos: Tensor, sin: Tensor, direction: int) -> Tensor:
    """`x * cos + direction * rotate_half(x) * sin`, without the copy that `rotate_half` makes."""
    half = sin.shape[-1]
    result = x * cos
    result[..., :half].addcmul_(x[..., half:], sin, value=-direction)
    result[..., half:].addcmul_(x[..., :half], sin, value=direction)
    return result


class _Rotate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: AutogradContext, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        """Rotate `x` (..., head size) by `cos` (..., head size) and `sin` (..., head size / 2), which broadcast."""
        ctx.cos = cos
        ctx.sin = sin
        return _rotated(x, cos, sin, direction=1)

    @staticmethod
    def backward(ctx: AutogradContext, grad: Tensor) -> tuple[Tensor | None, ...]:
        """Rotate `grad` (..., head size) the other way."""
        return _rotated(grad, ctx.cos, ctx.sin, direction=-1), None, None


# True rotary angles


@contextlib.contextmanager
def exact_angles(model: nn.Module) -> Iterator[None]:
    """Have the model's rotary embeddings multiply positions by frequencies element by element.

    Up to 5.15, transformers does that with a matmul. In TF32 a matmul rounds every position above 2,048.
    """
    with contextlib.ExitStack() as stack:
        for module in model.modules():
            if "RotaryEmbedding" in type(module).__name__:
                stack.enter_context(swapped(module, "forward", functools.partial(_without_matmul, module.forward)))
        yield


def frequency_groups(rows: Sequence[Row], limit: int | None, together: int = 1) -> list[list[int]]:
    """The indices of the rows beyond `limit` tokens, and of those within it. An empty group is left out.

    LongRoPE picks its frequencies by the longest row of a call, so a short row beside a long one would get the wrong
    ones. Each run of `together` rows goes by its longest.
    """
    if limit is None:
        return [list(range(len(rows)))]
    is_long = longest_of_runs([len(fed_tokens(row)) for row in rows], together) > limit
    return [np.flatnonzero(is_member).tolist() for is_member in (is_long, ~is_long) if is_member.any()]


def switches_frequencies_after(prompt_tokens: int, answer_tokens: int, limit: int | None) -> int | None:
    """How many tokens of an answer are written before its row passes `limit`. None if it never does.

    Prompts may be answered in one batch only if this is the same for all of them.
    """
    if limit is None or prompt_tokens + answer_tokens <= limit:
        return None
    return max(0, limit + 1 - prompt_tokens)


def _without_matmul(forward: Forward, /, *args: object, **kwargs: object) -> object:
    with _ElementwiseOuterProducts():
        return forward(*args, **kwargs)


class _ElementwiseOuterProducts(TorchFunctionMode):
    """Computes `column @ row` as `column * row`. A mode holds for one thread, unlike torch's precision setting."""

    def __torch_function__(
        self,
        func: Callable[..., object],
        types: object,
        args: Sequence[Any] = (),
        kwargs: dict[str, object] | None = None,
    ) -> object:
        if func.__name__ in ("matmul", "__matmul__", "bmm") and not kwargs:
            left, right = args
            if _is_outer_product(left, right):
                return left * right
        return func(*args, **(kwargs or {}))


def _is_outer_product(left: Tensor, right: Tensor) -> bool:
    return left.ndim > 1 and right.ndim > 1 and left.shape[-1] == right.shape[-2] == 1
