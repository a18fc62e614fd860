"""Fills in what earlier releases did not store, so that the rest of the code sees the present fields only.

The files themselves stay as they are: `distill.run.folder.read_stored` calls `upgrade` on what it has read.

Three things that old runs need are no fields, and live with the code that they must equal: the split in
`distill.data.splitting.by_opening`, the settings' hashes and `absent` values in `conf`, and the earlier key of fetched
replies in `train.data.reply_server`.
"""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

from distill import Finding, UserError, read_json
from distill.data import Conversation, Renderer, assign_groups
from distill.drafters.tables import ORIGIN_FILE
from distill.findings import OUTPUT_CHANGED, ROUNDING, UNCHECKED, distinct
from distill.targets import Pretrained

Record = dict[str, Any]

_ENGINE_UNCHECKED = Finding(
    UNCHECKED,
    "The engine's outputs differ from the plain server's, and were not checked. Measure the draft again.",
    blocks=True,
)
# The first release did not store what its user had set. So its runs need a list of what the shipped experiments have
# changed since, as key, old value and new value.
_RETUNED: list[tuple[str, Any, Any]] = [
    ("data.limit", 512, 700),
    ("data.limit", 3072, 6720),
    ("drafter.depth", 7, 3),
    ("drafter.vocab_size", 4096, 32000),
    ("eval.depths", [3, 5], [7]),
    ("eval.limit", 100, 48),
    ("eval.lookup", False, True),
    ("replies.max_new_tokens", 2048, None),
    ("run.minutes", None, 58.0),
    ("select.evaluations", 3, 1),
    ("select.evaluations", 3, 2),
    ("select.finalists", 2, 1),
    ("train.batch_size", 16, 8),
    ("train.batch_size", 256, 8),
    ("train.chunk", 2048, 512),
    ("train.decay", 0.7, 0.5),
    ("train.epochs", 3.0, 3.5),
    ("train.epochs", 3.5, 3.0),
    ("train.greedy_temperature", 0.5, 1.0),
    ("train.lr", 0.0006, None),
    ("train.lr", 0.006, None),
    ("train.max_anchors", 512, None),
    ("train.micro_batch_anchors", 2048, None),
    ("train.micro_batch_tokens", 8192, 4096),
    ("train.weight_decay", 0.1, 0.0),
]


def upgrade(
    name: str,
    record: Record,
    folder: Path | None = None,
    *,
    target: Pretrained | None = None,
    findings: Iterable[Finding] = (),
) -> Record:
    """Return the content of the stored file `name`, or one of its lines, with every field of the present format.

    Three things are not in the file itself. The shape of a selected draft comes from the other files around its
    `folder`, `stop_tokens` from the `target`, and a report that has no findings also gets these `findings`.
    """
    if target and name in ("settings.json", "report.json", ORIGIN_FILE):
        record = {"stop_tokens": sorted(target.declared_stop_tokens)} | record  # The tokenizer's EOS ended no reply.
    if name == "settings.json":
        return _upgrade_settings(record)
    if name == "report.json":
        return _upgrade_report(record, findings)
    if name == "data.json":
        return _upgrade_summary(record)
    if name == "prompts.json" and "summary" in record.get("kept", {}):
        return record | {"kept": record["kept"] | {"summary": _upgrade_summary(record["kept"]["summary"])}}
    if name == "samples.jsonl":
        return _upgrade_sample(record)
    if name == "selection.json" and folder:
        return _upgrade_selection(record, folder)
    if name == ORIGIN_FILE and folder:
        return _upgrade_origin(record, folder)
    return record


def upgrade_prompts(prompts: Sequence[Conversation], renderer: Renderer) -> list[Conversation]:
    """Number the conversations of held-out prompts that were stored without those numbers."""
    are_numbered = all(prompt.group is not None for prompt in prompts)
    return list(prompts) if are_numbered else assign_groups(prompts, renderer)


def was_retuned(settings: Record, key: str, old: Any, new: Any) -> bool:
    """Return whether a shipped experiment has changed this value since the first release stored the run."""
    return "runtime.training_precision" not in settings["config"] and (key, old, new) in _RETUNED


def needs_measuring_again(report: Record) -> bool:
    """Return whether an upgraded report lacks a check that only a new measurement can make."""
    return asdict(_ENGINE_UNCHECKED) in report["findings"]


def _upgrade_settings(settings: Record) -> Record:
    """Mark a run that stored no `given`, which keeps its own split of the prompts.

    Its user's choices are unknown, or are only in `overrides`. Those are in Hydra's syntax, so `conf` reads them.
    """
    unknown: Record = {"given": [], "presets": None, "overrides": None, "derived": None}

    return unknown | settings | {"splits_by_opening": "given" not in settings}


def _upgrade_report(report: Record, others: Iterable[Finding]) -> Record:
    """Give a report the findings that its own fields show."""
    if "findings" in report:
        return report
    findings = []
    for text in report.get("warnings", ()):
        is_leak = "were in the training data" in text
        findings.append(Finding("trained_on_test" if is_leak else "warning", text, blocks=is_leak))
    differences = (report.get("losslessness") or {}).get("differences", ())
    if any(difference["logit_gap"] > ROUNDING[report["runtime"]["precision"]] for difference in differences):
        text = "An output differs from plain decoding's by more than rounding explains."
        findings.append(Finding(OUTPUT_CHANGED, text, blocks=True))
    levels = report["concurrency"] if "loop" in report else ()
    if any(level["best_draft"]["same_outputs"] < level["requests"] for level in levels):
        findings.append(_ENGINE_UNCHECKED)
    findings = distinct([*findings, *others])
    return report | {"findings": list(map(asdict, findings)), "warnings": [finding.text for finding in findings]}


def _upgrade_summary(summary: Record) -> Record:
    """Count the rows by their sampling settings, as far as the counts of each temperature tell."""
    if summary.get("eval"):
        summary = summary | {"eval": _upgrade_summary(summary["eval"])}
    if "sampling_settings" in summary or "sampling" not in summary:
        return summary
    counts = summary["sampling"].get("temperature", {})
    stated = [{"temperature": float(value), "rows": rows} for value, rows in counts.items()]
    unstated = {"rows": max(0, summary.get("kept", 0) - sum(counts.values()))}
    return summary | {"sampling_settings": [*stated, unstated]}


def _upgrade_sample(row: Record) -> Record:
    row = {"category": None, "source": None} | row
    if "weight" in row:
        return row
    return row | {"conversation": None, "weight": 1.0}  # Its `conversation` only numbered the rows of the data.


def _upgrade_selection(selection: Record, run: Path) -> Record:
    if "min_confidence" not in selection:
        settings = read_json(run / "settings.json") if (run / "settings.json").exists() else {}
        selection = selection | {"min_confidence": settings.get("config", {}).get("eval.min_confidence", 0.0)}
    return {"nodes": 0, "lookup_weights": {}} | selection


def _upgrade_origin(origin: Record, draft: Path) -> Record:
    """Give a run's best/ the shape that only the run's selection.json has."""
    if "selected" in origin or draft.name != "best":
        return origin
    with suppress(UserError, KeyError):  # The folder may have been copied without its run.
        selection = _upgrade_selection(read_json(draft.parent / "selection.json"), draft.parent)
        return origin | {"selected": {key: selection[key] for key in ("depth", "nodes", "min_confidence")}}
    return origin
