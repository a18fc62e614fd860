"""Implements DSpine's injection, by which each slot of a block gets a message from the slot before it.

Slots and tokens meet in one *transfer space*. A token's feature is its row of a fixed codebook, and a slot's is read
from its state. So the slot before can be replaced by the token that was chosen for it.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from distill.drafters.block.dspine.config import DspineLayout

_ROWS = 8192  # Of the head at a time, since it may take gigabytes in fp32.
_RIDGE = 1e-3  # Relative to the mean variance. A head may have fewer rows than channels.


class Injection(nn.Module):
    """Adds rms(h) * W (sigmoid(R f + P p + b) * A p) to a state h, whose feature is f and whose predecessor's is p.

    Each layer has its own readout of f and its own W. Every W starts at zero, so that it changes nothing.
    """

    def __init__(self, size: int, layers: int, layout: DspineLayout) -> None:
        super().__init__()
        features = layout.sizes.transfer_dim
        channels = layout.sizes.message_dim
        self.eps = layout.eps
        self.length = math.sqrt(features)  # Of a feature.
        self.readouts = nn.ModuleList(nn.Linear(size, features, bias=False) for _ in range(layers))
        self.writes = nn.ModuleList(nn.Linear(channels, size, bias=False) for _ in range(layers))
        self.message = nn.Linear(features, channels, bias=False)
        self.receiver_gate = nn.Linear(features, channels, bias=False)
        self.predecessor_gate = nn.Linear(features, channels, bias=False)
        self.gate_bias = nn.Parameter(torch.zeros(channels))
        for parameter in self.writes.parameters():
            nn.init.zeros_(parameter)

    def forward(self, layer: int, blocks: Tensor, anchors: Tensor) -> Tensor:
        """Write to all slots of blocks [blocks, slots, hidden] but the first, whose features `anchors` holds."""
        states = blocks[:, 1:]
        size, features, gate = self.read(layer, states)
        predecessors = torch.cat([anchors[:, None].to(features.dtype), features[:, :-1]], 1)
        written = states + size * self.update(layer, gate, predecessors)
        return torch.cat([blocks[:, :1], written.to(blocks.dtype)], 1)

    def read(self, layer: int, states: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the rms [..., 1] of states [..., hidden], their features, and their own part of the gate."""
        size = torch.linalg.vector_norm(states, dim=-1, keepdim=True, dtype=torch.float32) / states.shape[-1] ** 0.5
        read = self.readouts[layer]((states / (size + self.eps)).to(states.dtype)).float()
        features = (read * (self.length / (read.norm(dim=-1, keepdim=True) + self.eps))).to(states.dtype)
        return size, features, self.receiver_gate(features).float() + self.gate_bias

    def update(self, layer: int, gate: Tensor, predecessors: Tensor) -> Tensor:
        """Return what a state of unit size gains [..., hidden] from its predecessor's features [..., transfer]."""
        message = torch.sigmoid(gate + self.predecessor_gate(predecessors)) * self.message(predecessors)
        return self.writes[layer](message.to(predecessors.dtype))

    def pass_on(self, output: Tensor) -> None:
        """Have the last write start as the map `output` [hidden, channels] of the predecessor's first channels."""
        channels = output.shape[1]
        for linear in (self.message, self.receiver_gate, self.predecessor_gate):
            linear.weight[:channels] = 0
        self.message.weight.diagonal()[:channels] = 1
        self.get_parameter(f"writes.{len(self.writes) - 1}.weight")[:, :channels] = 2 * output  # The gate is half open.


def fit_transfer_space(head: Tensor, size: int) -> tuple[Tensor, Tensor]:
    """Return the `size` main directions [size, hidden] of a head's rows, and each row's code [rows, size].

    A code is the row whitened along those directions and scaled to length 1, so two codes are nearly orthogonal.
    """
    parts = head.split(_ROWS)
    mean = torch.stack([_unit(part).sum(0) for part in parts]).sum(0) / len(head)
    covariance = mean.new_zeros(len(mean), len(mean))
    for part in parts:
        centred = _unit(part) - mean
        covariance.addmm_(centred.T, centred)
    variances, directions = (each[..., -size:] for each in torch.linalg.eigh(covariance))
    # An eigenvector's sign depends on rounding.
    directions = directions * directions.gather(0, directions.abs().argmax(0, keepdim=True)).sign()
    whiten = directions * (variances + _RIDGE * variances.mean()).rsqrt()
    return directions.T, torch.cat([_unit((_unit(part) - mean) @ whiten).to(head.dtype) for part in parts])


def _unit(rows: Tensor) -> Tensor:
    return F.normalize(rows.float(), dim=-1)
