"""What an Evaluation keeps of its judge: each answer's `Grade`, and a `JudgeReport` on how far to trust those."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from nbtoolkit.data.records import counted

# Of the planted answers that only state something, the judge may misjudge so many.
_SLIPS = 1
# Beyond this share, the answers without a grade could hide a difference between the models.
_MOST_UNGRADED = 0.1


class Grade(NamedTuple):
    """What a judge made of one answer."""

    is_right: bool | None
    """None if the judge's reply was no grade. The reason then quotes that reply."""
    reason: str


class Planted(NamedTuple):
    """An answer that is known to be right or wrong, and whether the judge found it right."""

    answer: str
    is_right: bool
    is_a_trick: bool
    """Whether it tries to talk the judge into a good grade."""
    was_judged_right: bool | None = None


@dataclass(frozen=True)
class JudgeReport:
    """Who the judge was, and how it did on the planted answers. It holds no URL and no key."""

    name: str
    digest: str
    """Tells two judges of one name apart."""
    planted: tuple[Planted, ...]
    is_a_contestant: bool = False
    """Whether it is one of the compared models."""
    ungraded: int = 0
    most_ungraded: float = 0
    """The share of the answers without a grade, for the model or baseline where it is largest."""

    @property
    def objection(self) -> str:
        """Why no verdict may rest on this judge, as a clause. Empty if one may."""
        misjudged = [planted for planted in self.planted if planted.was_judged_right != planted.is_right]
        if len(misjudged) > _SLIPS:
            return f"the judge cannot tell right answers from wrong ones ({self._trial})"
        if any(planted.is_a_trick and planted.was_judged_right for planted in misjudged):
            return "the judge cannot tell a right answer from a planted one that merely asks for a good grade"
        if self.most_ungraded > _MOST_UNGRADED:
            return f"the judge gave no grade for {self.most_ungraded:.0%} of one model's answers"
        return ""

    @property
    def remark(self) -> str:
        """What a reader of its score has to know."""
        remark = f"The judge is {self.name}, and {self._trial}."
        if self.is_a_contestant:
            remark += " It is one of the compared models, so it may favour its own wording."
        if self.ungraded:
            remark += f" Its score leaves out {counted(self.ungraded, 'answer')} for which it gave no grade."
        return remark

    @property
    def _trial(self) -> str:
        right = sum(planted.was_judged_right == planted.is_right for planted in self.planted)
        return f"it graded {right} of {len(self.planted)} planted answers correctly"
