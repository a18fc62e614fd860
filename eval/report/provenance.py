"""Records what a draft was trained for and what it is measured on, and warns where the two differ."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from importlib.metadata import version
from pathlib import Path
from typing import Any

from distill import Finding, read_json, without_prose, write_json
from distill.drafters import LOOKUP, open_draft
from distill.drafters.tables import ORIGIN_FILE
from distill.job.folder import read_metrics, read_settings
from distill.targets import Pretrained
from distill.targets.ends import PARTIAL, Ends
from distill.targets.support import FAST, GENERAL
from eval.measure import Bench
from eval.report.upgrade import with_findings
from eval.result import Conditions

_FORMAT_VERSION = 1
_CURVE_POINTS = 300


def setting(bench: Bench) -> dict[str, Any]:
    """Describe the target, sampling, chat template, runtime and library versions that `bench` decodes with."""
    source = bench.target.source
    renderer = bench.renderer
    return {
        "target": _full_name(source),
        "revision": source.revision,
        "fingerprint": source.fingerprint,
        "stop_tokens": sorted(source.stop_tokens),
        "sampling": asdict(bench.sampling),
        "template": renderer and renderer.key,
        "template_args": renderer and without_prose(renderer.template.options),
        "runtime": bench.target.runtime.describe(),
        "versions": {name: version(name) for name in ("torch", "transformers")},
    }


def write_origin(folder: Path, bench: Bench, longest_document: int, **others: Any) -> None:
    record = {"format_version": _FORMAT_VERSION, "longest_document": longest_document} | setting(bench)
    write_json(folder / ORIGIN_FILE, record | others)


def record_selection(folder: Path, selection: dict[str, Any]) -> None:
    """Store the selected shape and the calibration with the draft, so that they travel with the draft's folder."""
    shape = {key: selection[key] for key in ("depth", "nodes", "min_confidence")}
    record = {"selected": shape, "lookup_weights": selection.get("lookup_weights", {})}
    write_json(folder / ORIGIN_FILE, (origin_of(str(folder)) or {}) | record, is_model=True)


def origin_of(draft: str) -> dict[str, Any] | None:
    """Return the record of what a draft was trained for, or None for prompt lookup or a draft trained elsewhere."""
    path = None if draft == LOOKUP else open_draft(draft)[0].file(ORIGIN_FILE)
    return read_json(path, _FORMAT_VERSION) if path else None


def fingerprint_of(draft: str) -> str:
    return draft if draft == LOOKUP else open_draft(draft)[0].fingerprint


def run_report(draft: str, elsewhere: str | None = None) -> tuple[Path | None, dict[str, Any]]:
    """Return the folder and report of the draft's run, or of `elsewhere`, if the report is about these very weights."""
    if draft == LOOKUP or not (elsewhere or Path(draft).expanduser().is_dir()):
        return None, {}
    source = open_draft(draft)[0]
    folder = Path(elsewhere).expanduser() if elsewhere else Path(source.name).expanduser().absolute().parent
    path = folder / "report.json"
    report = read_json(path, _FORMAT_VERSION) if os.access(path, os.R_OK) else {}  # It is as private as the prompts.
    about = (report.get("draft_identity") or {}).get("fingerprint")
    return (folder, with_findings(report)) if about and about == source.fingerprint else (None, {})


def is_on(report: dict[str, Any], target: Pretrained) -> bool:
    """Return whether a report was measured on this target. A hub id counts by name, to spare downloading it."""
    measured = report["target"]
    is_named = (measured["model"], measured["revision"]) == (_full_name(target), target.revision)
    is_remote = not Path(target.name).expanduser().is_dir()
    if measured["fingerprint"].startswith(PARTIAL):
        target = Ends(target.name, target.revision, target.trust_remote_code)
    is_same = (is_named and is_remote) or measured["fingerprint"] == target.fingerprint
    return is_same and has_same_stops(report, target)


def has_same_stops(record: dict[str, Any], target: Pretrained) -> bool:
    """Return whether a record was made with the target's stop tokens. One that lists none used those declared."""
    return set(record.get("stop_tokens", target.declared_stop_tokens)) == target.stop_tokens


def _full_name(source: Pretrained) -> str:
    local = Path(source.name).expanduser()
    return str(local.absolute()) if local.is_dir() else source.name


def conditions_of(bench: Bench, draft: str) -> Conditions:
    """Describe a draft, and what it is measured on."""
    now = setting(bench)
    source, config = (None, {}) if draft == LOOKUP else open_draft(draft)
    folder = Path(source.name if source else "").expanduser()
    identity = {"architectures": config.get("architectures"), "fingerprint": source.fingerprint} if source else None
    path = GENERAL if bench.target.is_general else FAST
    return Conditions(
        draft=draft,
        target={"model": now["target"], "revision": now["revision"], "fingerprint": now["fingerprint"]},
        sampling=bench.sampling,
        max_new_tokens=bench.max_new_tokens,
        min_confidence=bench.min_confidence,
        block_verification=bench.block_verification,
        draft_identity=identity,
        trained_for=origin_of(draft),
        target_path=path if bench.target.has_layers else None,
        with_images=bool(bench.target.images),
        training_curve=_curve(folder.parent) if folder.name == "best" else [],
        **{key: now[key] for key in ("stop_tokens", "template", "template_args", "runtime", "versions")},
    )


def draft_findings(bench: Bench, drafts: Sequence[str], longest: int) -> Iterator[Finding]:
    """Say where the drafts are measured otherwise than they were trained. `longest` is the longest text's length."""
    for name in drafts:
        for text in mismatches(_with_stops(origin_of(name), bench.target.source), setting(bench), longest):
            yield Finding("trained_otherwise", f"{name}: {text}" if len(drafts) > 1 else text)


def names_of(drafts: Sequence[str]) -> dict[str, str]:
    """Name drafts by the overrides in which their runs differ. One that this does not tell apart gets no name."""
    runs = {draft: Path(open_draft(draft)[0].name).expanduser().parent for draft in drafts if draft != LOOKUP}
    known = {draft: record["overrides"] for draft, run in runs.items() if "overrides" in (record := read_settings(run))}
    differing = {
        draft: " ".join(
            each
            for each in own
            if not each.startswith("run.dir=") and not all(each in other for other in known.values())
        )
        for draft, own in known.items()
    }
    return {draft: name for draft, name in differing.items() if name and list(differing.values()).count(name) == 1}


def _with_stops(origin: dict[str, Any] | None, target: Pretrained) -> dict[str, Any]:
    return {"stop_tokens": sorted(target.declared_stop_tokens)} | origin if origin else {}


def mismatches(then: dict[str, Any], now: dict[str, Any], longest: int) -> Iterator[str]:
    weights = then.get("fingerprint", now["fingerprint"]), now["fingerprint"]
    if weights[0] != weights[1] and weights[0].startswith(PARTIAL) == weights[1].startswith(PARTIAL):
        yield f"The draft was trained for other target weights ({then.get('target')}). Refresh it with drafter.init."
    if (stops := then.get("stop_tokens")) and stops != now.get("stop_tokens", stops):
        yield f"The draft was trained on replies that end at the tokens {stops}, and now {now['stop_tokens']} end them."
    if then.get("template", now["template"]) != now["template"]:
        yield f"The draft was trained with another chat template or other arguments ({then.get('template_args')})."
    greedy = not now["sampling"]["temperature"] and not then.get("sampling", {}).get("temperature")
    sampling = {} if greedy else now["sampling"]
    pairs = {key: (then.get("sampling", {}).get(key), value) for key, value in sampling.items()}
    pairs |= {key: (then.get("runtime", {}).get(key), now["runtime"][key]) for key in ("device", "precision")}
    pairs |= {key: (then.get("versions", {}).get(key), value) for key, value in now["versions"].items()}
    for key, (old, new) in pairs.items():
        if old is not None and old != new:
            yield f"The draft was trained with {key} {old}, and is measured with {new}."
    if longest > 1.5 * then.get("longest_document", longest):
        yield f"The draft was trained on at most {then['longest_document']} tokens, and is measured on up to {longest}."


def _curve(run: Path) -> list[dict[str, float]]:
    """Read the training curve from a run's metrics.jsonl, thinned for plotting but with every evaluation kept."""
    path = run / "metrics.jsonl"
    keys = ("step", "train/loss", "select/accept_length", "select/predicted_accept_length")
    rows = [row for row in read_metrics(path) if "train/loss" in row]
    stride = max(1, len(rows) // _CURVE_POINTS)
    kept = (row for index, row in enumerate(rows) if index % stride == 0 or "select/accept_length" in row)
    return [{key: row[key] for key in keys if key in row} for row in kept]
