"""`python -m train.distill` runs the main job: it trains, selects and tests a draft. Repeating it resumes."""

from typing import Any

from conf.entry import run_command
from conf.schema import Config
from distill.job import run_stages
from eval.verdict import exit_code
from train.job import Job
from train.stages import Prompts, Replies, Selection, Test, Training


def run_job(config: Config) -> dict[str, Any]:
    """Train, select and test a draft, and return the report. A dry run returns the content of data.json."""
    with Job(config) as job:
        prompts = run_stages(Prompts(job))
        job.open_folder(prompts)
        if config.dry_run:
            return prompts.summary
        job.load_target()
        report = run_stages(
            Replies(job),  # The target answers the training prompts.
            Training(job),  # The draft learns from its logits; accept length picks the finalists.
            Selection(job),  # Speed picks one finalist and its depth.
            Test(job),  # The winner is measured on prompts that nothing else has seen.
        )
    job.show(report)
    return report


def main() -> None:
    run_command(lambda config: exit_code(run_job(config)))


if __name__ == "__main__":
    main()
