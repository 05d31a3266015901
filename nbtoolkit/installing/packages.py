"""Installing the toolkit's requirements beside what a platform brings, if possible without a restart."""

from __future__ import annotations

import importlib
import importlib.metadata
import re
import site
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import NamedTuple

from nbtoolkit.common.errors import ToolkitError
from nbtoolkit.installing import wheels
from nbtoolkit.installing.features import FEATURES, FLA_OFFER, installed

# torch is built for the platform's GPUs, and the other two must match its front end.
_NEVER_REPLACED = {"torch", "ipywidgets", "ipykernel"}
# Colab loads an old chardet with `requests`. Nothing shares its objects, so it can be loaded anew.
_RELOADABLE = "chardet"


def install_toolkit() -> None:
    """Install the toolkit and its requirements into this Python, and ask for a restart if a loaded package changed.

    The toolkit itself comes last, so that an install which was cut short is taken up again.
    """
    print("Installing the toolkit and what it needs. This may take a few minutes.", flush=True)
    versions_before = _installed_versions()
    loaded = _loaded_packages()
    install_requirements(wheels.requirements(), keep=loaded - {_RELOADABLE})
    with tempfile.TemporaryDirectory() as folder:
        wheel = wheels.ROOT if wheels.ROOT.is_file() else wheels.write_wheel(Path(folder))
        result = _pip_install(["--no-deps", str(wheel)])
    if not result.succeeded:
        raise ToolkitError(f"pip could not install the toolkit:\n{result.last_output}")
    if site.ENABLE_USER_SITE:  # pip may just have made that folder.
        site.addsitedir(site.getusersitepackages())
    importlib.invalidate_caches()

    versions_after = _installed_versions()
    stale = {name for name in loaded if versions_before[name] != versions_after.get(name)}
    if _RELOADABLE in stale:
        forget(_RELOADABLE)
        stale.remove(_RELOADABLE)
    if stale:
        names = ", ".join(sorted(stale))
        raise ToolkitError(f"Installed. Restart the kernel to load the newer {names}, and then run all again.")
    print("Installed.")
    if installed("triton") and not installed("fla-core") and _has_nvidia_card_with_bf16():
        print(FLA_OFFER)


def install_requirements(lines: list[str], *, keep: Iterable[str] = (), env: Mapping[str, str] | None = None) -> None:
    """Install requirements, each given as a line for pip. One that only a feature needs may be left out.

    The packages in `keep` are replaced only if the toolkit cannot run otherwise.
    """
    kept = _NEVER_REPLACED | set(keep)
    if installed("torchao") and not installed("torchao", "0.16"):  # As on Colab. An older peft raises beside it.
        lines = [*lines, "peft>=0.22"]
    if _pip_install(lines, keep=kept, env=env).succeeded:
        return

    essential = [line for line in lines if _package_name(line) not in FEATURES]
    _install_essential(essential, kept, env)
    for line in lines:
        if line not in essential and not _install_optional(line, essential, kept, env):
            print(f"pip could not install {line}. Everything works without it but {FEATURES[_package_name(line)]}.")


def forget(package: str) -> None:
    """Make the next import load `package` from disk."""
    modules = [name for name in sys.modules if name.partition(".")[0] == package]
    for name in modules:
        del sys.modules[name]


def _has_nvidia_card_with_bf16() -> bool:
    """Ask the driver, since importing torch here would keep the next cell from choosing its settings."""
    try:
        query = ["nvidia-smi", "--query-gpu=compute_cap", "--format=csv,noheader"]
        return any(float(number) >= 8 for number in subprocess.check_output(query, timeout=10).split())
    except (OSError, ValueError, subprocess.SubprocessError):
        return False


def _install_essential(lines: list[str], kept: set[str], env: Mapping[str, str] | None) -> None:
    """Install what the toolkit cannot do without. If need be, it replaces all that may ever be replaced."""
    result = _pip_install(lines, keep=kept, env=env)
    if result.succeeded:
        return
    may_replace_more = kept != _NEVER_REPLACED
    if may_replace_more and _pip_install(lines, keep=_NEVER_REPLACED, env=env).succeeded:
        return
    raise ToolkitError(f"pip could not install what the toolkit needs:\n{result.last_output}")


def _install_optional(line: str, essential: list[str], kept: set[str], env: Mapping[str, str] | None) -> bool:
    """Try to install one feature's package without breaking the essential ones, and say whether that worked."""
    if _pip_install([line, *essential], keep=kept, env=env).succeeded:
        return True
    # trl asks for a newer datasets and pyarrow than it needs for our calls, and Colab has its pyarrow loaded.
    if _package_name(line) == "trl" and installed("datasets"):
        return _pip_install(["--no-deps", line], env=env).succeeded
    return False


class _PipResult(NamedTuple):
    succeeded: bool
    last_output: str


def _pip_install(arguments: list[str], *, keep: Iterable[str] = (), env: Mapping[str, str] | None = None) -> _PipResult:
    """Run `pip install`, with the packages in `keep` held at their installed versions."""
    importlib.invalidate_caches()
    versions = _installed_versions()
    with tempfile.TemporaryDirectory() as folder:
        constraints = Path(folder, "keep.txt")
        constraints.write_text("".join(f"{name}==={versions[name]}\n" for name in keep if name in versions))
        command = [sys.executable, "-m", "pip", "install", "--constraint", str(constraints), *arguments]
        done = subprocess.run(command, env=env, capture_output=True, text=True, errors="replace")
    return _PipResult(succeeded=done.returncode == 0, last_output=f"{done.stdout[-1500:]}{done.stderr[-1500:]}\n")


def _package_name(requirement: str) -> str:
    """The normalised name in a requirement: "tomli-w" for "Tomli_W>=1"."""
    name = re.split(r"[^\w.-]", requirement)[0]
    return re.sub(r"[_.]", "-", name).lower()


def _installed_versions() -> dict[str, str]:
    """The version of each package. Of several copies, it is the one that an import finds: the first on the path."""
    versions: dict[str, str] = {}
    for distribution in importlib.metadata.distributions():
        if distribution.name:
            versions.setdefault(_package_name(distribution.name), distribution.version)
    return versions


def _loaded_packages() -> set[str]:
    """The packages of which this process has imported a module."""
    loaded: set[str] = set()
    for module, packages in importlib.metadata.packages_distributions().items():
        if module in sys.modules:
            loaded.update(_package_name(package) for package in packages if package)
    return loaded
