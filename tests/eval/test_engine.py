"""eval.engine against stand-ins on loopback, which replay a run's own rounds in each engine's words."""

import functools
import random
import threading
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

import pytest

from conf.compose import compose_config
from conf.schema import ServeConfig, ServerConfig
from distill import UserError
from distill.data import Conversation
from distill.engines import engines
from distill.engines.waves import Counters, Wave
from eval.report.verdict import verdict
from eval.served.bench import RunningServers
from eval.served.measure import measure_running
from eval.stats import Estimate
from tests import jobs, served, stand_in, tiny


class Replaying(stand_in.StandIn):
    """Answers with the rounds in `samples`. A `worse` one accepts nothing, and `others` are others' tokens."""

    def __init__(self, owner, samples, *, depth=3, worse=False, others=0, cap=None, arrivals=None):
        super().__init__([])
        self.owner = owner
        self.samples = {tuple(sample["prompt_ids"]): sample for sample in samples}
        self.depth = depth
        self.worse = worse
        self.others = others
        self.cap = cap
        self.arrivals = [] if arrivals is None else arrivals  # It adds its depth for each request.

    def get(self, path):
        pages = {
            "/v1/models": {"data": [{"id": "m", "owned_by": self.owner}]},
            "/server_info": {"speculative_algorithm": "EAGLE3", "max_running_requests": self.cap},
            "/props": {"endpoint_metrics": True, "total_slots": 2},
        }
        labels = '{engine="0",model_name="a} b"}'
        metrics = (f"{self.owner}:{name}_total{labels} {count:.1f}\n" for name, count in self.totals.items())
        return pages.get(path) or "".join(metrics)

    def post(self, path, body):
        self.arrivals.append(self.depth)
        sample = self.samples[tuple(body.get("prompt") or body["input_ids"])]
        steps = len(sample["rounds"]) if self.depth else 0
        accepted = sum(sample["accepted"]) if self.depth else 0
        if self.worse:
            steps += accepted
            accepted = 0
        self.totals.update(generation_tokens=self.others)
        return self.count(path, sample["output_ids"], steps=steps, accepted=accepted)


@pytest.fixture
def start(runs):
    with ExitStack() as stack:

        def start_server(owner, **settings):
            replaying = Replaying(owner, tiny.read(runs["eagle3"] / "samples.jsonl"), **settings)
            server = stack.enter_context(stand_in.http_server(replaying))
            threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
            stack.callback(server.shutdown)
            return f"http://127.0.0.1:{server.server_port}"

        yield start_server


def connect(url, baseline_url=None, engine=None):
    serve = ServeConfig(baseline_url=baseline_url, engine=engine)
    return RunningServers.connect(replace(default_config(), server=ServerConfig(url=url), serve=serve))


@functools.cache
def default_config():
    return compose_config([])


@pytest.fixture
def job(runs, command):
    return ["engine", f"draft={runs['eagle3']}", "serve.concurrency=[2]", "run.dir=out"]


@pytest.mark.parametrize("owner", ["vllm", "sglang", "llamacpp"])
def test_each_engines_counters_give_our_accept_length(command, job, runs, start, owner):
    command(*job, f"server.url={start(owner)}/v1", f"serve.baseline_url={start(owner, depth=0)}")
    report = tiny.read("out/report.json")
    ours = tiny.read(runs["eagle3"] / "report.json")
    assert (report["accept_length"], report["depth"]) == (ours["accept_length"], 3)
    assert [row["concurrency"] for row in report["concurrency"]] == [1, 2]
    for row in report["concurrency"]:
        assert row["accept_length"] == row["predicted_accept_length"]
        assert row["speedup"]["low"] < row["speedup"]["value"] < row["speedup"]["high"]
        assert row["same_outputs"] == row["requests"]
    assert (report["speedup"], report["verdict_for"]["concurrency"]) == (report["concurrency"][0]["speedup"], 1)
    assert report["verdict"] == verdict(Estimate(**report["speedup"]))
    assert [row["rounds"] for row in report["per_prompt"]] == [row["predicted_rounds"] for row in report["per_prompt"]]
    page = Path("out/report.html").read_text()
    assert ("Prompt by prompt" in page, "Tokens/s (plain)" in page, "What was measured" in page) == (True, True, False)


def test_a_gap_to_the_prediction_is_a_warning_and_one_server_gives_no_speedup(command, job, start, capsys):
    command(*job, f"server.url={start('sglang', worse=True)}")
    shown = capsys.readouterr().out
    assert "off the prediction" in shown
    assert "A speedup needs a second server" in shown
    assert [tiny.read("out/report.json")[key] for key in ("speedup", "verdict")] == [None, "inconclusive"]


def test_the_prediction_is_made_at_the_engines_depth(command, job, start):
    command(*job, f"server.url={start('sglang', depth=1)}")
    report = tiny.read("out/report.json")
    assert (report["depth"], report["predicted_accept_length"] <= 2) == (1, True)


@pytest.mark.parametrize(
    ("owner", "cap", "slots", "flag"),
    [
        ("sglang", None, 48, "--max-running-requests"),
        ("sglang", 3, 3, "--max-running-requests"),
        ("llamacpp", None, 2, "-np"),
    ],
)
def test_a_concurrency_above_the_servers_slots_is_left_out(start, caplog, owner, cap, slots, flag):
    assert connect(start(owner, cap=cap)).usable_levels([slots, slots + 1]) == [1, slots]
    assert f"has {slots} slots" in caplog.text
    assert f"Raise its {flag}." in caplog.text


def test_running_servers_are_warmed_up_and_take_turns_in_going_first(runs, start):
    arrivals = []
    servers = connect(start("vllm", arrivals=arrivals), start("vllm", depth=0, arrivals=arrivals))
    prompts = [Conversation(prompt) for prompt in served.prompts(runs["eagle3"])[:3]]
    (level,) = measure_running(servers, prompts, [1], draft="mine", depth=5)
    assert arrivals[-8:] == [0, 0, 3, 3, 3, 0, 0, 3]  # Each server's first request here is its warm-up.
    assert (level.best.draft, level.best.depth, len(level.best.waves), level.plain.depth) == ("mine", 5, 3, 0)


def test_a_wrong_server_is_named(command, job, runs, start):
    with pytest.raises(SystemExit, match="No server is set"):
        command(*job)
    prompts = [Conversation(prompt) for prompt in served.prompts(runs["eagle3"])]
    for cause, servers in {
        "Is the server up": {"url": f"http://127.0.0.1:{jobs.free_port()}"},
        "speculation is off": {"url": start("vllm", depth=0)},
        "speculates too": {"url": start("vllm"), "baseline_url": start("vllm")},
        "needs the same engine": {"url": start("vllm"), "baseline_url": start("sglang", depth=0)},
        "other requests": {"url": start("vllm", others=500)},
        "is vllm": {"url": start("vllm"), "engine": "sglang"},
        "Set serve.engine": {"url": start("nobody")},
    }.items():
        with pytest.raises(UserError, match=cause):
            measure_running(connect(**servers), prompts, [1], draft=None, depth=None)


@pytest.mark.parametrize(
    ("counters", "rounds"),
    [(Counters(2, 6, 6), 2), (Counters(2, 6, 3), 3), (Counters(0, 6, 4), 2)],
    ids=["accepted-past-the-end", "a-last-round-with-no-draft", "no-count-of-steps"],
)
def test_a_reply_of_seven_tokens_takes_the_rounds_that_its_counters_imply(counters, rounds):
    assert Wave([(1,)], [[5] * 7], 1.0, counters).rounds == rounds


@pytest.mark.parametrize(("depth", "length"), [(1, 32), (3, 32), (7, 24), (15, 64), (15, 128)])
def test_llama_cpps_depth_is_found_though_its_last_drafts_are_short(depth, length):
    rng = random.Random(0)
    waves = []
    for _ in range(12):
        left = length - 1
        counts = []
        while left:
            drafted = min(depth, left - 1)
            counts.append((drafted > 0, drafted, min(drafted, int(rng.expovariate(0.4)))))
            left -= counts[-1][2] + 1
        waves.append(Wave([(1,)], [[5] * length], 1.0, Counters(*map(sum, zip(*counts, strict=True)))))
    assert engines()["llama.cpp"].infer_depth(waves, length) == depth
