"""The verdict on given answers, where no tiny model can be trained to give them."""

import json

import numpy as np
import pytest

from nbtoolkit.data import RowKinds
from nbtoolkit.evaluation.advice import TrainingFacts
from nbtoolkit.evaluation.intervals import RowScores, changes
from nbtoolkit.evaluation.stored_messages import from_stored, to_stored
from nbtoolkit.evaluation.tasks import Reply, ScoredCall, Task
from nbtoolkit.evaluation.verdicts import Evidence, Verdict
from nbtoolkit.widgets.wording import for_widgets
from tests.tiny import chat

TRAINING = TrainingFacts("sft", 1e-3, 1e-3, False, False, [1.0], {})
CALL = Reply("now()", (ScoredCall("now", ()),))


def replies(answers):
    return [answer if isinstance(answer, Reply) else Reply(answer) for answer in answers]


def judged(task, before, after, **facts):
    """The verdict on two models' scores."""
    values = {name: scores.measure().value for name, scores in after.items()}
    rows = max(len(scores.rows) for scores in after.values())
    return Verdict(Evidence(task, values, changes(before, after), "the base model", rows, training=TRAINING, **facts))


def verdict(expected, before, after, prompted=None, **facts):
    """The verdict on two models' answers, with the majority baseline."""
    expected = replies(expected)
    labels = RowKinds.of(chat("Q", reply.text) for reply in expected).labels
    task = Task(dict(enumerate(expected)), labels, ())
    commonest = CALL if CALL in expected else max(expected, key=expected.count)
    rivals = {"majority": [commonest] * len(expected)} | ({"prompted": prompted} if prompted else {})
    scores = task.scores(replies(after))
    facts["over_baselines"] = {name: changes(task.scores(replies(given)), scores) for name, given in rivals.items()}
    facts |= {"different_answers": task.different_answers, "answers_are_phrases": task.answers_are_phrases}
    return judged(task.kind, task.scores(replies(before)), scores, **facts)


def figures(**values):
    """Scores that are the same for each of 50 rows."""
    return {name: RowScores(np.arange(50), np.full(50, value), is_share=False) for name, value in values.items()}


def right_on(count, expected):
    return expected[:count] + ["?"] * (len(expected) - count)


def test_guessing_is_no_better_than_the_commonest_answer():
    found = verdict(["yes", "no"] * 100, ["?"] * 200, ["yes", "no", "no", "yes"] * 49 + ["yes", "no"] * 2)
    assert found.outcome == "no better" and "accuracy is 51.0%, against 50.0%" in found.text


def test_finding_the_rare_label_beats_the_commonest_answer():
    expected = ["fine"] * 56 + ["fraud"] * 4
    assert verdict(expected, ["?"] * 60, expected).outcome == "better"


def test_a_perfect_model_is_not_told_that_it_has_not_learned():
    expected = ["fine"] * 59 + ["fraud"]
    for before in (["?"] * 60, expected):
        found = verdict(expected, before, expected)
        assert found.outcome == "unknown" and "the same answer" in found.text


def test_a_large_lead_or_fall_within_chance_is_unknown():
    expected = list("abcde") * 6
    lead = verdict(expected, ["?"] * 30, right_on(24, expected), prompted=["?"] * 10 + expected[10:])
    assert lead.outcome == "unknown" and "lead over the base model with instructions" in lead.text
    assert verdict(expected, ["?"] * 6 + expected[6:], right_on(20, expected)).outcome == "unknown"


def test_needless_calls_count():
    expected = [CALL, "Hello."] * 30
    assert verdict(expected, ["?"] * 60, expected).outcome == "better"
    assert verdict(expected, [CALL] * 60, expected).outcome == "better"
    found = verdict(expected, expected, [CALL] * 60)
    assert found.outcome == "worse" and "needless call went from 100.0% to 0.0%" in found.text


def test_phrases_may_be_good_without_being_exact_and_numbers_may_not():
    words = [f"{first}{second}" * 4 for first in "abcdefgh" for second in "stuvw"]
    titles = [f"{word} and {word[::-1]} today" for word in words]
    assert verdict(titles, ["?"] * 40, [title.replace("today", "now") for title in titles]).outcome == "better"
    assert verdict(titles, ["?"] * 40, ["some and other today"] * 40).outcome == "no better"
    numbers = [str(1013 * n) for n in range(10, 50)]
    assert verdict(numbers, ["?"] * 40, [f"{number}1" for number in numbers]).outcome == "no better"


def test_a_lower_loss_does_not_excuse_answers_that_have_collapsed():
    assert judged("free text", figures(chrf=60, loss=2), figures(chrf=8, loss=1)).outcome == "worse"
    assert judged("free text", figures(chrf=12, loss=2), figures(chrf=8, loss=1)).outcome == "better"


def test_a_reward_must_change_enough_to_show():
    assert judged("prompts", figures(reward=0), figures(reward=1e-6)).outcome == "no better"


def test_a_users_metric_does_not_decide_even_alone():
    found = judged("prompts", figures(errors=1), figures(errors=5))
    assert found.outcome == "unknown" and "your metric went from 1.000 to 5.000" in found.text


def test_a_score_that_the_other_model_lacks_does_not_decide():
    found = judged("short answers", figures(exact_match=1), figures(preference_accuracy=1, exact_match=1))
    assert (found.outcome, found.deciding_score) == ("no better", "exact_match")
    assert "split text into different tokens" in judged("raw text", {}, figures(loss=2)).text


@pytest.mark.parametrize(("right", "advice"), [(0, "use neither model"), (60, "Either model will do")])
def test_two_equal_models_will_do_only_if_they_are_any_good(right, advice):
    expected = list("abc") * 20
    answers = right_on(right, expected)
    assert advice in verdict(expected, answers, answers, is_against_another=True).text


@pytest.mark.parametrize("right", [60, 40, 0])
def test_a_model_that_forgot_is_told_of_replay_where_that_can_help(right):
    expected = list("abc") * 20

    def text(**facts):
        return verdict(expected, ["?"] * 60, right_on(right, expected), **facts).text

    forgot = {"has_forgotten": True, "takes_replay": True}
    assert 'set replay="auto"' in text(**forgot) and 'under "More settings"' in for_widgets(text(**forgot))
    assert "set replay=0.25 " in text(**forgot, replay=0.125) and "set replay=0.125 " in text(**forgot, replay=0)
    assert "replay" not in text(has_forgotten=True) + text(takes_replay=True)


def test_a_verdict_names_the_widgets_controls_also_after_it_was_stored():
    text = verdict(list("abc") * 20, ["?"] * 60, ["?"] * 60).text
    reopened = from_stored(json.loads(json.dumps(to_stored(text))))
    assert reopened.endswith("train for more epochs.") and for_widgets(reopened).endswith('raise "Epochs".')
