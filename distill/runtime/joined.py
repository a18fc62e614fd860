"""Applies linear layers whose input is a token's embedding followed by a state, at every depth of a training pass."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from distill.runtime.mixed import RoundedOnce, padded_rows

Projector = Callable[[Any], Tensor]  # Maps one of the layers to its output [rows, outputs].


class JoinedInputs:
    """Serves one pass. A CPU in bf16 multiplies each distinct token's half of the input only once, for all its rows."""

    def __init__(self, layers: Sequence[Any], embed: Callable[[Tensor], Tensor], tokens: Tensor) -> None:
        """`embed` maps some of the pass's `tokens` [length] to their half of the input."""
        self._embed = embed
        self._halves: dict[nn.Linear, tuple[Tensor, Tensor]] = {}  # Each token's output, and the state's weight.
        # A GPU would have to wait for the number of distinct tokens, and an adapted layer has no single weight.
        if tokens.is_cpu and torch.is_autocast_enabled("cpu") and all(type(layer) is nn.Linear for layer in layers):
            self._products = RoundedOnce(padded_rows)
            self._distinct = tokens.unique()
            embedded = embed(self._distinct)
            for layer in layers:
                of_token, of_state = layer.weight.chunk(2, 1)
                # In fp32, since a frequent token's gradient is a long sum.
                self._halves[layer] = self._products.linear(embedded, of_token, layer.bias).float(), of_state

    def __call__(self, tokens: Tensor, states: Tensor) -> Projector:
        """Join tokens [rows] with states [rows, width]."""
        if not self._halves:
            joined = torch.cat([self._embed(tokens), states], -1)
            return lambda layer: layer(joined)
        rows = torch.searchsorted(self._distinct, tokens)

        def project(layer: nn.Linear) -> Tensor:
            outputs, weight = self._halves[layer]
            return self._products.linear(states, weight) + F.embedding(rows, outputs).bfloat16()

        return project
