"""The test in our own loop resumes prompt by prompt, spreads over the ranks, and is cut short for a sharded target."""

import shutil
import signal
import stat
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file, save_file

import eval.measure
from distill.drafters import Shape, load_draft
from eval.decode import Decoded
from eval.judges.sharded import costs_by_weights
from eval.judges.shared_test import timing_replicas
from eval.select import Candidate, Comparison
from tests import jobs, tiny
from tests.elsewhere import OnAnotherHost
from tests.simulated import launch_keys

COUNTS = "prompt_ids", "output_ids", "rounds", "proposed", "accepted", "conversation", "turn", "baseline_tokens"


def counts(folder):
    return [[row[key] for key in COUNTS] for row in tiny.read(Path(folder, "samples.jsonl"))]


def stored(folder="run"):
    return sorted(Path(folder).glob("unfinished_test/*/[0-9]*.json"))


@pytest.fixture
def timed(monkeypatch):
    """Lists the numbers of the prompts that tests time. Ctrl-C is pressed once it has `most` of them."""
    seen = SimpleNamespace(numbers=[], most=None)
    real = eval.measure.Bench.time_each

    def spy(bench, decoders, prompts, label):
        for number, runs in real(bench, decoders, prompts, label):
            if label == "Testing":
                if len(seen.numbers) == seen.most:
                    seen.most = None
                    raise KeyboardInterrupt
                seen.numbers.append(number)
            yield number, runs

    monkeypatch.setattr(eval.measure.Bench, "time_each", spy)
    return seen


@pytest.fixture
def job(small_job):
    return *small_job, "eval.depths=[2]", "eval.limit=4", "train.max_steps=2", "select.evaluations=1", "run.dir=run"


@pytest.mark.parametrize("name", ["distill", "eval"])
def test_a_stopped_test_goes_on_after_its_last_prompt_with_the_same_counts(command, job, timed, saved_draft, name):
    path = tiny.write_rows("chats.jsonl", [{"turns": [f"w{n}", f"w7 w{n}"]} for n in range(10, 50)])
    Path(path).chmod(0o600)
    job = name, *job, f"data.path={path}", "sampling.temperature=1"
    if name == "eval":
        job = *job, f"draft={saved_draft('eagle3')}", "eval.with_lookup=true"
    timed.most = 2
    with pytest.raises(SystemExit):
        command(*job)
    assert [stat.S_IMODE(path.stat().st_mode) for path in stored()] == [0o600] * 2
    stored()[0].write_text("{")
    command(*job)
    assert timed.numbers == [0, 1, 0, 2, 3]
    assert not Path("run/unfinished_test").exists()
    command(*job, "run.dir=whole")
    assert counts("run") == counts("whole")
    assert max(row[COUNTS.index("turn")] for row in counts("run")) == 1


@pytest.mark.parametrize("change", ["eval.max_new_tokens=8", "seed=1", "eval.lookup=false", "weights"])
def test_under_other_conditions_it_begins_anew(command, job, timed, saved_draft, change):
    draft = shutil.copytree(saved_draft("eagle3"), Path("draft"))
    job = "eval", *job, f"draft={draft}", "eval.limit=2"
    timed.most = 1
    with pytest.raises(SystemExit):
        command(*job)
    if change == "weights":
        path = draft / "model.safetensors"
        weights = load_file(path)
        save_file(weights | {"fc.weight": 2 * weights["fc.weight"]}, path)
    command(*job, *([] if change == "weights" else [change]))
    assert timed.numbers == [0, 0, 1]


@pytest.mark.parametrize(
    ("kind", "everyone", "replicas"),
    [
        ("cuda", [(0, "H100"), (1, "H100"), (2, "A100"), (3, "H100")], [0, 1, 3]),
        ("cpu", [("a", "x86"), ("a", "x86"), ("b", "x86"), ("b", "x86")], [0, 2]),
    ],
)
def test_one_replica_times_on_each_device_that_is_like_the_first(monkeypatch, kind, everyone, replicas):
    told = []
    monkeypatch.setattr("distill.run.ranks.concatenate", lambda own: told.extend(own) or everyone)
    monkeypatch.setattr("distill.run.ranks.host", lambda: "a")
    assert timing_replicas(SimpleNamespace(device=torch.device(kind), describe=dict)) == replicas
    assert told[0][0] == everyone[0][0]


@pytest.mark.slow
def test_ranks_share_the_test_only_on_machines_of_their_own(command, job):
    job = "eval", *job, "draft=lookup", "eval.limit=5"
    command(*job, "run.dir=whole")
    kill = jobs.Fault("eval.judges.shared_test.write_json", 2, signal.SIGKILL, rank=1)
    assert jobs.run(2, *job, "run.dir=shared", fault=kill._replace(call=1)).codes == [0, 0]  # Rank 1 times nothing.
    assert jobs.run(2, *job, fault=OnAnotherHost(kill)).codes == [1, -signal.SIGKILL]
    assert [path.stem for path in stored()] == ["0", "1", "2", "4"]
    ended = jobs.run(2, *job, fault=OnAnotherHost())
    assert "Resuming the test after 4 of its 5 prompts" in ended.logs[0]
    assert counts("run") == counts("shared") == counts("whole")


def test_beside_shards_a_deeper_chain_has_to_pay_for_its_steps(target, saved_draft):
    draft = load_draft(saved_draft("eagle3"), target)
    plain = [Decoded([1], [0] * 31, [1] * 30, [0] * 30, seconds=30)]

    def winner(deep_rounds, shards):
        runs = {
            Candidate("a", depth): [Decoded([1], [0] * 31, rounds, [depth] * len(rounds), seconds=len(rounds))]
            for depth, rounds in ((2, [2] * 15), (7, deep_rounds))
        }
        comparison = Comparison(plain, runs)
        assert comparison.winner.depth == 7  # By the loop's own time, in which the draft is free.
        costs = costs_by_weights(target, draft, [Shape(2), Shape(7)], shards=shards)
        return comparison.rank_by({"a": costs}).winner.depth

    assert [winner([2] * 13 + [4], 2), winner([6] * 5, 2)] == [2, 7]
    steps = [costs_by_weights(target, draft, [Shape(2)], shards=shards).rounds[2] for shards in (2, 4)]
    assert steps[0] < steps[1]


@pytest.mark.slow
def test_a_sharded_job_says_that_it_is_slow_and_leaves_the_long_test_to_the_engine(command, job, runs):
    own = f"target.model={runs.target}", f"data.path={runs.data}", "drafter.taps=[2,3,5]", "eval.depths=[2,3]"
    job = "distill", *job, *own, "target.shards=2"
    ended = jobs.run(2, *job)
    assert "target.shards=2 is slow" in ended.logs[0]
    assert "features.mode=engine" in ended.logs[0]
    report = tiny.read("run/report.json")
    assert {("slow_shards", False), ("sharded_timings", True)} <= {(f["name"], f["blocks"]) for f in report["findings"]}
    assert all(row["steady"] < row["accept_length"] for row in (*report["selection"], *report["test"]))

    never = jobs.Fault("eval.measure.decode", signal=signal.SIGKILL)
    assert jobs.run(2, *job, *launch_keys("vllm"), "eval.limit=4", fault=never).codes == [0, 0]
    served = tiny.read("run/report.json")
    assert (served["verdict_for"]["engine"], served["loop"]["speedup"]) == ("vllm", None)
    assert "sharded_timings" not in [finding["name"] for finding in served["findings"]]


@pytest.mark.slow
def test_beside_an_engine_a_sharded_target_decodes_lookup_on_a_few_prompts_only(command, job, runs):
    own = (
        f"target.model={runs.target}",
        f"data.path={runs.data}",
        f"eval.path={tiny.write_prompts(Path('t.jsonl'), 10)}",
    )
    lookup = "eval", *job, *own, "target.shards=2", "draft=lookup", "run.dir=lookup", *launch_keys("vllm")
    lookup = *lookup, "eval.limit=10", "eval.max_new_tokens=4"
    assert jobs.run(2, *lookup).codes == [0, 0]
    assert len(tiny.read("lookup/samples.jsonl")) == 8
    assert tiny.read("lookup/report.json")["concurrency"][0]["requests"] == 10
