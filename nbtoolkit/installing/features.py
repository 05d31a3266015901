"""The packages that only some features need. An install goes on without them, and the feature then says so."""

from __future__ import annotations

import importlib.metadata
import re

from nbtoolkit.common.errors import ToolkitError

# Each such package, and what does not work without it.
FEATURES = {
    "bitsandbytes": "quantization",
    "chardet": "guessing the encoding of text that is not UTF-8",
    "datasets": "data sets from the Hub",
    "nvidia-ml-py": "a GPU's utilisation and temperature in the gauge",
    "python-calamine": "reading spreadsheets",
    "sacrebleu": "the chrF score of free text",
    "scikit-learn": "the TF-IDF baseline of evaluate, and the search of audit for wrong labels",
    "trl": "report_to and your own trl trainer",
    "xlrd": "reading .xls spreadsheets",
}
FLA_OFFER = "Qwen3.5 and Qwen3-Next train faster on this GPU after `pip install flash-linear-attention`."
# From this release on, trl's trainers ask a model for log-probabilities, and its head has a kernel.
TRL_WITH_FUSED_HEAD = "1.20"


def installed(package: str, at_least: str = "0") -> bool:
    """Whether a package is installed, in this version or a later one. It is not imported."""
    try:
        return _numbers(importlib.metadata.version(package)) >= _numbers(at_least)
    except importlib.metadata.PackageNotFoundError:
        return False


def require(package: str, feature: str, *, at_least: str = "0", otherwise: str = "") -> None:
    """Raise an error that says how to install a package, unless it is there.

    `feature` begins the message, and `otherwise` says how to do without the package. Both keep their settings.
    """
    if installed(package, at_least):
        return
    wanted = package if at_least == "0" else f"{package}>={at_least}"
    present = f"this is {importlib.metadata.version(package)}" if installed(package) else "it is not installed"
    message = feature + f' needs {wanted}, and {present}. Run `pip install "{wanted}"`'
    if otherwise:
        message += ", or " + otherwise
    raise ToolkitError(message + ".")


def _numbers(version: str) -> list[int]:
    """The first three numbers of a version, for comparing."""
    return [int(number) for number in re.findall(r"\d+", version)[:3]]
