"""eval.engine against stand-ins on loopback, which replay a run's own rounds in each engine's words."""

import json
import random
import threading
from collections import Counter
from contextlib import ExitStack
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

from distill.engines.llama_cpp import LlamaCppServer
from distill.engines.server import Counters, Wave
from tests import jobs, tiny


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        server = self.server
        owner = self.server.owner
        lines = (
            f'{owner}:{name}_total{{engine="0",model_name="a}} b"}} {n:.1f}\n' for name, n in server.totals.items()
        )
        pages = {
            "/v1/models": {"data": [{"id": "m", "owned_by": owner}]},
            "/server_info": {"speculative_algorithm": "EAGLE3", "max_running_requests": vars(server).get("cap")},
            "/props": {"endpoint_metrics": True, "total_slots": 2},
        }
        self.answer(pages.get(self.path) or "".join(lines))

    def do_POST(self):
        server = self.server
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        sample = server.samples[tuple(body.get("prompt") or body["input_ids"])]
        output = sample["output_ids"]
        steps = len(sample["rounds"])
        accepted = sum(sample["accepted"])
        steps, accepted = (steps + server.worse * accepted, accepted * (not server.worse)) if server.drafts else (0, 0)
        counts = {"drafts": steps, "draft_tokens": server.depth * steps, "accepted_tokens": accepted}
        with server.lock:
            server.totals.update({f"spec_decode_num_{name}": count for name, count in counts.items()})
            server.totals.update(generation_tokens=len(output) + server.others)
        names = "spec_verify_ct", "spec_num_proposed_drafts", "spec_num_correct_drafts"
        replies = {
            "/completion": {
                "tokens": output,
                "timings": {"draft_n": server.depth * steps, "draft_n_accepted": accepted},
            },
            "/v1/completions": {"choices": [{"token_ids": output}]},
            "/generate": {
                "output_ids": output,
                "meta_info": dict(zip(names, counts.values(), strict=True)) if steps else {},
            },
        }
        self.answer(replies[self.path])

    def answer(self, value):
        self.send_response(200)
        self.end_headers()
        self.wfile.write((value if isinstance(value, str) else json.dumps(value)).encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def start(runs):
    with ExitStack() as stack:

        def started(owner, **settings):
            server = stack.enter_context(ThreadingHTTPServer(("127.0.0.1", 0), Handler))
            samples = {tuple(sample["prompt_ids"]): sample for sample in tiny.read(runs["eagle3"] / "samples.jsonl")}
            vars(server).update(
                owner=owner, samples=samples, totals=Counter(generation_tokens=0), lock=threading.Lock()
            )
            vars(server).update({"drafts": True, "worse": False, "others": 0, "depth": 3} | settings)
            threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
            stack.callback(server.shutdown)
            return f"http://127.0.0.1:{server.server_port}"

        yield started


@pytest.fixture
def job(runs, command):
    return ["engine", f"draft={runs['eagle3']}", "serve.concurrency=[2]", "run.dir=out"]


@pytest.mark.parametrize("owner", ["vllm", "sglang", "llamacpp"])
def test_each_engines_counters_give_our_accept_length(command, job, runs, start, owner):
    command(*job, f"server.url={start(owner)}/v1", f"serve.baseline_url={start(owner, drafts=False)}")
    report = tiny.read("out/report.json")
    ours = tiny.read(runs["eagle3"] / "report.json")
    assert (report["accept_length"], report["depth"]) == (ours["accept_length"], 3)
    assert [row["concurrency"] for row in report["concurrency"]] == [1, 2]
    for row in report["concurrency"]:
        assert row["accept_length"] == row["predicted_accept_length"]
        assert row["speedup"]["low"] < row["speedup"]["value"] < row["speedup"]["high"]
    assert report["verdict"] in ("ship", "inconclusive", "do_not_ship")
    assert "Prompt by prompt" in Path("out/report.html").read_text()


def test_a_gap_to_the_prediction_is_a_warning_and_one_server_gives_no_speedup(command, job, start, capsys):
    command(*job, f"server.url={start('sglang', worse=True)}")
    assert "off the prediction" in capsys.readouterr().out
    assert [tiny.read("out/report.json")[key] for key in ("speedup", "verdict")] == [None, "inconclusive"]


def test_the_prediction_is_made_at_the_engines_depth(command, job, start):
    command(*job, f"server.url={start('sglang', depth=1)}")
    report = tiny.read("out/report.json")
    assert (report["depth"], report["predicted_accept_length"] <= 2) == (1, True)


@pytest.mark.parametrize(("cap", "slots"), [(None, 48), (3, 3)])
def test_no_queue_of_sglangs_is_timed(command, job, start, caplog, cap, slots):
    command(*job, f"server.url={start('sglang', cap=cap)}", f"serve.concurrency=[{slots + 1}]")
    assert [row["concurrency"] for row in tiny.read("out/report.json")["concurrency"]] == [1]
    assert f"has {slots} slots" in caplog.text
    assert "--max-running-requests" in caplog.text


def test_a_wrong_server_is_named(command, job, start):
    for arguments, cause in (
        ([], "No server is set"),
        ([f"server.url=http://127.0.0.1:{jobs.free_port()}"], "Is the server up"),
        ([f"server.url={start('vllm', drafts=False)}"], "speculation is off"),
        ([f"server.url={start('vllm')}", f"serve.baseline_url={start('vllm')}"], "speculates too"),
        ([f"server.url={start('vllm', others=500)}"], "other requests"),
        ([f"server.url={start('vllm')}", "serve.engine=sglang"], "is vllm"),
        ([f"server.url={start('nobody')}"], "Set serve.engine"),
    ):
        with pytest.raises(SystemExit, match=cause):
            command(*job, *arguments)


@pytest.mark.parametrize(
    ("counters", "rounds"),
    [(Counters(2, 6, 6), 2), (Counters(2, 6, 3), 3), (Counters(0, 6, 4), 2)],
    ids=["accepted-past-the-end", "a-last-round-with-no-draft", "no-count-of-steps"],
)
def test_a_reply_of_seven_tokens_takes_the_rounds_that_its_counters_imply(counters, rounds):
    assert Wave([(1,)], [[5] * 7], 1.0, counters).rounds == rounds


def test_a_concurrency_above_the_servers_slots_is_left_out(command, job, start, caplog):
    command(*job, f"server.url={start('llamacpp')}", "serve.concurrency=[2,16]")
    assert [row["concurrency"] for row in tiny.read("out/report.json")["concurrency"]] == [1, 2]
    assert "has 2 slots" in caplog.text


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
    assert LlamaCppServer(None, tiny.GREEDY, length, 0).depth(waves) == depth
