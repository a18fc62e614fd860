"""Gives a report that was stored without findings those that its own fields show."""

from collections.abc import Iterable
from dataclasses import asdict
from typing import Any

from distill import Finding
from distill.findings import OUTPUT_CHANGED, ROUNDING, UNCHECKED, distinct


def with_findings(report: dict[str, Any], others: Iterable[Finding] = ()) -> dict[str, Any]:
    """Return the report as it is, if it has `findings`, and otherwise with them and the `others`."""
    if "findings" in report:
        return report
    findings = [
        Finding("trained_on_test", text, blocks=True)
        if "were in the training data" in text
        else Finding("warning", text)
        for text in report.get("warnings", ())
    ]
    gaps = [difference["logit_gap"] for difference in (report.get("losslessness") or {}).get("differences", ())]
    if any(gap > ROUNDING[report["runtime"]["precision"]] for gap in gaps):
        text = "An output differs from plain decoding's by more than rounding explains."
        findings.append(Finding(OUTPUT_CHANGED, text, blocks=True))
    levels = report["concurrency"] if "loop" in report else ()
    if any(level["best_draft"]["same_outputs"] < level["requests"] for level in levels):
        text = "The engine's outputs differ from the plain server's, and were not checked. Measure the draft again."
        findings.append(Finding(UNCHECKED, text, blocks=True))
    findings = distinct([*findings, *others])
    return report | {"findings": list(map(asdict, findings)), "warnings": [finding.text for finding in findings]}
