"""`Ranks`: the processes of a launch, for which a plan is made."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Ranks:
    """How many processes train together. Each has a card of its own, and those of one node share its RAM and CPU."""

    per_node: int = 1
    nodes: int = 1
    are_running: bool = False
    """Whether the planning process is one of them. Then the recipe names its device, and they hold RAM already."""

    @property
    def world_size(self) -> int:
        return self.per_node * self.nodes


ALONE = Ranks()
