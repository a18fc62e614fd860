"""Runs submitit's local jobs in forked processes, since a new one takes seconds to import torch."""

import os
from pathlib import Path

import pytest
from submitit.core.submission import process_job

from tests import jobs, shortcuts


class ForkedJob:
    """Stands for the process that `submitit.local.local.start_controller` starts."""

    def __init__(self, folder, **_):
        self._process = jobs.CONTEXT.Process(target=_run, args=(folder, Path.cwd(), dict(os.environ)))
        self._process.start()
        self.pid = self._process.pid

    def poll(self):
        return self._process.exitcode


def _run(folder, working_folder, environment):
    shortcuts.take(pytest.MonkeyPatch().setattr)
    os.chdir(working_folder)
    os.environ.update(environment, SUBMITIT_EXECUTOR="local", SUBMITIT_LOCAL_JOB_ID=str(os.getpid()))
    process_job(folder)
