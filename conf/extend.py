"""Sets a config up to go on from a finished run: with its draft, and with its settings where the user gives none."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from conf.keys import flatten, is_free, rebuild, set_values
from conf.overrides import stored_given_keys
from conf.schema import Config, Extended, overlaps
from distill import require
from distill.run import RunFolder

_BUDGETS = ("train.epochs", "train.max_steps", "train.minutes", "run.minutes")
# These may change within a run, but say where its replies are, what its draft is for, and how it is tested.
_FREE_BUT_KEPT = ("cache.dir", "features", "server", "serve.engine", "eval.limit")
_DERIVED_BUT_KEPT = ("replies.max_new_tokens", "eval.max_new_tokens", "eval.depths")  # Or no reply would be reused.
_NEVER_KEPT = ("drafter", "objective", "run.extend", "target.trust_remote_code")
# What a user sets in place of the run's own, and the keys that were chosen to go with that.
_REPLACED = {
    "data.path": ("data.name", "data.split", "data.limit", "data.streaming"),
    "eval.path": ("eval.name", "eval.split", "eval.streaming"),
    "target.model": ("target.revision",),
}


def extend_run(config: Config) -> Config:
    """Return the config of a run that goes on from `run.extend`."""
    run = _finished_run(str(config.run.extend))
    is_apart = not config.run.dir or Path(config.run.dir).expanduser().resolve() != run.path.resolve()
    require(is_apart, f"run.extend leaves {run.path} as it is, and writes a new run. Choose another run.dir.")
    require(not config.drafter.init, "run.extend starts from that run's draft. Unset drafter.init.")
    stored = run.settings()
    kept = _kept_values(config, stored)
    if not config.has_preset("objective") and not config.is_given("objective._target_"):
        objective = replace(rebuild(stored["config"], "objective"), **_given_fields(config, "objective"))
        config = replace(config, objective=objective)
    config = continue_draft(set_values(config, kept), run)
    chosen = kept.keys() & {*stored_given_keys(stored), *_DERIVED_BUT_KEPT}
    name = config.run.name or stored["config"].get("run.name")
    return replace(config, run=replace(config.run, name=name), given=config.given | chosen, keeps_sampling=True)


def continue_draft(config: Config, run: RunFolder) -> Config:
    """Return the config with a finished run's draft as its start, and with that run's recipe under the user's keys."""
    stored = run.settings()
    recipe = rebuild(stored["config"], "drafter")
    given = _given_fields(config, "drafter")
    is_same = type(config.drafter) is type(recipe) or not (config.has_preset("drafter") or given)
    require(is_same, f"{run.path} holds a draft of another family. Set drafter= to match it, or train a new draft.")
    if given.get("vocab_size") not in (None, recipe.vocab_size):
        given = {"new_vocabulary": True} | given
    given = {name: value for name, value in given.items() if name not in ("init", "taps", "init_layer")}
    before = Extended(**stored.get("extends", {"began_anew": not recipe.is_pretrained, "drawn": 0}))
    drawn = run.read("selection.json")["steps"] * stored["config"]["train.batch_size"]
    recipe = replace(recipe.continued(str(run.best.absolute())), **given)
    return replace(
        config,
        drafter=recipe,
        run=replace(config.run, extend=str(run.path.absolute())),
        extends=before._replace(drawn=before.drawn + drawn),
        given=config.given | {"drafter.depth"},  # A block's size must not be derived anew.
    )


def _finished_run(name: str) -> RunFolder:
    path = Path(name).expanduser().resolve()
    run = RunFolder(path.parent if path.name == "best" else path)
    require(run.settings(), f"run.extend is {name}, which is no training run. For a draft alone, set drafter.init.")
    is_finished = run.best.is_dir() and run.read("selection.json")
    require(is_finished, f"The run in {name} is not finished. Repeat its own command first, which resumes it.")
    return run


def _given_fields(config: Config, section: str) -> dict[str, Any]:
    """Return the fields of the recipe or the objective that the user has set by their keys."""
    values = vars(getattr(config, section))
    return {name: values[name] for name in values if any(overlaps(f"{section}.{name}", key) for key in config.given)}


def _kept_values(config: Config, stored: Mapping[str, Any]) -> dict[str, Any]:
    """Return the run's values for the keys that the user has left alone. Most of the derived ones are derived again."""
    then = stored["config"]
    now = flatten(config)
    defaults = flatten(Config())
    dropped = [*_NEVER_KEPT, *((stored["derived"] or {}).keys() - set(_DERIVED_BUT_KEPT))]
    if any(map(config.is_given, _BUDGETS)):
        dropped += _BUDGETS
    if "features.mode" in dropped and "replies.source" not in stored_given_keys(
        stored
    ):  # A server that the job starts writes the replies too.
        dropped.append("replies.source")
    for key, companions in _REPLACED.items():
        if now[key] not in (None, then.get(key)):
            dropped += companions
    if config.is_given("eval.max_new_tokens") and "replies.max_new_tokens" not in stored_given_keys(stored):
        dropped.append("replies.max_new_tokens")

    def is_kept(key: str) -> bool:
        is_set = config.is_given(key) or now.get(key) != defaults.get(key)  # By the user or by a preset.
        is_dropped = any(overlaps(key, other) for other in dropped)
        matters = not is_free(key) or any(overlaps(key, other) for other in _FREE_BUT_KEPT)
        return matters and not is_set and not is_dropped

    return {key: value for key, value in then.items() if is_kept(key)}
