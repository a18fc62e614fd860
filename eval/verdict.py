# HANDOVER: this whole file.
from eval.report.verdict import exit_code, explain_verdict, verdict, with_verdict  # noqa: F401
