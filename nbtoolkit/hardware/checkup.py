"""The doctor: it runs every check over a Machine, and reports the findings with their fixes.

A check takes a Machine and yields Findings. Those of the computer and its packages are here, and those of the GPUs are
in gpu_checks.py.
"""

from __future__ import annotations

import textwrap
from collections.abc import Iterator

from nbtoolkit.common import markup
from nbtoolkit.common.files import PathLike
from nbtoolkit.common.messages import in_code, joined
from nbtoolkit.common.units import GIB, MIB, format_bytes
from nbtoolkit.hardware import builds, gpu_checks
from nbtoolkit.hardware.builds import is_older, numbers
from nbtoolkit.hardware.choices import choose_device, choose_dtype, usable_devices
from nbtoolkit.hardware.error_kinds import ENLARGE_SHM, Finding, Severity, needs_restart
from nbtoolkit.hardware.machine import Machine, named_machine
from nbtoolkit.hardware.probing import VERSION_RANGES, probe, retry_trials

OLDEST_TORCH = "2.6"
_GRAVEST_FIRST = ("error", "warning", "ok")
# How to lift a cap on memory, by platform.
_MORE_MEMORY = {
    "binder": "# Binder gives no more: keep to models of about 135M parameters, or move to Colab",
    "openshift-ai": "# for more, choose a larger container size for the workbench",
    "slurm": "# for more, ask the scheduler: --mem=64G",
}
_MORE_MEMORY_ELSEWHERE = "# for more, raise the container's limit: docker run --memory=16g"


class Checkup(tuple[Finding, ...]):
    """The findings about `machine`, the gravest first. A notebook shows them as a card."""

    machine: Machine

    def __repr__(self) -> str:
        entries = [self._title()]
        for finding in self:
            text = textwrap.indent(str(finding), " " * 9).lstrip()
            entries.append(f"{finding.severity:9}{text}")
        return "\n\n".join(entries)

    def _repr_html_(self) -> str:
        return markup.card(self._title(), *(finding.html() for finding in self))

    def _title(self) -> str:
        counts = []
        for severity in ("error", "warning"):
            count = sum(finding.severity == severity for finding in self)
            if count:
                counts.append(f"1 {severity}" if count == 1 else f"{count} {severity}s")
        return f"{self.machine.label}: {' and '.join(counts) or 'nothing wrong'}"


def doctor(machine: Machine | PathLike | None = None) -> Checkup:
    """Check a computer's GPUs, drivers, memory and packages. Each problem comes with a fix to paste.

    On this computer it repeats the trials that failed, and tries the CPU if that is where training would run.

    machine: None for this computer; or a Machine, a saved machine's file, or the name of one in the package.

    >>> nbt.doctor("rx6600")
    """
    if machine is None:
        retry_trials()
        machine = probe()
    else:
        machine = named_machine(machine)

    unusable = gpu_checks.unusable_gpus(machine)
    findings = [
        _verdict(machine, has_unusable_gpu=bool(unusable)),
        *_probe_failures(machine),
        *unusable,
        *gpu_checks.listed_gpus(machine),
        *_memory_cap(machine),
        *_shared_memory(machine),
        *_free_disk(machine),
        *_required_versions(machine),
        *_clashing_packages(machine),
    ]
    distinct = dict.fromkeys(findings)  # Identical cards give identical findings.
    checkup = Checkup(sorted(distinct, key=lambda finding: _GRAVEST_FIRST.index(finding.severity)))
    checkup.machine = machine
    return checkup


def cpu_fallback_warning(machine: Machine) -> str | None:
    """What to tell a user for whom "auto" gives the CPU although the machine has a GPU. None on other machines."""
    if usable_devices(machine):
        return None
    causes = dict.fromkeys(finding.text() for finding in gpu_checks.unusable_gpus(machine))
    if not causes:
        return None
    opening = "This machine has a GPU, but the work runs on the CPU, which is many times slower."
    doctor_call = in_code("nbt.doctor()", otherwise="`nbtoolkit doctor`")
    return joined("\n", [opening, *causes, doctor_call + " checks again."])


def _verdict(machine: Machine, *, has_unusable_gpu: bool) -> Finding:
    """Where and in which dtype training would run."""
    device = choose_device(machine, "auto")
    dtype = choose_dtype(machine, device.value, "auto")
    if device.value == "cpu" and has_unusable_gpu:  # Other findings give the cause.
        message = f"Until the GPU is mended, training runs on cpu in {dtype.value}, many times slower."
        return Finding("warning", message, "nbt.doctor()\n# checks again, after the fixes for the GPU", restart=None)
    return Finding("ok", f"Training runs on {device.value} in {dtype.value}. {device.reason}")


# The checks of the computer


def _probe_failures(machine: Machine) -> Iterator[Finding]:
    """What the probe could not read, unless another check says more about it."""
    if not machine.torch.version:
        message = f"torch cannot be imported: {machine.problems.get('torch', 'it is not installed')}"
        yield needs_restart(message, "python3 scripts/bootstrap.py\n# in the project's checkout")
    reported_elsewhere = {"torch", "bitsandbytes"}
    if machine.system_gpus:
        reported_elsewhere.add("GPU runtime")
    for part, error in machine.problems.items():
        if part == "environment":
            message = f"{error} changed after torch had started the GPU, so the change has no effect yet."
            yield Finding("warning", message, "# set it before the first import of torch or nbtoolkit", restart=True)
        elif part not in reported_elsewhere:
            fix = "nbtoolkit doctor --save machine.json\n# and attach that file to a bug report"
            yield Finding("warning", f"The probe could not read this machine's {part}: {error}", fix)


def _memory_cap(machine: Machine) -> Iterator[Finding]:
    """Memory that is small, or that a container or a scheduler limits."""
    total = machine.cpu.total_bytes
    is_capped = machine.platform == "binder" or 0 < total < 0.95 * (machine.cpu.host_bytes or 0)
    if not (is_capped or 0 < total < 4 * GIB):
        return
    how = "capped at" if is_capped else "only"
    message = f"Memory is {how} {format_bytes(total)}; beyond that the kernel is killed."
    if total >= 8 * GIB:
        yield Finding("ok", message)
        return
    fix = "nbt.plan(recipe, data)\n# says whether a job fits, before any download"
    if is_capped:
        fix += "\n" + _MORE_MEMORY.get(machine.platform, _MORE_MEMORY_ELSEWHERE)
    yield Finding("warning", message, fix)


def _shared_memory(machine: Machine) -> Iterator[Finding]:
    if machine.shm_bytes is not None and machine.shm_bytes < 512 * MIB:
        message = f"/dev/shm holds only {format_bytes(machine.shm_bytes)}, too little to train on several GPUs."
        yield Finding("warning", message, ENLARGE_SHM, restart=True)


def _free_disk(machine: Machine) -> Iterator[Finding]:
    free = machine.free_disk_bytes
    if free is not None and free < 10 * GIB:
        message = f"Only {format_bytes(free)} of disk is free where models are kept; a 7B model takes about 14 GiB."
        fix = "export HF_HOME=/path/on/a/larger/disk\n# or list and remove models: hf cache ls, hf cache rm"
        yield Finding("error" if free < 300 * MIB else "warning", message, fix, restart=True)


# The checks of the packages


def _required_versions(machine: Machine) -> Iterator[Finding]:
    """Packages that the toolkit needs, in versions that it cannot use."""
    for name, (oldest, beyond) in VERSION_RANGES.items():
        installed = machine.packages.get(name)
        version = numbers(installed)
        if version and not numbers(oldest) <= version < numbers(beyond):
            message = f"{name} {installed} is incompatible: nbtoolkit needs {oldest} or later, below {beyond}."
            yield needs_restart(message, f'pip install "{name}>={oldest},<{beyond}"')

    oldest_torch = builds.OLDEST_TORCH_ON_MACS if machine.os == "darwin" else OLDEST_TORCH
    if is_older(machine.torch.version, numbers(oldest_torch)):
        fix = "python3 scripts/bootstrap.py --venv .venv-new\n# in the project's checkout"
        yield needs_restart(f"torch {machine.torch.version} is too old: {oldest_torch} is needed.", fix)


def _clashing_packages(machine: Machine) -> Iterator[Finding]:
    """Versions of other packages that are known to break the ones that the toolkit needs."""
    installed = machine.packages
    # transformers imports torchvision whenever it is there.
    if _is_for_another_torch(installed.get("torchvision"), machine.torch.version):
        message = f"torchvision {installed['torchvision']} was built for another torch than {machine.torch.version}."
        yield Finding("warning", message, "pip uninstall -y torchvision", restart=True)

    if is_older(installed.get("torchao"), (0, 16)):  # The minimum in peft/import_utils.py; from 0.22 peft only warns.
        severity: Severity = "error" if is_older(installed.get("peft"), (0, 22)) else "warning"
        message = f"torchao {installed['torchao']} is too old for peft, and nothing here needs it."
        yield Finding(severity, message, "pip uninstall -y torchao", restart=True)

    if numbers(installed.get("datasets")) >= (4, 7) and is_older(installed.get("pyarrow"), (21,)):
        message = f"pyarrow {installed['pyarrow']} is too old for datasets {installed['datasets']}, which needs 21."
        yield needs_restart(message, 'pip install "pyarrow>=21"')

    if numbers(installed.get("ipykernel")) == (7, 0, 0):  # This release raises when a thread updates a widget.
        message = "ipykernel 7.0.0 fails when a widget is updated from a thread, so the gauge stands still."
        yield Finding("warning", message, "pip install --upgrade ipykernel", restart=True)


def _is_for_another_torch(torchvision_version: str | None, torch_version: str | None) -> bool:
    """Whether the two versions are known not to match: torchvision 0.N is built for torch 2.(N - 15)."""
    torchvision = numbers(torchvision_version)
    torch = numbers(torch_version)
    if len(torchvision) < 2 or torch[:1] != (2,):
        return False
    return torch[:2] != (2, torchvision[1] - 15)
