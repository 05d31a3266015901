"""Running the nodes of a label tree behind prompts that are computed once.

`PackedContinuations` is for the fast step. `StockContinuations` is for any model with transformers' own cache, which
may hold a recurrent state in place of keys and values.
"""

from __future__ import annotations

import copy
import inspect
import itertools
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from transformers import Cache

from nbtoolkit.data import Row
from nbtoolkit.pretrained.modules import autocast, causal_model, no_autocast
from nbtoolkit.step.attention import Attend
from nbtoolkit.step.batches import DeviceArrays
from nbtoolkit.step.decoding import attend_to_visible, padded_on_the_left
from nbtoolkit.step.head import Head
from nbtoolkit.step.label_tree import Branches, LabelTree, Node
from nbtoolkit.step.options import Scoring
from nbtoolkit.step.stepper import Stepper

# The logits of so many nodes are held at once.
_NODES_IN_THE_HEAD = 128
# What a model's forward calls its cache. That depends on the family, and on the release of transformers.
_CACHE_NAMES = ("cache", "past_key_values", "cache_params")


class NoCache(Exception):
    """The model keeps its state in another form than transformers' cache, so that cannot be copied."""


class PackedContinuations:
    """Keeps the key and the value of each token once, whichever prompts and nodes share it.

    A node is run together with the tokens that must follow it. Use it inside `stepper.installed()`.
    """

    def __init__(self, stepper: Stepper, prompts: Sequence[Row], tree: LabelTree, most_nodes: int) -> None:
        self._stepper = stepper
        self._prompts = prompts
        self._tree = tree
        self._most_nodes = most_nodes
        self._head = Head.of(causal_model(stepper.module))
        self._layers: dict[int, Tensor] = {}
        """Each layer's keys and values, as (2, places, key heads, head size)."""
        self._used = 0
        self._places: dict[Node, np.ndarray] = {}
        """For each node that others may follow, the places of all its tokens, from the prompt's first on."""

    def start(self) -> Branches:
        roots: list[Node] = []
        states = []
        for batch in self._stepper.split(self._prompts):
            states.append(self._stepper.scored_states(batch, attend=self._recording(self._stepper.attention(batch))))
            for row, span in zip(batch.rows, batch.spans, strict=True):
                roots.append(Node(row, ()))
                self._places[roots[-1]] = self._used + span.places[: len(self._prompts[row].input_ids) - 1]
            self._used += batch.input_ids.size
        return self._branches(roots, torch.cat(states))

    def expand(self, nodes: list[Node]) -> Branches:
        runs = []
        for row, path in nodes[: self._most_nodes]:
            end = self._tree.end_of_run(path)
            runs.append([Node(row, end[:length]) for length in range(len(path), len(end) + 1)])
        hidden = self._run(runs)
        return self._branches(list(itertools.chain(*runs)), hidden)

    def _run(self, runs: list[list[Node]]) -> Tensor:
        """Compute the last token of each node in one pass, and return the hidden states as (nodes, hidden size)."""
        stepper = self._stepper
        ids: list[int] = []
        positions: list[int] = []
        seen_places = []
        for run in runs:
            before = self._places[Node(run[0].row, run[0].path[:-1])]
            self._places[run[-1]] = np.append(before, self._used + len(ids) + np.arange(len(run)))
            seen_places.append(self._places[run[-1]])
            ids += [node.path[-1] for node in run]
            first = len(before) + self._prompts[run[0].row].position_shift
            positions += range(first, first + len(run))
        padding = (0, -len(ids) % stepper.options.align)
        inputs = DeviceArrays(ids=np.pad(ids, padding)[None], positions=np.pad(positions, padding)[None])
        attention = _RunAttention(seen_places, [len(run) for run in runs], padding[1])

        def attend(layer: int, query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> Tensor:
            grouped, keys, values, visible = attention.inputs(query, self._layers[layer], scoring.window)
            return attention.by_token(
                attend_to_visible(grouped, keys, values, visible, scoring, stepper.options), query
            )

        input_ids = inputs.on(stepper.device, "ids")
        with autocast(stepper.device, stepper.dtype):
            hidden = stepper.backbone(
                input_ids=input_ids,
                attention_mask=torch.ones_like(input_ids),
                position_ids=inputs.on(stepper.device, "positions"),
                attend=self._recording(attend),
                use_cache=False,
            ).last_hidden_state
        self._used += len(ids)
        return hidden[0, : len(ids)]

    def _recording(self, attend: Attend) -> Attend:
        """Wrap an attention so that the keys and values of its tokens are first stored behind the used places."""

        def record(layer: int, query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> Tensor:
            end = self._used + len(key)
            stored = self._layers.get(layer)
            if stored is None or stored.shape[1] < end:
                dtype = torch.float32 if self._stepper.options.widen else key.dtype
                self._layers[layer] = key.new_empty((2, end * 3 // 2, *key.shape[1:]), dtype=dtype)
                if stored is not None:
                    self._layers[layer][:, : self._used] = stored[:, : self._used]
            self._layers[layer][0, self._used : end] = key
            self._layers[layer][1, self._used : end] = value
            return attend(layer, query, key, value, scoring)

        return record

    def _branches(self, nodes: list[Node], hidden: Tensor) -> Branches:
        branches: Branches = {}
        with no_autocast(self._head.weight.device):
            for start in range(0, len(nodes), _NODES_IN_THE_HEAD):
                part = slice(start, start + _NODES_IN_THE_HEAD)
                branches |= self._tree.branches(nodes[part], self._head.logits(hidden[part]))
        return branches


class _RunAttention:
    """Lays runs of new tokens side by side, each with a copy of the keys and values that it sees."""

    def __init__(self, seen_places: list[np.ndarray], lengths: list[int], padding: int) -> None:
        counts = np.array(lengths)[:, None]
        seen = np.array([len(places) for places in seen_places])[:, None]
        is_real = np.arange(counts.max()) < counts
        steps = np.minimum(np.arange(counts.max()), counts - 1)  # A short run repeats its last token.
        keys = np.zeros((len(lengths), seen.max()), dtype=np.int64)
        keys[np.arange(seen.max()) < seen] = np.concatenate(seen_places)
        self._arrays = DeviceArrays(
            keys=keys,
            queries=np.cumsum(counts)[:, None] - counts + steps,
            positions=seen - counts + steps,
            outputs=np.pad(np.flatnonzero(is_real), (0, padding)),
        )
        self._masks: dict[tuple[torch.device, int | None, int], Tensor] = {}

    def inputs(self, query: Tensor, stored: Tensor, window: int | None) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """The arguments of `attend_to_visible`, from the (tokens, heads, head size) query and a layer's cache."""
        device = query.device
        places = self._arrays.on(device, "keys")
        keys, values = (part.index_select(0, places.flatten()).unflatten(0, places.shape) for part in stored)
        # (runs, tokens, key heads, heads of each, head size), and then the tokens and those heads as one dimension.
        grouped = query.unflatten(1, (keys.shape[2], -1))[self._arrays.on(device, "queries")]
        heads = grouped.shape[3]
        if (device, window, heads) not in self._masks:
            age = self._arrays.on(device, "positions")[..., None] - torch.arange(places.shape[1], device=device)
            is_visible = (age >= 0) & (age < (window or torch.inf))
            self._masks[device, window, heads] = is_visible.repeat(1, heads, 1)[:, None]
        grouped = grouped.permute(0, 2, 3, 1, 4).flatten(2, 3).to(keys.dtype)
        return grouped, keys.transpose(1, 2), values.transpose(1, 2), self._masks[device, window, heads]

    def by_token(self, output: Tensor, query: Tensor) -> Tensor:
        """Put what `attend_to_visible` returned in the shape and the dtype of the query."""
        by_run = output.reshape(len(output), query.shape[1], -1, query.shape[2]).transpose(1, 2)
        return by_run.flatten(0, 1)[self._arrays.on(query.device, "outputs")].to(query.dtype)


class StockContinuations:
    """Goes down the tree a token at a time, as beam search does: each node gets a copy of its parent's cache.

    A node whose parent's cache is gone is reached again from the prompts'. Use it in `stepper.with_stock_attention()`.
    """

    def __init__(self, stepper: Stepper, prompts: Sequence[Row], tree: LabelTree, most_nodes: int) -> None:
        self._stepper = stepper
        self._tree = tree
        self._most_nodes = most_nodes
        self._module = causal_model(stepper.module)
        self._parameters = inspect.signature(self._module.forward).parameters
        self._input_ids, self._is_prompt = padded_on_the_left(prompts)
        self._roots = [Node(row, ()) for row in range(len(prompts))]
        self._cache_name = next((name for name in _CACHE_NAMES if name in self._parameters), _CACHE_NAMES[0])
        self._cache: Cache | None = None
        self._prompt_cache: Cache | None = None
        self._held: list[Node] = []
        """The node of each row of `_cache`. All have the same depth."""

    def start(self) -> Branches:
        branches = self._run(self._roots, self._input_ids)
        self._prompt_cache, self._held = self._cache, []
        return branches

    def expand(self, nodes: list[Node]) -> Branches:
        parents = self._next_steps(nodes)
        if not parents:
            assert self._prompt_cache is not None
            self._cache, self._held = _copy_of(self._prompt_cache), self._roots
            parents = self._next_steps(nodes)
        assert self._cache is not None
        self._cache.reorder_cache(torch.tensor(list(parents.values()), device=self._stepper.device))
        return self._run(list(parents), np.array([node.path[-1:] for node in parents]))

    def _next_steps(self, nodes: list[Node]) -> dict[Node, int]:
        """The children of held nodes that lie on the way to these, each with its parent's row in the cache."""
        depth = len(self._held[0].path) if self._held else 0
        rows = {node: row for row, node in enumerate(self._held)}
        steps = {
            Node(row, path[: depth + 1]): rows[Node(row, path[:depth])]
            for row, path in nodes
            if len(path) > depth and Node(row, path[:depth]) in rows
        }
        return dict(itertools.islice(steps.items(), self._most_nodes))

    def _run(self, nodes: list[Node], input_ids: np.ndarray) -> Branches:
        """Feed each node its new tokens, behind the rows of the cache."""
        is_token = np.pad(self._is_prompt[[node.row for node in nodes]], ((0, 0), (0, len(nodes[0].path))), "edge")
        positions = np.maximum(is_token.cumsum(1) - 1, 0)[:, -input_ids.shape[1] :]
        arrays = DeviceArrays(input_ids=input_ids, attention_mask=is_token.astype(np.int64), position_ids=positions)
        device = self._stepper.device
        optional = {"position_ids": arrays.on(device, "position_ids"), "logits_to_keep": 1}
        optional |= {self._cache_name: self._cache, "attention_mask": arrays.on(device, "attention_mask")}
        if self._cache is not None and not any(hasattr(layer, "keys") for layer in self._cache.layers):
            del optional["attention_mask"]  # A model without attention, such as Mamba, masks only its prompts.
        with autocast(device, self._stepper.dtype):
            output = self._module(
                input_ids=arrays.on(device, "input_ids"),
                use_cache=True,
                **{name: value for name, value in optional.items() if name in self._parameters},
            )
        self._cache = next((value for value in output.values() if isinstance(value, Cache)), None)
        if self._cache is None:
            raise NoCache
        self._held = nodes
        return self._tree.branches(nodes, output.logits[:, -1])


def _copy_of(cache: Cache) -> Cache:
    """A deep copy. Its tensors are cloned, since `deepcopy` would take the whole storage of one that is a view."""
    clones: dict[int, Tensor] = {}
    for layer in cache.layers:
        for value in vars(layer).values():
            parts = value.values() if isinstance(value, dict) else value if isinstance(value, list) else [value]
            clones |= {id(part): part.clone() for part in parts if isinstance(part, Tensor)}
    return copy.deepcopy(cache, clones)
