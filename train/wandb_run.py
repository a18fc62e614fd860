"""Sends a run's metrics, findings, report and draft to W&B."""

import os
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from conf.keys import flatten
from conf.overrides import FREE_TEXT
from conf.schema import Config
from distill import Finding, first_line, log, redacted, without_prose
from distill.files import keep_private
from distill.findings import distinct
from distill.run import RunFolder
from distill.run.leaks import HASHES_FILE
from eval.report.files import write_report
from eval.report.tables import describe_speculation
from eval.report.view import Record, Report
from eval.stored import TEMPLATE_FILE

_START_SECONDS = 30
_FINISH_SECONDS = 120
_SUMMARY = ("accept_length", "depth", "verdict", "verdict_for", "replace", "advice")
_FROM_PROMPTS = (HASHES_FILE, TEMPLATE_FILE)  # The files of a draft that can give a prompt away.


class WandbRun:
    """Logs to W&B once started. A failure never stops training, and no prompt text is sent unless the user asks."""

    def __init__(self, config: Config, folder: Path) -> None:
        self.config = config
        self.folder = folder
        self._run: Any = None
        self._failed: set[str] = set()

    def start(self) -> None:
        """Start the run in the mode that the user has set, and offline if that fails."""
        mode = "offline"
        with self._tolerate_failure("read its settings"):
            mode = wandb_mode(self.config.wandb.mode)
        if mode == "disabled":
            return
        for attempt in dict.fromkeys([mode, "offline"]):
            with self._tolerate_failure(f"start {attempt}"):
                self._run = _start_run(self.config, self.folder, attempt)
                return

    def log(self, metrics: dict[str, Any]) -> None:
        if self._run is not None:
            with self._tolerate_failure("log"):
                self._run.log(metrics)

    def show_findings(self, findings: Iterable[Finding]) -> None:
        """Put the findings so far into the run's summary."""
        if self._run is not None:
            found = distinct(findings)
            blocked_by = [finding.name for finding in found if finding.blocks]
            with self._tolerate_failure("log the findings"):
                self._run.summary.update({"findings": redacted(list(map(str, found))), "blocked_by": blocked_by})

    def conclude(self, report: Report) -> None:
        """Log the verdict, the table of the selection, and the artifacts that the user has asked for."""
        if self._run is None:
            return
        import wandb

        self.show_findings(report.findings)
        with self._tolerate_failure("log the result"):
            headline = {key: report[key] for key in _SUMMARY if key in report}
            self._run.summary.update(headline | {"speedup": (report["speedup"] or {}).get("value")})
            self._run.log({"select/table": wandb.Table(*_selection_table(report))})
        for kind in self.config.wandb.artifacts:
            with self._tolerate_failure(f"log the {kind}"):
                artifact = wandb.Artifact(f"{kind}-{self._run.id}", type="model" if kind == "draft" else kind)
                for path in self._draft_files() if kind == "draft" else self._report_files(report):
                    artifact.add_file(str(path))
                self._run.log_artifact(artifact)

    def _draft_files(self) -> list[Path]:
        paths = sorted((self.folder / "best").iterdir())
        return [path for path in paths if self.config.wandb.prompt_text or path.name not in _FROM_PROMPTS]

    def _report_files(self, report: Record) -> list[Path]:
        if self.config.wandb.prompt_text:
            return [self.folder / name for name in ("report.json", "report.html", "samples.jsonl")]
        folder = self.folder / "wandb" / "report"
        misses = [row | {"examples": []} for row in report.get("misses", ())]
        write_report(folder, report | {"examples": [], "misses": misses})
        return [folder / "report.json", folder / "report.html"]

    def finish(self, error: type | None) -> None:
        if self._run is not None:
            with self._tolerate_failure("finish"):
                if error and issubclass(error, SystemExit):  # A signal, after which the job is meant to go on.
                    self._run.mark_preempting()
                self._run.finish(exit_code=int(error is not None))

    @contextmanager
    def _tolerate_failure(self, action: str) -> Iterator[None]:
        """Turn an error into a warning, given once for each action."""
        try:
            yield
        except Exception as error:  # Whatever it is, the run is worth more than its dashboard.
            if action not in self._failed:
                log.warning("W&B could not %s: %s", action, first_line(error))
            self._failed.add(action)


def _selection_table(report: Report) -> tuple[list[Any], list[Any]]:
    """Return the columns and rows of all that was timed to choose the winner, in the engine or in our own loop."""
    if report.is_tuned:
        columns = ["concurrency", "checkpoint", "setting", "predicted", "speedup"]
        return columns, [
            [level["concurrency"], Path(row["draft"]).name, describe_speculation(row), row["predicted"], row["speedup"]]
            for level in report["tuning"]
            for row in level["timed"]
        ]
    columns = ["checkpoint", "depth", "nodes", "accept_length", "speedup", "low", "high"]
    return columns, [
        [row["draft"], row["depth"], row["nodes"], row["accept_length"], *row["speedup"].values()]
        for row in report["selection"]
    ]


def wandb_mode(mode: str) -> str:
    """Return the W&B mode to use. Online becomes offline without a login, since W&B would ask for one and wait."""
    if mode == "auto":
        mode = os.environ.get("WANDB_MODE") or mode
    if mode in ("disabled", "offline"):
        return mode
    import wandb  # Slow to import.

    folder = Path(os.environ.get("WANDB_CONFIG_DIR") or "~/.config/wandb").expanduser()
    settings = wandb.Settings(silent=True, settings_system=str(folder / "settings"))
    settings.update_from_system_settings()  # The files that `wandb offline` and `wandb login --host` write.
    settings.update_from_env_vars(dict(os.environ))
    if mode == "auto":
        mode = settings.mode
    if mode in ("online", "run", "shared") and not _has_login(settings):
        log.info("No W&B login, so it logs offline; `wandb sync` uploads the run later.")
        return "offline"
    return "offline" if mode == "dryrun" else mode


def _has_login(settings: Any) -> bool:
    from wandb.sdk.lib.wbauth import read_netrc_auth  # It knows the hosts' older names.

    return bool(settings.api_key or settings.identity_token_file or read_netrc_auth(host=settings.base_url))


def _run_id(folder: Path) -> str:
    """Return the W&B run's id, kept in the folder so that a resumed job continues it. A W&B sweep sets its own."""
    if os.environ.get("WANDB_SWEEP_ID") and os.environ.get("WANDB_RUN_ID"):
        return os.environ["WANDB_RUN_ID"]
    run = RunFolder(folder)
    if not run.read("wandb.json"):
        run.write("wandb.json", {"id": uuid.uuid4().hex[:12]})
    return run.read("wandb.json")["id"]


def _start_run(config: Config, folder: Path, mode: Any) -> Any:
    if mode == "offline":
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
    import wandb  # Slow to import, and it reads the variable above.

    settings = wandb.Settings(
        mode=mode,
        silent=mode == "offline",
        init_timeout=_START_SECONDS,
        finish_timeout=_FINISH_SECONDS,
        # The console, the command line and the working tree can all quote a prompt.
        console="off",
        x_disable_meta=True,
        disable_git=True,
        save_code=False,
    )
    hidden = () if config.wandb.prompt_text else FREE_TEXT
    values = {key: without_prose(value) if key.startswith(hidden) else value for key, value in flatten(config).items()}
    (folder / "wandb").mkdir(exist_ok=True)
    keep_private(folder / "wandb")
    run = wandb.init(
        id=_run_id(folder),
        resume="allow",
        name=config.label or folder.name,
        project=config.wandb.project,
        entity=config.wandb.entity,
        group=config.wandb.group,
        dir=folder,
        config=redacted(values),
        settings=settings,
    )
    run.define_metric("*", step_metric="step")  # W&B's own counter runs on where a resumed job repeats steps.
    run.define_metric("replies/*", step_metric="replies/seconds")
    return run
