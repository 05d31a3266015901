import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from nbtoolkit.data import Row
from nbtoolkit.step import batches, tiled
from nbtoolkit.step.groups import GroupedAttention, side_by_side
from nbtoolkit.step.options import StepOptions
from nbtoolkit.step.routing import Scoring


def packed(lengths, prefix, align):
    rows = [np.array([0] * prefix + [number + 1] * (length + 1)) for number, length in enumerate(lengths)]
    rows = [Row(ids, np.arange(len(ids)) == len(ids) - 1) for ids in rows]
    (batch,) = batches.packed(rows, 10_000, share_prefix=True, align=align)
    return batch


def masked_attention(batch, query, key, value, scoring):
    """One product over all the tokens, and a mask that says who sees whom."""
    row = torch.tensor(np.repeat(np.arange(len(batch.lengths) + 1), [batch.prefix, *batch.lengths]))
    position = torch.cat([torch.arange(batch.prefix), *(batch.prefix + torch.arange(n) for n in batch.lengths)])
    age = position[:, None] - position
    visible = ((row[:, None] == row) | (row == 0)) & (age >= 0) & (age < (scoring.window or torch.inf))
    key, value = (tensor.repeat_interleave(query.shape[1] // key.shape[1], 1) for tensor in (key, value))
    scores = torch.einsum("qhd,khd->hqk", query, key) * scoring.scale
    scores = scoring.softcap * torch.tanh(scores / scoring.softcap) if scoring.softcap else scores
    return torch.einsum("hqk,khd->qhd", scores.masked_fill(~visible, -torch.inf).softmax(-1), value)


lengths = st.lists(st.integers(1, 40), min_size=1, max_size=6)


@given(
    st.builds(packed, lengths, st.integers(0, 30), st.sampled_from([1, 16])),
    st.builds(Scoring, st.just(0.4), st.none() | st.integers(1, 50), st.sampled_from([None, 2.0])),
    st.builds(StepOptions, attention=st.sampled_from(["matmul", "matmul", "sdpa"]), align=st.sampled_from([1, 16])),
    st.sampled_from([(1, 1), (4, 1), (6, 2), (3, 3)]),
    st.sampled_from([1, 7, 16, 96]),
)
def test_each_token_sees_the_prefix_and_its_own_row(batch, scoring, options, heads, tile):
    random, tokens = torch.Generator().manual_seed(0), batch.input_ids.size
    inputs = [torch.randn(tokens, count, 4, generator=random, requires_grad=True) for count in (*heads, heads[1])]
    grad = torch.randn(inputs[0].shape, generator=random)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tiled, "CPU_TILE", tile)
        patch.setattr(tiled, "KEPT_KEYS", 20)
        outputs = GroupedAttention(batch, options)(0, *inputs, scoring), masked_attention(batch, *inputs, scoring)
    found, expected = ([output, *torch.autograd.grad(output, inputs, grad)] for output in outputs)
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)


@given(st.builds(packed, lengths, st.integers(0, 30), st.just(16)))
def test_rows_are_aligned_with_their_prefix(batch):
    groups = side_by_side(batch, 16)[bool(batch.prefix) :]
    assert {(batch.prefix + group.shape[1]) % 16 for group in groups} == {0}
