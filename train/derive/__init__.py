"""Derives the settings that the user has left unset, from plain facts. docs/results.md gives the evidence."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from conf.keys import set_values, unset_keys
from conf.schema import Config, Derived
from distill import log
from eval.inputs import Inputs
from train.derive import draft, memory, replies, steps
from train.derive.facts import Devices, Facts, Proposals

# The rules that decide what a run learns, in their order.
_LEARNING = (
    replies.choose_length,
    replies.choose_epochs,
    replies.choose_per_prompt,
    steps.choose_batch,
    draft.choose_block,
    draft.choose_depth,
    draft.choose_shape,
    draft.choose_kv_heads,
    draft.choose_norms,
    steps.choose_optimiser,
    steps.choose_shortlist,
    steps.choose_rate,
)


def derive(config: Config, facts: Facts) -> Config:
    """Return the config with a value for each unset key. A run that has begun keeps those that it has."""
    learning = () if config.has_begun else _LEARNING
    config = _place(config, facts)
    for rule in (*learning, memory.choose_micro_batches, replies.choose_concurrency):
        config = _apply(rule, config, facts)
    return config


def with_placement(inputs: Inputs, devices: Devices | None = None) -> Inputs:
    """Return the inputs with the place of the target's layers, which has to be known before the prompts are read."""
    config = _place(inputs.config, Facts.of(inputs, devices=devices))
    is_moved = config.has_remote_layers != inputs.config.has_remote_layers
    return Inputs(config, ends_only=True) if is_moved else inputs.with_config(config)


def with_recipe(inputs: Inputs, summary: Mapping[str, Any], devices: Devices | None = None) -> Inputs:
    """Return the inputs with all derived settings. `summary` is the content of data.json."""
    return inputs.with_config(derive(inputs.config, Facts.of(inputs, summary, devices)))


def recipe_lines(config: Config) -> list[str]:
    """Return a line for each derived key: the override that would set it, and the reason."""
    return [
        f"{key}={str(value).lower().replace(' ', '')}: {reason}"
        for key, (value, reason) in sorted(config.derived.items())
    ]


def show_recipe(inputs: Inputs, summary: Mapping[str, Any]) -> None:
    """Log the derived settings, and warn of a batch that leaves GPUs idle."""
    config = inputs.config
    if config.derived:
        log.info("Derived settings, which any key that you set replaces:\n  %s", "\n  ".join(recipe_lines(config)))
    facts = Facts.of(inputs, summary)
    full = steps.full_batch(config, facts)
    if facts.devices.count > 1 and 2 * config.train.batch_size <= full:
        fault = f"{config.train.batch_size} replies a step leave {facts.devices.count} GPUs mostly idle"
        log.warning("Warning: %s. Use fewer GPUs, or with enough prompts, train.batch_size=%d.", fault, full)


def _apply(rule: Callable[[Config, Facts], Proposals], config: Config, facts: Facts) -> Config:
    """Take a rule's proposals for the keys that are unset, and that the draft's family has."""
    unset = unset_keys(config) - config.derived.keys()
    found = {key: Derived(value, reason) for key, value, reason in rule(config, facts) if key in unset}
    if not found:
        return config
    config = set_values(config, {key: each.value for key, each in found.items()})
    return replace(config, derived={**config.derived, **found})


def _place(config: Config, facts: Facts) -> Config:
    return _apply(memory.choose_server_devices, _apply(memory.choose_features, config, facts), facts)
