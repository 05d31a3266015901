"""Finding out what this computer has: its GPUs with the results of their trials, its CPU, platform and packages.

It goes by local signs only, and makes no network request.
"""

from __future__ import annotations

import contextlib
import importlib.metadata
import os
import platform
import re
import shutil
import subprocess
import sys
import threading
import warnings
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from functools import cache, lru_cache, partial
from pathlib import Path
from typing import TypeVar

import psutil

from nbtoolkit.common import libraries
from nbtoolkit.common.errors import switch
from nbtoolkit.hardware import builds, memory, system
from nbtoolkit.hardware.choices import CPU_FEATURES, SDPA_TRIALS, usable_devices
from nbtoolkit.hardware.machine import Cpu, Device, Machine, TorchBuild
from nbtoolkit.hardware.memory import core_count, memory_bytes
from nbtoolkit.hardware.system import ROOT, is_wsl, read
from nbtoolkit.hardware.trials import cached_trials, fresh_trials

# The oldest version that works and the first that is not expected to, as in pyproject.toml.
VERSION_RANGES = {
    "accelerate": ("1.12", "2"),
    "datasets": ("4.0", "6"),
    "ipywidgets": ("7.7", "9"),
    "peft": ("0.19.1", "1"),
    "transformers": ("5.13", "6"),
    "trl": ("1.7.1", "2"),
}
_PLATFORM_LABELS = {
    "kaggle": "Kaggle",
    "colab": "Google Colab",
    "openshift-ai": "OpenShift AI workbench",
    "sagemaker": "Amazon SageMaker",
    "binder": "Binder",
    "slurm": "Slurm job",
    "wsl2": "This computer, under WSL2",
    "local": "This computer",
}
# The versions of these are recorded too.
_OTHER_PACKAGES = (
    "bitsandbytes",
    "fla-core",
    "flash-attn",
    "ipykernel",
    "liger-kernel",
    "mamba-ssm",
    "pyarrow",
    "torchao",
    "torchaudio",
    "torchvision",
)
# Only these variables are read, because a saved machine goes into bug reports and others hold secrets.
_GPU_VARIABLES = re.compile(
    r"(CUDA|HIP|ROCR|NVIDIA)_VISIBLE_DEVICES|CUDA_DEVICE_ORDER|GPU_DEVICE_ORDINAL|ZE_AFFINITY_MASK"
    r"|ONEAPI_DEVICE_SELECTOR|HSA_OVERRIDE_GFX_VERSION(_\d+)?|HSA_ENABLE_(SDMA|DXG_DETECTION)|HSA_XNACK"
    r"|BNB_(CUDA|ROCM)_VERSION|TORCH_ROCM_AOTRITON_ENABLE_EXPERIMENTAL|TORCH_BLAS_PREFER_HIPBLASLT"
    r"|FLASH_ATTENTION_TRITON_AMD_ENABLE|PYTORCH_((CUDA|HIP)_)?ALLOC_CONF|PYTORCH_ENABLE_MPS_FALLBACK"
    r"|PYTORCH_MPS_HIGH_WATERMARK_RATIO"
)
_RECORDED_CPU_FEATURES = ("avx", "avx2", "avx512f", "asimd", *CPU_FEATURES["bf16"], *CPU_FEATURES["fp16"])

T = TypeVar("T")
# It says, from a device's cached results or None, whether to run its trials.
_TrialRule = Callable[[dict[str, str] | None], bool]

_trial_lock = threading.Lock()  # A panel may be trying the cards in the background when `plan` asks.
# The GPU runtime reads its variables once. Trials must see those, not what has been set since.
_variables_at_start: dict[str, str] | None = None


def probe(*, trials: bool = True) -> Machine:
    """Find out what this computer has. It never raises: what cannot be read is noted in `problems`.

    The first call tries real operations on each GPU, in a child process; later calls take the results from a cache.

    trials: with False it returns at once, with whatever is cached.

    >>> nbt.probe().devices
    """
    trials = switch("trials", trials)
    machine = _survey()
    # The ranks of a distributed job would each try every card, so each calls `try_devices` for its own.
    may_try = trials and "LOCAL_RANK" not in os.environ
    machine = _with_trials(machine, [gpu.id for gpu in machine.devices] if may_try else [], _is_untried)
    if trials and machine.torch.version:
        # If the import failed in a child, perhaps by crashing it, it is not risked here.
        libraries.guard_bitsandbytes(known_failure=_bitsandbytes_trial_failure(machine))
    if libraries.bitsandbytes_failure:
        machine = replace(machine, problems=machine.problems | {"bitsandbytes": libraries.bitsandbytes_failure})
    return machine


def try_devices(ids: Collection[str]) -> None:
    """Run the trials of these GPUs unless they are cached, so that every later probe has their results."""
    _with_trials(_survey(), set(ids) - {"cpu"}, _is_untried)


def retry_trials() -> None:
    """Repeat the GPUs' trials that failed, and try the CPU if no GPU works."""
    machine = probe(trials=False)
    machine = _with_trials(machine, [gpu.id for gpu in machine.devices], _is_in_doubt)
    if not usable_devices(machine):
        _with_trials(machine, ["cpu"], _is_in_doubt)


# Trials


def _with_trials(machine: Machine, ids: Collection[str], is_due: _TrialRule) -> Machine:
    """`machine` with its cached trials, and with new ones for each device in `ids` for which they are due."""
    env = {name: value for name, value in os.environ.items() if not _GPU_VARIABLES.fullmatch(name)}
    env |= machine.env

    def results(device: Device) -> dict[str, str]:
        cached = cached_trials(machine, device)
        if not (machine.torch.version and device.id in ids and is_due(cached)):
            return cached or {}
        with _trial_lock:
            latest = cached_trials(machine, device)
            if latest is not None and latest != cached:  # Another thread has run them while this one waited.
                return latest
            return fresh_trials(machine, device, env=env)

    devices = tuple(replace(device, trials=results(device)) for device in machine.devices)
    cpu = replace(machine.cpu, trials=results(machine.device("cpu")))
    return replace(machine, devices=devices, cpu=cpu)


def _is_untried(cached: dict[str, str] | None) -> bool:
    return cached is None


def _is_in_doubt(cached: dict[str, str] | None) -> bool:
    # Many working cards lack a fused attention kernel, so those failures raise no doubt.
    return not cached or any(result != "ok" for name, result in cached.items() if name not in SDPA_TRIALS)


def _bitsandbytes_trial_failure(machine: Machine) -> str | None:
    """What went wrong when a child imported bitsandbytes, if anything did."""
    for device in (*machine.devices, machine.device("cpu")):
        result = device.trials.get("bitsandbytes", "ok")
        if result != "ok":
            return result
    return None


# Everything but the trials


def _survey() -> Machine:
    """This computer without any trial results. Each part that cannot be read gets a fallback, and a note of why."""
    problems: dict[str, str] = {}

    def attempt(part: str, reader: Callable[[], T], fallback: T) -> T:
        try:
            return reader()
        except Exception as error:
            problems[part] = f"{type(error).__name__}: {error}".strip().splitlines()[0]
            return fallback

    states = attempt("system GPUs", system.find_gpus, list[system.GpuState]())
    cpu = attempt("CPU", read_cpu, Cpu(cores=os.cpu_count() or 1, total_bytes=0, free_bytes=0))
    torch_build = attempt("torch", _torch_build, TorchBuild())
    ids = attempt("GPU runtime", _device_ids, list[str]()) if torch_build.version else []
    devices = [attempt(id, partial(_read_device, id, cpu, states), None) for id in ids]

    variables = gpu_variables(os.environ)
    if ids:
        variables, changed_too_late = _variables_in_effect(variables)
        if changed_too_late:
            problems["environment"] = ", ".join(changed_too_late)

    platform_name = attempt("platform", lambda: detect_platform(os.environ), "local")
    return Machine(
        label=_PLATFORM_LABELS[platform_name],
        platform=platform_name,
        os=platform.system().lower(),
        os_version=attempt("system version", lambda: platform.mac_ver()[0] or platform.release(), None),
        cpu=cpu,
        torch=torch_build,
        packages={**attempt("packages", package_versions, {})},
        env=variables,
        system_gpus=tuple(state.gpu for state in states),
        devices=tuple(device for device in devices if device),
        free_disk_bytes=attempt("disk", lambda: free_disk_bytes(os.environ), None),
        shm_bytes=attempt("shared memory", shm_bytes, None),
        problems=problems,
    )


def gpu_variables(env: Mapping[str, str]) -> dict[str, str]:
    """The environment variables that concern GPUs."""
    return {name: value for name, value in sorted(env.items()) if _GPU_VARIABLES.fullmatch(name)}


def _variables_in_effect(present: dict[str, str]) -> tuple[dict[str, str], list[str]]:
    """The variables with which the GPU runtime started, and the names of those that have changed since, in vain."""
    global _variables_at_start
    if _variables_at_start is None:
        _variables_at_start = present
    changed = {name for name, _ in present.items() ^ _variables_at_start.items()}
    too_late = sorted(name for name in changed if not name.startswith("PYTORCH_"))
    return dict(_variables_at_start), too_late


# What torch sees


def _torch_build() -> TorchBuild:
    import torch

    # get_arch_list() is empty when no card is available, which is just when the doctor needs it.
    arch_flags = torch._C._cuda_getArchFlags() if hasattr(torch._C, "_cuda_getArchFlags") else None
    return TorchBuild(
        version=str(torch.__version__),
        cuda=torch.version.cuda,
        hip=torch.version.hip,
        arch_list=tuple((arch_flags or "").split()),
        xpu=getattr(torch.version, "xpu", None),
    )


def _device_ids() -> list[str]:
    """The GPUs that torch lists. If it warns that it could not start any, that warning is raised as an error."""
    import torch

    ids = []
    with warnings.catch_warnings(record=True) as caught:  # The doctor reports what torch warns of here.
        warnings.simplefilter("always")
        for device_type in ("cuda", "xpu"):
            module = memory.device_module(device_type)
            if module.is_available():
                module.init()
                ids += [f"{device_type}:{index}" for index in range(module.device_count())]
    if torch.backends.mps.is_available():
        ids.append("mps")
    failures = [str(warning.message) for warning in caught if "initialization" in str(warning.message)]
    if failures and not ids:
        raise RuntimeError(failures[0])
    return ids


def _read_device(id: str, cpu: Cpu, states: list[system.GpuState]) -> Device:
    """A GPU's name, architecture and memory."""
    import torch

    state = memory.state_of(id, states)
    total, free = memory.gpu_bytes(id, state)
    if id == "mps":
        name = cpu.name
        arch = "apple"
        integrated = True
    else:
        properties = memory.device_module(id).get_device_properties(id)
        name = properties.name
        if id.startswith("xpu"):
            arch = "xe" if getattr(properties, "has_bfloat16_conversions", True) else "xe-without-bf16"
            integrated = bool(getattr(properties, "is_integrated_gpu", False))
        else:
            arch = properties.gcnArchName if torch.version.hip else f"sm_{properties.major}{properties.minor}"
            real_arch = state.gpu.arch if state else arch
            integrated = bool(getattr(properties, "is_integrated", False)) or builds.is_apu(real_arch)

    # What torch has cached but not handed out is free to this process.
    reserved = memory.reserved_bytes(id)
    in_use = memory.bytes_in_use(id)
    free = min(free + reserved - in_use, total)
    return Device(id, name, arch, total, free, integrated, own_bytes=in_use)


# The computer around the GPUs


def detect_platform(env: Mapping[str, str], *, root: Path = ROOT) -> str:
    """The service or environment that this process runs in, such as "colab" or "slurm". Otherwise "local"."""
    # First, because Kaggle's image is built on Colab's.
    if "KAGGLE_KERNEL_RUN_TYPE" in env and os.path.isdir(root / "kaggle/working"):
        return "kaggle"
    if "COLAB_RELEASE_TAG" in env or env.get("VERTEX_PRODUCT") == "COLAB_ENTERPRISE" or "google.colab" in sys.modules:
        return "colab"
    if "NB_PREFIX" in env and env.get("HOME", "").startswith("/opt/app-root"):  # Every Kubeflow notebook has NB_PREFIX.
        return "openshift-ai"
    is_sagemaker_job = "SM_TRAINING_ENV" in env or "TRAINING_JOB_NAME" in env
    if is_sagemaker_job or os.path.exists(root / "opt/ml/metadata/resource-metadata.json"):
        return "sagemaker"
    if "BINDER_SERVICE_HOST" in env or "BINDER_REPO_URL" in env:
        return "binder"
    if "SLURM_JOB_ID" in env:
        return "slurm"
    return "wsl2" if is_wsl(root=root) else "local"


def package_versions() -> dict[str, str]:
    """The installed versions of the packages that matter here.

    They are read again only when a folder on the path has changed, as it does with every installation.
    """
    modification_times = tuple((path, os.stat(path).st_mtime_ns) for path in sys.path if os.path.isdir(path))
    return dict(_read_package_versions(modification_times))


@lru_cache(maxsize=1)
def _read_package_versions(cache_key: object) -> dict[str, str]:
    versions = {}
    for name in sorted([*VERSION_RANGES, *_OTHER_PACKAGES]):
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[name] = importlib.metadata.version(name)
    return versions


def read_cpu(*, root: Path = ROOT) -> Cpu:
    """The processor, with the cores and the memory that this process may use."""
    name, features = _processor(root)
    total, free = memory_bytes(root=root)
    return Cpu(
        cores=core_count(root=root),
        total_bytes=total,
        free_bytes=free,
        features=features,
        name=name or Cpu.name,
        arch=platform.machine().lower(),
        host_bytes=psutil.virtual_memory().total,
    )


@cache
def _processor(root: Path) -> tuple[str, tuple[str, ...]]:
    """The CPU's name and features. They are read once: /proc/cpuinfo is slow on hosts with hundreds of cores."""
    if sys.platform == "darwin":
        has_bf16 = _sysctl("hw.optional.arm.FEAT_BF16") == "1"
        return _sysctl("machdep.cpu.brand_string"), ("bf16",) if has_bf16 else ()
    cpuinfo = read(root / "proc/cpuinfo")
    name = " ".join(_cpuinfo_words(cpuinfo, "model name"))
    flags = _cpuinfo_words(cpuinfo, "flags|Features")  # On x86, and on ARM.
    return name, tuple(feature for feature in _RECORDED_CPU_FEATURES if feature in flags)


def _cpuinfo_words(cpuinfo: str, key_pattern: str) -> list[str]:
    line = re.search(rf"^(?:{key_pattern})\s*: (.*)", cpuinfo, re.MULTILINE)
    return line[1].split() if line else []


@cache
def _sysctl(name: str) -> str:
    return subprocess.run(["/usr/sbin/sysctl", "-n", name], capture_output=True, text=True, timeout=5).stdout.strip()


def free_disk_bytes(env: Mapping[str, str]) -> int:
    """The free space where downloaded models go. The folder itself need not exist yet."""
    home = env.get("HF_HOME") or os.path.join(env.get("XDG_CACHE_HOME") or "~/.cache", "huggingface")
    hub = env.get("HF_HUB_CACHE") or env.get("HUGGINGFACE_HUB_CACHE") or os.path.join(home, "hub")
    folder = Path(os.path.expanduser(hub)).absolute()
    nearest_existing = next(path for path in (folder, *folder.parents) if os.path.exists(path))
    return shutil.disk_usage(nearest_existing).free


def shm_bytes(*, root: Path = ROOT) -> int | None:
    """The size of /dev/shm, through which processes on several GPUs exchange data. None if there is none."""
    return shutil.disk_usage(root / "dev/shm").total if os.path.isdir(root / "dev/shm") else None
