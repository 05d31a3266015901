"""Frozen linear layers that read the same input, and their LoRA adapters, as one autograd function.

Stock peft keeps a cast copy of the input for each adapter and adds full-width temporaries. Here the adapters' products
accumulate into the frozen layers' outputs, their first matrices are stacked into one, and only the input and the
rank-sized middle are kept. Adapters stay fp32.
"""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from nbtoolkit.step.frozen import KINDS, PrepackedWeights, add_input_gradient, frozen_output, weight_for
from nbtoolkit.step.modules import is_one_cpu_token, no_autocast, product_into
from nbtoolkit.step.options import Spare


@dataclass
class Prepared:
    """What all linear layers of a model have made once and use many times."""

    weights: PrepackedWeights = field(default_factory=PrepackedWeights)
    adapters: dict[int, list[Tensor]] | None = None
    """As they multiply. None while they may change."""


@dataclass(frozen=True)
class FusedLinears:
    """Stands in for the forwards of one or more layers. Either all of them have an active adapter, or none."""

    bases: tuple[Any, ...]
    adapters: tuple[Tensor, ...]
    """Every layer's first matrix, and then every layer's second."""
    scale: float
    dtype: torch.dtype
    work: torch.dtype
    spare: Callable[[], Spare] = Spare
    prepared: Prepared = field(default_factory=Prepared)

    @classmethod
    def of(
        cls,
        layers: Sequence[Any],
        dtype: torch.dtype,
        *,
        widen: bool,
        spare: Callable[[], Spare] = Spare,
        prepared: Prepared | None = None,
    ) -> FusedLinears | None:
        """None unless these are known, frozen linear layers whose adapters are plain LoRA, of one rank and scale."""
        bases = tuple(getattr(layer, "base_layer", layer) for layer in layers)
        if any(type(base).__name__ not in KINDS for base in bases) or any(getattr(x, "merged", 0) for x in layers):
            return None
        if any(weight.requires_grad for base in bases for weight in base.parameters()):
            return None
        setting = dtype, torch.float32 if widen else dtype, spare, prepared or Prepared()
        if all(base is layer or layer.disable_adapters for base, layer in zip(bases, layers, strict=True)):
            return cls(bases, (), 0.0, *setting)
        found = [adapter for layer in layers if (adapter := _plain_adapter(layer))]
        if len(found) < len(layers) or len({(len(a), scale) for a, _, scale in found}) > 1:
            return None
        firsts, seconds, scales = zip(*found, strict=True)
        return cls(bases, firsts + seconds, scales[0], *setting)

    def forwards(self) -> list[Callable[[Tensor], Tensor]]:
        """A forward for each layer. The first to be called computes for the others too, who then collect."""
        threads = threading.local()

        def forward(index: int, x: Tensor) -> Tensor:
            if is_one_cpu_token(x):
                return self._for_one_token(index, x)
            waiting: dict[Any, Any] = vars(threads)
            if index not in waiting or waiting[index][0] is not x:
                outputs = _Linears.apply(self, x, *self.adapters) if torch.is_grad_enabled() else self.forward(x)[0]
                waiting.update(enumerate((x, y) for y in outputs))
            return waiting.pop(index)[1]

        return [functools.partial(forward, index) for index in range(len(self.bases))]

    def forward(self, x: Tensor, weights: Sequence[Tensor] = ()) -> tuple[list[Tensor], list[Tensor]]:
        """The outputs, and what `backward` needs beside the input. `weights` are the dense matrices, if at hand."""
        leading, kept, prepacked = x.shape[:-1], [], self.spare().prepacked_weights and self.prepared.weights
        with contextlib.nullcontext() if self.work == self.dtype else no_autocast(x.device):
            x = x.reshape(-1, x.shape[-1]).to(self.work)
            outputs = [
                prepacked.output(base, x)
                if prepacked and prepacked.suits(base, x)
                else frozen_output(base, x, self.dtype, *weights[number : number + 1])
                for number, base in enumerate(self.bases)
            ]
            if self.adapters:
                first, *seconds = self._cast_adapters()
                middle = torch.mm(x, first)
                parts = middle.chunk(len(seconds), 1) if len(seconds) > 1 else [middle]
                for y, part, second in zip(outputs, parts, seconds, strict=True):
                    y.addmm_(part, second, alpha=self.scale)
                kept = [middle, first, *seconds]
        return [y.to(self.dtype).view(*leading, -1) for y in outputs], kept

    def backward(
        self,
        grads: Sequence[Tensor],
        x: Tensor,
        kept: Sequence[Tensor],
        weights: Sequence[Tensor] = (),
        *,
        wants_input: bool,
    ) -> list[Any]:
        """Gradients of the input and of `adapters`. Autograd casts each to its tensor's dtype."""
        grads = [grad.reshape(-1, grad.shape[-1]).to(self.work) for grad in grads]
        d_x, prepacked = None, self.spare().prepacked_weights and self.prepared.weights
        for number, (grad, base) in enumerate(zip(grads, self.bases, strict=True)) if wants_input else ():
            if prepacked and prepacked.suits(base, grad):
                d_x = prepacked.add_input_gradient(d_x, base, grad)
            else:
                d_x = add_input_gradient(d_x, base, grad, *weights[number : number + 1])
        d_adapters = []
        if kept:
            (middle, first, *seconds), count = kept, len(grads)
            d_parts = [torch.mm(grad, second.T) for grad, second in zip(grads, seconds, strict=True)]
            d_middle = torch.cat(d_parts, 1) if count > 1 else d_parts[0]
            if d_x is not None:
                d_x.addmm_(d_middle, first.T, alpha=self.scale)
            flat = middle.new_empty(sum(map(Tensor.numel, self.adapters)))
            d_first, *d_seconds = self._stacked(flat)
            product_into(d_first, d_middle.T, x.reshape(-1, x.shape[-1]).to(self.work), self.scale)
            for d_second, grad, part in zip(d_seconds, grads, middle.chunk(count, 1), strict=True):
                product_into(d_second, grad.T, part, self.scale)
            d_first, *d_seconds = self._stacked(flat.float())
            d_adapters = [*d_first.chunk(count), *d_seconds]
        return [None if d_x is None else d_x.view(x.shape), *d_adapters]

    def _for_one_token(self, index: int, x: Tensor) -> Tensor:
        """One layer's output in the fewest operations. Autocast leaves a CPU's `mv` in fp32."""
        base = self.bases[index]
        if type(base) is torch.nn.Linear and x.dtype == (weight := base.weight).dtype != torch.float32:
            y = torch.nn.functional.linear(x, weight, base.bias)
        else:
            y = frozen_output(base, x.reshape(1, -1).to(self.dtype), self.dtype).view(*x.shape[:-1], -1)
        if self.adapters:
            first, second = self.adapters[index :: len(self.bases)]
            y.add_(torch.mv(second, torch.mv(first, x.flatten().to(first.dtype))), alpha=self.scale)
        return y

    def _cast_adapters(self) -> list[Tensor]:
        """The stacked first matrices and each second one, transposed and in the dtype of the work."""
        known = {} if self.prepared.adapters is None else self.prepared.adapters
        if (key := id(self.adapters[0])) not in known:
            flat = torch.cat([weight.detach().flatten() for weight in self.adapters]).to(self.work)
            known[key] = [matrix.T for matrix in self._stacked(flat)]
        return known[key]

    def _stacked(self, flat: Tensor) -> list[Tensor]:
        """Views of something laid out like the adapters end to end: all first matrices as one, and each second."""
        count, (rank, width) = len(self.bases), self.adapters[0].shape
        first, *seconds = flat.split_with_sizes([count * rank * width, *map(Tensor.numel, self.adapters[count:])])
        return [first.view(-1, width), *(second.view(-1, rank) for second in seconds)]


def _plain_adapter(layer: Any) -> tuple[Tensor, Tensor, float] | None:
    if not hasattr(layer, "base_layer") or layer.disable_adapters:
        return None
    name, *others = layer.active_adapters
    if others or name not in layer.lora_A or name in layer.lora_variant or layer.lora_B[name].bias is not None:
        return None
    if layer.scaling[name] > torch.finfo(torch.float32).max:  # No product takes such a factor.
        return None
    return layer.lora_A[name].weight, layer.lora_B[name].weight, layer.scaling[name]


class _Linears(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, linears: FusedLinears, x: Tensor, *adapters: Tensor) -> tuple[Tensor, ...]:
        keeps_weights = linears.spare().unpacked_weights and ctx.needs_input_grad[1]
        weights = [weight_for(base, linears.work) for base in linears.bases] if keeps_weights else []
        outputs, kept = linears.forward(x, weights)
        ctx.save_for_backward(x, *weights, *kept)
        ctx.linears, ctx.weight_count = linears, len(weights)
        # Autograd forbids in-place changes to a view made in here, and some models make them.
        return tuple(y.detach() for y in outputs)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        x, *saved = ctx.saved_tensors
        weights, kept = saved[: ctx.weight_count], saved[ctx.weight_count :]
        return None, *ctx.linears.backward(grads, x, kept, weights, wants_input=ctx.needs_input_grad[1])
