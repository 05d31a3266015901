"""The verdict on a plan: whether it fits, and if not, what would. Each remedy is planned before it is named."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace

from nbtoolkit.common.errors import ToolkitError
from nbtoolkit.common.messages import joined, setting
from nbtoolkit.common.units import GIB, format_bytes
from nbtoolkit.hardware import Machine
from nbtoolkit.hardware.machine import with_ram
from nbtoolkit.planning.fitting import FITTED, Candidate, Limits
from nbtoolkit.planning.ranks import Ranks, devices_for
from nbtoolkit.recipe import Recipe

_LENGTH_STEP = 16
_MOST_RAM_GIB = 4096
_MOST_FURTHER_GPU_GIB = 1024
_NODE_FACTORS = (2, 4, 8)
_LOWER_RANKS = (16, 8, 4)

Changes = Mapping[str, object]
"""New values for fields of a Recipe."""


@dataclass(frozen=True)
class Advisor:
    """Says whether one plan fits, and searches for what would."""

    recipe: Recipe
    machine: Machine
    ranks: Ranks
    chosen: Candidate
    limits: Limits
    longest_row: int
    disk_shortfall: str
    """A clause on the room that the download lacks. Empty if it has enough."""
    fit: Callable[[Recipe, Machine, Ranks], Candidate]
    """Plans the same model and data in other circumstances."""

    def verdict(self) -> str:
        chosen = self.chosen
        if chosen.fits and not self.disk_shortfall:
            return f"Fits: {self._need()}." + self._idle_cards()
        disk = f"{self.disk_shortfall}. Free some space, or point HF_HOME at a larger disk."
        if chosen.fits:
            return f"Does not fit, {disk}"
        need = self._need() if chosen.shortfall > 0 else self._ram_need()
        lacking = chosen.shortfall if chosen.shortfall > 0 else chosen.host_shortfall * self.ranks.per_node
        remedies = [*self._other_settings(), *self._other_launches(), *self._more_memory(), "a smaller model"]
        verdict = f"Does not fit, by {format_bytes(lacking)}: {need}. What would fit: " + joined("; or ", remedies)
        return verdict + (f". The disk is too small as well, {disk}" if self.disk_shortfall else ".")

    def _need(self) -> str:
        memory = self.chosen.memory
        amounts = f"about {format_bytes(memory.required_bytes)} of the {format_bytes(memory.available_bytes)} available"
        if self.ranks.world_size == 1:
            return f"it needs {amounts} on {', '.join(list(self.limits.devices)[: len(self.chosen.layer_counts)])}"
        place = "to it in RAM" if self.chosen.settings.on_cpu else "on its GPU"
        holding = "a share of the layers" if self.chosen.settings.sharding else "a whole copy"
        holding += " in RAM" if self.chosen.settings.offload and not self.chosen.settings.on_cpu else ""
        return f"each of the {self.ranks.world_size} processes, with {holding}, needs {amounts} {place}"

    def _ram_need(self) -> str:
        count = self.ranks.per_node
        process = self.chosen.settings.process_bytes
        need, free = (count * (size + process) for size in (self.chosen.memory.host_bytes, self.limits.host_bytes))
        who = "the process needs" if count == 1 else f"the {count} processes need"
        weights = " with the weights that stay off the device," if self.chosen.memory.host_bytes else ""
        return f"{weights} {who} {format_bytes(need)} of RAM, and {format_bytes(free)} is free".strip()

    def _idle_cards(self) -> str:
        """For a lone process that fits, a sentence on the cards that `launch` would put to work."""
        cards = len(devices_for(self.machine, self.recipe.device))
        if self.ranks != Ranks() or cards == 1:
            return ""
        for count in dict.fromkeys([min(cards, self.recipe.batch_size), cards]):
            launched = self._fitting({}, ranks=Ranks(count)) if count > 1 else None
            if launched and not launched.settings.offload:
                in_use = len(self.chosen.layer_counts)
                now = f"It uses 1 of the {cards} GPUs" if in_use == 1 else "Only one GPU works at a time"
                return f" {now}: " + self._launch_in_words(count, launched) + f" trains on {count} at once."
        return ""

    # Remedies

    def _other_settings(self) -> Iterator[str]:
        """Changes to the recipe. Several go together only where none is enough by itself."""
        *one_at_a_time, all_at_once = self._ways_to_auto()
        to_auto = list(filter(self._fitting, one_at_a_time)) or list(filter(self._fitting, [all_at_once]))
        others: list[Changes] = [{"memory_limit": None}, {"fast": True}]
        if self.chosen.settings.dtype == "fp32":
            others.append({"dtype": "bf16"})
        yield from map(_in_words, [*to_auto, *filter(self._fitting, others)])

        lower_ranks: list[Changes] = [{"lora_rank": rank} for rank in _LOWER_RANKS if rank < self.recipe.lora_rank]
        found = [self._with_longest_rows({}), next(filter(self._fitting, lower_ranks), None)]
        if lower_ranks and not any(found):
            found = [self._with_longest_rows(lower_ranks[-1])]
        yield from (_in_words(changes) for changes in found if changes)

    def _ways_to_auto(self) -> list[Changes]:
        """Leaving one explicit value to the plan, and then all of them."""
        names = [name for name in (*FITTED, "dtype", "attention", "device") if getattr(self.recipe, name) != "auto"]
        one_at_a_time: list[Changes] = [{name: "auto"} for name in names]
        return [*one_at_a_time, dict.fromkeys(names, "auto")]

    def _with_longest_rows(self, changes: Changes) -> Changes | None:
        """These changes with the longest `max_length` that fits. None if there is no such length."""

        def is_too_long(steps: int) -> bool:
            try:
                recipe = self.recipe.replace(**changes, max_length=steps * _LENGTH_STEP)
                return not self.fit(recipe, self.machine, self.ranks).fits
            except ToolkitError:  # It cuts every answer off.
                return False

        most = (self.longest_row - 1) // _LENGTH_STEP
        steps = (_least(is_too_long, 1, most) or most + 1) - 1
        shortened = {**changes, "max_length": steps * _LENGTH_STEP}
        return shortened if steps and self._fitting(shortened) else None

    def _other_launches(self) -> Iterator[str]:
        """The nearest larger and smaller number of processes that fit, and of nodes."""
        ranks = self.ranks
        if ranks.are_running:
            return
        cards = len(devices_for(self.machine, "cpu" if self.chosen.settings.on_cpu else "auto"))
        # A change to the recipe comes along if it frees the cards, or if it would not do by itself.
        ways: list[Changes] = [{"device": "auto"} if ":" in self.recipe.device else {}]
        ways += [changes for changes in self._ways_to_auto() if changes and not self._fitting(changes)]
        for counts in (range(ranks.per_node + 1, cards + 1), range(ranks.per_node - 1, 0, -1)):
            for changes in ways:
                tried = ((count, self._fitting(changes, ranks=replace(ranks, per_node=count))) for count in counts)
                if found := next(((count, fitted) for count, fitted in tried if fitted), None):
                    yield (_in_words(changes) + " and " if changes else "") + self._launch_in_words(*found)
                    break
        if ranks.are_yet_to_start:
            larger = (replace(ranks, nodes=ranks.nodes * factor) for factor in _NODE_FACTORS)
            if more := next((other for other in larger if self._fitting({}, ranks=other)), None):
                yield setting(f"nodes={more.nodes}")

    def _launch_in_words(self, processes: int, fitted: Candidate) -> str:
        words = setting(f"processes={processes}")
        if not self.ranks.are_yet_to_start:
            words = "`launch` with " + words
        return words + self._how(fitted)

    def _how(self, fitted: Candidate) -> str:
        """What a remedy's plan does with the layers, in brackets. Empty if there is nothing to tell."""
        settings = fitted.settings
        ways = {
            "split over the GPUs": len(fitted.layer_counts) > 1,
            "sharded": settings.sharding,
            "offloaded": settings.offload,
            f"in {settings.quantization}": settings.quantization not in ("none", self.chosen.settings.quantization),
        }
        applying = [words for words, applies in ways.items() if applies]
        return f" (the layers are {' and '.join(applying)})" if applying else ""

    def _more_memory(self) -> Iterator[str]:
        """The least RAM that is enough, and the least memory to add to the GPUs."""
        machine = self.machine
        has = machine.cpu.total_bytes

        def with_more_ram(size: int) -> Candidate | None:
            return self._fitting({}, with_ram(machine, size * GIB))

        ram = _least(with_more_ram, has // GIB + 1, _MOST_RAM_GIB)
        if ram and (fitted := with_more_ram(ram)):
            owner = " for the pod" if machine.platform == "openshift-ai" else ""
            yield f"{ram} GiB of RAM{owner} in place of {format_bytes(has)}{self._how(fitted)}"

        def with_larger_gpus(size: int) -> Machine:
            larger = [
                replace(gpu, total_bytes=gpu.total_bytes + size * GIB, free_bytes=gpu.free_bytes + size * GIB)
                for gpu in machine.devices
            ]
            return replace(machine, devices=tuple(larger))

        if further := _least(lambda size: self._fitting({}, with_larger_gpus(size)), 1, _MOST_FURTHER_GPU_GIB):
            yield f"{further} GiB more on {'each' if len(machine.devices) > 1 else 'the'} GPU"

    def _fitting(
        self, changes: Changes, machine: Machine | None = None, ranks: Ranks | None = None
    ) -> Candidate | None:
        """The plan's choice after these changes, or None if that does not fit or is refused."""
        try:
            candidate = self.fit(self.recipe.replace(**changes), machine or self.machine, ranks or self.ranks)
        except ToolkitError:
            return None
        return candidate if candidate.fits else None


def _least(holds: Callable[[int], object], low: int, high: int) -> int | None:
    """The least number from `low` to `high` for which something holds that also holds for all larger ones."""
    if low > high or not holds(high):
        return None
    while low < high:
        middle = (low + high) // 2
        low, high = (low, middle) if holds(middle) else (middle + 1, high)
    return high


def _in_words(changes: Changes) -> str:
    return joined(", ", [setting(f"{name}={value!r}") for name, value in changes.items()])
