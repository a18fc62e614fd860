"""Forecasts what more prompts or more steps would bring. docs/results.md gives the evidence.

A chain whose tokens are each missed at one rate has a known accept length. That rate falls with a power of the
prompts, whose exponent the probe measures.
"""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

from scipy.optimize import brentq

from conf.schema import Config
from distill.run import RunFolder
from distill.run.folder import PROBE
from eval.counts import estimated_accept_length, paired_changes
from eval.inputs import Inputs
from eval.result import Forecast, Outlook, Result
from eval.stats import Estimate
from train.derive.facts import Devices, Facts
from train.derive.replies import choose_per_prompt
from train.derive.workload import worth, writing_epochs
from train.forecast import probe_share
from train.stored.laps import read_laps

SCALES = (2, 4, 10)
_USUAL_EXPONENT = 0.2
_EXPONENT_SPREAD = 0.08  # Its standard deviation among workloads.
_PROBE_ERROR = 0.03  # That of the exponent above a run's size, given the one below it.
_VARIANT_POWER = 0.72  # A prompt with k - 1 variants teaches as much as k to this power real ones.
_WORTH_IT = 0.02  # The least gain for which to double anything.
_Z = 1.96


@dataclass(frozen=True)
class Curve:
    """Gives the accept length of a chain of `depth` tokens by the size of a run, relative to the measured one."""

    measured: Estimate
    depth: int
    exponent: float = _USUAL_EXPONENT
    spread: float = _EXPONENT_SPREAD

    def with_probe(self, lead: Estimate, share: float) -> "Curve":
        """Return the curve that also knows the draft's `lead` over a probe of this share of its size."""
        if lead.low is None or lead.high is None:
            return self
        own = self._miss_rate(self.measured.value)
        low, found, high = (
            math.log(self._miss_rate(self.measured.value / ratio) / own) / -math.log(share)
            for ratio in (lead.low, lead.value, lead.high)
        )
        variance = ((high - low) / (2 * _Z)) ** 2 + _PROBE_ERROR**2
        weight = self.spread**2 / (self.spread**2 + variance)
        exponent = self.exponent + weight * (found - self.exponent)
        return replace(self, exponent=exponent, spread=math.sqrt(weight * variance))

    def gain(self, size: float, shift: float = 0.0) -> float:
        """Return the ratio of accept lengths at `size`, with the exponent moved by `shift` standard deviations."""
        rate = self._miss_rate(self.measured.value)
        return self._length(rate * size ** -max(0, self.exponent + shift * self.spread)) / self._length(rate)

    def at(self, size: float) -> Estimate:
        """Return the accept length at `size`. The interval covers the exponent and the choice of test prompts."""
        value = min(self.depth + 1.0, self.measured.value * self.gain(size))
        sampled = math.log((self.measured.high or self.measured.value) / self.measured.value)
        below, above = (math.hypot(sampled, math.log(self.gain(size, z) / self.gain(size))) for z in (-_Z, _Z))
        return Estimate(value, max(1.0, value / math.exp(below)), min(self.depth + 1.0, value * math.exp(above)))

    def _length(self, miss_rate: float) -> float:
        return sum((1 - miss_rate) ** place for place in range(self.depth + 1))

    def _miss_rate(self, length: float) -> float:
        possible = min(max(length, 1.0), self.depth + 0.999)
        return brentq(lambda rate: self._length(rate) - possible, 0, 1)


class _Costs(NamedTuple):
    """Holds the minutes of a job's parts, with an empty cache."""

    replies: float
    steps: float
    rest: float


def make_outlook(inputs: Inputs, run: RunFolder, result: Result, devices: Devices) -> Outlook | None:
    """Forecast a tested run with `SCALES` times its prompts, and say whether to buy data or steps, or to stop."""
    if not (result.diagnosis and result.own_test):
        return None
    config = inputs.config
    summary = run.read("data.json")
    steps = run.read("selection.json")["steps"]
    counts = result.diagnosis.counts
    curve = Curve(estimated_accept_length(counts), depth=result.own_test[0])
    if probed := result.diagnosis.others.get(PROBE):
        curve = curve.with_probe(paired_changes(counts, probed)[0].ratio, probe_share(config, steps))
    facts = Facts.of(inputs, summary, devices)
    replies = facts.prompts + summary.get("variants", 0)
    epochs = steps * config.train.batch_size / replies
    costs = _find_costs(run, replies, reply_share=writing_epochs(config, facts) / epochs)
    decoded = (result.own_accept_length or 1.0) / curve.measured.value  # Trees and cuts are not replayed.

    forecasts = []
    for scale in SCALES:
        kept = _per_prompt(config, facts, scale) / config.replies_per_prompt
        length = Estimate(*(each and decoded * each for each in vars(curve.at(scale * kept**_VARIANT_POWER)).values()))
        forecasts.append(Forecast(scale, length, minutes=costs.rest + scale * kept * (costs.replies + costs.steps)))
    before = config.extends.drawn / replies if config.extends else 0.0
    by_steps = curve.gain(worth(before + 2 * epochs) / worth(before + epochs)) - 1
    by_data = forecasts[0].accept_length.value / (decoded * curve.measured.value) - 1
    return Outlook(forecasts, advise((by_data, forecasts[0].minutes - sum(costs)), (by_steps, costs.steps)))


def advise(data: tuple[float, float], steps: tuple[float, float]) -> str:
    """Choose between twice the prompts and twice the steps, each given as its gain and the minutes that it adds."""
    if max(data[0], steps[0]) < _WORTH_IT:
        return f"Stop: neither twice the prompts nor twice the steps should add {_WORTH_IT:.0%} to the accept length."
    are_steps_cheaper = steps[0] * data[1] > data[0] * steps[1]
    if steps[0] >= _WORTH_IT and (are_steps_cheaper or data[0] < _WORTH_IT):
        return f"Buy steps: as many again, with run.extend, should add about {steps[0]:.0%} to the accept length."
    return f"Buy data: twice the prompts should add about {data[0]:.0%} to the accept length."


def _per_prompt(config: Config, facts: Facts, scale: int) -> int:
    """Return `replies.per_prompt` for `scale` times the prompts, where any budget grows with them."""
    has_budget = config.run.minutes or config.train.minutes or config.train.max_steps
    if has_budget or "replies.per_prompt" not in config.derived:
        return config.replies_per_prompt
    proposals = choose_per_prompt(config, replace(facts, prompts=scale * facts.prompts))
    return next((value for _, value, _ in proposals), 1)


def _find_costs(run: RunFolder, replies: int, *, reply_share: float) -> _Costs:
    """Return the measured costs. If most replies were cached, they count as `reply_share` of the steps."""
    seconds, written = read_laps(run)
    steps = max((row.get("train/seconds", 0.0) for row in run.metrics()), default=0.0)
    writing = seconds.pop("replies", 0.0)
    writing = writing * replies / written if 2 * written > replies else reply_share * steps
    seconds["training"] = max(0.0, seconds.get("training", 0.0) - steps)
    return _Costs(writing / 60, steps / 60, sum(seconds.values()) / 60)
