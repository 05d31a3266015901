"""How far a model prefers the chosen answers of pairs, against its reference."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence

import numpy as np

from nbtoolkit.data import Pairs
from nbtoolkit.evaluation.intervals import Measure
from nbtoolkit.evaluation.losses import token_log_probs
from nbtoolkit.events import Listener, Progress
from nbtoolkit.model import adapters
from nbtoolkit.model.handle import Model
from nbtoolkit.pretrained.peft_adapter import PeftAdapter
from nbtoolkit.step.stepper import Stepper

PAIRED = 2
"""The two sides of a pair stay in one micro-batch."""
_PAIRS_AT_ONCE = 32


def pair_log_probs(
    stepper: Stepper, pairs: Pairs, indices: Sequence[int], progress: Listener, temperature: float = 1
) -> list[tuple[np.ndarray, np.ndarray]]:
    """For each pair, those of its chosen tokens and of its rejected ones. The stepper must be installed."""
    found: list[np.ndarray] = []
    for start in range(0, len(indices), _PAIRS_AT_ONCE):
        rows = [row for index in indices[start : start + _PAIRS_AT_ONCE] for row in pairs.both(index)]
        found += token_log_probs(stepper, rows, PAIRED, temperature)
        progress(Progress("Comparing answers", len(found) // 2, len(indices)))
    return list(zip(found[::2], found[1::2], strict=True))


def measures(
    model: Model, pairs: Pairs, reference: PeftAdapter | None, beta: float, progress: Listener
) -> tuple[dict[str, Measure], dict[str, Measure]]:
    """Before and after. Without a reference it is the base model. That ties with itself, and a tie is half right."""

    def leads(*, adapter: bool) -> np.ndarray:
        with model.computing(adapter=adapter) as stepper, stepper.installed():
            found = pair_log_probs(stepper, pairs, range(len(pairs)), progress)
        return np.array([chosen.sum(dtype=float) - rejected.sum(dtype=float) for chosen, rejected in found])

    def scored(margins: np.ndarray) -> dict[str, Measure]:
        accuracy = Measure.mean((np.sign(margins.round(6)) + 1) / 2)
        return {"preference_accuracy": accuracy, "preference_margin": Measure.mean(margins, is_share=False)}

    with adapters.AdapterCopy(model.module).in_use() if reference else contextlib.nullcontext():
        if reference:
            adapters.take_weights_of(model, reference)
        before = leads(adapter=bool(reference))
    return scored(0 * before), scored(beta * (leads(adapter=True) - before))
