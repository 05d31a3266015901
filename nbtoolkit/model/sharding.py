"""Sharding: each rank keeps a share of the decoder layers' frozen weights, by torch's `fully_shard` (FSDP2).

A layer's matrices, in whatever form they are stored, become one flat parameter that FSDP shards. The layer keeps its
own parameters, which are views of that one while it is gathered and placeholders otherwise, as with offloading. So
peft, bitsandbytes and the fast step never meet a DTensor, and the adapter is whole on every rank.

FSDP's own hooks need all ranks to make the same passes. Ours do not: one has more micro-batches or no rows, writes a
longer answer, or starts again after running out of memory. So the ranks agree on the layer before each gather, and a
rank that waits for the others takes part in their gathers meanwhile.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor, distributed, nn

from nbtoolkit.common.errors import ToolkitError
from nbtoolkit.model.offloading import placeholder_for, set_data
from nbtoolkit.pretrained.modules import DynamicModule
from nbtoolkit.step.parallel import Parallel, PeerLost, noticing_lost_peers

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh
    from torch.distributed.fsdp import UnshardHandle

# Each matrix starts at a multiple of so many bytes, as the fastest GPU kernels need.
_ALIGNMENT = 256
_NO_LAYER = -1


class _Transfer(NamedTuple):
    """A gather that has begun."""

    handle: UnshardHandle
    marker: distributed.Work
    """A tiny collective behind it. FSDP's handle cannot say whether the gather is over, and this can."""


class ShardedLayers:
    """Shards decoder layers as they are loaded, and gathers each one for its forward and its backward pass.

    Two layers are whole at most: the one at work, and the next one on its way.
    """

    def __init__(self, device: torch.device) -> None:
        from torch.distributed.device_mesh import DeviceMesh

        assert distributed.group.WORLD is not None
        self._mesh = DeviceMesh.from_group(distributed.group.WORLD, device.type)
        self._marker = torch.zeros(1, device=device)
        self._parallel = Parallel()
        self._layers: list[_FlatWeights] = []
        self._at_work = _NO_LAYER
        # The layer that the ranks have agreed to gather next. If memory runs out, this rank owes that gather still.
        self._agreed = _NO_LAYER
        self._transfer: _Transfer | None = None
        self._lost: PeerLost | None = None

    def add(self, layer: nn.Module, matrices: set[nn.Parameter]) -> None:
        """Shard these parameters of the next decoder layer. Nothing is sent: every rank has read them itself."""
        layer.forward = functools.partial(self._gather_and_forward, len(self._layers), layer.forward)
        self._layers.append(_FlatWeights(layer, matrices, self._mesh))

    @property
    def own_bytes(self) -> int:
        """What this rank's shares take."""
        return sum(weights.nbytes for weights in self._layers) // self._parallel.world_size

    def join(self, parallel: Parallel) -> None:
        """Have `parallel` serve the other ranks' gathers whenever it waits for them. Every rank must call this."""
        self._parallel = parallel
        parallel.serve_others = self._serve_others
        if len(set(parallel.gather(tuple(weights.nbytes for weights in self._layers)))) > 1:
            raise ToolkitError(
                "The processes store the model's layers in different ways, so they cannot share them. "
                "Give every node the same model files and the same versions of the packages."
            )

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        """Run the model in this block. After it, no layer is whole."""
        try:
            # A GPU's backward pass has a thread of its own otherwise, and while that waits no signal is handled.
            with torch.autograd.set_multithreading_enabled(False):
                yield
        finally:
            with self._with_peers():
                self._free()

    def _gather_and_forward(
        self, index: int, forward: Callable[..., Any], /, *args: object, **kwargs: object
    ) -> object:
        """Run a layer, and have it gathered again when the gradient of its hidden states arrives.

        FSDP frees a gathered parameter's memory and later fills the same storage, so the views that autograd has kept
        of the matrices take no memory in between.
        """
        self._switch_to(index)
        output = forward(*args, **kwargs)
        hidden = output if isinstance(output, Tensor) else output[0]
        if hidden.requires_grad:
            hidden.register_hook(lambda gradient: self._switch_to(index))
        return output

    def _switch_to(self, index: int) -> None:
        """Make this layer the one at work, and start to gather the one that is likely to follow."""
        if self._at_work == index:
            return
        following = index - 1 if self._at_work == index + 1 else index + 1
        with self._with_peers():
            while self._at_work != index:
                if self._agreed == _NO_LAYER:
                    self._free()
                    self._agreed = self._parallel.highest(index)
                self._receive()
            if 0 <= following < len(self._layers):
                self._agreed = self._parallel.highest(following)
                if self._agreed != index:  # Another rank may want this very layer, which has to wait until it is freed.
                    self._begin_transfer()

    def _serve_others(self) -> None:
        """Take part in gathers until no rank wants one."""
        with self._with_peers():
            while True:
                self._free()
                self._agreed = self._parallel.highest(_NO_LAYER)
                if self._agreed == _NO_LAYER:
                    return

    def _free(self) -> None:
        """Finish any gather that was agreed on, and leave no layer whole."""
        if self._agreed != _NO_LAYER:
            self._receive()
        self._reshard()

    def _receive(self) -> None:
        """Put the agreed layer in the place of the one at work."""
        self._reshard()
        transfer = self._transfer or self._begin_transfer()
        # Were the card's stream to wait for a rank that has died, this one could not even save its adapter.
        self._parallel.wait_for(transfer.marker, self._marker)
        transfer.handle.wait()
        self._at_work, self._agreed, self._transfer = self._agreed, _NO_LAYER, None
        self._layers[self._at_work].lend()

    def _begin_transfer(self) -> _Transfer:
        weights: DynamicModule = self._layers[self._agreed]
        handle = weights.unshard(async_op=True)
        self._transfer = _Transfer(handle, distributed.all_reduce(self._marker, async_op=True))
        return self._transfer

    def _reshard(self) -> None:
        if self._at_work != _NO_LAYER:
            weights: DynamicModule = self._layers[self._at_work]
            weights.take_back()
            weights.reshard()
            self._at_work = _NO_LAYER

    @contextlib.contextmanager
    def _with_peers(self) -> Iterator[None]:
        """Once a rank is lost, fail at once: callers that try again after an error must not wait for it each time."""
        if self._lost:
            raise self._lost
        try:
            with noticing_lost_peers():
                yield
        except PeerLost as error:
            self._lost = error
            raise


class _Slot(NamedTuple):
    """A tensor of a layer, and where its bytes are in the flat parameter."""

    owner: nn.Module
    tensor: Tensor
    placeholder: Tensor
    place: slice


class _FlatWeights(nn.Module):
    """The bytes of a layer's matrices and of their 4-bit scales, as one sharded parameter."""

    def __init__(self, layer: nn.Module, matrices: set[nn.Parameter], mesh: DeviceMesh) -> None:
        from torch.distributed.fsdp import fully_shard

        super().__init__()
        self._slots: list[_Slot] = []
        self.nbytes = 0
        for owner, tensor in _with_scales(layer, matrices):
            place = slice(self.nbytes, self.nbytes + tensor.nbytes)
            self._slots.append(_Slot(owner, tensor, placeholder_for(tensor, tensor.device), place))
            self.nbytes += tensor.nbytes + -tensor.nbytes % _ALIGNMENT
        # torch 2.6 shards only floats. They are never computed with, so their bits stay.
        self.flat = nn.Parameter(_packed(self._slots, self.nbytes, mesh).view(torch.float32), requires_grad=False)
        self.take_back()
        if mesh.device_type != "cpu":  # Or the share would be cut from a freed block, and keep all of that reserved.
            torch.get_device_module(mesh.device_type).empty_cache()
        fully_shard(self, mesh=mesh)

    def lend(self) -> None:
        """Point the layer's tensors at the gathered parameter."""
        flat = self.flat.data.view(torch.uint8)
        for owner, tensor, placeholder, place in self._slots:
            set_data(owner, tensor, flat[place].view(placeholder.dtype).view(placeholder.shape))

    def take_back(self) -> None:
        for owner, tensor, placeholder, _ in self._slots:
            set_data(owner, tensor, placeholder)


def _with_scales(layer: nn.Module, matrices: set[nn.Parameter]) -> Iterator[tuple[nn.Module, Tensor]]:
    """The matrices and their 4-bit scales, each with its module, in an order that is the same on every rank."""
    for owner in layer.modules():
        for parameter in owner.parameters(recurse=False):
            if parameter not in matrices:
                continue
            yield owner, parameter
            # A linear layer's scales are found through its weight, and those of experts through their parametrization.
            holder = owner[0] if isinstance(owner, nn.ModuleList) else parameter
            if state := getattr(holder, "quant_state", None):
                yield owner, state.absmax


def _packed(slots: Sequence[_Slot], nbytes: int, mesh: DeviceMesh) -> Tensor:
    flat = torch.zeros(nbytes, dtype=torch.uint8, device=mesh.device_type)
    for slot in slots:
        flat[slot.place] = slot.tensor.data.flatten().view(torch.uint8)
    return flat
