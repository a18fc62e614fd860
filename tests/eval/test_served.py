"""serve.launch against a stand-in for each engine. A cost model replaces the clock, so every choice is determined."""

import itertools
import json
import re
import runpy
import shlex
import shutil
import signal
import sys
import time
import weakref
from dataclasses import replace
from pathlib import Path
from urllib.parse import urlsplit

import psutil
import pytest
from gguf import GGUFReader

import draftsmith
from distill import Document
from distill.data import Conversation
from distill.engines.client import Client
from distill.engines.launcher import Speculation
from distill.engines.server import Counters, Server
from distill.targets import Target
from draftsmith.configs import compose_config
from eval.report.engine import tuning_ranking
from eval.served import bench
from eval.served.commands import Setting
from eval.served.costs import EngineCosts
from eval.served.levels import split_into_waves
from eval.served.replay import Replay, Round, replay
from eval.served.tune import Tuner
from eval.stored import for_measuring
from eval.verdict import with_verdict
from tests import jobs, served, stand_in, tiny

SMALL = "select.limit=2 eval.limit=2 eval.lookup=false serve.concurrency=[1]"
TITLES = {"llama.cpp": "llama.cpp", "vllm": "vLLM", "sglang": "SGLang"}


class Engine:
    """A pass costs 1 for all the requests in it, and `row` for each token."""

    def __init__(self, monkeypatch):
        self.row = 0.05
        self.record = Path("record.jsonl").absolute()
        real = Server.serve
        self.follows_schedules = True  # The tests' schedules draft only for one request at a time.

        def serve(server, prompts, concurrency=1):
            wave = real(server, prompts, concurrency)
            is_scheduled = re.search('per_batch_size"|adaptive', " ".join(self.starts[-1]["words"]))
            if is_scheduled and concurrency > 1 and self.follows_schedules:
                wave = replace(wave, counters=Counters())
            passes = len(prompts) + wave.rounds
            return replace(wave, seconds=passes / concurrency + self.row * (passes + wave.counters.proposed))

        monkeypatch.setattr(Server, "serve", serve)
        monkeypatch.setattr(bench, "QUICK_START", 0.0)  # It then starts each server at most twice in a trial.

    def keys(self, name="llama.cpp", flags=""):
        program = shlex.join([sys.executable, "-S", stand_in.__file__])
        named = [f"serve.engine={name}", f"serve.command={program}", f"serve.args=--record {self.record} {flags}"]
        return ["serve.launch=true", *named, *SMALL.split()]

    def changes_at(self, step, row, monkeypatch):
        """Rows have another cost from this step of the job on."""
        run = bench.EngineBench.run

        def changing(own, label, *given, **options):
            self.row = row if label == step else self.row
            return run(own, label, *given, **options)

        monkeypatch.setattr(bench.EngineBench, "run", changing)

    @property
    def starts(self):
        return tiny.read(self.record) if self.record.exists() else []

    def has_stopped(self):
        deadline = time.monotonic() + 15
        pids = [pid for start in self.starts for pid in start["pids"]]
        while (alive := list(filter(is_alive, pids))) and time.monotonic() < deadline:
            time.sleep(0.05)
        return pids and not alive


def is_alive(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@pytest.fixture
def engine(command, monkeypatch):
    return Engine(monkeypatch)


@pytest.fixture
def training(runs):
    sizes = (
        "drafter.taps=[1,3,5] data.limit=8 train.max_steps=4 select.evaluations=2 eval.max_new_tokens=16 run.dir=run"
    )
    return [f"target.model={runs.target}", f"data.path={runs.data}", "runtime.device=cpu", *sizes.split()]


def evaluate(runs, *settings):
    return draftsmith.evaluate(f"draft={runs['eagle3']}", "run.dir=out", "runtime.device=cpu", *settings)


def test_one_slow_timing_does_not_keep_every_other_depth_from_the_tuning(monkeypatch):
    monkeypatch.setattr(Tuner, "_options", lambda self, draft: [])
    predicted = {Setting("draft", Speculation(depth)): speedup for depth, speedup in ((1, 1.45), (3, 1.15), (7, 0.9))}
    assert [each.speculation.depth for each in Tuner(None, [], [1, 3, 7], 8)._listed(predicted, {1, 3, 7})] == [1, 3]


def test_the_benchmark_of_formats_has_a_row_for_each_concurrency(engine, runs, monkeypatch, capsys):
    settings = [f"draft={runs['eagle3']}", f"data.path={runs.data}", "eval.depths=[2]", "eval.max_new_tokens=8"]
    monkeypatch.setattr(sys, "argv", ["formats", *settings, *engine.keys("vllm"), "serve.concurrency=[1,2]"])
    runpy.run_module("bench.formats", run_name="__main__", alter_sys=True)
    assert re.findall(r"\| (\d) +\|.*\| depth 2.*\| That +\| Yes, ", capsys.readouterr().out) == ["1", "2"]
    assert engine.has_stopped()


@pytest.mark.in_full
@pytest.mark.parametrize("name", TITLES)
def test_the_engine_decides_and_the_card_has_the_measured_command(engine, training, name):
    report = draftsmith.distill(*training, *engine.keys(name), "eval.depths=[2]", "serve.concurrency=[2,1]")
    assert (report["verdict"], report["verdict_for"]) == ("ship", {"engine": name, "concurrency": 2})
    assert (report["depth"], report["accept_length"], report["loop"]["accept_length"] < 3) == (2, 3, True)
    assert report["speedup"]["value"] == pytest.approx((8 + 16 * 0.05) / (3 + 16 * 0.05))

    command = served.from_card("run/best", TITLES[name])
    tested = engine.starts[-2:]
    assert command == shlex.split(report["command"])
    assert command[3:] in [start["words"][:-4] for start in tested]
    assert {tuple(start["words"][-4:-1]) for start in engine.starts} == {("--host", "127.0.0.1", "--port")}
    assert all(Path(word).exists() for word in command if word.startswith("/"))
    assert engine.has_stopped()
    assert "Per-user latency by concurrency" in Path("run/report.html").read_text()
    assert tiny.read("run/metrics.jsonl")[-1]["test/concurrency_2/speedup"] == report["speedup"]["value"]

    count = len(engine.starts)
    assert draftsmith.distill(*training, *engine.keys(name), "eval.depths=[2]", "serve.concurrency=[2,1]") == report
    assert len(engine.starts) == count
    assert draftsmith.distill(*training, *SMALL.split(), "eval.depths=[2]")["verdict_for"]["engine"] == "draftsmith"


def test_no_draft_is_chosen_where_none_pays(engine, runs, capsys):
    engine.row = 0.3
    report = evaluate(runs, *engine.keys(), "eval.depths=[3]", "serve.concurrency=[1,8]", "eval.min_speedup=0.5")
    low, high = report["concurrency"]
    assert (low["depth"], low["speedup"]["value"] > 1.3, "-md" in low["command"]) == (3, True, True)
    assert (high["depth"], high["speedup"]["value"], "-md" in high["command"]) == (0, 1, False)
    assert high["best_draft"]["speedup"]["value"] < 1.03
    assert (report["verdict"], report["depth"], report["stops_paying"]) == ("do_not_ship", 0, 8)
    assert "at concurrency 8 found no setting that pays" in capsys.readouterr().out
    assert {low["command"], high["command"]} <= set(Path("out/README.md").read_text().splitlines())


@pytest.mark.parametrize(("name", "refused"), [("vllm", ""), ("vllm", "per_batch_size"), ("sglang", "")])
def test_one_command_gets_a_depth_per_batch_size_if_the_engine_takes_it(engine, runs, name, refused):
    engine.row = 0.3
    flags = f"--refuse {refused}" * bool(refused)
    rows = evaluate(runs, *engine.keys(name, flags), "eval.depths=[3]", "serve.concurrency=[1,8]")["concurrency"]
    assert [row["depth"] for row in rows] == [3, 0]
    assert (rows[0]["command"] == rows[1]["command"]) != bool(refused)
    words = shlex.split(rows[0]["command"])
    if name == "sglang":
        steps = tiny.read(words[words.index("--speculative-adaptive-config") + 1])
        assert steps == {"1": {"candidate_steps": [3]}, "2": {"candidate_steps": [0]}}
    else:
        schedule = json.loads(words[-1]).get("num_speculative_tokens_per_batch_size")
        assert schedule == (None if refused else [[1, 1, 3], [2, 8, 0]])


def test_a_depth_per_batch_size_is_not_used_if_it_is_slower(engine, runs):
    engine.row = 0.3
    engine.follows_schedules = False
    rows = evaluate(runs, *engine.keys("vllm"), "eval.depths=[3]", "serve.concurrency=[1,8]")["concurrency"]
    assert ["speculative" in row["command"] for row in rows] == [True, False]


def test_the_test_can_put_the_tunings_no_in_doubt(engine, runs, monkeypatch):
    monkeypatch.setattr("eval.served.tune.MARGIN", 100)
    report = evaluate(runs, *engine.keys(), "eval.depths=[3]")
    assert (report["depth"], report["verdict"]) == (0, "inconclusive")


@pytest.mark.parametrize(("clear", "row", "depth"), [(100, 50, 0), (100, 0.1, 3), (1.2, 50, 3)])
def test_only_a_narrow_win_is_timed_again_and_then_the_repeat_decides(engine, runs, monkeypatch, clear, row, depth):
    monkeypatch.setattr("eval.served.tune._CLEAR", clear)
    engine.changes_at("Confirming", row, monkeypatch)
    report = evaluate(runs, *engine.keys("vllm"), "eval.depths=[3]")
    (tuning,) = report["tuning"]
    assert report["depth"] == depth
    assert (tuning["speedup"] < max(each["speedup"] for each in tuning["timed"])) == (clear == 100)


def test_a_stored_wave_is_not_paired_with_a_fresh_one(engine, runs):
    evaluate(runs, *engine.keys("vllm"), "eval.depths=[3]")
    engine.row = 0.2  # The machine has changed.
    report = evaluate(runs, *engine.keys("vllm"), "eval.depths=[3]", f"eval.incumbent={runs['lm']}")
    assert report["incumbent"]["against_winner"]["value"] == pytest.approx(1)


@pytest.mark.parametrize(
    ("count", "level", "sizes"),
    [(1, 4, [8]), (12, 8, [16] * 4), (40, 8, [10] * 4), (22, 2, [5, 5, 4, 4, 4]), (3, 1, [1] * 3)],
)
def test_waves_fill_the_slots_and_repeat_a_prompt_only_for_that(count, level, sizes):
    found = split_into_waves([Conversation((n,)) for n in range(count)], level)
    assert list(map(len, found)) == sizes
    assert sorted(each.prompt for wave in found for each in set(wave)) == [(n,) for n in range(count)]
    assert sum(each.weight for wave in found for each in wave) == pytest.approx(count)


def test_a_conversation_stays_in_one_wave_and_a_lower_fill_shortens_the_waves():
    prompts = [Conversation((n,), group=n % 6) for n in range(24)]
    assert [{each.group for each in wave} for wave in split_into_waves(prompts, 2)] == [{n} for n in range(6)]
    assert list(map(len, split_into_waves(prompts[:4], 8, fill=1))) == [8] * 4


@pytest.mark.parametrize("temperature", [0, 1])
def test_an_engine_that_writes_otherwise_when_it_speculates_is_not_shipped(engine, runs, command, temperature):
    keys = *engine.keys(flags="--garble"), "eval.depths=[3]", f"sampling.temperature={temperature}"
    with pytest.raises(SystemExit) as stop:
        command("eval", f"draft={runs['eagle3']}", "run.dir=out", *keys, "eval.min_speedup=1.1")
    report = tiny.read("out/report.json")
    card = Path("out/README.md").read_text()
    assert (stop.value.code in (3, 4), report["speedup"]["low"] > 1.1) == (True, True)
    assert "Blocks shipping" in card
    assert "The output stays" not in card


def test_a_stored_report_that_did_not_check_differing_outputs_is_measured_again(engine, training):
    job = *training, *engine.keys(flags="--garble"), "eval.depths=[2]"
    stored = draftsmith.distill(*job) | {"warnings": [], "verdict": "ship"}
    del stored["findings"]
    Path("run/report.json").write_text(json.dumps(stored))
    assert with_verdict(stored, None)["verdict"] == "inconclusive"
    assert "output_unchecked" not in str(findings := draftsmith.distill(*job)["findings"])
    assert findings[0]["blocks"]


def test_repeated_prompts_block_only_for_a_mixture_of_experts(engine, runs, monkeypatch):
    def blocks():
        report = evaluate(runs, *engine.keys("vllm"), "eval.depths=[3]", "serve.concurrency=[4]")
        return [each["blocks"] for each in report["findings"] if each["name"] == "repeated_prompts"]

    assert blocks() == [False]
    monkeypatch.setattr("eval.served.findings._EXPERTS", ["num_hidden_layers"])
    assert blocks() == [True]


def test_a_plan_keeps_the_files_that_a_card_serves_and_a_repeat_restores_them(engine, training):
    job = *training, *engine.keys(flags="--api-key S3CRET"), "eval.depths=[2]", "plan.max_batch=1"
    draftsmith.distill(*job)
    files = [Path(word) for word in served.from_card("run/best", "llama.cpp") if word.endswith(".gguf")]
    draftsmith.plan(*job)
    assert [path.exists() for path in files] == [True, True]
    for path in files:
        path.unlink()
    draftsmith.distill(*job)
    assert all(path.exists() for path in files)
    assert [path for path in Path("run").rglob("*") if path.is_file() and b"S3CRET" in path.read_bytes()] == []


def test_every_named_draft_is_ranked_and_a_users_readme_is_kept(engine, runs, capsys):
    other = served.with_a_wrong_part(runs["eagle3"], Path("other"), "fc.weight")
    keys = *engine.keys("vllm"), "eval.depths=[3]", "run.dir=out", "runtime.device=cpu"
    report = draftsmith.evaluate(f"draft=['{other}','{runs['eagle3']}']", f"eval.path={runs.data}", *keys)
    assert [(row["draft"], bool(row["speedup"])) for row in tuning_ranking(report)] == [
        (str(runs["eagle3"]), True),
        ("other", False),
    ]
    assert "Winner: " in capsys.readouterr().out
    Path("out/README.md").write_text("My notes")
    with pytest.raises(draftsmith.UserError, match="not a model card"):
        evaluate(runs, *keys)


def test_options_are_tried_and_one_that_the_engine_lacks_is_left_out(engine, runs, caplog):
    report = evaluate(runs, *engine.keys("vllm", "--refuse fp8"), "eval.depths=[2]", "sampling.temperature=1")
    tried = {
        (row["speculation"]["samples"], row["speculation"]["verifies_blocks"]) for row in report["tuning"][0]["timed"]
    }
    assert tried == {(False, False), (True, False), (True, True)}
    assert "unknown fp8" in caplog.text
    assert report["speculation"] == json.loads(json.dumps(vars(Speculation(2))))


def test_rivals_are_tuned_and_measured_in_the_engine(engine, runs, capsys):
    rivals = "eval.lookup=true", f"eval.incumbent={runs['eagle3']}", f"eval.sibling={runs['lm']}"
    report = evaluate(runs, *engine.keys(), "eval.depths=[3]", *rivals)
    assert report["lookup"]["against_winner"]["high"] < 0.5
    assert "ngram-simple" in report["lookup"]["command"]
    assert report["replace"] == "inconclusive"
    shown = capsys.readouterr().out
    assert ("The untrained sibling needs no training" in shown, "Prompt lookup needs" in shown) == (True, False)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--refuse gguf --x gguf", r"(?s)exited with code 1.*error: unknown gguf.*Check serve\.command"),
        ("--refuse draft-eagle3", r"(?s)the root cause.*error: unknown draft-eagle3.*may be too old.*f5e6915"),
        ("--deaf", r"(?s)drafted no token.*may be too old"),
        ("--crash-at 12", r"(?s)does not answer.*out of memory"),
        ("--crash-at 12 --apart", "then crashed"),
        ("--refuse gguf --x gguf --apart", "exited with code 1"),
        ("-np 1", "has 1 slots"),
        ("--draft-slots 1", "has 1 slots"),
        ("--spec-ngram-simple-size-m 3", "with no draft speculates"),
    ],
)
def test_an_engine_that_cannot_serve_stops_the_job_before_any_reply(engine, training, flags, cause):
    with pytest.raises(draftsmith.UserError, match=cause):
        draftsmith.distill(*training, *engine.keys(flags=flags), "serve.concurrency=[2]")
    assert not Path("runs/cache").exists()
    assert engine.has_stopped()


def test_a_hang_is_not_blamed_on_an_old_build(engine, runs):
    with pytest.raises(draftsmith.UserError, match="still running, but it hangs") as raised:
        evaluate(runs, *engine.keys(flags="--hang"), "eval.depths=[2]", "server.timeout=2")
    assert "too old" not in str(raised.value)
    assert engine.has_stopped()


def test_sglangs_lookup_is_a_chain_and_forgets_each_wave_before_the_next(engine, runs, monkeypatch):
    paths = []
    request = Client._request

    def recording(client, url, *given):
        if "NGRAM" in engine.starts[-1]["words"]:
            paths.append(urlsplit(url).path)
        return request(client, url, *given)

    monkeypatch.setattr(Client, "_request", recording)
    report = evaluate(runs, *engine.keys("sglang"), "eval.depths=[2]", "eval.lookup=true")
    assert {before for before, path in itertools.pairwise(paths) if path == "/generate"} == {"/flush_cache"}
    assert "--speculative-ngram-max-bfs-breadth 1" in report["lookup"]["command"]


@pytest.mark.parametrize(
    ("setting", "cause"),
    [
        ("serve.engine=transformers", "serve.launch needs serve.engine"),
        ("serve.command=/nowhere/llama-server", "not a program"),
        ("serve.model=missing.gguf", "needs a GGUF file"),
        ("serve.args=--host=0.0.0.0 -md x", "Remove --host, -md"),
        ("eval.incumbent=./nowhere", "eval.incumbent"),
    ],
)
def test_a_wrong_key_is_refused_before_anything_is_written(engine, training, setting, cause):
    with pytest.raises(draftsmith.UserError, match=cause):
        draftsmith.distill(*training, *engine.keys(), setting)
    assert list(Path().iterdir()) == []


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_a_killed_job_leaves_no_engine_and_resumes(engine, runs, number):
    job = "eval", f"draft={runs['eagle3']}", "run.dir=out", *engine.keys("vllm", "--apart"), "eval.depths=[2]"
    assert jobs.run(1, *job, fault=jobs.Fault("eval.served.bench._send", 12, number)).codes != [0]
    assert engine.has_stopped()
    kept = {path: path.stat().st_mtime_ns for path in Path("out/engine/measurements").glob("*.json")}
    assert jobs.run(1, *job).codes == [0]
    assert len(kept) >= 4
    assert kept == {path: path.stat().st_mtime_ns for path in kept}


def test_rank_0_alone_starts_the_engine_outside_the_jobs_group(engine, training):
    assert jobs.run(2, "distill", *training, *engine.keys("vllm"), "eval.depths=[2]").codes == [0, 0]
    assert tiny.read("run/report.json")["verdict_for"] == {"engine": "vllm", "concurrency": 1}
    assert {start["rank"] for start in engine.starts} == {None}


def test_no_target_is_in_memory_while_the_engine_runs(engine, training, monkeypatch):
    targets = weakref.WeakSet()
    seen = []
    build = Target.__init__
    start = bench.running
    monkeypatch.setattr(Target, "__init__", lambda self, *given: targets.add(self) or build(self, *given))
    monkeypatch.setattr(bench, "running", lambda *given: seen.append(len(targets)) or start(*given))
    draftsmith.distill(*training, *engine.keys("vllm"), "eval.depths=[2]")
    assert set(seen) == {0}


def test_settings_take_turns_and_the_test_prompts_are_never_tuned_on(engine, runs, monkeypatch):
    monkeypatch.setattr(bench, "QUICK_START", 100.0)
    monkeypatch.setattr("eval.served.tune._CLEAR", 100)
    sent = []
    serve = bench.EngineBench.serve

    def recording(self, setting, loads, name):
        sent.append((name.split()[0], setting.draft is None, set(loads[0].prompts)))
        return serve(self, setting, loads, name)

    monkeypatch.setattr(bench.EngineBench, "serve", recording)
    sizes = "eval.depths=[2]", "eval.limit=3", "select.limit=4", "select.timed_limit=2"
    evaluate(runs, *engine.keys("vllm"), f"eval.path={runs.data}", *sizes)
    assert [is_plain for name, is_plain, _ in sent if name == "Testing"] == [True, False, False, True, True, False]
    used = [set().union(*(p for name, _, p in sent if name == step)) for step in ("Testing", "Tuning", "Confirming")]
    assert (list(map(len, used)), len(set().union(*used))) == ([3, 2, 2], 7)


def test_no_timed_prefill_can_come_from_the_engines_cache(engine, runs, monkeypatch):
    monkeypatch.setattr(bench, "QUICK_START", 100.0)
    monkeypatch.setattr("eval.served.costs._STEADY_SECONDS", 1e9)
    starts = []
    serve = bench.EngineBench.serve

    def recording(self, setting, loads, name):
        starts.extend(prompt[:4] for prompt in loads[0].prompts if loads[0].cached and not setting.draft)
        return serve(self, setting, loads, name)

    monkeypatch.setattr(bench.EngineBench, "serve", recording)
    evaluate(runs, *engine.keys(), "eval.depths=[2]", "serve.concurrency=[1,4]")
    assert len(set(starts)) == len(starts) == 3 * (1 + 4)


def test_a_finished_run_lends_its_depths_and_its_template(engine, training):
    draftsmith.distill(*training, *SMALL.split(), "eval.depths=[9]", "data.template_args.style.is_brief=true")
    report = draftsmith.evaluate("draft=run", "run.dir=out", "runtime.device=cpu", *engine.keys("vllm"))
    assert any(re.search(r'speculative_tokens": ?9', " ".join(start["words"])) for start in engine.starts)
    assert "another chat template" not in json.dumps(report)
    config = for_measuring("run", compose_config([]))
    assert (config.eval.depths, config.data.template_args) == ([9], {"style": {"is_brief": True}})
    assert for_measuring("run", compose_config(["eval.depths=[2]"])).eval.depths == [2]


def test_an_export_has_the_tuned_format_and_flags(engine, runs, command):
    report = evaluate(runs, *engine.keys(), "eval.depths=[2]")
    report["concurrency"][-1]["best_draft"]["speculation"] |= {"min_confidence": 0.5, "dtype": "q8_0"}
    Path("out/report.json").write_text(json.dumps(report))
    command("export", f"draft={runs['eagle3']}", "format=gguf", "export.report=out", "run.dir=export")
    words = served.from_card("export/gguf", "llama.cpp")
    assert words[words.index("--spec-draft-p-min") + 1] == "0.5"
    names = "draft", "target"
    kinds = [{each.tensor_type.name for each in GGUFReader(f"export/gguf/{name}.gguf").tensors} for name in names]
    assert ["Q8_0" in each for each in kinds] == [True, False]


def test_a_native_exports_confirming_command_asks_for_prompts(command, runs):
    command("export", f"draft={runs['eagle3']}", "format=native", "run.dir=export")
    assert "serve.launch=true eval.path=YOUR_PROMPTS" in Path("export/native/README.md").read_text()


def test_a_sweep_overwrites_no_report(engine, runs, training, command, capsys):
    keys = [*engine.keys(), "eval.depths=[2]", "dry_run=true"]
    command("eval", "--multirun", f"draft={runs['eagle3']}", *keys, "export.dtype=bf16,q8_0")
    assert len(list(Path("runs").glob("default-eval-*"))) == 2
    with pytest.raises(SystemExit):
        command("distill", "--multirun", *training, *keys, "export.dtype=bf16,q8_0")
    assert "would overwrite the report of export.dtype=bf16" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("row", "answer"),
    [(0.0, "can pay, best at depth 3"), (0.3, "is not likely to pay"), (50, "(is not likely to|cannot) pay")],
)
def test_the_plan_ends_with_the_engines_answer(engine, training, capsys, monkeypatch, row, answer):
    monkeypatch.setattr("eval.plan.REPEATS", 1)
    engine.row = row
    plan = draftsmith.plan(*training, *engine.keys(), "eval.depths=[1,3]", "plan.max_batch=1", "serve.concurrency=[32]")
    assert re.match(f"In llama.cpp at concurrency 32, this draft {answer}", capsys.readouterr().out.splitlines()[-1])
    assert plan["served"]["concurrency"][0]["can_pay"] == (row == 0)
    assert plan["run"]["seconds"]["engine"] > 0


@pytest.mark.parametrize(("first", "can_pay"), [(1, False), (0, True)])
def test_the_plan_times_only_a_close_call_again(engine, training, monkeypatch, first, can_pay):
    engine.row = first
    sizes = ("eval.depths=[1]", "plan.max_batch=1", "plan.acceptance=0.75")
    engine.changes_at("Timing rounds again", 50, monkeypatch)
    plan = draftsmith.plan(*training, *engine.keys("vllm"), *sizes)
    assert plan["served"]["concurrency"][0]["can_pay"] == can_pay


def test_a_plan_with_an_engine_can_be_repeated_in_its_folder(engine, training):
    job = *training, *engine.keys(), "eval.depths=[1]", "plan.max_batch=1", "run.dir=plan"
    assert all(draftsmith.plan(*job)["served"] for _ in range(2))


def test_a_replay_takes_the_rounds_that_decoding_does(runs):
    samples = tiny.read(runs["eagle3"] / "samples.jsonl")
    documents = [Document(tuple(each["prompt_ids"]), tuple(each["output_ids"])) for each in samples]
    replays = replay(tiny.load_target(runs.target), str(runs["eagle3"]), documents, 5)
    rounds = [[each.emitted for each in one.rounds(Speculation(served.DEPTH))] for one in replays]
    assert rounds == [each["rounds"] for each in samples if each["rounds"]]


def test_a_replay_cuts_chains_and_looks_up_as_llama_cpp_does():
    document = Document((0, 1, 2, 3, 4, 5, 9, 1), (2, 3, 4, 7, 8, 6))
    one = Replay(document, [[True] * 3] * 5, [[0.9, 0.4, 0.9]] * 5)
    assert list(one.rounds(Speculation(3))) == [Round(3, 4), Round(0, 1)]
    assert list(one.rounds(Speculation(3, min_confidence=0.5))) == [Round(1, 2, True), Round(1, 2, True), Round(0, 1)]
    assert list(one.rounds(Speculation(3, lookup=2))) == [Round(3, 3), Round(1, 2)]


def test_a_prediction_is_rounds_times_their_cost():
    costs = EngineCosts({0: 1.0, 1: 1.5, 3: 2.0}, 3.0, 2.0)
    assert costs.speedup([[Round(3, 4), Round(2, 1, True)]]) == (2 + 5) / (3 + 2 + 1.75 + 0.25)
    assert costs.speedup_at(3, costs.break_even(3, 50), 50) == pytest.approx(1)


def test_without_an_engine_every_text_says_so_and_its_command_confirms(engine, runs, command, capsys):
    run = shutil.copytree(runs["eagle3"], "my run")
    command("eval", f"draft={run}", f"eval.path={runs.data}", "eval.limit=2", "eval.depths=[2]", "run.dir=ours")
    verdict = next(line for line in capsys.readouterr().out.splitlines() if line.startswith("Verdict"))
    card = Path(run, "best/README.md").read_text()
    for text in (verdict, card, Path("ours/report.html").read_text()):
        assert "own loop at batch size 1" in text
    assert tiny.read("ours/report.json")["verdict_for"] == {"engine": "draftsmith", "concurrency": 1}
    for text in (verdict, card):
        words = shlex.split(re.search("draftsmith (eval .*)", text)[1])
        command(*words, *engine.keys("vllm")[1:], "eval.depths=[2]", f"run.dir={len(text)}")
        assert tiny.read(f"{len(text)}/report.json")["verdict_for"]["engine"] == "vllm"
