"""The program that tries the kernels of training on a device: ``python trial_child.py DEVICE TRIAL...``.

It runs in a process of its own, because a faulty kernel can hang or crash. It prints a line as soon as it is ready and
one after each trial, so that the parent knows which one did. A trial takes the device's name, and raises if it fails.
"""

from __future__ import annotations

import importlib
import json
import os
import sys
from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import linear, logsigmoid, normalize

from nbtoolkit.common.libraries import import_bitsandbytes
from nbtoolkit.data import Row
from nbtoolkit.hardware.choices import DECLINED
from nbtoolkit.step.attention import PackedAttention
from nbtoolkit.step.batches import MicroBatch, Packer
from nbtoolkit.step.gated_mlp import GATES, Gate, LigerGate
from nbtoolkit.step.head import Head, blockwise_log_probs, trl_log_probs
from nbtoolkit.step.layers import fused_norm, liger_rotated
from nbtoolkit.step.linears import dense_weight
from nbtoolkit.step.options import Kernel, Scoring, StepOptions
from nbtoolkit.step.recurrence import PackedRecurrence, ScanInputs

_Operation = Callable[..., Tensor]

# The relative error that an output or a gradient may have.
_FP32_LIMIT = 5e-3
_HALF_LIMIT = 3e-2

_PLAIN = Scoring(scale=1 / 8)
# The rows reach far beyond this window, and their scores beyond this cap, so a kernel that ignores either fails.
_WINDOWED = Scoring(scale=1 / 8, window=40)
_CAPPED = Scoring(scale=1 / 8, softcap=1.0)


def main(device: str, *names: str) -> None:
    """Run these trials in order. For each, print "ok" or the first line of its error, as JSON."""
    results = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # Libraries and drivers print too.
    # The first optimiser would import this. It takes as long as torch itself, and is no part of a trial's time.
    importlib.import_module("torch._dynamo")
    print(json.dumps("ready"), file=results, flush=True)
    torch.manual_seed(0)
    torch.set_num_threads(1)
    for name in names:
        result = _run_trial(name, device)
        print(json.dumps(result), file=results, flush=True)
        if result != "ok" and not _still_computes(device):
            return  # The fault has spoilt the context; the parent starts afresh for the remaining trials.


def _run_trial(name: str, device: str) -> str:
    try:
        if device.startswith("cuda"):
            torch.cuda.set_device(device)  # Or a context is made on the first card as well.
        TRIALS[name](device)
    except Exception as error:
        message = str(error).strip() or type(error).__name__
        return message.splitlines()[0][:300]
    return "ok"


def _still_computes(device: str) -> bool:
    try:
        (torch.ones(1, device=device) + 1).item()
    except Exception:
        return False
    return True


def compare(
    device: str, dtype: torch.dtype, shapes: list[tuple[int, ...]], limit: float, tried: _Operation, exact: _Operation
) -> None:
    """Check the output and the gradients of `tried` on the device against those of `exact` in fp32 on the CPU.

    Both get the same random tensors of these `shapes`. The relative error must stay below `limit`.
    """
    inputs = [torch.randn(shape).to(dtype) for shape in shapes]
    actual_results = _output_and_gradients(tried, inputs, device, dtype)
    exact_results = _output_and_gradients(exact, inputs, "cpu", torch.float32)
    for index, (actual, expected) in enumerate(zip(actual_results, exact_results, strict=True)):
        error = float((actual - expected).norm() / expected.norm())
        if not error < limit:  # NaN fails too.
            raise ArithmeticError(f"wrong answer: the {'gradient' if index else 'output'} is off by {error:.1%}")


def _output_and_gradients(operation: _Operation, inputs: list[Tensor], device: str, dtype: torch.dtype) -> list[Tensor]:
    leaves = [tensor.to(device, dtype, copy=True).requires_grad_() for tensor in inputs]
    output = operation(*leaves)
    gradients = torch.autograd.grad(output.float().square().sum() / 16, leaves)
    return [tensor.detach().cpu().double() for tensor in (output, *gradients)]


def arithmetic(dtype: torch.dtype, device: str) -> None:
    """Try what every run in this dtype needs: products and their gradients, and for fp16 the loss scaler."""
    if dtype == torch.float32:
        copies(device)
    limit = _FP32_LIMIT if dtype == torch.float32 else _HALF_LIMIT
    compare(device, dtype, [(64, 128), (96, 128)], limit, linear, linear)
    if dtype == torch.float16:
        loss_scaler(device)


def copies(device: str) -> None:
    """Try copying to the device and back."""
    for size in (16, 2**16, 2**21):  # Several, since on Vega cards it is the second copy that hangs.
        sent = torch.randn(size)
        if not torch.equal(sent.to(device, copy=True).cpu(), sent):
            raise ArithmeticError("wrong answer: a copy came back changed")


def loss_scaler(device: str) -> None:
    """Try scaling a loss and unscaling its gradient, which here should equal the weight."""
    weight = torch.ones(8, device=device, requires_grad=True)
    scaler = torch.amp.GradScaler(device.split(":")[0])
    scaler.scale(weight.sum()).backward()
    scaler.unscale_(torch.optim.SGD([weight]))
    scaler.update()
    torch.testing.assert_close(weight.grad, weight, msg="wrong answer: the loss scaler changes a gradient")


def fused_adamw(device: str) -> None:
    """Try one step of the fused AdamW against the plain one on the CPU."""
    start, gradient = torch.randn(2, 64, 16)

    def updated(place: str, *, fused: bool) -> Tensor:
        weight = start.to(place, copy=True)
        weight.grad = gradient.to(weight.device)
        torch.optim.AdamW([weight], lr=0.1, fused=fused).step()
        return weight.cpu()

    actual = updated(device, fused=True)
    expected = updated("cpu", fused=False)
    torch.testing.assert_close(actual, expected, msg="wrong answer: the fused update differs")


def attention(
    kernel: Kernel,
    dtype: torch.dtype,
    device: str,
    *,
    share_prefix: bool = True,
    scoring: Scoring = _PLAIN,
) -> None:
    """Try the step's own call, on rows of unequal length with grouped heads, against attention by plain products."""
    batch = _packed_rows(share_prefix)
    tried = partial(PackedAttention(batch, StepOptions(attention=kernel)), 0, scoring=scoring)
    exact = partial(PackedAttention(batch, StepOptions(attention="matmul")), 0, scoring=scoring)
    shapes: list[tuple[int, ...]] = [(batch.input_ids.size, heads, 64) for heads in (4, 2, 2)]
    compare(device, dtype, shapes, _HALF_LIMIT, tried, exact)


def _packed_rows(share_prefix: bool) -> MicroBatch:
    prefix = np.arange(23)
    rows = []
    for length in (164, 157, 29):
        rest = length + np.arange(length - len(prefix))
        rows.append(Row(np.concatenate([prefix, rest]), np.arange(length) > len(prefix)))
    (batch,) = Packer(rows, share=share_prefix).batches(512)
    return batch


def flash_attn(device: str) -> None:
    """Try the flash-attn package. Its Triton backend for AMD cards accepts a window and a softcap, and ignores both."""
    attention("varlen", torch.float16, device)
    for feature, scoring in {"a sliding window": _WINDOWED, "a softcap": _CAPPED}.items():
        try:
            attention("varlen", torch.float16, device, scoring=scoring)
        except ArithmeticError as error:
            raise ArithmeticError(f"{error} with {feature}") from error


def fused_sdpa(backend: SDPBackend, device: str) -> None:
    """Try a backend of SDPA in each dtype that it accepts."""
    # Flash is given a shared prefix only where training would give it one.
    is_nvidia = device.startswith("cuda") and not torch.version.hip
    share_prefix = backend != SDPBackend.FLASH_ATTENTION or is_nvidia
    with sdpa_kernel(backend):
        attention("sdpa", torch.float16, device, share_prefix=False)
        for dtype in (torch.float16, torch.bfloat16, torch.float32):
            try:
                attention("sdpa", dtype, device, share_prefix=share_prefix)
            except RuntimeError as error:
                if not DECLINED.search(str(error)):
                    raise


def outer_product(device: str) -> None:
    """Try a batched product of inner size 1. From 2.13 on, torch has Triton compile it, which takes a C compiler."""
    compare(device, torch.float32, [(2, 32, 1), (2, 1, 48)], _FP32_LIMIT, torch.bmm, torch.mul)


def triton(device: str) -> None:
    """Try trl's output head. Triton compiles C for it, which takes a compiler and Python's headers."""
    import triton  # noqa: F401 - without it trl would quietly use slow torch code

    weight = torch.randn(512, 64).bfloat16() / 8
    targets = torch.randint(512, (32,))
    tried = partial(trl_log_probs, targets=targets.to(device), head=Head(weight.to(device), 1.0, None))
    exact = partial(blockwise_log_probs, targets=targets, head=Head(weight, 1.0, None), widen=True)
    compare(device, torch.bfloat16, [(32, 64)], _HALF_LIMIT, tried, exact)


def norm(device: str) -> None:
    """Try torch's fused RMS norm."""
    if not hasattr(torch.ops.aten, "_fused_rms_norm_backward"):
        raise RuntimeError("not supported by this release of torch")
    weight = torch.randn(128).half()

    def tried(x: Tensor) -> Tensor:
        return fused_norm(x, weight.to(device), 1e-6)

    def exact(x: Tensor) -> Tensor:
        return x * x.square().mean(-1, keepdim=True).add(1e-6).rsqrt() * weight

    compare(device, torch.float16, [(32, 128)], _HALF_LIMIT, tried, exact)


def liger(device: str) -> None:
    """Try Liger's SwiGLU and rotary embedding, which need a working Triton. Both write over their inputs."""
    _liger_swiglu(device)
    _liger_rotary(device)


def _liger_swiglu(device: str) -> None:
    def product(kernel: Gate, gate: Tensor, up: Tensor) -> Tensor:
        return kernel.with_autograd(gate.clone(), up.clone())

    tried = partial(product, LigerGate())
    exact = partial(product, GATES["silu"])
    compare(device, torch.float16, [(8, 96), (8, 96)], _HALF_LIMIT, tried, exact)


def _liger_rotary(device: str) -> None:
    angles = torch.randn(1, 8, 16).repeat(1, 1, 2)
    weight = torch.randn(32)

    def tried(query: Tensor, key: Tensor) -> Tensor:
        rotated = liger_rotated(query.clone(), key.clone(), angles.cos().to(query), angles.sin().to(query))
        return torch.cat(rotated, 1) * weight.to(query)

    def exact(query: Tensor, key: Tensor) -> Tensor:
        both = torch.cat([query, key], 1)
        halves_rotated = torch.cat([-both[..., 16:], both[..., :16]], -1)
        return (both * angles.cos() + halves_rotated * angles.sin()) * weight

    compare(device, torch.float16, [(1, 4, 8, 32), (1, 2, 8, 32)], _HALF_LIMIT, tried, exact)


def fla(device: str) -> None:
    """Try flash-linear-attention's gated delta rule, on rows that go on from the state of their shared prefix."""
    batch = _packed_rows(share_prefix=True)

    def scanned(uses_fla: bool, query: Tensor, key: Tensor, value: Tensor, decay: Tensor, strength: Tensor) -> Tensor:
        # The state decays slowly, so a kernel that drops the prefix's fails.
        log_decay = logsigmoid(decay + 5)
        inputs = ScanInputs(normalize(query, dim=-1), normalize(key, dim=-1), value, log_decay, strength.sigmoid())
        return PackedRecurrence(batch, uses_fla=uses_fla).scan(0, inputs, delta_rule=True)

    tokens = batch.input_ids.size
    shapes = [*[(tokens, 16, 128)] * 3, *[(tokens, 16)] * 2]
    compare(device, torch.float32, shapes, _HALF_LIMIT, partial(scanned, True), partial(scanned, False))


def quantized(method: str, device: str) -> None:
    """Try a bitsandbytes layer, "nf4" or "int8": its own forward, and unpacking its matrix as the fast step does."""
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
    compare(device, dtype, [(32, 128)], limit, layer, lambda x: linear(x, weight))
    compare(device, dtype, [(32, 128)], limit, lambda x: x @ dense_weight(layer, dtype), lambda x: x @ weight)


TRIALS: dict[str, Callable[[str], object]] = {
    "fp32": partial(arithmetic, torch.float32),
    "fp16": partial(arithmetic, torch.float16),
    "bf16": partial(arithmetic, torch.bfloat16),
    "fused_adamw": fused_adamw,
    "flash_sdpa": partial(fused_sdpa, SDPBackend.FLASH_ATTENTION),
    "efficient_sdpa": partial(fused_sdpa, SDPBackend.EFFICIENT_ATTENTION),
    "flash_attn": flash_attn,
    "flash_varlen": partial(attention, "flash", torch.float16),
    # A trial of its own: ROCm's kernel aligns a window at the first key, which is wrong after a shared prefix.
    "flash_varlen_window": partial(attention, "flash", torch.float16, scoring=_WINDOWED),
    "efficient_varlen": partial(attention, "efficient", torch.float16),
    "outer_product": outer_product,
    "fused_norm": norm,
    "liger_kernel": liger,
    "triton": triton,
    "fla": fla,
    "bitsandbytes": lambda device: import_bitsandbytes(),
    "nf4": partial(quantized, "nf4"),
    "int8": partial(quantized, "int8"),
}


if __name__ == "__main__":
    main(*sys.argv[1:])
