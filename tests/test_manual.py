"""Runs the manual's examples as they are written, on a tiny target and with smaller sizes."""

import json
import re
import shlex
import sys
from pathlib import Path

import pytest

from draftsmith import commands
from tests import stand_in, tiny

ROOT = Path(__file__).parents[1]
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SMALL = (
    "runtime.device=cpu data.limit=12 train.max_steps=12 select.limit=1 select.evaluations=1 eval.limit=2 "
    "eval.max_new_tokens=12 eval.depths=[3] plan.max_batch=1 serve.concurrency=[1]"
)


def blocks(page):
    return re.findall(r"```(\w+)\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL)


@pytest.fixture
def follow(command, runs, monkeypatch):
    """Does what a block says: saves the file that it names, or runs its code or its commands."""
    run = commands._run
    names = {}
    monkeypatch.setattr(commands, "_run", lambda job, overrides: run(job, [*SMALL.split(), *overrides]))
    monkeypatch.setattr("eval.plan.REPEATS", 1)
    monkeypatch.setattr(sys, "path", [path for path in sys.path if path])  # As in the console script.

    def one(language, text):
        if named := re.match(r"# (\S+\.(py|yaml))\n", text):
            Path(named[1]).parent.mkdir(parents=True, exist_ok=True)
            Path(named[1]).write_text(text)
        elif language == "python":
            exec(text.replace(MODEL, str(runs.target)), names)
        else:
            for program, *words in map(shlex.split, text.splitlines()):
                assert (language, program) == ("bash", "draftsmith")
                command(*(word.replace(MODEL, str(runs.target)) for word in words), *SMALL.split())
        return names

    return one


def test_the_api_page_and_with_it_a_family_from_outside_the_package(follow, runs, command):
    for name in ("prompts.jsonl", "other.jsonl"):
        Path(name).write_text(runs.data.read_text())
    for block in blocks("api.md"):
        names = follow(*block)

    assert names["report"] == tiny.read("runs/mine/report.json")
    assert names["plan"] == tiny.read(next(Path("runs").glob("*-plan-*/plan.json")))
    assert names["other"]["draft"] == "runs/mine"
    assert tiny.read("runs/focal/settings.json")["config"]["objective.gamma"] == 2

    plan = tiny.read("runs/bigram-plan/plan.json")
    metrics = tiny.read("runs/bigram/metrics.jsonl")
    assert [row["drafter"] for row in plan["drafts"]] == ["bigram", "eagle3", "dflash", "dflash2", "dspark", "lm"]
    assert metrics[-2]["train/loss"] < 0.8 * metrics[0]["train/loss"]
    assert metrics[-2]["select/accept_length"] == metrics[-2]["select/predicted_accept_length"]
    assert tiny.read("runs/bigram/report.json")["identical_outputs"] == 2
    command("export", "draft=runs/bigram", "format=native", "run.dir=export")
    for card in (Path("runs/bigram/best/README.md").read_text(), Path("export/native/README.md").read_text()):
        assert "This bigram draft" in card
        assert '{"method": "bigram"' in card
        assert card.count("It cannot serve the bigram family") == 3


def test_the_guide(follow, monkeypatch):
    program = Path("bin/llama-server").absolute()
    program.parent.mkdir()
    program.write_text(f'#!/bin/sh\nexec {shlex.join([sys.executable, "-S", stand_in.__file__])} --record log "$@"\n')
    program.chmod(0o755)
    monkeypatch.setenv("PATH", str(program.parent), prepend=":")
    monkeypatch.setattr("eval.served.bench.QUICK_START", 0.0)
    (_, row), *steps = blocks("guide.md")
    tiny.write_rows("requests.jsonl", [json.loads(row.replace("1042", str(number))) for number in range(40)])
    for block in steps:
        names = follow(*block)
    assert names["reply"].output_ids
    assert "llama-server" in Path("export/gguf/README.md").read_text()
    assert tiny.read("served/report.json")["command"] in Path("served/README.md").read_text()


def test_every_link_leads_to_a_page_and_a_heading():
    for page in (ROOT / "README.md", *(ROOT / "docs").glob("*.md")):
        for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            linked = page.parent / path if path else page
            assert linked.exists(), f"{page.name}: {path}"
            if anchor:
                headings = re.findall(r"(?m)^#+ (.*)", linked.read_text())
                slugs = [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]
                assert anchor in slugs, f"{page.name}: {path}#{anchor}"
