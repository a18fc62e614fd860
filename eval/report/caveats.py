"""Finds what makes a report's figures differ from those of the user's own traffic."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict
from typing import Any, NamedTuple

from distill import Prompt, Sampling
from distill.data import Renderer
from distill.data.survey import loss_warnings
from distill.sampling import NO_PENALTIES
from distill.targets import Pretrained
from eval.report.leaks import count_leaks

_NOTABLE_SHARE = 0.1  # Of the rows that state a setting.


class Caveats(NamedTuple):
    warnings: list[str]
    leaked: int  # Test prompts that the draft was trained on.


def caveats(
    summary: dict[str, Any],
    sampling: Sampling,
    target: Pretrained,
    renderer: Renderer | None,
    drafts: Sequence[str],
    prompts: Sequence[Prompt],
) -> Caveats:
    """Look for caveats. `summary` is the content of data.json, and the report is about the first of `drafts`."""
    leaks = {draft: count_leaks(draft, prompts, renderer) if renderer else 0 for draft in drafts}
    found = [
        f"{count} of the {len(prompts)} test prompts were in the training data of "
        f"{draft if len(drafts) > 1 else 'the draft'}, so its figures are too high. Test it on other prompts."
        for draft, count in leaks.items()
        if count
    ]
    for part in filter(None, (summary, summary.get("eval"))):
        found += _other_sampling(part.get("sampling", {}), sampling)
        found += loss_warnings(part)
    found += target_warnings(target, renderer)
    return Caveats(list(dict.fromkeys(found)), next(iter(leaks.values()), 0))


def with_caveats(report: dict[str, Any], found: Caveats) -> dict[str, Any]:
    return report | {"warnings": [*report["warnings"], *found.warnings], "prompts_trained_on": found.leaked}


def _other_sampling(logged: dict[str, dict[str, int]], sampling: Sampling) -> Iterator[str]:
    ours = NO_PENALTIES | ({"temperature": 0} if sampling.greedy else asdict(sampling) | {"min_p": 0})
    for name in sorted(logged.keys() & ours.keys()):
        same = (ours[name], -1) if name == "top_k" and not sampling.top_k else (ours[name],)  # -1 also means none.
        others = {value: rows for value, rows in logged[name].items() if float(value) not in same}
        if sum(others.values()) >= _NOTABLE_SHARE * sum(logged[name].values()):
            value = max(others, key=others.__getitem__)
            fix = f"Set sampling.{name}={value}." if name in asdict(sampling) else "Draftsmith does not apply it."
            yield f"The logs have {name} {value} in {others[value]} rows, and this run has {ours[name]:g}. {fix}"


def target_warnings(target: Pretrained, renderer: Renderer | None) -> Iterator[str]:
    for name, value in target.default_penalties.items():
        fix = f"Send {name}={NO_PENALTIES[name]} with your requests, or expect a lower accept length."
        yield f"The target's defaults have a {name} of {value}, which engines apply and these figures leave out. {fix}"
    if renderer and (warning := renderer.stop_warning):
        yield warning
