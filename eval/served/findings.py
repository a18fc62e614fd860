# HANDOVER: this whole file.
# ruff: noqa: F401
from eval.findings import count_findings, output_findings, repetition_findings

load_findings = repetition_findings
