"""Reads the prompts that a config names, the same way in every command, and says what is known about them."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from conf.sources import DRAWINGS, SELF, rows_needed, section_sources
from distill import Finding, UserError, file_digest, log, require, without_terms
from distill.data import (
    NEEDS_TEMPLATE,
    Data,
    IsSeen,
    Limits,
    Linker,
    Reading,
    SelfPrompts,
    Source,
    Team,
    only_test,
    read_prompts,
    source_files,
    split_data,
    write_drawings,
)
from distill.run import ranks
from distill.run.leaks import Seen
from eval.findings import data_findings, target_findings
from eval.inputs import Inputs
from eval.stored import inherit_derived_length, stored_data, stored_selection


def read_data(inputs: Inputs, is_seen: IsSeen | None = None, *, by_opening: bool = False) -> Data:
    """Read the training, selection and test prompts. `split_data` explains the arguments.

    All ranks must call it together, since they share the work on the training prompts.
    """
    config = inputs.config
    linker = Linker()
    test = read_section(inputs, "eval", linker) if config.data.path and config.eval.path else None
    reading = read_training(inputs, linker)
    if not reading.sources:
        return only_test(reading, Limits())
    limits = Limits(config.data.limit, config.select.limit, config.eval.limit)
    return split_data(reading, test, limits, is_seen=is_seen, by_opening=by_opening)


def read_training(inputs: Inputs, linker: Linker | None = None) -> Reading:
    """Read all that `data.path` holds, without splitting it. All ranks must call it together."""
    sources = _training_sources(inputs)
    reading = _read_sources(inputs, sources, linker, team=_ranks_as_team(inputs, sources))
    if inputs.images:  # Only the rank that rendered an image knows of it.
        inputs.images.used = any(ranks.gather(inputs.images.used))
    return reading


def read_training_on_main(inputs: Inputs) -> Reading:
    """Read `data.path` on rank 0, and give the others an empty reading. Files that grow would differ among ranks."""
    sources = _training_sources(inputs)
    found = [Reading()]
    ranks.on_main(lambda: found.append(_read_sources(inputs, sources)))
    return found[-1]


def _training_sources(inputs: Inputs) -> list[Source]:
    fix = "Pass data.path=<file or hub data set>, or data=self."
    require(inputs.config.data.path, f"No training prompts are set. {fix}")
    return [source for source in _sources_on_disk(inputs, "data") if source.path != SELF]


def _read_sources(
    inputs: Inputs, sources: Sequence[Source], linker: Linker | None = None, *, team: Team | None = None
) -> Reading:
    config = inputs.config
    logged = config.replies.source == "logged"
    bad = config.data.max_bad_share
    return read_prompts(sources, inputs.renderer, logged, max_bad_share=bad, linker=linker, team=team)


def read_test_data(inputs: Inputs, is_seen: IsSeen | None = None) -> Data:
    """Read the same test prompts as `read_data`, and for `serve.launch` selection prompts to tune on.

    The training data is read only if it supplies either.
    """
    config = inputs.config
    require(config.eval.path or config.data.path, "No prompts are set. Pass eval.path=<file or hub data set>.")
    tunes = config.serve.launch
    if not config.eval.path or (tunes and config.data.path not in (None, SELF)):
        return read_data(inputs, is_seen)
    limits = Limits(selection=config.select.limit if tunes else None, test=config.eval.limit)
    return only_test(read_section(inputs, "eval"), limits, is_seen)


def read_section(inputs: Inputs, section: str, linker: Linker | None = None) -> Reading:
    """Read all that `data.path` or `eval.path` holds, without splitting it."""
    sources = _sources_on_disk(inputs, section)
    return read_prompts(sources, inputs.renderer, max_bad_share=inputs.config.data.max_bad_share, linker=linker)


def prompts_for_drafts(inputs: Inputs, drafts: Sequence[str], rivals: Sequence[str] = ()) -> tuple[Inputs, Data]:
    """Return the prompts to measure stored drafts on, and the inputs with those prompts' sampling.

    The first draft's run supplies the prompts that the config leaves unset.
    """
    if drafts and not (inputs.config.data.path or inputs.config.eval.path):
        return inputs, stored_data(drafts[0], inputs)
    data = read_test_data(inputs, Seen([*drafts, *rivals], inputs.renderer))
    if inputs.config.serve.launch and not data.splits.selection:
        tested = {without_terms(each.prompt) for each in data.splits.test}
        kept = [each for each in stored_selection(drafts[0], inputs.config) if without_terms(each.prompt) not in tested]
        data = replace(data, splits=replace(data.splits, selection=kept))
    if drafts:
        room = inputs.pretrained.context_length - max((len(each.prompt) for each in data.splits.test), default=0)
        inputs = inputs.with_config(inherit_derived_length(drafts[0], inputs.config, room))
    return inputs.with_traffic(data.summary), data


def known_findings(inputs: Inputs, summary: dict[str, Any]) -> list[Finding]:
    """Return what is known before anything runs, given the content of data.json."""
    config = inputs.config
    findings = list(data_findings(summary, config.sampling, config.is_given("sampling.temperature")))
    with suppress(UserError):  # A host that only talks to a server may have no copy of the target.
        findings += target_findings(inputs.pretrained, inputs.renderer)
        findings += inputs.findings()
    return findings


def _ranks_as_team(inputs: Inputs, sources: Sequence[Source]) -> Team:
    """Let the ranks share the reading if they would all read the same. If not, each does its own, and a job notices."""
    if ranks.count() == 1:
        return Team()
    config = inputs.config
    files = [[file_digest(path) for path in source_files(source) or ()] for source in sources]
    rendering = inputs.renderer.key, inputs.renderer.max_tokens, inputs.pretrained.tokenizer_key
    own = sources, files, rendering, config.replies.source, config.data.max_bad_share
    is_same = all(each == own for each in ranks.gather(own))
    return Team(ranks.rank(), ranks.count(), ranks.gather) if is_same else Team()


def _sources_on_disk(inputs: Inputs, section: str) -> list[Source]:
    """List the sources of `data` or `eval`. Those whose rows are made here are replaced by the file of those rows."""
    makers = {DRAWINGS: _write_drawings, SELF: _write_own_prompts}
    sources = section_sources(getattr(inputs.config, section), section)
    return [makers[source.path](inputs, source) if source.path in makers else source for source in sources]


def _write_drawings(inputs: Inputs, source: Source) -> Source:
    config = inputs.config
    count = rows_needed((config.eval if source.split == "test" else config.data).limit or 0)
    path = ranks.on_main(lambda: write_drawings(config.cache.path, source.split, count))
    return replace(source, path=str(path), fields={})


def _write_own_prompts(inputs: Inputs, source: Source) -> Source:
    config = inputs.config
    if config.dry_run:  # Even finding them in the cache would read the weights, for their fingerprint.
        require(inputs.renderer.template.jinja, NEEDS_TEMPLATE)
        log.info("The target will write its own prompts, which a dry run leaves out.")
        return source
    count = rows_needed(config.data.limit or config.eval.limit or 0)
    prompts = SelfPrompts(
        config.cache.path, inputs.renderer, inputs.pretrained.fingerprint, count=count, seed=config.reply_seed
    )
    if not ranks.on_main(prompts.path.exists):
        ranks.on_first_replica(lambda: prompts.write(lambda: inputs.training_target))
    return replace(source, path=str(prompts.path), fields={})
