"""Jobs with serve.launch. A simulated engine makes every choice determined; a real process is started only to fail."""

import itertools
import json
import re
import runpy
import shlex
import shutil
import signal
import sys
import weakref
from collections import defaultdict
from dataclasses import asdict
from pathlib import Path

import pytest
from gguf import GGUFReader

import draftsmith
from conf.compose import compose_config
from distill.engines.launch import Speculation
from distill.run import RunFolder
from distill.targets import Target
from eval.report.engine import tuning_ranking
from eval.report.plan import plan_lines
from eval.report.plots import plots
from eval.report.verdict import explain_verdict, with_verdict
from eval.report.view import Report
from eval.served import bench
from eval.stored import inherit_test_settings
from tests import jobs, served, tiny
from tests.simulated import SMALL, SimulatedEngine, launch_keys, launched, still_running


@pytest.fixture
def engine(command, monkeypatch):
    return SimulatedEngine(monkeypatch)


@pytest.fixture
def training(runs):
    sizes = (
        "drafter.taps=[1,3,5] data.limit=8 train.max_steps=4 select.evaluations=2 eval.max_new_tokens=16 run.dir=run"
    )
    return [f"target.model={runs.target}", f"data.path={runs.data}", "runtime.device=cpu", *sizes.split()]


def evaluate(runs, *settings):
    return draftsmith.evaluate(f"draft={runs['eagle3']}", "run.dir=out", "runtime.device=cpu", *settings)


@pytest.mark.slow
def test_the_benchmark_of_formats_has_a_row_for_each_concurrency(engine, runs, monkeypatch, capsys):
    settings = [f"draft={runs['eagle3']}", f"data.path={runs.data}", "eval.depths=[2]", "eval.max_new_tokens=8"]
    monkeypatch.setattr(sys, "argv", ["formats", *settings, *launch_keys("vllm"), "serve.concurrency=[1,2]"])
    runpy.run_module("bench.formats", run_name="__main__", alter_sys=True)
    assert re.findall(r"\| (\d) +\|.*\| depth 2.*\| That +\| Yes, ", capsys.readouterr().out) == ["1", "2"]


def test_the_engine_decides_with_no_target_in_memory_and_a_repeat_measures_nothing(engine, training, monkeypatch):
    targets = weakref.WeakSet()
    in_memory = []
    build = Target.__init__
    monkeypatch.setattr(Target, "__init__", lambda own, *args, **keys: targets.add(own) or build(own, *args, **keys))
    monkeypatch.setattr(bench, "running", lambda *given: in_memory.append(len(targets)) or engine.running(*given))
    job = [*training, *launch_keys("vllm"), "eval.depths=[2]", "serve.concurrency=[2,1]"]
    report = draftsmith.distill(*job)
    assert set(in_memory) == {0}
    assert (report["verdict"], report["verdict_for"]) == ("ship", {"engine": "vllm", "concurrency": 2})
    assert (report["depth"], report["accept_length"], report["loop"]["accept_length"] < 3) == (2, 3, True)
    top = report["concurrency"][-1]
    assert report["speedup"]["value"] == pytest.approx(top["tokens_per_second"] / top["baseline_tokens_per_second"])
    assert served.from_card("run/best", "vLLM") == shlex.split(report["command"])
    assert shlex.split(report["command"]) in engine.starts[-2:]
    assert tiny.read("run/metrics.jsonl")[-1]["test/concurrency_2/speedup"] == report["speedup"]["value"]

    engine.starts.clear()
    assert draftsmith.distill(*job) == report
    assert engine.starts == []
    assert draftsmith.distill(*training, *SMALL, "eval.depths=[2]")["verdict_for"]["engine"] == "draftsmith"


def test_a_plan_keeps_the_files_that_a_card_serves_and_a_repeat_restores_them(engine, training):
    job = *training, *launch_keys(flags="--api-key S3CRET"), "eval.depths=[2]", "plan.max_batch=1"
    draftsmith.distill(*job)
    files = [Path(word) for word in served.from_card("run/best", "llama.cpp") if word.endswith(".gguf")]
    draftsmith.plan(*job)
    assert [path.exists() for path in files] == [True, True]
    for path in files:
        path.unlink()
    draftsmith.distill(*job)
    assert all(path.exists() for path in files)
    assert [path for path in Path("run").rglob("*") if path.is_file() and b"S3CRET" in path.read_bytes()] == []


def test_no_draft_is_chosen_where_none_pays(engine, runs, capsys):
    engine.row = 0.3
    report = evaluate(runs, *launch_keys(), "eval.depths=[3]", "serve.concurrency=[1,8]", "eval.min_speedup=0.5")
    low, high = report["concurrency"]
    assert (low["depth"], low["speedup"]["value"] > 1.3, "-md" in low["command"]) == (3, True, True)
    assert (high["depth"], high["speedup"]["value"], "-md" in high["command"]) == (0, 1, False)
    assert high["best_draft"]["speedup"]["value"] < 1.03
    assert (report["verdict"], report["depth"], report["stops_paying"]) == ("do_not_ship", 0, 8)
    assert "at concurrency 8 found no setting that pays" in capsys.readouterr().out
    assert {low["command"], high["command"]} <= set(Path("out/README.md").read_text().splitlines())
    assert ("repeated_prompts", False) in [(each["name"], each["blocks"]) for each in report["findings"]]
    assert [title for title, _ in itertools.islice(plots(Report(report)), 2)] == [
        "Speedup by concurrency, in llama.cpp",
        "Per-user latency by concurrency, in llama.cpp",
    ]

    high["best_draft"]["speedup"] = {"value": 1.2, "low": 1.1, "high": 1.3}
    assert explain_verdict(with_verdict(report, None)).startswith("Inconclusive. The tuning in llama.cpp")


@pytest.mark.parametrize(("name", "title"), [("vllm", "vLLM"), ("sglang", "SGLang")])
def test_the_card_has_the_measured_command_with_a_depth_per_batch_size(engine, runs, name, title):
    engine.row = 0.3
    rows = evaluate(runs, *launch_keys(name), "eval.depths=[3]", "serve.concurrency=[1,8]")["concurrency"]
    assert [row["depth"] for row in rows] == [3, 0]
    words = served.from_card("out", title)
    assert words == shlex.split(rows[0]["command"]) == shlex.split(rows[1]["command"])
    assert words in engine.starts
    assert all(Path(word).exists() for word in words if word.startswith("/"))
    if name == "sglang":
        steps = tiny.read(words[words.index("--speculative-adaptive-config") + 1])
        assert steps == {"1": {"candidate_steps": [3]}, "2": {"candidate_steps": [0]}}
    else:
        assert json.loads(words[-1])["num_speculative_tokens_per_batch_size"] == [[1, 1, 3], [2, 8, 0]]


def test_an_engine_that_samples_otherwise_when_it_speculates_is_not_shipped(engine, runs, command):
    keys = *launch_keys(flags="--garble"), "eval.depths=[3]", "sampling.temperature=1"
    with pytest.raises(SystemExit) as stop:
        command("eval", f"draft={runs['eagle3']}", "run.dir=out", *keys, "eval.min_speedup=1.1")
    report = tiny.read("out/report.json")
    card = Path("out/README.md").read_text()
    assert (stop.value.code in (3, 4), report["speedup"]["low"] > 1.1) == (True, True)
    assert "Blocks shipping" in card
    assert "The output stays" not in card


def test_a_stored_report_that_did_not_check_differing_outputs_is_measured_again(engine, training):
    job = *training, *launch_keys(flags="--garble"), "eval.depths=[2]"
    stored = draftsmith.distill(*job) | {"warnings": [], "verdict": "ship"}
    del stored["findings"]
    Path("run/report.json").write_text(json.dumps(stored))
    assert with_verdict(RunFolder(Path("run")).read("report.json"), None)["verdict"] == "inconclusive"
    findings = draftsmith.distill(*job)["findings"]
    assert "output_unchecked" not in str(findings)
    assert findings[0]["blocks"]


def test_every_named_draft_is_ranked_and_a_users_readme_is_kept(engine, runs, capsys):
    other = served.with_a_wrong_part(runs["eagle3"], Path("other"), "fc.weight")
    keys = *launch_keys("vllm"), "eval.depths=[3]", "run.dir=out", "runtime.device=cpu"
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
    report = evaluate(runs, *launch_keys("vllm", "--refuse fp8"), "eval.depths=[2]", "sampling.temperature=1")
    tried = {
        (row["speculation"]["samples"], row["speculation"]["verifies_blocks"]) for row in report["tuning"][0]["timed"]
    }
    assert tried == {(False, False), (True, False), (True, True)}
    assert "unknown fp8" in caplog.text
    assert report["speculation"] == json.loads(json.dumps(asdict(Speculation(2))))


def test_rivals_are_tuned_and_measured_in_the_engine(engine, runs, capsys):
    rivals = "eval.lookup=true", f"eval.incumbent={runs['eagle3']}", f"eval.sibling={runs['lm']}"
    report = evaluate(runs, *launch_keys(), "eval.depths=[3]", *rivals)
    assert report["lookup"]["against_winner"]["high"] < 0.5
    assert "ngram-simple" in report["lookup"]["command"]
    assert report["replace"] == "inconclusive"
    shown = capsys.readouterr().out
    assert ("The untrained sibling needs no training" in shown, "Prompt lookup needs" in shown) == (True, False)


def test_tuning_confirming_and_testing_each_have_prompts_of_their_own(engine, runs, monkeypatch):
    engine.row = 3  # The win is then narrow, and is timed again.
    sent = defaultdict(set)
    serve = bench.EngineBench.serve

    def recording(self, setting, loads, name):
        sent[name.split()[0]].update(loads[0].prompts)
        return serve(self, setting, loads, name)

    monkeypatch.setattr(bench.EngineBench, "serve", recording)
    sizes = "eval.depths=[2]", "eval.limit=3", "select.limit=4", "select.timed_limit=2"
    evaluate(runs, *launch_keys("vllm"), f"eval.path={runs.data}", *sizes)
    used = [sent[step] for step in ("Testing", "Tuning", "Confirming")]
    assert (list(map(len, used)), len(set().union(*used))) == ([3, 2, 2], 7)


def test_a_finished_run_lends_its_depths_and_its_template(engine, training):
    draftsmith.distill(*training, *SMALL, "eval.depths=[9]", "data.template_args.style.is_brief=true")
    report = draftsmith.evaluate("draft=run", "run.dir=out", "runtime.device=cpu", *launch_keys("vllm"))
    assert any(re.search(r'speculative_tokens": ?9', " ".join(start)) for start in engine.starts)
    assert "another chat template" not in json.dumps(report)
    config = inherit_test_settings("run", compose_config([]))
    assert (config.eval.depths, config.data.template_args) == ([9], {"style": {"is_brief": True}})
    assert inherit_test_settings("run", compose_config(["eval.depths=[2]"])).eval.depths == [2]


def test_an_export_has_the_tuned_format_and_flags(engine, runs, command):
    report = evaluate(runs, *launch_keys(), "eval.depths=[2]")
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
    keys = [*launch_keys(), "eval.depths=[2]", "dry_run=true"]
    command("eval", "--multirun", f"draft={runs['eagle3']}", *keys, "export.dtype=bf16,q8_0")
    assert len(list(Path("runs").glob("default-eval-*"))) == 2
    with pytest.raises(SystemExit):
        command("distill", "--multirun", *training, *keys, "export.dtype=bf16,q8_0")
    assert "would overwrite the report of export.dtype=bf16" in capsys.readouterr().err


def test_the_plan_ends_with_the_engines_answer_and_can_be_repeated(engine, training, capsys):
    engine.row = 0
    job = [*training, *launch_keys(), "eval.depths=[1,3]", "plan.max_batch=1", "serve.concurrency=[2]"]
    plan = draftsmith.plan(*job)
    answer = capsys.readouterr().out.splitlines()[-1]
    assert answer.startswith("In llama.cpp at concurrency 2, this draft can pay, best at depth 3")
    assert plan["run"]["seconds"]["engine"] > 0
    assert draftsmith.plan(*job)["served"] == plan["served"]

    (level,) = plan["served"]["concurrency"]
    level["can_pay"] = False
    assert "is not likely to pay" in list(plan_lines(plan, Path()))[-1]
    level["best"]["break_even"] = None
    assert "cannot pay" in list(plan_lines(plan, Path()))[-1]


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
        command(*words, *launch_keys("vllm")[1:], "eval.depths=[2]", f"run.dir={len(text)}")
        assert tiny.read(f"{len(text)}/report.json")["verdict_for"]["engine"] == "vllm"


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
def test_a_wrong_key_is_refused_before_anything_is_written(command, training, setting, cause):
    with pytest.raises(draftsmith.UserError, match=cause):
        draftsmith.distill(*training, *launch_keys(), setting)
    assert list(Path().iterdir()) == []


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
def test_an_engine_that_cannot_serve_stops_the_job_before_any_reply(command, training, flags, cause):
    with pytest.raises(draftsmith.UserError, match=cause):
        draftsmith.distill(*training, *launch_keys(flags=flags), "serve.concurrency=[2]")
    assert not Path("runs/cache").exists()
    assert still_running() == []


def test_a_hang_is_not_blamed_on_an_old_build(command, training):
    with pytest.raises(draftsmith.UserError, match="that speculates started and is still running") as raised:
        draftsmith.distill(*training, *launch_keys(flags="--hang"), "server.timeout=2")
    assert "too old" not in str(raised.value)
    assert still_running() == []


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_a_killed_job_leaves_no_engine_and_resumes(command, runs, monkeypatch, number):
    job = "eval", f"draft={runs['eagle3']}", "run.dir=out", *launch_keys("vllm", "--apart"), "eval.depths=[2]"
    assert jobs.run(1, *job, fault=jobs.Fault("eval.served.bench.send_wave", 12, number)).codes != [0]
    assert still_running() == []
    kept = {path: path.stat().st_mtime_ns for path in Path("out/engine/measurements").glob("*.json")}
    assert len(kept) >= 4

    SimulatedEngine(monkeypatch)
    command(*job)
    assert kept == {path: path.stat().st_mtime_ns for path in kept}


def test_rank_0_alone_starts_the_engine_on_loopback_and_outside_the_jobs_group(command, training):
    assert jobs.run(2, "distill", *training, *launch_keys("vllm"), "eval.depths=[2]").codes == [0, 0]
    assert tiny.read("run/report.json")["verdict_for"] == {"engine": "vllm", "concurrency": 1}
    assert {start["rank"] for start in launched()} == {None}
    assert {tuple(start["words"][-4:-1]) for start in launched()} == {("--host", "127.0.0.1", "--port")}
    assert still_running() == []
