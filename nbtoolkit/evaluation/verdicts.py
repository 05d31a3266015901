"""Deciding whether a model is better, and saying so in two sentences: what was found, and what to do next."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from nbtoolkit.common.messages import if_typed, joined, setting
from nbtoolkit.data.records import counted, shortened
from nbtoolkit.evaluation import baselines, tasks
from nbtoolkit.evaluation.advice import TrainingFacts, capitalised, rate_to_auto
from nbtoolkit.evaluation.intervals import Change

BETTER = "better"
NO_BETTER = "no better"
WORSE = "worse"
UNKNOWN = "unknown"

FEW_ROWS = 30  # On fewer rows, only a clear change counts.
_TOO_FEW_ROWS = 6  # Of fewer rows, all could get better by chance more than once in twenty.
# Shares of right answers.
_MOSTLY = 0.9
_NEARLY_PERFECT = 0.98
# With this share of the answers cut short, the limit of tokens is the first thing to change.
_MANY_CUT = 0.1
# A share that seems to have moved by this much, but within chance, needs more rows to tell.
_LARGE_CHANGE = 0.1
# Macro F1 this far below accuracy means that the rare labels are missed.
_RARE_LABELS_GAP = 0.2
# Below this, chrF counts letters that any text has.
_CHRF_OF_NOISE = 20
# Shares of replayed rows: one to begin with, and one that cannot be doubled.
_SOME_REPLAY = 0.125
_MUCH_REPLAY = 0.5
# The score that decides each task, and the finer one that takes over where the first shows no clear change.
_TASK_SCORES = {
    tasks.LABELS: ("exact_match",),
    tasks.JSON: ("json_match", "json_fields"),
    tasks.TOOL_CALLS: ("tool_call", "no_needless_call"),
    tasks.SHORT_ANSWERS: ("exact_match",),
    tasks.FREE_TEXT: ("chrf", "loss"),
    tasks.RAW_TEXT: ("loss",),
}


@dataclass(frozen=True)
class Evidence:
    """All that a verdict goes by. The scores are those on the rows that were not trained on, if there are any."""

    task: str
    scores: Mapping[str, float]
    changes: Mapping[str, Change]
    """From the model that it is compared with, for each score that both have."""
    compared_with: str
    """Such as "the base model"."""
    rows: int
    is_untrained: bool = False
    """True if there is nothing to compare with: the model has no adapter, and no other model was named."""
    trained_rows: int = 0
    """How many further rows were trained on."""
    are_all_trained: bool = False
    knows_trained_rows: bool = True
    over_baselines: Mapping[str, Mapping[str, Change]] = field(default_factory=dict)
    is_against_another: bool = False
    """Whether the user named the other model. The question is then which is better, whatever the baselines do."""
    different_answers: int = 0
    """How many different answers the rows expect."""
    answers_are_phrases: bool = False
    """Whether short answers have several words, so that one can be good without being the expected one."""
    parent_is_gone: bool = False
    cut_short: int = 0
    """How many answers went wrong for lack of `max_new_tokens`."""
    has_forgotten: bool = False
    takes_replay: bool = False
    """Whether the method of training can replay general prompts."""
    replay: float | None = None
    """The share that the run replayed. None unless it asked for replay."""
    has_parent: bool = False
    confusions: Sequence[tuple[str, str, int]] = ()
    """Those of one label with another, the commonest first."""
    weakest_field: str | None = None
    training: TrainingFacts | None = None
    against_the_judge: str = ""
    """Why the judge's score is not to be trusted. It is among the scores only where it decides."""


def task_score(task: str, scores: Mapping[str, object]) -> str | None:
    """The name of the score that says most about the task itself."""
    return next((name for name in (tasks.JUDGED, *_TASK_SCORES.get(task, ())) if name in scores), None)


class Verdict:
    """Whether a model is better, judged from the Evidence.

    `outcome` is the result in a word, `deciding_score` the score that gave it, and `text` the two sentences.
    """

    def __init__(self, evidence: Evidence) -> None:
        self._evidence = evidence
        self._has_diverged = not math.isfinite(evidence.scores.get("loss", 0))
        self._has_many_cut = evidence.cut_short >= _MANY_CUT * evidence.rows
        # The score that DPO or GRPO has optimised, if there is one.
        self._aim = next(iter(self._comparable(tasks.AIMS)), None)
        self.deciding_score = self._deciding_score()
        self._unbeaten = self._unbeaten_baselines()
        self._rival = self._untrained_rival()
        self._doubt = self._reason_for_doubt()
        self.outcome = self._outcome()
        self.text = f"{self._finding()}. " + capitalised(self._next_step()) + self._against_forgetting() + "."
        if evidence.against_the_judge:
            self.text += f" {capitalised(evidence.against_the_judge)}, so none of this rests on it: try a larger judge."

    # The outcome

    def _direction(self, name: str) -> int:
        """1 if a score is clearly better, -1 if it is clearly worse, and otherwise 0."""
        change = self._evidence.changes.get(name)
        return change.direction if change else 0

    def _comparable(self, names: Sequence[str]) -> list[str]:
        """Those of these scores that both models have, or that this one has if they share none."""
        return [name for name in names if name in (self._evidence.changes or self._evidence.scores)]

    def _task_scores(self) -> tuple[str, ...]:
        """The names of the scores that may decide this kind of task, the most telling first."""
        evidence = self._evidence
        if tasks.JUDGED in evidence.scores:  # Alone, because chrF and the loss also reward a wrong answer's style.
            return (tasks.JUDGED,)
        if evidence.task == tasks.SHORT_ANSWERS and evidence.answers_are_phrases:
            return "exact_match", "chrf"
        return _TASK_SCORES.get(evidence.task, ())

    def _deciding_score(self) -> str:
        """The first score that has clearly changed, in the order of what matters most."""
        of_task = self._comparable(self._task_scores())
        if self._has_diverged:
            order = ["loss"]
        elif tasks.JUDGED in of_task:
            order = of_task
        elif self._aim:
            # DPO and GRPO may raise the loss on the data's answers, but the task's score must not fall.
            of_task = [name for name in of_task if name != "loss"]
            fallen = [name for name in of_task if self._direction(name) < 0]
            order = [*fallen, self._aim, *of_task]
        elif self._chrf_is_noise():
            order = [name for name in of_task if name != "chrf"] or of_task
        else:
            order = of_task or list(self._evidence.scores)[:1]
        return next((name for name in order if self._direction(name)), order[0])

    def _chrf_is_noise(self) -> bool:
        change = self._evidence.changes.get("chrf")
        return change is not None and max(change.before, change.after) < _CHRF_OF_NOISE

    def _unbeaten_baselines(self) -> dict[str, Change]:
        """The baselines that the model does not clearly beat, the strongest first."""
        unbeaten = {}
        for baseline, changes in self._evidence.over_baselines.items():
            leads = [changes[name] for name in self._task_scores() if name in changes]
            direction = next((lead.direction for lead in leads if lead.direction), 0)
            if leads and direction <= 0 and not self._finds_rare_labels(changes):
                unbeaten[baseline] = leads[0]
        return dict(sorted(unbeaten.items(), key=lambda item: -item[1].before))

    def _finds_rare_labels(self, over_baseline: Mapping[str, Change]) -> bool:
        """On uneven labels, finding the rare ones shows in macro F1 long before it shows in accuracy.

        Guessing among k labels gets a macro F1 of up to 1/k, which is more than one fixed answer gets. So the model
        must be clearly above that too.
        """
        if "macro_f1" not in over_baseline:
            return False
        accuracy = over_baseline["exact_match"]
        f1 = over_baseline["macro_f1"]
        beats_guessing = f1.before + f1.low > 1 / self._evidence.different_answers
        return accuracy.after >= accuracy.before and f1.direction > 0 and beats_guessing

    def _untrained_rival(self) -> str | None:
        """An unbeaten baseline that needs no training at all, so that training has gained nothing."""
        if self._evidence.is_against_another or self.deciding_score in tasks.AIMS:
            return None
        return next((name for name in self._unbeaten if name != baselines.TFIDF), None)

    def _reason_for_doubt(self) -> str | None:
        """Why these rows cannot tell, with what to do about it. None if they can."""
        evidence = self._evidence
        name = self.deciding_score
        if evidence.is_untrained:
            return "train it, and evaluate it again"
        if self._has_diverged:
            return None
        if evidence.are_all_trained:
            return "they were all trained on, which flatters the scores, so evaluate on rows that were held out"
        if name not in tasks.TITLES:
            return "only you know whether higher is better there, so read the answers, or give rows that have answers"
        if name not in evidence.changes:
            return "the two models split text into different tokens, so compare them on rows that have answers"
        change = evidence.changes[name]
        is_better = change.direction > 0 and not self._rival
        if self._has_many_cut and not is_better and name != "loss":
            return self._raise_the_limit()
        is_clear = is_better or change.direction < 0
        if evidence.rows < _TOO_FEW_ROWS or (evidence.rows < FEW_ROWS and not is_clear):
            return "that is too few rows, so evaluate on 100 or more"
        if change.rows < _TOO_FEW_ROWS and not change.direction:
            return f"that score counts only {counted(change.rows, 'row')} of them, so evaluate on more like those"
        if evidence.parent_is_gone and is_better:
            return "the run that it went on from is gone, so put that back to see what this stage changed"
        if _is_large_but_unproven(change) and (change.after < change.before or not self._rival):
            return "chance could have made that change, so evaluate on more rows"
        if self._rival and change.direction >= 0:
            return self._doubt_about_the_rival(self._rival)
        return None

    def _doubt_about_the_rival(self, rival: str) -> str | None:
        """Why these rows cannot show that the model beats a baseline, even if it does."""
        lead = self._unbeaten[rival]
        has_risen = self._direction(self.deciding_score) > 0
        if self._evidence.different_answers == 1 and (has_risen or lead.after == 1):
            return "these rows all have the same answer, so evaluate on rows that differ"
        if rival == baselines.MAJORITY and lead.after == 1:
            return "nearly all of these rows have the same answer, so evaluate on more rows that differ"
        if has_risen and lead.after > lead.before and _is_large_but_unproven(lead):
            return f"its lead over {baselines.NAMES[rival]} could be chance, so evaluate on more rows"
        return None

    def _outcome(self) -> str:
        direction = self._direction(self.deciding_score)
        if self._doubt:
            return UNKNOWN
        if direction < 0 or self._has_diverged:
            return WORSE
        return BETTER if direction > 0 and not self._rival else NO_BETTER

    # The first sentence

    def _finding(self) -> str:
        """What was found, on which rows, and by which score."""
        evidence = self._evidence
        name = self.deciding_score
        rows = counted(evidence.rows, "row")
        if evidence.trained_rows and not evidence.are_all_trained:
            rows = f"the {rows} of {evidence.rows + evidence.trained_rows:,} that it was not trained on,"
        if evidence.is_untrained:
            return f"The model is not trained yet; on {rows} {self._movement(name)}{self._baseline_clause()}"
        if self.outcome == UNKNOWN:
            claim = f"On {rows} it is unknown whether the model is better than {evidence.compared_with}"
        elif self._rival and self._direction(name) > 0:
            return f"On {rows} the model is {self._no_better_than(self._rival)}"
        else:
            claim = f"On {rows} the model is {self.outcome} than {evidence.compared_with}"
        finding = f"{claim}: {self._movement(name)}"
        if self._aim and name != self._aim and self.outcome == WORSE and self._direction(self._aim) > 0:
            finding += f", although {self._movement(self._aim)}"
        if self.outcome == BETTER:
            clause = self._baseline_clause()
            finding += clause
            if evidence.has_forgotten:
                finding += f", {'and' if clause else 'but'} it has forgotten how to answer general questions"
        return finding

    def _no_better_than(self, baseline: str) -> str:
        """The finding for a model that has improved, but not beyond a baseline that needs no training."""
        lead = self._unbeaten[baseline]
        subject = tasks.score_in_sentence(lead.name, self._evidence.task)
        model_score = tasks.format_score(lead.name, lead.after)
        baseline_score = tasks.format_score(lead.name, lead.before)
        sample = f" on {lead.rows:,} of them" if lead.rows < self._evidence.rows else ""
        return (
            f"no better than {baselines.NAMES[baseline]}:{sample} {subject} is {model_score}, against {baseline_score}"
        )

    def _movement(self, name: str) -> str:
        """A clause such as "accuracy went from 10.0% to 90.0%"."""
        subject = tasks.score_in_sentence(name, self._evidence.task)
        if not math.isfinite(self._evidence.scores[name]):
            return f"{subject} is not a finite number"
        change = self._evidence.changes.get(name)
        if change is None:
            return f"{subject} is {tasks.format_score(name, self._evidence.scores[name])}"
        before = tasks.format_score(name, change.before)
        after = tasks.format_score(name, change.after)
        return f"{subject} stayed at {after}" if before == after else f"{subject} went from {before} to {after}"

    def _baseline_clause(self) -> str:
        """A clause about the strongest baseline that the model does not beat. Empty if it beats them all."""
        if not self._unbeaten:
            return ""
        name, lead = next(iter(self._unbeaten.items()))
        if lead.direction < 0:
            how = "better"
        elif lead.before < lead.after:
            how = "about as well"
        else:
            how = "as well"
        score = (
            "" if lead.name == self.deciding_score else f" in {tasks.score_in_sentence(lead.name, self._evidence.task)}"
        )
        return f", but {baselines.NAMES[name]} does {how}{score}, at {tasks.format_score(lead.name, lead.before)}"

    # The second sentence

    def _next_step(self) -> str:
        """What the user should do next."""
        evidence = self._evidence
        training = evidence.training
        retrieval = self._retrieval()
        if self._doubt:
            return self._doubt + (f"; {retrieval}" if retrieval else "")
        if retrieval:
            return retrieval
        if self._has_diverged:
            return "training has diverged, so train it again at a lower learning rate"
        if self._has_many_cut:
            return self._raise_the_limit()
        if self.outcome == BETTER:
            return self._step_when_better()
        if training and training.rate_is_too_high and not self._is_mostly_right():
            return joined(", so ", training.lower_the_rate())
        if evidence.is_against_another:
            return self._choice_between_the_two()
        if training is None:
            return "read the answers of both models to see where they differ"
        return self._step_when_worse(training) if self.outcome == WORSE else self._step_when_no_better(training)

    def _retrieval(self) -> str:
        """The advice where the base model does better with the passage than training did, or as well. Else empty."""
        evidence = self._evidence
        if baselines.PASSAGE not in self._unbeaten or evidence.is_untrained or self._has_diverged or self._has_many_cut:
            return ""
        advice = "so look each question's passage up and put it in the prompt"
        leads = evidence.over_baselines[baselines.PASSAGE]
        clear_losses = [leads[name] for name in self._task_scores() if name in leads and leads[name].direction]
        if clear_losses:
            score = tasks.format_score(clear_losses[0].name, clear_losses[0].before)
            return f"retrieval serves better than training: {baselines.NAMES[baselines.PASSAGE]} gets {score}, {advice}"
        is_a_draw = self._rival == baselines.PASSAGE and not self._doubt and self._direction(self.deciding_score) > 0
        return f"retrieval serves as well as training, {advice}" if is_a_draw else ""

    def _raise_the_limit(self) -> str:
        count = self._evidence.cut_short
        remedy = if_typed(
            setting("max_new_tokens", verb="raise"), otherwise="evaluate it in code with a larger max_new_tokens"
        )
        return f"{counted(count, 'answer')} {'was' if count == 1 else 'were'} cut short, so " + remedy

    def _against_forgetting(self) -> str:
        """A last clause for a model that forgot. Empty if replay cannot help, or if training has simply wrecked it."""
        evidence = self._evidence
        has_wild_rate = evidence.training is not None and evidence.training.rate_is_too_high
        is_wrecked = self._has_diverged or (has_wild_rate and self.outcome in (NO_BETTER, WORSE))
        if not (evidence.has_forgotten and evidence.takes_replay) or is_wrecked:
            return ""
        if evidence.replay is None:
            change = setting('replay="auto"', verb="set")
        elif evidence.replay < _MUCH_REPLAY:
            change = setting(f"replay={2 * evidence.replay or _SOME_REPLAY:g}", verb="set")
        else:
            change = setting("learning_rate", verb="lower")
        # Replay keeps the answers of the model that a stage starts from, which may have forgotten already.
        where = " in each stage" if evidence.has_parent else ""
        return "; to keep its general knowledge, " + change + where + " and train again"

    def _is_mostly_right(self, least: float = _MOSTLY) -> bool:
        """Whether the share `least` of the answers is right, and not just by giving the commonest one."""
        name = task_score(self._evidence.task, self._evidence.scores)
        if name is None or name not in tasks.SHARES:
            return False
        return self._evidence.scores[name] >= least and baselines.MAJORITY not in self._unbeaten

    def _choice_between_the_two(self) -> str:
        if self.outcome == WORSE:
            return "use the other model for rows like these"
        if baselines.MAJORITY in self._unbeaten:
            return f"it does not beat {baselines.NAMES[baselines.MAJORITY]} either, so use neither model yet"
        return "either model will do for rows like these"

    def _step_when_worse(self, training: TrainingFacts) -> str:
        if self._aim:
            return "this stage has harmed the task, so " + training.train_less()
        return "check that these rows are like the training rows, and if they are, " + training.train_less()

    def _step_when_no_better(self, training: TrainingFacts) -> str:
        evidence = self._evidence
        if self.deciding_score == self._aim:
            return "this stage has changed little, so " + training.train_more()
        if self._is_mostly_right():
            has_risen = self._direction(self.deciding_score) > 0
            already = baselines.NAMES[self._rival] if self._rival and has_risen else evidence.compared_with
            return f"{already} already does this well, so use that, or look for harder rows"
        misses_rare_labels = (
            evidence.scores.get("macro_f1", 1) < evidence.scores.get("exact_match", 0) - _RARE_LABELS_GAP
        )
        if self._rival == baselines.MAJORITY and misses_rare_labels and training.is_finished:
            return "it misses the rarer labels, so add rows that have those"
        trend = training.trend()
        if trend:
            return joined("; ", trend)
        return "it has not learned the task yet, so " + training.train_more()

    def _step_when_better(self) -> str:
        evidence = self._evidence
        training = evidence.training
        is_nearly_perfect = self._is_mostly_right(_NEARLY_PERFECT)
        if evidence.rows < FEW_ROWS:
            return "these are few rows, so evaluate on 100 or more before you rely on it"
        if training and not training.is_finished:
            return "the run is unfinished, so let it finish and evaluate it again"
        trend = training.trend() if training and not is_nearly_perfect else None
        if trend:
            return joined("; ", trend)
        if self.deciding_score in tasks.AIMS:
            return "read some of its answers, because a model can raise this score in ways that you do not want"
        is_often_invalid = min(evidence.scores.get("valid_label", 1), evidence.scores.get("valid_json", 1)) < _MOSTLY
        if training and is_often_invalid:
            return "many answers are still not valid, so " + self._tune(training)
        if baselines.TFIDF in self._unbeaten:
            if training and not is_nearly_perfect:
                return "that classifier is far cheaper to run; to get ahead of it, " + self._tune(training)
            return "that classifier is far cheaper to run, so use it unless harder rows tell them apart"
        if evidence.scores.get("no_needless_call", 1) < _MOSTLY:
            return "it often calls a tool where none is needed, so add rows that answer without one"
        if evidence.has_forgotten and evidence.takes_replay:
            return "use it for this task alone"
        if evidence.has_forgotten:
            return "use it for this task alone, or train for fewer steps"
        if not evidence.knows_trained_rows:
            return "its training rows are not known, so make sure that these are not among them before you rely on it"
        if evidence.confusions:
            expected, answer, _ = evidence.confusions[0]
            return f"to improve it, add rows that tell {shortened(expected)!r} from {shortened(answer)!r}"
        if evidence.weakest_field:
            return f"to improve it, add rows that teach its weakest field, {shortened(evidence.weakest_field)!r}"
        return "read some of its answers, and if they are good, export it"

    @staticmethod
    def _tune(training: TrainingFacts) -> str:
        """What to change for a model that is better, but not good enough."""
        return rate_to_auto() if training.rate_is_too_high else training.train_more()


def _is_large_but_unproven(change: Change) -> bool:
    """Whether a share has moved much, on too few rows to rule out chance."""
    return change.name in tasks.SHARES and not change.direction and abs(change.after - change.before) >= _LARGE_CHANGE
