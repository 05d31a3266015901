"""Generating for many prompts at once: a packed prefill, then one token a row, dropping rows as they finish.

`decode` is the loop, `Sampler` chooses each token, and `_KeyValueCache` attends to the earlier ones. A hybrid model's
other layers continue from `_RecurrentStates`.
"""

from __future__ import annotations

import contextlib
import numbers
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Literal

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from nbtoolkit.common.errors import ToolkitError
from nbtoolkit.data import Row, RowInputs
from nbtoolkit.pretrained.modules import autocast, causal_model, no_autocast
from nbtoolkit.step.attention import Attend
from nbtoolkit.step.batches import DeviceArrays, MicroBatch
from nbtoolkit.step.head import Head
from nbtoolkit.step.options import Scoring, StepOptions
from nbtoolkit.step.recurrence import PackedRecurrence, ScanInputs, convolved
from nbtoolkit.step.stepper import Stepper
from nbtoolkit.step.tiled_attention import softmax_with_sinks

# A full cache grows by this many positions.
_GROWTH = 32
# Much smaller numbers are 0 in fp32.
_TINY = 1e-30


def decode(
    stepper: Stepper,
    prompts: Sequence[Row],
    pick: Callable[[Tensor, Sequence[int]], Tensor],
    take: Callable[[int, int], bool],
) -> None:
    """Write an answer to each prompt, token by token. Call it inside `stepper.installed()`, with packed attention.

    Args:
        prompts: What `prompt_row` makes of each.
        pick: Gets the logits of the unfinished rows as (rows, vocabulary), and their indices. Returns their tokens.
        take: Gets a row's index and its new token. Returns whether that row goes on.
    """
    hidden, cache, states = _prefill(stepper, prompts)
    head = Head.of(causal_model(stepper.module))
    backbone = stepper.backbone
    for_hybrids = {"recurrence": states} if stepper.is_recurrent else {}
    unfinished = np.arange(len(prompts))
    shifts = np.array([prompt.position_shift for prompt in prompts])
    while True:
        with no_autocast(head.weight.device), _without_onednn_for_one_row(stepper, len(unfinished)):
            tokens = pick(head.logits(hidden), unfinished.tolist()).cpu().numpy()
        goes_on = np.array([take(int(row), int(token)) for row, token in zip(unfinished, tokens, strict=True)])
        if not goes_on.any():
            return

        kept = cache.keep(goes_on)
        states.keep(kept)
        unfinished = unfinished[kept]
        inputs = DeviceArrays(ids=tokens[kept, None], positions=(cache.advance() + shifts[unfinished])[:, None])
        with autocast(stepper.device, stepper.dtype), _without_onednn_for_one_row(stepper, len(unfinished)):
            hidden = backbone(
                input_ids=inputs.on(stepper.device, "ids"),
                position_ids=inputs.on(stepper.device, "positions"),
                attend=cache.attend,
                use_cache=False,
                **for_hybrids,
            ).last_hidden_state[:, 0]


@dataclass
class Sampler:
    """Chooses the next token. The model's own generation defaults play no part, so temperature 0 is plain greedy."""

    temperature: float = 0
    top_p: float = 1
    seed: int | None = None
    draw: Callable[[int, int], float] | None = None
    """In place of the seed: a number in (0, 1] for a prompt and a place in its answer. Batching then plays no part."""
    top_k: int = 0
    min_p: float = 0
    _generator: torch.Generator | None = field(default=None, init=False)

    def __post_init__(self) -> None:
        if not (isinstance(self.temperature, numbers.Real) and 0 <= float(self.temperature) < torch.inf):
            raise ToolkitError(f"temperature is {self.temperature!r}, but must be 0 (greedy) or a number above it.")
        if not (isinstance(self.top_p, numbers.Real) and 0 < float(self.top_p) <= 1):
            raise ToolkitError(f"top_p is {self.top_p!r}, but must be above 0 and at most 1.")
        if not (self.seed is None or (isinstance(self.seed, numbers.Integral) and 0 <= self.seed < 2**64)):
            raise ToolkitError(f"seed is {self.seed!r}, but must be a whole number from 0 to 2**64 - 1, or None.")

    def __call__(self, logits: Tensor, places: Sequence[tuple[int, int]]) -> Tensor:
        """Choose (rows,) tokens from (rows, vocabulary) logits. `places` has each row's two arguments of `draw`."""
        highest, likeliest = logits.max(-1)
        require_finite(highest)
        if not self.temperature:
            return likeliest
        if self._generator is None and self.seed is not None:
            self._generator = torch.Generator(logits.device).manual_seed(int(self.seed))

        probabilities = self._filtered_probabilities(logits, highest)
        if self.draw:
            cumulative = probabilities.cumsum(-1)
            drawn = probabilities.new_tensor([[self.draw(prompt, position)] for prompt, position in places])
            return (cumulative < drawn * cumulative[:, -1:]).sum(-1)
        return torch.multinomial(probabilities, 1, generator=self._generator)[:, 0]

    def _filtered_probabilities(self, logits: Tensor, highest: Tensor) -> Tensor:
        """The softmax at the temperature, with 0 for what top_k, top_p and min_p rule out. It need not sum to 1."""
        probabilities = ((logits.float() - highest[:, None]) / max(self.temperature, _TINY)).softmax(-1)
        if 0 < self.top_k < probabilities.shape[-1]:
            least = probabilities.topk(self.top_k).values[:, -1:]
            probabilities = probabilities.masked_fill(probabilities < least, 0)
            probabilities /= probabilities.sum(-1, keepdim=True)
        if self.top_p < 1:
            ranked, order = probabilities.sort(-1, descending=True)
            is_beyond = ranked.cumsum(-1) - ranked >= max(self.top_p, _TINY)
            probabilities = probabilities.scatter(-1, order, ranked.masked_fill(is_beyond, 0))
        if self.min_p:
            least = self.min_p * probabilities.amax(-1, keepdim=True)
            probabilities = probabilities.masked_fill(probabilities < least, 0)
        return probabilities


def require_finite(values: Tensor) -> None:
    """Refuse what a model has put out if any of it is infinite or not a number."""
    if not values.isfinite().all():
        raise ToolkitError(
            "The model's output is not finite. If it runs in fp16 it overflows that dtype: use bf16 or fp32. "
            "Otherwise its weights or its adapter are damaged."
        )


def prompt_row(prompt: Sequence[int], inputs: RowInputs | None = None) -> Row:
    """A prompt as a training row whose one target follows its last token, so that it can be packed."""
    return Row(np.array([*prompt, 0]), np.arange(len(prompt) + 1) == len(prompt), inputs)


def padded_on_the_left(prompts: Sequence[Row]) -> tuple[np.ndarray, np.ndarray]:
    """The prompts' tokens as transformers' `generate` takes them, (prompts, longest), and which are not padding."""
    tokens = [prompt.input_ids[:-1] for prompt in prompts]
    width = max(map(len, tokens))
    input_ids = np.stack([np.pad(ids, (width - len(ids), 0), "edge") for ids in tokens])
    return input_ids, np.arange(width, 0, -1) <= np.array([[len(ids)] for ids in tokens])


def _prefill(stepper: Stepper, prompts: Sequence[Row]) -> tuple[Tensor, _KeyValueCache, _RecurrentStates]:
    """Run the prompts, and return their last hidden states as (prompts, hidden size) and the filled caches.

    A prompt that is given several times is computed once.
    """
    identities = [(prompt.input_ids.tobytes(), prompt.inputs_digest) for prompt in prompts]
    distinct = dict(zip(identities, prompts, strict=True))
    numbers = {identity: number for number, identity in enumerate(distinct)}
    row_of_prompt = np.array([numbers[identity] for identity in identities])
    rows = list(distinct.values())
    cache = _KeyValueCache(np.array([len(row.input_ids) - 1 for row in rows]), stepper.options)
    states = _RecurrentStates(len(rows))

    hidden = []
    computed_rows = []
    for batch in stepper.split(rows):
        attend = cache.recording(batch, stepper.attention(batch))
        recurrence = _RecordingRecurrence(batch, states, uses_fla=stepper.options.fla) if stepper.is_recurrent else None
        hidden.append(stepper.scored_states(batch, attend=attend, recurrence=recurrence))
        computed_rows += batch.rows
    cache.repeat(row_of_prompt)
    states.repeat(row_of_prompt)
    return torch.cat(hidden)[np.argsort(computed_rows)[row_of_prompt]], cache, states


@contextlib.contextmanager
def _without_onednn_for_one_row(stepper: Stepper, rows: int) -> Iterator[None]:
    """Switch oneDNN off for a single row on a CPU: it takes longer to set up that product than torch to compute it.

    The switch is for the whole process, so it is left alone while another model is at work.
    """
    is_one_cpu_row = rows == 1 and stepper.device.type == "cpu"
    if not (is_one_cpu_row and stepper.is_alone and torch.backends.mkldnn.enabled):
        yield
        return
    torch.backends.mkldnn.enabled = False  # type: ignore[assignment]
    try:
        yield
    finally:
        torch.backends.mkldnn.enabled = True  # type: ignore[assignment]


class _KeyValueCache:
    """The keys and values of the unfinished rows, and attention of one new token a row over them.

    Each layer has a tensor of (2, rows, key heads, positions, head size). Every row begins at position 0.
    """

    def __init__(self, lengths: np.ndarray, options: StepOptions) -> None:
        self._options = options
        self._lengths = lengths
        self._longest = int(lengths.max())
        self._layers: dict[int, Tensor] = {}
        # These two are for the token that is being computed.
        self._new_places = DeviceArrays()
        self._masks: dict[tuple[torch.device, int | None], Tensor] = {}

    def recording(self, batch: MicroBatch, attend: Attend) -> Attend:
        """Wrap a packed batch's attention so that it also fills the cache."""
        lengths = self._lengths[batch.rows]
        places = DeviceArrays(
            rows=np.repeat(batch.rows, lengths),
            positions=np.concatenate([np.arange(length) for length in lengths]),
            tokens=np.concatenate([span.places[:length] for span, length in zip(batch.spans, lengths, strict=True)]),
        )

        def record(layer: int, query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> Tensor:
            tokens = places.on(key.device, "tokens")
            self._store(layer, places, key[tokens], value[tokens])
            return attend(layer, query, key, value, scoring)

        return record

    def repeat(self, rows: np.ndarray) -> None:
        """Make these the cache's rows, if some of them are named more than once."""
        if len(rows) > len(self._lengths):
            self._lengths = self._lengths[rows]
            for layer, stored in self._layers.items():
                self._layers[layer] = stored[:, rows]

    def keep(self, goes_on: np.ndarray) -> np.ndarray:
        """Drop the finished rows by moving the last unfinished ones into their places. Returns the new order."""
        count = int(goes_on.sum())
        holes = np.flatnonzero(~goes_on[:count])
        moved = count + np.flatnonzero(goes_on[count:])
        if count < len(goes_on):
            for layer, stored in self._layers.items():
                stored[:, holes] = stored[:, moved]
                self._layers[layer] = stored[:, :count]
        order = np.arange(count)
        order[holes] = moved
        self._lengths = self._lengths[order]
        return order

    def advance(self) -> np.ndarray:
        """Begin the next token of every row, and return its positions."""
        positions = self._lengths
        self._lengths = positions + 1
        self._longest = int(self._lengths.max())
        self._new_places = DeviceArrays(rows=np.arange(len(positions)), positions=positions)
        self._masks = {}
        return positions

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> Tensor:
        """Store the new keys and values, (rows, key heads, head size), and attend with (rows, heads, head size)."""
        is_plain = not scoring.softcap and scoring.sinks is None
        if len(query) == 1 and query.is_cpu and is_plain and layer in self._layers:
            return self._attend_one_cpu_row(layer, query, key, value, scoring)

        keys, values = self._store(layer, self._new_places, key, value)[:, :, :, : self._longest]
        grouped = _by_key_head(query, keys).to(keys.dtype)
        visible = self._visible(query.device, scoring.window)
        output = attend_to_visible(grouped, keys, values, visible, scoring, self._options)
        return output.reshape(query.shape).to(query.dtype)

    def _attend_one_cpu_row(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> Tensor:
        """`attend` for a single row on a CPU, which needs no indices and no mask, and is fastest in fp32."""
        start = max(0, self._longest - (scoring.window or self._longest))
        stored = self._with_room(layer).float()
        self._layers[layer] = stored
        keys, values = stored.narrow(3, start, self._longest - start).unbind()
        keys.select(2, -1).copy_(key)
        values.select(2, -1).copy_(value)
        grouped = _by_key_head(query, keys).float()
        output = functional.scaled_dot_product_attention(grouped, keys, values, scale=scoring.scale)
        return output.reshape(query.shape).to(query.dtype)

    def _visible(self, device: torch.device, window: int | None) -> Tensor:
        """Which positions each row's new token sees, as (rows, 1, 1, positions)."""
        if (device, window) not in self._masks:
            age = self._new_places.on(device, "positions")[:, None] - torch.arange(self._longest, device=device)
            is_visible = (age >= 0) & (age < (window or torch.inf))
            self._masks[device, window] = is_visible[:, None, None]
        return self._masks[device, window]

    def _store(self, layer: int, places: DeviceArrays, key: Tensor, value: Tensor) -> Tensor:
        """Write (tokens, key heads, head size) at the rows and positions of `places`. Returns the layer's tensor."""
        if layer not in self._layers:
            _, key_heads, head_size = key.shape
            shape = 2, len(self._lengths), key_heads, self._longest + _GROWTH // 2, head_size
            self._layers[layer] = key.new_zeros(shape, dtype=torch.float32 if self._options.widen else key.dtype)
        stored = self._with_room(layer)
        rows = places.on(key.device, "rows")
        positions = places.on(key.device, "positions")
        stored[0][rows, :, positions] = key.to(stored.dtype)
        stored[1][rows, :, positions] = value.to(stored.dtype)
        return stored

    def _with_room(self, layer: int) -> Tensor:
        """The layer's tensor, grown if the longest row has no room in it."""
        if self._layers[layer].shape[3] < self._longest:
            self._layers[layer] = functional.pad(self._layers[layer], (0, 0, 0, _GROWTH))
        return self._layers[layer]


class _RecurrentStates:
    """The `Recurrence` for one new token a row. It has what each layer keeps of the unfinished rows, rows first.

    A convolution keeps its last inputs, the latest first. A scan keeps its state.
    """

    def __init__(self, rows: int) -> None:
        self._rows = rows
        self._stored: dict[tuple[str, int], Tensor] = {}

    def store(self, kind: Literal["convolution", "scan"], layer: int, rows: Tensor, values: Tensor) -> None:
        """Keep what the prompts of these rows have left in a layer."""
        if (kind, layer) not in self._stored:
            self._stored[kind, layer] = values.new_empty(self._rows, *values.shape[1:])
        self._stored[kind, layer][rows] = values

    def repeat(self, rows: np.ndarray) -> None:
        """Make these the rows, if some of them are named more than once."""
        if len(rows) > self._rows:
            self._rows = len(rows)
            for name, stored in self._stored.items():
                self._stored[name] = stored[rows]

    def keep(self, order: np.ndarray) -> None:
        """Follow `_KeyValueCache.keep`, which returned this order."""
        if len(order) < self._rows:
            self._rows = len(order)
            holes = np.flatnonzero(order != np.arange(len(order)))
            for name, stored in self._stored.items():
                stored[holes] = stored[order[holes]]
                self._stored[name] = stored[: len(order)]

    def convolve(self, layer: int, x: Tensor, taps: Tensor) -> Tensor:
        window = torch.cat([x[:, None], self._stored["convolution", layer]], 1)
        self._stored["convolution", layer] = window[:, :-1]
        return (window * taps).sum(1)

    def scan(self, layer: int, inputs: ScanInputs, *, delta_rule: bool) -> Tensor:
        query, key, value, log_decay, strength = (tensor.reshape(inputs.strength.numel(), 1, -1) for tensor in inputs)
        state = self._stored["scan", layer].flatten(0, 1).mul_(log_decay.exp())
        if delta_rule:
            value = value - key @ state
        state.addcmul_(key.mT, value * strength)
        return (query @ state).view(inputs.value.shape)


class _RecordingRecurrence(PackedRecurrence):
    """The recurrence of a packed batch of prompts, which also fills `states` with what each prompt ends in."""

    def __init__(self, batch: MicroBatch, states: _RecurrentStates, *, uses_fla: bool) -> None:
        super().__init__(batch, uses_fla=uses_fla, ends=batch.predictors)
        self._states = states
        self._places = DeviceArrays(rows=np.array(batch.rows), ends=batch.predictors)

    def convolve(self, layer: int, x: Tensor, taps: Tensor) -> Tensor:
        ends = self._places.on(x.device, "ends")
        inputs = [x, *self.earlier(x, len(taps) - 1)]
        last_inputs = torch.stack([one[ends] for one in inputs], 1)
        self._states.store("convolution", layer, self._places.on(x.device, "rows"), last_inputs[:, :-1])
        return convolved(inputs, taps)

    def scan(self, layer: int, inputs: ScanInputs, *, delta_rule: bool) -> Tensor:
        output, last_states = self.scan_with_states(inputs, delta_rule=delta_rule)
        self._states.store("scan", layer, self._places.on(output.device, "rows"), last_states)
        return output


def _by_key_head(query: Tensor, keys: Tensor) -> Tensor:
    """Turn (rows, heads, head size) into (rows, key heads, heads that share a key head, head size)."""
    return query.reshape(*keys.shape[:2], -1, keys.shape[-1])


def attend_to_visible(
    grouped: Tensor, keys: Tensor, values: Tensor, visible: Tensor, scoring: Scoring, options: StepOptions
) -> Tensor:
    """What SDPA computes from these arguments, also with a softcap and sinks.

    `grouped` is (rows, key heads, queries, head size). Its queries are those of each head in turn that shares the key.
    """
    # A GPU attends by matmuls only if its SDPA is missing, or has failed a trial or the check before training.
    sdpa_may_be_unsafe = options.attention == "matmul" and not grouped.is_cpu
    if not (scoring.softcap or scoring.sinks is not None or sdpa_may_be_unsafe):
        return functional.scaled_dot_product_attention(grouped, keys, values, visible, scale=scoring.scale)
    scores = (grouped.float() @ keys.float().mT).mul_(scoring.scale)
    if scoring.softcap:
        scores.div_(scoring.softcap).tanh_().mul_(scoring.softcap)
    scores.masked_fill_(~visible, -torch.inf)
    if scoring.sinks is None:
        weights = scores.softmax(-1)
    else:
        sinks = scoring.sinks.float().view(keys.shape[1], -1, 1)
        weights = softmax_with_sinks(scores, sinks.repeat_interleave(grouped.shape[2] // sinks.shape[1], 1))
    return weights @ values.float()
