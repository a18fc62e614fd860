"""Runs the jobs of a multirun, and collects how they ended, from whichever processes a launcher gives them."""

import os
import re
import shutil
import sys
import traceback
import uuid
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from omegaconf import DictConfig

from conf.compose import build_config, job_overrides, quote_override
from conf.mistakes import MISTAKES, error_message
from conf.overrides import public_overrides
from conf.plugins import is_search, prepare_submitit, uses_submitit, warning_seconds
from conf.process import set_up_ranks
from conf.schema import Config
from distill import UserError, digest, first_line, log, printable, read_json, redacted, require, write_json
from distill.run import ranks
from distill.run.submitted import SubmittedJob

_HYDRAS_COPY = "multirun.yaml"  # Hydra copies the command line into this file, with any secret. Nothing reads it.
_OWN_FOLDERS = "To compare the engine's settings, train once, and sweep them with `draftsmith eval` and no run.dir."
_NO_SCORE = "The sweeper needs each job's score on the selection prompts, which only `draftsmith distill` has"


@dataclass(frozen=True)
class Outcome:
    """Says how a job ended."""

    code: int = 0
    score: dict[str, Any] | None = None  # As in selection.json.
    figures: dict[str, Any] = field(default_factory=dict)  # What a sweep's table shows of the job's report.
    error: str | None = None
    label: str = ""
    number: int = 0
    files: str | None = None  # How the paths of submitit's files for the job begin.


@dataclass(frozen=True)
class Reporting:
    """Describes a command whose jobs write reports."""

    folder: Callable[[Config], Path]  # Returns where a job writes its report.
    compare: Callable[[Sequence[Outcome]], None]  # Shows the outcomes of a sweep.
    has_score: bool


def is_trial(config: Config) -> bool:
    """Return whether a job belongs to a sweep, Hydra's or W&B's, and so needs a score."""
    return bool(config.label or os.environ.get("WANDB_SWEEP_ID"))


class Sweep:
    """Holds what the jobs of a sweep share. A launcher pickles it, so the jobs answer through files."""

    def __init__(self, arguments: Sequence[str], reporting: Reporting | None, *, full_errors: bool) -> None:
        self._arguments = list(arguments)
        self._reporting = reporting
        self._full_errors = full_errors
        self._folder: Path | None = None  # Holds the jobs' outcomes, once the sweep has begun.
        self._is_submitted = False
        self._may_have_jobs = False  # Whether jobs may be waiting or running in other processes.

    def begin(self, composed: DictConfig) -> None:
        """Check the sweep before any of its jobs is launched."""
        self._is_submitted = uses_submitit(composed.hydra)
        if is_search(composed.hydra):
            require(self._reporting and self._reporting.has_score, f"{_NO_SCORE}. Leave hydra/sweeper unset.")
            require(not composed.dry_run, f"{_NO_SCORE}, and only without dry_run=true.")
        if self._is_submitted:
            prepare_submitit(composed)
            self._may_have_jobs = True
        folder = Path(composed.hydra.sweep.dir).absolute()
        folder.mkdir(parents=True, exist_ok=True)
        (folder / _HYDRAS_COPY).touch(mode=0o600)
        self._folder = folder / f".outcomes-{uuid.uuid4().hex}"

    def run_job(self, job: Callable[[Config], Outcome], composed: DictConfig, hydra_settings: Any) -> float | None:
        """Run one job, and return its score. If it fails, it has none, and the sweep goes on."""
        Path(hydra_settings.sweep.dir, _HYDRAS_COPY).unlink(missing_ok=True)
        submitted = SubmittedJob() if self._is_submitted else None
        label = self._label(public_overrides(job_overrides(hydra_settings)))
        number = hydra_settings.job.num + 1

        def record(outcome: Outcome) -> None:
            if submitted.is_first_task if submitted else ranks.is_main():
                whole = replace(outcome, label=label, number=number, files=submitted.files if submitted else None)
                write_json(self._file(f"{number}.json"), asdict(whole))

        outcome = Outcome(1, error="It has not ended. The same command resumes.")
        record(outcome)
        try:
            with submitted.running(warning_seconds(hydra_settings)) if submitted else nullcontext(), ranks.lost_ranks():
                config = build_config(composed, hydra_settings)
                # A sweep that is repeated keeps its W&B group.
                config.wandb.group = config.wandb.group or f"sweep-{digest(self._arguments)[:10]}"
                config.label = label
                set_up_ranks(config)
                log.info("\nJob %d of the sweep: %s", number, printable(label))
                ranks.on_main(lambda: self._claim_report(config))
                outcome = job(config)
        except Exception as error:
            outcome = self._report_failure(error)
            if ranks.count() > 1 and not submitted:  # The other ranks may not have failed, and share the next job.
                sys.exit(1)
        record(outcome)
        return outcome.score["value"] if outcome.score else None

    def conclude(self, *, is_complete: bool = True) -> int:
        """Show how the jobs ended, and return their highest exit code. Every rank must call this."""
        if self._folder is None:
            return 0
        outcomes = self._outcomes()
        if self._is_submitted:
            _show_submitted(outcomes)
        if self._reporting and outcomes and ranks.is_main():
            self._reporting.compare(outcomes)
        if is_complete:  # The pickles hold the command line, and no job needs them any more.
            self._may_have_jobs = False
            for files in (Path(outcome.files) for outcome in outcomes if outcome.files):
                for pickle in files.parent.glob(f"{files.name}*.pkl"):
                    pickle.unlink(missing_ok=True)
        return max((outcome.code for outcome in outcomes), default=0)

    def clean_up(self) -> None:
        if self._may_have_jobs:
            log.warning("Warning: any submitted jobs that have not ended go on by themselves.")
        if self._folder:
            (self._folder.parent / _HYDRAS_COPY).unlink(missing_ok=True)
            shutil.rmtree(self._folder, ignore_errors=True)

    def _outcomes(self) -> list[Outcome]:
        """Return the outcomes of the jobs that have started, in their order."""
        paths = self._folder.glob("*.json") if self._folder else ()
        found = ranks.on_main(lambda: [Outcome(**read_json(path)) for path in paths])
        return sorted(found, key=lambda outcome: outcome.number)

    def _file(self, name: str) -> Path:
        if self._folder is None:
            raise UserError("A sweep needs hydra.callbacks.sweep. Leave that key as it is.")
        return self._folder / name

    def _label(self, overrides: Sequence[str]) -> str:
        """Join those of a job's overrides that its sweep varies, on the command line or in a file."""
        asked = [quote_override(each) for each in self._arguments if re.match(r"[+~]*\w[\w./@]*=", each)]
        parsed = OverridesParser.create().parse_overrides(asked)
        swept = {each.get_key_element() for each in parsed if each.is_sweep_override()}
        fixed = {each.get_key_element() for each in parsed} - swept
        varied = [each for each in overrides if each.partition("=")[0] not in fixed]
        return " ".join(varied or overrides)

    def _claim_report(self, config: Config) -> None:
        """Refuse a job that differs from another only in the engine's settings, since the two share a folder."""
        if self._reporting and config.serve.launch:
            claim = self._file(digest(str(self._reporting.folder(config))))
            if not claim.exists():  # Of two jobs that come at once, the lock of the run's folder refuses one.
                claim.write_text(config.label)
            owner = claim.read_text()
            require(owner == config.label, f"This job would overwrite the report of {owner}. {_OWN_FOLDERS}")

    def _report_failure(self, error: Exception) -> Outcome:
        is_mistake = isinstance(error, MISTAKES)
        message = error_message(error) if is_mistake else f"{type(error).__name__}: {first_line(error)}"
        is_brief = is_mistake and not self._full_errors
        print(f"Error: {message}" if is_brief else redacted(traceback.format_exc()), file=sys.stderr)
        return Outcome(1, error=message)


def _show_submitted(outcomes: Sequence[Outcome]) -> None:
    """Say how each job ended, since its own output went to its log."""
    for outcome in outcomes:
        log.info("Job %d of the sweep: %s (%s*_log.*)", outcome.number, printable(outcome.label), outcome.files)
        if outcome.error:
            print(f"Error: {outcome.error}", file=sys.stderr)
