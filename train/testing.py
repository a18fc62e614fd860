"""Defines the last stage, which measures the selected draft on the test prompts: in our loop, or in the engine."""

from dataclasses import replace
from typing import Any

from distill import digest, log
from distill.drafters import saved_traits
from distill.drafters.loading import NATIVE, has_native
from distill.job import ranks
from eval.report import write_report
from eval.report.card import write_card
from eval.report.provenance import has_same_stops, run_report
from eval.rivals import fingerprint_of, named_rivals
from eval.run import report_by_replay, report_in_engine, report_on_drafts
from eval.served.session import confirming
from eval.served.tune import Tuned
from eval.verdict import with_verdict
from train.data.served import ServedTarget
from train.stages import JobStage


class Test(JobStage):
    """Measures best/ on the test prompts, and writes the report and the model card."""

    @property
    def key(self) -> str:
        job, settings = self.job, self.job.config.eval
        others = ["with lookup"] * settings.with_lookup + ([job.session.key] if job.config.serve.launch else [])
        others += [f"{role} {fingerprint_of(name)}" for role, name in named_rivals(settings, job.source).items()]
        others += [NATIVE] * bool(settings.native and has_native(job.source))
        return digest([list(map(ascii, job.data.splits.test)), job.timed_on, settings.lookup, *others])

    def load(self) -> dict[str, Any] | None:
        """Return a finished run's report, written again with the verdict for the present `eval.min_speedup`."""
        report, settings = self.job.stored("report.json"), self.job.config.eval
        if (report.get("tested_on"), report.get("min_confidence")) != (self.key, settings.min_confidence):
            return None
        if not (run_report(str(self.job.folder / "best"))[1] and has_same_stops(report, self.job.source)):
            log.warning("Warning: the draft or the stop tokens have changed since the report, so it is measured again.")
            return None
        log.info("This run is finished.")
        write_report(self.job.folder, report := with_verdict(report, settings.min_speedup))
        self._write_card(report)
        return report

    def begin(self) -> None:
        self.job.start_tracking()  # Here, so that repeating a finished run does not open it again in W&B.

    def compute(self, given: dict[str, Any]) -> dict[str, Any]:
        job, best = self.job, str(self.job.folder / "best")
        if not job.config.run.test:
            return given  # With run.test=false, the selection is handed on in place of a report.
        self._steps, prompts = given["steps"], job.test_prompts()
        extra = {"selection": given["table"], "checkpoint": given["checkpoint"], "tested_on": self.key}
        tuned = {row["concurrency"]: Tuned.from_record(best, row) for row in given.get("tuning", ())}
        splits = replace(job.data.splits, selection=job.selection, test=prompts)
        if job.is_served and isinstance(job.target, ServedTarget):
            session = job.session if job.config.serve.launch else None
            return report_by_replay(
                job, best, given["depth"], splits, job.folder, session, tuned, job.target.warnings, **extra
            )
        if job.config.serve.launch:
            return report_in_engine(job.session, tuned, splits, job.folder, **extra)
        winner = [best], [given["depth"]], [given.get("nodes", 0)], prompts, job.folder, job.native
        extra["confirm_with"] = confirming(job.config)
        return ranks.on_first_replica(lambda: report_on_drafts(job.config.eval, job.bench, *winner, **extra))

    def save(self, result: dict[str, Any]) -> None:
        if self.job.config.run.test:
            self._write_card(result)
            self.job.tracker.conclude(self._steps, result)

    def _write_card(self, report: dict[str, Any]) -> None:
        best, target = self.job.folder.absolute() / "best", self.job.source
        depth = (report.get("alone") or report.get("loop", report))["depth"]
        write_card(
            best, saved_traits(str(best), target), target, report, depth, str(best), is_measured="loop" in report
        )
