"""A few tokens times a large matrix, as in decoding.

Such a product is bound by reading the weights. A CPU's fp32 BLAS reads them on one thread, or copies them first; as a
batch of slices, each thread reads its own once.
"""

from __future__ import annotations

import torch
from torch import Tensor

_MOST_TOKENS = 128


def times_transposed(x: Tensor, weight: Tensor) -> Tensor:
    """`x @ weight.T`, for (tokens, in) and (out, in)."""
    if not (len(x) <= _MOST_TOKENS and x.is_cpu and x.dtype == torch.float32 and weight.is_contiguous()):
        return x @ weight.T
    slices = torch.get_num_threads()
    if slices == 1 or len(weight) % slices:
        return x @ weight.T
    products = torch.bmm(weight.view(slices, -1, weight.shape[1]), x.T.expand(slices, -1, -1))
    return products.view(len(weight), -1).T.contiguous()
