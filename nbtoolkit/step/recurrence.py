"""The short convolution and the scan of a hybrid model's recurrent layers, within each row of a packed micro-batch.

Rows with shared prefixes make a tree of tokens. It is cut into segments wherever it branches. A segment is scanned
once, from the state in which its parent ended, or from zeros if it begins a row. Segments that do not depend on one
another make a stage, and one call scans a whole stage: in chunks of plain torch, or by flash-linear-attention.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from nbtoolkit.step.batches import DeviceArrays, MicroBatch
from nbtoolkit.step.options import SCAN_CHUNK

_NONE = -1
# A smaller factor counts as 0. It is far below fp32's rounding, and would make denormals, on which a CPU is slow.
_LEAST_LOG_DECAY = -40.0


class ScanInputs(NamedTuple):
    """What a layer's tokens read from and write to its state, which is (heads, key size, value size) for each row.

    For each token the state decays, `strength * outer(key, value)` is added, and the output is `query @ state`.
    """

    query: Tensor
    key: Tensor
    """Both are (tokens, heads, key size)."""
    value: Tensor
    """(tokens, heads, value size)"""
    log_decay: Tensor
    strength: Tensor
    """Both are (tokens, heads)."""


class Recurrence(Protocol):
    """Carries a recurrent layer's information from token to token. Its tensors are fp32, with the tokens first."""

    def convolve(self, layer: int, x: Tensor, taps: Tensor) -> Tensor:
        """A causal convolution of each channel of `x` (tokens, channels). `taps[n]` weighs the token `n` back."""

    def scan(self, layer: int, inputs: ScanInputs, *, delta_rule: bool) -> Tensor:
        """Each token's output, in the shape of the values.

        By the `delta_rule`, a token first takes from its value what the state already holds for its key.
        """


def convolved(inputs: Sequence[Tensor], taps: Tensor) -> Tensor:
    """The sum of each tap times its (tokens, width) input. The first is that of the tokens themselves."""
    output = inputs[0] * taps[0]
    for earlier, tap in zip(inputs[1:], taps[1:], strict=True):
        output = output.addcmul_(earlier, tap)
    return output


class PackedRecurrence:
    """The `Recurrence` for one packed micro-batch.

    Args:
        uses_fla: Scan by flash-linear-attention's kernel where that applies, which is to the delta rule.
        ends: The tokens after which `scan_with_states` gives the state.
    """

    def __init__(self, batch: MicroBatch, *, uses_fla: bool = False, ends: Sequence[int] | np.ndarray = ()) -> None:
        self._uses_fla = uses_fla
        self._ends = list(map(int, ends))
        self._previous = _previous_tokens(batch)
        self._earlier: dict[int, DeviceArrays] = {}
        self._layouts: dict[bool, _Layout] = {}

    def convolve(self, layer: int, x: Tensor, taps: Tensor) -> Tensor:
        return convolved([x, *self.earlier(x, len(taps) - 1)], taps)

    def earlier(self, x: Tensor, count: int) -> list[Tensor]:
        """For each token, `x` of the token 1 to `count` back in its row, with zeros before the row's start."""
        if count not in self._earlier:
            zeros = len(self._previous)  # The index of a further token, which precedes every row and itself.
            previous = np.append(np.where(self._previous == _NONE, zeros, self._previous), zeros)
            steps = itertools.accumulate(range(count - 1), lambda tokens, _: previous[tokens], initial=previous[:-1])
            self._earlier[count] = DeviceArrays(tokens=np.stack(list(steps)))
        with_zeros = functional.pad(x, (0, 0, 0, 1))
        return [with_zeros.index_select(0, tokens) for tokens in self._earlier[count].on(x.device, "tokens")]

    def scan(self, layer: int, inputs: ScanInputs, *, delta_rule: bool) -> Tensor:
        return self.scan_with_states(inputs, delta_rule=delta_rule)[0]

    def scan_with_states(self, inputs: ScanInputs, *, delta_rule: bool) -> tuple[Tensor, Tensor]:
        """The outputs, and the states after `ends` as (ends, heads, key size, value size)."""
        by_fla = self._uses_fla and delta_rule
        if by_fla not in self._layouts:
            self._layouts[by_fla] = _Layout(self._previous, self._ends, in_chunks=not by_fla)
        layout = self._layouts[by_fla]
        device = inputs.key.device

        # The first is where a row begins. Each stage adds the states in which its segments end.
        states = inputs.key.new_zeros(1, *inputs.key.shape[1:], inputs.value.shape[-1])
        outputs = []
        for stage, of_stage in zip(layout.stages, layout.by_stage(inputs), strict=True):
            start = states.index_select(0, stage.arrays.on(device, "parents"))
            if by_fla:
                output, end = _scan_by_fla(of_stage, start, stage)
            else:
                output, end = _scan_in_chunks(of_stage, start, stage, delta_rule)
            outputs.append(output)
            if stage.passes_on_states:
                states = torch.cat([states, end])
        by_token = torch.cat(outputs).index_select(0, layout.arrays.on(device, "slots"))
        return by_token, states.index_select(0, layout.arrays.on(device, "ends"))


# From the tree of tokens to stages


class _Segment(NamedTuple):
    """Tokens that follow one another both in the micro-batch and in their rows."""

    start: int
    length: int
    previous: int
    """The token before its first one in the row, which is the last of its parent."""

    @property
    def last(self) -> int:
        return self.start + self.length - 1


class _Stage(NamedTuple):
    """Segments, the longest first, whose parents are all in earlier stages."""

    tokens: np.ndarray
    """The token in each slot, or -1 for padding. In chunks, all first chunks come first, and then all second ones."""
    chunk: int
    chunk_counts: list[int]
    """How many of the segments have a first chunk, a second one, and so on."""
    passes_on_states: bool
    arrays: DeviceArrays
    """The "parents" as indices into the states so far, and for fla the segments' "bounds" among the slots."""


class _Layout:
    """The stages of a micro-batch, and where each token lies in them. A slot is a place for a token or for padding."""

    def __init__(self, previous: np.ndarray, ends: list[int], *, in_chunks: bool) -> None:
        self.stages: list[_Stage] = []
        state_after = {_NONE: 0}
        *inner, leaves = _staged(_segments(previous, ends))
        for segments in (*inner, leaves):
            lengths = np.array([segment.length for segment in segments])
            chunk = _even_chunk(int(lengths[0]))
            counts = [int((lengths > offset).sum()) for offset in range(0, lengths[0], chunk)]
            if in_chunks:
                tokens = _chunked_tokens(segments, chunk)
            else:
                tokens = np.concatenate([segment.start + np.arange(segment.length) for segment in segments])
            parents = np.array([state_after[segment.previous] for segment in segments])
            arrays = DeviceArrays(parents=parents, bounds=np.cumsum([0, *lengths]))
            self.stages.append(_Stage(tokens, chunk, counts, segments is not leaves or bool(ends), arrays))
            for segment in segments:
                state_after[segment.last] = len(state_after)

        tokens = np.concatenate([stage.tokens for stage in self.stages])
        is_token = tokens != _NONE
        self.arrays = DeviceArrays(
            tokens=tokens.clip(min=0),
            is_token=is_token[:, None],
            slots=np.argsort(tokens)[(~is_token).sum() :],
            ends=np.array([state_after[token] for token in ends], dtype=np.int64),
        )

    def by_stage(self, inputs: ScanInputs) -> list[ScanInputs]:
        """Each stage's inputs, slot by slot. Padding neither decays the state nor writes to it."""
        device = inputs.key.device
        tokens = self.arrays.on(device, "tokens")
        is_token = self.arrays.on(device, "is_token")
        query, key, value, log_decay, strength = (tensor.index_select(0, tokens) for tensor in inputs)
        sizes = [len(stage.tokens) for stage in self.stages]
        parts = [tensor.split(sizes) for tensor in (query, key, value, log_decay * is_token, strength * is_token)]
        return [ScanInputs(*of_stage) for of_stage in zip(*parts, strict=True)]


def _previous_tokens(batch: MicroBatch) -> np.ndarray:
    """For each token of the micro-batch, the one before it in its rows, or -1."""
    previous = np.full(batch.input_ids.size, _NONE)
    for span in batch.spans:
        previous[span.places[1:]] = span.places[:-1]
    return previous


def _segments(previous: np.ndarray, ends: list[int]) -> list[_Segment]:
    """Cut the tokens where a row's own ones begin, after each token that a row branches off, and after `ends`."""
    own_starts = np.flatnonzero(previous != np.arange(len(previous)) - 1)
    cuts = sorted({0, len(previous), *own_starts, *(previous[own_starts] + 1), *(token + 1 for token in ends)})
    return [_Segment(int(start), int(end - start), int(previous[start])) for start, end in itertools.pairwise(cuts)]


def _staged(segments: list[_Segment]) -> list[list[_Segment]]:
    """Put each segment in the latest stage that it can be in, so that all leaves of the tree are in the last."""
    heights = {segment.last: 0 for segment in segments}
    for segment in reversed(segments):  # A parent lies before its children.
        if segment.previous != _NONE:
            heights[segment.previous] = max(heights[segment.previous], heights[segment.last] + 1)
    ordered = sorted(segments, key=lambda segment: (-heights[segment.last], -segment.length))
    return [list(stage) for _, stage in itertools.groupby(ordered, key=lambda segment: heights[segment.last])]


def _even_chunk(longest: int) -> int:
    """The size that divides the longest segment into the fewest chunks with the least padding."""
    count = -(-longest // SCAN_CHUNK)
    return -(-longest // count)


def _chunked_tokens(segments: list[_Segment], chunk: int) -> np.ndarray:
    chunks = []
    for offset in range(0, segments[0].length, chunk):
        places = offset + np.arange(chunk)
        for segment in segments:
            if segment.length > offset:
                chunks.append(np.where(places < segment.length, segment.start + places, _NONE))
    return np.concatenate(chunks)


# Scanning one stage. Both kernels take its slots and each segment's first state, and give the outputs and last states.


def _scan_in_chunks(inputs: ScanInputs, state: Tensor, stage: _Stage, delta_rule: bool) -> tuple[Tensor, Tensor]:
    """Scan by matrix products: first within all chunks at once, and then from each chunk to the next.

    The method is that of Yang, Kautz and Hatamizadeh (2024), "Gated Delta Networks", section 3.3.
    """
    heads = inputs.key.shape[1]

    def in_chunks(tensor: Tensor) -> Tensor:
        """From (slots, heads, ...) to (chunks * heads, chunk, size), with a size of 1 for a number."""
        by_chunk = tensor.reshape(-1, stage.chunk, heads, tensor[0, 0].numel())
        return by_chunk.transpose(1, 2).flatten(0, 1)

    query, key, value, log_decay, strength = map(in_chunks, inputs)
    since_start = log_decay.cumsum(1)
    is_later = torch.ones(stage.chunk, stage.chunk, dtype=torch.bool, device=key.device).triu(1)
    decay = _factor((since_start - since_start.mT).masked_fill(is_later, -torch.inf))  # From each token to later ones.
    identity = torch.eye(stage.chunk, device=key.device)
    # `mixing` turns the values into what the tokens write. By the delta rule, that depends on the earlier writes.
    mixing = identity
    if delta_rule:
        overlaps = (key @ key.mT) * (decay * strength)
        mixing = torch.linalg.solve_triangular(overlaps, identity, upper=False, unitriangular=True)
    per_chunk = (
        query,
        key,
        value,
        mixing * strength.mT,
        (query @ key.mT) * decay,
        _factor(since_start),
        _factor(since_start[:, -1:] - since_start),
    )

    sizes = [count * heads for count in stage.chunk_counts]
    state = state.flatten(0, 1)
    outputs = []
    last_states: list[Tensor] = []
    for going_on, *chunk in zip([*sizes[1:], 0], *(tensor.split(sizes) for tensor in per_chunk), strict=True):
        query, key, value, mixing, scores, from_start, to_end = chunk
        if delta_rule:
            value = torch.addcmul(value, key @ state, from_start, value=-1)
        written = mixing @ value
        outputs.append(torch.addcmul(scores @ written, query @ state, from_start))
        if going_on or stage.passes_on_states:
            state = torch.baddbmm(state * from_start[:, -1:], key.mT, written * to_end)
        if going_on < len(state):
            state, ended = state.split([going_on, len(state) - going_on])
            last_states.insert(0, ended)
    output = torch.cat(outputs).unflatten(0, (-1, heads)).transpose(1, 2).flatten(0, 1)
    return output, torch.cat(last_states).unflatten(0, (-1, heads)) if stage.passes_on_states else state


def _factor(log_decay: Tensor) -> Tensor:
    return functional.threshold(log_decay, _LEAST_LOG_DECAY, -torch.inf).exp()


def _scan_by_fla(inputs: ScanInputs, state: Tensor, stage: _Stage) -> tuple[Tensor, Tensor]:
    """Scan by the delta rule in flash-linear-attention's kernel, which multiplies in bf16 and keeps states in fp32."""
    from fla.ops.gated_delta_rule import chunk_gated_delta_rule

    query, key, value, log_decay, strength = (tensor[None] for tensor in inputs)
    with torch.cuda.device_of(key):  # Triton launches on the current card.
        output, last_states = chunk_gated_delta_rule(
            query.bfloat16(),
            key.bfloat16(),
            value.bfloat16(),
            g=log_decay,
            beta=strength.bfloat16(),
            scale=1.0,
            initial_state=state,
            output_final_state=stage.passes_on_states,
            cu_seqlens=stage.arrays.on(key.device, "bounds"),
        )
    return output[0].float(), last_states
