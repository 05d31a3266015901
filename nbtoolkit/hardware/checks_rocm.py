"""The doctor's checks of a ROCm set-up that works, or seems to."""

from __future__ import annotations

from collections.abc import Iterator

from nbtoolkit.hardware import builds
from nbtoolkit.hardware.attention import EXPERIMENTAL, efficient_sdpa, sdpa_fault
from nbtoolkit.hardware.devices import MASKS, OVERRIDE, in_build, real_arch, usable_devices, working_set
from nbtoolkit.hardware.finding import Finding, install_torch, set_variable, unset_variable
from nbtoolkit.hardware.machine import Machine
from nbtoolkit.hardware.precision import device_family

# ROCm releases in order, each with the first version of the amdgpu module that it shipped.
_RELEASES = {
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
# From ROCm 7 on, the driver package has numbers of its own.
_PACKAGE_NUMBERS: dict[tuple[int, ...], tuple[int, int]] = {(30, 10): (7, 0), (30, 20): (7, 1), (30, 30): (7, 2)}


def override(machine: Machine) -> Iterator[Finding]:
    """An override that is set. One that is missing makes the card unusable, and is reported with that."""
    value = machine.env.get(OVERRIDE)
    if not (value and machine.torch.hip):
        return
    setting, target = f"{OVERRIDE}={value}", builds.override_target(value)
    if not target:
        message = f"{setting} is malformed: it takes three numbers, such as 10.3.0."
        yield Finding("error", message, unset_variable(OVERRIDE), restart=True)
        return
    for device in working_set(machine):
        arch, known_good = real_arch(machine, device), builds.OVERRIDES.get(real_arch(machine, device))
        if arch != target and value != known_good and not (arch.startswith("gfx103") and target == "gfx1030"):
            message = f"{setting} is harmful: {device.name} ({arch}) may fault, hang or miscalculate as {target}."
            better = known_good if not in_build(machine, arch) else None
            fix = set_variable(OVERRIDE, better) if better else unset_variable(OVERRIDE)
            yield Finding("error", message, fix, restart=True)
        elif not in_build(machine, arch):
            yield Finding("ok", f"{setting} is needed: it lets {device.name} ({arch}) run the code for {target}.")
        elif any(gpu.arch for gpu in machine.system_gpus):  # Without the kernel's word, the real card is unknown.
            message = f"{setting} is needless: this torch has code for {device.name} ({arch})."
            yield Finding("warning", message, unset_variable(OVERRIDE), restart=True)


def integrated_first(machine: Machine) -> Iterator[Finding]:
    discrete = [index for index, device in enumerate(machine.devices) if not device.integrated]
    if not (discrete and machine.devices[0].integrated):
        return
    first = machine.devices[0]
    name = {"ROCm": MASKS[1], "XPU": "ZE_AFFINITY_MASK"}.get(machine.backend(first.id), MASKS[2])
    # The new mask replaces the present one, so it must name the cards as that does.
    present = (machine.env.get(name) or machine.env.get(MASKS[2]) or "").split(",")
    words = [present[index].strip() if len(present) == len(machine.devices) else str(index) for index in discrete]
    message = (
        f"The integrated GPU ({first.name}) is first, as {first.id}. nbtoolkit prefers "
        f"{machine.devices[discrete[0]].id}, but other code takes the first GPU and may crash on it."
    )
    yield Finding("warning", message, set_variable(name, ",".join(words)), restart=True)


def driver_window(machine: Machine) -> Iterator[Finding]:
    """AMD supports a driver two releases either side of the libraries; from 6.4 on, four (its compatibility matrix)."""
    rocm, releases = builds.numbers(machine.torch.hip)[:2], list(_RELEASES)
    driver = next((gpu.driver for gpu in machine.system_gpus if gpu.vendor == "amd" and gpu.driver), None)
    version = builds.numbers(driver)
    if not (rocm and version):
        return
    shipped = [release for release, module in _RELEASES.items() if module <= version]
    release = _PACKAGE_NUMBERS.get(version[:2]) or (shipped[-1] if shipped else releases[0])
    distance = sum(known < rocm for known in releases) - releases.index(release)
    if abs(distance) <= (2 if release <= (6, 3) else 4):
        return
    message = (
        f"The amdgpu driver {driver} is from about ROCm {release[0]}.{release[1]}, too far from torch's ROCm "
        f"{rocm[0]}.{rocm[1]}. That can show as failed allocations or hangs, above all with several GPUs."
    )
    build = f"rocm{release[0]}.{release[1]}"
    fix = "sudo amdgpu-install --usecase=dkms\n# with AMD's current installer, then reboot"
    if release >= (6, 3):
        fix = install_torch(machine, build) + "\n# or have the amdgpu driver updated" * (distance > 0)
    yield Finding("warning", message, fix, restart=True)


def attention(machine: Machine) -> Iterator[Finding]:
    for device in usable_devices(machine):
        if machine.backend(device.id) != "ROCm" or device not in working_set(machine):
            continue
        switched_on = machine.env.get(EXPERIMENTAL) == "1"
        experimental = device_family(machine, device.id).fused_sdpa != "no"
        if (fault := sdpa_fault(machine, device.id)) and switched_on:
            message = f"Experimental attention is switched on, and on {device.name} {fault}."
            yield Finding("warning", message, unset_variable(EXPERIMENTAL), restart=True)
        elif fault or efficient_sdpa(machine, device.id, "fp16"):
            continue
        elif experimental and not switched_on:
            message = f"Fused attention on {device.name} is experimental and off, so long rows take much more memory."
            yield Finding("warning", message, set_variable(EXPERIMENTAL, "1"), restart=True)
        else:
            yield Finding("ok", f"ROCm has no fused attention for {device.name}, so long rows take more memory.")
