"""Finds a draft's fastest setting in an engine, at each concurrency.

Replayed rounds times their measured cost rank every depth, confidence cut and use of lookup. A few of the best, and the
options that a replay cannot judge, then serve real requests beside the server with no draft.
"""

import itertools
from collections.abc import Container, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from statistics import fmean
from typing import Any

from distill import Prompt, digest, log, require
from distill.drafters import LOOKUP, open_draft
from distill.engines.launcher import Speculation
from distill.engines.server import Wave
from eval.served.bench import EngineBench, Load, Results, Trial
from eval.served.commands import PLAIN, Setting
from eval.served.costs import EngineCosts, time_rounds
from eval.served.distinct import distinct
from eval.served.replay import Replay

MARGIN = 1.03  # A smaller gain on a few prompts may well be none.
_CLEAR = 1.2  # A smaller gain is timed again.
_CUTS = (0.3, 0.5, 0.7)
_MATCHES = (3, 5)
_HOPELESS = 0.85  # Below this predicted speedup, no other option is tried.
_TOKENS = 96  # A timed reply is cut to this, or to a prompt's length, so that the prefill does not outweigh it.


@dataclass(frozen=True)
class Tuned:
    """Holds a draft's best setting at one concurrency, with the figures behind that choice."""

    setting: Setting
    speedup: float  # On the prompts of the tuning.
    timed: list[dict[str, Any]]  # Every setting that served them, and the best of each draft that was only replayed.

    @property
    def pays(self) -> bool:
        return self.speedup >= MARGIN

    def record(self) -> dict[str, Any]:
        return {"speculation": asdict(self.setting.speculation), "speedup": self.speedup, "timed": self.timed}

    @classmethod
    def from_record(cls, draft: str, record: dict[str, Any]) -> "Tuned":
        speculation = Speculation(**record["speculation"] | {"schedule": ()})
        return cls(Setting(draft, speculation), record["speedup"], record["timed"])


@dataclass
class Tuner:
    """Tunes drafts on prompts that neither training nor the test uses."""

    bench: EngineBench
    prompts: Sequence[Prompt]
    depths: Sequence[int]
    max_new_tokens: int
    spare: Sequence[Prompt] = ()  # They fill the waves of a concurrency for which `prompts` are too few.

    def tune(self, replays: Mapping[str, Sequence[Replay]], levels: Sequence[int]) -> dict[int, Tuned]:
        """Choose the draft that is fastest at the highest of `levels`, and return its best setting at each."""
        shapes = {draft: _shape_of(draft) for draft in replays if draft != LOOKUP}
        timed = {shape: draft for draft, shape in shapes.items()}  # Checkpoints of one run cost the same.
        prompts = [*self.prompts, *self.spare]
        costs = time_rounds(self.bench, list(timed.values()), self.depths, levels, prompts) if timed else {}
        predicted = {
            (draft, level): self._predicted(draft, replays[draft], costs[timed[shape], level])
            for draft, shape in shapes.items()
            for level in levels
        }
        drafts = [
            max((d for d in shapes if shapes[d] == shape), key=lambda d: max(predicted[d, max(levels)].values()))
            for shape in timed
        ]
        lookups = self._lookups() if LOOKUP in replays else []
        known = {depth for each in costs.values() for depth in each.rounds}
        lists = [[PLAIN, *lookups, *(s for d in drafts for s in self._listed(predicted[d, n], known))] for n in levels]
        trials = [Trial(settings, self._turns(level)) for settings, level in zip(lists, levels, strict=True)]
        results = dict(zip(levels, self.bench.run("Tuning", trials, optional=True), strict=True))
        rates = {setting: _rate(turns) for setting, turns in results[max(levels)].items() if setting.draft}
        require(rates, f"{self.bench.commands.engine.name} failed with every setting; the warnings above say why.")
        winner = str(max(rates, key=rates.__getitem__).draft)
        by_level = {level: {s: x for draft in shapes for s, x in predicted[draft, level].items()} for level in levels}
        return {level: self._best(winner, results[level], by_level[level]) for level in levels}

    def confirmed(self, tuned: Mapping[int, Tuned]) -> dict[int, Tuned]:
        """Time each narrow win again beside the server with no draft, and go by the new figure alone.

        The best of several noisy timings tends to be too high, and so would be any mean that includes it.
        """
        narrow = {level: each.setting for level, each in tuned.items() if each.pays and each.speedup < _CLEAR}
        trials = [Trial([PLAIN, setting], self._turns(level)) for level, setting in narrow.items()]
        results = zip(narrow, self.bench.run("Confirming", trials) if narrow else [], strict=True)
        speedups = {level: _rate(each[narrow[level]]) / _rate(each[PLAIN]) for level, each in results}
        for level, speedup in speedups.items():
            words = "At concurrency %d, the best setting gave %.2fx in the tuning, and %.2fx when timed again."
            log.info(words, level, tuned[level].speedup, speedup)
        return {level: replace(each, speedup=speedups.get(level, each.speedup)) for level, each in tuned.items()}

    def to_serve(self, tuned: Mapping[int, Tuned]) -> dict[int, Setting]:
        """Return the setting for each concurrency: one with a depth per batch size, if that is as fast at each."""
        chosen = {level: each.setting if each.pays else PLAIN for level, each in tuned.items()}
        depths = {level: setting.speculation.depth for level, setting in chosen.items()}
        commands = self.bench.commands
        draft = str(tuned[max(tuned)].setting.draft)
        if len(set(depths.values())) == 1 or draft == LOOKUP or not commands.launcher.schedules(commands.traits(draft)):
            return chosen
        schedule = tuple((lower + 1, level, depths[level]) for lower, level in itertools.pairwise([0, *depths]))
        options = chosen[max(level for level in depths if depths[level])].speculation
        joint = Setting(draft, replace(options, depth=max(depths.values()), schedule=schedule))
        trials = [Trial([own, joint], self._turns(level)) for level, own in chosen.items()]
        results = zip(chosen.values(), self.bench.run("Trying a depth per batch size", trials, True), strict=True)
        gains = (_rate(each[joint]) / _rate(each[own]) if {joint, own} <= each.keys() else 0 for own, each in results)
        if min(gains) >= 1 / MARGIN:
            return dict.fromkeys(tuned, joint)
        log.info("A depth per batch size fails or is slower, so each concurrency gets a command of its own.")
        return chosen

    def _predicted(self, draft: str, replays: Sequence[Replay], costs: EngineCosts) -> dict[Setting, float]:
        commands = self.bench.commands
        cuts = (0.0, *_CUTS) if commands.launcher.cuts_chains else (0.0,)
        matches = (0, *_MATCHES) if commands.launcher.adds_lookup else (0,)
        grid = (Speculation(*each, commands.dtypes[0]) for each in itertools.product(self.depths, cuts, matches))
        usable = (each for each in grid if each.lookup <= each.depth)
        return {Setting(draft, each): costs.speedup(one.rounds(each) for one in replays) for each in usable}

    def _listed(self, predicted: Mapping[Setting, float], known: Container[int]) -> list[Setting]:
        """List the settings worth timing: the best of all with each option, and the best simpler and unlike ones.

        Two are whole chains of depths whose cost is `known`, since kernels can be slower between those widths. The
        second is timed however far behind it seems, since its cost may come from a single turn.
        """
        ranked = sorted(predicted, key=lambda setting: -predicted[setting])  # In a tie, the simpler comes first.
        chains = [each for each in ranked if not (each.speculation.min_confidence or each.speculation.lookup)]
        chains = [each for each in chains if each.speculation.depth in known]
        best = ranked[0]
        if predicted[best] < _HOPELESS:
            return list(dict.fromkeys([best, chains[0]]))  # An engine can refuse to cut some drafts' chains.
        alone = next(each for each in ranked if not each.speculation.lookup)
        close = [alone] if predicted[alone] > 0.85 * predicted[best] else []
        options = [_changed(best, change) for group in self._options(str(best.draft)) for change in group]
        return list(dict.fromkeys([best, *chains[:2], *close, *options]))

    def _options(self, draft: str) -> list[list[dict[str, Any]]]:
        """Return groups of changes to a setting. Those of one group exclude each other."""
        commands = self.bench.commands
        sampling = [] if self.bench.sampling.greedy else commands.launcher.sampling_options(commands.traits(draft))
        return [[{"dtype": dtype} for dtype in commands.dtypes[1:]], sampling]

    def _lookups(self) -> list[Setting]:
        shapes = {(min(3, self.depths[-1]), 2), (self.depths[-1], 3)}
        return [Setting(LOOKUP, Speculation(depth, lookup=min(match, depth))) for depth, match in sorted(shapes)]

    def _turns(self, level: int) -> list[list[Load]]:
        size = max(level, len(self.prompts) // 4)
        tokens = min(self.max_new_tokens, max(_TOKENS, round(fmean(map(len, self.prompts)))))
        count = size * max(2, min(4, len(self.prompts) // size))
        prompts = list(itertools.islice(distinct([*self.prompts, *self.spare]), count))
        return [[Load(prompts[first : first + size], level, tokens)] for first in range(0, len(prompts), size)]

    def _best(self, draft: str, results: Results, predicted: Mapping[Setting, float]) -> Tuned:
        """Take the fastest shape, and add to it each option that was clearly faster than the setting without it."""
        speedups = {each: _rate(turns) / _rate(results[PLAIN]) for each, turns in results.items() if each.draft}
        own = [each for each in speedups if each.draft == draft]
        require(own, f"{self.bench.commands.engine.name} failed with every setting; the warnings above say why.")
        chosen = max([each for each in own if each in predicted] or own, key=speedups.__getitem__)
        speedup = speedups[chosen]
        base = own[0]
        for group in self._options(draft) if base in predicted else ():
            gains = [speedups.get(_changed(base, change), 0) / speedups[base] for change in group]
            if max(gains, default=0) >= MARGIN:
                chosen = _changed(chosen, group[gains.index(max(gains))])
                speedup = speedup * max(gains)
        replayed = {each.draft: each for each in sorted(predicted, key=predicted.__getitem__)}
        untimed = [each for name, each in replayed.items() if all(name != other.draft for other in speedups)]
        timed = [
            {"draft": each.draft, "depth": each.speculation.depth, "speculation": asdict(each.speculation)}
            | {"predicted": predicted.get(each), "speedup": speedups.get(each)}
            for each in (*speedups, *untimed)
        ]
        return Tuned(chosen, speedup, timed)


def _changed(setting: Setting, change: dict[str, Any]) -> Setting:
    return Setting(setting.draft, replace(setting.speculation, **change))


def _shape_of(draft: str) -> str:
    return digest(open_draft(draft)[1])


def _rate(turns: Sequence[Sequence[Wave]]) -> float:
    waves = list(itertools.chain(*turns))
    return sum(wave.tokens for wave in waves) / sum(wave.seconds for wave in waves)
