"""Measures servers on the test prompts, each beside the one with no draft: tuned ones, or ones that are running."""

import itertools
import shlex
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from distill import Prompt
from distill.data import Conversation
from distill.engines.launch import Speculation
from distill.engines.waves import Wave
from eval.served.bench import GIVEN_DRAFT, EngineBench, Load, Results, RunningServers, Trial, WaveSender
from eval.served.commands import PLAIN, Setting
from eval.served.levels import FILL, Requests, Served, ServedLevel, split_into_waves
from eval.served.tune import Tuned

_LEAST_RUNNING_WAVES = 3


@dataclass(frozen=True)
class _LevelPlan:
    """Names the waves of one `ServedLevel`, and the setting behind each of its servers."""

    concurrency: int
    requests: Sequence[Requests]
    plain: Setting | None
    chosen: Setting
    best: Setting
    rivals: Mapping[str, Setting] = field(default_factory=dict)

    def trial(self, tokens: int, warm_lengths: Callable[[Sequence[Prompt]], Sequence[int]] = lambda _: ()) -> Trial:
        settings = [self.plain, self.chosen, self.best, *self.rivals.values()]
        waves = [[each.prompt for each in wave] for wave in self.requests]
        turns = [[Load(wave, self.concurrency, tokens, prefixes=warm_lengths(wave))] for wave in waves]
        return Trial([setting for setting in dict.fromkeys(settings) if setting is not None], turns)


def measure_tuned(
    bench: EngineBench,
    tuned: Mapping[int, Tuned],
    chosen: Mapping[int, Setting],
    *,
    rivals: Mapping[str, Setting],
    prompts: Sequence[Conversation],
    tokens: int,
    fill: int = FILL,
) -> list[ServedLevel]:
    """Measure each concurrency, and the `rivals` at the highest.

    Where the tuning chose no draft, the draft's best setting is measured all the same, to show what it would cost.
    """

    def describe(setting: Setting, concurrency: int, waves: list[Wave]) -> Served:
        return Served(
            waves=waves,
            depth=_scheduled_depth(setting.speculation, concurrency),
            draft=setting.draft,
            speculation=setting.speculation,
            command=shlex.join(bench.commands.command(setting)),
        )

    plans = [
        _LevelPlan(
            concurrency=concurrency,
            requests=split_into_waves(prompts, concurrency, fill=fill),
            plain=PLAIN,
            chosen=chosen[concurrency],
            best=chosen[concurrency] if each.pays else each.setting,
            rivals=rivals if concurrency == max(tuned) else {},
        )
        for concurrency, each in tuned.items()
    ]
    return _measure_levels(bench, plans, tokens=tokens, describe=describe)


def measure_running(
    servers: RunningServers,
    prompts: Sequence[Conversation],
    concurrency: Sequence[int],
    *,
    draft: str | None,
    depth: int | None,
) -> list[ServedLevel]:
    """Measure each concurrency that the servers have slots for. With no `depth`, lone requests' counters give it."""
    servers.require_roles([each.prompt for each in prompts])
    plans = [
        _LevelPlan(
            concurrency=count,
            requests=split_into_waves(prompts, count, least=_LEAST_RUNNING_WAVES),
            plain=PLAIN if servers.plain else None,
            chosen=GIVEN_DRAFT,
            best=GIVEN_DRAFT,
        )
        for count in servers.usable_levels(concurrency)
    ]
    tokens = servers.drafting.max_new_tokens
    levels = _measure_levels(servers, plans, tokens=tokens, describe=lambda _, __, waves: Served(waves))
    depth = depth or servers.drafting.depth(levels[0].best.waves)
    drafted = [replace(level.best, draft=draft, depth=depth) for level in levels]
    return [replace(level, chosen=each, best=each) for level, each in zip(levels, drafted, strict=True)]


def _measure_levels(
    sender: WaveSender,
    plans: Sequence[_LevelPlan],
    *,
    tokens: int,
    describe: Callable[[Setting, int, list[Wave]], Served],
) -> list[ServedLevel]:
    """Send every wave to each server in turn. `describe` adds what is known of a server to its waves at one level.

    If prefixes are warm, each level is also measured with cold ones.
    """

    def level_of(plan: _LevelPlan, result: Results) -> ServedLevel:
        served = {
            setting: describe(setting, plan.concurrency, list(itertools.chain(*turns)))
            for setting, turns in result.items()
        }
        return ServedLevel(
            concurrency=plan.concurrency,
            requests=plan.requests,
            plain=None if plan.plain is None else served[plan.plain],
            chosen=served[plan.chosen],
            best=served[plan.best],
            rivals={role: served[setting] for role, setting in plan.rivals.items()},
        )

    trials = [plan.trial(tokens, sender.warm_lengths) for plan in plans]
    is_warm = any(load.prefixes for trial in trials for (load,) in trial.turns)
    cold = [replace(plan, rivals={}) for plan in plans] if is_warm else []
    results = sender.run("Testing", [*trials, *(plan.trial(tokens) for plan in cold)])
    levels = list(map(level_of, plans, results))
    colds = list(map(level_of, cold, results[len(plans) :]))
    return [replace(level, cold=other) for level, other in zip(levels, colds, strict=True)] if cold else levels


def _scheduled_depth(speculation: Speculation, concurrency: int) -> int:
    for first, last, depth in speculation.schedule:
        if first <= concurrency <= last:
            return depth
    return speculation.depth
