"""The doctor's checks of the GPUs: why one cannot be used, and what the others lack or have set up badly."""

from __future__ import annotations

import shlex
from collections.abc import Iterator
from typing import NamedTuple

from nbtoolkit.common.units import GIB, format_bytes
from nbtoolkit.hardware import builds, choices
from nbtoolkit.hardware.choices import (
    CUDA_MASK,
    EXPERIMENTAL_ATTENTION,
    GFX_OVERRIDE,
    HIP_MASK,
    MASKS,
    real_arch,
    sdpa_fault,
    torch_has_code_for,
    trial_failure,
    usable_devices,
    wanted_gpus,
)
from nbtoolkit.hardware.error_kinds import (
    GRANT_ACCESS,
    INSTALL_BITSANDBYTES,
    Finding,
    change_recipe,
    install_torch,
    needs_restart,
    set_variable,
    unset_variable,
)
from nbtoolkit.hardware.machine import Backend, Device, Machine
from nbtoolkit.hardware.quantization import quantization_support
from nbtoolkit.hardware.system import SystemGpu
from nbtoolkit.installing.features import FLA_OFFER


class _Vendor(NamedTuple):
    """What the checks know of a maker of GPUs."""

    name: str
    backend: Backend
    masks: tuple[str, ...]
    list_cards: str
    """The command that lists its cards without torch."""
    install_driver: str


_VENDORS = {
    "nvidia": _Vendor(
        name="NVIDIA",
        backend="CUDA",
        masks=(CUDA_MASK,),
        list_cards="nvidia-smi",
        install_driver="sudo ubuntu-drivers install\n# or your system's NVIDIA driver package, then reboot\n"
        "# a container needs --gpus all, and a pod a request for nvidia.com/gpu",
    ),
    "amd": _Vendor(
        name="AMD",
        backend="ROCm",
        masks=MASKS,
        list_cards="rocminfo",
        install_driver="sudo modprobe amdgpu\n"
        "# /dev/kfd must exist afterwards; if not, this says why: sudo dmesg | grep amdgpu",
    ),
    "intel": _Vendor(
        name="Intel",
        backend="XPU",
        masks=("ZE_AFFINITY_MASK", "ONEAPI_DEVICE_SELECTOR"),
        list_cards="clinfo -l",
        install_driver="sudo apt install libze-intel-gpu1 intel-opencl-icd\n# or your system's Intel compute runtime",
    ),
}
# ROCm releases in order, each with the first version of the amdgpu module that it shipped.
_ROCM_RELEASES = {
    (5, 4): (5, 18),
    (5, 5): (6, 0),
    (5, 6): (6, 1),
    (5, 7): (6, 2),
    (6, 0): (6, 3),
    (6, 1): (6, 7),
    (6, 2): (6, 8),
    (6, 3): (6, 10),
    (6, 4): (6, 12),
    (7, 0): (6, 14),
    (7, 1): (6, 16),
    (7, 2): (6, 16, 13),
}
# From ROCm 7 on, the driver package has numbers of its own. Each stands for a ROCm release.
_PACKAGE_NUMBERS: dict[tuple[int, ...], tuple[int, int]] = {(30, 10): (7, 0), (30, 20): (7, 1), (30, 30): (7, 2)}


def unusable_gpus(machine: Machine) -> list[Finding]:
    """Why GPUs cannot be used: first those that torch does not list, then those that it cannot compute on."""
    has_working_card = any(not device.integrated for device in usable_devices(machine))
    findings = []
    if machine.torch.version and not has_working_card:
        findings += _unseen_gpus(machine)
    for device in wanted_gpus(machine):
        if problem := choices.why_unusable(machine, device):
            message = f"{device.name} cannot be used: {problem}."
            fix = _repair(machine, device)
            findings.append(Finding("warning" if has_working_card else "error", message, fix, restart=True))
    return findings


def listed_gpus(machine: Machine) -> Iterator[Finding]:
    """What the GPUs that torch lists cannot do, and what is badly set up for them."""
    training_devices = _training_devices(machine)
    yield from _rocm_override(machine)
    yield from _integrated_gpu_first(machine)
    yield from _rocm_driver_version(machine)
    for check in (_dtypes, _triton_products, _bitsandbytes, _attention):
        for device in training_devices:
            yield from check(machine, device)
    for check in (_rocm_attention, _memory_held_by_others):
        for device in usable_devices(machine):
            yield from check(machine, device)

    count = len(training_devices)
    if count > 1:
        fix = f'nbt.launch(recipe, "data.jsonl", processes={count})\n# trains on all {count} with torchrun'
        yield Finding("ok", f"There are {count} GPUs, and `train` computes on one. `launch` uses them all.", fix)


def _training_devices(machine: Machine) -> list[Device]:
    """The wanted GPUs that work, or else the CPU."""
    usable = usable_devices(machine)
    return [gpu for gpu in wanted_gpus(machine) if gpu in usable] or [machine.device("cpu")]


# GPUs that the system sees and torch does not


def _unseen_gpus(machine: Machine) -> list[Finding]:
    """The findings for the first vendor whose cards torch does not list.

    One torch serves one vendor, so advice for a second would undo the first.
    """
    backends_seen = {machine.backend(device.id) for device in machine.devices}
    # Beside a discrete card, an integrated GPU must not decide the build.
    cards = [gpu for gpu in machine.system_gpus if not builds.is_apu(gpu.arch)] or machine.system_gpus
    for key, vendor in _VENDORS.items():
        gpus = [gpu for gpu in cards if gpu.vendor == key]
        if gpus and vendor.backend not in backends_seen:
            return list(_why_unseen(machine, gpus)) or [_unknown_cause(machine, vendor)]
    return []


def _why_unseen(machine: Machine, gpus: list[SystemGpu]) -> Iterator[Finding]:
    """The known causes for which torch may miss these cards, which are all of one vendor."""
    gpu = gpus[0]
    vendor = _VENDORS[gpu.vendor]
    has_a_card = f"This machine has an {vendor.name} GPU"
    if gpu.name or gpu.arch:
        has_a_card += f" ({gpu.name or gpu.arch})"

    built_for = _torch_backend(machine)
    if built_for != vendor.backend:
        message = f"{has_a_card}, but torch {machine.torch.version} is a {built_for} build, not a {vendor.backend} one."
        yield needs_restart(message, _install_build_for(machine, gpus))
    if not gpu.driver_loaded or (gpu.vendor == "nvidia" and not gpu.accessible):
        yield needs_restart(f"{has_a_card}, but its driver is missing or out of reach.", vendor.install_driver)
    elif not any(other.accessible for other in gpus):
        nodes = "/dev/kfd and /dev/dri" if gpu.vendor == "amd" else "/dev/dri"
        yield needs_restart(f"{has_a_card}, but this user has no permission to open {nodes}.", GRANT_ACCESS)
    if built_for == vendor.backend:
        yield from _why_unseen_by_the_right_build(machine, gpus)


def _why_unseen_by_the_right_build(machine: Machine, gpus: list[SystemGpu]) -> Iterator[Finding]:
    gpu = gpus[0]
    cuda = builds.numbers(machine.torch.cuda)
    if gpu.vendor == "nvidia" and cuda:
        needed = builds.OLDEST_DRIVER.get(cuda[0], 0)
        if builds.is_older(gpu.driver, (needed,)):
            message = (
                f"NVIDIA driver {gpu.driver} is too old for torch's CUDA {machine.torch.cuda}, which needs {needed}."
            )
            yield needs_restart(message, _install_build_for(machine, gpus))
    if gpu.vendor == "amd" and machine.platform == "wsl2":
        fix = set_variable("HSA_ENABLE_DXG_DETECTION", "1") + "\n# and install AMD's Windows driver and librocdxg"
        yield needs_restart("Under WSL2, ROCm reaches the GPU through /dev/dxg, which it does not find by itself.", fix)
    for mask in _VENDORS[gpu.vendor].masks:
        if mask in machine.env and not _shows_a_card(machine.env[mask], len(gpus)):
            fix = unset_variable(mask)
            if machine.platform == "slurm":  # The mask is the scheduler's.
                fix = "srun --gpus=1 --pty bash\n# ask the scheduler for a GPU, and leave its mask alone"
            yield Finding("warning", f"{mask}={machine.env[mask]!r} hides every GPU from torch.", fix, restart=True)


def _torch_backend(machine: Machine) -> Backend:
    """The backend that the installed torch was built for."""
    torch = machine.torch
    if torch.hip:
        return "ROCm"
    if torch.cuda:
        return "CUDA"
    if torch.xpu or "+xpu" in (torch.version or ""):
        return "XPU"
    return "CPU"


def _shows_a_card(mask: str, card_count: int) -> bool:
    """Whether the value of a mask leaves any card visible."""
    first = mask.split(",")[0].strip()  # A mask is read up to its first invalid entry.
    if first.isdecimal():
        return int(first) < card_count
    return first.startswith(("GPU-", "MIG-", "level_zero", "*"))


def _unknown_cause(machine: Machine, vendor: _Vendor) -> Finding:
    """The finding for when no known cause fits. It suspects any variable that is set, and else the driver."""
    error = machine.problems.get("GPU runtime")
    message = f"torch cannot start the {vendor.name} GPU" + (f": {error}" if error else ".")
    for name in (*vendor.masks, GFX_OVERRIDE):
        value = machine.env.get(name)
        if value is not None:
            return needs_restart(f"{message} {name} is {value!r}, which may be the cause.", unset_variable(name))
    fix = f"{vendor.list_cards}\n# must list the card; if it does not, reboot or reinstall the driver"
    return needs_restart(message, fix)


# Fixes for GPUs that cannot be used


def _repair(machine: Machine, device: Device) -> str:
    """The fix for a GPU that torch lists and cannot compute on."""
    backend = machine.backend(device.id)
    arch = real_arch(machine, device)
    fp32_result = device.trials.get("fp32", "")
    if backend == "ROCm":
        return _repair_rocm(machine, arch, has_hung=fp32_result == "timeout")
    if backend == "CUDA" and (not torch_has_code_for(machine, arch) or "kernel image" in fp32_result):
        driver = next((gpu.driver for gpu in machine.system_gpus if gpu.vendor == "nvidia"), None)
        return _install_cuda_build(machine, [SystemGpu("nvidia", arch, driver=driver)])
    if backend == "MPS" and not fp32_result:  # No trial has failed, so it is torch that is too old.
        return f'pip install --upgrade "torch>={builds.OLDEST_TORCH_ON_MACS}"'
    command = "nvidia-smi" if backend == "CUDA" else "nbtoolkit doctor"
    return f"# reboot, and update the GPU driver or the system if the fault stays; then check with\n{command}"


def _repair_rocm(machine: Machine, arch: str, *, has_hung: bool) -> str:
    """The first fix for an AMD card that may help and is not yet in place."""
    if builds.lacks_matrix_products(machine.torch.hip, arch) and not has_hung:  # No override would help.
        return _install_rocm_build(machine, arch)

    override = machine.env.get(GFX_OVERRIDE)
    known_good = builds.OVERRIDES.get(arch)
    has_own_code = torch_has_code_for(machine, arch)
    if known_good and known_good != override and not has_own_code:
        sibling = builds.override_target(known_good) or ""
        if torch_has_code_for(machine, sibling):
            return set_variable(GFX_OVERRIDE, known_good)
    if override and (override != known_good or has_own_code):
        return unset_variable(GFX_OVERRIDE)

    if has_hung and machine.env.get("HSA_ENABLE_SDMA") != "0":  # ROCm issues 2715 and 2781
        return set_variable("HSA_ENABLE_SDMA", "0") + "\n# copies then bypass the DMA engine, in which they hang"
    if arch == "gfx1033":
        return change_recipe('device="cpu"') + "\n# no ROCm build is known to train correctly on this GPU"
    build = builds.rocm_build(arch)
    if build and arch in builds.ROCM_TARGETS and not (machine.torch.version or "").endswith(build):
        return install_torch(machine, build)
    return _install_amd_wheels(arch)


def _install_build_for(machine: Machine, gpus: list[SystemGpu]) -> str:
    """The fix that installs the right torch for these cards, which are all of one vendor."""
    if gpus[0].vendor == "intel":
        return install_torch(machine, "xpu")
    if gpus[0].vendor == "amd":
        return _install_rocm_build(machine, builds.bare_arch(gpus[0].arch))
    return _install_cuda_build(machine, gpus)


def _install_cuda_build(machine: Machine, gpus: list[SystemGpu]) -> str:
    driver = gpus[0].driver
    build = builds.cuda_build([gpu.arch for gpu in gpus if gpu.arch], driver)
    if not build:
        arch = builds.bare_arch(gpus[0].arch)
        capability = shlex.quote(f"{arch[3:-1]}.{arch[-1]}")  # "sm_37" is 3.7.
        advice = "# No current build has this card. Try its maker's torch, or build torch from source with"
        return f"{advice}\nexport TORCH_CUDA_ARCH_LIST={capability}"
    cuda_major = int(build[2:4])  # "cu126" is CUDA 12.
    needed = builds.OLDEST_DRIVER[cuda_major]
    if builds.is_older(driver, (needed,)):
        return f"# first update the NVIDIA driver to {needed} or later\n{install_torch(machine, build)}"
    return install_torch(machine, build)


def _install_rocm_build(machine: Machine, arch: str) -> str:
    build = builds.rocm_build(arch) if machine.os == "linux" else None
    if not build:
        return _install_amd_wheels(arch)
    fix = install_torch(machine, build)
    if arch in builds.OVERRIDES and arch not in builds.ROCM_TARGETS:
        fix += "\n" + set_variable(GFX_OVERRIDE, builds.OVERRIDES[arch])
    return fix


def _install_amd_wheels(arch: str) -> str:
    requirement = shlex.quote(f"torch[device-{arch}]")
    return (
        "# AMD builds torch for more cards. Set AMD_INDEX to the multi-arch index in RELEASES.md of ROCm/TheRock.\n"
        f'pip install --force-reinstall {requirement} --index-url "$AMD_INDEX"'
    )


# How the GPUs are set up


def _rocm_override(machine: Machine) -> Iterator[Finding]:
    """Judge an HSA_OVERRIDE_GFX_VERSION that is set. A card that lacks one is reported by `unusable_gpus`."""
    value = machine.env.get(GFX_OVERRIDE)
    if not (value and machine.torch.hip):
        return
    override = f"{GFX_OVERRIDE}={value}"
    remove_it = unset_variable(GFX_OVERRIDE)
    target = builds.override_target(value)
    if not target:
        yield needs_restart(f"{override} is malformed: it takes three numbers, such as 10.3.0.", remove_it)
        return

    for device in wanted_gpus(machine):
        arch = real_arch(machine, device)
        known_good = builds.OVERRIDES.get(arch)
        has_own_code = torch_has_code_for(machine, arch)
        is_rdna2_as_gfx1030 = arch.startswith("gfx103") and target == "gfx1030"
        is_safe = arch == target or value == known_good or is_rdna2_as_gfx1030
        if not is_safe:
            message = f"{override} is harmful: {device.name} ({arch}) may fault, hang or miscalculate as {target}."
            fix = set_variable(GFX_OVERRIDE, known_good) if known_good and not has_own_code else remove_it
            yield needs_restart(message, fix)
        elif not has_own_code:
            yield Finding("ok", f"{override} is needed: it lets {device.name} ({arch}) run the code for {target}.")
        elif any(gpu.arch for gpu in machine.system_gpus):  # Only the system can tell the real architecture.
            message = f"{override} is needless: this torch has code for {device.name} ({arch})."
            yield Finding("warning", message, remove_it, restart=True)


def _integrated_gpu_first(machine: Machine) -> Iterator[Finding]:
    """An integrated GPU that comes before a discrete one, so that other code takes it by default."""
    discrete = [index for index, device in enumerate(machine.devices) if not device.integrated]
    if not (discrete and machine.devices[0].integrated):
        return
    first = machine.devices[0]
    mask = {"ROCm": HIP_MASK, "XPU": "ZE_AFFINITY_MASK"}.get(machine.backend(first.id), CUDA_MASK)
    # The new mask replaces the present one, so it must name the cards as that does.
    entries = (machine.env.get(mask) or machine.env.get(CUDA_MASK) or "").split(",")
    if len(entries) != len(machine.devices):
        entries = [str(index) for index in range(len(machine.devices))]
    only_discrete = ",".join(entries[index].strip() for index in discrete)
    message = (
        f"The integrated GPU ({first.name}) is first, as {first.id}. nbtoolkit prefers "
        f"{machine.devices[discrete[0]].id}, but other code takes the first GPU and may crash on it."
    )
    yield Finding("warning", message, set_variable(mask, only_discrete), restart=True)


def _rocm_driver_version(machine: Machine) -> Iterator[Finding]:
    """An amdgpu driver that is too far from the ROCm libraries in torch.

    AMD supports a driver two releases either side of the libraries; from 6.4 on, four (its compatibility matrix).
    """
    torch_rocm = builds.numbers(machine.torch.hip)[:2]
    driver = next((gpu.driver for gpu in machine.system_gpus if gpu.vendor == "amd" and gpu.driver), None)
    if not (torch_rocm and builds.numbers(driver)):
        return
    driver_rocm = _rocm_release_of(builds.numbers(driver))
    releases = list(_ROCM_RELEASES)
    releases_behind = sum(release < torch_rocm for release in releases) - releases.index(driver_rocm)
    supported_distance = 2 if driver_rocm <= (6, 3) else 4
    if abs(releases_behind) <= supported_distance:
        return

    major, minor = driver_rocm
    message = (
        f"The amdgpu driver {driver} is from about ROCm {major}.{minor}, too far from torch's ROCm "
        f"{torch_rocm[0]}.{torch_rocm[1]}. That can show as failed allocations or hangs, above all with several GPUs."
    )
    if driver_rocm < (6, 3):
        fix = "sudo amdgpu-install --usecase=dkms\n# with AMD's current installer, then reboot"
    else:
        fix = install_torch(machine, f"rocm{major}.{minor}")
        if releases_behind > 0:
            fix += "\n# or have the amdgpu driver updated"
    yield Finding("warning", message, fix, restart=True)


def _rocm_release_of(driver: tuple[int, ...]) -> tuple[int, int]:
    """The ROCm release that a version of the amdgpu driver came with, or the nearest that is known."""
    if driver[:2] in _PACKAGE_NUMBERS:
        return _PACKAGE_NUMBERS[driver[:2]]
    reached = [release for release, first_driver in _ROCM_RELEASES.items() if first_driver <= driver]
    return max(reached, default=min(_ROCM_RELEASES))


# What one device can do


def _dtypes(machine: Machine, device: Device) -> Iterator[Finding]:
    """Dtypes that fail, and bf16 that a GPU only emulates."""
    failure = trial_failure(device, "fp32")
    if device.id == "cpu" and failure:
        yield needs_restart(f"torch is broken: on the CPU {failure}.", install_torch(machine, "cpu"))
        return
    chosen = choices.choose_dtype(machine, device.id, "auto").value
    fix = change_recipe(f'dtype="{chosen}"') + '\n# which "auto" picks too'
    for dtype in ("bf16", "fp16"):
        support = choices.dtype_support(machine, device.id, dtype)
        is_slow_bf16 = dtype == "bf16" and support.level == "emulated" and device.id != "cpu"
        if support.level == "unavailable" or is_slow_bf16:
            yield Finding("warning", f"{support.reason} Use {chosen}.", fix)


def _triton_products(machine: Machine, device: Device) -> Iterator[Finding]:
    if failure := trial_failure(device, "outer_product"):
        message = (
            f"torch has Triton compute some matrix products, and on {device.name} {failure}. nbtoolkit keeps those "
            "on torch's own kernel, but other code that runs a model may fail."
        )
        fix = "sudo apt install gcc python3-dev\n# or do without Triton: export TORCH_DISABLE_NATIVE_JIT=1"
        yield Finding("warning", message, fix, restart=True)


def _bitsandbytes(machine: Machine, device: Device) -> Iterator[Finding]:
    support = {method: quantization_support(machine, device.id, method) for method in ("nf4", "int8")}
    unavailable = [method for method in support if support[method].level == "unavailable"]
    if unavailable:
        first = unavailable[0]
        what = "Quantization" if len(unavailable) == len(support) else f"Quantization to {first}"
        message = f"{support[first].reason} {what} is off; everything else works."
        yield Finding("warning", message, _repair_bitsandbytes(machine, device), restart=True)


def _repair_bitsandbytes(machine: Machine, device: Device) -> str:
    for variable in ("BNB_CUDA_VERSION", "BNB_ROCM_VERSION"):  # These force it to load another binary.
        if variable in machine.env:
            return unset_variable(variable)
    is_recent = builds.numbers(machine.packages.get("bitsandbytes")) >= (0, 50)
    is_well_installed = is_recent and "bitsandbytes" not in machine.problems
    if machine.backend(device.id) != "ROCm" or not is_well_installed:
        return INSTALL_BITSANDBYTES
    targets = ";".join(sorted({builds.bare_arch(device.arch), real_arch(machine, device)}))
    return (
        "# build it for this card, which needs ROCm's compiler\n"
        "git clone https://github.com/bitsandbytes-foundation/bitsandbytes && cd bitsandbytes\n"
        f"cmake -DCOMPUTE_BACKEND=hip -DBNB_ROCM_ARCH={shlex.quote(targets)} -S . && make && pip install --no-deps ."
    )


def _attention(machine: Machine, device: Device) -> Iterator[Finding]:
    if fault := sdpa_fault(machine, device.id):
        fix = change_recipe('attention="eager"') + '\n# which "auto" picks; a newer driver or torch may help'
        yield Finding("warning", f"SDPA is unsafe on {device.name}: {fault}.", fix)
    if failure := trial_failure(device, "flash_attn"):
        message = f"flash-attn is installed, but on {device.name} {failure}. It is not used."
        yield Finding("warning", message, "pip uninstall -y flash-attn", restart=True)
    if failure := trial_failure(device, "fla"):
        message = f"flash-linear-attention is installed, but on {device.name} {failure}. transformers would use it."
        yield Finding("warning", message, "pip uninstall -y flash-linear-attention fla-core", restart=True)
    elif device.trials.get("triton") == "ok" and "fla-core" not in machine.packages:
        yield Finding("ok", FLA_OFFER)
    if device.id == "mps":
        yield Finding("ok", "MPS has no flash-attn and no 8-bit optimiser; SDPA and plain AdamW are used instead.")


def _rocm_attention(machine: Machine, device: Device) -> Iterator[Finding]:
    """Whether ROCm's experimental fused attention should be switched on or off."""
    if machine.backend(device.id) != "ROCm" or device not in wanted_gpus(machine):
        return
    is_switched_on = machine.env.get(EXPERIMENTAL_ATTENTION) == "1"
    fault = sdpa_fault(machine, device.id)
    if fault and is_switched_on:
        message = f"Experimental attention is switched on, and on {device.name} {fault}."
        yield Finding("warning", message, unset_variable(EXPERIMENTAL_ATTENTION), restart=True)
    if fault or choices.efficient_sdpa(machine, device.id, "fp16"):
        return

    has_fused_kernel = choices.device_family(machine, device.id).fused_sdpa != "no"
    if has_fused_kernel and not is_switched_on:
        message = f"Fused attention on {device.name} is experimental and off, so long rows take much more memory."
        yield Finding("warning", message, set_variable(EXPERIMENTAL_ATTENTION, "1"), restart=True)
    else:
        yield Finding("ok", f"ROCm has no fused attention for {device.name}, so long rows take more memory.")


def _memory_held_by_others(machine: Machine, device: Device) -> Iterator[Finding]:
    held = device.total_bytes - device.free_bytes - device.own_bytes
    # A desktop and the driver take a GiB or so, and an integrated GPU shares its memory by design.
    if device.integrated or held <= max(1.5 * GIB, 0.15 * device.total_bytes):
        return
    command = {"CUDA": "nvidia-smi", "ROCm": "rocm-smi --showpids"}.get(machine.backend(device.id), "xpu-smi ps")
    message = (
        f"Other processes hold {format_bytes(held)} of the {format_bytes(device.total_bytes)} of memory on "
        f"{device.id} ({device.name}). Kernels of other notebooks keep theirs until they are shut down."
    )
    yield Finding("warning", message, f"{command}\n# lists them; in JupyterLab, see Running Terminals and Kernels")
