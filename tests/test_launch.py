"""launch/run.sh against stand-ins for SLURM's commands. tests/cluster runs it under the real ones."""

import os
import subprocess
from pathlib import Path

import pytest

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
