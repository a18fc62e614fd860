"""Records what a draft was trained for and what it is measured on, and warns where the two differ."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict, replace
from importlib.metadata import version
from pathlib import Path
from typing import Any

from distill import Finding, without_prose, write_json
from distill.drafters import LOOKUP, open_draft
from distill.drafters.tables import ORIGIN_FILE
from distill.files import FORMAT_VERSION
from distill.run import RunFolder
from distill.run.origin import full_name, origin_of
from distill.targets.lora import adapters_of
from distill.targets.partial import PARTIAL
from eval.inputs import Inputs
from eval.result import Conditions

_CURVE_POINTS = 300


def describe_setting(inputs: Inputs) -> dict[str, Any]:
    """Describe the target, sampling, chat template, runtime and library versions that a job decodes with."""
    pretrained = inputs.pretrained
    adapters = {name: adapter.place for name, adapter in adapters_of(pretrained).items()}
    return ({"adapters": adapters} if adapters else {}) | {
        "target": full_name(pretrained),
        "revision": pretrained.revision,
        "fingerprint": pretrained.fingerprint,
        "stop_tokens": sorted(pretrained.stop_tokens),
        "sampling": asdict(inputs.config.sampling),
        "template": inputs.renderer.key,
        "template_args": without_prose(inputs.renderer.template.options),
        "runtime": inputs.ends.runtime.describe(),
        "versions": {name: version(name) for name in ("torch", "transformers")},
    }


def write_origin(folder: Path, inputs: Inputs, longest_document: int, **others: Any) -> None:
    """Record with a draft what it was trained for."""
    record = {"format_version": FORMAT_VERSION, "longest_document": longest_document} | describe_setting(inputs)
    write_json(folder / ORIGIN_FILE, record | others)


def describe_conditions(inputs: Inputs, draft: str) -> Conditions:
    """Describe a draft, and what it is measured on."""
    config = inputs.config
    now = describe_setting(inputs)
    conditions = Conditions(
        draft=draft,
        target={"model": now["target"], "revision": now["revision"], "fingerprint": now["fingerprint"]},
        sampling=config.sampling,
        max_new_tokens=config.eval.max_new_tokens,
        min_confidence=config.eval.min_confidence,
        block_verification=config.eval.block_verification,
        **{key: now[key] for key in ("stop_tokens", "template", "template_args", "runtime", "versions")},
    )
    if draft == LOOKUP:
        return conditions
    pretrained, fields = open_draft(draft)
    folder = Path(pretrained.name).expanduser()
    return replace(
        conditions,
        draft_identity={"architectures": fields.get("architectures"), "fingerprint": pretrained.fingerprint},
        trained_for=origin_of(draft),
        training_curve=_curve(folder.parent) if folder.name == "best" else [],
    )


def draft_findings(inputs: Inputs, drafts: Sequence[str], longest: int) -> Iterator[Finding]:
    """Say where the drafts are measured otherwise than they were trained. `longest` is the longest text's length."""
    for name in drafts:
        for text in mismatches(origin_of(name, inputs.pretrained) or {}, describe_setting(inputs), longest):
            yield Finding("trained_otherwise", f"{name}: {text}" if len(drafts) > 1 else text)


def mismatches(then: dict[str, Any], now: dict[str, Any], longest: int) -> Iterator[str]:
    new_weights = now["fingerprint"]
    old_weights = then.get("fingerprint", new_weights)
    if old_weights != new_weights and old_weights.startswith(PARTIAL) == new_weights.startswith(PARTIAL):
        yield f"The draft was trained for other target weights ({then.get('target')}). Refresh it with drafter.init."
    if (stops := then.get("stop_tokens")) and stops != now.get("stop_tokens", stops):
        yield f"The draft was trained on replies that end at the tokens {stops}, and now {now['stop_tokens']} end them."
    if missing := then.get("adapters", {}).keys() - now.get("adapters", {}).keys():
        yield f"The draft was trained for {len(missing)} adapters that are not in target.adapters."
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
    keys = "step", "train/loss", "select/accept_length", "select/predicted_accept_length"
    rows = [row for row in RunFolder(run).metrics() if "train/loss" in row]
    stride = max(1, len(rows) // _CURVE_POINTS)
    kept = (row for index, row in enumerate(rows) if index % stride == 0 or "select/accept_length" in row)
    return [{key: row[key] for key in keys if key in row} for row in kept]
