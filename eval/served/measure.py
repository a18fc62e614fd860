"""Measures the tuned settings on the test prompts, each beside the same server with no draft."""

import itertools
import math
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from statistics import fmean
from typing import Any

from distill import Prompt
from distill.engines.launcher import Speculation
from distill.engines.server import Wave
from eval.served.bench import EngineBench, Load, Trial
from eval.served.commands import PLAIN, Setting
from eval.served.costs import repeated
from eval.served.tune import Tuned
from eval.stats import Estimate, paired_ratio

FILL = 2  # A wave's requests for each of the server's slots, so that it runs mostly at full load.


def waves_of(prompts: Sequence[Prompt], concurrency: int, least: int = 4, fill: int = FILL) -> list[list[Prompt]]:
    """Split prompts into waves of `fill` times the concurrency.

    Prompts repeat to fill a wave, but no two waves share one, so that an interval over waves covers their choice.
    """
    size = 1 if concurrency == 1 else fill * concurrency
    count = min(len(prompts), max(least, math.ceil(len(prompts) / size)))
    return [repeated(prompts[first::count], size) for first in range(count)]


def measure_tuned(
    bench: EngineBench,
    tuned: Mapping[int, Tuned],
    chosen: Mapping[int, Setting],
    rivals: Mapping[str, Setting],
    prompts: Sequence[Prompt],
    tokens: int,
    fill: int = FILL,
) -> dict[str, Any]:
    """Return a row for each `concurrency`, and one for each of the `rivals` at the highest, under its name.

    Where the tuning chose no draft, the draft's best setting is measured all the same, to show what it would cost.
    """
    top = max(tuned)
    compared = {
        n: [PLAIN, chosen[n], each.setting, *(rivals.values() if n == top else ())] for n, each in tuned.items()
    }
    if any(setting.speculation.schedule for setting in chosen.values()):  # Where it drafts, it stands for the best.
        compared = {n: [s for s in own if s != tuned[n].setting or not tuned[n].pays] for n, own in compared.items()}
    trials = [
        Trial(list(dict.fromkeys(own)), [[Load(wave, level, tokens)] for wave in waves_of(prompts, level, fill=fill)])
        for level, own in compared.items()
    ]
    rows, found = [], {}
    for level, results in zip(compared, bench.run("Testing", trials), strict=True):
        waves = {setting: list(itertools.chain(*turns)) for setting, turns in results.items()}
        best = chosen[level] if tuned[level].pays else tuned[level].setting
        figures = {setting: _figures(bench, setting, level, waves) for setting in waves}
        counts = {"concurrency": level, "waves": len(waves[PLAIN]), "requests": len(_outputs(waves[PLAIN]))}
        rows.append(counts | figures[chosen[level]] | {"best_draft": figures[best], "baseline": figures[PLAIN]})
        for name, setting in rivals.items() if level == top else ():
            found[name] = figures[setting] | {"against_winner": asdict(_ratio(waves[best], waves[setting]))}
    return found | {"concurrency": rows}


def _figures(bench: EngineBench, setting: Setting, level: int, served: Mapping[Setting, list[Wave]]) -> dict[str, Any]:
    waves, plain = served[setting], served[PLAIN]
    rounds, outputs = sum(wave.rounds for wave in waves), _outputs(waves)
    latencies = (seconds for wave in waves for seconds in wave.latencies)
    return {
        "draft": setting.draft,
        "depth": _depth_at(setting.speculation, level),
        "speculation": asdict(setting.speculation),
        "command": shlex.join(bench.commands.of(setting)),
        "accept_length": sum(wave.emitted for wave in waves) / rounds if rounds else 1.0,
        "speedup": asdict(Estimate(1.0, 1.0, 1.0) if setting == PLAIN else _ratio(plain, waves)),
        "tokens_per_second": sum(wave.tokens for wave in waves) / sum(wave.seconds for wave in waves),
        "seconds_per_token": fmean(seconds / len(output) for seconds, output in zip(latencies, outputs, strict=True)),
        "same_outputs": sum(ours == theirs for ours, theirs in zip(outputs, _outputs(plain), strict=True)),
    }


def _depth_at(speculation: Speculation, level: int) -> int:
    return next((depth for first, last, depth in speculation.schedule if first <= level <= last), speculation.depth)


def _outputs(waves: Sequence[Wave]) -> list[list[int]]:
    return [output for wave in waves for output in wave.outputs]


def _ratio(first: Sequence[Wave], second: Sequence[Wave]) -> Estimate:
    """Return the speed of `second` over that of `first`."""
    return paired_ratio(*([(wave.seconds, wave.tokens) for wave in side] for side in (first, second)))
