import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from nbtoolkit.data import Row
from nbtoolkit.step import batches
from tests.step.reference import random_rows


@st.composite
def steps(draw):
    shared = draw(st.lists(st.integers(0, 3), min_size=1, max_size=12))
    rows = []
    for own in draw(st.lists(st.lists(st.integers(0, 3), min_size=1, max_size=20), min_size=1, max_size=9)):
        trained = np.zeros(len(shared) + len(own), bool)
        trained[list(draw(st.sets(st.integers(1, len(trained) - 1), min_size=1, max_size=4)))] = True
        rows.append(Row(np.array(shared + own), trained))
    return rows


def predictions(rows):
    """Each target with all the tokens that it is predicted from."""
    return sorted((tuple(row.input_ids[:at]), row.input_ids[at]) for row in rows for at in np.flatnonzero(row.trained))


@given(steps(), st.integers(1, 80), st.booleans(), st.sampled_from([1, 16]))
def test_packing_keeps_every_prediction_and_the_budget(rows, budget, share, align):
    found = []
    for batch in batches.packed(rows, budget, share_prefix=share, align=align):
        tokens, positions = batch.input_ids[0], batch.position_ids[0]
        assert len(batch.rows) == 1 or len(tokens) < budget + align
        assert len(tokens) % align == 0 and len(tokens) == batch.prefix + sum(batch.lengths)
        for at, target in zip(batch.predictors, batch.targets, strict=True):
            own = positions[at] + 1 - batch.prefix
            found.append(((*tokens[: batch.prefix], *tokens[at + 1 - own : at + 1]), target))
    assert sorted(found) == predictions(rows)


@given(steps(), st.integers(1, 80))
def test_padding_keeps_every_prediction_and_the_budget(rows, budget):
    found = []
    for batch in batches.padded(rows, budget):
        assert len(batch.rows) == 1 or batch.input_ids.size <= budget
        for at, target in zip(batch.predictors, batch.targets, strict=True):
            line, column = divmod(at, batch.input_ids.shape[1])
            found.append((tuple(batch.input_ids[line, : column + 1]), target))
    assert sorted(found) == predictions(rows)


def test_a_shared_prefix_is_there_once():
    rows = random_rows((40, 30, 30), prefix=20)
    (shared,), (separate,) = (batches.packed(rows, 512, share_prefix=share) for share in (True, False))
    assert separate.input_ids.size - shared.input_ids.size == 2 * 20
