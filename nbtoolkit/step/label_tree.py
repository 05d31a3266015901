"""The probabilities of a list of labels after each prompt, found by searching the tree of their tokens.

A node of the tree is a path: the tokens with which some labels begin. No label under a node is likelier than the node
itself. So the search leaves the least likely nodes alone, as long as all of those together cannot matter.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple, Protocol

import numpy as np
from torch import Tensor

from nbtoolkit.step.batches import DeviceArrays
from nbtoolkit.step.decoding import require_finite

Path = tuple[int, ...]

# The share of the probability that may stay with open nodes, so that no label's can be off by more.
TOLERANCE = 1e-3
# A large tree takes much longer to search that far. A model that writes nothing but labels may leave this share open,
# because its open nodes are estimated well: above all those of a single label, which so count for only a part.
_TOLERANCE_WHEN_TRAINED = 0.03
_PART_FOR_ONE_LABEL = 0.25
_NODES_OF_A_LARGE_TREE = 100


class Node(NamedTuple):
    """A path behind the prompt with this index."""

    row: int
    path: Path


Branches = dict[Node, np.ndarray]
"""For some nodes, the log-probability of each token that may follow, in the order of `LabelTree.next_tokens`."""


class Continuations(Protocol):
    """Runs a model over cached prompts."""

    def start(self) -> Branches:
        """Run the prompts, and give the branches of each one's root."""

    def expand(self, nodes: list[Node]) -> Branches:
        """Work towards the branches of these nodes, the first ones first. It may give those of more or fewer."""


class LabelTree:
    """The tokens of the labels, each up to its end-of-turn token, so that none is the start of another."""

    def __init__(self, labels: Sequence[Path]) -> None:
        self.labels = list(labels)
        self.depth = max(map(len, labels))
        self.labels_under = Counter(label[:length] for label in labels for length in range(len(label) + 1))
        self.next_tokens: dict[Path, list[int]] = {}
        """For each path that is not a whole label, the tokens that may follow it."""
        for path in self.labels_under:
            if path:
                self.next_tokens.setdefault(path[:-1], []).append(path[-1])

    def end_of_run(self, path: Path) -> Path:
        """The path, continued for as long as only one token can follow, and up to a label's last token."""
        while len(self.next_tokens[path]) == 1 and (*path, *self.next_tokens[path]) in self.next_tokens:
            path = (*path, *self.next_tokens[path])
        return path

    def branches(self, nodes: Sequence[Node], logits: Tensor) -> Branches:
        """Pick the nodes' branches from their (nodes, vocabulary) logits."""
        tokens = [self.next_tokens[node.path] for node in nodes]
        counts = list(map(len, tokens))
        places = DeviceArrays(rows=np.repeat(np.arange(len(nodes)), counts), tokens=np.concatenate(tokens))
        rows = places.on(logits.device, "rows")
        picked = logits.float().log_softmax(-1)[rows, places.on(logits.device, "tokens")].cpu()
        require_finite(picked.exp())
        return dict(zip(nodes, np.split(picked.numpy(), np.cumsum(counts)[:-1]), strict=True))


def search(tree: LabelTree, continuations: Continuations, rows: int) -> np.ndarray:
    """The log-probability of each label after each prompt, as (rows, labels). The least likely are estimated."""
    searches = [_RowSearch(tree) for _ in range(rows)]
    branches = continuations.start()
    while True:
        for node in sorted(branches, key=lambda node: len(node.path)):
            searches[node.row].take(node.path, branches[node])
        ranked = [
            (rank, Node(row, path))
            for row, row_search in enumerate(searches)
            for rank, path in enumerate(row_search.worth_expanding())
        ]
        if not ranked:
            return np.array([row_search.log_probs() for row_search in searches])
        branches = continuations.expand([node for _, node in sorted(ranked)])


class _RowSearch:
    """What is known about the labels after one prompt."""

    def __init__(self, tree: LabelTree) -> None:
        self._tree = tree
        self._open: dict[Path, float] = {(): 0.0}
        """The log-probability of each node whose branches are not known yet."""
        self._found: dict[Path, float] = {}
        """That of each whole label."""

    def take(self, path: Path, branches: np.ndarray) -> None:
        """Replace an open node by its branches."""
        if path not in self._open:
            return
        log_prob = self._open.pop(path)
        for token, branch in zip(self._tree.next_tokens[path], branches.tolist(), strict=True):
            child = (*path, token)
            (self._open if child in self._tree.next_tokens else self._found)[child] = log_prob + branch

    def worth_expanding(self) -> list[Path]:
        """The open nodes that matter, the most first: all but the last ones, which are within the tolerance together.

        That is a share of what all labels may still have. If the likeliest falls off, nodes that were left come back.
        """
        total = np.logaddexp.reduce([*self._open.values(), *self._found.values()])
        shares = {path: math.exp(log_prob - total) for path, log_prob in self._open.items()}
        is_large = len(self._tree.next_tokens) >= _NODES_OF_A_LARGE_TREE
        tolerance = max(TOLERANCE, _TOLERANCE_WHEN_TRAINED * math.exp(total) if is_large else 0)
        if tolerance > TOLERANCE:
            for path in shares:
                shares[path] *= _PART_FOR_ONE_LABEL if self._tree.labels_under[path] == 1 else 1
        # The likeliest is never left, so the best label is certain however many labels share the probability.
        best = max([*self._open.values(), *self._found.values()])
        paths = sorted(shares, key=shares.__getitem__, reverse=True)
        left = 0.0
        while paths and self._open[paths[-1]] < best and (left := left + shares[paths[-1]]) <= tolerance:
            paths.pop()
        return paths

    def log_probs(self) -> list[float]:
        """Each label's. One under an open node gets its share, less what the best label lost with as many tokens."""
        best = max(self._found, key=self._found.__getitem__)
        loss_per_token = np.logaddexp.reduce(list(self._found.values())) / len(best)

        def estimate(label: Path) -> float:
            path = next(label[:length] for length in range(len(label)) if label[:length] in self._open)
            share = self._open[path] - math.log(self._tree.labels_under[path])
            return share + min(0.0, loss_per_token) * (len(label) - len(path))

        return [self._found[label] if label in self._found else estimate(label) for label in self._tree.labels]
