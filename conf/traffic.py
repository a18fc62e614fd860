"""Fills in the settings that the user has left unset, so that they are those of the user's own traffic."""

from collections.abc import Mapping
from dataclasses import asdict, replace
from typing import Any

from conf.schema import Config, EvalConfig
from distill import Sampling, log
from distill.data import logged_sampling

# What an experiment sets for its own data.
_TRAINING_DATA_KEYS = ("name", "split", "fields", "streaming", "limit", "max_prompt_tokens")
_TEST_DATA_KEYS = ("path", "name", "split", "fields", "streaming")
_REQUESTS_PER_SLOT = 8  # Four waves, each of twice the concurrency.


def drop_experiments_data(config: Config) -> Config:
    """If the user names the data, drop what an experiment has set for other data: its test set and its limits."""
    if config.has_preset("data"):  # The paths are then copies of that data set.
        return config
    if config.is_given("data.path"):
        config = replace(config, data=_reset_unless_given(config, "data", _TRAINING_DATA_KEYS))
    if config.is_given("data.path") or config.is_given("eval.path"):
        config = replace(config, eval=_reset_unless_given(config, "eval", _TEST_DATA_KEYS))
    return config


def _reset_unless_given(config: Config, section: str, names: tuple[str, ...]) -> Any:
    """Return a section with these keys at their defaults, except for those that the user has set."""
    defaults = getattr(Config(), section)
    unset = {name: getattr(defaults, name) for name in names if not config.is_given(f"{section}.{name}")}
    return replace(getattr(config, section), **unset)


def fit_test_to_load(config: Config) -> Config:
    """Raise the default `eval.limit`, so that no prompt has to repeat to fill the engine of `serve.launch`.

    With no engine to start, warn of the keys that describe one.
    """
    if not config.serve.launch:
        _warn_of_idle_keys(config)
    if not config.serve.launch or config.is_given("eval.limit") or config.eval.limit != EvalConfig().limit:
        return config
    needed = _REQUESTS_PER_SLOT * max(config.serve.concurrency)
    return replace(config, eval=replace(config.eval, limit=max(config.eval.limit or 0, needed)))


def _warn_of_idle_keys(config: Config) -> None:
    keys = ("model",) if config.features.mode == "engine" else ("command", "model", "args")
    if idle := [f"serve.{key}" for key in keys if getattr(config.serve, key)]:
        unless = ", unless features.mode becomes engine" if config.features.mode == "auto" else ""
        log.warning("Warning: without serve.launch=true, %s has no effect%s.", " and ".join(idle), unless)


def follow_traffic(config: Config, summary: dict[str, Any], generation_config: Mapping[str, Any]) -> Config:
    """Let unset sampling follow the logs that a data.json describes, then an experiment, then the target's defaults."""
    if config.keeps_sampling:
        return config
    preset = {name: value for name, value in asdict(config.sampling).items() if value != getattr(Sampling, name)}
    defaults = _target_sampling(generation_config) | preset
    return _fill_sampling(config, defaults | logged_sampling(summary, defaults.get("temperature", 0.0)))


def inherit_sampling(config: Config, sampling: Mapping[str, Any]) -> Config:
    """Let unset sampling be that of a stored draft."""
    return replace(_fill_sampling(config, sampling), keeps_sampling=True)


def _target_sampling(generation_config: Mapping[str, Any]) -> dict[str, Any]:
    """Return what an engine applies to a request that sets nothing. vLLM does not look at `do_sample`."""
    stated = {name: generation_config.get(name) for name in asdict(Sampling())}
    found = {name: value for name, value in stated.items() if isinstance(value, int | float) and value > 0}
    is_unstated = generation_config.get("do_sample") and stated["temperature"] is None
    return found | {"temperature": 1.0} if is_unstated else found


def _fill_sampling(config: Config, values: Mapping[str, Any]) -> Config:
    """Take from `values` the sampling keys that the user has not set."""
    off = asdict(Sampling())
    given = {name: value for name, value in asdict(config.sampling).items() if config.is_given(f"sampling.{name}")}
    chosen = {name: type(default)(values.get(name, default)) for name, default in off.items()} | given
    if not chosen["temperature"]:  # The other keys then do nothing, and must not tell cached replies apart.
        chosen = off | given
    return replace(config, sampling=Sampling(**chosen))
