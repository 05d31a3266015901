"""The doctor's checks of what the devices that will be used can do."""

from __future__ import annotations

import shlex
from collections.abc import Iterator

from nbtoolkit.hardware.attention import sdpa_fault
from nbtoolkit.hardware.builds import numbers, plain
from nbtoolkit.hardware.choices import trial_failure
from nbtoolkit.hardware.devices import real_arch, usable_devices, working_set
from nbtoolkit.hardware.finding import INSTALL_BITSANDBYTES, Finding, install_torch, unset_variable
from nbtoolkit.hardware.machine import Device, Machine
from nbtoolkit.hardware.precision import choose_dtype, dtype_support
from nbtoolkit.hardware.quantization import quantization_support
from nbtoolkit.units import GIB, format_bytes


def _in_use(machine: Machine) -> list[Device]:
    return [gpu for gpu in working_set(machine) if gpu in usable_devices(machine)] or [machine.device("cpu")]


def dtypes(machine: Machine) -> Iterator[Finding]:
    for device in _in_use(machine):
        if device.id == "cpu" and (failure := trial_failure(device, "fp32")):
            yield Finding("error", f"torch is broken: on the CPU {failure}.", install_torch(machine, "cpu"), True)
            continue
        chosen = choose_dtype(machine, device.id, "auto").value
        fix = f'recipe = recipe.replace(dtype="{chosen}")\n# which "auto" picks too'
        for dtype in ("bf16", "fp16"):
            support = dtype_support(machine, device.id, dtype)
            slow_bf16 = dtype == "bf16" and support.level == "emulated" and device.id != "cpu"
            if support.level == "unavailable" or slow_bf16:
                yield Finding("warning", f"{support.reason} Use {chosen}.", fix)


def attention(machine: Machine) -> Iterator[Finding]:
    for device in _in_use(machine):
        if fault := sdpa_fault(machine, device.id):
            fix = 'recipe = recipe.replace(attention="eager")\n# which "auto" picks; a newer driver or torch may help'
            yield Finding("warning", f"SDPA is unsafe on {device.name}: {fault}.", fix)
        if failure := trial_failure(device, "flash_attn"):
            message = f"flash-attn is installed, but on {device.name} {failure}. It is not used."
            yield Finding("warning", message, "pip uninstall -y flash-attn", restart=True)
        if device.id == "mps":
            yield Finding("ok", "MPS has no flash-attn and no 8-bit optimiser; SDPA and plain AdamW are used instead.")


def bitsandbytes(machine: Machine) -> Iterator[Finding]:
    for device in _in_use(machine):
        supports = {method: quantization_support(machine, device.id, method) for method in ("nf4", "int8")}
        lost = [method for method, support in supports.items() if support.level == "unavailable"]
        if lost:
            what = "Quantization" if len(lost) == 2 else f"Quantization to {lost[0]}"
            message = f"{supports[lost[0]].reason} {what} is off; everything else works."
            yield Finding("warning", message, _repair_bitsandbytes(machine, device), restart=True)


def _repair_bitsandbytes(machine: Machine, device: Device) -> str:
    if forced := next((name for name in ("BNB_CUDA_VERSION", "BNB_ROCM_VERSION") if name in machine.env), None):
        return unset_variable(forced)
    version = machine.packages.get("bitsandbytes") or ""
    if machine.backend(device.id) != "ROCm" or numbers(version) < (0, 50) or "bitsandbytes" in machine.problems:
        return INSTALL_BITSANDBYTES
    targets = ";".join(sorted({plain(device.arch), real_arch(machine, device)}))
    return (
        "# build it for this card, which needs ROCm's compiler\n"
        "git clone https://github.com/bitsandbytes-foundation/bitsandbytes && cd bitsandbytes\n"
        f"cmake -DCOMPUTE_BACKEND=hip -DBNB_ROCM_ARCH={shlex.quote(targets)} -S . && make && pip install --no-deps ."
    )


def held_memory(machine: Machine) -> Iterator[Finding]:
    for device in usable_devices(machine):
        held = device.total_bytes - device.free_bytes - device.own_bytes
        # A desktop and the driver take a GiB or so, and an integrated GPU shares its memory by design.
        if not device.integrated and held > max(1.5 * GIB, 0.15 * device.total_bytes):
            tool = {"CUDA": "nvidia-smi", "ROCm": "rocm-smi --showpids"}.get(machine.backend(device.id), "xpu-smi ps")
            message = (
                f"Other processes hold {format_bytes(held)} of the {format_bytes(device.total_bytes)} of memory on "
                f"{device.id} ({device.name}). Kernels of other notebooks keep theirs until they are shut down."
            )
            yield Finding("warning", message, f"{tool}\n# lists them; in JupyterLab, see Running Terminals and Kernels")


def several_gpus(machine: Machine) -> Iterator[Finding]:
    if (count := len(_in_use(machine))) > 1:
        fix = f'nbt.launch(recipe, "data.jsonl", processes={count})\n# trains on all {count} with torchrun'
        yield Finding("ok", f"There are {count} GPUs, and `train` computes on one. `launch` uses them all.", fix)
