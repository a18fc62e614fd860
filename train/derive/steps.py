"""Derives the batch, the optimiser's settings and the learning rate."""

import math

from conf.schema import Config
from distill.drafters import TappedRecipe
from train.derive.draft import SLIM_WIDTH, is_block
from train.derive.facts import Facts, Proposals
from train.derive.workload import (
    SHORTLIST,
    expected_replies,
    gains_from_shortlist,
    is_short,
    learns_anew,
    typical_reply,
)

_FULL_DEVICE = 4096  # Tokens in a step, below which a GPU mostly waits for its launches.
_MUON_BLOCK = 256
_SMALL_BATCH = 16  # Beyond it, whole matrices cost a narrow draft under a tenth of a step.

# Muon's best rate at this width, up to so many steps. `bench.derived` gave it, and its fall with the width.
_RATE = 0.006
_RATE_WIDTH = 576
_RATE_STEPS = 1700
_WIDTH_POWER = 0.6
_STEPS_POWER = 1 / 3  # It leads to the published rates of long runs.
_ADAMW_SHARE = 0.5
_EXTENDED_SHARE = 0.5
_WARM_SHARE = 0.15
_HIGHEST_WARM_RATE = 0.0002


def full_batch(config: Config, facts: Facts) -> int:
    """Return the fewest replies in a step that keep every device busy."""
    length = facts.typical_prompt + typical_reply(config, facts)
    return facts.devices.count * (min(16, math.ceil(_FULL_DEVICE / length)) if facts.devices.is_gpu else 1)


def choose_batch(config: Config, facts: Facts) -> Proposals:
    replies = expected_replies(config, facts)
    size = min(512, max(8, 1 << max(0, round(math.log2(8 * (replies / 1100) ** 0.56)))))
    reason = f"it grows with about the square root of the {replies:,} replies"
    count = facts.devices.count
    busy = min(full_batch(config, facts), max(count, int(config.train.epochs * replies / 200)))
    if busy > size:
        size = count * math.ceil(busy / count)
        reason = f"work for each of {count} devices, as far as 200 steps remain"
    yield "train.batch_size", size, reason
    if facts.devices.is_gpu and (config.drafter.layer_count > 1 or not is_short(config, facts)):
        yield "train.max_anchors", 512, "as in the published recipes, since neighbouring anchors teach much the same"


def choose_optimiser(config: Config, facts: Facts) -> Proposals:
    recipe = config.drafter
    is_new_and_short = learns_anew(config) and is_short(config, facts)
    is_tuned = is_block(config) or recipe.deepening(max(config.eval.depths)).share  # The families that were measured.
    # Muon's blocks learn as well in such a run. Others take them only where they save most.
    has_cheap_steps = is_new_and_short and is_tuned and config.train.batch_size <= _SMALL_BATCH
    widest_whole = _MUON_BLOCK if has_cheap_steps else SLIM_WIDTH
    if not facts.devices.is_gpu and facts.width > widest_whole and config.train.optimizer == "muon":
        yield "train.muon_block", _MUON_BLOCK, "on a CPU, whole matrices of this width would take much of a step"
    if not is_new_and_short:
        return
    yield "train.weight_decay", 0.2, "a short run passes over few replies, and overfits"
    yield "train.decay", 0.7, "a short run gains from a long descent"
    if config.sampling.greedy:
        yield "train.greedy_temperature", 0.5, "greedy decoding asks only for the target's likeliest token"
    if is_tuned:
        yield "train.momentum", 0.8, "a short run's gradients change quickly"
        if type(config.objective).__module__.startswith("distill."):  # Nothing is added to a user's own loss.
            yield "train.state_weight", 2.5, "the target's state tells a short run more than its logits"


def choose_shortlist(config: Config, facts: Facts) -> Proposals:
    if gains_from_shortlist(config, facts):
        yield "train.shortlist", SHORTLIST, "on a CPU, the logits of all tokens would take much of a step"


def choose_rate(config: Config, facts: Facts) -> Proposals:
    recipe = config.drafter
    if type(recipe).default_lr is not TappedRecipe.default_lr:
        yield "train.lr", recipe.default_lr, "the family's own"
        return
    train = config.train
    steps = train.max_steps or math.ceil(train.epochs * expected_replies(config, facts) / train.batch_size)
    rate = _RATE * min(1, _RATE_WIDTH / facts.width) ** _WIDTH_POWER * min(1, _RATE_STEPS / steps) ** _STEPS_POWER
    reason = f"for width {facts.width} and about {steps:,} step{'s' if steps > 1 else ''}"
    if train.optimizer == "adamw":
        rate *= _ADAMW_SHARE
        reason += " of AdamW"
    if config.run.extend and learns_anew(config):
        rate *= _EXTENDED_SHARE
        reason += ", and lower for a run that goes on"
    elif recipe.init and not recipe.lora_rank:  # An adapter starts from nothing.
        rate = min(_HIGHEST_WARM_RATE, _WARM_SHARE * rate)
        reason += ", and low enough to keep what drafter.init has learnt"
    yield "train.lr", float(f"{rate:.2g}"), reason
