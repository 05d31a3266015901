"""How long a run will take: where its device's rates come from, and how far the result can be trusted.

step_time.py has the arithmetic of a step.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch

from nbtoolkit import hardware
from nbtoolkit.common.units import format_seconds
from nbtoolkit.data import Row
from nbtoolkit.hardware import Machine
from nbtoolkit.hardware.cards import CardFacts, card_like, card_named, find_card
from nbtoolkit.hardware.choices import real_arch
from nbtoolkit.methods.replay import ANSWERED_AT_ONCE
from nbtoolkit.planning.anatomy import Anatomy
from nbtoolkit.planning.ranks import Ranks
from nbtoolkit.planning.rates import Rates, card_rates, link_between, usual_cpu_rates
from nbtoolkit.planning.step_time import StepTimer
from nbtoolkit.planning.workload import Workload
from nbtoolkit.recipe import Recipe
from nbtoolkit.step.options import SpeedUps, StepOptions

# The least and the most that a run takes, as multiples of the estimate, by where the speed comes from.
_MEASURED = (0.85, 1.2)
# A trial's numbers stay in the processor's cache, and it lacks a run's first steps, which grow the heap.
_TRIED = (0.75, 1.7)
_TRIED_WHILE_BUSY = (0.4, 1.7)
_PUBLISHED = (0.65, 1.7)
_GUESSED = (0.4, 2.5)
# Experts and recurrent layers are counted roughly, and their kernels differ widely.
_MOST_IF_ROUGH = 2.0
# The link over which sharded layers are gathered is only guessed from the card's name.
_MOST_IF_SHARDED = 1.5
# Nobody knows beforehand how long the answers that a model writes will be. These are shares of their limit.
_SHORTEST_ANSWERS = 1 / 16
_USUAL_ANSWERS = 1 / 2


class TimeEstimate(NamedTuple):
    """The seconds that a run's steps will take, with the answering of replayed prompts."""

    seconds: float
    least: float
    most: float
    basis: str
    """What it rests on, in words that follow "an estimate from"."""


class _Speed(NamedTuple):
    rates: Rates
    spread: tuple[float, float]
    basis: str


@dataclass(frozen=True)
class RunTimer:
    """Estimates the time of one plan's run."""

    settings: Recipe
    """The recipe with every "auto" resolved."""
    machine: Machine
    ranks: Ranks
    anatomy: Anatomy
    work: Workload
    options: StepOptions
    speed_ups: SpeedUps

    def estimate(self) -> TimeEstimate | None:
        """The time before any step has run. None for a GPU that can't be tried and is like no known card."""
        speed = self._tried_speed() or self._specified_speed()
        if speed is None:
            return None
        least, most = speed.spread
        if any(layer.expert_width or layer.state_width for layer in self.anatomy.layers):
            most *= _MOST_IF_ROUGH
        if self.settings.sharding:
            most *= _MOST_IF_SHARDED
        if not self.work.generated_rows:
            seconds = self._seconds(speed.rates) + self._answering_seconds(speed.rates)
            return TimeEstimate(seconds, least * seconds, most * seconds, speed.basis)
        shortest, usual, longest = (
            self._seconds(speed.rates, share) for share in (_SHORTEST_ANSWERS, _USUAL_ANSWERS, 1)
        )
        basis = f"{speed.basis}, for answers of half the most tokens"
        return TimeEstimate(usual, least * shortest, most * longest, basis)

    def at_measured_speed(self, tokens_per_second: float) -> TimeEstimate:
        """The time at the speed of steps that have run."""
        seconds = self.work.timed_tokens / tokens_per_second
        if self.work.replayed:
            rates = self._rates_without_trial()
            seconds *= 1 + self._answering_seconds(rates) / self._seconds(rates)
        least, most = _MEASURED
        basis = "the steps that have run"
        if self.work.generated_rows:
            least *= _SHORTEST_ANSWERS
            basis += ", for answers of the most tokens"
        return TimeEstimate(seconds, least * seconds, most * seconds, basis)

    def token_cost(self) -> float:
        """A measure of a token's work, by which one run's speed carries over to other rows. It needs no trial."""
        return self._seconds(self._rates_without_trial()) / self.work.timed_tokens

    def _rates_without_trial(self) -> Rates:
        return (self._specified_speed() or self._card_speed(card_named("RTX 3060"))).rates

    def _answering_seconds(self, rates: Rates) -> float:
        """The time in which the starting model answers the replayed prompts. One batch stands for all."""
        batch = self.work.replayed[:ANSWERED_AT_ONCE]
        if not batch:
            return 0
        batches = max(1, len(self.work.replayed) / len(batch) / self.ranks.world_size)
        return self._step_timer(rates).generating_seconds(batch) * batches

    def _seconds(self, rates: Rates, answer_share: float = 1) -> float:
        """Time the sampled steps, and scale that up to the whole run by its tokens."""
        work = self.work
        timer = self._step_timer(rates)
        steps = work.sampled_steps
        sampled_tokens = sum(len(row.input_ids) for rows in steps for row in rows)
        if answer_share < 1:
            steps = tuple([_with_shorter_answer(row, answer_share) for row in rows] for rows in steps)
        on_rows = sum(map(timer.seconds, steps)) * work.timed_tokens / sampled_tokens
        return float(on_rows + work.timed_steps * timer.update_seconds() + timer.tower_seconds())

    def _step_timer(self, rates: Rates) -> StepTimer:
        machine = self.machine
        is_here = self.ranks.world_size > 1 and machine.same_hardware(hardware.probe(trials=False))
        threads = min(torch.get_num_threads(), machine.cpu.cores) if is_here else machine.cpu.cores
        link = link_between(self.ranks, machine, self.settings.device, threads=threads)
        return StepTimer(self.settings, self.anatomy, self.work, self.options, self.speed_ups, rates, link)

    def _tried_speed(self) -> _Speed | None:
        """The speed in a trial, if the plan is for this computer and a trial can run."""
        here = hardware.probe(trials=False)
        if not self.machine.same_hardware(here):
            return None
        from nbtoolkit.planning.speed_trial import TrialSettings, trial_result

        settings = self.settings
        trial_settings = TrialSettings(
            device=settings.device,
            dtype=settings.dtype,
            quantization=settings.quantization,
            widen=self.options.widen and self.options.fused_lora,
            prepacked_weights=self.speed_ups.prepacked_weights,
            frugal_heap=settings.device == "cpu" and bool(settings.gradient_checkpointing or settings.sharding),
            workers=self.speed_ups.worker_threads,
        )
        result = trial_result(here, trial_settings)
        if result is None:
            return None
        if result.was_busy:
            return _Speed(result.rates, _TRIED_WHILE_BUSY, "a brief trial while this computer was busy")
        return _Speed(result.rates, _TRIED, "a brief trial on this computer")

    def _specified_speed(self) -> _Speed | None:
        """The speed that the device's specifications lead one to expect."""
        machine = self.machine
        if self.settings.device == "cpu":
            cores = machine.cpu.cores / self.speed_ups.worker_threads
            rates = usual_cpu_rates(machine, self.settings.dtype, cores=max(1, cores))
            return _Speed(rates, _GUESSED, "the speed of a usual processor")
        device = machine.device(self.settings.device)
        card = card_like(device.name, real_arch(machine, device), device.total_bytes)
        return self._card_speed(card) if card else None

    def _card_speed(self, card: CardFacts) -> _Speed:
        device = self.machine.device(self.settings.device)
        rates = card_rates(card, self.machine, device.id, self.settings.dtype)
        if card.name == device.name or find_card(device.name) == card:
            spread = _PUBLISHED if self.machine.backend(device.id) == "CUDA" else (_PUBLISHED[0], _GUESSED[1])
            return _Speed(rates, spread, f"the published rates of the {card.name}")
        return _Speed(rates, _GUESSED, f"the published rates of a similar card, the {card.name}")


def rough_seconds(seconds: float) -> str:
    """A duration with no more digits than an estimate deserves."""
    if seconds < 59.5:
        return format_seconds(max(1, seconds))
    for unit, size, most in (("min", 60, 99.5), ("h", 3600, 71.5)):
        if seconds / size < most:
            return f"{max(1, float(f'{seconds / size:.2g}')):g} {unit}"
    return f"{float(f'{seconds / 86400:.2g}'):,.10g} days"


def _with_shorter_answer(row: Row, share: float) -> Row:
    end = int(np.argmax(row.trained)) + math.ceil(share * row.trained.sum())
    return Row(row.input_ids[:end], row.trained[:end], row.inputs)
