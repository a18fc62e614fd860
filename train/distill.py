"""`python -m train.distill` runs the main job: it trains, selects and tests a draft. Repeating it resumes."""

from typing import Any

from conf.schema import Config
from distill.run import run_stages
from eval.sweep import run_reporting
from train.job import Job
from train.selection import EngineSelection, Selection
from train.stages import Prompts, Replies, Training
from train.testing import Test


def run_job(config: Config) -> dict[str, Any]:
    """Train, select and test a draft, and return the report. A dry run returns the content of data.json."""
    with Job(config) as job:
        prompts = run_stages(Prompts(job))
        job.open_folder(prompts)
        if config.dry_run:
            return job.summary
        job.load_target()
        report = run_stages(
            Replies(job),  # The target answers the training prompts.
            Training(job),  # The draft learns from its logits; accept length picks the finalists.
            (EngineSelection if config.serve.launch else Selection)(job),  # Speed picks one finalist and its depth.
            Test(job),  # The winner is measured on prompts that nothing else has seen.
        )
    job.show(report)
    return report


def main() -> None:
    run_reporting(run_job)


if __name__ == "__main__":
    main()
