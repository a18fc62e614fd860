"""Whole jobs meet no device error, not even one that they swallow, and their steps and rounds seldom wait."""

import functools
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

import pytest

from eval.decode import Decoding
from tests import architectures, jobs, quantised, tiny, vision
from train.step import Trainer

pytestmark = pytest.mark.gpu

SMALL = "data.limit=6 train.max_steps=2 train.batch_size=3 eval.limit=1 eval.max_new_tokens=6 eval.depths=[3]"
SMALL += " select.limit=1 select.evaluations=1 eval.lookup=false"
SAMPLED = "sampling.temperature=0.7 sampling.top_p=0.8 sampling.top_k=20"
ONLINE = "features.mode=online"
CACHED = "features.mode=cache"
BLOCK = "drafter.layers=2 drafter.depth=3"


class Job(NamedTuple):
    kind: str
    overrides: str
    step_waits: int = 6  # The most in any step but the first. Two of them are for its timer.
    round_waits: int = 8  # The most in any round that records no graph. Four of them are for its timers.


JOBS = {
    "eagle3": Job("qwen3", f"{CACHED} drafter.vocab_size=40"),
    "eagle3-trees": Job(
        "qwen3", f"{ONLINE} {SAMPLED} eval.tree_nodes=[6] train.on_policy=0.5 train.checkpoint_activations=true", 8, 36
    ),
    "dflash": Job("llama", f"drafter=dflash {BLOCK} {CACHED} eval.with_lookup=true"),
    "dflash2": Job(
        "llama", f"drafter=dflash2_small {BLOCK} {ONLINE} {SAMPLED} eval.block_verification=true", round_waits=9
    ),
    "dspark": Job(
        "llama", f"drafter=dspark objective=dspark {BLOCK} {ONLINE} {SAMPLED} train.optimizer=adamw", round_waits=9
    ),
    "dspine": Job("llama", f"drafter=dspine {BLOCK} {CACHED}"),
    "lm": Job("llama", f"drafter=lm drafter.layers=1 {CACHED} {SAMPLED}", round_waits=11),
    "mtp-hybrid": Job("qwen3_5_text", f"drafter=mtp {CACHED}"),
    "mtp-experts": Job("deepseek_v3", f"drafter=mtp {ONLINE}"),
    "mxfp4": Job("gpt_oss", CACHED),
    "dialogues": Job("llama", f"data.path=chats.jsonl {CACHED} data.limit=3"),
    "images": Job("idefics3", f"data.path=images.jsonl {CACHED} data.limit=3"),
}


def save_target(kind):
    folder = Path("target")
    if kind in ("llama", "qwen3"):
        return tiny.save_model(folder, kind)
    (vision if kind in vision.KINDS else architectures).save(folder, kind)
    if kind == "gpt_oss":
        quantised.as_mxfp4(folder, Path("exact"))
    return folder


def write_data():
    roles = ["user", "assistant"] * 2
    said = [[{"role": role, "content": f"w{n + 3} w{m + 9}"} for m, role in enumerate(roles)] for n in range(30)]
    tiny.write_rows("chats.jsonl", [{"messages": each} for each in said])
    for n in range(20):
        Path(f"{n}.png").write_bytes(vision.picture(n))
    tiny.write_rows("images.jsonl", [{"prompt": "w5 w6", "image": f"{n}.png"} for n in range(20)])
    return tiny.write_ids(Path("ids.jsonl"), 40)


def arguments(job):
    return [f"target.model={save_target(job.kind)}", f"data.path={write_data()}", *f"{SMALL} {job.overrides}".split()]


@pytest.fixture
def waits(ledger, monkeypatch):
    """Where each call of `step` and `round` waited, unless it recorded a graph."""
    found = defaultdict(list)

    def watch(owner, name):
        real = getattr(owner, name)

        @functools.wraps(real)
        def watched(*given, **options):
            before = ledger.waits.copy()
            with ledger.counting() as counts:
                result = real(*given, **options)
            if not counts["captures"]:
                found[name].append(ledger.waits - before)
            return result

        monkeypatch.setattr(owner, name, watched)

    watch(Trainer, "step")
    watch(Decoding, "round")
    return found


@pytest.mark.parametrize("name", JOBS)
def test_a_job_runs_and_seldom_waits(command, ledger, waits, name):
    job = JOBS[name]
    command("distill", *arguments(job), "run.dir=run")
    report = tiny.read("run/report.json")
    assert (report["runtime"]["device"], report["runtime"]["precision"]) == ("Stand-in", "bf16")
    assert not ledger.errors
    step = max(waits["step"][1:], key=lambda each: each.total())
    one_round = max(waits["round"], key=lambda each: each.total())
    assert 0 < step.total() <= job.step_waits, step
    assert 0 < one_round.total() <= job.round_waits, one_round


def test_a_run_resumes_and_is_exported_evaluated_planned_and_trained_further(command, ledger):
    job = arguments(JOBS["eagle3"])
    jobs.interrupt(command, 1, "distill", *job, "run.dir=run", "train.save_minutes=0")
    command("distill", *job, "run.dir=run")
    command("export", "draft=run", "format=speculators")
    command("eval", "draft=run", "eval.path=ids.jsonl", "eval.limit=1", "eval.max_new_tokens=6")
    command("plan", *job, "plan.max_batch=1")
    command("distill", *job, "drafter.init=run/best", "drafter.lora_rank=2", "run.dir=warm")
    assert all(tiny.read(f"{run}/report.json")["accept_length"] >= 1 for run in ("run", "warm"))
    assert not ledger.errors
