"""Starts a run or takes it up again: checks the inputs, gets the prompts, and records what the run begins with."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

from conf.keys import flatten
from conf.overrides import user_choices
from conf.runs import derived_record, prompt_settings, require_unchanged, run_settings
from conf.schema import Config
from conf.sources import local_files
from distill import Finding, digest, file_digest, log, printable, require
from distill.data import Data
from distill.drafters.checkpoint import require_whole
from distill.files import as_private_as
from distill.findings import announce
from distill.run import RunFolder, ranks
from distill.run.leaks import Seen
from distill.run.origin import fingerprint_of
from eval.inputs import Inputs
from eval.judges import open_judge
from eval.prompts import known_findings, read_data
from eval.rivals import named_rivals
from train.budget import Budget
from train.build import engine_findings, require_trainable, show_server_command
from train.derive import show_recipe, with_placement, with_recipe
from train.stored.best import restore_if_damaged
from train.stored.prompts import keep_data, load_data

_PROMPTS = "the prompts' content"


@contextmanager
def open_run(
    config: Config, run: RunFolder, budget: Budget, *, reread: bool = False, chosen: Data | None = None
) -> Iterator[tuple[Inputs, Data]]:
    """Check the inputs, get the prompts unless they are `chosen`, and lock the run's folder.

    The inputs and the budget take the traffic's sampling and the derived settings. A restart gets only the held-out
    prompts, from prompts.json, unless it has to `reread` them all.
    """
    inputs = with_placement(Inputs(config, ends_only=config.has_remote_layers))
    require_trainable(inputs)
    named_rivals(config.eval, inputs.pretrained)
    open_judge(inputs, run.path).require_servable([config.eval.incumbent] if config.eval.incumbent else [])
    with as_private_as(local_files(config)):
        stored = chosen if reread or chosen else ranks.on_main(lambda: _stored_prompts(inputs, run))
        data = stored or read_prompts(inputs, run)
        with run.locked("distill"):
            inputs = with_recipe(inputs.with_traffic(data.summary), data.summary)
            budget.config = inputs.config
            accept_prompts(run, inputs, data)
            show_recipe(inputs, data.summary)
            show_server_command(inputs)
            announce(_input_findings(inputs, data))
            if not config.dry_run:
                ranks.on_main(lambda: restore_if_damaged(run.path))
            with nullcontext() if config.dry_run else budget:
                yield inputs, data


def read_prompts(inputs: Inputs, run: RunFolder) -> Data:
    """Read and split the prompts, in the way that the run began with."""
    is_seen = Seen(earlier_drafts(inputs), inputs.renderer)
    return read_data(inputs, is_seen, by_opening=run.settings().get("splits_by_opening", False))


def earlier_drafts(inputs: Inputs) -> list[str]:
    """Return the drafts whose training prompts the test must avoid: the one that it starts from, and the rivals."""
    config = inputs.config
    rivals = list(named_rivals(config.eval, inputs.pretrained).values())
    return [inputs.resolve_draft(config.drafter.init), *rivals] if config.drafter.init else rivals


def accept_prompts(run: RunFolder, inputs: Inputs, data: Data) -> None:
    """Refuse prompts other than those that the run began with. Otherwise write data.json, and log its counts."""
    inputs.enable_vision_if_needed(data)
    identities = ranks.gather((run_settings(inputs.config), data.key))
    is_same = all(each == identities[0] for each in identities)
    require(is_same, "The ranks have different settings or prompts. Give every node the same command and files.")
    _require_as_begun(run, _PROMPTS, run.settings().get("settings", {}).get(_PROMPTS), now=data.key)
    ranks.on_main(lambda: write_summary(run, inputs, data))
    summary = data.summary
    used = ", ".join(f"{count} {name}" for name, count in summary["used"].items())
    log.info("Run folder: %s", run.path)
    log.info("Prompts: %d read, %d kept; using %s.", summary["read"], summary["kept"], used)
    for row in summary.get("sources", ()):
        log.info("  %s: %d for training, %d distinct.", printable(row["label"]), row["training"], row["distinct"])


def record_start(run: RunFolder, config: Config, *, inputs: Inputs, data: Data) -> None:
    """Refuse weights or stop tokens other than those that the run began with, and record them if it is new.

    `config` identifies the run. It lacks what the traffic decides and what is derived, so the same command finds it.
    """
    target = inputs.pretrained
    origin = config.drafter.origin(target)
    if origin and config.drafter.init:
        ranks.on_main(lambda: require_whole(origin))
    weights = digest([target.fingerprint, origin and origin.fingerprint, *sorted(inputs.adapter_weights.items())])
    stop_tokens = sorted(target.stop_tokens)
    begun = run.settings()
    fault = f"{run.path} holds a run on other weights of the target or the starting draft."
    require(begun.get("weights", weights) == weights, f"{fault} Choose another run.dir.")
    _require_as_begun(run, "the target's stop tokens", begun.get("stop_tokens"), now=stop_tokens)

    def record() -> None:
        if not begun:
            settings = run_settings(config) | {_PROMPTS: data.key}
            start = {"settings": settings, "weights": weights, "config": flatten(inputs.config)}
            choices = user_choices(inputs.config) | derived_record(inputs.config)
            extends = {"extends": config.extends._asdict()} if config.extends else {}
            run.write("settings.json", start | {"stop_tokens": stop_tokens} | choices | extends)
        if data.splits.training:  # Otherwise the prompts came from that file.
            keep_prompts(run, inputs, data)

    ranks.on_main(record)


def _require_as_begun(run: RunFolder, name: str, begun: Any, now: Any) -> None:
    if begun is not None and begun != now:
        require_unchanged(run.path, {name: (begun, now)})


def data_summary(inputs: Inputs, data: Data) -> dict[str, Any]:
    """Return the content of data.json."""
    return data.summary_with(_input_findings(inputs, data))


def write_summary(run: RunFolder, inputs: Inputs, data: Data) -> None:
    run.write("data.json", data_summary(inputs, data))


def run_findings(run: RunFolder, inputs: Inputs, data: Data) -> list[Finding]:
    """Return the findings of all stages before the test."""
    return [*_input_findings(inputs, data), *run.findings()]


def note_findings(run: RunFolder, stage: str, findings: Sequence[Finding]) -> None:
    """Say what a stage has found, and keep it for the report."""
    announce(findings)
    ranks.on_main(lambda: run.keep_findings(stage, findings))


def _input_findings(inputs: Inputs, data: Data) -> list[Finding]:
    return [*known_findings(inputs, data.summary), *engine_findings(inputs)]


def keep_prompts(run: RunFolder, inputs: Inputs, data: Data) -> None:
    """Store the held-out prompts, so that a restart tokenises nothing."""
    keep_data(run.path, data, _prompts_key(inputs, local_files(inputs.config), earlier_drafts(inputs)))


def _stored_prompts(inputs: Inputs, run: RunFolder) -> Data | None:
    """Return the run's held-out prompts, unless what they were read from has changed."""
    begun = run.settings()
    if not begun:
        return None
    keys = [_prompts_key(inputs, local_files(inputs.config), earlier_drafts(inputs))]
    if begun["splits_by_opening"]:  # Such a run hashed no drafts, and may have read files of every split.
        keys += [_prompts_key(inputs, local_files(inputs.config, every_split), ()) for every_split in (False, True)]
    return load_data(run.path, keys, inputs.renderer)


def _prompts_key(inputs: Inputs, files: Iterable[Path], drafts: Iterable[str]) -> str:
    """Hash all that reading the prompts depends on. Files count by their bytes, and hub data sets by name."""
    config = inputs.config
    limits = config.eval.limit, config.data.max_bad_share, inputs.renderer.max_tokens
    settings = [prompt_settings(config), limits, inputs.renderer.key, inputs.pretrained.tokenizer_key]
    return digest([*settings, [(str(path), file_digest(path)) for path in files], *map(fingerprint_of, drafts)])
