import os
import shutil
from pathlib import Path

import numpy as np
import pytest

from distill.text import loops
from eval import stats
from eval.decode import Decoded
from eval.measure import Bench
from eval.report import figures, words
from eval.report.verdict import more_prompts
from eval.report.view import Report
from eval.select import Candidate, Comparison
from eval.stats import Estimate, paired_ratio, speedup
from tests import chats, tiny
from tests.tiny import read, write_rows

MARKUP = '<img src=x onerror="document.title=1"><script>document.title=1</script>{{ 7*7 }}[/b]$\\bad{$'


def run(seconds=1.0, rounds=(2, 2), **fields):
    counted = {"accepted": [n - 1 for n in rounds], "corrected": [True] * len(rounds), "proposed": [3] * len(rounds)}
    defaults = {"prompt_ids": [1], "output_ids": list(range(sum(rounds) + 1))}
    return Decoded(rounds=list(rounds), seconds=seconds, **defaults | counted | fields)


def test_acceptance_by_position_counts_only_tokens_that_were_tried():
    """The second round proposed one token only, and the last ended on an accepted stop token."""
    figures = stats.acceptance(
        [
            run(rounds=[1, 2, 4], corrected=[True, False, False]),
            run(rounds=[3, 2], accepted=[2, 2], corrected=[True, False]),
        ],
        3,
    )
    assert [(row["tried"], row["accepted"]) for row in figures["positions"]] == [(5, 4), (3, 3), (2, 1)]
    assert [(row["conditional"], row["cumulative"]) for row in figures["positions"]] == [
        (0.8, 0.8),
        (1, 0.6),
        (0.5, 0.2),
    ]
    assert [row["rounds"] for row in figures["histogram"]] == [1, 2, 1, 1]
    assert figures["accept_lengths"]["per_prompt"] == [7 / 3, 2.5]


def test_slices_that_got_slower_are_called_out_and_loops_are_set_aside():
    drafted = [run(s, category="slow", prompt_ids=[1] * 300) for s in (2.0, 2.1, 2.2)] + [run(0.5, category="fast")] * 2
    drafted.append(run(0.5, [4] * 10, output_ids=[7] * 41, category="fast"))
    comparison = Comparison([run()] * 6, {Candidate("a", 3): drafted})
    tables = figures.slices(comparison)
    looping = figures.looping_replies(comparison)
    assert [(row["name"], row["slower"]) for row in tables["category"]] == [("slow", True), ("fast", False)]
    assert [row["name"] for row in tables["context"]] == ["under 128 tokens", "256 to 511 tokens"]
    assert [row["rounds"] for row in figures.rounds_by_context([run(rounds=[4] * 10, prompt_ids=[1] * 116)])] == [3, 7]
    assert "by category: slow (0.48x)." in words.shown_findings(Report(slices=tables, findings=[]))[0].text
    assert (looping["count"], looping["without"]["prompts"], looping["without"]["accept_length"]) == (1, 5, 2)


def test_a_loop_is_three_repeats_over_32_tokens():
    sentence = list(range(20))
    assert all(map(loops, ([5] * 32, [99, *sentence * 3, 98])))
    assert not any(map(loops, ([5] * 31, sentence * 2 + sentence[:-1], [])))


def test_examples_mark_tokens_and_keep_split_characters_whole():
    tokenizer = chats.tokenizer()
    decoded = run(
        rounds=[3, 2], corrected=[True, False], output_ids=tokenizer.encode("abéde", add_special_tokens=False)
    )
    pieces = [(piece["kind"], piece["text"]) for piece in figures.examples(tokenizer, [decoded])[0]["reply"]]
    assert pieces == [("own", "a"), ("accepted", "b"), ("corrected", "é"), ("accepted", "d"), ("own", "e")]


@pytest.mark.parametrize(("prompts", "turns"), [(4, 1), (12, 3), (48, 1)])
def test_the_baseline_against_itself_covers_one_about_95_times_in_100(prompts, turns):
    """The machine drifts, and the turns of a conversation share their luck."""
    rng = np.random.default_rng(1)
    covered = 0
    for _ in range(600):
        lengths = rng.integers(40, 129, prompts)
        drift = np.exp(rng.normal(0, 0.05, prompts).cumsum())
        sides = [
            [Decoded([], [0] * lengths[n], seconds=s, conversation=n) for n, s in enumerate(side) for _ in range(turns)]
            for side in lengths * drift * rng.lognormal(0, 0.1, (2, prompts))
        ]
        estimate = speedup(*sides)
        covered += estimate.low < 1 < estimate.high
    assert 0.92 <= covered / 600 <= 0.98


def test_the_prompts_asked_for_settle_it_four_times_in_five():
    first = paired_ratio([(1.05, 1)] * 20, [(0.8, 1), (1.2, 1)] * 10)
    rng = np.random.default_rng(0)
    count = 20 + more_prompts(first, 20)
    trials = (paired_ratio([(1.05, 1)] * count, np.c_[rng.normal(1, 0.205, count), [1] * count]) for _ in range(400))
    assert 0.72 < np.mean([estimate.above_one for estimate in trials]) < 0.88
    assert more_prompts(Estimate(1.0, 0.9, 1.1), 20) is more_prompts(Estimate(2.0), 1) is None


def test_two_turn_files_run_in_proportion_and_continue_from_the_models_own_reply(command, small_job, capsys):
    rows = [{"category": "a", "turns": [f"w{n}", "w4"], "reference": [[1]]} for n in range(5, 14)]
    rows += [{"category": "b", "turns": [f"w{n}"], "reference": [[1]]} for n in range(14, 17)]
    command(
        "eval", *small_job, f"eval.path={write_rows('q.jsonl', rows)}", "eval.limit=4", "draft=lookup", "run.dir=run"
    )
    samples = read("run/samples.jsonl")
    report = read("run/report.json")
    assert [(s["category"], s["turn"]) for s in samples] == [("a", 0), ("a", 1)] * 3 + [("b", 0)]
    assert samples[1]["prompt_ids"] == [1, 5, 2, *(t for t in samples[0]["output_ids"] if t != 2), 2, 4, 2, 3]
    assert (report["prompts"], report["conversations"], report["lookup"]) == (7, 4, None)
    assert "By category" in capsys.readouterr().out


@pytest.mark.in_full
def test_the_reports_figures_follow_from_its_raw_counts(command, small_job):
    command("distill", *small_job, "eval.tree_nodes=[6]", "run.dir=run")
    report = read("run/report.json")
    samples = read("run/samples.jsonl")
    seconds = report["speculative"]["seconds"]
    rounds = report["speculative"]["rounds"]
    assert sum(seconds[part] for part in ("prefill", "draft", "verify", "rest")) == pytest.approx(seconds["total"])
    assert min(seconds.values()) > 0
    assert seconds["total"] == pytest.approx(sum(sample["seconds"] for sample in samples))
    assert sum(row["tokens"] * row["rounds"] for row in report["histogram"]) / rounds == report["accept_length"]
    assert sum(row["accepted"] for row in report["positions"]) == sum(sum(sample["accepted"]) for sample in samples)
    assert {row["nodes"] for row in report["selection"]} == {0, 6}
    assert (report["lookup"]["depth"], report["warnings"]) == (3, [])  # The largest of eval.depths.
    assert report["training_curve"][-1]["step"] == 6
    assert Path("run/report.html").read_text().count("<figure>") == 7


def test_a_sweep_ends_in_one_winner_and_mismatches_are_warned_of(command, small_job, tmp_path):
    job = [*small_job, "eval.depths=[2]", "select.evaluations=1"]
    command("distill", "-m", *job, "drafter=eagle3,lm")
    command("eval", *job, "target.model=null", "draft=runs/default-*", "run.dir=ranked")
    report = read("ranked/report.json")
    first, second = report["ranking"]
    assert {first["draft"], second["draft"]} == set(map(str, Path("runs").glob("default-*")))
    assert (report["draft"], report["warnings"]) == (first["draft"], [])
    assert second["against_winner"]["value"] == pytest.approx(second["speedup"]["value"] / first["speedup"]["value"])

    other = f"target.model={tiny.save_model(tmp_path / 'other', seed=1)}"
    changes = [other, "sampling.temperature=1", "data.template_args.think=false", "runtime.precision=bf16"]
    long = write_rows("long.jsonl", [{"prompt": "w5 " * 60}])
    command("eval", *job, *changes, f"eval.path={long}", f"draft=[{first['draft']},lookup]", "run.dir=other")
    causes = "other target weights", "chat template", "temperature 0.0", "precision fp32", "trained on at most"
    warnings = read("other/report.json")["warnings"]
    assert all(cause in warning for cause, warning in zip(causes, warnings, strict=True))


def test_drafts_with_the_same_last_name_are_told_apart():
    report = {"test": [{"draft": path} for path in ("x/a/step-9", "x/b/step-9", "x/c/best", "lookup")]}
    names = [words.draft_name(row["draft"], report) for row in report["test"]]
    assert names == ["a/step-9", "b/step-9", "c/best", "lookup"]


def test_min_speedup_turns_the_verdict_into_an_exit_code_without_timing_again(command, small_job, monkeypatch):
    job = [*small_job, "eval.limit=8", "run.dir=run"]
    command("distill", *job, "eval.min_speedup=0.001")
    report = read("run/report.json")
    assert report["verdict"] == "ship"
    monkeypatch.setattr(Bench, "time", None)
    for threshold, code, verdict in ((1000, 4, "do_not_ship"), (report["speedup"]["value"] * 1.001, 3, "inconclusive")):
        with pytest.raises(SystemExit) as stop:
            command("distill", *job, f"eval.min_speedup={threshold}")
        assert (stop.value.code, read("run/report.json")["verdict"]) == (code, verdict)


@pytest.mark.slow
@pytest.mark.in_full
@pytest.mark.skipif(not (shutil.which("chromium") or os.environ.get("CI")), reason="needs chromium")
def test_in_a_browser_the_page_is_whole_and_users_text_stays_text(command, small_job, tmp_path):
    from playwright.sync_api import sync_playwright

    model = tiny.save_model(tmp_path / "model", tokens=259)
    chats.tokenizer().save_pretrained(model)
    rows = write_rows("test.jsonl", [{"prompt": f"{n}{MARKUP}", "category": MARKUP[n:]} for n in range(2)])
    job = [*small_job, f"target.model={model}", f"eval.path={rows}"]
    command("distill", *job, "run.dir=run")
    shutil.move("run", "<b>$x_$&")
    command("eval", *job, "draft='<b>$x_$&'", "run.dir=shown")

    with sync_playwright() as playwright:
        quiet = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]
        page = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=quiet).new_page()
        requests = []
        page.on("request", lambda request: requests.append(request.url))
        page.goto(Path("shown/report.html").absolute().as_uri())
        assert [url for url in requests if not url.startswith("data:")] == [page.url]
        assert page.evaluate("[...document.images].map(image => image.naturalWidth > 0)") == [True] * 6
        assert page.locator("script, h1 b").count() == 0
        assert page.title() == "Draftsmith: <b>$x_$&"
        assert MARKUP in page.locator(".example").first.inner_text()
        assert page.get_by_role("cell", name=MARKUP, exact=True).count() == 1
        colour = "node => getComputedStyle(node).backgroundColor"
        assert len({page.locator(kind).first.evaluate(colour) for kind in (".accepted", ".corrected", ".own")}) == 3
        page.set_viewport_size({"width": 380, "height": 700})
        assert page.evaluate("document.documentElement.scrollWidth") <= 380
