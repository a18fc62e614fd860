"""Says which parts a report has. Every display goes by this, so a stored report shows as a new one does."""

from typing import Any

from distill import Finding
from distill.engines.launch import Speculation
from eval.result import RIVALS

Record = dict[str, Any]  # The content of report.json, or one of its rows.

OUR_LOOP = {"engine": "draftsmith", "concurrency": 1}  # A value of `verdict_for`.


class Report(dict[str, Any]):
    """Holds the content of report.json.

    Our own figures come from decoding in our loop, or from a replay. With `serve.launch`, a tuned engine's figures
    stand beside them and head the report. `draftsmith engine` gives only those of servers that were already running.
    """

    @property
    def is_tuned(self) -> bool:
        return "loop" in self

    @property
    def is_of_running_servers(self) -> bool:
        return "per_prompt" in self

    @property
    def is_replayed(self) -> bool:
        return "replayed" in self

    @property
    def is_decoded(self) -> bool:
        return not (self.is_replayed or self.is_of_running_servers)

    @property
    def own_headline(self) -> Record:
        """Return the depth, accept length and speedup from before any tuned engine's took their place."""
        return self["loop"] if self.is_tuned else self

    @property
    def chain_depth(self) -> int:
        """Return the depth at which to serve the draft in an engine that it was not tuned in."""
        return (self.get("alone") or self.own_headline)["depth"]

    @property
    def top_level(self) -> Record:
        """Return an engine's row for the highest concurrency."""
        return self["concurrency"][-1]

    @property
    def rivals(self) -> dict[str, Record]:
        """Return the rows of the alternatives to the draft, by their role."""
        return {role: self[role] for role in RIVALS if self.get(role)}

    @property
    def findings(self) -> list[Finding]:
        return [Finding(**each) for each in self["findings"]]

    @property
    def blocking(self) -> list[Finding]:
        """Return the findings that make the figures untrue."""
        return [finding for finding in self.findings if finding.blocks]

    def tuned_speculation(self, engine: str, depth: int) -> Speculation | None:
        """Return the draft's best setting at the highest concurrency, if it was tuned in this engine to this depth."""
        if not self.is_tuned or self["engine"] != engine:
            return None
        best = self.top_level["best_draft"]
        if best["depth"] != depth:
            return None
        return Speculation(**best["speculation"] | {"depth": depth, "schedule": ()})
