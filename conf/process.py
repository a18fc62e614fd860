"""Sets up the process of a job, whether the command line or a launcher has started it."""

import io
import logging
import sys

import transformers

from conf.schema import Config
from distill import log
from distill.run import ranks


def set_up_output() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):  # A batch job's locale may know only ASCII.
        sys.stdout.reconfigure(errors="backslashreplace")
    logging.basicConfig(format="%(message)s", level=logging.WARNING)
    log.setLevel(logging.INFO if ranks.is_main() else logging.ERROR)
    transformers.logging.disable_progress_bar()


def connect_ranks(config: Config) -> None:
    is_on_paper = config.dry_run and config.plan.device  # Such a plan needs one process, whatever it plans.
    shards = 1 if is_on_paper else config.target.shards
    ranks.connect(shards, config.runtime.device, config.distributed.timeout_minutes)


def set_up_ranks(config: Config) -> None:
    connect_ranks(config)
    set_up_output()  # Only the main rank logs, and the ranks are known once they are connected.
