"""Defines the last stage, which measures the selected draft on the test prompts: in our loop, or in the engine."""

from dataclasses import replace
from typing import Any

from distill import digest, log, redacted
from distill.drafters import saved_traits
from distill.drafters.loading import NATIVE, has_native
from distill.findings import UNCHECKED
from distill.run import ranks
from distill.run.folder import read_metrics
from distill.run.origin import fingerprint_of, has_same_stops, run_report
from distill.run.upgrade import with_findings
from eval.judge import Contenders, judge, judge_in_engine
from eval.report.card import write_card
from eval.report.files import write_report, write_result
from eval.result import Result, Selected
from eval.rivals import named_rivals
from eval.served.session import confirming
from eval.served.tune import Tuned
from eval.verdict import with_verdict
from train.stages import JobStage


class Test(JobStage):
    """Measures best/ on the test prompts, and writes the report and the model card."""

    @property
    def key(self) -> str:
        job = self.job
        settings = self.job.config.eval
        others = ["with lookup"] * settings.with_lookup + ([job.session.key] if job.config.serve.launch else [])
        others += [f"{role} {fingerprint_of(name)}" for role, name in named_rivals(settings, job.pretrained).items()]
        others += [NATIVE] * bool(settings.native and has_native(job.pretrained))
        return digest([list(map(ascii, job.data.splits.test)), job.timed_on, settings.lookup, *others])

    def load(self) -> dict[str, Any] | None:
        """Return a finished run's report, written again with the verdict for the present `eval.min_speedup`."""
        report = self.job.stored("report.json")
        settings = self.job.config.eval
        if (report.get("tested_on"), report.get("min_confidence")) != (self.key, settings.min_confidence):
            return None
        if not (run_report(str(self.job.folder / "best"))[1] and has_same_stops(report, self.job.pretrained)):
            log.warning("Warning: the draft or the stop tokens have changed since the report, so it is measured again.")
            return None
        if "findings" not in report:
            report = with_findings(report, [each for each in self.job.known_findings() if each.blocks])
            if any(each["name"] == UNCHECKED for each in report["findings"]):
                log.warning("Warning: the report did not check the engine's output, so it is measured again.")
                return None
        log.info("This run is finished.")
        report = redacted(with_verdict(report, settings.min_speedup))
        write_report(self.job.folder, report)
        if "loop" in report:
            self.job.session.restore_files(report, str(self.job.folder / "best"))
        self._write_card(report)
        return dict(report)

    def restore(self, stored: dict[str, Any]) -> dict[str, Any]:
        """Log the test's metrics, if the job that wrote the report was killed before it could."""
        job = self.job
        metrics = self.job.folder / "metrics.jsonl"
        if ranks.on_main(lambda: metrics.exists() and not any("test/depth" in row for row in read_metrics(metrics))):
            job.start_tracking()
            ranks.on_main(lambda: job.tracker.conclude(job.stored("selection.json").get("steps", 0), stored))
        return stored

    def begin(self) -> None:
        self.job.start_tracking()  # Here, so that repeating a finished run does not open it again in W&B.

    def compute(self, given: dict[str, Any]) -> dict[str, Any]:
        job = self.job
        if not job.config.run.test:
            return given  # With run.test=false, the selection is handed on in place of a report.
        self._steps = given["steps"]
        selected = Selected(given["checkpoint"], given["table"], self.key)
        result = replace(self._judge(given), selected=selected).noting(*job.known_findings())
        return ranks.on_main(lambda: write_result(job.folder, result, job.config.eval.min_speedup))

    def _judge(self, selection: dict[str, Any]) -> Result:
        job = self.job
        best = str(self.job.folder / "best")
        if job.config.serve.launch:
            tuned = {row["concurrency"]: Tuned.from_record(best, row) for row in selection["tuning"]}
            splits = replace(job.data.splits, selection=job.selection, test=job.test_prompts())
            return judge_in_engine(job.session, tuned, splits)
        result = judge(job, Contenders([best], [selection["depth"]], [selection.get("nodes", 0)]), job.test_prompts())
        return replace(result, confirm_with=confirming(job.config))

    def save(self, result: dict[str, Any]) -> None:
        if self.job.config.run.test:
            self._write_card(result)
            self.job.tracker.conclude(self._steps, result)

    def _write_card(self, report: dict[str, Any]) -> None:
        best = self.job.folder.absolute() / "best"
        target = self.job.pretrained
        depth = (report.get("alone") or report.get("loop", report))["depth"]
        write_card(
            best, saved_traits(str(best), target), target, report, depth, str(best), is_measured="loop" in report
        )
