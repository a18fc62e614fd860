"""Measures the tuned settings on the test prompts, each beside the same server with no draft."""

import itertools
import shlex
from collections.abc import Mapping, Sequence

from distill.data import Conversation
from distill.engines.launcher import Speculation
from eval.served.bench import EngineBench, Load, Trial
from eval.served.commands import PLAIN, Setting
from eval.served.levels import FILL, Level, Served, waves_of
from eval.served.tune import Tuned


def measure_tuned(
    bench: EngineBench,
    tuned: Mapping[int, Tuned],
    chosen: Mapping[int, Setting],
    *,
    rivals: Mapping[str, Setting],
    prompts: Sequence[Conversation],
    tokens: int,
    fill: int = FILL,
) -> list[Level]:
    """Measure each concurrency, and the `rivals` at the highest.

    Where the tuning chose no draft, the draft's best setting is measured all the same, to show what it would cost.
    """
    best = {level: chosen[level] if each.pays else each.setting for level, each in tuned.items()}
    others = {level: rivals if level == max(tuned) else {} for level in tuned}
    requests = {level: waves_of(prompts, level, fill=fill) for level in tuned}
    trials = [
        Trial(
            list(dict.fromkeys([PLAIN, chosen[level], best[level], *others[level].values()])),
            [[Load([each.prompt for each in wave], level, tokens)] for wave in requests[level]],
        )
        for level in tuned
    ]
    levels = []
    for level, results in zip(tuned, bench.run("Testing", trials), strict=True):
        served = {
            setting: Served(
                waves=list(itertools.chain(*turns)),
                depth=_depth_at(setting.speculation, level),
                draft=setting.draft,
                speculation=setting.speculation,
                command=shlex.join(bench.commands.of(setting)),
            )
            for setting, turns in results.items()
        }
        levels.append(
            Level(
                concurrency=level,
                requests=requests[level],
                plain=served[PLAIN],
                chosen=served[chosen[level]],
                best=served[best[level]],
                rivals={role: served[setting] for role, setting in others[level].items()},
            )
        )
    return levels


def _depth_at(speculation: Speculation, level: int) -> int:
    return next((depth for first, last, depth in speculation.schedule if first <= level <= last), speculation.depth)
