"""Finds a draft's fastest setting in an engine, at each concurrency.

Replayed rounds times their measured cost rank every depth, confidence cut and use of lookup. A few of the best, and the
options that a replay cannot judge, then serve real requests beside the server with no draft. A narrow win is timed
again. Last, one command with a depth per batch size is tried in place of a command for each concurrency.
"""

import itertools
from collections.abc import Collection, Container, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from statistics import fmean
from typing import Any

from distill import Prompt, digest, log, require
from distill.drafters import LOOKUP, open_draft
from distill.engines.launch import Speculation
from distill.engines.waves import Wave
from eval.costs import RoundCosts
from eval.replay import Replay
from eval.served.bench import EngineBench, Load, Results, Trial
from eval.served.commands import PLAIN, Setting
from eval.served.costs import engine_costs
from eval.served.distinct import distinct_prompts

MARGIN = 1.03  # A smaller gain on a few prompts may well be none.
TIMED_TOKENS = 96  # A timed reply is cut to this, or to a prompt's length, so that the prefill does not outweigh it.
_CLEAR = 1.2  # A smaller gain is timed again.
_CUTS = (0.3, 0.5, 0.7)
_MATCHES = (3, 5)
_HOPELESS = 0.85  # Below this predicted speedup, no other option is tried.
_NEAR_BEST = 0.85  # The best setting without lookup is timed if it is predicted to reach this share of the best.

Speedups = dict[Setting, float]
OptionGroups = Sequence[Sequence[dict[str, Any]]]  # Changes to a setting. Those of one group exclude each other.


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
        top = max(levels)
        groups = _group_by_config([draft for draft in replays if draft != LOOKUP])
        costs = self._time_groups(groups, levels)
        predicted = {
            (draft, level): self._predict(draft, replays[draft], each) for (draft, level), each in costs.items()
        }
        finalists = [max(group, key=lambda draft: max(predicted[draft, top].values())) for group in groups]

        trials = []
        for level in levels:
            settings = [PLAIN, *self._lookup_settings()] if LOOKUP in replays else [PLAIN]
            for draft in finalists:
                settings += settings_to_time(predicted[draft, level], costs[draft, level].rounds, self._options(draft))
            trials.append(Trial(settings, self._turns(level)))
        results = dict(zip(levels, self.bench.run("Tuning", trials, optional=True), strict=True))

        rates = {setting: _rate(turns) for setting, turns in results[top].items() if setting.draft}
        self._require_any(rates)
        winner = str(max(rates, key=rates.__getitem__).draft)
        tuned = {}
        for level in levels:
            everything: Speedups = {}
            for draft in replays:
                everything |= predicted.get((draft, level), {})
            tuned[level] = self._choose(winner, results[level], everything)
        return tuned

    def confirm(self, tuned: Mapping[int, Tuned]) -> dict[int, Tuned]:
        """Time each narrow win again beside the server with no draft, and go by the new figure alone.

        The best of several noisy timings tends to be too high, and so would be any mean that includes it.
        """
        confirmed = dict(tuned)
        narrow = {level: each for level, each in tuned.items() if each.pays and each.speedup < _CLEAR}
        if not narrow:
            return confirmed
        trials = [Trial([PLAIN, each.setting], self._turns(level)) for level, each in narrow.items()]
        for (level, each), results in zip(narrow.items(), self.bench.run("Confirming", trials), strict=True):
            speedup = _rate(results[each.setting]) / _rate(results[PLAIN])
            words = "At concurrency %d, the best setting gave %.2fx in the tuning, and %.2fx when timed again."
            log.info(words, level, each.speedup, speedup)
            confirmed[level] = replace(each, speedup=speedup)
        return confirmed

    def settings_to_serve(self, tuned: Mapping[int, Tuned]) -> dict[int, Setting]:
        """Return the setting for each concurrency: one with a depth per batch size, if that is as fast at each."""
        chosen = {level: each.setting if each.pays else PLAIN for level, each in tuned.items()}
        depths = {level: setting.speculation.depth for level, setting in chosen.items()}
        commands = self.bench.commands
        draft = str(tuned[max(tuned)].setting.draft)
        if len(set(depths.values())) == 1 or draft == LOOKUP or not commands.engine.schedules(commands.traits(draft)):
            return chosen
        if commands.target.adapters:  # SGLang refuses a depth per batch size beside them.
            return chosen
        schedule = tuple((lower + 1, level, depths[level]) for lower, level in itertools.pairwise([0, *depths]))
        busiest = chosen[max(level for level in depths if depths[level])].speculation
        joint = Setting(draft, replace(busiest, depth=max(depths.values()), schedule=schedule))
        trials = [Trial([own, joint], self._turns(level)) for level, own in chosen.items()]
        results = self.bench.run("Trying a depth per batch size", trials, optional=True)
        for own, each in zip(chosen.values(), results, strict=True):
            has_failed = joint not in each or own not in each
            if has_failed or _rate(each[joint]) / _rate(each[own]) < 1 / MARGIN:
                log.info("A depth per batch size fails or is slower, so each concurrency gets a command of its own.")
                return chosen
        return dict.fromkeys(tuned, joint)

    def _time_groups(self, groups: Sequence[Sequence[str]], levels: Sequence[int]) -> dict[tuple[str, int], RoundCosts]:
        """Time the rounds of one draft of each group, and return those costs for all of its drafts."""
        if not groups:
            return {}
        timed = [group[-1] for group in groups]
        costs = engine_costs(self.bench, timed, depths=self.depths, levels=levels, prompts=[*self.prompts, *self.spare])
        return {(draft, level): costs[group[-1], level] for group in groups for draft in group for level in levels}

    def _predict(self, draft: str, replays: Sequence[Replay], costs: RoundCosts) -> Speedups:
        """Return the speedup of each depth, confidence cut and use of lookup that the engine offers, simplest first."""
        commands = self.bench.commands
        cuts = (0.0, *_CUTS) if commands.engine.cuts_chains else (0.0,)
        matches = (0, *_MATCHES) if commands.engine.adds_lookup else (0,)
        predicted = {}
        for depth, cut, match in itertools.product(self.depths, cuts, matches):
            if match <= depth:
                speculation = Speculation(depth, min_confidence=cut, lookup=match, dtype=commands.dtypes[0])
                rounds = (each.rounds(depth, min_confidence=cut, lookup=match) for each in replays)
                predicted[Setting(draft, speculation)] = costs.counted_speedup(rounds)
        return predicted

    def _options(self, draft: str) -> OptionGroups:
        """Return the changes that a replay cannot judge: the type of the draft's matrices, and how it samples."""
        commands = self.bench.commands
        traits = commands.traits(draft)
        dtypes = commands.dtypes[1:] if commands.engine.quantises(traits) else ()
        sampling = [] if self.bench.sampling.greedy else commands.engine.sampling_options(traits)
        return [[{"dtype": dtype} for dtype in dtypes], sampling]

    def _lookup_settings(self) -> list[Setting]:
        shapes = {(min(3, self.depths[-1]), 2), (self.depths[-1], 3)}
        return [Setting(LOOKUP, Speculation(depth, lookup=min(match, depth))) for depth, match in sorted(shapes)]

    def _turns(self, level: int) -> list[list[Load]]:
        """Return two to four turns of one wave each, in which no prompt repeats."""
        size = max(level, len(self.prompts) // 4)
        own = fmean(map(len, self.prompts)) - fmean(self.bench.warm_lengths(self.prompts) or [0])
        tokens = min(self.max_new_tokens, max(TIMED_TOKENS, round(own)))
        count = size * max(2, min(4, len(self.prompts) // size))
        prompts = list(itertools.islice(distinct_prompts([*self.prompts, *self.spare]), count))
        waves = [prompts[first : first + size] for first in range(0, len(prompts), size)]
        return [[Load(wave, level, tokens, prefixes=self.bench.warm_lengths(wave))] for wave in waves]

    def _choose(self, draft: str, results: Results, predicted: Speedups) -> Tuned:
        """Take the fastest shape, and add to it each option that was clearly faster than the setting without it."""
        speedups = {each: _rate(turns) / _rate(results[PLAIN]) for each, turns in results.items() if each.draft}
        own = [each for each in speedups if each.draft == draft]
        self._require_any(own)
        chosen = max([each for each in own if each in predicted] or own, key=speedups.__getitem__)
        speedup = speedups[chosen]
        base = own[0]  # The options were timed on the best predicted setting, which comes first unless it failed.
        if base in predicted:
            for group in self._options(draft):
                gains = [speedups.get(_apply(base, change), 0) / speedups[base] for change in group]
                if max(gains, default=0) >= MARGIN:
                    chosen = _apply(chosen, group[gains.index(max(gains))])
                    speedup *= max(gains)
        return Tuned(chosen, speedup, _tabulate(speedups, predicted))

    def _require_any(self, served: Collection[Setting]) -> None:
        require(served, f"{self.bench.commands.engine.name} failed with every setting; the warnings above say why.")


def settings_to_time(predicted: Speedups, timed_depths: Container[int], options: OptionGroups) -> list[Setting]:
    """Return the best predicted setting, two plain chains, the best without lookup, and the best with each option.

    The chains have `timed_depths`, since kernels can be slower between those widths. The second is timed however far
    behind it seems, since its cost may come from a single turn.
    """
    ranked = sorted(predicted, key=lambda setting: -predicted[setting])  # In a tie, the simpler comes first.
    without_lookup = [each for each in ranked if not each.speculation.lookup]
    uncut = [each for each in without_lookup if not each.speculation.min_confidence]
    chains = [each for each in uncut if each.speculation.depth in timed_depths]
    best = ranked[0]
    if predicted[best] < _HOPELESS:
        return list(dict.fromkeys([best, chains[0]]))  # An engine can refuse to cut some drafts' chains.
    settings = [best, *chains[:2]]
    if predicted[without_lookup[0]] > _NEAR_BEST * predicted[best]:
        settings.append(without_lookup[0])
    settings += [_apply(best, change) for group in options for change in group]
    return list(dict.fromkeys(settings))


def _group_by_config(drafts: Sequence[str]) -> list[list[str]]:
    """Group the drafts that cost the same, such as the checkpoints of one run."""
    groups: dict[str, list[str]] = {}
    for draft in drafts:
        _, config = open_draft(draft)
        groups.setdefault(digest(config), []).append(draft)
    return list(groups.values())


def _tabulate(speedups: Speedups, predicted: Speedups) -> list[dict[str, Any]]:
    """Return a row for each timed setting, and one for the best setting of each draft that was only replayed."""
    timed_drafts = {each.draft for each in speedups}
    best_by_draft = {each.draft: each for each in sorted(predicted, key=predicted.__getitem__)}
    untimed = [each for draft, each in best_by_draft.items() if draft not in timed_drafts]
    return [
        {
            "draft": each.draft,
            "depth": each.speculation.depth,
            "speculation": asdict(each.speculation),
            "predicted": predicted.get(each),
            "speedup": speedups.get(each),
        }
        for each in (*speedups, *untimed)
    ]


def _apply(setting: Setting, change: dict[str, Any]) -> Setting:
    return Setting(setting.draft, replace(setting.speculation, **change))


def _rate(turns: Sequence[Sequence[Wave]]) -> float:
    """Return the tokens per second of all waves together."""
    waves = list(itertools.chain(*turns))
    return sum(wave.tokens for wave in waves) / sum(wave.seconds for wave in waves)
