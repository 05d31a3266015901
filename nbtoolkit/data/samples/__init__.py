"""Sample data that ships with the package: model-written support tickets, and a handbook of invented facts."""

from __future__ import annotations

from pathlib import Path

from nbtoolkit.common.errors import not_one_of


def sample_path(name: str) -> Path:
    """The path of a sample data file, whose content is model-written.

    Args:
        name: "tickets_train" or "tickets_test" for `load_data`, or "handbook" for `synthesize`.

    >>> data = nbt.load_data(nbt.sample_path("tickets_train"))
    """
    samples = {path.stem: path for path in sorted(Path(__file__).parent.glob("*.*")) if path.suffix != ".py"}
    del samples["README"]
    if str(name) not in samples:
        raise not_one_of("sample", name, samples)
    return samples[name]
