"""Times an engine's rounds by depth and concurrency, and forecasts from them whether a draft can pay there."""

import itertools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from statistics import median
from typing import Any

from distill import Prompt
from distill.engines.launch import Speculation
from distill.engines.process import EngineFailed
from distill.engines.waves import Wave
from eval.costs import RoundCosts
from eval.served.bench import EngineBench, Load, Results, Trial
from eval.served.commands import PLAIN, Setting
from eval.served.distinct import number_prompts

_TOKENS = 24  # Of each timed reply.
_STEADY_SECONDS = 1.5  # A shorter wave is timed in three turns, if the engine starts quickly.
_WORTH_TRAINING = 1.05
_NOISE = 1.2  # A forecast from one turn per depth can be off by this factor.


def engine_costs(
    bench: EngineBench,
    drafts: Sequence[str],
    depths: Sequence[int],
    levels: Sequence[int],
    prompts: Sequence[Prompt],
    is_close: Callable[[RoundCosts], bool] = lambda _: False,
) -> dict[tuple[str, int], RoundCosts]:
    """Time whole chains of each draft at up to three of the depths, and return the costs by draft and concurrency.

    They are the seconds that each request adds to the engine's work. A level is timed twice more if that is cheap, or
    if the decision that rests on its costs `is_close`.
    """
    dtype = bench.commands.dtypes[0]
    if len(depths) > 3:
        depths = [depths[0], depths[2], depths[-1]]  # By default: 2, 4 and 8 rows.
    chains = {draft: [Setting(draft, Speculation(depth, dtype=dtype)) for depth in depths] for draft in drafts}
    settings = [PLAIN, *itertools.chain(*chains.values())]
    unseen = number_prompts(prompts)
    own_share = 1 - sum(bench.warm_lengths(prompts)) / sum(map(len, prompts))  # Those prompts are all read cold.

    def new_turn(level: int) -> list[Load]:
        """Time the prefill, which fills the engine's cache, and then the same requests without and with rounds."""
        prefill = Load(list(itertools.islice(unseen, level)), level, 1, cached=True)
        cached = prefill._replace(steady=True)
        return [prefill, cached, cached._replace(tokens=_TOKENS)]

    def derive(draft: str, level: int) -> RoundCosts:
        for setting in chains[draft]:
            require_drafting(bench, setting, (waves[-1] for waves in timed[level][setting]))
        cold = _derive_costs(timed[level], chains[draft], level)
        return replace(cold, plain_prefill=own_share * cold.plain_prefill, prefill=own_share * cold.prefill)

    def needs_repeat(level: int) -> bool:
        longest_wave = timed[level][PLAIN][0][-1]
        is_cheap = bench.starts_quickly and longest_wave.seconds < _STEADY_SECONDS
        return is_cheap or any(is_close(derive(draft, level)) for draft in drafts)

    trials = [Trial(settings, [new_turn(level)]) for level in levels]
    timed = dict(zip(levels, bench.run("Timing rounds", trials), strict=True))
    if repeated := list(filter(needs_repeat, levels)):
        trials = [Trial(settings, [new_turn(level), new_turn(level)]) for level in repeated]
        for level, more in zip(repeated, bench.run("Timing rounds again", trials), strict=True):
            timed[level] = {setting: turns + more[setting] for setting, turns in timed[level].items()}
    return {(draft, level): derive(draft, level) for level in levels for draft in drafts}


def _derive_costs(results: Results, chains: Sequence[Setting], level: int) -> RoundCosts:
    plain = median(map(round_seconds, results[PLAIN]))
    rounds = {}
    for setting in chains:
        depth = setting.speculation.depth
        last = results[setting][0][-1]
        # llama.cpp drafts less near a reply's end.
        share = min(1, last.counters.proposed / max(1, last.rounds * depth)) or 1
        rounds[depth] = max(plain / 2, plain + (median(map(round_seconds, results[setting])) - plain) / share)
    plain_prefill = median(waves[0].seconds / level for waves in results[PLAIN])
    prefill = median(waves[0].seconds / level for setting in chains for waves in results[setting])
    return RoundCosts(plain=plain, rounds=rounds, plain_prefill=plain_prefill, prefill=max(prefill, plain_prefill))


def round_seconds(waves: Sequence[Wave]) -> float:
    """Return the seconds of a round, from the last two waves: the same requests without rounds and with them."""
    *_, without, whole = waves
    return max(whole.seconds - without.seconds, whole.seconds / 10) / max(1, whole.rounds)


def require_drafting(bench: EngineBench, setting: Setting, waves: Iterable[Wave]) -> None:
    """Refuse a server that was given a draft and ignores it, as some old builds do."""
    waves = list(waves)
    if any(wave.emitted > len(wave.outputs) for wave in waves) and not any(wave.counters.proposed for wave in waves):
        log = bench.commands.folder / "server.log"
        raise EngineFailed(f"The engine started with the draft, but drafted no token. See {log}.\n{bench.fix(setting)}")


def level_plan(concurrency: int, costs: RoundCosts, acceptance: float, tokens: int) -> dict[str, Any]:
    """Return the plan's figures for replies of so many `tokens`, if each token is accepted at the rate `acceptance`."""
    rows: list[dict[str, Any]] = []
    for depth, seconds in costs.rounds.items():
        expected = sum(acceptance**place for place in range(depth + 1))
        rows.append(
            {
                "depth": depth,
                "round_seconds": concurrency * seconds,
                "accept_length": expected,
                "break_even": costs.break_even(depth, tokens),
                "speedup": costs.speedup(depth, expected, tokens),
            }
        )
    best = max(rows, key=lambda row: row["speedup"])
    return {
        "concurrency": concurrency,
        "plain_seconds": concurrency * costs.plain,
        "depths": rows,
        "best": best,
        "can_pay": best["speedup"] >= _WORTH_TRAINING,
    }


def is_close_call(costs: RoundCosts, acceptance: float, tokens: int) -> bool:
    """Return whether noise in these costs could turn the plan's yes into a no, or its no into a yes."""
    speedup = level_plan(1, costs, acceptance=acceptance, tokens=tokens)["best"]["speedup"]
    return bool(1 / _NOISE < speedup / _WORTH_TRAINING < _NOISE)
