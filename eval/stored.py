"""Takes from a stored draft the settings that it was trained for, and from its run the held-out prompts."""

import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from conf.keys import rebuild, unset_keys
from conf.overrides import stored_given_keys
from conf.schema import Config
from conf.sources import local_files
from conf.traffic import inherit_sampling
from distill import Prompt, UserError, image_key, read_json, require, write_json
from distill.data import Conversation, Data, Renderer, Splits, Turn
from distill.drafters import LOOKUP, open_draft, saved_traits
from distill.files import FORMAT_VERSION
from distill.marks import read_prompt, unconstrained
from distill.run import RunFolder
from distill.run.origin import origin_of, run_report
from distill.run.upgrade import upgrade_prompts
from eval.decode import Decoded
from eval.inputs import NO_IMAGES_SENT, Inputs

TEMPLATE_FILE = "training_template.json"
_LENGTH = "eval.max_new_tokens"


def write_template(folder: Path, config: Config, renderer: Renderer) -> None:
    """Store with a draft any chat template and template arguments that the user gave."""
    record: dict[str, Any] = {"template_args": config.data.template_args} if config.data.template_args else {}
    if config.data.template:
        record["chat_template"] = renderer.template.jinja
    if record:
        write_json(folder / TEMPLATE_FILE, {"format_version": FORMAT_VERSION} | record, verbatim=True)


def inherit_sampling_and_template(draft: str, config: Config) -> Config:
    """Return the config with the draft's own sampling and chat template, where the user has set none."""
    if not (origin := origin_of(draft)):
        return config
    config = inherit_sampling(config, origin.get("sampling", {}))
    template = {key: value for key, value in _template_of(draft, origin).items() if not config.is_given(f"data.{key}")}
    return replace(config, data=replace(config.data, **template))


def inherit_test_settings(draft: str, config: Config) -> Config:
    """Take the draft's sampling and template. If its run supplies the prompts, take its reply length and depths too."""
    config = inherit_sampling_and_template(draft, config)
    folder, report = run_report(draft)
    if config.data.path or config.eval.path or folder is None:
        return config
    begun = RunFolder(folder).settings()
    stored = begun.get("config", {})
    chosen = stored_given_keys(begun) if begun else ()
    # On the run's own prompts, a temperature that its user chose is still a choice.
    config = replace(config, given=config.given | ({"sampling.temperature"} & set(chosen)))
    own = {"max_new_tokens": report["max_new_tokens"], "depths": stored.get("eval.depths", config.eval.depths)}
    unset = {key: value for key, value in own.items() if not config.is_given(f"eval.{key}")}
    return replace(config, eval=replace(config.eval, **unset))


def reach_block_depth(drafts: Sequence[str], inputs: Inputs) -> Inputs:
    """Continue `eval.depths`, if they are unset, as deep as all these drafts were trained to propose in one pass."""
    config = inputs.config
    if "eval.depths" not in unset_keys(config):
        return inputs
    limits = [saved_traits(name, inputs.pretrained).max_depth or 0 for name in drafts if name != LOOKUP]
    depths = config.eval.depths_up_to(min(limits, default=0))
    return inputs.with_config(replace(config, eval=replace(config.eval, depths=depths)))


def inherit_derived_length(draft: str, config: Config, room: int) -> Config:
    """Take the test length that the draft's run derived, if that is unset here, as far as the context has `room`."""
    folder, report = run_report(draft)
    derived = folder and RunFolder(folder).settings().get("derived")
    if not derived or _LENGTH not in derived or _LENGTH not in unset_keys(config):
        return config
    length = min(report["max_new_tokens"], max(room, config.eval.max_new_tokens))
    return replace(config, eval=replace(config.eval, max_new_tokens=length))


def _template_of(draft: str, origin: dict[str, Any]) -> dict[str, Any]:
    """Return the `data` keys that give a draft's template: from its own file, or its run's settings, or its record."""
    pretrained = open_draft(draft)[0]
    if (path := pretrained.file(TEMPLATE_FILE)) and os.access(path, os.R_OK):
        record = read_json(path, FORMAT_VERSION)
        found = {"template": "chat_template" in record and str(path), "template_args": record.get("template_args")}
    elif stored := RunFolder(Path(pretrained.name).expanduser().parent).settings().get("config"):
        file = stored.get("data.template")
        found = {"template": file and Path(file).expanduser().is_file() and file}
        if any(key.startswith("data.template_args.") for key in stored):
            found["template_args"] = rebuild(stored, "data.template_args")
    else:  # This record may be published, so it has a hash in place of any text.
        arguments = origin.get("template_args") or {}
        found = {"template_args": {key: value for key, value in arguments.items() if "<text " not in str(value)}}
    return {key: value for key, value in found.items() if value}


def prompt_files(config: Config, draft: str | None) -> list[Path]:
    """List the files that a measurement's prompts come from."""
    folder = run_report(draft)[0] if draft and draft != LOOKUP else None
    own = [path for name in ("prompts.json", "samples.jsonl") if folder and (path := folder / name).exists()]
    return [*local_files(config), *own]


def stored_data(draft: str, inputs: Inputs) -> Data:
    """Return the held-out prompts of a draft's run, with what the run found in its data."""
    folder = run_report(draft)[0]
    if folder is None:
        raise UserError(f"No prompts are set, and {draft} is no finished run. Pass eval.path=<file or hub data set>.")
    test = [
        Conversation(
            prompt=tuple(run.prompt_ids),
            content=(Turn(tuple(run.prompt_ids)),),
            category=run.category,
            source=run.source,
            group=run.conversation,
            weight=run.weight,
            prefix=run.prefix_tokens,
        )
        for run in tested_runs(folder, inputs.config)
    ]
    with suppress(UserError):  # A serving host may have no copy of the target's tokenizer.
        test = upgrade_prompts(test, inputs.renderer)
    summary = {"format_version": FORMAT_VERSION, "read": len(test), "kept": len(test), "rejected": {}}
    with suppress(UserError):
        summary = RunFolder(folder).read("data.json") or summary
    summary["used"] = {"training": 0, "selection": 0, "test": len(test)}
    return Data(Splits(selection=stored_selection(draft, inputs.config), test=test), summary)


def tested_runs(folder: Path, config: Config) -> list[Decoded]:
    """Return the replies to a run's test prompts: all, or as many as the user's `eval.limit`."""
    try:
        rows = RunFolder(folder).samples()
        labels = [{key: row[key] for key in ("category", "source", "conversation", "weight")} for row in rows]
        runs = [
            Decoded(
                list(_stored_prompt(row, "prompt_ids", config)),
                row["output_ids"],
                row["rounds"],
                prefix_tokens=row.get("prefix_tokens", 0),
                **own,
            )
            for row, own in zip(rows, labels, strict=True)
        ]
    except (ValueError, KeyError, TypeError):
        raise UserError(f"{folder / 'samples.jsonl'} is damaged. Pass the prompts as eval.path.") from None
    require(
        not any("images" in row for row in rows), f"The run's prompts have images. {NO_IMAGES_SENT} Pass eval.path."
    )
    return runs[: config.eval.limit] if config.is_given("eval.limit") else runs


def stored_selection(draft: str, config: Config) -> list[Conversation]:
    """Return the selection prompts of a draft's run, or none if it has not kept them."""
    with suppress(UserError, KeyError, TypeError):
        if folder := run_report(draft)[0]:
            kept = RunFolder(folder).read("prompts.json")["kept"]["selection"]
            texts = (each for each in kept if image_key(each["prompt"]) is None)
            return [
                Conversation(_stored_prompt(each, "prompt", config), prefix=each.get("prefix", 0)) for each in texts
            ]
    return []


def _stored_prompt(record: dict[str, Any], name: str, config: Config) -> Prompt:
    prompt = read_prompt(record, name)
    return prompt if config.data.constraints else unconstrained(prompt)
