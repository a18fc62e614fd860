# HANDOVER: this whole file.
# ruff: noqa: F401
from typing import Any

from eval.report.tables import describe_speculation
from eval.report.verdict import exit_code, explain_verdict, more_prompts, verdict, with_verdict
from eval.report.view import OUR_LOOP, Report
from eval.result import INCUMBENT, SIBLING


def blocking(report: dict[str, Any]) -> Any:
    return Report(report).blocking
