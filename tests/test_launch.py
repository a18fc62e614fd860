"""launch/run.sh against stand-ins for SLURM's commands. tests/cluster runs it under the real ones."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from tests import jobs

ARRAY = {"SLURM_ARRAY_JOB_ID": "70", "SLURM_ARRAY_TASK_ID": "0"}


@pytest.mark.parametrize(("array", "job"), [({}, "70"), (ARRAY, "70_0")])
def test_only_the_task_that_ran_out_of_time_is_requeued(tmp_path, array, job):
    scripts = {"scontrol": 'echo "$@" >> calls', "srun": "trap 'exit 1' USR1; sleep 0.3; kill -USR1 $PPID; sleep 0.3"}
    for name, script in scripts.items():
        (tmp_path / name).write_text(f"#!/bin/bash\n{script}\nexit 1\n")
        (tmp_path / name).chmod(0o755)
    slurm = {"SLURM_JOB_ID": "70", "SLURM_JOB_NODELIST": "n", "SLURM_JOB_NUM_NODES": "1"} | array
    environment = os.environ | slurm | {"PATH": f"{tmp_path}:{os.environ['PATH']}"}
    subprocess.run(["bash", Path(__file__).parents[1] / "launch/run.sh"], cwd=tmp_path, env=environment, check=False)
    assert (tmp_path / "calls").read_text().splitlines()[-1] == f"requeue {job}"


@pytest.mark.slow
def test_the_time_to_save_does_not_depend_on_torchs_own_setting(tmp_path):
    scripts = {
        "scontrol": "",
        "srun": 'while [[ $1 == --* ]]; do shift; done; exec "$@"',
        "draftsmith": "trap '' USR1; touch ready; exec sleep 25",
        "python": f'unset TORCH_ELASTIC_SHUTDOWN_TIMEOUT; exec {sys.executable} "$@"',  # As torch 2.11 ignores it.
        "torchrun": 'exec python -m torch.distributed.run "$@"',
    }
    for name, script in scripts.items():
        (tmp_path / name).write_text(f"#!/bin/bash\n{script}\n")
        (tmp_path / name).chmod(0o755)
    slurm = {"SLURM_JOB_ID": "70", "SLURM_JOB_NODELIST": "n", "SLURM_JOB_NUM_NODES": "1", "SLURM_NODEID": "0"}
    address = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(jobs.free_port())}
    environment = os.environ | slurm | address | {"SAVE_SECONDS": "1", "PATH": f"{tmp_path}:{os.environ['PATH']}"}
    with subprocess.Popen(["bash", Path(__file__).parents[1] / "launch/run.sh"], cwd=tmp_path, env=environment) as job:
        while job.poll() is None and not (tmp_path / "ready").exists():
            time.sleep(0.05)
        signalled = time.monotonic()
        job.send_signal(signal.SIGUSR1)
    assert 1 <= time.monotonic() - signalled < 20
