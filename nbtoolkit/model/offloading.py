"""Offloading: frozen weights that wait in RAM, and go to the device only when they are needed.

Decoder layers go there one at a time. Of an embedding table, only the rows that a micro-batch looks up do. In the
module, an offloaded weight is a placeholder of the right shape that holds one element. That is NaN where the dtype has
it, so that using it by mistake cannot pass unnoticed.
"""

from __future__ import annotations

import collections
import functools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor, nn

from nbtoolkit.pretrained.modules import decoder_layers, swapped

if TYPE_CHECKING:
    from transformers import PreTrainedModel


class _OffloadedWeight(NamedTuple):
    owner: nn.Module
    parameter: nn.Parameter
    in_ram: Tensor


class OffloadedLayers:
    """Takes a model that was loaded on the CPU, and moves all but its decoder layers' weights to the device.

    Each layer's forward then fetches its weights, and on CUDA starts to fetch those of the next layer.
    """

    def __init__(self, model: PreTrainedModel, device: torch.device) -> None:
        self._device = device
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        self._weights_by_layer: list[list[_OffloadedWeight]] = []
        self._on_device: int | None = None
        self._prefetched: dict[int, list[Tensor]] = {}
        for index, layer in enumerate(decoder_layers(model)):
            self._weights_by_layer.append(_weights_of(layer))
            self._use_placeholders(index)
            layer.forward = functools.partial(self._fetch_and_forward, index, layer.forward)
        for module in model.modules():
            _move_own_tensors(module, device)
        # While one buffer is copied to the card, the host fills the other.
        self._buffers: collections.deque[_StagingBuffer] = collections.deque()
        if self._stream:
            self._buffers.extend(_StagingBuffer(max(self._bytes_by_layer())) for _ in range(2))

    @property
    def host_bytes(self) -> int:
        """The RAM that the layers and their staging buffers take."""
        return sum(self._bytes_by_layer()) + sum(buffer.nbytes for buffer in self._buffers)

    def free_device(self) -> None:
        """Drop the copies of the layer that is on the device, and of one that is on its way."""
        self._wait_for_copies()  # A copy must end before its memory is used again.
        self._prefetched = {}
        if self._on_device is not None:
            self._use_placeholders(self._on_device)
            self._on_device = None

    def _fetch_and_forward(self, index: int, forward: Callable[..., object], *args: object, **kwargs: object) -> object:
        """Run a layer, which stays on the device until the next one comes.

        Offloaded layers are always checkpointed, so each one runs again here just before its backward pass.
        """
        if self._on_device != index:
            self._switch_to(index)
        return forward(*args, **kwargs)

    def _switch_to(self, index: int) -> None:
        is_going_backward = self._on_device == index + 1
        copies = self._prefetched.pop(index, None)
        self.free_device()
        self._on_device = index
        copies = copies or self._fetch(index)
        self._wait_for_copies()
        for weight, copy in zip(self._weights_by_layer[index], copies, strict=True):
            set_data(weight.owner, weight.parameter, copy)
        following = index - 1 if is_going_backward else index + 1
        if self._stream and 0 <= following < len(self._weights_by_layer):
            self._prefetched[following] = self._fetch(following)

    def _fetch(self, index: int) -> list[Tensor]:
        """Copy a layer's weights to the device. On CUDA the copies run beside the computing, on their own stream."""
        in_ram = [weight.in_ram for weight in self._weights_by_layer[index]]
        if not self._stream:
            return [tensor.to(self._device, copy=True) for tensor in in_ram]
        copies = [torch.empty_like(tensor, device=self._device) for tensor in in_ram]
        self._stream.wait_stream(torch.cuda.current_stream(self._device))  # Their memory may still be in use there.
        self._buffers.rotate()
        self._buffers[0].send(in_ram, copies, self._stream)
        return copies

    def _wait_for_copies(self) -> None:
        if self._stream:
            torch.cuda.current_stream(self._device).wait_stream(self._stream)

    def _use_placeholders(self, index: int) -> None:
        for weight in self._weights_by_layer[index]:
            set_data(weight.owner, weight.parameter, placeholder_for(weight.in_ram, self._device))

    def _bytes_by_layer(self) -> list[int]:
        return [sum(weight.in_ram.nbytes for weight in weights) for weights in self._weights_by_layer]


def keep_table_in_ram(embedding: nn.Embedding, table: Tensor, device: str) -> None:
    """Give an embedding layer a (tokens, width) table that stays in RAM. The rows that it looks up go to `device`."""
    vars(embedding).pop(
        "weight"
    )  # Loading left a plain attribute in its place, so that transformers would not read it.
    embedding.weight = nn.Parameter(placeholder_for(table, device), requires_grad=False)
    vars(embedding)["host_table"] = table
    vars(embedding)["forward"] = functools.partial(_look_up, embedding, embedding.forward)


def host_table_bytes(module: nn.Module) -> int:
    """The RAM that such tables take."""
    return sum(vars(layer)["host_table"].nbytes for layer in module.modules() if "host_table" in vars(layer))


def _look_up(embedding: nn.Embedding, forward: Callable[[Tensor], Tensor], ids: Tensor) -> Tensor:
    """Run the embedding's own forward, which may scale, on a table of just the rows of these ids."""
    rows = vars(embedding)["host_table"][ids.flatten().cpu()].to(embedding.weight.device)
    with swapped(embedding, "weight", rows), swapped(embedding, "padding_idx", None):
        return forward(torch.arange(len(rows), device=rows.device).view(ids.shape))


class _StagingBuffer:
    """Pinned RAM through which a layer travels to a CUDA device, since only pinned memory is copied asynchronously.

    Pinning each layer afresh would have no bound: the host runs layers ahead of the card, and torch cannot reuse a
    pinned block until its copy has ended.
    """

    def __init__(self, nbytes: int) -> None:
        self.nbytes = nbytes
        # torch rounds each pinned block up to a power of two, so the buffer is made of such blocks.
        sizes = [2**bit for bit in reversed(range(nbytes.bit_length())) if nbytes & 2**bit]
        self._blocks = [torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=True) for size in sizes]
        self._copied = torch.cuda.Event()

    def send(self, sources: Sequence[Tensor], targets: Sequence[Tensor], stream: torch.cuda.Stream) -> None:
        """Start copying contiguous tensors from the host to the device. First wait for the previous copy to end."""
        self._copied.synchronize()
        free = collections.deque(self._blocks)
        try:
            with torch.cuda.stream(stream):
                for source, target in zip(sources, targets, strict=True):
                    _copy_through(free, source.view(-1).view(torch.uint8), target.view(-1).view(torch.uint8))
        finally:
            self._copied.record(stream)


def _copy_through(free: collections.deque[Tensor], source: Tensor, target: Tensor) -> None:
    """Copy bytes by way of the pinned blocks at the front of `free`, and leave there what is not used."""
    start = 0
    while start < len(source):
        block = free.popleft()
        size = min(len(block), len(source) - start)
        block[:size].copy_(source[start : start + size])
        target[start : start + size].copy_(block[:size], non_blocking=True)
        if size < len(block):
            free.appendleft(block[size:])
        start += size


def _weights_of(layer: nn.Module) -> list[_OffloadedWeight]:
    weights = []
    for owner in layer.modules():
        for parameter in owner.parameters(recurse=False):
            weights.append(_OffloadedWeight(owner, parameter, parameter.data.contiguous()))
    return weights


def placeholder_for(tensor: Tensor, device: torch.device | str) -> Tensor:
    """A tensor of the same shape and dtype that holds one element."""
    value = torch.nan if tensor.is_floating_point() else 0
    return torch.full((), value, dtype=tensor.dtype, device=device).expand(tensor.shape)


def set_data(owner: nn.Module, parameter: Tensor, data: Tensor) -> None:
    """Replace a parameter's tensor. An int8 layer of bitsandbytes refers to its matrix as `CB` too, in two places."""
    parameter.data = data
    if parameter.dtype != torch.int8:
        return
    for holder in (parameter, getattr(owner, "state", None)):
        if getattr(holder, "CB", None) is not None:
            holder.CB = data  # type: ignore[union-attr]


def _move_own_tensors(module: nn.Module, device: torch.device) -> None:
    """Move a module's own parameters, their quantization scales and its buffers.

    `Module.to` would make the placeholders dense, and bitsandbytes would take it as the cue to quantize again.
    """
    for parameter in module.parameters(recurse=False):
        is_placeholder = parameter.numel() > 1 and not any(parameter.stride())
        if is_placeholder:
            set_data(module, parameter, parameter.data.view(-1)[0].to(device).expand(parameter.shape))
        else:
            set_data(module, parameter, parameter.data.to(device))
        _move_four_bit_scales(parameter, device)
        int8_scales = getattr(parameter, "SCB", None)
        if int8_scales is not None:
            vars(parameter)["SCB"] = int8_scales.to(device)
    _move_four_bit_scales(module, device)
    for name, buffer in module.named_buffers(recurse=False):
        setattr(module, name, buffer.to(device))


def _move_four_bit_scales(holder: nn.Module | nn.Parameter, device: torch.device) -> None:
    quant_state = getattr(holder, "quant_state", None)
    if quant_state is not None:
        quant_state.to(device)
