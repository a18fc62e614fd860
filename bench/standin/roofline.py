"""Prices each operator as an H100 would run it: by its FLOPs or its bytes, whichever take longer. Nothing is fitted."""

import functools
from collections import defaultdict
from typing import Any

from train.paper.operators import tensors_in, total_bytes

FLOPS = 650e12  # What an H100 reaches in a large product. Attention reaches a third of it.
BYTES = 2.7e12
KERNEL_SECONDS = 2e-6  # The least time of a kernel.

Spent = dict[str, dict[str, float]]  # ops, tflop, gb, ms and product_ms, by phase or by operator.


class Roofline:
    """Observes operators, and adds up their prices by phase and by name."""

    def __init__(self, experts_per_token: int = 1) -> None:
        self.experts_per_token = experts_per_token
        self._phases = ["other"]
        self._by_phase: Spent = defaultdict(lambda: defaultdict(float))
        self._by_name: Spent = defaultdict(lambda: defaultdict(float))

    def __call__(self, op: Any, args: Any, result: Any) -> None:
        name = op.overloadpacket.__name__
        flops = _flops(name, args, result)
        moved = _moved_bytes(name, args, result)
        if name == "_grouped_mm":  # Only the experts that some token chose are read. Routing is taken as even.
            tokens = len(args[0]) / self.experts_per_token
            moved -= args[1].nbytes * (1 - self.experts_per_token / len(args[1])) ** tokens
        ms = 1e3 * (KERNEL_SECONDS + max(flops / (FLOPS / 3 if "attention" in name else FLOPS), moved / BYTES))
        price = {"ops": 1, "tflop": flops / 1e12, "gb": moved / 1e9, "ms": ms, "product_ms": ms if flops else 0}
        for total in (self._by_phase[self._phases[-1]], self._by_name[name]):
            for key, value in price.items():
                total[key] += value

    def take(self) -> dict[str, Any]:
        """Return what was spent since the last call: `ms` in all, and its split by `phases` and by `operators`."""
        ms = sum(each["ms"] for each in self._by_phase.values())
        spent = {"ms": ms, "phases": dict(self._by_phase), "operators": dict(self._by_name)}
        self._by_phase.clear()
        self._by_name.clear()
        return spent

    def label(self, owner: type, method: str, phase: str) -> None:
        """Book what a method spends under a phase of its own."""
        real = getattr(owner, method)

        @functools.wraps(real)
        def labelled(*args: Any, **kwargs: Any) -> Any:
            self._phases.append(phase)
            try:
                return real(*args, **kwargs)
            finally:
                self._phases.pop()

        setattr(owner, method, labelled)


def _flops(name: str, args: Any, result: Any) -> int:
    if name in ("mm", "addmm", "addmm_", "bmm", "baddbmm", "baddbmm_", "_grouped_mm"):
        left = args[1] if "add" in name else args[0]
        return 2 * result.numel() * left.shape[-1]
    if "attention" in name:
        query, key = args[1:3] if "backward" in name else args[:2]
        whole = (10 if "backward" in name else 4) * query.numel() * key.shape[2]
        is_causal = args[-1] is True and "efficient" not in name  # Whose last argument asks for the log-sum-exp.
        return whole // 2 if is_causal else whole
    return 0


def _moved_bytes(name: str, args: Any, result: Any) -> float:
    written = total_bytes(tensors_in(result))
    if name in ("index", "embedding", "gather", "index_select"):
        return 2 * written
    if name in ("scatter_", "copy_", "index_put_"):
        return 2 * total_bytes(tensors_in(args)[-1:])
    if name in ("zeros_like", "ones_like", "new_zeros", "fill_", "zero_"):
        return written
    return total_bytes(tensors_in(args)) + written
