"""Defines a finding: a fact that qualifies a result. Every stage reports such facts in this one form."""

from collections.abc import Iterable
from dataclasses import dataclass

from distill.errors import log
from distill.text import printable

OUTPUT_CHANGED = "output_changed"
UNCHECKED = "output_unchecked"
ROUNDING = {"fp32": 1e-2, "bf16": 1.0}  # The largest gap between two logits that our loop's rounding can reverse.


@dataclass(frozen=True)
class Finding:
    name: str  # Its kind, for programs. docs/evaluation.md lists the names.
    text: str  # Whole sentences, with the fix. It is published, so it quotes no prompt and no reply.
    blocks: bool = False  # Whether it makes the figures untrue, which rules out `ship`.

    def __str__(self) -> str:
        return f"{'Blocks shipping' if self.blocks else 'Warning'}: {self.text}"


def distinct(findings: Iterable[Finding]) -> list[Finding]:
    """Drop repeats, and put the findings that block first."""
    return sorted(dict.fromkeys(findings), key=lambda finding: not finding.blocks)


def announce(findings: Iterable[Finding]) -> None:
    for finding in distinct(findings):
        log.warning("%s", printable(finding))
