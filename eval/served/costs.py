"""Times an engine's rounds by depth and concurrency, and predicts a setting's speedup from them."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from statistics import median

import numpy as np

from distill import Prompt
from distill.engines.launcher import Speculation
from distill.engines.process import EngineFailed
from distill.engines.server import Wave
from eval.served.bench import EngineBench, Load, Results, Trial
from eval.served.commands import PLAIN, Setting
from eval.served.distinct import distinct
from eval.served.replay import Round

_TOKENS = 24  # Of each timed reply.
_DIGITS = 3  # Of a timed prompt's number.
_STEADY_SECONDS = 1.5  # A shorter wave is timed in three turns, if the engine starts quickly.


@dataclass(frozen=True)
class EngineCosts:
    """Holds the seconds that each request adds to the engine's work, at one concurrency and with one draft."""

    rounds: dict[int, float]  # By depth, ascending. Depth 0 is a step of the server with no draft.
    prefill: float
    plain_prefill: float

    def round(self, proposed: float) -> float:
        return float(np.interp(proposed, list(self.rounds), list(self.rounds.values())))

    def speedup(self, replies: Iterable[Iterable[Round]]) -> float:
        """Predict the speedup, prefill included, of replies that take these rounds."""
        steps = itertools.pairwise(self.rounds.items())
        # No depth adds less to a round than the draft's own step.
        draft_step = max(0.0, min((later - earlier) / (deep - shallow) for (shallow, earlier), (deep, later) in steps))
        plain = drafted = 0.0
        for rounds in map(list, replies):
            plain += self.plain_prefill + self.rounds[0] * sum(each.emitted for each in rounds)
            drafted += self.prefill + sum(self.round(each.proposed) + draft_step * each.is_cut for each in rounds)
        return plain / drafted if drafted else 1.0

    def break_even(self, depth: int, tokens: float) -> float:
        """Return the accept length at which chains of `depth` are as fast as plain decoding, over so many `tokens`."""
        saved = tokens * self.rounds[0] + self.plain_prefill - self.prefill
        return tokens * self.round(depth) / max(saved, 1e-9)

    def speedup_at(self, depth: int, accept_length: float, tokens: float) -> float:
        plain = self.plain_prefill + tokens * self.rounds[0]
        return plain / (self.prefill + tokens / accept_length * self.round(depth))


def numbered(prompts: Sequence[Prompt]) -> Iterator[Prompt]:
    """Yield prompts endlessly, each with a number written over its start, so that none can use another's prefill."""
    digits = sorted({token for prompt in prompts for token in prompt})
    for number, prompt in enumerate(distinct(prompts)):
        mark = [digits[number // len(digits) ** place % len(digits)] for place in range(min(_DIGITS, len(prompt) - 1))]
        yield (prompt[0], *mark, *prompt[1 + len(mark) :])  # Many models write nonsense without their first token.


def require_drafting(bench: EngineBench, setting: Setting, waves: Iterable[Wave]) -> None:
    """Refuse a server that was given a draft and ignores it, as some old builds do."""
    waves = list(waves)
    if any(wave.emitted > len(wave.outputs) for wave in waves) and not any(wave.counters.proposed for wave in waves):
        log = bench.commands.folder / "server.log"
        raise EngineFailed(f"The engine started with the draft, but drafted no token. See {log}.\n{bench.fix(setting)}")


def time_rounds(
    bench: EngineBench,
    drafts: Sequence[str],
    depths: Sequence[int],
    levels: Sequence[int],
    prompts: Sequence[Prompt],
    is_close: Callable[[EngineCosts], bool] = lambda _: False,
) -> dict[tuple[str, int], EngineCosts]:
    """Time whole chains of each draft at up to three of the depths, and return the costs by draft and concurrency.

    A level is timed twice more if that is cheap, or if the decision that rests on its costs `is_close`.
    """
    dtype = bench.commands.dtypes[0]
    depths = depths if len(depths) <= 3 else [depths[0], depths[2], depths[-1]]  # By default: 2, 4 and 8 rows.
    chains = {draft: [Setting(draft, Speculation(depth, dtype=dtype)) for depth in depths] for draft in drafts}
    settings = [PLAIN, *itertools.chain(*chains.values())]
    unseen = numbered(prompts)

    def turn(level: int) -> list[Load]:
        """Time the prefill, which fills the engine's cache, and then the same requests without and with rounds."""
        prefill = Load(list(itertools.islice(unseen, level)), level, 1, cached=True)
        cached = prefill._replace(steady=True)
        return [prefill, cached, cached._replace(tokens=_TOKENS)]

    def is_repeated(level: int) -> bool:
        is_cheap = bench.starts_quickly and timed[level][PLAIN][0][-1].seconds < _STEADY_SECONDS
        return is_cheap or any(is_close(_costs_of(bench, own, level, timed[level])) for own in chains.values())

    timed = dict(zip(levels, bench.run("Timing rounds", [Trial(settings, [turn(n)]) for n in levels]), strict=True))
    repeats = {level: Trial(settings, [turn(level), turn(level)]) for level in filter(is_repeated, levels)}
    again = bench.run("Timing rounds again", list(repeats.values())) if repeats else []
    for level, more in zip(repeats, again, strict=True):
        timed[level] = {setting: turns + more[setting] for setting, turns in timed[level].items()}
    return {(draft, n): _costs_of(bench, own, n, timed[n]) for n in levels for draft, own in chains.items()}


def _costs_of(bench: EngineBench, chains: Sequence[Setting], level: int, results: Results) -> EngineCosts:
    plain = median(map(round_seconds, results[PLAIN]))
    rounds = {0: plain}
    for setting in chains:
        require_drafting(bench, setting, (waves[-1] for waves in results[setting]))
        depth = setting.speculation.depth
        last = results[setting][0][-1]
        # llama.cpp drafts less near a reply's end.
        share = min(1, last.counters.proposed / max(1, last.rounds * depth)) or 1
        rounds[depth] = max(plain / 2, plain + (median(map(round_seconds, results[setting])) - plain) / share)
    plain_prefill = median(waves[0].seconds / level for waves in results[PLAIN])
    prefill = median(waves[0].seconds / level for setting in chains for waves in results[setting])
    return EngineCosts(rounds, max(prefill, plain_prefill), plain_prefill)


def round_seconds(waves: Sequence[Wave]) -> float:
    """Return the seconds of a round, from the last two waves: the same requests without rounds and with them."""
    *_, without, whole = waves
    return max(whole.seconds - without.seconds, whole.seconds / 10) / max(1, whole.rounds)
