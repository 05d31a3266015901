"""Choosing among labels: how they become tokens, and their probabilities after prompts, in batches that fit."""

from __future__ import annotations

import itertools
import os
import unicodedata
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from nbtoolkit.common.errors import ToolkitError, refused
from nbtoolkit.common.messages import if_offered, setting
from nbtoolkit.data import ChatFormat, Row, RowInputs
from nbtoolkit.data.chat.answers import Answer
from nbtoolkit.data.chat.chat_format import CONTEXT
from nbtoolkit.data.chat.template import Tools
from nbtoolkit.data.messages import REASONING, THINK, THINK_END, say
from nbtoolkit.data.records import as_text
from nbtoolkit.events import Listener, Progress
from nbtoolkit.model.answer_tokens import in_batches
from nbtoolkit.model.handle import Model
from nbtoolkit.pretrained.modules import causal_model
from nbtoolkit.step.continuations import NoCache, PackedContinuations, StockContinuations
from nbtoolkit.step.decoding import prompt_row
from nbtoolkit.step.label_tree import LabelTree, search
from nbtoolkit.step.options import rope_limit
from nbtoolkit.step.scoring import token_log_probs
from nbtoolkit.step.stepper import Stepper

# A batch has room for so many nodes of the tree for each of its prompts, and for the latter number in any case.
_NODES_PER_PROMPT = 4
_FEWEST_NODES = 32
_PROBE_REASONING = "Thought"


class Label(Answer):
    """The likeliest of the labels, as a string. It is empty where there was no prompt to label."""

    confidence: float | None = None
    """Its probability among the labels."""
    probabilities: dict[str, float]
    """Each label's probability, the likeliest first. They add up to 1."""

    def __init__(self, text: str = "") -> None:
        super().__init__(text)
        self.probabilities = {}

    @classmethod
    def likeliest(cls, labels: Sequence[str], log_probs: np.ndarray) -> Label:
        probabilities = np.exp(log_probs - np.logaddexp.reduce(log_probs))
        order = np.argsort(-log_probs, kind="stable")
        label = cls(labels[order[0]])
        label.probabilities = {labels[index]: float(probabilities[index]) for index in order}
        label.confidence = label.probabilities[label]
        return label


def checked_labels(given: object, model: Model) -> list[str]:
    """The labels as distinct texts. None stands for those that the model was trained on."""
    if given is None:
        if not model.trained.kinds.labels:
            raise ToolkitError(
                "This model knows no labels: it was not trained on any, or it came without their list."
                + if_offered("labels", " Name them with " + setting("labels=") + ".")
            )
        return list(model.trained.kinds.labels)
    # pandas makes floats of whole numbers if one is missing.
    trained = set(model.trained.kinds.labels)
    as_trained = {f"{label}.0": label for label in trained if f"{label}.0" not in trained}
    return list(dict.fromkeys(as_trained.get(label, label) for label in listed_labels(given)))


def listed_labels(given: object) -> list[str]:
    """The labels that a user has listed, as distinct texts."""
    accepted = 'a list of the possible answers, such as ["yes", "no"]'
    if isinstance(given, str | bytes) or not isinstance(given, Iterable) or hasattr(given, "iterrows"):
        raise refused("labels", given, accepted)
    items = sorted(given, key=str) if isinstance(given, set | frozenset) else list(given)
    if not items or any(isinstance(item, Mapping | list | tuple | bytes) for item in items):
        raise refused("labels", given, accepted)
    labels = list(dict.fromkeys(str(as_text(item)) for item in items))
    for label in labels:
        is_unicode = label == label.encode(errors="replace").decode()
        if not (label.strip() and is_unicode) or THINK in label or THINK_END in label:
            raise ToolkitError(f"{label!r:.80} cannot be a label: it must be text, without reasoning. Leave it out.")
    return labels


class LabelTokens:
    """The labels as training would write them after a prompt, either all with reasoning before them or all without.

    What all of them begin with says nothing about which one it is. So that goes with the prompt, and the tree has the
    rest.
    """

    def __init__(self, chat: ChatFormat, labels: Sequence[str], tools: Tools, *, reasons: bool) -> None:
        self._chat = chat
        self._tools = tools
        # Spellings of one label that become the same tokens would each get half of its confidence.
        distinct: dict[tuple[str, tuple[int, ...]], str] = {}
        for label, turn in zip(labels, self._turns(labels, _PROBE_REASONING if reasons else ""), strict=True):
            distinct.setdefault((unicodedata.normalize("NFKC", label).strip().casefold(), tuple(turn)), label)
        self.labels = list(distinct.values())
        """Those of the tree. Of spellings that the model cannot tell apart, it has the first."""
        turns = [list(turn) for _, turn in distinct]
        shared = len(os.path.commonprefix([turn[:-1] for turn in turns]))  # noqa: RUF071 (tokens, not paths)
        self._start = turns[0][:shared]
        self.tree = LabelTree([tuple(turn[shared:]) for turn in turns])

    def start(self, reasoning: str) -> list[int]:
        """The tokens between a prompt and the tree."""
        if not reasoning:
            return self._start
        (turn,) = self._turns(self.labels[:1], reasoning)
        return turn[: -len(self.tree.labels[0])]

    def _turns(self, labels: Sequence[str], reasoning: str) -> list[list[int]]:
        """The trained tokens of an answer with each label, up to its end-of-turn token."""
        thought = {REASONING: reasoning} if reasoning else {}
        conversations = [[say("user", "Q"), say("assistant", label.strip()) | thought] for label in labels]
        examples = [self._chat.sequences(messages, self._tools)[-1] for messages in conversations]
        encoded = self._chat.encoder.encode([[text for text, _ in pieces] for pieces in examples])
        return [
            list(itertools.chain(*(ids for ids, (_, part) in zip(row, pieces, strict=True) if part != CONTEXT)))
            for row, pieces in zip(encoded, examples, strict=True)
        ]


def label_log_probs(
    model: Model,
    stepper: Stepper,
    prompts: Sequence[list[int]],
    tree: LabelTree,
    progress: Listener,
    inputs: Sequence[RowInputs | None] = (),
) -> np.ndarray:
    """The log-probability of each of the tree's labels after each prompt, as (prompts, labels)."""
    log_probs = np.zeros((len(prompts), len(tree.labels)))
    # Some rotary embeddings change their frequencies at a certain length, and then no cached prompt holds for all.
    limit = rope_limit(causal_model(stepper.module).config.get_text_config()) or np.inf
    sides = [(len(prompt) > limit, len(prompt) + tree.depth - 1 > limit) for prompt in prompts]
    # A recurrent state is too large to keep for every node, as the packed way keeps keys and values.
    is_packed = bool(stepper.options.attention) and not stepper.is_recurrent

    def searched(members: list[Row]) -> np.ndarray:
        kind = PackedContinuations if is_packed else StockContinuations
        most_nodes = max(_NODES_PER_PROMPT * len(members), _FEWEST_NODES)
        with stepper.installed() if is_packed else stepper.with_stock_attention(), stepper.fixed_adapters():
            try:
                return search(tree, kind(stepper, members, tree, most_nodes), len(members))
            except NoCache:
                pass
        return _scored_in_full(stepper, members, tree)

    def run(batch: list[int], finished: int) -> None:
        members = [prompt_row(prompts[index], inputs[index] if inputs else None) for index in batch]
        crosses_limit = sides[batch[0]] == (False, True)
        # Only the packed way gives images to a cache.
        needs_whole_rows = crosses_limit or (not is_packed and any(member.inputs for member in members))
        log_probs[batch] = _scored_in_full(stepper, members, tree) if needs_whole_rows else searched(members)
        if len(prompts) > 1:
            progress(Progress("Classifying", finished + len(batch), len(prompts)))

    copies = 2 if is_packed else 1 + _NODES_PER_PROMPT
    in_batches(
        model, stepper, prompts, [copies * (len(prompt) + tree.depth) for prompt in prompts], sides, run, progress
    )
    return log_probs


def _scored_in_full(stepper: Stepper, prompts: list[Row], tree: LabelTree) -> np.ndarray:
    """What `search` gives, from a training row for each prompt and label."""
    sums = []
    with stepper.installed():
        for prompt in prompts:
            start = prompt.input_ids[:-1]
            sequences = [np.append(start, label) for label in tree.labels]
            rows = [Row(ids, np.arange(len(ids)) >= len(start), prompt.inputs) for ids in sequences]
            sums.append([log_probs.sum() for log_probs in token_log_probs(stepper, rows)])
    return np.array(sums)
