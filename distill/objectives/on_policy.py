"""Implements `train.on_policy`: weights anchors by the chance that a round of real decoding would begin there.

A round begins just after the draft has failed, so its anchors are harder than the average one.
"""

import itertools
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from distill import Batch


def anchor_weights(batch: Batch, survival: Tensor, share: float) -> Tensor:
    """Return weights [anchors] that average 1 in each reply, from `Chunk.survival` [anchors, depth].

    `share` of the weight goes to where rounds begin, and the rest is spread evenly.
    """
    replies = _reply_anchors(batch)
    parts = survival.float().cpu().split([len(anchors) for anchors in replies])
    weights = [
        _beginnings(np.subtract(anchors, anchors[0]), part.numpy())
        for anchors, part in zip(replies, parts, strict=True)
        if anchors
    ]
    return 1 + share * (torch.from_numpy(np.concatenate(weights)).to(survival) - 1)


def _reply_anchors(batch: Batch) -> list[Sequence[int]]:
    """Split the anchors' places by the reply that they belong to."""
    if not batch.anchor_ends:
        return batch.anchor_positions
    replies: list[Sequence[int]] = []
    for ends, places in zip(batch.anchor_ends, batch.anchor_positions, strict=True):
        for _, reply in itertools.groupby(zip(ends, places, strict=True), key=lambda pair: pair[0]):
            replies.append([place for _, place in reply])
    return replies


def _beginnings(places: np.ndarray, survival: np.ndarray) -> np.ndarray:
    """Follow the rounds from a document's first anchor. A place that is no anchor gets the document's mean chances."""
    length = places[-1] + 1
    depth = survival.shape[1]
    chances = np.tile(survival.mean(0), (length, 1))
    chances[places] = survival
    reached = np.pad(chances, ((0, 0), (1, 0)), constant_values=1).cumprod(1)
    ends = reached - np.pad(reached[:, 1:], ((0, 0), (0, 1)))  # The chance that exactly so many tokens are accepted.
    begins = np.zeros(length + depth + 1)
    begins[0] = 1
    for place in range(length):
        begins[place + 1 : place + depth + 2] += begins[place] * ends[place]
    return begins[places] / begins[places].mean()
