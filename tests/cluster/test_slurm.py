"""`make test-cluster`: the scripts in launch/ and submitit on a real SLURM. It needs root, and Debian's packages."""

import os
import re
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest
import yaml

from tests import jobs
from tests.tiny import read

pytestmark = pytest.mark.cluster
LAUNCH = Path(__file__).parents[2] / "launch"
SUBMITIT = ["--multirun", "hydra/launcher=submitit_slurm"]


def until(condition, seconds=240):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.1)
    return result


class Cluster:
    def __init__(self, folder, process):
        self.folder = folder
        self.enter = ["nsenter", "-t", Path(f"/proc/{process.pid}/task/{process.pid}/children").read_text().strip()]
        self.environment = os.environ | {
            "SLURM_CONF": str(folder / "slurm.conf"),
            "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
            "DRAFTSMITH_LAUNCH": str(LAUNCH),
            "GLOO_SOCKET_IFNAME": "lo",
        }

    def __call__(self, *command):
        return self.start(*command).communicate()[0]

    def start(self, *command):
        inside = list(map(str, [*self.enter, "-n", "-u", "-m", "-p", "env", "-C", Path.cwd(), *command]))
        output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        return subprocess.Popen(inside, env=self.environment, **output)

    def submit(self, script, *arguments, options=()):
        sizes = ["--gres=none", "--cpus-per-task=1", "--mem=0", *options]
        answer = self("sbatch", "--parsable", *sizes, LAUNCH / script, *arguments).strip()
        assert answer.isdigit(), answer
        return answer

    def ends(self, job):
        until(lambda: not self("squeue", "--noheader").strip())
        print(*(path.read_text()[-3000:] for path in Path().glob("slurm-*.out")))
        return re.findall(r"JobState=(\w+)", self("scontrol", "show", "job", job))


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    assert shutil.which("slurmctld"), "apt-get install slurmctld slurmd slurm-client munge iproute2"
    folder = tmp_path_factory.mktemp("slurm")
    script = Path(__file__).with_name("slurm.sh")
    namespaces = ["unshare", "--net", "--uts", "--pid", "--mount-proc", "--kill-child"]
    with subprocess.Popen([*namespaces, "bash", script, folder], stdin=subprocess.PIPE) as process:
        until(lambda: (folder / "started").exists() or process.poll() is not None)
        cluster = Cluster(folder, process)
        until(lambda: cluster("sinfo", "--noheader", "--format=%D %t").strip() == "2 idle", 30)
        yield cluster


@pytest.fixture
def job(small_job, command):
    return [*small_job, "train.log_every=1", "eval.depths=[2]", "eval.lookup=false", "select.evaluations=2"]


def test_a_two_node_job_is_signalled_requeued_and_ends_as_the_unbroken_one(cluster, job):
    job = [*job, "train.max_steps=200"]
    assert cluster.ends(cluster.submit("many_nodes.sbatch", *job, "run.dir=whole")) == ["COMPLETED"]
    number = cluster.submit("many_nodes.sbatch", *job, "run.dir=a run")
    until(Path("a run/metrics.jsonl").exists)
    cluster("scancel", "--batch", "--signal=USR1", number)
    assert cluster.ends(number) == ["COMPLETED"]

    assert re.search("Restarts=1.*NumNodes=2", cluster("scontrol", "--oneliner", "show", "job", number))
    (saved,) = re.findall(r"saved after step (\d+)", log := Path(f"slurm-{number}.out").read_text())
    assert int(saved) < 200
    assert f"Resuming after step {saved}." in log
    assert jobs.result("a run") == jobs.result("whole")


def test_a_sweep_runs_as_an_array_and_its_drafts_are_ranked(cluster, job):
    Path("arms.txt").write_text("# two arms\r\n\r\ndrafter=lm run.dir=runs/a;b\r\nseed=1 run.dir=runs/b\r\n")
    assert cluster.ends(cluster.submit("sweep.sbatch", "arms.txt", *job, options=["--array=1-2"])) == ["COMPLETED"] * 2
    assert cluster.ends(cluster.submit("eval.sbatch", *job, "draft=runs/*", "run.dir=ranked")) == ["COMPLETED"]
    assert sorted(row["draft"] for row in read("ranked/report.json")["ranking"]) == ["runs/a;b", "runs/b"]


def test_a_full_disk_fails_the_job_without_requeueing_and_it_resumes_when_there_is_room(cluster, job):
    small = cluster.folder / "small"
    cluster("dd", "if=/dev/zero", f"of={small}/ballast", "bs=1k", "count=3850")
    cluster.environment["RANKS_PER_NODE"] = "2"
    number = cluster.submit("one_node.sbatch", *job, f"run.dir={small}/run")
    assert cluster.ends(number) == ["FAILED"]
    assert "There is no room to write" in Path(f"slurm-{number}.out").read_text()
    cluster("rm", small / "ballast")
    assert cluster.ends(cluster.submit("one_node.sbatch", *job, f"run.dir={small}/run")) == ["COMPLETED"]
    assert '"verdict"' in cluster("cat", small / "run/report.json")
    del cluster.environment["RANKS_PER_NODE"]


def finish(sweep):
    """Wait for a submitted sweep. Return its output, and the log of each task."""
    output = sweep.communicate(timeout=360)[0]
    logs = [path.read_text() for path in sorted(Path("runs/multirun/.submitit").glob("*/*_log.err"))]
    print(output, *(log[-3000:] for log in logs))
    return output, logs


def test_submitit_makes_ranks_of_two_nodes_which_save_at_the_time_limit_and_resume(cluster, job, command):
    job = [*job, "train.max_steps=200"]
    sweep = cluster.start("draftsmith", "distill", *SUBMITIT, "hydra.launcher.nodes=2", *job, "run.dir=run")
    until(lambda: Path("run/metrics.jsonl").exists() or sweep.poll() is not None)
    number = cluster("squeue", "--noheader", "--format=%i").strip()
    cluster("scancel", "--signal=USR2", number)
    output, (first, second) = finish(sweep)

    assert (sweep.returncode, "highest score first" in output) == (0, True)
    assert re.search("JobName=draftsmith .*Restarts=1.*NumNodes=2", cluster("scontrol", "-o", "show", "job", number))
    (saved,) = re.findall(r"saved after step (\d+)", first)
    assert int(saved) < 200
    assert (f"Resuming after step {saved}." in first, "Resuming" in second) == (True, False)
    assert jobs.run(2, "distill", *job, "run.dir=whole").codes == [0, 0]
    assert jobs.result("run") == jobs.result("whole")


def test_optuna_searches_on_slurm_past_a_failed_trial_and_a_preempted_one(cluster, job):
    job = [*job, "train.max_steps=200", "run.test=false"]
    search = ["hydra/sweeper=optuna", "hydra.sweeper.n_trials=2", "hydra.sweeper.sampler.seed=0", "train.lr=-1.0,0.003"]
    sweep = cluster.start("python", "-m", "train.distill", *SUBMITIT, *search, *job)
    until(lambda: list(Path("runs").glob("*/metrics.jsonl")) or sweep.poll() is not None)
    (running,) = (path.parent.name for path in Path("runs").rglob("*_log.err") if "Run folder" in path.read_text())
    cluster("scontrol", "requeue", running)  # As in a preemption, it gets SIGTERM, and SLURM itself requeues it.
    output, logs = finish(sweep)

    assert (sweep.returncode, "failed: train.lr" in output, "Traceback" in output) == (1, True, False)
    (saved,) = re.findall(r"saved after step (\d+)", "".join(logs))
    assert f"Resuming after step {saved}." in "".join(logs)
    (selection,) = map(read, Path("runs").glob("*/selection.json"))
    best = yaml.safe_load(Path("runs/multirun/optimization_results.yaml").read_text())
    assert (best["best_params"], best["best_value"]) == ({"train.lr": 0.003}, selection["score"]["value"])


def test_a_sweep_that_slurm_refuses_ends_with_a_short_message(cluster, job):
    output = cluster("draftsmith", "prepare", *SUBMITIT, "hydra.launcher.partition=none", *job)
    assert ("nvalid partition" in output, "Traceback" in output) == (True, False)
