"""The report says where its figures differ from those of the user's traffic."""

import json
import shutil
from pathlib import Path

import pytest

from distill import Sampling
from distill.data.shapes import parse
from distill.targets import Pretrained
from eval.leaks import HASHES_FILE, count_leaks, hashes_of, read_hashes, write_hashes
from eval.report.caveats import caveats
from eval.verdict import explain_verdict
from tests import chats, tiny


@pytest.fixture
def job(small_job):
    return [*small_job, "eval.depths=[2]", "select.evaluations=1", "eval.lookup=false"]


def test_the_logs_sampling_the_targets_penalty_and_lost_pieces_are_in_the_report(command, job, model):
    shutil.copytree(model, "target")
    Path("target/generation_config.json").write_text(json.dumps({"eos_token_id": 2, "repetition_penalty": 1.1}))
    rows = [{"messages": [{"role": "user", "content": row["prompt"]}]} for row in tiny.read("prompts.jsonl")]
    tiny.write_rows("log.jsonl", [{"request": row | {"temperature": 0.6, "tools": [{"name": "f"}]}} for row in rows])
    command("distill", *job, "target.model=target", "data.path=log.jsonl", "run.dir=run")
    report, page = tiny.read("run/report.json"), Path("run/report.html").read_text()
    for words in ("temperature 0.6 in 40 rows, and this run has 0", "repetition_penalty of 1.1", "tools not rendered"):
        assert words in " ".join(report["warnings"])
        assert words in page
    assert "repetition_penalty of 1.1" in Path("run/best/README.md").read_text()
    assert report["prompts_trained_on"] == 0


@pytest.mark.parametrize(
    ("logged", "sampling", "count"),
    [
        ({"temperature": {"0.7": 95, "0": 5}, "top_k": {"-1": 9}, "top_p": {"1": 9}}, Sampling(0.7), 0),
        ({"temperature": {"0": 9}, "top_p": {"0.9": 9}, "presence_penalty": {"0": 9}}, Sampling(), 0),
        ({"top_p": {"0.9": 9}, "presence_penalty": {"1.5": 9}}, Sampling(0.7), 2),
    ],
)
def test_only_settings_that_differ_and_matter_are_warned_of(model, logged, sampling, count):
    assert len(caveats({"sampling": logged}, sampling, Pretrained(str(model)), None, [], []).warnings) == count


def test_test_prompts_that_a_draft_has_trained_on_are_counted_wherever_it_goes(command, job):
    command("distill", *job, "run.dir=run")
    command("export", "draft=run", "format=native", "run.dir=export")
    other = tiny.write_prompts(Path("other.jsonl"), 40, seed=9)
    command("distill", *job, "drafter.init=run", f"data.path={other}", "run.dir=later")
    Path("run/best/training_prompts.npy").unlink()  # As in a run of the first release, which has only its corpus.
    for draft in ("export/native", "later", "run"):
        command(
            "eval",
            *job,
            f"draft={draft}",
            "eval.path=prompts.jsonl",
            "eval.limit=40",
            "eval.max_new_tokens=2",
            "run.dir=out",
        )
        report = tiny.read("out/report.json")
        assert report["prompts_trained_on"] == 12
        assert "12 of the 40 test prompts were in the training data" in " ".join(report["warnings"])
    assert "trained on test prompts" in explain_verdict(report | {"verdict": "ship"})


def test_a_prompt_is_known_under_another_system_text_unless_that_text_is_what_varies(tmp_path):
    renderer = chats.renderer()

    def prompts(*pairs):
        found = renderer.conversations([parse({"system": system, "prompt": text}, {})[0] for system, text in pairs])
        return [conversation.prompt for conversation in found]

    (tmp_path / "config.json").write_text("{}")
    write_hashes(tmp_path, hashes_of(prompts(("Monday", "Why?"), ("a", "Sum up."), ("b", "Sum up.")), renderer))
    tested = prompts(("Friday", "Why?"), ("b", "Sum up."), ("c", "Sum up."))
    assert [count_leaks(str(tmp_path), [prompt], renderer) for prompt in tested] == [1, 1, 0]
    (tmp_path / HASHES_FILE).write_bytes((tmp_path / HASHES_FILE).read_bytes()[:-9] + bytes(9))
    assert read_hashes(tmp_path / HASHES_FILE) is None
