"""Facts about the computer around the GPUs, from local signs only: no network request is made."""

from __future__ import annotations

import contextlib
import importlib.metadata
import os
import platform
import re
import shutil
import subprocess
import sys
from collections.abc import Mapping
from functools import cache, lru_cache
from pathlib import Path

import psutil

from nbtoolkit.hardware.checks_host import RANGES
from nbtoolkit.hardware.choices import CPU_FEATURES
from nbtoolkit.hardware.limits import core_count, memory_bytes
from nbtoolkit.hardware.machine import Cpu
from nbtoolkit.hardware.system import ROOT, is_wsl, read

PLATFORMS = {
    "kaggle": "Kaggle",
    "colab": "Google Colab",
    "openshift-ai": "OpenShift AI workbench",
    "sagemaker": "Amazon SageMaker",
    "binder": "Binder",
    "slurm": "Slurm job",
    "wsl2": "This computer, under WSL2",
    "local": "This computer",
}
_OTHER_PACKAGES = (
    "bitsandbytes",
    "flash-attn",
    "ipykernel",
    "liger-kernel",
    "pyarrow",
    "torchao",
    "torchaudio",
    "torchvision",
)
# Only these variables are read, because a saved machine goes into bug reports and others hold secrets.
_VARIABLES = re.compile(
    r"(CUDA|HIP|ROCR|NVIDIA)_VISIBLE_DEVICES|CUDA_DEVICE_ORDER|GPU_DEVICE_ORDINAL|ZE_AFFINITY_MASK"
    r"|ONEAPI_DEVICE_SELECTOR|HSA_OVERRIDE_GFX_VERSION(_\d+)?|HSA_ENABLE_(SDMA|DXG_DETECTION)|HSA_XNACK"
    r"|BNB_(CUDA|ROCM)_VERSION|TORCH_ROCM_AOTRITON_ENABLE_EXPERIMENTAL|TORCH_BLAS_PREFER_HIPBLASLT"
    r"|FLASH_ATTENTION_TRITON_AMD_ENABLE|PYTORCH_((CUDA|HIP)_)?ALLOC_CONF|PYTORCH_ENABLE_MPS_FALLBACK"
    r"|PYTORCH_MPS_HIGH_WATERMARK_RATIO"
)
_FEATURES = ("avx", "avx2", "avx512f", "asimd", *CPU_FEATURES["bf16"], *CPU_FEATURES["fp16"])


def detect_platform(env: Mapping[str, str], *, root: Path = ROOT) -> str:
    signs = {
        # First, because Kaggle's image is built on Colab's.
        "kaggle": "KAGGLE_KERNEL_RUN_TYPE" in env and os.path.isdir(root / "kaggle/working"),
        "colab": "COLAB_RELEASE_TAG" in env
        or env.get("VERTEX_PRODUCT") == "COLAB_ENTERPRISE"
        or "google.colab" in sys.modules,
        # Every Kubeflow notebook has NB_PREFIX.
        "openshift-ai": "NB_PREFIX" in env and env.get("HOME", "").startswith("/opt/app-root"),
        "sagemaker": "SM_TRAINING_ENV" in env
        or "TRAINING_JOB_NAME" in env
        or os.path.exists(root / "opt/ml/metadata/resource-metadata.json"),
        "binder": "BINDER_SERVICE_HOST" in env or "BINDER_REPO_URL" in env,
        "slurm": "SLURM_JOB_ID" in env,
        "wsl2": is_wsl(root=root),
    }
    return next((name for name, seen in signs.items() if seen), "local")


def gpu_variables(env: Mapping[str, str]) -> dict[str, str]:
    return {name: value for name, value in sorted(env.items()) if _VARIABLES.fullmatch(name)}


def package_versions() -> dict[str, str]:
    """Read again only when a folder on the path has changed, as it does with every installation."""
    return dict(_package_versions(tuple((path, os.stat(path).st_mtime_ns) for path in sys.path if os.path.isdir(path))))


@lru_cache(maxsize=1)
def _package_versions(path_state: object) -> dict[str, str]:
    versions = {}
    for name in sorted([*RANGES, *_OTHER_PACKAGES]):
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[name] = importlib.metadata.version(name)
    return versions


@cache
def _sysctl(name: str) -> str:
    return subprocess.run(["/usr/sbin/sysctl", "-n", name], capture_output=True, text=True, timeout=5).stdout.strip()


@cache
def _processor(root: Path) -> tuple[str, tuple[str, ...]]:
    """The CPU's name and features. Read once: /proc/cpuinfo is slow on hosts with hundreds of cores."""
    if sys.platform == "darwin":
        return _sysctl("machdep.cpu.brand_string"), ("bf16",) * (_sysctl("hw.optional.arm.FEAT_BF16") == "1")
    text = read(root / "proc/cpuinfo")
    name, flags = (re.search(rf"^(?:{key})\s*: (.*)", text, re.MULTILINE) for key in ("model name", "flags|Features"))
    present = flags[1].split() if flags else []
    return " ".join(name[1].split()) if name else "", tuple(feature for feature in _FEATURES if feature in present)


def read_cpu(*, root: Path = ROOT) -> Cpu:
    name, features = _processor(root)
    total, free = memory_bytes(root=root)
    arch, host_bytes = platform.machine().lower(), psutil.virtual_memory().total
    return Cpu(core_count(root=root), total, free, features, name or Cpu.name, arch, host_bytes)


def free_disk_bytes(env: Mapping[str, str]) -> int:
    """The free space where downloaded models go. The folder itself need not exist yet."""
    home = env.get("HF_HOME") or os.path.join(env.get("XDG_CACHE_HOME") or "~/.cache", "huggingface")
    hub = env.get("HF_HUB_CACHE") or env.get("HUGGINGFACE_HUB_CACHE") or os.path.join(home, "hub")
    folder = Path(os.path.expanduser(hub)).absolute()
    return shutil.disk_usage(next(path for path in (folder, *folder.parents) if os.path.exists(path))).free


def shm_bytes(*, root: Path = ROOT) -> int | None:
    return shutil.disk_usage(root / "dev/shm").total if os.path.isdir(root / "dev/shm") else None
