"""Takes the held-out prompts and the settings from a draft's own run, for a measurement that names no prompts."""

import json
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from omegaconf import OmegaConf

from conf.schema import Config, EvalConfig
from distill import Prompt, Sampling, UserError, image_key, read_json, require
from distill.job import read_settings
from eval.decode import Decoded

NO_IMAGES_SENT = "A server is sent token ids alone, so serve.launch and server.url take text prompts."


def tested_runs(folder: Path, config: Config) -> list[Decoded]:
    """Return the replies to a run's test prompts: all, or as many as the user's `eval.limit`."""
    try:
        rows = [json.loads(line) for line in (folder / "samples.jsonl").read_text().splitlines()]
        runs = [Decoded(row["prompt_ids"], row["output_ids"], row["rounds"]) for row in rows]
    except (ValueError, KeyError, TypeError):
        raise UserError(f"{folder / 'samples.jsonl'} is damaged. Pass the prompts as eval.path.") from None
    require(
        not any("images" in row for row in rows), f"The run's prompts have images. {NO_IMAGES_SENT} Pass eval.path."
    )
    return runs[: config.eval.limit] if _is_given("eval.limit", config) else runs


def selection_prompts(folder: Path) -> list[Prompt]:
    """Return a run's selection prompts, or none if it has not kept them."""
    with suppress(UserError, KeyError, TypeError):
        kept = read_json(folder / "prompts.json")["kept"]["selection"]
        return [tuple(each["prompt"]) for each in kept if image_key(each["prompt"]) is None]
    return []


def with_settings_of(report: dict[str, Any], config: Config) -> Config:
    """Return the config with the report's sampling and reply length, where the user has set neither."""
    if config.sampling == Sampling() and not _is_given("sampling", config):
        config = replace(config, sampling=Sampling(**report["sampling"]))
    if config.eval.max_new_tokens == EvalConfig.max_new_tokens and not _is_given("eval.max_new_tokens", config):
        config = replace(config, eval=replace(config.eval, max_new_tokens=report["max_new_tokens"]))
    return config


def with_settings_in(folder: Path, config: Config) -> Config:
    """Return the config with the depths and the chat template of the run in `folder`, unless the user has set them."""
    stored, prefix = read_settings(folder).get("config", {}), "data.template_args."
    arguments = OmegaConf.create()
    for key in (key for key in stored if key.startswith(prefix)):
        OmegaConf.update(arguments, key.removeprefix(prefix), stored[key])
    template = {"template": stored.get("data.template"), "template_args": OmegaConf.to_container(arguments)}
    kept = {key: value for key, value in template.items() if value and not _is_given(f"data.{key}", config)}
    depths = config.eval.depths if _is_given("eval.depths", config) else stored.get("eval.depths", config.eval.depths)
    return replace(config, data=replace(config.data, **kept), eval=replace(config.eval, depths=depths))


def _is_given(key: str, config: Config) -> bool:
    return any(f"{given}.".startswith(f"{key}.") for given in config.given)
