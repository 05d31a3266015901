import pytest

from nbtoolkit.evaluation.advice import TrainingFacts


@pytest.mark.parametrize(
    ("losses", "rate", "words"),
    [
        ([3.0, 2.4, 2.25, 2.21, 2.2], 1e-3, None),
        ([0.5, 0.1, 0.004, 0.009, 0.008], 1e-3, None),
        ([0.5, 0.1, 0.0, 0.01, 0.022], 1e-3, None),
        ([2.3, 2.2, 2.3, 2.5, 2.6], 1e-3, "by heart. Lower epochs to about 40%"),
        ([0.3, 0.2, 0.3, 0.5, 0.6], 1e-3, "no lower. Halve the learning rate"),
        ([3.0, 2.5, 2.0, 1.6, 1.3], 1e-3, "Double epochs or the learning rate."),
        ([3.0, 2.5, 2.0, 1.6, 1.3], 3e-3, "Double epochs."),
        ([30.0, 25.0, 20.0, 16.0, 13.0], 2, "learning rate of 2 is far too high"),
        ([9.0] * 5, 2, "learning rate of 2 is far too high"),
        ([3.0], 1e-3, None),
    ],
)
def test_the_end_of_a_curve(losses, rate, words):
    curve = {10 * step: loss for step, loss in enumerate(losses, 1)}
    found = TrainingFacts("sft", rate, 1e-3, False, False, [4.0, 3.0, 2.0, 1.5, 1.0], curve).trend()
    assert words in found.sentences if words else found is None
