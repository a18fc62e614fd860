"""Estimates how many replies a run can afford and how often it should pass over them, before anything is timed."""

import math

from conf.schema import Config
from distill.drafters import decoder_settings
from distill.objectives.divergences import ForwardKl
from distill.objectives.mix import Auto
from train.derive.facts import Facts, weights_of_layer

SHORTLIST = 1024  # Frequent tokens. A step's own add about half as many.
_SHORT_RUN = 20_000  # Replies. Below it the settings are those measured here, and above it the published ones.
# The FLOP/s that a job attains. Only the size of a run follows from these, and a budget then measures its own.
_GPU_FLOPS = 2e14
_CPU_FLOPS = 4.3e11
_CPU_FLOPS_WITHOUT_BF16 = 2e11
_FADING = 2.0  # The epochs in which a reply loses all but 1/e of its worth, by the accept lengths of repeated runs.
_EPOCHS = (1.0, 1.5, 2.0, 2.5, 3.0, 3.5, 4.0)


def typical_reply(config: Config, facts: Facts) -> int:
    """Guess the length of a reply that is not written yet."""
    if config.replies.source == "logged" and facts.typical_reply:
        return min(facts.typical_reply, config.replies.max_new_tokens or facts.typical_reply)
    return min(config.reply_tokens, max(facts.typical_reply or 512, 2048 if facts.thinks else 1))


def expected_replies(config: Config, facts: Facts) -> int:
    """Estimate the replies that training will see: all that are asked for, or as many as the budget has time for."""
    asked = facts.prompts * config.replies_per_prompt
    minutes = config.run.minutes or config.train.minutes
    if not minutes:
        return asked
    return max(1, min(asked, affordable_replies(config, facts, minutes, writes=bool(config.run.minutes))))


def is_short(config: Config, facts: Facts) -> bool:
    """Return whether the run is too short for the published recipes. Variants do not make a CPU's run long."""
    replies = expected_replies(config, facts)
    return (replies if facts.devices.is_gpu else min(replies, facts.prompts)) < _SHORT_RUN


def learns_anew(config: Config) -> bool:
    """Return whether the draft began with random weights: in this run, or in the first of those that it extends."""
    return config.extends.began_anew if config.extends else not config.drafter.is_pretrained


def gains_from_shortlist(config: Config, facts: Facts) -> bool:
    """Return whether the run is of the kind in which a shortlist was measured to save time and lose nothing."""
    recipe = config.drafter
    is_measured = not facts.devices.is_gpu and config.sampling.greedy and isinstance(config.objective, Auto | ForwardKl)
    tokens = min(recipe.vocab_size or math.inf, facts.target.vocab_size)
    return is_measured and recipe.takes_shortlist and not config.train.compile and tokens > 2 * SHORTLIST


def affordable_replies(config: Config, facts: Facts, minutes: float, *, writes: bool = True) -> int:
    """Estimate how many replies can be trained on for `train.epochs` in so many minutes, and with `writes`, written."""
    devices = facts.devices
    flops = config.train.epochs * _epoch_flops(config, facts) + (_writing_flops(config, facts) if writes else 0)
    on_cpu = _CPU_FLOPS if devices.has_bf16 else _CPU_FLOPS_WITHOUT_BF16
    return round(60 * minutes * devices.count * (_GPU_FLOPS if devices.is_gpu else on_cpu) / flops)


def writing_epochs(config: Config, facts: Facts) -> float:
    """Estimate what a new reply costs, in passes of training over one."""
    return _writing_flops(config, facts) / _epoch_flops(config, facts)


def best_epochs(writing: float) -> float:
    """Return the epochs that teach most in a given time, if a new reply costs as much as `writing` epochs."""
    return max(_EPOCHS, key=lambda epochs: worth(epochs) / (writing + epochs))


def worth(epochs: float) -> float:
    """Return how many new replies teach as much as one that is passed over so many times."""
    return epochs if epochs < 1 else 1 + _FADING * (1 - math.exp((1 - epochs) / _FADING))


def _epoch_flops(config: Config, facts: Facts) -> int:
    """Count three depths of a draft of the target's layer size, forward and backward, over one reply."""
    scored = 2 * SHORTLIST if gains_from_shortlist(config, facts) else min(8192, facts.target.vocab_size)
    draft = weights_of_layer(decoder_settings(facts.target)) + facts.width * scored
    return 18 * typical_reply(config, facts) * draft


def _writing_flops(config: Config, facts: Facts) -> int:
    """Count the target's work on a reply. On a GPU, writing attains about two thirds of the speed of training."""
    tokens = facts.typical_prompt + typical_reply(config, facts)
    return (3 if facts.devices.is_gpu else 2) * tokens * facts.layer_weights(active=True)
