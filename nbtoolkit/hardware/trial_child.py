"""The program that tries real operations on a device: ``python trial_child.py DEVICE TRIAL...``.

It prints a line as soon as it is ready and one after each trial, so that the parent knows which one hung or crashed.
"""

from __future__ import annotations

import json
import os
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import linear, scaled_dot_product_attention

from nbtoolkit.hardware.quantization import import_bitsandbytes

_Operation = Callable[..., torch.Tensor]


def compare(
    device: str, dtype: torch.dtype, shapes: list[tuple[int, ...]], tried: _Operation, exact: _Operation, limit: float
) -> None:
    """Check the output and the gradients of `tried` on the device against those of `exact` in fp64 on the CPU."""
    inputs = [torch.randn(shape).to(dtype) for shape in shapes]
    answers = []
    for operation, place, precision in ((tried, device, dtype), (exact, "cpu", torch.float64)):
        leaves = [tensor.to(place, precision, copy=True).requires_grad_() for tensor in inputs]
        output = operation(*leaves)
        gradients = torch.autograd.grad(output.float().square().sum() / 16, leaves)
        answers.append([tensor.detach().cpu().double() for tensor in (output, *gradients)])
    for index, (got, expected) in enumerate(zip(*answers, strict=True)):
        error = float((got - expected).norm() / expected.norm())
        if not error < limit:
            raise ArithmeticError(f"wrong answer: the {'gradient' if index else 'output'} is off by {error:.1%}")


def copies(device: str) -> None:
    for size in (16, 2**16, 2**21):  # Several, since on Vega cards it is the second copy that hangs.
        sent = torch.randn(size)
        if not torch.equal(sent.to(device, copy=True).cpu(), sent):
            raise ArithmeticError("wrong answer: a copy came back changed")


def matmul(dtype: torch.dtype, device: str) -> None:
    if dtype == torch.float32:
        copies(device)
    compare(device, dtype, [(64, 128), (96, 128)], linear, linear, 5e-3 if dtype == torch.float32 else 3e-2)


def _causal(*tensors: torch.Tensor) -> torch.Tensor:
    query, key, value = tensors
    return scaled_dot_product_attention(query, key, value, is_causal=True)


def flash_sdpa(device: str) -> None:
    compare(
        device, torch.float16, [(2, 4, 64, 64)] * 3, sdpa_kernel(SDPBackend.FLASH_ATTENTION)(_causal), _causal, 3e-2
    )


def flash_attn(device: str) -> None:
    from flash_attn import flash_attn_func

    def tried(*tensors: torch.Tensor) -> torch.Tensor:
        return flash_attn_func(*(tensor.transpose(1, 2) for tensor in tensors), causal=True).transpose(1, 2)

    compare(device, torch.float16, [(2, 4, 64, 64)] * 3, tried, _causal, 3e-2)


def triton(device: str) -> None:
    """Starting Triton's driver compiles C, which takes a compiler and Python's headers. Slim images have neither."""
    from triton.runtime import driver

    driver.active.get_current_target()


def quantized(method: str, device: str) -> None:
    bnb = import_bitsandbytes()
    weight = torch.randn(128, 128) / 12
    dtype = torch.float32 if device == "cpu" else torch.float16
    if method == "nf4":
        layer = bnb.nn.Linear4bit(128, 128, bias=False, compute_dtype=dtype, quant_type="nf4")
    else:
        layer = bnb.nn.Linear8bitLt(128, 128, bias=False, has_fp16_weights=False)
    layer.load_state_dict({"weight": weight})
    layer.to(device)
    if layer.weight.dtype.is_floating_point:
        raise ArithmeticError("wrong answer: the weights were not quantized")
    limit = 0.3 if method == "nf4" else 0.06  # Rounding the weights alone costs about a third of this.
    compare(device, dtype, [(32, 128)], layer, lambda rows: linear(rows, weight.double()), limit)


TRIALS: dict[str, Callable[[str], Any]] = {
    "fp32": partial(matmul, torch.float32),
    "fp16": partial(matmul, torch.float16),
    "bf16": partial(matmul, torch.bfloat16),
    "flash_sdpa": flash_sdpa,
    "flash_attn": flash_attn,
    "triton": triton,
    "bitsandbytes": lambda device: import_bitsandbytes(),
    "nf4": partial(quantized, "nf4"),
    "int8": partial(quantized, "int8"),
}


def main(device: str, *names: str) -> None:
    results = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # Libraries and drivers print too.
    print(json.dumps("ready"), file=results, flush=True)
    torch.manual_seed(0)
    torch.set_num_threads(1)
    for name in names:
        result = "ok"
        try:
            if device.startswith("cuda"):
                torch.cuda.set_device(device)  # Or a context is made on the first card as well.
            TRIALS[name](device)
        except Exception as error:
            result = (str(error).strip() or type(error).__name__).splitlines()[0][:300]
        print(json.dumps(result), file=results, flush=True)
        if result != "ok":
            try:
                (torch.ones(1, device=device) + 1).item()
            except Exception:
                return  # The fault has spoilt the context; the parent starts afresh for the remaining trials.


if __name__ == "__main__":
    main(*sys.argv[1:])
