"""Records what a draft was trained for and what it is measured on, and warns where the two differ."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict
from importlib.metadata import version
from pathlib import Path
from typing import Any

from distill import Finding, without_prose, write_json
from distill.drafters import LOOKUP, open_draft
from distill.drafters.tables import ORIGIN_FILE
from distill.run.folder import read_metrics
from distill.run.origin import full_name, origin_of
from distill.targets import Pretrained
from distill.targets.ends import PARTIAL
from distill.targets.support import FAST, GENERAL
from eval.measure import Bench
from eval.result import Conditions

_FORMAT_VERSION = 1
_CURVE_POINTS = 300


def setting(bench: Bench) -> dict[str, Any]:
    """Describe the target, sampling, chat template, runtime and library versions that `bench` decodes with."""
    pretrained = bench.target.pretrained
    renderer = bench.renderer
    return {
        "target": full_name(pretrained),
        "revision": pretrained.revision,
        "fingerprint": pretrained.fingerprint,
        "stop_tokens": sorted(pretrained.stop_tokens),
        "sampling": asdict(bench.sampling),
        "template": renderer and renderer.key,
        "template_args": renderer and without_prose(renderer.template.options),
        "runtime": bench.target.runtime.describe(),
        "versions": {name: version(name) for name in ("torch", "transformers")},
    }


def write_origin(folder: Path, bench: Bench, longest_document: int, **others: Any) -> None:
    record = {"format_version": _FORMAT_VERSION, "longest_document": longest_document} | setting(bench)
    write_json(folder / ORIGIN_FILE, record | others)


def conditions_of(bench: Bench, draft: str) -> Conditions:
    """Describe a draft, and what it is measured on."""
    now = setting(bench)
    pretrained, config = (None, {}) if draft == LOOKUP else open_draft(draft)
    folder = Path(pretrained.name if pretrained else "").expanduser()
    identity = (
        {"architectures": config.get("architectures"), "fingerprint": pretrained.fingerprint} if pretrained else None
    )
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
        for text in mismatches(_with_stops(origin_of(name), bench.target.pretrained), setting(bench), longest):
            yield Finding("trained_otherwise", f"{name}: {text}" if len(drafts) > 1 else text)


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
