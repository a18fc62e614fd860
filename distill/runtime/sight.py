"""Says which keys each query of an unrolled draft sees, in a form that both attention kernels take."""

from dataclasses import dataclass

from torch import Tensor

Span = tuple[Tensor, Tensor]  # [queries] each: the first row, and the one after the last


@dataclass(frozen=True)
class Sight:
    """Names every key, and holds for each query the names that it sees."""

    names: Tensor  # [keys]: a row of the context is named by its index, and an anchor's own keys share a higher name
    own: Tensor  # [queries]: the name of its anchor's own keys
    context: Span
    trunk: Span | None = None  # What a query in a dialogue's branch sees of the trunk.
    last: Tensor | None = None  # [queries]: the index of the last own key that it sees; None for all

    def sees(self, query: Tensor, key: Tensor) -> Tensor:
        """Return whether the queries at some indices see the keys at others. The indices broadcast."""
        name = self.names[key]
        seen = name == self.own[query]
        if self.last is not None:
            seen = seen & (key <= self.last[query])
        for first, end in filter(None, (self.context, self.trunk)):
            seen = seen | (first[query] <= name) & (name < end[query])
        return seen
