"""Fits a job into a process that submitit has started: its tasks become ranks, and it saves before it is requeued."""

import logging
import os
import re
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from distill import UserError
from distill.run import ranks
from distill.run.signals import unwinding_first

_SAVING_SHARE = 0.8  # Of the time between the warning and the limit. The rest is for requeueing.


class SubmittedJob:
    """Stands for the submitit job of which this process is a task."""

    def __init__(self) -> None:
        import submitit  # An extra.

        self._environment: Any = submitit.JobEnvironment()

    @property
    def is_first_task(self) -> bool:
        return self._environment.global_rank == 0

    @property
    def files(self) -> str:
        """Return the path with which the names of the job's logs and pickles begin."""
        return str(Path(self._environment.paths.folder, f"{self._environment.job_id}_"))

    @contextmanager
    def running(self, warning_seconds: float) -> Iterator[None]:
        """Run the block as a rank. After a signal, it saves before submitit decides whether to requeue the job."""
        from submitit.core.utils import UncompletedJobError

        logging.getLogger("submitit").propagate = False  # It has handlers of its own.
        self._export_rank()
        try:
            with unwinding_first(_SAVING_SHARE * warning_seconds):
                yield
                ranks.leave()
        except UncompletedJobError:
            fix = "The same command resumes; raise hydra.launcher.timeout_min."
            raise UserError(f"The job ran out of time too often to be requeued. {fix}") from None
        except SystemExit:
            # The first task must leave no result, or the sweep would not wait for the requeued job. Any other must
            # leave one, and must not fail, for which SLURM may kill the first.
            if self.is_first_task:
                raise

    def _export_rank(self) -> None:
        """Set the variables that torchrun would."""
        job = self._environment
        os.environ["WORLD_SIZE"] = str(job.num_tasks)
        if job.num_tasks == 1:
            return
        os.environ["RANK"] = str(job.global_rank)
        # With GPUs of its own, a task sees no others.
        os.environ["LOCAL_RANK"] = "0" if "SLURM_GPUS_PER_TASK" in os.environ else str(job.local_rank)
        os.environ["LOCAL_WORLD_SIZE"] = str(job.num_tasks // job.num_nodes)
        os.environ["GROUP_RANK"] = str(job.node)
        os.environ.setdefault("MASTER_PORT", str(10000 + int(job.raw_job_id) % 20000))
        if "MASTER_ADDR" not in os.environ:
            os.environ["MASTER_ADDR"] = _node_address(job.hostnames[0]) if job.num_nodes > 1 else "127.0.0.1"


def _node_address(node: str) -> str:
    """Return the address of a SLURM node, whose name need not be a host's."""
    shown = subprocess.run(["scontrol", "show", "node", node], capture_output=True, text=True, check=False).stdout
    address = re.search(r"NodeAddr=(\S+)", shown)
    return address[1] if address else node
