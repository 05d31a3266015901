"""Counting what a piece of torch code asks of a GPU: operations, elementwise bytes, and waits of the host."""

from __future__ import annotations

from collections import Counter
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

# These launch nothing, although torch does not mark them as views.
_FREE = ("empty", "new_empty", "_unsafe_view", "detach", "lift_fresh")
# The bytes of products, of attention and of unpacked weights do not grow with the tokens alone.
_NOT_ELEMENTWISE = ("mm", "attention", "dequantize", "embedding")
# The host needs the result, or its size, before it can go on.
_WAITING = ("_local_scalar_dense", "equal", "nonzero", "masked_select", "_unique2", "unique_consecutive")


class OperationCounter(TorchDispatchMode):
    """Each count is by the name of the operation. An operation's bytes are those of its inputs and outputs."""

    def __init__(self) -> None:
        super().__init__()
        self.operations: Counter[str] = Counter()
        self.elementwise_bytes: Counter[str] = Counter()
        self.host_waits: Counter[str] = Counter()

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs := kwargs or {}))
        name, inputs, outputs = function.overloadpacket.__name__, _tensors((args, kwargs)), _tensors(result)
        if function.is_view or name.startswith(_FREE) or all(tensor.is_cpu for tensor in inputs + outputs):
            return result
        self.operations[name] += 1
        if not any(word in name for word in _NOT_ELEMENTWISE):
            # A copy does not read its destination, and a gather reads only what it writes.
            read = inputs[1:] if name == "copy_" else outputs if name in ("index_select", "index", "gather") else inputs
            self.elementwise_bytes[name] += sum(tensor.nbytes for tensor in read + outputs)
        is_blocking = not (kwargs.get("non_blocking") or (name == "copy_" and any(args[2:])))
        sends = any(tensor.is_cpu and tensor.dim() for tensor in inputs) and is_blocking
        fetches = name in ("_to_copy", "copy_") and outputs[0].is_cpu
        has_unknown_size = name in ("index", "index_put_") and any(tensor.dtype == torch.bool for tensor in inputs[1:])
        if name in _WAITING or sends or fetches or has_unknown_size:
            self.host_waits[name] += 1
        return result


def _tensors(values: Any) -> list[torch.Tensor]:
    return [value for value in tree_leaves(values) if isinstance(value, torch.Tensor)]
