"""Weights anchors by the chance that a round of real decoding would begin there.

A round begins just after the draft has failed, so its anchors are harder than the average one.
"""

import numpy as np
import torch
from torch import Tensor

from distill import Batch


def round_weights(batch: Batch, survival: Tensor) -> Tensor:
    """Return weights [anchors] that average 1 in each reply, from `Chunk.survival` [anchors, depth]."""
    replies = batch.replies()
    parts = zip(replies, survival.float().cpu().split(list(map(len, replies))), strict=True)
    weights = [
        _beginnings(np.subtract(positions, positions[0]), part.numpy()) for positions, part in parts if positions
    ]
    return torch.from_numpy(np.concatenate(weights)).to(survival)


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
