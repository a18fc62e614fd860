"""What qualifies a result reaches every reader, and what makes it untrue decides the verdict."""

import json
import random
import shutil
from pathlib import Path

import pytest

import draftsmith
from distill import Sampling, write_json
from distill.data import parse_row
from distill.run import RunFolder
from distill.run.leaks import HASHES_FILE, Seen, hash_prompts, write_hashes
from eval.findings import data_findings
from eval.report.verdict import exit_code, explain_verdict, with_verdict
from tests import chats, tiny

FAST = {"speedup": {"value": 2, "low": 1.9, "high": 2.1}, "min_confidence": 0, "depth": 3, "prompts": 9}
BEATEN = {"speedup": {"value": 1.2}, "against_winner": {"value": 0.6, "low": 0.5, "high": 0.7}}


@pytest.fixture
def job(command, small_job):
    return [*small_job, "eval.depths=[2]", "select.evaluations=1", "eval.lookup=false"]


def names(report, blocks=None):
    return [each["name"] for each in report["findings"] if blocks in (None, each["blocks"])]


def words(rng, count):
    return " ".join(f"w{rng.randrange(4, 64)}" for _ in range(count))


@pytest.mark.parametrize(
    ("name", "blocks", "outcome"),
    [
        ("lost", False, ("ship", "yes", 0)),
        ("too_long", True, ("inconclusive", "inconclusive", 3)),
        ("output_changed", True, ("do_not_ship", "no", 4)),
    ],
)
def test_a_finding_that_blocks_rules_out_shipping_replacing_and_exit_code_0(name, blocks, outcome):
    findings = [{"name": name, "text": "The cause.", "blocks": blocks}]
    report = with_verdict(FAST | {"incumbent": BEATEN, "findings": findings, "sampling": {"temperature": 0}}, 1.1)
    assert (report["verdict"], report["replace"], exit_code(report)) == outcome
    assert ("The cause." in explain_verdict(report)) == blocks


def test_a_report_that_was_stored_without_findings_is_judged_by_what_it_shows(tmp_path):
    def judge_stored(fields):
        write_json(
            tmp_path / "report.json", {key: value for key, value in (FAST | fields).items() if key != "findings"}
        )
        return with_verdict(RunFolder(tmp_path).read("report.json"), None)

    leaked = judge_stored({"warnings": ["3 of the 9 test prompts were in the training data of the draft.", "Another."]})
    assert (leaked["verdict"], names(leaked)) == ("inconclusive", ["trained_on_test", "warning"])
    changed = {"losslessness": {"differences": [{"logit_gap": 0.5}]}}
    verdicts = [judge_stored(changed | {"runtime": {"precision": each}})["verdict"] for each in ("fp32", "bf16")]
    assert verdicts == ["do_not_ship", "ship"]


def test_findings_reach_the_dry_run_the_terminal_the_page_and_the_card(command, job, model, caplog, capsys):
    shutil.copytree(model, "target")
    Path("target/generation_config.json").write_text(json.dumps({"eos_token_id": 2, "repetition_penalty": 1.1}))
    rows = [{"messages": [{"role": "user", "content": row["prompt"]}]} for row in tiny.read("prompts.jsonl")]
    more = {"temperature": 0.6, "tools": [{"name": "f"}], "response_format": {"type": "json_object"}}
    tiny.write_rows("log.jsonl", [{"request": row | more} for row in rows])
    job += ["target.model=target", "data.path=log.jsonl", "sampling.temperature=0", "run.dir=run"]
    early = json.dumps(draftsmith.distill(*job, "dry_run=true")["findings"]), caplog.text
    command("distill", *job)
    report = tiny.read("run/report.json")
    late = capsys.readouterr().out, Path("run/report.html").read_text(), Path("run/best/README.md").read_text()
    for phrase in ("temperature 0.6 in 40 rows", "repetition_penalty of 1.1", "tools not rendered", "response_format"):
        assert all(phrase in text for text in (*early, *late, " ".join(report["warnings"]))), phrase
    assert report["warnings"] == [each["text"] for each in report["findings"]]
    assert names(report, blocks=True) == []


def test_a_users_file_name_stays_text_on_the_card(command, job):
    rows = [row | {"logit_bias": {"5": 1}, "model": "m"} for row in tiny.read("prompts.jsonl")]
    tiny.write_rows("<img src=x>.jsonl", [{"request": row} for row in rows])
    command("distill", *job, "data.path='<img src=x>.jsonl'", "run.dir=run")
    assert "The first is \\<img src=x>.jsonl:1" in Path("run/best/README.md").read_text()


@pytest.mark.parametrize(
    ("logged", "sampling", "count"),
    [
        ({"temperature": {"0.7": 95, "0": 5}, "top_k": {"-1": 9}, "top_p": {"1": 9}}, Sampling(0.7), 0),
        ({"temperature": {"0": 9}, "top_p": {"0.9": 9}, "presence_penalty": {"0": 9}}, Sampling(), 0),
        ({"top_p": {"0.9": 9}, "presence_penalty": {"1.5": 9}}, Sampling(0.7), 2),
    ],
)
def test_only_settings_that_differ_and_matter_are_findings(logged, sampling, count):
    assert len(list(data_findings({"sampling": logged, "rejected": {}}, sampling, True))) == count


@pytest.mark.parametrize(("long", "verdict"), [(1, "ship"), (9, "inconclusive")])
def test_much_traffic_left_out_as_too_long_blocks(job, long, verdict):
    rng = random.Random(0)
    tiny.write_rows("log.jsonl", [{"prompt": words(rng, 40 if row % 20 < long else 6)} for row in range(80)])
    limits = "data.max_prompt_tokens=30", "eval.min_speedup=0.001", "eval.limit=8"
    report = draftsmith.distill(*job, "data.path=log.jsonl", *limits, "run.dir=run")
    assert (names(report), report["verdict"]) == (["too_long"], verdict)
    assert f"{4 * long} of 80 rows of the data ({5 * long}%) are too long" in Path("run/best/README.md").read_text()


def test_a_draft_is_judged_on_the_prompts_that_it_has_not_seen_wherever_it_goes(command, job):
    command("distill", *job, "run.dir=run")
    command("export", "draft=run", "format=native", "run.dir=export")
    other = tiny.write_prompts(Path("other.jsonl"), 40, seed=9)
    command("distill", *job, "drafter.init=run", f"data.path={other}", "run.dir=later")
    Path("run/best", HASHES_FILE).unlink()  # As in a run of the first release, which has only its corpus.
    test = [*job, "eval.path=prompts.jsonl", "eval.limit=40", "eval.max_new_tokens=2", "run.dir=out"]
    for drafts in (["draft=export/native"], ["draft=later"], ["draft=run"], ["draft=lookup", "eval.incumbent=run"]):
        report = draftsmith.evaluate(*test, *drafts)
        assert (report["prompts"], report["prompts_trained_on"]) == (28, 0)
        assert "12 prompts are left out" in " ".join(report["warnings"])
    assert draftsmith.evaluate(*test, "draft=run", "eval.limit=8")["prompts"] == 8


def test_a_test_with_no_unseen_prompts_cannot_ship_or_replace(command, job):
    command("distill", *job, "run.dir=run")
    test = [*job, "draft=run", "eval.path=prompts.jsonl", "eval.limit=40", "eval.min_speedup=0.001", "run.dir=out"]
    draftsmith.evaluate(*test)
    unseen = {" ".join(f"w{token}" for token in row["prompt_ids"][1:-2]) for row in tiny.read("out/samples.jsonl")}
    tiny.write_rows("seen.jsonl", [row for row in tiny.read("prompts.jsonl") if row["prompt"] not in unseen])
    report = draftsmith.evaluate(*test, "eval.path=seen.jsonl")
    assert (report["prompts_trained_on"], names(report, blocks=True), exit_code(report)) == (12, ["trained_on_test"], 3)
    report = draftsmith.evaluate(*test, "eval.path=seen.jsonl", "draft=lookup", "eval.incumbent=run")
    assert names(report, blocks=True) == ["trained_on_test"]


def test_a_new_run_is_not_tested_on_what_its_incumbent_has_trained_on(command, job):
    rows = tiny.read(tiny.write_prompts(Path("all.jsonl"), 200))
    command("distill", *job, "data.path=all.jsonl", "data.limit=20", "run.dir=old")
    tiny.write_rows("later.jsonl", rows[:60])
    later = [*job, "data.path=later.jsonl", "eval.limit=8", "run.dir=new"]
    alone = draftsmith.distill(*later)
    beside = draftsmith.distill(*later, "eval.incumbent=old")
    assert 2 <= beside["prompts"] < alone["prompts"]
    assert names(beside) == ["seen_prompts"]


def test_a_record_of_training_prompts_that_cannot_be_read_blocks(command, job):
    command("distill", *job, "run.dir=run")
    shutil.copytree("run/best", "moved")
    Path("moved", HASHES_FILE).write_bytes(Path("moved", HASHES_FILE).read_bytes()[:-9] + bytes(9))
    assert names(draftsmith.evaluate(*job, "draft=moved", "run.dir=out"), blocks=True) == ["training_unknown"]


def test_a_prompt_is_known_by_its_words_and_by_its_distinctive_turns(tmp_path):
    renderer = chats.renderer()

    def prompts(*rows):
        return renderer.conversations([parse_row(row, {}).content for row in rows])

    def under(system, text):
        return {"system": system, "prompt": text}

    trained = prompts(
        *(under("Monday", "Why?"), under("a", "Sum up."), under("b", "Sum up.")),
        chats.said("Where is my red parcel", "Here.", "yes", "Good.", "When will it come then"),
        chats.said("Is the blue one late too", "No.", "yes"),
    )
    (tmp_path / "config.json").write_text("{}")
    write_hashes(tmp_path, hash_prompts([each.prompt for each in trained], renderer))
    tested = prompts(
        *(under("Friday", "Why?"), under("b", "Sum up."), under("c", "Sum up.")),
        chats.said("[10:02] where is my RED parcel?"),
        chats.said("When will it come then", "Soon.", "Thank you"),
        chats.said("Where is my green parcel", "Here.", "yes"),
    )
    assert list(map(Seen([str(tmp_path)], renderer), tested)) == [True, True, False, True, True, False]


def test_a_vocabulary_that_holds_little_of_the_replies_is_a_finding_that_outlasts_its_job(job):
    draftsmith.distill(*job, "drafter.vocab_size=4", "run.test=false", "run.dir=run")
    assert names(draftsmith.distill(*job, "drafter.vocab_size=4", "run.dir=run")) == ["low_coverage"]


def test_a_verdict_for_the_pair_with_lookup_says_that_no_engine_serves_it(job):
    report = draftsmith.distill(*job, "eval.with_lookup=true", "run.dir=run")
    assert f"Alone, it has accept length {report['alone']['accept_length']:.2f}" in report["warnings"][0]
